import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fzero as fz
from fzero.comm import bucketing
from fzero.sharding.sharded import shard_of
from tests.support import programs, strategies
from tests.support.checks import assert_equal
from tests.support.meshes import each_rank, shared_mesh

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.complex64]


@given(st.data())
def test_unshard_inverts_shard_and_resharding(data):
    axes = data.draw(strategies.mesh_shapes)
    mesh = shared_mesh(**axes)
    shapes = data.draw(st.lists(strategies.shapes, min_size=1, max_size=4))
    leaves = [strategies.random_tensor(s, data.draw(st.sampled_from(DTYPES)), i) for i, s in enumerate(shapes)]
    nest = data.draw(strategies.nests([*range(len(leaves)), 0]))
    tree = programs.build(nest, leaves)
    for _ in range(2):
        specs = [data.draw(strategies.specs(len(shape), axes)) for shape in shapes]
        tree = fz.shard(tree, programs.build(nest, specs), mesh)
        back = fz.unshard(tree)
        assert type(back) is type(programs.build(nest, leaves))
        for path, index in programs.places(nest):
            leaf = programs.at(tree, path)
            assert (leaf.shape, leaf.dtype, leaf.spec, leaf.mesh) == (
                shapes[index],
                leaves[index].dtype,
                specs[index],
                mesh,
            )
            assert_equal(programs.at(back, path), leaves[index])
        first, second = (path for path, index in programs.places(nest) if index == 0)
        assert programs.at(back, first) is programs.at(back, second)


@pytest.mark.parametrize(
    ("axes", "spec", "rows"),
    [
        ({"data": 4}, fz.P("data"), [[0, 1], [2, 3], [4], []]),
        ({"replica": 2, "data": 2}, fz.P("data"), [[0, 1, 2], [3, 4], [0, 1, 2], [3, 4]]),
        ({"replica": 2, "data": 2}, fz.P(("replica", "data")), [[0, 1], [2, 3], [4], []]),
        ({"replica": 2, "data": 2}, fz.P(("data", "replica")), [[0, 1], [4], [2, 3], []]),
    ],
)
def test_blocks_have_ceil_rows_and_no_padding(axes, spec, rows):
    mesh = shared_mesh(**axes)
    leaf = fz.shard(torch.arange(5), spec, mesh)
    assert each_rank(mesh, lambda rank: shard_of(leaf).tolist()) == rows
    assert each_rank(mesh, lambda rank: shard_of(leaf).untyped_storage().nbytes()) == [8 * len(r) for r in rows]


@pytest.mark.parametrize("strict", [False, True])
def test_large_leaves_and_several_buckets(strict):
    rows = bucketing.BUCKET_BYTES // (8 * 1000) + 1
    tree = [torch.randn(rows, 1000), torch.randn(3), torch.randn(1000, 50).T, torch.randn(2, 2)]
    specs = [fz.P("data"), fz.P("data"), fz.P(None, "data"), fz.P("data")]
    assert_equal(fz.unshard(fz.shard(tree, specs, shared_mesh(strict, data=3))), tree)


def test_prefixes_marks_and_other_leaves(mesh):
    tree = {
        "a": [nn.Buffer(torch.ones(3)), nn.Parameter(torch.ones(2), False)],
        "b": torch.ones(1, 4),
        "n": 7,
        "x": None,
    }
    sharded = fz.shard(tree, {"a": fz.P("data"), "b": fz.P(None, "data"), "x": None}, mesh)
    assert [leaf.spec for leaf in sharded["a"]] == [fz.P("data")] * 2
    back = fz.unshard(sharded)
    assert list(back) == list(tree) and (back["n"], back["x"]) == (7, None)
    assert isinstance(back["a"][0], nn.Buffer) and not isinstance(back["b"], nn.Buffer | nn.Parameter)
    assert isinstance(back["a"][1], nn.Parameter) and not back["a"][1].requires_grad


def test_a_sharded_leaf_is_a_copy(mesh):
    x = torch.zeros(3)
    leaf = fz.shard(x, fz.P(), mesh)
    x += 1
    fz.unshard(leaf).add_(1)
    assert_equal(fz.unshard([leaf, copy.deepcopy(leaf)]), [torch.zeros(3)] * 2)


def test_one_error_names_every_leaf_that_does_not_fit(mesh):
    w = torch.ones(2, 2)
    tree = {"a": torch.ones(3), "b": {"c": torch.ones(())}, "d": torch.ones(1), "e": w, "f": w}
    specs = {"a": fz.P("model"), "b": fz.P("data"), "e": fz.P(), "f": fz.P("data"), "typo": fz.P()}
    with pytest.raises(fz.UsageError) as caught:
        fz.shard(tree, specs, mesh)
    for line in [
        "a: P('model') names axis",
        "b.c: P('data') has more",
        "d: has no spec",
        "f: P('data'), but it is e",
        "typo: a spec for no leaf",
        "fz.partition",
    ]:
        assert line in str(caught.value)
    assert_equal(fz.unshard(fz.shard(tree, fz.P(), mesh)), tree)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mesh: fz.P("data", "data"), "names one twice"),
        (lambda mesh: fz.P(0), "an axis name"),
        (lambda mesh: fz.partition({}, mesh, "model"), "'model'"),
        (lambda mesh: fz.shard(torch.ones(1), "data", mesh), "not a spec"),
        (lambda mesh: fz.shard(torch.ones(1), fz.P(), None), "must be a fz.Mesh"),
        (lambda mesh: fz.shard({"w": np.ones(1)}, fz.P(), mesh), "w: a NumPy array"),
        (lambda mesh: fz.shard({"w": torch.eye(2).to_sparse()}, fz.P(), mesh), "w: a sparse"),
        (lambda mesh: fz.unshard({"w": fz.shard(torch.ones(1, device="meta"), fz.P(), mesh)}), "abstract.*\n  w"),
        (lambda mesh: torch.sin(fz.shard(torch.ones(1), fz.P(), mesh)), "fz.unshard"),
        (lambda mesh: pickle.dumps(fz.shard(torch.ones(1), fz.P(), mesh)), "cannot be pickled"),
        (lambda mesh: fz.shard(fz.shard(torch.ones(1), fz.P(), shared_mesh(data=2)), fz.P(), mesh), "another mesh"),
    ],
)
def test_bad_input(mesh, call, message):
    with pytest.raises(fz.UsageError, match=message):
        call(mesh)
