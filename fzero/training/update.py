"""The optimizer's half of a step: each rank updates the blocks that it owns."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.transform import Fused, Transform, noting
from fzero.ranks.interrupts import interruptible
from fzero.ranks.rank import Rank
from fzero.spmd import moves
from fzero.spmd.layout import Layout, layout_of
from fzero.spmd.placement import block_from, wholes_of
from fzero.spmd.sharded import (
    Sharded,
    block_of,
    distinct,
    from_block,
    give_up,
    layout_of_leaf,
    private_copy,
    with_block,
)
from fzero.spmd.specs import P
from fzero.training.placing import default_spec
from fzero.training.stages import STAGES
from fzero.training.state import State
from fzero.tree import Flat, Path, Tree


class Updater(NamedTuple):
    optimizer: Transform
    stage: int
    clip_norm: float | None
    donate: bool

    def init(self, rank: Rank, params: Flat, trainable: list[int], owners: Mapping[Path, int | None] | None) -> Tree:
        seen = self._view(rank, {position: params.leaves[position] for position in trainable})
        layouts = {path: layout_of_leaf(params.leaves[p]) for path, p in (owners or {}).items() if p is not None}
        with torch.no_grad():
            return self._store(rank, trees.flatten(self.optimizer.init(params.only(seen))), layouts)

    def apply(
        self,
        rank: Rank,
        state: State,
        grads: dict[int, Tensor],
        scale: float,
        norm: float,
        buffers: Mapping[int, Tensor],
    ) -> State:
        """Update with the gradient `scale * grads`, whose norm is `norm`. This uses up `grads`."""
        if self.clip_norm is not None:
            scale *= min(1.0, self.clip_norm / (norm + 1e-6))
        params, opt_state = trees.flatten(state.params), trees.flatten(state.opt_state)
        with torch.no_grad():
            run = self._fused if isinstance(self.optimizer, Fused) else self._generic
            blocks, new_opt_state = run(rank, params, opt_state, grads, scale)
        successors = {p: with_block(rank, params.leaves[p], block) for p, block in {**blocks, **buffers}.items()}
        if self.donate:
            for leaf in [*(params.leaves[position] for position in successors), *distinct(opt_state).values()]:
                give_up(leaf)
        return State(params.replacing(successors), new_opt_state, state.step + 1)

    def _fused(
        self, rank: Rank, params: Flat, opt_state: Flat, grads: dict[int, Tensor], scale: float
    ) -> tuple[dict[int, Tensor], Tree]:
        assert isinstance(self.optimizer, Fused)
        claimed: set[int] = set()

        def writable(leaf: Sharded) -> Tensor:
            # The user may have put one leaf in two places, such as both moments.
            reusable = self.donate and id(leaf) not in claimed
            claimed.add(id(leaf))
            return block_of(leaf) if reusable else block_of(leaf).clone()

        blocks = {position: writable(params.leaves[position]) for position in grads}
        moments = opt_state.rebuild(writable(x) if isinstance(x, Sharded) else x for x in opt_state.leaves)
        with noting() as used:
            overwrite = self.optimizer.in_place(list(blocks.values()), list(grads.values()), moments, scale)
        self._agree(rank, used)
        new = trees.flatten(overwrite())
        pairs = zip(opt_state.leaves, new.leaves, strict=True)
        return blocks, new.rebuild(with_block(rank, old, x) if isinstance(old, Sharded) else x for old, x in pairs)

    def _generic(
        self, rank: Rank, params: Flat, opt_state: Flat, grads: dict[int, Tensor], scale: float
    ) -> tuple[dict[int, Tensor], Tree]:
        leaves = {position: params.leaves[position] for position in grads}
        layouts = {position: layout_of_leaf(leaf) for position, leaf in leaves.items()}
        scaled = {p: grads.pop(p).mul_(scale).to(leaf.dtype) for p, leaf in leaves.items()}
        if not self.optimizer.elementwise:
            scaled = dict(moves.gather_in_buckets(rank, scaled, layouts))
        shapes = {position: grad.shape for position, grad in scaled.items()}
        arrays = {p: leaf for p, leaf in enumerate(opt_state.leaves) if isinstance(leaf, Sharded)}
        seen = self._view(rank, arrays)
        with noting() as used:
            returned = interruptible(
                self.optimizer.update,
                params.only(scaled),
                opt_state.rebuild(seen.get(position, leaf) for position, leaf in enumerate(opt_state.leaves)),
                params.only(self._view(rank, leaves)),
            )
        del scaled, seen
        updates, new = _checked(returned, params, shapes)
        if self.optimizer.elementwise:
            refuse(
                "The optimizer's update changed the structure of its state",
                trees.differences(opt_state.paths, new.paths),
                "Make every leaf in init.",
            )
        else:
            updates = {p: update[layouts[p].slices(rank.index)] for p, update in updates.items()}
        blocks = {p: (block_of(leaf) + updates.pop(p)).to(leaf.dtype).contiguous() for p, leaf in leaves.items()}
        stored = self._store(rank, new, {opt_state.paths[p]: layout_of_leaf(leaf) for p, leaf in arrays.items()})
        self._agree(rank, used)
        return blocks, stored

    def _agree(self, rank: Rank, hyperparameters: Collection[str]) -> None:
        """If any rank has failed, or would update in another way, none touches a donated state."""
        rank.agreement.meet(
            f"an update with {', '.join([*hyperparameters, f'clip_norm={self.clip_norm}', f'donate={self.donate}'])}",
            hint="Give every process the same optimizer. A schedule must not depend on a process's own data.",
        )

    def _view(self, rank: Rank, leaves: Mapping[int, Sharded]) -> dict[int, Tensor]:
        """Leaves as the optimizer sees them: copies, in case it writes to them."""
        if self.optimizer.elementwise:
            return {position: private_copy(block_of(leaf)) for position, leaf in leaves.items()}
        return dict(wholes_of(rank, leaves))

    def _store(self, rank: Rank, state: Flat, layouts: Mapping[Path, Layout]) -> Tree:
        """Shard a state that the optimizer returned. `layouts` are those of an elementwise one's blocks."""
        stored, problems = list(state.leaves), []
        for position, (path, leaf) in enumerate(zip(state.paths, state.leaves, strict=True)):
            if not isinstance(leaf, Tensor):
                continue
            if self.optimizer.elementwise:
                layout = layouts.get(path) or layout_of((), P(), rank.grid)
                if leaf.shape != layout.block_shape(rank.index):
                    problems.append(state.names[position])
                block = private_copy(leaf if leaf.is_meta else leaf.to(rank.device))
            else:
                layout = layout_of(leaf.shape, default_spec(leaf.ndim, STAGES[self.stage]), rank.grid)
                block = block_from(rank, leaf, layout)
            stored[position] = from_block(rank, block, layout)
        refuse(
            "The optimizer is declared elementwise, but these leaves of its state changed shape",
            problems,
            "Keep their shapes, or leave out elementwise=True.",
        )
        return state.rebuild(stored)


def _checked(returned: Any, params: Flat, shapes: Mapping[int, torch.Size]) -> tuple[dict[int, Tensor], Flat]:
    if not (type(returned) in (tuple, list) and len(returned) == 2):
        raise UsageError(f"The optimizer's update must return (updates, opt_state), not {type(returned).__name__}.")
    flat = trees.flatten(returned[0])
    by_path = dict(zip(flat.paths, flat.leaves, strict=True))
    problems = trees.differences([params.paths[position] for position in shapes], by_path) or [
        f"{params.names[p]}: not a tensor shaped like its gradient"
        for p, shape in shapes.items()
        if not isinstance(by_path[params.paths[p]], Tensor) or by_path[params.paths[p]].shape != shape
    ]
    refuse("The optimizer's updates do not match its gradients", problems, "Return one update for each gradient.")
    return {position: by_path[params.paths[position]] for position in shapes}, trees.flatten(returned[1])
