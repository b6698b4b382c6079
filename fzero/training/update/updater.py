"""The optimizer's half of a step: each rank updates the shards that it owns."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.comm import bucketing
from fzero.comm.equality import checksum
from fzero.optim.adoption import adopted_state
from fzero.optim.many import map_many
from fzero.optim.transform import Fused, Notes, Transform, note, noting
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Location, Shard
from fzero.sharding.sharded import Sharded, copy_of, distinct, location_of, mark_donated, stored, with_shard_at
from fzero.training.bitwise.arithmetic import fix_arithmetic
from fzero.training.config import Config
from fzero.training.offload import Offload
from fzero.training.state import State
from fzero.training.update.fused import FusedUpdate
from fzero.training.update.sharded_update import sharded_optimizer
from fzero.tree import Flat, Tree


class Updater(NamedTuple):
    """Runs an optimizer on this rank's shards."""

    optimizer: Transform
    config: Config

    def init(self, rank: Rank, params: Flat, trainable: list[int]) -> Tree:
        fix_arithmetic(rank, self.config)
        with torch.no_grad():
            return self._sharded_optimizer(rank, "init").init(params.only({p: params.leaves[p] for p in trainable}))

    def adopt(self, rank: Rank, state: State, trainable: list[int]) -> Tree:
        """The optimizer's state for these trainable leaves, which keeps what `state` has for them."""
        params, old = trees.flatten(state.params), trees.flatten(state.opt_state)
        location = self.config.offload.optimizer
        copies = old.replacing({position: copy_of(rank, leaf, location) for position, leaf in distinct(old).items()})

        def init_part(part: Transform, joining: Tree) -> Tree:
            return self._replace(optimizer=part)._sharded_optimizer(rank, ("init", state.step)).init(joining)

        with torch.no_grad():
            trained = params.only({position: params.leaves[position] for position in trainable})
            return adopted_state(self.optimizer, init_part, copies, trained, state.step)

    def apply(
        self, rank: Rank, state: State, grads: dict[int, Shard], scale: float, buffers: Mapping[int, Tensor]
    ) -> tuple[State, float | None]:
        """The state after an update with the gradient `scale * grads`, and its rate if it has just one.

        This uses up `grads`.
        """
        fix_arithmetic(rank, self.config)
        params, opt_state, trained = trees.flatten(state.params), trees.flatten(state.opt_state), list(grads)
        # First, since nothing should be left to fail once a donated state has been touched.
        location = self.config.offload.params
        others = {p: with_shard_at(rank, params.leaves[p], shard, location) for p, shard in buffers.items()}
        for position, leaf in distinct(params).items():
            if position not in grads and position not in others and location_of(leaf) != location:
                others[position] = copy_of(rank, leaf, location)  # a frozen leaf, from another trainer's state
        with torch.no_grad(), noting() as used:
            counts = [checksum(leaf) for leaf in opt_state.leaves if not isinstance(leaf, Sharded)]
            note(checksum_of_counts=digest(counts) % 10**9)
            if isinstance(self.optimizer, Fused):
                update = FusedUpdate(
                    rank, self.optimizer, self.config, params=params, opt_state=opt_state, grads=grads, scale=scale
                )
                self._check_ranks_agree(rank, used)
                successors, new_opt_state = update.run()
            else:
                scaled = rescaled(rank, grads, scale, params, self.config.offload.optimizer)
                successors, new_opt_state = self._generic(rank, params, state, scaled)
                self._check_ranks_agree(rank, used)
        if self.config.donate:
            for leaf in [*map(params.leaves.__getitem__, (*trained, *buffers)), *opt_state.leaves]:
                if isinstance(leaf, Sharded):
                    mark_donated(leaf)
        new_params = params.replacing(successors | others)
        rates = [value for name, value in used if name == "lr"]
        new_state = state._replace(params=new_params, opt_state=new_opt_state, step=state.step + 1)
        return new_state, rates[0] if len(rates) == 1 else None

    def _generic(
        self, rank: Rank, params: Flat, state: State, grads: dict[int, Sharded]
    ) -> tuple[dict[int, Sharded], Tree]:
        """Update with any optimizer: compute its updates as new shards, and add them to the weights."""
        leaves = {position: params.leaves[position] for position in grads}
        own_state = trees.map_leaves(lambda leaf: leaf, state.opt_state)  # the optimizer may change its containers
        optimizer = self._sharded_optimizer(rank, state.step)
        updates, new_state = optimizer.update(params.only(grads), own_state, params.only(leaves))
        flat = trees.flatten(updates)
        by_path = dict(zip(flat.paths, flat.leaves, strict=True))
        grads.clear()
        del flat, updates
        rows: dict[int, Sequence[Shard]] = {
            p: (stored(x), stored(by_path.pop(params.paths[p]))) for p, x in leaves.items()
        }
        successors = {}
        for group in bucketing.streamed(rank, rows, bounded=self.config.offload != Offload()):
            sums = map_many(operator.add, *({p: row[column] for p, row in group.items()} for column in (0, 1)))
            for p in group:
                successors[p] = with_shard_at(
                    rank, leaves[p], sums.pop(p).to(leaves[p].dtype).contiguous(), self.config.master_location
                )
        rank.read()
        return successors, new_state

    def _sharded_optimizer(self, rank: Rank, moment: Any) -> Transform:
        return sharded_optimizer(
            self.optimizer, rank, self.config, self.config.offload.optimizer, (self.config.seed, moment)
        )

    def _check_ranks_agree(self, rank: Rank, hyperparameters: Notes) -> None:
        """A checked barrier: if any rank has failed, or would update differently, none touches a donated state."""
        options = [f"{name}={value:.10g}" for name, value in hyperparameters]
        options += [f"clip_norm={self.config.clip_norm}", f"donate={self.config.donate}"]
        rank.checker.barrier(
            f"an update with {', '.join(options)}",
            hint="Give every process the same optimizer. A schedule must not depend on a process's own data.",
        )
        if self.config.donate:
            rank.checker.loss_on_failure = "The update had begun, so the donated state is lost. Load a checkpoint."


def rescaled(rank: Rank, grads: dict[int, Shard], scale: float, params: Flat, location: Location) -> dict[int, Sharded]:
    """`grads * scale` in the parameters' dtypes, using up `grads`. The product is taken in the wider dtype."""
    scaled = {}
    # Not in place, where a gradient that shares its memory would first be copied by a launch of its own.
    for group in bucketing.streamed(rank, {position: [grads.pop(position)] for position in list(grads)}, bounded=True):
        leaves = {position: params.leaves[position] for position in group}
        wide = [grad.to(torch.promote_types(grad.dtype, leaves[p].dtype)) for p, (grad,) in group.items()]
        for (p, leaf), product in zip(leaves.items(), torch_private.foreach("mul")(wide, scale), strict=True):
            scaled[p] = with_shard_at(rank, leaf, product.to(leaf.dtype), location)
    return scaled
