"""Which leaves a loss uses one layer at a time, and whether it has needed any of them whole all the same."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.autograd.graph import Node

from fzero import torch_private
from fzero.training.params.table import ParamTable
from fzero.training.stacked.layers import has_layers, layer_of_view, layer_position, leaf_and_layer

_INDEXING = "SelectBackward0", "UnbindBackward0"


class StackUses:
    """What one rank has seen in one step."""

    def __init__(self, table: ParamTable) -> None:
        self._table = table
        self._layers: dict[int, set[int]] = {}  # that have been viewed, by the position of their leaf
        self._hooked: set[int] = set()
        self._whole: set[int] = set()
        self._bytes = sum(param.full_bytes for param in table.values())
        self._stack_bytes = sum(param.full_bytes for param in table.values() if len(param.layout.shape) > 2)

    def place_of(self, position: int, view: Tensor) -> tuple[int, int]:
        """The leaf or the layer to gather for a `view` of the leaf, and the element of the leaf at which it starts."""
        param = self._table[position]
        if position not in self._table or (index := layer_of_view(view, param.layout.shape)) is None:
            return position, 0
        self._layers.setdefault(position, set()).add(index)
        if not has_layers(param):
            return position, 0
        return layer_position(position, index), index * math.prod(param.layout.shape[1:])

    def note_hook(self, position: int) -> None:
        """Note that a view of this leaf has a hook, so that its gradient must go on through autograd."""
        self._hooked.add(leaf_and_layer(position)[0])

    def reduced_by_layer(self, copies: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Those of the step's `copies` of the leaves whose gradients can be reduced one layer at a time."""
        viewed = {p: copies[p] for p in self._layers.keys() - self._hooked if has_layers(self._table[p])}
        return {p: leaf for p, leaf in viewed.items() if leaf.requires_grad and not torch_private.has_hooks(leaf)}

    def note_full_gradient(self, position: int) -> None:
        if len(self._layers.get(position, ())) > 1:
            self._whole.add(position)

    def note_unit(self, positions: Sequence[int], first_node: int, nodes: Sequence[Node]) -> None:
        """Note the stacks that a unit indexes, if it has most of the model's. A layer has only its share of experts.

        The unit's `nodes` start at number `first_node`. The one before is its all-gather, which gave it `positions`.
        """
        size = sum(self._table[p].full_bytes for p in set(positions) if p in self._table and self._is_stack(p))
        if 2 * size > self._stack_bytes and 4 * size > self._bytes:
            edges = [node.next_functions[0] for node in nodes if type(node).__name__ in _INDEXING]
            self._whole.update(positions[i] for node, i in edges if torch_private.node_number(node) == first_node - 1)

    def _is_stack(self, position: int) -> bool:
        """Whether the leaf may be a stack of matrices. The rows of a mere matrix are seldom layers, and are small."""
        return len(self._table[position].layout.shape) > 2

    def held_whole(self) -> list[str]:
        """The names of the stacks that were indexed by layer, and yet were gathered or reduced whole."""
        return [self._table[p].name for p in sorted(self._whole) if p in self._table and self._is_stack(p)]
