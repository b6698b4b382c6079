"""What an optimizer's state must look like, and where its leaves belong."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.transform import PerLeaf, Transform, with_parts
from fzero.sharding.layout import Shape
from fzero.sharding.specs import P, is_array
from fzero.training.config import Config
from fzero.training.params.placing import default_spec
from fzero.tree import Flat, Path, Tree

_PROBE_ROWS = 1_000_003


class Slot:
    """A leaf of the state: shaped like the parameter at `position`, or a scalar."""

    def __init__(self, position: int | None, shape: Shape = (), dtype: torch.dtype = torch.float32) -> None:
        self.position, self.shape, self.dtype = position, shape, dtype


class Free:
    """A subtree of the state whose optimizer sees full tensors, and which may hold anything."""


@dataclasses.dataclass(frozen=True)
class ExpectedState:
    """An optimizer's state in outline: the parameter that each leaf is shaped like, and the `Free` subtrees."""

    owners: Mapping[Path, int | None]
    free: frozenset[Path]


def expected_state(optimizer: Transform, params: Flat, trainable: list[int]) -> ExpectedState:
    """Work out the structure of the optimizer's state for these trainable leaves, without allocating it."""

    def describe(part: Transform) -> Transform:
        def init(slots: Tree) -> Tree:
            if not part.elementwise:
                return trees.map_leaves(lambda slot: Free(), slots) if isinstance(part, PerLeaf) else Free()
            leaves, state = trees.flatten(slots).leaves, _probe(part, slots)
            return state.rebuild(Slot(None) if owner is None else leaves[owner] for owner in _owners(state).values())

        return Transform(init, part.update)

    slots = {p: Slot(p, tuple(params.leaves[p].shape), params.leaves[p].dtype) for p in trainable}
    flat = trees.flatten(with_parts(optimizer, describe).init(params.only(slots)))
    found = dict(zip(flat.paths, flat.leaves, strict=True))
    owners = {path: leaf.position for path, leaf in found.items() if isinstance(leaf, Slot)}
    return ExpectedState(owners, frozenset(found.keys() - owners.keys()))


def owners_by_probe(part: Transform, params: Tree) -> dict[Path, int | None]:
    """For each leaf of an elementwise part's state, which leaf of `params` it is shaped like; None for scalars."""
    return _owners(_probe(part, params))


def _probe(part: Transform, params: Tree) -> Flat:
    """Run `init` on meta tensors whose first dimension identifies the parameter, as a shard's shape might not."""
    flat = trees.flatten(params)
    shapes = [(_PROBE_ROWS + i, *[2] * (len(x.shape) - 1)) if x.shape else () for i, x in enumerate(flat.leaves)]
    probes = [torch.empty(shape, dtype=x.dtype, device="meta") for shape, x in zip(shapes, flat.leaves, strict=True)]
    try:
        state = trees.flatten(part.init(flat.rebuild(probes)))
    except Exception as error:
        raise UsageError(
            f"The optimizer's init raised {error!r}. An elementwise init gets the whole tree, so map over it with "
            "fz.tree_map. It must also work on meta tensors, and with None for frozen leaves."
        ) from error
    known = {(), *shapes}
    refuse(
        "The optimizer is declared elementwise, but its state has leaves that are not shaped like a parameter",
        [
            name
            for name, x in zip(state.names, state.leaves, strict=True)
            if isinstance(x, Tensor) and tuple(x.shape) not in known
        ],
        "Leave out elementwise=True, so that it sees full leaves.",
    )
    return state


def _owners(state: Flat) -> dict[Path, int | None]:
    return {
        path: leaf.shape[0] - _PROBE_ROWS if isinstance(leaf, Tensor) and leaf.ndim else None
        for path, leaf in zip(state.paths, state.leaves, strict=True)
    }


def state_specs(
    opt_state: Flat, expected: ExpectedState, params: Flat, param_specs: Mapping[int, P], config: Config
) -> dict[int, P]:
    """The spec of each array in an optimizer's state. Refuse a state that does not match `expected`."""

    def is_free(path: Path) -> bool:
        return any(path[:depth] in expected.free for depth in range(len(path) + 1))

    bound = [path for path in opt_state.paths if not (expected.free and is_free(path))]
    problems = trees.differences(expected.owners, bound)
    specs = {}
    for position, (path, leaf) in enumerate(zip(opt_state.paths, opt_state.leaves, strict=True)):
        if not is_array(leaf):
            continue
        if path not in expected.owners:
            specs[position] = default_spec(leaf.ndim, config)
            continue
        owner = expected.owners[path]
        shape = () if owner is None else params.leaves[owner].shape
        specs[position] = P() if owner is None else param_specs[owner]
        if leaf.shape != shape:
            problems.append(f"{opt_state.names[position]}: has shape {tuple(leaf.shape)}, not {tuple(shape)}")
    refuse(
        "state.opt_state does not belong to this optimizer and these trainable leaves",
        problems,
        "Keep the kind of optimizer, the shapes and the frozen leaves, or start anew with trainer.init(state.params).",
    )
    return specs
