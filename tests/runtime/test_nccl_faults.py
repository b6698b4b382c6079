"""How NCCL fails, which Gloo does not show: it blocks where nothing checks, and raises once it has been aborted."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import fzero as fz
from fzero.runtime import job
from fzero.runtime.backend import cuda_monitor, process_groups
from fzero.runtime.grid import Grid
from fzero.runtime.mesh import own_rank, run
from tests.support import strict_backend
from tests.support.launcher import launch
from tests.support.meshes import shared_mesh


def test_no_rank_waits_in_a_split_for_a_group_that_it_is_not_in():
    def program(number):
        process_groups.FAN_IN = 2
        dist.init_process_group("gloo")
        splits = strict_backend.count_splits()
        with fz.Mesh(replica=2, data=2, device="cpu") as mesh:
            assert fz.unshard(fz.shard(torch.arange(4), fz.P("data"), mesh)).tolist() == [0, 1, 2, 3]
        made = len(splits)
        if number:
            dist.new_group([0])
        return made, len(splits)

    assert launch(program, 4) == [(0, 0), (0, 1), (0, 1), (0, 1)]


def test_a_launch_that_raises_after_an_abort_names_the_dead_rank():
    def aborted(*args, **kwargs):
        time.sleep(0.3)
        raise dist.DistBackendError("NCCL communicator was aborted on rank 0.")

    def reduce(rank):
        rank.checker.barrier("a test")
        if rank.index:
            time.sleep(0.1)
            os._exit(1)
        dist.all_reduce = aborted
        with rank.checker.committed():
            rank.transport.all_reduce(torch.ones(1), ("data",))

    error, _ = launch(lambda number: run(fz.Mesh(device="cpu"), "a test", reduce), 2, stuck=[1])
    assert isinstance(error, fz.MeshError) and "rank 1 died" in str(error)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("ending", ["timeout", "ctrl-c"])
def test_a_bootstrap_that_blocks_does_not_block_the_program(ending):
    def program(number):
        job._SHORTEST_START_SECONDS = 2
        waiting = threading.Event()
        dist.all_reduce = lambda *args, **kwargs: (waiting.set(), time.sleep(600))
        if ending == "ctrl-c":
            threading.Thread(target=lambda: waiting.wait() and os.kill(os.getpid(), signal.SIGINT)).start()
        fz.Mesh(device="cpu", timeout=2 if ending == "timeout" else 600)

    for error in launch(program, 2):
        assert (
            isinstance(error, KeyboardInterrupt) if ending == "ctrl-c" else "after 2 s, waiting for data" in str(error)
        )


def blocked_in_item(number, other_rank, timeout):
    """Rank 0 launches a collective and reads its result, as `.item()` would on a GPU. Rank 1 does not launch it."""

    def reduce(rank):
        rank.checker.barrier("a test")
        with rank.checker.committed():
            if rank.index:
                other_rank()
            rank.transport.all_reduce(torch.ones(1), ("data",)).wait()
        gpu.synchronize()

    mesh = fz.Mesh(device="cpu", timeout=timeout)
    cuda_monitor.TICK_SECONDS = 0.1
    with strict_backend.waiting_on_a_gpu(own_rank(mesh)) as gpu:
        try:
            run(mesh, "a test", reduce)
        except fz.Error as error:
            return str(error), gpu.answered_before_abort, "closed" in repr(mesh)


def test_a_rank_that_is_blocked_on_its_gpu_reports_a_stall():
    (message, answered_first, _), _ = launch(lambda n: blocked_in_item(n, lambda: time.sleep(600), 1), 2, stuck=[1])
    assert "timed out after 1 s, waiting for rank 1" in message and "rank 0: waited in a test" in message
    assert answered_first  # an abort may block


@pytest.mark.long
def test_a_rank_that_is_blocked_on_its_gpu_reports_a_death():
    def die():
        time.sleep(0.2)
        os._exit(1)

    (message, _, _), _ = launch(lambda number: blocked_in_item(number, die, 600), 2, stuck=[1])
    assert "rank 1 died" in message


def test_a_rank_that_is_blocked_on_its_gpu_hears_of_a_failed_allocation():
    for message, _, is_closed in launch(lambda number: blocked_in_item(number, lambda: bytes(2**60), 600), 2):
        assert "On rank 1: Ran out of memory" in message and not is_closed


def test_an_error_at_a_launch_keeps_its_type():
    def program(number):
        dist.init_process_group("gloo")
        group = process_groups.GroupMaker(Grid.of({}), 0, torch.device("cpu"), dist.HashStore(), 1)._gloo_group([0])
        process_groups.launch(dist.all_gather, group, [torch.ones(3)], torch.ones(2))

    assert type(launch(program, 1)[0]) is RuntimeError


def test_communicators_are_aborted_together(monkeypatch):
    calls = []
    backend = SimpleNamespace(_group_start=lambda: calls.append("start"), _group_end=lambda: calls.append("end"))
    communicators = process_groups.Groups(is_nccl=True)
    for axes in ("replica", "data"):
        communicators[axes] = SimpleNamespace(abort=lambda: calls.append("abort"), _get_backend=lambda device: backend)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    communicators.abort()
    communicators.abort()
    assert calls == ["start", "abort", "abort", "end"]


def test_no_collective_is_given_a_copy_on_write_tensor():
    shift = fz.shard_map(
        lambda x: fz.ppermute(x, "data", [(0, 1), (1, 0)]),
        mesh := shared_mesh(True, data=2),
        in_specs=fz.P("data"),
        out_specs=fz.P("data"),
    )
    x = fz.shard(torch.arange(4.0), fz.P("data"), mesh)
    assert fz.unshard(shift(x)).tolist() == [2, 3, 0, 1]
