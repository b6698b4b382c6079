"""What each torch operator does along its operands' dimensions, which decides whether it can run on a shard.

An operator is written as labels on the dimensions of its operands and its result, as in einsum. A dimension may be
split if its label reaches the result. A pointwise operator is the case in which all of them do.

`elementwise.py` admits only that case, for optimizers. `propagation.py` follows the labels, for `tree_map`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.tree import Tree

Labels = Sequence[Any]  # one for each dimension, or None for a dimension that must not be split

# Pointwise operations that torch does not tag as such, in some or all of their forms.
_UNTAGGED = {
    *("alias", "clone", "copy", "detach", "fill", "lift_fresh", "masked_fill", "_to_copy", "where", "zero"),
    *("abs", "floor_divide", "gelu", "hardshrink", "hardswish", "hardtanh", "heaviside", "softshrink"),
    *("complex", "polar"),
}
_WRONGLY_TAGGED = {"equal"}  # torch tags it as pointwise, but it gives one bool
_FILLS = {form.format(kind) for kind in ("empty", "full", "ones", "zeros") for form in ("{}", "new_{}", "{}_like")}
_FOREACH_REDUCTIONS = {"_foreach_max", "_foreach_norm", "_foreach_powsum"}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze"}
# The labels of both operands and of the result. A dot is the dimension that is summed over.
_PRODUCTS = {"mm": ("i.", ".j", "ij"), "bmm": ("bi.", "b.j", "bij"), "mv": ("i.", ".", "i"), "dot": (".", ".", "")}
# These act along their `dim` alone, and may drop it. With none, they act along all.
_ALONG = {
    *("sum", "nansum", "mean", "prod", "var", "std", "var_mean", "std_mean", "logsumexp", "linalg_vector_norm", "norm"),
    *("amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "median", "any", "all", "count_nonzero"),
    *("cumsum", "cumprod", "sort", "topk", "kthvalue", "_softmax", "_log_softmax", "flip", "roll"),
    *("select", "slice", "unbind", "split", "split_with_sizes", "cat", "index_select"),
}


class OperatorKind(NamedTuple):
    """What is known of an operator without its arguments."""

    name: str  # the same for its in-place form
    is_random: bool
    is_fill: bool  # it makes a tensor that holds one number throughout
    is_reshape: bool
    is_pointwise: bool  # no element of its result depends on another, or on where it lies
    is_foreach: bool  # it is pointwise on each tensor of a list


@functools.cache
def kind_of(func: Any) -> OperatorKind:
    """The kind of an operator in `__torch_dispatch__`."""
    name = func.overloadpacket.__name__.removesuffix("_")
    is_tagged = torch.Tag.pointwise in func.tags and name not in _WRONGLY_TAGGED
    return OperatorKind(
        name=name,
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        is_fill=name in _FILLS,
        is_reshape=name in _RESHAPES,
        is_pointwise=is_tagged or name in _UNTAGGED or name in _FILLS,
        is_foreach=name.startswith("_foreach_") and name not in _FOREACH_REDUCTIONS,
    )


def scalars_in(tree: Tree) -> list[str]:
    """The numbers in `tree` that can be read without waiting for a GPU."""
    leaves = [x.item() if isinstance(x, Tensor) and x.is_cpu and not x.ndim else x for x in trees.flatten(tree).leaves]
    return [f"{leaf:.10g}" for leaf in leaves if isinstance(leaf, int | float)]


class Labelling(NamedTuple):
    """The labels of one call of an operator."""

    operands: list[Labels]
    result: Callable[[int], Labels]  # from a result's number of dimensions


def labelling_of(kind: OperatorKind, tensors: list[Tensor], arguments: dict[str, Any]) -> Labelling | None:
    """The labels of a call, or None if no rule covers it. `tensors` are its operands, and `arguments` all by name."""
    name, ndim = kind.name, tensors[0].ndim
    if kind.is_pointwise or name == "expand":
        return _broadcast(tensors)
    if name in _PRODUCTS:
        return _product(*_PRODUCTS[name])
    if name == "permute":
        return _permutation(ndim, arguments["dims"])
    if name in ("transpose", "t"):
        return _transposition(ndim, arguments.get("dim0", 0), arguments.get("dim1", -1))
    if name == "stack":
        return _stacking(tensors, arguments["dim"])
    if name == "index":
        return _indexing(tensors, arguments["indices"])
    if name == "index_put":
        return _masked_assignment(tensors)
    if name in _ALONG:
        return _acting_along(name, tensors, dims_acted_along(name, tensors[0], arguments))
    return None


def _broadcast(tensors: list[Tensor]) -> Labelling:
    """Label dimensions from the last, which is how broadcasting pairs them."""
    return Labelling([range(-x.ndim, 0) for x in tensors], lambda ndim: range(-ndim, 0))


def _product(left: str, right: str, result: str) -> Labelling:
    def without_summed(labels: str) -> Labels:
        return [None if label == "." else label for label in labels]

    return Labelling([without_summed(left), without_summed(right)], lambda _: result)


def _permutation(ndim: int, order: Sequence[int]) -> Labelling:
    labels = range(ndim)
    return Labelling([labels], lambda _: [labels[dim] for dim in order])


def _transposition(ndim: int, dim0: int, dim1: int) -> Labelling:
    order = list(range(ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permutation(ndim, order)


def _stacking(tensors: list[Tensor], dim: int) -> Labelling:
    labels = range(tensors[0].ndim)
    new_dim = dim % (len(labels) + 1)
    return Labelling([labels] * len(tensors), lambda _: [*labels[:new_dim], None, *labels[new_dim:]])


def _indexing(tensors: list[Tensor], indices: Sequence[Tensor | None]) -> Labelling | None:
    """The labels of `x[:, index]` with one vector as its index. Other indexing has no rule."""
    source, *index_tensors = tensors
    if len(index_tensors) != 1 or index_tensors[0].ndim != 1:
        return None
    indexed_dim = len(indices) - 1  # `indices` has None for each dimension before it
    labels = [None if dim == indexed_dim else dim for dim in range(source.ndim)]
    return Labelling([labels, [None]], lambda _: labels)


def _masked_assignment(tensors: list[Tensor]) -> Labelling | None:
    """The labels of `x[mask] = number` with a mask of `x`'s shape. Other assignments by index have no rule."""
    if len(tensors) != 3:
        return None
    target, mask, value = tensors
    if mask.dtype != torch.bool or mask.shape != target.shape or value.ndim:
        return None
    labels = range(target.ndim)
    return Labelling([labels, labels, []], lambda _: labels)


