"""Several models at once, and derivatives inside a loss."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn

import fzero as fz
from tests.support import models
from tests.support.checks import assert_close, assert_gradients_match

pytestmark = pytest.mark.sweep


def network():
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()) for _ in range(2))
    return nn.Sequential(*blocks, nn.Linear(4, 4))


@pytest.mark.long
def test_an_ema_and_a_frozen_reference_through_one_apply(mesh, stage):
    model, batch = network(), models.regression()
    (params, apply), frozen, average = fz.functional(model), copy.deepcopy(model), copy.deepcopy(model)

    def drift(forward, reference, batch):
        return (
            F.mse_loss(forward(batch["x"]), batch["y"]) + (forward(batch["y"]) - reference(batch["y"])).square().mean()
        )

    def loss_fn(params, batch, reference):
        return drift(lambda x: apply(params, x), lambda x: apply(reference, x), batch)

    trainer, oracle = (
        fz.zero(loss_fn, fz.optim.sgd(0.1), mesh, stage=stage, donate=True),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    state = trainer.init(params)
    reference = ema = fz.tree_map(torch.clone, state.params)
    for _ in range(3):
        state, metrics = trainer.step(state, batch, reference)
        ema = fz.tree_map(lambda old, new: old.lerp(new, 0.25), ema, state.params)
        oracle.zero_grad()
        (loss := drift(model, frozen, batch)).backward()
        oracle.step()
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.25)
        assert_close(metrics.loss, loss.item())
        assert_close(fz.evaluate(apply)(ema, batch["x"]), average(batch["x"]))
    assert_close(fz.unshard([state.params, reference]), [dict(each.named_parameters()) for each in (model, frozen)])


def penalised(mse, params, batch):
    return func.grad(lambda x: mse(params, batch | {"x": x}))(batch["x"]).square().sum()


def maml(mse, params, batch):
    adapted = fz.tree_map(lambda p, g: p - 0.3 * g, params, func.grad(mse)(params, batch))
    return mse(adapted, {"x": batch["y"], "y": batch["x"]})


def learned_rate(mse, params, batch):
    rate = params["log_rate"].exp()
    for _ in range(2):
        params = fz.tree_map(lambda p, g: p - rate * g, params, func.grad(mse)(params, batch))
    return mse(params, batch)


@pytest.mark.parametrize("outer", [penalised, maml, learned_rate])
def test_gradients_inside_a_loss(mesh, stage, outer):
    params, apply = fz.functional(model := network())

    def loss_with(forward):
        def mse(params, batch):
            weights = {name: leaf for name, leaf in params.items() if name != "log_rate"}
            return (forward(weights, batch["x"]) - batch["y"]).square().mean()

        return lambda params, batch: outer(mse, params, batch)

    plain = loss_with(lambda weights, x: func.functional_call(model, weights, x))
    params |= {"log_rate": torch.tensor(-2.0)}
    assert_gradients_match(loss_with(apply), params, models.regression(), mesh, plain=plain, stage=stage)


def test_a_hessian_vector_product_of_a_states_params(mesh, stage):
    (params, apply), batch = fz.functional(model := network()), models.regression()

    def loss_fn(params, batch):
        return F.mse_loss(apply(params, batch["x"]), batch["y"])

    state = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=stage).init(params)
    vector = fz.randn_like(state.params, 0)
    grads = torch.autograd.grad(F.mse_loss(model(batch["x"]), batch["y"]), list(params.values()), create_graph=True)
    expected = torch.autograd.grad(grads, list(params.values()), list(fz.unshard(vector).values()))
    assert_close(list(fz.unshard(fz.hvp(loss_fn)(state.params, vector, batch)).values()), list(expected))
