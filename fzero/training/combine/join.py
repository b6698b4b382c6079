"""Joining the microbatches' outputs into the result for the whole batch."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.training.batch.microbatch import has_rows, is_strings
from fzero.training.batch.ragged import Rows
from fzero.training.batch.results import Output, without_terms
from fzero.training.combine.columns import Column, is_scalar, map_columns, require_same_leaves
from fzero.training.combine.findings import Way
from fzero.training.combine.reductions import Max, Mean, Min, Reduction, reduce
from fzero.training.loss import as_number, weight_of_rows
from fzero.tree import Path, Tree

_REDUCTIONS: dict[Way | None, type[Reduction]] = {Way.MAX: Max, Way.MIN: Min}


def join(outputs: Sequence[Output], name: str, ways: Mapping[Path, Way], pad_value: Tree = None) -> Tree:
    """The whole batch's result, from the microbatches' `outputs` in batch order.

    Scalars become CPU tensors. `pad_value` is a prefix of the outputs' tree.
    """
    if not outputs:
        return None
    padding = _Padding(name, pad_value)
    result = map_columns(lambda column: _join_column(column, padding), outputs, (name,), ways)
    padding.require_all_used()
    return result


def _join_column(column: Column, padding: "_Padding") -> Any:
    values, pad_value = column.values, padding.value_at(column.path)
    if any(isinstance(value, Reduction) for value in values):
        return _join_annotated(column)
    if all(map(is_scalar, values)):
        kind = _REDUCTIONS.get(column.way, Mean)
        return reduce(kind, values, column.weights() if kind is Mean else (), column.name)
    if all(isinstance(value, Rows) for value in values):
        return [entry for value in values for entry in value.entries]
    if all(type(value) is list or is_strings(value) for value in values):
        return type(values[0])(without_terms([item for value in values for item in value]))
    if all(has_rows(value) and isinstance(value, type(values[0])) for value in values):
        return _concatenate(values, column.name, pad_value)
    if all(type(value) is type(values[0]) and (value == values[0]) is True for value in values):
        return values[0]
    kinds = ", ".join(dict.fromkeys(type(value).__name__ for value in values))
    raise UsageError(
        f"{column.name} cannot be joined across the microbatches: it is {kinds}, and differs between them. "
        "Return a scalar to have it averaged, or a tensor or a list to have its rows concatenated. "
        "Of a model's output, return only the fields that you need, such as .logits."
    )


def _join_annotated(column: Column) -> Tree:
    values = without_terms(column.values)
    kinds = dict.fromkeys(type(value) for value in values)
    if len(kinds) > 1:
        names = " and ".join(kind.__name__ for kind in kinds)
        raise UsageError(f"{column.name} is {names} in different microbatches. Annotate it alike in all of them.")
    kind = type(values[0])
    weights = []
    if kind is Mean:
        for output, value in zip(column.outputs, values, strict=True):
            weights.append(
                weight_of_rows(output.rows, column.name) if value.weight is None else as_number(value.weight)
            )
    flats = [trees.flatten(value.value) for value in values]
    require_same_leaves(flats, column.name)
    columns = zip(*(flat.leaves for flat in flats), strict=True)
    return flats[0].rebuild(reduce(kind, leaves, weights, column.name) for leaves in columns)


def check_pad_value(pad_value: Tree) -> None:
    for leaf in trees.flatten(pad_value).leaves:
        if not isinstance(leaf, Real):
            raise UsageError(f"pad_value must be a number, or a tree of numbers like the result, not {leaf!r}.")


class _Padding:
    """The pad value of each path in a result."""

    def __init__(self, name: str, pad_value: Tree) -> None:
        flat = trees.flatten(pad_value)
        self._values = {(name, *path): value for path, value in zip(flat.paths, flat.leaves, strict=True)}
        self._unused = {path for path in self._values if len(path) > 1}

    def value_at(self, path: Path) -> float | None:
        for length in range(len(path), 0, -1):
            if path[:length] in self._values:
                self._unused.discard(path[:length])
                return self._values[path[:length]]
        return None

    def require_all_used(self) -> None:
        refuse(
            "pad_value has entries that match nothing in the result",
            sorted(trees.dotted(path[1:]) for path in self._unused),
            'Give it the keys of the result, as in pad_value={"ids": eos, "mask": False}.',
        )


def _concatenate(values: list[Any], name: str, pad_value: float | None) -> Any:
    shapes = list(dict.fromkeys(tuple(value.shape[1:]) for value in values))
    if len(shapes) > 1:
        if pad_value is None or len(set(map(len, shapes))) > 1:
            raise UsageError(
                f"The rows of {name} are ragged: their shapes are {', '.join(map(str, shapes))}. Pad them to one "
                "shape, or use fz.evaluate(fn, pad_value=...) if only their lengths differ, or return fz.rows(list)."
            )
        widest = [max(lengths) for lengths in zip(*shapes, strict=True)]
        values = [_pad(value, (len(value), *widest), pad_value, name) for value in values]
    return torch.cat(values) if isinstance(values[0], Tensor) else np.concatenate(values)


def _pad(value: Any, shape: tuple[int, ...], pad_value: float, name: str) -> Any:
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(value)
    if not _can_hold(tensor.dtype, pad_value):
        raise UsageError(
            f"{name} is {tensor.dtype}, which cannot hold the pad_value {pad_value!r}. "
            'Give each part of the result its own, as in pad_value={"ids": eos, "mask": False}.'
        )
    padded = tensor.new_full(shape, pad_value)
    padded[tuple(slice(length) for length in tensor.shape)] = tensor
    return padded if isinstance(value, Tensor) else padded.numpy()


def _can_hold(dtype: torch.dtype, number: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(number) < torch.inf
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= number <= high and number == int(number)
