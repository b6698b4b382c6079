"""An optimizer from `from_torch` on sharded leaves: on the shards, a leaf at a time, or on the whole tree.

It starts with the cheapest form that its trial allowed. If a step shows that this form will not do, all ranks drop
what they have made, and take the next.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.comm import bucketing
from fzero.comm.owners import Job, run_once
from fzero.errors import UsageError
from fzero.optim.torch_optim.adapter import FromTorch, TorchState
from fzero.optim.torch_optim.instance import Member, Outcome
from fzero.optim.torch_optim.parts import PartOutcome, joined
from fzero.optim.torch_optim.reach import KNOWN_ELEMENTWISE, Reach
from fzero.optim.transform import working_alone
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import Rank
from fzero.runtime.signals import interruptible
from fzero.sharding.elementwise import call_on_shards
from fzero.sharding.layout import Layout, Shape, layout_of
from fzero.sharding.offload import Location, Shard, move_to
from fzero.sharding.sharded import Sharded, from_shard, layout_of_leaf, private_copy, shard_of, stored
from fzero.sharding.specs import P, axes_of
from fzero.training.bitwise.arithmetic import in_whole_vectors, needs_whole_vectors, without_padding
from fzero.training.config import Config
from fzero.training.update.opt_state import free_spec
from fzero.tree import Path, Tree


class _NotElementwise(Exception):
    """This step cannot run on shards."""


class _Made:
    """A shard that is not yet a leaf. Ranks form their buckets differently, and must make their leaves in one order."""

    def __init__(self, shard: Shard, layout: Layout) -> None:
        self.shard, self.layout = shard, layout

    def __repr__(self) -> str:
        return f"{self.shard.dtype}{self.layout.shape}"


class TorchUpdate:
    """`init` and `update` for one rank. The shards that they make are kept at `location`."""

    def __init__(self, part: FromTorch, rank: Rank, config: Config, location: Location, seed: Any) -> None:
        self._optimizer, self._builder = part.optimizer, part.optimizer.builder
        self._rank, self._config, self._location, self._seed = rank, config, location, seed
        self._is_trusted = any(self._builder.cls is cls for cls in KNOWN_ELEMENTWISE)

    def init(self, params: Tree) -> TorchState:
        def zeros(param: Sharded, like: Tensor) -> Sharded:
            layout = layout_of(tuple(like.shape), self._spec(tuple(like.shape), param), self._rank.grid)
            device = "meta" if stored(param).is_meta else self._rank.device
            shard = torch.zeros(layout.shard_shape(self._rank.index), dtype=like.dtype, device=device)
            return from_shard(self._rank, shard, layout, location=self._location)

        return self._optimizer.first_state(params, zeros)

    def update(self, updates: Tree, state: TorchState, params: Tree) -> tuple[Tree, TorchState]:
        members = self._optimizer.members(updates, state, params)
        outcome = None if members else Outcome([], [], state.shared)
        if outcome is None and self._optimizer.reach <= Reach.ELEMENT:
            outcome = self._on_shards(members, state)
        if outcome is None and self._optimizer.reach <= Reach.LEAF:
            outcome = self._leaf_by_leaf(members, state, trees.flatten(updates).names)
        if outcome is None:
            return self._on_one_rank(updates, state, params)
        return self._optimizer.result(updates, state, outcome)

    def _on_shards(self, members: Sequence[Member], state: TorchState) -> Outcome | None:
        rank = self._rank
        try:
            with working_alone(rank.device, self._seed, "shards"):
                outcome = joined(members, self._run_buckets(members, state))
        except _NotElementwise:
            outcome = None
        if not self._is_trusted:
            # The numbers in the state must be equal everywhere, and so must the shapes of its tensors.
            everyone = rank.checker.barrier("whether the optimizer ran on shards", digest(repr(outcome)))
            if len(set(everyone)) > 1:
                return None
        return trees.map_leaves(
            lambda x: from_shard(rank, x.shard, x.layout, location=self._location) if isinstance(x, _Made) else x,
            outcome,
        )

    def _run_buckets(self, members: Sequence[Member], state: TorchState) -> list[tuple[list[int], PartOutcome]]:
        """Run a few members at a time, which bounds the memory of the copies that the optimizer works on."""
        split = [_split_like_param(member) for member in members]
        split_ids = {id(leaf) for leaves in split for leaf in leaves}
        others = [x for x in _sharded_in((members, state.shared)) if id(x) not in split_ids]
        if any(axes_of(leaf.spec) for leaf in others):
            raise _NotElementwise
        copied = {id(leaf): shard_of(leaf) for leaf in others}

        parts = []
        rows: dict[int, Sequence[Shard]] = {index: list(map(stored, leaves)) for index, leaves in enumerate(split)}
        for bucket in bucketing.streamed(self._rank, rows, bounded=True):
            shards = {id(leaf): x for i, row in bucket.items() for leaf, x in zip(split[i], row, strict=True)}
            own = [members[index] for index in bucket]
            run = self._run_padded if needs_whole_vectors(self._rank, self._config) else self._run_bucket
            part = PartOutcome.of(run(own, state, shards, copied))
            parts.append((list(bucket), part._replace(outcome=self._kept(part.outcome, own))))
        return parts

    def _run_padded(
        self, members: list[Member], state: TorchState, shards: Mapping[int, Tensor], copied: Mapping[int, Tensor]
    ) -> Outcome:
        """`_run_bucket` on shards of whole vectors."""
        outcome = self._run_bucket(members, state, {key: in_whole_vectors(x) for key, x in shards.items()}, copied)
        for index, member in enumerate(members):
            unpad = functools.partial(without_padding, shape=shards[id(member.param)].shape)
            for made in (outcome.updates, outcome.states):
                made[index] = trees.map_leaves(unpad, made[index])
        return outcome

    def _run_bucket(
        self, members: list[Member], state: TorchState, shards: Mapping[int, Tensor], copied: Mapping[int, Tensor]
    ) -> Outcome:
        """By the id of each leaf, `shards` has this rank's shard, or `copied` the tensor that every rank has."""

        def run(*args: Any) -> Outcome:
            return interruptible(self._builder.run, *args, state.count)

        given = trees.flatten((members, state.shared))
        values = [shards.get(id(leaf), copied.get(id(leaf), leaf)) for leaf in given.leaves]
        if self._is_trusted:
            return run(*given.rebuild(values))
        layouts = {position: layout_of_leaf(x) for position, x in enumerate(given.leaves) if id(x) in shards}
        try:
            return call_on_shards(run, trees.Flat(values, given.structure), layouts, "", "")[0]
        except UsageError:
            raise _NotElementwise from None

    def _kept(self, outcome: Outcome, members: Sequence[Member]) -> Outcome:
        """`outcome`, with each tensor as a `_Made` at its location."""
        return Outcome(
            [self._keep(update, member.param) for update, member in zip(outcome.updates, members, strict=True)],
            [self._keep(new, member.param, member.state) for new, member in zip(outcome.states, members, strict=True)],
            self._keep(outcome.shared),
        )

    def _keep(self, tree: Tree, param: Sharded | None = None, old: Tree = None) -> Tree:
        rank, flat, before = self._rank, trees.flatten(tree), trees.flatten(old)
        old_leaves = dict(zip(before.paths, before.leaves, strict=True))

        def keep(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            # The old leaf comes first, since a shard with one element has the shape of a copied tensor.
            layouts = [layout_of_leaf(x) for x in (old_leaves.get(path), param) if isinstance(x, Sharded)]
            if leaf.numel() == 1:
                layouts.append(layout_of(tuple(leaf.shape), P(), rank.grid))
            for layout in layouts:
                if layout.shard_shape(rank.index) == leaf.shape:
                    return _Made(move_to(rank, private_copy(leaf.to(rank.device)), self._location), layout)
            raise _NotElementwise

        return flat.rebuild(map(keep, flat.paths, flat.leaves))

    def _leaf_by_leaf(self, members: Sequence[Member], state: TorchState, names: Sequence[str]) -> Outcome | None:
        def run(member: Member, shared: Any) -> PartOutcome:
            return PartOutcome.of(self._builder.run([member], shared, state.count))

        def job(member: Member, name: str) -> Job:
            return self._job(
                name, run, (member, state.shared), lambda path: None if "shared" in path[:2] else member.param
            )

        parts = run_once(self._rank, list(map(job, members, names)))
        return joined(members, [([index], part) for index, part in enumerate(parts)])

    def _on_one_rank(self, updates: Tree, state: TorchState, params: Tree) -> tuple[Tree, TorchState]:
        flat = trees.flatten(updates)
        like = dict(zip(flat.paths, flat.leaves, strict=True))

        def param_of(path: Path) -> Any:
            """The parameter that an update or a leaf's state belongs to."""
            if path[:2] == (1, "shared"):
                return None
            rest = path[1:] if path[0] == 0 else path[2:]
            return next(like[rest[:depth]] for depth in range(len(rest) + 1) if rest[:depth] in like)

        return run_once(self._rank, [self._job("tree", self._optimizer.update, (updates, state, params), param_of)])[0]

    def _job(self, name: str, fn: Callable[..., Tree], args: tuple[Tree, ...], param_of: Callable[[Path], Any]) -> Job:
        def work(full_tensors: tuple[Tree, ...]) -> Tree:
            with working_alone(self._rank.device, self._seed, name):
                return interruptible(fn, *full_tensors)

        return Job(args, work, lambda path, shape: self._spec(shape, param_of(path)), self._location)

    def _spec(self, shape: Shape, param: Sharded | None) -> P:
        return free_spec(shape, self._config, None if param is None else (tuple(param.shape), param.spec))


def _sharded_in(tree: Tree) -> list[Sharded]:
    return [leaf for leaf in trees.flatten(tree).leaves if isinstance(leaf, Sharded)]


def _split_like_param(member: Member) -> list[Sharded]:
    return [leaf for leaf in _sharded_in(member) if layout_of_leaf(leaf) == layout_of_leaf(member.param)]
