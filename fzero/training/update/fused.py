"""The update of a fused optimizer, which overwrites donated shards, and copies of any others."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fzero.kernels.copies as copies
from fzero.comm import bucketing
from fzero.optim.transform import Fused
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Shard
from fzero.sharding.sharded import Sharded, location_of, mark_donated, stored, with_shard_at
from fzero.training.bitwise.arithmetic import needs_whole_vectors, overwrite_in_whole_vectors
from fzero.training.config import Config
from fzero.training.offload import Offload
from fzero.training.update import donation
from fzero.tree import Flat, Tree


class FusedUpdate:
    """One update. Making it does all that may fail, and changes nothing; `run` then overwrites the shards.

    A row is one parameter's gradient, its weight, and then its moments.
    """

    def __init__(
        self,
        rank: Rank,
        optimizer: Fused,
        config: Config,
        *,
        params: Flat,
        opt_state: Flat,
        grads: dict[int, Shard],
        scale: float,
    ) -> None:
        """This uses up `grads`."""
        self._rank, self._config, self._opt_state = rank, config, opt_state
        self._positions = list(grads)
        # With its position in the place of each leaf, the state shows which leaves belong to which parameter.
        numbered = opt_state.rebuild([p if isinstance(x, Sharded) else x for p, x in enumerate(opt_state.leaves)])
        trained = params.only({position: params.leaves[position] for position in grads})
        self._next_state, self._slots, self._overwrite = optimizer.in_place(trained, numbered, scale)

        self._leaves: list[list[Sharded]] = [
            [params.leaves[position], *map(opt_state.leaves.__getitem__, slots)]
            for position, slots in zip(self._positions, self._slots, strict=True)
        ]
        self._rows: dict[int, Sequence[Shard]] = {
            row: [grads.pop(position), *map(stored, self._leaves[row])] for row, position in enumerate(self._positions)
        }
        self._to_copy = self._columns_to_copy()
        if config.donate:
            donation.make_room(rank, self._rows, self._to_copy, config)

    def _columns_to_copy(self) -> dict[int, list[int]]:
        """By row, the shards that must not be overwritten. Loading an offloaded one makes a copy anyway."""
        uses = Counter(map(id, itertools.chain(*self._leaves)))
        # The user may have put one leaf in two places, such as both moments.
        if self._config.donate and max(uses.values(), default=1) == 1:
            return {}

        def needs_copy(leaf: Sharded) -> bool:
            return location_of(leaf) is None and (not self._config.donate or uses[id(leaf)] > 1)

        return {
            row: [column for column, leaf in enumerate(leaves, 1) if needs_copy(leaf)]
            for row, leaves in enumerate(self._leaves)
        }

    def run(self) -> tuple[dict[int, Sharded], Tree]:
        """The new parameters by position, and the optimizer's new state."""
        rank, offload = self._rank, self._config.offload
        if self._config.donate:
            for leaf in itertools.chain(*self._leaves):
                mark_donated(leaf)  # now, so that on a disk each new shard can take an old one's place

        new_params = {}
        new_state: list[Any] = self._opt_state.structure.flatten_up_to(self._next_state)
        for rows in bucketing.streamed(rank, self._rows, bounded=offload != Offload()):
            _replace_with_copies([(rows[row], column) for row in rows for column in self._to_copy.get(row, ())])
            if needs_whole_vectors(rank, self._config):
                overwrite_in_whole_vectors(self._overwrite, rows)
            else:
                self._overwrite(rows)
            for row, (_, weight, *moments) in rows.items():
                old_weight, *old_moments = self._leaves[row]
                new_params[self._positions[row]] = with_shard_at(rank, old_weight, weight, self._config.master_location)
                for slot, old, moment in zip(self._slots[row], old_moments, moments, strict=True):
                    new_state[slot] = with_shard_at(rank, old, moment, offload.optimizer)
        return new_params, self._opt_state.rebuild(new_state)


def _replace_with_copies(places: Sequence[tuple[list[Tensor], int]]) -> None:
    """Put a copy in the place of each `row[column]`."""
    sources = [row[column] for row, column in places]
    for row, column in places:
        row[column] = torch.empty_like(row[column])
    copies.copy([row[column] for row, column in places], sources)
