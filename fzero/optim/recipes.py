"""Whole optimizers. Each gives the results of its namesake in torch.optim."""

from collections.abc import Callable, Sequence

from torch import Tensor

import fzero.kernels.adamw as kernel
from fzero.errors import UsageError, require_number
from fzero.optim.schedules import Rate, rate_at, require_rate
from fzero.optim.transform import Fused, Transform, chain, note
from fzero.optim.updates import (
    AdamState,
    ScheduleState,
    add_decayed_weights,
    scale_by_adam,
    scale_by_learning_rate,
    trace,
)
from fzero.tree import Tree, flatten


def sgd(lr: Rate = 1e-3, momentum: float = 0, *, weight_decay: float = 0, nesterov: bool = False) -> Transform:
    """`torch.optim.SGD`. Without momentum it keeps no tensors.

    >>> optimizer, w = fz.optim.sgd(0.5), torch.ones(2)
    >>> optimizer.update(torch.tensor([1.0, -2.0]), optimizer.init(w), w)[0]
    tensor([-0.5000,  1.0000])
    """
    if not require_number("momentum", momentum) and nesterov:
        raise UsageError("nesterov=True needs a momentum above 0.")
    smoothing = trace(momentum, nesterov) if momentum else chain()
    return chain(add_decayed_weights(weight_decay), smoothing, scale_by_learning_rate(lr))


def adam(
    lr: Rate = 1e-3, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0
) -> Transform:
    """`torch.optim.Adam`: weight decay is added to the gradient."""
    return _adam(lr, betas, eps, weight_decay, decoupled=False)


def adamw(
    lr: Rate = 1e-3, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 1e-2
) -> Transform:
    """`torch.optim.AdamW`: weight decay shrinks the parameters directly.

    >>> optimizer, w = fz.optim.adamw(0.1, weight_decay=0), torch.ones(2)
    >>> optimizer.update(torch.tensor([5.0, -2.0]), optimizer.init(w), w)[0]
    tensor([-0.1000,  0.1000])
    """
    return _adam(lr, betas, eps, weight_decay, decoupled=True)


def _adam(lr: Rate, betas: Sequence[float], eps: float, weight_decay: float, decoupled: bool) -> Fused:
    require_rate(lr)
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise UsageError(f"betas must be a pair, such as (0.9, 0.999), not {betas!r}.")
    beta1, beta2 = betas
    moments, descend = scale_by_adam(beta1, beta2, eps), scale_by_learning_rate(lr)
    decay = add_decayed_weights(weight_decay)

    def update(updates: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, Tree]:
        updates = updates if decoupled else decay.update(updates, (), params)[0]
        updates, new_state = moments.update(updates, state, params)
        updates = decay.update(updates, (), params)[0] if decoupled else updates
        return descend.update(updates, ScheduleState(state.count), params)[0], new_state

    def in_place(params: list[Tensor], grads: list[Tensor], state: AdamState, grad_scale: float) -> Callable[[], Tree]:
        count = state.count + 1
        step = kernel.Step(count, rate_at(lr, state.count), beta1, beta2, eps, weight_decay, decoupled, grad_scale)
        note(lr=step.lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay, decoupled=decoupled)

        def overwrite() -> AdamState:
            kernel.update(params, grads, flatten(state.mu).leaves, flatten(state.nu).leaves, step)
            return state._replace(count=count)

        return overwrite

    return Fused(moments.init, update, in_place, elementwise=True)
