"""Tensors without values that outlive a plan, as in a cache or a traceback. None may pass for a real one."""

import functools
import gc
from collections.abc import Collection
from typing import Any, NoReturn

from torch import Tensor

from fzero import torch_private
from fzero.errors import UsageError

_CACHED_FUNCTION: Any = type(functools.cache(id))


class Expired(Tensor):
    """A tensor from a plan, which raises when it is used."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise UsageError(
            "This tensor was made during trainer.plan, and has no values. Clear the cache in which the loss kept it."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor from trainer.plan>"


def expire(storages: Collection[Any]) -> None:
    """Make each tensor of these storages `Expired`, and empty each `functools` cache that has one."""
    if not storages:  # as is usual
        return
    objects = gc.get_objects()
    for each in objects:
        is_tensor = issubclass(type(each), Tensor) and torch_private.has_own_storage(each)
        if is_tensor and torch_private.without_function_modes(Tensor.untyped_storage)(each) in storages:
            each.__class__ = Expired
    for each in objects:
        if type(each) is _CACHED_FUNCTION and _holds_expired(each, depth=4):
            each.cache_clear()


def _holds_expired(holder: Any, depth: int) -> bool:
    return depth > 0 and any(
        type(each) is Expired or (issubclass(type(each), dict | tuple | list) and _holds_expired(each, depth - 1))
        for each in gc.get_referents(holder)
    )
