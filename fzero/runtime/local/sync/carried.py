"""The program's side of the state that its local workers change. See Note [Carried state] in changes.py."""

import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fzero.runtime.local.sync.changes import WHOLE, Change, Keep, Report
from fzero.runtime.local.sync.shared_objects import Address, SharedObjects
from fzero.runtime.serialization import variables
from fzero.runtime.serialization.captured import ATOMS, Captured
from fzero.runtime.serialization.variables import Variable

_SHORTEST_LOG = 16  # a container that calls have grown to this length is no longer sent with each call
_LOG_ENTRIES = ATOMS | {Tensor, np.ndarray, np.float64, np.float32, np.int64, tuple, list, dict}
_ABSENT = object()


class _Tracked:
    """A variable of the program's, of which workers keep some entries."""

    def __init__(self, token: int, variable: Variable) -> None:
        self.token = token  # names the variable in messages to the workers
        self.kind, self.key = type(variable), variable.key
        try:
            self._weak: weakref.ref[Any] | None = weakref.ref(variable.owner)
            self._strong = None
        except TypeError:
            self._weak, self._strong = None, variable.owner
        # Each of these sets has the keys of entries, or `WHOLE`.
        self.differing: set[Any] = set()  # kept by all ranks but 0, whose values the program has
        self.staying: set[Any] = set()  # kept by all ranks
        self.large: set[Any] = set()  # staying, and not sent
        self.is_log = False  # all of it stays, and is not sent
        self._seen: dict[Any, tuple[Any, Captured]] = {}

    @property
    def owner(self) -> Any:
        return self._strong if self._weak is None else self._weak()

    def is_dropped(self) -> bool:
        """Whether the program no longer refers to the variable's owner."""
        # Lists, dicts and cells have no weak references. The two counted are this object's and the argument's.
        return sys.getrefcount(self._strong) <= 2 if self._weak is None else self._weak() is None

    def remember(self, logs: set[int]) -> None:
        """Note what the program holds now, in order to see later what it has changed itself."""
        variable = self.kind("", self.owner, self.key)
        self._seen = {}
        for key in self.differing | self.staying:
            if key is WHOLE:
                contents = variable.saved
                parts: Iterable[Any]
                if self.is_log:
                    parts = ()
                elif isinstance(contents, dict):
                    parts = contents.values()
                else:
                    parts = contents if type(contents) is list else ()
                self._seen[key] = variable, Captured(*parts, shallow=logs)
            else:
                value = variable.saved.get(key, _ABSENT)
                self._seen[key] = value, Captured(value, shallow=logs)
        variable.owner = None

    def yield_to_program(self) -> None:
        """Forget the entries that the program has changed, so that its values hold for all ranks."""
        entries = self.kind("", self.owner, self.key).saved if self._seen.keys() - {WHOLE} else {}
        for key, (seen, captured) in list(self._seen.items()):
            if key is WHOLE:
                seen.owner = self.owner
                has_changed = seen.has_changed()
                seen.owner = None
            else:
                has_changed = entries.get(key, _ABSENT) is not seen
            if has_changed or captured.has_changed():
                del self._seen[key]
                for keys in (self.differing, self.staying, self.large):
                    keys.discard(key)
                self.is_log = self.is_log and key is not WHOLE

    def unsent(self) -> list[tuple[Any, tuple[int, Any]]]:
        """The values that the workers have already, each with its reference."""
        if self.is_log:
            return [(self.owner, (self.token, WHOLE))]
        return [(self._seen[key][0], (self.token, key)) for key in self.large]


