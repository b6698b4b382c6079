"""Places in imported modules, and telling whether two processes have the same thing there."""

import contextlib
import enum
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

from fzero.runtime.serialization import origins, pickling
from fzero.runtime.serialization.captured import ATOMS

_DEEPEST = 4  # levels of closures and defaults that a description covers


class Absent(enum.Enum):
    """The value at a place that has none. As an enum, it is the same after pickling."""

    ABSENT = 0


ABSENT = Absent.ABSENT


class Place(NamedTuple):
    """A module's name, and the attributes and dict keys that lead from it to a value."""

    module: str
    path: tuple[Any, ...]

    def child(self, key: Any) -> "Place":
        return Place(self.module, (*self.path, key))

    def __str__(self) -> str:
        return ".".join(map(str, [self.module, *self.path]))

    def owner(self) -> Any:
        """The module, class, dict or object that holds the value, or ABSENT."""
        owner = sys.modules.get(self.module, ABSENT)
        for key in self.path[:-1]:
            owner = table_of(owner).get(key, ABSENT)
        return owner

    def value(self) -> Any:
        """The value at this place in this process, or ABSENT."""
        return table_of(self.owner()).get(self.path[-1], ABSENT)


def table_of(owner: Any) -> Any:
    """A live mapping of a dict's items, or of anything else's own attributes."""
    if issubclass(type(owner), dict):
        return owner
    has_attributes = owner is not ABSENT and type(owner).__dictoffset__
    return vars(owner) if has_attributes else {}


def place_of(definition: Any) -> Place | None:
    """Where pickle would look for a function or a class, if it is there."""
    module, name = getattr(definition, "__module__", None), getattr(definition, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str):
        return None
    place = Place(module, tuple(name.split(".")))
    found = place.value()
    return place if found is definition or any(part is definition for part in parts_of(found)) else None


def is_definition(value: Any) -> bool:
    """Whether `value` is code in any form, or a module."""
    return callable(value) or issubclass(type(value), _CODE_THAT_IS_NOT_CALLABLE)


_CODE_THAT_IS_NOT_CALLABLE = (
    property,
    classmethod,
    functools.cached_property,
    functools.partialmethod,
    types.ModuleType,
)


def parts_of(value: Any) -> list[Any]:
    """The functions inside a wrapper."""
    kind = type(value)
    if issubclass(kind, staticmethod | classmethod | types.MethodType):
        return [value.__func__]
    if issubclass(kind, property):
        return [part for part in (value.fget, value.fset) if part is not None]
    if issubclass(kind, functools.partial | functools.partialmethod | functools.cached_property):
        return [value.func]
    if callable(value) and kind is not types.FunctionType and not issubclass(kind, type):
        return [table_of(value)["__wrapped__"]] if "__wrapped__" in table_of(value) else []
    return []


def closure_of(function: types.FunctionType) -> Iterator[Any]:
    """The values in a function's closure."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def origin_of(value: Any) -> str:
    """The module that defined a value's code."""
    if type(value) is types.FunctionType:
        return origins.module_of(value)
    if parts := parts_of(value):
        return origin_of(parts[0])
    if issubclass(type(value), types.ModuleType):
        return value.__name__
    if issubclass(type(value), type | types.BuiltinFunctionType):
        return str(value.__module__ or "builtins")
    return str(value.__objclass__.__module__) if _is_descriptor(value) else _module_of(value)


def _is_descriptor(value: Any) -> bool:
    return type(value) in (types.MethodDescriptorType, types.WrapperDescriptorType)


def _module_of(value: Any) -> str:
    return str(type(value).__module__)


