"""What a call did to the Python state that it was sent, as a local worker reports it to the program.

Note [Carried state]. Under a launcher each rank has its own counters, generators and logs, which live from call to
call, and the program reads and writes them in between. A local worker gets fresh copies with each call. So:

- After a call, rank 0's changes are made to the program's own objects, and the next call sends those.
- Where the other ranks' values differ from rank 0's, they keep theirs, and put them over the next copy.
  They do so until the program changes that value itself, which then holds for all ranks.
- A value that cannot or should not travel stays on every rank in the same way. The program gets a `KeptOnWorkers`.
"""

import contextlib
import dataclasses
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import xxhash
from torch import Tensor

from fzero import torch_private
from fzero.errors import UsageError
from fzero.runtime.local.sync.shared_objects import Address, SharedObjects
from fzero.runtime.serialization import pickling, variables
from fzero.runtime.serialization.captured import ATOMS, Captured, is_plain_tensor
from fzero.runtime.serialization.variables import Variable

_LARGE_BYTES = 2**20  # a larger value travels to the program once at most, and never back
_MOST_BYTES = 2**26  # a larger value never travels

WHOLE = ...  # in the place of an entry's key: all of a variable


class KeptOnWorkers:
    """Stands for a value that a call left in one of the program's variables, and that stays on the workers."""

    def __init__(self, description: str) -> None:
        self._description = description

    def __repr__(self) -> str:
        return f"<{self._description}, kept on the local workers>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"{self!r} is too large to be copied to the program at every call, or cannot be pickled. "
            "Only the function that stored it can use it. To read it here, return it through aux or fz.evaluate."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        cls("a value")._refuse()

    __call__ = __getitem__ = __float__ = __add__ = __mul__ = __sub__ = __radd__ = __rmul__ = _refuse


@dataclasses.dataclass
class Change:
    """How one variable changed on one rank. The dict and the sets are keyed by an entry's key, or by `WHOLE`."""

    address: Address
    checksums: dict[Any, int] = dataclasses.field(default_factory=dict)
    staying: set[Any] = dataclasses.field(default_factory=set)  # the program's copy is no substitute for these
    large: set[Any] = dataclasses.field(default_factory=set)
    has_only_grown: bool = False


class Edit(NamedTuple):
    """How to turn a variable's old contents into its new ones."""

    removed: Any  # a mapping's keys; or for a sequence, the slice that remains
    added: Any  # a mapping's items; a sequence's new elements; or else all the new contents

    def apply(self, variable: Variable) -> None:
        old = variable.saved
        if isinstance(variable, variables.Entries):
            kept = {} if self.removed is WHOLE else {key: old[key] for key in old if key not in self.removed}
            variable.write(kept | dict(self.added))
        elif isinstance(variable, variables.Elements):
            variable.write(old[self.removed] + self.added)
        else:
            variable.write(self.added)


class Report(NamedTuple):
    """A worker's message to the program: the variables that a call changed."""

    changes: list[Change]
    edits: bytes  # rank 0 alone sends them, one for each change


class Keep(NamedTuple):
    """Tells a worker to keep some entries of a variable, or to put back those that it kept."""

    token: int
    address: Address
    keys: list[Any]


