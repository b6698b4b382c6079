"""What a loss_fn returns."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero.errors import UsageError
from fzero.runtime.rank import running_rank
from fzero.training.combine.reductions import Mean, Sum
from fzero.tree import Tree

Weight = float | Tensor  # a 0-dim float64 tensor if it is on a GPU, where reading it would make the host wait


class Loss(NamedTuple):
    """A microbatch's mean loss, its weight in the mean over microbatches, and anything else to report.

    The weight defaults to the microbatch's labels if the loss is a mean cross-entropy, and otherwise to its rows. For
    any other mean over tokens, give the number of unmasked tokens. A microbatch of weight 0 adds nothing, even if
    its value is NaN. The value may also be a `Sum`, which takes no weight.

    >>> def loss_fn(w, tokens):
    ...     return fz.Loss(w * tokens.sum() / (tokens != 0).sum(), weight=(tokens != 0).sum())
    >>> w = fz.shard(torch.tensor(1.0), fz.P(), mesh)
    >>> fz.evaluate(loss_fn)(w, torch.tensor([[2, 4], [0, 0]]))
    Loss(value=tensor(3.), weight=tensor(2., dtype=torch.float64), aux=None)
    """

    value: Any
    weight: Any = None
    aux: Tree = None


class CheckedLoss(NamedTuple):
    """A microbatch's loss, in the one form that a step works with."""

    value: Tensor  # 0-dim
    weight: Weight | None  # None unless the loss_fn said how it combines
    is_sum: bool
    aux: Tree


def checked_loss(returned: Any, rows: int | None) -> CheckedLoss:
    """Validate whatever a loss_fn returned, and put it in one form."""
    value, weight, is_sum, aux = unpacked_loss(returned, rows)
    if isinstance(value, Real):
        value = torch.tensor(float(value), dtype=torch.float64)
    if not isinstance(value, Tensor):
        raise UsageError(
            f"The loss must be a scalar tensor, not a {type(value).__name__}. "
            "To return more, use fz.Loss(value, aux=...)."
        )
    if value.ndim or not value.is_floating_point():
        raise UsageError(
            f"The loss must be a floating-point scalar, but it is {value.dtype} of shape {tuple(value.shape)}. "
            "Reduce it to the mean over the microbatch, for example with .mean()."
        )
    return CheckedLoss(value, None if weight is None else as_weight(weight), is_sum, aux)


def unpacked_loss(returned: Any, rows: int | None) -> tuple[Any, Any, bool, Tree]:
    """What a loss_fn returned, as its value, any weight, whether it is a `Sum`, and the aux. No tensor is read."""
    value, weight, aux = returned if isinstance(returned, Loss) else Loss(returned)
    if not isinstance(value, Sum | Mean):
        return value, weight, False, aux
    if weight is not None:
        raise UsageError(f"fz.{type(value).__name__} says how the loss combines, so leave out fz.Loss's own weight.")
    if isinstance(value, Sum):
        return value.value, 1.0, True, aux
    weight = weight_of_rows(rows, "The loss") if value.weight is None else value.weight
    return value.value, weight, False, aux


def weight_of_rows(rows: int | None, subject: str) -> float:
    """A microbatch's default weight. `rows` is None for a ready-made one whose tensors do not agree on them."""
    if rows is None:
        raise UsageError(
            f"{subject} has no weight, and the tensors of one of fz.microbatches do not agree on a number of rows "
            "that could serve as one. Return fz.Loss(mean, weight=count), fz.Mean(mean, weight=count) or fz.Sum(total)."
        )
    return float(rows)


def as_weight(weight: Any) -> Weight:
    """`weight` as a checked float; or, if it is on a GPU, as a float64 tensor that is not read yet."""
    if is_on_gpu(weight) and weight.numel() == 1 and not weight.is_complex():
        return weight.detach().reshape(()).to(torch.float64, copy=True)
    return as_number(weight)


def is_on_gpu(value: Any) -> bool:
    """Whether reading `value` would make the host wait for the device."""
    rank = running_rank("Loss")
    return isinstance(value, Tensor) and rank.transport.native and value.device == rank.device


def as_number(weight: Any) -> float:
    """`weight` as a float that is finite and at least 0. This waits for a GPU if it must."""
    if isinstance(weight, Tensor) and weight.numel() == 1:
        weight = weight.item() if weight.is_cpu else running_rank("Loss").transport.read(weight.reshape(()))
    if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
        raise UsageError(f"A weight must be one finite number of at least 0, not {weight!r}.")
    return float(weight)
