"""Names for the objects that a program has sent to a worker, which mean the same on both sides.

A pickle numbers its objects in its memo, and so an index there names both an original and its copy.
"""

import functools
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from fzero.runtime.serialization import pickling, variables
from fzero.runtime.serialization.variables import Variable

Index = int | str  # a string names an imported module


class Address(NamedTuple):
    """Names a variable in the same way in the program and on a worker."""

    kind: type[Variable]
    owner: Index
    key: str


class SharedObjects:
    """The objects that one call sent, each under an index that is the same on both sides."""

    def __init__(self, read_memo: Callable[[], dict[int, Any]], others: list[Any]) -> None:
        """`others` are objects that both sides have without a pickle. Most calls never read the memo."""
        self._read_memo, self._others = read_memo, others

    @functools.cached_property
    def _objects(self) -> dict[int, Any]:
        return {-1 - position: other for position, other in enumerate(self._others)} | self._read_memo()

    @functools.cached_property
    def _indices(self) -> dict[int, int]:
        return {id(value): index for index, value in self._objects.items()}

    @functools.cached_property
    def _scope_indices(self) -> dict[int, int]:
        scoped = (types.FunctionType, types.ModuleType)
        return {id(_scope_of(value)): index for index, value in self._objects.items() if type(value) in scoped}

    def __contains__(self, identity: object) -> bool:
        return identity in self._indices

    def __getitem__(self, index: int) -> Any:
        return self._objects[index]

    def index_of(self, value: Any) -> int | None:
        return self._indices.get(id(value))

    def address_of(self, kind: type[Variable], owner: Any, key: str) -> Address | None:
        """The address of a variable, or None if the other side does not have it."""
        index: Index | None
        if kind is not variables.Global:
            index = self.index_of(owner)
        elif (index := self._scope_indices.get(id(owner))) is None:
            name = owner.get("__name__")
            index = name if getattr(sys.modules.get(name), "__dict__", None) is owner else None
        return None if index is None else Address(kind, index, key)

    def variable_at(self, address: Address) -> Variable | None:
        """This side's variable at `address`, or None if its module is not imported here."""
        kind, index, key = address
        owner = sys.modules.get(index) if isinstance(index, str) else self._objects[index]
        if owner is None:
            return None
        return kind(key, _scope_of(owner) if kind is variables.Global else owner, key)

    def dumps(self, value: Any, replace: Callable[[Any], Any]) -> bytes:
        """Pickle `value` with references to the shared objects. `replace` may give another object for a new one."""
        file = io.BytesIO()
        pickler = pickling.Pickler(file)

        def persistent_id(part: Any) -> Any:
            if type(part) in (str, bytes, tuple):  # whether these are shared is chance, and may differ by rank
                return None
            replacement = replace(part)
            return self.index_of(part) if replacement is None else replacement

        pickler.persistent_id = persistent_id
        pickler.dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        """Unpickle what the other side's `dumps` made."""
        return _SharedObjectUnpickler(io.BytesIO(data), self._objects).load()


class _SharedObjectUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, objects: dict[int, Any]) -> None:
        super().__init__(file)
        self._objects = objects

    def persistent_load(self, reference: Any) -> Any:
        return self._objects[reference] if type(reference) is int else reference


def _scope_of(value: Any) -> dict[str, Any]:
    return value.__globals__ if type(value) is types.FunctionType else vars(value)
