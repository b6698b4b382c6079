"""Updates that are easy to get silently wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from tests.support import models, reference
from tests.support.checks import assert_close, assert_equal, assert_gradients_match
from tests.support.meshes import shared_mesh

pytestmark = pytest.mark.sweep


def whole_batch_gradients(loss_fn, params, batch):
    return reference.mean_loss_and_gradients(loss_fn, params, batch, ranks=1)


@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 4), (2, 2), (4, 1)])
def test_the_mean_over_unmasked_tokens(stage, ranks, microbatches):
    targets = torch.randint(4, (4, 12))
    targets[torch.arange(12) >= torch.tensor([1, 7, 0, 12])[:, None]] = -100
    params, batch = models.mlp(), {"x": torch.randn(4, 12, 4), "targets": targets}

    def mean(params, batch):
        return F.cross_entropy(models.forward(params, batch["x"]).flatten(0, 1), batch["targets"].flatten())

    def loss_fn(params, batch):
        return fz.Loss(mean(params, batch), weight=(batch["targets"] != -100).sum())

    trainer = fz.zero(loss_fn, fz.optim.sgd(), shared_mesh(data=ranks), stage=stage, microbatches=microbatches)
    _, metrics, grads = trainer.gradients(trainer.init(params), batch)
    assert_close((metrics.loss, fz.unshard(grads)), whole_batch_gradients(mean, params, batch))


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_batch_may_have_fewer_rows_than_microbatches(mesh, stage, rows):
    params, batch = models.mlp(), models.regression(rows)
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh, stage=stage, microbatches=3)
    _, metrics, grads = trainer.gradients(trainer.init(params), batch)
    assert_close((metrics.loss, fz.unshard(grads)), whole_batch_gradients(models.mse, params, batch))


@pytest.mark.parametrize("axes", [{"data": 3}, {"replica": 2, "data": 2}], ids=str)
def test_a_replicated_leaf_counts_once_in_the_norm(stage, axes):
    params, batch = models.mlp(), models.regression()
    _, grads = whole_batch_gradients(models.mse, params, batch)
    norm = math.sqrt(sum(grad.square().sum() for grad in grads.values()))
    specs = {"w0": fz.P("data"), "w1": fz.P(), "b0": fz.P(), "b1": fz.P("data")}
    trainer = fz.zero(models.mse, fz.optim.sgd(1), shared_mesh(**axes), stage=stage, specs=specs, clip_norm=norm / 10)
    state, metrics = trainer.step(trainer.init(params), batch)
    assert_close(metrics.grad_norm, norm)
    assert_close(fz.unshard(state.params), {k: params[k] - grads[k] * norm / 10 / (norm + 1e-6) for k in params})


@pytest.mark.parametrize(
    "frozen", ["base", ["ba*"], lambda path, leaf: leaf.size(0) == leaf.size(1) and leaf.requires_grad, None]
)
def test_a_frozen_base_with_an_adapter(mesh, stage, frozen):
    base = torch.randn(4, 4)
    params = {"a": torch.randn(4, 2), "b": torch.randn(2, 4)}
    oracle = torch.optim.AdamW([x.clone().requires_grad_() for x in params.values()], 0.01, weight_decay=0.5)
    params["base"] = base if frozen else nn.Parameter(base, requires_grad=False)

    def loss_fn(params, batch):
        assert not params["base"].requires_grad
        return (batch["x"] @ (params["base"] + params["a"] @ params["b"]) - batch["y"]).square().mean()

    trainer = fz.zero(loss_fn, fz.optim.adamw(0.01, weight_decay=0.5), mesh, stage=stage, frozen=frozen)
    state, batch, (a, b) = trainer.init(params), models.regression(), oracle.param_groups[0]["params"]
    for _ in range(3):
        state, _ = trainer.step(state, batch)
        oracle.zero_grad()
        loss_fn({"base": base, "a": a, "b": b}, batch).backward()
        oracle.step()
    trained = fz.unshard(state.params)
    assert_equal(trained["base"].data, base)
    assert_close((trained["a"], trained["b"]), (a.data, b.data))
    assert state.params["base"].spec == (fz.P("data") if stage else fz.P())
    assert (
        trainer.gradients(state, batch)[2]["base"] is state.opt_state.mu["base"] is state.opt_state.nu["base"] is None
    )


@pytest.mark.parametrize("strict", [False, True], ids=["gloo", "as nccl"])
def test_odd_shapes_on_four_ranks(stage, strict):
    params = {name: torch.randn(shape) for name, shape in zip("abcd", [(), (1,), (0, 8), (5, 3)], strict=True)}

    def loss_fn(params, batch):
        return (batch["x"].mean() + sum(leaf.sin().sum() for leaf in params.values())).square()

    mesh, batch = shared_mesh(strict, data=4), models.regression()
    trainer = fz.zero(loss_fn, fz.optim.sgd(0.1), mesh, stage=stage, clip_norm=0.5)
    state, _ = trainer.step(trainer.init(params), batch)
    _, grads = reference.mean_loss_and_gradients(loss_fn, params, batch, 4)
    scale = 0.5 / (torch.nn.utils.get_total_norm(grads.values()) + 1e-6)
    assert scale < 1
    assert_close(fz.unshard(state.params), {name: params[name] - 0.1 * scale * grads[name] for name in params})


def test_large_leaves_travel_alone(mesh, stage):
    assert_gradients_match(models.mse, models.mlp(width=200), models.regression(width=200), mesh, stage=stage)


def test_two_leaves_whose_gradients_share_memory(mesh, stage):
    def loss_fn(params, batch):
        return (batch["x"] @ (params["a"] + params["b"])).square().mean()

    params = {"a": torch.randn(4), "b": torch.randn(4)}
    assert_gradients_match(loss_fn, params, models.regression(), mesh, stage=stage, specs=fz.P())


def test_a_sparse_gradient(mesh, stage):
    def loss_fn(params, batch, sparse=True):
        return F.embedding(batch["ids"], params["table"], sparse=sparse).square().mean()

    params, batch = {"table": torch.randn(5, 2)}, {"ids": torch.randint(5, (6,))}
    assert_gradients_match(loss_fn, params, batch, mesh, stage=stage, plain=lambda p, b: loss_fn(p, b, False))


def test_an_optimizer_that_is_not_elementwise_sees_whole_leaves(mesh, stage):
    def update(grads, state, params):
        norms = {name: grad.norm() for name, grad in grads.items()}
        return {name: -grad / norms[name] for name, grad in grads.items()}, {"gram": grads["w0"].T @ grads["w0"]}

    params, batch = models.mlp(), models.regression()
    trainer = fz.zero(models.mse, fz.optim.Transform(lambda p: {"gram": torch.zeros(4, 4)}, update), mesh, stage=stage)
    state = fz.unshard(trainer.step(trainer.init(params), batch)[0])
    updates, opt_state = update(whole_batch_gradients(models.mse, params, batch)[1], None, None)
    assert_close((state.params, state.opt_state), ({k: params[k] + updates[k] for k in params}, opt_state))
