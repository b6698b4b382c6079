"""Adding up the microbatches' gradients in the order of the batch, whichever ranks made them.

Each element of a gradient has one owner among all the ranks that share the batch. The ranks take the microbatches in
turn, so in each round an owner is sent the next few terms of its sum. It adds them one at a time, starting from zero.
A rank with no gradient sends zeros, which change no bit of such a sum.

A gradient is sent as soon as backward has made it. Another rank may then be made to send its own too early: if it
took another branch, or if a reentrant checkpoint adds to that gradient later. The step notices, runs again, and from
then on `holds` each round's gradients until every rank has finished that round.
"""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from fzero import torch_private
from fzero.comm import bucketing
from fzero.comm.transfers import group_small
from fzero.runtime.backend.transport import Pending
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.sharding.layout import layout_of, padded
from fzero.sharding.offload import Shard, loaded, move_to, prefetch
from fzero.sharding.specs import P
from fzero.training.collectives.zeropp import ZeroPlusPlus
from fzero.training.config import Config
from fzero.training.grads.sums import Gradients, InFlight, Tensors


class OrderedGradients(Gradients):
    """The gradients of a bitwise step. An all-to-all takes the place of the reduce-scatter."""

    def __init__(
        self, rank: Rank, zeropp: ZeroPlusPlus, trainable: Iterable[int], config: Config, *, holds: bool
    ) -> None:
        super().__init__(rank, zeropp, trainable, config)
        self._needs_reducing = True  # a lone rank adds in the same way
        self.has_replicas = False  # they are owners like any other rank
        # A layer's gradients come one at a time, so even at stage 3 a few must be in flight at once.
        self.spare_bytes = self.spare_bytes or bucketing.BUCKET_BYTES // 4
        self._holds = holds
        self._sums: dict[int, Shard] = {}  # of the elements that this rank owns, as vectors
        self._sent: set[int] = set()  # in this round

    def begin_round(self, microbatch: int) -> None:
        super().begin_round(microbatch)
        if self._holds and microbatch > 0:
            with self._rank.checker.committed(), torch_private.plain_operations():
                self._reduce_in_buckets(self.dtypes)
        self._sent.clear()

    def accumulate(self, grads: Tensors, factor: Tensor | None) -> None:
        self.is_out_of_order |= not self._sent.isdisjoint(grads)
        super().accumulate(grads, factor)

    def start_reduce(self, positions: Collection[int], *, is_last: bool = False) -> Pending[Tensors]:
        """Send each owner its elements of these gradients."""
        while self._is_crowded(self.spare_bytes):
            self._wait_for_oldest()
        self.reductions.update(positions)
        self._sent.update(positions)
        prefetch(self._rank, (self._sums[position] for position in positions if position in self._sums))
        rows = {position: self._row_for_each_owner(position) for position in positions}
        arriving = []
        for pack in group_small(((p, x.dtype, x.nbytes) for p, x in rows.items()), bucketing.PACK_BELOW_BYTES):
            buffer = torch.cat([rows[p] for p in pack], dim=1) if len(pack) > 1 else rows[pack[0]].contiguous()
            arriving.append((pack, self._rank.transport.carrying(pack).exchange(buffer, self._axes)))

        def add_up() -> Tensors:
            for pack, pending in arriving:
                self._add(pack, *pending.wait())
            return {}

        self._in_flight.append(InFlight(Pending(add_up), sum(matrix.nbytes for matrix in rows.values())))
        return Pending(self._add_all)  # whoever waits for these terms must add the earlier ones first

    def _add_all(self) -> Tensors:
        self._wait_for_all()
        return {}

    def _add(self, pack: list[int], first: Tensor, *others: Tensor) -> None:
        """Add terms, which hold these leaves end to end, to the sums."""
        if self._sums.keys().isdisjoint(pack):
            total = first + 0.0  # which makes -0 into 0, as any sum from zero does
        else:
            sums = [self._take_sum(position) for position in pack]
            total = (torch.cat(sums) if len(sums) > 1 else sums[0]).add_(first)
        for term in others:
            total.add_(term)
        for position, own in zip(pack, total.split_with_sizes(list(map(self._length, pack))), strict=True):
            self._sums[position] = move_to(self._rank, own, self._location)

    def finish(self, unreduced: Iterable[int]) -> dict[int, Shard]:
        self._reduce_in_buckets(unreduced)
        self._wait_for_all()
        rank, shards = self._rank, {}
        sizes = {p: self._table[p].layout.row_length * dtype.itemsize for p, dtype in self.dtypes.items()}
        for bucket in bucketing.buckets(sizes):
            rows = {position: self._take_sum(position) for position in bucket}
            # Ranks that hold copies of a shard have each added up a part of it.
            parts = {p: axes for p in bucket if (axes := self._copy_axes(p))}
            layouts = {
                p: layout_of([rank.grid.size(axes) * len(rows[p])], P(axes), rank.grid) for p, axes in parts.items()
            }
            rows |= bucketing.gather(rank, {position: rows[position] for position in parts}, layouts).wait()
            for position, row in rows.items():
                layout = self._table[position].layout
                shards[position] = move_to(
                    rank, layout.row_to_shard(row[: layout.row_length], rank.index), self._location
                )
        return shards

    def _copy_axes(self, position: int) -> Axes:
        """The batch axes along which ranks have the same shard of a leaf."""
        return tuple(axis for axis in self._axes if axis not in self._table[position].layout.axes)

    def _length(self, position: int) -> int:
        """How many of a leaf's elements each rank owns, with padding."""
        return -(-self._table[position].layout.row_length // self._rank.grid.size(self._copy_axes(position)))

    def _take_sum(self, position: int) -> Tensor:
        if position in self._sums:
            return loaded(self._sums.pop(position))
        return self._zeros(position, (self._length(position),))

    def _row_for_each_owner(self, position: int) -> Tensor:
        """This rank's full gradient of a leaf, or zeros, as a matrix with a row for each rank along the batch axes."""
        layout, copy_axes = self._table[position].layout, self._copy_axes(position)
        rows = layout.full_to_rows(self._take_full(position))
        if not copy_axes:
            return rows
        copies, length = self._rank.grid.size(copy_axes), self._length(position)
        parts = padded(rows, (layout.ranks, copies * length)).reshape(layout.ranks, copies, length)
        return (parts.transpose(0, 1) if copy_axes[0] == self._axes[0] else parts).flatten(0, 1)