class Carried:
    """Tracks which of the program's variables have values that the workers keep from call to call."""

    def __init__(self) -> None:
        self._tracked: dict[tuple[type[Variable], int, str], _Tracked] = {}
        self._tokens = itertools.count()

    def before_call(self) -> list[tuple[Any, tuple[int, Any]]]:
        """Take in what the program did since the last call. Returns the values that need not be sent."""
        for identity, tracked in list(self._tracked.items()):
            if not tracked.is_dropped():
                tracked.yield_to_program()
            if tracked.is_dropped() or not (tracked.differing or tracked.staying):
                del self._tracked[identity]
        return [each for tracked in self._tracked.values() for each in tracked.unsent()]

    def to_put_back(self, shared: SharedObjects) -> tuple[list[Keep], list[Keep]]:
        """The kept entries to put over this call's copies: a list for rank 0, and one for the other ranks."""
        first, others = [], []
        for tracked in self._tracked.values():
            if (address := shared.address_of(tracked.kind, tracked.owner, tracked.key)) is not None:
                if tracked.staying:
                    first.append(Keep(tracked.token, address, list(tracked.staying)))
                others.append(Keep(tracked.token, address, list(tracked.staying | tracked.differing)))
        return first, others

    def live_tokens(self) -> list[int]:
        """The tokens of the variables that are still tracked. The workers drop all others."""
        return [tracked.token for tracked in self._tracked.values()]

    def after_call(self, reports: Mapping[int, Report], ranks: int, shared: SharedObjects) -> list[Keep]:
        """Make rank 0's changes here, and return what the workers must keep."""
        if not reports:
            return []
        is_written = 0 not in reports or _write_back(reports[0], shared)
        by_address: dict[Address, dict[int, Change]] = {}
        for rank, report in reports.items():
            for change in report.changes:
                by_address.setdefault(change.address, {})[rank] = change
        keeps = []
        for address, changes in by_address.items():
            if (variable := shared.variable_at(address)) is not None:
                tracked = self._track(variable, changes, ranks, is_written)
                if tracked:
                    keeps.append(Keep(tracked.token, address, list(tracked.differing | tracked.staying)))
        self._tracked = {identity: each for identity, each in self._tracked.items() if each.owner is not None}
        logs = {id(tracked.owner) for tracked in self._tracked.values() if tracked.is_log}
        for tracked in self._tracked.values():
            tracked.remember(logs)
        return keeps

    def _track(self, variable: Variable, changes: dict[int, Change], ranks: int, is_written: bool) -> _Tracked | None:
        """Decide which of a variable's changed entries the workers keep. None if they need keep nothing."""
        identity = type(variable), id(variable.owner), variable.key
        tracked = self._tracked.get(identity) or _Tracked(next(self._tokens), variable)
        for key in {key for change in changes.values() for key in change.checksums}:
            checksums = {changes[rank].checksums.get(key) if rank in changes else None for rank in range(ranks)}
            if not is_written or any(key in change.staying for change in changes.values()):
                tracked.staying.add(key)
            elif len(checksums) > 1:
                tracked.differing.add(key)
            tracked.large.discard(key)
            if is_written and len(changes) == ranks and all(key in change.large for change in changes.values()):
                tracked.large.add(key)
        if not tracked.is_log and all(change.has_only_grown for change in changes.values()) and _is_log(variable):
            tracked.is_log = True
            tracked.staying.add(WHOLE)
        if WHOLE in tracked.differing | tracked.staying:  # which covers every entry
            tracked.differing = {WHOLE}
            tracked.staying = {WHOLE} if tracked.staying else set()
            tracked.large.clear()
        if not (tracked.differing or tracked.staying):
            return None
        self._tracked[identity] = tracked
        return tracked


def _is_log(variable: Variable) -> bool:
    """Whether it is a long container of plain values. The program is not expected to change those in place."""
    if not isinstance(variable, variables.Items | variables.Elements) or len(variable.saved) < _SHORTEST_LOG:
        return False
    values = variable.saved.values() if isinstance(variable.saved, dict) else variable.saved
    is_plain = type(variable.owner).__module__ in (list.__module__, deque.__module__)
    return is_plain and all(
        type(value) in _LOG_ENTRIES or type(value).__module__ == Keep.__module__ for value in values
    )


def _write_back(report: Report, shared: SharedObjects) -> bool:
    """Apply rank 0's edits to the program's variables, and return whether that was possible.

    Values that cannot be unpickled here stay on the workers, so that the call's result is not lost.
    """
    try:
        edits = shared.loads(report.edits)
    except Exception:  # unpickling runs the user's code, which may raise anything
        return False
    for change, edit in zip(report.changes, edits, strict=True):
        if (variable := shared.variable_at(change.address)) is not None:
            edit.apply(variable)
    return True
