"""From an optimizer of tensors to one of sharded leaves. Each of its parts runs where it gives the unsharded result.

An elementwise part runs on every rank's shards. A per-leaf part runs on one rank for each leaf. Any other may relate
leaves to one another, so it runs on one rank for the whole tree.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.comm import bucketing
from fzero.comm.owners import Job, run_once
from fzero.errors import UsageError, is_out_of_memory, refuse
from fzero.optim import trial
from fzero.optim.torch_optim.adapter import FromTorch
from fzero.optim.transform import PerLeaf, Transform, Trusted, note, with_parts, working_alone
from fzero.runtime.rank import Rank
from fzero.runtime.signals import interruptible
from fzero.sharding.elementwise import call_on_shards
from fzero.sharding.layout import Layout, Shape, layout_of
from fzero.sharding.offload import Location, Shard, move_to
from fzero.sharding.sharded import Sharded, from_shard, layout_of_leaf, location_of, private_copy, shard_of, stored
from fzero.sharding.specs import P
from fzero.training.bitwise.arithmetic import in_whole_vectors, needs_whole_vectors, without_padding
from fzero.training.config import Config
from fzero.training.update.opt_state import free_spec, owners_by_probe
from fzero.training.update.torch_update import TorchUpdate
from fzero.tree import Flat, Path, Tree

Owners = Mapping[Path, int | None]  # which parameter each leaf is shaped like


def sharded_optimizer(optimizer: Transform, rank: Rank, config: Config, location: Location, seed: Any) -> Transform:
    """`optimizer` as a transform of `Sharded` leaves. The shards that it makes are kept at `location`."""

    def shard_part(part: Transform) -> Transform:
        sharded: TorchUpdate | _OnShards | _OnOwners
        if isinstance(part, FromTorch):
            sharded = TorchUpdate(part, rank, config, location, seed)
        elif part.elementwise:
            sharded = _OnShards(part, rank, config, location)
        else:
            sharded = _OnOwners(part, rank, config, location, seed)
        return Transform(sharded.init, sharded.update)

    return with_parts(optimizer, shard_part)


class _OnShards:
    """Runs an elementwise part of an optimizer on each rank's shards."""

    def __init__(self, part: Transform, rank: Rank, config: Config, location: Location) -> None:
        self._part, self._rank, self._location = part, rank, location
        self._pads = needs_whole_vectors(rank, config)

    def init(self, params: Tree) -> Tree:
        flat, owners = trees.flatten(params), owners_by_probe(self._part, params)
        layouts = {path: layout_of_leaf(flat.leaves[owner]) for path, owner in owners.items() if owner is not None}
        return self._in_buckets(
            self._part.init, (params,), _owners_of_argument(flat, 0), layouts, owners, lambda *_: None
        )

    def update(self, updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        args = updates, state, params
        owners: dict[Path, int | None] = {}
        if self._is_offloaded(trees.flatten(args)):
            flat = trees.flatten(updates)
            state_owners = {(1, *path): owner for path, owner in owners_by_probe(self._part, updates).items()}
            owners = _owners_of_argument(flat, 0) | state_owners | _owners_of_argument(flat, 2)

        def check(returned: Any, shapes: Mapping[Path, Shape]) -> None:
            _require_updates(returned, {path[1:]: shape for path, shape in shapes.items() if path[0] == 0})
            refuse(
                "The optimizer's update changed the structure of its state",
                trees.differences(trees.flatten(state).paths, trees.flatten(returned[1]).paths),
                "Make every leaf in init.",
            )

        return tuple(self._in_buckets(self._part.update, args, owners, _layouts_by_path(args[:2]), owners, check))

    def _is_offloaded(self, args: Flat) -> bool:
        return self._location is not None or any(map(location_of, args.leaves))

    def _in_buckets(
        self,
        fn: Any,
        args: tuple[Tree, ...],
        owners: Owners,
        made_layouts: Mapping[Path, Layout],
        made_owners: Owners,
        check: Callable[[Any, Mapping[Path, Shape]], None],
    ) -> Tree:
        """Run `fn(*args)` on shards. With offload it runs once for each bucket, and the other shards are empty.

        `owners` says which parameter each leaf of `args` belongs to, and `made_owners` each leaf of the result.
        """
        rank, given = self._rank, trees.flatten(args)
        sharded = {position: leaf for position, leaf in enumerate(given.leaves) if isinstance(leaf, Sharded)}
        members: dict[int | None, list[int]] = {}
        for position in sharded:
            members.setdefault(owners.get(given.paths[position]), []).append(position)
        always = {position: shard_of(sharded[position]) for position in members.pop(None, [])}
        rows: dict[Any, Sequence[Shard]] = {owner: [stored(sharded[p]) for p in own] for owner, own in members.items()}
        made: dict[int, Any] = {}
        problems: list[str] = []
        buckets = bucketing.streamed(rank, rows, bounded=self._is_offloaded(given)) if rows else [{}]
        for bucket in buckets:
            shards = always | {p: x for owner, row in bucket.items() for p, x in zip(members[owner], row, strict=True)}
            shards |= {p: _empty_shard(stored(leaf)) for p, leaf in sharded.items() if p not in shards}
            waiting = {path for path, owner in made_owners.items() if owner is not None and owner not in bucket}
            shapes = {path: layout.shard_shape(rank.index) for path, layout in made_layouts.items()}
            shapes |= {path: (0, *shapes[path][1:]) for path in waiting & shapes.keys()}
            with _explaining_empty_shards(len(bucket) < len(members) and not isinstance(self._part, Trusted)):
                if self._pads:
                    padded = trees.flatten(self._call(fn, given, {p: in_whole_vectors(x) for p, x in shards.items()}))
                    returned = padded.rebuild(map(without_padding, padded.leaves, map(shapes.get, padded.paths)))
                else:
                    returned = self._call(fn, given, shards)
                check(returned, shapes)
            flat = trees.flatten(returned)
            for position, (path, leaf) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
                if isinstance(leaf, Tensor) and leaf.shape != shapes.get(path, ()):
                    problems.append(flat.names[position])
                elif position not in made and path not in waiting:
                    made[position] = self._offloaded(leaf) if isinstance(leaf, Tensor) else leaf
            refuse(
                "The optimizer is declared elementwise, but these leaves of its state changed shape",
                problems,
                "Keep their shapes, or leave out elementwise=True.",
            )
        # Only now: ranks form their buckets differently, and must make their leaves in one order.
        scalar = layout_of((), P(), rank.grid)
        return flat.rebuild(
            from_shard(rank, made[p], made_layouts.get(path, scalar), location=self._location)
            if isinstance(made[p], Shard)
            else made[p]
            for p, path in enumerate(flat.paths)
        )

    def _call(self, fn: Any, args: Flat, shards: Mapping[int, Tensor]) -> Tree:
        if isinstance(self._part, Trusted):
            return interruptible(fn, *args.rebuild(shards.get(p, leaf) for p, leaf in enumerate(args.leaves)))
        # The user's function gets copies, in case it writes to them.
        given = Flat([private_copy(shards[p]) if p in shards else x for p, x in enumerate(args.leaves)], args.structure)
        layouts = {position: layout_of_leaf(args.leaves[position]) for position in shards}
        fix = "Leave out elementwise=True, or write it with fz.optim.per_leaf."
        subject = "The optimizer is declared elementwise, but"
        result, operations = call_on_shards(functools.partial(interruptible, fn), given, layouts, subject, fix)
        note(checksum_of_operations=operations % 10**9)
        return result

    def _offloaded(self, shard: Tensor) -> Shard:
        return move_to(
            self._rank, private_copy(shard if shard.is_meta else shard.to(self._rank.device)), self._location
        )


@contextlib.contextmanager
def _explaining_empty_shards(some_wait: bool) -> Iterator[None]:
    """Add a hint to an error that may come from the empty shards of parameters outside the current bucket."""
    try:
        yield
    except (RuntimeError, UsageError) as error:
        if not some_wait or is_out_of_memory(error):
            raise
        raise UsageError(
            f"{error}\nWith offload, an elementwise optimizer gets a few leaves at a time, and the others are empty. "
            "If it combines different parameters, leave out elementwise=True."
        ) from error


def _owners_of_argument(flat: Flat, argument: int) -> dict[Path, int | None]:
    """Each leaf's owner, for one argument. A 0-dim leaf cannot be empty, so like a scalar of the state it has none."""
    return {(argument, *path): p if flat.leaves[p].ndim else None for p, path in enumerate(flat.paths)}


def _empty_shard(shard: Shard) -> Tensor:
    return torch.empty(0, *shard.shape[1:], dtype=shard.dtype, device=shard.device)


class _OnOwners:
    """Runs a part of an optimizer that is not elementwise on full tensors, each on one rank."""

    def __init__(self, part: Transform, rank: Rank, config: Config, location: Location, seed: Any) -> None:
        self._part, self._rank, self._config, self._location, self._seed = part, rank, config, location, seed

    def init(self, params: Tree) -> Tree:
        part, flat = self._part, trees.flatten(params)
        if not isinstance(part, PerLeaf):
            return run_once(self._rank, [self._job("init", part.init, (params,), {})])[0]
        pairs = zip(flat.names, flat.leaves, strict=True)
        return flat.rebuild(
            run_once(self._rank, [self._job(name, part.init_leaf, (leaf,), {}) for name, leaf in pairs])
        )

    def update(self, updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        part, flat = self._part, trees.flatten(updates)
        if not isinstance(part, PerLeaf):
            self._compare_by_trial(part.update, [(updates, state, params)])
            return run_once(self._rank, [self._update_job("update", part.update, updates, state, params)])[0]
        rows = list(zip(flat.names, flat.leaves, *part.per_leaf_of(flat, state, params), strict=True))
        if part.note_hyperparameters is None:
            self._compare_by_trial(part.update_leaf, list({row[1].ndim: row[1:] for row in rows}.values()))
        elif rows:
            part.note_hyperparameters(rows[0][2])
        results = run_once(self._rank, [self._update_job(name, part.update_leaf, *row) for name, *row in rows])
        return flat.rebuild(update for update, _ in results), flat.rebuild(state for _, state in results)

    def _compare_by_trial(self, update: Any, calls: list[tuple[Tree, ...]]) -> None:
        """Check that all processes would update alike. One rank alone updates a leaf, so nothing else would show it."""
        if self._rank.mesh.process_count > 1 and trial.is_due(self._seed[1]):
            with working_alone(self._rank.device, self._seed, "a trial"):
                operations = trial.operations_of(update, calls)
            trial.require_same(self._rank, operations)

    def _update_job(self, name: str, update: Any, *args: Tree) -> Job:
        layouts = _layouts_by_path(args[0])

        def checked(*full_tensors: Tree) -> tuple[Tree, Tree]:
            returned = update(*full_tensors)
            _require_updates(returned, {path: layout.shape for path, layout in layouts.items()})
            return returned[0], returned[1]

        return self._job(name, checked, args, {(0, *path): layout.spec for path, layout in layouts.items()})

    def _job(self, name: str, fn: Any, args: tuple[Tree, ...], specs: Mapping[Path, P]) -> Job:
        def work(full_tensors: tuple[Tree, ...]) -> Tree:
            with working_alone(self._rank.device, self._seed, name):
                return interruptible(fn, *full_tensors)

        return Job(args, work, lambda path, shape: specs.get(path, free_spec(shape, self._config)), self._location)


def _layouts_by_path(tree: Tree) -> dict[Path, Layout]:
    flat = trees.flatten(tree)
    return {path: layout_of_leaf(x) for path, x in zip(flat.paths, flat.leaves, strict=True) if isinstance(x, Sharded)}


def _require_updates(returned: Any, shapes: Mapping[Path, Shape]) -> None:
    if not (type(returned) in (tuple, list) and len(returned) == 2):
        raise UsageError(f"The optimizer's update must return (updates, opt_state), not {type(returned).__name__}.")
    flat = trees.flatten(returned[0])
    given = dict(zip(flat.paths, flat.leaves, strict=True))
    problems = trees.differences(shapes, given) or [
        f"{trees.dotted(path)}: not a tensor shaped like its gradient"
        for path, shape in shapes.items()
        if not isinstance(given[path], torch.Tensor) or given[path].shape != shape
    ]
    refuse("The optimizer's updates do not match its gradients", problems, "Return one update for each gradient.")
