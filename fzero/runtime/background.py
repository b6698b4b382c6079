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
    """A task that is running in the background. `fz.save` returns one."""

    def wait(self) -> None:
        """Wait for the work to end. All ranks must call this together."""

    def _wait_alone(self) -> None:
        """Wait for this process's part only, when the other processes may not be waiting."""


_pending: dict[Work, Any] = {}  # each work's mesh, which this keeps alive
os.register_at_fork(after_in_child=_pending.clear)


def begin(work: Work, mesh: Any) -> None:
    """Register `work` as pending, so that closing `mesh` or exiting the program waits for it."""
    _pending[work] = mesh
    atexit.unregister(_finish_at_exit)
    atexit.register(_finish_at_exit)  # last, so that it runs before the ranks are closed
    if multiprocessing.parent_process() is not None:  # such a process may end without running `atexit`
        _finalize_once(os.getpid())


@functools.cache
def _finalize_once(pid: int) -> None:
    """Make this child of multiprocessing wait for pending work as it exits. The cache makes it once a process."""

    def finalize() -> None:
        if not _finish_all(has_raised=sys.exc_info()[0] not in (None, SystemExit)):
            sys.stdout.flush()
            os._exit(1)

    multiprocessing.util.Finalize(None, finalize, exitpriority=-100)  # after the program's own


def end(work: Work) -> None:
    """Mark `work` as no longer pending."""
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
    """Wait for the work on every mesh, print any errors, and return whether all of it succeeded."""
    has_succeeded = True
    for mesh in list(_pending.values()):
        try:
            finish(mesh, together=not has_raised)
        except Error as error:
            print(f"A save in the background failed. {type(error).__name__}: {error}", file=sys.stderr, flush=True)
            has_succeeded = False
    return has_succeeded


def _finish_at_exit() -> None:
    """Wait for all pending work, and make the exit code 1 if any failed."""
    if not _finish_all(has_raised=hasattr(sys, "last_value")):
        # Python ignores what an exit handler raises. C's handlers run later, once Python has flushed and closed all.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
