"""What a loss_fn returns."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero.errors import UsageError
from fzero.ranks.rank import running_rank
from fzero.tree import Tree

Weight = float | Tensor  # a 0-dim float64 tensor if it is on a GPU, where reading it would make the host wait


class Loss(NamedTuple):
    """A piece's mean loss, its weight in the mean over pieces, and anything else to report.

    The weight defaults to the piece's rows. For a mean over tokens, give the number of unmasked tokens. A piece
    of weight 0 adds nothing, even if its value is NaN.

    >>> def loss_fn(w, tokens):
    ...     return fz.Loss(w * tokens.sum() / (tokens != 0).sum(), weight=(tokens != 0).sum())
    >>> w = fz.shard(torch.tensor(1.0), fz.P(), mesh)
    >>> fz.evaluate(loss_fn)(w, torch.tensor([[2, 4], [0, 0]]))
    Loss(value=tensor(3.), weight=tensor(2., dtype=torch.float64), aux=None)
    """

    value: Any
    weight: Any = None
    aux: Tree = None


def checked_loss(returned: Any, rows: Weight) -> Loss:
    """A Loss with a 0-dim tensor for its value, and a `Weight`."""
    value, weight, aux = returned if isinstance(returned, Loss) else Loss(returned)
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
            "Reduce it to the mean over the piece, for example with .mean()."
        )
    weight, rank = rows if weight is None else weight, running_rank("Loss")
    on_device = rank.transport.native and getattr(weight, "device", None) == rank.device
    if on_device and isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_complex():
        return Loss(value, weight.detach().reshape(()).to(torch.float64, copy=True), aux)
    return Loss(value, as_number(weight), aux)


def as_number(weight: Any) -> float:
    if isinstance(weight, Tensor) and weight.numel() == 1:
        weight = weight.item() if weight.is_cpu else running_rank("Loss").transport.read(weight.reshape(()))
    if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
        raise UsageError(f"A Loss's weight must be one finite number of at least 0, not {weight!r}.")
    return float(weight)
