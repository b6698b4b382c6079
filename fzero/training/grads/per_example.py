"""Gradients that are kept apart by example: an all-to-all takes the place of the sum over ranks."""

import itertools
from collections.abc import Collection, Iterable

from torch import Tensor

from fzero.comm import bucketing
from fzero.runtime.backend.transport import Pending
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Shard, loaded
from fzero.training.collectives.zeropp import ZeroPlusPlus
from fzero.training.config import Config
from fzero.training.grads.sums import Gradients, InFlight, Tensors
from fzero.training.offload import Offload
from fzero.training.stacked.gradients import stack_shards


class ExampleGradients(Gradients):
    """Each gradient that it is given has a row for each example of the microbatch. Each shard has one for all."""

    def __init__(
        self, rank: Rank, zeropp: ZeroPlusPlus, trainable: Iterable[int], config: Config, rows: list[list[int]]
    ) -> None:
        """`rows` has the size of each microbatch of each rank along the batch axes."""
        super().__init__(rank, zeropp, trainable, config._replace(offload=Offload()))
        self._needs_reducing = True  # even a lone rank must put each microbatch's rows in their place
        self._total_rows = 0
        self._examples: list[list[slice]] = []  # where each of those microbatches lies in the global batch
        for sizes in rows:
            ends = list(itertools.accumulate(sizes, initial=self._total_rows))
            self._examples.append([slice(start, stop) for start, stop in itertools.pairwise(ends)])
            self._total_rows = ends[-1]

    def start_reduce(self, positions: Collection[int], *, is_last: bool = False) -> Pending[Tensors]:
        """Send each rank its shard of this rank's examples, and add those that arrive to theirs."""
        self._wait_for_all()
        rank = self._rank
        examples = [own[self.microbatch] if self.microbatch < len(own) else slice(0, 0) for own in self._examples]
        mine = examples[rank.along(self._axes)]
        full_tensors = {position: self._take_rows(position, mine.stop - mine.start) for position in positions}
        sending = [
            [full[:, *self._table[position].layout.slices(peer)] for position, full in full_tensors.items()]
            for peer in rank.peers(self._axes)
        ]
        targets = [[self._shard(position)[theirs] for position in positions] for theirs in examples]
        rank.transport.carrying(positions)
        arriving = bucketing.all_to_all(rank, sending, targets, self._axes)

        def add_up() -> Tensors:
            for target, part in zip(itertools.chain(*targets), itertools.chain(*arriving.wait()), strict=True):
                target.add_(part)
            return {}

        pending = Pending(add_up)
        self._in_flight.append(InFlight(pending, 0))
        return pending

    def finish(self, unreduced: Iterable[int]) -> dict[int, Shard]:
        self._wait_for_all()
        for position in self.dtypes:
            self._shard(position)
        stack_shards(self._rank, self._table, self._shards, None)
        return {position: self._shards[position] for position in self.dtypes}

    def _take_rows(self, position: int, rows: int) -> Tensor:
        """This rank's full gradients of a leaf, with a row for each example, or zeros."""
        shape = rows, *self._table[position].layout.shape
        if position in self._full_tensors:
            return self._full_tensors.pop(position).reshape(shape)
        return self._zeros(position, ()).expand(shape)

    def _shard(self, position: int) -> Tensor:
        if position not in self._shards:
            shard_shape = self._table[position].layout.shard_shape(self._rank.index)
            self._shards[position] = self._zeros(position, (self._total_rows, *shard_shape))
        return loaded(self._shards[position])
