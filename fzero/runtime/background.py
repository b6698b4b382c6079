"""Work that goes on between calls, such as a save, and that must end before its mesh or the program does."""

import atexit
import ctypes
import functools
import multiprocessing.util
import os
import sys
from typing import Any, Protocol

from fzero.errors import Error


class Work(Protocol):
    def wait(self) -> None:
        """With all ranks."""

    def _wait_alone(self) -> None:
        """For this process's part, if the others may be elsewhere."""


_pending: dict[Work, Any] = {}  # with each one's mesh, which that keeps alive
os.register_at_fork(after_in_child=_pending.clear)


def begin(work: Work, mesh: Any) -> None:
    _pending[work] = mesh
    atexit.unregister(_finish_at_exit)
    atexit.register(_finish_at_exit)  # last, so that it runs before the ranks are closed
    if multiprocessing.parent_process() is not None:  # such a process may end without running `atexit`
        _finalize_once(os.getpid())


@functools.cache
def _finalize_once(pid: int) -> None:
    def finalize() -> None:
        if not _finish_all(has_raised=sys.exc_info()[0] not in (None, SystemExit)):
            sys.stdout.flush()
            os._exit(1)

    multiprocessing.util.Finalize(None, finalize, exitpriority=-100)  # after the program's own


def end(work: Work) -> None:
    _pending.pop(work, None)


def pending_on(mesh: Any) -> list[Work]:
    return [work for work, its_mesh in _pending.items() if its_mesh is mesh]


def finish(mesh: Any, *, together: bool) -> None:
    """Wait for the work on `mesh`, and raise its error. Unless `together`, other processes may not be doing so."""
    for work in pending_on(mesh):
        try:
            if together or mesh.process_count == 1:
                work.wait()
        finally:
            if work in _pending:
                work._wait_alone()


def _finish_all(has_raised: bool) -> bool:
    """Whether all succeeded."""
    has_succeeded = True
    for mesh in list(_pending.values()):
        try:
            finish(mesh, together=not has_raised)
        except Error as error:
            print(f"A save in the background failed. {type(error).__name__}: {error}", file=sys.stderr, flush=True)
            has_succeeded = False
    return has_succeeded


def _finish_at_exit() -> None:
    if not _finish_all(has_raised=hasattr(sys, "last_value")):
        # Python ignores what an exit handler raises. C's handlers run later, once Python has flushed and closed all.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
