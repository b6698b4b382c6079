"""The compute copies of sharded leaves, for one step. They are gathered from the masters, so none is stale."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.comm import bucketing
from fzero.errors import UsageError
from fzero.runtime.backend.transport import Pending
from fzero.runtime.rank import Rank
from fzero.runtime.signals import interruptible
from fzero.sharding.sharded import (
    Mark,
    Sharded,
    distinct,
    layout_of_leaf,
    location_of,
    mark_of,
    private_copy,
    shard_of,
    stored,
)
from fzero.sharding.specs import axes_of
from fzero.training.axes import STATE_AXIS, batch_axes
from fzero.training.config import Config
from fzero.training.params.autocast import autocast
from fzero.training.params.cache import WeightCache
from fzero.training.params.guarded import changed_in_place, guarded
from fzero.training.params.lazy_casts import Cast, is_autocasting
from fzero.training.params.placeholder import Placeholder, Source, explaining_memory
from fzero.training.params.zeropp import ZeroPlusPlus
from fzero.training.precision import cast_positions, holds_numbers
from fzero.tree import Flat, Tree

FullTensors = dict[int, Tensor]


class Weights(Source):
    """Leaves are known by position: those of `params`, and then those of `consts`. Leaf p's tangent is at ~p."""

    writable = False
    # Takes the gradients of one `gathered` call, during the step's own backward pass.
    collect: Callable[[FullTensors], None] | None = None

    def __init__(
        self,
        rank: Rank,
        config: Config,
        params: Flat,
        consts: Flat,
        tangents: Mapping[int, Sharded],
        ask: Callable[[tuple[int, ...]], FullTensors],
    ) -> None:
        """`ask` gathers leaves once the ranks agree to."""
        self._rank, self._params, self._consts = rank, params, consts
        self._ask: Callable[[tuple[int, ...]], FullTensors] | None = ask
        self._offset = len(params.leaves)
        self.leaves = distinct(params) | {self._offset + p: leaf for p, leaf in distinct(consts).items()}
        self.leaves |= {~p: tangent for p, tangent in tangents.items()}
        self.const_positions = {position for position in self.leaves if position >= self._offset}
        self.has_tangents = bool(tangents)
        precision = config.precision
        axes = batch_axes(rank.grid)
        self.layouts = {p: layout_of_leaf(leaf).within(axes, rank.index) for p, leaf in self.leaves.items()}
        self.buffers = [p for p, leaf in self.leaves.items() if p >= 0 and mark_of(leaf) is Mark.BUFFER]
        written = [*trees.written_order(params), *(self._offset + p for p in trees.written_order(consts))]
        self.places = {position: place for place, position in enumerate(written)}
        self.places |= {~p: self.places[p] for p in tangents}
        self.cast = {
            *cast_positions(precision, params),
            *(self._offset + p for p in cast_positions(precision, consts, 1)),
        }
        self.dtypes = {
            p: precision.compute if precision and p in self.cast else x.dtype for p, x in self.leaves.items()
        }
        self.dtypes |= {~p: self.dtypes[p] for p in tangents}
        self._starts_in_autocast = is_autocasting(rank.device)  # a local worker has no `with` block
        self.copies: FullTensors = {}
        self._versions: dict[int, int] = {}
        self._pinned: FullTensors = {}
        self._budget, self.cache = config.keep_gathered, WeightCache(0, {})
        weights = {p for p, x in distinct(params).items() if holds_numbers(x)}.difference(self.buffers)
        self.zeropp = ZeroPlusPlus(rank, self.layouts, config, weights)

    def use_placeholders(self, positions: Iterable[int]) -> None:
        """Leave these leaves to be all-gathered on use, if that saves memory."""
        sizes, buffers = {}, set(self.buffers)
        for position in positions:
            leaf, layout, dtype = self.leaves[position], self.layouts[position], self.dtypes[position]
            # A lone rank has nothing to gather, but need not hold all its casts, or all that is offloaded, at once.
            is_split = layout.axes or STATE_AXIS in axes_of(leaf.spec)
            needs_a_copy = layout.axes or dtype != leaf.dtype or location_of(leaf)
            if is_split and needs_a_copy and position not in buffers:
                self.copies[position] = Placeholder(self, position, self.outline(position), self._rank.device)
                sizes[position] = self._full_bytes(position)
        self.cache = WeightCache(self._budget, {p: sizes[p] for p in self.places if p in sizes})

    def all_gather_the_rest(self) -> None:
        """All-gather each leaf that has no placeholder, and keep it until the end of the step."""
        sizes = {}
        for position, leaf in self.leaves.items():
            if position in self.copies:
                continue
            if self.layouts[position].axes or self.dtypes[position] != leaf.dtype:
                sizes[position] = self._full_bytes(position)
            else:
                self.copies[position] = guarded(private_copy(shard_of(leaf)))
        # All buckets set off at once, so that one is unpacked while the next travels.
        arriving = deque(self.start_gather(bucket, again=False) for bucket in bucketing.buckets(sizes))
        while arriving:
            self.copies.update({position: guarded(full) for position, full in arriving.popleft().wait().items()})

    def require_grads(self, trainable: Collection[int]) -> None:
        """Have autograd follow the `trainable` copies. From now on, a write to any weight raises."""
        for position in trainable:
            self.copies[position].requires_grad_()
        buffers = set(self.buffers)
        self._versions = {p: torch_private.version(x) for p, x in self.copies.items() if p not in buffers}

    def _full_bytes(self, position: int) -> int:
        return self.layouts[position].padded_size * self.dtypes[position].itemsize

    def call(self, fn: Callable[..., Any], batch: Tree) -> Any:
        """`fn(params, batch, *consts)`, on the compute copies."""
        consts = {p - self._offset: copy for p, copy in self.copies.items() if p >= self._offset}
        for position, leaf in enumerate(self._consts.leaves):
            if isinstance(leaf, Tensor):
                moved = leaf.detach().to(self._rank.device, non_blocking=self._rank.device.type == "cuda")
                consts[position] = private_copy(moved) if moved.layout == torch.strided else moved.clone()
        params = self._params.replacing(self.copies)
        with autocast(), explaining_memory():
            result = interruptible(fn, params, batch, *self._consts.replacing(consts))
        if self.buffers:  # one may have been replaced in the tree, and not changed in place
            after = trees.flatten(params)
            assigned = dict(zip(after.paths, after.leaves, strict=True))
            for position in (p for p in self.buffers if p < self._offset):
                self.copies[position] = assigned.get(self._params.paths[position], self.copies[position])
        if changed := [p for p, was in self._versions.items() if torch_private.version(self.copies[p]) != was]:
            raise changed_in_place(", ".join(map(self.name, changed)))
        return result

    def fetch(self, positions: Collection[int]) -> FullTensors:
        """Each leaf's full tensor, with one gather for those that are not at hand."""
        self.require_open(next(iter(positions)))
        assert self._ask is not None
        if any(p not in self._pinned and p not in self.cache for p in positions):
            missing = self.cache.make_room(positions) - self._pinned.keys()
            with torch_private.plain_operations():
                gathered = self._ask(request := tuple(sorted(missing)))
            for position in request:
                self.cache.put(position, gathered[position])
        return {p: self._pinned[p] if p in self._pinned else self.cache.take(p) for p in positions}

    def refetch(self, position: int, unit: Collection[int]) -> Tensor:
        """One leaf, along with the rest of its `unit` if it has to be gathered."""
        at_hand = position in self._pinned or position in self.cache
        return self.fetch([position] if at_hand else unit)[position]

    @contextlib.contextmanager
    def pinned(self, positions: Collection[int]) -> Iterator[FullTensors]:
        """Keep leaves at hand for a call, whatever else it gathers."""
        full_tensors, before = self.fetch(positions), self._pinned
        self._pinned = before | full_tensors
        try:
            yield full_tensors
        finally:
            self._pinned = before

    def start_gather(self, positions: Collection[int], again: bool = True) -> Pending[FullTensors]:
        return self.zeropp.gather({p: stored(self.leaves[p]) for p in positions}, self.dtypes, again=again)

    def expect(self, positions: Collection[int]) -> None:
        self.zeropp.expect({p: stored(self.leaves[p]) for p in positions})

    def deferred_cast(self, weight: Placeholder, dtype: torch.dtype) -> Tensor | None:
        is_autocasts = self._starts_in_autocast or torch_private.in_autocast_block()
        if not is_autocasts or self.has_tangents or dtype != torch.get_autocast_dtype(self._rank.device.type):
            return None
        with torch_private.plain_operations():
            return Cast.of(weight, self, dtype)

    def outline(self, position: int) -> Tensor:
        """A meta tensor like the full leaf."""
        return _outline(self.layouts[position].shape, self.dtypes[position])

    def name(self, position: int) -> str:
        if position < 0:
            return f"the tangent of {self.name(~position)}"
        if position < self._offset:
            return self._params.names[position]
        return f"consts.{self._consts.names[position - self._offset]}"

    def require_open(self, position: int) -> None:
        if self._ask is None:
            raise UsageError(
                f"{self.name(position)} was kept from an earlier step, and its values went with that step. "
                "Take parameters from the function's arguments, or keep a .detach().clone()."
            )

    def release(self) -> None:
        """Free the compute copies. Gathers for other ranks can still be served."""
        self._ask = self.collect = None
        self.copies = {}
        self.cache.clear()

    def forget(self) -> None:
        """Let go of the state, which a placeholder that the user kept would otherwise hold."""
        self.release()
        self.zeropp.forget()
        self.leaves = {}
        self._params, self._consts = (Flat([], flat.structure) for flat in (self._params, self._consts))


@functools.lru_cache(maxsize=4096)
def _outline(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with torch_private.plain_operations():
        return torch.empty(shape, dtype=dtype, device="meta")
