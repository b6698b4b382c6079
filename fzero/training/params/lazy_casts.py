"""Stage 3 under `torch.autocast`, which casts each weight and has autograd save the cast.

Those casts would add up to the whole model. So a weight's cast is a placeholder too, and is made at each use.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero.training.params.placeholder import Placeholder, Source


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


class Derived(Placeholder):
    """A placeholder for something made from a leaf. `gathered` leaves it alone."""


class Cast(Derived):
    """A weight's cast, which is made again at each use."""

    source: "_CastSource"

    @classmethod
    def of(cls, weight: Placeholder, source: Source, dtype: torch.dtype) -> "Cast":
        """`source` has the leaf of which `weight` is a view."""
        like = weight.within(torch.empty_like(source.outline(weight.position), dtype=dtype))
        return cls(_CastSource(source, weight.position, dtype), weight.position, like, weight.device)

    @property
    def has_memory(self) -> bool:
        """Whether it was given memory of its own, and so may no longer equal the weight."""
        return self.source.kept is not None

    def _prepare_write(self) -> None:
        self.source.keep()

    _prepare_alias = _prepare_write

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.source.keep().untyped_storage()

    def data_ptr(self) -> int:
        return self.within(self.source.keep()).data_ptr()


class _CastSource(Source):
    writable = True

    def __init__(self, leaves: Source, position: int, dtype: torch.dtype) -> None:
        self._leaves, self._position, self._dtype = leaves, position, dtype
        self.kept: Tensor | None = None

    def keep(self) -> Tensor:
        """Give the cast memory of its own from now on, as it would have in plain PyTorch."""
        self.kept = self.fetch([self._position])[self._position]
        return self.kept

    def fetch(self, positions: Collection[int]) -> dict[int, Tensor]:
        if self.kept is not None:
            return {self._position: self.kept}
        with torch_private.plain_operations():
            return {self._position: self._leaves.fetch(positions)[self._position].to(self._dtype)}

    def outline(self, position: int) -> Tensor:
        return torch.empty_like(self._leaves.outline(position), dtype=self._dtype)

    def name(self, position: int) -> str:
        return self._leaves.name(position)

    def require_open(self, position: int) -> None:
        if self.kept is None:
            self._leaves.require_open(position)


class Lent(Derived):
    """A weight inside `gathered`. It has real memory, which a custom kernel can read, and its cast waits for use."""

    @staticmethod
    def __new__(cls, source: Source, position: int, like: Tensor, device: torch.device) -> "Lent":
        with torch_private.plain_operations():
            full = source.fetch([position])[position]
            self = torch_private.detached_as(cls, full.as_strided(like.shape, like.stride(), like.storage_offset()))
        self.source, self.position, self.leaf, self.start = source, position, position, 0
        return self

    @classmethod
    def of(cls, weight: Placeholder, full: Tensor) -> "Lent":
        return cls(_LentSource(weight.source, full), weight.position, weight.within(full), weight.device)

    data_ptr: Any = Tensor.data_ptr
    untyped_storage: Any = Tensor.untyped_storage


class _LentSource(Source):
    writable = False

    def __init__(self, leaves: Source, full: Tensor) -> None:
        self._leaves, self._full = leaves, full

    def fetch(self, positions: Collection[int]) -> dict[int, Tensor]:
        return dict.fromkeys(positions, self._full)

    def outline(self, position: int) -> Tensor:
        return self._leaves.outline(position)

    def name(self, position: int) -> str:
        return self._leaves.name(position)

    def deferred_cast(self, weight: Placeholder, dtype: torch.dtype) -> Tensor | None:
        return self._leaves.deferred_cast(weight, dtype)
