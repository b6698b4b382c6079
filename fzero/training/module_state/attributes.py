"""Reading, comparing and replacing what a module keeps outside `params`: attributes and non-persistent buffers."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fzero import torch_private, transformers_private
from fzero.runtime.serialization.captured import is_plain_tensor
from fzero.sharding.sharded import private_copy

# A module's mode, its tables of weights and hooks, and a flag that means nothing without those hooks.
_NOT_ITS_OWN = frozenset({*vars(nn.Module()), transformers_private.HAS_RECORDING_HOOKS})
_FAR_AHEAD = 1_000_003


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """A module's own attributes and non-persistent buffers, by name."""
    own = {name: value for name, value in vars(module).items() if name not in _NOT_ITS_OWN}
    return own | {name: torch_private.buffer_table(module)[name] for name in _non_persistent(module)}


def set_attribute(module: nn.Module, name: str, value: Any) -> None:
    if name in torch_private.buffer_table(module):
        dict.__setitem__(torch_private.buffer_table(module), name, value)
    else:
        vars(module)[name] = _refilled(vars(module).get(name), value)


def _refilled(old: Any, new: Any) -> Any:
    """`new`, written into the containers of `old` where possible, since a hook may hold one of them too."""
    if type(old) is not type(new) or type(old) not in (dict, OrderedDict, deque, list):
        return new
    if isinstance(old, dict):
        new = {key: _refilled(old.get(key), item) for key, item in new.items()}
    old.clear()
    if isinstance(old, dict):
        old.update(new)
    else:
        old.extend(new)
    return old


def _non_persistent(module: nn.Module) -> set[str]:
    return torch_private.non_persistent_buffers(module) & torch_private.buffer_table(module).keys()


def _mapped(f: Callable[[Any], Any], value: Any) -> Any:
    """`value` in new containers, with `f` applied to what they hold."""
    kind = type(value)
    if kind in (dict, OrderedDict):
        return kind({key: _mapped(f, item) for key, item in value.items()})
    if kind is deque:
        return deque([_mapped(f, item) for item in value], value.maxlen)
    if kind in (list, tuple):
        return kind([_mapped(f, item) for item in value])
    return f(value)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (dict, OrderedDict, deque, list, tuple):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _leaves(item)
    else:
        yield value


def copied(value: Any) -> Any:
    """A copy that later writes to `value` do not reach. Weights and other objects are not copied."""
    return _mapped(lambda leaf: private_copy(leaf) if is_plain_tensor(leaf) else leaf, value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or is_plain_tensor(value)


def distance(first: Any, second: Any) -> float:
    """The largest difference between two values' numbers; infinite if they differ in form. NaNs count as equal."""
    ours, theirs = list(_leaves(first)), list(_leaves(second))
    return max(map(_leaf_distance, ours, theirs), default=0.0) if len(ours) == len(theirs) else math.inf


def _leaf_distance(first: Any, second: Any) -> float:
    if first is second:
        return 0.0
    if not (_is_number(first) and _is_number(second)):  # other objects cannot be compared
        return 0.0 if type(first) is type(second) else math.inf
    if not isinstance(first, Tensor) and not isinstance(second, Tensor):
        gap = abs(first - second)
        return 0.0 if math.isnan(gap) else gap
    first, second = torch.as_tensor(first), torch.as_tensor(second)
    if first.shape != second.shape:
        return math.inf
    if not first.is_floating_point() and not first.is_complex():
        first = first.double()
    gaps = (first - second.to(first)).abs()
    return float(gaps.nan_to_num(0.0).max()) if gaps.numel() else 0.0


def magnitude(value: Any) -> float:
    """The largest absolute value among the finite floating-point numbers in `value`."""
    floats = map(torch.as_tensor, floats_in(value))
    return max((float(x.abs().nan_to_num(0.0, 0.0).max()) for x in floats if x.numel()), default=0.0)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (is_plain_tensor(leaf) and leaf.dtype.is_floating_point and leaf.itemsize > 1)


def is_log(value: Any) -> bool:
    """Whether `value` could be a log of past calls: a list, or a dict of lists."""
    return all(map(is_log, value.values())) if isinstance(value, dict) else isinstance(value, list | deque)


def floats_in(value: Any) -> list[Any]:
    """The floating-point numbers and tensors that `value` is or holds."""
    return [leaf for leaf in _leaves(value) if _is_float(leaf)]


def has_nan(value: Any) -> bool:
    return any(bool(torch.as_tensor(leaf).isnan().any()) for leaf in floats_in(value))


def with_nans(value: Any) -> Any:
    """`value` with NaN for each floating-point number, which then shows in whatever is computed from it."""
    return _mapped(lambda leaf: leaf * math.nan if _is_float(leaf) else leaf, copied(value))


class Count(int):
    """An int that stands for a counter at a much later step, and records whether anything is decided by it.

    Any other use shows in the result, since the count is so large.
    """

    decisions: list[bool]

    @classmethod
    def far_after(cls, value: int) -> "Count":
        return cls._sharing(value + _FAR_AHEAD, [])

    @classmethod
    def _sharing(cls, value: int, decisions: list[bool]) -> "Count":
        count = cls(value)
        count.decisions = decisions
        return count

    __hash__ = int.__hash__


def _counting(name: str) -> Callable[[Count, Any], Any]:
    """An arithmetic method of `Count`, whose result shares the record of decisions."""

    def method(self: Count, other: Any) -> Any:
        result = getattr(int, name)(self, other)
        return Count._sharing(result, self.decisions) if type(result) is int else result

    return method


def _deciding(name: str) -> Callable[..., Any]:
    """A method of `Count` that records a decision, as a comparison does."""

    def method(self: Count, *other: Any) -> Any:
        self.decisions.append(True)
        return getattr(int, name)(self, *other)

    return method


for _name in "add", "radd", "sub", "rsub", "mul", "rmul", "floordiv":
    setattr(Count, f"__{_name}__", _counting(f"__{_name}__"))
for _name in "lt", "le", "gt", "ge", "eq", "ne", "mod", "and", "divmod", "bool":
    setattr(Count, f"__{_name}__", _deciding(f"__{_name}__"))
