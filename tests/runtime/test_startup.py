"""A job whose processes conflict is refused by all of them, before the first collective."""

import os
import re
import socket
import time

import pytest
import torch
import torch.distributed as dist

import fzero as fz
from fzero.runtime import job
from fzero.runtime.grid import Grid
from fzero.runtime.launch import rendezvous
from fzero.runtime.launch.env import choose_device, plan_workers, read_launch, read_master
from fzero.runtime.launch.rank_info import RankInfo, conflicts
from tests.support.launcher import launch
from tests.support.processes import output_of, python


@pytest.mark.parametrize(
    ("requested", "local_rank", "gpus", "expected"),
    [
        (None, 3, 0, "cpu"),
        (None, 3, 4, "cuda:3"),
        (None, 3, 1, "cuda:0"),
        ("cpu", 1, 4, "cpu"),
        ("cuda:1", 0, 2, "cuda:1"),
    ],
)
def test_the_choice_of_device(requested, local_rank, gpus, expected):
    assert choose_device(requested, local_rank, gpus) == torch.device(expected)


def test_local_workers_take_all_gpus_or_else_all_cores():
    assert plan_workers({}, None, gpus=2, cores=8) == (Grid.of({"data": 2}), [torch.device("cuda", i) for i in (0, 1)])
    assert plan_workers({}, "cpu", gpus=2, cores=3)[0].size() == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: choose_device(None, 2, 2), "LOCAL_RANK 2 needs GPU 2, but 2 are visible"),
        (lambda: choose_device(None, -1, 2), "LOCAL_RANK -1"),
        (lambda: choose_device("cuda", 0, 0), "0 are visible"),
        (lambda: plan_workers({"data": 2}, None, 1, 8), 'a GPU for each rank, and sees 1.*device="cpu"'),
        (lambda: read_launch({"RANK": "0", "WORLD_SIZE": "two"}), "WORLD_SIZE is 'two'"),
        (lambda: read_launch({"WORLD_SIZE": "2"}), "RANK is not set"),
        (lambda: read_master({"MASTER_ADDR": "127.0.0.1"}), "not MASTER_PORT"),
        (lambda: read_master({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "70000"}), "MASTER_PORT is 70000"),
    ],
)
def test_what_one_process_can_see(call, message):
    with pytest.raises(fz.MeshError, match=message):
        call()


def cards(*changes):
    """A sound job on two hosts of two GPUs, and then the changes to its last ranks."""
    sound = [
        RankInfo(
            r, 4, r % 2, f"node{r // 2}", 100 + r, "Mesh(data=4)", f"cuda:{r % 2}", "2.13.0+cu130", "1.0", f"GPU{r}"
        )
        for r in range(4)
    ]
    sound = [card._replace(address=f"192.0.2.{card.rank // 2}", visible_gpus="0,1") for card in sound]
    return [
        card._replace(**change) for card, change in zip(sound, [{}] * (4 - len(changes)) + list(changes), strict=True)
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"gpu": "GPU2", "local_rank": 0},
            "ranks 2-3 share GPU GPU2 on node1: LOCAL_RANK=0 with CUDA_VISIBLE_DEVICES=0,1; ",
        ),
        ({"rank": 1}, "RANK is 1 in pid 101 on node0 and in pid 103 on node1"),
        ({"world_size": 8}, r"WORLD_SIZE is 4 on ranks 0-2 \(node0, node1\), but 8 on rank 3 \(node1\)"),
        ({"device": "cpu", "gpu": ""}, "device is cuda on ranks 0-2 .*, but cpu on rank 3"),
        ({"torch": "2.11.0"}, "torch is 2.13.0 on .*, but 2.11.0 on rank 3"),
        ({"fzero": "2.0"}, "fzero is 1.0 on .*, but 2.0 on rank 3"),
        ({"gloo_on_loopback": True}, r"loopback on rank 3 \(node1\).*GLOO_SOCKET_IFNAME"),
    ],
)
def test_conflicts_between_hosts(change, message):
    assert conflicts(cards({"torch": "2.13.0+cu128"})) == []
    (line,) = conflicts(cards(change))
    assert re.search(message, line)


def make_mesh(change=lambda number: {}):
    def program(number):
        start = time.monotonic()
        try:
            fz.Mesh(**{"device": "cpu"} | (change(number) or {}))
        except fz.Error as error:
            assert not dist.is_initialized()
            return str(error), time.monotonic() - start

    return program


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("environs", "change", "message"),
    [
        ([{}, {}, {"RANK": 1}], None, "RANK is 1 in pid .* and in pid"),
        ([{}, {"RANK": 2}], None, "RANK is 2 and WORLD_SIZE is 2"),
        ([{}, {"RANK": 0}], None, "Rank 0 cannot listen on MASTER_PORT"),
        ([{}, {"WORLD_SIZE": 3}], None, "WORLD_SIZE is 2 on rank 0 .*, but 3 on rank 1"),
        ([{}, {}], lambda n: {"data": 2 + n}, r"rank 1 \(host .*Mesh\(data=3\) has 3 ranks, but WORLD_SIZE is 2"),
        ([{}, {}], lambda n: {"model" if n else "data": 2}, r"Mesh\(data=2\) on rank 0 .*Mesh\(model=2\) on rank 1"),
        ([{}, {}], lambda n: {"device": "cpu" if n else "cuda"}, r"rank 0 \(host .*needs GPU 0"),
        ([{}, {}], lambda n: setattr(fz.version, "__version__", f"9.{n}"), "fzero is 9.0 on rank 0 .*, but 9.1"),
    ],
)
def test_every_process_refuses_and_none_waits_for_the_timeout(environs, change, message):
    for text, seconds in launch(make_mesh(change or (lambda n: {})), len(environs), environs=environs):
        assert re.search(message, text) and seconds < 15


