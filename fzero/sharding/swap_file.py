"""A swap file that holds many tensors. It has no name, so it goes with its process, however that ends."""

import contextlib
import os
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO


class SwapFile:
    """Allocates extents in one file, and frees each when it is dropped. The file is closed when the last one is."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._pid = folder, os.getpid()
        self.thread = ThreadPoolExecutor(1, "fzero offload")
        self._file: IO[bytes] | None = None
        self._end = 0
        self._allocated = 0  # up to here, the disk has promised the room
        self._floor = 0  # the file is not cut shorter than this
        # A step makes shards of the sizes that the last one made, so a hole is only ever filled exactly.
        self._holes: defaultdict[int, set[int]] = defaultdict(set)  # offsets, by size
        self._hole_ending_at: dict[int, int] = {}  # its size
        self._returned: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()

    def descriptor(self) -> int:
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix="fzero-", dir=self.folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close).atexit = False  # a background save may still be reading
        return self._file.fileno()

    def take(self, size: int) -> int:
        """Allocate `size` bytes, in a hole of just that size or at the end, and return their offset."""
        with self._lock:
            self._reclaim()
            if holes := self._holes[size]:
                offset = min(holes)
                holes.remove(offset)
                del self._hole_ending_at[offset + size]
                return offset
            self._end += size
            return self._end - size

    @contextlib.contextmanager
    def reserved(self, size: int) -> Iterator[None]:
        """A context in which the file keeps its room on the disk, and has `size` bytes more."""
        try:
            with self._lock:
                self._reclaim()
                self._floor = self._end + size
                if self._floor > self._allocated and hasattr(os, "posix_fallocate"):  # macOS has none
                    os.posix_fallocate(self.descriptor(), self._allocated, self._floor - self._allocated)
                    self._allocated = self._floor
            yield
        finally:
            with self._lock:
                self._floor = 0
                self._reclaim()
                self._truncate()

    def give_back(self, offset: int, size: int) -> None:
        """Free an extent. The garbage collector may call this on any thread, in a forked child, or during `take`."""
        if size and os.getpid() == self._pid:
            self._returned.append((offset, size))
            if self._lock.acquire(blocking=False):
                try:
                    self._reclaim()
                finally:
                    self._lock.release()

    def _reclaim(self) -> None:
        """Turn the extents that were given back into holes, and shrink the file by those at its end."""
        end = self._end
        while self._returned:
            offset, size = self._returned.popleft()
            self._holes[size].add(offset)
            self._hole_ending_at[offset + size] = size
        while size := self._hole_ending_at.pop(self._end, 0):
            self._end -= size
            self._holes[size].remove(self._end)
        if self._end < end:
            self._truncate()

    def _truncate(self) -> None:
        if self._file is not None:
            length = max(self._end, self._floor)
            self._allocated = min(self._allocated, length)
            with contextlib.suppress(OSError, ValueError):  # the space is then only kept for longer
                os.ftruncate(self._file.fileno(), length)


_open: weakref.WeakValueDictionary[Path, SwapFile] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_open.clear)


def swap_file_in(folder: Path) -> SwapFile:
    return _open.get(folder) or _open.setdefault(folder, SwapFile(folder))


class Extent:
    """Bytes in this process's swap file in `folder`. They are written once."""

    def __init__(self, folder: Path, size: int) -> None:
        self.swap_file = swap_file_in(folder)
        self._offset = self.swap_file.take(size)
        weakref.finalize(self, self.swap_file.give_back, self._offset, size).atexit = False

    def write(self, data: memoryview) -> None:
        descriptor, done = self.swap_file.descriptor(), 0
        while done < len(data):
            done += os.pwrite(descriptor, data[done:], self._offset + done)

    def read(self, into: memoryview, start: int = 0) -> None:
        descriptor, done = self.swap_file.descriptor(), 0
        while done < len(into):
            count = os.preadv(descriptor, [into[done:]], self._offset + start + done)
            if not count:
                raise OSError("the swap file has been cut short")
            done += count
