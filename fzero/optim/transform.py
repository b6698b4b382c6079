"""What an optimizer is: two pure functions."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, require_callable
from fzero.tree import Tree


@dataclasses.dataclass(frozen=True)
class Transform:
    """`init(params) -> opt_state`, and `update(grads, opt_state, params) -> (updates, opt_state)`.

    The updates are added to the parameters. The trees have the structure of the parameters, with None for
    frozen leaves and for the repeats of a tied one.

    Both functions see whole leaves, so norms and matrix products are right, at the cost of gathering them on
    every rank. If each element's update depends on that element alone, say `elementwise=True`: they then see
    this rank's blocks, and nothing is gathered.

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


@dataclasses.dataclass(frozen=True)
class Fused(Transform):
    """A transform that can also do its work in one pass: `in_place(params, grads, opt_state, grad_scale)`.

    That does whatever may fail, and returns a function which overwrites the tensors and gives the new state.
    """

    in_place: Callable[[list[Tensor], list[Tensor], Tree, float], Callable[[], Tree]]


_noted: ContextVar[dict[str, None] | None] = ContextVar("noted", default=None)


def note(**hyperparameters: float) -> None:
    """Called by an update with the numbers that it uses. Launched ranks each make their own, and must agree."""
    if (noted := _noted.get()) is not None:
        noted.update({f"{name}={float(value):.10g}": None for name, value in hyperparameters.items()})


@contextlib.contextmanager
def noting() -> Iterator[Collection[str]]:
    token = _noted.set(noted := dict[str, None]())
    try:
        yield noted
    finally:
        _noted.reset(token)


def require_transform(name: str, value: Any) -> None:
    if not isinstance(value, Transform):
        raise UsageError(
            f"{name} must be a fz.optim.Transform, such as fz.optim.adamw(3e-4), not {type(value).__name__}."
        )


def chain(*transforms: Transform) -> Transform:
    """Apply the transforms in order, each to the updates of the one before.

    >>> momentum_descent = fz.optim.chain(fz.optim.trace(0.9), fz.optim.scale(-0.1))
    >>> momentum_descent.elementwise
    True
    """
    for transform in transforms:
        require_transform("Each argument of chain", transform)

    def init(params: Tree) -> Tree:
        return tuple(transform.init(params) for transform in transforms)

    def update(updates: Tree, opt_state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        states = []
        for transform, state in zip(transforms, opt_state, strict=True):
            updates, state = transform.update(updates, state, params)
            states.append(state)
        return updates, tuple(states)

    return Transform(init, update, elementwise=all(transform.elementwise for transform in transforms))


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates` on plain tensors, leaving a leaf alone where its update is None.

    >>> fz.optim.apply_updates([torch.ones(1), torch.ones(1)], [torch.ones(1), None])
    [tensor([2.]), tensor([1.])]
    """
    return trees.zip_leaves(lambda p, u: p if u is None else (p + u).to(p.dtype), params, updates)
