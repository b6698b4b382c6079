"""The Python state that a user's function can reach, and running the function without changing it."""

import contextlib
import dis
import enum
import functools
import io
import logging
import pdb
import random
import sys
import types
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.runtime.serialization import origins, variables
from fzero.runtime.serialization.variables import Variable

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size, type(...)}
)
_LONGEST_ENTERED = 10_000  # a longer container is a data set: its elements are not searched
_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
# A mesh and a layout hold nothing of the user's that a function could change.
_CLOSED_MODULES = ("fzero.runtime.", "fzero.sharding.offload", "fzero.sharding.layout", "fzero.sharding.specs")


class CannotRestore(Exception):
    """A function reaches state that could not be put back after a call, such as an iterator."""


@contextlib.contextmanager
def without_side_effects(*roots: Any) -> Iterator["Captured"]:
    """Undo, on exit, what the block did to the Python state that `roots` can reach, and keep the block silent.

    A check uses this to call the user's function an extra time. The global random number generators are not
    covered: see `runtime.rng.keeping_rng`.

    Raises:
        CannotRestore: on entry, if `roots` reach an iterator.
    """
    captured = Captured(*roots)
    if captured.iterators:
        raise CannotRestore(f"{captured.iterators[0][0]} is an iterator, which cannot be rewound.")
    try:
        with _silenced():
            yield captured
    finally:
        for variable in captured.variables:
            variable.restore()


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Suppress prints, logging, warnings and breakpoints during the block."""
    hook, set_trace = sys.breakpointhook, pdb.set_trace
    level = logging.root.manager.disable
    sys.breakpointhook = pdb.set_trace = lambda *args, **kwargs: None
    logging.disable(logging.CRITICAL)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        sys.breakpointhook, pdb.set_trace = hook, set_trace
        logging.disable(level)


class Captured:
    """The variables that some roots can reach, each with its present contents.

    The search follows closures, defaults, containers, the user's own objects and classes, torch modules, and the
    globals that the user's own functions mention. It looks through fzero's objects and through the closures of a
    library's decorators for more of the user's, but does not record what those hold directly.
    """

    def __init__(self, *roots: Any, opened: Container[int] = (), shallow: Container[int] = ()) -> None:
        """Search from `roots`.

        `opened` has the ids of libraries' objects that count as the user's, and `shallow` those of containers whose
        elements are not to be searched.
        """
        self.variables: list[Variable] = []
        self.iterators: list[tuple[str, Iterator[Any]]] = []
        self._opened, self._shallow = opened, shallow
        self._seen: dict[Any, Any] = {}  # it holds each object, so that its id stays taken
        self._mentioned: set[str] = set()
        self._modules: list[types.ModuleType] = []
        self._queue = deque((getattr(type(root), "__name__", ""), root, True) for root in roots)
        with torch_private.plain_operations():
            while self._queue:
                while self._queue:
                    self._visit(*self._queue.popleft())
                for module in self._modules:
                    for key in self._mentioned & vars(module).keys():
                        self._add_global(f"{module.__name__}.{key}", vars(module), key)

    def has_changed(self) -> bool:
        return any(variable.has_changed() for variable in self.variables)

    def _visit(self, name: str, value: Any, is_users: bool) -> None:
        """Record one value, and queue its parts. `is_users` says whether a plain container here is the user's."""
        if (id(value), True) in self._seen or (id(value), is_users) in self._seen:
            return
        self._seen[id(value), is_users] = value
        kind = type(value)  # `isinstance` would run a proxy's `__class__`
        if kind.__module__ == "fzero.sharding.sharded":  # most of a step's arguments
            return
        if issubclass(kind, dict):
            self._add(variables.Items, name, value, is_users)
            if id(value) not in self._shallow:
                self._follow(dict.values(value), dict.keys(value), lambda key: f"{name}[{key!r}]", is_users)
        elif issubclass(kind, list | deque | set | tuple | frozenset):
            self._add(variables.Elements, name, value, is_users and not issubclass(kind, tuple | frozenset))
            if id(value) not in self._shallow:
                is_ours = origins.package_of(str(kind.__module__)) == "fzero"  # one of its named tuples
                self._follow(value, range(len(value)), lambda index: f"{name}[{index}]", is_users and not is_ours)
        elif issubclass(kind, Tensor):
            self._add(variables.TensorValues, name, value, is_users and is_plain_tensor(value))
            return
        elif kind is np.ndarray:
            self._add(variables.ArrayValues, name, value, is_users and value.flags.writeable)
        elif issubclass(kind, variables.RandomState.KINDS):
            has_own_state = value not in variables.GLOBAL_GENERATORS and not issubclass(kind, random.SystemRandom)
            self._add(variables.RandomState, name, value, has_own_state)
            return
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            self._push(name, value.__self__, True)
            self._push(name, getattr(value, "__func__", None), True)
        elif issubclass(kind, functools.partial | functools.partialmethod):
            is_ours = origins.package_of(str(getattr(value.func, "__module__", ""))) == "fzero"
            self._push(name, value.func, True)
            self._push(f"{name}.args", value.args, not is_ours)
            self._push(f"{name}.keywords", tuple(value.keywords.values()), not is_ours)
        elif issubclass(kind, property):
            self._push(name, (value.fget, value.fset), False)
        elif issubclass(kind, staticmethod | classmethod):
            self._push(name, value.__func__, False)
        elif issubclass(kind, type):
            self._visit_class(value)
            return
        elif issubclass(kind, types.ModuleType):
            if origins.is_users(value.__name__):
                self._modules.append(value)
            return
        if kind not in (dict, OrderedDict, list, tuple, set, types.FunctionType):
            self._visit_object(name, value, is_users)

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        is_users = origins.is_users(origins.module_of(function))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                variable = variables.Cell(name, cell)
                if is_users:
                    self.variables.append(variable)
                self._push(name, variable.saved.get(""), is_users)
        if not is_users:
            return
        self._push(f"{function.__name__}.__defaults__", function.__defaults__, True)
        self._push(f"{function.__name__}.__kwdefaults__", function.__kwdefaults__, True)
        self._add_attributes(function.__name__, function, True)
        self._mentioned |= names_in(code)
        for key in globals_in(code):
            self._add_global(key, function.__globals__, key)
        for module in imports_in(code, function.__globals__.get("__package__")):
            self._push(module, sys.modules.get(module), True)

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if origins.is_users(str(base.__module__)) and id(base) not in self._seen:
                self._seen[id(base)] = base
                if not issubclass(base, enum.Enum):
                    self.variables.append(variables.ClassAttributes(base.__name__, base))
                for key, value in vars(base).items():
                    self._push(f"{base.__name__}.{key}", value, not key.startswith("__"))

    def _visit_object(self, name: str, value: Any, is_users: bool) -> None:
        kind, module = type(value), str(type(value).__module__)
        if origins.is_users(module) or issubclass(kind, nn.Module | types.SimpleNamespace) or module == "argparse":
            self._add_attributes(name, value, True)
            self._push(name, kind, True)
        elif origins.package_of(module) == "fzero":
            if not module.startswith(_CLOSED_MODULES):
                self._add_attributes(name, value, False)
        elif issubclass(kind, Iterator):
            if is_users and not (issubclass(kind, io.IOBase) and (value.closed or not value.readable())):
                self.iterators.append((name, value))
        elif is_users and not origins.is_standard(module) and kind.__dictoffset__ and self._is_open(value):
            self._add_attributes(name, value, True)
        elif callable(value) and kind.__dictoffset__:  # such as `functools.cache` makes
            self._push(name, vars(value).get("__wrapped__"), True)

    def _is_open(self, value: Any) -> bool:
        """Whether a library's object counts as the user's. One with numerical state does, such as a sampler."""
        numerical = (Tensor, np.ndarray, *variables.RandomState.KINDS)
        return any(issubclass(type(part), numerical) for part in vars(value).values()) or id(value) in self._opened

    def _add(self, kind: type[Variable], name: str, owner: Any, is_wanted: bool) -> None:
        if is_wanted:
            self.variables.append(kind(name, owner))

    def _add_attributes(self, name: str, owner: Any, is_users: bool) -> None:
        if (id(owner), "attributes") in self._seen:
            return
        self._seen[id(owner), "attributes"] = owner
        variable = variables.Attributes(name, owner)
        if is_users:
            self.variables.append(variable)
        self._follow(variable.saved.values(), variable.saved, lambda key: f"{name}.{key}", is_users)

    def _add_global(self, name: str, scope: dict[str, Any], key: str) -> None:
        if (id(scope), key) not in self._seen and not key.startswith("__"):
            self._seen[id(scope), key] = scope
            self.variables.append(variables.Global(name, scope, key))
            self._push(name, scope.get(key), True)

    def _push(self, name: str, value: Any, is_users: bool) -> None:
        if type(value) not in ATOMS:
            self._queue.append((name, value, is_users))

    def _follow(self, values: Collection[Any], keys: Any, name_of: Callable[[Any], str], is_users: bool) -> None:
        """Queue the elements of a container, unless it is too long to search."""
        if len(values) <= _LONGEST_ENTERED and not ATOMS.issuperset(map(type, values)):
            for key, value in zip(keys, values, strict=True):
                if type(value) not in ATOMS and (id(value), is_users) not in self._seen:
                    self._queue.append((name_of(key), value, is_users))


