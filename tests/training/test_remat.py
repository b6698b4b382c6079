"""`remat=` changes no gradient, whatever a layer does, and it saves memory without another gather."""

import contextvars
import itertools
import random
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.nn.wrap_policy import find_layers, find_units
from tests.support import models
from tests.support.checks import assert_close, assert_equal
from tests.support.compiler import fresh_compiler
from tests.support.meshes import shared_mesh
from tests.support.operations import counts_of

pytestmark = pytest.mark.filterwarnings("error::fzero.TrainingWarning")

WIDTH = 4


class Block(nn.Module):
    """`body(self, x, ...)` is its forward."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.up, self.down = body, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        for name, make in parts.items():
            setattr(self, name, make())

    def mlp(self, x):
        return self.down(self.up(x).tanh()).sin()

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def in_turn(blocks, x):
    for block in blocks:
        x = block(x)
    return x.square().mean()


class Stack(nn.Module):
    def __init__(self, body=Block.mlp, loop=in_turn, depth=3, **parts):
        super().__init__()
        self.loop, self.first = loop, nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(body, **parts) for _ in range(depth))

    def forward(self, x):
        return self.loop(self.blocks, self.first(x))


def assert_remat_changes_nothing(loss_fn, params, batch, mesh, check=assert_close, remat=True, **options):
    """Twice, since the second step prefetches. The step without `remat` is held to plain PyTorch elsewhere."""
    results = []
    for share in (False, remat):
        trainer = fz.zero(loss_fn, fz.optim.sgd(0.1), mesh, remat=share, **options)
        state, _ = trainer.step(trainer.init(params), batch)
        state, metrics, grads = trainer.gradients(state, batch)
        results.append([metrics.loss, *fz.tree.flatten(fz.unshard((state.params, grads))).leaves])
    assert metrics.grad_norm > 0
    check(results[1], results[0])


def assert_module_unchanged(module, mesh, **options):
    params, apply = fz.functional(module)
    x = torch.randn(12, WIDTH).to(params["first.weight"].dtype)
    assert_remat_changes_nothing(apply, params, x, mesh, **options)


def with_running_mean(self, x):
    scale = 1 + self.mean.clone()
    self.mean = 0.5 * self.mean + x.detach().mean(0)
    self.table.data.mul_(0.9)
    self.count += 1
    return (self.mlp(x * scale) @ self.table.clone() * self.count.item()).sin()


def with_penalty(self, x):
    hidden = self.up(x).tanh()
    self.penalty, self.unused = hidden.sin().square().mean(), hidden.cos()
    return self.down(hidden)


def with_history(self, x, *, history, scale, name):
    history.append(self.mlp(x + sum(history)))
    return {"h": history[-1].sin() * scale, "name": name, "nothing": None}


def through_history(blocks, x):
    history = []
    for index, block in enumerate(blocks):
        x = block(x, history=history, scale=index + 1, name="block")["h"]
    return x.mean() + history[0].square().mean()


def with_a_buffer_filled_in_place(blocks, x):
    memory = torch.zeros(len(blocks), WIDTH)
    for index, block in enumerate(blocks):
        x = block(x, memory, index)
    return x.square().mean()


def filling(self, x, memory, index):
    memory[index] += x.detach().mean(0)
    return self.mlp(x * memory.sum(0))


def with_changing_settings(blocks, x):
    """One block three times, with another attribute, mode and hook each time."""
    block = blocks[0]
    for scale in (1.0, 2.0, 3.0):
        block.scale = scale
        x = block.train(scale > 1)(x)
        block.up.register_forward_hook(lambda module, args, output: output * 0.9)
    return in_turn([], x)


def with_inner_gradient(self, x):
    (slope,) = torch.autograd.grad(self.mlp(x).sum(), x, create_graph=True)
    return x + slope


def with_gradient_penalty(blocks, x):
    loss = in_turn(blocks, x)
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().mean()


def with_math_attention(blocks, x):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return in_turn(blocks, x)


def attending(self, x):
    heads = self.mlp(x)[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads)[0, 0]


def routed(self, x):
    return self.experts[int(x.sum() > 0)](self.mlp(x))


def tied():
    stack = Stack()
    stack.blocks[2].up.weight = stack.blocks[0].down.weight = stack.first.weight
    stack.blocks[1].requires_grad_(False)
    return stack


def wrapped():
    stack = Stack()
    stack.blocks = nn.ModuleList(map(checkpoint_wrapper, stack.blocks))
    return stack


def checkpointed(reentrant):
    return lambda blocks, x: in_turn([lambda x, f=f: checkpoint(f, x, use_reentrant=reentrant) for f in blocks], x)


def buffer(*shape):
    return lambda: nn.Buffer(torch.rand(shape))


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


MODULES = {
    "buffers": lambda: Stack(with_running_mean, mean=buffer(4), table=buffer(4, 4), count=buffer()),
    "arguments that it fills": lambda: Stack(with_history, through_history),
    "random numbers": lambda: Stack(
        lambda self, x: F.dropout(self.mlp(x), 0.3).sin() * random.random() * np.random.rand()
    ),
    "batch norm": lambda: Stack(lambda self, x: self.norm(self.mlp(x)), norm=lambda: nn.BatchNorm1d(WIDTH)),
    "sync batch norm": lambda: Stack(lambda self, x: self.norm(self.mlp(x)), norm=lambda: nn.SyncBatchNorm(WIDTH)),
    "spectral norm": lambda: Stack(
        lambda self, x: self.normed(self.mlp(x)).sin(),
        lambda blocks, x: in_turn([*blocks, *blocks], x),
        normed=lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    ),
    "a stored penalty": lambda: Stack(
        with_penalty, lambda blocks, x: in_turn(blocks, x) + sum(block.penalty for block in blocks)
    ),
    "an input changed in place": lambda: Stack(
        lambda self, x: self.mlp(F.leaky_relu(x, 0.5, inplace=True)), lambda blocks, x: in_turn(blocks, x)
    ),
    "a tensor that it fills": lambda: Stack(filling, with_a_buffer_filled_in_place),
    "changing settings": lambda: Stack(
        lambda self, x: F.dropout(self.mlp(x * self.scale), 0.5, self.training).sin(), with_changing_settings, depth=2
    ),
    "a gradient inside": lambda: Stack(with_inner_gradient),
    "a gradient penalty": lambda: Stack(loop=with_gradient_penalty),
    "a choice of attention": lambda: Stack(attending, with_math_attention),
    "branches": lambda: Stack(
        routed,
        lambda blocks, x: in_turn(blocks[int(x.sum() > 0) :], x),
        experts=lambda: nn.ModuleList([mlp(), mlp()]),
    ),
    "tied and frozen": tied,
    "checkpoint inside": lambda: Stack(lambda self, x: checkpoint(self.mlp, x, use_reentrant=False)),
    "reentrant inside": lambda: Stack(lambda self, x: checkpoint(self.mlp, x, use_reentrant=True)),
    "checkpoint outside": lambda: Stack(loop=checkpointed(False)),
    "reentrant outside": lambda: Stack(loop=checkpointed(True)),
    "checkpoint wrapper": wrapped,
}


@pytest.mark.sweep(4)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", MODULES)
def test_remat_changes_no_gradient_and_no_buffer(name, stage, mesh):
    assert_module_unchanged(MODULES[name](), mesh, stage=stage, microbatches=2)


@pytest.mark.long
@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("remat", [True, 0.5])
@pytest.mark.parametrize("name", ["buffers", "branches"])
def test_remat_at_the_lower_stages_and_for_a_share(name, remat, stage, mesh):
    assert_module_unchanged(MODULES[name](), mesh, stage=stage, remat=remat)


@pytest.mark.long
@pytest.mark.float32
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["batch norm", "a gradient penalty", "random numbers"])
def test_remat_changes_no_bit_in_mixed_precision(name, precision, mesh):
    assert_module_unchanged(MODULES[name](), mesh, check=assert_equal, precision=fz.Precision(precision, loss_scale=16))


@pytest.mark.long
@pytest.mark.float32
def test_remat_changes_no_bit_under_autocast(mesh):
    params, apply = fz.functional(Stack())
    loss_fn = torch.autocast("cpu")(lambda params, x: apply(params, x).float())
    assert_remat_changes_nothing(loss_fn, params, torch.randn(6, WIDTH), mesh, check=assert_equal)


def dropping(self, x):
    return F.dropout(self.mlp(x), 0.3).sin()


@pytest.mark.long
@pytest.mark.parametrize("name", ["dropout", "batch norm", "a stored penalty", "arguments that it fills"])
def test_remat_of_compiled_layers(name, mesh):
    with fresh_compiler(mesh) as graphs:
        assert_module_unchanged(Stack(dropping) if name == "dropout" else MODULES[name](), mesh, compile=True)
        assert graphs()


def with_closures(params, x):
    """Each thing that the layer reads from outside has moved on by the time of backward."""
    context, generator, table, seen = x @ params["w0"], torch.Generator().manual_seed(1), np.ones(1), []
    setting = contextvars.ContextVar("setting", default=1.0)

    def layer(w, b, h):
        seen.append(h)
        noise = torch.rand(WIDTH, generator=generator)
        return models.layer(w, b, (h + context + params["b0"]) * noise * scale * len(seen) * table[0] * setting.get())

    for scale in (1, 2, 3):
        setting.set(scale / 2)
        x = fz.gathered(layer)(params["w1"], params["b1"], x)
        table += 1
    return x.mean()


@pytest.mark.sweep(1)
def test_a_gathered_function_sees_what_it_closed_over_at_the_time(stage, mesh):
    assert_remat_changes_nothing(with_closures, models.mlp(), torch.randn(6, WIDTH), mesh, stage=stage)


@pytest.mark.long
def test_a_cross_entropy_inside_a_layer_still_weighs_its_labels(mesh):
    def loss_fn(params, batch):
        return fz.gathered(lambda w, x: F.cross_entropy(x @ w, batch["y"]))(params["w0"], batch["x"])

    batch = {"x": torch.randn(6, WIDTH), "y": torch.tensor([0, 1, -100, 2, -100, -100])}
    params = {"w0": torch.randn(WIDTH, WIDTH)}
    grads = fz.value_and_grad(loss_fn, remat=True)(fz.shard(params, fz.P("data"), mesh), batch)[1]
    assert_close(fz.unshard(grads), torch.func.grad(loss_fn)(params, batch))


def with_inner_transform(self, x):
    self.count += 1
    return F.dropout(x, 0.2) * self.count.item() + torch.func.grad(lambda x: self.mlp(x).sum())(x)


def through_an_iterator(blocks, x):
    scales = itertools.count(1)
    return in_turn([lambda x, block=block: block(x, scales) for block in blocks], x)


KEPT = {
    "use a transform": lambda: Stack(with_inner_transform, count=buffer()),
    "under a torch.func": lambda: Stack(loop=lambda blocks, x: torch.func.grad(in_turn, 1)(blocks, x).square().mean()),
    "an iterator": lambda: Stack(lambda self, x, scales: self.mlp(x * next(scales)), through_an_iterator),
    "no layers": lambda: Stack(depth=0),
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("cause", KEPT)
@pytest.mark.long
def test_layers_that_cannot_be_recomputed_are_right_and_are_reported(cause, mesh):
    with pytest.warns(fz.TrainingWarning, match=f"remat= kept activations.*{cause}"):
        assert_module_unchanged(KEPT[cause](), mesh)


def differently_in_backward(self, x):
    return self.mlp(x if torch._C._current_graph_task_id() < 0 else x[:1])


def spoiling(self, x):
    return self.mlp(x).tanh().mul_(2).sin()


@pytest.mark.long
@pytest.mark.parametrize(
    ("body", "message"),
    [(differently_in_backward, r"ran Block again.*\(4, 4\), then .*\(1, 4\)"), (spoiling, "Block changed a tensor in")],
)
def test_a_layer_that_would_get_a_wrong_gradient_is_refused(body, message, mesh):
    with pytest.raises(fz.UsageError, match=message):
        params, apply = fz.functional(Stack(body))
        trainer = fz.zero(apply, fz.optim.sgd(), mesh, remat=True)
        trainer.step(trainer.init(params), torch.randn(12, WIDTH))


ROWS, DEPTH = 1024, 10
ACTIVATION = ROWS * WIDTH * 8


def long_chain(self, x):
    x = self.up(x).tanh()
    for _ in range(6):
        x = x.sin()
    self.unused = x.mean()
    return self.down(x)


def measured(module, **options):
    """A step's operations and memory on one rank, and its collectives."""
    params, apply = fz.functional(module)
    mesh = shared_mesh(True, data=2)
    x = torch.randn(2 * ROWS * options.get("microbatches", 1), WIDTH)
    trainer = fz.zero(lambda p, x: apply(p, x).mean(), fz.optim.sgd(), mesh, **options)
    state, _ = trainer.step(trainer.init(params), x)
    with fz.trace(mesh) as trace:
        counts = counts_of(lambda: trainer.step(state, x), mesh)
    return counts, trace


