"""Splitting a global batch into the ranks' local batches, and those into microbatches."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fzero import tree as trees
from fzero.comm.equality import Checksums, require_equal_leaves
from fzero.errors import MismatchError, refuse
from fzero.runtime.grid import by_value, name_ranks
from fzero.runtime.mesh import Mesh, grid_of
from fzero.runtime.rank import Rank, current_rank
from fzero.sharding.local import Local, without_local
from fzero.sharding.sharded import Sharded
from fzero.training.axes import batch_axes, user_axes
from fzero.training.batch.exchange import first_place, send_to_their_ranks
from fzero.training.batch.ragged import Microbatches, Rows
from fzero.training.config import Config
from fzero.tree import Flat, Tree

Shape = tuple[int, ...]
T = TypeVar("T")

_OTHER_WAYS = (
    "A list with one entry for each example goes in fz.rows(list). "
    "A batch that cannot be cut by row, such as packed sequences, goes in fz.microbatches([...])."
)


def is_strings(node: Any) -> bool:
    return type(node) in (list, tuple) and len(node) > 0 and all(isinstance(item, str) for item in node)


def has_rows(leaf: Any) -> bool:
    """Whether `leaf` has an entry for each example, and so is split with the batch."""
    return is_strings(leaf) or isinstance(leaf, Rows) or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0)


class Microbatch(NamedTuple):
    """The rows of one forward and backward pass on one rank."""

    batch: Tree
    rows: int | None  # None if it is ready-made, and its tensors do not agree on them

    def on(self, device: torch.device) -> Tree:
        """A copy of the microbatch on `device`, which the loss_fn may write to."""
        return _copy_to(device, self.batch)

    def only(self, rows: Sequence[int]) -> "Microbatch":
        """A microbatch of these rows of this one. A row may repeat."""

        def pick(leaf: Any) -> Any:
            if isinstance(leaf, Rows):
                return Rows([leaf.entries[row] for row in rows])
            if is_strings(leaf):
                return type(leaf)(leaf[row] for row in rows)
            return leaf[list(rows)] if has_rows(leaf) else leaf

        return Microbatch(trees.map_leaves(pick, self.batch, is_strings), len(rows))


def _copy_to(device: torch.device, batch: Tree) -> Tree:
    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            moved = leaf.detach().to(device, copy=True, non_blocking=device.type == "cuda")
            return moved.requires_grad_(leaf.requires_grad)
        if isinstance(leaf, Rows):
            return [_copy_to(device, entry) for entry in leaf.entries]
        # Such as a graph, or a packed sequence, whose batch_sizes must stay on the CPU.
        if isinstance(leaf, PackedSequence) or (_hides_tensors(leaf) and callable(getattr(leaf, "to", None))):
            return copy.deepcopy(leaf).to(device)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return trees.map_leaves(copy_leaf, batch, lambda node: isinstance(node, PackedSequence))


class BatchInfo(NamedTuple):
    """What a process says about the batch that it was given."""

    is_own: bool  # whether it is this process's own, from fz.local
    rows: int  # a ready-made microbatch with no rows of its own counts as one
    microbatch_count: int  # of its own that are not empty; processes may split one batch into different numbers
    checksums: Checksums
    has_sequences: bool  # whether a row is more than one number
    const_shapes: tuple[Shape, ...] = ()  # only from a rank that runs a single row: see consts.py
    source: str = ""  # see `Local`


class GlobalBatch:
    """What all ranks have said about the batch of the running call. `global_size` fills it in."""

    rows = 0
    infos: Sequence[BatchInfo] = ()


class LocalBatch(NamedTuple):
    """One rank's part of a batch."""

    microbatches: list[Microbatch]
    info: BatchInfo
    is_ready_made: bool = False
    compared: Sequence[Any] = ()  # the leaves of the given batch, if other processes must have the same
    given: int = 0  # how many rows or ready-made microbatches an `fz.local` batch had, before any were dealt out
    in_turn: bool = False  # whether the ranks take the batch's microbatches in turn, and not each a run of them

    def in_order(self, ranks: Sequence[Sequence[T]]) -> list[T]:
        """From each rank's value for each of its microbatches, one list in the order of the batch."""
        if not self.in_turn:
            return list(itertools.chain(*ranks))
        return [own[index] for index in range(max(map(len, ranks))) for own in ranks if index < len(own)]


