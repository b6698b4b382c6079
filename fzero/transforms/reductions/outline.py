"""What follows from a reduction's arguments and its operand's layout, without any values."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.sharding.operators import dims_acted_along, kind_of
from fzero.sharding.propagation import Cuts, ShardView, reshaped
from fzero.transforms.reductions.rules import Reducible


class ReductionOutline(NamedTuple):
    """The results of a reduction along a split dimension, and how to get them."""

    shape: list[int]
    own_shape: list[int]  # of this rank's shards
    cuts: Cuts
    dtypes: list[torch.dtype]  # one for each result
    axes: Axes  # along which ranks hold the other elements
    operand: Callable[[Tensor], Reducible]  # from this rank's shard


def outline_of(rank: Rank, func: Any, args: Any, kwargs: dict[str, Any]) -> ReductionOutline | None:
    """The outline of a reduction of `args[0]`, or None if it reduces no dimension that is split."""
    name, shard = kind_of(func).name, args[0]
    arguments = torch_private.named_arguments(func, args, kwargs)
    del arguments["self"]
    if name in ("any", "all") and arguments.get("dim") == []:  # for the others, that means all dimensions
        return None
    dtypes = _dtypes_of_results(func, shard, args[1:], kwargs)
    dims = sorted(dims_acted_along(name, shard, arguments))
    if not any(shard.cuts[dim] for dim in dims):
        return None

    kept = [dim for dim in range(shard.ndim) if dim not in dims or arguments.get("keepdim")]
    shape, own_shape = ([1 if dim in dims else x.shape[dim] for dim in kept] for x in (shard, shard.local))
    cuts = tuple(() if dim in dims else shard.cuts[dim] for dim in kept)

    flattens = name in ("argmax", "argmin") and len(dims) > 1  # their index is then into the flattened tensor
    if flattens:
        shard, dims = reshaped(shard, torch.empty(shard.numel(), dtype=shard.dtype, device="meta"), name), [0]
    elements = math.prod(shard.shape[dim] for dim in dims)
    reduced_cuts = tuple(cut for dim in dims for cut in shard.cuts[dim])
    axes = rank.grid.active(axis for cut in reduced_cuts for axis in cut.axes)
    place, ranks, cast = rank.along(axes), rank.grid.size(axes), arguments.get("dtype")

    def operand(local: Tensor) -> Reducible:
        local = local.flatten() if flattens else local
        return Reducible(
            local if cast is None else local.to(cast), dims, arguments, elements, reduced_cuts, place, ranks
        )

    return ReductionOutline(shape, own_shape, cuts, dtypes, axes, operand)


def _dtypes_of_results(func: Any, shard: ShardView, args: Any, kwargs: dict[str, Any]) -> list[torch.dtype]:
    """Run the reduction on a tiny tensor, which also raises torch's own errors for bad arguments."""
    tiny = torch.ones([min(length, 2) for length in shard.shape], dtype=shard.dtype, device="cpu")
    with warnings.catch_warnings(action="ignore"):
        return [result.dtype for result in trees.flatten(func(tiny, *args, **kwargs)).leaves]
