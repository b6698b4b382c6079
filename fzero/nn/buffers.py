"""Carrying a module's assignments to its buffers, as in `self.mean = 0.9 * self.mean + ...`, back to params."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.errors import UsageError


@torch_private.without_function_modes
def write_through(modules: list[nn.Module], places: Mapping[int, Mapping[str, str]], params: Mapping[str, Any]) -> None:
    """Make the modules' changes to their persistent buffers reach `params`.

    `places` has the name in `params` of each such buffer, by its module's index and its attribute.
    """
    aliases: dict[str, Tensor] = {}  # a buffer that two modules share stays one tensor
    for index, names in places.items():
        table = _WriteThrough({attribute: params[name] for attribute, name in names.items()})
        torch_private.set_buffer_table(modules[index], table)
        for attribute, name in names.items():
            if _is_plain(params[name]):
                table.update({attribute: aliases.setdefault(name, _alias_of(params[name], attribute))})


def catch_up(root: nn.Module) -> None:
    """Copy to the leaves what compiled code assigned to a buffer's `.data`, which bypasses `_Alias`'s setter."""
    for module in root.modules():
        for alias in torch_private.buffer_table(module).values():
            if isinstance(alias, _Alias) and not alias.is_set_to(alias.last_synced):
                alias.data = alias.detach()


class _WriteThrough(dict[str, Any]):
    """A module's table of buffers, which passes each assignment on to the leaf in `params`.

    The module holds an alias of each leaf. Changes in place reach the leaf through it. An assignment gives the
    leaf new memory, so that the old value, which autograd may have saved, stays as it was.
    """

    def __init__(self, leaves: Mapping[str, Tensor]) -> None:
        self._leaves = leaves

    @torch_private.uncompiled
    def __setitem__(self, attribute: str, value: Any) -> None:
        leaf = self._leaves.get(attribute)
        if leaf is not None and value is not self.get(attribute):
            _require_shape(leaf, value, attribute)
            if not _is_plain(leaf):
                leaf.copy_(value.detach())
            else:
                leaf.data = value.detach().to(leaf, copy=True)
                if not value.requires_grad and (value.dtype, value.device) == (leaf.dtype, leaf.device):
                    value = _alias_of(leaf, attribute)
        super().__setitem__(attribute, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Alias(Tensor):
    """A buffer as its module sees it. Unlike a plain alias, it follows the leaf even if `.data` is assigned."""

    __torch_function__ = torch_private.no_torch_function
    leaf: Tensor
    attribute: str
    last_synced: Tensor  # its memory, when it last gave that to the leaf

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self) if not torch.compiler.is_compiling() else self.detach()

    @data.setter
    @torch_private.uncompiled
    def data(self, value: Tensor) -> None:
        _require_shape(self.leaf, value, self.attribute)
        self.leaf.data = value.detach().to(self.leaf, copy=True)
        with torch_private.plain_operations():
            _DATA.__set__(self, self.leaf)
        self.last_synced = self.leaf.detach()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


_DATA: Any = Tensor.data


def _alias_of(leaf: Tensor, attribute: str) -> Tensor:
    alias = torch_private.detached_as(_Alias, leaf)
    alias.leaf, alias.attribute, alias.last_synced = leaf, attribute, leaf.detach()
    return alias


def _require_shape(leaf: Tensor, value: Any, attribute: str) -> None:
    if not isinstance(value, Tensor) or value.shape != leaf.shape:
        raise UsageError(f"The module changed the shape of its buffer {attribute}. Make it persistent=False.")


def _is_plain(leaf: Tensor) -> bool:
    return type(leaf) is torch.Tensor and not leaf.requires_grad and not torch_private.in_transform()
