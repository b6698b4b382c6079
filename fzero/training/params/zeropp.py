"""How a step's weights and gradients travel: in one hop or two, as they are or quantised.

Note [Hops]. With hpZ a leaf that is split along both batch axes crosses each in a hop of its own. Weights go along
`replica` first, and what arrives is kept for the step, so a later gather stays inside the host. Gradients go along
`data` first, so only their sums leave it. Ranks must launch collectives in one order. All of them wait for a gather at
the same point, so its second hop starts then. They do not for a reduction, so its first hop ends before it returns.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

import fzero.kernels.quantize as codec
from fzero.comm import bucketing
from fzero.runtime.backend.transport import Pending
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.sharding.layout import Layout, layout_of, padded
from fzero.sharding.offload import Shard, loaded, prefetch
from fzero.sharding.specs import P
from fzero.training.axes import REPLICA_AXIS, STATE_AXIS
from fzero.training.config import Config
from fzero.training.precision import at_least_fp32
from fzero.training.quantize import BITS

Tensors = Mapping[int, Tensor]

ACROSS, WITHIN = (REPLICA_AXIS,), (STATE_AXIS,)


def has_two_hops(layout: Layout, config: Config) -> bool:
    return config.hpz and len(layout.axes) == 2


def bits_for(layout: Layout, kind: str | None) -> int | None:
    """Biases and norms are few bytes, and the most sensitive."""
    return BITS[kind] if kind is not None and len(layout.shape) > 1 else None


class ZeroPlusPlus:
    def __init__(self, rank: Rank, layouts: Mapping[int, Layout], config: Config, weights: Collection[int]) -> None:
        """Only `weights` may be quantised."""
        self._rank, self.layouts, self._config, self._weights = rank, layouts, config, weights
        self._in_host: dict[int, Pending[dict[int, Tensor]]] = {}  # hpZ's copy: a share of the leaf for each rank

    def gather(
        self, shards: Mapping[int, Shard], dtypes: Mapping[int, torch.dtype], *, again: bool
    ) -> Pending[dict[int, Tensor]]:
        """Each leaf's full tensor. `again` says that this step may well ask for them once more."""
        rank, layouts = self._rank, self.layouts
        inter_node = {p: None for p in shards if has_two_hops(layouts[p], self._config)}
        one_hop = {p: None for p in shards if self._weight_bits(p) and p not in inter_node}
        if not inter_node and not one_hop:
            return bucketing.gather(rank, shards, layouts, dtypes)
        rows = {p: self._row(p, shards[p], dtypes[p]) for p in (*inter_node, *one_hop) if p not in self._in_host}
        plain = bucketing.gather(
            rank, {p: x for p, x in shards.items() if p not in inter_node and p not in one_hop}, layouts, dtypes
        )
        direct = self._gather_rows({p: rows.pop(p) for p in one_hop}, {p: layouts[p].axes for p in one_hop})
        crossing = self._gather_rows(rows, dict.fromkeys(rows, ACROSS))
        shares = {p: self._in_host.get(p, crossing) for p in inter_node}
        self._in_host.update(shares if again else {})
        inside = Pending(
            lambda: self._gather_rows(
                {p: share.wait()[p] for p, share in shares.items()}, dict.fromkeys(inter_node, WITHIN)
            )
        )
        if not rows:
            inside.wait()

        def unpack() -> dict[int, Tensor]:
            arrived = inside.wait().wait() | direct.wait()
            full_tensors = {p: self._full(p, arrived.pop(p), dtypes[p]) for p in (*inter_node, *one_hop)}
            rank.transport.note_gathered(full_tensors.values())
            return full_tensors | plain.wait()

        return Pending(unpack)

    def expect(self, shards: Mapping[int, Shard]) -> None:
        """Start bringing offloaded shards to the device, for a gather that is to come."""
        prefetch(self._rank, (shard for position, shard in shards.items() if position not in self._in_host))

    def forget(self) -> None:
        self._in_host.clear()

    def reduce_scatter(self, full_tensors: Tensors) -> Pending[dict[int, Tensor]]:
        """This rank's shard of each leaf's sum."""
        rank, layouts = self._rank, self.layouts
        inter_node = {p: None for p in full_tensors if has_two_hops(layouts[p], self._config)}
        one_hop = {p: None for p in full_tensors if self._grad_bits(p) and p not in inter_node}
        rows = {p: layouts[p].full_to_rows(full_tensors[p]) for p in one_hop}
        inside = self._sum_rows(
            {p: self._by_host(p, full_tensors[p]) for p in inter_node}, dict.fromkeys(inter_node, WITHIN)
        ).wait()
        rows |= {p: sums.view(rank.grid.size(ACROSS), layouts[p].row_length) for p, sums in inside.items()}
        summed = self._sum_rows(rows, {p: ACROSS if p in inter_node else layouts[p].axes for p in rows})
        plain = bucketing.reduce_scatter(rank, {p: full for p, full in full_tensors.items() if p not in rows}, layouts)
        dtypes = {position: full_tensors[position].dtype for position in rows}
        return Pending(
            lambda: (
                {p: layouts[p].row_to_shard(row.to(dtypes[p]), rank.index) for p, row in summed.wait().items()}
                | plain.wait()
            )
        )

    def all_reduce(self, tensors: Tensors, axes: Axes) -> Pending[Tensors]:
        """Sum contiguous gradients in place. A quantised one is reduced to its owners, and then gathered."""
        count = self._rank.grid.size(axes)
        bits = {p: width for p in tensors if count > 1 and (width := self._grad_bits(p))}
        lengths, along = {p: -(-tensors[p].numel() // count) for p in bits}, dict.fromkeys(bits, axes)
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

    def _weight_bits(self, position: int) -> int | None:
        layout = self.layouts[position]
        return bits_for(layout, self._config.quantize.weights) if layout.axes and position in self._weights else None

    def _grad_bits(self, position: int) -> int | None:
        return bits_for(self.layouts[position], self._config.quantize.grads)

    def _row(self, position: int, shard: Shard, dtype: torch.dtype) -> Tensor:
        row, bits = self.layouts[position].shard_to_row(loaded(shard)), self._weight_bits(position)
        return codec.encode(row[None], bits)[0] if bits else row.to(dtype)

    def _full(self, position: int, arrived: Tensor, dtype: torch.dtype) -> Tensor:
        layout = self.layouts[position]
        rows = arrived.view(layout.ranks, len(arrived) // layout.ranks)
        if bits := self._weight_bits(position):
            rows = codec.decode(rows, layout.row_length, bits, dtype)
        if has_two_hops(layout, self._config) and layout.axes[0] == REPLICA_AXIS:
            rows = rows.unflatten(0, (self._rank.grid.size(WITHIN), self._rank.grid.size(ACROSS))).transpose(0, 1)
        return layout.rows_to_full(rows)

    def _by_host(self, position: int, full: Tensor) -> Tensor:
        """A row for each rank of this host, with the shards of all its peers on the others."""
        layout, grid = self.layouts[position], self._rank.grid
        rows = layout.full_to_grid(full)
        rows = rows.transpose(0, 1) if layout.axes[0] == REPLICA_AXIS else rows
        return rows.reshape(grid.size(WITHIN), grid.size(ACROSS) * layout.row_length)

    def _gather_rows(self, rows: Tensors, along: Mapping[int, Axes]) -> Pending[dict[int, Tensor]]:
        """Each vector, end to end with those of the other ranks."""
        return bucketing.gather(self._rank, rows, {p: self._joined(len(row), along[p]) for p, row in rows.items()})

    def _sum_rows(self, matrices: Tensors, along: Mapping[int, Axes]) -> Pending[dict[int, Tensor]]:
        """From a row for each rank, the sum of the rows that are for this one."""
        plain, coded = dict[int, Tensor](), dict[Axes, dict[int, Tensor]]()
        for position, rows in matrices.items():
            (coded.setdefault(along[position], {}) if self._grad_bits(position) else plain)[position] = rows
        layouts = {p: self._joined(rows.shape[1], along[p]) for p, rows in plain.items()}
        arriving = [self._sum_coded(bucket, axes) for axes, bucket in coded.items()]
        arriving.append(bucketing.reduce_scatter(self._rank, {p: rows.flatten() for p, rows in plain.items()}, layouts))
        return Pending(lambda: {p: row for pending in arriving for p, row in pending.wait().items()})

    def _sum_coded(self, matrices: Tensors, axes: Axes) -> Pending[dict[int, Tensor]]:
        """Codes cannot be added on their way, so each goes straight to its owner. A rank's own row stays exact."""
        rank, bits = self._rank, BITS[self._config.quantize.grads or ""]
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
        return layout_of((self._rank.grid.size(axes) * length,), P(axes), self._rank.grid)
