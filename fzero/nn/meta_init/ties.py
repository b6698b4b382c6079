"""Initialising a tied weight as the module that made it would, and not as those that were given it."""

from typing import NamedTuple

import torch
from torch import nn

from fzero import torch_private

Slot = tuple[int, str]  # a module, by its index in `modules()`, and an attribute


class Ties(NamedTuple):
    """What the constructors' code says of the ties. In any other tie, the first module to hold the weight made it."""

    given: set[Slot]  # assigned another module's weight
    given_late: set[Slot]  # those of them that were assigned only after a parent's initialiser had run


class HiddenTies:
    """Puts a meta tensor in each place that was given a tied weight, so that initialising it there does nothing."""

    def __init__(self, root: nn.Module, ties: Ties) -> None:
        modules = list(root.modules())
        holders: dict[int, list[Slot]] = {}
        for index, module in enumerate(modules):
            for attribute, weight in torch_private.parameter_table(module).items():
                if weight is not None:
                    holders.setdefault(id(weight), []).append((index, attribute))
        self._hidden: dict[nn.Module, list[tuple[str, torch.Tensor, bool]]] = {}
        for slots in holders.values():
            maker = next((slot for slot in slots if slot not in ties.given), slots[0])
            for slot in slots:
                if slot != maker:
                    self._hide(modules[slot[0]], slot[1], parents_see=slot in ties.given - ties.given_late)

    def _hide(self, module: nn.Module, attribute: str, parents_see: bool) -> None:
        table = torch_private.parameter_table(module)
        weight = table[attribute]
        self._hidden.setdefault(module, []).append((attribute, weight, parents_see))
        table[attribute] = torch.empty(weight.shape, dtype=weight.dtype, device="meta")

    def show_to_parents(self, module: nn.Module) -> None:
        """Put back the tied weights that a parent's initialiser may set. Call it once `module`'s own has run."""
        for attribute, weight, parents_see in self._hidden.get(module, ()):
            if parents_see:
                torch_private.parameter_table(module)[attribute] = weight

    def show_all(self) -> None:
        """Put back every tied weight."""
        for module, hidden in self._hidden.items():
            torch_private.parameter_table(module).update({attribute: weight for attribute, weight, _ in hidden})
