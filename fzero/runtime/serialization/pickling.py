"""Pickling functions and values for another process."""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.runtime.backend.transport import host_memory
from fzero.runtime.serialization import namespaces, origins
from fzero.runtime.serialization.variables import GLOBAL_GENERATORS

Key = tuple[int, int]


class Resident:
    """A value that stays on the ranks. The process that controls local workers holds a handle to it."""

    _key: Key  # the same on every rank
    mesh: Any

    def _handle(self) -> tuple[Callable[..., "Resident"], tuple[Any, ...]]:
        """How to make this value's handle in the program: `make, args`, to be called as `make(mesh, key, *args)`."""
        raise NotImplementedError

    def _release(self) -> None:
        """Free its memory on this rank. Its handle is gone, but a copy of one of the program's globals may hold it."""
        raise NotImplementedError


def dumps(value: Any, refer: Callable[[Any], Any] | None = None, *, to_workers: bool = False) -> bytes:
    """Pickle `value`. Where `refer` returns a reference, that travels in the object's place."""
    file = io.BytesIO()
    Pickler(file, refer, to_workers=to_workers).dump(value)
    return file.getvalue()


def loads(data: bytes, resolve: Callable[[Any], Any]) -> Any:
    """Unpickle, with `resolve(reference)` in the place of each reference."""
    return Unpickler(io.BytesIO(data), resolve).load()


class Unpickler(pickle.Unpickler):
    """Unpickles with `resolve` for references to values on a mesh, and `load_kept` for those a worker has kept."""

    def __init__(self, file: io.BytesIO, resolve: Callable[[Any], Any], load_kept: Callable[[Any], Any] = id) -> None:
        super().__init__(file)
        self._resolve, self._load_kept = resolve, load_kept

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _referent.__name__):
            return self._resolve
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        return self._load_kept(reference)


# By the id of an nn.Module: a function that a worker calls on its copy of that module, once it is unpickled.
ON_ARRIVAL: dict[int, Callable[[nn.Module], None]] = {}


def _arrive(module: nn.Module, sent: tuple[Any, Callable[[nn.Module], None]]) -> None:
    state, on_arrival = sent
    module.__setstate__(state)
    on_arrival(module)


def _referent(reference: Any) -> Any:
    """Stands for a reference in a pickle. `Unpickler` puts its `resolve` in this function's place."""
    raise pickle.UnpicklingError("this pickle refers to values on a mesh")


class Reached(NamedTuple):
    """A function, a class or a module in a pickle."""

    value: Any
    is_copied: bool  # for a function: whether its globals went with it


