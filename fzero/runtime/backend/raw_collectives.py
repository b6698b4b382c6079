"""Calls to torch.distributed itself in a loss_fn or in shard_map, as ported code makes them.

A rank that blocks in one serves no gather and hears of no failure, so the others would wait for it until the timeout.
Each therefore becomes a barrier: it runs once all ranks are there, or all raise.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fzero import torch_private
from fzero.errors import UsageError
from fzero.runtime.backend import process_groups

# The methods of a process group, through which all of torch.distributed's functions go. Versions differ in names.
_EQUAL_SHAPES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "barrier"),
    *("all_gather_single", "all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
    *torch_private.FLAT_COLLECTIVES,
    *("allgather", "allgather_coalesced"),
)
_OWN_SHAPES = (
    "reduce_scatter",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "gather",
    "scatter",
    "monitored_barrier",
)
_POINT_TO_POINT = "send", "recv", "recv_anysource"

_HINT = (
    "Every rank must reach a call to torch.distributed, and a rank that has no rows does not run the loss. "
    "Use fz.psum or fz.all_gather, which have gradients too; to add up a number for the log, return it in fz.Sum."
)


@functools.cache
def intercept(current_rank: Callable[[], Any]) -> Any:
    """From now on, put a checked barrier before each of torch.distributed's collectives.

    Outside a call on a mesh, and on fzero's own groups, nothing changes.
    """

    def before_functional(name: str, operands: Any) -> None:
        if (rank := current_rank()) is not None and rank.grid.size() > 1:
            _barrier(rank, name, None if name.startswith("all_to_all") else operands)

    for name in (*_EQUAL_SHAPES, *_OWN_SHAPES, *_POINT_TO_POINT):
        if (method := getattr(dist.ProcessGroup, name, None)) is not None:
            setattr(dist.ProcessGroup, name, _after_a_barrier(name, method, current_rank))
    return torch_private.before_functional_collectives(before_functional)  # which the cache keeps alive


def _after_a_barrier(name: str, method: Callable[..., Any], current_rank: Callable[[], Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group not in process_groups.ours and (rank := current_rank()) is not None and group.size() > 1:
            _barrier(rank, name, args[0] if args and name in _EQUAL_SHAPES else None)
        return method(group, *args, **kwargs)

    return call


def _barrier(rank: Any, name: str, operands: Any) -> None:
    """Check that all ranks make this collective. A point-to-point call gets no barrier, and is refused in a loss."""
    if name in _POINT_TO_POINT:
        if rank.collectives.phase:
            raise UsageError(
                f"A loss_fn cannot use torch.distributed's {name}: the other rank may be waiting for this one's "
                "weights. Use fz.ppermute, or a collective such as fz.psum."
            )
        return
    rank.collectives.count += 1
    rank.collectives.axes.update(rank.grid.names)
    described = _described(operands)
    shapes = f" of {', '.join(described)}" if described else ""
    rank.checker.barrier(f"torch.distributed's {name.strip('_')}{shapes}{rank.collectives.phase}", hint=_HINT)


def _described(operands: Any) -> list[str]:
    if isinstance(operands, Tensor):
        return [f"{str(operands.dtype).removeprefix('torch.')}{list(operands.shape)}"]
    if isinstance(operands, list | tuple):
        return [text for each in operands for text in _described(each)]
    return []
