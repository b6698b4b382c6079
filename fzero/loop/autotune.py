"""`autotune`: the fastest options of `zero` that fit a budget of memory."""

import functools
import math
import re
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from fzero import tree as trees
from fzero.comm.placement import unshard
from fzero.comm.shard_map import shard_map
from fzero.errors import OutOfMemoryError, RankError, TrainingWarning, UsageError, require_number
from fzero.loop.search import HEADROOM, Choice, Search
from fzero.optim.transform import Transform
from fzero.runtime.mesh import Mesh, device_type_of
from fzero.sharding.specs import P
from fzero.tables import Shown, Table, in_units
from fzero.training.planning.plan import Plan
from fzero.training.trainer import Trainer, zero
from fzero.tree import Tree

_UNITS = {"": 1} | {f"{p}{i}": base**n for n, p in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))}
_ROUNDS, _STEPS = 3, 3  # a choice is timed in up to so many rounds, of so many steps
_STAYS_IN = 1.25  # a choice is timed again if it took at most so many times the best's time
_ROUNDING, _ROUNDING_IN_16_BITS = 1e-4, 2e-2  # the share by which another cut of the batch may change a loss
_SEEDS, _SPREADS = 3, 4  # a random loss may also change by so many times its spread over so many seeds


class Options(Shown, dict[str, Any]):
    """Made by `autotune`: a dict of `zero`'s options. It prints as a table of the choices that fitted."""

    plan: Plan
    """Of a step with these options."""

    def __init__(self, options: dict[str, Any], plan: Plan, table: Table) -> None:
        super().__init__(options)
        self.plan = plan
        self._shown = table

    def _table(self) -> Table:
        return self._shown


def autotune(
    loss_fn: Callable[..., Any],
    optimizer: Transform,
    mesh: Mesh,
    params: Tree,
    batch: Tree,
    *consts: Any,
    memory: float | str,
    **fixed: Any,
) -> Options:
    """The fastest options of `zero` with which a rank holds at most `memory` bytes more than when it is idle.

    It picks `stage`, `microbatches`, `remat`, `keep_gathered` and `offload`. Any option of `zero` that you give stays
    as it is, and is in the result. `trainer.plan` shows which choices fit, and a few real steps show which is fastest.
    With meta `params` or an abstract mesh, nothing is timed, and a rule of thumb decides.

    Args:
        memory: bytes, or text such as "40GiB" or "500 MB".

    >>> loss_fn, optimizer = lambda w, x: (x @ w).tanh().mean(), fz.optim.sgd(0.1)
    >>> params, batch = torch.ones(4, 1000), torch.ones(4000, 4)
    >>> options = fz.autotune(loss_fn, optimizer, mesh, params, batch, memory="10MB", stage=2)
    >>> options["stage"], options["microbatches"] > 2, options.plan.peak_bytes < 10e6
    (2, True, True)
    >>> trainer = fz.zero(loss_fn, optimizer, mesh, **options)
    """
    budget = _bytes_of(memory)

    def trainer_for(choice: Choice, **others: Any) -> Trainer:
        return zero(loss_fn, optimizer, mesh, **_options_of(choice, fixed) | others)

    def highest(number: float) -> float:
        return _highest(mesh, number) if mesh.process_count > 1 and not mesh.is_abstract else number

    def plan(choice: Choice) -> tuple[Plan, float]:
        try:
            own = first if choice == start else trainer_for(choice).plan(params, batch, *consts)
        except (ValueError, RuntimeError):
            if choice.microbatches == start.microbatches:
                raise
            return first, highest(math.inf)  # the loss cannot take so few rows, as BatchNorm cannot take one
        peak = highest(own.peak_bytes or 0)
        return own, peak if peak == math.inf else int(peak)

    @functools.cache
    def first_loss(choice: Choice, seed: int) -> float:
        trainer = trainer_for(choice, seed=seed)
        with warnings.catch_warnings(action="ignore", category=TrainingWarning):
            return trainer.step(trainer.init(params), batch, *consts)[1].loss

    # With `microbatch_size`, the number of microbatches is no choice.
    given = fixed | {"microbatches": fixed.get("microbatches") or 1} if _cuts_the_batch(fixed) else fixed
    start = Choice(1, 1, False, 0, None)._replace(**{name: given[name] for name in Choice._fields if name in given})
    first = trainer_for(start).plan(params, batch, *consts)
    unchosen = {"offload": None} if device_type_of(mesh) == "cpu" else {}  # a CPU's memory is the host's
    search = Search(plan, unchosen | given, int(highest(first.microbatch_rows or 0)))
    candidates = search.candidates(budget)
    if not candidates:
        raise _nothing_fits(search, budget, fixed)

    seconds: dict[Choice, float] = {}
    if not mesh.is_abstract and not any(
        getattr(leaf, "is_meta", False) for leaf in trees.flatten((params, batch)).leaves
    ):
        is_rounded = fixed.get("precision") or fixed.get("quantize") or _has_16_bits(params)
        fewest = min(candidates, key=lambda choice: choice.microbatches)
        is_allowed = functools.partial(
            _keeps_the_loss, fewest, first_loss, _ROUNDING_IN_16_BITS if is_rounded else _ROUNDING
        )
        seconds = _race(
            candidates, lambda c: highest(_seconds(trainer_for(c), params, batch, consts)), is_allowed, search, budget
        )
        candidates = sorted(seconds, key=seconds.__getitem__)
    best = candidates[0]
    return Options(_options_of(best, fixed), search.plans[best], _table(candidates, search, seconds, budget))


def _cuts_the_batch(fixed: dict[str, Any]) -> bool:
    return "microbatches" in fixed or fixed.get("microbatch_size") is not None


