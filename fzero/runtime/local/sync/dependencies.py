"""The places in imported modules on which some code depends, found by following the names that it mentions."""

import enum
import functools
import heapq
import itertools
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fzero import torch_private
from fzero.runtime.local.sync.definitions import ABSENT, Place, closure_of, is_definition, parts_of, place_of, table_of
from fzero.runtime.serialization import origins, pickling
from fzero.runtime.serialization.captured import ATOMS, globals_in, imports_in, names_in

# Libraries call far more than a step runs, so their functions are followed only so far from the user's own code.
_MOST_LIBRARY_CALLS = 3
_TORCH_INTERNALS = (*torch_private.COMPILER_MODULES, "torch.distributed", "torch.fx", "torch.jit")
_ENTRY_POINTS = frozenset({"forward", "backward", "setup_context", "__call__"})
_LARGEST_REGISTRY = 1000
# The descriptors that Python generates for slots and for named tuples' fields.
_GENERATED = (types.MemberDescriptorType, types.GetSetDescriptorType, type(Place.module))


def is_imported(module: str) -> bool:
    """Whether a worker gets this module by importing it, and fzero watches it: not so fzero's own, or Python's."""
    return module in sys.modules and not origins.is_machinery(module) and not pickling.is_sent_by_value(module)


class Dependencies:
    """The places that some code depends on, with their values.

    In the user's modules these are all the values that the code mentions. In a library they are only code.
    """

    def __init__(self, roots: Iterable[pickling.Reached]) -> None:
        self.places: dict[Place, Any] = {}
        self.classes: list[Place] = []  # the user's
        self.open_tables: list[Any] = []  # of classes and registries, to which a patch may add an entry
        self._seen: dict[int, Any] = {}
        self._mentioned = dict.fromkeys(_ENTRY_POINTS, 0)  # each name, with the calls that lead to its mention
        self._waiting: dict[str, list[tuple[Place, Any]]] = {}  # methods that nothing has mentioned yet
        self._given_modules: list[types.ModuleType] = []
        self._queue: list[tuple[int, int, Any]] = []
        self._order = itertools.count()
        for value, is_copied in roots:
            self._add_root(value, is_copied)
        if self._mentioned.keys() != _ENTRY_POINTS or self._queue:
            self._visit_class(torch.Tensor, 0)
        while self._queue:
            while self._queue:
                calls, _, value = heapq.heappop(self._queue)
                self._visit(value, calls)
            users_names = frozenset(name for name, calls in self._mentioned.items() if calls == 0)
            for module in self._given_modules:
                self._add_attributes(module, users_names, 0)

    def _add_root(self, value: Any, is_copied: bool) -> None:
        """Start the search at `value`. A copied function takes its globals along, so only its names matter here."""
        if issubclass(type(value), types.ModuleType):
            if is_imported(value.__name__):
                self._given_modules.append(value)
        elif is_copied and type(value) is types.FunctionType:
            self._mention(names_in(value.__code__), 0)
            self._add_imports(value, 0)
        else:
            self._push(value, 0)

    def _visit(self, value: Any, calls: int) -> None:
        """Search one value. `calls` counts the library functions through which the user's code reaches it."""
        if id(value) in self._seen or type(value) in ATOMS:
            return
        self._seen[id(value)] = value
        if type(value) is types.FunctionType:
            self._visit_function(value, calls)
        elif issubclass(type(value), type):
            # A library mentions many classes, to check types or on paths that a step does not take.
            if calls == 0 or issubclass(value, torch.autograd.Function | Mapping) or origins.is_users(value.__module__):
                for base in value.__mro__:
                    self._visit_class(base, calls)
        elif not issubclass(type(value), types.ModuleType):
            for part in [*parts_of(value), type(value)]:
                self._push(part, calls)

    def _visit_function(self, function: types.FunctionType, calls: int) -> None:
        module = origins.module_of(function)
        for part in filter(is_definition, closure_of(function)):
            self._push(part, calls)
        if calls == 0 and (own := place_of(function)) is not None and is_imported(own.module):
            self.places[own] = own.value()
        if not is_imported(module) or vars(sys.modules[module]) is not function.__globals__:
            return
        calls = 0 if origins.is_users(module) else calls + 1
        if calls > _MOST_LIBRARY_CALLS or module.startswith(_TORCH_INTERNALS):
            return
        names = names_in(function.__code__)
        self._mention(names, calls)
        for name in globals_in(function.__code__):
            self._add(Place(module, (name,)), function.__globals__.get(name, ABSENT), names, calls)
        self._add_imports(function, calls)

    def _add_imports(self, function: types.FunctionType, calls: int) -> None:
        for name in imports_in(function.__code__, function.__globals__.get("__package__")):
            if is_imported(name):
                self._add_attributes(sys.modules[name], names_in(function.__code__), calls)

    def _visit_class(self, cls: type, calls: int) -> None:
        place = place_of(cls)
        if place is None or not is_imported(place.module) or -id(cls) in self._seen:
            return
        self._seen[-id(cls)] = self.places[place] = cls
        is_users = origins.is_users(place.module)
        if is_users:
            self.classes.append(place)
        self.open_tables.append(vars(cls))
        for name, value in vars(cls).items():
            if not is_definition(value):
                if not (name.startswith(("__", "_abc_")) or type(value) in _GENERATED or issubclass(cls, enum.Enum)):
                    self._add(place.child(name), value, frozenset(), calls)
            elif is_users or name in self._mentioned:
                self.places[place.child(name)] = value
                self._push(value, 0 if is_users else max(calls, self._mentioned[name]))
            else:
                if name.startswith("__"):  # an operator calls it without its name
                    self.places[place.child(name)] = value
                self._waiting.setdefault(name, []).append((place.child(name), value))

    def _add(self, place: Place, value: Any, names: frozenset[str], calls: int) -> None:
        """Record a place if it matters, and search its value. `names` are the attributes that the code may read."""
        if str(place.path[-1]).startswith("__"):
            return
        if origins.is_users(place.module) or is_definition(value):
            self.places[place] = value
            self._push(value, calls)
        elif issubclass(type(value), Mapping):
            self._add_registry(place, value, calls)
        if issubclass(type(value), types.ModuleType) and is_imported(value.__name__):
            self._add_attributes(value, names, calls)

    def _add_attributes(self, module: types.ModuleType, names: frozenset[str], calls: int) -> None:
        if sys.modules.get(module.__name__) is not module or hash((id(module), names)) in self._seen:
            return
        if calls and module.__name__.startswith(_TORCH_INTERNALS):
            return
        self._seen[hash((id(module), names))] = module
        table = vars(module)
        # The user's code may read a module of settings by `getattr` or `vars`.
        settings = []
        if origins.is_users(module.__name__):
            settings = [name for name, value in table.items() if type(value) in ATOMS]
        for name in {*settings, *(name for name in names if name in table)}:
            self._add(Place(module.__name__, (name,)), table[name], names, calls)

    def _add_registry(self, place: Place, registry: Any, calls: int) -> None:
        """Record a library's table of functions by name, such as transformers' attention implementations."""
        if id(registry) in self._seen:
            return
        self._seen[id(registry)] = registry
        table = table_of(registry)
        if table is not registry:
            self._push(type(registry), calls)
            for name, inner in table.items():
                if issubclass(type(inner), dict):
                    self._add_registry(place.child(name), inner, calls)
        elif len(table) <= _LARGEST_REGISTRY:
            entries = {key: value for key, value in dict.items(table) if type(key) in (str, int) and _is_entry(value)}
            self.places |= {place.child(key): value for key, value in entries.items()}
            for value in entries.values():
                self._push(value, calls)
            if entries or not table:
                self.open_tables.append(table)

    def _mention(self, names: frozenset[str], calls: int) -> None:
        """Note that some code uses `names`, and search the methods of those names that were set aside."""
        for name in names:
            self._mentioned[name] = min(calls, self._mentioned.get(name, calls))
            for place, method in self._waiting.pop(name, ()):
                self.places[place] = method
                self._push(method, calls)

    def _push(self, value: Any, calls: int) -> None:
        """Queue a value. Those nearest to the user's code go first, so that each is reached by its shortest way."""
        heapq.heappush(self._queue, (calls, next(self._order), value))


def _is_entry(value: Any) -> bool:
    """Whether `value` is something that one registers with a library.

    A library's caches, by contrast, hold objects of its own and weak references.
    """
    is_code = issubclass(type(value), types.FunctionType | types.BuiltinFunctionType | type) or bool(parts_of(value))
    return is_code or (callable(value) and origins.is_users(str(type(value).__module__)))


def is_data(value: Any) -> bool:
    """Whether a value in the user's module is one that the program may change in place."""
    kind = type(value)
    if kind is types.FunctionType:
        held = [*closure_of(value), *(value.__defaults__ or ()), *vars(value).values()]
        is_generated = value.__code__.co_filename.startswith("<")  # as by `dataclass`
        closes_over_data = any(not is_definition(part) for part in closure_of(value))
        has_state = closes_over_data or any(type(part) in (list, dict) for part in held)
        return has_state and not is_generated and origins.is_users(origins.module_of(value))
    if issubclass(kind, torch.nn.Module | functools.partial):
        return True
    if origins.is_users(str(kind.__module__)) and not issubclass(kind, type):
        return bool(table_of(value)) or hasattr(kind, "__slots__")  # an object without state may be a sentinel
    return value is not ABSENT and kind is not object and not is_definition(value)
