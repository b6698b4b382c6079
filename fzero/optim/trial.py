"""Comparing the hyperparameters of a user's optimizer between launched processes, by a trial run on meta tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import MismatchError
from fzero.runtime.grid import name_ranks
from fzero.runtime.rank import Rank
from fzero.runtime.serialization.captured import without_side_effects
from fzero.sharding.operators import scalars_in
from fzero.sharding.sharded import Sharded
from fzero.tree import Tree

_FIRST_STEPS = 3  # a warm-up may start at a rate of 0
_PERIOD = 64
_MOST_READS = 10_000  # a loop that waits for a value to converge would never end


def is_due(step: int) -> bool:
    """Whether the ranks compare their optimizers at this step."""
    return step < _FIRST_STEPS or step % _PERIOD == 0


def operations_of(update: Callable[..., Any], calls: Sequence[tuple[Tree, ...]]) -> list[str] | None:
    """The operations that `update` runs on the arguments of each of `calls`, with their scalar operands.

    None if the trial says nothing about the optimizer's settings. That is so if `update` needs real values, or keeps
    a state of its own in Python, which advances only on the ranks where it does work.
    """
    try:
        with without_side_effects(update) as captured:
            arguments = trees.map_leaves(_on_meta, calls)
            with OperationLog() as recorder:
                for each in arguments:
                    update(*each)
            return None if captured.has_changed() else recorder.operations
    except Exception:  # the real call reports any error that is not the trial's own
        return None


def require_same(rank: Rank, operations: list[str] | None) -> None:
    """Raise unless all ranks' trials ran the same operations. If any rank has None, nothing is compared."""
    everyone = rank.checker.barrier("a comparison of the optimizer's hyperparameters", operations)
    if any(each is None for each in everyone):
        return
    for peer, theirs in enumerate(everyone):
        if theirs != everyone[0]:
            pairs = zip([*everyone[0], "nothing"], [*theirs, "nothing"], strict=False)
            first, other = next(pair for pair in pairs if pair[0] != pair[1])
            raise MismatchError(
                f"The optimizer differs between the processes: rank 0 runs {first} where {name_ranks([peer])} runs "
                f"{other}. Give every process the same optimizer. A schedule must not depend on a process's own data."
            )


def _on_meta(leaf: Any) -> Any:
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if isinstance(leaf, Sharded) else leaf


class OperationLog(torch_private.DispatchMode):
    """Logs each operation on meta tensors. One that reads a value, which they lack, gets 1."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []
        self._reads = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = trees.flatten((args, kwargs)).leaves
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in given):
            self.operations.append(f"{func.overloadpacket.__name__}({', '.join(scalars_in(given))})")
            if torch.Tag.data_dependent_output in func.tags and self._reads < _MOST_READS:  # such as `item`
                self._reads += 1
                return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        return func(*args, **(kwargs or {}))
