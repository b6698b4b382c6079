"""Training that runs on without learning says so, once."""

import math
import warnings

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.training.grads.diagnostics import SKIPS_IN_A_ROW, STEPS_WITHOUT_GRADIENT
from tests.support import models
from tests.support.checks import assert_close, assert_equal

pytestmark = pytest.mark.sweep


def warnings_by_step(trainer, params, batches):
    state, said = trainer.init(params), {}
    for step, batch in enumerate(batches, 1):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            state, _ = trainer.step(state, batch)
        assert all((w.category, w.filename) == (fz.TrainingWarning, __file__) for w in caught)
        said |= {step: " ".join(str(w.message) for w in caught)} if caught else {}
    return said


@pytest.mark.parametrize(
    ("loss_fn", "options", "cause"),
    [
        (lambda p, b: models.mse(p, b).detach(), {}, "detached"),
        (lambda p, b: models.mse(p, b).item(), {}, "detached"),
        (models.mse, {"frozen": "*"}, "every leaf is frozen"),
        (lambda p, b: fz.Loss(models.mse(p, b), weight=0), {}, "weight 0"),
        (lambda p, b: models.mse(p, b) * 0, {}, "nothing that trains affects the loss"),
    ],
)
def test_all_zero_gradients_warn(mesh, stage, loss_fn, options, cause):
    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, stage=stage, **options)
    said = warnings_by_step(trainer, models.mlp(), [models.regression()] * 3)
    assert list(said) == [1] and cause in said[1] and "b0, b1, w0, w1" in said[1]


def test_gradients_that_vanish_later_warn(mesh):
    trainer = fz.zero(lambda w, x: (w * x).sum(), fz.optim.sgd(), mesh)
    assert list(warnings_by_step(trainer, torch.ones(()), torch.tensor([[1.0], [1], [0], [0]]))) == [3]


def test_each_trainer_warns_and_an_error_filter_loses_no_state(mesh):
    def step():
        trainer = fz.zero(lambda w, x: w.sum() * 0, fz.optim.adamw(), mesh, donate=True)
        return trainer.step(trainer.init(torch.ones(3)), torch.ones(3))

    with warnings.catch_warnings(record=True, action="default") as caught:
        step(), step()
    with warnings.catch_warnings(action="error"), pytest.raises(fz.TrainingWarning) as raised:
        step()
    assert (len(caught), fz.unshard(raised.value.state).step) == (2, 1)


def test_a_loss_that_calls_the_module_itself(mesh):
    params, apply = fz.functional(model := nn.Linear(4, 2))
    trainer = fz.zero(lambda p, x: apply(p, x).mean() + model.weight.square().sum(), fz.optim.sgd(), mesh)
    said = warnings_by_step(trainer, params, torch.ones(2, 3, 4))
    assert list(said) == [1] and "from outside params, which get no gradient: float64[2, 4]" in said[1]


def test_a_leaf_that_never_gets_a_gradient(mesh):
    def loss_fn(p, x):
        return p["used"].sum() + (p["rare"].sum() if x[0] and fz.axis_index("data") == 1 else 0)

    params = {name: torch.ones(3) for name in ("used", "rare", "unused", "frozen")} | {"empty": torch.ones(0)}
    batches = torch.zeros(STEPS_WITHOUT_GRADIENT + 2, mesh.size).index_fill(0, torch.tensor(7), 1)
    said = warnings_by_step(fz.zero(loss_fn, fz.optim.sgd(), mesh, frozen="frozen"), params, batches)
    assert list(said) == [STEPS_WITHOUT_GRADIENT] and "steps: unused. " in said[STEPS_WITHOUT_GRADIENT]


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_all_ranks_skip_together(any_mesh, stage, poison):
    trainer = fz.zero(models.mse, fz.optim.adamw(), any_mesh, stage=stage, donate=True, clip_norm=1.0)
    state, _ = trainer.step(trainer.init(models.mlp()), batch := models.regression())
    before = fz.unshard(state)
    batch["y"][-1, 0] = poison
    state, metrics = trainer.step(state, batch)
    assert metrics.skipped is True
    assert_equal(fz.unshard(state), before)


def test_only_a_run_of_skips_warns(mesh, stage):
    trainer = fz.zero(lambda p, x: (p["bad"] * x).sum() + p["fine"].sum(), fz.optim.sgd(), mesh, stage=stage)
    poisoned = [*[math.inf] * (SKIPS_IN_A_ROW - 1), 1.0, *[math.inf] * (2 * SKIPS_IN_A_ROW)]
    said = warnings_by_step(trainer, {"bad": torch.ones(3), "fine": torch.ones(3)}, torch.tensor(poisoned)[:, None])
    assert list(said) == [2 * SKIPS_IN_A_ROW] and "not finite in bad. " in said[2 * SKIPS_IN_A_ROW]


def test_replaced_weights_take_effect_at_once(mesh, stage):
    trainer, batch = fz.zero(models.mse, fz.optim.sgd(), mesh, stage=stage), models.regression()
    state, _ = trainer.step(trainer.init(models.mlp()), batch)
    other = models.mlp()
    assert_close(trainer.step(state.replace(params=other), batch)[1].loss, models.mse(other, batch).item())
