"""One rank's run of a user's function over its microbatches: what a training step and `evaluate` share."""

import struct
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor

from fzero import tree as trees
from fzero.runtime.backend.collective_check import Request, digest
from fzero.runtime.backend.prefetch import GATHER, REDUCE, Requests
from fzero.runtime.backend.transport import Pending
from fzero.runtime.rank import Rank
from fzero.sharding.sharded import Sharded, identity, require_usable
from fzero.training.batch.randomness import seed_microbatch
from fzero.training.batch.split import LocalBatch, Microbatch, global_size
from fzero.training.grads.per_example import ExampleGradients
from fzero.training.grads.reduce import Gradients
from fzero.training.params.compiling import prepare_compiler
from fzero.training.params.weights import Weights
from fzero.training.precision import Precision, at_least_fp32
from fzero.training.quantize import Quantize
from fzero.training.stages import Stage, batch_axes
from fzero.training.tuning import Tuning
from fzero.tree import Flat

T = TypeVar("T")

_FORWARD, _TURN, _BACKWARD = range(3)


class StepContext:
    """Connects the weights and gradients to the other ranks' requests."""

    def __init__(
        self,
        rank: Rank,
        title: str,
        params: Flat,
        consts: Flat,
        stage: Stage,
        trainable: Collection[int],
        fn: Any,
        precision: Precision | None,
        tuning: Tuning,
        tangents: Mapping[int, Sharded] = {},
    ) -> None:
        """`title` says what is being done with `fn`, and is the same from step to step."""
        require_usable(rank, params, "params")
        require_usable(rank, consts, "consts")
        self._rank, self._stage, self._trainable = rank, stage, trainable
        self._subject = f"{title} on {identity(params)} and consts {identity(consts)}"
        if tangents:
            require_usable(rank, along := trees.flatten({params.names[p]: x for p, x in tangents.items()}), "tangents")
            self._subject += f" along {identity(along)}"
        self.weights = Weights(rank, params, consts, self._gather, precision, tuning, tangents)
        rank.cleanup.callback(self._forget)
        rank.transport.name_leaves(self.weights.name)
        leaves, cast = self.weights.leaves, self.weights.cast
        rank.mixed_precision = precision is not None
        prepare_compiler(rank, tuning.compile)
        if precision is not None:
            self._subject += f" in {precision.compute}, {precision.grads} #{digest(sorted(cast)):x}"
        if tuning.hpz or tuning.quantize != Quantize():
            self._subject += f" with hpz={tuning.hpz} and {tuning.quantize}"
        self.gradients = Gradients(
            rank,
            self.weights.zeropp,
            {p: precision.grads if precision and p in cast else at_least_fp32(leaves[p].dtype) for p in trainable},
            self._reduce,
            stage.shards_gradients,
            tuning.offload.optimizer,
        )
        # A window's requests are positions, so they hold only for trees like this one.
        placed = tuple(self.weights.layouts), tuple(self.weights.layouts.values()), tuple(self.weights.dtypes.values())
        self._program = title, getattr(fn, "__qualname__", ""), tuple(trainable), placed, tuning
        self._requests = Requests(rank.checker, self._start, self.weights.expect, rank.recall(self._program))
        self._index, self._phase, self.is_last = 0, _FORWARD, True

    def keep_examples_apart(self, local_batch: LocalBatch) -> None:
        """Before `open`: gradients then have a row for each example, and are exchanged instead of summed."""
        rank, requests = self._rank, self._requests
        everyone = rank.checker.barrier(
            self._subject, [microbatch.rows or 0 for microbatch in local_batch.microbatches]
        )
        microbatches = [everyone[peer] for peer in rank.peers(batch_axes(rank.grid))]
        zeropp, dtypes = self.weights.zeropp, self.gradients.dtypes
        self.gradients = ExampleGradients(rank, zeropp, dtypes, self._reduce, microbatches, lambda: requests.turned)

    def open(self, local_batch: LocalBatch, detail: str) -> int:
        """Wait for the other ranks, and return the rows of the global batch."""
        checker = self._rank.checker
        checker.server, checker.level = self._requests, 0
        rows, self.microbatch_count = global_size(
            self._rank, checker.barrier(f"{self._subject}, {detail}", local_batch.info)
        )
        self.idle_ranks = (
            max(0, self._rank.grid.size(batch_axes(self._rank.grid)) - self.microbatch_count) if rows else 0
        )
        with checker.committed():
            self.weights.unshard(self._stage.shards_params, self._trainable)
        return rows

    def microbatches(self, local_batch: LocalBatch, seed: Any) -> Iterator[Microbatch]:
        """The microbatches that have rows. Each has its own random numbers; `keeping_rng` must be around the loop."""
        rank = self._rank
        for self._index, microbatch in enumerate(local_batch.microbatches):
            if microbatch.rows != 0:
                self._phase, rank.phase = _FORWARD, f" in microbatch {self._index}"
                self.is_last = self._index == len(local_batch.microbatches) - 1
                rank.collectives, rank.coupled, rank.hidden = 0, set(), set()
                seed_microbatch(rank.device, seed, rank.along(batch_axes(rank.grid)), self._index)
                yield microbatch

    @property
    def unit(self) -> float:
        """The weight that counts as 1 until the total is known: the largest among the first microbatches to have any.

        All ranks have the same after a turn. Where all weigh alike, no gradient then needs to be multiplied.
        """
        return struct.unpack("d", struct.pack("q", self._rank.checker.level))[0] or 1.0

    def turn(self, graph: int, weight: float) -> None:
        """End this microbatch's forward pass. `graph` digests what backward will do."""
        (level,) = struct.unpack("q", struct.pack("d", weight))  # positive floats sort as their bits do
        self._requests.turn(self._index, graph, (self._index, _TURN), level)
        self._phase = _BACKWARD

    def close(self, detail: T) -> list[T]:
        """Serve the other ranks until all are done, and return each one's `detail`."""
        rank = self._rank
        self.weights.release()
        watch = rank.module_observer
        has_news = watch is not None and watch.finish()
        rank.after_use.close()
        everyone = rank.checker.barrier("the end of its last microbatch", (detail, has_news))
        if watch is not None:
            watch.needs_check = any(has_news for _, has_news in everyone)
        rank.checker.server, rank.phase = None, ""
        self.weights.zeropp.forget()
        rank.remember(self._program, self._requests.recorded)
        return [detail for detail, _ in everyone]

    def _forget(self) -> None:
        """Break the cycles through this object, so that memory is freed now and not by the collector."""
        self.weights.forget()
        vars(self).clear()

    def _gather(self, positions: tuple[int, ...]) -> dict[int, Tensor]:
        pending = self._requests.want(Request(GATHER, positions), self._order(positions, 0))
        with self._rank.checker.committed():
            return pending.wait()

    def _reduce(self, positions: tuple[int, ...]) -> None:
        self._requests.want(Request(REDUCE, positions), self._order(positions, 1))

    def _order(self, positions: tuple[int, ...], last: int) -> tuple[int, ...]:
        """Ranks that are behind go first. This never depends on an earlier step, or sums would."""
        place = min(self.weights.places[position] for position in positions)
        return self._index, self._phase, place if self._phase == _FORWARD else -place, last

    def _start(self, request: Request) -> Pending[Any]:
        if request.kind == GATHER:
            return self.weights.start_gather(request.items)
        return self.gradients.start_reduce(request.items)
