"""Signals that arrive during a call on a mesh.

Ctrl-C stops the user's code at once, but never fzero halfway through a collective, an update or a save. In the user's
code it is a failure like any other: all ranks hear of it, and the mesh and the state stay usable.

A handler of the program's own waits until the call is over, so that it may save, or exit into a `finally` that does.
After a donating call it waits for the next one, since the program has yet to store the only state that is left.

Launched processes must run the handler of a scheduler's warning between the same two calls, or they would save
different steps. So they tell one another of it at the end of each call, and it waits until all have it.
"""

import atexit
import contextlib
import dataclasses
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from fzero.errors import RankError, UsageError

T = TypeVar("T")

PATIENCE_SECONDS = 10.0
_ASSIGNMENT_SECONDS = 0.05  # for the program to store a result
SPREAD_SECONDS = 2.0  # how much later a scheduler's warning may reach one process than another
# What a scheduler sends before it ends a job.
PREEMPTIONS = (signal.SIGTERM, signal.SIGUSR1)
WARNINGS = (*PREEMPTIONS, signal.SIGUSR2, signal.SIGHUP, signal.SIGXCPU)
_HELD = (signal.SIGINT, *WARNINGS, signal.SIGQUIT, signal.SIGALRM, signal.SIGCHLD)
_UNINTERRUPTIBLE = ("fzero.runtime.", "fzero.sharding.", "fzero.comm.", "fzero.torch_private")  # modules


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, raised only where the ranks can still agree on what happened."""


class Abandoned(KeyboardInterrupt):
    """A repeated Ctrl-C, which is raised anywhere and closes the mesh."""


class Flag:
    """A handler that only notes its signal. It is safe at any moment, so it is never held back."""

    is_set = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_set = True


@dataclasses.dataclass
class _Hold:
    """The signals that are held back during one call."""

    saves: bool = False
    waiting: dict[int, float] = dataclasses.field(default_factory=dict)  # when each first arrived
    timers: list[threading.Timer] = dataclasses.field(default_factory=list)
    reached_all: bool | None = None  # whether all processes had a signal when the call ended; None without peers
    in_handler: bool = False


class _Return(NamedTuple):
    """The end of a call whose held signals go on waiting for the next call."""

    function: CodeType
    at: float
    has_peers: bool

    def delay(self, number: int) -> float:
        """How long a signal may wait for the next call."""
        return SPREAD_SECONDS if self.has_peers and number in WARNINGS else _ASSIGNMENT_SECONDS


_hold: _Hold | None = None
_stop: tuple[int, BaseException] | None = None  # a signal that is stopping the call, and what its handler raised
# Signals deferred to the next call, each with its arrival time, or None if it is due then. Whoever pops one sends it.
_deferred: dict[int, float | None] = {}
_being_sent: set[int] = set()
_ignored: set[int] = set()
_returned: _Return | None = None


def interruptible(fn: Callable[..., T], *args: Any) -> T:
    """Call the user's code. This frame marks the part of the stack in which Ctrl-C may raise."""
    if pending():
        raise Interrupted
    result = fn(*args)
    if pending():
        raise Interrupted
    return result


def pending() -> bool:
    """Whether the running call should stop."""
    return is_stopping() and _in_main_thread()


def is_stopping() -> bool:
    """Whether the main thread's call should stop. Any thread may ask."""
    return _stop is not None


def note(number: int, frame: FrameType | None, error: BaseException | None = None) -> None:
    """Stop the running call. This is a local worker's handler of SIGINT."""
    global _stop
    _stop = _stop or (number, error or KeyboardInterrupt())
    if _in_users_code(frame):
        raise Interrupted


def forget() -> None:
    """Clear a request to stop, so that it does not end the next call."""
    global _stop
    _stop = None


def ignore_warnings() -> None:
    """Ignore a scheduler's warning signals, in a process that ends with the program.

    The program's own handlers decide what happens. SIG_IGN would be inherited by whatever this process starts.
    """
    for number in WARNINGS:
        signal.signal(number, _ignore)


def _ignore(number: int, frame: FrameType | None) -> None:
    _ignored.add(number)


def take_ignored() -> set[int]:
    """The warnings that this process has ignored since it was last asked."""
    return {_ignored.pop() for _ in range(len(_ignored))}


