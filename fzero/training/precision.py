"""Mixed precision: the masters stay in float32, and the copies that a step gathers are cast."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from fzero import rules
from fzero import tree as trees
from fzero.errors import UsageError, require_int, require_number
from fzero.records import known_record
from fzero.runtime.rank import current_rank
from fzero.sharding.sharded import Mark, mark_of
from fzero.tree import Flat

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_LARGEST_SCALE = 2.0**64  # a run of zero gradients would otherwise take it to infinity


@known_record
class LossScale(NamedTuple):
    """What fp16 multiplies the loss by, so that small gradients do not vanish."""

    scale: float
    good_steps: int  # since it last changed or overflowed
    forgiven: int = 0  # overflows that have not halved it, since it last doubled


@dataclasses.dataclass(frozen=True, init=False)
class Precision:
    """The dtypes of a step. `precision="bf16"` is short for `Precision("bf16")`.

    Args:
        compute: "bf16", "fp16" or "fp32": the dtype in which the loss_fn gets its floating-point weights.
        grads: "fp32", or the compute dtype: that in which gradients are accumulated and sent.
        keep_fp32: leaves that are not cast: globs on the dotted path, or `f(path, leaf) -> bool`.
            Nor are buffers, a BatchNorm's weights, quantised weights, and those that a model lists as float32.
        loss_scale: fp16's first loss scale. An overflow skips the update and halves it, down to `min_loss_scale`.
        growth_interval: after this many steps without an overflow the scale doubles; None keeps it fixed.
        hysteresis: after the start or a doubling, overflows halve the scale only from this one on, as in DeepSpeed.

    >>> fz.evaluate(lambda w, x: str(w.dtype), precision="bf16")(fz.shard(torch.ones(2), fz.P(), mesh), torch.ones(2))
    'torch.bfloat16'
    """

    compute: torch.dtype
    grads: torch.dtype
    keep_fp32: rules.Rule
    loss_scale: float
    growth_interval: int | None
    min_loss_scale: float
    hysteresis: int

    def __init__(
        self,
        compute: str | torch.dtype,
        *,
        grads: str | torch.dtype = "fp32",
        keep_fp32: rules.Selector = None,
        loss_scale: float = 2.0**16,
        growth_interval: int | None = 2000,
        min_loss_scale: float = 1.0,
        hysteresis: int = 1,
    ) -> None:
        vars(self).update(
            compute=_dtype("precision", compute),
            grads=_dtype("grads", grads),
            keep_fp32=rules.rule_from("keep_fp32", keep_fp32),
            loss_scale=require_number("loss_scale", loss_scale, positive=True),
            growth_interval=None if growth_interval is None else require_int("growth_interval", growth_interval, 1),
            min_loss_scale=require_number("min_loss_scale", min_loss_scale, positive=True),
            hysteresis=require_int("hysteresis", hysteresis, 1),
        )
        if self.grads not in (torch.float32, self.compute):
            raise UsageError(f'grads must be "fp32" or the compute dtype, {compute!r}, not {grads!r}.')


def _dtype(name: str, value: Any) -> torch.dtype:
    for short, dtype in _DTYPES.items():
        if value is dtype or (isinstance(value, str) and value in (short, str(dtype).removeprefix("torch."))):
            return dtype
    raise UsageError(f'{name} must be "bf16", "fp16" or "fp32", not {value!r}.')


def precision_from(value: "str | torch.dtype | Precision | None") -> Precision | None:
    return value if value is None or isinstance(value, Precision) else Precision(value)


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def cast_positions(precision: Precision | None, flat: Flat, among: Iterable[int], skip: int = 0) -> Collection[int]:
    """Which of the leaves `among` are cast to the compute dtype.

    Rules see paths without their first `skip` keys.
    """
    if precision is None:
        return ()
    names = [trees.dotted(path[skip:]) for path in flat.paths]
    kept = {flat.first_places[position] for position in rules.select(precision.keep_fp32, names, flat.leaves)}
    # BatchNorm's kernels need its weights in the dtype of its statistics.
    norms = {name.removesuffix("running_mean") for name in names if name.rpartition(".")[2] == "running_mean"}
    for position, name in enumerate(names):
        if name.removesuffix("weight") in norms or name.removesuffix("bias") in norms:
            kept.add(position)
    castable = {p for p in among if holds_numbers(flat.leaves[p])}
    return {p for p in castable - kept if not mark_of(flat.leaves[p]).forbids(precision.compute)}


def holds_numbers(leaf: Any) -> bool:
    """Whether rounding `leaf` changes it only a little. Rounding a quantised weight would destroy it."""
    is_float8 = leaf.dtype.itemsize == 1
    return leaf.dtype.is_floating_point and Mark.PACKED not in mark_of(leaf) and not is_float8


def scale_in_use(precision: Precision | None, saved: LossScale | None) -> LossScale | None:
    """The loss scale of a step whose state has `saved`. Only fp16 has one."""
    if precision is None or precision.compute != torch.float16:
        return None
    return LossScale(precision.loss_scale, 0) if saved is None or precision.growth_interval is None else saved


def next_scale(precision: Precision, used: LossScale, overflowed: bool) -> LossScale:
    """The loss scale for the step after one that `used` this."""
    if precision.growth_interval is None:
        return used
    if overflowed and used.forgiven + 1 < precision.hysteresis:
        return LossScale(used.scale, 0, used.forgiven + 1)
    if overflowed:
        return LossScale(max(used.scale / 2, min(used.scale, precision.min_loss_scale)), 0, used.forgiven)
    if used.good_steps + 1 >= precision.growth_interval:
        return LossScale(min(used.scale * 2, _LARGEST_SCALE), 0)
    return used._replace(good_steps=used.good_steps + 1)


class MixedPrecision:
    """Whether the call that a rank is running has a precision."""

    is_on = False
    cotangent: float | None = None  # under fp16, what backward will start from


def in_mixed_precision() -> bool:
    rank = current_rank()
    return rank is not None and rank.call_state(MixedPrecision).is_on
