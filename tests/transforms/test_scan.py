"""Stacked layers: `fz.scan` and plain indexing give a loop's result, and stage 3 holds one layer at a time."""

import math
import tempfile
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from tests.support import checks, strict_backend
from tests.support.checks import assert_close
from tests.support.compiler import fresh_compiler
from tests.support.meshes import each_rank, shared_mesh
from tests.support.operations import counts_of

pytestmark = pytest.mark.filterwarnings("error::fzero.TrainingWarning")


def stack(depth=5, width=4):
    return {"w": torch.randn(depth, width, width) / width**0.5, "b": torch.randn(depth, width), "s": torch.rand(depth)}


def block(h, layer):
    h = torch.tanh(h @ layer["w"].T + layer["b"]) * layer["s"] + h
    return h, h.square().mean(1)


def finish(h, ys):
    return h.sin().mean() + (ys * torch.arange(len(ys))[:, None]).mean()


def loop(layers_of, f=block):
    def loss_fn(params, h):
        ys = []
        for parts in zip(*map(layers_of, params.values()), strict=True):
            h, y = f(h, dict(zip(params, parts, strict=True)))
            ys.append(y)
        return finish(h, torch.stack(ys))

    return loss_fn


def scanned(params, x):
    return finish(*fz.scan(block, x, params))


def in_two_parts(params, x):
    h, first = fz.scan(block, x, {name: leaf[:2] for name, leaf in params.items()})
    h, rest = fz.scan(block, h, {name: leaf[2:] for name, leaf in params.items()})
    return finish(h, torch.cat([first, rest]))


def reentrant(h, layer):
    def flat(h, *parts):
        return block(h, dict(zip(layer, parts, strict=True)))

    return checkpoint(flat, h, *layer.values(), use_reentrant=True)


plain = loop(list)
BY_LAYER = {
    "scan": scanned,
    "indexed": loop(lambda x: [x[i - len(x)] for i in range(len(x))]),
    "iterated": plain,
    "unbound, gathered": loop(torch.unbind, fz.gathered(block)),
    "split": loop(lambda x: [part.squeeze(0) for part in x.split(1)]),
    "sliced": loop(lambda x: [x[i : i + 1][0] for i in range(len(x))]),
    "two scans": in_two_parts,
    "fz.remat": lambda params, x: finish(*fz.scan(fz.remat(block), x, params)),
    "reentrant": loop(list, reentrant),
}
SPECS = {"layers": None, "rows": {"w": fz.P(None, "data"), "b": fz.P(None, "data"), "s": fz.P()}}


def assert_gradients_match(loss_fn, params, x, mesh, plain=None, **options):
    losses = [lambda params, batch, f=f: f(params, batch["x"]) for f in (loss_fn, plain or loss_fn)]
    checks.assert_gradients_match(losses[0], params, {"x": x}, mesh, plain=losses[1], **options)


def test_scan_on_plain_tensors_is_a_loop():
    params, x = stack(), torch.randn(3, 4)
    assert_close(torch.func.grad_and_value(scanned)(params, x), torch.func.grad_and_value(plain)(params, x))
    assert_close(
        torch.func.vmap(scanned, (None, 0))(params, x[:, None]), torch.stack([plain(params, r[None]) for r in x])
    )
    carry, ys = fz.scan(lambda c, x: (c + x, {"before": c, "n": 1}), torch.tensor(0), torch.arange(4), reverse=True)
    assert (carry, ys["before"].tolist(), ys["n"].tolist()) == (6, [6, 5, 3, 0], [1] * 4)
    assert fz.scan(lambda c, x: (2 * c, x), 1, None, length=3) == (8, None)
    assert fz.scan(block, 7, stack(0)) == (7, None)


@pytest.mark.parametrize(
    ("f", "stacked", "message"),
    [
        (block, {"w": torch.ones(3, 2), "b": torch.ones(2)}, r"(?s)2 layers in each leaf, as b has.*w: shape \(3, 2\)"),
        (block, {"w": torch.ones(3), "scale": 2.0}, "(?s)no such dimension.*scale"),
        (block, {}, "length="),
        (lambda h, w: h * w, torch.ones(3), r"a pair \(carry, y\)"),
        (lambda h, w: (h, w if w else None), torch.arange(2), "for layer 1"),
        ("block", torch.ones(3), "must be a function"),
    ],
)
def test_scan_refuses_bad_input(f, stacked, message):
    with pytest.raises(fz.UsageError, match=message):
        fz.scan(f, torch.ones(2), stacked)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("split", SPECS)
