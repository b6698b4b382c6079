"""Finding the terms of scalars that have no autograd graph, by watching the torch calls that compute them."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fzero import torch_private
from fzero.training.combine.terms import LABELS, MEAN, Term, is_zero, number_from

_MOST_TERMS = 256  # so that adding up many scalars takes linear time

# By name, without the underscores of operators and of methods that work in place.
_UNCHANGED = {
    *("as_tensor", "clone", "contiguous", "cpu", "cuda", "detach", "get", "item", "tolist"),
    *("bfloat16", "double", "float", "half", "long", "to", "type", "type_as"),
    *("nan_to_num", "flatten", "reshape", "squeeze", "unsqueeze", "view"),
}
_SUMMED = {"add", "iadd", "radd", "isub", "rsub", "sub", "subtract", "neg"}
_MULTIPLIED = {"imul", "mul", "multiply", "rmul"}
_DIVIDED = {"div", "divide", "idiv", "itruediv", "true_divide", "truediv"}
_INVERTED = {"reciprocal", "rdiv", "rtruediv"}
_MASKED = {"masked_fill", "where"}
_RNNS = {"gru", "lstm", "rnn_relu", "rnn_tanh"}
_PLACE_OF_TARGET = {F.cross_entropy: 1, F.nll_loss: 1, getattr(F, "linear_cross_entropy", None): 2}


class Tracer(TorchFunctionMode):
    """Records the terms of each one-element result while it is active. It changes no result."""

    def __init__(self, *, keeps_values: bool = False) -> None:
        super().__init__()
        self._keeps_values = keeps_values
        self._known: dict[int, tuple[Any, list[Term]]] = {}  # with the scalar, so that its id stays taken
        # The count by which a tensor has been divided, as `mask / mask.sum()` has, or `1 / mask.sum()`.
        self._divisors: Any = WeakIdKeyDictionary()
        self.sequences: list[tuple[int, int]] = []  # the length and the batch size at each RNN or attention layer

    def terms_of(self, scalar: Any) -> list[Term] | None:
        """The terms of `scalar`; None for a value that no torch call made."""
        return self._known[id(scalar)][1] if id(scalar) in self._known else None

    def watching(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with this tracer active while it runs."""

        def watched(*args: Any) -> Any:
            with self:
                return fn(*args)

        return watched

    @torch_private.only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        if type(result) is float or (isinstance(result, Tensor) and (result.numel() == 1 or func is torch.stack)):
            self._note_scalar(result, func, args, kwargs or {})
        if self._keeps_values or self._known:
            self._note_tensor(result, func, args)
        return result

    @torch_private.uncompiled
    def _note_tensor(self, result: Any, func: Any, args: Any) -> None:
        """Record the sizes that a sequence layer is given, or the count by which a tensor has been divided."""
        name = getattr(func, "__name__", "").strip("_")
        if (name in _RNNS or func is F.multi_head_attention_forward) and args[0].ndim == 3:
            is_batch_first = name in _RNNS and args[-1]
            self.sequences.append((args[0].shape[is_batch_first], args[0].shape[not is_batch_first]))
        elif isinstance(result, Tensor) and (divisor := self._divisor_of(result, name, args)) is not None:
            self._divisors[result] = divisor

    def _divisor_of(self, result: Tensor, name: str, args: Any) -> Any:
        if name in _DIVIDED and result.ndim and len(args) == 2 and self._is_count(args[1]):
            return _number(args[1])
        if name in _INVERTED and self._is_count(args[0]):
            return _number(args[0])
        if self._divisors and (name in _MULTIPLIED or name in _UNCHANGED or name in _MASKED):
            if name in _UNCHANGED:
                operands = args[:1]
            elif result.ndim:
                operands = args
            else:
                return None
            return next((self._divisors[x] for x in operands if isinstance(x, Tensor) and x in self._divisors), None)
        return None

    def _is_count(self, value: Any) -> bool:
        """Whether it is a scalar that was computed from the data, and has no gradient."""
        return self.terms_of(value) is not None and _is_real(value) and not getattr(value, "requires_grad", False)

    @torch_private.uncompiled
    def _note_scalar(self, result: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = getattr(func, "__name__", "").strip("_")
        terms = self._from_scalars(result, name, args, kwargs) if args else None
        if terms is None and isinstance(result, Tensor) and not result.ndim and not result.is_complex():
            terms = self._from_reduction(result, func, name, args, kwargs)
        if terms is None:
            self._known.pop(id(result), None)
        else:
            self._known[id(result)] = result, terms[:_MOST_TERMS]

    def _from_scalars(self, result: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Term] | None:
        """The terms of a result that is linear in scalars."""
        first = self.terms_of(args[0])
        if name == "stack":
            known = [self.terms_of(item) for item in args[0]]
            if any(terms is None for terms in known):
                return None
            return [term.scaled() for terms in known for term in terms or ()]
        if first is not None and name in _UNCHANGED:
            return first
        if first is not None and name in ("sum", "mean") and not args[0].ndim:
            return first
        if first is not None and name in ("sum", "mean"):  # of a stack
            return [term.scaled(divisor=args[0].numel() if name == "mean" else 1.0) for term in first]
        if name in _SUMMED or name == "where":
            operands = [x for x in args[:3] if getattr(x, "dtype", None) != torch.bool or name != "where"]
            return [term.scaled() for operand in operands[:2] for term in self.terms_of(operand) or ()] or None
        if len(args) != 2 or kwargs.get("rounding_mode") or not all(map(_is_real, args)):
            return None
        if name in _MULTIPLIED:
            return self._multiplied(args[0], args[1], in_place=result is args[0])
        if name in _DIVIDED and first is not None and not getattr(args[1], "requires_grad", False):
            divisor = _number(args[1])
            is_counted = self.terms_of(args[1]) is not None
            return [term.scaled(divisor=divisor)._replace(is_counted=term.is_counted or is_counted) for term in first]
        return None

    def _multiplied(self, left: Any, right: Any, in_place: bool) -> list[Term] | None:
        if self.terms_of(left) is None and self.terms_of(right) is None:
            return None
        terms = []
        orders = [(left, right)] if in_place else [(left, right), (right, left)]
        for operand, other in orders:
            if isinstance(operand, Tensor) and operand in self._divisors:
                continue
            if self.terms_of(operand) and isinstance(other, Tensor) and other in self._divisors:
                divisor = self._divisors[other]
                scaled = [
                    x.scaled(divisor=divisor, factor=_number(other) * divisor) for x in self.terms_of(operand) or ()
                ]
                terms += [term._replace(is_counted=True) for term in scaled]
            elif self.terms_of(operand):
                factor = _number(other)
                if not is_zero(factor):
                    terms += [term.scaled(factor=factor) for term in self.terms_of(operand) or ()]
        return terms

    def _from_reduction(self, result: Tensor, func: Any, name: str, args: Any, kwargs: Any) -> list[Term] | None:
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if not given:
            return None
        value = _number(result) if self._keeps_values else torch.nan
        is_mean = name == "mean" or kwargs.get("reduction") == "mean"
        if is_mean and func in _PLACE_OF_TARGET and not args[_PLACE_OF_TARGET[func]].is_floating_point():
            labels = _count_labels(args[_PLACE_OF_TARGET[func]], kwargs.get("weight"), kwargs.get("ignore_index"))
            return [Term(LABELS, _number(labels), is_counted=True, value=value)]
        if name == "nanmean":
            return [Term(MEAN, _number((~given[0].isnan()).sum()), is_direct=False, is_counted=True, value=value)]
        term = Term(MEAN, float(given[0].numel()), value=value) if is_mean else Term(name, value=value)
        if name in ("mean", "sum") and given[0] in self._divisors:
            divisor = self._divisors[given[0]]
            term = term.scaled(divisor=divisor)._replace(is_counted=True, value=value * divisor)
        return [term]


def _is_real(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex() and not value.is_meta
    return isinstance(value, Real)


def _number(value: Any) -> Any:
    """The value of a scalar. Under a transform it is that of the tensor inside, or NaN if that is batched."""
    if not isinstance(value, Tensor):
        return float(value)
    inner = torch.func.debug_unwrap(value)
    if inner.numel() != 1 or inner.is_meta:
        return torch.nan
    if type(inner) is not Tensor:  # a stage 3 leaf, which this gathers
        inner = torch.func.debug_unwrap(inner.detach().clone())
    with torch_private.plain_operations():
        return number_from(inner)


def _count_labels(target: Tensor, weights: Tensor | None, ignore_index: int | None) -> Tensor:
    """What a mean cross-entropy divides by."""
    counts = target != (-100 if ignore_index is None else ignore_index)
    if weights is None:
        return counts.sum()
    return (weights.detach()[target.long().where(counts, 0)].double() * counts).sum()
