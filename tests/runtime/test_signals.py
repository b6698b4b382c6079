"""Ctrl-C, and a scheduler's signals, leave a usable mesh and the last state."""

import os
import random
import signal
import sys
import textwrap
import threading
import time

import pytest
import torch

import fzero as fz
from fzero.runtime import signals
from tests.faults.harness import hold_the_gil
from tests.support import models
from tests.support.checks import assert_equal
from tests.support.launcher import launch
from tests.support.meshes import each_rank
from tests.support.processes import output_of, python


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


@pytest.mark.long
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


def test_ctrl_c_that_arrives_as_a_handle_is_dropped_is_not_lost(mesh):
    handles = [fz.shard(torch.ones(1), fz.P(), mesh)]
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    handles.clear()
    sys.setprofile(None)
    assert calls == []  # Python prints and ignores a KeyboardInterrupt in a finalizer


@pytest.mark.parametrize("error", [SystemExit("the loss is nan"), KeyboardInterrupt(), GeneratorExit()], ids=repr)
def test_exiting_in_a_loss_is_an_ordinary_failure(mesh, error):
    def loss_fn(w, x):
        if x[0] == 1:
            raise error
        return w.sum()

    trainer = fz.zero(loss_fn, fz.optim.sgd(1.0), mesh, donate=True)
    state = trainer.init(torch.ones(2))
    with pytest.raises(fz.RankError, match=rf"(?s)On rank 1.*{type(error).__name__}"):
        trainer.step(state, torch.arange(3.0))
    assert fz.unshard(trainer.step(state, torch.zeros(3))[0].params).tolist() == [0, 0]


def train_until_sigterm(folder, how, donate, delay, pause=0.0):
    """Returns the step that was saved. Each step lowers the weights by 1."""

    def handler(*_):
        if how == "saves":
            fz.save(folder, state)
        sys.exit()

    mesh = fz.Mesh(data=2, device="cpu", timeout=10)
    trainer = fz.zero(lambda w, x: time.sleep(0.02) or w.sum(), fz.optim.sgd(1.0), mesh, donate=donate)
    state, _ = trainer.step(trainer.init(torch.zeros(2)), torch.ones(2))
    previous = signal.signal(signal.SIGTERM, handler)
    # As a scheduler does, to every process of the job.
    pids = (
        [os.getpid()] if mesh.process_count > 1 else [*mesh._ranks.pids, mesh._ranks._server.process.pid, os.getpid()]
    )
    threading.Timer(delay, lambda: [os.kill(pid, signal.SIGTERM) for pid in pids]).start()
    with mesh, pytest.raises(SystemExit):
        try:
            while True:
                time.sleep(pause)
                state, _ = trainer.step(state, torch.ones(2))
        finally:
            if how == "exits":
                fz.save(folder, state)
    signal.signal(signal.SIGTERM, previous)
    saved = fz.load(folder)
    assert saved.params.tolist() == [-saved.step] * 2
    return saved.step


@pytest.mark.sweep(2)
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("how", ["saves", "exits"])
def test_a_handler_saves_or_exits_into_a_save(tmp_path, how, donate):
    assert train_until_sigterm(tmp_path, how, donate, delay=0.1) >= 1


@pytest.mark.sweep(2)
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("how", ["saves", "exits"])
@pytest.mark.parametrize(
    ("delays", "pauses"),
    [((0.1, 0.1), (0, 0)), ((0.1, 0.6), (0, 0)), ((0.2, 0.2), (0, 600)), ((0.6, 0.1), (0, 600))],
    ids=["at once", "one hears late", "one is between calls", "the one in a call hears late"],
)
def test_launched_handlers_save_one_step(tmp_path, how, donate, delays, pauses):
    first, second = launch(lambda n: train_until_sigterm(tmp_path, how, donate, delays[n], pauses[n]), 2)
    assert first == second >= 1


