"""`Sum`, `Mean`, `Max` and `Min`: annotations by which a function says how a value combines over microbatches."""

import dataclasses
import functools
from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero.errors import UsageError
from fzero.training.precision import at_least_fp32


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction:
    """A value that says how it combines over microbatches and ranks: a tensor, an array, a number or a tree of them."""

    value: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Sum(Reduction):
    """A value that is added up over all microbatches: a count, a confusion matrix, or a summed loss.

    It may have any shape, and be a loss, or part of `aux` or of `evaluate`'s result. It comes back plain.

    >>> w = fz.shard(torch.tensor(1.0), fz.P(), mesh)
    >>> fz.evaluate(lambda w, x: fz.Sum((w * x > 0).sum()))(w, torch.tensor([1.0, -1.0, 2.0, 3.0]))
    tensor(3)
    """


@dataclasses.dataclass(frozen=True, eq=False)
class Mean(Reduction):
    """A value of any shape that is averaged over all microbatches, each with its `weight`, or else its rows.

    A microbatch of weight 0 adds nothing, even if its value is NaN.

    >>> w = fz.shard(torch.tensor(1.0), fz.P(), mesh)
    >>> positive_mean = lambda w, x: fz.Mean(x[x > 0].mean(), weight=(x > 0).sum())
    >>> fz.evaluate(positive_mean)(w, torch.tensor([1.0, -1.0, 2.0, 3.0]))
    tensor(2.)
    """

    weight: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Max(Reduction):
    """A value of any shape, of which each element's largest over all microbatches is kept.

    >>> w = fz.shard(torch.tensor(1.0), fz.P(), mesh)
    >>> fz.evaluate(lambda w, x: fz.Max(x.amax(0)))(w, torch.tensor([[1.0, 4.0], [3.0, 2.0]]))
    tensor([3., 4.])
    """


@dataclasses.dataclass(frozen=True, eq=False)
class Min(Reduction):
    """A value of any shape, of which each element's smallest over all microbatches is kept.

    >>> w = fz.shard(torch.tensor(1.0), fz.P(), mesh)
    >>> fz.evaluate(lambda w, x: fz.Min(x.amin(0)))(w, torch.tensor([[1.0, 4.0], [3.0, 2.0]]))
    tensor([1., 2.])
    """


def is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | Number)


def as_tensor(value: Any) -> Tensor:
    """A numeric value as a tensor. Python's floats keep their 64 bits."""
    return value.to_dense() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def reduce(kind: type[Reduction], values: Sequence[Any], weights: Sequence[float], name: str) -> Tensor | np.ndarray:
    """Combine one value from each microbatch. Only a `Mean` reads the `weights`."""
    if others := [type(value).__name__ for value in values if not is_numeric(value)]:
        raise UsageError(f"fz.{kind.__name__} takes tensors, arrays and numbers, but {name} is a {others[0]}.")
    tensors = [as_tensor(value) for value in values]
    shapes = list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))
    if len(shapes) > 1:
        raise UsageError(
            f"fz.{kind.__name__} combines element by element, but {name} has the shapes "
            f"{', '.join(map(str, shapes))}. Give it one shape in every microbatch."
        )
    if kind in (Max, Min):
        result = functools.reduce(torch.maximum if kind is Max else torch.minimum, tensors)
    else:
        result = _mean(tensors, weights) if kind is Mean else _sum(tensors)
    return result.numpy() if isinstance(values[0], np.ndarray) and result.ndim else result


def _sum(tensors: list[Tensor]) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    if not (dtype.is_floating_point or dtype.is_complex):
        return functools.reduce(torch.add, (tensor.long() for tensor in tensors))
    wide = torch.promote_types(dtype, torch.float64)
    return functools.reduce(torch.add, (tensor.to(wide) for tensor in tensors)).to(at_least_fp32(dtype))


def _mean(tensors: list[Tensor], weights: Sequence[float]) -> Tensor:
    counted = [(tensor, weight) for tensor, weight in zip(tensors, weights, strict=True) if weight > 0]
    like = counted[0][0] if counted else tensors[0]
    wide = torch.promote_types(like.dtype, torch.float64)
    total = sum((tensor.to(wide) * weight for tensor, weight in counted), torch.zeros_like(like, dtype=wide))
    mean = total / (sum(weight for _, weight in counted) or 1)
    return mean.to(at_least_fp32(like.dtype)) if like.is_floating_point() or like.is_complex() else mean
