"""`microbatch_size`: cutting the global batch in one way for every mesh, and dealing the microbatches out in turn."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero import tree as trees
from fzero.comm.equality import checksum
from fzero.errors import refuse
from fzero.runtime.rank import Rank
from fzero.training.batch.exchange import first_place, send_to_their_ranks
from fzero.training.batch.microbatch import (
    Microbatch,
    count_rows,
    cut_rows,
    flatten_batch,
    has_rows,
    is_strings,
    ready_made,
    total_rows,
)
from fzero.training.batch.ragged import Microbatches, Rows
from fzero.tree import Tree


def deal(batch: Tree, ranks: int, index: int, size: int) -> tuple[list[Microbatch], int]:
    """The turns of the rank at `index` among the batch's microbatches of `size` rows, and the rows of the batch."""
    if (uncut := _uncut(batch)) is not None:
        return uncut[index::ranks], total_rows(uncut)
    flat = flatten_batch(batch)
    rows = range(count_rows(flat) or 0)
    return [cut_rows(flat, rows[start : start + size]) for start in rows[index * size :: ranks * size]], len(rows)


def length_of(batch: Tree) -> int:
    """The rows of a batch, or its microbatches if it is not cut by row."""
    if (uncut := _uncut(batch)) is not None:
        return len(uncut)
    return count_rows(flatten_batch(batch)) or 0


def _uncut(batch: Tree) -> list[Microbatch] | None:
    """Those microbatches that are not empty, of a batch that is not cut by row. None for any other batch."""
    if isinstance(batch, Microbatches):
        return [microbatch for microbatch in ready_made(batch) if microbatch.rows != 0]
    return [Microbatch(batch, 1)] if count_rows(flatten_batch(batch)) is None else None


def deal_local(rank: Rank, batch: Tree, size: int) -> tuple[list[Microbatch], int]:
    """`deal` for the batch that all processes' own make together. It counts only the rows dealt to this rank."""
    flat, uncut = trees.flatten(batch, is_strings), _uncut(batch)
    if uncut is not None:
        start = first_place(rank, len(uncut), "ready-made microbatches")
        pieces = dict(enumerate(uncut, start))
    else:
        rows = range(count_rows(flat) or 0)
        shapes = [list(getattr(leaf, "shape", ())[1:]) for leaf in flat.leaves]
        start = first_place(rank, len(rows), "rows of " + ", ".join(map("{}: {}".format, flat.names, shapes)))
        places = range(start // size, -(-(start + len(rows)) // size) if rows else 0)
        pieces = {p: cut_rows(flat, rows[max(0, p * size - start) : (p + 1) * size - start]) for p in places}
    microbatches = [_joined(parts) for parts in send_to_their_ranks(rank, pieces)]
    return microbatches, total_rows(microbatches)


def _joined(parts: list[Microbatch]) -> Microbatch:
    """One microbatch from consecutive parts of it."""
    if len(parts) == 1:
        return parts[0]

    def join(first: Any, *others: Any) -> Any:
        if isinstance(first, Rows):
            return Rows([entry for rows in (first, *others) for entry in rows.entries])
        if is_strings(first):
            return type(first)(itertools.chain(first, *others))
        if not has_rows(first):
            return first
        return torch.cat([first, *others]) if isinstance(first, Tensor) else np.concatenate([first, *others])

    flats = [trees.flatten(part.batch, is_strings) for part in parts]
    columns = zip(flats[0].names, zip(*(flat.leaves for flat in flats), strict=True), strict=True)
    refuse(
        "With microbatch_size, rows of several processes share a microbatch, but these leaves differ between them",
        [name for name, leaves in columns if not has_rows(leaves[0]) and len(set(map(_digest_of, leaves))) > 1],
        "Give each an entry for every row, or cut the batch yourself with fz.local(fz.microbatches([...])).",
    )
    return Microbatch(flats[0].rebuild(map(join, *(flat.leaves for flat in flats))), total_rows(parts))


def _digest_of(leaf: Any) -> int:
    return checksum(leaf.item() if isinstance(leaf, np.generic) else leaf)
