"""optax's loop on sharded trees: an optimizer's `init` and `update`, and `apply_updates`, each a call on the mesh."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from fzero import rules
from fzero import tree as trees
from fzero.comm import bucketing
from fzero.comm.equality import checksum
from fzero.comm.placement import place
from fzero.errors import UsageError, refuse
from fzero.optim.adoption import set_aside
from fzero.optim.many import map_many
from fzero.optim.transform import ON_A_MESH, Transform, noting
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import Mesh, run
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Shard
from fzero.sharding.sharded import (
    Sharded,
    distinct,
    identity,
    location_of,
    mesh_of,
    require_usable,
    shard_of,
    stored,
    with_shard,
)
from fzero.sharding.specs import P, axes_of, is_array
from fzero.training.axes import BATCH_AXES, STATE_AXIS
from fzero.training.config import Config, config_from
from fzero.training.params.placing import place_like, refuse_complex, unfrozen_positions
from fzero.training.update.opt_state import expected_state, state_specs
from fzero.training.update.sharded_update import sharded_optimizer
from fzero.tree import Flat, Path, Tree

_SAME_OPTIMIZER = "Give every process the same optimizer. A schedule must not depend on a process's own data."


def init(optimizer: Transform, params: Tree) -> Tree:
    """The first state, as `trainer.init` makes it."""
    name = "optimizer.init"
    mesh, flat = _on_their_mesh(params, name)
    trainable, _ = unfrozen_positions(flat, ())
    trained = flat.only({position: flat.leaves[position] for position in trainable})
    return run(mesh, name, _init, optimizer, _config_for(flat), trained)


def _init(rank: Rank, optimizer: Transform, config: Config, params: Tree) -> Tree:
    flat = trees.flatten(params)
    require_usable(rank, flat, "params", abstract=True)
    rank.checker.barrier(f"optimizer.init on {identity(flat)}")
    with torch.no_grad():
        return sharded_optimizer(optimizer, rank, config, None, (config.seed, "init")).init(params)


def update(optimizer: Transform, grads: Tree, opt_state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
    """The updates, which are shaped like the gradients, and the next state.

    A leaf whose gradient is None gets no update, and keeps any state that it has.
    """
    name = "optimizer.update"
    has_params = params is not None
    mesh, flat = _on_their_mesh(params if has_params else grads, name, "params" if has_params else "grads")
    resting = _paths_of_none(grads)
    trainable, complex_leaves = unfrozen_positions(flat, ())
    refuse_complex(flat, _with_a_value(flat, complex_leaves, resting), "give None as its gradient")
    live = _with_a_value(flat, trainable, resting)
    placed = place_like(flat, live, grads, mesh, name=name, complaint="grads do not match params")
    trained = flat.only({position: flat.leaves[position] for position in live})

    state, put_back = opt_state, lambda state: state
    if len(live) < len(trainable) or (resting and not has_params):
        state, put_back = set_aside(optimizer, opt_state, trees.map_leaves(rules.outline, trained), resting)
    config = _config_for(flat)
    state = _placed_state(optimizer, state, flat, live, mesh, config)
    updates, state = run(mesh, name, _update, optimizer, config, placed, state, trained, has_params)
    by_position = dict(zip(live, updates, strict=True))
    return flat.rebuild(map(by_position.get, flat.first_places)), put_back(state)


def _placed_state(
    optimizer: Transform, opt_state: Tree, params: Flat, live: list[int], mesh: Mesh, config: Config
) -> Tree:
    """Check a state, and move whatever is not laid out as the parameters are."""
    flat, expected = trees.flatten(opt_state), expected_state(optimizer, params, live)
    try:
        specs = state_specs(flat, expected, params, {p: leaf.spec for p, leaf in distinct(params).items()}, config)
    except UsageError as error:  # whose first and last lines speak of a trainer
        problems = [line.strip() for line in str(error).splitlines()[1:-1]]
        refuse(
            "opt_state does not belong to this optimizer and these gradients",
            problems,
            "Call update(grads, opt_state, params) with the state from this optimizer's init(params).",
        )
        raise
    return place(flat, specs, mesh, "optimizer.update")


class _Updates:
    """How many updates a rank has made outside a step."""

    count = 0


def _update(
    rank: Rank,
    optimizer: Transform,
    config: Config,
    grads: list[Sharded],
    opt_state: Tree,
    trained: Tree,
    has_params: bool,
) -> tuple[list[Sharded], Tree]:
    """The update of each leaf of `trained`, and the next state."""
    params, state = trees.flatten(trained), trees.flatten(opt_state)
    everything = trees.flatten({"grads": params.rebuild(grads), "opt_state": opt_state, "params": trained})
    require_usable(rank, everything, "The tree given to optimizer.update")
    numbers = digest([checksum(leaf) for leaf in state.leaves if not isinstance(leaf, Sharded)])
    rank.checker.barrier(f"optimizer.update of {identity(everything)}, with counts #{numbers:x}", hint=_SAME_OPTIMIZER)

    # Random numbers are seeded by the step. A state without a count must still get new ones each time.
    so_far = rank.lasting_state(_Updates)
    counts = (x for path, x in zip(state.paths, state.leaves, strict=True) if path[-1:] == ("count",))
    step = next((count for count in counts if type(count) is int), so_far.count)
    so_far.count += 1

    location = next(filter(None, map(location_of, state.leaves)), None)
    sharded = sharded_optimizer(optimizer, rank, config, location, (config.seed, step))
    with torch.no_grad(), noting() as used, _explaining_no_params(has_params):
        cast = [
            grad if grad.dtype == leaf.dtype else with_shard(rank, grad, shard_of(grad).to(leaf.dtype))
            for grad, leaf in zip(grads, params.leaves, strict=True)
        ]
        own_state = state.rebuild(state.leaves)  # the optimizer may change its containers
        updates, new_state = sharded.update(params.rebuild(cast), own_state, trained if has_params else None)
    settings = ", ".join(f"{name}={value:.10g}" for name, value in used)
    rank.checker.barrier(f"an update with {settings or 'no settings'}", hint=_SAME_OPTIMIZER)
    flat = trees.flatten(updates)
    by_path = dict(zip(flat.paths, flat.leaves, strict=True))
    return [by_path[path] for path in params.paths], new_state


@contextmanager
def _explaining_no_params(has_params: bool) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, ValueError) as error:
        if not has_params:
            error.add_note("If this optimizer needs the parameters, call update(grads, opt_state, params).")
        raise


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`. Each sum has its parameter's dtype, layout, marks and ties."""
    name = "fz.optim.apply_updates"
    mesh, flat = _on_their_mesh(params, name)
    live = _with_a_value(flat, distinct(flat), _paths_of_none(updates))
    placed = place_like(flat, live, updates, mesh, name=name, complaint="updates do not match params")
    pairs = [(flat.leaves[position], each) for position, each in zip(live, placed, strict=True)]
    sums = run(mesh, name, _add, pairs, [flat.names[position] for position in live])
    return flat.replacing(dict(zip(live, sums, strict=True)))


