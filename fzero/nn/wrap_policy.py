"""Which of a module's parameters are gathered together at stage 3."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fzero import torch_private
from fzero.nn.buffers import catch_up
from fzero.training.params.compiling import compiled
from fzero.training.params.gathered import gather_together, run_unit

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class ParameterSlot(NamedTuple):
    """Where a parameter sits: a module, by its index in `modules()`, and an attribute."""

    module: int
    attribute: str


def find_units(root: nn.Module) -> dict[int, list[ParameterSlot]]:
    """The modules whose `forward` gathers, each with the parameters that it gathers.

    A unit is a repeated layer, less any repeated layers inside it such as experts, or else a module without children.
    """
    index = {module: position for position, module in enumerate(root.modules())}
    units: dict[int, list[ParameterSlot]] = {}
    visited = set()

    def visit(module: nn.Module, repeated: bool, unit: list[ParameterSlot] | None) -> None:
        if module in visited:
            return
        visited.add(module)
        children = list(module.children())
        if type(module).forward is not nn.Module.forward:
            is_layer = repeated and children and not (unit is not None and isinstance(module, _CONTAINERS))
            if is_layer or (unit is None and not children):
                unit = units[index[module]] = []
        if unit is not None:
            unit += [ParameterSlot(index[module], name) for name, _ in module.named_parameters("", False, False)]
        kinds = Counter(map(type, children))
        for child in children:
            visit(child, isinstance(module, _CONTAINERS) and kinds[type(child)] > 1, unit)

    visit(root, False, None)
    return {position: slots for position, slots in units.items() if slots}


def gathering(unit: nn.Module, modules: list[nn.Module], slots: list[ParameterSlot]) -> Callable[..., Any]:
    """Wrap the unit's `forward`, so that the slots hold full weights in place of placeholders while it runs."""
    # Only layers are compiled. One of torch's own modules without children is a single kernel already.
    is_layer = any(True for _ in unit.children()) or not type(unit).__module__.startswith("torch.")
    tables = [(torch_private.parameter_table(modules[slot.module]), slot.attribute) for slot in slots]
    wrapper = functools.partial(_forward_with_full_weights, unit, unit.forward, is_layer, tables)
    return functools.update_wrapper(wrapper, unit.forward)


@torch_private.uncompiled
def _forward_with_full_weights(
    unit: nn.Module,
    forward: Callable[..., Any],
    is_layer: bool,
    tables: list[tuple[dict[str, Any], str]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    placeholders = [table[attribute] for table, attribute in tables]

    def install(weights: list[Tensor]) -> None:
        for (table, attribute), weight in zip(tables, weights, strict=True):
            table[attribute] = weight

    def run(weights: list[Tensor]) -> Any:
        install(weights)
        try:
            chosen = compiled(forward) if is_layer else forward
            result = chosen(*args, **kwargs)
            if chosen is not forward:
                catch_up(unit)
            return result
        finally:  # a checkpoint inside the layer recomputes with the placeholders
            install(placeholders)

    if unit.training and vars(unit).get("gradient_checkpointing"):  # transformers has that checkpoint inside `forward`
        gather_together(placeholders)
    return run_unit(run, placeholders)
