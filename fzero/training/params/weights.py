"""The weights that the user's function computes with, for one step.

They are all-gathered from the masters, so none is stale. Leaves are known by position: see `table.step_leaves`.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.comm import bucketing
from fzero.errors import UsageError
from fzero.runtime.rank import Rank
from fzero.runtime.signals import interruptible
from fzero.sharding.sharded import private_copy, shard_of
from fzero.training.collectives.prefetch import Prefetcher
from fzero.training.collectives.zeropp import ZeroPlusPlus
from fzero.training.grads.reduce import GradientReducer
from fzero.training.params.autocast import autocast
from fzero.training.params.cache import WeightCache
from fzero.training.params.guarded import changed_in_place, guarded
from fzero.training.params.lazy_casts import Cast, is_autocasting
from fzero.training.params.placeholder import Placeholder, Source, explaining_memory
from fzero.tree import Flat, Tree

FullTensors = dict[int, Tensor]


class Weights(Source):
    """Holds the tensor that the function gets for each sharded leaf, and all-gathers those that are placeholders."""

    writable = False

    def __init__(
        self,
        rank: Rank,
        params: Flat,
        consts: Flat,
        zeropp: ZeroPlusPlus,
        prefetcher: Prefetcher,
        reducer: GradientReducer,
    ) -> None:
        self._rank, self._params, self._consts = rank, params, consts
        self._zeropp, self._prefetcher, self.reducer = zeropp, prefetcher, reducer
        self.table = zeropp.table
        self._first_const = len(params.leaves)
        self.const_positions = {position for position in self.table if position >= self._first_const}
        self.buffers = [position for position, param in self.table.items() if param.is_buffer]
        self.has_tangents = any(position < 0 for position in self.table)
        self._starts_in_autocast = is_autocasting(rank.device)  # a local worker has no `with` block
        self._is_open = True
        self.copies: FullTensors = {}  # what the function gets: a full tensor, or a placeholder
        self._versions: dict[int, int] = {}
        self._pinned: FullTensors = {}
        self.cache = WeightCache(0, {})

    def use_placeholders(self, positions: Iterable[int], cache_bytes: float) -> None:
        """Leave these leaves to be all-gathered on use, if that saves memory. Keep up to `cache_bytes` after use."""
        on_use = [position for position in positions if self.table[position].can_gather_on_use]
        for position in on_use:
            self.copies[position] = Placeholder(self, position, self.outline(position), self._rank.device)
        on_use.sort(key=lambda position: (position < 0, self.table[position].order))
        self.cache = WeightCache(cache_bytes, {position: self.table[position].full_bytes for position in on_use})

    def all_gather_the_rest(self) -> None:
        """All-gather each leaf that has no placeholder, and keep it until the end of the step."""
        sizes = {}
        for position, param in self.table.items():
            if position in self.copies:
                continue
            if param.needs_gather:
                sizes[position] = param.full_bytes
            else:
                self.copies[position] = guarded(private_copy(shard_of(self._zeropp.leaves[position])))
        # All buckets set off at once, so that one is unpacked while the next travels.
        arriving = deque(self._zeropp.all_gather(bucket, again=False) for bucket in bucketing.buckets(sizes))
        while arriving:
            self.copies.update({position: guarded(full) for position, full in arriving.popleft().wait().items()})

    def require_grads(self, trainable: Collection[int]) -> None:
        """Have autograd follow the `trainable` copies. From now on, a write to any weight raises."""
        for position in trainable:
            self.copies[position].requires_grad_()
        self._versions = {p: torch_private.version(x) for p, x in self.copies.items() if not self.table[p].is_buffer}

    def call(self, fn: Callable[..., Any], batch: Tree) -> Any:
        """`fn(params, batch, *consts)`, with the copies in place of the sharded leaves."""
        consts = self._consts_on_device()
        params = self._params.replacing(self.copies)
        with autocast(), explaining_memory():
            result = interruptible(fn, params, batch, *consts)
        self._note_assigned_buffers(params)
        changed = [p for p, version in self._versions.items() if torch_private.version(self.copies[p]) != version]
        if changed:
            raise changed_in_place(", ".join(map(self.name, changed)))
        return result

    def _consts_on_device(self) -> tuple[Any, ...]:
        """The consts for one call. A plain tensor is copied, so that the function cannot change the caller's."""
        device = self._rank.device
        consts = {position - self._first_const: self.copies[position] for position in self.const_positions}
        for position, leaf in enumerate(self._consts.leaves):
            if isinstance(leaf, Tensor):
                moved = leaf.detach().to(device, non_blocking=device.type == "cuda")
                consts[position] = private_copy(moved) if moved.layout == torch.strided else moved.clone()
        return self._consts.replacing(consts)

    def _note_assigned_buffers(self, params: Tree) -> None:
        """The function may have replaced a buffer in its tree, and not changed it in place."""
        if not self.buffers:
            return
        after = trees.flatten(params)
        assigned = dict(zip(after.paths, after.leaves, strict=True))
        for position in self.buffers:
            if position not in self.const_positions:
                self.copies[position] = assigned.get(self._params.paths[position], self.copies[position])

    def fetch(self, positions: Collection[int]) -> FullTensors:
        """Each leaf's full tensor, with one all-gather for those that are neither pinned nor in the cache."""
        self.require_open(next(iter(positions)))
        if not all(map(self._is_at_hand, positions)):
            missing = sorted(self.cache.make_room(positions) - self._pinned.keys())
            with torch_private.plain_operations():
                full_tensors = self._prefetcher.all_gather(missing)
            for position in missing:
                self.cache.put(position, full_tensors[position])
        return {p: self._pinned[p] if p in self._pinned else self.cache.take(p) for p in positions}

    def refetch(self, position: int, unit: Collection[int]) -> Tensor:
        """One leaf's full tensor. If it has to be gathered, the rest of its `unit` comes with it."""
        return self.fetch([position] if self._is_at_hand(position) else unit)[position]

    def _is_at_hand(self, position: int) -> bool:
        return position in self._pinned or position in self.cache

    @contextlib.contextmanager
    def pinned(self, positions: Collection[int]) -> Iterator[FullTensors]:
        """Keep these leaves' full tensors during a call, whatever else it gathers."""
        full_tensors = self.fetch(positions)
        before = self._pinned
        self._pinned = before | full_tensors
        try:
            yield full_tensors
        finally:
            self._pinned = before

    def deferred_cast(self, weight: Placeholder, dtype: torch.dtype) -> Tensor | None:
        in_autocast = self._starts_in_autocast or torch_private.in_autocast_block()
        if not in_autocast or self.has_tangents or dtype != torch.get_autocast_dtype(self._rank.device.type):
            return None
        with torch_private.plain_operations():
            return Cast.of(weight, self, dtype)

    def outline(self, position: int) -> Tensor:
        param = self.table[position]
        return _outline(param.layout.shape, param.compute_dtype)

    def name(self, position: int) -> str:
        return self.table[position].name

    def require_open(self, position: int) -> None:
        if not self._is_open:
            raise UsageError(
                f"{self.name(position)} was kept from an earlier step, and its values went with that step. "
                "Take parameters from the function's arguments, or keep a .detach().clone()."
            )

    def release(self) -> None:
        """Free the copies, once the function has run for the last time."""
        self._is_open = False
        self.copies = {}
        self.cache.clear()

    def forget(self) -> None:
        """Let go of the state and the gradients, which a placeholder that the user kept would otherwise hold."""
        self.release()
        del self._params, self._consts, self._zeropp, self._prefetcher, self.reducer

    @property
    def in_steps_backward(self) -> bool:
        """Whether the step's own backward pass is running, and not one that the user's function started."""
        return self._is_open and self.reducer.is_receiving


@functools.lru_cache(maxsize=4096)
def _outline(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with torch_private.plain_operations():
        return torch.empty(shape, dtype=dtype, device="meta")
