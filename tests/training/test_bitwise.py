"""`bitwise=True` on real layers. tests/test_equivalence.py has the property."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.training.bitwise import arithmetic
from fzero.training.bitwise.totals import exact_sum
from tests.support import strict_backend
from tests.support.checks import assert_equal
from tests.support.meshes import each_rank, shared_mesh

pytestmark = pytest.mark.float32


class Model(nn.Module):
    """It has tied weights, a layer that runs twice, attention, dropout, a convolution and BatchNorm."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(37, 20), nn.Linear(20, 37)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(20, 2, 33, batch_first=True) for _ in range(2))
        self.conv = nn.Sequential(nn.Conv1d(20, 20, 1), nn.BatchNorm1d(20))

    def forward(self, ids):
        h = self.embed(ids) / 8
        for layer in (*self.layers, self.layers[0]):
            h = layer(h)
        return self.head(self.conv(h.mT).mT)


def run(loss_fn, params, batches, mesh, optimizer=None, **options):
    optimizer = optimizer or fz.optim.adamw(0.01)
    trainer = fz.zero(loss_fn, optimizer, mesh, **{"microbatch_size": 2, "bitwise": True, "clip_norm": 0.5} | options)
    state, seen = trainer.init(params), []
    for batch in batches:
        state, metrics = trainer.step(state, batch)
        seen.append((metrics.loss, metrics.grad_norm, metrics.weight))
    leaves = fz.tree.flatten(fz.unshard(state)).leaves
    return [leaf.data for leaf in leaves if isinstance(leaf, torch.Tensor)], seen


def language_model():
    params, apply = fz.functional(Model())
    ids = torch.randint(37, (3, 11, 6))
    labels = ids.roll(1, -1).masked_fill(torch.rand(ids.shape) < 0.3, -100)
    return lambda p, b: F.cross_entropy(apply(p, b[0]).mT.float(), b[1]), params, list(zip(ids, labels, strict=True))


SETTINGS = {
    "stage 3": ({"data": 3}, {}),
    "stage 1 with replicas": ({"replica": 2, "data": 2}, {"stage": 1, "donate": True}),
    "stage 2 on NCCL's path": ({"strict": True, "data": 2}, {"stage": 2}),
    "stage 0": ({"data": 3}, {"stage": 0}),
    "remat and offload": ({"data": 2}, {"remat": True, "offload": fz.Offload("cpu", "cpu")}),
    "hpz": ({"strict": True, "replica": 2, "data": 2}, {"hpz": True, "keep_gathered": math.inf}),
    "5 ranks": ({"data": 5}, {"stage": 2}),
    "6 ranks": ({"data": 2, "replica": 3}, {}),
}


@pytest.mark.parametrize(
    ("setting", "precision"),
    [
        pytest.param(name, precision, marks=[pytest.mark.long] * (index != place))
        for index, name in enumerate(SETTINGS)
        for place, precision in [(0, "bf16"), (2, None)]
    ],
)
def test_a_model_has_the_same_bits_as_on_one_rank(setting, precision):
    axes, options = SETTINGS[setting]
    problem, mesh = language_model(), shared_mesh(**axes)
    alone = shared_mesh(axes.get("strict", False), data=1)  # a stand-in for a GPU is another kind of hardware
    assert_equal(run(*problem, mesh, precision=precision, **options), run(*problem, alone, precision=precision))
    strict_backend.assert_one_order(each_rank(mesh, strict_backend.report))


@pytest.mark.long
def test_without_it_the_bits_differ_and_the_numbers_agree(mesh):
    problem, sgd = language_model(), fz.optim.sgd(0.1)
    alone, spread = (run(*problem, each, sgd, bitwise=False) for each in (shared_mesh(data=1), mesh))
    assert not all(map(torch.equal, alone[0], spread[0]))
    torch.testing.assert_close(run(*problem, mesh, sgd), spread, rtol=1e-4, atol=1e-5)


