"""How each collective moves its data, beside its transpose.

Note [Collectives in a loss_fn]. A value is either the same on all ranks of an axis, or varies along it. psum
makes the first kind and pvary the second, so they transpose to each other. A training step, though, sums
every rank's loss and gradients itself: along the batch axes, it treats every value as varying. In the step's
own backward pass (`StepBackward`), psum therefore transposes to psum, and pvary to nothing. The gradient is
then that of the sum of the losses, whether or not the loss_fn wrote pvary.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fzero import torch_private
from fzero.comm import bucketing
from fzero.comm.equality import require_equal
from fzero.comm.linear import Collective, Operand
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.sharding.layout import padded, shard_lengths


@dataclasses.dataclass
class StepBackward:
    """Tells the collectives that a step's own backward pass is running. See Note [Collectives in a loss_fn]."""

    varying: Axes = ()  # the batch axes, while it runs
    is_recorded: bool = False  # whether it is to be differentiated again


class AllGather(Collective):
    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        peers = self.agree(rank, "all_gather", tensors, free=0)
        lengths = [tuple(s[leaf.dims[0]] for s, _ in seen) for leaf, seen in zip(self.leaves, peers, strict=True)]
        self.joined = lengths
        with rank.checker.committed():
            arriving = []
            for leaf, tensor, each in zip(self.leaves, tensors, lengths, strict=True):
                front = tensor.movedim(leaf.dims[0], 0)
                rows = front.new_empty(len(each), max(each), *front.shape[1:])
                rows[rank.along(self.axes)] = padded(front, rows.shape[1:])
                arriving.append((rows, rank.transport.all_gather(rows.flatten(1), self.axes)))
            for _, pending in arriving:
                pending.wait()
        full_tensors = [
            torch.cat([row[:n].movedim(0, leaf.dims[0]) for row, n in zip(rows, each, strict=True)], leaf.dims[0])
            for leaf, (rows, _), each in zip(self.leaves, arriving, lengths, strict=True)
        ]
        rank.transport.note_gathered(full_tensors)
        return full_tensors

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        return [self.turned(ReduceScatter, leaves)]


class ReduceScatter(Collective):
    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.agree(rank, "reduce_scatter", tensors)
        with rank.checker.committed():
            arriving = []
            for leaf, tensor in zip(self.leaves, tensors, strict=True):
                front = _summable(tensor).movedim(leaf.dims[0], 0)
                pieces = front.split(list(leaf.lengths or shard_lengths(len(front), rank.grid.size(self.axes))))
                shape = (max(map(len, pieces)), *front.shape[1:])
                rows = _as_real(torch.stack([padded(piece, shape) for piece in pieces]).contiguous())
                pending = rank.transport.reduce_scatter(rows.flatten(1), self.axes)
                arriving.append((pending, front.dtype, shape, len(pieces[rank.along(self.axes)])))
            totals = [pending.wait().view(dtype).view(shape)[:n] for pending, dtype, shape, n in arriving]
        return [
            _restored(total.movedim(0, leaf.dims[0]), like)
            for leaf, total, like in zip(self.leaves, totals, tensors, strict=True)
        ]

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        return [self.turned(AllGather, leaves)]


@dataclasses.dataclass
class Psum(Collective):
    title: str = "psum"

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.agree(rank, self.title, tensors)
        return _sums(rank, tensors, self.axes)

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        varying, typed = _split(rank, self.axes)
        summed = [self.turned(Psum, leaves, axes=varying)] if varying else []
        return summed + ([self.turned(Pvary, leaves, axes=typed, checked=True)] if typed else [])


@dataclasses.dataclass
class Pvary(Collective):
    checked: bool = False  # as a transpose of psum, its input must be the same on all ranks

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.checked:
            self.agree(rank, "the transpose of psum", tensors)
            axis = self.axes[0] if len(self.axes) == 1 else self.axes
            complaints = {
                f"The gradient of the result of psum or pmean ({leaf.name}, at {self.where}) differs between "
                f"ranks. Where that result meets values that vary, pass it through fz.pvary(x, {axis!r}).": tensor
                for leaf, tensor in zip(self.leaves, tensors, strict=True)
            }
            require_equal(rank, complaints, self.axes)
        else:
            self.count(rank)
        return [tensor.clone() for tensor in tensors]

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        _, typed = _split(rank, self.axes)
        return [self.turned(Psum, leaves, axes=typed)] if typed else []


