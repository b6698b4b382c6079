"""The numbers that a step brings to the host, with one read: the loss, its weight and the gradient's norm."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import fzero.kernels.norms as kernel
from fzero.ranks.grid import Axes
from fzero.ranks.rank import Rank
from fzero.spmd import moves
from fzero.spmd.homes import Block, loaded
from fzero.spmd.sharded import layout_of_leaf
from fzero.training.loss import Weight
from fzero.training.stages import COPY_TOLERANCE, user_axes
from fzero.tree import Flat


class Totals(NamedTuple):
    weighted_loss: float
    weight: float
    reached: bool  # whether any piece's loss had a graph
    norms: dict[int, float]  # of each leaf's gradient

    @property
    def grad_norm(self) -> float:
        return math.sqrt(sum(norm * norm for norm in self.norms.values()))


class PieceLoss(NamedTuple):
    value: Tensor
    weight: Weight
    has_graph: bool


def read_totals(
    rank: Rank,
    params: Flat,
    grads: Mapping[int, Block],
    losses: Sequence[PieceLoss] = (),
    buffers: Mapping[int, Tensor] = {},
) -> Totals:
    """Sum over the mesh, counting each piece and each block once, however many ranks hold a copy."""
    grid, theirs = rank.grid, user_axes(rank.grid)
    others = functools.cache(grid.others)
    is_first = functools.cache(lambda axes: rank.along(axes) == 0)
    copied_along = {p: others(layout_of_leaf(params.leaves[p]).axes) for p in (*grads, *buffers)}
    sums = torch.zeros(3, dtype=torch.float64, device=rank.device)
    for value, weight, has_graph in losses:
        counts = weight != 0
        sums[0] += (value.to(sums).where(counts, 0) if isinstance(counts, Tensor) else value.to(sums)) * weight
        sums[1] += weight
        sums[2] += counts & has_graph
    nothing = torch.empty(0, dtype=torch.float32, device=rank.device)
    counted = moves.streamed(rank, {p: [grad if is_first(copied_along[p]) else nothing] for p, grad in grads.items()})
    squares = [kernel.squared_norms([grad for (grad,) in group.values()]) for group in counted]

    with rank.agreement.committed():
        if theirs:
            _require_alike(rank, {"The loss": sums[0].abs()}, theirs, "Finish it with fz.psum or fz.pmean.")
            for subject, blocks, fix in (
                ("The gradient of", grads, "Use fz.pvary where a shared value meets a split one."),
                ("The buffer", buffers, "Name the axis in its spec, or join its new value with fz.pmean."),
            ):
                for axes in grid.subsets():
                    norms = {
                        f"{subject} {params.names[p]}": loaded(block)
                        .to(torch.complex128 if block.dtype.is_complex else sums.dtype)
                        .norm()
                        for p, block in blocks.items()
                        if grid.active(set(copied_along[p]) & set(theirs)) == axes
                    }
                    _require_alike(rank, norms, axes, fix)
        if rank.along(theirs):
            sums.zero_()
        totals = rank.transport.all_reduce(torch.cat([sums, *squares]), grid.names).wait()
    weighted_loss, weight, graphs, *squared = rank.read(totals)
    return Totals(weighted_loss, weight, graphs > 0, dict(zip(grads, map(math.sqrt, squared), strict=True)))


def _require_alike(rank: Rank, sizes: Mapping[str, Tensor], axes: Axes, fix: str) -> None:
    if not sizes:
        return
    mine = torch.stack(list(sizes.values()))
    high, negated_low = rank.transport.all_reduce(torch.stack([mine, -mine]), axes, "max").wait()
    apart = high + negated_low > COPY_TOLERANCE * (high + COPY_TOLERANCE * high.max())
    for name, differs in zip(sizes, apart, strict=True):
        rank.check_later(differs, f"{name} differs along {', '.join(axes)}, where it must be one value. {fix}")
