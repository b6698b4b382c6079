"""How each collective moves its data, beside its transpose.

Note [Collectives in a loss_fn]. A value is either the same on all ranks of an axis, or varies along it. psum
makes the first kind and pvary the second, so they transpose to each other. A training step, though, sums
every rank's loss and gradients itself: along the batch axes, it treats every value as varying. In the step's
own backward pass (`StepBackward`), psum therefore transposes to psum, and pvary to nothing. The gradient is
then that of the sum of the losses, whether or not the loss_fn wrote pvary.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from fzero import torch_private
from fzero.comm import bucketing
from fzero.comm.equality import require_equal
from fzero.comm.linear import Collective, Operand
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.sharding.layout import Layout, layout_of, padded, shard_lengths
from fzero.sharding.specs import P


@dataclasses.dataclass
class StepBackward:
    """Tells the collectives that a step's own backward pass is running. See Note [Collectives in a loss_fn]."""

    varying: Axes = ()  # the batch axes, while it runs
    is_recorded: bool = False  # whether it is to be differentiated again


class AllGather(Collective):
    """Concatenates the ranks' tensors. Their lengths may differ, so each is padded to the longest on its way."""

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        peers = self.agree(rank, "all_gather", tensors, free=0)
        dims = [leaf.dims[0] for leaf in self.leaves]
        lengths = [tuple(shape[dim] for shape, _ in seen) for dim, seen in zip(dims, peers, strict=True)]
        self.joined = lengths
        with rank.checker.committed():
            shards, layouts = {}, {}
            for i, tensor in enumerate(tensors):
                layouts[i] = _layout_along(rank, self.axes, tensor.shape, dims[i], max(lengths[i]))
                shards[i] = padded(tensor, layouts[i].padded_shard).contiguous()
            full_tensors = bucketing.gather(rank, shards, layouts).wait()
        results = [_without_padding(full_tensors[i], dims[i], lengths[i]) for i in range(len(tensors))]
        rank.transport.note_gathered(results)
        return results

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        return [self.turned(ReduceScatter, leaves)]


class ReduceScatter(Collective):
    """Sums the ranks' tensors, and leaves each rank its shard."""

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.agree(rank, "reduce_scatter", tensors)
        count, me = rank.grid.size(self.axes), rank.along(self.axes)
        dims = [leaf.dims[0] for leaf in self.leaves]
        lengths = [
            leaf.lengths or shard_lengths(tensor.shape[dim], count)
            for leaf, tensor, dim in zip(self.leaves, tensors, dims, strict=True)
        ]
        with rank.checker.committed():
            full_tensors, layouts = {}, {}
            for i, tensor in enumerate(tensors):
                full_tensors[i] = _as_real(_with_padding(_summable(tensor), dims[i], lengths[i]))
                layouts[i] = _layout_along(rank, self.axes, full_tensors[i].shape, dims[i], max(lengths[i]))
            shards = bucketing.reduce_scatter(rank, full_tensors, layouts).wait()
        results = []
        for i, like in enumerate(tensors):
            # A copy, since small shards share a buffer, and so would share autograd's count of writes.
            total = shards[i].narrow(dims[i], 0, lengths[i][me]).clone(memory_format=torch.contiguous_format)
            results.append(_restored(torch.view_as_complex(total) if like.is_complex() else total, like))
        return results

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        return [self.turned(AllGather, leaves)]


def _layout_along(rank: Rank, axes: Axes, shape: Sequence[int], dim: int, shard_length: int) -> Layout:
    """The layout of a tensor that has `shard_length` along `dim` on each rank, and otherwise this `shape`."""
    full_shape = _resized(shape, dim, rank.grid.size(axes) * shard_length)
    return layout_of(full_shape, P(*[None] * dim, axes), rank.grid)


def _with_padding(full: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
    """`full`, with each rank's part along `dim` padded to the longest."""
    if len(set(lengths)) == 1:
        return full
    shape = _resized(full.shape, dim, max(lengths))
    return torch.cat([padded(part, shape) for part in full.split(list(lengths), dim)], dim)


def _without_padding(full: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
    """The inverse of `_with_padding`."""
    if len(set(lengths)) == 1:
        return full
    parts = zip(full.split(max(lengths), dim), lengths, strict=True)
    return torch.cat([part.narrow(dim, 0, length) for part, length in parts], dim)


def _resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


@dataclasses.dataclass
class Psum(Collective):
    """Sums the ranks' tensors, into one value that they share."""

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
    """Moves nothing. It marks a shared value as one that ranks will use differently."""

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
    """Gives every rank the tensor of rank `source`."""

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
    """Sends each rank a part of every rank's tensor. Each leaf's dims are (split, concat)."""

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        peers = self.agree(rank, "all_to_all", tensors, free=1)
        me, count = rank.along(self.axes), rank.grid.size(self.axes)
        sending: list[list[Tensor]] = [[] for _ in range(count)]
        expected: list[list[Tensor]] = [[] for _ in range(count)]
        for leaf, tensor, seen in zip(self.leaves, tensors, peers, strict=True):
            dim = leaf.dims[0]
            cuts = [list(lengths or shard_lengths(shape[dim], count)) for shape, lengths in seen]
            for peer, part in enumerate(tensor.split(cuts[me], dim)):
                sending[peer].append(part)
                their_shape, _ = seen[peer]
                expected[peer].append(tensor.new_empty(_resized(their_shape, dim, cuts[peer][me]), device="meta"))
        with rank.checker.committed():
            arrived = bucketing.all_to_all(rank, sending, expected, self.axes).wait()
        by_leaf = list(zip([leaf.dims[1] for leaf in self.leaves], zip(*arrived, strict=True), strict=True))
        self.joined = [tuple(part.shape[dim] for part in parts) for dim, parts in by_leaf]
        return [torch.cat(parts, dim) for dim, parts in by_leaf]

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list[Collective]:
        return [self.turned(AllToAll, leaves)]


@dataclasses.dataclass
class Ppermute(Collective):
    """Sends a tensor along each (source, destination) of `pairs`."""

    pairs: tuple[tuple[int, int], ...] = ()

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.agree(rank, f"ppermute by {sorted(self.pairs)}", tensors)
        me, peers = rank.along(self.axes), range(rank.grid.size(self.axes))
        sending = [tensors if (me, peer) in self.pairs else [] for peer in peers]
        expected = [tensors if (peer, me) in self.pairs else [] for peer in peers]
        with rank.checker.committed():
            arrived = bucketing.all_to_all(rank, sending, expected, self.axes).wait()
        return [part.clone() for parts in arrived for part in parts] or [x.new_zeros(x.shape) for x in tensors]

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
    """`tensor`, in a dtype that the backends can add."""
    return tensor.long() if tensor.dtype in (torch.bool, torch.int16) else tensor


def _restored(total: Tensor, like: Tensor) -> Tensor:
    """A sum, back in the dtype of `like`. Booleans stay counts."""
    return (total if like.dtype == torch.bool else total.to(like.dtype)).contiguous()


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
