"""The numbers that a step brings to the host, with one read: the loss, its weight and the gradient's norm."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fzero.ranks.grid import Axes
from fzero.ranks.rank import Rank
from fzero.spmd.sharded import layout_of_leaf
from fzero.training.stages import user_axes
from fzero.tree import Flat

# Copies along a user's axis are computed separately, and GPU kernels may round them differently.
_COPY_TOLERANCE = 1e-3


class Totals(NamedTuple):
    weighted_loss: float
    weight: float
    grad_norm: float


def read_totals(rank: Rank, params: Flat, grads: Mapping[int, Tensor], losses: list[tuple[Tensor, float]]) -> Totals:
    """Sum over the mesh, counting each piece and each block once, however many ranks hold a copy."""
    grid, theirs = rank.grid, user_axes(rank.grid)
    copied_along = {p: grid.others(layout_of_leaf(params.leaves[p]).axes) for p in grads}
    totals = torch.zeros(3, dtype=torch.float64, device=rank.device)
    for value, weight in losses:
        totals[0] += value.to(totals) * weight
        totals[1] += weight
    if counted := [grad for p, grad in grads.items() if rank.along(copied_along[p]) == 0 and grad.numel()]:
        totals[2] = torch.nn.utils.get_total_norm(counted).double() ** 2

    with rank.agreement.committed():
        if theirs:
            _require_alike(rank, {"The loss": totals[0].abs()}, theirs, "Finish it with fz.psum or fz.pmean.")
            for axes in grid.subsets():
                norms = {
                    f"The gradient of {params.names[p]}": grad.norm().double()
                    for p, grad in grads.items()
                    if grid.active(set(copied_along[p]) & set(theirs)) == axes
                }
                _require_alike(rank, norms, axes, "Use fz.pvary where a shared value meets a split one.")
        if rank.along(theirs):
            totals[:2] = 0
        totals = rank.transport.all_reduce(totals, grid.names).wait()
    weighted_loss, weight, squared_norm = rank.read(totals)
    return Totals(weighted_loss, weight, math.sqrt(squared_norm))


def _require_alike(rank: Rank, sizes: Mapping[str, Tensor], axes: Axes, fix: str) -> None:
    if not sizes:
        return
    mine = torch.stack(list(sizes.values()))
    high, negated_low = rank.transport.all_reduce(torch.stack([mine, -mine]), axes, "max").wait()
    apart = high + negated_low > _COPY_TOLERANCE * (high + _COPY_TOLERANCE * high.max())
    for name, differs in zip(sizes, apart, strict=True):
        rank.check_later(differs, f"{name} differs along {', '.join(axes)}, where it must be one value. {fix}")
