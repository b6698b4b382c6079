import collections
import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from tests.support import models, reference
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import shared_mesh

pytestmark = pytest.mark.sweep


def test_a_step_is_its_two_halves(mesh, stage):
    trainer = fz.zero(models.mse, fz.optim.adamw(0.1), mesh, stage=stage, clip_norm=0.01)
    state, batch = trainer.init(models.mlp()), models.regression()
    whole, metrics = trainer.step(state, batch)
    halfway, first, grads = trainer.gradients(state, batch)
    assert (first, metrics.lr) == (metrics._replace(lr=None), 0.1)
    assert [type(value) for value in (*metrics[:3], whole.step)] == [float, float, bool, int]
    for given in (grads, fz.unshard(grads), grads):
        halves, second = trainer.apply_gradients(halfway, given)
        assert_close((fz.unshard(halves), second.grad_norm, second.lr), (fz.unshard(whole), metrics.grad_norm, 0.1))


def test_apply_gradients_skips_what_is_not_finite(mesh):
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh)
    state, metrics = trainer.apply_gradients(trainer.init(torch.ones(3)), torch.tensor([0, 0, math.inf]))
    assert (metrics.skipped, state.step, fz.unshard(state.params).tolist()) == (True, 0, [1, 1, 1])


def test_another_trainer_accepts_the_state(mesh):
    """At another stage and rate, and on another mesh by way of plain tensors."""
    params, batch = models.mlp(), models.regression()
    leaves = {name: leaf.clone().requires_grad_() for name, leaf in params.items()}
    oracle = torch.optim.AdamW(leaves.values(), eps=1e-4)
    state = fz.zero(models.mse, fz.optim.adamw(), mesh).init(params)
    for where, stage, lr in [(mesh, 3, 0.1), (mesh, 0, 0.01), (mesh, 2, 0.05), (shared_mesh(data=2), 1, 0.02)]:
        trainer = fz.zero(models.mse, fz.optim.adamw(lr, eps=1e-4), where, stage=stage)
        state, _ = trainer.step(state if where is mesh else fz.unshard(state), batch)
        oracle.param_groups[0]["lr"] = lr
        reference.gradients(models.mse(leaves, batch), leaves.values())
        oracle.step()
    assert_close(fz.unshard(state.params), {name: leaf.data for name, leaf in leaves.items()})


def test_a_schedule_counts_the_updates_applied(mesh):
    trainer = fz.zero(lambda w, x: (w * x).mean(), fz.optim.sgd(lambda count: 10.0**count), mesh)
    state = trainer.init(torch.tensor(0.0))
    for x in (1.0, math.inf, 1.0):
        state, _ = trainer.step(state, torch.tensor([x]))
    assert (state.step, fz.unshard(state.params).item()) == (2, -11)


@pytest.mark.parametrize("optimizer", [fz.optim.adamw(0.1), fz.optim.sgd(0.1, 0.9)], ids=["fused", "generic"])
def test_a_donated_state_raises_and_nothing_else_is_touched(mesh, stage, optimizer):
    params, batch = models.mlp(), models.regression()
    sharded = fz.shard(params, fz.P("data"), mesh)
    trainer = fz.zero(models.mse, optimizer, mesh, stage=stage, donate=True)
    old = trainer.init(sharded)
    kept = copy.deepcopy(old)
    new, _ = trainer.step(old, batch)
    for use in (lambda: trainer.step(old, batch), lambda: fz.unshard(old.params)):
        with pytest.raises(fz.UsageError, match=r"donated.*\n  (params\.)?b0\n"):
            use()
    assert_equal(fz.unshard((sharded, kept.params)), (params, params))
    assert_equal(fz.unshard(trainer.step(kept, batch)[0]), fz.unshard(new))


def test_init_copies_unless_told_to_donate(mesh):
    trainer, plain = fz.zero(models.mse, fz.optim.sgd(), mesh), torch.ones(3)
    state = trainer.init(plain)
    plain.zero_()
    successor = trainer.init(state.params, donate=True)
    assert_equal(fz.unshard(successor.params), torch.ones(3))
    with pytest.raises(fz.UsageError, match="donated"):
        fz.unshard(state.params)


def test_meta_tensors_give_an_abstract_state(mesh):
    trainer = fz.zero(models.mse, fz.optim.adamw(), mesh)
    state = trainer.init(torch.empty(10**7, 10**5, device="meta"))
    assert (state.opt_state.mu.shape, state.opt_state.mu.spec) == ((10**7, 10**5), fz.P("data"))
    with pytest.raises(fz.UsageError, match="abstract"):
        trainer.step(state, models.regression())


def test_random_numbers_depend_on_the_seed_the_step_and_the_piece_alone(mesh):
    def draws(seed=0, step=0, stage=3):
        def loss_fn(w, x):
            return fz.Loss(w.sum(), aux=torch.rand(1))

        trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, microbatches=2, seed=seed, stage=stage)
        return trainer.step(trainer.init(torch.ones(3)).replace(step=step), torch.ones(6))[1].aux.tolist()

    assert len({*draws(), *draws(seed=1), *draws(step=1)}) == 18
    assert draws() == draws() == draws(stage=0)


