"""Gradients that are kept apart by example: an all-to-all takes the place of the sum over ranks."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import Tensor

from fzero.runtime.backend.transport import Pending
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Shard, loaded
from fzero.training.grads.reduce import Gradients, Tensors
from fzero.training.params.zeropp import ZeroPlusPlus


class ExampleGradients(Gradients):
    """Each gradient that it is given has a row for each example of the microbatch. Each shard has one for all."""

    def __init__(
        self,
        rank: Rank,
        zeropp: ZeroPlusPlus,
        dtypes: Mapping[int, torch.dtype],
        ask: Callable[[tuple[int, ...]], object],
        microbatches: list[list[int]],
        in_backward: Callable[[], int],
    ) -> None:
        """`microbatches` has the rows of each microbatch of each rank along the batch axes.

        `in_backward()` gives the index of the microbatch whose backward pass is running.
        """
        super().__init__(rank, zeropp, dtypes, ask, location=None)
        self._peers, self._in_backward = rank.peers(self._axes), in_backward
        starts = itertools.accumulate(itertools.chain(*microbatches), initial=0)
        self._rows = [[range(start := next(starts), start + rows) for rows in own] for own in microbatches]
        self._total = sum(map(sum, microbatches))

    def reduce_scatter(self, positions: Collection[int]) -> None:
        super().reduce_scatter(positions)
        if not self._axes:
            self.start_reduce(list(positions))

    def start_reduce(self, positions: Collection[int]) -> Pending[Tensors]:
        while self._in_flight:
            self._wait_for_oldest()
        microbatch = self._in_backward()
        rows = [own[microbatch] if microbatch < len(own) else range(0) for own in self._rows]
        kinds = dict.fromkeys(self.dtypes[position] for position in positions)
        exchanges = [self._exchange([p for p in positions if self.dtypes[p] == kind], rows) for kind in kinds]
        self._in_flight.append(
            (Pending(lambda: {p: x for exchange in exchanges for p, x in exchange.wait().items()}), 0)
        )
        return self._in_flight[-1][0]

    def finish(self, unreduced: Iterable[int]) -> dict[int, Shard]:
        while self._in_flight:
            self._wait_for_oldest()
        return {position: self._shard(position) for position in self.dtypes}

    def _exchange(self, positions: list[int], rows: list[range]) -> Pending[Tensors]:
        """Send each rank its shard of this rank's examples, and add those that arrive to theirs."""
        rank, layouts = self._rank, self._layouts
        mine = len(rows[rank.along(self._axes)])
        sizes = [[mine * math.prod(layouts[p].shard_shape(peer)) for p in positions] for peer in self._peers]
        leaving = torch.zeros(sum(map(sum, sizes)), dtype=self.dtypes[positions[0]], device=rank.device)
        slots = leaving.split_with_sizes(list(itertools.chain(*sizes)))
        for slot, (peer, position) in zip(slots, itertools.product(self._peers, positions), strict=True):
            if position in self._full_tensors:
                shard = self._full_tensors[position].reshape(mine, *layouts[position].shape)[
                    :, *layouts[position].slices(peer)
                ]
                slot.view(shard.shape).copy_(shard)
        for position in positions:
            self._full_tensors.pop(position, None)
        widths = [math.prod(layouts[position].shard_shape(rank.index)) for position in positions]
        coming = [len(theirs) * sum(widths) for theirs in rows]
        arriving = rank.transport.carrying(positions).all_to_all(leaving, list(map(sum, sizes)), coming, self._axes)

        def unpack() -> Tensors:
            parts = arriving.wait().split_with_sizes([len(theirs) * width for theirs in rows for width in widths])
            for part, (theirs, position) in zip(parts, itertools.product(rows, positions), strict=True):
                target = self._shard(position)[theirs.start : theirs.stop]
                target.add_(part.view(target.shape))
            return {}

        return Pending(unpack)

    def _shard(self, position: int) -> Tensor:
        if position not in self._shards:
            shape = self._total, *self._layouts[position].shard_shape(self._rank.index)
            self._shards[position] = torch.zeros(shape, dtype=self.dtypes[position], device=self._rank.device)
        return loaded(self._shards[position])