def gathers(trace):
    return sum(event.kind == "all_gather" for event in trace.events)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("remat", "recomputed"), [(True, 10), (0.3, 3), (0.01, 1)])
def test_a_share_of_the_layers_runs_twice_and_keeps_only_its_input(remat, recomputed, stage):
    module = Stack(long_chain, depth=DEPTH)
    (usual, usual_trace), (counts, trace) = (measured(module, stage=stage, remat=share) for share in (False, remat))
    assert (usual.calls["tanh"], counts.calls["tanh"]) == (DEPTH, DEPTH + recomputed)
    # A layer saves 8 tensors. One that is being recomputed has them all again.
    assert usual.peak > 8 * DEPTH * ACTIVATION
    assert counts.peak < usual.peak - 7 * (recomputed - 1) * ACTIVATION + ACTIVATION
    assert gathers(trace) == gathers(usual_trace) and trace.peak_gathered_bytes <= 1.2 * usual_trace.peak_gathered_bytes


@pytest.mark.long
def test_what_a_layer_stores_does_not_keep_its_microbatch():
    one, several = (measured(Stack(long_chain, depth=DEPTH), remat=True, microbatches=n)[0].peak for n in (1, 4))
    assert several < one + 4 * ACTIVATION  # the rest of the batch


@pytest.mark.long
@pytest.mark.parametrize("name", ["checkpoint inside", "checkpoint outside", "reentrant outside", "checkpoint wrapper"])
def test_a_models_own_checkpoints_do_not_make_a_third_run(name):
    (usual, usual_trace), (counts, trace) = (measured(MODULES[name](), remat=remat) for remat in (False, True))
    assert counts.calls["tanh"] == usual.calls["tanh"] == 6 and gathers(trace) <= gathers(usual_trace)


