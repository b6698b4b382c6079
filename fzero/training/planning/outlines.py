"""What an operator would return, found with torch's fake tensors. Each distinct call is worked out once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.tree import Flat


class Geometry(NamedTuple):
    """Where a tensor lies in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def storage_bytes(self) -> int:
        """The least that holds it."""
        last = sum((length - 1) * step for length, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else (self.offset + last + 1) * self.dtype.itemsize

    def on_meta(self) -> Tensor:
        memory = torch.empty(self.storage_bytes // self.dtype.itemsize, dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.stride, self.offset).detach()


class Returned:
    """A tensor that an operator returns."""

    def __init__(self, tensor: Tensor, argument: int | None, is_alias: bool) -> None:
        self.geometry, self.numel = Geometry.of(tensor), tensor.numel()
        self.argument = argument  # the position of the argument whose memory it has, if it has none of its own
        self.is_alias = is_alias  # whether it is a view of that argument, and not the argument itself


def outline_of(operator: Any, arguments: Flat) -> Flat:
    """The result of `operator(*args, **kwargs)`, with a `Returned` for each tensor. `arguments` has that pair."""
    leaves: Any = tuple([Geometry.of(x) if isinstance(x, Tensor) else (type(x), x) for x in arguments.leaves])
    return _outline(operator, arguments.structure, leaves, torch.get_default_dtype())


@functools.lru_cache(maxsize=8192)  # the layers of a model repeat, and so do the plans of `autotune`
def _outline(operator: Any, structure: Any, leaves: tuple[Any, ...], default_dtype: torch.dtype) -> Flat:
    mode = torch_private.fake_tensor_mode()
    fakes = [torch_private.fake_on_cpu(mode, x.on_meta()) if isinstance(x, Geometry) else x[1] for x in leaves]
    args, kwargs = structure.unflatten(fakes)
    with mode:
        result = trees.flatten(_RULES.get(operator.name(), operator)(*args, **kwargs))
    return Flat([_returned(x, fakes) if isinstance(x, Tensor) else x for x in result.leaves], result.structure)


def _returned(tensor: Tensor, arguments: Sequence[Any]) -> Returned:
    for position, argument in enumerate(arguments):
        if isinstance(argument, Tensor) and argument.untyped_storage() is tensor.untyped_storage():
            return Returned(tensor, position, is_alias=argument is not tensor)
    return Returned(tensor, None, is_alias=False)


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """Torch's rule takes only bfloat16, though its kernels take more."""
    groups = {(2, 2): offs, (3, 3): left}.get((left.ndim, right.ndim))
    leading = () if groups is None else (len(groups),)
    return left.new_empty((*leading, left.shape[-2], right.shape[-1]), dtype=out_dtype)


def _lstm(x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """Torch's rule leaves out the activations that oneDNN saves. These factors are fitted to its sizes."""
    *results, saved = torch.ops.aten.mkldnn_rnn_layer(x, *others)
    (length, rows, width), hidden = x.shape, results[0].shape[-1]
    size = (length + 1) * rows * (9 * hidden + 6 * max(width, hidden)) * x.itemsize
    return *results, saved.new_empty(size)


_RULES: dict[str, Callable[..., Any]] = {"aten::_grouped_mm": _grouped_mm, "aten::mkldnn_rnn_layer": _lstm}


def workspace_bytes(operator: Any, arguments: Flat, result: Flat) -> int:
    """What a kernel holds only while it runs, where that is known to be large."""
    name, given = operator.name(), arguments.leaves
    if name == "aten::mkldnn_rnn_layer_backward":  # the gradients of the four gates
        return 4 * given[7].nbytes
    if name == "aten::convolution" and given[0].is_contiguous():  # which oneDNN and cuDNN copy to another layout
        return max(given[0].nbytes, result.leaves[0].nbytes)
    if name == "aten::convolution_backward" and given[1].is_contiguous():
        return given[0].nbytes + given[1].nbytes
    return 0
