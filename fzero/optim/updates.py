"""The small transforms from which optimizers are chained."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fzero import rules
from fzero.errors import UsageError, require_number
from fzero.optim.combine import masked
from fzero.optim.lr_scale import LrScale, given_factors
from fzero.optim.many import map_many
from fzero.optim.schedules import Rate, learning_rate_at, rate_at, require_rate
from fzero.optim.transform import Transform, Trusted, note
from fzero.records import known_record
from fzero.tree import Tree, flatten, map_leaves


class ScheduleState(NamedTuple):
    """The number of updates applied so far."""

    count: int  # type: ignore[assignment]


class TraceState(NamedTuple):
    """The momentum of each leaf."""

    trace: Tree


@known_record
class AdamState(NamedTuple):
    """The number of updates applied so far, and Adam's first and second moments."""

    count: int  # type: ignore[assignment]
    mu: Tree
    nu: Tree
    starts: Mapping[str, int] | None = None  # see `ages`


def ages(count: int, starts: Mapping[str, int] | None, tree: Tree) -> list[int]:
    """How many of `count` updates each leaf has had, by which its running means are debiased.

    `starts` has, by name, the count at which `trainer.adopt` let a leaf begin to train.
    """
    names = flatten(tree).names
    return [count - starts.get(name, 0) for name in names] if starts else [count] * len(names)


def scale(step_size: float) -> Transform:
    """Multiply by a constant."""

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        note(step_size=step_size)
        return map_many(lambda u: u * step_size, updates), state

    return Trusted(lambda params: (), update)


def scale_by_learning_rate(learning_rate: Rate, lr_scale: LrScale = None) -> Transform:
    """Multiply by minus the rate: a number, or a schedule `f(updates applied so far)`.

    `lr_scale` gives leaves a factor on the rate. It maps globs to factors, of which the first match counts, or is
    `f(path, leaf) -> float`. Any other leaf has the factor 1.

    >>> descend = fz.optim.scale_by_learning_rate(0.5, {"body.*": 0.1})
    >>> grads = {"body.w": torch.ones(1), "head.w": torch.ones(1)}
    >>> descend.update(grads, descend.init(grads))[0]
    {'body.w': tensor([-0.0500]), 'head.w': tensor([-0.5000])}
    """
    require_rate(learning_rate)

    def update(updates: Tree, state: ScheduleState, factors: Tree) -> tuple[Tree, Tree]:
        rate = learning_rate_at(learning_rate, state.count)
        note(lr=rate)
        scaled = map_many(lambda u, factor: u * (-rate * factor), updates, numbers=flatten(factors).leaves)
        return scaled, ScheduleState(state.count + 1)

    return given_factors(Trusted(lambda params: ScheduleState(0), update), lr_scale, with_params=False)


def add_decayed_weights(weight_decay: Rate = 0.0, mask: rules.Selector = None) -> Transform:
    """Add `weight_decay * params`, to the leaves that `mask` chooses if there is one. The decay may be a schedule."""
    if mask is not None:
        return masked(add_decayed_weights(weight_decay), mask)
    require_rate(weight_decay, "weight_decay")
    is_scheduled = callable(weight_decay)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        decay = rate_at(weight_decay, state.count if is_scheduled else 0, "weight decay")
        if decay and params is None and updates is not None:  # both are None for a lone leaf that is masked
            raise UsageError("Weight decay needs the parameters: call update(grads, opt_state, params).")
        if decay:
            note(weight_decay=decay)
            updates = map_many(lambda u, p: u.add(p, alpha=decay), updates, params)
        return updates, ScheduleState(state.count + 1) if is_scheduled else state

    return Trusted(lambda params: ScheduleState(0) if is_scheduled else (), update)


def trace(decay: float, nesterov: bool = False) -> Transform:
    """Momentum: keep `trace = decay * trace + updates`, and pass it on."""
    require_number("decay", decay)

    def update(updates: Tree, state: TraceState, params: Tree = None) -> tuple[Tree, Tree]:
        note(momentum=decay, nesterov=nesterov)
        traced = map_many(lambda u, t: u.add(t, alpha=decay), updates, state.trace)
        ahead = map_many(lambda u, t: u.add(t, alpha=decay), updates, traced) if nesterov else traced
        return ahead, TraceState(traced)

    return Trusted(lambda params: TraceState(map_leaves(torch.zeros_like, params)), update)


def scale_by_adam(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Transform:
    """Divide the running mean of the updates by their running root mean square, both debiased."""
    require_number("The first beta", b1, below=1)
    require_number("The second beta", b2, below=1)
    require_number("eps", eps)

    def init(params: Tree) -> AdamState:
        return AdamState(0, map_leaves(torch.zeros_like, params), map_leaves(torch.zeros_like, params))

    def update(updates: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, Tree]:
        note(beta1=b1, beta2=b2, eps=eps)
        count = state.count + 1
        mu = map_many(lambda u, m: b1 * m + (1 - b1) * u, updates, state.mu)
        nu = map_many(lambda u, v: b2 * v + (1 - b2) * u * u, updates, state.nu)
        scaled = map_many(
            lambda m, v, age: m / (1 - b1**age) / ((v / (1 - b2**age)).sqrt() + eps),
            mu,
            nu,
            numbers=ages(count, state.starts, mu),
        )
        return scaled, AdamState(count, mu, nu, state.starts)

    return Trusted(init, update)


def scale_by_lion(b1: float = 0.9, b2: float = 0.99) -> Transform:
    """The sign of a mix of the updates and their running mean."""
    require_number("The first beta", b1, below=1)
    require_number("The second beta", b2, below=1)

    def update(updates: Tree, state: TraceState, params: Tree = None) -> tuple[Tree, Tree]:
        note(beta1=b1, beta2=b2)
        signs = map_many(lambda u, m: u.lerp(m, b1).sign(), updates, state.trace)
        return signs, TraceState(map_many(lambda u, m: u.lerp(m, b2), updates, state.trace))

    return Trusted(lambda params: TraceState(map_leaves(torch.zeros_like, params)), update)


def pair_of(name: str, value: Any) -> tuple[Any, Any]:
    """The two items of the argument called `name`, which must be a pair."""
    if not isinstance(value, Sequence) or len(value) != 2:
        raise UsageError(f"{name} must be a pair of numbers, not {value!r}.")
    return value[0], value[1]
