"""The gradient of a stacked leaf, one layer at a time.

Autograd would collect the layers' gradients into one of the leaf's full size. So each is taken out of the graph as it
is made, and reduced like a leaf's. Only the shards are put together.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fzero import torch_private
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Location, Shard, loaded, move_to
from fzero.training.grads.graph import nodes_since
from fzero.training.params.table import ParamTable
from fzero.training.stacked.layers import index_in_shard, layer_position, leaf_and_layer

Grads = tuple[Tensor | None, ...]
Receiver = Callable[[dict[int, Tensor]], None]


def divert_layers(loss: Tensor, stacks: Mapping[int, Tensor], receive: Receiver) -> None:
    """Have backward pass the gradients of the `stacks`' layers to `receive`, by position, and not on to the leaves."""
    positions = {id(leaf): position for position, leaf in stacks.items()}
    for node in nodes_since(0, [loss.grad_fn]):
        exits = {}
        for slot, (following, output) in enumerate(node.next_functions):
            leaf, layers = _layers_behind(following, output)
            if id(leaf) in positions and len(layers) == 1:
                exits[slot] = layer_position(positions[id(leaf)], layers[0]), leaf.shape[1:]
        if exits:
            node.register_hook(functools.partial(_take_out, exits, receive))


def _layers_behind(node: Node | None, output: int) -> tuple[Any, range]:
    """The leaf of which a node's output is a run of layers, and those layers. Otherwise None, and no layers."""
    kind = type(node).__name__
    if kind in ("SelectBackward0", "UnbindBackward0"):  # which remove the dimension
        return _picked(node, output)
    return _run_of_layers(node, output)


def _run_of_layers(node: Any, output: int) -> tuple[Any, range]:
    if type(node) is torch_private.LEAF_NODE:
        return node.variable, range(len(node.variable) if node.variable.ndim else 0)
    return _picked(node, output) if type(node).__name__ in ("SliceBackward0", "SplitBackward0") else (None, range(0))


def _picked(node: Any, output: int) -> tuple[Any, range]:
    """What one of torch's views picks of its input's layers."""
    leaf, layers = _run_of_layers(*node.next_functions[0])
    if leaf is None or _saved(node, "dim") % leaf.ndim:
        return None, range(0)
    match type(node).__name__:
        case "SliceBackward0":
            return leaf, layers[_saved(node, "start") : _saved(node, "end") : _saved(node, "step")]
        case "SplitBackward0":
            return leaf, layers[output * _saved(node, "split_size") :][: _saved(node, "split_size")]
        case "SelectBackward0":
            return leaf, layers[_saved(node, "index") :][:1]
    return leaf, layers[output:][:1]


def _saved(node: Node, name: str) -> Any:
    """An integer that a node has saved. Torch shows a negative one as unsigned."""
    value = torch_private.saved_by(node, name)
    return value - 2**64 if value is not None and value >= 2**63 else value


@torch_private.without_function_modes
def _take_out(exits: dict[int, tuple[int, torch.Size]], receive: Receiver, grads: Grads, _: Grads) -> Grads | None:
    if not torch_private.backward_accumulates():  # a custom backward has asked for a gradient of its own
        return None
    taken: dict[int, Tensor] = {}
    for slot, (position, shape) in exits.items():
        if (grad := grads[slot]) is not None:
            grad = grad.to_dense().reshape(shape)
            taken[position] = taken[position] + grad if position in taken else grad
    if taken:
        receive(taken)
    return tuple(None if slot in exits else grad for slot, grad in enumerate(grads))


def stack_shards(rank: Rank, table: ParamTable, shards: dict[int, Shard], location: Location) -> None:
    """Replace the layers among the gradients' `shards` with shards of their leaves, which are kept at `location`."""
    layers_of: dict[int, dict[int, int]] = {}
    for position in shards:
        leaf, index = leaf_and_layer(position)
        if index is not None:
            layers_of.setdefault(leaf, {})[position] = index
    for leaf, layers in layers_of.items():
        param = table[leaf]
        if leaf in shards:  # the loss has also used it whole
            total = loaded(shards.pop(leaf)).clone()
        else:
            total = torch.zeros(param.layout.shard_shape(rank.index), dtype=param.grad_dtype, device=rank.device)
        for position, index in layers.items():
            shard = shards.pop(position)
            if (place := index_in_shard(table[position].layout, index, rank.index)) is not None:
                total.select(-len(param.layout.shape), place).add_(loaded(shard))  # after any dimension of examples
        shards[leaf] = move_to(rank, total, location)
