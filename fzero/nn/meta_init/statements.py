"""The statements of a module's method, and of the user's functions that it calls, as the names that each mentions.

They are read from bytecode, since a class that was typed at a prompt has no source.
"""

import dis
import inspect
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

_LIBRARIES = {"torch", "transformers", "peft", "numpy", *sys.stdlib_module_names}
_METADATA = {"shape", "size", "dim", "ndim", "numel", "dtype", "device"}
_LOADS_LOCAL = ("LOAD_FAST", "LOAD_DEREF")
_STORES_LOCAL = ("STORE_FAST", "STORE_DEREF")
_ENDS_STATEMENT = ("POP_TOP", "STORE_", "RETURN_", "POP_JUMP")


class Statement(NamedTuple):
    """What one statement mentions and assigns.

    The fields' examples are for `layer.weight = scale(self.table, 0.5)`, after `layer = self.head`.
    """

    own_names: tuple[str, ...]  # the attributes and globals in its text: scale, table, weight
    names: frozenset[str]  # those, its strings, and the names from which its variables were computed: also head
    self_attributes: frozenset[str]  # table
    numbers: frozenset[float]  # 0.5
    assigned: str | None  # the attribute that it assigns, or "[]" for an item: weight
    owner_names: frozenset[str]  # the names that lead to that attribute: head, weight
    place: str  # its file and line


def is_users(value: Any) -> bool:
    """Whether a class or function is not from one of the libraries whose initialisation fzero knows."""
    return str(getattr(value, "__module__", None)).partition(".")[0] not in _LIBRARIES


def statements_of(method: Any, cls: type, parts: Collection[type], unfollowed: Collection[str]) -> list[Statement]:
    """The statements of `method` in order, each followed by those of the user's functions that it calls.

    `method` belongs to `cls`, and `parts` are the classes of its submodules, whose methods it may call too.
    Calls of the names in `unfollowed` are not followed.
    """
    function = _users_function(method)
    if function is None:
        return []
    return list(_StatementReader(cls, parts, unfollowed).read(function, function.__code__, {}))


def _users_function(value: Any) -> types.FunctionType | None:
    if not isinstance(value, types.FunctionType | staticmethod | classmethod):
        return None
    function = inspect.unwrap(value)  # type: ignore[arg-type, unused-ignore]
    return function if isinstance(function, types.FunctionType) and is_users(function) else None


