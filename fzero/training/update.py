"""The optimizer's half of a step: each rank updates the blocks that it owns."""

import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fzero.kernels.copies as copies
from fzero import torch_private
from fzero import tree as trees
from fzero.optim.many import map_many
from fzero.optim.transform import Fused, Transform, note, noting
from fzero.ranks.agreement import digest
from fzero.ranks.rank import Rank
from fzero.spmd import moves
from fzero.spmd.checks import checksum
from fzero.spmd.sharded import (
    Sharded,
    block_of,
    distinct,
    give_up,
    with_block,
)
from fzero.training.lifting import lift
from fzero.training.stages import STAGES
from fzero.training.state import State
from fzero.tree import Flat, Tree


class Updater(NamedTuple):
    optimizer: Transform
    stage: int
    clip_norm: float | None
    donate: bool
    seed: int

    def init(self, rank: Rank, params: Flat, trainable: list[int]) -> Tree:
        with torch.no_grad():
            return self._lifted(rank, "init").init(params.only({p: params.leaves[p] for p in trainable}))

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
        with torch.no_grad(), noting() as used:
            counts = [checksum(leaf) for leaf in opt_state.leaves if not isinstance(leaf, Sharded)]
            note(checksum_of_counts=digest(counts) % 10**9)
            if isinstance(self.optimizer, Fused):
                blocks, new_opt_state = self._fused(rank, params, opt_state, grads, scale, used)
            else:
                blocks, new_opt_state = self._generic(rank, params, state, grads, scale, used)
        successors = {p: with_block(rank, params.leaves[p], block) for p, block in {**blocks, **buffers}.items()}
        if self.donate:
            for leaf in [*(params.leaves[position] for position in successors), *distinct(opt_state).values()]:
                give_up(leaf)
        return state._replace(params=params.replacing(successors), opt_state=new_opt_state, step=state.step + 1)

    def _fused(
        self, rank: Rank, params: Flat, opt_state: Flat, grads: dict[int, Tensor], scale: float, used: Collection[str]
    ) -> tuple[dict[int, Tensor], Tree]:
        assert isinstance(self.optimizer, Fused)
        claimed: set[int] = set()
        targets, sources = list[Tensor](), []

        def writable(leaf: Sharded) -> Tensor:
            # The user may have put one leaf in two places, such as both moments.
            if self.donate and id(leaf) not in claimed:
                claimed.add(id(leaf))
                return block_of(leaf)
            sources.append(block_of(leaf))
            targets.append(torch.empty_like(sources[-1]))
            return targets[-1]

        blocks = {position: writable(params.leaves[position]) for position in grads}
        moments = opt_state.rebuild(writable(x) if isinstance(x, Sharded) else x for x in opt_state.leaves)
        copies.copy(targets, sources)
        overwrite = self.optimizer.in_place(
            params.only({p: params.leaves[p] for p in grads}),
            list(blocks.values()),
            list(grads.values()),
            moments,
            scale,
        )
        self._agree(rank, used)
        new = trees.flatten(overwrite())
        pairs = zip(opt_state.leaves, new.leaves, strict=True)
        return blocks, new.rebuild(with_block(rank, old, x) if isinstance(old, Sharded) else x for old, x in pairs)

    def _generic(
        self, rank: Rank, params: Flat, state: State, grads: dict[int, Tensor], scale: float, used: Collection[str]
    ) -> tuple[dict[int, Tensor], Tree]:
        leaves = {position: params.leaves[position] for position in grads}
        scaled = {p: with_block(rank, leaves[p], block) for p, block in rescaled(grads, scale, params).items()}
        optimizer = self._lifted(rank, state.step)
        updates, opt_state = optimizer.update(params.only(scaled), state.opt_state, params.only(leaves))
        del scaled
        by_path = dict(zip((flat := trees.flatten(updates)).paths, flat.leaves, strict=True))
        del flat, updates
        changes = {p: block_of(by_path.pop(params.paths[p])) for p in leaves}
        sums = map_many(operator.add, {p: block_of(leaf) for p, leaf in leaves.items()}, changes)
        blocks = {p: sums.pop(p).to(leaf.dtype).contiguous() for p, leaf in leaves.items()}
        self._agree(rank, used)
        return blocks, opt_state

    def _lifted(self, rank: Rank, moment: Any) -> Transform:
        return lift(self.optimizer, rank, STAGES[self.stage], (self.seed, moment))

    def _agree(self, rank: Rank, hyperparameters: Collection[str]) -> None:
        """If any rank has failed, or would update in another way, none touches a donated state."""
        rank.agreement.meet(
            f"an update with {', '.join([*hyperparameters, f'clip_norm={self.clip_norm}', f'donate={self.donate}'])}",
            hint="Give every process the same optimizer. A schedule must not depend on a process's own data.",
        )


def rescaled(grads: dict[int, Tensor], scale: float, params: Flat) -> dict[int, Tensor]:
    """`grads * scale` in the parameters' dtypes, using up `grads`. The product is taken in the wider dtype."""
    scaled = {}
    # Not in place, where a gradient that shares its memory would first be copied by a launch of its own.
    for bucket in moves.buckets({position: grad.nbytes for position, grad in grads.items()}):
        dtypes = [params.leaves[position].dtype for position in bucket]
        wide = [grads[p].to(torch.promote_types(grads.pop(p).dtype, d)) for p, d in zip(bucket, dtypes, strict=True)]
        products = torch_private.foreach("mul")(wide, scale)
        scaled.update({p: x.to(dtype) for p, x, dtype in zip(bucket, products, dtypes, strict=True)})
    return scaled
