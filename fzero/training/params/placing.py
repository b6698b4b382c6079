"""Which leaves train, and where the leaves of a state belong."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fzero import rules, torch_private
from fzero import tree as trees
from fzero.comm.placement import place
from fzero.errors import refuse
from fzero.runtime.grid import Grid
from fzero.runtime.mesh import Mesh
from fzero.sharding.offload import Location
from fzero.sharding.sharded import Sharded, are_same, describe, mark_of
from fzero.sharding.specs import P, axes_by_dim, axes_of, is_array, keeping, spec_of, specs_for
from fzero.training.axes import BATCH_AXES, STATE_AXIS
from fzero.training.config import Config
from fzero.tree import Flat, Tree


def trainable_positions(params: Flat, frozen_rule: rules.Rule) -> list[int]:
    """The position of each leaf that trains. A complex one that is not frozen is refused."""
    floats, complex_leaves = unfrozen_positions(params, frozen_rule)
    refuse_complex(params, complex_leaves, "choose it with frozen= if it is a constant")
    return floats


def unfrozen_positions(params: Flat, frozen_rule: rules.Rule) -> tuple[list[int], list[int]]:
    """Those of the float and of the complex leaves. A tied leaf counts at its first, and any path may freeze it."""
    arrays = [position for position, leaf in enumerate(params.leaves) if is_array(leaf)]
    rules.require_matches("frozen", frozen_rule, params.names)
    matched = rules.select(frozen_rule, params.names, params.leaves, lambda leaf: mark_of(leaf).trains)
    frozen = {params.first_places[position] for position in matched}
    free = {
        position: params.leaves[position]
        for position in arrays
        if params.first_places[position] == position
        and position not in frozen
        and mark_of(params.leaves[position]).trains
    }
    floats = [position for position, leaf in free.items() if leaf.dtype.is_floating_point]
    return floats, [position for position, leaf in free.items() if leaf.dtype.is_complex]


def refuse_complex(params: Flat, positions: list[int], other_fix: str) -> None:
    refuse(
        "Complex parameters cannot be trained",
        [params.names[position] for position in positions],
        f"Store each as torch.view_as_real(p), or {other_fix}.",
    )


def refuse_hooks(leaves: Mapping[str, Any]) -> None:
    refuse(
        "These parameters have gradient hooks, which their sharded copies would not",
        [name for name, leaf in leaves.items() if isinstance(leaf, Tensor) and torch_private.has_hooks(leaf)],
        "Register each hook inside the loss_fn, or edit the result of trainer.gradients.",
    )


def refuse_half_ties(leaves: Mapping[str, Any]) -> None:
    """Refuse different tensors that share memory: they train as one in torch, and would silently part here."""
    owners: dict[Any, str] = {}
    problems = []
    for name, leaf in leaves.items():
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel() and not leaf.is_meta:
            first = owners.setdefault((leaf.untyped_storage(), leaf.storage_offset()), name)
            if first != name:
                problems.append(f"{name} and {first}")
    refuse(
        "These parameters are different tensors that share memory, as in a tied model's state_dict()",
        problems,
        "To tie them, put the same tensor in both places, as fz.functional does. To train them apart, .clone() one.",
    )


def default_spec(ndim: int, config: Config) -> P:
    """Shard dimension 0 along the state's axes. A scalar, and every leaf at stage 0, is copied to all ranks."""
    return P(config.state_axes) if ndim and config.stage >= 1 else P()


def param_specs(params: Flat, specs: Tree, config: Config, grid: Grid) -> dict[int, P]:
    """The spec of each array in `params`.

    Without `specs`, a leaf that is already split stays as it is, and any other gets the default.
    """
    if specs is not None:
        chosen = specs_for(params, specs, grid, "specs")
    else:
        chosen = {
            position: leaf.spec if isinstance(leaf, Sharded) and axes_of(leaf.spec) else default_spec(leaf.ndim, config)
            for position, leaf in enumerate(params.leaves)
            if is_array(leaf)
        }
    chosen = {position: _widened(spec, config) for position, spec in chosen.items()}
    require_gatherable(params, chosen, grid)
    if config.stage >= 1:
        return chosen
    other_axes = set(grid.names) - set(BATCH_AXES)
    return {position: keeping(spec, other_axes) for position, spec in chosen.items()}


def _widened(spec: P, config: Config) -> P:
    """`spec` with all the state's axes in the place of `data`, unless it names another of them."""
    if len(config.state_axes) == 1 or set(config.state_axes) & set(axes_of(spec)) != {STATE_AXIS}:
        return spec
    wider = {STATE_AXIS: config.state_axes}
    return spec_of([sum((wider.get(axis, (axis,)) for axis in axes), ()) for axes in axes_by_dim(spec, len(spec))])


def require_gatherable(flat: Flat, specs: Mapping[int, P], grid: Grid) -> None:
    """Refuse specs whose shards along the batch axes do not join into the shard along the user's axis.

    That can happen only where one dimension is split by both kinds of axis.
    """
    problems = []
    for position, spec in specs.items():
        shape = flat.leaves[position].shape
        for length, axes in zip(shape, axes_by_dim(spec, len(shape)), strict=True):
            is_batch_axis = [axis in BATCH_AXES for axis in axes]
            if len(set(is_batch_axis)) > 1 and (is_batch_axis != sorted(is_batch_axis) or length % grid.size(axes)):
                problems.append(f"{flat.names[position]}: {spec} on shape {tuple(shape)}")
    refuse(
        "These specs split one dimension along both your own axis and a batch axis, in a way that cannot be gathered",
        problems,
        'Name your axis first and make the length a multiple of the ranks, or use two dimensions: P("model", "data").',
    )


def place_like(
    params: Flat, trainable: list[int], tree: Tree, mesh: Mesh, *, name: str, complaint: str, location: Location = None
) -> list[Sharded]:
    """The leaves of `tree`, such as gradients, that belong to the trainable `params`, placed as those are."""
    given = trees.flatten(tree)
    by_path, known = dict(zip(given.paths, given.leaves, strict=True)), set(params.paths)
    problems = [f"{trees.dotted(path)}: unexpected" for path in by_path if path not in known]
    for position in trainable:
        leaf, shape = by_path.get(params.paths[position]), params.leaves[position].shape
        if not isinstance(leaf, Tensor | Sharded):
            problems.append(f"{params.names[position]}: missing")
        elif leaf.shape != shape or not leaf.dtype.is_floating_point:
            problems.append(f"{params.names[position]}: {describe(leaf)}, for {describe(params.leaves[position])}")
    refuse(complaint, problems, "Give a floating-point leaf of the same shape for each trainable one.")
    firsts = {position: by_path[params.paths[position]] for position in trainable}
    refuse(
        complaint,
        [
            f"{params.names[first]} and {params.names[position]}: one parameter, with two values"
            for position, first in enumerate(params.first_places)
            if first in firsts
            and (leaf := by_path.get(params.paths[position])) is not None
            and not are_same(leaf, firsts[first])
        ],
        "Put one leaf in both places, as gradients and fz.randn_like do, or None in the second.",
    )
    paths = [params.paths[position] for position in trainable]
    specs = dict(enumerate(params.leaves[position].spec for position in trainable))
    return place(
        trees.listed(paths, [by_path[path] for path in paths]), specs, mesh, name, must_match=True, location=location
    )
