"""Logits that record what is done to them, and are computed a chunk at a time when a loss reduces them.

A model's own code runs on them unchanged. They follow any operation that keeps the rows apart, and refuse the rest.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import UsageError
from fzero.nn.losses.cross_entropy import Formula, mean_loss, summed_loss

# By name, without the underscores of operators and of methods that work in place.
_QUERIES = {"dim", "is_complex", "is_contiguous", "is_floating_point", "len", "ndimension", "numel", "size"}
_ATTRIBUTES = {"_base", "device", "dtype", "grad_fn", "is_cpu", "is_cuda", "is_meta", "layout", "ndim", "shape"}
_CASTS = {"bfloat16", "contiguous", "double", "float", "half", "to", "type", "type_as"}
_ELEMENTWISE = {"radd", "rdiv", "rmul", "rpow", "rsub", "rtruediv", "truediv"}  # beside those that aten tags so
_IN_PLACE_OPERATORS = {"iadd", "idiv", "imul", "ipow", "isub", "itruediv"}
_RESHAPES = {"flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"}
_SOFTMAXES = {"log_softmax", "softmax"}
_REDUCTIONS = {"amax", "amin", "argmax", "logsumexp", "mean", "sum"}


class NeedsAllLogits(UsageError):
    """A model's loss cannot be computed a chunk of rows at a time. The message is a clause that says why."""


def _unsupported(operation: str) -> NeedsAllLogits:
    return NeedsAllLogits(f"its logits go through {operation}")


