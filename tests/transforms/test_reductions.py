"""A reduction along a split dimension in `tree_map` gives the full leaf's result, and the leaves share collectives."""

import itertools
import math
import os
import random
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import fzero as fz
from fzero.runtime.rank import current_rank
from fzero.transforms.reductions import turns
from tests.support.checks import assert_equal
from tests.support.meshes import each_rank, shared_mesh

ORDERS = 0, 1, 2, 3, 0.5, -1, math.inf, -math.inf

# Functions of a leaf and of the options `dim` and `keepdim`.
OF_FLOATS = {
    "mean": lambda x, **o: x.mean(**o),
    "var": lambda x, **o: [x.var(**o), x.std(**o), x.var(**o, correction=0), x.std(**o, correction=0.5)],
    # With an infinity, torch's mean here is that or NaN, by where it lies.
    "var_mean": lambda x, **o: [f(x.clamp(min=-9), **o) for f in (torch.var_mean, torch.std_mean)],
    "norm": lambda x, **o: [x.norm(**o), *(torch.linalg.vector_norm(x, order, **o) for order in ORDERS)],
    "nanmean": lambda x, **o: x.nanmean(**o),
}
OF_ANY = {
    "sum": lambda x, **o: [x.sum(**o), x.nansum(**o), x.sum(**o, dtype=torch.float64), x.count_nonzero(o.get("dim"))],
    "amax": lambda x, **o: [x.amax(**o), x.amin(**o)],
    "any": lambda x, **o: [x.any(**o), x.all(**o), (x > 0).any(**o), (x > -1).all(**o)],
}
# These take one dimension at most.
ALONG_ONE = {
    "max": lambda x, **o: [list(f(**o)) if o else f() for f in (x.max, x.min)],
    "argmax": lambda x, **o: [(x + 0).argmax(**o), (x + 0).argmin(**o)],
    "aminmax": lambda x, **o: list(x.aminmax(**o)),
    "prod": lambda x, **o: x.clamp(-2, 2).prod(**o),
    "logsumexp": lambda x, **o: x.logsumexp(**(o or {"dim": [0, 1]})),
}
USES = {
    "normalised": lambda x: x / x.norm(),
    "standardised": lambda x: (x - x.mean()) / x.std(),
    "in place": lambda x: x.sub_(x.amin(0)).div_(x.abs().max().add_(1)),
    "item": lambda x: (x.norm().item(), float(x.mean()), int((x > 0).sum())),
    "branch": lambda x: x.nan_to_num(7.0) if x.isnan().any() else x - 1 if x.sum() > 0 else x / x.max(),
    "out of torch": lambda x: (x.sum(0).flatten().sum(0, True).tolist(), float(x.max().numpy()), f"{x.min():.3f}"),
    "printed": lambda x: repr(x.max()),
    "as an argument": lambda x: x.clamp(max=x.mean()).add(x, alpha=x.sum()) + torch.tensor([x.min(), x.max()]).sum(),
    "as a bound": lambda x: torch.arange(99)[: (x > 0).sum()].sum(),
    "rows": lambda x: F.normalize(x, dim=0) + x.mean(-1, keepdim=True),
    "flattened": lambda x: [x.flatten().norm(), x.flatten().argmax(0), x.transpose(0, -1).argmin()],
    "chained": lambda x: (x - x.mean(0)).square().sum(-1).sqrt().max(),
    "matrix": lambda x: [torch.linalg.matrix_norm(x, order) for order in ("fro", 1, -math.inf)] if x.ndim > 1 else 0,
}

SHAPES = [(5, 3), (2, 4), (3, 2, 5), (7, 2), (1, 3), (4, 3)]
SPECS = [
    fz.P("data"),  # with copies along "replica"
    fz.P(("replica", "data")),  # two shards are empty
    fz.P("data", None, "replica"),
    fz.P("replica", "data"),
    fz.P("data"),
    fz.P(),
]


def leaves_in(dtype):
    """Small whole numbers have ties, and sums that any dtype holds. Floats get a NaN and an infinity, too."""
    leaves = [torch.randint(-3, 4, shape).to(dtype) for shape in SHAPES]
    if dtype.is_floating_point:
        leaves = [x + torch.randn(x.shape).to(dtype) * (index % 2) for index, x in enumerate(leaves)]
        leaves[0][4, 1], leaves[2][0, 1, 4] = math.nan, -math.inf
    return leaves


def assert_maps_alike(fn, leaves, specs, mesh):
    actual = fz.tree.flatten(fz.unshard(fz.tree_map(fn, fz.shard(leaves, specs, mesh))))
    expected = fz.tree.flatten([fn(x.clone()) for x in leaves])
    assert actual.structure == expected.structure
    for name, ours, torchs in zip(actual.names, actual.leaves, expected.leaves, strict=True):
        if isinstance(torchs, str):
            assert ours == torchs
            continue
        close = {"rtol": 1e-12, "atol": 1e-12} if torch.as_tensor(torchs).dtype == torch.float64 else {}
        torch.testing.assert_close(ours, torchs, equal_nan=True, **close, msg=lambda text, at=name: f"{at}: {text}")


