"""From an optimizer of tensors to one of sharded leaves. Each of its parts runs where it gives the unsharded result.

An elementwise part runs on every rank's blocks. A per-leaf part runs on one rank for each leaf. Any other may relate
leaves to one another, so it runs on one rank for the whole tree.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.transform import PerLeaf, Transform, Trusted, note, noting, with_parts
from fzero.ranks.agreement import digest
from fzero.ranks.interrupts import interruptible
from fzero.ranks.rank import Rank
from fzero.spmd.elementwise import call_on_blocks
from fzero.spmd.layout import Layout, Shape, layout_of
from fzero.spmd.owners import Job, run_once
from fzero.spmd.sharded import Sharded, block_of, from_block, layout_of_leaf, private_copy
from fzero.spmd.specs import P
from fzero.training.opt_state import owners_by_probe
from fzero.training.placing import default_spec
from fzero.training.randomness import keeping_rng, seed_rng
from fzero.training.stages import Stage
from fzero.tree import Path, Tree


def lift(optimizer: Transform, rank: Rank, stage: Stage, seed: Any) -> Transform:
    def lift_part(part: Transform) -> Transform:
        lifted = _OnBlocks(part, rank) if part.elementwise else _OnOwners(part, rank, stage, seed)
        return Transform(lifted.init, lifted.update)

    return with_parts(optimizer, lift_part)


class _OnBlocks:
    def __init__(self, part: Transform, rank: Rank) -> None:
        self._part, self._rank = part, rank

    def init(self, params: Tree) -> Tree:
        leaves = trees.flatten(params).leaves
        owners = owners_by_probe(self._part, params)
        layouts = {path: layout_of_leaf(leaves[owner]) for path, owner in owners.items() if owner is not None}
        return self._sharded(self._call(self._part.init, params), layouts)

    def update(self, updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        layouts = _layouts_by_path((updates, state))
        returned = self._call(self._part.update, updates, state, params)
        _require_updates(returned, {p[1:]: x.block_shape(self._rank.index) for p, x in layouts.items() if p[0] == 0})
        refuse(
            "The optimizer's update changed the structure of its state",
            trees.differences(trees.flatten(state).paths, trees.flatten(returned[1]).paths),
            "Make every leaf in init.",
        )
        return self._sharded(tuple(returned), layouts)

    def _call(self, fn: Any, *args: Tree) -> Tree:
        flat, trusted = trees.flatten(args), isinstance(self._part, Trusted)
        sharded = {position: leaf for position, leaf in enumerate(flat.leaves) if isinstance(leaf, Sharded)}
        # The user's function gets copies, in case it writes to them.
        blocks = {p: block_of(leaf) if trusted else private_copy(block_of(leaf)) for p, leaf in sharded.items()}
        given = trees.Flat([blocks.get(p, leaf) for p, leaf in enumerate(flat.leaves)], flat.structure)
        if trusted:
            return interruptible(fn, *given.rebuild(given.leaves))
        layouts = {position: layout_of_leaf(leaf) for position, leaf in sharded.items()}
        fix = "Leave out elementwise=True, or write it with fz.optim.per_leaf."
        subject = "The optimizer is declared elementwise, but"
        result, operations = call_on_blocks(functools.partial(interruptible, fn), given, layouts, subject, fix)
        note(checksum_of_operations=operations % 10**9)
        return result

    def _sharded(self, tree: Tree, layouts: Mapping[Path, Layout]) -> Tree:
        rank, flat = self._rank, trees.flatten(tree)
        leaves, problems = list(flat.leaves), []
        for position, (path, leaf) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
            if isinstance(leaf, Tensor):
                layout = layouts.get(path) or layout_of((), P(), rank.grid)
                problems += [flat.names[position]] if leaf.shape != layout.block_shape(rank.index) else []
                leaves[position] = from_block(
                    rank, private_copy(leaf if leaf.is_meta else leaf.to(rank.device)), layout
                )
        refuse(
            "The optimizer is declared elementwise, but these leaves of its state changed shape",
            problems,
            "Keep their shapes, or leave out elementwise=True.",
        )
        return flat.rebuild(leaves)


class _OnOwners:
    def __init__(self, part: Transform, rank: Rank, stage: Stage, seed: Any) -> None:
        self._part, self._rank, self._stage, self._seed = part, rank, stage, seed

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
            return run_once(self._rank, [self._update_job("update", part.update, updates, state, params)])[0]
        rows = zip(flat.names, flat.leaves, *part.per_leaf_of(flat, state, params), strict=True)
        results = run_once(self._rank, [self._update_job(name, part.update_leaf, *row) for name, *row in rows])
        return flat.rebuild(update for update, _ in results), flat.rebuild(state for _, state in results)

    def _update_job(self, name: str, update: Any, *args: Tree) -> Job:
        layouts = _layouts_by_path(args[0])

        def checked(*wholes: Tree) -> tuple[Tree, Tree]:
            _require_updates(returned := update(*wholes), {path: layout.shape for path, layout in layouts.items()})
            return returned[0], returned[1]

        return self._job(name, checked, args, {(0, *path): layout.spec for path, layout in layouts.items()})

    def _job(self, name: str, fn: Any, args: tuple[Tree, ...], specs: Mapping[Path, P]) -> Job:
        def work(wholes: tuple[Tree, ...]) -> Tree:
            with self._alone(name):
                return interruptible(fn, *wholes)

        return Job(args, work, lambda path, shape: specs.get(path, default_spec(len(shape), self._stage)))

    @contextlib.contextmanager
    def _alone(self, name: str) -> Iterator[None]:
        """Random numbers do not depend on which rank does the work, and it has nobody to compare notes with."""
        with keeping_rng(self._rank.device), noting():
            seed_rng(self._rank.device, digest((self._seed, name)))
            yield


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