@pytest.mark.long
def test_a_gradient_penalty_keeps_no_gathered_weight():
    shallow, deep = (measured(Stack(loop=with_gradient_penalty, depth=n), remat=True)[1] for n in (4, 12))
    assert shallow.peak_gathered_bytes == deep.peak_gathered_bytes


@pytest.mark.long
def test_a_sequential_of_plain_modules_is_recomputed_in_segments(mesh):
    def modules():
        return (
            nn.Linear(WIDTH, WIDTH),
            nn.BatchNorm1d(WIDTH),
            nn.ELU(inplace=True),
            nn.Dropout(0.1),
            nn.Tanh(),
            nn.GELU(),
        )

    module = nn.Sequential(*(each for _ in range(DEPTH) for each in modules()))
    usual, counts = (measured(module, remat=remat)[0] for remat in (False, True))
    assert counts.calls["tanh"] == 2 * DEPTH and counts.peak < usual.peak / 2
    params, apply = fz.functional(module)
    assert_remat_changes_nothing(lambda p, x: apply(p, x).mean(), params, torch.randn(12, WIDTH), mesh)


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return x


def several(make, count=2):
    return nn.ModuleList(make() for _ in range(count))


def with_experts():
    return Parts(attention=nn.Linear(2, 2), moe=Parts(experts=several(mlp, 8)))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: Parts(layers=several(with_experts), head=nn.Linear(2, 2)), "layers.0 layers.1"),
        (lambda: Parts(layers=several(lambda: Block(None), 1)), "layers.0"),
        (lambda: Parts(stages=several(lambda: Stack(depth=2))), "stages.?.blocks.?"),
        (lambda: Parts(encoder=Stack(depth=2), decoder=Stack(depth=2)), "??coder.blocks.?"),
        (lambda: Parts(first=Block(None), second=Block(None)), "first second"),
        (lambda: Parts(features=mlp(), classifier=mlp()), "features classifier"),
    ],
)
def test_which_modules_are_layers(build, expected):
    module = build()
    names = [name for name, _ in module.named_modules()]
    found = [names[index] for indices in find_layers(module, find_units(module)) for index in indices]
    assert found == [name for name in names if any(fnmatch(name, glob) for glob in expected.split())]
