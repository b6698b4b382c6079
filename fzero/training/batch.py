"""Cutting a batch into one piece for each rank and microbatch."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import MismatchError, refuse
from fzero.ranks.agreement import digest
from fzero.ranks.grid import name_ranks
from fzero.ranks.mesh import Mesh, grid_of
from fzero.ranks.rank import Rank
from fzero.spmd.checks import checksum
from fzero.spmd.local import Local, without_local
from fzero.spmd.sharded import Sharded
from fzero.training.stages import batch_axes, user_axes
from fzero.tree import Flat, Tree


def is_strings(node: Any) -> bool:
    return type(node) in (list, tuple) and len(node) > 0 and all(isinstance(item, str) for item in node)


def has_rows(leaf: Any) -> bool:
    return is_strings(leaf) or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0)


class Piece(NamedTuple):
    batch: Tree
    rows: int

    def on(self, device: torch.device) -> Tree:
        """A copy that the loss_fn may write to."""

        def copy(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                moved = leaf.detach().to(device, copy=True, non_blocking=device.type == "cuda")
                return moved.requires_grad_(leaf.requires_grad)
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

        return trees.map_leaves(copy, self.batch)


class Claim(NamedTuple):
    """What a process says about the batch that it was given."""

    is_own: bool
    rows: int
    checksum: int


class Share(NamedTuple):
    """One rank's part of a batch."""

    pieces: list[Piece]
    claim: Claim


def cutter(batch: Tree, mesh: Mesh, microbatches: int) -> Callable[[int], Share]:
    """A function from a rank to its share. Under a launcher it runs on that rank, so all hear of an error."""
    grid = grid_of(mesh)
    axes, launched = batch_axes(grid), mesh.process_count > 1

    def share(rank: int) -> Share:
        flat = trees.flatten(without_local(batch), is_strings)
        is_own, rows = _is_local(batch) and launched, _count_rows(flat)
        compared = launched and (not is_own or bool(user_axes(grid)))
        total = digest([checksum(leaf) for leaf in flat.leaves]) if compared else 0
        ranks, index = (1, 0) if is_own else (grid.size(axes), grid.index(rank, axes))
        rows = ranks * microbatches if rows is None else rows  # with nothing to cut, all pieces count alike
        pieces = [
            Piece(flat.rebuild(x[cut.start : cut.stop] if has_rows(x) else x for x in flat.leaves), len(cut))
            for cut in _split(_split(range(rows), ranks)[index], microbatches)
        ]
        return Share(pieces, Claim(is_own, rows, total))

    return share


def global_rows(rank: Rank, claims: list[Claim]) -> int:
    """The rows of the global batch, given that the processes' claims are consistent."""
    grid = rank.grid
    is_own = all(claim.is_own for claim in claims)
    for group in grid.groups(user_axes(grid) if is_own else grid.names):
        if differing := [peer for peer in group if claims[peer] != claims[group[0]]]:
            fix = (
                f"Ranks that differ only along {', '.join(user_axes(grid))} must load the same rows."
                if is_own
                else "Pass the same global batch on every process, or pass each one's own as fz.local(batch)."
            )
            raise MismatchError(f"The batch on {name_ranks(differing)} differs from rank {group[0]}'s. {fix}")
    return sum(claims[peer].rows for peer in grid.groups(batch_axes(grid))[0]) if is_own else claims[0].rows


def _split(rows: range, parts: int) -> list[range]:
    """As `torch.tensor_split` cuts."""
    size, extra = divmod(len(rows), parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return [rows[start:stop] for start, stop in itertools.pairwise(edges)]


def _is_local(batch: Tree) -> bool:
    flat = trees.flatten(batch, is_strings)
    is_local = any(isinstance(leaf, Local) for leaf in flat.leaves)
    refuse(
        "Only part of the batch is marked with fz.local; these leaves are not",
        [name for name, leaf in zip(flat.names, flat.leaves, strict=True) if is_local and has_rows(leaf)],
        "Wrap the whole batch in fz.local, or pass these as consts, after the batch.",
    )
    return is_local


def _count_rows(flat: Flat) -> int | None:
    named = list(zip(flat.names, flat.leaves, strict=True))
    refuse(
        "The batch has sharded leaves",
        [name for name, leaf in named if isinstance(leaf, Sharded)],
        "A batch is cut for you: pass plain tensors. Sharded weights go in consts, after the batch.",
    )
    refuse(
        "The batch has leaves that hold tensors but cannot be cut by row",
        [f"{name}: {type(leaf).__name__}" for name, leaf in named if _hides_rows(leaf)],
        "Use dense tensors in dicts, tuples or dataclasses, or pass these whole as consts, after the batch.",
    )
    lengths = [(name, len(leaf)) for name, leaf in named if has_rows(leaf)]
    if len({rows for _, rows in lengths}) > 1:
        refuse(
            "The batch's leaves have unequal numbers of rows",
            [f"{name}: {rows} rows" for name, rows in lengths],
            "Dimension 0 must be the batch. Pass what is not cut by row as consts, after the batch.",
        )
    rows = lengths[0][1] if lengths else None
    if any(
        isinstance(path[-1], int) and not has_rows(x) for path, x in zip(flat.paths, flat.leaves, strict=True) if path
    ):
        _refuse_plain_columns(flat.rebuild(flat.leaves), rows)
    return rows


def _refuse_plain_columns(batch: Tree, rows: int | None) -> None:
    """Numbers pass whole, so a list with one for each row would silently fall out of line with the tensors."""

    def is_plain_list(node: Any) -> bool:
        return type(node) is list and not any(map(has_rows, trees.flatten(node, is_strings).leaves))

    flat = trees.flatten(batch, is_plain_list)
    lists = {name: x for name, x in zip(flat.names, flat.leaves, strict=True) if type(x) is list and len(x) > 1}
    refuse(
        "The batch has lists that seem to hold a value for each row, but would not be cut",
        [name for name, values in lists.items() if rows in (None, len(values))],
        "Make each a tensor, an array or a list of strings alone. If every piece needs all of it, make it a tuple.",
    )


def _hides_rows(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.layout != torch.strided
    return any(isinstance(value, Tensor) and value.ndim > 0 for value in getattr(leaf, "__dict__", {}).values())
