"""`ShardingPropagation`, with reductions along split dimensions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero.runtime import signals
from fzero.runtime.rank import Rank
from fzero.runtime.serialization.captured import Captured
from fzero.sharding.operators import kind_of
from fzero.sharding.propagation import ShardingPropagation, ShardView
from fzero.transforms.reductions.exchange import Awaited, Exchange
from fzero.transforms.reductions.outline import ReductionOutline, outline_of
from fzero.transforms.reductions.rules import RULES
from fzero.transforms.reductions.turns import Turns

_SERIAL_ELEMENTS = 2**15  # below this, torch runs a CPU operation on the calling thread alone

# Operators that give a bool, written with a reduction.
_COMPARISONS: dict[str, Callable[..., bool]] = {
    "equal": lambda a, b: a.shape == b.shape and bool(torch.eq(a, b).all()),
    "allclose": lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()),
}


class Reducing(ShardingPropagation):
    """Runs a function on many leaves, and joins the collectives of their reductions.

    A reduction returns at once, without values. A leaf's call stops where it first uses one, and the next leaf's
    begins. So the collectives follow from how many reductions depend on one another, and not from the leaves.
    """

    def __init__(self, rank: Rank, note_operand: Callable[[Tensor], None]) -> None:
        super().__init__(note_operand)
        self.leaf = ""  # the name of the one whose call is running
        self._rank = rank
        self._exchange, self._turns = Exchange(rank, self.trace), Turns(rank)
        self._has_waited = False
        self._outlines: dict[Any, ReductionOutline | None] = {}  # leaves of one shape share theirs

    def run(self, fn: Callable[..., Any], calls: Sequence[Callable[[], None]]) -> None:
        """Make the `calls` of `fn`, one for each leaf, and finish their reductions.

        Calls that take turns would lose updates, as in `total += x.sum().item()`. So they run in order until one has
        had to wait, and the rest take turns only if `fn` has changed no Python state.
        """
        state, rest = Captured(fn), list(reversed(calls))
        try:
            while rest and not self._has_waited:
                rest.pop()()
            rest.reverse()
            if len(rest) > 1 and not self._has_changed(state):
                self._turns.run(rest, self._exchange.finish)
                if self._has_changed(state):  # for some leaves only, and so perhaps out of order
                    self._exchange.finish()
                    for variable in state.variables:
                        variable.restore()
                else:
                    rest = []
            for call in rest:
                call()
            self._exchange.finish()
        finally:
            self._exchange.abandon()

    def _has_changed(self, state: Captured) -> bool:
        """Whether the function may have changed its state on any rank."""
        has_changed = bool(state.iterators) or state.has_changed()
        return any(self._rank.checker.barrier("whether fz.tree_map's function keeps state", has_changed))

    def _wait(self) -> None:
        self._has_waited, leaf = True, self.leaf
        if self._turns.current is None:
            self._exchange.finish()
        else:
            self._turns.current.wait()
        self.leaf = leaf

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
        if torch.is_inference_mode_enabled():
            return self._operate_in_inference_mode(func, args, kwargs, given)
        for operand in given:
            if isinstance(values := values_of(operand), Awaited):
                values.wait()
        if (compare := _COMPARISONS.get(kind_of(func).name)) and any(isinstance(x, ShardView) for x in given):
            with self, torch.inference_mode(False), torch.no_grad():  # in which torch decomposes isclose again
                return compare(*args, **kwargs)
        if self._turns.current is None or (_is_light(func, given) and not signals.is_stopping()):
            return super().operate(func, args, kwargs, given)
        # Each thread that computes would get OpenMP threads and a cuBLAS workspace of its own.
        # The rank's thread is also the one that can raise Ctrl-C.
        return self._turns.current.on_ranks_thread(functools.partial(super().operate, func, args, kwargs, given))

    def _operate_in_inference_mode(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
        """There, an operator such as `reshape` arrives before it is decomposed, and no result could be filled later."""
        if not any(isinstance(x, ShardView | Awaited) for x in given):
            return super().operate(func, args, kwargs, given)
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        with torch.inference_mode(False), torch.no_grad():
            return self.operate(func, args, kwargs, given)

    def reduce(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, shard = kind_of(func).name, args[0]
        if name not in RULES or not isinstance(shard, ShardView) or torch_private.written_arguments(func, args, kwargs):
            return None
        if any(isinstance(other, Tensor) for other in args[1:]):  # the maximum of two tensors
            return None
        key = func, shard.shape, shard.dtype, shard.cuts, repr((args[1:], kwargs))
        if key not in self._outlines:
            self._outlines[key] = outline_of(self._rank, func, args, kwargs)
        if (outline := self._outlines[key]) is None:
            return None
        values = [shard.local.new_empty(outline.own_shape, dtype=dtype) for dtype in outline.dtypes]
        results = [ShardView(each, outline.shape, outline.cuts) for each in values] if any(outline.cuts) else values
        self.trace.append((outline.axes, outline.shape, shard.dtype))
        self._exchange.begin(self.leaf, outline.axes, RULES[name](outline.operand(shard.local)), values, self._wait)
        return results[0] if len(results) == 1 else tuple(results)


def values_of(leaf: Any) -> Any:
    """The tensor that holds this rank's values of `leaf`."""
    return leaf.local if isinstance(leaf, ShardView) else leaf


def _is_light(func: Any, given: list[Any]) -> bool:
    """Whether an operation costs nothing on a new thread: it is a view, or works on small CPU tensors."""
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return True
    tensors = [values_of(x) for x in given if isinstance(x, Tensor)]
    return bool(tensors) and all(x.is_cpu and x.numel() < _SERIAL_ELEMENTS for x in tensors)
