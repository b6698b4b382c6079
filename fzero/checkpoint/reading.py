"""Reading stored tensors straight into shards. `load`, `load_deepspeed` and `from_pretrained` differ only in format."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import CheckpointError, UsageError
from fzero.runtime.mesh import Mesh, run
from fzero.runtime.rank import Rank
from fzero.sharding.layout import Layout
from fzero.sharding.offload import Location
from fzero.sharding.sharded import Mark, Sharded, from_shard, layout_of_leaf, location_of, mark_of
from fzero.tree import Tree

K = TypeVar("K")

Region = tuple[slice, ...]


class ShardToRead(NamedTuple):
    """A stored tensor, and the sharded value to make of it."""

    source: Any  # where the format keeps it
    layout: Layout
    dtype: torch.dtype
    mark: Mark
    location: Location

    @classmethod
    def like(cls, leaf: Sharded, source: Any) -> "ShardToRead":
        return cls(source, layout_of_leaf(leaf), leaf.dtype, mark_of(leaf), location_of(leaf))


def read_shards(
    rank: Rank, targets: Mapping[K, ShardToRead], read: Callable[[Any, Region, torch.dtype], Tensor]
) -> dict[K, Sharded]:
    """Read this rank's shard of each target. `read(source, region, dtype)` must return a new contiguous tensor."""
    leaves = {}
    for key, (source, layout, dtype, mark, location) in targets.items():
        shard = read(source, layout.slices(rank.index), dtype).to(rank.device)
        leaves[key] = from_shard(rank, shard, layout, mark, location)
    return leaves


def mesh_of_like(like: Tree) -> Mesh | None:
    """The mesh of the sharded leaves of `like`, if it has any."""
    meshes = list(dict.fromkeys(leaf.mesh for leaf in trees.flatten(like).leaves if isinstance(leaf, Sharded)))
    if len(meshes) > 1:
        raise UsageError("like has leaves on several meshes. Load once for each.")
    return meshes[0] if meshes else None


@contextlib.contextmanager
def raising_on_all_ranks(mesh: Mesh | None, name: str) -> Iterator[None]:
    """Pass a `CheckpointError` to the other processes, which may see no fault and be waiting in the call `name`."""
    try:
        yield
    except CheckpointError as error:
        if mesh is not None and mesh.process_count > 1:
            run(mesh, name, _raise, error)
        raise


def _raise(rank: Rank, error: Exception) -> None:
    raise error