class Snapshot:
    """The state that a call can reach on a worker, before the call."""

    def __init__(self, roots: Any, shared: SharedObjects, logs: set[int]) -> None:
        """`logs` has the ids of long containers that the worker keeps, whose elements need no watching."""
        self._shared = shared
        self._captured = Captured(*roots, opened=shared, shallow=logs)
        self._iterators = [
            (name, iterator, self._position_of(iterator))
            for name, iterator in self._captured.iterators
            if id(iterator) in shared
        ]

    def require_carried(self) -> None:
        """Raise if the call advanced an iterator that no variable holds.

        An iterator cannot be advanced in place in the program, so the variable that holds it gets a new one.
        """
        held = {id(value) for variable in self._captured.variables for value in _values_of(variable.saved)}
        for name, iterator in self._moved_iterators():
            if id(iterator) not in held:
                raise UsageError(
                    f"The function advanced the iterator {name}, which local workers cannot carry to the next call "
                    "from where it is kept. Keep it in a variable or an attribute, or pass its items as consts."
                )

    def report(self, with_edits: bool) -> Report | None:
        """What has changed since the snapshot, or None if nothing has. `with_edits` adds the new values."""
        moved = {id(iterator) for _, iterator in self._moved_iterators()}
        changes, edits = [], []
        encoder = _Encoder(self._shared, moved)
        with torch_private.plain_operations():
            for variable in self._captured.variables:
                if variable.has_changed() or (moved and not moved.isdisjoint(map(id, _values_of(variable.saved)))):
                    address = self._shared.address_of(type(variable), variable.owner, variable.key)
                    if address is not None:  # otherwise it is the worker's own, and lives on
                        changes.append(Change(address))
                        edits.append(encoder.edit_of(variable, changes[-1]))
            if not changes:
                return None
            return Report(changes, encoder.dumps(edits) if with_edits else b"")

    def _moved_iterators(self) -> list[tuple[str, Iterator[Any]]]:
        return [(name, each) for name, each, position in self._iterators if self._position_of(each) != position]

    def _position_of(self, iterator: Iterator[Any]) -> bytes | None:
        """Bytes that change when `iterator` advances, or None if it cannot be pickled."""
        with contextlib.suppress(Exception):
            return self._shared.dumps(iterator.__reduce_ex__(4), _inner_iterator)
        return None


def _inner_iterator(part: Any) -> Any:
    return (part.__reduce_ex__(4),) if issubclass(type(part), Iterator) else None


def _values_of(contents: Any) -> Any:
    if isinstance(contents, dict):
        return contents.values()
    return contents if isinstance(contents, list) else ()


def _is_simple(key: Any) -> bool:
    return key is not WHOLE and (type(key) in ATOMS or (type(key) is tuple and all(map(_is_simple, key))))


class _Encoder:
    """Decides which new values travel to the program."""

    def __init__(self, shared: SharedObjects, moved_iterators: set[int]) -> None:
        self._shared, self._moved = shared, moved_iterators
        self._replacements: dict[int, tuple[Any, Any]] = {}  # with the original, so that its id stays taken

    def dumps(self, value: Any) -> bytes:
        return self._shared.dumps(value, self._replacement)

    def edit_of(self, variable: Variable, change: Change) -> Edit:
        """The edit that brings the program's copy of `variable` up to date. This also fills in `change`."""
        old, new = variable.saved, variable.read()
        if isinstance(variable, variables.Entries):
            return self._edit_of_entries(old, new, change)
        if isinstance(variable, variables.Elements):
            remaining = _remaining(old, new) if not self._moved and type(variable.owner) is not set else slice(0, 0)
            added = new[len(old[remaining]) :]
            change.has_only_grown = remaining.stop > 0
            self._portable(remaining, change, WHOLE, True)  # only to add it to the checksum
            return Edit(remaining, [self._portable(value, change, WHOLE, True) for value in added])
        if isinstance(new, Tensor) or new is None:
            new = variable.owner.detach()
        change.checksums[WHOLE] = xxhash.xxh3_64_intdigest(self.dumps(new))
        return Edit(None, new)

    def _edit_of_entries(self, old: dict[Any, Any], new: dict[Any, Any], change: Change) -> Edit:
        removed = old.keys() - new.keys()
        written = [
            key for key, value in new.items() if key not in old or old[key] is not value or id(value) in self._moved
        ]
        is_in_order = [key for key in old if key not in removed] == list(new)[: len(old) - len(removed)]
        if not is_in_order or not all(map(_is_simple, [*removed, *written])):
            change.checksums[WHOLE] = len(new)
            return Edit(WHOLE, [[self._portable(x, change, WHOLE, True) for x in item] for item in new.items()])
        change.checksums |= dict.fromkeys(removed, 0)
        change.has_only_grown = not removed and old.keys().isdisjoint(written)
        added = [(key, self._portable(new[key], change, key, _is_temporary(old.get(key), new[key]))) for key in written]
        return Edit(removed, added)

    def _portable(self, value: Any, change: Change, key: Any, is_temporary: bool) -> Any:
        """`value`, or what the program gets in its place. Its checksum, and whether it stays, go into `change`.

        A temporary value is one that each call makes anew.
        """
        size = 0
        stays = False

        def replace(part: Any) -> Any:
            nonlocal size, stays
            if issubclass(type(part), Tensor) and id(part) not in self._shared:
                is_plain = is_plain_tensor(part)
                has_graph = part.grad_fn is not None
                is_large = is_plain and part.nbytes > _LARGE_BYTES
                if not is_plain or (is_large and (is_temporary or has_graph or size + part.nbytes > _MOST_BYTES)):
                    self._replace(part, KeptOnWorkers(f"a tensor of shape {tuple(part.shape)}"))
                elif has_graph:
                    self._replace(part, part.detach())
                size += part.nbytes if is_plain else 0
                stays = stays or id(part) in self._replacements
            return self._replacement(part)

        try:
            data = repr(value).encode() if type(value) in ATOMS else self._shared.dumps(value, replace)
        except Exception:  # pickling runs the user's code, which may raise anything
            value = KeptOnWorkers(f"a {type(value).__name__}")
            data = b""
            stays = True
        change.checksums[key] = xxhash.xxh3_64_intdigest(data, change.checksums.get(key, 0))
        if len(data) > _LARGE_BYTES and key is not WHOLE:
            change.large.add(key)
        if stays or key in change.large:
            change.staying.add(key)
        return value

    def _replace(self, part: Any, replacement: Any) -> None:
        self._replacements.setdefault(id(part), (part, replacement))

    def _replacement(self, part: Any) -> Any:
        if id(part) in self._moved:
            self._replace(part, _IteratorCopy(part))
        return self._replacements.get(id(part), (None, None))[1]