def describe(value: Any, depth: int = _DEEPEST) -> Any:
    """A value that is equal in two processes if this definition is. Data is described by its type alone."""
    kind = type(value)
    if kind in ATOMS or value is ABSENT:
        return repr(value)
    if issubclass(kind, types.ModuleType):
        return value.__name__
    if issubclass(kind, type):
        return _describe_class(value)
    if kind is types.BuiltinFunctionType or _is_descriptor(value):
        return origin_of(value), value.__name__
    if kind is types.FunctionType:
        inside = [*closure_of(value), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        if not origins.is_users(origins.module_of(value)):  # a library may keep flags of its own in a closure
            inside = [*filter(callable, closure_of(value)), *(value.__defaults__ or ())]
        summary: Any = origins.module_of(value), _checksum_of_code(value.__code__)
    else:
        inside = list(value) if kind is tuple else parts_of(value)
        if issubclass(kind, functools.partial):
            inside += [*value.args, *value.keywords.values()]
        summary = _module_of(value), kind.__qualname__
    return summary, *(describe(part, depth - 1) for part in inside if depth)


def _describe_class(cls: type) -> tuple[Any, ...]:
    """Describe what setting a class's attributes cannot change. The attributes are places of their own."""
    attributes = vars(cls)
    fields = [attributes.get(name, ()) for name in ("__slots__", "_fields", "__dataclass_fields__")]
    members = [(each.name, repr(each.value)) for each in cls] if issubclass(cls, enum.Enum) else []
    names = [sorted(each) for each in fields if isinstance(each, tuple | list | dict)]
    return str(cls.__module__), cls.__qualname__, repr(([base.__name__ for base in cls.__bases__], names, members))


@functools.lru_cache(8192)
def _checksum_of_code(code: types.CodeType) -> int:
    def spell(constant: Any) -> Any:
        if isinstance(constant, types.CodeType):
            return _checksum_of_code(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    facts = code.co_qualname, code.co_code, code.co_names, code.co_varnames, list(map(spell, code.co_consts))
    return xxhash.xxh3_64_intdigest(repr(facts).encode())


def checksum_of_data(value: Any) -> int | None:
    """The checksum of a value's pickle, or None if it cannot be pickled."""
    try:
        return xxhash.xxh3_64_intdigest(pickling.dumps(value))
    except Exception:  # pickling runs other code, which may raise anything
        return None


class Question(NamedTuple):
    """Asks a worker whether the value that it has at `place` fits `description`."""

    place: Place
    description: Any
    is_data: bool  # the description is then a checksum


class Difference(NamedTuple):
    """What a worker has at a place, instead of what the program has."""

    origin: str | None  # None if it has nothing
    methods: list[str]  # in answer to a question about `METHODS`


METHODS = "<methods>"  # a key that stands for the names of a class's methods, one of which the program may have deleted


def answer(questions: list[Question], modules: Iterable[str]) -> dict[Place, Difference]:
    """On a worker: the places where it has something else."""
    for module in modules:  # all of them first, since an import may patch another module
        with contextlib.suppress(Exception):  # if the call needs it, the call will say so
            importlib.import_module(module)
    differing = {}
    for place, description, is_data in questions:
        owner, value = place.owner(), place.value()
        if place.path[-1] == METHODS:
            differing[place] = Difference(None, methods_of(owner))
            continue
        if value is ABSENT and issubclass(type(owner), types.ModuleType):
            with contextlib.suppress(Exception):  # a module may import its attributes on first use
                value = getattr(owner, place.path[-1])
        if owner is not ABSENT and (checksum_of_data(value) if is_data else describe(value)) != description:
            differing[place] = Difference(None if value is ABSENT else origin_of(value), [])
    return differing


def methods_of(owner: Any) -> list[str]:
    """The names of a class's own methods and properties."""
    return [name for name, value in table_of(owner).items() if type(value) is types.FunctionType or parts_of(value)]


def override(place: Place, value: Any) -> Callable[[], None]:
    """On a worker: put the program's value at a place, and return a function that undoes it."""
    owner, key = place.owner(), place.path[-1]
    if owner is ABSENT:
        return lambda: None
    before = place.value()
    _assign(owner, key, value)
    return functools.partial(_assign, owner, key, before)


def _assign(owner: Any, key: Any, value: Any) -> None:
    table = table_of(owner)
    if table.get(key, ABSENT) is value:
        return
    if isinstance(owner, type):
        if value is ABSENT:
            delattr(owner, key)
        else:
            setattr(owner, key, value)
    elif value is ABSENT:
        del table[key]
    else:
        table[key] = value
