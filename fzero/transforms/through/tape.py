"""Differentiating code that autograd cannot see, such as an optimizer that works in place under `no_grad`.

Its operations are recorded as they run, and then run again on tensors that autograd follows. A tensor is known by its
storage, so `.data` and `.detach()` hide nothing.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import UsageError
from fzero.sharding.operators import kind_of
from fzero.tree import Flat

_COPIES_AND_READS = {"_lazy_clone", "_local_scalar_dense", "item"}  # a dispatch mode's own read arrives as `item`


class _Followed:
    """An operand that depends on the inputs."""

    def __init__(self, storage: int) -> None:
        self.storage = storage


class _Operation(NamedTuple):
    func: Any
    arguments: Flat  # its args and kwargs, with a `_Followed` or a copy for each tensor
    written: list[int]  # the positions among those of the tensors that it changes in place
    results: list[int]  # the storages of those tensors, or else of the ones that it returns


class Tape(torch_private.DispatchMode):
    """While it is open, records the elementwise operations that depend on the `inputs`."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        """Each input must have a storage of its own."""
        super().__init__()
        self._inputs = list(inputs)
        # Holding each tensor keeps its storage's number from being used again.
        self._followed = {torch_private.storage_number(tensor): tensor for tensor in self._inputs}
        self._operations: list[_Operation] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = trees.flatten((args, kwargs))
        if func.is_view or not any(map(self._is_followed, given.leaves)):
            return func(*args, **kwargs)
        operands = Flat([self._operand(leaf, func) for leaf in given.leaves], given.structure)
        result = func(*args, **kwargs)

        written = trees.flatten(torch_private.written_arguments(func, args, kwargs)).leaves
        made = [x for x in written or trees.flatten(result).leaves if isinstance(x, Tensor)]
        if not made:  # such as .item()
            return result
        positions = {id(leaf): position for position, leaf in reversed(list(enumerate(given.leaves)))}
        storages = list(map(torch_private.storage_number, made))
        self._operations.append(_Operation(func, operands, [positions[id(x)] for x in written], storages))
        self._followed.update(zip(storages, made, strict=True))
        return result

    def _is_followed(self, leaf: Any) -> bool:
        is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
        return is_dense and torch_private.storage_number(leaf) in self._followed

    def _operand(self, leaf: Any, func: Any) -> Any:
        if not self._is_followed(leaf):
            return leaf.clone() if isinstance(leaf, Tensor) else leaf  # it may change before it is used again
        storage = torch_private.storage_number(leaf)
        kind, known = kind_of(func), self._followed[storage]
        is_elementwise = kind.is_pointwise or kind.is_foreach or kind.name in _COPIES_AND_READS
        if not is_elementwise or (leaf.shape, leaf.dtype) != (known.shape, known.dtype):
            raise UsageError(
                f"fz.grad_through cannot differentiate the optimizer's {kind.name}, which is not an elementwise "
                "operation on a whole shard. For one of torch's optimizers, leave out fused=True."
            )
        return _Followed(storage)

    def vjp(self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of each input, given the `cotangents` of some tensors that the recorded code has made."""
        leaves = [tensor.detach().requires_grad_() for tensor in self._inputs]
        values = dict(zip(map(torch_private.storage_number, self._inputs), leaves, strict=True))
        with torch.enable_grad():
            for operation in self._operations:
                values.update(zip(operation.results, _run_again(operation, values), strict=True))
        ends = [values.get(torch_private.storage_number(output)) for output in outputs]
        pairs = [(end, x) for end, x in zip(ends, cotangents, strict=True) if end is not None and end.requires_grad]
        if not pairs:
            return list(map(torch.zeros_like, self._inputs))
        return list(
            torch.autograd.grad([end for end, _ in pairs], leaves, [x for _, x in pairs], materialize_grads=True)
        )


def _run_again(operation: _Operation, values: dict[int, Tensor]) -> list[Tensor]:
    """The results of an operation, which changes none of the `values`."""
    func, given = operation.func, operation.arguments
    leaves = [values[leaf.storage] if isinstance(leaf, _Followed) else leaf for leaf in given.leaves]
    args, kwargs = given.rebuild(leaves)
    name = kind_of(func).name.removeprefix("_foreach_")
    if name == "sqrt" or (name == "pow" and isinstance(args[1], float) and args[1] == 0.5):
        return list(map(_Root.apply, trees.flatten(args[0]).leaves))
    if func is torch_private.lazy_clone:
        return leaves
    if name == "div":
        leaves = _without_slope_over_zero(leaves, args)
        args, kwargs = given.rebuild(leaves)
    if kwargs.pop("out", None) is not None:  # which autograd does not take
        return [func.overloadpacket(*args, **kwargs)]
    for position in operation.written:
        leaves[position] = leaves[position].clone()
    args, kwargs = given.rebuild(leaves)
    result = func(*args, **kwargs)
    made = [leaves[position] for position in operation.written] or trees.flatten(result).leaves
    return [tensor for tensor in made if isinstance(tensor, Tensor)]


def _without_slope_over_zero(leaves: list[Any], args: Sequence[Any]) -> list[Any]:
    """The `leaves` of a division, with each dividend detached whose divisor is the number 0.

    Such a quotient is infinite whatever is divided, and autograd would give NaN. Torch's RAdam makes it to get a 0.
    """
    dividends, divisors = (trees.flatten(operand).leaves for operand in args[:2])
    pairs = zip(dividends, divisors * len(dividends), strict=False)  # one divisor may serve a whole list
    flat = [not isinstance(divisor, Tensor) and divisor == 0 for _, divisor in pairs]
    return [x.detach() if is_flat else x for x, is_flat in zip(leaves, flat, strict=False)] + leaves[len(flat) :]


class _Root(torch.autograd.Function):
    """A square root whose derivative at zero is zero.

    Adam's second moment is zero only where all gradients have been. It has no slope there itself, so the true product
    of the two slopes is finite, where torch's would be NaN.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        root = x.sqrt()
        ctx.save_for_backward(root)
        return root

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (root,) = ctx.saved_tensors
        return (grad / (2 * root)).masked_fill_(root == 0, 0)
