"""The arithmetic of a mesh: which rank sits where."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
Axes = tuple[str, ...]


@dataclass(frozen=True)
class Grid:
    """A mesh's named axes and their sizes. Ranks are numbered in row-major order: the last axis varies fastest."""

    names: Axes
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, sizes: Mapping[str, int]) -> "Grid":
        return cls(tuple(sizes), tuple(sizes.values()))

    def size(self, axes: Iterable[str] | None = None) -> int:
        """The number of ranks along `axes`, or in the whole grid."""
        return math.prod(self.sizes if axes is None else (self.sizes[self.names.index(a)] for a in axes))

    def index(self, rank: int, axes: Iterable[str]) -> int:
        """The position of `rank` along `axes`, of which the first is the most significant."""
        index = 0
        for axis in axes:
            dim = self.names.index(axis)
            stride = math.prod(self.sizes[dim + 1 :])
            index = index * self.sizes[dim] + rank // stride % self.sizes[dim]
        return index

    def active(self, axes: Iterable[str]) -> Axes:
        """Those of `axes` that have several ranks, in the mesh's order."""
        wanted = set(axes)
        return tuple(a for a, size in zip(self.names, self.sizes, strict=True) if size > 1 and a in wanted)

    def others(self, axes: Iterable[str]) -> Axes:
        """The axes that have several ranks and are not among `axes`."""
        return self.active(set(self.names) - set(axes))

    def groups(self, axes: Axes) -> list[list[int]]:
        """All ranks, in groups whose members differ only along `axes`."""
        others = self.others(axes)
        groups: list[list[int]] = [[] for _ in range(self.size(others))]
        for rank in range(self.size()):
            groups[self.index(rank, others)].append(rank)
        return groups

    def subsets(self) -> list[Axes]:
        """Every set of axes over which data can move."""
        axes = self.active(self.names)
        return [subset for count in range(len(axes)) for subset in itertools.combinations(axes, count + 1)]

    def __str__(self) -> str:
        return f"Mesh({', '.join(f'{a}={size}' for a, size in zip(self.names, self.sizes, strict=True))})"


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in words, for a message: 'rank 2', or 'ranks 0-3, 7'."""
    ordered = sorted(ranks)
    # Within a run of consecutive ranks, a rank minus its position is constant.
    runs = [[r for _, r in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    listed = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def by_value(values: Mapping[int, T]) -> dict[T, list[int]]:
    """Group ranks by their value: turn {rank: value} into {value: ranks}."""
    groups: dict[T, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return groups