def splitter(batch: Tree, mesh: Mesh, config: Config) -> Callable[[int], LocalBatch]:
    """A function from a rank to its local batch. A launched rank runs it itself, so that all ranks hear of an error."""
    grid = grid_of(mesh)
    axes = batch_axes(grid)
    launched, size = mesh.process_count > 1, config.microbatch_size

    def local_batch(rank: int) -> LocalBatch:
        given = without_local(batch)
        is_own = _is_local(batch) and launched
        ranks, index = (1, 0) if is_own else (grid.size(axes), grid.index(rank, axes))
        if size is None and isinstance(given, Microbatches):
            microbatches, rows = _split_ready_made(given, ranks, index)
        elif size is None:
            microbatches, rows = _split_by_row(given, ranks, index, config.microbatches)
        elif is_own and (running := current_rank()) is not None:  # `trainer.plan` has no other processes
            microbatches, rows = _deal_local(running, given, size)
        else:
            microbatches, rows = _deal(given, ranks, index, size)
        count = sum(microbatch.rows != 0 for microbatch in microbatches)
        has_sequences = any(getattr(leaf, "ndim", 0) > 1 for leaf in trees.flatten(given).leaves)
        compared = _all_leaves(given) if launched and (not is_own or user_axes(grid)) else []
        own_count = _length_of(given) if is_own else 0
        source = batch.source if isinstance(batch, Local) else ""
        info = BatchInfo(is_own, rows, count, Checksums.of(compared), has_sequences, source=source)
        return LocalBatch(microbatches, info, isinstance(given, Microbatches), compared, own_count, size is not None)

    return local_batch


def global_size(rank: Rank, own: LocalBatch, infos: list[BatchInfo]) -> tuple[int, int]:
    """How many rows and microbatches the global batch has. Raise if the processes' batches are inconsistent."""
    grid = rank.grid
    if len(sources := by_value({peer: info.source for peer, info in enumerate(infos) if info.source})) > 1:
        lines = "".join(f"\n  {name_ranks(ranks)}: {source}" for source, ranks in list(sources.items())[:4])
        raise MismatchError(
            f"The processes have parts of different batches, so examples would repeat or be lost:{lines}\n"
            "Give fz.loader the whole data set, and the same seed and start, on every process."
        )
    is_own = all(info.is_own for info in infos)
    fix = (
        f"Ranks that differ only along {', '.join(user_axes(grid))} must load the same rows."
        if is_own
        else "Pass the same global batch on every process, or pass each one's own as fz.local(batch)."
    )
    require_equal_leaves(
        rank,
        own.compared,
        [(info._replace(microbatch_count=0, checksums=Checksums(), const_shapes=()), info.checksums) for info in infos],
        user_axes(grid) if is_own else grid.names,
        lambda ranks, first: MismatchError(f"The batch on {name_ranks(ranks)} differs from rank {first}'s. {fix}"),
    )
    counted = [infos[peer] for peer in grid.groups(batch_axes(grid))[0]]
    batch = rank.call_state(GlobalBatch)
    batch.infos, batch.rows = infos, sum(info.rows for info in counted) if is_own else infos[0].rows
    return batch.rows, sum(info.microbatch_count for info in counted)


def _split_by_row(batch: Tree, ranks: int, index: int, per_rank: int) -> tuple[list[Microbatch], int]:
    """The microbatches of the rank at `index`, and the rows of the batch."""
    flat = _flatten(batch)
    rows = _count_rows(flat)
    if rows is None:  # with nothing to split, all microbatches count alike
        rows = ranks * per_rank
    local_rows = _split(range(rows), ranks)[index]
    return [_cut(flat, cut) for cut in _split(local_rows, per_rank)], rows


