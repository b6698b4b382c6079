"""Splitting a global batch into the ranks' local batches, and those into microbatches."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from fzero import tree as trees
from fzero.comm.equality import Checksums, require_equal_leaves
from fzero.errors import MismatchError, refuse
from fzero.runtime.grid import by_value, name_ranks
from fzero.runtime.mesh import Mesh, grid_of
from fzero.runtime.rank import Rank, current_rank
from fzero.sharding.local import Local, without_local
from fzero.training.axes import batch_axes, user_axes
from fzero.training.batch.dealing import deal, deal_local, length_of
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
from fzero.training.config import Config
from fzero.tree import Tree

Shape = tuple[int, ...]
T = TypeVar("T")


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
            microbatches, rows = deal_local(running, given, size)
        else:
            microbatches, rows = deal(given, ranks, index, size)
        count = sum(microbatch.rows != 0 for microbatch in microbatches)
        has_sequences = any(getattr(leaf, "ndim", 0) > 1 for leaf in trees.flatten(given).leaves)
        compared = _all_leaves(given) if launched and (not is_own or user_axes(grid)) else []
        own_count = length_of(given) if is_own else 0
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
    flat = flatten_batch(batch)
    rows = count_rows(flat)
    if rows is None:  # with nothing to split, all microbatches count alike
        rows = ranks * per_rank
    local_rows = _split(range(rows), ranks)[index]
    return [cut_rows(flat, cut) for cut in _split(local_rows, per_rank)], rows


def _split_ready_made(batch: Microbatches, ranks: int, index: int) -> tuple[list[Microbatch], int]:
    """The ready-made microbatches of the rank at `index`, and the rows of the batch."""
    microbatches = ready_made(batch)
    own = _split(range(len(microbatches)), ranks)[index]
    return microbatches[own.start : own.stop], total_rows(microbatches)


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
