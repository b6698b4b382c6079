"""An optimizer's state after the set of leaves that train has changed."""

from collections.abc import Callable, Collection
from typing import Any

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.averaging import EmaState
from fzero.optim.transform import PerLeaf, Transform, with_parts
from fzero.optim.updates import AdamState
from fzero.records import OPEN_RECORDS
from fzero.tree import Flat, Path, Tree

InitPart = Callable[[Transform, Tree], Tree]

_FIX = "Keep the optimizer, or start anew with trainer.init(state.params)."


class _PartAndParams:
    """Stands where a part's state would be, to show where that is."""

    def __init__(self, part: Transform, params: Tree) -> None:
        self.part, self.params = part, params


def adopted_state(optimizer: Transform, init_part: InitPart, opt_state: Tree, params: Tree, step: int) -> Tree:
    """`opt_state` for `params`, which has None for what does not train. Leaves that it has no state for start fresh.

    `init_part(part, params)` makes a part's first state. `step` counts the updates so far.
    """
    places, states = _states_of_parts(optimizer, opt_state, params)
    if states is None:
        raise UsageError(f"state.opt_state belongs to another kind of optimizer. {_FIX}")
    return places.rebuild(
        _adopt_part(place.part, init_part, state, place.params, step)
        for place, state in zip(places.leaves, states, strict=True)
    )


def set_aside(
    optimizer: Transform, opt_state: Tree, params: Tree, resting: Collection[Path]
) -> tuple[Tree, Callable[[Tree], Tree]]:
    """`opt_state` without what it has for the leaves at `resting`, and a function that puts that into the next state.

    `params` has None for those leaves, and for any other that does not train.
    """
    places, states = _states_of_parts(optimizer, opt_state, params)
    if states is None:
        return opt_state, lambda state: state
    aside: dict[Path, Tree] = {}

    def without_resting(root: Path, place: _PartAndParams, state: Tree) -> Tree:
        leaves = trees.flatten(place.params, none_is_leaf=True)
        flat, followers = _split(state, leaves, place.part)
        nodes = dict(zip(flat.paths, flat.leaves, strict=True))
        for path, entries in followers.items():
            by_leaf = dict(zip(leaves.paths, entries, strict=True))
            aside.update({(*root, *path, *leaf): _after_a_rest(by_leaf[leaf]) for leaf in resting if leaf in by_leaf})
            nodes[path] = leaves.rebuild(None if leaf in resting else entry for leaf, entry in by_leaf.items())
        return flat.rebuild(nodes.values())

    def put_back(state: Tree) -> Tree:
        flat = trees.flatten(state, none_is_leaf=True)
        return flat.rebuild(aside.get(path, leaf) for path, leaf in zip(flat.paths, flat.leaves, strict=True))

    return places.rebuild(map(without_resting, places.paths, places.leaves, states)), put_back


def _states_of_parts(optimizer: Transform, opt_state: Tree, params: Tree) -> tuple[Flat, list[Any] | None]:
    """Where each part's state belongs, and what `opt_state` has there: None if it has another structure."""

    def locate(part: Transform) -> Transform:
        return Transform(lambda own_params: _PartAndParams(part, own_params), part.update)

    places = trees.flatten(with_parts(optimizer, locate).init(params))
    try:
        return places, places.structure.flatten_up_to(opt_state)
    except ValueError:
        return places, None


def _adopt_part(part: Transform, init_part: InitPart, state: Tree, params: Tree, step: int) -> Tree:
    leaves = trees.flatten(params, none_is_leaf=True)
    trains = [position for position, leaf in enumerate(leaves.leaves) if leaf is not None]
    records = trees.flatten(state, _has_starts)
    without_starts = records.rebuild(x._replace(starts=None) if _has_starts(x) else x for x in records.leaves)
    old, old_trees = _split(without_starts, leaves, part)
    lacking = {p: leaves.leaves[p] for p in trains if any(entries[p] is None for entries in old_trees.values())}
    _, fresh_trees = _split(init_part(part, leaves.only(lacking)), leaves, part)
    others = [path for path, x in zip(old.paths, old.leaves, strict=True) if getattr(x, "ndim", 0) > 0]
    refuse(
        "trainer.adopt can carry numbers, and trees with the structure of the parameters, but not these",
        trees.differences(fresh_trees, old_trees) + [trees.dotted(path) for path in others if path not in old_trees],
        _FIX,
    )

    merged = dict(zip(old.paths, old.leaves, strict=True))
    has_kept: dict[Path, dict[str, bool]] = {}  # by the record that holds a tree, and then by the name of a leaf
    for path, entries in old_trees.items():
        kept = {p: entries[p] for p in trains if entries[p] is not None}
        fresh = {p: _starting_at(step, fresh_trees[path][p]) for p in lacking if fresh_trees[path][p] is not None}
        merged[path] = leaves.only(fresh | kept)
        has_kept[path[:-1]] = {leaves.names[position]: position in kept for position in fresh | kept}

    def with_starts(record: Any, path: Path) -> Any:
        earlier = records.leaves[records.paths.index(path)].starts or {}
        starts = {name: earlier.get(name, 0) if kept else record.count for name, kept in has_kept[path].items()}
        return record._replace(starts={name: start for name, start in starts.items() if start} or None)

    new = trees.flatten(old.rebuild(merged.values()), _has_starts)
    return new.rebuild(with_starts(x, p) if _has_starts(x) else x for p, x in zip(new.paths, new.leaves, strict=True))


def _has_starts(node: Tree) -> bool:
    """Whether `node` is a state that records when each leaf began to train, as Adam's does."""
    return isinstance(node, AdamState | EmaState)


def _split(state: Tree, params: Flat, part: Transform) -> tuple[Flat, dict[Path, list[Tree]]]:
    """`state`, flattened down to the trees that follow the parameters; and by each one's path, its entries."""

    def follows_params(node: Tree) -> bool:
        if isinstance(part, PerLeaf):
            return node is state
        try:
            params.structure.flatten_up_to(node)
        except (ValueError, TypeError):
            return False
        return True

    flat = trees.flatten(state, lambda node: type(node) in OPEN_RECORDS or follows_params(node), none_is_leaf=True)
    nodes = zip(flat.paths, flat.leaves, strict=True)
    return flat, {path: params.structure.flatten_up_to(node) for path, node in nodes if follows_params(node)}


def _starting_at(step: int, fresh: Tree) -> Tree:
    """A leaf's first state. One that counts its own updates must still follow the schedule."""
    return fresh.starting_at(step) if hasattr(fresh, "starting_at") else fresh


def _after_a_rest(state: Tree) -> Tree:
    """A leaf's state after an update that left it out. One with its own count must still follow the schedule."""
    return state.after_a_rest() if hasattr(state, "after_a_rest") else state
