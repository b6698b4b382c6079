"""Partition specs: which mesh axes split which dimension of a leaf."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.runtime.grid import Axes, Grid
from fzero.runtime.mesh import Mesh, grid_of
from fzero.runtime.serialization.pickling import Resident
from fzero.tree import Flat, Tree

Entry = str | tuple[str, ...] | None


class P:
    """For each dimension of a leaf, the mesh axis that splits it, several in a tuple, or None.

    Dimensions past the last entry are whole, and the leaf is copied along every axis that is not named.

    >>> fz.P(None, "data"), fz.P("data", None) == fz.P("data")
    (P(None, 'data'), True)
    """

    __slots__ = ("_dims", "_entries")

    def __init__(self, *entries: Entry) -> None:
        dims = [_axes_in(entry) for entry in entries]
        named = [axis for axes in dims for axis in axes]
        if not all(isinstance(axis, str) for axis in named):
            raise UsageError(f"Each entry of P is an axis name, a tuple of them, or None; got {entries!r}.")
        if len(set(named)) < len(named):
            raise UsageError(f"An axis can split only one dimension, but P{entries!r} names one twice.")
        self._entries = tuple(_entry_for(axes) for axes in dims)
        while dims and not dims[-1]:
            dims.pop()
        self._dims: tuple[Axes, ...] = tuple(dims)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, dim: int) -> Entry:
        return self._entries[dim]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, P) and self._dims == other._dims

    def __hash__(self) -> int:
        return hash(self._dims)

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self._entries))})"


def _axes_in(entry: Entry) -> Axes:
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _entry_for(axes: Axes) -> Entry:
    if len(axes) > 1:
        return axes
    return axes[0] if axes else None


def axes_by_dim(spec: P, ndim: int) -> tuple[Axes, ...]:
    """The axes that split each of `ndim` dimensions."""
    return spec._dims + ((),) * (ndim - len(spec._dims))


def axes_of(spec: P) -> Axes:
    return tuple(axis for axes in spec._dims for axis in axes)


def keeping(spec: P, axes: Collection[str]) -> P:
    """`spec` with all other axes left out."""
    return spec_of([tuple(axis for axis in dim if axis in axes) for dim in spec._dims])


def spec_of(dims: Sequence[Axes]) -> P:
    """The shortest spec with these axes on each dimension."""
    return P(*P(*dims)._dims)


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is a tensor, plain or sharded."""
    return isinstance(leaf, Tensor | Resident)


def partition(tree: Tree, mesh: Mesh, axis: str | tuple[str, ...] = "data") -> Tree:
    """The default specs: split dimension 0 of each leaf along `axis`, and copy 0-dim leaves.

    >>> fz.partition({"w": torch.ones(4, 3), "scale": torch.tensor(1.0)}, mesh)
    {'w': P('data'), 'scale': P()}
    """
    split = P(axis)
    if problem := misfit(split, (1,), grid_of(mesh)):
        raise UsageError(f"partition: {problem}. Pass one of its axes as axis=.")
    return trees.map_leaves(lambda leaf: split if getattr(leaf, "ndim", 0) else P(), tree)


def misfit(spec: P, shape: tuple[int, ...], grid: Grid) -> str | None:
    """Why `spec` cannot place a leaf of this shape, if it cannot."""
    if unknown := [axis for axis in axes_of(spec) if axis not in grid.names]:
        return f"{spec} names axis {unknown[0]!r}, which {grid} does not have"
    if len(spec) > len(shape):
        return f"{spec} has more entries than shape {tuple(shape)} has dimensions"
    return None


def specs_for(flat: Flat, specs: Tree, grid: Grid, name: str, *, ties: bool = True) -> dict[int, P]:
    """The spec of each array in `flat`, by position, from a prefix of its tree. None in `specs` means P()."""
    prefix = trees.flatten(specs, none_is_leaf=True)
    given = dict(zip(prefix.paths, prefix.leaves, strict=True))
    refuse(
        f"{name} holds something that is not a spec",
        [f"{trees.dotted(p)}: {s!r}" for p, s in given.items() if s is not None and not isinstance(s, P)],
        'Write each as fz.P("data"), fz.P(None, "data") or fz.P().',
    )
    found: dict[int, P] = {}
    used, problems = set(), []
    for position, (path, leaf) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
        covering = next((path[:depth] for depth in range(len(path) + 1) if path[:depth] in given), None)
        used.add(covering)
        if not is_array(leaf):
            continue
        if covering is None:
            problems.append(f"{flat.names[position]}: has no spec")
            continue
        spec = found[position] = given[covering] or P()
        first = flat.first_places[position]
        if problem := misfit(spec, leaf.shape, grid):
            problems.append(f"{flat.names[position]}: {problem}")
        elif ties and found.get(first, spec) != spec:
            problems.append(f"{flat.names[position]}: {spec}, but it is {flat.names[first]}, with {found[first]}")
    if spare := given.keys() - used:
        empty = _paths_to_nothing(flat)
        problems += [f"{trees.dotted(p)}: a spec for no leaf" for p in given if p in spare and p not in empty]
    refuse(
        f"{name} does not fit the tree on {grid}",
        problems,
        "Give each leaf or subtree one spec, with the mesh's axes and at most one entry a dimension. "
        "fz.partition(tree, mesh) gives the default specs.",
    )
    return found


def _paths_to_nothing(flat: Flat) -> set[trees.Path]:
    """Every node's path, so that a spec may stand for None or an empty container."""

    def is_empty(node: Any) -> bool:
        return node is None or (isinstance(node, dict | list | tuple) and not node)

    paths = trees.flatten(flat.rebuild(flat.leaves), is_empty).paths
    return {path[:depth] for path in paths for depth in range(len(path) + 1)}
