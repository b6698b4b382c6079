"""Carrying a module's assignments to its buffers, as in `self.mean = 0.9 * self.mean + ...`, back to params."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.errors import UsageError


class WriteThrough(dict[str, Any]):
    """A module's table of buffers.

    The module holds an alias of each leaf. Changes in place reach the leaf through it. An assignment gives the
    leaf new memory, so that the old value, which autograd may have saved, stays as it was.
    """

    def __init__(self, leaves: Mapping[str, Tensor]) -> None:
        self._leaves = leaves

    def install(self, module: nn.Module) -> None:
        torch_private.set_buffer_table(module, self)
        self.update({attribute: leaf.detach() for attribute, leaf in self._leaves.items() if _is_plain(leaf)})

    @torch_private.uncompiled
    def __setitem__(self, attribute: str, value: Any) -> None:
        leaf = self._leaves.get(attribute)
        if leaf is not None and value is not self.get(attribute):
            if not isinstance(value, Tensor) or value.shape != leaf.shape:
                raise UsageError(f"The module changed the shape of its buffer {attribute}. Make it persistent=False.")
            if not _is_plain(leaf):
                leaf.copy_(value.detach())
            else:
                leaf.data = value.detach().to(leaf, copy=True)
                if not value.requires_grad and (value.dtype, value.device) == (leaf.dtype, leaf.device):
                    value = leaf.detach()
        super().__setitem__(attribute, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _is_plain(leaf: Tensor) -> bool:
    return type(leaf) is torch.Tensor and not leaf.requires_grad and not torch_private.in_transform()