class LazyLogits(Tensor):
    """A tensor that holds a `Formula` and no data."""

    formula: Formula
    has_grad_mode: bool
    is_aliased: bool

    @staticmethod
    def __new__(cls, formula: Formula) -> "LazyLogits":
        device = formula.inputs[0].device
        with torch_private.plain_operations():
            like = torch.empty(formula.shape, dtype=formula.dtype, device="meta")
            self = torch_private.tensor_without_storage(cls, like, device)
        self.formula, self.has_grad_mode, self.is_aliased = formula, torch.is_grad_enabled(), False
        return self

    def __init__(self, formula: Formula) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyLogits(shape={self.formula.shape}, dtype={self.formula.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise _unsupported(str(func))

    @classmethod
    @torch_private.uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        full_name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = full_name.strip("_")
        if name in _QUERIES or full_name in _ATTRIBUTES:
            return torch_private.without_function_modes(func)(*args, **kwargs)
        logits = next(x for x in trees.flatten((args, kwargs)).leaves if isinstance(x, LazyLogits))
        if name == "requires_grad" == full_name:
            return logits.has_grad_mode and any(x.requires_grad for x in logits.formula.inputs)
        if logits.has_grad_mode != torch.is_grad_enabled():  # the formula would have the wrong gradient
            raise _unsupported(f"{name} under torch.no_grad or in an autograd.Function")
        if name in _CASTS:
            return _cast(func, args, kwargs)
        if name in _IN_PLACE_OPERATORS or full_name == f"{name}_" or kwargs.get("inplace"):
            return _in_place(name, func, args, kwargs)
        if _is_elementwise(name) and kwargs.get("out") is None:
            return LazyLogits(_applied(name, func, args, kwargs))
        if args and args[0] is logits and (result := _by_rule(logits, name, func, args[1:], kwargs)) is not None:
            return result
        raise _unsupported(name)

    def alias(self, formula: Formula) -> "LazyLogits":
        """Logits that would be a view of these."""
        view = LazyLogits(formula)
        self.is_aliased = view.is_aliased = True
        return view


@functools.cache
def _is_elementwise(name: str) -> bool:
    operator: Any = getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else []
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in getattr(operator, each).tags for each in overloads)


def _by_rule(logits: LazyLogits, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """`func(logits, *args, **kwargs)` for an operation that is not elementwise, or None if it has no rule."""
    formula, last = logits.formula, len(logits.formula.shape) - 1
    if func in (F.cross_entropy, F.nll_loss):
        return _loss(logits, func, *args, **kwargs)
    if name == "detach":
        return logits.alias(_applied(name, func, [logits], {}))
    if name == "getitem":
        return logits.alias(_indexed(logits, args[0] if isinstance(args[0], tuple) else (args[0],)))
    if name in _RESHAPES:
        outline = func(torch.empty(formula.shape, dtype=formula.dtype, device="meta"), *args, **kwargs)
        if outline.shape[-1:] == formula.shape[-1:] and outline.dtype == formula.dtype:
            return logits.alias(_rearranged(formula, lambda x: x.reshape(*outline.shape[:-1], x.shape[-1])))
    if name == "transpose" and not kwargs and not {-1, last} & set(args):
        return logits.alias(_rearranged(formula, lambda x: x.transpose(*args)))
    if name in _SOFTMAXES | _REDUCTIONS and (args[0] if args else kwargs.get("dim")) in (-1, last):
        # A chunk has two dimensions, whatever the logits have.
        args, kwargs = ((-1, *args[1:]), kwargs) if args else ((), kwargs | {"dim": -1})
        along = _applied(name, func, (logits, *args), kwargs)
        return LazyLogits(along) if name in _SOFTMAXES else along.reduced()
    return None


def _applied(name: str, func: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Formula:
    """The formula of an operation on each row. Any other tensor among its arguments is broadcast to the rows."""
    flat = trees.flatten((args, kwargs))
    first = next(x.formula for x in flat.leaves if isinstance(x, LazyLogits))
    rows = first.rows
    operands = {place: _operand(name, x, rows) for place, x in enumerate(flat.leaves) if isinstance(x, Tensor)}
    lazy = {place for place in operands if isinstance(flat.leaves[place], LazyLogits)}
    # The new function holds no tensor: it is given them all, so that they get their gradients.
    parts = {place: (operand.fn, len(operand.inputs)) for place, operand in operands.items()}
    others = trees.Flat([None if place in operands else x for place, x in enumerate(flat.leaves)], flat.structure)

    def call(values: dict[int, Tensor]) -> Tensor:
        args, kwargs = others.rebuild(values.get(place, x) for place, x in enumerate(others.leaves))
        return func(*args, **kwargs)

    with torch.no_grad():  # a run on no rows gives the dtype and the width, and raises what the operation would
        sample = call({place: _no_rows(flat.leaves[place], operand) for place, operand in operands.items()})
    dtype = sample.dtype

    def fn(*inputs: Tensor) -> Tensor:
        remaining = iter(inputs)
        values = {place: part(*itertools.islice(remaining, count)) for place, (part, count) in parts.items()}
        for place in lazy:
            if values[place].is_floating_point():  # as autocast would widen it, which is off by now
                values[place] = values[place].to(torch.promote_types(values[place].dtype, dtype))
        return call(values)

    inputs = tuple(x for operand in operands.values() for x in operand.inputs)
    split = tuple(is_split for operand in operands.values() for is_split in operand.split)
    return Formula(fn, inputs, split, tuple(sample.shape[1:]), dtype, first.chunk_rows)


def _operand(name: str, x: Tensor, rows: tuple[int, ...]) -> Formula:
    """The formula of one argument of an operation on logits that have these `rows`."""
    if isinstance(x, LazyLogits) and x.formula.rows == rows:
        return x.formula
    own_rows = tuple(x.shape[:-1])
    if isinstance(x, LazyLogits) or torch.broadcast_shapes(own_rows, rows) != rows:
        raise _unsupported(f"{name} with a tensor that has other rows")
    is_split = math.prod(own_rows) != 1 or (x.ndim > 1 and own_rows == rows)
    x = x.expand(*rows, -1) if is_split else x.reshape(x.shape[-1:])
    return Formula(lambda x: x, (x,), (is_split,), tuple(x.shape[-1:]), x.dtype, 0)


def _no_rows(x: Tensor, operand: Formula) -> Tensor:
    """What an operation would get for its argument `x`, in a chunk of no rows."""
    if isinstance(x, LazyLogits) or operand.split[0]:
        return torch.empty(0, *operand.row_shape, dtype=operand.dtype, device=x.device)
    return operand.inputs[0]


def _in_place(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Give the logits a new formula. A view of them would keep the old one, so they must have none."""
    logits, is_known = args[0], name in _IN_PLACE_OPERATORS or _is_elementwise(name)
    if not is_known or not isinstance(logits, LazyLogits) or logits.is_aliased:
        raise _unsupported(f"{name} in place")
    logits.formula = _applied(name, lambda x, *others, **options: func(x.clone(), *others, **options), args, kwargs)
    return logits


def _cast(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A cast of the logits, or of another tensor to their dtype."""
    logits = args[0]
    args = [_no_rows(x, x.formula) if isinstance(x, LazyLogits) else x for x in args]
    sample = func(*args, **kwargs)
    if not isinstance(logits, LazyLogits) or not isinstance(sample, Tensor):
        return sample
    if sample.device != logits.device:
        raise _unsupported(f"a move to {sample.device}")
    return logits if sample is args[0] else LazyLogits(_applied("to", Tensor.to, (logits, sample.dtype), {}))


def _rearranged(formula: Formula, rearrange: Callable[[Tensor], Tensor]) -> Formula:
    """The formula of some of the rows, or of all in another shape."""
    inputs = tuple(rearrange(x) if split else x for x, split in zip(formula.inputs, formula.split, strict=True))
    return formula._replace(inputs=inputs)


def _indexed(logits: LazyLogits, index: tuple[Any, ...]) -> Formula:
    """The formula of `logits[index]`, which may pick any rows, and a slice of the classes."""
    if any(isinstance(x, LazyLogits) for x in index):
        raise _unsupported("an index that is computed from them")
    masks = [x.ndim - 1 for x in index if isinstance(x, Tensor) and x.dtype == torch.bool]
    has_ellipsis, entries = any(x is ... for x in index), [x for x in index if x is not None]
    if not entries or entries[-1] is ... or (not has_ellipsis and len(entries) + sum(masks) < logits.ndim):
        of_rows, of_classes = index, None if has_ellipsis and index[-1] is None else slice(None)
    else:
        of_rows, of_classes = (*index[:-1], slice(None)), index[-1]
    if not isinstance(of_classes, slice):
        raise _unsupported("an index of the classes that is no slice")
    formula = _rearranged(logits.formula, lambda x: x[of_rows])
    if of_classes == slice(None):
        return formula
    return _applied("getitem", lambda x: x[:, of_classes], [LazyLogits(formula)], {})


def _loss(
    logits: LazyLogits, func: Any, labels: Tensor, *, reduction: str, ignore_index: int, **options: Any
) -> Tensor:
    """`F.cross_entropy` or `F.nll_loss`, which pass all their options by name."""
    name, formula = func.__name__, logits.formula
    if unknown := [key for key in ("weight", "size_average", "reduce") if options.pop(key, None) is not None]:
        raise _unsupported(f"{name} with {unknown[0]}=")
    if logits.ndim != 2 or labels.is_floating_point():
        raise _unsupported(f"{name} with probabilities as targets, or with more than two dimensions")
    if labels.shape != formula.shape[:1]:
        raise UsageError(f"The model has logits for {formula.shape[0]} tokens, but got {labels.numel()} labels.")
    loss = functools.partial(func, **options)
    if reduction != "none":
        return {"mean": mean_loss, "sum": summed_loss}[reduction](formula, labels, ignore_index, loss)
    each = functools.partial(loss, ignore_index=ignore_index, reduction="none")
    return _applied(name, lambda x, y: each(x, y[:, 0]), (logits, labels[:, None]), {}).reduced()
