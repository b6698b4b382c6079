"""From the Trainer's torch optimizer to a transform with the same result.

The torch optimizer never steps. It holds the parameter groups, whose rates the Trainer's scheduler sets as usual.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fzero import optim
from fzero import tree as trees
from fzero.errors import UsageError
from fzero.optim.schedules import Rate, Schedule
from fzero.optim.torch_optim.adapter import FromTorch
from fzero.optim.torch_optim.reach import Reach
from fzero.optim.transform import Composite, Fused, InPlace, Transform
from fzero.tree import Tree

_LEFT_OUT = "none"  # the label of weights that get a gradient, and are in no group
_NOT_SETTINGS = ("params", "param_names", "lr", "initial_lr")


class ConfigOptimizer(torch.optim.Optimizer):
    """The optimizer of a DeepSpeed config. As in DeepSpeed, it has all weights in one group."""

    def __init__(self, params: Any, recipe: Callable[[Rate], Transform], lr: float) -> None:
        super().__init__(params, {"lr": lr})
        self.recipe = recipe


class ConfigScheduler(torch.optim.lr_scheduler.LRScheduler):
    """The scheduler of a DeepSpeed config."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Callable[[float], Schedule]) -> None:
        self._schedules = [schedule(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [schedule(self.last_epoch) for schedule in self._schedules]

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().state_dict().items() if name != "_schedules"}


def require_unused(optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimizer whose state would be lost. Then free any state that its constructor has made."""
    name = type(optimizer).__name__
    if any(state and state.get("step", 1) for state in optimizer.state.values()):
        raise UsageError(f"optimizers= has a {name} that already has state. Pass a new one, or resume a checkpoint.")
    if callable(getattr(optimizer, "eval", None)) or type(optimizer).__module__.startswith("bitsandbytes."):
        raise UsageError(
            f"fz.with_zero cannot use the optimizer {name}: it swaps weights for evaluation, or looks them up by "
            "identity. Use another, or a loop of your own with fz.zero."
        )
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise UsageError(f"optimizers= has a {name} without a rate, and a scheduler cannot see its state. Give it lr=.")
    optimizer.state.clear()


def settings_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """All that `transform_of` copies from the optimizer. If this changes, as under OneCycleLR, call that again."""
    return [(len(group["params"]), repr(_settings(group))) for group in optimizer.param_groups]


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_SETTINGS}


def transform_of(optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor]) -> Transform:
    """A transform with a part for each parameter group."""
    names = {id(weight): name for name, weight in weights.items()}
    labels, parts = dict[str, str](), dict[str, Transform]()
    for index, group in enumerate(optimizer.param_groups):
        if foreign := sum(id(weight) not in names for weight in group["params"]):
            raise UsageError(
                f"optimizers= has {foreign} parameters that are not the model's, so they would not train. "
                "Make each an attribute of the model, and make the optimizer after the last change to the model."
            )
        if group["params"]:
            labels |= {names[id(weight)]: str(index) for weight in group["params"]}
            parts[str(index)] = _part(optimizer, group, functools.partial(_rate, optimizer, index))
    if len(parts) > 1 and any(isinstance(x, FromTorch) and x.optimizer.reach is Reach.TREE for x in parts.values()):
        raise UsageError(
            f"{type(optimizer).__name__} couples its parameters, so it must have them in one group. "
            "Make it from model.parameters(), and pass it as optimizers=."
        )
    if any(weight.requires_grad and name not in labels for name, weight in weights.items()):
        parts[_LEFT_OUT] = optim.scale(0.0)  # as in torch, their gradients still count in the norm
    whole = optim.partition(parts, lambda name, leaf: labels.get(name, _LEFT_OUT))
    fused = {label: part for label, part in parts.items() if isinstance(part, Fused)}
    if len(fused) < len(parts):
        return whole
    assert isinstance(whole, Composite)
    return Fused.of(whole.combine, whole.parts, functools.partial(_in_place, fused, labels))


def _rate(optimizer: torch.optim.Optimizer, index: int, count: int) -> float:
    return float(optimizer.param_groups[index]["lr"])


def _part(optimizer: Any, group: Mapping[str, Any], lr: Rate) -> Transform:
    """One group's transform: fzero's own where it has one, since that is faster."""
    kind = type(optimizer)
    if kind is ConfigOptimizer:
        return optimizer.recipe(lr)
    is_plain = not any(group.get(name) for name in ("amsgrad", "maximize", "dampening"))
    if is_plain and kind in (torch.optim.Adam, torch.optim.AdamW):
        recipe = optim.adamw if group["decoupled_weight_decay"] else optim.adam
        return recipe(lr, tuple(map(float, group["betas"])), group["eps"], group["weight_decay"])
    if is_plain and kind is torch.optim.SGD:
        return optim.sgd(lr, group["momentum"], weight_decay=group["weight_decay"], nesterov=group["nesterov"])
    if kind.__module__.startswith("torch.optim."):
        return optim.from_torch(kind, lr, **_accepted(kind, _settings(group)))
    return optim.from_torch(_maker_of_copies(optimizer, _settings(group)), lr)


def _accepted(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in inspect.signature(kind).parameters if name in values}


def _maker_of_copies(optimizer: Any, settings: dict[str, Any]) -> Callable[..., torch.optim.Optimizer]:
    """A function that makes an optimizer like this one, for one group. A class may keep settings in attributes."""
    kind, defaults = type(optimizer), _settings(optimizer.defaults)
    attributes = {name: x for name, x in vars(optimizer).items() if isinstance(x, bool | int | float | str | tuple)}

    def make(params: list[Tensor], lr: float) -> torch.optim.Optimizer:
        made = kind([settings | {"params": params, "lr": lr}], **_accepted(kind, attributes | defaults | {"lr": lr}))
        vars(made).update(attributes)
        return made

    make.__name__ = kind.__name__
    return make


def _in_place(
    parts: Mapping[str, Fused], labels: Mapping[str, str], params: Tree, state: Tree, scale: float
) -> InPlace:
    """Prepare each group's fused update, and join them."""
    names = trees.flatten(params).names
    rows = {label: [row for row, name in enumerate(names) if labels[name] == label] for label in parts}
    updates = {
        label: part.in_place({k: x if labels.get(k) == label else None for k, x in params.items()}, state[label], scale)
        for label, part in parts.items()
    }
    slots = {row: each for label in parts for row, each in zip(rows[label], updates[label].slots, strict=True)}

    def overwrite(given: Mapping[int, Sequence[Tensor]]) -> None:
        for label, update in updates.items():
            update.overwrite({place: given[row] for place, row in enumerate(rows[label]) if row in given})

    opt_state = {label: update.opt_state for label, update in updates.items()}
    return InPlace(opt_state, [slots[row] for row in range(len(names))], overwrite)
