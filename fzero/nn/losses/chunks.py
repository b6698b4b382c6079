"""Running a function on a chunk of rows at a time, in forward and in every derivative.

Nothing that the function computes is saved. The backward, jvp and vmap rules are chunked functions too, so no transform
of any order holds more than one chunk's intermediate results.
"""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero.runtime.rank import current_rank
from fzero.training.params.lazy_casts import is_autocasting
from fzero.training.params.placeholder import with_values
from fzero.training.precision import MixedPrecision, at_least_fp32
from fzero.transforms.remat import FlatFunction, Tensors, restricted_to

_MOST_TERMS_IN_16_BITS = 4  # a longer sum is in float32, so that its error does not grow with the rows
# A gradient that forward computes is as large as the weight. So of many losses that wait for backward, few keep one.
_MOST_EARLY_GRADIENTS = 2
_early_gradients: "weakref.WeakSet[_EarlyGradient]" = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class Chunking:
    """A function of tensors whose rows do not interact, and how to run it in chunks."""

    fn: FlatFunction
    split: Sequence[bool]  # for each input: whether dimension 0 is the rows. Each chunk gets all of any other
    joined: Sequence[bool]  # the same for each output. Any other is a sum over the chunks
    rows: int  # in a chunk
    early: "_EarlyGradient | None" = None  # of the one output, which is a scalar
    shortcut: FlatFunction | None = None  # gives the outputs for all rows, in less time

    def outputs(self, inputs: Tensors) -> list[Tensor]:
        """The outputs for all rows, from tensors that no transform wraps."""
        inputs = with_values(inputs)
        length, totals = self.length(inputs), list[Tensor]()
        starts = range(0, max(1, length), self.rows)
        for start in starts:
            chunk = slice(start, start + self.rows)
            parts = self.fn(*(x[chunk] if is_split else x for x, is_split in zip(inputs, self.split, strict=True)))
            for place, is_joined in enumerate(self.joined):
                part = parts[place]
                if not start and is_joined:
                    totals.append(part.new_empty(length, *part.shape[1:]))
                if is_joined:
                    totals[place][chunk] = part
                elif start:
                    _add_to(totals[place], part)
                else:
                    totals.append(_first_term(part, len(starts), [*inputs, *totals]))
            del parts, part  # before the next chunk makes its own
        return totals

    def length(self, inputs: Sequence[Tensor]) -> int:
        return len(inputs[self.split.index(True)])

    def backward(self, wrt: list[int], given: list[int]) -> "Chunking":
        """From the inputs and the cotangents of the outputs at `given`, to the gradients of the inputs at `wrt`."""
        fn, count = self.fn, len(self.split)

        def pull_back(*tensors: Tensor) -> Tensors:
            restricted = restricted_to(fn, tensors[:count], wrt, given)
            outputs, pull = torch.func.vjp(restricted, *(tensors[i] for i in wrt))[:2]
            cotangents = tuple(x.to(output.dtype) for x, output in zip(tensors[count:], outputs, strict=True))
            return pull(cotangents, retain_graph=torch.is_grad_enabled())

        split = [*self.split, *(self.joined[i] for i in given)]
        return Chunking(pull_back, split, [self.split[i] for i in wrt], self.rows)

    def forward_mode(self, wrt: list[int], wanted: list[int]) -> "Chunking":
        """From the inputs and the tangents of those at `wrt`, to the tangents of the outputs at `wanted`."""
        fn, count = self.fn, len(self.split)
        jvp = torch.func.jvp if torch_private.in_transform() else _jvp_by_backward

        def push_forward(*tensors: Tensor) -> Tensors:
            primals = tuple(tensors[i].contiguous() for i in wrt)  # an expanded tensor cannot take a tangent
            return jvp(restricted_to(fn, tensors[:count], wrt, wanted), primals, tensors[count:])[1]

        split = [*self.split, *(self.split[i] for i in wrt)]
        return Chunking(push_forward, split, [self.joined[i] for i in wanted], self.rows)


def _first_term(term: Tensor, terms: int, others: Sequence[Tensor]) -> Tensor:
    """A tensor in which to add up a sum. It is `term` itself where that can be, since it may have a weight's size."""
    term, storage = torch_private.with_memory(term), torch_private.storage_number
    is_own = term.is_contiguous() and storage(term) not in map(storage, map(torch_private.with_memory, others))
    return term.to(term.dtype if terms <= _MOST_TERMS_IN_16_BITS else at_least_fp32(term.dtype), copy=not is_own)


def _add_to(total: Tensor, term: Tensor) -> None:
    """`total += term`. A CPU would first cast the whole term, so it gets a block at a time."""
    if total.is_cpu and total.dtype != term.dtype and total.ndim > 1:
        blocks = 1 + total.numel() // 2**18
        for block, more in zip(total.chunk(blocks), term.chunk(blocks), strict=True):
            block.add_(more)
    else:
        total.add_(term)


