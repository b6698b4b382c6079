"""`remat=` changes no gradient, whatever a layer does, and it saves memory without another gather."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import fzero as fz
from tests.support.checks import assert_close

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