def _cut(batch: Flat, rows: range) -> Microbatch:
    return Microbatch(batch.rebuild(x[rows.start : rows.stop] if has_rows(x) else x for x in batch.leaves), len(rows))


def ready_made(batch: Microbatches) -> list[Microbatch]:
    """All the microbatches of a batch that is made of them."""
    microbatches = []
    for entry in batch.entries:
        leaves = _flatten(entry).leaves
        lengths = {len(leaf) for leaf in leaves if has_rows(leaf)}
        agree = len(lengths) == 1 and not any(map(_hides_tensors, leaves))
        microbatches.append(Microbatch(entry, lengths.pop() if agree else None))
    return microbatches


def _split_ready_made(batch: Microbatches, ranks: int, index: int) -> tuple[list[Microbatch], int]:
    """The ready-made microbatches of the rank at `index`, and the rows of the batch."""
    microbatches = ready_made(batch)
    own = _split(range(len(microbatches)), ranks)[index]
    return microbatches[own.start : own.stop], _rows_of(microbatches)


def _rows_of(microbatches: list[Microbatch]) -> int:
    return sum(1 if microbatch.rows is None else microbatch.rows for microbatch in microbatches)


def _deal(batch: Tree, ranks: int, index: int, size: int) -> tuple[list[Microbatch], int]:
    """The turns of the rank at `index` among the batch's microbatches of `size` rows, and the rows of the batch."""
    if (uncut := _uncut(batch)) is not None:
        return uncut[index::ranks], _rows_of(uncut)
    flat = _flatten(batch)
    rows = range(_count_rows(flat) or 0)
    return [_cut(flat, rows[start : start + size]) for start in rows[index * size :: ranks * size]], len(rows)


def _length_of(batch: Tree) -> int:
    """The rows of a batch, or its microbatches if it is not cut by row."""
    uncut = _uncut(batch)
    return _count_rows(_flatten(batch)) or 0 if uncut is None else len(uncut)


def _uncut(batch: Tree) -> list[Microbatch] | None:
    """Those microbatches that are not empty, of a batch that is not cut by row. None for any other batch."""
    if isinstance(batch, Microbatches):
        return [microbatch for microbatch in ready_made(batch) if microbatch.rows != 0]
    return [Microbatch(batch, 1)] if _count_rows(_flatten(batch)) is None else None