def exotic(grads, state, params):
    return fz.tree_map(
        lambda g, p: -0.01 * (g.tanh() + F.silu(p) * g.abs() ** 0.7 + p.sigmoid() * g), grads, params
    ), state


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "optimizer",
    [
        fz.optim.adamw(0.01),
        fz.optim.Transform(lambda params: (), exotic, elementwise=True),
        fz.optim.from_torch(torch.optim.Adam, 0.01, fused=True),
        fz.optim.from_torch(torch.optim.NAdam, 0.01),
        fz.optim.lion(0.01, weight_decay=0.1),
        fz.optim.muon(0.01),
    ],
    ids=["adamw", "exotic", "fused", "nadam", "lion", "muon"],
)
def test_an_update_does_not_depend_on_where_the_shards_end(mesh, optimizer):
    problem = lambda w, x: (x @ w).tanh().square().mean(), torch.randn(47, 13) / 4, torch.randn(3, 4, 47)
    assert_equal(run(*problem, mesh, optimizer), run(*problem, shared_mesh(data=1), optimizer))


def test_the_threads_of_a_rank_change_nothing_and_are_put_back():
    mesh = shared_mesh(data=1)
    problem = lambda w, x: (x * w).sin().mean(), torch.ones(()), torch.randn(2, 2, 400_000)
    [before], results = each_rank(mesh, lambda rank: torch.get_num_threads()), []
    try:
        for threads in (1, 3):
            each_rank(mesh, lambda rank, threads: torch.set_num_threads(threads), threads)
            results.append(run(*problem, mesh))
            assert each_rank(mesh, lambda rank: torch.get_num_threads()) == [threads]
    finally:
        each_rank(mesh, lambda rank: torch.set_num_threads(before))
    assert_equal(*results)


def late_gradient(p, x):
    """The reentrant checkpoint adds to the gradient of `w` after backward has sent it."""
    h = checkpoint(lambda h: (h @ p["w"]).tanh(), x @ p["v"], use_reentrant=True)
    return (h @ p["w"]).square().mean()


def branches(p, x):
    first, second = ("w", "v") if x[0, 0] > 0 else ("v", "w")
    return ((x @ p[first]).tanh() @ p[second]).square().mean()


@pytest.mark.parametrize("loss_fn", [late_gradient, branches])
def test_gradients_that_are_not_complete_in_one_order_keep_their_bits(mesh, loss_fn):
    problem = loss_fn, {name: torch.randn(300, 300) / 17 for name in "vw"}, torch.randn(3, 14, 300)
    sgd = fz.optim.sgd(0.1)
    spread = run(*problem, mesh, sgd)
    assert_equal(spread, run(*problem, shared_mesh(data=1), sgd, stage=0))
    torch.testing.assert_close(spread, run(*problem, mesh, sgd, bitwise=False), rtol=1e-5, atol=1e-6)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("spec", [fz.P(None, "data"), fz.P("data")], ids=str)
@pytest.mark.parametrize("width", [37, 40])  # only the second's layers are aligned within their stack
def test_stacked_layers_keep_their_bits(mesh, spec, width):
    def loss_fn(stack, x):
        return fz.scan(lambda h, w: ((h @ w.T).tanh(), None), x, stack)[0].square().mean() + (x[0] @ stack[1]).mean()

    problem = loss_fn, torch.randn(4, width, width) / 6, torch.randn(2, 9, width)
    assert_equal(run(*problem, mesh, specs=spec), run(*problem, shared_mesh(data=1), stage=0))


def test_the_two_halves_of_a_step_keep_their_bits(mesh):
    params, batch, results = torch.randn(47, 13), torch.randn(9, 47), []
    for each in (mesh, shared_mesh(data=1)):
        trainer = fz.zero(
            lambda w, x: (x @ w).sin().mean(), fz.optim.adamw(), each, microbatch_size=2, bitwise=True, clip_norm=0.01
        )
        state, _, grads = trainer.gradients(trainer.init(params), batch)
        state, metrics = trainer.apply_gradients(state, grads)
        results.append((fz.unshard((state.params, grads)), metrics.grad_norm))
    assert_equal(*results)


