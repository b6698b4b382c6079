"""Operators that a plan replaces: mostly those that save other tensors on a GPU than on the CPU, where it runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fzero import torch_private

_LARGEST_FLASH_HEAD = 256


@contextlib.contextmanager
def operators_of(*, is_cuda: bool) -> Iterator[None]:
    """Have this thread choose the kernels that the planned device would."""
    rules: dict[str, Callable[..., Tensor]] = {"one_hot": _one_hot, "embedding_backward": _embedding_backward}
    if is_cuda:
        rules |= {"dropout": _dropout, "scaled_dot_product_attention": _attention}
    with torch_private.replacing_composites(rules), _CudaAutocast() if is_cuda else contextlib.nullcontext():
        yield


def _one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    """Without the CPU's check of the labels' range, which reads them."""
    classes = int(labels.max()) + 1 if num_classes == -1 else num_classes
    return labels.new_zeros(*labels.shape, classes).scatter_(-1, labels[..., None], 1)


def _embedding_backward(*arguments: Any) -> Tensor:
    """Always dense, as a step makes a sparse gradient anyway."""
    return torch.ops.aten.embedding_dense_backward(*arguments[:-1])


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """A GPU saves a mask of bytes, where the CPU saves one in the dtype of `x`."""
    return torch.native_dropout(x, p, True)[0] if train and p else x


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Flash attention, or else the memory-efficient kernel, or else plain products, as on Ampere and later."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    kernel = functools.partial(torch_private.attention, query, key, value, attn_mask, dropout_p, is_causal, scale)
    head, backends = query.shape[-1], torch.backends.cuda
    if query.ndim == 4 and query.dtype != torch.float64:
        suits_flash = query.itemsize == 2 and attn_mask is None and head == value.shape[-1] <= _LARGEST_FLASH_HEAD
        if suits_flash and backends.flash_sdp_enabled():
            return kernel("flash")
        is_aligned = head * query.itemsize % 16 == 0
        if is_aligned and query.shape[1] == key.shape[1] and backends.mem_efficient_sdp_enabled():
            return kernel("efficient")
    return kernel("math")


class _CudaAutocast(TorchFunctionMode):
    """Turns the CPU's autocast on and off with CUDA's."""

    _seen: tuple[bool, torch.dtype | None] = False, None

    def __enter__(self) -> Any:
        self._before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _set_cpu_autocast(*self._before)
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (now := (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))) != self._seen:
            self._seen = now
            _set_cpu_autocast(*now)
        return func(*args, **kwargs or {})


def _set_cpu_autocast(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
