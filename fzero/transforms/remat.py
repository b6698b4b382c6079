"""Recomputing a function in backward, instead of keeping its activations.

Under plain autograd this is torch's own checkpoint. That rests on saved-tensor hooks, which torch.func
refuses, so under a transform it is an `autograd.Function`. Such a function differentiates only its inputs, so
the tensors that `f` closes over are found, and lifted to inputs.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import require_callable
from fzero.sharding.sharded import private_copy
from fzero.training.params.autocast import autocast
from fzero.training.params.compiling import eagerly
from fzero.training.remat.ambient import Ambient

Args = ParamSpec("Args")
T = TypeVar("T")
Tensors = tuple[Tensor, ...]
FlatFunction = Callable[..., Tensors]


def remat(f: Callable[Args, T]) -> Callable[Args, T]:
    """`f`, keeping only its inputs for backward, which runs it again with the same random numbers.

    Arguments that are `nn.Buffer`s, such as BatchNorm's statistics, are changed by the first run only.

    >>> torch.func.grad(fz.remat(lambda x: x.sin().sum()))(torch.zeros(2))
    tensor([1., 1.])
    """
    require_callable("remat's argument", f)

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> T:
        return _call(f, args, kwargs)

    return call


@torch_private.uncompiled  # both runs must save the same tensors, and the second may be given placeholders
def _call(f: Callable[..., T], args: Any, kwargs: Any) -> T:
    # Dual numbers are gone by the time of backward, so `f` could not be run again on them.
    if not torch_private.in_transform() and (not torch.is_grad_enabled() or torch_private.in_dual_level()):
        return f(*args, **kwargs)
    flat = _Flattened(f, args, kwargs)
    if not torch_private.in_transform():
        try:
            return checkpoint(flat.call, *flat.inputs, use_reentrant=False)
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):  # else `f` itself uses torch.func
                raise
    with eagerly():  # `_ClosureFinder` must see each operation
        return flat.through_function()


class _Flattened:
    """A call of `f`, as a function from tensors to tensors that always sees the same random numbers and buffers."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._f, self._given = f, trees.flatten((args, kwargs))
        tensors = {i: leaf for i, leaf in enumerate(self._given.leaves) if isinstance(leaf, Tensor)}
        buffers = {id(x): x for x in tensors.values() if isinstance(x, nn.Buffer) and not _is_tracked(x)}
        with torch_private.plain_operations():
            self._buffers = [(buffer, private_copy(buffer)) for buffer in buffers.values()]
        self._slots = [i for i, x in tensors.items() if id(x) not in buffers]
        self.inputs = [tensors[i] for i in self._slots]
        self._ambient = Ambient()
        self._has_run = False

    def call(self, *inputs: Tensor) -> Any:
        given = dict(zip(self._slots, inputs, strict=True))
        copies = {id(buffer): _throwaway_copy(before) for buffer, before in self._buffers if self._has_run}
        self._has_run = True
        args, kwargs = self._given.rebuild(given.get(i, copies.get(id(x), x)) for i, x in enumerate(self._given.leaves))
        return self._f(*args, **kwargs)

    def _start_over(self) -> None:
        """Undo a run that was abandoned."""
        self._ambient.rewind()
        with torch_private.plain_operations():
            if self._has_run:
                for buffer, before in self._buffers:
                    buffer.data.copy_(before)
        self._has_run = False

    def through_function(self) -> Any:
        """Run the call as a `_Remat`. If `f` closes over tensors, find them, and run it again with them as inputs."""
        try:
            return self._apply(None)
        except _ClosesOverTensor:
            pass
        self._start_over()
        with torch.no_grad(), _ClosureFinder(self.inputs, stop=False) as finder:
            self.call(*self.inputs)
        # Those that are gone by now were made inside `f`, by something that the finder cannot see.
        return self._apply([tensor for reference in finder.closed_over.values() if (tensor := reference()) is not None])

    def _apply(self, lifted: list[Tensor] | None) -> Any:
        """Run `_Remat` with the `lifted` tensors as more inputs. With None, raise if `f` closes over a tensor."""
        results: list[trees.Flat] = []
        count = len(self.inputs)

        def flat_f(*tensors: Tensor) -> Tensors:
            mode: Any = contextlib.nullcontext()
            if lifted:
                mode = _Substitute(lifted, tensors[count:])
            elif lifted is None and not results:
                mode = _ClosureFinder(tensors, stop=True)
            # Under a transform, torch runs a Function with the modes that were on turned off.
            with self._ambient.replayed() if results else contextlib.nullcontext(), autocast(), mode:
                result = trees.flatten(self.call(*tensors[:count]))
            outline = [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in result.leaves]
            results[:] = [trees.Flat(outline, result.structure)]
            return tuple(leaf for leaf in result.leaves if isinstance(leaf, Tensor))

        self._start_over()
        outputs = iter(_Remat.apply(flat_f, *self.inputs, *(lifted or ())))
        return results[0].rebuild(next(outputs) if leaf is _TENSOR else leaf for leaf in results[0].leaves)