@pytest.mark.parametrize("size", [0.0, 1e-25, 1.0, 1e25, math.inf, math.nan])
def test_the_norm_is_right_at_any_size(mesh, size):
    trainer = fz.zero(lambda w, x: w.sum(), fz.optim.sgd(0.0), mesh, microbatch_size=1, bitwise=True)
    grad = torch.randn(200_001) * torch.logspace(-6, 0, 200_001)
    grad[-1] = 1
    grad = grad * size if math.isfinite(size) else grad.index_fill(0, torch.tensor(150_000), size)
    with pytest.warns(fz.TrainingWarning) if size == 0 else torch.no_grad():
        metrics = trainer.apply_gradients(trainer.init(torch.zeros(200_001)), grad)[1]
    assert metrics.skipped == (not math.isfinite(size))
    assert metrics.skipped or metrics.grad_norm == pytest.approx(grad.double().norm().item(), rel=1e-7, abs=0)


def test_an_exact_sum_ignores_how_its_terms_are_grouped(mesh):
    terms = torch.randn(7, 50, dtype=torch.float64) * torch.logspace(-200, 200, 50, dtype=torch.float64)
    terms[:, 0], terms[2, 1], terms[3, 2:4], terms[4, 3], terms[5, 4] = 0, math.nan, math.inf, -math.inf, -math.inf

    def total(rank):
        return exact_sum(rank, lambda: terms.flip(0)[rank.index :: rank.grid.size()])

    [alone], spread = each_rank(shared_mesh(data=1), total), each_rank(mesh, total)
    assert_equal(spread, [alone] * 3)
    torch.testing.assert_close(alone, terms.sum(0), rtol=1e-13, atol=0, equal_nan=True)


@pytest.mark.parametrize("stage", [2, 3])
def test_it_sends_the_bytes_of_a_plain_step_and_of_its_plan(stage):
    mesh, params, batch = shared_mesh(data=2), [torch.randn(64, 64) for _ in range(3)], torch.randn(8, 64)

    def loss_fn(params, h):
        for w in params:
            h = (h @ w).tanh()
        return h.mean()

    sent = []
    for bitwise in (False, True):
        trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=stage, microbatch_size=2, bitwise=bitwise)
        state = trainer.step(trainer.init(params), batch)[0]
        with fz.trace(mesh) as trace:
            trainer.step(state, batch)
        sent.append(sum(event.bytes for event in trace.events if event.leaves and event.rank == 0))
        assert sent[-1] <= trainer.plan(params, batch).bytes_sent <= 1.5 * sent[-1]
    assert sent[1] == sent[0]


def test_a_gpu_gets_deterministic_kernels_for_the_call_alone():
    def settings():
        fills = torch.utils.deterministic.fill_uninitialized_memory
        return torch.are_deterministic_algorithms_enabled(), fills, torch.backends.cudnn.benchmark

    with torch.backends.cudnn.flags(benchmark=True):
        with contextlib.ExitStack() as stack:
            arithmetic.use_deterministic_kernels(stack.callback)
            assert settings() == (True, False, False)
        assert settings() == (False, True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatch_size": None}, "Give microbatch_size="),
        ({"compile": True}, "compile=True"),
        ({"quantize": fz.Quantize(weights="int8")}, "quantize"),
        ({"bitwise": 1}, "True or False"),
        ({"mesh": fz.Mesh.abstract(data=2, model=2)}, "along model"),
    ],
)
def test_options_that_cannot_keep_the_bits_are_refused(mesh, options, message):
    with pytest.raises(fz.UsageError, match=message):
        fz.zero(torch.sum, fz.optim.sgd(), **{"mesh": mesh, "microbatch_size": 2, "bitwise": True} | options)


def test_a_collective_in_the_loss_is_refused(mesh):
    with pytest.raises(fz.UsageError, match="calls a collective"):
        run(lambda w, x: fz.all_gather(w * x, "data").exp().mean(), torch.ones(()), torch.ones(1, 6), mesh)
