"""Learning-rate schedules: functions of the number of updates applied so far."""

import math
from collections.abc import Callable

from fzero.errors import require_int, require_number

Schedule = Callable[[int], float]
Rate = float | Schedule


def require_rate(rate: Rate) -> None:
    if not callable(rate):
        require_number("lr", rate)


def rate_at(rate: Rate, count: int) -> float:
    return require_number(f"The schedule's rate at update {count}", float(rate(count))) if callable(rate) else rate


def linear_schedule(init_value: float, end_value: float, transition_steps: int) -> Schedule:
    """A straight line from `init_value` to `end_value`, where it stays.

    >>> [fz.optim.linear_schedule(0.0, 1.0, 2)(count) for count in range(4)]
    [0.0, 0.5, 1.0, 1.0]
    """
    require_int("transition_steps", transition_steps, 1)
    return lambda count: init_value + (end_value - init_value) * min(count / transition_steps, 1.0)


def cosine_decay_schedule(init_value: float, decay_steps: int, alpha: float = 0.0) -> Schedule:
    """Half a cosine from `init_value` down to `alpha * init_value`, where it stays.

    >>> [fz.optim.cosine_decay_schedule(1.0, 2)(count) for count in range(4)]
    [1.0, 0.5, 0.0, 0.0]
    """
    return warmup_cosine_decay_schedule(init_value, init_value, 0, decay_steps, alpha * init_value)


def warmup_cosine_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, decay_steps: int, end_value: float = 0.0
) -> Schedule:
    """A line up to `peak_value`, then half a cosine down to `end_value`. `decay_steps` includes the warm-up.

    >>> [fz.optim.warmup_cosine_decay_schedule(0.0, 1.0, 2, 4)(count) for count in range(6)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    require_int("warmup_steps", warmup_steps, 0)
    require_int("decay_steps, which includes the warm-up,", decay_steps, warmup_steps + 1)

    def schedule(count: int) -> float:
        if count < warmup_steps:
            return init_value + (peak_value - init_value) * count / warmup_steps
        progress = min((count - warmup_steps) / (decay_steps - warmup_steps), 1.0)
        return end_value + (peak_value - end_value) * (1 + math.cos(math.pi * progress)) / 2

    return schedule
