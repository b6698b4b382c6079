"""The compute copies of sharded leaves, for one step. They are gathered from the masters, so none is stale."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import UsageError
from fzero.ranks.interrupts import interruptible
from fzero.ranks.rank import Rank
from fzero.ranks.transport import Pending
from fzero.spmd import moves
from fzero.spmd.sharded import Mark, block_of, distinct, layout_of_leaf, mark_of, private_copy
from fzero.training.guarded import changed_in_place, guarded
from fzero.training.placeholder import Placeholder
from fzero.training.precision import Precision, cast_positions
from fzero.training.stages import batch_axes
from fzero.tree import Flat, Tree

Wholes = dict[int, Tensor]


class Weights:
    """Leaves are known by position: those of `params`, and then those of `consts`."""

    writable = False
    # Takes the gradients of one `gathered` call, during the step's own backward pass.
    collect: Callable[[Wholes], None] | None = None

    def __init__(
        self,
        rank: Rank,
        params: Flat,
        consts: Flat,
        ask: Callable[[tuple[int, ...]], Wholes],
        precision: Precision | None,
    ) -> None:
        """`ask` gathers leaves once the ranks agree to."""
        self._rank, self._params, self._consts = rank, params, consts
        self._ask: Callable[[tuple[int, ...]], Wholes] | None = ask
        self._offset = len(params.leaves)
        self.leaves = distinct(params) | {self._offset + p: leaf for p, leaf in distinct(consts).items()}
        axes = batch_axes(rank.grid)
        self.layouts = {p: layout_of_leaf(leaf).within(axes, rank.index) for p, leaf in self.leaves.items()}
        self.buffers = [p for p, leaf in self.leaves.items() if mark_of(leaf) is Mark.BUFFER]
        self._names = params.names + [f"consts.{name}" for name in consts.names]
        self.cast = {
            *cast_positions(precision, params),
            *(self._offset + p for p in cast_positions(precision, consts, 1)),
        }
        self.dtypes = {
            p: precision.compute if precision and p in self.cast else x.dtype for p, x in self.leaves.items()
        }
        self.copies: Wholes = {}
        self._versions: dict[int, int] = {}
        self._pinned: Wholes = {}
        self._recent: Wholes = {}  # kept until the next gather, which is often for the same leaves
        self._units: dict[int, Collection[int]] = {}

    def hand_out(self, on_use: bool, trainable: Collection[int]) -> None:
        """Gather the params now, or, if `on_use`, stand placeholders in for them. Consts always wait for use."""
        now, buffers = {}, set(self.buffers)
        for position, leaf in self.leaves.items():
            if self.layouts[position].ranks == 1:
                self.copies[position] = guarded(private_copy(self._block(position)))
            elif position in buffers or not (on_use or position >= self._offset):
                now[position] = block_of(leaf)
            else:
                self.copies[position] = Placeholder(self, position, self.outline(position), self._rank.device)
        for position, whole in moves.gather_in_buckets(self._rank, now, self.layouts, self.dtypes):
            self.copies[position] = guarded(whole)
        for position in trainable:
            self.copies[position].requires_grad_()
        self._versions = {p: torch_private.version(x) for p, x in self.copies.items() if p not in buffers}

    def call(self, fn: Callable[..., Any], batch: Tree) -> Any:
        """`fn(params, batch, *consts)`, on the compute copies."""
        consts = {p - self._offset: copy for p, copy in self.copies.items() if p >= self._offset}
        for position, leaf in enumerate(self._consts.leaves):
            if isinstance(leaf, Tensor):
                moved = leaf.detach().to(self._rank.device)
                consts[position] = private_copy(moved) if moved.layout == torch.strided else moved.clone()
        params = self._params.replacing(self.copies)
        result = interruptible(fn, params, batch, *self._consts.replacing(consts))
        if self.buffers:  # one may have been replaced in the tree, and not changed in place
            after = trees.flatten(params)
            assigned = dict(zip(after.paths, after.leaves, strict=True))
            for position in (p for p in self.buffers if p < self._offset):
                self.copies[position] = assigned.get(self._params.paths[position], self.copies[position])
        if changed := [p for p, was in self._versions.items() if torch_private.version(self.copies[p]) != was]:
            raise changed_in_place(", ".join(map(self.name, changed)))
        return result

    def fetch(self, positions: Collection[int]) -> Wholes:
        """The whole of each leaf, with one gather for those that are not at hand."""
        self.require_open(next(iter(positions)))
        assert self._ask is not None
        if any(p not in self._pinned and p not in self._recent for p in positions):
            wanted = {other for p in positions for other in self._units.get(p, [p]) if other not in self._pinned}
            self._recent = {p: whole for p, whole in self._recent.items() if p in wanted}
            with torch_private.plain_operations():
                gathered = self._ask(tuple(sorted(wanted - self._recent.keys())))
            self._recent = {p: self._recent[p] if p in self._recent else gathered[p] for p in wanted}
        return {p: self._pinned[p] if p in self._pinned else self._recent[p] for p in positions}

    def refetch(self, position: int, unit: Collection[int]) -> Tensor:
        """One leaf, along with the rest of its `unit` if it has to be gathered."""
        at_hand = position in self._pinned or position in self._recent
        return self.fetch([position] if at_hand else unit)[position]

    @contextlib.contextmanager
    def pinned(self, positions: Collection[int]) -> Iterator[Wholes]:
        """Keep leaves at hand for a call, whatever else it gathers."""
        wholes, before = self.fetch(positions), self._pinned
        self._pinned = before | wholes
        try:
            yield wholes
        finally:
            self._pinned = before

    def keep_together(self, positions: Collection[int]) -> None:
        """From now on, gather all of these when one is needed."""
        self._units.update(dict.fromkeys(positions, positions))

    def start_gather(self, positions: tuple[int, ...]) -> Pending[Wholes]:
        return moves.gather(self._rank, {p: self._block(p) for p in positions}, self.layouts)

    def _block(self, position: int) -> Tensor:
        """Cast before it is gathered: half as much travels, and autograd has no cast copy to save."""
        return block_of(self.leaves[position]).to(self.dtypes[position])

    def outline(self, position: int) -> Tensor:
        """A meta tensor like the whole leaf."""
        return torch.empty(self.layouts[position].shape, dtype=self.dtypes[position], device="meta")

    def name(self, position: int) -> str:
        return self._names[position]

    def require_open(self, position: int) -> None:
        if self._ask is None:
            raise UsageError(
                f"{self.name(position)} was kept from an earlier step, and its values went with that step. "
                "Take parameters from the function's arguments, or keep a .detach().clone()."
            )

    def release(self) -> None:
        """Free the compute copies. Gathers for other ranks can still be served."""
        self._ask = self.collect = None
        self.copies, self._recent = {}, {}

    def forget(self) -> None:
        """Let go of the state, which a placeholder that the user kept would otherwise hold."""
        self.release()
        self.leaves = {}
        self._params = self._consts = trees.flatten(())
