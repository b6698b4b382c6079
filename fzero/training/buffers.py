"""Buffers, such as BatchNorm's statistics: a step hands out copies, reads them back, and averages them."""

import torch
from torch import Tensor, nn

from fzero.errors import refuse
from fzero.ranks.rank import Rank
from fzero.spmd import moves
from fzero.spmd.placement import block_from
from fzero.training.loss import Weight
from fzero.training.stages import batch_axes
from fzero.training.weights import Weights


class Buffers:
    def __init__(self, rank: Rank, weights: Weights, positions: list[int]) -> None:
        self._rank, self._weights = rank, weights
        self._initial = self._kept = {position: weights.copies[position] for position in positions}
        self._counted: Tensor | None = None  # whether any piece has

    def hand_out(self) -> None:
        self._weights.copies.update({p: nn.Buffer(kept.detach().clone()) for p, kept in self._kept.items()})

    def read_back(self, weight: Weight) -> None:
        """Called after forward, so that what a recomputation does to them in backward is dropped."""
        if not self._kept:
            return
        new = {position: self._weights.copies[position] for position in self._kept}
        refuse(
            "The loss_fn changed the shape of these buffers",
            [self._weights.name(p) for p, old in self._kept.items() if getattr(new[p], "shape", None) != old.shape],
            "Give each its final shape first, for example by running the module once before fz.functional.",
        )
        counts = weight != 0 if isinstance(weight, Tensor) else torch.full((), weight != 0, device=self._rank.device)
        self._kept = {p: new[p].detach().to(old).where(counts, old) for p, old in self._kept.items()}
        self._counted = counts if self._counted is None else self._counted | counts

    def average(self) -> dict[int, Tensor]:
        """This rank's block of each buffer's mean over the ranks that had a piece which counted."""
        if not self._initial:
            return {}
        rank = self._rank
        counted = torch.full((), False, device=rank.device) if self._counted is None else self._counted
        sums = {p: _summand(new, self._initial[p], counted) for p, new in self._kept.items()}
        ranks = counted.long()
        moves.all_reduce(rank, dict([*sums.items(), (None, ranks)]), batch_axes(rank.grid))
        return {
            position: block_from(rank, _mean(sums[position], old, ranks), self._weights.layouts[position])
            for position, old in self._initial.items()
        }


def _summand(new: Tensor, old: Tensor, counted: Tensor) -> Tensor:
    new = new.clone(memory_format=torch.contiguous_format)
    new = torch.view_as_real(new) if new.is_complex() else new
    if not new.is_floating_point():
        return (new.long() - old.long()).contiguous()
    return new.double().where(counted, 0)


def _mean(total: Tensor, old: Tensor, ranks: Tensor) -> Tensor:
    if old.is_complex():
        return torch.view_as_complex(_mean(total, torch.view_as_real(old), ranks))
    if not old.is_floating_point():
        return (old.long() + (total + ranks // 2) // ranks.clamp(min=1)).to(old.dtype)
    # A buffer that no rank changed must not drift by the rounding of its mean.
    mean, before = total / ranks, old.double()
    unchanged = (ranks == 0) | ((mean - before).abs() <= before.abs().nan_to_num(posinf=0) * ranks * 2.0**-52)
    return torch.where(unchanged, before, mean).to(old.dtype)
