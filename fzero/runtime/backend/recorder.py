"""The log behind `fz.trace`. A rank has a recorder only while it is traced."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.profiler import record_function

from fzero.runtime.grid import Axes

HEADER = "header"
Waiting = Callable[[], contextlib.AbstractContextManager[None]]


class Event(NamedTuple):
    """One collective, on one rank. Times are the host's, in seconds."""

    kind: str
    """One of all_gather, reduce_scatter, all_reduce, broadcast, reduce, all_to_all and header."""
    leaves: tuple[str, ...]
    """The paths of what it carried; none for fzero's own numbers, such as the loss."""
    bytes: int
    """What this rank sent."""
    rank: int
    start: float
    """When it was launched, from the start of the trace."""
    time: float
    """From then until the rank had waited for it."""
    waited: float
    """The part of `time` for which the rank did nothing else."""
    axes: Axes
    call: str
    """Such as "trainer.step"."""


class Recorder:
    """Records one rank's collectives, and how much gathered memory it holds over time."""

    def __init__(self, rank: int) -> None:
        self._rank, self._zero = rank, time.perf_counter()
        self.events: list[Event] = []
        self.gathered: list[tuple[float, int]] = [(0.0, 0)]  # each time that the bytes changed, and their total
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.RLock()  # the backend's threads may let go of a buffer last
        self.begin("")

    def begin(self, call: str) -> None:
        """Note the call that the next events belong to, or "" between calls."""
        self._call = call
        self.name_of: Callable[[Any], str] | None = None  # from a key to its leaf's path, in this call
        self.keys: Iterable[Any] = ()  # of the leaves in the next launch
        self.operands: tuple[str, ...] = ()  # the names in the explicit collective that is running

    def launch(self, kind: str, axes: Axes, sent: float) -> Waiting:
        """Record the launch of a collective, and return a context manager to put around the wait for it."""
        keys = [key for key in self.keys if key is not None]
        self.keys = ()
        leaves: tuple[str, ...] = ()
        if kind != HEADER:
            leaves = self.operands
            if not leaves and self.name_of:
                leaves = tuple(map(self.name_of, keys))
        index = len(self.events)
        start = self._now()
        self.events.append(Event(kind, leaves, round(sent), self._rank, start, 0.0, 0.0, axes, self._call))
        label = f"fzero.{kind} {abridged(leaves)}".rstrip()
        span = record_function(label).__enter__()

        @contextlib.contextmanager
        def waiting() -> Iterator[None]:
            before = self._now()
            try:
                yield
            finally:
                span.__exit__(None, None, None)
                end = self._now()
                self.events[index] = self.events[index]._replace(time=end - start, waited=end - before)

        return waiting

    def hold(self, gathered: Tensor) -> None:
        """Count a tensor's memory as gathered for as long as it lives."""
        storage = gathered.untyped_storage()
        if storage not in self._storages:
            self._storages.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes()).atexit = False

    def _add(self, size: int) -> None:
        with self._lock:
            self.gathered.append((self._now(), self.gathered[-1][1] + size))

    def _now(self) -> float:
        return time.perf_counter() - self._zero


def abridged(leaves: tuple[str, ...]) -> str:
    """A short label for the paths of some leaves."""
    return f"{leaves[0]} and {len(leaves) - 1} more" if len(leaves) > 2 else ", ".join(leaves)
