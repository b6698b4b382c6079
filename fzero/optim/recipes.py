"""The elementwise optimizers. Those that torch.optim has give its results."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

import fzero.kernels.adamw as kernel
from fzero import rules
from fzero.errors import UsageError, require_number
from fzero.optim.combine import chain, chosen_by
from fzero.optim.lr_scale import LrScale, factors_of
from fzero.optim.schedules import Rate, rate_at
from fzero.optim.transform import Functions, Fused, InPlace, Transform, note
from fzero.optim.updates import (
    AdamState,
    ScheduleState,
    add_decayed_weights,
    ages,
    pair_of,
    scale_by_adam,
    scale_by_learning_rate,
    scale_by_lion,
    trace,
)
from fzero.tree import Path, Tree, flatten


def sgd(
    lr: Rate = 1e-3, momentum: float = 0, *, weight_decay: Rate = 0, nesterov: bool = False, lr_scale: LrScale = None
) -> Transform:
    """`torch.optim.SGD`. Without momentum it keeps no tensors.

    >>> optimizer, w = fz.optim.sgd(0.5), torch.ones(2)
    >>> optimizer.update(torch.tensor([1.0, -2.0]), optimizer.init(w), w)[0]
    tensor([-0.5000,  1.0000])
    """
    if not require_number("momentum", momentum) and nesterov:
        raise UsageError("nesterov=True needs a momentum above 0.")
    smoothing = trace(momentum, nesterov) if momentum else chain()
    return chain(add_decayed_weights(weight_decay), smoothing, scale_by_learning_rate(lr, lr_scale))


def adam(
    lr: Rate = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Rate = 0,
    *,
    mask: rules.Selector = None,
    lr_scale: LrScale = None,
) -> Transform:
    """`torch.optim.Adam`: weight decay is added to the gradient."""
    return _adam(lr, betas, eps, weight_decay, mask, lr_scale, decoupled=False)


def adamw(
    lr: Rate = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Rate = 1e-2,
    *,
    mask: rules.Selector = None,
    lr_scale: LrScale = None,
) -> Transform:
    """`torch.optim.AdamW`: weight decay shrinks the parameters directly.

    `mask` chooses the leaves that decay: globs on the dotted path, or `f(path, leaf) -> bool`.
    `lr_scale` gives leaves a factor on the rate, as in `{"layers.0.*": 0.1}`, or is `f(path, leaf) -> float`.
    `lr` and `weight_decay` may be schedules.

    >>> optimizer, w = fz.optim.adamw(0.1, weight_decay=0), torch.ones(2)
    >>> optimizer.update(torch.tensor([5.0, -2.0]), optimizer.init(w), w)[0]
    tensor([-0.1000,  0.1000])
    """
    return _adam(lr, betas, eps, weight_decay, mask, lr_scale, decoupled=True)


def lion(
    lr: Rate = 1e-4,
    betas: Sequence[float] = (0.9, 0.99),
    weight_decay: Rate = 0.0,
    *,
    mask: rules.Selector = None,
    lr_scale: LrScale = None,
) -> Transform:
    """Lion: every element moves by `lr`, in the direction of its momentum. `mask` chooses the leaves that decay."""
    signs = scale_by_lion(*pair_of("betas", betas))
    return chain(signs, add_decayed_weights(weight_decay, mask), scale_by_learning_rate(lr, lr_scale))


def _adam(
    lr: Rate,
    betas: Sequence[float],
    eps: float,
    weight_decay: Rate,
    mask: rules.Selector,
    lr_scale: LrScale,
    decoupled: bool,
) -> Fused:
    """Adam, or AdamW if `decoupled`, in two forms: a chain of pure transforms, and a fused kernel in place."""
    beta1, beta2 = pair_of("betas", betas)
    rule = None if mask is None else rules.rule_from("mask", mask)

    def combine(parts: Sequence[Transform]) -> Functions:
        moments, decay, descend = parts

        def init(params: Tree) -> AdamState:
            decay.init(params)  # which checks the mask
            descend.init(params)  # and lr_scale
            return moments.init(params)

        def update(updates: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, Tree]:
            so_far = ScheduleState(state.count)
            if not decoupled:
                updates = decay.update(updates, so_far, params)[0]
            updates, new_state = moments.update(updates, state, params)
            if decoupled:
                updates = decay.update(updates, so_far, params)[0]
            return descend.update(updates, so_far, params)[0], new_state

        return init, update

    def in_place(params: Tree, state: AdamState, grad_scale: float) -> InPlace:
        count = state.count + 1
        rate, decay = rate_at(lr, state.count), rate_at(weight_decay, state.count, "weight decay")
        paths = flatten(params).paths
        chosen = None if rule is None else chosen_by(rule, params)
        decays = [chosen is None or path in chosen for path in paths]
        note(lr=rate, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay, decoupled=decoupled)
        note(leaves_that_decay=sum(decays))
        settings = list(zip(ages(count, state.starts, params), factors_of(lr_scale, params), decays, strict=True))

        def overwrite(rows: Mapping[int, Sequence[Tensor]]) -> None:
            groups: dict[tuple[int, float, bool], list[Sequence[Tensor]]] = {}
            for index, row in rows.items():
                groups.setdefault(settings[index], []).append(row)
            for (age, factor, with_decay), group in groups.items():
                step = kernel.Step(age, rate * factor, beta1, beta2, eps, decay * with_decay, decoupled, grad_scale)
                grads, shards, mus, nus = zip(*group, strict=True)
                kernel.update(shards, grads, mus, nus, step)

        slots = zip(_in_order(state.mu, paths), _in_order(state.nu, paths), strict=True)
        return InPlace(state._replace(count=count), list(slots), overwrite)

    parts = (
        scale_by_adam(beta1, beta2, eps),
        add_decayed_weights(weight_decay, rule),
        scale_by_learning_rate(lr, lr_scale),
    )
    return Fused.of(combine, parts, in_place)


def _in_order(tree: Tree, paths: list[Path]) -> list[Any]:
    """The leaves of `tree`, in the order of `paths`.

    A loaded state may keep its leaves in a container of another kind, and so in another order.
    """
    flat = flatten(tree)
    if flat.paths == paths:
        return flat.leaves
    by_path = dict(zip(flat.paths, flat.leaves, strict=True))
    return [by_path[path] for path in paths]
