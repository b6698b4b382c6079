"""DeepSpeed's schedulers, as functions of the number of updates applied so far.

DeepSpeed steps a scheduler after each update, from an index of -1. So a warm-up gives its first rate twice.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from fzero.interop.deepspeed.settings import Settings
from fzero.optim.schedules import Schedule

Lr = Callable[[], float]  # the optimizer's rate, which only some schedulers read
_PARAMS = "scheduler.params."


def _warmup(settings: Settings, after: Callable[[int, int], float]) -> Schedule:
    """A schedule that rises from 0 to 1, and is then `after(steps since the warm-up, the warm-up's length)`."""
    length = max(2, settings.get(_PARAMS + "warmup_num_steps"))
    is_linear = settings.get(_PARAMS + "warmup_type") == "linear"

    def fraction(count: int) -> float:
        index = max(0, count - 1)
        if index >= length:
            return after(index - length, length)
        return index / length if is_linear else math.log(index + 1, length)

    return fraction


def _between(low: float, high: float, fraction: Schedule) -> Schedule:
    return lambda count: low + (high - low) * fraction(count)


def warmup_lr(settings: Settings, lr: Lr) -> Schedule:
    low, high = settings.get(_PARAMS + "warmup_min_lr"), settings.get(_PARAMS + "warmup_max_lr")
    return _between(low, lr() if high is None else high, _warmup(settings, lambda since, length: 1.0))


def warmup_decay_lr(settings: Settings, lr: Lr) -> Schedule:
    total = settings.require(_PARAMS + "total_num_steps", "WarmupDecayLR")
    fraction = _warmup(settings, lambda since, length: max(0, total - length - since) / max(1, total - length))
    return _between(settings.get(_PARAMS + "warmup_min_lr"), settings.get(_PARAMS + "warmup_max_lr", 1e-3), fraction)


def warmup_cosine_lr(settings: Settings, lr: Lr) -> Schedule:
    total = settings.require(_PARAMS + "total_num_steps", "WarmupCosineLR")
    peak = lr()
    length = max(2, settings.get(_PARAMS + "warmup_num_steps"))
    rising = _between(settings.get(_PARAMS + "warmup_min_ratio"), 1.0, _warmup(settings, lambda since, length: 1.0))

    def cosine(count: int) -> float:
        return (1 + math.cos(math.pi * min(1.0, (count - length) / max(1, total - length)))) / 2

    falling = _between(settings.get(_PARAMS + "cos_min_ratio"), 1.0, cosine)

    def schedule(count: int) -> float:
        if not count:
            return 0.0
        return peak * (rising(count) if count <= length else falling(count))

    return schedule


def lr_range_test(settings: Settings, lr: Lr) -> Schedule:
    first, size, rate, is_stairs = (
        settings.get(f"{_PARAMS}lr_range_test_{name}") for name in ("min_lr", "step_size", "step_rate", "staircase")
    )
    return lambda count: first * (1 + rate * (count // size if is_stairs else count / size))


class _Cycle(NamedTuple):
    """The shape of OneCycle: its steps and stairs up and down, and the steps in each interval of decay after it."""

    up: int
    down: int
    stairs_up: int
    stairs_down: int
    interval: int

    @classmethod
    def of(cls, settings: Settings) -> "_Cycle":
        up = settings.get(_PARAMS + "cycle_first_step_size")
        stairs = settings.get(_PARAMS + "cycle_first_stair_count")
        down = settings.get(_PARAMS + "cycle_second_step_size", up)
        stairs_down = settings.get(_PARAMS + "cycle_second_stair_count", stairs)
        return cls(up, down, stairs, stairs_down, settings.get(_PARAMS + "decay_step_size"))

    def height(self, count: int) -> float:
        """How high the cycle is after `count` updates: from 0 up to 1, and back."""
        left = self.up + self.down - count
        if left <= 0:
            return 0.0
        is_rising = count <= self.up
        steps, size, stairs = (count, self.up, self.stairs_up) if is_rising else (left, self.down, self.stairs_down)
        return steps * stairs // size / stairs if stairs else steps / size

    def intervals_after(self, count: int) -> float:
        return max(0, count - self.up - self.down) / self.interval if self.interval else 0.0


def one_cycle(settings: Settings, lr: Lr) -> Schedule:
    cycle = _Cycle.of(settings)
    decay = settings.get(_PARAMS + "decay_lr_rate")
    low, high = (settings.require(f"{_PARAMS}cycle_{end}_lr", "OneCycle") for end in ("min", "max"))
    return lambda count: (low + (high - low) * cycle.height(count)) / (1 + decay * cycle.intervals_after(count))


def cycled_betas(settings: Settings, has_betas: bool) -> Callable[[int], tuple[float, float]] | None:
    """What OneCycle puts in place of the optimizer's betas, if anything."""
    names = [_PARAMS + name for name in ("cycle_min_mom", "cycle_max_mom", "decay_mom_rate", "cycle_momentum")]
    if not has_betas or not settings.get(names[-1]):
        for name in names[:-1] if has_betas else names:
            settings.ignore(name, "the momentum does not cycle" if has_betas else "the optimizer has no betas")
        return None
    cycle = _Cycle.of(settings)
    low, high, growth = map(settings.get, names[:-1])

    def betas(count: int) -> tuple[float, float]:
        first = (high - (high - low) * cycle.height(count)) * (1 + growth * cycle.intervals_after(count))
        return first if count else low, 0.99

    return betas


SCHEDULERS: dict[str, Callable[[Settings, Lr], Schedule]] = {
    "WarmupLR": warmup_lr,
    "WarmupDecayLR": warmup_decay_lr,
    "WarmupCosineLR": warmup_cosine_lr,
    "LRRangeTest": lr_range_test,
    "OneCycle": one_cycle,
}
