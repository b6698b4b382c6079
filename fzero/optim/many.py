"""Elementwise arithmetic on many leaves at once, so that a GPU does not need a kernel launch for each leaf."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import has_torch_function

from fzero import torch_private
from fzero import tree as trees
from fzero.tree import Tree

_BATCH_BYTES = 64 * 1024**2  # bounds an expression's temporaries


class Many:
    """A list of tensors that acts as one tensor in the optimizers' arithmetic, by torch's `foreach` operations."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    def _apply(self, name: str, *operands: Any, **options: Any) -> "Many":
        columns = [self._as_foreach_operand(operand) for operand in operands]
        return Many(torch_private.foreach(name)(self.tensors, *columns, **options))

    def _as_foreach_operand(self, operand: Any) -> Any:
        if isinstance(operand, Many):
            return operand.tensors
        return [operand] * len(self.tensors) if isinstance(operand, Tensor) else operand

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


def map_many(fn: Callable[..., Any], tree: Tree, *others: Tree, numbers: Sequence[float] | None = None) -> Tree:
    """`zip_leaves`, a batch of leaves at a time. `fn` must work on a `Many` as it does on a tensor.

    `numbers` has one for each leaf, which `fn` gets last. The leaves of a batch share theirs.
    """
    flat = trees.flatten(tree)
    rows = list(zip(flat.leaves, *map(flat.structure.flatten_up_to, others), strict=True))
    extras = [()] * len(rows) if numbers is None else [(number,) for number in numbers]
    # torch.func has no rules for the foreach operations.
    if torch_private.in_transform() or torch_private.in_dual_level() or not all(map(_is_plain, rows)):
        return flat.rebuild([fn(*row, *extra) for row, extra in zip(rows, extras, strict=True)])
    results: dict[int, Tensor] = {}
    for batch in _batches(flat.leaves, extras):
        columns = zip(*(rows[i] for i in batch), strict=True)
        results.update(zip(batch, fn(*map(Many, columns), *extras[batch[0]]).tensors, strict=True))
    return flat.rebuild([results[i] for i in range(len(rows))])


def _is_plain(row: Sequence[Any]) -> bool:
    """Whether these leaves can be batched: ordinary dense tensors that need no gradient, under no function mode.

    A function mode, such as the check that an optimizer is elementwise, would see that the batches depend on sizes.
    """
    are_ordinary = all(type(x) is Tensor and not x.requires_grad and not x.is_sparse for x in row)
    return are_ordinary and not has_torch_function(row)


def _batches(leaves: Sequence[Tensor], keys: Sequence[Hashable]) -> Iterator[list[int]]:
    """The leaves' positions, in batches of about `_BATCH_BYTES` whose leaves have one key.

    Torch uses a single launch only for tensors of one dtype and device, of which none is empty.
    """
    kinds: dict[Any, list[int]] = {}
    for position, leaf in enumerate(leaves):
        kinds.setdefault((leaf.dtype, leaf.device, not leaf.numel(), keys[position]), []).append(position)
    for positions in kinds.values():
        batch, filled = [], 0
        for position in positions:
            batch.append(position)
            filled += leaves[position].nbytes
            if filled >= _BATCH_BYTES or position == positions[-1]:
                yield batch
                batch, filled = [], 0