class Pickler(cloudpickle.Pickler):
    """Cloudpickle's pickler, with references, faster tensors, and a record of the code that it has pickled."""

    def __init__(
        self,
        file: io.BytesIO,
        refer: Callable[[Any], Any] | None = None,
        *,
        to_workers: bool = False,
        copied: Container[int] = (),
    ) -> None:
        """`copied` has the ids of functions and classes to send by value, although they have a name."""
        super().__init__(file, protocol=5)
        self._refer = refer
        self._to_workers = to_workers
        self._copied = copied
        self.named: set[int] = set()  # the ids of what was sent by name
        self._reached: dict[Any, Reached] = {}
        self._modules: dict[Any, Reached] = {}

    def take_reached(self) -> dict[Any, Reached]:
        """The code that was pickled since the last time, with all modules so far, since new code may use those."""
        reached, self._reached = self._reached, {}
        return reached and reached | self._modules

    def reducer_override(self, value: Any) -> Any:
        if self._refer is not None and (reference := self._refer(value)) is not None:
            return _referent, (reference,)
        if self._to_workers and id(value) in ON_ARRIVAL and type(value).__reduce__ is object.__reduce__:
            make, args, state, *_ = value.__reduce_ex__(5)
            return make, args, (state, ON_ARRIVAL[id(value)]), None, None, _arrive
        if type(value) in (Tensor, nn.Parameter) and _is_dense(value):
            # torch's own pickling is slow, and sends a view's whole storage.
            data = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            facts = (type(value), value.dtype, tuple(value.shape), value.is_cuda, value.requires_grad)
            # Through NumPy: Python's collector can crash on a cycle that holds a PickleBuffer of a memoryview.
            buffer = pickle.PickleBuffer(np.frombuffer(host_memory(data), np.uint8))  # type: ignore[arg-type]
            return _tensor, (buffer, *facts), vars(value) or None, *_SET
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name, which errors need
            return _code, (marshal.dumps(value), _cell_source(value.co_filename))
        if id(value) in _GENERATOR_INDICES:  # `from random import random` must not get a copy, which no step seeds
            return _global_generator, (_GENERATOR_INDICES[id(value)],)
        if isinstance(value, types.CellType):  # filled afterwards, so that functions can share it
            return _empty_cell, (), _contents_of(value), None, None, _fill_cell
        if isinstance(value, types.FunctionType):
            return self._reduce_function(value)
        if isinstance(value, type):
            return self._reduce_class(value)
        if isinstance(value, types.ModuleType):
            self._reached[value] = self._modules[value] = Reached(value, False)
            if _is_special_module(value):
                return importlib.import_module, (value.__name__,)
        elif type(value) is _CACHED_FUNCTION:
            if id(value) in self._copied:
                return _cached, (value.__wrapped__, value.cache_parameters())
            self.named.add(id(value))
            self._reached[value] = Reached(value, False)
        return super().reducer_override(value)

    def _reduce_class(self, cls: type) -> Any:
        if _has_wrong_qualname(cls):
            return getattr, (sys.modules[cls.__module__], cls.__name__)
        with _sending_by_value(cls.__module__) if id(cls) in self._copied else contextlib.nullcontext():
            reduction = super().reducer_override(cls)
        if reduction is NotImplemented:
            self.named.add(id(cls))
            if not origins.is_machinery(str(cls.__module__)):
                self._reached[id(cls)] = Reached(cls, False)
        elif self._to_workers and len(reduction) > 2:
            make, args, state, _, _, fill = reduction
            return namespaces.kept_class, (make, args), (fill, state), None, None, namespaces.fill_class
        return reduction

    def _reduce_function(self, function: types.FunctionType) -> Any:
        """Pickle a function by name, or by value: with its imported module's globals, or with copies of its own."""
        is_stale = id(function) in self._copied  # a worker has something else under its name
        imports_globals = _imports_its_globals(function, is_stale=is_stale)
        has_no_name = is_stale or "<" in function.__qualname__  # as in <lambda> and <locals>
        if imports_globals and has_no_name:  # cloudpickle would only find, slowly, that it has none
            self._record(function, is_copied=False)
            return _with_imported_globals(function)

        reduction = super().reducer_override(_copy_of(function) if is_stale else function)
        if reduction is NotImplemented:  # pickle then sends its name
            self._record(function, is_copied=False)
            self.named.add(id(function))
            return NotImplemented
        if imports_globals:
            self._record(function, is_copied=False)
            return _with_imported_globals(function)
        self._record(function, is_copied=True)
        return self._with_copied_globals(function, reduction)

    def _record(self, function: types.FunctionType, *, is_copied: bool) -> None:
        """Record a function for `take_reached`. `is_copied` says whether its globals go with it."""
        if not origins.is_machinery(origins.module_of(function)):
            self._reached[function.__code__, id(function.__globals__)] = Reached(function, is_copied)

    def _with_copied_globals(self, function: types.FunctionType, reduction: tuple[Any, ...]) -> tuple[Any, ...]:
        """Cloudpickle's `reduction` of a function, with its own cells, so that functions that share one still do."""
        code, scope, closure = function.__code__, function.__globals__, function.__closure__
        make, args, *rest = reduction
        if self._to_workers and _is_of_a_module(function):  # a worker keeps one namespace for that module
            attributes = {name: scope[name] for name in namespaces.MODULE_ATTRIBUTES if name in scope}
            return namespaces.function_in, (code, attributes, closure), *rest
        new_scope = args[1]
        return make, (code, new_scope, None, None, closure), *rest


_CACHED_FUNCTION = type(functools.cache(id))
_GENERATOR_INDICES = {id(generator): index for index, generator in enumerate(GLOBAL_GENERATORS)}
_FUNCTION_STATE = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")


def _global_generator(index: int) -> Any:
    return GLOBAL_GENERATORS[index]


