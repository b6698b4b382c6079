"""Offload's CUDA code, on stand-in streams that do nothing until something waits for them."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

from fzero import torch_private
from fzero.sharding import offload
from tests.support.checks import assert_equal

current = threading.local()


class Stream:
    def __init__(self, device=None):
        self.work, self.done, self.lock = [], 0, threading.RLock()

    def run(self, count):
        with self.lock:
            while self.done < count:
                self.work[self.done]()
                self.done += 1

    def record_event(self):
        count = len(self.work)
        return SimpleNamespace(synchronize=lambda: self.run(count), query=lambda: self.done >= count)

    def wait_event(self, event):
        event.synchronize() if self is MAIN else self.work.append(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


MAIN = Stream()


class OnGpu(torch.Tensor):
    is_cuda, is_cpu, device, streams = True, False, torch.device("cuda", 0), ()

    def record_stream(self, stream):
        if not torch._C._is_cow_tensor(self):  # as in torch's allocator
            self.streams += (stream,)


class Pinned(torch.Tensor):
    def copy_(self, block, non_blocking):
        def copy(stream=current.stream):
            assert stream in block.streams, "its memory could have been reused by now"
            self.as_subclass(torch.Tensor).copy_(block.as_subclass(torch.Tensor))

        current.stream.work.append(copy)

    def to(self, device, non_blocking):
        block = torch.full(self.shape, torch.nan)
        current.stream.work.append(lambda: block.copy_(self.as_subclass(torch.Tensor)))
        return block.as_subclass(OnGpu)


@pytest.fixture
def rank(monkeypatch):
    @contextlib.contextmanager
    def on(stream):
        is_main = threading.current_thread() is threading.main_thread()
        assert is_main or getattr(current, "device", None) == OnGpu.device, "leaving it would open GPU 0"
        current.stream = stream
        yield
        del current.stream

    def poll(done):
        for stream in (offload._side_stream(OnGpu.device, "out"), MAIN):
            while not done() and stream.done < len(stream.work):
                stream.run(stream.done + 1)

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "device", device))
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: MAIN)
    monkeypatch.setattr(offload, "_host_like", lambda block: torch.full(block.shape, torch.nan).as_subclass(Pinned))
    yield SimpleNamespace(
        transport=SimpleNamespace(poll=poll), result_of=lambda x: x.result(), await_later=id, simulated_shard=None
    )
    offload._side_stream.cache_clear()
    offload._departures.clear()
    offload._arrivals.clear()


@pytest.mark.parametrize("home", ["cpu", "folder"])
@pytest.mark.parametrize("prepare", [torch.clone, torch_private.copy_on_write], ids=["own", "copy-on-write"])
def test_a_block_comes_back_whole(rank, tmp_path, home, prepare):
    values = torch.randn(5, 3)
    stowed = offload.move_to(rank, prepare(values).as_subclass(OnGpu), tmp_path if home == "folder" else home)
    back = offload.loaded(stowed)
    assert MAIN in back.streams
    assert_equal(back.as_subclass(torch.Tensor), values)
    assert_equal(stowed.cpu().as_subclass(torch.Tensor), values)


def test_only_so_many_bytes_are_on_their_way_out(rank, monkeypatch):
    monkeypatch.setattr(offload, "DEPARTING_BYTES", 2 * 80)
    stowed = [offload.move_to(rank, torch.ones(10).as_subclass(OnGpu), "cpu") for _ in range(8)]
    assert [each._left.query() for each in stowed] == [True] * 5 + [False] * 3


@pytest.mark.parametrize("home", ["cpu", "folder"])
def test_the_host_loads_only_so_many_bytes_ahead_of_the_gpu(rank, monkeypatch, tmp_path, home):
    monkeypatch.setattr(offload, "ARRIVING_BYTES", 2 * 80)
    stowed = [
        offload.move_to(rank, torch.ones(10).as_subclass(OnGpu), tmp_path if home == "folder" else home)
        for _ in range(8)
    ]
    MAIN.run(len(MAIN.work))
    for block in stowed:
        offload.loaded(block)
        MAIN.work.append(lambda: None)  # the kernel that reads it
        assert len(MAIN.work) - MAIN.done <= 4
