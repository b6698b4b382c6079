"""Running operators without computing them, on tensors that take no memory.

Note [Hollow tensors]. A hollow tensor has a shape and a storage of the right size, but no values. It is a plain CPU
tensor, and not one of torch's fake ones, for two reasons. A step wraps its weights in tensor subclasses of its own,
and libraries such as transformers take other branches when they see a fake tensor.

Whatever can be worked out cheaply from the batch is still computed. So a mask or a count of labels has its real value.
"""

import contextlib
import functools
import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import UsageError
from fzero.runtime.user_frames import call_site
from fzero.training.planning.ledger import Ledger
from fzero.training.planning.outlines import Geometry, Returned, outline_of, workspace_bytes
from fzero.tree import Flat

CPU = torch.device("cpu")
# The most elements that are computed for a result that is larger than its arguments. Masks and indices are integers.
_MOST_FLOATS, _MOST_INTEGERS = 2**15, 2**24
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_aten = torch.ops.aten
_MEASURE = "To see what it takes, run a step and read mesh.memory_stats()."


class Simulation(torch_private.PersistentMode):
    """Runs each operator on known values if that is cheap, and otherwise gives it hollow results. Both are counted."""

    def __init__(self, ledger: Ledger, note_call: Callable[[list[Tensor]], str], *, is_cuda: bool) -> None:
        """`note_call` is shown the tensors that an operator takes, and returns the kind of what it allocates."""
        super().__init__()
        self.ledger, self._note_call, self._is_cuda = ledger, note_call, is_cuda
        self.in_loss = False
        self._unknown: weakref.WeakSet[Any] = weakref.WeakSet()  # storages
        self.hollow_storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def is_known(self, tensor: Tensor) -> bool:
        return not tensor.is_meta and tensor.untyped_storage() not in self._unknown

    def overwrite(self, tensor: Tensor) -> None:
        """Note that values which are not known are written to `tensor`."""
        self.ledger.note_write(tensor)
        self._unknown.add(tensor.untyped_storage())

    def hollow(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A contiguous hollow tensor, which is not counted yet."""
        with torch_private.no_dispatch():
            return self._new(Geometry.of(torch.empty(tuple(shape), dtype=dtype, device="meta")))

    @torch_private.without_function_modes
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) in _NUMBERS and func in (_aten.detach.default, _aten.clone.default):
            args = [torch.tensor(args[0], dtype=_NUMBERS[type(args[0])], device=CPU)]  # a mode gets `2 * x`'s 2 bare
        types = [each for each in types if each.__torch_dispatch__ is not Tensor.__torch_dispatch__]
        if types and not self.is_plain:  # a placeholder, which comes back with its gathered weight
            return NotImplemented
        if torch.is_inference_mode_enabled():  # where an operator such as `reshape` arrives before it is decomposed
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if types or (func.is_view and func is not _aten.lift_fresh.default) or _only_changes_geometry(func):
            with torch_private.no_dispatch():
                return func(*args, **kwargs)
        arguments = trees.flatten((args, kwargs))
        tensors = [x for x in arguments.leaves if isinstance(x, Tensor)]
        if torch.Tag.data_dependent_output in func.tags and not all(map(self.is_known, tensors)):
            return self._read(tensors[0] if func is not _aten.equal.default else None)
        if self._is_for_the_meta_device(tensors, kwargs.get("device")):
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            raise cannot_plan("calls torch.distributed", "Use fz.psum, fz.all_gather and their like.")
        if any(x.layout != torch.strided or x.is_nested for x in tensors) or "sparse" in func.name():
            raise cannot_plan("uses sparse or nested tensors", f"SparseAdam makes those too. {_MEASURE}")
        for tensor in tensors:
            if tensor.is_cuda or (tensor.is_cpu and not self._is_cuda):
                self.ledger.add(tensor, "consts")  # if it is new here, the program made it
        return self._run(func, arguments, tensors, self._note_call(tensors))

    def _is_for_the_meta_device(self, tensors: list[Tensor], device: torch.device | None) -> bool:
        """Whether the result belongs there. A meta tensor in the batch or in the loss stands for a real one."""
        if device is not None:
            return device.type == "meta"
        return not self.in_loss and any(x.is_meta for x in tensors) and all(x.is_meta or not x.ndim for x in tensors)

    def _run(self, func: Any, arguments: Flat, tensors: list[Tensor], kind: str) -> Any:
        if func is torch_private.lazy_clone:
            [original] = tensors
            size = original.untyped_storage().nbytes()
            copy = func(original) if self.is_known(original) else self._new(Geometry.of(original), size)
            self.ledger.add_copy_on_write(copy, original, "consts")
            return copy
        arguments = Flat([CPU if isinstance(x, torch.device) else x for x in arguments.leaves], arguments.structure)
        operands = tensors[1:] if _takes_a_template(func) else tensors
        is_known = all(map(self.is_known, operands)) and not any(x.is_meta for x in tensors)
        try:
            outline = outline_of(func, arguments)
        except torch_private.NO_OUTLINE as error:
            if not is_known:
                raise _cannot_outline(func, error) from None
            outline = None
        written = torch_private.written_arguments(func, *arguments.rebuild(arguments.leaves))
        for tensor in trees.flatten(written).leaves:
            self.ledger.note_write(tensor) if is_known else self.overwrite(tensor)

        result = None
        if is_known and (outline is None or _is_cheap(outline, operands)):
            with contextlib.suppress(*[] if outline is None else [NotImplementedError]):  # a kernel only CUDA has
                result = trees.flatten(_computed(func, arguments))
        if result is None:
            assert outline is not None
            result = Flat([self._made(x, arguments) for x in outline.leaves], outline.structure)
        for leaf in result.leaves:
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
                self.ledger.add(leaf, kind)
        self.ledger.add_briefly(workspace_bytes(func, arguments, result), kind)
        return result.rebuild(result.leaves)

    def _made(self, returned: Any, arguments: Flat) -> Any:
        """A leaf of a result that is not computed."""
        if not isinstance(returned, Returned):
            return returned
        geometry = returned.geometry
        if returned.argument is None:
            return self._new(geometry)
        argument = arguments.leaves[returned.argument]
        if returned.is_alias:
            return argument.as_strided(geometry.shape, geometry.stride, geometry.offset)
        if argument.shape != geometry.shape:  # an `out=` that had yet to be resized
            argument.set_(self._new(geometry))
        return argument

    def _new(self, geometry: Geometry, size: int = 0) -> Tensor:
        size = size or geometry.storage_bytes
        storage = torch_private.storage_at(_zeros(size.bit_length()).ctypes.data, size)
        storage.resizable = lambda: True  # or fzero would make no copy-on-write of it
        tensor = torch.empty(0, dtype=geometry.dtype, device=CPU)
        tensor.set_(storage, geometry.offset, geometry.shape, geometry.stride)
        torch_private.forbid_writing(tensor)
        self._unknown.add(storage)
        self.hollow_storages.add(storage)
        return tensor

    def _read(self, tensor: Tensor | None) -> Any:
        """A number for fzero or the optimizer to read. None of theirs decides what a step holds."""
        if self.in_loss:
            raise branches_on_values()
        # An optimizer may divide by it, by its integer part, or by 1 minus it, as NAdam does.
        return False if tensor is None else torch.tensor(1.5, device=CPU).to(tensor.dtype).item()


def cannot_plan(what: str, fix: str) -> UsageError:
    return UsageError(f"trainer.plan cannot follow a loss that {what}, as this one does at {call_site()}. {fix}")


def branches_on_values() -> UsageError:
    return cannot_plan(
        "branches on values that come from the weights, or takes a shape or a float() from them",
        "A plan computes no such values, and a meta batch has none either. Use torch.where in place of a branch, and "
        f"report numbers as tensors in fz.Loss(aux=). {_MEASURE}",
    )


def _cannot_outline(func: Any, error: Exception) -> UsageError:
    if isinstance(error, torch_private.DEPENDS_ON_VALUES):
        return branches_on_values()
    return cannot_plan(f"calls {func}, whose shapes torch cannot tell", "Give it a torch.library.register_fake.")


def _computed(func: Any, arguments: Flat) -> Any:
    args, kwargs = arguments.rebuild(x.cpu() if isinstance(x, Tensor) else x for x in arguments.leaves)
    return func(*args, **kwargs)


def _is_cheap(outline: Flat, operands: list[Tensor]) -> bool:
    given = sum(operand.numel() for operand in operands)
    return all(
        x.numel <= max(given, _MOST_FLOATS if x.geometry.dtype.is_floating_point else _MOST_INTEGERS)
        for x in outline.leaves
        if isinstance(x, Returned) and x.argument is None
    )


@functools.cache
def _only_changes_geometry(func: Any) -> bool:
    return torch.Tag.inplace_view in func.tags and "resize" not in func.name()


@functools.cache
def _takes_a_template(func: Any) -> bool:
    """Whether an operator reads no values from its first argument, as `zeros_like` and `new_ones` do not."""
    name = func.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")


@functools.cache
def _zeros(bits: int) -> np.ndarray:
    """`2**bits` bytes that take no memory, since they cannot be written. Native code that reads them cannot crash."""
    return np.frombuffer(mmap.mmap(-1, 2**bits, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
