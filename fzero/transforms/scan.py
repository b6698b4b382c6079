"""A loop over layers whose weights are stacked along dimension 0."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import UsageError, refuse, require_callable, require_int
from fzero.sharding.sharded import Sharded
from fzero.training.params.gathered import gathered
from fzero.tree import Flat, Tree

Carry = TypeVar("Carry")


@torch_private.uncompiled
def scan(
    f: Callable[[Carry, Tree], tuple[Carry, Tree]],
    carry: Carry,
    stacked: Tree,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Tree]:
    """Run `carry, y = f(carry, layer)` for each layer of `stacked`, and return the last carry and the stacked `y`s.

    A layer is `stacked` with each leaf indexed along dimension 0. `f` is called as `gathered(f)` is. So stage 3 gathers
    one layer at a time, in forward and in backward, and reduces one layer's gradient at a time. `compile=` and `remat=`
    apply to `f`.

    Args:
        length: the number of layers, which is needed only if `stacked` has no leaves.
        reverse: start from the last layer. The `y`s stay in the order of the layers.

    >>> fz.scan(lambda h, layer: (h * layer["w"], h), torch.tensor(1.0), {"w": torch.tensor([2.0, 3.0, 4.0])})
    (tensor(24.), tensor([1., 2., 6.]))
    """
    require_callable("scan's f", f)
    flat = trees.flatten(stacked)
    indices = range(_length_of(flat, length))
    columns = {first: _layers_of(flat.leaves[first]) for first in dict.fromkeys(flat.first_places)}
    run, ys = gathered(f), {}
    for index in reversed(indices) if reverse else indices:
        returned = run(carry, flat.replacing({first: column[index] for first, column in columns.items()}))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise UsageError(
                f"scan's f must return a pair (carry, y), not a {type(returned).__name__}. "
                "If there is no y, return (carry, None)."
            )
        carry, ys[index] = returned
    return carry, _stacked([trees.flatten(ys[index]) for index in indices])


def _length_of(stacked: Flat, length: int | None) -> int:
    named = list(zip(stacked.names, stacked.leaves, strict=True))
    if any(isinstance(leaf, Sharded) for leaf in stacked.leaves):
        raise UsageError("scan got sharded leaves. Call it in a loss_fn or under fz.evaluate, or fz.unshard them.")
    refuse(
        "scan needs tensors with the layers along dimension 0, but these have no such dimension",
        [name for name, leaf in named if not isinstance(leaf, Tensor) or not leaf.ndim],
        "Let f close over whatever all layers share.",
    )
    if length is None and not named:
        raise UsageError("scan found no tensor in stacked. Say how many times to call f, with length=.")
    count = len(stacked.leaves[0]) if length is None else require_int("length", length, 0)
    refuse(
        f"scan needs {count} layers in each leaf, as {named[0][0] + ' has' if length is None else 'length says'}",
        [f"{name}: shape {tuple(leaf.shape)}" for name, leaf in named if len(leaf) != count],
        "Stack every leaf along dimension 0, and let f close over whatever all layers share.",
    )
    return count


def _layers_of(leaf: Tensor) -> Sequence[Tensor]:
    # Indexing would make a gradient of the leaf's full size for each layer. But a buffer's layers may be written to,
    # which autograd forbids for those that `unbind` gives.
    return [leaf[index] for index in range(len(leaf))] if isinstance(leaf, nn.Buffer) else leaf.unbind()


def _stacked(ys: list[Flat]) -> Tree:
    if not ys:
        return None
    for index, y in enumerate(ys):
        if y.structure != ys[0].structure:
            raise UsageError(
                f"scan's f gave a y of {y.structure} for layer {index}, and {ys[0].structure} for layer 0."
            )
    columns = zip(*(y.leaves for y in ys), strict=True)
    return ys[0].rebuild(torch.stack([torch.as_tensor(leaf) for leaf in column]) for column in columns)
