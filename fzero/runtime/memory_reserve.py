"""Address space that is kept back for the threads with which a rank recovers, or saves, when memory is short.

It is never touched, so it takes no memory. It matters under `ulimit -v`, where a thread's stack is what fails first.
"""

import contextlib
import mmap
from collections.abc import Iterator

_BYTES = 64 * 1024**2
_held: list[mmap.mmap] = []


def hold() -> None:
    """Reserve the address space, unless it is reserved already or there is none to spare."""
    with contextlib.suppress(OSError, MemoryError):
        _held[:] = _held or [mmap.mmap(-1, _BYTES, mmap.MAP_PRIVATE, prot=0)]


@contextlib.contextmanager
def released() -> Iterator[None]:
    """Give up the reserve during the block, so that the block can start threads."""
    _held.clear()
    try:
        yield
    finally:
        hold()