def _is_of_a_module(function: types.FunctionType) -> bool:
    """Whether a function's globals are those of an imported module."""
    return getattr(sys.modules.get(function.__globals__.get("__name__", "")), "__dict__", None) is function.__globals__


def _imports_its_globals(function: types.FunctionType, *, is_stale: bool) -> bool:
    """Whether a function that is sent by value gets its globals by importing its module, and not as copies."""
    if not _is_of_a_module(function):
        return False
    return (is_stale or _is_installed(function)) and not is_sent_by_value(origins.module_of(function))


def is_sent_by_value(module: str) -> bool:
    """Whether a module's functions and classes always travel whole, so that a worker need not import it."""
    registered = cloudpickle.list_registry_pickle_by_value()
    parts = module.split(".")
    return module == "__main__" or any(".".join(parts[: end + 1]) in registered for end in range(len(parts)))


@contextlib.contextmanager
def _sending_by_value(module: str) -> Iterator[None]:
    cloudpickle.register_pickle_by_value(sys.modules[module])
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[module])


def _is_installed(function: types.FunctionType) -> bool:
    return not origins.is_users(origins.module_of(function))


def _copy_of(function: types.FunctionType) -> types.FunctionType:
    """An equal function, which cloudpickle cannot find under its name."""
    duplicate = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    _fill_function(duplicate, _state_of(function))
    return duplicate


def _with_imported_globals(function: types.FunctionType) -> tuple[Any, ...]:
    """The reduction of a function whose code is sent, and whose globals are those of its module where it arrives.

    Cloudpickle would give it copies of its library's globals, such as context variables and registries.
    """
    args = function.__code__, origins.module_of(function), function.__closure__
    return _function_of, args, _state_of(function), None, None, _fill_function


def _state_of(function: types.FunctionType) -> dict[str, Any]:
    return {name: getattr(function, name) for name in _FUNCTION_STATE}


def _function_of(code: types.CodeType, module: str, closure: namespaces.Closure) -> types.FunctionType:
    return namespaces.empty_function(code, importlib.import_module(module), closure)


def _fill_function(function: types.FunctionType, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(function, name, value)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _empty_cell() -> types.CellType:
    return types.CellType()


def _contents_of(cell: types.CellType) -> tuple[Any] | None:
    try:
        return (cell.cell_contents,)
    except ValueError:  # not assigned yet
        return None


def _fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def _has_wrong_qualname(cls: type) -> bool:
    """Whether a library holds `cls` under its name, where pickle would not look. Torch's `SDPBackend` is one."""
    if cls.__qualname__ == cls.__name__ or (module := sys.modules.get(cls.__module__)) is None:
        return False
    is_held = vars(module).get(cls.__name__) is cls
    return is_held and not origins.is_users(cls.__module__) and not is_sent_by_value(cls.__module__)


def _is_special_module(value: Any) -> bool:
    """Whether cloudpickle fails to see that `value` is a module, as with `torch.ops` and `torch.backends.cudnn`."""
    kind = type(value)
    return (
        kind is not types.ModuleType and issubclass(kind, types.ModuleType) and sys.modules.get(value.__name__) is value
    )


def _cell_source(filename: str) -> Any:
    """The source of a notebook's cell, which linecache holds without a time because it has no file."""
    entry: Any = linecache.cache.get(filename, ())
    return entry if len(entry) == 4 and entry[1] is None else None


def _code(data: bytes, cell_source: Any) -> types.CodeType:
    code = marshal.loads(data)
    if cell_source is not None:
        linecache.cache[code.co_filename] = cell_source
    return code


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _tensor(
    data: bytearray, cls: type, dtype: torch.dtype, shape: tuple[int, ...], cuda: bool, requires_grad: bool
) -> Tensor:
    """Rebuild a pickled tensor from its bytes."""
    with torch_private.plain_operations():  # a rank may be inside a transform when another's message arrives
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        host_memory(tensor)[:] = data
        if isinstance(data, bytearray):
            data.clear()  # the pickle's memo holds it until the end of the call
        tensor = tensor.cuda() if cuda else tensor
        if cls is nn.Parameter:
            return nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_() if requires_grad else tensor


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


_SET = (None, None, _set_attributes)  # the rest of a reduction: Tensor.__setstate__ expects another format