def _options_of(choice: Choice, fixed: dict[str, Any]) -> dict[str, Any]:
    chosen = {name: x for name, x in choice._asdict().items() if name != "microbatches" or not _cuts_the_batch(fixed)}
    return chosen | fixed


def _has_16_bits(params: Tree) -> bool:
    return any(getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) for x in trees.flatten(params).leaves)


def _keeps_the_loss(
    fewest: Choice, first_loss: Callable[[Choice, int], float], rounding: float, choice: Choice
) -> bool:
    """Whether `choice` has the loss of the one with the fewest microbatches. In-batch negatives, for one, would not."""
    if choice.microbatches == fewest.microbatches:
        return True
    try:
        expected = first_loss(fewest, 0)
        try:
            change = abs(first_loss(choice, 0) - expected) - rounding * abs(expected)
        except RankError:  # a plan does not run every microbatch, and the last may have too few rows
            return False
        if not change > 0:
            return True
        losses = [first_loss(fewest, seed) for seed in range(_SEEDS)]
    except OutOfMemoryError:  # which the race reports
        return True
    return change <= _SPREADS * (max(losses) - min(losses))


def _race(
    candidates: list[Choice],
    time_of: Callable[[Choice], float],
    is_allowed: Callable[[Choice], bool],
    search: Search,
    budget: float,
) -> dict[Choice, float]:
    """The seconds of a step for each choice. Those near the best are timed again, in turns, since timings are noisy."""
    seconds = {choice: time_of(choice) for choice in candidates if is_allowed(choice)}
    # Smaller microbatches may be faster, as when they fit in a CPU's cache.
    best = min(seconds, key=seconds.__getitem__)
    for count in search.counts:
        smaller = best._replace(microbatches=count)
        if count >= 2 * best.microbatches and search.peak(smaller) <= budget * (1 - HEADROOM):
            if not is_allowed(smaller):
                break
            seconds[smaller] = seconds.get(smaller) or time_of(smaller)
            if seconds[smaller] >= seconds[best]:
                break
            best = smaller
    for _ in range(1, _ROUNDS):
        near = [choice for choice in seconds if seconds[choice] <= _STAYS_IN * min(seconds.values())]
        for choice in near if len(near) > 1 else ():
            seconds[choice] = min(seconds[choice], time_of(choice))
    if min(seconds.values()) == math.inf:
        raise OutOfMemoryError(f"Each choice that fits {in_units(budget)} ran out of memory. Give a lower memory=.")
    return seconds


def _seconds(trainer: Trainer, params: Tree, batch: Tree, consts: tuple[Any, ...]) -> float:
    """The time of the fastest of a few steps, or infinity if the device has no room for them."""
    times = []
    try:
        with warnings.catch_warnings(action="ignore", category=TrainingWarning):
            state = trainer.init(params)
            for _ in range(1 + _STEPS):  # the first does not prefetch
                start = time.perf_counter()
                state = trainer.step(state, batch, *consts)[0]
                times.append(time.perf_counter() - start)
    except OutOfMemoryError:
        return math.inf
    return min(times[1:])


def _highest(mesh: Mesh, number: float) -> float:
    """The highest of the launched processes' numbers. All must make the same choices."""
    own = torch.tensor([number], dtype=torch.float64, device="cpu")
    return unshard(shard_map(lambda: own, mesh, in_specs=(), out_specs=P(tuple(mesh.shape)))()).max().item()


def _bytes_of(memory: Any) -> float:
    if not isinstance(memory, str):
        return require_number("memory, in bytes,", memory, positive=True)
    match = re.fullmatch(r"(\d+\.?\d*) *([kmgt]i?)?b", memory.strip().lower())
    if match is None:
        raise UsageError(f'memory must be a number of bytes, or text such as "40GiB" or "500 MB", not {memory!r}.')
    return float(match[1]) * _UNITS[match[2] or ""]


def _cells(choice: Choice) -> list[str]:
    kept = "all" if choice.keep_gathered == math.inf else in_units(choice.keep_gathered)
    return [str(choice.stage), str(choice.microbatches), str(choice.remat), kept, str(choice.offload)]


def _table(choices: list[Choice], search: Search, seconds: dict[Choice, float], budget: float) -> Table:
    def timed(choice: Choice) -> str:
        if choice not in seconds:
            return "not timed"
        return "out of memory" if seconds[choice] == math.inf else f"{1000 * seconds[choice]:,.1f} ms"

    rows = [["chosen" * (c == choices[0]), *_cells(c), in_units(search.peak(c)), timed(c)] for c in choices]
    return Table(f"Options for {in_units(budget)} a rank", ("", *Choice._fields, "peak", "a step"), rows, "<>>>>>>>")


def _nothing_fits(search: Search, budget: float, fixed: dict[str, Any]) -> UsageError:
    choice = search.smallest()
    shown = {name: value for name, value in _options_of(choice, fixed).items() if name in Choice._fields}
    least, options = search.peak(choice), ", ".join(f"{name}={value!r}" for name, value in shown.items())
    ideas = {
        "donate=True": not fixed.get("donate"),
        'precision="bf16"': not fixed.get("precision"),
        "a folder for offload=fz.Offload(...)": "offload" not in fixed,
        "more ranks": True,
        "shorter rows": True,
    }
    untried = ", ".join(idea for idea, helps in ideas.items() if helps)
    return UsageError(
        f"Nothing fits in {in_units(budget)} a rank. The least that would is memory={least} ({in_units(least)}), "
        f"with {options}:\n{search.plans[choice]}\nTo use less, try {untried}."
    )
