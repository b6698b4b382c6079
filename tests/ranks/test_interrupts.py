"""Ctrl-C leaves a usable mesh and the last state, or a mesh that says it is closed."""

import os
import random
import signal
import threading
import time

import pytest
import torch

import fzero as fz
from fzero.ranks import signals
from tests.faults.harness import hold_the_gil
from tests.support import models
from tests.support.checks import assert_equal
from tests.support.launcher import launch


@pytest.fixture(autouse=True)
def _default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, previous)


def press_ctrl_c(after):
    threading.Timer(after, os.kill, [os.getpid(), signal.SIGINT]).start()


def spin():
    while True:
        pass


def interrupted_step(mesh, stuck, presses=(0.5,)):
    def loss_fn(params, batch, hangs):
        loss = models.mse(params, batch)
        if hangs and fz.axis_index("data") != 1:
            stuck()
        return loss

    trainer, batch = fz.zero(loss_fn, fz.optim.adamw(), mesh, donate=True), models.regression()
    state, _ = trainer.step(trainer.init(models.mlp()), batch, False)
    for after in presses:
        press_ctrl_c(after)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(state, batch, True)
    return trainer.step(state, batch, False)[0].step


@pytest.mark.sweep(1)
@pytest.mark.parametrize("stuck", [spin, lambda: time.sleep(600)], ids=["spinning", "sleeping"])
def test_a_step_that_would_never_end_is_stopped(mesh, stuck):
    assert interrupted_step(mesh, stuck) == 2
    assert launch(lambda number: interrupted_step(fz.Mesh(device="cpu"), stuck), 2) == [2, 2]


@pytest.mark.long
def test_a_second_ctrl_c_closes_a_mesh_whose_rank_cannot_be_stopped(monkeypatch):
    def deaf():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        hold_the_gil(600)

    monkeypatch.setattr(signals, "PATIENCE_SECONDS", 0.5)
    mesh = fz.Mesh(data=2, device="cpu")
    with pytest.raises(fz.MeshError, match=r"which is closed.*Ctrl-C was pressed again"):
        interrupted_step(mesh, deaf, presses=(0.5, 1.5))


@pytest.mark.long
def test_at_any_moment_a_donated_state_survives(mesh):
    trainer, batch = fz.zero(models.mse, fz.optim.adamw(0.1), mesh, donate=True), models.regression()
    state, unbroken, pick = trainer.init(params := models.mlp()), trainer.init(params), random.Random(0)
    for _ in range(40):
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c(0.005 + pick.random() / 20)
            while True:
                state, _ = trainer.step(state, batch)
    for _ in range(state.step):
        unbroken, _ = trainer.step(unbroken, batch)
    assert_equal(fz.unshard(state), fz.unshard(unbroken))


def test_the_programs_own_handler_is_left_alone(mesh):
    seen = []
    signal.signal(signal.SIGINT, lambda *args: seen.append("asked to stop"))
    press_ctrl_c(0.1)
    result = fz.shard_map(lambda: time.sleep(0.4) or torch.ones(()), mesh, in_specs=(), out_specs=fz.P())()
    assert (seen, fz.unshard(result)) == (["asked to stop"], 1)


@pytest.mark.long
def test_launched_ranks_can_save_after_ctrl_c_finds_one_between_calls():
    def program(number):
        trainer = fz.zero(models.mse, fz.optim.adamw(), fz.Mesh(device="cpu"), donate=True)
        state = trainer.init(models.mlp())
        press_ctrl_c(0.5)
        try:
            time.sleep(600 * number)  # loading data
            trainer.step(state, models.regression())
        except KeyboardInterrupt:
            time.sleep(0.3)
            state, _ = trainer.apply_gradients(state, fz.unshard(state.params))
            return fz.unshard(state).step

    assert launch(program, 2) == [1, 1]
