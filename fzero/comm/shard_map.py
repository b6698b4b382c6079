"""Running a function on each rank's shards."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.comm.collectives import all_gather
from fzero.comm.equality import require_equal
from fzero.comm.placement import place, shard_from
from fzero.errors import refuse, require_callable
from fzero.runtime.grid import Axes
from fzero.runtime.mesh import Mesh, grid_of, run
from fzero.runtime.rank import Rank
from fzero.runtime.signals import interruptible
from fzero.sharding.layout import Layout, Shape, layout_of
from fzero.sharding.sharded import distinct, from_shard, identity, private_copy, require_usable, shard_of
from fzero.sharding.specs import P, axes_by_dim, specs_for
from fzero.tree import Tree


def shard_map(f: Callable[..., Tree], mesh: Mesh, *, in_specs: Tree, out_specs: Tree) -> Callable[..., Tree]:
    """Turn `f`, which works on one rank's shards, into a function of global tensors.

    The result takes `Sharded` or plain tensors, cut as `in_specs` says: one spec for all arguments, or a tuple
    with a prefix for each. It returns `Sharded` tensors: the ranks' outputs, concatenated as `out_specs` says.
    An output must be equal along each axis that its spec does not name, or the call raises.

    >>> total = fz.shard_map(lambda x: fz.psum(x.sum(), "data"), mesh, in_specs=fz.P("data"), out_specs=fz.P())
    >>> fz.unshard(total(torch.arange(5)))
    tensor(10)
    """
    require_callable("shard_map's f", f)
    grid = grid_of(mesh)

    @functools.wraps(f, updated=())
    def mapped(*args: Any) -> Tree:
        flat = trees.flatten(args)
        one_argument = len(args) == 1 and not (type(in_specs) in (tuple, list) and len(in_specs) == 1)
        specs = specs_for(flat, (in_specs,) if one_argument else in_specs, grid, "in_specs", ties=False)
        return run(mesh, "fz.shard_map", _map, f, place(flat, specs, mesh, "fz.shard_map", must_match=True), out_specs)

    return mapped


def _map(rank: Rank, f: Callable[..., Tree], args: tuple[Any, ...], out_specs: Tree) -> Tree:
    """Each rank's part of `shard_map`: run `f` on copies of its shards, and wrap the outputs as `Sharded` leaves."""
    given = trees.flatten(args)
    require_usable(rank, given, "shard_map's input")
    rank.checker.barrier(f"fz.shard_map on {identity(given)}")
    shards = given.replacing({position: private_copy(shard_of(leaf)) for position, leaf in distinct(given).items()})

    def as_tensor(leaf: Any) -> Any:
        return torch.tensor(leaf) if isinstance(leaf, bool | int | float) else leaf

    flat = trees.flatten(trees.map_leaves(as_tensor, interruptible(f, *shards)))
    refuse(
        "shard_map's function returned leaves that are not dense tensors",
        [
            f"{name}: {type(leaf).__name__}"
            for name, leaf in zip(flat.names, flat.leaves, strict=True)
            if not isinstance(leaf, Tensor) or leaf.layout != torch.strided
        ],
        "Return tensors, numbers or None.",
    )
    specs = specs_for(flat, out_specs, rank.grid, "out_specs", ties=False)
    outputs = [leaf.detach().to(rank.device) for leaf in flat.leaves]
    listed = ", ".join(f"{flat.names[i]}: {x.dtype} of {x.ndim} dims as {specs[i]}" for i, x in enumerate(outputs))
    shapes, ties = zip(
        *rank.checker.barrier(
            f"the end of shard_map's function, which returned ({listed})",
            ([tuple(x.shape) for x in outputs], flat.first_places),
        ),
        strict=True,
    )
    layouts = _layouts(rank, flat.names, specs, shapes)
    _require_copies_equal(rank, flat.names, outputs, layouts)

    results: list[Any] = []
    for i, (output, layout) in enumerate(zip(outputs, layouts, strict=True)):
        first = flat.first_places[i]
        if first != i and specs[first] == specs[i] and all(places[i] == first for places in ties):
            results.append(results[first])
            continue
        if any(each[i] != layout.shard_shape(peer) for peer, each in enumerate(shapes)):
            output = shard_from(rank, _concatenated(output, specs[i]), layout)
        results.append(from_shard(rank, private_copy(output), layout))
    return flat.rebuild(results)


def _layouts(rank: Rank, names: list[str], specs: dict[int, P], shapes: tuple[list[Shape], ...]) -> list[Layout]:
    """The layout of each output, whose shards must fit together like tiles."""
    layouts, problems = [], []
    for i, name in enumerate(names):
        shards = [each[i] for each in shapes]
        lengths = [
            {(rank.grid.index(peer, axes), shard[dim]) for peer, shard in enumerate(shards)}
            for dim, axes in enumerate(axes_by_dim(specs[i], len(shards[0])))
        ]
        if any(len(dict(along)) < len(along) for along in lengths):
            problems.append(f"{name}: {specs[i]}, with shapes {', '.join(map(str, shards))} on the ranks")
        layouts.append(layout_of([sum(n for _, n in along) for along in lengths], specs[i], rank.grid))
    refuse(
        "shard_map's outputs do not fit together as out_specs says",
        problems,
        "Shards may differ in size only in the dimensions that their spec splits.",
    )
    return layouts


def _require_copies_equal(rank: Rank, names: list[str], outputs: list[Tensor], layouts: list[Layout]) -> None:
    """Raise at the next read if an output differs along an axis that its spec does not name."""
    complaints: dict[Axes, dict[str, Tensor]] = {}
    for name, output, layout in zip(names, outputs, layouts, strict=True):
        axes = rank.grid.others(layout.axes)
        complaint = (
            f"shard_map's output {name} is declared {layout.spec}, but differs along {', '.join(axes)}. "
            "Name the axis in out_specs, or reduce with fz.psum; a gradient needs fz.pvary on its input."
        )
        complaints.setdefault(axes, {})[complaint] = output
    for axes, named in complaints.items():
        require_equal(rank, named, axes)


def _concatenated(shard: Tensor, spec: P) -> Tensor:
    """The full tensor, from shards of any lengths."""
    for dim, axes in enumerate(axes_by_dim(spec, shard.ndim)):
        for axis in reversed(axes):
            shard = all_gather(shard, axis, dim=dim)
    return shard
