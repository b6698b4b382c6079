"""A module without its weights, from which a fresh copy is bound to parameters for each call.

`torch.func.functional_call` swaps weights into one shared module and back out. A checkpoint that recomputes
in backward then runs on the wrong ones, silently. A copy for each call keeps its weights for as long as needed.
"""

import array
import bisect
import collections
import copy
import dataclasses
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from fzero import torch_private
from fzero.errors import UsageError
from fzero.nn.sync_batch_norm import synchronised

_TABLES = (dict, collections.OrderedDict)
_MUTABLE = (*_TABLES, list, set)
_Blanks = tuple[tuple[str, type], ...]


class Hole:
    """Stands for one of the skeleton's modules, by index, or for a tensor, by name."""

    def __init__(self, key: int | str, weak: bool = False) -> None:
        self.key, self.weak = key, weak

    def __call__(self) -> None:
        """Never called. A partial accepts only something callable in a module's place."""


class Stale:
    """Stands for an attribute that was computed from the module's original weights. Using it raises."""

    def __init__(self, name: str, like: Tensor) -> None:
        self.name, self.shape, self.dtype, self.device = name, like.shape, like.dtype, like.device

    def refuse(self, *args: Any) -> NoReturn:
        raise UsageError(
            f"The module's attribute {self.name} was computed from its weights before fz.functional, so it would "
            "not follow params. Compute it in forward, or register it as a buffer."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        nested = [item for each in given if isinstance(each, list | tuple) for item in each]
        next(each for each in given + nested if isinstance(each, cls)).refuse()

    __matmul__ = __mul__ = __add__ = __sub__ = __truediv__ = __getitem__ = refuse
    __rmatmul__ = __rmul__ = __radd__ = __rsub__ = __rtruediv__ = refuse


class Skeleton:
    """The classes and attributes of a module and its submodules, with a `Hole` for each module and tensor."""

    def __init__(
        self, module: nn.Module, tensors: Mapping[str, Tensor], kept: Mapping[str, dict[str, Any]] = {}
    ) -> None:
        """Cut `tensors` out of `module`, wherever it refers to them.

        `kept` has attributes to use in place of a module's own, by its path.
        """
        modules = dict(module.named_modules())
        holes: dict[int, Any] = {id(m): Hole(index) for index, m in enumerate(modules.values())}
        holes |= {id(tensor): Hole(name) for name, tensor in tensors.items()}
        attributes = [torch_private.forward_attributes(each) | kept.get(path, {}) for path, each in modules.items()]
        for prefix, each in zip(modules, attributes, strict=True):
            for name, value in each.items():
                if isinstance(value, Tensor) and value.grad_fn is not None:
                    holes.setdefault(id(value), Stale(f"{prefix}.{name}".lstrip("."), value))
        # A module's own containers, its hooks among them, are not shared with its copies.
        owned = _Ids(value for each in attributes for value in each.values() if type(value) in _MUTABLE)

        def to_hole(value: Any) -> Any:
            if isinstance(value, weakref.ref) and id(value()) in holes:  # an RNN has these to its weights
                hole = holes[id(value())]
                return Hole(hole.key, weak=True) if isinstance(hole, Hole) else value
            return holes.get(id(value), value)

        cut = _Substitution(to_hole, enters=lambda value: True, copies=owned)
        self.paths = list(modules)
        self.classes = [_class_of(each) for each in modules.values()]
        # Each module has a dozen empty containers. Only those that something else refers to need to be cut.
        for each in attributes:
            each |= {name: cut(x) for name, x in each.items() if not _is_empty(x) or id(x) in owned.repeated}
        for each in attributes:
            each |= {name: cut(x) for name, x in each.items() if _is_empty(x) and cut.has_met(x)}
        rebuilt, known = {id(value): value for value in cut.rebuilt}, dict[_Blanks, _Blanks]()
        self._recipes = []
        for each in attributes:
            blanks = tuple((name, type(x)) for name, x in each.items() if _is_empty(x) and id(x) not in rebuilt)
            self._recipes.append(_Recipe.of(each, known.setdefault(blanks, blanks), rebuilt, cut.shared))
        self._rebuilt = list(rebuilt.values())

    def fill(self, tensors: Mapping[str, Tensor]) -> list[nn.Module]:
        """New modules, the root first, that hold `tensors`."""
        modules = list(map(object.__new__, self.classes))
        fillings: dict[Any, Any] = {None: None, **dict(enumerate(modules)), **tensors}

        def from_hole(value: Any) -> Any:
            if type(value) is not Hole:
                return value
            return weakref.ref(fillings[value.key]) if value.weak else fillings[value.key]

        rebuilt = set(map(id, self._rebuilt))
        fill = _Substitution(from_hole, enters=lambda value: id(value) in rebuilt, copies=rebuilt)
        for module, recipe in zip(modules, self._recipes, strict=True):
            own = vars(module)
            own.update(recipe.attributes)
            for name, kind in recipe.blanks:
                own[name] = kind()
            for name, holes in recipe.tables_of_holes:
                own[name] = {attribute: fillings[key] for attribute, key in holes}
            for name in recipe.nested:
                own[name] = fill(own[name])
        return modules


class _Ids:
    """The ids of some objects, in much less memory than a set takes."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._sorted = array.array("Q", sorted(map(id, values)))
        self.repeated = {first for first, second in itertools.pairwise(self._sorted) if first == second}

    def __contains__(self, key: Any) -> bool:
        place = bisect.bisect_left(self._sorted, key)
        return place < len(self._sorted) and self._sorted[place] == key


def _is_empty(value: Any) -> bool:
    return type(value) in _MUTABLE and not value


class _Recipe(NamedTuple):
    """How to make the attributes of one module's copy. The common kinds have a list each, which makes a copy quick."""

    attributes: dict[str, Any]  # all of them, in order. A copy shares those that are not named below
    blanks: _Blanks  # empty containers, most of them for hooks. Like modules share this
    tables_of_holes: list[tuple[str, list[tuple[str, Any]]]]  # such as its parameters, each with the key of its hole
    nested: list[str]  # anything else that has a hole in it, or that each copy needs for itself

    @classmethod
    def of(cls, attributes: dict[str, Any], blanks: _Blanks, rebuilt: dict[int, Any], shared: set[int]) -> "_Recipe":
        """This takes the containers that the recipe can make by itself out of `rebuilt`."""
        attributes |= {name: None for name, _ in blanks}
        recipe = cls(attributes, blanks, [], [])
        for name, value in attributes.items():
            if id(value) not in rebuilt and type(value) is not Hole:
                continue
            if type(value) is dict and id(value) not in shared and all(map(_is_plain_hole, value.values())):
                recipe.tables_of_holes.append((name, [(key, hole and hole.key) for key, hole in value.items()]))
                del rebuilt[id(value)]
                attributes[name] = None
            else:
                recipe.nested.append(name)
        return recipe


def _is_plain_hole(value: Any) -> bool:
    return value is None or (type(value) is Hole and not value.weak)


def _class_of(module: Any) -> type[nn.Module]:
    """The class for a module's copies.

    A parametrized module gets a new one, since the class that torch made holds that very module and forbids pickling.
    """
    if not parametrize.is_parametrized(module):
        return synchronised(type(module))
    weights = {name: property(functools.partial(_parametrized, name)) for name in module.parametrizations}
    return type(type(module).__name__, (synchronised(parametrize.type_before_parametrizations(module)),), weights)


def _parametrized(name: str, module: Any) -> Tensor:
    return module.parametrizations[name]()


class _Substitution:
    """Gives a value with `swap` applied to what it holds, or the value itself if that changes nothing.

    A module may keep a submodule in a list, a bound method, a partial or a closure. Left alone, these would
    compute with the original weights, and no gradient would reach the parameters. What was shared stays shared.
    """

    def __init__(self, swap: Callable[[Any], Any], enters: Callable[[Any], bool], copies: Container[int]) -> None:
        self._swap, self._enters, self._copies = swap, enters, copies
        self._done: dict[int, tuple[Any, Any]] = {}  # with the original, so that its id stays taken
        self.rebuilt: list[Any] = []
        self.shared: set[int] = set()  # the results that were given out more than once

    def has_met(self, value: Any) -> bool:
        return id(value) in self._done

    def __call__(self, value: Any) -> Any:
        swapped = self._swap(value)
        if swapped is not value or not self._enters(value):
            return swapped
        if id(value) in self._done:
            self.shared.add(id(self._done[id(value)][1]))
        else:
            held, rebuild = _opened(value)
            if not held and id(value) not in self._copies:
                return value
            self._done[id(value)] = value, value  # for a cycle
            new = list(map(self, held))
            if id(value) in self._copies or any(a is not b for a, b in zip(new, held, strict=True)):
                self._done[id(value)] = value, rebuild(new)
                self.rebuilt.append(self._done[id(value)][1])
        return self._done[id(value)][1]


def _opened(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a value holds, and how to make one like it that holds something else.

    Other objects stay closed. The program may be watching one, such as a hook that collects features.
    """
    kind = type(value)
    if kind in _TABLES:
        return list(value.values()), lambda new: kind(zip(value, new, strict=True))
    if kind in (list, tuple, set):
        return list(value), kind
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return list(value), kind._make
    if kind is types.MethodType:
        return [value.__func__, value.__self__], lambda new: types.MethodType(*new)
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()], functools.partial(_rebuild_partial, value)
    if kind is types.FunctionType:
        held = [value.__defaults__, *map(_contents, value.__closure__ or ())]
        return held, functools.partial(_rebuild_function, value)
    if kind is RemovableHandle and value.hooks_dict_ref() is not None:
        tables = [reference() for reference in (value.hooks_dict_ref, *value.extra_dict_ref)]
        return tables, functools.partial(_rebuild_handle, value.id)
    if kind is types.SimpleNamespace or (dataclasses.is_dataclass(kind) and hasattr(value, "__dict__")):
        return list(vars(value).values()), functools.partial(_rebuild_record, value)
    return [], lambda new: value


def _rebuild_partial(old: functools.partial[Any], held: list[Any]) -> functools.partial[Any]:
    positional = 1 + len(old.args)
    return functools.partial(held[0], *held[1:positional], **dict(zip(old.keywords, held[positional:], strict=True)))


def _rebuild_handle(number: int, tables: list[Any]) -> RemovableHandle:
    handle = RemovableHandle(tables[0], extra_dict=tables[1:])
    handle.id = number
    return handle


def _rebuild_record(old: Any, values: list[Any]) -> Any:
    record = copy.copy(old)
    vars(record).update(zip(vars(old), values, strict=True))
    return record


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _rebuild_function(old: types.FunctionType, held: list[Any]) -> types.FunctionType:
    defaults, *contents = held
    pairs = zip(old.__closure__ or (), contents, strict=True)
    cells = tuple(cell if new is _contents(cell) else types.CellType(new) for cell, new in pairs)
    function = types.FunctionType(old.__code__, old.__globals__, old.__name__, defaults, cells)
    function.__kwdefaults__ = old.__kwdefaults__
    return function
