"""The kinds of mutable Python state that fzero can read, compare and write back in place."""

import contextlib
import functools
import operator
import pickle
import random
import types
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero import torch_private

_LARGEST_TENSOR_COPIED = 2**20  # bytes
_LARGEST_ARRAY_COPIED = 2**26


class Variable:
    """The contents of one mutable object, `owner`, and what they were when this was made."""

    def __init__(self, name: str, owner: Any, key: str = "") -> None:
        """`name` is how the user's code would spell it. `key` selects a part of `owner`, for a `Global`."""
        self.name, self.owner, self.key = name, owner, key
        self.saved = self.read()

    def read(self) -> Any:
        """A copy of the present contents, which is shallow for a container."""
        raise NotImplementedError

    def write(self, contents: Any) -> None:
        """Put `contents` into the owner, in place."""
        raise NotImplementedError

    def has_changed(self) -> bool:
        """Whether the contents differ from `saved`."""
        raise NotImplementedError

    def restore(self) -> None:
        """Write back the saved contents, if they have changed."""
        if self.has_changed():
            self.write(self.saved)


def same_objects(first: Any, second: Any) -> bool:
    """Whether two collections hold the very same objects, in the same order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Entries(Variable):
    """A variable whose contents are a dict."""

    def has_changed(self) -> bool:
        now = self.read()
        return not (same_objects(now, self.saved) and same_objects(now.values(), self.saved.values()))


class Items(Entries):
    """A dict, or an instance of a subclass."""

    def read(self) -> dict[Any, Any]:
        return dict(OrderedDict.items(self.owner) if isinstance(self.owner, OrderedDict) else dict.items(self.owner))

    def write(self, contents: dict[Any, Any]) -> None:
        base = OrderedDict if isinstance(self.owner, OrderedDict) else dict  # a subclass may count or forbid writes
        base.clear(self.owner)
        for key, value in contents.items():
            base.__setitem__(self.owner, key, value)


class Cell(Entries):
    """A variable of an enclosing function."""

    def read(self) -> dict[str, Any]:
        try:
            return {"": self.owner.cell_contents}
        except ValueError:  # not assigned yet
            return {}

    def write(self, contents: dict[str, Any]) -> None:
        if contents:
            self.owner.cell_contents = contents[""]
        else:
            del self.owner.cell_contents


class Global(Entries):
    """One name in a module's dict."""

    def read(self) -> dict[str, Any]:
        return {"": self.owner[self.key]} if self.key in self.owner else {}

    def write(self, contents: dict[str, Any]) -> None:
        if contents:
            self.owner[self.key] = contents[""]
        else:
            self.owner.pop(self.key, None)


class Attributes(Entries):
    """An object's `__dict__` and slots. No `__setattr__` is run."""

    def read(self) -> dict[str, Any]:
        contents = dict(self._table())
        for name, slot in self._slots().items():
            with contextlib.suppress(AttributeError):  # not assigned yet
                contents[name] = slot.__get__(self.owner)
        return contents

    def write(self, contents: dict[str, Any]) -> None:
        slots = self._slots()
        for name, slot in slots.items():
            if name in contents:
                slot.__set__(self.owner, contents[name])
            else:
                with contextlib.suppress(AttributeError):
                    slot.__delete__(self.owner)
        table = self._table()
        table.clear()
        table.update({name: value for name, value in contents.items() if name not in slots})

    def _slots(self) -> dict[str, Any]:
        cls: Any = type(self.owner)
        return _slots_of(cls)

    def _table(self) -> dict[str, Any]:
        return object.__getattribute__(self.owner, "__dict__") if type(self.owner).__dictoffset__ else {}


@functools.lru_cache(1024)
def _slots_of(cls: type) -> dict[str, Any]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


class ClassAttributes(Entries):
    """A class's own attributes, apart from special names, where Python keeps caches."""

    def read(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.owner).items() if not name.startswith(("__", "_abc_"))}

    def write(self, contents: dict[str, Any]) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            delattr(self.owner, name)
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                setattr(self.owner, name, value)