_TENSOR = object()


def _throwaway_copy(buffer: Tensor) -> Tensor:
    """A copy of a buffer, for a recomputation to write to."""
    # A transform lets a function write only to tensors that were made under it.
    return buffer.clone() if torch_private.in_transform() else nn.Buffer(private_copy(buffer))


class _Remat(torch.autograd.Function):
    """Recomputation as an autograd function.

    Each rule is a `_Remat` again, so that derivatives of any order are right, and keep no activations.
    """

    @staticmethod
    def forward(f: FlatFunction, *inputs: Tensor) -> Tensors:
        # An output that is an input, or another output, would confuse autograd.
        seen = {id(tensor) for tensor in inputs}
        outputs = []
        for output in f(*inputs):
            outputs.append(output.clone() if id(output) in seen else output)
            seen.add(id(output))
        return tuple(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: Tensors) -> None:
        ctx.f = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.floats = _floats(outputs)
        ctx.outputs = len(outputs)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in ctx.floats))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs, f, floats = ctx.saved_tensors, ctx.f, ctx.floats
        count = len(inputs)
        wrt = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]

        def pull_back(*tensors: Tensor) -> Tensors:
            _, pull = torch.func.vjp(restricted_to(f, tensors[:count], wrt, floats), *(tensors[i] for i in wrt))[:2]
            return pull(tensors[count:], retain_graph=torch.is_grad_enabled())

        arguments = (*inputs, *(cotangents[i] for i in floats))
        grads = dict(zip(wrt, _Remat.apply(pull_back, *arguments), strict=True))
        return None, *(grads.get(i) for i in range(count))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs, f, floats = ctx.saved_tensors, ctx.f, ctx.floats
        count, wrt = len(inputs), _floats(inputs)

        def push_forward(*tensors: Tensor) -> Tensors:
            primals = tuple(tensors[i] for i in wrt)
            return torch.func.jvp(restricted_to(f, tensors[:count], wrt, floats), primals, tensors[count:])[1]

        pushed = dict(zip(floats, _Remat.apply(push_forward, *inputs, *(tangents[i] for i in wrt)), strict=True))
        return tuple(pushed.get(i) for i in range(ctx.outputs))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], f: FlatFunction, *inputs: Tensor) -> Any:
        outputs = _Remat.apply(torch.func.vmap(f, in_dims[1:], randomness=info.randomness), *inputs)
        return outputs, (0,) * len(outputs)


def _floats(tensors: Sequence[Tensor]) -> list[int]:
    return [i for i, tensor in enumerate(tensors) if tensor.is_floating_point() or tensor.is_complex()]


def restricted_to(f: FlatFunction, inputs: Tensors, wrt: list[int], wanted: list[int]) -> FlatFunction:
    """`f` from the inputs at `wrt` to the outputs at `wanted`."""

    def restricted(*primals: Tensor) -> Tensors:
        given = dict(zip(wrt, primals, strict=True))
        outputs = f(*(given.get(i, tensor) for i, tensor in enumerate(inputs)))
        return tuple(outputs[i] for i in wanted)

    return restricted


class _ClosesOverTensor(BaseException):
    """Abandons a run of `f` that uses a tensor from its closure. It is no Exception, so that `f` does not catch it."""


class _ClosureFinder(TorchFunctionMode):
    """Notes the differentiated or batched tensors that are used but neither given nor made here."""

    def __init__(self, inputs: Sequence[Tensor], stop: bool) -> None:
        super().__init__()
        self._inside = weakref.WeakValueDictionary({id(tensor): tensor for tensor in inputs})
        self._stop = stop
        self.closed_over: dict[int, weakref.ref[Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in trees.flatten((args, kwargs)).leaves:
            if isinstance(leaf, Tensor) and id(leaf) not in self._inside and _is_tracked(leaf):
                if self._stop:
                    raise _ClosesOverTensor
                self.closed_over[id(leaf)] = weakref.ref(leaf)
        result = func(*args, **(kwargs or {}))
        for leaf in trees.flatten(result).leaves:
            if isinstance(leaf, Tensor) and id(leaf) not in self.closed_over:
                self._inside[id(leaf)] = leaf
        return result


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad or torch.func.debug_unwrap(tensor, recurse=False) is not tensor


class _Substitute(TorchFunctionMode):
    """Replaces each of `originals` with its stand-in, in every torch call."""

    def __init__(self, originals: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> None:
        super().__init__()
        self._stand_ins = dict(zip(map(id, originals), stand_ins, strict=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = trees.map_leaves(lambda leaf: self._stand_ins.get(id(leaf), leaf), (args, kwargs or {}))
        return func(*args, **kwargs)
