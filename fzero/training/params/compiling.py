"""`compile=True`: the code between one gather and the next goes through `torch.compile`, and fzero's own does not.

The compiler therefore sees only real tensors and no collective, and all layers of one class share their kernels.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from fzero import torch_private
from fzero.runtime.rank import Rank, on_a_rank, running_rank

T = TypeVar("T")

# With torch's own random numbers, so that dropout is as it is without compiling.
compiler = functools.partial(torch.compile, options={"fallback_random": True})
_WRAPPERS_KEPT = 4  # wrapping takes 2 ms even when nothing is compiled, but a closure may hold activations


class Compilation:
    """The state of `compile=True` during one call on a rank."""

    compiler: Callable[[Any], Any] | None = None
    has_compiled = False


def prepare_compiler(rank: Rank, compiles: bool) -> None:
    """Set torch.compile up for the rest of this call. Even without `compiles`, the loss may use it on the weights."""
    rank.cleanup.enter_context(torch_private.compiling_for_subclasses())
    if compiles:
        rank.call_state(Compilation).compiler = functools.lru_cache(_WRAPPERS_KEPT)(compiler)
        rank.cleanup.enter_context(torch_private.guarding_module_hooks())
        torch_private.prefer_oldest_compilation()


def is_compiling() -> bool:
    """Whether the running step has `compile=True`."""
    return _compilation().compiler is not None


def compiled(f: Callable[..., T]) -> Callable[..., T]:
    """`f` compiled, if the running step asks for that. Compiled code has no rules for torch.func's transforms."""
    compilation = _compilation()
    cached = compilation.compiler
    if cached is None or torch_private.in_transform() or torch_private.in_dual_level():
        return f
    compilation.has_compiled = True
    if isinstance(f, types.MethodType) and isinstance(f.__func__, types.FunctionType):
        return types.MethodType(cached(f.__func__), f.__self__)
    return cached(f) if isinstance(f, types.FunctionType) else compiler(f)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """A context in which `compiled` compiles nothing."""
    compilation = _compilation()
    before, compilation.compiler = compilation.compiler, None
    try:
        yield
    finally:
        compilation.compiler = before


def _compilation() -> Compilation:
    return running_rank("compile").call_state(Compilation) if on_a_rank() else Compilation()
