"""Lining up the leaves of several trees, by path and in layout."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from fzero import tree as trees
from fzero.comm.placement import place
from fzero.errors import refuse
from fzero.runtime.mesh import Mesh
from fzero.sharding.sharded import Sharded
from fzero.sharding.specs import P, axes_by_dim, is_array, spec_of
from fzero.tree import Flat, Tree

_COPIED = P()


def columns_of(name: str, tree: Tree, rest: Sequence[Tree]) -> tuple[Flat, list[list[Any]]]:
    """The first tree flattened, and for each tree a list of its leaves in the first tree's order."""
    first, *others = (trees.flatten(each, none_is_leaf=True) for each in (tree, *rest))
    columns = [first.leaves]
    for number, other in enumerate(others, 2):
        problems = trees.differences(first.paths, other.paths)
        refuse(f"{name}'s tree {number} has other leaves than the first", problems, "Put None where one has no value.")
        by_path = dict(zip(other.paths, other.leaves, strict=True))
        columns.append([by_path[path] for path in first.paths])
    return first, columns


def placed_alike(names: list[str], rows: list[tuple[Any, ...]], mesh: Mesh, name: str) -> list[list[Any]]:
    """Put each row of corresponding leaves on the mesh, split as the row's first sharded leaf is: see `spec_like`."""
    paths = [(path,) for path, row in zip(names, rows, strict=True) for _ in row]
    flat = trees.listed(paths, [leaf for row in rows for leaf in row])
    leaders = [next((x for x in row if isinstance(x, Sharded)), None) for row in rows for _ in row]
    specs = {p: spec_like(leaders[p], x.shape) for p, x in enumerate(flat.leaves) if is_array(x)}
    placed = iter(place(flat, specs, mesh, name, must_match=True))
    return [[next(placed) for _ in row] for row in rows]


def spec_like(leader: Sharded | None, shape: Sequence[int]) -> P:
    """The spec that splits `shape` as `leader` is split, in the dimensions whose lengths agree.

    Dimensions are paired from the last, as in broadcasting.
    """
    if leader is None or not shape:
        return _COPIED
    if tuple(shape) == leader.shape:
        return leader.spec
    pairs = zip(reversed(shape), reversed(leader.shape), reversed(axes_by_dim(leader.spec, leader.ndim)), strict=False)
    dims = [axes if length == theirs else () for length, theirs, axes in pairs][::-1]
    return spec_of([()] * (len(shape) - len(dims)) + dims)


def refuse_hidden_numbers(name: str, flat: Flat, also: tuple[type, ...] = ()) -> None:
    """Raise for a leaf that is not a tensor but may hold numbers, such as a module. It would be skipped in silence."""
    refuse(
        f"{name} would skip these leaves, which are neither tensors nor pytrees",
        [
            f"{path}: a {type(leaf).__name__}"
            for path, leaf in zip(flat.names, flat.leaves, strict=True)
            if isinstance(leaf, (Iterable, nn.Module, *also)) and not isinstance(leaf, Tensor | str)
        ],
        "Pass tensors in a dict, a list or a tuple.",
    )
