"""Every way to reach a stage 3 leaf's memory gives its values, or raises. None ends the rank."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import fzero as fz
from tests.support import models, reference
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import shared_mesh


def as_data(w):
    other = torch.empty(w.shape)
    other.data = w
    return other


def through_parameters(w):
    layer = nn.Linear(3, 2, bias=False)
    nn.utils.vector_to_parameters(w.flatten(), layer.parameters())
    return layer.weight


def saved_and_loaded(w):
    torch.save(w, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


WORK = {
    "from_dlpack": lambda w: torch.from_dlpack(w),
    "numpy's from_dlpack": lambda w: torch.tensor(np.from_dlpack(w)),
    "set_": lambda w: torch.empty(0).set_(w),
    "as_subclass": lambda w: w.as_subclass(torch.Tensor),
    "Parameter": nn.Parameter,
    "save": saved_and_loaded,
}
RAISE = {
    ".data =": as_data,
    "vector_to_parameters": through_parameters,
    "to_dlpack": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w)),
    "its storage": lambda w: torch.empty(0).set_(w.untyped_storage(), 0, w.shape),
    "its typed storage": lambda w: torch.tensor(w.storage().tolist()[:6]).view(w.shape),
    "an address": lambda w: w + 0 * torch.Tensor.data_ptr(w),
}


def loss_and_gradient(read, mesh, wrap=lambda f: f):
    w = fz.shard(torch.arange(6.0).view(2, 3), fz.P("data"), mesh)
    loss, grad = fz.value_and_grad(lambda w, x: wrap(lambda w: (read(w.detach()).detach() * w).sum())(w))(
        w, torch.ones(3)
    )
    assert_equal([float(loss), fz.unshard(grad)], [55.0, fz.unshard(w)])


@pytest.mark.parametrize("way", WORK)
def test_ways_that_work(mesh, way):
    loss_and_gradient(WORK[way], mesh)


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("way", RAISE)
def test_ways_that_work_only_when_gathered(mesh, way):
    with pytest.raises((fz.UsageError, fz.RankError), match=r"fz\.gathered"):
        loss_and_gradient(RAISE[way], mesh)
    loss_and_gradient(RAISE[way], mesh, fz.gathered)


@pytest.mark.parametrize("write", [lambda w: w.share_memory_(), lambda w: w.apply_(abs)], ids=["share", "apply_"])
def test_ways_that_write(mesh, write):
    with pytest.raises(fz.UsageError, match=r"is sharded here|in place"):
        loss_and_gradient(write, mesh)


def test_a_gradient_that_has_no_memory(stage):
    def loss_fn(p, x):
        return p["signs"].sgn().sum() + (p["w"] * x).mean()

    params, batch = {"signs": torch.randn(400, 400), "w": torch.randn(3)}, torch.randn(4, 3)
    for mesh in (shared_mesh(data=1), shared_mesh(True, data=2)):
        trainer = fz.zero(loss_fn, fz.optim.adamw(0.1, weight_decay=0), mesh, stage=stage, microbatches=2)
        state, _ = trainer.step(trainer.init(params), batch)
        assert_equal(fz.unshard(state.params)["signs"], params["signs"])


@pytest.mark.float32
@pytest.mark.sweep(4)
@pytest.mark.parametrize("frozen", [None, "w*"])
@pytest.mark.parametrize("wrap", [lambda f: f, fz.gathered], ids=["by operation", "gathered"])
@pytest.mark.parametrize("product", [lambda x, w: x @ w.T, nn.functional.linear], ids=["matmul", "linear"])
def test_under_autocast_no_cast_of_a_weight_is_kept(wrap, product, frozen):
    width = 96

    def loss_fn(params, batch):
        layer = wrap(lambda w, b, h: torch.tanh(product(h, w) + b))
        with torch.autocast("cpu", torch.bfloat16), Casts(width * width) as casts:
            loss = models.forward(params, batch["x"], layer).float().square().mean()
            kept = casts.alive()
        return fz.Loss(loss, aux=fz.Max(torch.tensor(kept)))

    params, batch = models.mlp(4, width), models.regression(4, width=width)
    trainer = fz.zero(loss_fn, fz.optim.sgd(), shared_mesh(data=2), frozen=frozen)
    _, metrics, grads = trainer.gradients(trainer.init(params), batch)
    assert metrics.aux == 0 and loss_fn(params | {"b0": params["b0"].clone().requires_grad_()}, batch).aux.value >= 3
    _, expected = reference.mean_loss_and_gradients(lambda p, b: loss_fn(p, b).value, params, batch, ranks=2)
    grads = {name: grad for name, grad in fz.unshard(grads).items() if grad is not None}
    torch.testing.assert_close(grads, {name: expected[name] for name in grads}, rtol=1e-6, atol=1e-9)


class Casts(torch.utils._python_dispatch.TorchDispatchMode):
    """Follows the memory of the casts that have so many elements."""

    def __init__(self, size):
        super().__init__()
        self.size, self.storages = size, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten._to_copy.default and type(result) is torch.Tensor and result.numel() == self.size:
            self.storages.append(torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()))
        return result

    def alive(self):
        return sum(not storage.expired() for storage in self.storages)


@pytest.mark.float32
@pytest.mark.parametrize("wrap", [lambda f: f, fz.gathered], ids=["by operation", "gathered"])
def test_under_autocast_a_cast_can_be_changed_and_has_an_address(mesh, wrap):
    def doubled(w):
        cast = w.bfloat16()
        cast[0].mul_(2)
        assert cast.data_ptr() == cast.untyped_storage().data_ptr()
        (cleared := w.detach().bfloat16()).view(torch.int16).zero_()
        assert not cleared.any()
        return cast.float().sum()

    def loss_fn(w, x):
        with torch.autocast("cpu", torch.bfloat16):
            return wrap(doubled)(w)

    loss, grad = fz.value_and_grad(loss_fn)(fz.shard(torch.ones(2, 2), fz.P("data"), mesh), torch.ones(3))
    assert_close([float(loss), fz.unshard(grad)], [6.0, torch.tensor([[2.0, 2.0], [1.0, 1.0]])])