@pytest.mark.parametrize("loss", BY_LAYER)
def test_gradients_equal_a_loops(loss, split, mesh):
    batch = torch.randn(7, 4)
    assert_gradients_match(BY_LAYER[loss], stack(), batch, mesh, plain=plain, specs=SPECS[split], microbatches=2)


OPTIONS = {
    "stage 0": {"stage": 0},
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "remat": {"remat": True},
    "half remat at stage 2": {"remat": 0.5, "stage": 2},
    "kept": {"keep_gathered": math.inf},
    "host": {"offload": fz.Offload("cpu", "cpu")},
    "disk": {"offload": fz.Offload(tempfile.gettempdir(), tempfile.gettempdir())},
    "hpz": {"hpz": True},
    "replicas": {},
}


@pytest.mark.long
@pytest.mark.parametrize("split", SPECS)
@pytest.mark.parametrize("options", OPTIONS)
def test_scan_with_each_option_keeps_nccls_rules(options, split):
    mesh = shared_mesh(True, replica=2, data=2)
    given = {"specs": SPECS[split], "microbatches": 2, **OPTIONS[options]}
    assert_gradients_match(scanned, stack(), torch.randn(7, 4), mesh, plain=plain, **given)
    strict_backend.assert_one_order(each_rank(mesh, strict_backend.report))


@pytest.mark.long
@pytest.mark.parametrize("split", SPECS)
def test_ranks_may_use_different_layers_and_the_whole_leaf(split, mesh):
    def loss_fn(params, x):
        for i in (0, 3, 3) if x[0, 0] > 0 else (4, 3):
            x = torch.tanh(x @ params["w"][i] + params["b"][i, 1] + params["b"].mean() * params["s"][i])
        return x.mean()

    batch = torch.randn(6, 4)
    batch[:, 0] = torch.tensor([1, -1, -1, -1, 1, 1])
    assert_gradients_match(loss_fn, stack(), batch, mesh, specs=SPECS[split], microbatches=2)


@pytest.mark.long
@pytest.mark.parametrize("remat", [False, True])
def test_scan_compiles_one_graph_for_all_layers(remat, mesh):
    with fresh_compiler(mesh) as graphs:
        assert_gradients_match(scanned, stack(), torch.randn(6, 4), mesh, plain=plain, compile=True, remat=remat)
        assert 0 < graphs() <= 2  # the first layer's input needs no gradient


@pytest.mark.long
@pytest.mark.float32
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("how", ["bf16", "fp16", "autocast"])
def test_16_bits_give_what_unstacked_layers_give(how, ranks):
    def unstacked(layers, x):
        return loop(lambda column: column, fz.gathered(block))(layers, x)

    def gradients(loss_fn, params):
        cast = torch.autocast("cpu", enabled=how == "autocast")
        options = {"precision": None if how == "autocast" else fz.Precision(how, loss_scale=16)}
        trainer = fz.zero(cast(loss_fn), fz.optim.sgd(), shared_mesh(data=ranks), **options)
        return fz.unshard(trainer.gradients(trainer.init(params), x)[2])

    params, x = stack(), torch.randn(6, 4)
    apart = gradients(unstacked, {name: [layer.clone() for layer in leaf] for name, leaf in params.items()})
    torch.testing.assert_close(gradients(scanned, params), {name: torch.stack(x) for name, x in apart.items()})


@pytest.mark.long
@pytest.mark.parametrize("split", SPECS)
def test_the_transforms_of_a_scan(split, mesh):
    params, vector, x = stack(), stack(), torch.randn(6, 4)
    sharded = fz.shard(params, SPECS[split] or fz.P("data"), mesh)
    grad = torch.func.grad(plain)
    assert_close(fz.evaluate(scanned)(sharded, x), plain(params, x))
    assert_close(fz.unshard(fz.value_and_grad(scanned, remat=True)(sharded, x)[1]), grad(params, x))
    assert_close(fz.jvp(scanned)(sharded, vector, x), torch.func.jvp(lambda p: plain(p, x), (params,), (vector,)))
    expected = torch.func.jvp(lambda p: grad(p, x), (params,), (vector,))[1]
    assert_close(fz.unshard(fz.hvp(scanned)(sharded, vector, x)), expected)
    expected = torch.func.vmap(grad, (None, 0))(params, x[:, None])
    assert_close(fz.unshard(fz.per_example_grads(scanned)(sharded, x)), expected)
    row_by_row = fz.per_example_grads(lambda p, x: scanned(p, x * bool(x.sum())))  # which vmap cannot run
    assert_close(fz.unshard(row_by_row(sharded, x)), expected)


def with_input_penalty(loss_fn):
    return lambda params, x: torch.func.grad(loss_fn, 1)(params, x).square().mean()


