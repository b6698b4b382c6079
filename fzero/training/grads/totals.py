"""The numbers that a step brings to the host, with one read: the loss, its weight and the gradient's norm."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import fzero.kernels.norms as kernel
from fzero.comm import bucketing
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Shard, loaded
from fzero.sharding.sharded import layout_of_leaf
from fzero.training.axes import COPY_TOLERANCE, user_axes
from fzero.training.loss import Weight
from fzero.tree import Flat


class Totals(NamedTuple):
    """A step's sums over all microbatches and ranks."""

    weighted_loss: float
    weight: float
    reached: bool  # whether any microbatch's loss had a graph
    norms: dict[int, float]  # of each leaf's gradient
    extra: list[float]

    @property
    def grad_norm(self) -> float:
        return math.sqrt(sum(norm * norm for norm in self.norms.values()))


class MicrobatchLoss(NamedTuple):
    """One microbatch's detached loss, and its weight."""

    value: Tensor
    weight: Weight
    has_graph: bool
    place: int = 0  # in the global batch, for a bitwise step


def read_totals(
    rank: Rank,
    params: Flat,
    grads: Mapping[int, Shard],
    losses: Sequence[MicrobatchLoss] = (),
    buffers: Mapping[int, Tensor] = {},
    extra: Sequence[Weight] = (),
) -> Totals:
    """Sum the losses and the gradients' squared norms over the mesh, and read the totals to the host.

    Each microbatch and each shard counts once, however many ranks hold a copy. The `extra` numbers are summed like the
    loss, and come along with the same read.
    """
    grid = rank.grid
    copy_axes = user_axes(grid)
    others = functools.cache(grid.others)
    is_first = functools.cache(lambda axes: rank.along(axes) == 0)
    copied_along = {p: others(layout_of_leaf(params.leaves[p]).axes) for p in (*grads, *buffers)}
    # The weighted loss, the weight, the number of losses with a graph, and then `extra`.
    sums = as_vector(rank, [0.0, 0.0, 0.0, *extra])
    for loss in losses:
        add_loss(sums[:3], loss)
    nothing = torch.empty(0, dtype=torch.float32, device=rank.device)
    counted = bucketing.streamed(
        rank, {p: [grad if is_first(copied_along[p]) else nothing] for p, grad in grads.items()}
    )
    squares = [kernel.squared_norms([grad for (grad,) in group.values()]) for group in counted]

    with rank.checker.committed():
        if copy_axes:
            _require_alike(rank, {"The loss": sums[0].abs()}, copy_axes, "Finish it with fz.psum or fz.pmean.")
            for subject, shards, fix in (
                ("The gradient of", grads, "Use fz.pvary where a shared value meets a split one."),
                ("The buffer", buffers, "Name the axis in its spec, or join its new value with fz.pmean."),
            ):
                for axes in grid.subsets():
                    norms = {
                        f"{subject} {params.names[p]}": loaded(shard)
                        .to(torch.complex128 if shard.dtype.is_complex else sums.dtype)
                        .norm()
                        for p, shard in shards.items()
                        if grid.active(set(copied_along[p]) & set(copy_axes)) == axes
                    }
                    _require_alike(rank, norms, axes, fix)
        if rank.along(copy_axes):
            sums.zero_()
        totals = rank.transport.all_reduce(torch.cat([sums, *squares]), grid.names).wait()
    weighted_loss, weight, graphs, *rest = rank.read(totals)
    norms_by_leaf = dict(zip(grads, map(math.sqrt, rest[len(extra) :]), strict=True))
    return Totals(weighted_loss, weight, graphs > 0, norms_by_leaf, rest[: len(extra)])


def as_vector(rank: Rank, numbers: Sequence[Weight]) -> Tensor:
    """Floats and 0-dim tensors as one float64 vector on the device, without waiting for it."""
    on_host = [0.0 if isinstance(number, Tensor) else number for number in numbers]
    vector = torch.tensor(on_host, dtype=torch.float64, device="cpu").to(rank.device, non_blocking=True)
    for index, number in enumerate(numbers):
        if isinstance(number, Tensor):
            vector[index] = number
    return vector


def add_loss(sums: Tensor, loss: MicrobatchLoss) -> None:
    """Add a microbatch to three sums: of the weighted losses, of the weights, and of the losses with a graph."""
    value, counts = loss.value.to(sums), loss.weight != 0
    sums[0] += (value.where(counts, 0) if isinstance(counts, Tensor) else value) * loss.weight
    sums[1] += loss.weight
    sums[2] += counts & loss.has_graph


def _require_alike(rank: Rank, sizes: Mapping[str, Tensor], axes: Axes, fix: str) -> None:
    """Raise at the next read if any of these scalars differs along `axes` by more than rounding."""
    if not sizes:
        return
    mine = torch.stack(list(sizes.values()))
    high, negated_low = rank.transport.all_reduce(torch.stack([mine, -mine]), axes, "max").wait()
    apart = high + negated_low > COPY_TOLERANCE * (high + COPY_TOLERANCE * high.max())
    for name, differs in zip(sizes, apart, strict=True):
        rank.check_later(differs, f"{name} differs along {', '.join(axes)}, where it must be one value. {fix}")