def _jvp_by_backward(f: FlatFunction, primals: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
    """`torch.func.jvp`, for use under `torch.autograd.forward_ad`, which does not nest."""
    outputs, pull = torch.func.vjp(f, *primals)[:2]
    return outputs, torch.func.vjp(pull, tuple(map(torch.zeros_like, outputs)))[1](tangents)[0]


def map_chunks(fn: Callable[..., Tensor], inputs: Sequence[Tensor], split: Sequence[bool], rows: int) -> Tensor:
    """`fn(*inputs)`, which has an entry for each row. The inputs that are `split` give it `rows` rows at a time."""
    return _Chunked.apply(Chunking(lambda *chunk: (fn(*chunk),), split, [True], rows), *inputs)[0]


def sum_chunks(fn: Callable[..., Tensor], inputs: Sequence[Tensor], split: Sequence[bool], rows: int) -> Tensor:
    """Like `map_chunks`, for a scalar that is a sum over the rows."""
    chunking = Chunking(lambda *chunk: (fn(*chunk),), split, [False], rows)
    wrt = [i for i, x in enumerate(inputs) if x.requires_grad and torch.is_grad_enabled()]
    if wrt and (scale := _early_scale(inputs, chunking.length(inputs))) is not None:
        chunking = dataclasses.replace(chunking, early=_EarlyGradient(chunking, wrt, scale))
    return _Chunked.apply(chunking, *inputs)[0]


def _early_scale(inputs: Sequence[Tensor], length: int) -> float | None:
    """The cotangent for a gradient that forward computes; None if it must wait for backward.

    In float16 it must be near the true one, which is the loss scale over the rows. Only a step tells that scale.
    """
    if all(x.dtype != torch.float16 for x in inputs):
        return 1.0
    cotangent = None if (rank := current_rank()) is None else rank.call_state(MixedPrecision).cotangent
    return None if cotangent is None else cotangent / max(1, length)


class _EarlyGradient:
    """A scalar's gradient, computed with the scalar. Backward then only scales it, and recomputes no chunk.

    If it is not at hand, as in a second backward pass, it is computed in the same way, and has the same bits.
    """

    def __init__(self, scalar: Chunking, wrt: list[int], scale: float) -> None:
        def value_and_grads(*inputs: Tensor) -> Tensors:
            (value,), pull = torch.func.vjp(restricted_to(scalar.fn, inputs, wrt, [0]), *(inputs[i] for i in wrt))[:2]
            return value, *pull((torch.full_like(value, scale),), retain_graph=False)

        self.wrt, self._scale, self._grads = wrt, scale, list[Tensor]()
        self._both = Chunking(value_and_grads, scalar.split, [False, *(scalar.split[i] for i in wrt)], scalar.rows)

    def forward(self, inputs: Tensors) -> Tensors:
        value, *self._grads = self._both.outputs(inputs)
        _early_gradients.add(self)
        return (value,)

    def backward(self, *tensors: Tensor) -> Tensors:
        grads, self._grads = self._grads or self._both.outputs(tensors[:-1])[1:], []
        _early_gradients.discard(self)
        return tuple(grad.mul_(tensors[-1] / self._scale) for grad in grads)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else contextlib.nullcontext()


class _Chunked(torch.autograd.Function):
    """`chunking.outputs(inputs)`. Each rule calls `apply` again, so that it has all the rules too."""

    @staticmethod
    @torch_private.uncompiled
    @torch_private.without_function_modes
    def forward(chunking: Chunking, *inputs: Tensor) -> Tensors:
        # torch.func refuses to run under hooks. The dtypes were chosen by the caller, and backward must use the same.
        with (
            torch_private.without_saved_tensor_hooks() as had_hooks,
            _without_autocast(inputs[0].device),
        ):
            if chunking.shortcut is not None:
                return chunking.shortcut(*inputs)
            # Hooks mean that the caller, such as a checkpoint, wants nothing kept.
            if chunking.early is not None and not had_hooks and len(_early_gradients) < _MOST_EARLY_GRADIENTS:
                return chunking.early.forward(inputs)
            return tuple(chunking.outputs(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: Tensors) -> None:
        ctx.chunking = inputs[0]
        ctx.floats = [i for i, output in enumerate(outputs) if output.is_floating_point()]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, early = ctx.saved_tensors, ctx.chunking.early
        wrt = [i for i, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        if not (given := {i: x for i, x in enumerate(cotangents) if x is not None}):
            return (None,) * (1 + len(inputs))
        backward = ctx.chunking.backward(wrt, list(given))
        if early is not None and early.wrt == wrt:
            backward = dataclasses.replace(backward, shortcut=early.backward)
        grads = dict(zip(wrt, _Chunked.apply(backward, *inputs, *given.values()), strict=True))
        return None, *(grads[i].to(x.dtype) if i in grads else None for i, x in enumerate(inputs))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {i: x for i, x in enumerate(tangents) if x is not None}
        forward_mode = ctx.chunking.forward_mode(list(given), ctx.floats)
        pushed = _Chunked.apply(forward_mode, *ctx.saved_tensors, *given.values()) if ctx.floats else ()
        by_place = dict(zip(ctx.floats, pushed, strict=True))
        return tuple(map(by_place.get, range(len(ctx.chunking.joined))))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], chunking: Chunking, *inputs: Tensor) -> Any:
        """Run as many examples together as fit in a chunk."""
        # The rows stay in dimension 0.
        dims = tuple(None if at is None else int(split) for at, split in zip(in_dims[1:], chunking.split, strict=True))
        moved = [
            x if at is None else x.movedim(at, to or 0) for x, at, to in zip(inputs, in_dims[1:], dims, strict=True)
        ]
        size = max(1, min(info.batch_size, chunking.rows // max(1, chunking.length(moved))))
        groups = zip(
            *(itertools.repeat(x) if at is None else x.split(size, at) for x, at in zip(moved, dims, strict=True)),
            strict=False,
        )
        out_dims = tuple(map(int, chunking.joined))
        mapped = Chunking(
            torch.func.vmap(chunking.fn, dims, out_dims), chunking.split, chunking.joined, chunking.rows // size
        )
        results = zip(*(_Chunked.apply(mapped, *group) for group in groups), strict=True)
        return tuple(map(torch.cat, results, out_dims)), out_dims
