"""The public collectives. Each takes a pytree, and composes with torch.func's grad, vjp, jvp and vmap.

In the docstrings, `xs` is the list of every rank's `x` along the axis, and `i` is this rank's place in it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.comm import primitives
from fzero.comm.linear import Collective, Operand
from fzero.errors import UsageError, refuse, require_int
from fzero.runtime.grid import Axes
from fzero.runtime.rank import running_rank
from fzero.runtime.user_frames import call_site
from fzero.tree import Tree

Axis = str | tuple[str, ...]


def all_gather(x: Tree, axis: Axis, *, dim: int = 0) -> Tree:
    """`torch.cat(xs, dim)`; sizes along `dim` may differ. Its transpose is `reduce_scatter`.

    >>> on_two_ranks(lambda x: fz.all_gather(x, "data"), torch.tensor([1, 2, 3]))
    tensor([1, 2, 3, 1, 2, 3])
    """
    return _apply("all_gather", primitives.AllGather, x, axis, {"dim": dim})


def reduce_scatter(x: Tree, axis: Axis, *, dim: int = 0) -> Tree:
    """Shard `i` of `sum(xs)` along `dim`. Its transpose is `all_gather`.

    >>> on_two_ranks(lambda x: fz.reduce_scatter(x, "data"), torch.tensor([1, 2, 10, 20]))
    tensor([11, 22])
    """
    return _apply("reduce_scatter", primitives.ReduceScatter, x, axis, {"dim": dim})


def psum(x: Tree, axis: Axis) -> Tree:
    """`sum(xs)`, as one value that all ranks share. Its transpose is `pvary`.

    >>> on_two_ranks(lambda x: fz.psum(x, "data"), torch.tensor([1, 10]))
    tensor([11, 11])
    """
    return _apply("psum", primitives.Psum, x, axis)


def pmean(x: Tree, axis: Axis) -> Tree:
    """`sum(xs) / len(xs)`, as one value that all ranks share.

    >>> on_two_ranks(lambda x: fz.pmean(x, "data"), torch.tensor([1.0, 2.0]))
    tensor([1.5000, 1.5000])
    """
    count = running_rank("pmean").grid.size(_axes("pmean", axis))
    return trees.map_leaves(lambda total: total / count, _apply("pmean", primitives.Psum, x, axis, title="pmean"))


def pvary(x: Tree, axis: Axis) -> Tree:
    """`x`, which all ranks share, about to be used differently by each. Its transpose is `psum`.

    >>> def gradient(x):
    ...     return torch.func.grad(lambda w: fz.psum(fz.pvary(w, "data") * x, "data").sum())(torch.ones(1))
    >>> on_two_ranks(gradient, torch.tensor([1.0, 10.0]))
    tensor([11., 11.])
    """
    return _apply("pvary", primitives.Pvary, x, axis)


def broadcast(x: Tree, axis: Axis, *, source: int = 0) -> Tree:
    """`xs[source]`. Its transpose sums onto that rank.

    >>> on_two_ranks(lambda x: fz.broadcast(x, "data", source=1), torch.tensor([1, 10]))
    tensor([10, 10])
    """
    return _apply("broadcast", primitives.Broadcast, x, axis, source=_index("broadcast", "source", source, axis))


def all_to_all(x: Tree, axis: Axis, *, split_dim: int, concat_dim: int) -> Tree:
    """Shard `i` along `split_dim` of each of `xs`, joined along `concat_dim`. Its transpose swaps the two.

    >>> on_two_ranks(lambda x: fz.all_to_all(x, "data", split_dim=0, concat_dim=0), torch.tensor([1, 2, 3, 4]))
    tensor([1, 3, 2, 4])
    """
    return _apply("all_to_all", primitives.AllToAll, x, axis, {"split_dim": split_dim, "concat_dim": concat_dim})


def ppermute(x: Tree, axis: Axis, pairs: Iterable[tuple[int, int]]) -> Tree:
    """`xs[source]` if `(source, i)` is in `pairs`, else zeros. Its transpose reverses each pair.

    >>> on_two_ranks(lambda x: fz.ppermute(x, "data", [(0, 1)]), torch.tensor([7, 8]))
    tensor([0, 7])
    """
    try:
        given = [(source, to) for source, to in pairs]
    except (TypeError, ValueError):
        raise UsageError(f"ppermute takes pairs such as [(0, 1), (1, 0)], not {pairs!r}.") from None
    checked = tuple(
        (_index("ppermute", "a source", s, axis), _index("ppermute", "a destination", d, axis)) for s, d in given
    )
    if any(len({pair[side] for pair in checked}) < len(checked) for side in (0, 1)):
        raise UsageError(f"ppermute: in {given}, a rank sends or receives twice. Use broadcast or psum for that.")
    return _apply("ppermute", primitives.Ppermute, x, axis, pairs=checked)


def axis_index(axis: Axis) -> int:
    """This rank's place along `axis`.

    >>> on_two_ranks(lambda x: x + fz.axis_index("data"), torch.tensor([0, 0]))
    tensor([0, 1])
    """
    return running_rank("axis_index").along(_axes("axis_index", axis))


def axis_size(axis: Axis) -> int:
    """The number of ranks along `axis`.

    >>> on_two_ranks(lambda x: x + fz.axis_size("data"), torch.tensor([0, 0]))
    tensor([2, 2])
    """
    return running_rank("axis_size").grid.size(_axes("axis_size", axis))


def _axes(name: str, axis: Any) -> Axes:
    grid = running_rank(name).grid
    axes = axis if isinstance(axis, tuple) else (axis,)
    if not axes or tuple(known for known in grid.names if known in axes) != axes:
        raise UsageError(
            f"{name}: {axis!r} is not an axis of {grid}. "
            f"Name one of {', '.join(map(repr, grid.names))}, or a tuple of them in that order."
        )
    return axes


def _index(name: str, role: str, index: Any, axis: Axis) -> int:
    count = running_rank(name).grid.size(_axes(name, axis))
    if require_int(f"{name}: {role}", index, 0) >= count:
        raise UsageError(f"{name}: {role} is {index}, but axis {axis!r} has {count} ranks. Use 0 to {count - 1}.")
    return int(index)


@torch_private.uncompiled
def _apply(
    name: str, kind: type[Collective], x: Tree, axis: Axis, dims: dict[str, int] | None = None, **fields: Any
) -> Tree:
    """Check the arguments of the collective `name`, and run it on all the leaves of `x` at once."""
    axes, flat = _axes(name, axis), trees.flatten(x)
    tensors = [torch.tensor(leaf) if isinstance(leaf, bool | int | float) else leaf for leaf in flat.leaves]
    names = [f"x.{leaf_name}" if path else "x" for path, leaf_name in zip(flat.paths, flat.names, strict=True)]
    dims = {role: require_int(f"{name}: {role}", dim) for role, dim in (dims or {}).items()}
    problems = []
    for leaf_name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            problems.append(f"{leaf_name}: a {type(tensor).__name__}, not a dense tensor")
        else:
            beyond = [f"{role}={dim}" for role, dim in dims.items() if not -tensor.ndim <= dim < tensor.ndim]
            problems += [f"{leaf_name}: shape {tuple(tensor.shape)} has no {dim}" for dim in beyond]
    refuse(f"{name} cannot take these leaves", problems, "Pass tensors; x[None] gives a scalar a dimension.")
    leaves = [Operand(n, tuple(dim % t.ndim for dim in dims.values())) for n, t in zip(names, tensors, strict=True)]
    if not torch.is_grad_enabled():
        running_rank(name).collectives.axes_without_grad.update(axes)
    return flat.rebuild(kind(axes, leaves, call_site(), **fields)(*tensors))
