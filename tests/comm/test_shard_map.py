import pytest
import torch

import fzero as fz
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import shared_mesh

DATA = fz.P("data")


def test_a_matrix_product_on_two_axes():
    mesh = shared_mesh(replica=2, data=2)
    product = fz.shard_map(
        lambda a, b: fz.psum(a @ b, "data"), mesh, in_specs=(fz.P("replica", "data"), DATA), out_specs=fz.P("replica")
    )
    a, b = torch.randn(5, 3), torch.randn(3, 4)
    result = product(a, fz.shard(b, fz.P(None, "replica"), mesh))  # in another layout
    assert (result.shape, result.spec) == ((5, 4), fz.P("replica"))
    assert_close(fz.unshard(result), a @ b)


def test_one_tensor_in_two_layouts_and_arguments_that_are_not_tensors(mesh):
    x = torch.arange(4.0)
    f = fz.shard_map(lambda part, whole, k: part * whole.sum() * k, mesh, in_specs=(DATA, fz.P(), None), out_specs=DATA)
    assert_equal(fz.unshard(f(x, x, 2)), x * 12)


def test_the_specs_of_a_single_argument_need_no_tuple(mesh):
    tree = {"a": torch.arange(4.0), "b": torch.tensor(2.0)}
    specs = fz.partition(tree, mesh)
    for in_specs in (specs, (specs,)):
        assert_equal(fz.unshard(fz.shard_map(lambda t: t, mesh, in_specs=in_specs, out_specs=specs)(tree)), tree)


def test_blocks_of_any_length_are_concatenated(mesh):
    f = fz.shard_map(lambda: torch.arange(2 * fz.axis_index("data")), mesh, in_specs=(), out_specs=DATA)
    assert fz.unshard(f()).tolist() == [0, 1, 0, 1, 2, 3]


def test_writing_to_a_block_leaves_the_input_alone(mesh):
    x = fz.shard(torch.zeros(3), DATA, mesh)
    y = fz.shard_map(lambda x: x.add_(1), mesh, in_specs=DATA, out_specs=DATA)(x)
    assert_equal(fz.unshard((x, y)), (torch.zeros(3), torch.ones(3)))


@pytest.mark.parametrize(
    "differing", [[1.0, 1.0, 1.0 + 2e-16], [0, 0, 2**40], [True, False, True], [[1.0, 2.0], [2.0, 1.0], [1.0, 2.0]]]
)
def test_an_output_declared_equal_must_be(mesh, differing):
    f = fz.shard_map(lambda x: {"same": torch.ones(2), "x": x}, mesh, in_specs=DATA, out_specs=fz.P())
    with pytest.raises(fz.MismatchError, match=r"output x is declared P\(\), but differs along data"):
        f(torch.tensor(differing))


def test_zeros_of_either_sign_and_nans_are_equal(mesh):
    x = torch.tensor([[0.0, torch.nan], [-0.0, -torch.nan], [0.0, torch.nan]])
    assert_equal(fz.unshard(fz.shard_map(lambda x: x, mesh, in_specs=DATA, out_specs=fz.P())(x)), x[:1])


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x.sum(), "out_specs does not fit"),
        (lambda x: torch.ones(1, 1 + fz.axis_index("data")), r"do not fit together.*\n.*\(1, 1\), \(1, 2\)"),
        (lambda x: x.float() if fz.axis_index("data") else x, "rank 0: .*float64.*\n.*ranks 1-2: .*float32"),
        (lambda x: "text", "not dense tensors"),
        (lambda x: fz.Mesh(data=1), "cannot be made inside"),
    ],
)
def test_bad_functions(mesh, f, message):
    with pytest.raises(fz.Error, match=message):
        fz.shard_map(f, mesh, in_specs=DATA, out_specs=DATA)(torch.ones(3))
