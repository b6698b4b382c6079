"""`rows` and `microbatches`: batches that cannot be split along dimension 0 of their tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fzero.errors import UsageError
from fzero.tree import Tree


class Rows:
    """A list with one entry for each example, from `fz.rows`."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = entries

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, cut: slice) -> "Rows":
        return Rows(self.entries[cut])

    def __repr__(self) -> str:
        return f"rows({self.entries!r})"


class Microbatches:
    """A batch of ready-made microbatches, from `fz.microbatches`."""

    def __init__(self, entries: list[Tree]) -> None:
        self.entries = entries

    def __repr__(self) -> str:
        return f"microbatches({self.entries!r})"


def rows(entries: Iterable[Any]) -> Rows:
    """Mark a list in a batch as having one entry for each example, such as a detector's targets.

    It is cut with the batch's tensors, and the loss_fn gets a plain list. An entry may be anything.

    >>> w = fz.shard(torch.tensor(10), fz.P(), mesh)
    >>> batch = {"x": torch.tensor([1, 2]), "boxes": fz.rows([torch.ones(3, 4), torch.ones(5, 4)])}
    >>> fz.evaluate(lambda w, b: w * b["x"] + torch.tensor([len(boxes) for boxes in b["boxes"]]))(w, batch)
    tensor([13, 25])
    """
    return Rows(_as_list("fz.rows", "example", entries))


def microbatches(entries: Iterable[Tree]) -> Microbatches:
    """Make a batch from ready-made microbatches of any structure, such as packed sequences.

    They are never cut. Rank 0 takes the first few, rank 1 the next, and so on; `fz.local(fz.microbatches(...))` are
    this process's own. One weighs its rows if its tensors agree on them. Otherwise the loss needs a weight.

    >>> w = fz.shard(torch.tensor(1.0), fz.P(), mesh)
    >>> packs = [{"tokens": torch.ones(1, n), "edges": torch.tensor([0, 1, n])} for n in (2, 5, 3)]
    >>> fz.evaluate(lambda w, pack: fz.Sum(pack["edges"][-1]))(w, fz.microbatches(packs))
    tensor(10)
    """
    return Microbatches(_as_list("fz.microbatches", "microbatch", entries))


def _as_list(name: str, entry: str, entries: Any) -> list[Any]:
    if not isinstance(entries, Iterable) or isinstance(entries, Mapping | set | str | bytes | Tensor | np.ndarray):
        raise UsageError(f"{name} takes a list with one entry for each {entry}, not a {type(entries).__name__}.")
    return list(entries)
