"""Sums over the mesh whose bits do not depend on how their terms are grouped.

Floats are scaled by a power of two that all ranks agree on, and added as integers, which is exact.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fzero.comm import bucketing
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Shard
from fzero.sharding.sharded import layout_of_leaf
from fzero.training.axes import batch_axes
from fzero.training.grads.totals import MicrobatchLoss, Totals, add_loss, as_vector
from fzero.training.loss import Weight
from fzero.training.precision import at_least_fp32
from fzero.tree import Flat

_SQUARE_BITS = 44  # a square is kept to 2**-44 of its leaf's largest
_LEAST_UNIT = 2.0**-100  # so that what a leaf is divided by is a normal float32
_ROW = 2**16  # so many of them add up within an int64
_LOW_BITS = 31  # an int64 is cut here, into two parts that a float64 can add up exactly
_GPU_PIECE = 2**24  # elements that are squared at a time; a CPU takes a row, which stays in its cache
_TERM_BITS = 40  # of each of the two integers that stand for a float64; 2**22 terms then fit


def read_exact_totals(
    rank: Rank,
    params: Flat,
    grads: Mapping[int, Shard],
    losses: Sequence[MicrobatchLoss] = (),
    microbatch_count: int = 0,
    extra: Sequence[Weight] = (),
) -> Totals:
    """`read_totals` for a bitwise step. Each microbatch's loss travels apart, and the host adds them in order."""
    grid, transport = rank.grid, rank.transport
    by_place = torch.zeros(microbatch_count, 3, dtype=torch.float64, device=rank.device)
    for loss in losses:
        add_loss(by_place[loss.place], loss)

    def counted() -> Iterable[Tensor]:
        """The gradients as vectors. That of a shard of which another rank has the first copy is empty."""
        for group in bucketing.streamed(rank, {position: [grad] for position, grad in grads.items()}):
            for position, (grad,) in group.items():
                is_first = rank.along(grid.others(layout_of_leaf(params.leaves[position]).axes)) == 0
                yield grad.view(-1) if is_first else grad.new_empty(0)

    with rank.checker.committed():
        ends = [torch.stack(grad.aminmax()) if len(grad) else grad.new_zeros(2) for grad in counted()]
        # A maximum over ranks may drop a NaN, but not an infinity.
        largest = _stacked(rank, ends).abs().amax(1).nan_to_num(math.inf, math.inf)
        largest = transport.all_reduce(largest, grid.names, "max").wait()
        units = _power_of_two_above(largest.nan_to_num(posinf=0)).clamp(min=_LEAST_UNIT)
        squares = _stacked(rank, list(map(_sum_of_squares, counted(), units)))
        sums = torch.cat([by_place.view(-1), as_vector(rank, extra), squares.view(-1)])
        transport.all_reduce(sums, grid.names).wait()
    numbers = iter(rank.read(torch.cat([sums, units.where(largest.isfinite(), math.inf)])))

    def take(count: int) -> list[float]:
        return [next(numbers) for _ in range(count)]

    weighted_loss, weight, graphs = (
        sum(column) for column in zip([0.0] * 3, *map(take, [3] * len(by_place)), strict=True)
    )
    extra_sums, halves, scales = take(len(extra)), list(map(take, [2] * len(grads))), take(len(grads))
    norms = {
        position: math.sqrt(((int(high) << _LOW_BITS) + int(low)) / 2**_SQUARE_BITS) * unit if unit < math.inf else unit
        for position, (high, low), unit in zip(grads, halves, scales, strict=True)
    }
    return Totals(weighted_loss, weight, graphs > 0, norms, extra_sums)


def _stacked(rank: Rank, pairs: list[Tensor]) -> Tensor:
    """Pairs of numbers as the rows of a float64 matrix."""
    return torch.stack(pairs).double() if pairs else torch.zeros(0, 2, dtype=torch.float64, device=rank.device)


def _power_of_two_above(largest: Tensor) -> Tensor:
    """For finite numbers of at least 0, the next power of two. For 0, it is 1."""
    return (largest / largest.frexp().mantissa).nan_to_num(1.0, 2.0**1023)


def _sum_of_squares(grad: Tensor, unit: Tensor) -> Tensor:
    """The sum of `(grad / unit) ** 2 * 2**_SQUARE_BITS`, each as an integer. It comes as its high and its low bits."""
    dtype = at_least_fp32(grad.dtype)
    divisor = (unit * 2.0 ** (-_SQUARE_BITS // 2)).to(dtype)
    rows = []
    for piece in grad.split(_ROW if grad.is_cpu else _GPU_PIECE):
        squares = (piece.to(dtype) / divisor).square_().long()
        rest = len(squares) % _ROW
        rows += [squares[rest:].view(-1, _ROW).sum(1), squares[:rest].sum(0, keepdim=True)]
    sums = torch.cat(rows)
    return torch.stack([sums >> _LOW_BITS, sums & (2**_LOW_BITS - 1)]).sum(1)


def exact_sum(rank: Rank, terms: Callable[[], Iterable[Tensor]]) -> Tensor:
    """The sum of all ranks' float64 `terms()`, element by element. Each rank must have at least one."""
    axes, transport = batch_axes(rank.grid), rank.transport
    largest = functools.reduce(torch.maximum, (term.abs().nan_to_num(0, 0) for term in terms()))
    unit = _power_of_two_above(transport.all_reduce(largest, axes, "max").wait())
    # The high and the low bits, and then the counts of infinities of each sign. A NaN counts as one of each.
    counts = torch.zeros(4, *unit.shape, dtype=torch.int64, device=rank.device)
    for term in terms():
        scaled = term.nan_to_num(0, 0, 0) / unit * 2.0**_TERM_BITS
        counts[0] += scaled.long()
        counts[1] += (scaled.frac() * 2.0**_TERM_BITS).long()
        counts[2] += ~(term < math.inf)
        counts[3] += ~(term > -math.inf)
    high, low, rises, falls = transport.all_reduce(counts, axes).wait().double()
    total = (high + low * 2.0**-_TERM_BITS) * 2.0**-_TERM_BITS * unit
    return total + torch.where(rises > 0, math.inf, 0.0) + torch.where(falls > 0, -math.inf, 0.0)
