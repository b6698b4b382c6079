"""Which leaves train, and where the leaves of a state belong."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.transform import Transform
from fzero.ranks.grid import Grid
from fzero.spmd.layout import Shape
from fzero.spmd.sharded import Mark, Sharded, mark_of
from fzero.spmd.specs import P, axes_by_dim, axes_of, is_array, keeping, specs_for
from fzero.training.stages import BATCH_AXES, STATE_AXIS, Stage
from fzero.tree import Flat, Path, Tree

Frozen = str | Iterable[str] | Callable[[str, Any], bool] | None
Rule = tuple[str, ...] | Callable[[str, Any], bool]


def frozen_rule(frozen: Frozen) -> Rule:
    if callable(frozen):
        return frozen
    globs: Any = () if frozen is None else (frozen,) if isinstance(frozen, str) else frozen
    globs = tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, Mapping) else (globs,)
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f'frozen must be globs, such as ["embed.*"], or f(path, leaf) -> bool, not {frozen!r}.')
    return globs


def trainable_positions(params: Flat, rule: Rule) -> list[int]:
    """The first place of each leaf that trains. A tied leaf is frozen if any of its paths is."""
    arrays = [position for position, leaf in enumerate(params.leaves) if is_array(leaf)]
    if callable(rule):
        matched = [position for position in arrays if rule(params.names[position], _outline(params.leaves[position]))]
    else:
        hits = {glob: [p for p, name in enumerate(params.names) if _matches(name, glob)] for glob in rule}
        refuse(
            "frozen has patterns that match no leaf",
            [repr(glob) for glob, found in hits.items() if not found],
            f"A pattern must match a whole dotted path, such as {params.names[:3]}; end it with * for a subtree.",
        )
        matched = [position for found in hits.values() for position in found]
    frozen = {params.first_places[position] for position in matched}
    free = {
        position: params.leaves[position]
        for position in arrays
        if params.first_places[position] == position
        and position not in frozen
        and mark_of(params.leaves[position]) is Mark.NONE
    }
    refuse(
        "Complex parameters cannot be trained",
        [params.names[p] for p, leaf in free.items() if isinstance(leaf, nn.Parameter) and leaf.is_complex()],
        "Store each as torch.view_as_real(p), or freeze it.",
    )
    return [position for position, leaf in free.items() if leaf.dtype.is_floating_point]


def _outline(leaf: Tensor | Sharded) -> Tensor:
    """What a rule is shown. It runs on plain leaves at first and on sharded ones later, and must not see that."""
    trains = leaf.dtype.is_floating_point and mark_of(leaf) is Mark.NONE
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta", requires_grad=trains)


def refuse_hooks(leaves: Mapping[str, Any]) -> None:
    refuse(
        "These parameters have gradient hooks, which their sharded copies would not",
        [name for name, leaf in leaves.items() if isinstance(leaf, Tensor) and torch_private.has_hooks(leaf)],
        "Register each hook inside the loss_fn, or edit the result of trainer.gradients.",
    )


def refuse_half_ties(leaves: Mapping[str, Any]) -> None:
    """Tensors that share memory train as one in torch, and would silently part here."""
    owners: dict[Any, str] = {}
    problems = []
    for name, leaf in leaves.items():
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel() and not leaf.is_meta:
            first = owners.setdefault((leaf.untyped_storage(), leaf.storage_offset()), name)
            problems += [f"{name} and {first}"] if first != name else []
    refuse(
        "These parameters are different tensors that share memory, as in a tied model's state_dict()",
        problems,
        "To tie them, put the same tensor in both places, as fz.functional does. To train them apart, .clone() one.",
    )


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatch.fnmatchcase(name, glob)


def default_spec(ndim: int, stage: Stage) -> P:
    return P(STATE_AXIS) if ndim and stage.shards_state else P()


def param_specs(params: Flat, specs: Tree, stage: Stage, grid: Grid) -> dict[int, P]:
    """Without `specs`, a leaf that is already split stays as it is, and any other gets the default."""
    if specs is not None:
        chosen = specs_for(params, specs, grid, "specs")
    else:
        chosen = {
            position: leaf.spec if isinstance(leaf, Sharded) and axes_of(leaf.spec) else default_spec(leaf.ndim, stage)
            for position, leaf in enumerate(params.leaves)
            if is_array(leaf)
        }
    require_gatherable(params, chosen, grid)
    if stage.shards_state:
        return chosen
    theirs = set(grid.names) - set(BATCH_AXES)
    return {position: keeping(spec, theirs) for position, spec in chosen.items()}


def require_gatherable(flat: Flat, specs: Mapping[int, P], grid: Grid) -> None:
    """Where a dimension is split by both kinds of axis, the batch axes' blocks must make up the user's."""
    problems = []
    for position, spec in specs.items():
        shape = flat.leaves[position].shape
        for length, axes in zip(shape, axes_by_dim(spec, len(shape)), strict=True):
            ours = [axis in BATCH_AXES for axis in axes]
            if len(set(ours)) > 1 and (ours != sorted(ours) or length % grid.size(axes)):
                problems.append(f"{flat.names[position]}: {spec} on shape {tuple(shape)}")
    refuse(
        "These specs split one dimension along both your own axis and a batch axis, in a way that cannot be gathered",
        problems,
        'Name your axis first and make the length a multiple of the ranks, or use two dimensions: P("model", "data").',
    )


_PROBE_ROWS = 1_000_003


def state_owners(optimizer: Transform, params: Flat, trainable: list[int]) -> dict[Path, int | None]:
    """For each leaf of an elementwise optimizer's state, the parameter that it is shaped like; None for scalars.

    Blocks of different parameters can have one shape, so `init` is shown meta tensors that cannot.
    """
    shapes: dict[int, Shape] = {}
    for position in trainable:
        ndim = params.leaves[position].ndim
        shapes[position] = (_PROBE_ROWS + position, *[2] * (ndim - 1)) if ndim else ()
    probes = {p: torch.empty(shape, dtype=params.leaves[p].dtype, device="meta") for p, shape in shapes.items()}
    try:
        state = trees.flatten(optimizer.init(params.only(probes)))
    except Exception as error:
        raise UsageError(
            f"The optimizer's init raised {error!r}. An elementwise init must also work on meta tensors, "
            "and on a tree that has None for frozen leaves."
        ) from error
    owner = {shape: position for position, shape in shapes.items() if shape}
    tensors = {path: x for path, x in zip(state.paths, state.leaves, strict=True) if isinstance(x, Tensor)}
    refuse(
        "The optimizer is declared elementwise, but its state has leaves that are not shaped like a parameter",
        [trees.dotted(path) for path, x in tensors.items() if x.ndim and tuple(x.shape) not in owner],
        "Leave out elementwise=True, so that it sees whole leaves.",
    )
    return {path: owner.get(tuple(tensors[path].shape)) if path in tensors else None for path in state.paths}


def state_specs(opt_state: Flat, owners: Mapping[Path, int | None] | None, params: Flat, stage: Stage) -> dict[int, P]:
    """The spec of each array in an optimizer's state. `owners` is None unless it is elementwise."""
    arrays = {position: leaf for position, leaf in enumerate(opt_state.leaves) if is_array(leaf)}
    if owners is None:
        return {position: default_spec(leaf.ndim, stage) for position, leaf in arrays.items()}
    problems = trees.differences(owners, opt_state.paths)
    specs = {}
    for position, leaf in arrays.items() if not problems else ():
        owner = owners[opt_state.paths[position]]
        shape, specs[position] = ((), P()) if owner is None else (params.leaves[owner].shape, params.leaves[owner].spec)
        if leaf.shape != shape:
            problems.append(f"{opt_state.names[position]}: has shape {tuple(leaf.shape)}, not {tuple(shape)}")
    refuse(
        "state.opt_state does not belong to this optimizer and these trainable leaves",
        problems,
        "Keep the kind of optimizer, the shapes and the frozen leaves, or start anew with trainer.init(state.params).",
    )
    return specs