def is_plain_tensor(value: Any) -> bool:
    """Whether `value` is a dense tensor with values in memory, of no subclass and of no transform."""
    if type(value) not in (Tensor, nn.Parameter) or torch_private.is_transformed(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_code(constant)


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that `code` mentions."""
    return frozenset(name for each in _with_inner_code(code) for name in each.co_names)


@functools.lru_cache(1)  # its two callers follow each other, and disassembling is slow
def _named_operations(code: types.CodeType) -> list[tuple[str, str]]:
    steps = (step for each in _with_inner_code(code) for step in dis.get_instructions(each))
    return [(step.opname, step.argval) for step in steps if step.opcode in dis.hasname]


@functools.lru_cache(4096)
def globals_in(code: types.CodeType) -> tuple[str, ...]:
    """The names of the globals that `code` reads, writes or deletes."""
    return tuple(dict.fromkeys(name for operation, name in _named_operations(code) if operation in _GLOBAL_OPERATIONS))


@functools.lru_cache(4096)
def imports_in(code: types.CodeType, package: str | None) -> tuple[str, ...]:
    """The modules that the import statements in `code` may name, whether they are absolute or relative."""
    names = [name for operation, name in _named_operations(code) if operation == "IMPORT_NAME"]
    parts = package.split(".") if package else []
    parents = [".".join(parts[:length]) for length in range(len(parts) + 1)]
    found = [f"{parent}.{name}".strip(".") for name in names for parent in parents]
    return tuple(filter(None, dict.fromkeys([*found, *map(origins.package_of, names)])))