def test_a_handler_that_returns_lets_the_call_go_on(tmp_path):
    def program(number):
        trainer = fz.zero(lambda w, x, c: c * w.sum(), fz.optim.sgd(1.0), fz.Mesh(device="cpu"), donate=True)
        state = trainer.init(torch.zeros(2))
        signal.signal(signal.SIGUSR1, lambda *_: fz.save(tmp_path, state))
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        time.sleep(0.6 * number)
        state, _ = trainer.step(state, torch.ones(2), 2.0)
        return fz.load(tmp_path).step, fz.unshard(state.params).tolist()

    assert launch(program, 2) == [(0, [-2, -2])] * 2


def test_a_forked_child_can_be_ended_with_sigterm(mesh):
    def fork_and_end(rank):
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert each_rank(mesh, fork_and_end) == [-signal.SIGTERM] * mesh.size


def test_a_workers_child_does_not_hide_its_death():
    def fork_and_die():
        if not os.fork():
            time.sleep(30)
        os._exit(3)

    began = time.monotonic()
    with pytest.raises(fz.MeshError, match="Rank 0 exited with code 3"):
        fz.shard_map(fork_and_die, fz.Mesh(data=1, device="cpu"), in_specs=(), out_specs=fz.P())()
    assert time.monotonic() - began < 25


@pytest.mark.sweep(1)
@pytest.mark.parametrize("donate", [True, False])
@pytest.mark.parametrize("delay", [0.3, 0.35, 0.4, 0.45])
def test_launched_handlers_that_set_a_flag_stop_at_one_step(tmp_path, donate, delay):
    def program(number):
        trainer = fz.zero(
            lambda w, x, c: time.sleep(0.05) or w.sum(), fz.optim.sgd(), fz.Mesh(device="cpu"), donate=donate
        )
        stop = []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
        state, _ = trainer.step(trainer.init(torch.zeros(2)), torch.ones(2), 0.5)
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGTERM]).start()
        while not stop:
            state, _ = trainer.step(state, torch.ones(2), 0.5)
            time.sleep(0.15 * (number == 0))  # logging
        fz.save(tmp_path, state)
        return state.step

    assert launch(program, 2) == [fz.load(tmp_path).step] * 2


@pytest.mark.long
def test_a_handlers_save_is_not_given_the_consts_of_the_next_call(tmp_path):
    def program(number):
        def loss_fn(w, x, c):
            os.kill(os.getpid(), signal.SIGUSR1)
            return w.sum()

        trainer = fz.zero(loss_fn, fz.optim.sgd(), fz.Mesh(device="cpu"), donate=True)
        signal.signal(signal.SIGUSR1, lambda *_: fz.save(tmp_path, state))
        state, _ = trainer.step(trainer.init(torch.zeros(2)), torch.ones(2), 0.5)
        time.sleep(2.5 * number)
        fz.evaluate(lambda w, x, c: x)(state.params, torch.ones(2), 0.5)
        return fz.load(tmp_path).step

    assert launch(program, 2) == [1, 1]


@pytest.mark.long
@pytest.mark.parametrize("donate", [True, False])
def test_the_end_of_a_data_loaders_workers_does_not_stop_the_save(tmp_path, donate):
    (tmp_path / "job.py").write_text(
        textwrap.dedent(f"""
        import os, signal, sys, time, psutil, subprocess, torch, fzero as fz
        trainer = fz.zero(lambda w, x: time.sleep(0.05) or w.sum(), fz.optim.sgd(), fz.Mesh(data=2), donate={donate})
        state = trainer.init(torch.zeros(2))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        loader = torch.utils.data.DataLoader(torch.ones(9999), 2, num_workers=2, persistent_workers=True)
        try:
            for batch in loader:
                state, _ = trainer.step(state, batch)
                if state.step == 3:
                    pids = " ".join(str(p.pid) for p in [psutil.Process(), *psutil.Process().children(recursive=True)])
                    subprocess.Popen(f"sleep 0.2; kill {{pids}}", shell=True)
        finally:
            time.sleep(0.2)
            fz.save("run", state)
        """)
    )
    output_of(python("job.py", cwd=tmp_path))
    assert fz.load(tmp_path / "run").step >= 3
