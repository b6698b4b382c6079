"""The options of `zero` that fit a budget, and that would be the fastest on some kind of machine."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fzero.training.offload import Offload
from fzero.training.planning.plan import Plan

# Along each axis, a later value holds less and takes longer.
OFFLOADS = None, "cpu", Offload("cpu", "cpu")
_STAGES = 1, 2, 3
_SHARES = False, 0.25, 0.5, 0.75, True
# A plan misses most kernels' workspace, and an allocator's gaps. Options that leave no room for those come last.
HEADROOM = 0.03


class Choice(NamedTuple):
    """The options that `autotune` picks."""

    stage: int
    microbatches: int
    remat: bool | float
    keep_gathered: float
    offload: Any


class Costs(NamedTuple):
    """What a machine may take for each part of a step, where computing the whole batch takes 1."""

    transfer: float  # gathering or reducing the whole model once
    microbatch: float  # launching one, whatever its size
    offload: float

    def time_of(self, choice: Choice) -> float:
        count = choice.microbatches
        transfers = {2: 1 + count, 3: 3 * count}.get(choice.stage, 2)
        offloads = (choice.offload is not None) + isinstance(choice.offload, Offload) / 2
        compute = (1 + self.microbatch * count) * (1 + choice.remat / 3)
        return compute + self.transfer * transfers + self.offload * offloads


# A typical one, and those that are bound by their arithmetic, by their network and by their host.
MACHINES = Costs(0.05, 0.02, 0.4), Costs(0.003, 0.003, 0.1), Costs(0.5, 0.02, 0.4), Costs(0.05, 0.3, 1.0)


class Search:
    """Plans as few choices as it can, on the assumption that more microbatches and more recomputation hold less."""

    def __init__(
        self, plan: Callable[[Choice], tuple[Plan, float]], fixed: Mapping[str, Any], rows: int | None
    ) -> None:
        """`plan` also gives the peak on which all processes agree, which is infinite if the choice cannot run.

        `rows` are those of a rank, if they can be cut.
        """
        self._plan, self._fixed = plan, fixed
        self.plans: dict[Choice, Plan] = {}
        self._peaks: dict[Choice, float] = {}
        self._offloads = self._axis("offload", OFFLOADS)
        self._stages = self._axis("stage", _STAGES)
        self._shares = self._axis("remat", _SHARES)
        self.counts = self._axis("microbatches", _counts(rows or 1))
        [self._kept] = self._axis("keep_gathered", (0,))

    def _axis(self, name: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self._fixed[name],) if name in self._fixed else values

    def peak(self, choice: Choice) -> float:
        if choice not in self._peaks:
            self.plans[choice], self._peaks[choice] = self._plan(choice)
        return self._peaks[choice]

    def smallest(self) -> Choice:
        """Of the choices that were planned, the one that holds the least."""
        return min(self._peaks, key=self.peak)

    def candidates(self, memory: float) -> list[Choice]:
        """The choices within `memory` that are worth timing. The first is the fastest on a typical machine."""
        roomy = memory * (1 - HEADROOM)
        found = self._fitting(roomy) or self._fitting(memory)
        rankings = [sorted(found, key=machine.time_of) for machine in MACHINES]
        best = dict.fromkeys(ranking[place] for place in (0, 1) for ranking in rankings if place < len(found))
        chosen = [self._keeping(choice, roomy) for choice in best]
        if "stage" not in self._fixed:  # stage 0 gathers nothing, but each rank updates all weights
            unsharded = [choice._replace(stage=0) for choice in chosen if choice.stage == 1]
            chosen += [choice for choice in unsharded[:1] if self.peak(choice) <= roomy]
        return chosen

    def _fitting(self, memory: float) -> list[Choice]:
        """Choices that fit, among which is the fastest for each machine."""
        found: list[Choice] = []
        most = self._shares[-1]
        for offload, stage in itertools.product(self._offloads, self._stages):
            too_few = 0
            # The most recomputation comes second: where that does not fit, no lesser share will.
            for share in dict.fromkeys([self._shares[0], most, *self._shares]):
                choices = [Choice(stage, count, share, self._kept, offload) for count in self.counts if count > too_few]
                choices = [choice for choice in choices if _may_be_fastest(choice, found)]
                fewest = self._first_within(choices, memory)
                found += [fewest] if fewest else []
                if share == most and choices:
                    too_few = fewest.microbatches - 1 if fewest else choices[-1].microbatches
        return found

    def _first_within(self, choices: list[Choice], memory: float) -> Choice | None:
        """The first that fits. A second microbatch brings sums of gradients, so the first choice is tried apart."""

        def fits(choice: Choice) -> bool:
            return self.peak(choice) <= memory

        if not choices or (choices[0].microbatches == 1 and fits(choices[0])):
            return next(iter(choices), None)
        while len(choices) > 1 and self.peak(choices[-1]) == math.inf:
            choices = choices[:-1]
        return choices[bisect.bisect_left(choices, True, hi=len(choices) - 1, key=fits)] if fits(choices[-1]) else None

    def _keeping(self, choice: Choice, memory: float) -> Choice:
        """`choice`, with the memory that it leaves spent on gathered weights."""
        if "keep_gathered" in self._fixed:
            return choice
        if choice.stage < 3 and not self.plans[choice].bytes_by_kind["gathered weights"]:  # which sharded consts are
            return choice
        for size in (math.inf, int(memory - self.peak(choice))):
            if size > 0 and self.peak(keeping := choice._replace(keep_gathered=size)) <= memory:
                return keeping
        return choice


def _may_be_fastest(choice: Choice, others: list[Choice]) -> bool:
    return any(all(machine.time_of(choice) < machine.time_of(other) for other in others) for machine in MACHINES)


def _counts(rows: int) -> tuple[int, ...]:
    """Numbers of microbatches, near 1, 2, 3, 4, 6, 8, 12 and so on. Each is the least that makes them so small."""
    sizes = {-(-rows // min(rows, factor << power)) for power in range(rows.bit_length() + 1) for factor in (1, 3)}
    return tuple(sorted({-(-rows // size) for size in sizes}))
