"""Local workers: how they start, what reaches them, and how they end."""

import gc
import ipaddress
import os
import signal
import subprocess
import sys
import threading
import time
import types
import weakref
from unittest import mock

import psutil
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fzero as fz
from fzero.sharding.sharded import shard_of
from tests.support.checks import assert_equal
from tests.support.meshes import each_rank
from tests.support.processes import output_of, python, survivors


def on_ranks(mesh, f):
    return fz.unshard(fz.shard_map(lambda: torch.tensor([f()]), mesh, in_specs=(), out_specs=fz.P("data"))()).tolist()


def test_ranks_are_processes_that_end_with_the_mesh():
    with fz.Mesh(data=3, device="cpu") as mesh:
        pids, x = on_ranks(mesh, os.getpid), fz.shard(torch.ones(3), fz.P(), mesh)
        assert (len({*pids, os.getpid()}), mesh.process_index, mesh.process_count) == (4, 0, 1)
    assert survivors(pids, patience=0) == []
    mesh.close()
    with pytest.raises(fz.MeshError, match=r"closed.*Make a new mesh"):
        fz.unshard(x)


def test_a_dropped_mesh_ends_its_workers():
    pids = on_ranks(fz.Mesh(data=2, device="cpu"), os.getpid)
    gc.collect()
    assert survivors(pids) == []


def test_workers_use_loopback_only_and_their_orders_have_no_address(mesh):
    workers = [psutil.Process(pid) for pid in on_ranks(mesh, os.getpid)]
    processes = [*workers, workers[0].parent()]
    addresses = {ipaddress.ip_address(c.laddr.ip) for process in processes for c in process.net_connections("inet")}
    assert addresses and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)
    assert [c.laddr for process in processes for c in process.net_connections("unix") if c.laddr] == []


@pytest.mark.long
@pytest.mark.parametrize("victim", ["parent", "fork server"])
def test_busy_workers_do_not_outlive_a_killed_parent(victim):
    program = """
import os, fzero as fz
def hold_the_gil():
    os.write(1, b"%d %d\\n" % (os.getpid(), os.getppid()))
    sum(range(10**12))
fz.shard_map(hold_the_gil, fz.Mesh(data=2, device="cpu"), in_specs=(), out_specs=fz.P())()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        try:
            (first, server), (second, _) = (map(int, parent.stdout.readline().split()) for _ in range(2))
            os.kill(parent.pid if victim == "parent" else server, signal.SIGKILL)
            assert survivors([first, second, server]) == []
        finally:
            parent.kill()


def test_a_killed_rank_is_named_and_the_mesh_closes():
    def die():
        if fz.axis_index("data") == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return fz.psum(1, "data").item()

    mesh = fz.Mesh(data=3, device="cpu")
    pids = on_ranks(mesh, os.getpid)
    with pytest.raises(fz.MeshError, match="Rank 1 was killed by SIGKILL"):
        on_ranks(mesh, die)
    assert survivors(pids) == [] and "closed" in repr(mesh)


@pytest.mark.long
def test_a_stalled_rank_is_named_at_the_timeout():
    mesh = fz.Mesh(data=2, device="cpu", timeout=3)
    with pytest.raises(fz.MeshError, match=r"(?s)timed out after 3 s, waiting for rank 1.*timeout="):
        on_ranks(mesh, lambda: time.sleep(600 * fz.axis_index("data")) or 0)


def test_a_dropped_handle_frees_its_blocks(mesh):
    x = fz.shard(torch.ones(6), fz.P("data"), mesh)
    each_rank(mesh, lambda rank, x: setattr(rank, "watched", weakref.ref(shard_of(x).untyped_storage())), x)
    assert each_rank(mesh, lambda rank: rank.watched() is None) == [False] * 3
    del x
    assert each_rank(mesh, lambda rank: rank.watched() is None) == [True] * 3


def test_settings_and_closures_are_those_of_the_moment(mesh):
    def f():
        return torch.ones(()).itemsize * factor + (torch.ops.aten.neg(torch.tensor(0)).item())

    for dtype, factor in [(torch.float32, 1), (torch.float64, 10)]:
        torch.set_default_dtype(dtype)
        assert on_ranks(mesh, f) == [dtype.itemsize * factor] * 3


def test_a_class_of_torchs_that_pickle_cannot_find_by_name(mesh):
    kind, math_only = SDPBackend, SDPBackend.MATH

    def f():
        with sdpa_kernel(math_only):
            return [math_only == kind.MATH, torch.backends.cuda.flash_sdp_enabled()]

    assert on_ranks(mesh, f) == [[True, False]] * 3


SHARED = None


def test_globals_are_those_of_the_moment_and_keep_no_block_alive(mesh, monkeypatch):
    for value in (1, 2):
        globals()["SHARED"] = value
        assert on_ranks(mesh, lambda: SHARED) == [value] * 3
    globals()["SHARED"] = types.SimpleNamespace(x=fz.shard(torch.ones(6), fz.P("data"), mesh))
    each_rank(mesh, lambda rank: setattr(rank, "watched", weakref.ref(shard_of(SHARED.x).untyped_storage())))
    globals()["SHARED"] = 3
    assert each_rank(mesh, lambda rank: rank.watched() is None) == [True] * 3
    assert on_ranks(mesh, lambda: SHARED) == [3] * 3
    monkeypatch.delitem(globals(), "SHARED")
    with pytest.raises(fz.RankError, match="NameError"):
        on_ranks(mesh, lambda: SHARED)


def test_a_global_may_hold_itself(mesh, monkeypatch):
    monkeypatch.setitem(globals(), "SHARED", {"size": 2})
    SHARED["self"] = SHARED
    assert on_ranks(mesh, lambda: SHARED["self"]["size"]) == [2] * 3


def test_an_attribute_that_is_deleted_from_a_class_goes_on_the_workers_too(mesh):
    class Base:
        size = 1

    class Child(Base):
        pass

    with mock.patch.object(Child, "size", 5):
        assert on_ranks(mesh, lambda: Child.size) == [5] * 3
    assert on_ranks(mesh, lambda: Child.size) == [1] * 3


def test_a_function_that_outlives_its_call_keeps_its_globals(mesh):
    each_rank(mesh, lambda rank: setattr(rank, "hook", lambda: os.getpid()))
    assert each_rank(mesh, lambda rank: rank.hook()) == each_rank(mesh, lambda rank: os.getpid())


def test_what_cannot_be_sent_raises_and_the_mesh_goes_on(mesh):
    lock = threading.Lock()
    with pytest.raises(fz.UsageError, match=r"could not send.*lock"):
        on_ranks(mesh, lambda: lock.locked())
    assert_equal(fz.unshard(fz.shard(torch.ones(2), fz.P(), mesh)), torch.ones(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": 0}, "size of axis 'data'"),
        ({"data": 2.0}, "size of axis 'data'"),
        ({"timeout": -1}, "timeout must be"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "GPU"),
    ],
)
def test_bad_meshes(options, message):
    with pytest.raises(fz.Error, match=message):
        fz.Mesh(**options)


@pytest.mark.long
def test_the_fork_server_never_touches_cuda():
    """Its imports run here with every way into the CUDA driver made to raise."""
    program = """
import importlib, torch
def touched(*args): raise SystemExit("CUDA was touched")
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = torch.cuda.init = touched
from fzero.runtime.local.forkserver import _PRELOADED
print(len([importlib.import_module(name) for name in _PRELOADED]))
"""
    assert int(output_of(python("-c", program))) > 0