def after_an_inner_step(loss_fn):
    def adapted(params, x):
        grads = torch.autograd.grad(loss_fn(params, x), list(params.values()), create_graph=True)
        return loss_fn({name: params[name] - 0.1 * grad for name, grad in zip(params, grads, strict=True)}, x)

    return adapted


def with_a_slope(loss_fn):
    def slope(params, x):
        ones = {name: torch.ones(leaf.shape) for name, leaf in params.items()}
        return torch.func.jvp(lambda params: loss_fn(params, x), (params,), (ones,))[1]

    return slope


@pytest.mark.long
@pytest.mark.parametrize("wrap", [with_input_penalty, after_an_inner_step, with_a_slope])
def test_derivatives_inside_the_loss(wrap, mesh):
    if wrap is not with_input_penalty:
        warnings.filterwarnings("ignore", "The loss indexes these stacked")
    assert_gradients_match(wrap(scanned), stack(), torch.randn(6, 4), mesh, plain=wrap(plain))


def hooked(leaf):
    layers = list(leaf)
    layers[1].register_hook(lambda grad: -2 * grad)
    return layers


WHOLE = {
    "transposed first": loop(lambda x: list(x.transpose(1, -1).transpose(1, -1) if x.ndim > 1 else x)),
    "inside gathered": fz.gathered(scanned),
    "indexed inside gathered": fz.gathered(plain),
    "a hook on a layer": loop(hooked),
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("loss", WHOLE)
def test_a_stack_that_is_held_whole_is_right_and_is_named(loss, mesh):
    with pytest.warns(fz.TrainingWarning, match="whole: w[.] Pass them to fz.scan"):
        assert_gradients_match(WHOLE[loss], stack(), torch.randn(6, 4), mesh)


class Stacked(nn.Module):
    def __init__(self, depth=5, width=4):
        super().__init__()
        self.w, self.b, self.s = map(nn.Parameter, stack(depth, width).values())
        self.seen = nn.Buffer(torch.zeros(depth, width))

    def forward(self, x):
        def counting(h, layer):
            layer["seen"].add_(h.detach().mean(0))
            return block(h, layer)

        return finish(*fz.scan(counting, x, {"w": self.w, "b": self.b, "s": self.s, "seen": self.seen}))


@pytest.mark.long
@pytest.mark.parametrize("remat", [False, True])
def test_a_module_may_scan_its_own_weights_and_buffers(remat, mesh):
    module, x = Stacked(), torch.randn(6, 4)
    params, apply = fz.functional(module)
    trainer = fz.zero(apply, fz.optim.sgd(), mesh, remat=remat)
    with fz.trace(mesh) as trace:
        state, _, grads = trainer.gradients(trainer.init(params), x)
    module(x).backward()
    assert_close(fz.unshard(grads)["w"], module.w.grad)
    assert_close(fz.unshard(state.params)["seen"].data, module.seen.data)
    moved = {name for event in trace.events for name in event.leaves}
    assert "w[4]" in moved and "w" not in moved


WIDTH = 256  # so that each matrix travels alone
MATRIX = WIDTH * WIDTH * 8


def traced_step(loss_fn, params, **options):
    """The trace of a step that prefetches, and the largest tensor that a rank makes in it."""
    mesh, x = shared_mesh(True, data=2), torch.randn(4, WIDTH)
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, **options)
    state = trainer.init(params)
    trainer.gradients(state, x)
    with fz.trace(mesh) as trace:
        counts = counts_of(lambda: trainer.gradients(state, x), mesh)
    return trace, counts.largest


@pytest.mark.sweep(1)
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("split", SPECS)
@pytest.mark.parametrize("loss", ["scan", "indexed", "unbound, gathered"])
@pytest.mark.long
def test_a_stack_costs_what_separate_layers_cost(loss, split, remat):
    params, remat = stack(8, WIDTH), remat and loss != "indexed"
    trace, largest = traced_step(BY_LAYER[loss], params, specs=SPECS[split], remat=remat)
    separate = {name: [layer.clone() for layer in leaf] for name, leaf in params.items()}
    usual, _ = traced_step(loop(list, fz.gathered(block)), separate, remat=remat)
    assert MATRIX <= trace.peak_gathered_bytes < 3.1 * MATRIX
    assert MATRIX <= largest <= 4 * MATRIX  # a rank's shard of the gradient
    sent, sent_usually = (sum(event.bytes for event in each.events) for each in (trace, usual))
    assert sent <= sent_usually + MATRIX * (1.01 if loss == "indexed" else 0.01)  # it gathers the last matrix twice
