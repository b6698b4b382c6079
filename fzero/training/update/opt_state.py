"""What an optimizer's state must look like, and where its leaves belong."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.torch_optim.adapter import FromTorch, TorchState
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
    """A subtree of the state whose optimizer sees full tensors, and which may hold anything.

    Its tensors that are shaped like the parameter at `position` are split as that is.
    """

    def __init__(self, position: int | None = None) -> None:
        self.position = position


@dataclasses.dataclass(frozen=True)
class ExpectedState:
    """An optimizer's state in outline: the parameter that each leaf is shaped like, and the `Free` subtrees."""

    owners: Mapping[Path, int | None]
    free: Mapping[Path, int | None]


def expected_state(optimizer: Transform, params: Flat, trainable: list[int]) -> ExpectedState:
    """Work out the structure of the optimizer's state for these trainable leaves, without allocating it."""

    def describe(part: Transform) -> Transform:
        def init(slots: Tree) -> Tree:
            if isinstance(part, FromTorch):
                fields: list[Any] = [
                    Slot(None),
                    Slot(None),
                    trees.map_leaves(lambda x: Free(x.position), slots),
                    Free(),
                ]
                return TorchState(*fields)
            if not part.elementwise:
                return trees.map_leaves(lambda slot: Free(), slots) if isinstance(part, PerLeaf) else Free()
            leaves, state = trees.flatten(slots).leaves, _probe(part, slots)
            return state.rebuild(Slot(None) if owner is None else leaves[owner] for owner in _owners(state).values())

        return Transform(init, part.update)

    slots = {p: Slot(p, tuple(params.leaves[p].shape), params.leaves[p].dtype) for p in trainable}
    flat = trees.flatten(with_parts(optimizer, describe).init(params.only(slots)))
    found = dict(zip(flat.paths, flat.leaves, strict=True))
    owners = {path: leaf.position for path, leaf in found.items() if isinstance(leaf, Slot)}
    return ExpectedState(owners, {path: leaf.position for path, leaf in found.items() if isinstance(leaf, Free)})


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


def free_spec(shape: Shape, config: Config, param: tuple[Shape, P] | None = None) -> P:
    """The spec of a tensor in a `Free` subtree. `param` is the shape and the spec of the parameter that it follows."""
    if param is not None and shape == param[0]:
        return param[1]
    return P() if math.prod(shape) == 1 else default_spec(len(shape), config)


def state_specs(
    opt_state: Flat, expected: ExpectedState, params: Flat, param_specs: Mapping[int, P], config: Config
) -> dict[int, P]:
    """The spec of each array in an optimizer's state. Refuse a state that does not match `expected`."""

    def free_root(path: Path) -> Path | None:
        return next((path[:depth] for depth in range(len(path) + 1) if path[:depth] in expected.free), None)

    # A state may gain plain numbers, as Adam's does for each leaf that begins to train late.
    bound = [
        path
        for path, leaf in zip(opt_state.paths, opt_state.leaves, strict=True)
        if path in expected.owners or (is_array(leaf) and free_root(path) is None)
    ]
    problems = trees.differences(expected.owners, bound)
    specs = {}
    for position, (path, leaf) in enumerate(zip(opt_state.paths, opt_state.leaves, strict=True)):
        if not is_array(leaf):
            continue
        if path not in expected.owners:
            root = free_root(path)
            owner = None if root is None else expected.free[root]
            like = None if owner is None else (tuple(params.leaves[owner].shape), param_specs[owner])
            specs[position] = free_spec(tuple(leaf.shape), config, like)
            continue
        owner = expected.owners[path]
        shape = () if owner is None else params.leaves[owner].shape
        specs[position] = P() if owner is None else param_specs[owner]
        if leaf.shape != shape:
            problems.append(f"{opt_state.names[position]}: has shape {tuple(leaf.shape)}, not {tuple(shape)}")
    refuse(
        "state.opt_state does not belong to this optimizer and these trainable leaves",
        problems,
        "If only the frozen leaves have changed, use trainer.adopt(state). Otherwise keep the kind of optimizer and "
        "the shapes, or start anew with trainer.init(state.params).",
    )
    return specs
