"""Gathering and reducing many leaves at once. Large leaves travel alone and in place; small ones are packed.

These have no gradients and post no headers: the ranks must have agreed on the leaves.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import fzero.kernels.copies as copies
from fzero.runtime.backend.transport import Pending, as_bytes
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.sharding.layout import Layout
from fzero.sharding.offload import OffloadedShard, Shard, loaded, prefetch

K = TypeVar("K")

PACK_BELOW_BYTES = 512 * 1024  # below this, a collective of its own costs a leaf more than a copy does
BUCKET_BYTES = 16 * 1024**2  # bounds the temporary memory of moving a whole tree
MOST_BUCKETS = 128  # of streaming a tree; each may cost time for every leaf


def gather(
    rank: Rank, shards: Mapping[K, Shard], layouts: Mapping[K, Layout], dtypes: Mapping[K, torch.dtype] = {}
) -> Pending[dict[K, Tensor]]:
    """Start all-gathering each leaf into new memory. A cast to any `dtypes` comes first, so that less travels."""
    packs = _packs({key: dtypes.get(key, shard.dtype) for key, shard in shards.items()}, layouts)
    buffers, targets, sources = [], list[Tensor](), []
    for keys, axes, dtype in packs:
        lengths = [layouts[key].row_length for key in keys]
        rows = torch.empty(layouts[keys[0]].ranks, sum(lengths), dtype=dtype, device=rank.device)
        mine = rows[rank.along(axes)]
        targets += mine.split_with_sizes(lengths) if len(keys) > 1 else [mine]
        sources += [layouts[key].shard_to_row(loaded(shards[key])) for key in keys]
        buffers.append((keys, axes, lengths, rows))
    copies.copy(targets, sources)
    arriving = [
        (keys, lengths, rank.transport.carrying(keys).all_gather(rows, axes)) for keys, axes, lengths, rows in buffers
    ]
    rank.transport.note_gathered(rows for _, axes, _, rows in buffers if axes)

    def unpack() -> dict[K, Tensor]:
        arrived, packed = {}, dict[K, Tensor]()
        for keys, lengths, pending in arriving:
            if len(keys) == 1:
                arrived[keys[0]] = pending.wait()
            else:
                packed.update(zip(keys, pending.wait().split_with_sizes(lengths, dim=1), strict=True))
        apart = {key: part.new_empty(part.shape) for key, part in packed.items()}
        copies.copy(list(apart.values()), list(packed.values()))
        full_tensors = {key: layouts[key].rows_to_full(rows) for key, rows in (arrived | apart).items()}
        rank.transport.note_gathered(full for key, full in full_tensors.items() if layouts[key].axes)
        return full_tensors

    return Pending(unpack)


def reduce_scatter(
    rank: Rank, full_tensors: Mapping[K, Tensor], layouts: Mapping[K, Layout]
) -> Pending[dict[K, Tensor]]:
    """Start summing each leaf over the ranks. The result is this rank's shard of each sum."""
    buffers, targets, sources = [], list[Tensor](), []
    for keys, axes, _ in _packs({key: full.dtype for key, full in full_tensors.items()}, layouts):
        parts = [layouts[key].full_to_rows(full_tensors[key]) for key in keys]
        lengths = [layouts[key].row_length for key in keys]
        if len(keys) == 1:
            rows = parts[0].contiguous()
        else:
            rows = parts[0].new_empty(len(parts[0]), sum(lengths))
            targets += rows.split_with_sizes(lengths, dim=1)
            sources += parts
        buffers.append((keys, axes, lengths, rows))
    copies.copy(targets, sources)
    arriving = [
        (keys, lengths, rank.transport.carrying(keys).reduce_scatter(rows, axes))
        for keys, axes, lengths, rows in buffers
    ]

    def unpack() -> dict[K, Tensor]:
        return {
            key: layouts[key].row_to_shard(row, rank.index)
            for keys, lengths, pending in arriving
            for key, row in zip(keys, pending.wait().split_with_sizes(lengths), strict=True)
        }

    return Pending(unpack)


def start_all_reduce(
    rank: Rank, tensors: Mapping[K, Tensor], axes: Axes, operation: str = "sum"
) -> Pending[Mapping[K, Tensor]]:
    """Start reducing contiguous tensors in place."""
    buffers, packed, parts = [], list[Tensor](), []
    for keys in (packs := _group((key, tensor.dtype, tensor.nbytes) for key, tensor in tensors.items())):
        flats = [tensors[key].view(-1) for key in keys]
        buffers.append(flats[0] if len(keys) == 1 else flats[0].new_empty(sum(map(len, flats))))
        if len(keys) > 1:
            packed += buffers[-1].split_with_sizes([len(flat) for flat in flats])
            parts += flats
    copies.copy(packed, parts)
    arriving = [
        rank.transport.carrying(keys).all_reduce(buffer, axes, operation)
        for keys, buffer in zip(packs, buffers, strict=True)
    ]

    def unpack() -> Mapping[K, Tensor]:
        for pending in arriving:
            pending.wait()
        copies.copy(parts, packed)
        return tensors

    return Pending(unpack)