@contextlib.contextmanager
def held(*, donates: bool = False, saves: bool = False) -> Iterator[None]:
    """Hold back the program's signal handlers during one or several calls on a mesh.

    If the block `donates`, its result may be the only state that is left, so handlers wait for the next call. If it
    `saves`, not even a repeated Ctrl-C ends it.
    """
    global _hold, _returned
    if not _in_main_thread() or _hold is not None:
        if _in_main_thread() and _hold is not None and _hold.in_handler:
            raise UsageError(
                f"A signal handler used the mesh during a call that had not ended after {PATIENCE_SECONDS:g} s. "
                "Set a flag in the handler, and act on it between steps."
            )
        yield
        return
    _returned, now = None, time.monotonic()
    if not saves:  # a handler that exits would cost the save, which may be the program's last act
        deliver_deferred(
            [number for number, since in list(_deferred.items()) if since is None or now - since > SPREAD_SECONDS]
        )
    _being_sent.clear()
    hold = _Hold(saves)
    has_failed = True
    _wrap_handlers()
    _hold = hold
    for number in list(_deferred):
        if number in _deferred:
            hold.waiting[number] = _deferred.pop(number, None) or now
    try:
        yield
        has_failed = False
    except Exception as error:
        if _stop is not None and not isinstance(error, RankError):
            _stop[1].__cause__ = error
        raise
    finally:
        if not has_failed and (donates or hold.reached_all is False):
            _returned = _Return(sys._getframe(2).f_code, time.monotonic(), hold.reached_all is not None)
            _end(hold, _returned)
        else:
            _end(hold, None)


def handle_waiting() -> None:
    """Run the held handlers now, in a call that was withdrawn before it began. Later signals are held again."""
    global _hold
    if (hold := _hold) is not None:
        try:
            _end(hold, None)
        finally:
            _wrap_handlers()
            _hold = hold


def urgency() -> int:
    """How much this process wants to leave its call for a held handler: 0 if none is held, 1 in a save, else 2.

    A save counts for less, since the handler itself may have started it.
    """
    if _hold is None or not _hold.waiting or not _in_main_thread():
        return 0
    return 1 if _hold.saves else 2


def note_reached_all(reached_all: bool) -> None:
    """Record whether every process was holding a signal when the call ended."""
    if _hold is not None and _in_main_thread():
        _hold.reached_all = reached_all


def expects_warning() -> bool:
    """Whether the program has a handler for a scheduler's warning."""
    return any(callable(handler) and handler is not _ignore for handler in map(signal.getsignal, WARNINGS))


