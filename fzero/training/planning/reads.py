"""Python's reads of tensors whose values a plan does not know. A loss may report such a number, but not act on it."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fzero import torch_private
from fzero.training.planning.tensors import Simulation, branches_on_values, cannot_plan

_READS = {"item", "tolist", "numpy", "__array__", "__format__"}
_IF_FINITE = {"isnan": False, "isinf": False, "isfinite": True}


class UnknownNumber(float):
    """What `.item()` gives in a loss. Arithmetic on it gives another, and a comparison raises."""

    def _same(self, *others: Any) -> Any:
        return NotImplemented if others and isinstance(others[0], Tensor) else self

    def _refuse(self, *others: Any) -> NoReturn:
        raise branches_on_values()

    __hash__ = float.__hash__


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "radd",
    "rsub",
    "rmul",
    "rtruediv",
    "rfloordiv",
    "rmod",
    "rpow",
    "neg",
    "abs",
    "round",
]:
    setattr(UnknownNumber, f"__{_name}__", UnknownNumber._same)
for _name in ["lt", "le", "gt", "ge", "eq", "ne", "bool", "int", "index", "trunc", "floor", "ceil"]:
    setattr(UnknownNumber, f"__{_name}__", UnknownNumber._refuse)


class DirectReads(TorchFunctionMode):
    """Answers the calls that reach a tensor's memory without an operator, and takes unknown values to be finite."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self._simulation = simulation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS or name in _IF_FINITE or name == "data_ptr":
            tensor = torch.func.debug_unwrap(args[0]) if args else None
            if tensor is not None and torch_private.has_own_storage(tensor) and not self._simulation.is_known(tensor):
                return self._answer(name, *args)
        return func(*args, **kwargs or {})

    def _answer(self, name: str, tensor: Tensor, *others: Any) -> Any:
        in_loss = self._simulation.in_loss
        if name in _IF_FINITE:
            return torch.full((), _IF_FINITE[name], device="cpu").expand(tensor.shape)
        if name == "data_ptr":
            if in_loss:
                raise cannot_plan("gives a tensor's memory to a kernel", "Wrap that in torch.library.custom_op.")
            return self._simulation.ledger.note_write(tensor)  # fzero asks only so as to end a copy-on-write
        if name == "__format__":
            return "?"
        if name == "item":
            return UnknownNumber(1) if in_loss else tensor.item()
        if name == "tolist":
            return _nested(UnknownNumber(1) if in_loss else 1.0, tensor.shape)
        raise branches_on_values()


def _nested(value: float, shape: tuple[int, ...]) -> Any:
    return [_nested(value, shape[1:])] * shape[0] if shape else value
