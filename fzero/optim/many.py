"""Elementwise arithmetic on many leaves at once, so that a GPU's launches follow the bytes and not the leaves."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import has_torch_function

from fzero import torch_private
from fzero import tree as trees
from fzero.tree import Tree

_BATCH_BYTES = 64 * 1024**2  # bounds an expression's temporaries


class Many:
    """Tensors that stand in for one, in the operations that the optimizers use."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    def _apply(self, name: str, *operands: Any, **options: Any) -> "Many":
        count = len(self.tensors)
        columns = [x.tensors if isinstance(x, Many) else [x] * count if isinstance(x, Tensor) else x for x in operands]
        return Many(torch_private.foreach(name)(self.tensors, *columns, **options))

    def add(self, other: Any, **alpha: float) -> "Many":
        return self._apply("add", other, **alpha)

    def __mul__(self, other: Any) -> "Many":
        return self._apply("mul", other)

    def __truediv__(self, other: Any) -> "Many":
        return self._apply("div", other)

    def lerp(self, end: "Many", weight: float) -> "Many":
        return self._apply("lerp", end, weight)

    def sign(self) -> "Many":
        return self._apply("sign")

    def sqrt(self) -> "Many":
        return self._apply("sqrt")

    __add__, __rmul__ = add, __mul__


def map_many(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`zip_leaves`, for an `fn` that works on `Many` as it does on tensors."""
    flat = trees.flatten(tree)
    rows = list(zip(flat.leaves, *map(flat.structure.flatten_up_to, others), strict=True))
    # torch.func has no rules for these operations.
    if torch_private.in_transform() or torch_private.in_dual_level() or not all(map(_is_plain, rows)):
        return flat.rebuild([fn(*row) for row in rows])
    results: dict[int, Tensor] = {}
    for batch in _batches(flat.leaves):
        results.update(zip(batch, fn(*map(Many, zip(*(rows[i] for i in batch), strict=True))).tensors, strict=True))
    return flat.rebuild([results[i] for i in range(len(rows))])


def _is_plain(row: Sequence[Any]) -> bool:
    """Under a function mode, such as the check that an optimizer is elementwise, batching by size would show."""
    return all(type(x) is Tensor and not x.requires_grad and not x.is_sparse for x in row) and not has_torch_function(
        row
    )


def _batches(leaves: Sequence[Tensor]) -> Iterator[list[int]]:
    """Torch takes one launch only for tensors of one dtype, of which none is empty."""
    kinds: dict[Any, list[int]] = {}
    for position, leaf in enumerate(leaves):
        kinds.setdefault((leaf.dtype, leaf.device, not leaf.numel()), []).append(position)
    for positions in kinds.values():
        batch, filled = [], 0
        for position in positions:
            batch.append(position)
            filled += leaves[position].nbytes
            if filled >= _BATCH_BYTES or position == positions[-1]:
                yield batch
                batch, filled = [], 0
