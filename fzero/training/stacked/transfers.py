"""Moving layers that one rank owns: a broadcast takes the all-gather's place, and a reduce the reduce-scatter's.

Over all the layers, they send as many bytes as those do.
"""

import math
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from fzero.comm import bucketing
from fzero.comm.transfers import copy_many, group_small
from fzero.runtime.backend.transport import Pending
from fzero.runtime.rank import Rank
from fzero.training.params.table import ParamTable
from fzero.training.stacked.layers import OwnedLayout

Tensors = Mapping[int, Tensor]


def broadcast(rank: Rank, table: ParamTable, own: Mapping[int, Tensor | None]) -> Pending[dict[int, Tensor]]:
    """Start sending each layer from its owner, in its compute dtype. `own` has None for those of other ranks."""
    arriving = []
    for layout, buffer, parts in _buffers(rank, table, {p: table[p].compute_dtype for p in own}):
        if rank.along(layout.axes) == layout.owner:
            copy_many(list(parts.values()), [cast(Tensor, own[position]) for position in parts])
        arriving.append((parts, rank.transport.carrying(parts).broadcast(buffer, layout.axes, layout.owner)))
        rank.transport.note_gathered([buffer])

    def unpack() -> dict[int, Tensor]:
        full_tensors: dict[int, Tensor] = {}
        for parts, pending in arriving:
            pending.wait()
            # Each gets its own memory, so that it can be freed alone.
            full_tensors |= parts if len(parts) == 1 else {p: part.clone() for p, part in parts.items()}
        rank.transport.note_gathered(full_tensors.values())
        return full_tensors

    return Pending(unpack)


def reduce(rank: Rank, table: ParamTable, grads: Tensors) -> Pending[dict[int, Tensor]]:
    """Start summing each layer's gradient on its owner. The other ranks' shards are empty."""
    arriving, shards = [], dict[int, Tensor]()
    for layout, buffer, parts in _buffers(rank, table, {p: grad.dtype for p, grad in grads.items()}):
        copy_many(list(parts.values()), [grads[position] for position in parts])
        arriving.append(rank.transport.carrying(parts).reduce(buffer, layout.axes, layout.owner))
        is_owner = rank.along(layout.axes) == layout.owner
        shards |= parts if is_owner else {p: buffer.new_empty(table[p].layout.shard_shape(rank.index)) for p in parts}

    def finish() -> dict[int, Tensor]:
        for pending in arriving:
            pending.wait()
        return shards

    return Pending(finish)


def _buffers(
    rank: Rank, table: ParamTable, dtypes: Mapping[int, torch.dtype]
) -> list[tuple[OwnedLayout, Tensor, dict[int, Tensor]]]:
    """A new buffer for each collective, with a view of it for each layer. Small layers of one owner share one."""
    layouts = {position: cast(OwnedLayout, table[position].layout) for position in dtypes}
    sizes = {position: math.prod(layout.shape) for position, layout in layouts.items()}
    kinds = [(p, (x.axes, x.owner, dtypes[p]), sizes[p] * dtypes[p].itemsize) for p, x in layouts.items()]
    buffers = []
    for group in group_small(kinds, bucketing.PACK_BELOW_BYTES):
        buffer = torch.empty(sum(sizes[p] for p in group), dtype=dtypes[group[0]], device=rank.device)
        parts = zip(group, buffer.split_with_sizes([sizes[p] for p in group]), strict=True)
        buffers.append((layouts[group[0]], buffer, {p: part.view(layouts[p].shape) for p, part in parts}))
    return buffers