class _Wrapper:
    """Takes the place of one of the program's signal handlers, and decides when that handler runs."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGCHLD and expects_warning():
            self._without_raising(number, frame)
        elif _hold is None and _returned is not None and _must_wait(number, _returned, frame):
            _defer(number, _returned, time.monotonic())
        elif _hold is None:
            _being_sent.discard(number)
            self.handler(number, frame)
        elif number not in _hold.waiting:
            self._on_first_arrival(_hold, number, frame)
        elif number in (signal.SIGINT, signal.SIGALRM):
            self._on_repeat(_hold, number, frame)

    def _without_raising(self, number: int, frame: FrameType | None) -> None:
        """Run the SIGCHLD handler, and print a DataLoader's error instead of raising it.

        A scheduler's warning ends a DataLoader's workers too. Torch's handler then raises anywhere, even in the
        `finally` that saves. Nothing is lost, since the loader also raises when it is next asked for a batch.
        """
        try:
            self.handler(number, frame)
        except RuntimeError as error:
            if "DataLoader worker" not in str(error):
                raise
            os.write(2, f"{error}\n".encode())

    def _on_first_arrival(self, hold: _Hold, number: int, frame: FrameType | None) -> None:
        hold.waiting[number] = time.monotonic()
        if number == signal.SIGALRM:  # it may be a time limit, which must end a call that hangs
            hold.timers.append(_after(PATIENCE_SECONDS, _send, number))
        if number == signal.SIGINT:
            hold.timers.append(_after(PATIENCE_SECONDS, self._explain_delay, hold))
        if self.handler is signal.default_int_handler:
            note(number, frame)

    def _on_repeat(self, hold: _Hold, number: int, frame: FrameType | None) -> None:
        if hold.saves or time.monotonic() - hold.waiting[number] < PATIENCE_SECONDS:
            if pending() and _in_users_code(frame):  # which may have caught the first
                raise Interrupted
        elif self.handler is signal.default_int_handler:
            raise Abandoned("Ctrl-C was pressed again.")
        else:
            try:
                hold.in_handler = True
                self.handler(number, frame)
                del hold.waiting[number]
            except BaseException as error:
                note(number, frame, error)
            finally:
                hold.in_handler = False

    def _explain_delay(self, hold: _Hold) -> None:
        if hold.saves:
            print("fzero is finishing a save. Ctrl-C will take effect after it.", file=sys.stderr)
        elif self.handler is signal.default_int_handler:
            print(
                "A rank has not stopped yet. Press Ctrl-C again to close the mesh and lose its state.", file=sys.stderr
            )
        else:
            print("A call on the mesh is running. Press Ctrl-C again to run your handler now.", file=sys.stderr)


def _wrap_handlers() -> None:
    for number in _HELD:
        if callable(handler := signal.getsignal(number)) and not isinstance(handler, _Wrapper | Flag):
            signal.signal(number, _Wrapper(handler))


def _end(hold: _Hold, returned: _Return | None) -> None:
    """End a hold, and run its handlers. With `returned`, defer them instead, like those of signals still to come."""
    global _hold, _stop
    _hold = None
    stop, _stop = _stop, None
    waiting, hold.waiting = hold.waiting, {}
    while hold.timers:
        hold.timers.pop().cancel()
    if returned is not None:
        for number, since in waiting.items():
            _defer(number, returned, None if hold.reached_all else since)
        return
    with contextlib.ExitStack() as handlers:  # each runs, whatever another raises
        for number in reversed(_HELD):
            if isinstance(wrapper := signal.getsignal(number), _Wrapper):
                if number != signal.SIGCHLD:
                    signal.signal(number, wrapper.handler)
                if stop is not None and number == stop[0]:
                    handlers.callback(_raise, stop[1])
                elif number in waiting:
                    handlers.callback(wrapper.handler, number, sys._getframe())


def _raise(error: BaseException) -> None:
    raise error from error.__cause__


def _defer(number: int, returned: _Return, since: float | None) -> None:
    """Keep a signal for the next call. If none comes soon, a timer sends it, or else the program's exit does."""
    _deferred[number] = since if returned.delay(number) == SPREAD_SECONDS else None
    _after(returned.delay(number), _send_if_no_call_follows, number, returned)
    atexit.unregister(deliver_deferred)
    atexit.register(deliver_deferred)  # last, so that it runs before the mesh closes


def _send_if_no_call_follows(number: int, returned: _Return) -> None:
    if _returned is returned:
        deliver_deferred([number])


def deliver_deferred(numbers: list[int] | None = None) -> None:
    """Send again the signals that were deferred to the next call, or only `numbers`, so that their handlers run."""
    for number in list(_deferred) if numbers is None else numbers:
        if _deferred.pop(number, False) is not False:
            _being_sent.add(number)
            _send(number)


def _send(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def _after(seconds: float, action: Callable[..., None], *args: Any) -> threading.Timer:
    timer = threading.Timer(seconds, action, args)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # Python is exiting
        timer.start()
    return timer


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _must_wait(number: int, returned: _Return, frame: FrameType | None) -> bool:
    """Whether a signal that arrives after a call has ended must still be deferred."""
    while frame is not None and frame.f_code is not returned.function:
        frame = frame.f_back
    is_soon_after = number not in _being_sent and time.monotonic() < returned.at + returned.delay(number)
    # A handler that raised now would cut short the `finally` that it was to lead to.
    is_unwinding = number in WARNINGS and sys.exception() is not None
    return frame is not None or is_soon_after or (is_unwinding and time.monotonic() < returned.at + PATIENCE_SECONDS)


def _in_users_code(frame: FrameType | None) -> bool:
    """Whether `interruptible` is on the stack, with none of the ranks' bookkeeping inside it."""
    if frame is not None and frame.f_globals.get("__name__", "").startswith(("fzero.", "contextlib")):
        return False
    while frame is not None and frame.f_code is not interruptible.__code__:
        if frame.f_globals.get("__name__", "").startswith(_UNINTERRUPTIBLE):
            return False
        frame = frame.f_back
    return frame is not None


def _reset_in_child() -> None:
    """Undo all signal handling after a fork: the child is in no call, and multiprocessing ends it with SIGTERM."""
    global _hold, _stop, _returned
    _hold = _stop = _returned = None
    _deferred.clear()
    for number in _HELD:
        if isinstance(handler := signal.getsignal(number), _Wrapper):
            signal.signal(number, handler.handler)
        elif handler is _ignore or isinstance(handler, Flag):
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_reset_in_child)
