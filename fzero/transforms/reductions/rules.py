"""How each of torch's reductions is put together from the shards' own.

A rule reduces this rank's shard at once, and gives a generator for the rest. That yields a part to all-reduce, is sent
the total, and in the end returns the results. It does not hold the shard.
"""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero.sharding.propagation import Cut, global_indices

Part = tuple[str, Tensor]  # "sum" or "max", and what this rank adds to it
Steps = Generator[Part, Tensor, Sequence[Tensor]]

_NO_INDEX = torch.iinfo(torch.int64).max


class Reducible(NamedTuple):
    """A shard, and how it is to be reduced."""

    local: Tensor
    dims: list[int]
    arguments: dict[str, Any]  # the operator's, by name
    elements: int  # that go into each result, on all ranks together
    cuts: tuple[Cut, ...]  # of `dims`
    place: int  # this rank's, among the `ranks` that hold the other elements
    ranks: int

    def reduced(self, reduce: Callable[..., Tensor], neutral: Any, dtype: torch.dtype, /, **options: Any) -> Tensor:
        """The shard's own reduction, in `dtype`. An empty shard's is `neutral`, since torch may refuse to reduce it."""
        if self.local.numel():
            return reduce(self.local, dim=self.dims, keepdim=True, **options).to(dtype)
        shape = [1 if dim in self.dims else length for dim, length in enumerate(self.local.shape)]
        return self.local.new_full(shape, neutral, dtype=dtype)


