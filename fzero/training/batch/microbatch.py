"""A microbatch, and which leaves of a batch have rows."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fzero import tree as trees
from fzero.errors import refuse
from fzero.sharding.local import Local
from fzero.sharding.sharded import Sharded
from fzero.training.batch.ragged import Microbatches, Rows
from fzero.tree import Flat, Tree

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

    def on(self, device: torch.device, *, contiguous: bool = False) -> Tree:
        """A copy of the microbatch on `device`, which the loss_fn may write to."""
        return _copy_to(device, self.batch, torch.contiguous_format if contiguous else torch.preserve_format)

    def only(self, rows: Sequence[int]) -> "Microbatch":
        """A microbatch of these rows of this one. A row may repeat."""

        def pick(leaf: Any) -> Any:
            if isinstance(leaf, Rows):
                return Rows([leaf.entries[row] for row in rows])
            if is_strings(leaf):
                return type(leaf)(leaf[row] for row in rows)
            return leaf[list(rows)] if has_rows(leaf) else leaf

        return Microbatch(trees.map_leaves(pick, self.batch, is_strings), len(rows))


def _copy_to(device: torch.device, batch: Tree, order: torch.memory_format) -> Tree:
    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            own = torch.preserve_format if _is_sparse(leaf) or leaf.is_nested else order
            moved = leaf.detach().to(device, copy=True, non_blocking=device.type == "cuda", memory_format=own)
            return moved.requires_grad_(leaf.requires_grad)
        if isinstance(leaf, Rows):
            return [_copy_to(device, entry, order) for entry in leaf.entries]
        # Such as a graph, or a packed sequence, whose batch_sizes must stay on the CPU.
        if isinstance(leaf, PackedSequence) or (_hides_tensors(leaf) and callable(getattr(leaf, "to", None))):
            return copy.deepcopy(leaf).to(device)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return trees.map_leaves(copy_leaf, batch, lambda node: isinstance(node, PackedSequence))


def cut_rows(batch: Flat, rows: range) -> Microbatch:
    return Microbatch(batch.rebuild(x[rows.start : rows.stop] if has_rows(x) else x for x in batch.leaves), len(rows))


def ready_made(batch: Microbatches) -> list[Microbatch]:
    """All the microbatches of a batch that is made of them."""
    microbatches = []
    for entry in batch.entries:
        leaves = flatten_batch(entry).leaves
        lengths = {len(leaf) for leaf in leaves if has_rows(leaf)}
        agree = len(lengths) == 1 and not any(map(_hides_tensors, leaves))
        microbatches.append(Microbatch(entry, lengths.pop() if agree else None))
    return microbatches


def total_rows(microbatches: list[Microbatch]) -> int:
    return sum(1 if microbatch.rows is None else microbatch.rows for microbatch in microbatches)


def flatten_batch(batch: Tree) -> Flat:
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


def count_rows(flat: Flat) -> int | None:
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
