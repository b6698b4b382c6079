"""Calls that take turns: each runs until it has to wait, and all that wait are then served together.

Only a thread can keep a Python call that has stopped halfway. One runs at a time, and in the same order on every rank.
"""

import contextlib
import contextvars
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fzero.runtime import signals
from fzero.runtime.rank import Rank, lend_to_thread

MOST_WAITING = 1024  # each is a thread

_WAIT, _END = object(), object()


class _Cancelled(BaseException):
    """Unwinds a call that is waiting when another has failed."""


class Turn:
    """One call on a thread of its own. The rank's thread sleeps while it runs."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._error: BaseException | None = None
        self._is_stopped = False
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._run, call), daemon=True)

    def wait(self) -> None:
        """In the call: let the others run, and return once all have been served."""
        self._ask(_WAIT)

    def on_ranks_thread(self, work: Callable[[], Any]) -> Any:
        """In the call: `work()`, run by the rank's own thread."""
        return self._ask(work)

    def advance(self) -> bool:
        """Let the call run. Return whether it is now waiting, or raise its error."""
        reply: tuple[Any, BaseException | None] = None, None
        while (request := self._resume(reply)) is not _END:
            if signals.pending():
                raise signals.Interrupted
            if request is _WAIT:
                return True
            try:
                reply = request(), None
            except Exception as error:
                reply = None, error
        try:
            if self._error is not None:
                raise self._error
            return False
        finally:
            del reply
            self._error = None  # either would make a cycle, which keeps the call's tensors

    def cancel(self) -> None:
        """End the call if it has stopped halfway."""
        while self._is_stopped:
            self._resume((None, _Cancelled()))
        self._error = None

    def _resume(self, reply: tuple[Any, BaseException | None]) -> Any:
        """Start the call or answer its request, and return its next."""
        was_stopped, self._is_stopped = self._is_stopped, False
        if was_stopped:
            self._replies.put(reply)
        else:
            self._thread.start()
        request = self._requests.get()
        self._is_stopped = request is not _END
        if request is _END:
            self._thread.join()
        return request

    def _ask(self, request: Any) -> Any:
        self._requests.put(request)
        result, error = self._replies.get()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error

    def _run(self, call: Callable[[], None]) -> None:
        try:
            call()
        except BaseException as error:
            self._error = error
        self._requests.put(_END)


class Turns:
    """Runs calls by turns. `current` is the one that is running, if any."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.current: Turn | None = None

    def run(self, calls: Iterable[Callable[[], None]], serve: Callable[[], None]) -> None:
        """Run all calls to their end, with `serve()` whenever none can go on."""
        with_settings = self._with_this_threads_settings()
        unstarted, waiting = deque(Turn(with_settings(call)) for call in calls), list[Turn]()
        # An operation that a call hands over has been through autograd and autocast already.
        with torch.no_grad(), torch.autocast(self._rank.device.type, enabled=False):
            try:
                while unstarted or waiting:
                    while unstarted and len(waiting) < MOST_WAITING:
                        if self._advance(turn := unstarted.popleft()):
                            waiting.append(turn)
                    if waiting:
                        serve()
                        waiting = [turn for turn in waiting if self._advance(turn)]
            finally:
                for turn in filter(None, [self.current, *waiting]):
                    self.current = turn
                    turn.cancel()
                self.current = None

    def _advance(self, turn: Turn) -> bool:
        self.current = turn
        return turn.advance()

    def _with_this_threads_settings(self) -> Callable[[Callable[[], None]], Callable[[], None]]:
        """A decorator that gives a call what torch and fzero keep for each thread."""
        rank, device = self._rank, torch.get_default_device()
        casts = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")]
        stream = torch.cuda.current_stream() if rank.device.type == "cuda" else None

        def decorate(call: Callable[[], None]) -> Callable[[], None]:
            def run() -> None:
                lend_to_thread(rank)
                if stream is not None:
                    torch.cuda.set_stream(stream)
                for kind, dtype, is_enabled in casts:
                    torch.set_autocast_dtype(kind, dtype)
                    torch.set_autocast_enabled(kind, is_enabled)
                with contextlib.nullcontext() if device.type == "cpu" else device:
                    call()

            return run

        return decorate