@dataclasses.dataclass
class Broadcast(Collective):
    source: int = 0

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.agree(rank, f"broadcast from {self.source}", tensors)
        with rank.checker.committed():
            copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
            arriving = [rank.transport.broadcast(copy, self.axes, self.source) for copy in copies]
            return [pending.wait() for pending in arriving]

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        return [self.turned(SumTo, leaves, source=self.source)]


@dataclasses.dataclass
class SumTo(Collective):
    """The sum on rank `source`, and zeros on the others."""

    source: int = 0

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.agree(rank, f"the transpose of broadcast from {self.source}", tensors)
        sums = _sums(rank, tensors, self.axes)
        return sums if rank.along(self.axes) == self.source else [total.zero_() for total in sums]

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        return [self.turned(Broadcast, leaves, source=self.source)]


class AllToAll(Collective):
    """Each leaf's dims are (split, concat)."""

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        peers = self.agree(rank, "all_to_all", tensors, free=1)
        me, count = rank.along(self.axes), rank.grid.size(self.axes)
        arriving = []
        with rank.checker.committed():
            for leaf, tensor, seen in zip(self.leaves, tensors, peers, strict=True):
                split = leaf.dims[0]
                cuts = [list(lengths or shard_lengths(shape[split], count)) for shape, lengths in seen]
                shapes = [(*s[:split], cut[me], *s[split + 1 :]) for (s, _), cut in zip(seen, cuts, strict=True)]
                pieces = [piece.reshape(-1) for piece in tensor.split(cuts[me], split)]
                sizes = [len(piece) for piece in pieces], [math.prod(shape) for shape in shapes]
                arriving.append((shapes, sizes[1], rank.transport.all_to_all(torch.cat(pieces), *sizes, self.axes)))
            received = [
                [flat.view(shape) for flat, shape in zip(pending.wait().split(sizes), shapes, strict=True)]
                for shapes, sizes, pending in arriving
            ]
        joins = list(zip([leaf.dims[1] for leaf in self.leaves], received, strict=True))
        self.joined = [tuple(piece.shape[dim] for piece in pieces) for dim, pieces in joins]
        return [torch.cat(pieces, dim) for dim, pieces in joins]

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        return [self.turned(AllToAll, leaves)]


@dataclasses.dataclass
class Ppermute(Collective):
    pairs: tuple[tuple[int, int], ...] = ()

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.agree(rank, f"ppermute by {sorted(self.pairs)}", tensors)
        me, peers = rank.along(self.axes), range(rank.grid.size(self.axes))
        sends, receives = [(me, p) in self.pairs for p in peers], [(p, me) in self.pairs for p in peers]
        with rank.checker.committed():
            arriving = [
                rank.transport.all_to_all(
                    t.contiguous().view(-1)[: t.numel() * any(sends)],
                    [t.numel() * yes for yes in sends],
                    [t.numel() * yes for yes in receives],
                    self.axes,
                )
                for t in tensors
            ]
            flats = [pending.wait() for pending in arriving]
        return [f.view(t.shape) if any(receives) else t.new_zeros(t.shape) for f, t in zip(flats, tensors, strict=True)]

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        return [self.turned(Ppermute, leaves, pairs=tuple((to, source) for source, to in self.pairs))]


def _split(rank: Rank, axes: Axes) -> tuple[Axes, Axes]:
    """The axes along which everything varies, and the rest: see Note [Collectives in a loss_fn]."""
    # Grad mode is on in the backward pass of a loss_fn's own torch.func.grad, and off in the step's, but for hvp.
    backward = rank.call_state(StepBackward)
    is_steps = not torch.is_grad_enabled() or (backward.is_recorded and not torch_private.in_transform())
    varying = backward.varying if is_steps else ()
    return tuple(a for a in axes if a in varying), tuple(a for a in axes if a not in varying)


def _sums(rank: Rank, tensors: Sequence[Tensor], axes: Axes) -> list[Tensor]:
    with rank.checker.committed():
        sums = [_summable(tensor).clone(memory_format=torch.contiguous_format) for tensor in tensors]
        bucketing.all_reduce(rank, dict(enumerate(map(_as_real, sums))), axes)
    return [_restored(total, like) for total, like in zip(sums, tensors, strict=True)]


def _summable(tensor: Tensor) -> Tensor:
    """Backends cannot add these dtypes."""
    return tensor.long() if tensor.dtype in (torch.bool, torch.int16) else tensor


def _restored(total: Tensor, like: Tensor) -> Tensor:
    """Booleans are counted; every other dtype is kept."""
    return (total if like.dtype == torch.bool else total.to(like.dtype)).contiguous()


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
