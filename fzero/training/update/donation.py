"""Making room for an update that overwrites its state, so that it fails before it begins or not at all."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fzero.comm import bucketing
from fzero.runtime.rank import Rank
from fzero.sharding.offload import OffloadedShard, Shard, reserve
from fzero.training.config import Config
from fzero.training.offload import Offload

_SCALARS_BYTES = 2 * 1024**2  # for the kernel's table and its like: the least that CUDA's allocator takes

# A row is a leaf's gradient, its weight, and then its moments.
Rows = Mapping[int, Sequence[Shard]]


def make_room(rank: Rank, rows: Rows, to_copy: Mapping[int, Sequence[int]], config: Config) -> None:
    """Reserve the device memory and disk space that the update will need, or raise while the state is still intact.

    `to_copy` has, by row, the columns that are copied first, and not updated in place.
    """
    copied = sum(rows[row][column].nbytes for row, columns in to_copy.items() for column in columns)
    for row, shards in rows.items():
        for column in range(1, len(shards)):
            if isinstance(shard := shards[column], Tensor) and column not in to_copy.get(row, ()):
                shard.data_ptr()  # ends any copy-on-write
    # The allocator keeps this memory, or at least has shown that it can get it.
    torch.empty(_SCALARS_BYTES + copied + _working_bytes(rows, config.offload), dtype=torch.uint8, device=rank.device)
    if config.offload != Offload():
        for folder, size in _bytes_on_disk(rows, config).items():
            reserve(rank, folder, size)
    rank.read()  # raises if an earlier write has failed


def _working_bytes(rows: Rows, offload: Offload) -> int:
    """What the update holds on the device beyond its state, at the most."""
    casts = max((2 * weight.nbytes for grad, weight, *_ in rows.values() if grad.dtype != weight.dtype), default=0)
    if offload == Offload():
        return casts
    buckets = bucketing.stream_buckets(rows, bounded=True)
    loaded = [
        sum(shard.nbytes for i in keys for shard in rows[i] if isinstance(shard, OffloadedShard)) for keys in buckets
    ]
    # One bucket is updated while the next is prefetched.
    return casts + max(map(sum, zip(loaded, [*loaded[1:], 0], strict=False)), default=0)


def _bytes_on_disk(rows: Rows, config: Config) -> dict[Path, int]:
    """How much each folder may grow. A new shard takes the place of the old, if that is in its folder and unshared."""
    added, largest = Counter[Path](), Counter[Path]()
    uses = Counter(id(shard) for row in rows.values() for shard in row)
    for _, weight, *moments in rows.values():
        for shard, location in [(weight, config.master_location), *((x, config.offload.optimizer) for x in moments)]:
            if isinstance(location, Path):
                is_freed = isinstance(shard, OffloadedShard) and shard.location == location and len(shard.holders) < 2
                added[location] += 0 if is_freed and uses[id(shard)] == 1 else shard.nbytes
                largest[location] = max(largest[location], shard.nbytes)
    return {folder: added[folder] + largest[folder] for folder in largest}  # one may be written before it is freed
