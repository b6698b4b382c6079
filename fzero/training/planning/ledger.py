"""Counting the storages that a simulated rank holds, by kind."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

_MOMENTS = 400  # of a step, for its plot


class Allocation:
    """One piece of memory. Its kind may become known later, as when a tensor turns out to be a gradient."""

    __slots__ = "holders", "kind", "size"

    def __init__(self, size: int, kind: str) -> None:
        self.size, self.kind = size, kind
        self.holders = 1  # a copy-on-write storage is one more


class Usage(NamedTuple):
    """The memory of one step."""

    at_peak: dict[str, int]  # of the kinds that are on the device
    highest: dict[str, int]  # of each kind on its own
    timeline: tuple[dict[str, int], ...]


class Ledger:
    """The allocations that are alive, and a log of their coming and going. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._held: dict[weakref.ref[Any], Allocation] = {}  # by the storage or other object that holds each
        self._log: list[tuple[Allocation, int]] = []  # with the bytes that were gained or lost
        self._start = 0  # how many of those entries are for what was alive at `restart`

    def __contains__(self, tensor: Tensor) -> bool:
        return self._allocation_of(tensor) is not None

    def hold(self, holder: Any, size: int, kind: str) -> None:
        """Count `size` bytes for as long as `holder` lives."""
        allocation = self._held[weakref.ref(holder, self._release)] = Allocation(size, kind)
        self._log.append((allocation, size))

    def add(self, tensor: Tensor, kind: str) -> None:
        """Count a tensor's storage, unless it is counted already."""
        if weakref.ref(storage := tensor.untyped_storage()) not in self._held:
            self.hold(storage, storage.nbytes(), kind)

    def add_briefly(self, size: int, kind: str) -> None:
        """Count memory that is freed again at once."""
        if size:
            allocation = Allocation(size, kind)
            self._log += [(allocation, size), (allocation, -size)]

    def add_copy_on_write(self, copy: Tensor, original: Tensor, kind: str) -> None:
        """Count `copy` as sharing the memory of `original`, until either is written. If that has none, as `kind`."""
        if (allocation := self._allocation_of(original)) is None:
            self.add(copy, kind)
        else:
            allocation.holders += 1
            self._held[weakref.ref(copy.untyped_storage(), self._release)] = allocation

    def note_write(self, tensor: Tensor) -> None:
        """Give a tensor that is about to be written memory of its own, if it shares any."""
        if (shared := self._allocation_of(tensor)) is not None and shared.holders > 1:
            shared.holders -= 1
            self.hold(tensor.untyped_storage(), shared.size, shared.kind)

    def relabel(self, kind: str, tensors: Iterable[Tensor] | None = None, *, was: str | None = None) -> None:
        """Change the kind of these tensors' memory, or of all that is alive. With `was`, only where it is that kind."""
        allocations = list(self._held.values()) if tensors is None else map(self._allocation_of, tensors)
        for allocation in filter(None, allocations):
            if was is None or allocation.kind == was:
                allocation.kind = kind

    def restart(self) -> None:
        """Begin a new log with what is alive."""
        self._log = [(allocation, allocation.size) for allocation in dict.fromkeys(list(self._held.values()))]
        self._start = len(self._log)

    def usage(self, is_on_device: Callable[[str], bool]) -> Usage:
        """What was held since `restart`. Each moment of the timeline is the highest of its part of the log."""
        now, highest, total = Counter[str](), Counter[str](), 0
        moments: dict[int, tuple[int, dict[str, int]]] = {}
        for index, (allocation, change) in enumerate(log := list(self._log)):
            now[allocation.kind] += change
            highest[allocation.kind] = max(highest[allocation.kind], now[allocation.kind])
            total += change if is_on_device(allocation.kind) else 0
            part = max(0, index - self._start) * _MOMENTS // (len(log) - self._start + 1)
            if part not in moments or total > moments[part][0]:
                moments[part] = total, dict(now)
        timeline = tuple({kind: n for kind, n in sizes.items() if is_on_device(kind)} for _, sizes in moments.values())
        return Usage(max(timeline, key=lambda sizes: sum(sizes.values())), dict(highest), timeline)

    def _allocation_of(self, tensor: Tensor) -> Allocation | None:
        return self._held.get(weakref.ref(tensor.untyped_storage()))

    def _release(self, holder: weakref.ref[Any]) -> None:
        allocation = self._held.pop(holder)
        allocation.holders -= 1
        if not allocation.holders:
            self._log.append((allocation, -allocation.size))
