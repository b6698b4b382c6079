"""A rank's shard under the leaf's global shape, for `tree_map`.

An operation runs on the shard if that gives the shard of its unsharded result, and is refused otherwise. The labels
in `operators.py` decide: one that is split across ranks must reach the result. Nothing is sent here:
`transforms/reductions/` adds the reductions along split dimensions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import UsageError
from fzero.runtime.grid import Axes
from fzero.sharding.operators import kind_of, labelling_of, scalars_in


class Cut(NamedTuple):
    """How a dimension is split. A reshape may have merged it with others, of which `inner` elements follow it."""

    axes: Axes
    length: int
    start: int
    stop: int
    inner: int = 1


Cuts = tuple[tuple[Cut, ...], ...]  # for each dimension, outermost first


class ShardView(Tensor):
    """A tensor with a leaf's global shape that holds only this rank's shard, in `local`."""

    __torch_function__ = torch_private.no_torch_function
    local: Tensor
    cuts: Cuts

    @staticmethod
    def __new__(cls, local: Tensor, like: Tensor | Sequence[int], cuts: Cuts) -> "ShardView":
        """`like` is the global shape or, for a view, a meta tensor with the strides that the full tensor would have."""
        like = like if isinstance(like, Tensor) else torch.empty(like, dtype=local.dtype, device="meta")
        self = torch_private.tensor_without_storage(cls, like, local.device)
        self.local, self.cuts = local, cuts
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise UsageError("This shard was kept from an earlier fz.tree_map. Use the tree that it returned.")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise UsageError("fz.tree_map's function assigns to a leaf's .data. Return the new value instead.")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def _leave_torch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise needs_other_shards("takes a leaf out of torch")

    tolist = numpy = data_ptr = __dlpack__ = _leave_torch

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardView({list(self.local.shape)} of {list(self.shape)}, {self.dtype})"


def needs_other_shards(reason: str) -> UsageError:
    return UsageError(
        f"fz.tree_map's function {reason}, which needs more than one rank's shard. Along a dimension that is split "
        "it may work on each element, or take a reduction such as sum, mean, norm, var, max or any. "
        "Call fz.vdot or fz.global_norm before fz.tree_map, or use fz.shard_map."
    )


def cannot_follow(name: str) -> UsageError:
    return UsageError(
        f"fz.tree_map's function calls {name}, which fzero cannot follow on a shard. Write it with elementwise "
        "operations such as torch.where, or with reductions, slices and products, or use fz.shard_map."
    )


class ShardingPropagation(torch_private.DispatchMode):
    """Runs each operation on the shards inside its `ShardView`s, and works out how the result is split."""

    def __init__(self, note_operand: Callable[[Tensor], None]) -> None:
        """`note_operand` is called with each full tensor that is combined with a shard."""
        super().__init__()
        self._note_operand = note_operand
        self.trace: list[Any] = []  # for ranks to compare

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.operate(func, args, kwargs or {}, trees.flatten((args, kwargs)).leaves)

    def reduce(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a reduction along a split dimension, or None for any other operation."""
        raise NotImplementedError

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
        """Run one operation. `given` has the leaves of its arguments."""
        kind = kind_of(func)
        name = kind.name
        if kind.is_random:
            raise UsageError(
                f"fz.tree_map's function draws random numbers ({name}), which would depend on the layout. "
                "Pass it fz.randn_like(tree, seed) as another tree."
            )
        if not any(isinstance(x, ShardView) for x in given):
            written = torch_private.written_arguments(func, args, kwargs)
            devices = [x.device for x in given if isinstance(x, Tensor) and not x.is_cpu]
            # Norms come to the function as CPU tensors.
            if devices and not any(x.is_cpu for x in trees.flatten(written).leaves):
                args, kwargs = _on_tensors(lambda x: x.to(devices[0]), (args, kwargs))
            return func(*args, **kwargs)
        self.trace.append((name, scalars_in(given)))
        for operand in given:
            is_traced = isinstance(operand, Tensor) and operand.is_cpu and not operand.ndim
            if isinstance(operand, Tensor) and not isinstance(operand, ShardView) and not is_traced:
                self._note_operand(operand)
        if name.startswith("new_"):
            return func(args[0].local, *args[1:], **kwargs)
        if (reduced := self.reduce(func, args, kwargs)) is not None:
            return reduced
        if torch.Tag.inplace_view in func.tags:  # as in matmul, which squeezes its result
            return self._viewed_in_place(func, name, *args, **kwargs)
        if not (func.is_view or name == "_unsafe_view") or func is torch.ops.aten.view.dtype:
            return _labelled(func, name, args, kwargs)
        shard = args[0]
        # The same view of a full meta tensor gives the global shapes and strides of the results.
        last = shard.storage_offset() + sum((n - 1) * step for n, step in zip(shard.shape, shard.stride(), strict=True))
        full = torch.empty(max(0, last + 1), dtype=shard.dtype, device="meta")
        views = func(full.as_strided(shard.shape, shard.stride(), shard.storage_offset()), *args[1:], **kwargs)
        if kind.is_reshape:
            return reshaped(shard, views, name)
        if name == "expand":
            added = len(args[1]) - shard.ndim
            args = shard, [-1 if cuts else n for n, cuts in zip(args[1], ((),) * added + shard.cuts, strict=True)]
        return _labelled(func, name, args, kwargs, iter(trees.flatten(views).leaves))

    def _viewed_in_place(self, func: Any, name: str, shard: ShardView, *args: Any, **kwargs: Any) -> ShardView:
        if name not in ("squeeze", "unsqueeze", "transpose", "t", "detach"):
            raise cannot_follow(f"{name}_")
        with self:
            view = getattr(shard, name)(*args, **kwargs)
        with torch_private.plain_operations():
            func(shard, *args, **kwargs)
        shard.local, shard.cuts = view.local, view.cuts
        return shard


