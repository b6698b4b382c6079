"""Joining what the pieces of a batch returned: scalars are averaged, and rows are concatenated."""

from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import MismatchError, UsageError, refuse
from fzero.ranks.grid import Grid
from fzero.ranks.rank import Rank
from fzero.training.batch import has_rows, is_strings
from fzero.training.loss import Loss, Weight, as_number, checked_loss
from fzero.training.precision import at_least_fp32
from fzero.training.stages import COPY_TOLERANCE, user_axes
from fzero.tree import Tree


class Output(NamedTuple):
    """What one piece returned, and its weight."""

    tree: Tree
    weight: Weight


def output_of(tree: Tree, weight: Weight) -> Output:
    """Copy `tree`, so that it holds neither the autograd graph nor a gathered weight."""

    def kept(leaf: Any) -> Any:
        if isinstance(leaf, Loss):
            return Loss(*trees.map_leaves(kept, tuple(checked_loss(leaf, weight)), _is_leaf))
        return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf

    return Output(trees.map_leaves(kept, tree, _is_leaf), weight)


def for_sending(rank: Rank, outputs: list[Output]) -> list[Output]:
    return trees.map_leaves(lambda leaf: rank.transport.to_host(leaf) if isinstance(leaf, Tensor) else leaf, outputs)


def on_their_way(outputs: list[Output]) -> list[Output]:
    """`for_sending`, without waiting for a GPU: they may be looked at only after the rank's next read."""
    return trees.map_leaves(lambda x: x.to("cpu", non_blocking=True) if isinstance(x, Tensor) else x, outputs)


def in_batch_order(grid: Grid, everyone: list[list[Output]]) -> list[Output]:
    """From each rank's outputs. Ranks along the user's axes must repeat one another, and count once."""
    groups = grid.groups(user_axes(grid))
    for first, *others in groups:
        for other in others:
            ours, theirs = trees.flatten(everyone[first]), trees.flatten(everyone[other])
            if ours.paths != theirs.paths or not all(map(_alike, ours.leaves, theirs.leaves)):
                raise MismatchError(
                    f"The result or aux on rank {other} differs from rank {first}'s, which has the same piece of the "
                    f"batch. Join it along {', '.join(user_axes(grid))} first, with fz.psum or fz.all_gather."
                )
    return [output for group in groups for output in everyone[group[0]]]


def _alike(a: Any, b: Any) -> bool:
    if not all(isinstance(x, Tensor | Number) for x in (a, b)):
        return True
    a, b = (torch.as_tensor(x).to(torch.complex128) for x in (a, b))
    return a.shape == b.shape and bool((a - b).nan_to_num().norm() <= COPY_TOLERANCE * a.nan_to_num().norm())


def join(outputs: Sequence[Output], name: str, pad_value: float | None = None) -> Tree:
    """Scalars become CPU tensors. `outputs` are in batch order."""
    flats = [trees.flatten(output.tree, _is_leaf) for output in outputs]
    if not flats:
        return None
    refuse(
        f"{name} has other leaves for one piece of the batch than for the first",
        list(dict.fromkeys(line for flat in flats for line in trees.differences(flats[0].paths, flat.paths))),
        "Return the same tree for every piece; fz.Loss(0.0, weight=0) stands for a value that a piece lacks.",
    )
    columns = [dict(zip(flat.paths, flat.leaves, strict=True)) for flat in flats]
    weights = [as_number(output.weight) for output in outputs]
    return flats[0].rebuild(
        _join_leaf([column[path] for column in columns], weights, ".".join(map(str, (name, *path))), pad_value)
        for path in flats[0].paths
    )


def as_numbers(tree: Tree) -> Tree:
    return trees.map_leaves(lambda x: x.item() if isinstance(x, Tensor) and x.ndim == 0 else x, tree)


def _is_leaf(node: Any) -> bool:
    return isinstance(node, Loss) or _is_column(node)


def _is_column(node: Any) -> bool:
    """Strings, or the integers of a `.tolist()`, such as predictions: nobody wants their mean by position."""
    return is_strings(node) or (type(node) is list and len(node) > 0 and all(isinstance(item, int) for item in node))


def _is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, Number | np.bool_) or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim == 0)


def _join_leaf(leaves: list[Any], weights: list[float], name: str, pad_value: float | None) -> Any:
    if all(isinstance(leaf, Loss) for leaf in leaves):
        weights = [as_number(leaf.weight) for leaf in leaves]
        aux = join([Output(leaf.aux, leaf.weight) for leaf in leaves], f"{name}.aux", pad_value)
        total = torch.tensor(sum(weights), dtype=torch.float64)
        return Loss(_mean([leaf.value for leaf in leaves], weights), total, aux)
    if all(map(_is_scalar, leaves)):
        return _mean(leaves, weights)
    if all(map(_is_column, leaves)):
        return type(leaves[0])(item for leaf in leaves for item in leaf)
    if all(has_rows(leaf) and isinstance(leaf, type(leaves[0])) for leaf in leaves):
        return _concatenate(leaves, name, pad_value)
    if all(type(leaf) is type(leaves[0]) and (leaf == leaves[0]) is True for leaf in leaves):
        return leaves[0]
    kinds = ", ".join(dict.fromkeys(type(leaf).__name__ for leaf in leaves))
    raise UsageError(
        f"{name} cannot be joined across the pieces of the batch: it is {kinds}, and differs between them. "
        "Return a scalar to have it averaged, or a tensor or a list of strings to have its rows concatenated."
    )


def _mean(scalars: list[Any], weights: list[float]) -> Tensor:
    counted = [(scalar, weight) for scalar, weight in zip(scalars, weights, strict=True) if weight > 0]
    total = sum(weight for _, weight in counted)
    mean = sum((x.item() if hasattr(x, "item") else x) * weight for x, weight in counted) / (total or 1)
    like = counted[0][0] if counted else scalars[0]
    if isinstance(like, Tensor) and (like.is_floating_point() or like.is_complex()):
        return torch.tensor(mean, dtype=at_least_fp32(like.dtype))
    return torch.tensor(mean, dtype=torch.complex128 if isinstance(mean, complex) else torch.float64)


def _concatenate(leaves: list[Any], name: str, pad_value: float | None) -> Any:
    shapes = list(dict.fromkeys(tuple(leaf.shape[1:]) for leaf in leaves))
    if len(shapes) > 1:
        if pad_value is None or len(set(map(len, shapes))) > 1:
            raise UsageError(
                f"The rows of {name} are ragged: their shapes are {', '.join(map(str, shapes))}. "
                "Pad them to one shape, or use fz.evaluate(fn, pad_value=...) if only their lengths differ."
            )
        widest = [max(lengths) for lengths in zip(*shapes, strict=True)]
        leaves = [_pad(leaf, (len(leaf), *widest), pad_value) for leaf in leaves]
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else np.concatenate(leaves)


def _pad(leaf: Any, shape: tuple[int, ...], value: float) -> Any:
    room = leaf.new_full(shape, value) if isinstance(leaf, Tensor) else np.full(shape, value, leaf.dtype)
    room[tuple(slice(n) for n in leaf.shape)] = leaf
    return room