class _IteratorCopy:
    """Pickles as a copy of an iterator, with no reference to the program's, or to the lists inside that one."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        return pickle.loads, (pickling.dumps(self._value),)


def _is_temporary(old: Any, new: Any) -> bool:
    """Whether each call seems to make this value anew, since `old` was like it. A cache is filled once, or grows."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.shape == new.shape or old.grad_fn is not None
    return type(old) in (list, tuple, dict) and len(old) > 0


def _remaining(old: list[Any], new: list[Any]) -> slice:
    """The end of `old` with which `new` starts, as in a log that may drop its oldest entries."""
    start = next((index for index, value in enumerate(old) if new and value is new[0]), len(old))
    is_start = start < len(old) and variables.same_objects(old[start:], new[: len(old) - start])
    return slice(start, len(old)) if is_start else slice(0, 0)


class Kept:
    """What a worker keeps of the program's variables between calls."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}  # by token: the owner if it is all kept, and the contents

    def value_of(self, reference: tuple[int, Any]) -> Any:
        """A value that the program did not send, since the worker has it."""
        token, key = reference
        owner, contents = self._contents[token]
        return owner if key is WHOLE else contents[key]

    def put_back(self, orders: list[Keep], shared: SharedObjects) -> None:
        """Before a call, write the kept entries over the fresh copies of their variables."""
        for token, address, keys in orders:
            variable = shared.variable_at(address)
            if variable is None or token not in self._contents:
                continue
            owner, contents = self._contents[token]
            if WHOLE not in keys:
                merged = variable.saved | {key: contents[key] for key in keys if key in contents}
                variable.write({key: value for key, value in merged.items() if key in contents or key not in keys})
            elif owner is not variable.owner or isinstance(variable, variables.ClassAttributes | variables.Global):
                variable.write(contents)

    def update(self, orders: list[Keep], live_tokens: list[int], shared: SharedObjects | None) -> None:
        """After a call, store the entries to keep, and drop the variables that the program no longer tracks."""
        self._contents = {token: self._contents[token] for token in live_tokens if token in self._contents}
        for token, address, keys in orders:
            if shared is not None and (variable := shared.variable_at(address)) is not None:
                if WHOLE in keys:
                    contents = variable.owner if variable.saved is None else variable.saved
                    self._contents[token] = variable.owner, contents
                else:
                    self._contents[token] = None, {key: variable.saved[key] for key in keys if key in variable.saved}
