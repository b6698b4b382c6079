"""Gathering and reducing many leaves at once. Large leaves travel alone and in place; small ones are packed.

These have no gradients and post no headers: the ranks must have agreed on the leaves.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fzero.ranks.grid import Axes
from fzero.ranks.rank import Rank
from fzero.ranks.transport import Pending
from fzero.spmd.layout import Layout

K = TypeVar("K")

PACK_BELOW_BYTES = 64 * 1024  # for each rank; below this, a collective's latency costs more than a copy
BUCKET_BYTES = 16 * 1024**2  # bounds the temporary memory of moving a whole tree


def gather(rank: Rank, blocks: Mapping[K, Tensor], layouts: Mapping[K, Layout]) -> Pending[dict[K, Tensor]]:
    """The whole of each leaf, in new memory of its own."""
    arriving = []
    for keys in _parcels(blocks, layouts):
        layout = layouts[keys[0]]
        rows = blocks[keys[0]].new_empty(layout.ranks, sum(layouts[key].row_length for key in keys))
        mine = rows[rank.along(layout.axes)]
        torch.cat([layouts[key].block_to_row(blocks[key]) for key in keys], out=mine)
        arriving.append((keys, rank.transport.all_gather(rows, layout.axes)))

    def unpack() -> dict[K, Tensor]:
        wholes = {}
        for keys, pending in arriving:
            parts = pending.wait().split([layouts[key].row_length for key in keys], dim=1)
            for key, part in zip(keys, parts, strict=True):
                own = part if len(keys) == 1 else part.clone(memory_format=torch.contiguous_format)
                wholes[key] = layouts[key].rows_to_whole(own)
        return wholes

    return Pending(unpack)


def reduce_scatter(rank: Rank, wholes: Mapping[K, Tensor], layouts: Mapping[K, Layout]) -> Pending[dict[K, Tensor]]:
    """This rank's block of each leaf's sum over the ranks."""
    arriving = []
    for keys in _parcels(wholes, layouts):
        parts = [layouts[key].whole_to_rows(wholes[key]) for key in keys]
        rows = parts[0].contiguous() if len(keys) == 1 else torch.cat(parts, dim=1)
        arriving.append((keys, rank.transport.reduce_scatter(rows, layouts[keys[0]].axes)))

    def unpack() -> dict[K, Tensor]:
        return {
            key: layouts[key].row_to_block(row, rank.index)
            for keys, pending in arriving
            for key, row in zip(keys, pending.wait().split([layouts[k].row_length for k in keys]), strict=True)
        }

    return Pending(unpack)


def all_reduce(rank: Rank, tensors: Mapping[K, Tensor], axes: Axes, operation: str = "sum") -> None:
    """Reduce contiguous tensors in place."""
    if rank.grid.size(axes) == 1:
        return
    for bucket in buckets({key: tensor.nbytes for key, tensor in tensors.items()}):
        arriving = []
        for keys in _group((key, tensors[key].dtype, tensors[key].nbytes) for key in bucket):
            parts = [tensors[key].view(-1) for key in keys]
            flat = parts[0] if len(parts) == 1 else torch.cat(parts)
            arriving.append((parts, rank.transport.all_reduce(flat, axes, operation)))
        for parts, pending in arriving:
            total = pending.wait()
            if len(parts) > 1:
                for part, reduced in zip(parts, total.split([len(part) for part in parts]), strict=True):
                    part.copy_(reduced)


def gather_in_buckets(
    rank: Rank, blocks: Mapping[K, Tensor], layouts: Mapping[K, Layout], dtypes: Mapping[K, torch.dtype] = {}
) -> Iterator[tuple[K, Tensor]]:
    """Each whole leaf in turn, cast to any `dtypes`. A caller that drops them never holds the whole tree."""
    for key, block in blocks.items():
        if block.is_meta:
            yield key, block.new_empty(layouts[key].shape)
    sizes = {k: layouts[k].row_length * layouts[k].ranks * b.itemsize for k, b in blocks.items() if not b.is_meta}
    for bucket in buckets(sizes):
        with rank.agreement.committed():
            wholes = gather(
                rank, {key: blocks[key].to(dtypes.get(key, blocks[key].dtype)) for key in bucket}, layouts
            ).wait()
        for key in bucket:
            yield key, wholes.pop(key)


def buckets(sizes: Mapping[K, int]) -> Iterator[list[K]]:
    """Consecutive keys, cut wherever their bytes reach a bucket's."""
    bucket, filled = [], 0
    for key, size in sizes.items():
        bucket.append(key)
        filled += size
        if filled >= BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket


def _parcels(tensors: Mapping[K, Tensor], layouts: Mapping[K, Layout]) -> list[list[K]]:
    return _group((k, (layouts[k].axes, t.dtype), layouts[k].row_length * t.itemsize) for k, t in tensors.items())


def _group(leaves: Iterable[tuple[K, Any, int]]) -> list[list[K]]:
    """From (key, kind, bytes): the keys that share each collective."""
    parcels: dict[Any, list[K]] = {}
    for key, kind, size in leaves:
        parcels.setdefault((kind,) if size < PACK_BELOW_BYTES else (kind, key), []).append(key)
    return list(parcels.values())
