"""Arithmetic on sharded trees gives what it gives on plain ones, or raises."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fzero as fz
from fzero.testing import strategies as published
from tests.support import models, strategies
from tests.support.breadth import examples
from tests.support.checks import assert_close, assert_equal, assert_gradients_match
from tests.support.meshes import shared_mesh

ROWS = 3
FACTORS = torch.tensor([0.5, -2.0, 3.0], dtype=torch.float64)


def leaves_of(tree):
    return fz.tree.flatten(tree).leaves


def once_each(tree):
    return list({id(leaf): leaf for leaf in leaves_of(tree)}.values())


def like(tree, make):
    """Another tree with the same ties."""
    made = {id(leaf): make(leaf) for leaf in once_each(tree)}
    return fz.tree.map_leaves(lambda leaf: made[id(leaf)], tree)


@st.composite
def placed(draw):
    """A tree, another like it, and one with a row for each example: plain, and each sharded in its own way."""
    axes, tree = draw(strategies.mesh_shapes), draw(published.pytrees())
    others = [like(tree, lambda x, rows=rows: draw(published.tensors((*rows, *x.shape)))) for rows in ((), (ROWS,))]
    plain = [tree, *others]
    specs = [draw(published.specs(each, axes)) for each in plain[:2]]
    specs.append(fz.tree.map_leaves(lambda spec: fz.P(None, *spec), specs[0]))
    return plain, fz.shard(plain, specs, shared_mesh(**axes))


# Functions of (a leaf, another, rows of a third) that must work in every layout.
LOCAL = {
    "arithmetic": lambda p, q, g: (p - 0.1 * q).tanh() / (1 + q.abs()),
    "in place": lambda p, q, g: p.mul_(2).lerp_(q, 0.3).clamp_(min=-0.5),
    "masks": lambda p, q, g: torch.where(p > q, F.gelu(p), 0).float(),
    "sizes": lambda p, q, g: p / max(1, p.numel()) + torch.arange(q.numel()).view(q.shape),
    "a constant": lambda p, q, g: torch.ones(p.shape) + torch.zeros_like(q),
    "two results": lambda p, q, g: (p + q, {"difference": p - q}),
    "pruning": lambda p, q, g: (p.__setitem__(p.abs() < 0.3, 0), copy.deepcopy(p))[1],
    "copies": lambda p, q, g: (g.movedim(0, -1).contiguous().zero_(), g[::2].flatten().mul_(2), g)[2],
    "rows": lambda p, q, g: g.mean(0) + g[1] - g[1:].amax(0) * g.cumsum(0)[-1] + (g - p).square().sum(0),
    "some rows": lambda p, q, g: torch.cat([g[FACTORS > 0], torch.stack([p, q])]).sort(0).values,
    "einsum": lambda p, q, g: torch.einsum("b,b...->...", FACTORS, g),
    "tensordot": lambda p, q, g: torch.tensordot(FACTORS, g, 1),
    "broadcast": lambda p, q, g: (g * FACTORS.view(-1, *[1] * p.ndim)).sum(0) + p.expand(2, *p.shape).sum(0),
    "reshaped in place": lambda p, q, g: g.unsqueeze_(0).transpose_(0, 1).squeeze_(1),
    "flattened": lambda p, q, g: (FACTORS @ g.reshape(ROWS, p.numel())).reshape(p.shape),
    "transposed": lambda p, q, g: (g.movedim(0, -1) @ FACTORS).unsqueeze(0).transpose(0, -1).squeeze(-1),
}
# These work in some layouts only.
ALONG = {
    "sum": lambda x, dim: x.sum(dim),
    "softmax": lambda x, dim: x.softmax(dim),
    "flip": lambda x, dim: x.flip(dim) + x.roll(1, dim),
    "roll": lambda x, dim: x.roll(1),
    "norm": lambda x, dim: x / x.norm(),
    "slice": lambda x, dim: x.movedim(dim, 0)[1:],
    "columns": lambda x, dim: x[:, [0, -1]],
    "expand": lambda x, dim: x.unsqueeze(dim).expand(2, *x.unsqueeze(dim).shape).sum(0),
    "every other": lambda x, dim: x.movedim(dim, 0)[::2],
    "chunks": lambda x, dim: torch.cat(x.chunk(2, dim)[::-1], dim),
    "flatten": lambda x, dim: x.flatten(dim),
    "scramble": lambda x, dim: x.reshape(x.shape[::-1]),
    "outer": lambda x, dim: x.unsqueeze(dim) * x.unsqueeze(-1),
    "gram": lambda x, dim: x @ x.mT,
    "triangle": lambda x, dim: x.tril(),
    "written to": lambda x, dim: (x.movedim(dim, 0)[0].zero_(), x)[1],
    "written from": lambda x, dim: torch.ones(x.shape).add_(x),
}


@examples(3)
@given(placed(), st.sampled_from(list(LOCAL)), st.booleans())
def test_tree_map(trees, name, second_is_plain):
    plain, sharded = trees
    expected = fz.tree.zip_leaves(lambda *leaves: LOCAL[name](*(x.clone() for x in leaves)), *plain)
    result = fz.tree_map(LOCAL[name], sharded[0], plain[1] if second_is_plain else sharded[1], sharded[2])
    assert_close(leaves_of(fz.unshard(result)), leaves_of(expected))
    assert_equal(leaves_of(fz.unshard(sharded)), leaves_of(plain))
    if name in ("arithmetic", "einsum", "rows"):
        assert [x.spec for x in once_each(result)] == [x.spec for x in once_each(sharded[0])]


@pytest.mark.long
@examples(5)
@given(st.data(), strategies.mesh_shapes, st.sampled_from(list(ALONG)), st.integers(-2, 1))
def test_tree_map_gives_the_unsharded_result_or_raises(data, axes, name, dim):
    x = data.draw(published.tensors(st.lists(st.sampled_from([2, 3, 4, 1, 6]), min_size=2, max_size=3)))
    spec = data.draw(published.specs(x, axes))
    try:
        result = fz.tree_map(lambda x: ALONG[name](x, dim), fz.shard(x, spec, shared_mesh(**axes)))
    except fz.UsageError as error:
        assert any(spec) and "fz.tree_map's function" in str(error)
    else:
        assert_close(fz.unshard(result), ALONG[name](x, dim))


@given(placed())
def test_vdot_and_global_norm(trees):
    plain, sharded = trees
    p, q = (torch.cat([x.flatten() for x in once_each(tree)]) for tree in plain[:2])
    g = torch.cat([x.reshape(ROWS, x[0].numel()) for x in once_each(plain[2])], 1)
    for a, b, rows in (plain, sharded, (plain[0], sharded[1], sharded[2]), (sharded[0], plain[1], plain[2])):
        assert_close(fz.vdot(a, b), (p * q).sum())
        assert_close(fz.global_norm(a), p.norm())
        assert_close(fz.global_norm(rows, batch_dims=1), g.norm(dim=1))
        assert_close([fz.vdot(rows, b, batch_dims=1), fz.vdot(b, rows, batch_dims=1)], [g @ q] * 2)


@given(placed(), strategies.seeds)
def test_randn_like_is_the_same_in_every_layout(trees, seed):
    (plain, _, _), (one, another, _) = trees
    expected = fz.randn_like(plain, seed)
    for tree in (one, another):
        noise = fz.randn_like(tree, seed)
        assert_equal(once_each(fz.unshard(noise)), once_each(expected))
        assert [(x.shape, x.spec) for x in leaves_of(noise)] == [(x.shape, x.spec) for x in leaves_of(tree)]


def test_randn_like_is_normal_and_independent(mesh):
    count, before = 600_000, torch.get_rng_state()
    tree = fz.shard({"a": torch.empty(2, count // 2), "b": torch.empty(count)}, fz.P("data"), mesh)
    draws = [x.flatten() for seed in (0, 1) for x in fz.unshard(fz.randn_like(tree, seed)).values()]
    assert_equal(torch.get_rng_state(), before)
    assert_equal(draws[0], fz.randn_like({"a": torch.empty(2, count // 2)}, 0)["a"].flatten())
    for draw in draws:  # Kolmogorov and Smirnov's test, at a level of 0.1%
        assert (torch.special.ndtr(draw.sort().values) - torch.arange(count) / count).abs().max() < 1.95 / count**0.5
    correlations = torch.stack([*draws, draws[0].roll(1), draws[0].roll(2**18)]).corrcoef() - torch.eye(6)
    assert correlations.abs().max() < 4 / count**0.5


@pytest.mark.parametrize("is_sharded", [False, True])
def test_frozen_leaves_ties_and_marks(mesh, is_sharded):
    w = torch.ones(4)
    frozen, buffer = nn.Parameter(torch.ones(2), requires_grad=False), nn.Buffer(torch.ones(2))
    tree = {"w": w, "tied": w, "frozen": frozen, "buffer": buffer, "count": torch.tensor(3), "none": None, "step": 1}
    tree = fz.shard(tree, fz.partition(tree, mesh), mesh) if is_sharded else tree
    noise = fz.randn_like(tree, 0)
    assert [name for name, leaf in noise.items() if leaf is not None] == ["w", "tied"]
    moved = fz.tree_map(torch.add, tree, noise)
    assert moved["w"] is moved["tied"] and all(moved[name] is tree[name] for name in list(tree)[2:])
    doubled = fz.unshard(fz.tree_map(lambda x: 2 * x, tree))
    assert (type(doubled["frozen"]), isinstance(doubled["buffer"], nn.Buffer)) == (nn.Parameter, True)
    assert (doubled["count"], doubled["step"], doubled["none"], doubled["frozen"].requires_grad) == (6, 2, None, False)
    assert_close(fz.vdot(tree, noise), fz.unshard(noise)["w"].sum())
    assert_close(fz.global_norm(tree), torch.tensor(8.0).sqrt())
    with pytest.raises(fz.UsageError, match="tied and w"):
        fz.tree_map(torch.add, tree, noise | {"tied": torch.zeros(4)})


def test_norms_neither_overflow_nor_round_in_low_precision(mesh):
    tree = fz.shard([torch.full((3000,), 300.0).half(), torch.full((3,), 1e30).float()], fz.P("data"), mesh)
    assert_equal(fz.vdot(tree[0], tree[0]), torch.tensor(2.7e8).float())
    assert fz.global_norm(tree).item() == pytest.approx(3**0.5 * 1e30)
    assert fz.global_norm(fz.shard(torch.tensor([3j, 4]), fz.P("data"), mesh)) == 5
    assert fz.global_norm({"frozen": None}) == 0 and fz.global_norm([torch.tensor(math.nan)]).isnan()


def test_a_probe_may_be_integers_or_a_mask(mesh):
    x = fz.shard(torch.tensor([1.0, 2, 3, 4]), fz.P("data"), mesh)
    assert (fz.vdot(x, torch.tensor([1, 1, -1, 1])), fz.vdot(fz.tree_map(lambda x: x > 2, x), x)) == (4, 7)


def test_a_split_batch_dimension(mesh):
    x = torch.randn(4, 5)
    assert_close(fz.global_norm(fz.shard(x, fz.P("data"), mesh), batch_dims=1), x.norm(dim=1))


def test_inside_a_loss(mesh):
    def loss_fn(params, batch):
        noisy = fz.tree_map(lambda p, n: p + 0.1 * n, params, fz.randn_like(params, 0))
        zero = fz.global_norm(fz.tree_map(lambda p: 0 * p, params))
        return models.mse(noisy, batch) + fz.global_norm(params) + zero

    def plain(params, batch):
        noisy = {name: leaf + 0.1 * fz.randn_like(params, 0)[name] for name, leaf in params.items()}
        return models.mse(noisy, batch) + torch.cat([leaf.flatten() for leaf in params.values()]).norm()

    assert_gradients_match(loss_fn, models.mlp(), models.regression(), mesh, plain=plain)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x - x.median(), "At w: .*calls median along a dimension that is split.*fz.vdot"),
        (lambda x: x.cumsum(0), "along a dimension that is split"),
        (lambda x: x[0], "along a dimension that is split"),
        (lambda x: x + x.T, "not cut in the same way"),
        (lambda x: x.flatten(), "Reshape it back"),
        (lambda x: x + torch.ones(2, 6), "shapes that do not fit"),
        (lambda x: torch.linalg.inv(x), "calls linalg_inv"),
        (lambda x: x.tolist(), "out of torch"),
        (lambda x: x + torch.randn_like(x), "random numbers.*fz.randn_like"),
        (lambda x: x + torch.randn(x.shape, generator=torch.Generator()), "random numbers"),
        (lambda x: F.dropout(x), "random numbers"),
        (lambda x: fz.pmean(x, "data"), "cannot run in fz.tree_map"),
        (lambda x: x * fz.axis_index("data"), "cannot run in fz.tree_map"),
        (lambda x: setattr(x, "data", 2 * x), "assigns to a leaf's .data"),
        (lambda x: x / fz.global_norm(x), "before fz.tree_map"),
    ],
)
@pytest.mark.parametrize("ranks", [1, 3])
def test_tree_map_refuses(ranks, fn, message):
    with pytest.raises(fz.UsageError, match=message):
        fz.tree_map(fn, fz.shard({"w": torch.ones(6, 6)}, fz.P("data"), shared_mesh(data=ranks)))


def test_bad_input(mesh):
    tree = fz.shard({"w": torch.ones(3)}, fz.P("data"), mesh)
    for call, message in [
        (lambda: fz.tree_map(tree, tree), "must be a function"),
        (lambda: fz.tree_map(torch.add, tree, {"v": 1}), r"(?s)w: missing.*v: unexpected"),
        (lambda: fz.vdot(tree, {"w": torch.ones(4)}), r"w: float64\[3\] and float64\[4\]"),
        (lambda: fz.vdot(tree, {"w": 2.0}), "w: a float"),
        (lambda: fz.global_norm(tree, batch_dims=2), "batch_dims=2"),
        (lambda: fz.global_norm(tree.values()), "a dict_values"),
        (lambda: fz.global_norm(nn.Linear(2, 2).parameters()), "a generator"),
        (lambda: fz.global_norm({"w": 3.0}), "w: a float"),
        (lambda: fz.randn_like(nn.Linear(2, 2), 0), "a Linear"),
        (lambda: fz.vdot([tree["w"]] * 2, [torch.ones(3), torch.ones(3)]), "1: tied to 0 in one tree only"),
        (lambda: fz.randn_like(tree, None), "seed must be"),
        (lambda: fz.vdot(tree, fz.shard({"w": torch.ones(3)}, fz.P(), shared_mesh(data=2))), "another mesh"),
    ]:
        with pytest.raises(fz.UsageError, match=message):
            call()
    with pytest.raises(fz.MismatchError, match="the same on every rank"):
        fz.tree_map(lambda x: x * random.SystemRandom().random(), tree)
    with pytest.raises(fz.MismatchError, match="differs between ranks"):
        fz.tree_map(lambda x: x * torch.tensor([random.SystemRandom().random()]), fz.shard(tree, fz.P(), mesh))
    with pytest.raises(fz.MismatchError, match="the same on every rank"):
        fz.tree_map(lambda x: x * torch.tensor(random.SystemRandom().random()), tree)
    with pytest.raises(fz.RankError, match="expanded size"):
        fz.tree_map(lambda x: x.expand(7), tree)
    with pytest.raises(fz.RankError, match=r"(?s)ZeroDivisionError.*was at w"):
        fz.tree_map(lambda x: 1 / 0, tree)


@pytest.mark.sweep(8)
@pytest.mark.parametrize("name", LOCAL)
def test_each_local_function_on_blocks_that_are_short_or_empty(name):
    shapes, specs = [(5, 3), (2,), (3, 2, 5)], [fz.P("data"), fz.P(("replica", "data")), fz.P("data", None, "replica")]
    plain = [[torch.randn(*rows, *shape) for shape in shapes] for rows in ((), (), (ROWS,))]
    sharded = fz.shard(plain, [specs, specs, [fz.P(None, *spec) for spec in specs]], shared_mesh(replica=2, data=2))
    assert_close(fz.unshard(fz.tree_map(LOCAL[name], *sharded)), list(map(LOCAL[name], *plain)))
