"""What each microbatch returned, on its way to being joined."""

import dataclasses
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import MismatchError
from fzero.runtime.grid import Grid
from fzero.runtime.rank import Rank
from fzero.training.axes import COPY_TOLERANCE, user_axes
from fzero.training.batch.ragged import Rows
from fzero.training.batch.split import LocalBatch
from fzero.training.combine.reductions import Sum
from fzero.training.combine.terms import Term
from fzero.training.combine.tracing import Tracer
from fzero.training.loss import Loss, Weight, checked_loss
from fzero.tree import Tree


class Output(NamedTuple):
    """What one microbatch returned, or a part of that."""

    tree: Tree
    rows: int | None
    loss_weight: Weight | None = None  # of the loss whose aux this is
    is_declared: bool = False  # whether the loss_fn gave that weight


@dataclasses.dataclass
class Traced:
    """A scalar in an output, with its terms."""

    value: Any
    terms: list[Term]


def kept_copy(tree: Tree, rows: int | None, tracer: Tracer | None = None) -> Tree:
    """A copy of `tree` that holds neither the autograd graph nor a gathered weight."""

    def keep(leaf: Any) -> Any:
        if isinstance(leaf, Loss):
            value, weight, is_sum, aux = checked_loss(leaf, rows)
            value = kept_copy(value, rows, None if is_sum else tracer)
            aux = kept_copy(aux, rows, tracer)
            return Loss(Sum(value), None, aux) if is_sum else Loss(value, weight, aux)
        if isinstance(leaf, Rows):
            return Rows(kept_copy(leaf.entries, rows))
        copy = leaf.detach().clone() if isinstance(leaf, Tensor) else leaf
        is_scalar = len(getattr(leaf, "shape", ())) == 0
        terms = tracer.terms_of(leaf) if tracer is not None and is_scalar else None
        return copy if terms is None else Traced(copy, terms)

    return trees.map_leaves(keep, tree, lambda node: isinstance(node, Loss))


def without_terms(tree: Tree) -> Tree:
    """`tree` with each `Traced` replaced by its value."""
    return trees.map_leaves(lambda x: x.value if isinstance(x, Traced) else x, tree, lambda x: isinstance(x, Traced))


def for_sending(rank: Rank, outputs: list[Output]) -> list[Output]:
    """The outputs with their tensors on the host, ready to be sent to other ranks."""
    return _map_tensors(rank.transport.to_host, outputs)


def start_copy_to_host(outputs: list[Output]) -> list[Output]:
    """Start copying the outputs to the host, without waiting for a GPU. Use them only after the rank's next read."""
    return _map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor, outputs)


def _map_tensors(fn: Any, tree: Tree) -> Tree:
    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, Rows):
            return Rows(_map_tensors(fn, leaf.entries))
        return fn(leaf) if isinstance(leaf, Tensor) else leaf

    return trees.map_leaves(mapped, tree)


def in_batch_order(grid: Grid, local_batch: LocalBatch, everyone: list[list[Output]]) -> list[Output]:
    """All ranks' outputs as one list. Ranks along the user's axes must repeat one another, and count once."""
    groups = grid.groups(user_axes(grid))
    for first, *others in groups:
        for other in others:
            ours, theirs = (trees.flatten(without_terms(everyone[rank])) for rank in (first, other))
            if ours.paths != theirs.paths or not all(map(_alike, ours.leaves, theirs.leaves)):
                raise MismatchError(
                    f"The result or aux on rank {other} differs from rank {first}'s, which has the same part of the "
                    f"batch. Join it along {', '.join(user_axes(grid))} first, with fz.psum or fz.all_gather."
                )
    return local_batch.in_order([everyone[group[0]] for group in groups])


def _alike(a: Any, b: Any) -> bool:
    if not all(isinstance(x, Tensor | Number) for x in (a, b)):
        return True
    a, b = (torch.as_tensor(x).to(torch.complex128) for x in (a, b))
    return a.shape == b.shape and bool((a - b).nan_to_num().norm() <= COPY_TOLERANCE * a.nan_to_num().norm())


def as_numbers(tree: Tree) -> Tree:
    """`tree` with each 0-dim tensor as a Python number."""
    return trees.map_leaves(lambda x: x.item() if isinstance(x, Tensor) and x.ndim == 0 else x, tree)
