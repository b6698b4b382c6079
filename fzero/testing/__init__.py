"""Checks for your own models. `fz.testing.strategies` has Hypothesis strategies, and needs that package."""

import importlib
from typing import Any

from fzero.testing.equivalence import NotEquivalentError, assert_equivalent

__all__ = ["NotEquivalentError", "assert_equivalent"]


def __getattr__(name: str) -> Any:
    if name != "strategies":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.strategies")
