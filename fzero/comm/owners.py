"""Running a function of full tensors on one rank, its owner. The shards go there, and the results come back sharded."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.comm import bucketing
from fzero.runtime.rank import Rank
from fzero.sharding.layout import Layout, Shape, layout_of
from fzero.sharding.offload import Location
from fzero.sharding.sharded import Mark, Sharded, from_shard, layout_of_leaf, shard_of, stored
from fzero.sharding.specs import P
from fzero.tree import Flat, Path, Tree


class Job(NamedTuple):
    inputs: Tree  # with Sharded leaves, which `work` gets whole
    work: Callable[[Tree], Tree]
    spec_of: Callable[[Path, Shape], P]  # for each tensor of the result
    location: Location
    mark: Mark = Mark.NONE  # for each tensor of the result
    other_bytes: int = 0  # that `work` holds beside its inputs
    targets: Mapping[Path, Tensor] = {}  # memory for this rank's shards of the result, if it is made beforehand


class _Outline:
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype


class _Delivery(NamedTuple):
    source: int
    destination: int
    memory: Tensor  # what this rank sends, or where it puts what arrives


def run_once(rank: Rank, jobs: Sequence[Job], purpose: str = "the optimizer") -> list[Tree]:
    """Each job's result, sharded. The ranks work at the same time, and each holds only a few full tensors."""
    flats = [trees.flatten(job.inputs) for job in jobs]
    if any(stored(leaf).is_meta for flat in flats for leaf in flat.leaves if isinstance(leaf, Sharded)):
        return [_abstract(rank, job) for job in jobs]
    results: dict[int, Tree] = {}
    sizes = [job.other_bytes + sum(map(_bytes_of, flat.leaves)) for job, flat in zip(jobs, flats, strict=True)]
    for owners in _waves(sizes, rank.grid.size()):
        rank.checker.barrier(f"gathering {len(owners)} leaves for {purpose}")
        full_tensors = _collect(rank, {i: flats[i] for i in owners}, owners)
        made = {i: trees.flatten(jobs[i].work(full_tensors.pop(i))) for i in list(full_tensors)}
        theirs = {i: _on_meta(jobs[i]) for i in owners if i not in made} if rank.is_simulated else {}
        told = {
            i: flat.rebuild(_Outline(x) if isinstance(x, Tensor) else x for x in flat.leaves)
            for i, flat in (made | theirs).items()
        }
        everyone = rank.checker.barrier(f"the results of {purpose}", told)
        outlines = {i: trees.flatten(everyone[owner][i]) for i, owner in owners.items()}
        results |= _hand_back(rank, jobs, outlines, made, owners)
    return [results[i] for i in range(len(jobs))]


def _bytes_of(leaf: Any) -> int:
    return leaf.numel() * leaf.dtype.itemsize if isinstance(leaf, Sharded) else 0


def _waves(sizes: list[int], ranks: int) -> Iterator[dict[int, int]]:
    """Each job's owner, a wave at a time. Jobs of like size go together, so that no rank waits long."""
    loads, wave = [0] * ranks, dict[int, int]()
    for job in sorted(range(len(sizes)), key=lambda job: -sizes[job]):
        if min(loads) and min(loads) + sizes[job] > bucketing.BUCKET_BYTES:
            yield wave
            loads, wave = [0] * ranks, {}
        wave[job] = loads.index(min(loads))
        loads[wave[job]] += sizes[job]
    if wave:
        yield wave


def _collect(rank: Rank, flats: dict[int, Flat], owners: dict[int, int]) -> dict[int, Tree]:
    """The inputs of this rank's jobs."""
    transfers, full_tensors = [], {}
    for job, flat in flats.items():
        owner, leaves = owners[job], list(flat.leaves)
        for position, leaf in enumerate(flat.leaves):
            if isinstance(leaf, Sharded):
                layout = layout_of_leaf(leaf)
                others = rank.grid.others(layout.axes)
                if owner == rank.index:
                    full = leaves[position] = torch.empty(layout.shape, dtype=leaf.dtype, device=rank.device)
                    full[layout.slices(owner)] = shard_of(leaf)
                    peers = (peer for peer in rank.peers(layout.axes) if peer != owner)
                    transfers += [_Delivery(peer, owner, full[layout.slices(peer)]) for peer in peers]
                elif rank.along(others) == rank.grid.index(owner, others):
                    transfers.append(_Delivery(rank.index, owner, shard_of(leaf)))
        if owner == rank.index:
            full_tensors[job] = flat.rebuild(leaves)
    _exchange(rank, transfers)
    return full_tensors


def _hand_back(
    rank: Rank, jobs: Sequence[Job], outlines: dict[int, Flat], made: dict[int, Flat], owners: dict[int, int]
) -> dict[int, Tree]:
    transfers, shards = [], dict[int, dict[int, tuple[Tensor, Layout]]]()
    for job, flat in outlines.items():
        shards[job] = {}
        for position, outline in enumerate(flat.leaves):
            if isinstance(outline, _Outline):
                layout = _layout(rank, jobs[job], flat.paths[position], outline.shape)
                if (shard := jobs[job].targets.get(flat.paths[position])) is None:
                    shard = torch.empty(layout.shard_shape(rank.index), dtype=outline.dtype, device=rank.device)
                shards[job][position] = shard, layout
                if job in made:
                    full = made[job].leaves[position].detach().to(rank.device)
                    shard.copy_(full[layout.slices(rank.index)])
                    peers = (peer for peer in range(rank.grid.size()) if peer != rank.index)
                    transfers += [_Delivery(rank.index, peer, full[layout.slices(peer)]) for peer in peers]
                else:
                    transfers.append(_Delivery(owners[job], rank.index, shard))
    _exchange(rank, transfers)
    return {
        job: flat.rebuild(
            from_shard(rank, *shards[job][p], jobs[job].mark, jobs[job].location) if p in shards[job] else leaf
            for p, leaf in enumerate(flat.leaves)
        )
        for job, flat in outlines.items()
    }


def _exchange(rank: Rank, transfers: list[_Delivery]) -> None:
    """All transfers in one collective. Two ranks must list those between them in the same order."""
    peers = range(rank.grid.size())
    sending: list[list[Tensor]] = [[] for _ in peers]
    receiving: list[list[Tensor]] = [[] for _ in peers]
    for source, destination, memory in transfers:
        (sending[destination] if source == rank.index else receiving[source]).append(memory)
    with rank.checker.committed():
        arrived = bucketing.all_to_all(rank, sending, receiving, rank.grid.names).wait()
        for target, part in zip(itertools.chain(*receiving), itertools.chain(*arrived), strict=True):
            target.copy_(part)


def _on_meta(job: Job) -> Flat:
    def full(leaf: Any) -> Any:
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if isinstance(leaf, Sharded) else leaf

    return trees.flatten(job.work(trees.map_leaves(full, job.inputs)))


def _abstract(rank: Rank, job: Job) -> Tree:
    def sharded(path: Path, tensor: Tensor) -> Sharded:
        layout = _layout(rank, job, path, tuple(tensor.shape))
        return from_shard(
            rank, tensor.new_empty(layout.shard_shape(rank.index), device="meta"), layout, location=job.location
        )

    flat = _on_meta(job)
    return flat.rebuild(
        sharded(p, x) if isinstance(x, Tensor) else x for p, x in zip(flat.paths, flat.leaves, strict=True)
    )


def _layout(rank: Rank, job: Job, path: Path, shape: Shape) -> Layout:
    return layout_of(shape, job.spec_of(path, shape), rank.grid)
