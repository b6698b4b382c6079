"""The transforms stay sharded: what a rank holds whole does not grow with the depth."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from tests.support import models
from tests.support.meshes import shared_mesh
from tests.support.storages import peaks_of

pytestmark = pytest.mark.sweep

WIDTH = 192  # so that each matrix's gradient travels alone
MATRIX = WIDTH * WIDTH * 8

LAYERS = {
    "bare": models.layer,
    "gathered": fz.gathered(models.layer),
    "remat": fz.remat(fz.gathered(models.layer)),
    "checkpoint": lambda *args: checkpoint(fz.gathered(models.layer), *args, use_reentrant=False),
}
TRANSFORMS = {
    "jvp": lambda loss_fn, params, batch: fz.jvp(loss_fn)(params, params, batch),
    "hvp": lambda loss_fn, params, batch: fz.hvp(loss_fn)(params, params, batch),
    "per_example_grads": lambda loss_fn, params, batch: fz.per_example_grads(loss_fn)(params, batch),
}


class NoteMatrices(TorchDispatchMode):
    """Whatever else is the size of a weight: its gradients, or a copy."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            type(result) is torch.Tensor
            and result.shape[-2:] == (WIDTH, WIDTH)
            and result.stride(-1)
            and not result.is_meta
        ):
            fz.runtime.rank.running_rank("a test").note("matrices", result)
        return result


@pytest.mark.sweep(1)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_neither_weights_nor_gradients_pile_up(transform, layer):
    mesh, batch = shared_mesh(True, data=2), models.regression(4, WIDTH)

    def loss_fn(params, batch):
        rank = fz.runtime.rank.running_rank("a test")
        if not torch.utils._python_dispatch._get_current_dispatch_mode():
            rank.cleanup.enter_context(NoteMatrices())
        return models.forward(params, batch["x"], LAYERS[layer]).square().mean()

    def peaks(depth):
        params = fz.shard(models.mlp(depth, WIDTH), fz.P("data"), mesh)
        return peaks_of(lambda: TRANSFORMS[transform](loss_fn, params, batch), mesh)

    shallow, deep = peaks(4), peaks(12)
    assert shallow == deep and MATRIX <= deep["gathered"] < 6.1 * MATRIX
    assert transform == "jvp" or deep["matrices"] >= MATRIX


def test_jvp_keeps_no_activations():
    mesh = shared_mesh(True, data=2)

    def layer(w, b, h):
        fz.runtime.rank.running_rank("a test").note("activations", torch.func.debug_unwrap(h))
        return models.layer(w, b, h)

    def peak(depth):
        params, x = fz.shard(models.mlp(depth), fz.P("data"), mesh), torch.ones(4, 4)
        return peaks_of(lambda: fz.jvp(lambda p, x: models.forward(p, x, layer).mean())(params, params, x), mesh)

    assert peak(4)["activations"] == peak(12)["activations"]


@pytest.mark.long
@pytest.mark.parametrize(("transform", "gradients"), [("jvp", 0.7), ("hvp", 2.7), ("per_example_grads", 1.4)])
def test_a_modules_blocks_are_gathered_once_a_pass(transform, gradients):
    mesh, tokens = shared_mesh(True, data=2), torch.randint(8, (4, 4))

    def traced(layers, call):
        params, apply = fz.functional(GPT(8, 4, 32, layers, heads=2), mesh)
        with fz.trace(mesh) as trace:
            for _ in range(2):
                call(lambda p, x: next_token_loss(apply(p, x), x), params, tokens)
        return trace

    shallow, deep = (traced(layers, TRANSFORMS[transform]) for layers in (3, 6))
    assert shallow.peak_gathered_bytes == deep.peak_gathered_bytes
    assert deep.bytes_sent < gradients * traced(6, lambda f, *args: fz.value_and_grad(f)(*args)).bytes_sent