@pytest.mark.long
@pytest.mark.parametrize(("present", "message"), [((0, 1), "rank 2 did not join"), ((1,), "Rank 0 did not answer")])
def test_a_process_that_never_comes_is_named(present, message):
    def hurry(number):
        job._SHORTEST_START_SECONDS = 0
        return {"timeout": 1.5}

    for text, _ in launch(make_mesh(hurry), 3, environs=[{"RANK": rank} for rank in present]):
        assert message in text


def test_a_refusal_is_raised_although_the_store_ends_as_soon_as_it_is_heard(monkeypatch):
    store = dist.HashStore()

    class Ending:
        def __getattr__(self, name):
            return getattr(store, name)

        def add(self, key, amount):
            count = store.add(key, amount)
            if key.endswith("/told") and amount:
                raise dist.DistNetworkError("connection reset")
            return count

    monkeypatch.setattr(rendezvous, "conflicts", lambda infos: ["a conflict"])
    info = RankInfo(*[0] * len(RankInfo._fields))._replace(world_size=1)
    with pytest.raises(fz.MeshError, match="a conflict"):
        rendezvous.rendezvous(Ending(), info, True, 5)


def total(mesh):
    return fz.unshard(fz.shard_map(lambda: fz.psum(1, "data"), mesh, in_specs=(), out_specs=fz.P())()).item()


def test_a_stranger_at_a_lifelines_port_is_ignored():
    def program(number):
        dial = job.FailureDetector.connect

        def dial_after_a_stranger(self, *args):
            with socket.create_connection(("127.0.0.1", self.port)) as stranger:
                stranger.sendall(b'[0, "died", ""]\n')
            return dial(self, *args)

        job.FailureDetector.connect = dial_after_a_stranger
        with fz.Mesh(device="cpu") as mesh:
            return mesh._ranks.transport.watchdog._first_loss, total(mesh)

    assert launch(program, 2) == [(None, 2)] * 2


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("victim", "at"), [(0, "conflicts"), (0, "connect"), (1, "connect"), (2, "_default_group")])
def test_a_death_during_start_up_is_named(victim, at):
    def doomed(number):
        if number == victim:
            owner = {"conflicts": rendezvous, "connect": job.FailureDetector}.get(at, job)
            setattr(owner, at, lambda *args: (time.sleep(1), os.kill(os.getpid(), 9)))

    outcomes = launch(make_mesh(doomed), 3)
    del outcomes[victim]
    assert all(f"rank {victim} died" in text and seconds < 6 for text, seconds in outcomes), outcomes


@pytest.mark.long
def test_a_second_mesh_starts_beside_a_forked_child_and_a_live_traceback():
    def program(number):
        with fz.Mesh(device="cpu", timeout=float("inf")):
            if not os.fork():
                time.sleep(3)
                os._exit(0)
        try:
            fz.Mesh(device="cpu", **{"model" if number else "data": 2})
        except fz.MeshError:
            with fz.Mesh(device="cpu", timeout=1e15) as mesh:
                return total(mesh)

    assert launch(program, 2) == [2, 2]


@pytest.mark.long
def test_meshes_come_and_go_and_the_programs_own_group_stays():
    def program(number):
        totals = []
        for _ in range(3):
            time.sleep(0.1 * number)
            with fz.Mesh(device="cpu") as outer, fz.Mesh(device="cpu") as inner:
                totals += [total(inner), total(outer)]
            assert not dist.is_initialized()
        time.sleep(0.5)
        dist.init_process_group("gloo")
        del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"]
        with fz.Mesh(device="cpu") as mesh:
            totals.append(total(mesh))
        dist.barrier()
        return totals

    assert launch(program, 3) == [[3] * 7] * 3


@pytest.mark.long
def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    (script := tmp_path / "job.py").write_text("""
import os, fzero as fz
def f():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and fz.axis_index("data"):
        os.kill(os.getpid(), 9)
    return fz.psum(1, "data")
print("total", fz.unshard(fz.shard_map(f, fz.Mesh(), in_specs=(), out_specs=fz.P())()).item())
""")
    assert output_of(python("--max-restarts=1", script, ranks=2)).count("total") == 2
