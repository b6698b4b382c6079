"""Hypothesis strategies for meshes, pytrees and specs. fzero's own properties draw from these."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, require_int
from fzero.sharding.specs import P, is_array
from fzero.tree import Tree

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("fz.testing.strategies needs Hypothesis: pip install hypothesis.") from error

__all__ = ["mesh_shapes", "nestings", "pytrees", "shapes", "specs", "tensors"]


class Pair(NamedTuple):
    """A named tuple for `nestings` to draw."""

    left: Any
    right: Any


@dataclasses.dataclass
class Record:
    """A dataclass for `nestings` to draw."""

    weight: Any
    extra: Any


def mesh_shapes(*, min_ranks: int = 1, max_ranks: int = 4) -> st.SearchStrategy[dict[str, int]]:
    """Axis sizes for `fz.Mesh(**axes)`: a "data" axis, alone or after a "replica" axis."""
    counts = range(require_int("min_ranks", min_ranks, 1), require_int("max_ranks", max_ranks, min_ranks) + 1)
    flat = [{"data": ranks} for ranks in counts]
    nested = [{"replica": r, "data": ranks // r} for ranks in counts for r in range(2, ranks) if ranks % r == 0]
    # Hypothesis favours the first, and one rank shows the least.
    return st.sampled_from(sorted(flat + nested, key=lambda axes: math.prod(axes.values()) == 1))


def shapes(*, max_dims: int = 3) -> st.SearchStrategy[tuple[int, ...]]:
    """Small shapes, among them 0-dim and empty ones, and those that split unevenly or have fewer rows than ranks."""
    return st.lists(st.sampled_from([3, 2, 5, 1, 4, 7, 0]), max_size=max_dims).map(tuple)


def tensors(
    shape: Sequence[int] | st.SearchStrategy[Any] | None = None,
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] = torch.float64,
) -> st.SearchStrategy[Tensor]:
    """Tensors of moderate random values. `shape` and `dtype` are values or strategies; the default is `shapes()`."""
    given = [
        x if isinstance(x, st.SearchStrategy) else st.just(x) for x in (shapes() if shape is None else shape, dtype)
    ]
    return st.builds(random_tensor, *given, st.integers(0, 2**16))


def random_tensor(shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return (torch.randn(shape, generator=generator, dtype=wide) / 2).to(dtype)
    return torch.randint(0, 2 if dtype == torch.bool else 5, tuple(shape), generator=generator).to(dtype)


@st.composite
def nestings(draw: st.DrawFn, leaves: Sequence[Any]) -> Tree:
    """Trees of dicts, lists, tuples, named tuples and dataclasses that hold these leaves, written in this order."""
    if not leaves:
        raise UsageError("nestings needs at least one leaf.")
    if len(leaves) == 1 and draw(st.integers(0, 3)) < 3:
        return leaves[0]
    cuts = sorted(draw(st.sets(st.integers(1, len(leaves) - 1), min_size=1, max_size=2))) if leaves[1:] else []
    groups = [leaves[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(leaves)], strict=True)]
    kind: Any = draw(st.sampled_from([dict, list, tuple, *([Pair, Record] if len(groups) == 2 else [])]))
    children = [draw(nestings(group)) for group in groups]
    if kind is dict:
        return dict(zip("zay", children, strict=False))  # not in sorted order
    return kind(*children) if kind in (Pair, Record) else kind(children)


@st.composite
def pytrees(
    draw: st.DrawFn, leaves: st.SearchStrategy[Any] | None = None, *, max_leaves: int = 6, max_ties: int = 2
) -> Tree:
    """Nestings of `leaves`, by default `tensors()`, in which up to `max_ties` further places hold one of them again."""
    drawn = draw(st.lists(tensors() if leaves is None else leaves, min_size=1, max_size=max_leaves))
    tied = draw(st.lists(st.integers(0, len(drawn) - 1), max_size=max_ties))
    order = draw(st.permutations([*range(len(drawn)), *tied]))
    return draw(nestings([drawn[i] for i in order]))


@st.composite
def specs(draw: st.DrawFn, tree: Tree, axes: Iterable[str]) -> Tree:
    """A spec for each leaf of `tree`, or for one tensor. Each of `axes` splits any dimension, or none."""
    flat, names = trees.flatten(tree), list(axes)
    chosen = {}
    for position in dict.fromkeys(flat.first_places):
        ndim = flat.leaves[position].ndim if is_array(flat.leaves[position]) else 0
        entries: list[list[str]] = [[] for _ in range(ndim)]
        for axis in draw(st.permutations(names)):
            dim = draw(st.sampled_from([*range(ndim), *range(ndim), None]))
            if dim is not None:
                entries[dim].append(axis)
        chosen[position] = P(*map(tuple, entries))
    return flat.replacing(chosen)
