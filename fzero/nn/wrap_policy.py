"""Which of a module's parameters are gathered together at stage 3, and which of its parts `remat=` recomputes."""

import functools
import inspect
import sys
import types
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor, nn

from fzero import torch_private
from fzero.nn.buffers import catch_up
from fzero.runtime.serialization.captured import globals_in, names_in
from fzero.training.params.compiling import compiled
from fzero.training.params.gathered import gather_together, run_unit
from fzero.training.remat.policy import run_layer
from fzero.transforms.scan import scan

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
            own = dict(module.named_parameters("", False, False))
            if not repeated and _calls_scan(module):  # which gathers a stack of matrices one layer at a time
                own = {name: weight for name, weight in own.items() if weight.ndim < 3}
            unit += [ParameterSlot(index[module], name) for name in own]
        kinds = Counter(map(type, children))
        for child in children:
            visit(child, isinstance(module, _CONTAINERS) and kinds[type(child)] > 1, unit)

    visit(root, False, None)
    return {position: slots for position, slots in units.items() if slots}


def _calls_scan(module: nn.Module) -> bool:
    """Whether the module's own `forward` names `fz.scan`."""
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, types.FunctionType) or "scan" not in names_in(forward.__code__):
        return False
    named = [forward.__globals__.get(name) for name in globals_in(forward.__code__)]
    return any(value is scan or value is sys.modules["fzero"] for value in named)


def _is_one_kernel(module: nn.Module) -> bool:
    """Whether it is one of torch's own modules without children, such as a Linear."""
    return type(module).__module__.startswith("torch.") and not any(True for _ in module.children())


class Layers(NamedTuple):
    """What `remat=` recomputes in a module. Each is an index in `modules()`."""

    blocks: list[int]
    sequences: list[int]  # Sequentials of plain modules, which are cut before each matrix


def find_layers(root: nn.Module, units: Collection[int]) -> Layers:
    """The outermost repeated blocks, and outside those any block that is in a container or beside one of its class.

    A stage, which is mostly a list of blocks, gives way to them.
    """
    index = {module: position for position, module in enumerate(root.modules())}
    sizes = {module: sum(weight.numel() for weight in module.parameters()) for module in index}
    blocks = {m for m in index if sizes[m] and type(m).forward is not nn.Module.forward and not _is_one_kernel(m)}
    repeated = {child for m in index if isinstance(m, _CONTAINERS) for child in _of_one_class(m)} & blocks
    layers = Layers([], [])

    def visit(parent: nn.Module) -> None:
        is_container, alike = isinstance(parent, _CONTAINERS), _of_one_class(parent)
        count = len(layers.blocks) + len(layers.sequences)
        for child in parent.children():
            is_listed = is_container or (child in alike and not isinstance(child, _CONTAINERS))
            if child in repeated:
                add_repeated(child)
            elif (
                is_listed
                and child in blocks
                and any(map(sizes.get, child.children()))
                and repeated.isdisjoint(child.modules())
            ):
                layers.blocks.append(index[child])
            else:
                visit(child)
        if type(parent).forward is nn.Sequential.forward and count == len(layers.blocks) + len(layers.sequences):
            layers.sequences.append(index[parent])

    def add_repeated(block: nn.Module) -> None:
        lists = [each for each in (block, *block.children()) if isinstance(each, _CONTAINERS)]
        # Each must gather for itself. Otherwise it would hold on to the weights that were gathered for the stage.
        inner = [each for items in lists for each in items.children() if each in repeated and index[each] in units]
        if 2 * sum(sizes[each] for each in inner) > sizes[block]:
            for each in inner:
                add_repeated(each)
        else:
            layers.blocks.append(index[block])

    visit(root)
    return layers


def _of_one_class(parent: nn.Module) -> list[nn.Module]:
    """The children whose class another child has too."""
    kinds = Counter(map(type, parent.children()))
    return [child for child in parent.children() if kinds[type(child)] > 1]


def mark_layers(modules: list[nn.Module], layers: Layers) -> None:
    """Wrap the `forward` of each layer, so that the running step's `remat=` applies to it."""
    for block in (modules[index] for index in set(layers.blocks)):
        wrapper = functools.partial(run_layer, block, block.forward)
        vars(block)["forward"] = functools.update_wrapper(wrapper, block.forward)
    for sequence in (modules[index] for index in layers.sequences):
        vars(sequence).setdefault("forward", functools.partial(_forward_in_segments, sequence))


def _forward_in_segments(sequence: Any, input: Any) -> Any:
    """A Sequential's `forward`. Each module that has a matrix makes one layer with those that follow it."""
    segments: list[list[nn.Module]] = []
    for module in sequence:
        if not segments or any(weight.ndim > 1 for weight in module.parameters()):
            segments.append([])
        segments[-1].append(module)
    for segment in (nn.Sequential(*modules) for modules in segments):
        input = run_layer(segment, segment.forward, input) if len(segment) > 1 else segment.forward(input)
    return input


def gathering(unit: nn.Module, modules: list[nn.Module], slots: list[ParameterSlot]) -> Callable[..., Any]:
    """Wrap the unit's `forward`, so that the slots hold full weights in place of placeholders while it runs."""
    is_layer = not _is_one_kernel(unit)  # only layers are compiled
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
