"""A module without its weights, from which a fresh copy is bound to parameters for each call.

`torch.func.functional_call` swaps weights into one shared module and back out. A checkpoint that recomputes
in backward then runs on the wrong ones, silently. A copy for each call keeps its weights for as long as needed.
"""

import collections
import functools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize


class Hole:
    """Stands for one of the skeleton's modules, by index, or for a tensor, by name."""

    def __init__(self, key: int | str, weak: bool = False) -> None:
        self.key, self.weak = key, weak

    def __call__(self) -> None:
        """Never called. A partial accepts only something callable in a module's place."""


class Part(NamedTuple):
    """One module."""

    cls: type[nn.Module]
    plain: dict[str, Any]
    with_holes: dict[str, Any]


class Skeleton:
    def __init__(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        """Cut `tensors` out of `module`, wherever it refers to them."""
        modules = list(module.modules())
        holes = {id(m): Hole(index) for index, m in enumerate(modules)}
        holes |= {id(tensor): Hole(name) for name, tensor in tensors.items()}

        def to_hole(value: Any) -> Any:
            if isinstance(value, weakref.ref) and id(value()) in holes:  # an RNN watches its weights so
                return Hole(holes[id(value())].key, weak=True)
            return holes.get(id(value), value)

        self.parts = []
        for each in modules:
            part = Part(_class_of(each), {}, {})
            for name, value in vars(each).items():
                cut = _substituted(value, to_hole)
                (part.plain if cut is value else part.with_holes)[name] = _own(cut)
            self.parts.append(part)

    def fill(self, tensors: Mapping[str, Tensor]) -> list[nn.Module]:
        """New modules, the root first, that hold `tensors`."""
        modules = [object.__new__(part.cls) for part in self.parts]

        def from_hole(value: Any) -> Any:
            if not isinstance(value, Hole):
                return value
            filling = modules[value.key] if isinstance(value.key, int) else tensors[value.key]
            return weakref.ref(filling) if value.weak else filling

        for module, part in zip(modules, self.parts, strict=True):
            vars(module).update({name: _own(value) for name, value in part.plain.items()})
            vars(module).update({name: _substituted(value, from_hole) for name, value in part.with_holes.items()})
        return modules


def _class_of(module: Any) -> type[nn.Module]:
    """The class that torch makes for a parametrized module holds that very module, and forbids pickling it."""
    if not parametrize.is_parametrized(module):
        return type(module)
    weights = {name: property(functools.partial(_parametrized, name)) for name in module.parametrizations}
    return type(type(module).__name__, (parametrize.type_before_parametrizations(module),), weights)


def _parametrized(name: str, module: Any) -> Tensor:
    return module.parametrizations[name]()


_TABLES = (dict, collections.OrderedDict)


def _own(value: Any) -> Any:
    """A module's containers, its hooks among them, are not shared with its copies."""
    return value.copy() if type(value) in (*_TABLES, list, set) else value


def _substituted(value: Any, swap: Callable[[Any], Any], path: tuple[int, ...] = ()) -> Any:
    """`value` with `swap` applied to what it holds, or `value` itself if that changes nothing.

    A module may keep a submodule in a list, a bound method, a partial or a closure. Left alone, these would
    compute with the original weights, and no gradient would reach the parameters.
    """
    if (swapped := swap(value)) is not value or id(value) in path:
        return swapped
    kind = type(value)
    rebuild: Callable[[list[Any]], Any]
    if kind in _TABLES:
        held, rebuild = list(value.values()), lambda new: kind(zip(value, new, strict=True))
    elif kind in (list, tuple):
        held, rebuild = value, kind
    elif kind is types.MethodType:
        held, rebuild = [value.__func__, value.__self__], lambda new: types.MethodType(*new)
    elif kind is functools.partial:
        held, rebuild = [value.func, value.args, value.keywords], lambda new: kind(new[0], *new[1], **new[2])
    elif kind is types.FunctionType:
        held, rebuild = (
            [value.__defaults__, *map(_contents, value.__closure__ or ())],
            functools.partial(_function, value),
        )
    else:
        return value
    new = [_substituted(item, swap, (*path, id(value))) for item in held]
    return value if all(a is b for a, b in zip(new, held, strict=True)) else rebuild(new)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _function(old: types.FunctionType, held: list[Any]) -> types.FunctionType:
    defaults, *contents = held
    pairs = zip(old.__closure__ or (), contents, strict=True)
    cells = tuple(cell if new is _contents(cell) else types.CellType(new) for cell, new in pairs)
    function = types.FunctionType(old.__code__, old.__globals__, old.__name__, defaults, cells)
    function.__kwdefaults__ = old.__kwdefaults__
    return function
