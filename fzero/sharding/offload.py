"""Where a rank keeps a shard: on its device, in host memory, or in a folder.

Note [Offload]. A shard that is away from the device is an `OffloadedShard`, and never changes. It leaves in the
background, and `prefetch` starts its way back early. A write that fails is reported by the next `rank.read`, so that
no rank drops out of a collective for it; until then its shard reads as zeros.
"""

import ctypes
import errno
import functools
import os
import platform
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from fzero.errors import CheckpointError
from fzero.runtime.backend.transport import host_memory
from fzero.runtime.launch.env import use_device
from fzero.runtime.rank import Rank
from fzero.sharding.swap_file import Extent, swap_file_in

Location = Literal["cpu"] | Path | None  # None is the rank's device

UNWRITTEN_BYTES = 8 * 1024**2  # how far a rank may get ahead of its disk
DEPARTING_BYTES = 512 * 1024**2  # and of its GPU, whose memory is in use until a shard has left
ARRIVING_BYTES = 512 * 1024**2  # the same for shards that have come back, until it has worked on them
_M_MMAP_THRESHOLD = -3  # in malloc.h


class OffloadedShard:
    """A shard that is kept off its device, in host memory or on disk."""

    is_meta = False

    def __init__(self, shard: Tensor, location: Location) -> None:
        self.location, self.device, self.shape, self.dtype = location, shard.device, shard.shape, shard.dtype
        self.nbytes, self.itemsize = shard.nbytes, shard.itemsize
        self.arriving: Callable[[], Tensor] | None = None
        # The leaves and the background saves that hold it, by id. With several, donating one frees nothing.
        self.holders = weakref.WeakValueDictionary[int, Any]()

    def start_loading(self) -> Callable[[], Tensor]:
        """Start a copy to the device, and return the function that waits for it."""
        raise NotImplementedError

    def cpu(self) -> Tensor:
        """The values, to be read only. Any thread may call this."""
        raise NotImplementedError

    def row(self, index: int) -> Tensor:
        """`cpu()[index]`, at the cost of that row alone."""
        return self.cpu()[index]


Shard = Tensor | OffloadedShard


class _InHost(OffloadedShard):
    """A shard in host memory. A GPU copies to and from pinned memory on a stream for each direction, as it computes."""

    def __init__(self, rank: Rank, shard: Tensor) -> None:
        super().__init__(shard, "cpu")
        self._rank, self._memory = rank, shard
        self._left = None  # for a GPU, the event that marks the end of the copy to the host
        if shard.is_cuda:
            _wait_for_backlog(rank, _departures, DEPARTING_BYTES)
            shard = shard.clone()  # record_stream does nothing for memory that is copy-on-write
            self._memory = _host_like(self)
            side = _side_stream(self.device, "out")
            side.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(side):
                self._memory.copy_(shard, non_blocking=True)
            shard.record_stream(side)
            self._left = side.record_event()
            _departures.append((self._left, self.nbytes))

    def start_loading(self) -> Callable[[], Tensor]:
        if self._left is None:
            return self._memory.clone
        _wait_for_backlog(self._rank, _arrivals, ARRIVING_BYTES)
        return _start_upload(self._memory, self.device, after=self._left)

    def cpu(self) -> Tensor:
        if self._left is not None:
            self._left.synchronize()
        return self._memory


