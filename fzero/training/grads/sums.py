"""A rank's running sums of the gradients: in full until they are reduce-scattered, and as shards afterwards."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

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
from fzero.training.collectives.zeropp import ZeroPlusPlus

Tensors = Mapping[int, Tensor]


class InFlight(NamedTuple):
    """A reduction that has been launched."""

    shards: Pending[Tensors]
    full_bytes: int


class Gradients:
    """The gradients of one step, by the position of their parameter."""

    def __init__(self, rank: Rank, zeropp: ZeroPlusPlus, trainable: Iterable[int], location: Location) -> None:
        """The shards are kept at `location`."""
        self._rank, self._zeropp, self._table, self._location = rank, zeropp, zeropp.table, location
        self.dtypes = {position: zeropp.table[position].grad_dtype for position in trainable}
        self.microbatch = 0  # the last whose backward pass any rank has begun
        self._axes = batch_axes(rank.grid)
        self._needs_reducing = bool(self._axes) or location is not None  # else a lone rank's sums are its shards
        self._full_tensors: dict[int, Tensor] = {}
        self._borrowed: set[int] = set()  # full gradients whose memory autograd may still be using
        self._shards: dict[int, Shard] = {}
        self._in_flight: deque[InFlight] = deque()

    def sharded(self) -> set[int]:
        """The leaves whose full gradient a reduction frees. On a lone rank it may, by offloading it."""
        return {position for position in self.dtypes if self._table[position].layout.axes or not self._axes}

    def unreduced(self, among: Iterable[int]) -> list[int]:
        """Those leaves of which this rank holds a full gradient that has yet to be reduced, in ascending order."""
        if not self._needs_reducing:
            return []
        return sorted(position for position in among if position in self._full_tensors)

    def full_bytes(self, positions: Iterable[int]) -> int:
        return sum(self._full_tensors[position].nbytes for position in positions)

    def accumulate(self, grads: Tensors, factor: Tensor | None) -> None:
        """Add full gradients of this rank's loss, times any `factor`, to those that it holds."""
        grads = {position: torch_private.with_memory(grad.detach().to_dense()) for position, grad in grads.items()}
        held = [position for position in grads if position in self._full_tensors]
        if held:
            self._make_writable(held)
            copies.copy([self._full_tensors[p] for p in held], [grads[p] for p in held], accumulate=True, factor=factor)
        fresh = {position: grad for position, grad in grads.items() if position not in self._full_tensors}
        # Cast before any is stored: a rank whose cast fails still serves reductions, and must send the agreed dtype.
        own = self._copies({p: x for p, x in fresh.items() if factor is not None or x.dtype != self.dtypes[p]}, factor)
        self._full_tensors.update(fresh | own)
        self._borrowed.update(fresh.keys() - own.keys())
        self._borrowed.difference_update(own)

    def start_reduce(self, positions: Collection[int]) -> Pending[Tensors]:
        """Launch the reduce-scatter of these leaves, or the all-reduce of one that is not sharded.

        A rank that has no gradient for a leaf sends zeros. The reduction before this one stays in flight unless it is
        large, so a small one holds up no computation.
        """
        while len(self._in_flight) > 1 or (self._in_flight and self._in_flight[0].full_bytes > bucketing.BUCKET_BYTES):
            self._wait_for_oldest()
        unsplit = [position for position in positions if not self._table[position].layout.axes]
        self._make_writable(unsplit)
        full_tensors = {position: self._take_full(position) for position in positions}
        size = sum(full.nbytes for full in full_tensors.values())
        prefetch(self._rank, (self._shards[position] for position in positions if position in self._shards))
        summed = self._zeropp.all_reduce({p: full_tensors.pop(p) for p in unsplit}, self._axes)
        scattered = self._zeropp.reduce_scatter(full_tensors)
        shards = Pending[Tensors](lambda: {**summed.wait(), **scattered.wait()})
        self._in_flight.append(InFlight(shards, size))
        return shards

    def finish(self, unreduced: Iterable[int]) -> dict[int, Shard]:
        """This rank's shard of each gradient. All ranks first reduce what any has left `unreduced`."""
        sizes = {p: self._table[p].layout.padded_size * self.dtypes[p].itemsize for p in unreduced}
        for bucket in bucketing.buckets(sizes):
            self.start_reduce(bucket)
        self._wait_for_all()
        self._shards.update(_unaliased(self._full_tensors))  # of a rank that has the whole batch
        self._full_tensors = {}
        for position in self.dtypes:
            if position not in self._shards:  # the loss did not use it
                self._keep(
                    {position: self._zeros(position, self._table[position].layout.shard_shape(self._rank.index))}
                )
        self._all_reduce_replicas()
        return {position: self._shards.pop(position) for position in self.dtypes}

    def _all_reduce_replicas(self) -> None:
        """Sum each shard over the batch axes along which it is replicated, as in HSDP."""
        sizes_by_axes: dict[Axes, dict[int, int]] = {}
        for position, dtype in self.dtypes.items():
            layout = self._table[position].layout
            if layout.axes and layout.axes != self._axes:
                along = tuple(axis for axis in self._axes if axis not in layout.axes)
                sizes_by_axes.setdefault(along, {})[position] = layout.row_length * dtype.itemsize
        for along, sizes in sizes_by_axes.items():
            for bucket in bucketing.buckets(sizes):
                self._keep(self._zeropp.all_reduce({p: loaded(self._shards.pop(p)) for p in bucket}, along).wait())

    def _take_full(self, position: int) -> Tensor:
        if position in self._full_tensors:
            return self._full_tensors.pop(position)
        return self._zeros(position, self._table[position].layout.shape)

    def _make_writable(self, positions: list[int]) -> None:
        """Copy those full gradients that are borrowed from autograd."""
        borrowed = [p for p in positions if p in self._borrowed and p in self._full_tensors]
        self._full_tensors.update(self._copies({p: self._full_tensors[p] for p in borrowed}, None))
        self._borrowed.difference_update(borrowed)

    def _copies(self, grads: Tensors, factor: Tensor | None) -> dict[int, Tensor]:
        """Contiguous copies in the dtype of the sums, times any `factor`."""
        own = {p: grad.new_empty(grad.shape, dtype=self.dtypes[p]) for p, grad in grads.items()}
        if own:
            copies.copy(list(own.values()), list(grads.values()), factor=factor)
        return own

    def _wait_for_all(self) -> None:
        while self._in_flight:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        """Finish a reduction, and add its shards to those of the earlier ones."""
        shards = self._in_flight.popleft().shards.wait()
        sums = {position: loaded(self._shards.pop(position)) for position in shards if position in self._shards}
        copies.copy(list(sums.values()), [shards[position] for position in sums], accumulate=True)
        self._keep({**shards, **sums})

    def _keep(self, shards: Tensors) -> None:
        for position, shard in shards.items():
            self._shards[position] = move_to(self._rank, shard, self._location)

    def _zeros(self, position: int, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=self.dtypes[position], device=self._rank.device)


def _unaliased(grads: Tensors) -> dict[int, Tensor]:
    """Contiguous gradients that share no memory. Autograd may give two leaves views of one tensor."""
    owned, storages = {}, set()
    for position, grad in grads.items():
        shared = grad.untyped_storage() in storages
        storages.add(grad.untyped_storage())
        owned[position] = grad.clone(memory_format=torch.contiguous_format) if shared else grad.contiguous()
    return owned