def _deal_local(rank: Rank, batch: Tree, size: int) -> tuple[list[Microbatch], int]:
    """`_deal` for the batch that all processes' own make together. The rows that it gives are this process's."""
    flat, uncut = trees.flatten(batch, is_strings), _uncut(batch)
    if uncut is not None:
        start = first_place(rank, len(uncut), "ready-made microbatches")
        pieces = dict(enumerate(uncut, start))
    else:
        rows = range(_count_rows(flat) or 0)
        shapes = [
            f"{name}: {list(getattr(x, 'shape', ())[1:])}" for name, x in zip(flat.names, flat.leaves, strict=True)
        ]
        start = first_place(rank, len(rows), f"rows of {', '.join(shapes)}")
        places = range(start // size, -(-(start + len(rows)) // size) if rows else 0)
        pieces = {p: _cut(flat, rows[max(0, p * size - start) : (p + 1) * size - start]) for p in places}
    microbatches = [_joined(parts) for parts in send_to_their_ranks(rank, pieces)]
    return microbatches, _rows_of(microbatches)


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
    return Microbatch(flats[0].rebuild(map(join, *(flat.leaves for flat in flats))), _rows_of(parts))


def _split(rows: range, parts: int) -> list[range]:
    """Split `rows` into nearly equal parts, as `torch.tensor_split` does."""
    size, extra = divmod(len(rows), parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return [rows[start:stop] for start, stop in itertools.pairwise(edges)]


def _all_leaves(batch: Tree) -> list[Any]:
    """The leaves, with those inside each fz.rows or fz.microbatches between two marks."""
    leaves = trees.flatten(batch, is_strings).leaves
    nested = (["(", *_all_leaves(x.entries), ")"] if isinstance(x, Rows | Microbatches) else [x] for x in leaves)
    return list(itertools.chain.from_iterable(nested))


def _is_local(batch: Tree) -> bool:
    flat = trees.flatten(batch, is_strings)
    is_local = any(isinstance(leaf, Local) for leaf in flat.leaves)
    refuse(
        "Only part of the batch is marked with fz.local; these leaves are not",
        [name for name, leaf in zip(flat.names, flat.leaves, strict=True) if is_local and has_rows(leaf)],
        "Wrap the whole batch in fz.local, or pass these as consts, after the batch.",
    )
    return is_local


def _flatten(batch: Tree) -> Flat:
    """Flatten a batch, and refuse leaves that no batch may hold."""
    flat = trees.flatten(batch, is_strings)
    named = list(zip(flat.names, flat.leaves, strict=True))
    refuse(
        "The batch has sharded leaves",
        [name for name, leaf in named if isinstance(leaf, Sharded)],
        "A batch is cut for you: pass plain tensors. Sharded weights go in consts, after the batch.",
    )
    refuse(
        "The batch has fz.microbatches or fz.local inside it",
        [name for name, leaf in named if isinstance(leaf, Microbatches | Local)],
        "They go around the whole batch, as in fz.microbatches([...]) or fz.local(fz.microbatches([...])).",
    )
    return flat


def _count_rows(flat: Flat) -> int | None:
    """The number of rows that the leaves share, or None if none has rows. Refuse a batch that cannot be split."""
    named = list(zip(flat.names, flat.leaves, strict=True))
    refuse(
        "The batch has leaves that hold tensors but cannot be cut by row",
        [f"{name}: {type(leaf).__name__}" for name, leaf in named if _hides_tensors(leaf) or _is_sparse(leaf)],
        f"Use dense tensors in dicts, tuples or dataclasses, or pass these as consts, after the batch. {_OTHER_WAYS}",
    )
    lengths = [(name, len(leaf)) for name, leaf in named if has_rows(leaf)]
    if len({rows for _, rows in lengths}) > 1:
        refuse(
            "The batch's leaves have unequal numbers of rows",
            [f"{name}: {rows} rows" for name, rows in lengths],
            f"Dimension 0 must be the batch. Pass what all rows share as consts, after the batch. {_OTHER_WAYS}",
        )
    rows = lengths[0][1] if lengths else None
    if any(not has_rows(leaf) for leaf in flat.leaves):
        _refuse_plain_columns(flat.rebuild(flat.leaves), rows)
    return rows


def _refuse_plain_columns(batch: Tree, rows: int | None) -> None:
    """Refuse a plain list with a number for each row: it is not split, so it would not line up with the tensors."""

    def is_column(node: Any) -> bool:
        if type(node) not in (list, tuple) or len(node) < 2:
            return False
        fits = len(node) == rows or (rows is None and type(node) is list)
        return fits and not any(map(has_rows, trees.flatten(node, is_strings).leaves))

    flat = trees.flatten(batch, is_column)
    refuse(
        "The batch has lists or tuples that seem to hold a value for each row, but would not be cut",
        [name for name, leaf in zip(flat.names, flat.leaves, strict=True) if is_column(leaf)],
        f"If every microbatch needs all of one, pass it as a const, after the batch. {_OTHER_WAYS}",
    )


def _is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout != torch.strided


def _hides_tensors(leaf: Any) -> bool:
    """Whether `leaf` is an object that holds tensors, and is no pytree."""
    if isinstance(leaf, Tensor | Rows):
        return False
    attributes = trees.flatten(getattr(leaf, "__dict__", None)).leaves if not isinstance(leaf, type) else []
    return any(isinstance(value, Tensor) and value.ndim > 0 for value in attributes)
