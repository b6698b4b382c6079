"""Pickling functions and values for another process."""

import contextlib
import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.ranks import namespaces
from fzero.ranks.transport import host_memory
from fzero.ranks.variables import GLOBAL_GENERATORS

Key = tuple[int, int]


class Resident:
    """A value that stays on the ranks. The process that controls local workers holds a handle to it."""

    _key: Key  # the same on every rank
    mesh: Any

    def _handle(self) -> tuple[Callable[..., "Resident"], tuple[Any, ...]]:
        """A function and its arguments; called with the mesh and the key first, it makes the handle."""
        raise NotImplementedError

    def _release(self) -> None:
        """Free its memory on this rank. Its handle is gone, but a copy of one of the program's globals may hold it."""
        raise NotImplementedError


def dumps(value: Any, refer: Callable[[Any], Any] | None = None, *, to_workers: bool = False) -> bytes:
    """Pickle `value`. Where `refer` returns a reference, that travels in the object's place."""
    file = io.BytesIO()
    _Pickler(file, refer, to_workers).dump(value)
    return file.getvalue()


def loads(data: bytes, resolve: Callable[[Any], Any]) -> Any:
    """Unpickle, with `resolve(reference)` in the place of each reference."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _referent.__name__):
                return resolve
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()


def _referent(reference: Any) -> Any:
    raise pickle.UnpicklingError("this pickle refers to values on a mesh")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any] | None, to_workers: bool) -> None:
        super().__init__(file, protocol=5)
        self._refer, self._to_workers = refer, to_workers

    def reducer_override(self, value: Any) -> Any:
        if self._refer is not None and (reference := self._refer(value)) is not None:
            return _referent, (reference,)
        if type(value) in (Tensor, nn.Parameter) and _is_dense(value):
            # torch's own pickling is slow, and sends a view's whole storage.
            data = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            facts = (type(value), value.dtype, tuple(value.shape), value.is_cuda, value.requires_grad)
            return _tensor, (pickle.PickleBuffer(host_memory(data)), *facts), vars(value) or None, *_SET
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name, which errors need
            return _code, (marshal.dumps(value), _cell_source(value.co_filename))
        if id(value) in _GENERATOR_INDICES:  # `from random import random` must not get a copy, which no step seeds
            return _global_generator, (_GENERATOR_INDICES[id(value)],)
        if _is_special_module(value):
            return importlib.import_module, (value.__name__,)
        reduction = super().reducer_override(value)
        if reduction is NotImplemented:
            return reduction
        if isinstance(value, type) and self._to_workers and len(reduction) > 2:
            make, args, state, _, _, fill = reduction
            return namespaces.kept_class, (make, args), (fill, state), None, None, namespaces.fill_class
        if not isinstance(value, types.FunctionType) or not _is_of_a_module(value):
            return reduction
        if _is_installed(value):
            # cloudpickle would give it copies of its library's globals, such as context variables and registries.
            state = {name: getattr(value, name) for name in _FUNCTION_STATE}, value.__closure__ or ()
            return _closure, (value.__code__, value.__globals__["__name__"]), state, None, None, _fill_closure
        if self._to_workers:
            scope = value.__globals__
            attributes = {name: scope[name] for name in namespaces.MODULE_ATTRIBUTES if name in scope}
            return namespaces.function_in, (value.__code__, attributes), *reduction[2:]
        return reduction


_GENERATOR_INDICES = {id(generator): index for index, generator in enumerate(GLOBAL_GENERATORS)}
_FUNCTION_STATE = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")


def _global_generator(index: int) -> Any:
    return GLOBAL_GENERATORS[index]


def _is_of_a_module(function: types.FunctionType) -> bool:
    return getattr(sys.modules.get(function.__globals__.get("__name__", "")), "__dict__", None) is function.__globals__


def _is_installed(function: types.FunctionType) -> bool:
    name = function.__globals__["__name__"]
    by_value = name == "__main__" or name.partition(".")[0] in cloudpickle.list_registry_pickle_by_value()
    return not by_value and any(
        folder in function.__code__.co_filename for folder in ("site-packages", "dist-packages")
    )


def _closure(code: types.CodeType, module: str) -> types.FunctionType:
    return namespaces.empty_function(code, importlib.import_module(module))


def _fill_closure(function: types.FunctionType, state: tuple[dict[str, Any], tuple[types.CellType, ...]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    for cell, given in zip(function.__closure__ or (), state[1], strict=True):
        with contextlib.suppress(ValueError):  # it was empty
            cell.cell_contents = given.cell_contents


def _is_special_module(value: Any) -> bool:
    """Such as `torch.ops` and `torch.backends.cudnn`, which cloudpickle does not take for modules."""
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
    with torch_private.plain_operations():  # a rank may be inside a transform when another's message arrives
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        host_memory(tensor)[:] = data
        tensor = tensor.cuda() if cuda else tensor
        if cls is nn.Parameter:
            return nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_() if requires_grad else tensor


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


_SET = (None, None, _set_attributes)  # the rest of a reduction: Tensor.__setstate__ expects another format