def _add(rank: Rank, pairs: list[tuple[Sharded, Sharded]], names: list[str]) -> list[Sharded]:
    flat = trees.listed([(name,) for name in names for _ in range(2)], [leaf for pair in pairs for leaf in pair])
    require_usable(rank, flat, "The tree given to fz.optim.apply_updates")
    rank.checker.barrier(f"fz.optim.apply_updates on {identity(flat)}")
    rows: dict[int, Sequence[Shard]] = {index: list(map(stored, pair)) for index, pair in enumerate(pairs)}
    successors = []
    for group in bucketing.streamed(rank, rows, bounded=True):
        sums = map_many(operator.add, *({index: row[column] for index, row in group.items()} for column in (0, 1)))
        for index in group:
            param = pairs[index][0]
            successors.append(with_shard(rank, param, sums.pop(index).to(param.dtype).contiguous()))
    return successors


def _on_their_mesh(tree: Tree, name: str, argument: str = "params") -> tuple[Mesh, Flat]:
    """The mesh of the sharded leaves, and the tree with any plain ones copied to it."""
    flat = trees.flatten(tree)
    mesh = mesh_of(flat.leaves)
    if mesh is None:
        raise UsageError(f"{name} got sharded trees, but its {argument} are plain. Place them with fz.shard.")
    specs = {p: x.spec if isinstance(x, Sharded) else P() for p, x in enumerate(flat.leaves) if is_array(x)}
    return mesh, trees.flatten(place(flat, specs, mesh, name))


def _paths_of_none(tree: Tree) -> set[Path]:
    flat = trees.flatten(tree, none_is_leaf=True)
    return {path for path, leaf in zip(flat.paths, flat.leaves, strict=True) if leaf is None}


def _with_a_value(params: Flat, positions: Iterable[int], resting: set[Path]) -> list[int]:
    """Those of `positions` whose leaf has a place that is not among `resting`."""
    wanted = {first for first, path in zip(params.first_places, params.paths, strict=True) if path not in resting}
    return [position for position in positions if position in wanted]


def _config_for(params: Flat) -> Config:
    """The options of a trainer that lays its parameters out like this. They place a state that has other shapes."""
    axes = {axis for leaf in distinct(params).values() for axis in axes_of(leaf.spec)}
    return config_from(stage=3 if STATE_AXIS in axes else 0, hpz=axes.issuperset(BATCH_AXES))


ON_A_MESH.update(init=init, update=update, apply_updates=apply_updates)