class _InFolder(OffloadedShard):
    """A shard in a swap file, which a background thread writes and reads."""

    def __init__(self, rank: Rank, shard: Tensor, folder: Path) -> None:
        super().__init__(shard, folder)
        if shard.is_cpu:
            _return_freed_memory()
        while _writes and (_writes[0][0].done() or _bytes_in(_writes) > UNWRITTEN_BYTES):
            rank.result_of(_writes.popleft()[0])
        self._rank, self._extent = rank, Extent(folder, self.nbytes)
        self._written = self._extent.swap_file.thread.submit(_write, self._extent, _InHost(rank, shard))
        _writes.append((self._written, self.nbytes))
        rank.await_later(self._written)

    def start_loading(self) -> Callable[[], Tensor]:
        rank, device = self._rank, self.device
        _wait_for_backlog(rank, _arrivals, ARRIVING_BYTES)

        def upload(memory: Tensor) -> Callable[[], Tensor]:
            use_device(device)  # or leaving a stream's context would return this thread to GPU 0, and open it
            return _start_upload(self._read(memory), device)

        reading = self._extent.swap_file.thread.submit(upload, _host_like(self))
        return lambda: rank.result_of(reading)()

    def cpu(self) -> Tensor:
        return self._read(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def row(self, index: int) -> Tensor:
        into = torch.empty(self.shape[1:], dtype=self.dtype, device="cpu", pin_memory=self.device.type == "cuda")
        return self._read(into, index * into.nbytes)

    def _read(self, into: Tensor, start: int = 0) -> Tensor:
        if self._written.result() is not None:
            return into.zero_()
        try:
            self._extent.read(host_memory(into), start)
        except OSError as error:
            raise CheckpointError(f"Cannot read what was offloaded to {self.location}: {error}.") from error
        return into


_writes: deque[tuple[Future[Any], int]] = deque()
_departures: deque[tuple[Any, int]] = deque()  # CUDA events
_arrivals: deque[tuple[Any, int]] = deque()


os.register_at_fork(after_in_child=_writes.clear)  # the child has no thread to finish them


def _bytes_in(queue: Iterable[tuple[Any, int]]) -> int:
    return sum(size for _, size in queue)


def _wait_for_backlog(rank: Rank, events: deque[tuple[Any, int]], most_bytes: int) -> None:
    """Wait until the GPU is at most so many bytes behind. Until it passes an event, that memory cannot be reused."""
    while events and (events[0][0].query() or _bytes_in(events) > most_bytes):
        rank.transport.poll(events.popleft()[0].query)


def _start_upload(memory: Tensor, device: torch.device, after: Any = None) -> Callable[[], Tensor]:
    """Start copying `memory` to `device`, from any thread. Return a function by which the rank's thread waits."""
    if device.type != "cuda":
        return lambda: memory
    side = _side_stream(device, "in")
    with torch.cuda.stream(side):
        if after is not None:
            side.wait_event(after)
        shard = memory.to(device, non_blocking=True)
    arrived = side.record_event()

    def finish() -> Tensor:
        main = torch.cuda.current_stream(device)
        main.wait_event(arrived)
        shard.record_stream(main)
        _arrivals.append((main.record_event(), shard.nbytes))
        return shard

    return finish


def _write(extent: Extent, shard: OffloadedShard) -> CheckpointError | None:
    """Write a shard to disk. An error is returned, since raising it would keep the shard alive in the traceback."""
    try:
        extent.write(host_memory(shard.cpu()))
    except OSError as error:
        return _cannot_offload(extent.swap_file.folder, error)
    return None


def _cannot_offload(folder: Path, error: OSError) -> CheckpointError:
    fix = "Choose a folder that every rank can make and write to"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        fix = "Make room there, or choose another folder; fz.plan gives the bytes that each rank needs"
    cause = "Not a directory" if error.errno == errno.EEXIST else error.strerror or error
    return CheckpointError(f"Cannot offload to {folder}: {cause}. {fix}.")


def reserve(rank: Rank, folder: Path, size: int) -> None:
    """Make sure that, until this call ends, `size` more bytes fit in `folder`, beyond any that are freed there."""
    if rank.is_simulated:
        return
    try:
        rank.cleanup.enter_context(swap_file_in(folder).reserved(size))
    except OSError as error:
        raise _cannot_offload(folder, error) from error


def _host_like(shard: OffloadedShard) -> Tensor:
    return torch.empty(shard.shape, dtype=shard.dtype, device="cpu", pin_memory=shard.device.type == "cuda")


@functools.cache
def _return_freed_memory() -> None:
    """Stop glibc from moving large blocks onto its heap, where a rank would come to hold much of what it streams."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)


@functools.cache
def _side_stream(device: torch.device, direction: Literal["in", "out"]) -> Any:
    return torch.cuda.Stream(device)


def move_to(rank: Rank, shard: Shard, location: Location) -> Shard:
    """`shard`, at `location`. Nothing may write to it afterwards."""
    if shard.is_meta or location == (shard.location if isinstance(shard, OffloadedShard) else None):
        return shard
    tensor = loaded(shard)
    if location is None:
        return tensor
    if rank.simulated_shard is not None:
        return rank.simulated_shard(tensor, location)
    if location == "cpu":  # a background save must not find memory that is still copy-on-write
        own = tensor.contiguous() if tensor.is_cuda else tensor.clone(memory_format=torch.contiguous_format)
        return _InHost(rank, own)
    return _InFolder(rank, tensor.contiguous(), location)


def loaded(shard: Shard) -> Tensor:
    """The shard as a tensor on its device. For an offloaded shard that is a copy, which may be written to."""
    if isinstance(shard, Tensor):
        return shard
    arriving, shard.arriving = shard.arriving, None
    return (arriving or shard.start_loading())()


def loaded_row(shard: Shard, index: int) -> Tensor:
    """`loaded(shard)[index]`, to be read only. The rest of an offloaded shard stays where it is."""
    return shard[index] if isinstance(shard, Tensor) else _start_upload(shard.row(index), shard.device)()


def prefetch(rank: Rank, shards: Iterable[Shard]) -> None:
    """Start loading the offloaded shards. A copy that `loaded` has not taken by the end of the call is dropped."""
    for shard in shards:
        if isinstance(shard, OffloadedShard) and shard.arriving is None:
            shard.arriving = shard.start_loading()
            rank.cleanup.callback(_discard, weakref.ref(shard))


def _discard(reference: "weakref.ref[OffloadedShard]") -> None:
    if (shard := reference()) is not None:
        shard.arriving = None