def all_reduce(rank: Rank, tensors: Mapping[K, Tensor], axes: Axes, operation: str = "sum") -> None:
    """Reduce contiguous tensors in place, a bucket at a time, and wait for the result."""
    if rank.grid.size(axes) > 1:
        for bucket in buckets({key: tensor.nbytes for key, tensor in tensors.items()}):
            start_all_reduce(rank, {key: tensors[key] for key in bucket}, axes, operation).wait()


def all_to_all(
    rank: Rank, sending: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Tensor]], axes: Axes
) -> Pending[list[list[Tensor]]]:
    """Start sending a list of tensors to each rank along `axes`, all in one collective.

    `expected` has the shapes and dtypes of those that each rank sends here. The result has their values, which may be
    views of one buffer.
    """
    parts = list(itertools.chain(*sending))
    packed = torch.empty(sum(part.nbytes for part in parts), dtype=torch.uint8, device=rank.device)
    for part, slot in zip(parts, packed.split_with_sizes([part.nbytes for part in parts]), strict=True):
        if _is_aligned(slot, part):
            slot.view(part.dtype).view(part.shape).copy_(part)
        else:
            slot.copy_(as_bytes(part.resolve_conj().resolve_neg().contiguous()))
    sent = [sum(part.nbytes for part in to_one) for to_one in sending]
    received = [sum(like.nbytes for like in from_one) for from_one in expected]
    arriving = rank.transport.all_to_all(packed, sent, received, axes)

    def unpack() -> list[list[Tensor]]:
        slots = iter(arriving.wait().split_with_sizes([like.nbytes for like in itertools.chain(*expected)]))
        return [[_viewed_as(next(slots), like) for like in from_one] for from_one in expected]

    return Pending(unpack)


def _is_aligned(slot: Tensor, like: Tensor) -> bool:
    """Whether a run of bytes can be viewed in the dtype of `like`."""
    return slot.storage_offset() % like.itemsize == 0 and like.numel() > 0


def _viewed_as(slot: Tensor, like: Tensor) -> Tensor:
    if like.numel() == 0:
        return slot.new_empty(like.shape, dtype=like.dtype)
    aligned = slot if _is_aligned(slot, like) else slot.clone()
    return aligned.view(like.dtype).view(like.shape)


def gather_in_buckets(
    rank: Rank, shards: Mapping[K, Shard], layouts: Mapping[K, Layout], dtypes: Mapping[K, torch.dtype] = {}
) -> Iterator[tuple[K, Tensor]]:
    """Each full leaf in turn, cast to any `dtypes`. A caller that drops them never holds the whole tree."""
    for key, shard in shards.items():
        if shard.is_meta:
            yield key, loaded(shard).new_empty(layouts[key].shape)
    sizes = {k: layouts[k].padded_size * b.itemsize for k, b in shards.items() if not b.is_meta}
    for bucket in buckets(sizes):
        with rank.checker.committed():
            full_tensors = gather(rank, {key: shards[key] for key in bucket}, layouts, dtypes).wait()
        for key in bucket:
            yield key, full_tensors.pop(key)


def streamed(rank: Rank, rows: dict[K, Sequence[Shard]], *, bounded: bool = False) -> Iterator[dict[K, list[Tensor]]]:
    """The rows on the device, a bucket at a time while the next is on its way. This uses up `rows`.

    If none is offloaded they come all at once, unless what is made from them must be `bounded` too.
    """
    groups = stream_buckets(rows, bounded)
    for group, following in zip(groups, [*groups[1:], []], strict=False):
        prefetch(rank, (shard for key in (*group, *following) for shard in rows[key]))
        yield (tensors := {key: list(map(loaded, rows.pop(key))) for key in group})
        tensors.clear()


def stream_buckets(rows: Mapping[K, Sequence[Shard]], bounded: bool) -> list[list[K]]:
    """The keys that `streamed` yields together."""
    if bounded or any(isinstance(shard, OffloadedShard) for row in rows.values() for shard in row):
        sizes = {key: sum(shard.nbytes for shard in row) for key, row in rows.items()}
        return list(buckets(sizes, at_least=sum(sizes.values()) // MOST_BUCKETS))
    return [list(rows)] if rows else []


def buckets(sizes: Mapping[K, int], at_least: int = 0) -> Iterator[list[K]]:
    """Consecutive keys, cut wherever their bytes reach a bucket's."""
    bucket, filled = [], 0
    for key, size in sizes.items():
        bucket.append(key)
        filled += size
        if filled >= max(BUCKET_BYTES, at_least):
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket


def _packs(dtypes: Mapping[K, torch.dtype], layouts: Mapping[K, Layout]) -> list[tuple[list[K], Axes, torch.dtype]]:
    """The keys, the axes and the dtype of each collective."""
    # A leaf that is not split goes nowhere, so packing would only copy it twice.
    sizes = {k: layouts[k].padded_size * d.itemsize if layouts[k].axes else math.inf for k, d in dtypes.items()}
    groups = _group((key, (layouts[key].axes, dtypes[key]), size) for key, size in sizes.items())
    return [(keys, layouts[keys[0]].axes, dtypes[keys[0]]) for keys in groups]


def _group(leaves: Iterable[tuple[K, Any, float]]) -> list[list[K]]:
    """From (key, kind, bytes): the keys that share each collective."""
    packs: dict[Any, list[K]] = {}
    for key, kind, size in leaves:
        packs.setdefault((kind,) if size < PACK_BELOW_BYTES else (kind, key), []).append(key)
    return list(packs.values())
