"""Where a rank keeps a block: on its device, in host memory, or in a folder.

Note [Offload]. A block that is away from the device is `Stowed`, and never changes. It leaves in the background, and
`prefetch` starts its way back early. A write that fails is reported by the next `rank.read`, so that no rank drops
out of a collective for it; until then its block reads as zeros.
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
from fzero.sharding.swap_file import Extent, scratch_in

Home = Literal["cpu"] | Path | None  # None is the rank's device

UNWRITTEN_BYTES = 8 * 1024**2  # how far a rank may get ahead of its disk
DEPARTING_BYTES = 512 * 1024**2  # and of its GPU, whose memory is in use until a block has left
ARRIVING_BYTES = 512 * 1024**2  # the same for blocks that have come back, until it has worked on them
_M_MMAP_THRESHOLD = -3  # in malloc.h


class Stowed:
    is_meta = False
    is_shared = False  # by two leaves, or with a save: donating it may free nothing

    def __init__(self, block: Tensor, home: Home) -> None:
        self.home, self.device, self.shape, self.dtype = home, block.device, block.shape, block.dtype
        self.nbytes, self.itemsize = block.nbytes, block.itemsize
        self.arriving: Callable[[], Tensor] | None = None

    def start_loading(self) -> Callable[[], Tensor]:
        """Returns the function that waits for a copy on the device."""
        raise NotImplementedError

    def cpu(self) -> Tensor:
        """The values, to be read only. Any thread may call this."""
        raise NotImplementedError


Block = Tensor | Stowed


class _InHost(Stowed):
    """A GPU copies to and from pinned memory on a stream for each direction, while it computes."""

    def __init__(self, rank: Rank, block: Tensor) -> None:
        super().__init__(block, "cpu")
        self._rank, self._memory, self._left = rank, block, None
        if block.is_cuda:
            _keep_up(rank, _departures, DEPARTING_BYTES)
            block = block.clone()  # record_stream does nothing for memory that is copy-on-write
            self._memory, side = _host_like(self), _side_stream(self.device, "out")
            side.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(side):
                self._memory.copy_(block, non_blocking=True)
            block.record_stream(side)
            self._left = side.record_event()
            _departures.append((self._left, self.nbytes))

    def start_loading(self) -> Callable[[], Tensor]:
        if self._left is None:
            return self._memory.clone
        _keep_up(self._rank, _arrivals, ARRIVING_BYTES)
        return _start_upload(self._memory, self.device, after=self._left)

    def cpu(self) -> Tensor:
        if self._left is not None:
            self._left.synchronize()
        return self._memory


class _InFolder(Stowed):
    def __init__(self, rank: Rank, block: Tensor, folder: Path) -> None:
        super().__init__(block, folder)
        if block.is_cpu:
            _return_freed_memory()
        while _writes and (_writes[0][0].done() or _bytes_in(_writes) > UNWRITTEN_BYTES):
            rank.result_of(_writes.popleft()[0])
        self._rank, self._extent = rank, Extent(folder, self.nbytes)
        self._written = self._extent.scratch.thread.submit(_write, self._extent, _InHost(rank, block))
        _writes.append((self._written, self.nbytes))
        rank.await_later(self._written)

    def start_loading(self) -> Callable[[], Tensor]:
        rank, device = self._rank, self.device
        _keep_up(rank, _arrivals, ARRIVING_BYTES)

        def upload(memory: Tensor) -> Callable[[], Tensor]:
            use_device(device)  # or leaving a stream's context would return this thread to GPU 0, and open it
            return _start_upload(self._read(memory), device)

        reading = self._extent.scratch.thread.submit(upload, _host_like(self))
        return lambda: rank.result_of(reading)()

    def cpu(self) -> Tensor:
        return self._read(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def _read(self, into: Tensor) -> Tensor:
        if self._written.result() is not None:
            return into.zero_()
        try:
            self._extent.read(host_memory(into))
        except OSError as error:
            raise CheckpointError(f"Cannot read what was offloaded to {self.home}: {error}.") from error
        return into


_writes: deque[tuple[Future[Any], int]] = deque()
_departures: deque[tuple[Any, int]] = deque()  # CUDA events
_arrivals: deque[tuple[Any, int]] = deque()


os.register_at_fork(after_in_child=_writes.clear)  # the child has no thread to finish them


def _bytes_in(queue: Iterable[tuple[Any, int]]) -> int:
    return sum(size for _, size in queue)


def _keep_up(rank: Rank, events: deque[tuple[Any, int]], most_bytes: int) -> None:
    """Wait until the GPU is at most so many bytes behind. Until it passes an event, that memory cannot be reused."""
    while events and (events[0][0].query() or _bytes_in(events) > most_bytes):
        rank.transport.poll(events.popleft()[0].query)


def _start_upload(memory: Tensor, device: torch.device, after: Any = None) -> Callable[[], Tensor]:
    """Any thread may start it. The function that it returns is for the rank's own."""
    if device.type != "cuda":
        return lambda: memory
    with torch.cuda.stream(side := _side_stream(device, "in")):
        if after is not None:
            side.wait_event(after)
        block = memory.to(device, non_blocking=True)
    arrived = side.record_event()

    def finish() -> Tensor:
        (main := torch.cuda.current_stream(device)).wait_event(arrived)
        block.record_stream(main)
        _arrivals.append((main.record_event(), block.nbytes))
        return block

    return finish