def dims_acted_along(name: str, tensor: Tensor, arguments: dict[str, Any]) -> set[int]:
    """The dimensions of `tensor` along which an operator in `_ALONG` mixes, moves or drops elements."""
    all_dims = list(range(tensor.ndim))
    given = arguments.get("dim", arguments.get("dims"))
    if isinstance(given, int):
        given = [given]
    dims = {all_dims[dim] for dim in given or all_dims}  # indexing resolves a negative one
    if name == "slice" and _slices_everything(tensor, arguments):
        return set()
    return dims


def _slices_everything(tensor: Tensor, arguments: dict[str, Any]) -> bool:
    """Whether a slice keeps its whole dimension, as `:` does."""
    reaches_end = arguments["end"] is None or arguments["end"] >= tensor.shape[arguments["dim"]]
    return not arguments["start"] and arguments["step"] == 1 and reaches_end


def _acting_along(name: str, tensors: list[Tensor], dims: set[int]) -> Labelling:
    """The labels of an operator that acts along `dims` of its first operand, and leaves the others as they are."""
    first, *others = tensors
    labels = [None if dim in dims else dim for dim in range(first.ndim)]
    operands: list[Labels] = [labels]
    for other in others:
        lines_up = name == "cat" and other.ndim == first.ndim  # unlike an index, which every rank needs whole
        operands.append(labels if lines_up else [None] * other.ndim)

    def result(ndim: int) -> Labels:
        keeps_dims = ndim == first.ndim
        return labels if keeps_dims else [label for label in labels if label is not None]

    return Labelling(operands, result)
