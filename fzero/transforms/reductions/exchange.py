"""Reductions that have begun, and the collectives that finish them all at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.comm import bucketing
from fzero.errors import UsageError
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.transforms.reductions.rules import Part, Steps

SAME_ON_EVERY_RANK = (
    "The function must do the same on every rank: no random numbers, and no value of one process's own."
)


class Awaited(Tensor):
    """The result of a reduction, before it has its values. Any use waits for them, which makes it a plain tensor."""

    wait: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in trees.flatten((args, kwargs)).leaves:
            for operand in (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,):
                if isinstance(operand, Awaited):
                    operand.wait()
        return func(*args, **(kwargs or {}))


class _Begun(NamedTuple):
    name: str  # of its leaf
    axes: Axes
    steps: Steps
    part: Part  # the next to be all-reduced
    results: Sequence[Tensor]


class Exchange:
    """Collects reductions until a value is needed. They then share an all-reduce for each kind of part."""

    def __init__(self, rank: Rank, trace: list[Any]) -> None:
        """`trace` has the operations so far, which the ranks compare before any data moves."""
        self._rank, self._trace = rank, trace
        self._compared = 0
        self._begun: list[_Begun] = []

    def begin(self, name: str, axes: Axes, steps: Steps, results: Sequence[Tensor], wait: Callable[[], None]) -> None:
        """Have `finish` fill `results`. Until then they are `Awaited`, and a use of one calls `wait`."""
        reduction: _Begun | None = _Begun(name, axes, steps, _contiguous(next(steps)), results)
        while reduction is not None and not axes:  # this rank has all the elements
            reduction = _advanced(reduction)
        if reduction is not None:
            self._begun.append(reduction)
            for result in results:
                vars(result)["wait"], result.__class__ = wait, Awaited

    def finish(self) -> None:
        """Give every reduction so far its values."""
        if not self._begun:
            return
        rank, operations = self._rank, digest(self._trace[self._compared :])
        with torch_private.plain_operations():
            rank.checker.barrier(f"fz.tree_map's reductions, after operations #{operations:x}", hint=SAME_ON_EVERY_RANK)
            self._compared = len(self._trace)
            with rank.checker.committed():
                while self._begun:
                    self._all_reduce_parts()
                    self._begun = list(filter(None, map(_advanced, self._begun)))

    def abandon(self) -> None:
        """Make the results that are still without values raise. The user's function may have kept one."""
        for reduction in self._begun:
            for result in reduction.results:
                vars(result)["wait"] = _refuse_abandoned
        self._begun = []

    def _all_reduce_parts(self) -> None:
        kinds: dict[tuple[Axes, str], dict[int, Tensor]] = {}
        for index, (_, axes, _, (operation, part), _) in enumerate(self._begun):
            kinds.setdefault((axes, operation), {})[index] = torch.view_as_real(part) if part.is_complex() else part
        self._rank.transport.name_leaves([reduction.name for reduction in self._begun].__getitem__)
        for (axes, operation), parts in kinds.items():
            bucketing.all_reduce(self._rank, parts, axes, operation)


def _advanced(reduction: _Begun) -> _Begun | None:
    """A reduction whose part has been all-reduced, with its next part; or None once it has filled its results."""
    try:
        return reduction._replace(part=_contiguous(reduction.steps.send(reduction.part[1])))
    except StopIteration as end:
        for result, values in zip(reduction.results, end.value, strict=False):
            vars(result).pop("wait", None)
            result.__class__ = Tensor
            result.data.copy_(values.reshape(result.shape))  # unseen by autograd, which may have saved the result
        return None


def _contiguous(part: Part) -> Part:
    return part[0], part[1].contiguous()


def _refuse_abandoned() -> None:
    raise UsageError("This tensor was kept from a fz.tree_map that failed before its reduction had a value.")