def _write(extent: Extent, block: Stowed) -> CheckpointError | None:
    """An error that was raised would keep the block alive, in its traceback."""
    try:
        extent.write(host_memory(block.cpu()))
    except OSError as error:
        return _cannot_offload(extent.scratch.folder, error)
    return None


def _cannot_offload(folder: Path, error: OSError) -> CheckpointError:
    fix = "Choose a folder that every rank can make and write to"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        fix = "Make room there, or choose another folder; fz.plan gives the bytes that each rank needs"
    cause = "Not a directory" if error.errno == errno.EEXIST else error.strerror or error
    return CheckpointError(f"Cannot offload to {folder}: {cause}. {fix}.")


def reserve(rank: Rank, folder: Path, size: int) -> None:
    """Make sure that, until this call ends, `size` more bytes fit in `folder`, beyond any that are freed there."""
    try:
        rank.cleanup.enter_context(scratch_in(folder).reserved(size))
    except OSError as error:
        raise _cannot_offload(folder, error) from error


def _host_like(block: Stowed) -> Tensor:
    return torch.empty(block.shape, dtype=block.dtype, device="cpu", pin_memory=block.device.type == "cuda")


@functools.cache
def _return_freed_memory() -> None:
    """Stop glibc from moving large blocks onto its heap, where a rank would come to hold much of what it streams."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)


@functools.cache
def _side_stream(device: torch.device, direction: Literal["in", "out"]) -> Any:
    return torch.cuda.Stream(device)


def stow(rank: Rank, block: Block, home: Home) -> Block:
    """`block`, at `home`. Nothing may write to it afterwards."""
    if block.is_meta or home == (block.home if isinstance(block, Stowed) else None):
        return block
    tensor = loaded(block)
    if home is None:
        return tensor
    if home == "cpu":  # a background save must not find memory that is still copy-on-write
        own = tensor.contiguous() if tensor.is_cuda else tensor.clone(memory_format=torch.contiguous_format)
        return _InHost(rank, own)
    return _InFolder(rank, tensor.contiguous(), home)


def loaded(block: Block) -> Tensor:
    """The block on its device. That of a stowed one is a copy, which may be written to."""
    if isinstance(block, Tensor):
        return block
    arriving, block.arriving = block.arriving, None
    return (arriving or block.start_loading())()


def prefetch(rank: Rank, blocks: Iterable[Block]) -> None:
    for block in blocks:
        if isinstance(block, Stowed) and block.arriving is None:
            block.arriving = block.start_loading()
            rank.cleanup.callback(_discard, weakref.ref(block))


def _discard(reference: "weakref.ref[Stowed]") -> None:
    if (block := reference()) is not None:
        block.arriving = None
