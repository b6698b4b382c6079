"""The table through which one launch reaches many tensors. Only CUDA runs import this file.

It is an int64 matrix with a column for each tensor. Row 0 has the tensor's first program, and the other rows hold what
the kernel asks for: lengths, addresses, strides. A program takes one CHUNK of one tensor, a BLOCK at a time.

Recent tables stay on the device, since the allocator tends to hand out the same addresses in each step.
"""

import itertools
import struct
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(1024)  # 8 elements for each of 128 threads: 128 bits even of a 16-bit dtype
CHUNK = tl.constexpr(8192)
TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}
CACHE_BYTES = 4 * 2**20  # on each device
ALLOCATION_BYTES = 512  # the CUDA allocator rounds sizes up to a multiple of this

# data_ptr() would give a copy-on-write tensor its own memory, but older torch has nothing else.
_read_only_address = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)


class Table:
    """The table for one launch, on the device.

    Tensor `i` gets `programs[i]` programs, and `rows[r][i]` is its entry in row `r + 1`.
    Launch it on the stream that was current when it was made.
    """

    def __init__(self, programs: Sequence[int], rows: Sequence[Sequence[int]], device: torch.device) -> None:
        *firsts, self.programs = itertools.accumulate(programs, initial=0)
        self.count = len(firsts)
        contents = struct.pack(f"{self.count * (1 + len(rows))}q", *itertools.chain(firsts, *rows))
        self.entries = _on_device(contents, device)

    def launch(self, kernel: Any, programs: int, *arguments: object) -> None:
        """Run `programs` programs of `kernel`, whose first two arguments must be `table` and `count`."""
        if programs:
            with torch.cuda.device_of(self.entries):  # Triton launches on the current device
                # The compiler may fuse a multiply and an add in a tensor's body, and not in its tail.
                fuses = not torch.are_deterministic_algorithms_enabled()
                kernel[(programs,)](self.entries, self.count, *arguments, enable_fp_fusion=fuses)


class Cache:
    """The tables that one device used last, up to CACHE_BYTES.

    The key is a table's own bytes, and no kernel writes to a table, so none can be stale.
    Each stream has its own copy: another stream could read it before its upload, or after its memory is reused.
    """

    def __init__(self) -> None:
        self._tables: OrderedDict[tuple[int, bytes], Tensor] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()

    def get(self, contents: bytes, device: torch.device, stream: int) -> Tensor:
        """The table with these contents, uploaded if it is not here."""
        key = stream, contents
        with self._lock:
            if (entries := self._tables.get(key)) is not None:
                self._tables.move_to_end(key)
                return entries
            entries = _upload_table(contents, device)
            if _allocated(contents) <= CACHE_BYTES:
                self._tables[key] = entries
                self._bytes += _allocated(contents)
            while self._bytes > CACHE_BYTES:
                (_, oldest), _ = self._tables.popitem(last=False)
                self._bytes -= _allocated(oldest)
            return entries


caches: defaultdict[torch.device, Cache] = defaultdict(Cache)


def _on_device(contents: bytes, device: torch.device) -> Tensor:
    if device.type != "cuda":  # Triton's interpreter
        return caches[device].get(contents, device, 0)
    with torch.cuda.device(device):
        # A graph would upload only when replayed, and would read its table after the cache had dropped it.
        if torch.cuda.is_current_stream_capturing():
            return _upload_table(contents, device)
        return caches[device].get(contents, device, torch.cuda.current_stream(device).cuda_stream)


def _allocated(contents: bytes) -> int:
    return -(-len(contents) // ALLOCATION_BYTES) * ALLOCATION_BYTES


def _upload_table(contents: bytes, device: torch.device) -> Tensor:
    return upload(np.frombuffer(bytearray(contents), np.int64), device)  # torch wants an array that is writable


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to the device, without waiting for the GPU.

    That is safe because torch does not reuse pinned memory until the copies from it have finished.
    """
    host = torch.from_numpy(array)
    if device.type != "cuda":  # Triton's interpreter
        return host
    with torch.cuda.device(device):  # or pinning could open a context on GPU 0
        return host.pin_memory().to(device, non_blocking=True)


def chunks(lengths: Sequence[int]) -> list[int]:
    """How many chunks, and so programs, a tensor of each length needs."""
    size = CHUNK.value
    return [-(-length // size) for length in lengths]


def to_write(tensors: Sequence[Tensor]) -> list[int]:
    """The addresses of tensors that a kernel will write to.

    Take these before `to_read`'s, because a copy-on-write storage moves here.
    """
    torch.autograd.graph.increment_version(tensors)
    return list(map(Tensor.data_ptr, tensors))


def has_memory(tensor: Tensor) -> bool:
    """Whether the tensor's elements are in memory. Autograd gives some zero gradients, such as `sgn`'s, no memory."""
    return bool(_read_only_address(tensor)) or not tensor.numel()


def to_read(tensors: Sequence[Tensor]) -> list[int]:
    """The addresses of tensors that a kernel will only read."""
    return list(map(_read_only_address, tensors))


@triton.jit
def find(table: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The top of this program's column, and which of the tensor's programs it is, as an int64."""
    program = tl.program_id(0)
    low = count * 0
    high = count
    while high - low > 1:  # the last tensor that starts at or before it, which passes over empty ones
        middle = (low + high) // 2
        started = tl.load(table + middle) <= program
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    return table + low, program - tl.load(table + low)


@triton.jit
def pointer(entry: tl.tensor, offset: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(entry).to(tl.pointer_type(TYPE)) + offset


@triton.jit
def misalignment(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) & 15


@triton.jit
def split(remaining: tl.tensor, misaligned: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the chunk's whole, aligned blocks end, and where the chunk ends. What lies between needs a mask."""
    end = tl.minimum(remaining, CHUNK).to(tl.int32)
    return tl.where(misaligned == 0, end // BLOCK, 0) * BLOCK, end


@triton.jit
def aligned(pointer: tl.tensor) -> tl.tensor:
    """An aligned pointer, marked so that the compiler uses 128-bit accesses.

    The mark belongs to a value, not to a branch. Clearing the low bits makes a new value, of which it is always true.
    """
    return tl.multiple_of((pointer.to(tl.int64) & -16).to(pointer.dtype), 16)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store values in the pointers' dtype. Like torch, it takes float64 to 16 bits by way of float32."""
    if pointers.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    tl.store(pointers, values, mask=mask)
