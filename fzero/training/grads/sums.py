"""A rank's running sums of the gradients: in full until they are reduce-scattered, and as shards afterwards."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fzero.kernels.copies as copies
from fzero import torch_private
from fzero.comm import bucketing
from fzero.comm.transfers import copy_many
from fzero.runtime.backend.transport import Pending
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Shard, move_to, prefetch
from fzero.training.axes import batch_axes
from fzero.training.collectives.zeropp import ZeroPlusPlus
from fzero.training.config import Config
from fzero.training.grads.replicas import ReplicaSums, add_shards
from fzero.training.stacked.gradients import stack_shards

Tensors = Mapping[int, Tensor]


class InFlight(NamedTuple):
    """A reduction that has been launched."""

    shards: Pending[Tensors]
    full_bytes: int
    is_last: bool = False  # whether its leaves expect no other in this step


class Gradients:
    """The gradients of one step, by the position of their parameter."""

    is_out_of_order = False  # see `OrderedGradients`

    def __init__(self, rank: Rank, zeropp: ZeroPlusPlus, trainable: Iterable[int], config: Config) -> None:
        self._rank, self._zeropp, self._table = rank, zeropp, zeropp.table
        self._location = location = config.offload.optimizer
        self.dtypes = {position: zeropp.table[position].grad_dtype for position in trainable}
        self.microbatch = 0  # the last whose backward pass any rank has begun
        self._axes = batch_axes(rank.grid)
        self._needs_reducing = bool(self._axes) or location is not None  # else a lone rank's sums are its shards
        self._full_tensors: dict[int, Tensor] = {}
        self._borrowed: set[int] = set()  # full gradients whose memory autograd may still be using
        self._shards: dict[int, Shard] = {}
        self._in_flight: deque[InFlight] = deque()
        self.reductions = Counter[int]()  # how many of each leaf have been launched, which is equal on all ranks
        self._replicas = ReplicaSums(rank, zeropp, location)
        self.has_replicas = len(self._axes) > 1
        total = sum(self._table[p].layout.padded_size * dtype.itemsize for p, dtype in self.dtypes.items())
        self.spare_bytes = _spare_bytes(total) if config.stage < 3 else 0

    def begin_round(self, microbatch: int) -> None:
        """Note that the backward passes of each rank's microbatch of this number begin. All ranks call it at once."""
        self.microbatch = microbatch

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
        grads = {position: _dense(grad) for position, grad in grads.items()}
        held = [position for position in grads if position in self._full_tensors]
        if held:
            self._make_writable(held)
            copies.copy([self._full_tensors[p] for p in held], [grads[p] for p in held], accumulate=True, factor=factor)
        fresh = {position: grad for position, grad in grads.items() if position not in self._full_tensors}
        # Cast before any is stored: a rank whose cast fails still serves reductions, and must send the agreed dtype.
        own = self._copies(
            {p: x for p, x in fresh.items() if factor is not None or x.dtype != self._table[p].grad_dtype}, factor
        )
        self._full_tensors.update(fresh | own)
        self._borrowed.update(fresh.keys() - own.keys())
        self._borrowed.difference_update(own)

    def start_reduce(self, positions: Collection[int], *, is_last: bool = False) -> Pending[Tensors]:
        """Launch the reduce-scatter of these leaves, or the all-reduce of one that is not sharded.

        A rank that has no gradient for a leaf sends zeros. If it `is_last`, the shards go on to the other replicas as
        soon as they have arrived.
        """
        # Finishing a last reduction launches another collective, so all ranks must do that at this same point.
        while any(reduction.is_last for reduction in self._in_flight) or self._is_crowded(self.spare_bytes):
            self._wait_for_oldest()
        self.reductions.update(positions)
        unsplit = [position for position in positions if not self._table[position].layout.axes]
        if unsplit:
            self._make_writable(unsplit)
        full_tensors = {position: self._take_full(position) for position in positions}
        size = sum(full.nbytes for full in full_tensors.values())
        if self._location is not None:
            prefetch(self._rank, (self._shards[position] for position in positions if position in self._shards))
        parts: list[Pending[Any]] = []
        if unsplit:
            parts.append(self._zeropp.all_reduce({p: full_tensors.pop(p) for p in unsplit}, self._axes))
        if full_tensors:
            parts.append(self._zeropp.reduce_scatter(full_tensors))
        shards: Pending[Tensors] = Pending(lambda: {p: shard for part in parts for p, shard in part.wait().items()})
        self._in_flight.append(InFlight(shards, size, is_last))
        return shards

    def make_room_for_forward(self) -> None:
        """Finish all but the latest reductions, whose full gradients would otherwise be held beside the activations."""
        while self.spare_bytes and self._is_crowded(0) and not self._in_flight[0].is_last:
            with self._rank.checker.committed(), torch_private.plain_operations():
                self._wait_for_oldest()

    def _is_crowded(self, spare_bytes: int) -> bool:
        """Whether more is in flight than `spare_bytes`, and than one small reduction."""
        held = sum(reduction.full_bytes for reduction in self._in_flight)
        return held > spare_bytes and (len(self._in_flight) > 1 or held > bucketing.BUCKET_BYTES)

    def finish(self, unreduced: Iterable[int]) -> dict[int, Shard]:
        """This rank's shard of each gradient. All ranks first reduce what any has left `unreduced`."""
        self._reduce_in_buckets(unreduced)
        self._wait_for_all()
        self._shards.update(_unaliased(self._full_tensors))  # of a rank that has the whole batch
        self._full_tensors = {}
        self._replicas.start(self._shards, list(self._shards))
        self._shards.update(self._replicas.finish())
        stack_shards(self._rank, self._table, self._shards, self._location)
        for position in self.dtypes:
            if position not in self._shards:  # the loss did not use it
                zeros = self._zeros(position, self._table[position].layout.shard_shape(self._rank.index))
                self._shards[position] = move_to(self._rank, zeros, self._location)
        return {position: self._shards.pop(position) for position in self.dtypes}

    def _reduce_in_buckets(self, positions: Iterable[int]) -> None:
        sizes = {p: self._table[p].layout.padded_size * self.dtypes[p].itemsize for p in positions}
        for bucket in bucketing.buckets(sizes):
            self.start_reduce(bucket)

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
        own = {p: grad.new_empty(grad.shape, dtype=self._table[p].grad_dtype) for p, grad in grads.items()}
        if factor is None:
            copy_many(list(own.values()), list(grads.values()))
        else:
            copies.copy(list(own.values()), list(grads.values()), factor=factor)
        return own

    def _wait_for_all(self) -> None:
        while self._in_flight:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        """Finish a reduction, and add its shards to those of the earlier ones."""
        reduction = self._in_flight.popleft()
        shards = reduction.shards.wait()
        add_shards(self._rank, self._shards, shards, self._location)
        if reduction.is_last:
            self._replicas.start(self._shards, shards)

    def _zeros(self, position: int, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=self._table[position].grad_dtype, device=self._rank.device)


def _dense(grad: Tensor) -> Tensor:
    """A gradient as plain numbers in memory, with no graph."""
    grad = grad.detach() if grad.requires_grad else grad
    return torch_private.with_memory(grad if grad.layout == torch.strided else grad.to_dense())


def _spare_bytes(total: int) -> int:
    """How much of a gradient of `total` bytes may be in flight up to stage 2, where a rank has all weights in full.

    It is a few layers' worth, so that backward need not wait when a layer's large gradients come at once.
    """
    if total < 4 * bucketing.BUCKET_BYTES:  # such a gradient travels in no time
        return total // 16
    return max(total // 16, min(total // 4, 2 * bucketing.BUCKET_BYTES))


def _unaliased(grads: Tensors) -> dict[int, Tensor]:
    """Contiguous gradients that share no memory. Autograd may give two leaves views of one tensor."""
    owned, storages = {}, set()
    for position, grad in grads.items():
        shared = grad.untyped_storage() in storages
        storages.add(grad.untyped_storage())
        owned[position] = grad.clone(memory_format=torch.contiguous_format) if shared else grad.contiguous()
    return owned
