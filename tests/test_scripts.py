"""Training as a script does it: in torch's default float32, with a model and a loss from an imported module."""

import copy
import functools

import pytest
import torch

import fzero as fz
from tests.support import classifier, models, reference
from tests.support.launcher import launch

pytestmark = pytest.mark.float32

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)  # it compares dtypes too
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


def start(model, mesh, **options):
    params, apply = fz.functional(model)
    objective = classifier.Objective(apply)
    trainer = fz.zero(objective, fz.optim.sgd(**SGD), mesh, microbatches=2, clip_norm=0.5, **options)
    return objective, trainer, trainer.init(params)


def check_training(mesh, stage):
    """Three steps and an evaluation, against plain PyTorch on each whole batch."""
    model = classifier.Classifier()
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), **SGD)
    objective, trainer, state = start(model, mesh, stage=stage)
    for _ in range(3):
        batch = classifier.make_batch()
        optimizer.zero_grad()
        loss = classifier.loss_of(plain, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        state, metrics = trainer.step(state, batch)
        assert_close([metrics.loss, metrics.grad_norm], [loss.item(), norm.item()])
    assert_close(fz.unshard(state.params), dict(plain.state_dict()))
    assert_close(fz.evaluate(objective.logits)(state.params, batch), plain(batch["tokens"]).detach())
    return state.step


def test_on_local_workers(mesh, stage):
    assert check_training(mesh, stage) == 3


def test_under_a_launcher():
    def program(number):
        with fz.Mesh(device="cpu") as mesh:
            return check_training(mesh, stage=3), torch.get_default_dtype()

    assert launch(program, 2) == [(3, torch.float32)] * 2


def test_mixed_precision_is_near_float32(mesh):
    params, batch = models.mlp(), models.regression()
    _, expected = reference.mean_loss_and_gradients(models.mse, params, batch, ranks=1)

    def loss_fn(params, batch):
        return models.mse(params, {"x": batch["x"].bfloat16(), "y": batch["y"]})

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, precision="bf16")
    grads = fz.unshard(trainer.gradients(trainer.init(params), batch)[2])
    largest = max(grad.abs().max().item() for grad in expected.values())
    assert_close(grads, expected, rtol=0, atol=0.03 * largest)


def test_a_resumed_run_takes_the_same_step(mesh, tmp_path):
    _, trainer, state = start(classifier.Classifier(), mesh, stage=3)
    state, _ = trainer.step(state, classifier.make_batch())
    fz.save(tmp_path, state)
    _, other, like = start(classifier.Classifier(), mesh, stage=1)
    batch = classifier.make_batch()
    resumed, _ = other.step(fz.load(tmp_path, like), batch)
    state, _ = trainer.step(state, batch)
    assert_close(fz.unshard(resumed.params), fz.unshard(state.params))


@pytest.mark.sweep
def test_a_plain_function_of_a_module_is_a_loss(mesh, stage):
    params, batch = models.mlp(), models.regression()
    loss, expected = reference.mean_loss_and_gradients(models.mse, params, batch, ranks=1)
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh, stage=stage)
    _, metrics, grads = trainer.gradients(trainer.init(params), batch)
    assert_close([metrics.loss, fz.unshard(grads)], [loss, expected])
