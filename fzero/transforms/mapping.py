"""A function over the leaves of sharded trees."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.comm.equality import SameOnAllProcesses, require_equal
from fzero.comm.placement import full_tensors_of, shard_from
from fzero.errors import UsageError, refuse, require_callable
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import run
from fzero.runtime.rank import Rank
from fzero.runtime.signals import interruptible
from fzero.sharding.layout import Layout, layout_of
from fzero.sharding.propagation import Cut, Cuts, ShardView
from fzero.sharding.sharded import (
    Mark,
    Sharded,
    are_same,
    describe,
    from_shard,
    identity,
    layout_of_leaf,
    mark_of,
    marked,
    mesh_of,
    private_copy,
    require_usable,
    shard_of,
)
from fzero.sharding.specs import P, axes_by_dim, axes_of, is_array, spec_of
from fzero.transforms.pairing import columns_of, placed_alike, spec_like
from fzero.transforms.reductions.exchange import SAME_ON_EVERY_RANK, Awaited
from fzero.transforms.reductions.mode import Reducing, values_of
from fzero.tree import Flat, Tree


def tree_map(fn: Callable[..., Any], tree: Tree, /, *rest: Tree) -> Tree:
    """`fn` on the corresponding leaves of trees with one structure. Each rank computes only its own shards.

    The shards come under the leaf's global shape. `fn` may work on each element, or along dimensions that are not
    split, such as the rows of `per_example_grads`. A reduction such as `sum`, `norm`, `var`, `max` or `any` gives the
    full leaf's result along any dimension, and the leaves share its collectives. Any other operation across shards
    raises, and so does a random draw.

    Where any tree has None, as gradients do for frozen leaves, the first tree's leaf is kept. So are its ties and
    marks.

    >>> params = fz.shard({"w": torch.ones(3), "count": torch.tensor(7)}, fz.P(), mesh)
    >>> fz.unshard(fz.tree_map(lambda p, g: p - 0.5 * g, params, {"w": torch.arange(3.0), "count": None}))
    {'w': tensor([1.0000, 0.5000, 0.0000]), 'count': tensor(7)}
    >>> fz.tree_map(lambda x: x.norm().item(), fz.shard([torch.tensor([3.0, 4.0])], fz.P("data"), mesh))
    [5.0]
    """
    require_callable("tree_map's fn", fn)
    first, columns = columns_of("fz.tree_map", tree, rest)
    ties = [first.first_places[p] if is_array(leaf) else p for p, leaf in enumerate(first.leaves)]
    refuse(
        "fz.tree_map's first tree has one leaf in two places, where another tree has two",
        [
            f"{first.names[t]} and {first.names[p]}"
            for p, t in enumerate(ties)
            if not all(are_same(c[p], c[t]) for c in columns)
        ],
        "Put one leaf in both places there too, as gradients and fz.randn_like do.",
    )
    live = [p for p, t in enumerate(ties) if p == t and all(column[p] is not None for column in columns)]
    rows = [tuple(column[p] for column in columns) for p in live]
    mesh = mesh_of(leaf for column in columns for leaf in column)
    if mesh is None:
        results = [_marked_like(row[0], fn(*row)) for row in rows]
    else:
        names = [first.names[p] for p in live]
        results = run(mesh, "fz.tree_map", _map, fn, placed_alike(names, rows, mesh, "fz.tree_map"), names)
    mapped = dict(zip(live, results, strict=True))
    return first.rebuild(mapped.get(t, first.leaves[t]) for t in ties)


def _marked_like(leaf: Any, result: Any) -> Any:
    """`result`, with `leaf`'s mark if it is a tensor that needs no gradient and no transform is running."""
    keeps = isinstance(leaf, Tensor) and isinstance(result, Tensor) and not torch_private.in_transform()
    return marked(result, mark_of(leaf)) if keeps and not result.requires_grad else result


