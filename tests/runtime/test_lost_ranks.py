"""Ranks that die, stall or leave. tests/faults/ does the same at random points."""

import gc
import os
import re
import signal
import subprocess
import threading
import time

import psutil
import pytest
import torch

import fzero as fz
from tests.faults.harness import hold_the_gil
from tests.support import models
from tests.support.launcher import NO_ANSWER, launch
from tests.support.meshes import each_rank
from tests.support.processes import output_of, python, survivors


def meet(mesh, before=lambda index: None):
    def f():
        before(fz.axis_index("data"))
        return fz.psum(1, "data")

    return fz.unshard(fz.shard_map(f, mesh, in_specs=(), out_specs=fz.P())()).item()


def error_of(before, ranks, **options):
    def program(number):
        mesh, start = fz.Mesh(data=ranks, device="cpu", **options), time.monotonic()
        try:
            meet(mesh, before)
        except fz.MeshError as error:
            return str(error), time.monotonic() - start, "closed" in repr(mesh)

    return program


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("ranks", "victim"), [(2, 0), (3, 1), (8, 5)])
def test_every_survivor_names_the_dead_rank_and_where_it_waited(ranks, victim):
    outcomes = launch(error_of(lambda index: index == victim and (time.sleep(0.5), die()), ranks), ranks)
    assert outcomes.pop(victim) == NO_ANSWER
    for message, seconds, closed in outcomes:
        assert re.search(
            rf"rank {victim} died.\n  ranks? .*: waited in fz.shard_map, at .*test_lost_ranks.py:\d+", message
        )
        assert seconds < 5 and closed


@pytest.mark.long
def test_a_rank_that_holds_the_gil_is_not_counted_among_the_dead():
    def before(index):
        return {1: lambda: (time.sleep(0.5), die()), 2: lambda: hold_the_gil(600)}.get(index, tuple)()

    for message, seconds, _ in launch(error_of(before, 4), 4, stuck=[2])[::3]:
        assert "rank 1 died" in message and "rank 2: unresponsive" in message and seconds < 5


@pytest.mark.long
def test_a_forked_child_does_not_hide_its_parents_death():
    def before(index):
        if index == 1:
            if not os.fork():  # as a data loader does
                time.sleep(6)
                os._exit(0)
            die()

    message, seconds, _ = launch(error_of(before, 2), 2, stuck=[1])[0]
    assert "rank 1 died" in message and seconds < 5


@pytest.mark.long
@pytest.mark.parametrize("launched", [False, True])
def test_a_slow_rank_is_waited_for(launched):
    def program(number):
        with fz.Mesh(data=2, device="cpu", timeout=30) as mesh:
            return meet(mesh, lambda index: index and hold_the_gil(6))

    assert (launch(program, 2) if launched else [program(0)] * 2) == [2, 2]


def test_a_stalled_rank_is_named_with_its_line():
    def before(index):
        time.sleep(600 * (index == 1))

    line = before.__code__.co_firstlineno + 1
    for message, seconds, closed in launch(error_of(before, 3, timeout=1.5), 3, stuck=[1])[::2]:
        assert re.search(
            rf"(?s)timed out after 1.5 s, waiting for rank 1.*ranks 0, 2: waited.*rank 1: still .*:{line}\n", message
        )
        assert 1.5 <= seconds < 4 and closed


@pytest.mark.long
def test_under_torchrun_a_stall_ends_the_job(tmp_path):
    (script := tmp_path / "job.py").write_text("""
import os, time, fzero as fz
mesh = fz.Mesh(timeout=1.5)
os.write(1, b"%d " % os.getpid())
time.sleep(600 * mesh.process_index)
fz.shard_map(lambda: 1, mesh, in_specs=(), out_specs=fz.P())()
""")
    finished = python(script, ranks=2)
    assert re.search(r"rank 1: still running at .*job.py:5", finished.stderr) and finished.returncode
    assert survivors(list(map(int, finished.stdout.split()))) == []


@pytest.mark.long
def test_a_worker_that_is_stopped_between_calls_is_named():
    mesh = fz.Mesh(data=2, device="cpu", timeout=1)
    os.kill(mesh._ranks.pids[1], signal.SIGSTOP)
    with pytest.raises(fz.MeshError, match="rank 1 did not"):
        fz.shard(torch.ones(10**6), fz.P(), mesh)  # more than a socket holds
    assert survivors(mesh._ranks.pids) == []


@pytest.mark.sweep(1)
@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize(
    ("how", "farewell"), [("exit", "program ended"), ("close", r"close\(\)"), ("raise", "KeyError")]
)
def test_a_rank_that_leaves_the_loop_is_named(leaver, how, farewell):
    def program(number):
        mesh = fz.Mesh(device="cpu")
        trainer = fz.zero(models.mse, fz.optim.sgd(), mesh)
        state = trainer.init(models.mlp())
        for _ in range(1 if number == leaver else 2):
            state, _ = trainer.step(state, fz.local(models.regression()))
        if how != "exit":
            with mesh:
                return {"close": 0}[how]

    outcomes = launch(program, 3)
    del outcomes[leaver]
    for error in outcomes:
        assert isinstance(error, fz.MeshError)
        assert re.search(
            rf"(?s)rank {leaver} left while.*waited in trainer.step.*{farewell}.*empty fz.local", str(error)
        )


@pytest.mark.long
def test_under_torchrun_an_error_in_the_program_reaches_the_others(tmp_path):
    (script := tmp_path / "job.py").write_text("""
import signal, fzero as fz
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or torchrun may stop rank 0 first
mesh = fz.Mesh()
assert mesh.process_index == 0, "a corrupt file"
try:
    fz.shard_map(lambda: 1, mesh, in_specs=(), out_specs=fz.P())()
except fz.MeshError as error:
    print(error)
""")
    assert re.search(r"(?s)rank 1 left.*job.py.*AssertionError: a corrupt file", python(script, ranks=2).stdout)


def held_resources():
    gc.collect()
    process = psutil.Process()
    return process.num_fds(), process.num_threads(), threading.active_count(), len(process.net_connections("inet"))


@pytest.mark.long
@pytest.mark.parametrize("broken", [False, True])
def test_a_launched_mesh_leaves_no_port_descriptor_or_thread(broken):
    def program(number):
        held = []
        for _ in range(2):  # torch keeps a few things from its first group
            with fz.Mesh(device="cpu", timeout=1 if broken else 60) as mesh:
                try:
                    meet(mesh, lambda index: time.sleep(1.5 * index * broken))
                except fz.MeshError:
                    assert broken
            held.append(held_resources())
        return held

    for first, second in launch(program, 2):
        assert first == second and second[2:] == (1, 0)


@pytest.mark.long
def test_local_workers_leave_no_process_or_file(tmp_path):
    program = """
import time, psutil, fzero as fz
with fz.Mesh(data=2, device="cpu") as mesh:
    fz.shard_map(lambda: 1, mesh, in_specs=(), out_specs=fz.P())()
    print(len(psutil.Process().children(recursive=True)))
deadline = time.monotonic() + 10
while psutil.Process().children(recursive=True) and time.monotonic() < deadline:
    time.sleep(0.1)
print(psutil.Process().children(recursive=True), psutil.Process().net_connections("inet"))
"""
    assert output_of(python("-c", program, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})) == "3\n[] []\n"
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_what_a_worker_starts_ends_with_it():
    with fz.Mesh(data=1, device="cpu") as mesh:
        child = each_rank(mesh, lambda rank: subprocess.Popen(["sleep", "60"]).pid)
    assert survivors(child) == []
