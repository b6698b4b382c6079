"""From the full gradients that backward makes, to each rank's shard of their sum."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import Tensor

import fzero.kernels.copies as copies
from fzero import torch_private
from fzero.comm import bucketing
from fzero.runtime.backend.transport import Pending
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Location, Shard, loaded, move_to, prefetch
from fzero.training.axes import batch_axes
from fzero.training.params.zeropp import ZeroPlusPlus

POOL_BYTES = 256 * 1024  # small gradients wait until there are this many bytes of them

Tensors = Mapping[int, Tensor]


class Gradients:
    def __init__(
        self,
        rank: Rank,
        zeropp: ZeroPlusPlus,
        dtypes: Mapping[int, torch.dtype],
        ask: Callable[[tuple[int, ...]], object],
        location: Location,
    ) -> None:
        """`dtypes` are those of the sums, which are kept at `location`. `ask` reduces some once the ranks agree to."""
        self._rank, self._layouts, self._ask = rank, zeropp.layouts, ask
        self.dtypes, self._axes, self._zeropp, self._location = dtypes, batch_axes(rank.grid), zeropp, location
        self._stays = not self._axes and location is None  # a lone rank's sums are its shards
        self._full_tensors: dict[int, Tensor] = {}
        self._borrowed: set[int] = set()  # gradients whose memory autograd may still be using
        self._shards: dict[int, Shard] = {}
        self._pool: dict[int, None] = {}
        self._pooled_bytes = 0
        self._in_flight: deque[tuple[Pending[Tensors], int]] = deque()

    def accumulate(self, grads: Tensors, factor: Tensor | None) -> None:
        """Add full gradients of this rank's loss, times any `factor`, to those that it holds."""
        self._accumulate({p: torch_private.with_memory(grad.detach().to_dense()) for p, grad in grads.items()}, factor)

    def reduce_scatter(self, positions: Collection[int]) -> None:
        """Start summing these gradients over the ranks, and free them. One that is not sharded is all-reduced.

        They travel together. If they are small, they wait for more, or for `flush`.
        """
        moving = [] if self._stays else list(positions)
        size = sum(self._full_tensors[position].nbytes for position in moving)
        if size >= POOL_BYTES:
            self._ask(tuple(sorted(moving)))
            return
        self._pool.update(dict.fromkeys(moving))
        self._pooled_bytes += size
        if self._pooled_bytes >= POOL_BYTES:
            self.flush()

    def flush(self) -> None:
        waiting = tuple(sorted(position for position in self._pool if position in self._full_tensors))
        self._pool, self._pooled_bytes = {}, 0
        if waiting:
            self._ask(waiting)

    def unreduced(self) -> list[int]:
        """Leaves that only an earlier microbatch reached."""
        return [] if self._stays else sorted(self._full_tensors)

    def start_reduce(self, positions: Collection[int]) -> Pending[Tensors]:
        """Send what this rank has of these leaves, or zeros.

        The reduction before this one stays in flight unless it is large, so a small one holds up no computation.
        """
        while len(self._in_flight) > 1 or (self._in_flight and self._in_flight[0][1] > bucketing.BUCKET_BYTES):
            self._wait_for_oldest()
        unsplit = [position for position in positions if not self._layouts[position].axes]
        self._own(unsplit)
        full_tensors = {
            p: self._full_tensors.pop(p) if p in self._full_tensors else self._zeros(p, full=True) for p in positions
        }
        size = sum(full.nbytes for full in full_tensors.values())
        prefetch(self._rank, (self._shards[position] for position in positions if position in self._shards))
        summed = self._zeropp.all_reduce({p: full_tensors.pop(p) for p in unsplit}, self._axes)
        scattered = self._zeropp.reduce_scatter(full_tensors)
        self._in_flight.append((Pending(lambda: {**summed.wait(), **scattered.wait()}), size))
        return self._in_flight[-1][0]

    def finish(self, unreduced: Iterable[int]) -> dict[int, Shard]:
        """Reduce what any rank has left `unreduced`, on all ranks together. An unused leaf gets zeros."""
        for bucket in bucketing.buckets({p: self._layouts[p].padded_size * self.dtypes[p].itemsize for p in unreduced}):
            self.start_reduce(bucket)
        while self._in_flight:
            self._wait_for_oldest()
        self._shards.update(_unaliased(self._full_tensors))  # of a rank that has the whole batch
        self._full_tensors = {}
        for position in self.dtypes:
            if position not in self._shards:
                self._keep({position: self._zeros(position, full=False)})

        copied: dict[Axes, dict[int, int]] = {}
        for position, dtype in self.dtypes.items():
            if (layout := self._layouts[position]).axes and layout.axes != self._axes:
                along = tuple(axis for axis in self._axes if axis not in layout.axes)
                copied.setdefault(along, {})[position] = layout.row_length * dtype.itemsize
        for along, sizes in copied.items():
            for bucket in bucketing.buckets(sizes):
                self._keep(self._zeropp.all_reduce({p: loaded(self._shards.pop(p)) for p in bucket}, along).wait())
        return {position: self._shards.pop(position) for position in self.dtypes}

    def is_sharded(self, position: int) -> bool:
        """Whether a reduction frees this leaf's full gradient. On a lone rank it may, by offloading it."""
        return bool(self._layouts[position].axes) or not self._axes

    def _accumulate(self, grads: Tensors, factor: Tensor | None) -> None:
        if again := [position for position in grads if position in self._full_tensors]:
            self._own(again)
            copies.copy(
                [self._full_tensors[p] for p in again], [grads[p] for p in again], accumulate=True, factor=factor
            )
        fresh = {position: grad for position, grad in grads.items() if position not in self._full_tensors}
        # Cast before any is stored: a rank whose cast fails still serves reductions, and must send the agreed dtype.
        own = self._copies({p: x for p, x in fresh.items() if factor is not None or x.dtype != self.dtypes[p]}, factor)
        self._full_tensors.update(fresh | own)
        self._borrowed.update(fresh.keys() - own.keys())
        self._borrowed.difference_update(own)

    def _own(self, positions: list[int]) -> None:
        """Move those that are borrowed to memory that may be written to."""
        own = self._copies(
            {p: self._full_tensors[p] for p in positions if p in self._borrowed and p in self._full_tensors}, None
        )
        self._full_tensors.update(own)
        self._borrowed.difference_update(own)

    def _copies(self, grads: Tensors, factor: Tensor | None) -> dict[int, Tensor]:
        """Contiguous, and in the dtype of the sums."""
        own = {p: grad.new_empty(grad.shape, dtype=self.dtypes[p]) for p, grad in grads.items()}
        if own:
            copies.copy(list(own.values()), list(grads.values()), factor=factor)
        return own

    def _wait_for_oldest(self) -> None:
        shards = self._in_flight.popleft()[0].wait()
        sums = {position: loaded(self._shards.pop(position)) for position in shards if position in self._shards}
        copies.copy(list(sums.values()), [shards[position] for position in sums], accumulate=True)
        self._keep({**shards, **sums})

    def _keep(self, shards: Tensors) -> None:
        self._shards.update(
            {position: move_to(self._rank, shard, self._location) for position, shard in shards.items()}
        )

    def _zeros(self, position: int, full: bool) -> Tensor:
        layout = self._layouts[position]
        shape = layout.shape if full else layout.shard_shape(self._rank.index)
        return torch.zeros(shape, dtype=self.dtypes[position], device=self._rank.device)


def _unaliased(grads: Tensors) -> dict[int, Tensor]:
    """Autograd may give two leaves views of one tensor, and these are about to be written to."""
    owned, storages = {}, set()
    for position, grad in grads.items():
        shared = grad.untyped_storage() in storages
        storages.add(grad.untyped_storage())
        owned[position] = grad.clone(memory_format=torch.contiguous_format) if shared else grad.contiguous()
    return owned
