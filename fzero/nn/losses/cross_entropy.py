"""The cross-entropy of a linear layer's logits, a chunk of rows at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fzero import torch_private
from fzero.errors import UsageError, require_int
from fzero.nn.losses.chunks import map_chunks, sum_chunks
from fzero.runtime.rank import current_rank
from fzero.training.loss import is_on_gpu
from fzero.training.params.autocast import autocast
from fzero.training.precision import at_least_fp32

# A chunk should fit in a CPU's cache, and keep a GPU busy for longer than its launches take.
CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS = 2**22, 2**26


class Formula(NamedTuple):
    """Logits that have not been computed: `fn(*inputs)` gives them, for any of the rows."""

    fn: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    split: tuple[bool, ...]  # for each input: whether it has a vector for each row, in its last dimension
    row_shape: tuple[int, ...]  # of the result for one row, which is the classes until they are reduced
    dtype: torch.dtype
    chunk_rows: int

    @property
    def rows(self) -> tuple[int, ...]:
        """The dimensions that the rows take."""
        return tuple(self.inputs[self.split.index(True)].shape[:-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.rows, *self.row_shape

    def flat_inputs(self) -> list[Tensor]:
        """The inputs, with the rows in one dimension."""
        rows = math.prod(self.rows)
        return [x.reshape(rows, x.shape[-1]) if split else x for x, split in zip(self.inputs, self.split, strict=True)]

    def reduced(self) -> Tensor:
        """The values as a real tensor, once `fn` gives few enough for each row."""
        return map_chunks(self.fn, self.flat_inputs(), self.split, self.chunk_rows).reshape(self.shape)


def linear_formula(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Formula:
    """The formula of `F.linear(hidden, weight, bias)`, in the dtype that any autocast would give it."""
    inputs = (hidden, weight) if bias is None else (hidden, weight, bias)
    with autocast():
        empty = (torch.empty([0] * min(2, x.ndim), dtype=x.dtype, device=x.device) for x in inputs)
        dtype = F.linear(*empty).dtype
    classes, width = weight.shape
    # Each chunk reads the weight and adds to its gradient, so a wide weight needs more rows to be worth that.
    chunk_rows = max(1, (CPU_CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS) // max(1, classes), width // 4)
    split = (True, False, False)[: len(inputs)]
    return Formula(F.linear, tuple(x.to(dtype) for x in inputs), split, (classes,), dtype, chunk_rows)


@torch_private.uncompiled
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = None, ignore_index: int = -100
) -> Tensor:
    """The mean cross-entropy of the logits `F.linear(hidden, weight, bias)`, which it computes a chunk at a time.

    `hidden` is `[..., width]`, `weight` is `[classes, width]`, and `labels` is `[...]`. The labels are not shifted.
    Those that equal `ignore_index` do not count, and a step weights the loss by the rest, as it does any mean
    cross-entropy. The softmax and the result are in at least float32. It works under all of torch.func's transforms.

    >>> hidden, weight = torch.ones(3, 4), torch.zeros(8, 4)
    >>> fz.linear_cross_entropy(hidden, weight, torch.tensor([5, 0, -100])).exp()
    tensor(8.)
    """
    _require_fit(hidden, weight, labels, bias)
    return mean_loss(linear_formula(hidden, weight, bias), labels, require_int("ignore_index", ignore_index))


def _require_fit(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
    given = {"hidden": hidden, "weight": weight, "labels": labels} | ({} if bias is None else {"bias": bias})
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise UsageError(
                f"linear_cross_entropy's {name} must be a tensor, not a {type(value).__name__}. "
                "For sharded params, call it in a loss_fn or under fz.evaluate."
            )
        if name != "labels" and not value.is_floating_point():
            raise UsageError(f"linear_cross_entropy's {name} must be floating-point, not {value.dtype}.")
    fits = weight.ndim == 2 and hidden.shape == (*labels.shape, weight.shape[1])
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        raise UsageError(
            "linear_cross_entropy takes hidden [..., width], weight [classes, width], labels [...] and bias [classes], "
            f"but got {', '.join(f'{name} {list(value.shape)}' for name, value in given.items())}."
        )


def mean_loss(
    logits: Formula, labels: Tensor, ignore_index: int, loss: Callable[..., Tensor] = F.cross_entropy
) -> Tensor:
    """`loss(logits, labels)`, as a mean over the labels that count."""
    total = summed_loss(logits, labels, ignore_index, loss)
    # A step reads the number of labels from a mean `nll_loss`. So one does the division, with the total in one row.
    counts = labels.reshape(-1).long() != ignore_index
    rows = torch.where(counts & (counts.cumsum(0) == 1), -total, 0)
    return F.nll_loss(rows[:, None], counts.long() - 1, ignore_index=-1)


def summed_loss(logits: Formula, labels: Tensor, ignore_index: int, loss: Callable[..., Tensor]) -> Tensor:
    """`loss(logits, labels)`, as a sum. `loss` takes the options of `F.cross_entropy`."""
    fn = logits.fn

    def of_chunk(labels: Tensor, *inputs: Tensor) -> Tensor:
        chunk = fn(*inputs)
        return loss(chunk.to(at_least_fp32(chunk.dtype)), labels, ignore_index=ignore_index, reduction="sum")

    inputs = _checked_labels(labels, logits.shape[-1], ignore_index), *logits.flat_inputs()
    return sum_chunks(of_chunk, inputs, (True, *logits.split), logits.chunk_rows)


def _checked_labels(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """The labels as a flat vector of int64. One that is out of range raises, but never makes the host wait."""
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise UsageError(f"The labels must be integers that give each row's class, not {labels.dtype}.")
    labels = labels.reshape(-1).long()
    is_bad = (labels != ignore_index) & ((labels < 0) | (labels >= classes))
    rule = f"Each must be from 0 to {classes - 1}, or else equal ignore_index, which is {ignore_index}."
    any_bad, every_label = torch.func.debug_unwrap(is_bad.any()), torch.func.debug_unwrap(labels)
    if type(any_bad) is not Tensor:  # a fake tensor has no values
        return labels
    with torch_private.plain_operations():
        if (rank := current_rank()) is not None and is_on_gpu(any_bad):
            rank.check_later(any_bad.any(), f"A label is out of range. {rule}", UsageError)
        elif any_bad.is_cpu and any_bad.any():
            bad = next(x for x in every_label.flatten().tolist() if x != ignore_index and not 0 <= x < classes)
            raise UsageError(f"The label {bad} is out of range. {rule}")
        else:
            return labels
    return labels.masked_fill(is_bad, ignore_index)  # a failed assertion on the GPU would end the process