def _split(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    """The instructions of each statement. A loop's header ends at its variable's store, and a condition at its jump."""
    current = []
    for instruction in _instructions(code):
        current.append(instruction)
        if instruction.opname.startswith(_ENDS_STATEMENT):
            yield current
            current = []


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """The code's instructions. One that loads or stores two variables, as from Python 3.13, is given as two."""
    for instruction in dis.get_instructions(code):
        steps = re.findall(r"(?:LOAD|STORE)_FAST", instruction.opname)
        if len(steps) == 2:
            for opname, variable in zip(steps, instruction.argval, strict=True):
                yield instruction._replace(opname=opname, argval=variable)
        else:
            yield instruction


def _is_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


def _statement(instructions: list[dis.Instruction], origins: Mapping[str, frozenset[str]], file: str) -> Statement:
    last = instructions[-1]
    own_names: list[str] = []
    self_attributes: set[str] = set()
    chains: list[set[str]] = [set()]  # for each variable, where it came from and the attributes that follow it
    registrar: set[str] | None = None  # the chain that leads to `register_parameter`
    follows_self = False
    for instruction in instructions:
        name = instruction.argval
        if instruction.opname.startswith(_LOADS_LOCAL):
            chains.append(set(origins.get(name, ())))
            follows_self = name == "self"
            continue
        if _is_attribute(instruction) or instruction.opname in ("LOAD_GLOBAL", "STORE_ATTR"):
            own_names.append(name)
            chains[-1].add(name)
            if follows_self:
                self_attributes.add(name)
        if _is_attribute(instruction) and name in _METADATA and not follows_self:
            chains[-1] = set()  # `self.head.weight.shape` is not that tensor
        if _is_attribute(instruction) and name == "register_parameter":
            registrar = set(chains[-1])
        follows_self = False

    constants = [each.argval for each in instructions if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    strings = [each for each in constants if isinstance(each, str)]
    assigned = {"STORE_ATTR": last.argval, "STORE_SUBSCR": "[]", "STORE_SLICE": "[]"}.get(last.opname)
    if registrar is not None and strings:
        assigned = strings[0]
    return Statement(
        own_names=tuple(own_names),
        names=frozenset().union(*chains, strings),
        self_attributes=frozenset(self_attributes),
        numbers=frozenset(each for each in constants if isinstance(each, int | float)),
        assigned=assigned,
        owner_names=frozenset(chains[-1] if registrar is None else registrar),
        place=f"{file}:{last.positions and last.positions.lineno}",
    )


class _StatementReader:
    """Reads a function's statements, and follows its calls into the user's other functions."""

    def __init__(self, cls: type, parts: Collection[type], unfollowed: Collection[str]) -> None:
        self._cls, self._parts, self._unfollowed = cls, parts, {"__init__", "forward", *unfollowed}
        self._read: set[tuple[types.CodeType, frozenset[str]]] = set()
        self._running: list[types.CodeType] = []

    def read(
        self, function: types.FunctionType, code: types.CodeType, origins: Mapping[str, frozenset[str]]
    ) -> Iterator[Statement]:
        """The statements of `code`, which is `function`'s or is nested in it.

        `origins` has the names from which each variable was computed.
        """
        origins = dict(origins)
        local_functions: dict[str, types.CodeType] = {}
        stored_names: frozenset[str] = frozenset()
        self._running.append(code)
        for instructions in _split(code):
            statement = _statement(instructions, origins, code.co_filename)
            yield statement
            nested = [each.argval for each in instructions if isinstance(each.argval, types.CodeType)]
            calls = any(each.opname.startswith("CALL") for each in instructions)
            if calls and not any(name.endswith("_hook") for name in statement.own_names):  # a hook runs later
                loaded = [each.argval for each in instructions if each.opname.startswith(_LOADS_LOCAL)]
                nested += [local_functions[variable] for variable in loaded if variable in local_functions]
                for inner in nested:
                    yield from self._call(function, inner, statement, origins)
                for callee in self._callees(function, statement, loaded):
                    yield from self._call(callee, callee.__code__, statement, {})
            if instructions[-1].opname.startswith(_STORES_LOCAL):
                # A lone store takes another item of the tuple that the statement before it unpacked.
                stored_names = stored_names if len(instructions) == 1 else statement.names
                origins[instructions[-1].argval] = stored_names
                if nested and not calls:
                    local_functions[instructions[-1].argval] = nested[0]
        self._running.pop()

    def _call(
        self,
        function: types.FunctionType,
        code: types.CodeType,
        caller: Statement,
        origins: Mapping[str, frozenset[str]],
    ) -> Iterator[Statement]:
        if code in self._running or (code, caller.names) in self._read:
            return
        self._read.add((code, caller.names))
        arguments = [name for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if name != "self"]
        yield from self.read(function, code, {**origins, **dict.fromkeys(arguments, caller.names)})

    def _callees(
        self, function: types.FunctionType, statement: Statement, variables: list[str]
    ) -> Iterator[types.FunctionType]:
        """The user's functions that a statement mentions: `f`, `helpers.f`, `self.f` or `layer.f`."""
        closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        values = [_contents(closure[variable]) for variable in variables if variable in closure]
        for name in statement.own_names:
            if name in self._unfollowed:
                continue
            namespaces = [value for value in values if isinstance(value, types.ModuleType)]
            classes = [self._cls] if name in statement.self_attributes else self._parts
            values += [inspect.getattr_static(each, name, None) for each in (*namespaces, *classes)]
            values.append(function.__globals__.get(name))
        yield from dict.fromkeys(filter(None, map(_users_function, values)))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
