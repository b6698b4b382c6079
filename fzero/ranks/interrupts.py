"""Ctrl-C. It stops the user's code at once, but never fzero halfway through a collective or an update.

In the user's code it is a failure like any other: all ranks hear of it, and the mesh and the state stay usable.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from fzero.errors import MeshError

T = TypeVar("T")

PATIENCE_SECONDS = 10.0
_REDELIVERY_SECONDS = 0.05

_since: float | None = None
_owed: list[None] = []  # a Ctrl-C that came too late to stop its call; whoever pops it delivers it


class Interrupted(KeyboardInterrupt):
    """Raised only where the ranks can still agree on what happened."""


def interruptible(fn: Callable[..., T], *args: Any) -> T:
    """Call the user's code."""
    if pending():
        raise Interrupted
    result = fn(*args)
    if pending():
        raise Interrupted
    return result


def pending() -> bool:
    return _since is not None and threading.current_thread() is threading.main_thread()


def require_prompt() -> None:
    """Give up on a call that Ctrl-C has not stopped."""
    if _since is not None and pending() and time.monotonic() - _since > PATIENCE_SECONDS:
        raise MeshError(f"A rank had not stopped {PATIENCE_SECONDS:g} s after Ctrl-C, so the mesh is closed.")


def note(number: int, frame: FrameType | None) -> None:
    """The handler of SIGINT."""
    global _since
    _since = _since or time.monotonic()
    if _in_users_code(frame):
        raise Interrupted


def forget() -> None:
    global _since
    _since = None


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Around a call on a mesh. A program that has set its own handler keeps it."""
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    _deliver(signal.raise_signal)
    signal.signal(signal.SIGINT, note)
    try:
        yield
    except Exception as error:
        if pending():
            raise KeyboardInterrupt from (error if isinstance(error, MeshError) else None)
        raise
    else:
        # The result may be the only state left, so it is returned. The next call, or else a timer, then raises.
        if pending():
            _owed[:] = [None]
            again = threading.Timer(_REDELIVERY_SECONDS, _deliver, [functools.partial(os.kill, os.getpid())])
            again.daemon = True
            again.start()
    finally:
        forget()
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _deliver(send: Callable[[int], None]) -> None:
    with contextlib.suppress(IndexError):
        _owed.pop()
        send(signal.SIGINT)


def _in_users_code(frame: FrameType | None) -> bool:
    """Whether `interruptible` is on the stack, with none of the ranks' bookkeeping inside it."""
    if frame is not None and frame.f_globals.get("__name__", "").startswith(("fzero.", "contextlib")):
        return False
    while frame is not None and frame.f_code is not interruptible.__code__:
        if frame.f_globals.get("__name__", "").startswith(("fzero.ranks.", "fzero.spmd.", "fzero.torch_private")):
            return False
        frame = frame.f_back
    return frame is not None