def with_options(fn, several):
    dims = [0, -1, (0, 1)] if several else [0, -1]
    options = [{}, *({"dim": dim, "keepdim": keepdim} for dim, keepdim in itertools.product(dims, (False, True)))]
    return lambda x: [fn(x, **each) for each in options]


def cases():
    floats, others = (torch.float64, torch.bfloat16, torch.float32), (torch.int64, torch.uint8, torch.bool)
    yield from itertools.product(OF_FLOATS, floats)
    yield from itertools.product(OF_ANY, floats + others)
    yield from itertools.product(["max", "argmax", "aminmax"], floats + others)
    yield from itertools.product(["prod", "logsumexp"], (torch.float64, torch.int64))


@pytest.mark.sweep(4)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(("name", "dtype"), list(cases()), ids=str)
def test_a_reduction_gives_the_full_leafs_result(name, dtype):
    fn = with_options((OF_FLOATS | OF_ANY | ALONG_ONE)[name], several=name not in ALONG_ONE)
    assert_maps_alike(fn, leaves_in(dtype), SPECS, shared_mesh(replica=2, data=2))


@pytest.mark.sweep(5)
@pytest.mark.parametrize("name", USES)
def test_a_reductions_result_may_be_used(name):
    leaves = [torch.randn(shape) for shape in SHAPES[:4]] + [torch.randn(3), torch.randn(4, 3)]
    if name == "branch":
        leaves[2][2, 1, 0] = math.nan
    assert_maps_alike(USES[name], leaves, SPECS, shared_mesh(replica=2, data=2))


@pytest.mark.long
@pytest.mark.parametrize("options", [{"data": 1}, {"data": 3, "strict": True}], ids=str)
def test_reductions_on_one_rank_and_by_nccls_rules(options):
    leaves = [torch.randn(shape) for shape in SHAPES]
    assert_maps_alike(lambda x: [use(x) for use in USES.values()], leaves, fz.P("data"), shared_mesh(**options))


@pytest.mark.long
def test_the_function_may_switch_to_inference_mode_or_to_autograd(mesh):
    @torch.inference_mode()
    def inferring(x):
        scale = torch.ones(()).mul_(x.float().flatten().std(False))
        return x.div_(x.norm()).T.reshape(x.shape[::-1]), scale, x.sum(1).max().item(), torch.allclose(x, x * 2)

    @torch.enable_grad()
    def differentiating(x):
        return torch.autograd.grad(x.requires_grad_().norm() + x.max(), x)[0]

    for fn in (inferring, differentiating):
        assert_maps_alike(fn, [torch.randn(rows, 3) for rows in (5, 2, 4)], fz.P("data"), mesh)


def test_comparisons_see_a_difference_on_any_rank(mesh):
    def compare(a, b):
        return [torch.equal(a, b), a.equal(b[None]), torch.allclose(a, b), torch.allclose(a, b, atol=1, equal_nan=True)]

    first, second = [torch.zeros(5) for _ in range(4)], [torch.zeros(5) for _ in range(4)]
    second[0][0], second[1][4], first[3][2], second[3][2] = 2, 0.5, math.nan, math.nan
    assert fz.tree_map(compare, *fz.shard([first, second], fz.P("data"), mesh)) == list(map(compare, first, second))


def test_hard_numbers(mesh):
    far = [1e9 + torch.randn(50), (1e4 + torch.randn(50) / 100).float()]
    variances = fz.unshard(fz.tree_map(torch.var, fz.shard(far, fz.P("data"), mesh)))
    torch.testing.assert_close(variances, [(x - x[0]).var() for x in far], rtol=1e-6, atol=0)
    large = [torch.tensor([2**62 + 1, -(2**63), 2**62, 3]), torch.tensor([6e4, 6e4, -6e4, -6e4, 1, 2]).half()]
    assert_maps_alike(lambda x: [x.sum(), x.max(), x.min(), x.argmax()], large, fz.P("data"), mesh)
    complex_leaf = [torch.randn(5, 2, dtype=torch.complex128)]
    assert_maps_alike(lambda x: [x.mean(), x.norm(), x.var(0), x.any()], complex_leaf, fz.P("data"), mesh)


def test_large_leaves_and_autocast_apply_to_every_leaf(mesh):
    leaves, matrix = [torch.randn(3, 40_000).float() for _ in range(4)], torch.randn(3, 3).float()

    def fn(x):
        return (x / x.abs().max()).mul_(2), (matrix @ (x.amax(1, True) * 2)).dtype == torch.bfloat16

    with torch.autocast("cpu", torch.bfloat16):
        results = fz.unshard(fz.tree_map(fn, fz.shard(leaves, fz.P(None, "data"), mesh)))
    assert_equal(results, [(x / x.abs().max() * 2, True) for x in leaves])


