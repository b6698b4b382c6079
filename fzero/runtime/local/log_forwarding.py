"""Forwarding local workers' prints and warnings to the program. What all ranks print alike is shown once."""

import contextlib
import io
import itertools
import os
import re
import sys
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TextIO

from fzero.runtime.grid import name_ranks

_PATIENCE_SECONDS = 2.0  # after which a line is shown without waiting for the other ranks to print it too


class Printed(NamedTuple):
    """Text that a worker wrote to one of its streams."""

    stream: str  # "stdout" or "stderr"
    text: str


class Warned(NamedTuple):
    """A warning that a worker issued."""

    message: str
    category: type[Warning]
    filename: str
    line: int
    module: str


class Filter(NamedTuple):
    """An entry of `warnings.filters`. It names its category, which a worker need not have imported."""

    action: str
    message: Any
    category: str
    module: Any
    line: int


def strict_filters() -> list[Filter]:
    """This process's filters, as far as the last that turns warnings into errors."""
    last = max((i for i, entry in enumerate(warnings.filters) if entry[0] == "error"), default=-1)
    return [
        Filter(action, message, _name_of(category), module, line)
        for action, message, category, module, line in warnings.filters[: last + 1]
    ]


def _name_of(category: Any) -> str:
    return f"{category.__module__}.{category.__name__}"


class LogForwarder:
    """On a worker: takes over stdout, stderr and warnings, and sends them to the program.

    Outside a call, as from a thread that outlives one, text goes to the inherited streams.
    """

    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send = send
        self._lock = threading.RLock()
        self._filters: list[Filter] | None = None  # during a call, the program's
        self._streams = _Stream("stdout", sys.stdout, self.send), _Stream("stderr", sys.stderr, self.send)
        sys.stdout, sys.stderr = self._streams
        self._show = warnings.showwarning
        warnings.showwarning = self._warn  # type: ignore[assignment]

    def begin(self, filters: list[Filter]) -> None:
        """Start forwarding for a call, under the program's warning `filters`."""
        self._filters = filters
        # This also forgets which warnings have been shown: that is for the program's filters to decide.
        warnings.simplefilter("default", append=True)

    def end(self) -> None:
        """Flush the streams, and stop forwarding."""
        for stream in self._streams:
            stream.flush()
        with self._lock:
            self._filters = None

    def send(self, said: Any) -> bool:
        """Send a message to the program if a call is running, and return whether it was sent."""
        with self._lock:
            if self._filters is not None:
                self._send(said)
            return self._filters is not None

    def _warn(self, message: Warning, category: type[Warning], filename: str, line: int, *rest: Any) -> None:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_filename != filename:
            frame = frame.f_back
        module = frame.f_globals.get("__name__", "").removesuffix(":sent") if frame else filename.removesuffix(".py")
        warned = Warned(str(message), next(filter(_takes_a_message, category.__mro__)), filename, line, module)
        actions = (each.action for each in self._filters or () if _matches(each, warned))
        # Raised here, it stops the call before any update. Raised by the program, it would lose the call's result.
        if next(actions, None) == "error":
            raise message
        if not self.send(warned):
            self._show(message, category, filename, line, *rest)


def _takes_a_message(category: Any) -> bool:
    """Whether the program can make such a warning again from its text."""
    with contextlib.suppress(Exception):
        return str(category("text")) == "text"
    return False


def _matches(entry: Filter, warned: Warned) -> bool:
    def fits(pattern: re.Pattern[str] | str | None, text: str) -> bool:
        return pattern is None or (pattern == text if isinstance(pattern, str) else bool(pattern.match(text)))

    is_kind = entry.category in map(_name_of, warned.category.__mro__)
    return (
        is_kind
        and fits(entry.message, warned.message)
        and fits(entry.module, warned.module)
        and entry.line in (0, warned.line)
    )


class _Stream(io.TextIOBase):
    """A worker's stdout or stderr. It forwards a whole `print` at a time, so a tensor's lines stay together."""

    def __init__(self, name: str, inherited: TextIO, say: Callable[[Printed], bool]) -> None:
        self._name, self._inherited, self._say = name, inherited, say
        self._written: deque[str] = deque()
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._written.append(text)
        if text.endswith("\n"):
            self.flush()
        return len(text)

    def flush(self) -> None:
        text = "".join([self._written.popleft() for _ in range(len(self._written))])
        # A forked child must keep off its parent's channel.
        if text and not (os.getpid() == self._pid and self._say(Printed(self._name, text))):
            self._inherited.write(text)
        self._inherited.flush()

    def fileno(self) -> int:
        return self._inherited.fileno()

    def writable(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inherited, name)

    encoding = "utf-8"


class LogPrinter:
    """In the program: shows the workers' prints and warnings from one call, merging those that are equal."""

    def __init__(self, ranks: int) -> None:
        self._waiting: list[deque[tuple[Printed, float]]] = [deque() for _ in range(ranks)]
        self._warned: dict[Warned, set[int]] = {}

    def receive(self, rank: int, said: Printed | Warned) -> None:
        """Take one message from a worker. Text is printed as soon as all ranks have sent the same."""
        if isinstance(said, Warned):
            self._warned.setdefault(said, set()).add(rank)
            return
        self._waiting[rank].append((said, time.monotonic()))
        while all(self._waiting) and len({queue[0][0] for queue in self._waiting}) == 1:
            heads = [queue.popleft() for queue in self._waiting]
            self._print(heads[0][0], range(len(heads)))

    def print_overdue(self) -> None:
        """Print all waiting text if some has waited too long: a print is how one finds out where a call is stuck."""
        if any(queue and time.monotonic() - queue[0][1] > _PATIENCE_SECONDS for queue in self._waiting):
            self.print_all()

    def print_all(self) -> None:
        """Print all waiting text, keeping each rank's order. Text that is next on several ranks is printed once."""
        queues = [deque(said for said, _ in queue) for queue in self._waiting]
        behind = Counter(said for queue in queues for said in list(queue)[1:])
        for queue in self._waiting:
            queue.clear()
        while heads := [queue[0] for queue in queues if queue]:
            everywhere = [said for said in heads if heads.count(said) == len(heads)]
            # Prefer text that no rank has further back in its queue, since that could still be merged.
            candidates = everywhere or [said for said in heads if not behind[said]] or heads
            said = candidates[0]
            ranks = [rank for rank, queue in enumerate(queues) if queue and queue[0] == said]
            for rank in ranks:
                queues[rank].popleft()
                behind.subtract(list(itertools.islice(queues[rank], 1)))
            self._print(said, ranks)

    def finish(self) -> None:
        """At the end of the call, print the remaining text and issue the workers' warnings."""
        self.print_all()
        for (message, category, filename, line, module), ranks in self._warned.items():
            registry = vars(sys.modules[module]).setdefault("__warningregistry__", {}) if module in sys.modules else {}
            with contextlib.suppress(category):  # see `LogForwarder._warn`
                warnings.warn_explicit(self._with_ranks(ranks, message), category, filename, line, module, registry)

    def _print(self, said: Printed, ranks: Collection[int]) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed stream must not close the mesh
            stream = getattr(sys, said.stream)
            stream.write(said.text if len(ranks) == len(self._waiting) else f"[{name_ranks(ranks)}] {said.text}")
            stream.flush()

    def _with_ranks(self, ranks: Collection[int], message: str) -> str:
        """`message`, with its ranks unless all sent it. They come last, since a filter matches a message's start."""
        return message if len(ranks) == len(self._waiting) else f"{message} [{name_ranks(ranks)}]"