def _widest(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which parts travel."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else torch.int64


def _accumulating(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which torch adds up numbers of `dtype`."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else torch.int64


def _total(part: Tensor, finish: Callable[[Tensor], Tensor] = lambda total: total) -> Steps:
    return [finish((yield "sum", part))]


def _all_parts(part: Tensor, place: int, ranks: int, finish: Callable[[Tensor], Tensor]) -> Steps:
    """`finish` of all ranks' parts, stacked."""
    parts = part.new_zeros(ranks, *part.shape)
    parts[place] = part
    return _total(parts, finish)


def _extreme(part: Tensor, is_max: bool) -> Steps:
    if not part.is_floating_point():
        return [(yield "max", part) if is_max else ~(yield "max", ~part)]
    # A backend's maximum may drop a NaN, so a flag travels beside each value.
    is_nan = part.isnan()
    signed = (part if is_max else -part).masked_fill(is_nan, -math.inf)
    highest, has_nan = yield "max", torch.stack([signed, is_nan.to(part.dtype)])
    return [(highest if is_max else -highest).masked_fill(has_nan > 0, math.nan)]


def _worst(dtype: torch.dtype, is_max: bool) -> float:
    """The number that no maximum or minimum prefers."""
    if dtype.is_floating_point:
        return -math.inf if is_max else math.inf
    return torch.iinfo(torch.int64).min if is_max else torch.iinfo(torch.int64).max


def _own_sum(x: Reducible, add_up: Callable[..., Tensor] = torch.sum) -> Tensor:
    return x.reduced(add_up, 0, _widest(x.local.dtype), dtype=_accumulating(x.local.dtype))


def _own_extreme(x: Reducible, is_max: bool) -> Tensor:
    return x.reduced(torch.amax if is_max else torch.amin, _worst(x.local.dtype, is_max), _widest(x.local.dtype))


def _mean(x: Reducible) -> Steps:
    elements = x.elements
    return _total(_own_sum(x), lambda total: total / elements)


def _norm(x: Reducible) -> Steps:
    order = x.arguments.get("ord", x.arguments.get("p"))
    order = 2 if order is None else order

    def own_norm(neutral: float) -> Tensor:
        dtype = _accumulating(x.local.dtype)
        return x.reduced(torch.linalg.vector_norm, neutral, torch.float64, ord=order, dtype=dtype)

    if math.isinf(order):
        return _extreme(own_norm(-order), is_max=order > 0)
    if order == 0:
        return _total(own_norm(0))
    return _total(own_norm(0 if order > 0 else math.inf).pow_(order), lambda total: total.pow_(1 / order))


def _spread(x: Reducible, is_root: bool) -> Steps:
    """The variance or its root, and then the mean.

    It adds the spread of the shards' means to that within each. A sum of squares would cancel where the mean is large.
    """
    correction = x.arguments.get("correction")
    elements, freedom = x.elements, max(0, x.elements - (1 if correction is None else correction))
    own_elements = math.prod(x.local.shape[dim] for dim in x.dims)
    wide = x._replace(local=x.local.to(_widest(x.local.dtype)))
    own_sum = _own_sum(wide)
    own_variance = wide.reduced(torch.var, 0, torch.float64, correction=0)

    def steps() -> Steps:
        own_mean = own_sum / max(1, own_elements)
        mean = (yield "sum", own_sum) / elements
        distance = (own_mean - mean).abs() if own_elements else own_variance
        variance = (yield "sum", own_elements * (own_variance + distance.square())) / freedom
        return [variance.sqrt() if is_root else variance, mean]

    return steps()


def _extreme_with_index(x: Reducible, is_max: bool) -> Steps:
    """The maximum or minimum along one dimension, and the first place that has it."""
    (dim,) = x.dims
    if x.local.numel():
        values, indices = (torch.max if is_max else torch.min)(x.local, dim, keepdim=True)
        values, indices = values.to(_widest(values.dtype)), global_indices(indices, x.cuts)
    else:
        values = _own_extreme(x, is_max)
        indices = torch.full_like(values, _NO_INDEX, dtype=torch.int64)

    def steps() -> Steps:
        (best,) = yield from _extreme(values.clone(), is_max)
        has_it = (values == best) | values.isnan()
        (first,) = yield from _extreme(indices.where(has_it, _NO_INDEX), is_max=False)
        return [best, first]

    return steps()


def _only_index(steps: Steps) -> Steps:
    return (yield from steps)[1:]


def _both(first: Steps, second: Steps) -> Steps:
    return [*(yield from first), *(yield from second)]


def _max_or_min(x: Reducible, is_max: bool) -> Steps:
    return _extreme_with_index(x, is_max) if "dim" in x.arguments else _extreme(_own_extreme(x, is_max), is_max)


def _product(x: Reducible) -> Steps:
    def multiply(local: Tensor, dim: list[int], keepdim: bool) -> Tensor:
        for each in dim:
            local = local.prod(each, keepdim, dtype=_widest(local.dtype))
        return local

    return _all_parts(x.reduced(multiply, 1, _widest(x.local.dtype)), x.place, x.ranks, lambda parts: parts.prod(0))


def _log_sum_exp(x: Reducible) -> Steps:
    dtype = torch.promote_types(x.local.dtype, torch.float32 if x.local.is_floating_point() else torch.float64)
    own = x._replace(local=x.local.to(dtype)).reduced(torch.logsumexp, -math.inf, _widest(dtype))
    return _all_parts(own, x.place, x.ranks, lambda parts: parts.logsumexp(0))


# By operator. A rule may give more results than the operator has: the first ones count.
RULES: dict[str, Callable[[Reducible], Steps]] = {
    "sum": lambda x: _total(_own_sum(x)),
    "nansum": lambda x: _total(_own_sum(x, torch.nansum)),
    "count_nonzero": lambda x: _total(_own_sum(x._replace(local=x.local != 0))),
    "mean": _mean,
    "prod": _product,
    "logsumexp": _log_sum_exp,
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "var": lambda x: _spread(x, is_root=False),
    "var_mean": lambda x: _spread(x, is_root=False),
    "std": lambda x: _spread(x, is_root=True),
    "std_mean": lambda x: _spread(x, is_root=True),
    "any": lambda x: _extreme(x.reduced(torch.any, 0, torch.int64), is_max=True),
    "all": lambda x: _extreme(x.reduced(torch.all, 1, torch.int64), is_max=False),
    "amax": lambda x: _extreme(_own_extreme(x, True), is_max=True),
    "amin": lambda x: _extreme(_own_extreme(x, False), is_max=False),
    "aminmax": lambda x: _both(RULES["amin"](x), RULES["amax"](x)),
    "max": lambda x: _max_or_min(x, is_max=True),
    "min": lambda x: _max_or_min(x, is_max=False),
    "argmax": lambda x: _only_index(_extreme_with_index(x, is_max=True)),
    "argmin": lambda x: _only_index(_extreme_with_index(x, is_max=False)),
}