def collectives(fn, count, mesh):
    tree = fz.shard([torch.randn(5, 2) for _ in range(count)], fz.P("data"), mesh)
    with fz.trace(mesh) as trace:
        fz.tree_map(fn, tree)
    return [sum(event.rank == 0 for event in events) for events in (trace.events, trace.headers)]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", ["normalised", "standardised", "item"])
def test_collectives_do_not_grow_with_the_leaves(mesh, name):
    assert collectives(USES[name], 4, mesh) == collectives(USES[name], 40, mesh)


def test_all_norms_share_one_all_reduce(mesh):
    many = collectives(torch.norm, 100, mesh)
    assert many == collectives(torch.norm, 1, mesh)
    assert many[0] == 2  # and the check that the copies of the results are equal


def test_the_function_runs_once_for_each_leaf(mesh, capfd):
    def fn(x):
        print(f"a call on rank {current_rank().index}")
        return (x - x.mean()) / x.std()

    fz.tree_map(fn, fz.shard([torch.randn(4) for _ in range(5)], fz.P("data"), mesh))
    assert capfd.readouterr().out.count("a call on rank 1") == 5


def test_side_effects_happen_once_and_in_order(mesh):
    leaves = [torch.full((4,), 1.0), torch.full((5,), 2.0), torch.tensor(3.0), torch.full((3,), 4.0), torch.ones(6) * 5]
    tree = fz.shard(leaves, fz.partition(leaves, mesh), mesh)
    total = late_total = 0
    sums, maxima = [], []

    def add_up(x):
        nonlocal total
        total += x.sum().item()
        sums.append(total)

    def add_up_some(x):  # the first leaf shows no side effect
        nonlocal late_total
        if x.max() > 1:
            late_total += x.sum().item()

    fz.tree_map(add_up, tree)
    fz.tree_map(add_up_some, tree)
    fz.tree_map(lambda x: maxima.append(x.max()), tree)
    assert (total, sums, late_total) == (59, [4, 14, 17, 29, 59], 55)
    assert maxima == [1, 2, 3, 4, 5] and {type(each) for each in maxima} == {torch.Tensor}


def test_more_leaves_than_may_wait_at_once(mesh):
    usual = turns.MOST_WAITING
    each_rank(mesh, lambda rank: setattr(turns, "MOST_WAITING", 3))
    try:
        assert_maps_alike(USES["standardised"], [torch.randn(5) for _ in range(9)], fz.P("data"), mesh)
    finally:
        each_rank(mesh, lambda rank: setattr(turns, "MOST_WAITING", usual))


def test_a_failure_among_waiting_leaves_leaves_nothing_behind(mesh):
    tree = fz.shard({name: torch.ones(3 + index) for index, name in enumerate("abcdef")}, fz.P("data"), mesh)

    def traces(rank):
        return threading.active_count(), is_in_torch_dispatch_mode()

    def on_one_rank(x):
        centred = x - x.mean()
        assert len(x) != 6 or current_rank().index != 1
        return centred / centred.max()

    before = each_rank(mesh, traces)
    for fn, kind, message in [
        (lambda x: 1 / (x.sum().item() - 6), fz.RankError, r"(?s)ZeroDivisionError.*was at d"),
        (on_one_rank, fz.RankError, r"(?s)On rank 1.*AssertionError.*was at d"),
        (lambda x: x.median() if x.sum() > 5 else x, fz.UsageError, "At d: .*calls median along a dimension"),
        (lambda x: fz.psum(x, "data") if x.sum() > 5 else x, fz.UsageError, "At d: .*cannot run in fz.tree_map"),
        (lambda x: x.long().mean(), fz.RankError, "must be either a floating point or complex dtype"),
        (lambda x: (x * random.SystemRandom().random()).sum().item(), fz.MismatchError, "the same on every rank"),
    ]:
        with pytest.raises(kind, match=message):
            fz.tree_map(fn, tree)
    assert fz.tree_map(lambda x: x.sum().item(), tree)["f"] == 8
    assert each_rank(mesh, traces) == before


@pytest.mark.long
def test_ctrl_c_stops_a_leaf_that_has_waited(mesh):
    tree, program = fz.shard([torch.ones(3 + index) for index in range(6)], fz.P("data"), mesh), os.getpid()

    def spin(x):
        if x.sum() == 6:
            if current_rank().index == 0:
                os.kill(program, signal.SIGINT)
            while True:
                x = x + 1

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            fz.tree_map(spin, tree)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert fz.tree_map(lambda x: x.sum().item(), tree) == [3, 4, 5, 6, 7, 8]
