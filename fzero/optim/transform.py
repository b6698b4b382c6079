"""What an optimizer is: two pure functions."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse, require_callable
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import on_a_rank
from fzero.runtime.rng import keeping_rng, seed_rng
from fzero.sharding.sharded import mesh_of
from fzero.tree import Flat, Tree

ADOPT_OR_INIT = "If `frozen` has changed, use trainer.adopt(state), or start anew with trainer.init(state.params)."

# The forms of `init`, `update` and `apply_updates` for sharded trees. They need the layers above this one, so
# `transforms/optimizers.py` puts them here.
ON_A_MESH: dict[str, Callable[..., Any]] = {}


def _is_for_a_mesh(arguments: Tree) -> bool:
    """Whether the program is calling with sharded leaves. On a rank, a step has already chosen where each part runs."""
    return not on_a_rank() and mesh_of(trees.flatten(arguments).leaves) is not None


@dataclasses.dataclass(frozen=True)
class _PlainOrSharded:
    """A transform's `init` or `update`, as the program calls it."""

    plain: Callable[..., Any]
    name: str
    transform: "Transform" = dataclasses.field(compare=False, repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_for_a_mesh((args, kwargs)):
            return ON_A_MESH[self.name](self.transform, *args, **kwargs)
        return self.plain(*args, **kwargs)


class _TreeFunction:
    """A field that is given a function of plain trees, and gives one that takes sharded trees too."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, transform: Any, function: Any) -> None:
        vars(transform)[self._name] = function.plain if isinstance(function, _PlainOrSharded) else function

    def __get__(self, transform: Any, owner: Any = None) -> Any:
        if transform is None:
            return self
        plain = vars(transform)[self._name]
        return plain if on_a_rank() or not callable(plain) else _PlainOrSharded(plain, self._name, transform)


@dataclasses.dataclass(frozen=True)
class Transform:
    """`init(params) -> opt_state`, and `update(grads, opt_state, params) -> (updates, opt_state)`.

    The updates are added to the parameters. The trees have the structure of the parameters, with None for
    frozen leaves and for the repeats of a tied one.

    Both functions see full leaves, so any norm or product is right, at the cost of gathering the whole tree on one
    rank; `per_leaf` spreads the work. If each element's update depends on that element alone, say `elementwise=True`:
    they then see each rank's shards, nothing is gathered, and an operation that is not elementwise raises.

    Any transform's `init` and `update` may also be called on sharded trees, as in optax's loop. They then run as they
    do in a step, and the state is that of a trainer.

    >>> sign_descent = fz.optim.Transform(
    ...     lambda params: (),
    ...     lambda grads, state, params: ({name: -0.1 * g.sign() for name, g in grads.items()}, state),
    ...     elementwise=True,
    ... )
    >>> sign_descent.update({"w": torch.tensor([3.0, -2.0])}, (), None)
    ({'w': tensor([-0.1000,  0.1000])}, ())
    """

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
    elementwise: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        require_callable("A Transform's init", self.init)
        require_callable("A Transform's update", self.update)


for _field in ("init", "update"):  # only now, or the dataclass would take them for defaults
    setattr(Transform, _field, _TreeFunction(_field))


@dataclasses.dataclass(frozen=True)
class Trusted(Transform):
    """One of fzero's own elementwise transforms. It runs on shards unchecked, and never writes to its inputs."""

    elementwise: bool = dataclasses.field(default=True, kw_only=True)


Functions = tuple[Callable[[Tree], Tree], Callable[..., tuple[Tree, Tree]]]


@dataclasses.dataclass(frozen=True)
class Composite(Transform):
    """A transform made of others. `combine(parts)` gives its functions, which do no arithmetic of their own."""

    combine: Callable[[Sequence[Transform]], Functions]
    parts: Sequence[Transform]

    @classmethod
    def of(cls, combine: Callable[[Sequence[Transform]], Functions], parts: Sequence[Transform], *more: Any) -> Self:
        return cls(*combine(parts), combine, parts, *more, elementwise=all(part.elementwise for part in parts))


def with_parts(transform: Transform, replace: Callable[[Transform], Transform]) -> Transform:
    """`transform`, with `replace` applied to each part that is not made of others."""
    if not isinstance(transform, Composite):
        return replace(transform)
    return Transform(*transform.combine([with_parts(part, replace) for part in transform.parts]))


class InPlace(NamedTuple):
    """A prepared update that will overwrite the parameters and the optimizer's state."""

    opt_state: Tree  # with the next counts
    slots: list[tuple[Any, ...]]  # for each parameter, the leaves of the state that belong to it
    overwrite: Callable[[Mapping[int, Sequence[Tensor]]], None]  # some parameters, by index: (grad, shard, *slots)


@dataclasses.dataclass(frozen=True)
class Fused(Composite):
    """A transform that can also update in place, in one pass over memory.

    `in_place(params, opt_state, grad_scale)` prepares that update. It does whatever may fail, and writes nothing.
    """

    in_place: Callable[[Tree, Tree, float], InPlace]


@dataclasses.dataclass(frozen=True)
class PerLeaf(Transform):
    """A transform that works on one full leaf at a time. Made by `per_leaf`."""

    init_leaf: Callable[[Tensor], Tree]
    update_leaf: Callable[[Tensor, Tree, Any], tuple[Tensor, Tree]]
    uses_params: bool
    # One of fzero's own optimizers calls `note` here, given a leaf's state. Every rank runs it, with or without work.
    note_hyperparameters: Callable[[Tree], None] | None = None

    def per_leaf_of(self, updates: Flat, opt_state: Tree, params: Tree) -> tuple[list[Tree], list[Any]]:
        """The state and the parameter of each leaf."""
        states = updates.structure.flatten_up_to(opt_state)
        refuse(
            "The optimizer has no state for these leaves",
            [name for name, state in zip(updates.names, states, strict=True) if state is None],
            ADOPT_OR_INIT,
        )
        if self.uses_params and params is not None:
            return states, updates.structure.flatten_up_to(params)
        return states, [None] * len(states)


def per_leaf(
    init: Callable[[Tensor], Tree],
    update: Callable[[Tensor, Tree, Any], tuple[Tensor, Tree]],
    *,
    uses_params: bool = True,
) -> Transform:
    """A transform of one full leaf: `init(param) -> state`, and `update(grad, state, param) -> (update, state)`.

    The leaves are dealt out to the ranks, and each is worked on once. With `uses_params=False` the parameter is not
    sent along, and `update` gets None for it.

    >>> normalise = fz.optim.per_leaf(lambda param: (), lambda grad, state, param: (grad / grad.norm(), state))
    >>> normalise.update([torch.tensor([3.0, 4.0])], [()])
    ([tensor([0.6000, 0.8000])], [()])
    """
    require_callable("per_leaf's init", init)
    require_callable("per_leaf's update", update)

    # A state of None would read as that of a frozen leaf.
    def init_leaf(param: Tensor) -> Tree:
        state = init(param)
        return () if state is None else state

    def update_leaf(grad: Tensor, state: Tree, param: Tensor | None) -> Any:
        returned: Any = update(grad, state, param)
        state_is_none = type(returned) is tuple and len(returned) == 2 and returned[1] is None
        return (returned[0], ()) if state_is_none else returned

    def update_tree(updates: Tree, opt_state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        flat = trees.flatten(updates)
        results = list(map(update_leaf, flat.leaves, *transform.per_leaf_of(flat, opt_state, params)))
        return flat.rebuild(update for update, _ in results), flat.rebuild(state for _, state in results)

    transform = PerLeaf(
        functools.partial(trees.map_leaves, init_leaf), update_tree, init_leaf, update_leaf, uses_params
    )
    return transform


def with_notes(transform: Transform, note_hyperparameters: Callable[[Tree], None]) -> Transform:
    """A transform from `per_leaf` that says which numbers it uses, so that they need not be found by a trial run."""
    assert isinstance(transform, PerLeaf)
    return dataclasses.replace(transform, note_hyperparameters=note_hyperparameters)


Notes = dict[tuple[str, float], None]  # an ordered set of names with their values
_noted: ContextVar[Notes | None] = ContextVar("noted", default=None)


def note(**hyperparameters: float) -> None:
    """Record the hyperparameters that an update uses, if `noting` is open.

    Under a launcher each rank builds its own optimizer, so the ranks must check that these agree.
    """
    if (noted := _noted.get()) is not None:
        noted.update({(name, float(value)): None for name, value in hyperparameters.items()})


@contextlib.contextmanager
def noting() -> Iterator[Notes]:
    """A context that collects each hyperparameter that is passed to `note`."""
    noted: Notes = {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


@contextlib.contextmanager
def working_alone(device: torch.device, seed: Any, name: str) -> Iterator[None]:
    """A context for one rank's work: its random numbers are the same on any rank, and its notes are dropped."""
    with keeping_rng(device), noting():
        seed_rng(device, digest((seed, name)))
        yield


def require_transform(name: str, value: Any) -> None:
    if isinstance(value, Transform):
        return
    cls = value if isinstance(value, type) else type(value)
    if issubclass(cls, torch.optim.Optimizer):
        raise UsageError(
            f"{name} is torch's kind of optimizer, which holds its parameters. Pass its class and its arguments "
            f"instead, as in fz.optim.from_torch({cls.__name__}, lr=1e-3), or a recipe such as fz.optim.adamw(3e-4)."
        )
    raise UsageError(f"{name} must be a fz.optim.Transform, such as fz.optim.adamw(3e-4), not {type(value).__name__}.")


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates` on plain or sharded trees, leaving a leaf alone where its update is None.

    >>> fz.optim.apply_updates([torch.ones(1), torch.ones(1)], [torch.ones(1), None])
    [tensor([2.]), tensor([1.])]
    >>> optimizer, w = fz.optim.sgd(0.5), fz.shard(torch.zeros(2), fz.P("data"), mesh)
    >>> grads = fz.grad(lambda w, x: (w - x).square().mean())(w, torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
    >>> updates, opt_state = optimizer.update(grads, optimizer.init(w), w)
    >>> fz.unshard(fz.optim.apply_updates(w, updates))
    tensor([1., 2.])
    """
    if _is_for_a_mesh((params, updates)):
        return ON_A_MESH["apply_updates"](params, updates)
    return trees.zip_leaves(lambda p, u: p if u is None else (p + u).to(p.dtype), params, updates)