def _on_tensors(fn: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return trees.map_leaves(lambda x: fn(x) if isinstance(x, Tensor) else x, tree)


def _labelled(func: Any, name: str, args: Any, kwargs: dict[str, Any], views: Iterator[Tensor] | None = None) -> Any:
    """Run an operation on this rank's shards, or refuse it if its labels show that it needs other ranks' too."""
    tensors = [x for x in trees.flatten((args, kwargs)).leaves if isinstance(x, Tensor)]
    labelling = labelling_of(kind_of(func), tensors, torch_private.named_arguments(func, args, kwargs))
    if labelling is None:
        raise cannot_follow(name)
    labels, labels_of_result = labelling
    cut: dict[Any, tuple[int, tuple[Cut, ...]]] = {}
    for tensor, its_labels in zip(tensors, labels, strict=True):
        for label, length, cuts in zip(its_labels, tensor.shape, _cuts_of(tensor), strict=True):
            if cuts and label is None:
                raise needs_other_shards(f"calls {name} along a dimension that is split")
            if cuts and cut.setdefault(label, (length, cuts)) != (length, cuts):
                raise needs_other_shards(f"combines tensors that are not cut in the same way ({name})")
    named = [axis for _, cuts in cut.values() for each in cuts for axis in each.axes]
    written = torch_private.written_arguments(func, args, kwargs)
    if len(set(named)) < len(named) or any(sum(map(bool, _cuts_of(x))) < len(cut) for x in written):
        raise needs_other_shards(f"combines tensors that are not cut in the same way ({name})")
    device = next(x.device for x in tensors if isinstance(x, ShardView))
    each_labels = iter(labels)

    def local(tensor: Tensor) -> Tensor:
        """This rank's part of an operand. One that is full along a split label is narrowed to match the shards."""
        part = tensor.local if isinstance(tensor, ShardView) else tensor.to(device)
        for dim, (label, cuts) in enumerate(zip(next(each_labels), _cuts_of(tensor), strict=True)):
            if label in cut and not cuts and tensor.shape[dim] != 1:
                if tensor.shape[dim] != cut[label][0]:
                    raise UsageError(
                        f"fz.tree_map's function gives {name} shapes that do not fit: "
                        f"{', '.join(str(tuple(x.shape)) for x in tensors)}."
                    )
                part = _own_part(part, dim, cut[label][1])
        return part

    def wrapped(result: Tensor) -> Tensor:
        pairs = [cut.get(label, (n, ())) for label, n in zip(labels_of_result(result.ndim), result.shape, strict=True)]
        if views is not None:
            return ShardView(result, next(views), tuple(cuts for _, cuts in pairs))
        return ShardView(result.contiguous(), [length for length, _ in pairs], tuple(cuts for _, cuts in pairs))

    local_args, local_kwargs = _on_tensors(local, (args, kwargs))
    result = func(*local_args, **local_kwargs)
    if written:
        return written[0]
    return _on_tensors(wrapped, result)


def _cuts_of(tensor: Tensor) -> Cuts:
    return tensor.cuts if isinstance(tensor, ShardView) else ((),) * tensor.ndim


def _own_part(tensor: Tensor, dim: int, cuts: tuple[Cut, ...]) -> Tensor:
    for cut in cuts:
        unfolded = tensor.unflatten(dim, (tensor.shape[dim] // (cut.length * cut.inner), cut.length, cut.inner))
        tensor = unfolded.narrow(dim + 1, cut.start, cut.stop - cut.start).flatten(dim, dim + 2)
    return tensor


def global_indices(indices: Tensor, cuts: tuple[Cut, ...]) -> Tensor:
    """Indices along a shard's dimension, as indices along the full tensor's. This undoes `_own_part`."""
    for cut in reversed(cuts):
        own = (cut.stop - cut.start) * cut.inner
        indices = (indices // own * cut.length + cut.start) * cut.inner + indices % own
    return indices


def reshaped(shard: ShardView, like: Tensor, name: str) -> ShardView:
    """Reshape a shard. Each cut keeps its place in row-major order, which must fall within one new dimension."""
    cuts: list[list[Cut]] = [[] for _ in like.shape]
    shape, local = like.shape, list(like.shape)
    for old, cut in ((dim, cut) for dim, each in enumerate(shard.cuts) for cut in each):
        following = cut.inner * math.prod(shard.shape[old + 1 :])
        for dim, length in enumerate(shape):
            after = math.prod(shape[dim + 1 :])
            if after and following % after == 0 and (length * after) % (cut.length * following) == 0:
                cuts[dim].append(cut._replace(inner=following // after))
                local[dim] = local[dim] // cut.length * (cut.stop - cut.start)
                break
        else:
            raise needs_other_shards(f"breaks up a dimension that is split ({name})")
    return ShardView(shard.local.reshape(local), like, tuple(map(tuple, cuts)))
