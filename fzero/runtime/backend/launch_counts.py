"""Counting a rank's launches, to know when it waits for one that another rank will never make.

Note [Stranded ranks]. Collectives that the ranks have agreed on are launched with no header between them. A rank
that fails there, as when memory runs out, goes to the next header, while the others wait for its data. If that header
does not end at once, it sends its counts of launches through the failure detector. A rank that has launched more is
stranded: it stops waiting, and goes to the header too. All ranks then compare their counts, and make new groups if
they differ.
"""

from collections import Counter
from typing import NamedTuple

from fzero.runtime.backend.watchdog import Watchdog
from fzero.runtime.grid import Axes, Grid


class Stranded(Exception):
    """This rank waits for data from one that has failed."""


class Tally(NamedTuple):
    """How many collectives one rank has launched, for each set of axes."""

    counts: list[int]  # in the order of `Grid.subsets`
    is_broken: bool  # a collective has failed on this rank


class Launches:
    """This rank's counts of launched collectives, since the last failure."""

    def __init__(self, grid: Grid, rank: int, watchdog: Watchdog) -> None:
        self._grid, self._rank, self._watchdog = grid, rank, watchdog
        self._subsets = list(grid.subsets())
        self.counts: Counter[Axes] = Counter()
        self.is_broken = self.has_stopped = False
        self._failures = 0  # how many all ranks have heard of

    def tally(self) -> Tally:
        return Tally([self.counts[axes] for axes in self._subsets], self.is_broken)

    def announce(self) -> None:
        """Tell the others how far this rank got, if it has failed."""
        if self.has_stopped:
            self._watchdog.announce_stop(self._failures, self.tally())

    def is_stranded(self) -> bool:
        """Whether this rank has launched a collective that a failed rank never will. Any thread may ask."""
        stopped = self._watchdog.stopped.get(self._failures)
        if not stopped:
            return False
        return any(self._is_ahead_of(rank, Tally(*tally)) for rank, tally in list(stopped.items()))

    def check(self) -> None:
        """Raise `Stranded` if this rank is."""
        if self.is_stranded():
            raise Stranded

    def end_failure(self, tallies: list[Tally]) -> bool:
        """Reset the counts after a failure, and return whether all ranks' `tallies` show an unfinished collective."""
        self._watchdog.stopped.pop(self._failures, None)
        self._failures += 1
        self.counts.clear()
        self.is_broken = self.has_stopped = False
        return any(tally.is_broken for tally in tallies) or any(
            len({tallies[rank].counts[index] for rank in group}) > 1
            for index, axes in enumerate(self._subsets)
            for group in self._grid.groups(axes)
        )

    def _is_ahead_of(self, other: int, tally: Tally) -> bool:
        return tally.is_broken or any(
            self.counts[axes] > count and self._are_peers(other, axes)
            for axes, count in zip(self._subsets, tally.counts, strict=True)
        )

    def _are_peers(self, other: int, axes: Axes) -> bool:
        fixed = self._grid.others(axes)
        return self._grid.index(other, fixed) == self._grid.index(self._rank, fixed)