def test_backward_uses_the_dropout_mask_of_forward(mesh, stage):
    def loss_fn(w, x):
        kept = fz.remat(lambda w: F.dropout(w))(w)
        return fz.Loss(kept.sum(), aux=kept[None])

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=stage)
    _, metrics, grads = trainer.gradients(trainer.init(torch.ones(50)), torch.ones(3))
    assert_close(fz.unshard(grads), metrics.aux.mean(0))


def test_consts_arrive_whole_and_get_no_gradient(mesh, stage):
    def loss_fn(params, batch, teacher, temperature, table):
        target = models.forward(teacher, batch["x"]) * table.mean()
        return (models.forward(params, batch["x"]) / temperature - target).square().mean()

    params, teacher, table, batch = models.mlp(), models.mlp(), torch.randn(5, requires_grad=True), models.regression()
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=stage)
    state = trainer.init(params)
    for given, plain in [(fz.shard(teacher, fz.P("data"), mesh), teacher), (state.params, params)]:
        _, expected = reference.mean_loss_and_gradients(
            lambda p, b, plain=plain: loss_fn(p, b, plain, 2.0, table.detach()), params, batch, 1
        )
        assert_close(fz.unshard(trainer.gradients(state, batch, given, 2.0, table)[2]), expected)


def test_what_a_batch_may_hold_and_how_aux_is_joined(mesh):
    def loss_fn(w, batch):
        assert (batch["none"], batch["k"], batch["scalar"].item()) == (None, 3, 4.0)
        aux = {"mean": batch["x"].mean(), "rows": batch["x"] * 2, "text": batch["text"], "array": batch["array"]}
        batch["x"].zero_()
        return fz.Loss(w.sum(), aux=aux)

    columns = {"x": torch.arange(7.0), "text": list("abcdefg"), "array": np.arange(7)}
    batch = collections.UserDict(columns, none=None, k=3, scalar=torch.tensor(4.0))
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, microbatches=2)
    for given in (batch, fz.local(batch)):
        aux = trainer.step(trainer.init(torch.ones(3)), given)[1].aux
        assert (aux["mean"], aux["text"], aux["array"].tolist()) == (3.0, list("abcdefg"), list(range(7)))
        assert type(aux["mean"]) is float
        assert_equal(aux["rows"], torch.arange(7.0) * 2)


def test_containers_keep_their_attributes_and_consts_are_copies(mesh):
    @dataclasses.dataclass
    class Config:
        temperature: float
        scale = 1.0

        def __post_init__(self):
            self.scale = 1 / self.temperature

    class Columns(dict):
        def __init__(self, **columns):
            super().__init__(**columns)

    def loss_fn(w, batch, config, const):
        return w.mean() * batch["x"].mean() * batch.factor * config.scale * const.mul_(2)

    (batch := Columns(x=torch.ones(6))).factor = 3
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, microbatches=2)
    assert trainer.step(trainer.init(torch.ones(3)), batch, Config(0.25), torch.ones(()))[1].loss == 24


def test_autocast_around_a_call_reaches_the_ranks(mesh):
    w = fz.shard(torch.ones(3, 3, dtype=torch.float32), fz.P("data"), mesh)
    with torch.autocast("cpu", torch.bfloat16):
        assert fz.evaluate(lambda w, x: w @ w)(w, torch.ones(1)).dtype == torch.bfloat16
    assert fz.evaluate(lambda w, x: w @ w)(w, torch.ones(1)).dtype == torch.float32


def test_a_buffer_may_be_replaced_by_a_transposed_tensor(mesh):
    def loss_fn(params, x):
        params["b"] = params["b"].T * 2
        return params["w"].sum()

    trainer, b = fz.zero(loss_fn, fz.optim.sgd(), mesh), torch.arange(4.0).view(2, 2)
    state, _ = trainer.step(trainer.init({"w": torch.ones(1), "b": nn.Buffer(b)}), torch.ones(3))
    assert_equal(fz.unshard(state.params["b"]), b.T * 2)


def test_buffers_are_read_back_and_averaged(mesh, stage):
    def loss_fn(params, x):
        params["seen"] += x.mean()
        params["calls"] = params["calls"] + 1
        return params["w"].sum()

    params = {"w": torch.ones(3), "seen": nn.Buffer(torch.zeros(2)), "calls": nn.Buffer(torch.tensor(0))}
    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, stage=stage, microbatches=2)
    old = trainer.init(params)
    new = fz.unshard(trainer.step(old, torch.arange(6.0))[0].params)
    assert (new["seen"].tolist(), new["calls"].item(), isinstance(new["seen"], nn.Buffer)) == ([5, 5], 2, True)
    assert_equal(fz.unshard(old.params), params)


def test_a_frozen_predicate_is_asked_at_every_step(mesh):
    frozen = {"b"}
    trainer = fz.zero(lambda p, x: p["a"] + p["b"], fz.optim.sgd(1.0), mesh, frozen=lambda path, leaf: path in frozen)
    state, _ = trainer.step(trainer.init({"a": torch.zeros(()), "b": torch.zeros(())}), torch.ones(3))
    frozen.clear()
    assert fz.unshard(trainer.step(state, torch.ones(3))[0].params) == {"a": -2, "b": -1}
