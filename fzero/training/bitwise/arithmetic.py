"""Making one rank's arithmetic the same, whatever its share of the cores and wherever its shards end.

A CPU kernel works on vectors of elements, and finishes a tensor with scalar code that may round otherwise. Which
elements are in that tail depends on the shards. So an update gets tensors that have none.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor

from fzero.runtime.rank import Rank
from fzero.sharding.layout import padded
from fzero.training.config import Config

_VECTOR = 64  # the most elements that a loop of torch's takes at a time: two 512-bit vectors of 16-bit numbers

Rows = Mapping[int, Sequence[Tensor]]


def fix_arithmetic(rank: Rank, config: Config) -> None:
    """For the rest of a bitwise call, use one thread on a CPU, and only deterministic kernels on a GPU."""
    if not config.bitwise or rank.is_simulated:
        return
    restore = rank.cleanup.callback
    if rank.device.type == "cpu" and (threads := torch.get_num_threads()) > 1:  # they each add up a part of a sum
        restore(torch.set_num_threads, threads)
        torch.set_num_threads(1)
    if rank.device.type == "cuda":
        use_deterministic_kernels(restore)


def use_deterministic_kernels(restore: Callable[..., Any]) -> None:
    """Have torch use them, or raise where it has none. `restore(fn, *args)` is told how to undo each setting."""
    restore(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    torch.set_deterministic_debug_mode("error")
    # The first would cost a kernel for each `torch.empty`. The second picks convolutions by timing.
    for owner, name in (torch.utils.deterministic, "fill_uninitialized_memory"), (torch.backends.cudnn, "benchmark"):
        restore(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, False)


def needs_whole_vectors(rank: Rank, config: Config) -> bool:
    return config.bitwise and rank.device.type == "cpu" and not (rank.is_simulated and rank.transport.native)


def in_whole_vectors(shard: Tensor) -> Tensor:
    """`shard`, padded with zeros along its longest dimension until it has no tail."""
    return padded(shard, _padded_shape(shard.shape))


def without_padding(value: Any, shape: Sequence[int] | None) -> Any:
    """The inverse of `in_whole_vectors` for a shard of this `shape`. Any other value stays as it is."""
    if shape is None or not isinstance(value, Tensor) or value.shape != _padded_shape(shape):
        return value
    return value[tuple(map(slice, shape))]


def _padded_shape(shape: Sequence[int]) -> tuple[int, ...]:
    lengths = list(shape)
    if not lengths or math.prod(lengths) % _VECTOR == 0:  # a 0-dim leaf is never split
        return tuple(lengths)
    longest = lengths.index(max(lengths))
    multiple = _VECTOR // math.gcd(_VECTOR, math.prod(lengths) // lengths[longest])
    lengths[longest] += -lengths[longest] % multiple
    return tuple(lengths)


def overwrite_in_whole_vectors(overwrite: Callable[[Rows], None], rows: Rows) -> None:
    """Run a fused update on each row of contiguous tensors: in place, but on padded copies of their tails."""
    bodies, tails = dict(rows), {}
    for index, row in rows.items():
        length = row[0].numel()
        if rest := length % _VECTOR:
            parts = [tensor.view(-1).split_with_sizes([length - rest, rest]) for tensor in row]
            bodies[index], tails[index] = zip(*parts, strict=True)
    copies = {index: [padded(tail, [_VECTOR]) for tail in row] for index, row in tails.items()}
    overwrite(bodies)
    overwrite(copies)
    for index, row in tails.items():
        for tail, copy in zip(row[1:], copies[index][1:], strict=True):  # the first is the gradient
            tail.copy_(copy[: len(tail)])
