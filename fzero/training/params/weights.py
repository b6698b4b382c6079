"""The weights that the user's function computes with, for one step.

They are all-gathered from the masters, so none is stale. Leaves are known by position: see `table.step_leaves`.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import UsageError
from fzero.runtime.rank import Rank, current_rank
from fzero.runtime.signals import interruptible
from fzero.sharding.sharded import private_copy, shard_of
from fzero.training.collectives.early_gather import EarlyGather
from fzero.training.collectives.prefetch import Prefetcher
from fzero.training.collectives.zeropp import ZeroPlusPlus
from fzero.training.grads.reduce import GradientReducer
from fzero.training.params.autocast import autocast
from fzero.training.params.cache import WeightCache
from fzero.training.params.guarded import Guarded, changed_in_place, guarded
from fzero.training.params.lazy_casts import Cast, Lent, is_autocasting
from fzero.training.params.placeholder import Placeholder, Source, explaining_memory
from fzero.training.remat.policy import RematPolicy
from fzero.training.stacked.layers import layer_of_view
from fzero.training.stacked.uses import StackUses
from fzero.tree import Flat, Tree

FullTensors = dict[int, Tensor]

_ALIGNMENT = 256  # bytes; no kernel of MKL or cuBLAS asks for more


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
        self.table, self.device = zeropp.table, rank.device
        self._first_const = len(params.leaves)
        self.const_positions = {position for position in self.table if position >= self._first_const}
        self.buffers = [position for position, param in self.table.items() if param.is_buffer]
        self.has_tangents = any(position < 0 for position in self.table)
        self._starts_in_autocast = is_autocasting(rank.device)  # a local worker has no `with` block
        self._is_open = True
        self.copies: FullTensors = {}  # what the function gets: a full tensor, or a placeholder
        self._watched: FullTensors = {}  # those that must not be written to
        self._versions: list[int] = []
        self.early = EarlyGather(rank, zeropp, [])  # the leaves that are gathered once, before forward
        self._early_by_id: dict[int, int] = {}
        self.first_used_by_units: set[int] = set()  # of those; the next step need not wait for them before forward
        self.is_bitwise = False  # see `use_only_placeholders`
        self._pinned: FullTensors = {}
        self.cache = WeightCache(0, {})
        self.stacks = StackUses(self.table)

    def use_placeholders(self, positions: Iterable[int], cache_bytes: float) -> None:
        """Leave these leaves to be all-gathered on use, if that saves memory. Keep up to `cache_bytes` after use."""
        on_use = [position for position in positions if self.table[position].can_gather_on_use]
        for position in on_use:
            self.copies[position] = Placeholder(self, position, self.outline(position), self._rank.device)
        on_use.sort(key=lambda position: (position < 0, self.table[position].order))
        self.cache = WeightCache(cache_bytes, {position: self.table[position].full_bytes for position in on_use})

    def all_gather_the_rest(self, awaited_on_use: Collection[int]) -> None:
        """Start all-gathering each leaf that has no placeholder, to keep it until the end of the step.

        The function gets placeholders for those that are `awaited_on_use`, so that it can start before they arrive.
        """
        rest = {position: param for position, param in self.table.items() if position not in self.copies}
        self.early = EarlyGather(self._rank, self._zeropp, [p for p, param in rest.items() if param.needs_gather])
        for position, param in rest.items():
            if position in awaited_on_use and position in self.early and not param.is_buffer:
                self.copies[position] = Placeholder(self, position, self.outline(position), self.device)
            elif position in self.early:
                self.copies[position] = guarded(self.early.wait_for(position))
            else:
                self.copies[position] = guarded(private_copy(shard_of(self._zeropp.leaves[position])))
            if position in self.early and param.layout.axes and not param.is_buffer:
                self._early_by_id[id(self.copies[position])] = position
        self._rank.call_state(RunningWeights).weights = self

    def use_only_placeholders(self) -> None:
        """Give the function a placeholder for every weight, and leave each gradient's sum over its uses to autograd.

        The graph, and so the order of its sums, is then the same at every stage and on every mesh.
        """
        self.is_bitwise, self._early_by_id = True, {}
        for position, copy in self.copies.items():
            if type(copy) is not Placeholder and not self.table[position].is_buffer:
                if position not in self.early:
                    self.early.add_arrived(position, copy.as_subclass(Tensor))
                self.copies[position] = Placeholder(self, position, self.outline(position), self.device)

    @torch_private.without_function_modes
    def await_early(self, values: Iterable[Any]) -> None:
        """Wait for those of a unit's `values` that set off before forward. A placeholder becomes the real tensor.

        It stays the same object and the same leaf, so from here on it is as if it had been waited for before forward.
        """
        for value in values:
            position = self._early_by_id.pop(id(value), None)
            if position is None or not torch_private.is_unreferenced(value):  # something else has used it first
                continue
            self.first_used_by_units.add(position)
            if type(value) is Placeholder and torch_private.version(value) == 0:  # a write must still be noticed
                with torch_private.plain_operations():
                    torch_private.become(value, guarded(self.early.wait_for(position).data))

    def require_grads(self, trainable: Collection[int]) -> None:
        """Have autograd follow the `trainable` copies. From now on, a write to any weight raises."""
        for position in trainable:
            self.copies[position].requires_grad_()
        self._watched = {position: x for position, x in self.copies.items() if not self.table[position].is_buffer}
        self._versions = torch_private.versions(self._watched.values())

    def call(self, fn: Callable[..., Any], batch: Tree) -> Any:
        """`fn(params, batch, *consts)`, with the copies in place of the sharded leaves."""
        consts = self._consts_on_device()
        params = self._params.replacing(self.copies)
        layers = self._rank.call_state(RematPolicy).forward_pass(self._rank, self._without_memory)
        with autocast(), explaining_memory(), layers:
            result = interruptible(fn, params, batch, *consts)
        self._note_assigned_buffers(params)
        if (versions := torch_private.versions(self._watched.values())) != self._versions:
            changed = [p for p, old, new in zip(self._watched, self._versions, versions, strict=True) if old != new]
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
        """Each leaf's full tensor, with one all-gather for those that are not at hand."""
        self.require_open(next(iter(positions)))
        if not all(map(self._is_at_hand, positions)):
            missing = sorted(self.cache.make_room(positions) - self._pinned.keys())
            with torch_private.plain_operations():
                full_tensors = self._prefetcher.all_gather(missing)
            for position in missing:
                self.cache.put(position, full_tensors[position])
        return {position: self._take(position) for position in positions}

    def refetch(self, position: int, unit: Collection[int]) -> Tensor:
        """One leaf's full tensor. If it has to be gathered, the rest of its `unit` comes with it."""
        return self._take(position) if self._is_at_hand(position) else self.fetch(unit)[position]

    def _is_at_hand(self, position: int) -> bool:
        return position in self.cache or position in self._pinned or position in self.early

    def _take(self, position: int) -> Tensor:
        if position in self._pinned:
            return self._pinned[position]
        return self.early.wait_for(position) if position in self.early else self.cache.take(position)

    def place_of(self, position: int, view: Tensor) -> tuple[int, int]:
        if position in self.early or not self._is_open:
            return position, 0
        place, start = self.stacks.place_of(position, view)
        self.cache.add_layer(place, self.table[place].full_bytes)
        return place, start

    def memory_for(self, view: Placeholder, full: Tensor) -> tuple[Tensor, int]:
        # A kernel's rounding may depend on the address. So a layer of a stack is aligned, as if it were gathered alone.
        if self.is_bitwise and view.position == view.leaf and (index := layer_of_view(view, full.shape)):
            start = index * full[index].numel()
            if start * full.itemsize % _ALIGNMENT:
                return full[index].clone(), start
        return full, view.start

    def note_hook(self, position: int) -> None:
        self.stacks.note_hook(position)

    def memory_of(self, position: int) -> Tensor | None:
        self.require_open(position)
        return self.early.wait_for(position) if position in self.early else None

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

    def _without_memory(self, tensor: Tensor) -> Tensor:
        """A placeholder for `tensor` if it is a view of a weight that a running unit has gathered, or else itself."""
        if type(tensor) in (Tensor, Guarded, Lent) and tensor.layout == torch.strided:
            number = torch_private.storage_number(tensor)
            for position, full in self._pinned.items():
                is_view = torch_private.storage_number(full) == number and tensor.dtype == full.dtype
                if is_view and position not in self.early:
                    self.cache.keep_together(set(self._pinned))
                    return Placeholder(self, position, tensor, self.device)
        return tensor

    def deferred_cast(self, weight: Placeholder, dtype: torch.dtype) -> Tensor | None:
        in_autocast = self._starts_in_autocast or torch_private.in_autocast_block()
        if weight.position in self.early:
            return None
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
        self.copies, self._watched, self._early_by_id = {}, {}, {}
        self.early.clear()
        self.cache.clear()

    def forget(self) -> None:
        """Let go of the state and the gradients, which a placeholder that the user kept would otherwise hold."""
        self.release()
        del self._params, self._consts, self._zeropp, self._prefetcher, self.reducer

    @property
    def in_steps_backward(self) -> bool:
        """Whether the step's own backward pass is running, and not one that the user's function started."""
        return self._is_open and self.reducer.is_receiving


class RunningWeights:
    """The weights of the latest run of a function, during one call on a rank."""

    weights: Weights | None = None


def running_weights() -> Weights | None:
    rank = current_rank()
    return None if rank is None else rank.call_state(RunningWeights).weights


@functools.lru_cache(maxsize=4096)
def _outline(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with torch_private.plain_operations():
        return torch.empty(shape, dtype=dtype, device="meta")
