"""Schedules, for a learning rate or a weight decay: functions of the number of updates applied so far."""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from fzero.errors import UsageError, require_int, require_number

Schedule = Callable[[int], float]
Rate = float | Schedule


def require_rate(rate: Rate, name: str = "lr") -> None:
    if not callable(rate):
        require_number(name, rate)


def rate_at(rate: Rate, count: int, name: str = "rate") -> float:
    """The value after `count` updates, whether `rate` is a number or a schedule."""
    if not callable(rate):
        return rate
    return require_number(f"The schedule's {name} at update {count}", float(rate(count)))


_shift = ContextVar("shift", default=0.0)


def learning_rate_at(lr: Rate, count: int) -> float:
    """`rate_at` for a learning rate, which `shifting_rates` may have moved."""
    return rate_at(lr, count) + _shift.get()


@contextlib.contextmanager
def shifting_rates(shift: float) -> Iterator[None]:
    """Add `shift` to the learning rate of any update in the block, so as to measure its effect."""
    token = _shift.set(shift)
    try:
        yield
    finally:
        _shift.reset(token)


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


def warmup_constant_schedule(init_value: float, peak_value: float, warmup_steps: int) -> Schedule:
    """A line up to `peak_value`, where it stays."""
    return linear_schedule(init_value, peak_value, warmup_steps)


def warmup_stable_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, stable_steps: int, decay_steps: int, end_value: float = 0.0
) -> Schedule:
    """A line up to `peak_value`, `stable_steps` there, and a line down. With no stable steps, it is a linear decay.

    >>> [fz.optim.warmup_stable_decay_schedule(0.0, 1.0, 2, 1, 2)(count) for count in range(7)]
    [0.0, 0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    warm_up = linear_schedule(init_value, peak_value, require_int("warmup_steps", warmup_steps, 0) or 1)
    decay = linear_schedule(peak_value, end_value, require_int("decay_steps", decay_steps, 1))
    boundaries = [warmup_steps, warmup_steps + require_int("stable_steps", stable_steps, 0)]
    return join_schedules([warm_up, lambda count: peak_value, decay], boundaries)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Each schedule in turn. The next takes over at its boundary, and counts from there."""
    if len(schedules) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
        raise UsageError("join_schedules takes one boundary between each two schedules, in rising order.")

    def schedule(count: int) -> float:
        current = bisect.bisect_right(boundaries, count)
        start = boundaries[current - 1] if current else 0
        return schedules[current](count - start)

    return schedule