def _map(rank: Rank, fn: Callable[..., Any], rows: list[list[Any]], names: list[str]) -> list[Any]:
    """`tree_map` on one rank: `fn` on each row of corresponding leaves, and then checks that the ranks agree."""
    flat = trees.flatten(dict(zip(names, rows, strict=True)))
    require_usable(rank, flat, "fz.tree_map's tree")
    rank.checker.barrier(f"fz.tree_map of {identity(flat)}")
    # A dimension of length 1 may be broadcast or squeezed away, so it cannot stay split.
    degenerate = {id(x): x for x in flat.leaves if isinstance(x, Sharded) and _is_degenerate(layout_of_leaf(x))}
    full_tensors = dict(full_tensors_of(rank, degenerate))
    same = SameOnAllProcesses(
        rank,
        "fz.tree_map's function uses a tensor that differs between the processes: {}. "
        "Build it from one seed on every process, or fz.shard it, which takes rank 0's.",
    )
    operands: dict[int, weakref.ref[Tensor]] = {}

    def note_operand(tensor: Tensor) -> None:
        """Checksum a full tensor that `fn` uses, to compare it between processes.

        Each rank uses only its own part of it, so a difference would not show in the results.
        """
        is_new = id(tensor) not in operands or operands[id(tensor)]() is not tensor
        if rank.mesh.process_count > 1 and is_new:
            operands[id(tensor)] = weakref.ref(tensor)
            same.add(f"operand {len(same.checksums) + 1}, of shape {tuple(tensor.shape)}, at {mode.leaf}", tensor)

    rank.collectives.forbidden_by = "fz.tree_map"
    mode = Reducing(rank, note_operand)
    results: list[Any] = [None] * len(rows)
    unfinished: dict[int, Flat] = {}  # the results that wait for a reduction

    def keep(index: int, result: Flat) -> None:
        for leaf in result.leaves:
            if _is_full(leaf) and _will_be_split(rows[index], leaf):
                note_operand(leaf)
        results[index] = result.rebuild([_as_leaf(rank, rows[index], leaf) for leaf in result.leaves])

    def map_row(index: int) -> None:
        given = [_as_tensor(rank, x, full_tensors) if isinstance(x, Sharded) else x for x in rows[index]]
        with _at_leaf(mode, names[index]):
            with torch.no_grad(), mode:
                result = interruptible(fn, *given)
            unfinished[index] = trees.flatten(result)
            if not any(isinstance(values_of(leaf), Awaited) for leaf in unfinished[index].leaves):
                keep(index, unfinished.pop(index))

    mode.run(fn, [functools.partial(map_row, index) for index in range(len(rows))])
    for index in list(unfinished):
        with _at_leaf(mode, names[index]):
            keep(index, unfinished.pop(index))
    made = trees.flatten(dict(zip(names, results, strict=True)))
    sharded = {name: x for name, x in zip(made.names, made.leaves, strict=True) if isinstance(x, Sharded)}
    same.compare_at_next_barrier()
    rank.checker.barrier(
        f"the end of fz.tree_map's operations #{digest((mode.trace, [describe(x) for x in sharded.values()])):x}",
        hint=SAME_ON_EVERY_RANK,
    )
    for axes in rank.grid.subsets():
        split_along = rank.grid.others(axes)
        copies = {name: shard_of(x) for name, x in sharded.items() if layout_of_leaf(x).axes == split_along}
        require_equal(
            rank, {f"fz.tree_map's {n} differs between ranks that hold copies.": x for n, x in copies.items()}, axes
        )
    return results


@contextlib.contextmanager
def _at_leaf(mode: Reducing, name: str) -> Iterator[None]:
    """Name the leaf in the block's errors."""
    mode.leaf = name
    try:
        yield
    except UsageError as error:
        raise UsageError(f"At {name}: {error}") from None
    except Exception as error:
        error.add_note(f"fz.tree_map was at {name}.")
        raise


def _is_full(result: Any) -> bool:
    """Whether `result` is a plain tensor with a dimension that could be split."""
    return isinstance(result, Tensor) and not isinstance(result, ShardView) and result.ndim > 0


def _will_be_split(row: list[Any], result: Tensor) -> bool:
    return spec_like(next((x for x in row if isinstance(x, Sharded)), None), result.shape) != P()


@functools.lru_cache(maxsize=4096)
def _is_degenerate(layout: Layout) -> bool:
    """Whether a leaf is split along a dimension of length 1, or is split and empty."""
    dims = zip(layout.shape, axes_by_dim(layout.spec, len(layout.shape)), strict=True)
    return any(axes and (length == 1 or 0 in layout.shape) for length, axes in dims)


@functools.lru_cache(maxsize=4096)
def _cuts_of(layout: Layout, rank: int) -> Cuts:
    dims = zip(axes_by_dim(layout.spec, len(layout.shape)), layout.shape, layout.slices(rank), strict=True)
    return tuple((Cut(axes, length, own.start, own.stop),) if axes else () for axes, length, own in dims)


def _as_tensor(rank: Rank, leaf: Sharded, full_tensors: dict[int, Tensor]) -> Tensor:
    """The tensor that the user's function gets for a leaf. It is a copy, since the function may write to it."""
    if id(leaf) in full_tensors or not axes_of(leaf.spec):
        return private_copy(full_tensors.get(id(leaf), shard_of(leaf)))
    return ShardView(private_copy(shard_of(leaf)), leaf.shape, _cuts_of(layout_of_leaf(leaf), rank.index))


def _as_leaf(rank: Rank, row: list[Any], result: Any) -> Any:
    """A result of the user's function, as a `Sharded` if it is a tensor."""
    if not isinstance(result, Tensor):
        return result
    leader = next((x for x in row if isinstance(x, Sharded)), None)
    mark = mark_of(row[0]) if isinstance(row[0], Sharded) else Mark.NONE
    if not isinstance(result, ShardView):
        layout = layout_of(result.shape, spec_like(leader, result.shape), rank.grid)
        return from_shard(rank, shard_from(rank, result, layout), layout, mark)
    if any(cut.length != length for length, cuts in zip(result.shape, result.cuts, strict=True) for cut in cuts):
        raise UsageError("fz.tree_map's function merged a dimension that is split with another. Reshape it back.")
    spec = spec_of([cuts[0].axes if cuts else () for cuts in result.cuts])
    return from_shard(rank, private_copy(result.local.to(rank.device)), layout_of(result.shape, spec, rank.grid), mark)