class Elements(Variable):
    """A list, a deque or a set."""

    def read(self) -> list[Any]:
        return list(self.owner)

    def write(self, contents: list[Any]) -> None:
        self.owner.clear()
        if isinstance(self.owner, set):
            self.owner.update(contents)
        else:
            self.owner.extend(contents)

    def has_changed(self) -> bool:
        return not same_objects(self.owner, self.saved)


GLOBAL_GENERATORS: list[Any] = [torch.default_generator, random.seed.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]


class RandomState(Variable):
    """The state of a random number generator, as bytes."""

    KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)

    def read(self) -> bytes:
        owner = self.owner
        if isinstance(owner, torch.Generator):
            return owner.get_state().numpy().tobytes()
        if isinstance(owner, random.Random):
            return pickle.dumps(owner.getstate())
        if isinstance(owner, np.random.RandomState):
            return pickle.dumps(owner.get_state(legacy=False))
        return pickle.dumps(getattr(owner, "bit_generator", owner).state)

    def write(self, contents: bytes) -> None:
        owner = self.owner
        if isinstance(owner, torch.Generator):
            owner.set_state(torch.frombuffer(bytearray(contents), dtype=torch.uint8))
        elif isinstance(owner, random.Random):
            owner.setstate(pickle.loads(contents))
        elif isinstance(owner, np.random.RandomState):
            owner.set_state(pickle.loads(contents))
        else:
            getattr(owner, "bit_generator", owner).state = pickle.loads(contents)

    def has_changed(self) -> bool:
        with torch_private.plain_operations():
            return self.read() != self.saved


class TensorValues(Variable):
    """The values of a dense tensor. A large one shares its memory with its copy until it is written."""

    def __init__(self, name: str, owner: Tensor, key: str = "") -> None:
        super().__init__(name, owner)
        self._stamp = self._current_stamp()

    def read(self) -> Tensor | None:
        with torch_private.plain_operations():
            # A storage is not resizable if NumPy or a file has a share in its memory.
            if self.owner.nbytes > _LARGEST_TENSOR_COPIED and self.owner.untyped_storage().resizable():
                with contextlib.suppress(RuntimeError):  # it has another allocator, as shared memory does
                    return torch_private.copy_on_write(self.owner.detach())
            return self.owner.detach().clone() if self.owner.nbytes <= _LARGEST_ARRAY_COPIED else None

    def write(self, contents: Tensor | None) -> None:
        if contents is None:
            return
        with torch_private.plain_operations():
            if _geometry_of(contents) != _geometry_of(self.owner):
                self.owner.data = contents.clone()
            else:
                # An expanded tensor has one element of memory for several of its own.
                once = tuple(slice(None) if stride else slice(1) for stride in self.owner.stride())
                self.owner.data[once].copy_(contents[once])

    def has_changed(self) -> bool:
        if self._stamp != self._current_stamp():
            return True
        if self.saved is None or torch_private.share_memory(self.owner, self.saved):
            return False
        with torch_private.plain_operations():  # a write through `.data` leaves the version as it was
            return not torch.equal(_bytes_of(self.owner), _bytes_of(self.saved))

    def _current_stamp(self) -> tuple[Any, ...]:
        tensor = self.owner
        version = 0 if tensor.is_inference() else torch_private.version(tensor)
        return version, _geometry_of(tensor)


def _geometry_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single element may have any stride


class ArrayValues(Variable):
    """The values of a NumPy array. One that is too large to copy counts as constant."""

    def read(self) -> np.ndarray | None:
        return self.owner.copy() if self.owner.nbytes <= _LARGEST_ARRAY_COPIED else None

    def write(self, contents: np.ndarray) -> None:
        self.owner[...] = contents

    def has_changed(self) -> bool:
        return self.saved is not None and self.owner.tobytes() != self.saved.tobytes()
