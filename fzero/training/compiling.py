"""`compile=True`: the code between one gather and the next goes through `torch.compile`, and fzero's own does not.

The compiler therefore sees only real tensors and no collective, and all blocks of one class share their kernels.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from fzero import torch_private
from fzero.ranks.rank import Rank, on_a_rank, running_rank

T = TypeVar("T")

# With torch's own random numbers, so that dropout is as it is without compiling.
compiler = functools.partial(torch.compile, options={"fallback_random": True})


def prepare_compiler(rank: Rank, compiles: bool) -> None:
    """For the rest of this call. Even without `compiles`, the program may use `torch.compile` on the weights."""
    rank.compiles = compiles
    rank.cleanup.enter_context(torch_private.compiling_for_subclasses())
    if compiles:
        rank.cleanup.enter_context(torch_private.guarding_module_hooks())
        torch_private.prefer_oldest_compilation()


def compiled(f: Callable[..., T]) -> Callable[..., T]:
    """`f` compiled, if the running step asks for that. Compiled code has no rules for torch.func's transforms."""
    if not on_a_rank() or not (rank := running_rank("compile")).compiles:
        return f
    if torch_private.in_transform() or torch_private.in_dual_level():
        return f
    rank.has_compiled = True
    return compiler(f)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    if not on_a_rank():
        yield
        return
    rank = running_rank("compile")
    before, rank.compiles = rank.compiles, False
    try:
        yield
    finally:
        rank.compiles = before
