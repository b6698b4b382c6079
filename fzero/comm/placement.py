"""Putting trees on a mesh, and taking them back."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.comm import bucketing
from fzero.comm.equality import checksum
from fzero.errors import UsageError, refuse
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import Mesh, grid_of, run
from fzero.runtime.rank import Rank, on_a_rank
from fzero.sharding.layout import Layout, layout_of
from fzero.sharding.offload import Location
from fzero.sharding.sharded import (
    Mark,
    Sharded,
    distinct,
    from_shard,
    identity,
    layout_of_leaf,
    location_of,
    mark_of,
    marked,
    require_usable,
    stored,
)
from fzero.sharding.specs import P, specs_for
from fzero.tree import Flat, Tree


def shard(tree: Tree, specs: Tree, mesh: Mesh) -> Tree:
    """Place each tensor of `tree` on `mesh`. `specs` may be a prefix of the tree.

    Plain tensors are copied, and leaves that are already sharded change layout if need be. Under a launcher,
    where the processes' tensors differ, those of rank 0 are used. Ties, and the marks `nn.Buffer` and
    `nn.Parameter(requires_grad=False)`, are kept. Other leaves, such as numbers, pass through.

    >>> fz.shard({"w": torch.ones(3, 4), "b": torch.ones(4)}, {"w": fz.P(None, "data"), "b": fz.P()}, mesh)
    {'w': Sharded(float32[3, 4], P(None, 'data')), 'b': Sharded(float32[4], P())}
    """
    if any(isinstance(leaf, Tensor) and torch_private.is_transformed(leaf) for leaf in trees.flatten(tree).leaves):
        refuse_transform("fz.shard")
    return shard_at(tree, specs, mesh, None)


def refuse_transform(name: str) -> None:
    """Raise if the program calls `name` under a transform of torch.func, which would see a constant."""
    if (torch_private.in_transform() or torch_private.in_dual_level()) and not on_a_rank():
        raise UsageError(
            f"{name} runs on the ranks, where torch.func's grad, jvp and vmap cannot follow it. To differentiate "
            "through training, use fz.grad_through. For one loss, use fz.grad, fz.jvp, fz.hvp or fz.per_example_grads. "
            "In the place of vmap, write a loop."
        )


def shard_at(tree: Tree, specs: Tree, mesh: Mesh, location: Location) -> Tree:
    """`shard`, with the leaves that it moves kept at `location`."""
    flat = trees.flatten(tree)
    return place(flat, specs_for(flat, specs, grid_of(mesh), "specs"), mesh, "fz.shard", location=location)


def unshard(tree: Tree) -> Tree:
    """Replace each `Sharded` with a plain tensor on the CPU. Under a launcher, all ranks must call this.

    >>> fz.unshard(fz.shard(torch.arange(3), fz.P("data"), mesh))
    tensor([0, 1, 2])
    """
    flat = trees.flatten(tree)
    by_mesh: dict[Mesh, dict[int, Sharded]] = {}
    for position, leaf in distinct(flat).items():
        by_mesh.setdefault(leaf.mesh, {})[position] = leaf
    plain: dict[int, Tensor] = {}
    for mesh, leaves in by_mesh.items():
        names = {position: flat.names[position] for position in leaves}
        full_tensors = run(mesh, "fz.unshard", _unshard, leaves, names)
        plain |= {position: marked(full, mark_of(leaves[position])) for position, full in full_tensors.items()}
    return flat.replacing(plain)


def _unshard(rank: Rank, leaves: dict[int, Sharded], names: dict[int, str]) -> dict[int, Tensor]:
    flat = _named(leaves, names)
    require_usable(rank, flat, "The tree")
    rank.checker.barrier(f"fz.unshard of {identity(flat)}", hint="All ranks must call fz.unshard, not only rank 0.")
    rank.transport.name_leaves(names.__getitem__)
    return {position: rank.transport.to_host(full) for position, full in full_tensors_of(rank, leaves) if rank.reports}


def full_tensors_of(rank: Rank, leaves: Mapping[int, Sharded]) -> Iterator[tuple[int, Tensor]]:
    """All-gather the leaves a bucket at a time, and yield each one's position and full tensor."""
    shards = {position: stored(leaf) for position, leaf in leaves.items()}
    return bucketing.gather_in_buckets(rank, shards, {p: layout_of_leaf(leaf) for p, leaf in leaves.items()})


def shard_from(rank: Rank, full: Tensor, layout: Layout) -> Tensor:
    """A copy of this rank's shard of `full`, on its device."""
    return _on_device(rank, full.detach()[layout.slices(rank.index)])


def _on_device(rank: Rank, shard: Tensor) -> Tensor:
    device = shard.device if shard.is_meta else rank.device
    return shard.resolve_conj().resolve_neg().to(device, copy=True, memory_format=torch.contiguous_format)


class Target(NamedTuple):
    """How one leaf is to be placed."""

    name: str
    layout: Layout
    mark: Mark
    location: Location


