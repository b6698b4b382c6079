"""Launching the collectives for a set of leaves: plainly, or with ZeRO++'s two hops (hpZ) and quantisation.

Without those options, each method only calls its namesake in comm/bucketing.py.

Note [Hops]. With hpZ a leaf that is split along both batch axes crosses each in a hop of its own. Weights go along
`replica` first, and what arrives is kept for the step, so a later gather stays inside the host. Gradients go along
`data` first, so only their sums leave it. Ranks must launch collectives in one order. All of them wait for a gather at
the same point, so its second hop starts then. They do not for a reduction, so its first hop ends before it returns.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

import fzero.kernels.quantize as codec
from fzero.comm import bucketing
from fzero.runtime.backend.transport import Pending
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.sharding.layout import Layout, layout_of, padded
from fzero.sharding.offload import loaded, loaded_row, prefetch
from fzero.sharding.sharded import Sharded, stored
from fzero.sharding.specs import P
from fzero.training.axes import REPLICA_AXIS, STATE_AXIS
from fzero.training.params.table import ParamTable
from fzero.training.precision import at_least_fp32
from fzero.training.stacked import transfers
from fzero.training.stacked.layers import OwnedLayout, index_in_shard, leaf_and_layer

Tensors = Mapping[int, Tensor]

INTER_NODE, INTRA_NODE = (REPLICA_AXIS,), (STATE_AXIS,)


class ZeroPlusPlus:
    """Moves the weights and gradients of one step. The ranks must have agreed on each call."""

    def __init__(self, rank: Rank, table: ParamTable, leaves: Mapping[int, Sharded]) -> None:
        self._rank, self.table, self.leaves = rank, table, leaves
        self._secondary: dict[int, Pending[dict[int, Tensor]]] = {}  # hpZ's copy of a leaf, sharded within the host
        self._cast_shards: dict[int, Tensor] = {}  # see `Param.keeps_cast_shard`
        self.has_offloaded = any(param.storage.location is not None for param in table.values())
        self._is_plain = not any(param.two_hops or param.weight_bits or param.grad_bits for param in table.values())

    def all_gather(self, positions: Collection[int], *, again: bool) -> Pending[dict[int, Tensor]]:
        """Start gathering each leaf's full tensor. `again` says that this step may well ask for them once more."""
        if owned := self._owned(positions):
            sent = transfers.broadcast(self._rank, self.table, {p: self._to_send(p) for p in owned})
            return _both(sent, self.all_gather([p for p in positions if p not in owned], again=again))
        if self._is_plain:
            return self._gather_plain(positions)

        two_hops = [p for p in positions if self.table[p].two_hops]
        one_hop = [p for p in positions if self.table[p].weight_bits and not self.table[p].two_hops]
        rows = {p: self._encoded(p) for p in (*two_hops, *one_hop) if p not in self._secondary}
        plain = self._gather_plain([p for p in positions if not (self.table[p].two_hops or self.table[p].weight_bits)])
        direct = self._gather_rows({p: rows.pop(p) for p in one_hop}, {p: self.table[p].layout.axes for p in one_hop})
        first_hop = self._gather_rows(rows, dict.fromkeys(rows, INTER_NODE))
        secondary = {p: self._secondary.get(p, first_hop) for p in two_hops}
        if again:
            self._secondary.update(secondary)

        def start_second_hop() -> Pending[dict[int, Tensor]]:
            in_host = {p: pending.wait()[p] for p, pending in secondary.items()}
            return self._gather_rows(in_host, dict.fromkeys(two_hops, INTRA_NODE))

        second_hop = Pending(start_second_hop)
        if not rows:  # nothing crosses hosts, so there is nothing to wait for
            second_hop.wait()

        def unpack() -> dict[int, Tensor]:
            arrived = second_hop.wait().wait() | direct.wait()
            full_tensors = {p: self._decoded(p, arrived.pop(p)) for p in (*two_hops, *one_hop)}
            self._rank.transport.note_gathered(full_tensors.values())
            return full_tensors | plain.wait()

        return Pending(unpack)

    def load_offloaded(self, positions: Collection[int]) -> None:
        """Start bringing offloaded shards to the device, for a gather that is to come."""
        away = [p for p in positions if p not in self._secondary and p not in self._cast_shards]
        prefetch(self._rank, (stored(self.leaves[position]) for position in away if position in self.leaves))

    def free_secondary(self) -> None:
        """Free hpZ's copies and the cast shards, once no rank will gather again."""
        self._secondary.clear()
        self._cast_shards.clear()

    def reduce_scatter(self, full_tensors: Tensors) -> Pending[dict[int, Tensor]]:
        """Start summing gradients over the ranks. The result is this rank's shard of each sum."""
        rank = self._rank
        if owned := self._owned(full_tensors):
            sent = transfers.reduce(rank, self.table, {p: full_tensors[p] for p in owned})
            return _both(sent, self.reduce_scatter({p: full for p, full in full_tensors.items() if p not in owned}))
        layouts = {p: self.table[p].layout for p in full_tensors}
        if self._is_plain:
            return bucketing.reduce_scatter(rank, full_tensors, layouts)

        two_hops = [p for p in full_tensors if self.table[p].two_hops]
        one_hop = [p for p in full_tensors if self.table[p].grad_bits and not self.table[p].two_hops]
        rows = {p: layouts[p].full_to_rows(full_tensors[p]) for p in one_hop}
        in_host = self._sum_rows(
            {p: self._by_local_rank(p, full_tensors[p]) for p in two_hops}, dict.fromkeys(two_hops, INTRA_NODE)
        ).wait()
        rows |= {p: sums.view(rank.grid.size(INTER_NODE), layouts[p].row_length) for p, sums in in_host.items()}
        summed = self._sum_rows(rows, {p: INTER_NODE if p in in_host else layouts[p].axes for p in rows})
        plain = bucketing.reduce_scatter(rank, {p: full for p, full in full_tensors.items() if p not in rows}, layouts)
        dtypes = {position: full_tensors[position].dtype for position in rows}

        def unpack() -> dict[int, Tensor]:
            shards = {p: layouts[p].row_to_shard(row.to(dtypes[p]), rank.index) for p, row in summed.wait().items()}
            return shards | plain.wait()

        return Pending(unpack)

    def all_reduce(self, tensors: Tensors, axes: Axes) -> Pending[Tensors]:
        """Start summing contiguous gradients in place. A quantised one is reduce-scattered, and then gathered."""
        count = self._rank.grid.size(axes)
        bits = {p: width for p in tensors if count > 1 and (width := self.table[p].grad_bits)}
        if not bits:
            return bucketing.start_all_reduce(self._rank, tensors, axes)

        lengths = {p: -(-tensors[p].numel() // count) for p in bits}
        along = dict.fromkeys(bits, axes)
        rows = {p: padded(tensors[p].view(-1), [count * n]).view(count, n) for p, n in lengths.items()}
        sums = self._sum_rows(rows, along).wait()
        coded = self._gather_rows({p: codec.encode(sums[p][None], bits[p])[0] for p in bits}, along)
        plain = bucketing.start_all_reduce(self._rank, {p: x for p, x in tensors.items() if p not in bits}, axes)

        def unpack() -> Tensors:
            for p, data in coded.wait().items():
                values = codec.decode(data.view(count, len(data) // count), lengths[p], bits[p], tensors[p].dtype)
                tensors[p].view(-1).copy_(values.view(-1)[: tensors[p].numel()])
            plain.wait()
            return tensors

        return Pending(unpack)

    def _owned(self, positions: Collection[int]) -> list[int]:
        """The layers of stacked leaves that one rank has in full."""
        return [p for p in positions if p not in self.leaves and isinstance(self.table[p].layout, OwnedLayout)]

    def _stored(self, position: int) -> Any:
        """This rank's shard of a leaf, or of a stacked leaf's layer. It is None if another rank owns the layer."""
        leaf, index = leaf_and_layer(position)
        if index is None:
            return stored(self.leaves[leaf])
        place = index_in_shard(self.table[position].layout, index, self._rank.index)
        return None if place is None else loaded_row(stored(self.leaves[leaf]), place)

    def _to_send(self, position: int) -> Any:
        """`_stored(position)`, or its cast if that is kept for the step."""
        if position in self._cast_shards:
            return self._cast_shards[position]
        shard, param = self._stored(position), self.table[position]
        if param.keeps_cast_shard and shard is not None:
            shard = self._cast_shards[position] = loaded(shard).to(param.compute_dtype)
        return shard

    def _gather_plain(self, positions: Collection[int]) -> Pending[dict[int, Tensor]]:
        shards = {p: self._to_send(p) for p in positions}
        layouts = {p: self.table[p].layout for p in positions}
        return bucketing.gather(self._rank, shards, layouts, {p: self.table[p].compute_dtype for p in positions})

    def _encoded(self, position: int) -> Tensor:
        """This rank's shard as the vector that it sends: codes, or numbers in the compute dtype."""
        param = self.table[position]
        row = param.layout.shard_to_row(loaded(self._stored(position)))
        return codec.encode(row[None], param.weight_bits)[0] if param.weight_bits else row.to(param.compute_dtype)

    def _decoded(self, position: int, arrived: Tensor) -> Tensor:
        """The full tensor, from all ranks' vectors."""
        param, grid = self.table[position], self._rank.grid
        layout = param.layout
        rows = arrived.view(layout.ranks, len(arrived) // layout.ranks)
        if param.weight_bits:
            rows = codec.decode(rows, layout.row_length, param.weight_bits, param.compute_dtype)
        if param.two_hops and layout.axes[0] == REPLICA_AXIS:
            rows = rows.unflatten(0, (grid.size(INTRA_NODE), grid.size(INTER_NODE))).transpose(0, 1)
        return layout.rows_to_full(rows)

    def _by_local_rank(self, position: int, full: Tensor) -> Tensor:
        """A gradient as a row for each rank of this host, with the shards of all its peers on the other hosts."""
        layout, grid = self.table[position].layout, self._rank.grid
        rows = layout.full_to_grid(full)
        if layout.axes[0] == REPLICA_AXIS:
            rows = rows.transpose(0, 1)
        return rows.reshape(grid.size(INTRA_NODE), grid.size(INTER_NODE) * layout.row_length)

    def _gather_rows(self, rows: Tensors, along: Mapping[int, Axes]) -> Pending[dict[int, Tensor]]:
        """All-gather vectors: each ends up end to end with those of the other ranks."""
        return bucketing.gather(self._rank, rows, {p: self._joined(len(row), along[p]) for p, row in rows.items()})

    def _sum_rows(self, matrices: Tensors, along: Mapping[int, Axes]) -> Pending[dict[int, Tensor]]:
        """Reduce-scatter matrices that have a row for each rank."""
        plain: dict[int, Tensor] = {}
        coded: dict[tuple[Axes, int], dict[int, Tensor]] = {}
        for position, rows in matrices.items():
            if bits := self.table[position].grad_bits:
                coded.setdefault((along[position], bits), {})[position] = rows
            else:
                plain[position] = rows
        layouts = {p: self._joined(rows.shape[1], along[p]) for p, rows in plain.items()}
        arriving = [self._sum_coded(bucket, axes, bits) for (axes, bits), bucket in coded.items()]
        arriving.append(bucketing.reduce_scatter(self._rank, {p: rows.flatten() for p, rows in plain.items()}, layouts))
        return Pending(lambda: {p: row for pending in arriving for p, row in pending.wait().items()})

    def _sum_coded(self, matrices: Tensors, axes: Axes, bits: int) -> Pending[dict[int, Tensor]]:
        """Reduce-scatter in codes. They cannot be added on their way, so each row goes straight to its owner.

        A rank's own row stays exact.
        """
        rank = self._rank
        me, count = rank.along(axes), rank.grid.size(axes)
        parts = [codec.encode(rows, bits) for rows in matrices.values()]
        widths = [part.shape[1] for part in parts]
        sums = {p: rows[me].to(at_least_fp32(rows.dtype), copy=True) for p, rows in matrices.items()}
        sizes = [sum(widths)] * count
        arriving = rank.transport.carrying(list(sums)).all_to_all(torch.cat(parts, 1).view(-1), sizes, sizes, axes)

        def add_up() -> dict[int, Tensor]:
            arrived = arriving.wait().view(count, sum(widths)).split_with_sizes(widths, 1)
            for total, coded in zip(sums.values(), arrived, strict=True):
                codec.add_decoded(total, coded, bits, skip=me)
            return sums

        return Pending(add_up)

    def _joined(self, length: int, axes: Axes) -> Layout:
        """The layout of a vector of which each rank along `axes` has `length` elements."""
        return layout_of((self._rank.grid.size(axes) * length,), P(axes), self._rank.grid)


def _both(first: Pending[dict[int, Tensor]], second: Pending[dict[int, Tensor]]) -> Pending[dict[int, Tensor]]:
    return Pending(lambda: first.wait() | second.wait())