def place(
    flat: Flat,
    specs: Mapping[int, P],
    mesh: Mesh,
    name: str,
    *,
    must_match: bool = False,
    location: Location | Mapping[int, Location] = None,
) -> Tree:
    """The tree with its arrays in these specs. A leaf that is already there is not copied.

    Leaves that move go to `location`, which may be given by position, or else stay at their own.
    `must_match` refuses plain tensors that differ between launched processes, instead of using rank 0's.
    """
    _require_dense(flat, name)
    targets: dict[int, Target] = {}
    destination: dict[int, int] = {}  # a tensor given twice with one spec is placed once
    seen: dict[tuple[int, P], int] = {}
    for position, spec in specs.items():
        leaf = flat.leaves[position]
        if not (isinstance(leaf, Sharded) and leaf.mesh is mesh and leaf.spec == spec):
            destination[position] = seen.setdefault((id(leaf), spec), position)
            layout = layout_of(leaf.shape, spec, grid_of(mesh))
            wanted = location[position] if isinstance(location, Mapping) else location
            targets.setdefault(
                destination[position], Target(flat.names[position], layout, mark_of(leaf), wanted or location_of(leaf))
            )
    if not targets:
        return flat.rebuild(flat.leaves)
    moving = {p: flat.leaves[p] for p in targets if isinstance(flat.leaves[p], Sharded)}
    plain = {p: flat.leaves[p].detach() for p in targets if p not in moving}

    def own(index: int) -> dict[int, Tensor]:
        # Launched processes compare their full tensors; a local worker is sent only its shards.
        return plain if mesh.process_count > 1 else {p: t[targets[p].layout.slices(index)] for p, t in plain.items()}

    placed = run(mesh, name, _place, moving, targets, name, must_match, own=own)
    return flat.rebuild(placed[destination[p]] if p in destination else x for p, x in enumerate(flat.leaves))


def _place(
    rank: Rank,
    plain: dict[int, Tensor],
    moving: dict[int, Sharded],
    targets: dict[int, Target],
    name: str,
    must_match: bool,
) -> dict[int, Sharded]:
    """Each rank's part of `place`: shard the `plain` tensors, and gather the `moving` leaves to shard them anew."""
    flat = _named(moving, {position: targets[position].name for position in moving})
    require_usable(rank, flat, f"The tree given to {name}", abstract=True)
    launched = rank.mesh.process_count > 1
    facts = [(t.name, t.layout.shape, t.layout.spec, t.mark) for t in targets.values()]
    checksums = rank.checker.barrier(
        f"{name} of {len(targets)} leaves #{digest((facts, [(t.dtype, t.is_meta) for t in plain.values()])):x}"
        f" {identity(flat)}",
        {position: checksum(full) for position, full in plain.items() if launched},
        hint="The leaves' paths, shapes, dtypes and specs must be the same on all ranks.",
    )
    unequal = {
        position for position in checksums[0] if any(other[position] != checksums[0][position] for other in checksums)
    }
    refuse(
        f"{name} takes global tensors, but these differ between the processes",
        [targets[position].name for position in sorted(unequal) if must_match],
        "Build them from one seed on every process, or make each rank's values inside the function.",
    )
    placed = {}

    def put(position: int, shard: Tensor) -> None:
        placed[position] = from_shard(rank, shard, *targets[position][1:])

    rank.transport.name_leaves(lambda position: targets[position].name)
    for position, tensor in plain.items():
        if position in unequal:
            with rank.checker.committed():
                tensor = (
                    rank.transport.carrying([position]).broadcast(_on_device(rank, tensor), rank.grid.names, 0).wait()
                )
        put(position, shard_from(rank, tensor, targets[position].layout) if launched else _on_device(rank, tensor))
    with rank.checker.committed():
        for position, full in full_tensors_of(rank, moving):
            put(position, shard_from(rank, full, targets[position].layout))
    return placed


def _named(leaves: Mapping[int, Sharded], names: Mapping[int, str]) -> Flat:
    return trees.listed([(names[position],) for position in leaves], list(leaves.values()))


def _require_dense(flat: Flat, name: str) -> None:
    problems = []
    for position, leaf in enumerate(flat.leaves):
        if isinstance(leaf, np.ndarray):
            problems.append(f"{flat.names[position]}: a NumPy array; use torch.from_numpy")
        elif isinstance(leaf, torch.nn.Module):
            problems.append(f"{flat.names[position]}: a module; use the params from fz.functional(module)")
        elif isinstance(leaf, Tensor) and hasattr(type(leaf), "device_mesh"):
            problems.append(f"{flat.names[position]}: a DTensor; use fz.from_dtensor")
        elif isinstance(leaf, Tensor) and type(leaf).__module__.startswith("torchao."):
            problems.append(f"{flat.names[position]}: torchao's {type(leaf).__name__}; use its .dequantize()")
        elif isinstance(leaf, Tensor) and (leaf.layout != torch.strided or leaf.is_quantized or leaf.is_nested):
            problems.append(f"{flat.names[position]}: a sparse, nested or quantised tensor; make it dense")
    refuse(f"{name} cannot place these leaves", problems, "Each leaf that holds numbers must be a dense tensor.")
