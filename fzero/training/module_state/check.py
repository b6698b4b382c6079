"""Refusing a module that remembers something outside `params`, which each step would forget.

`apply` binds a new copy of the module for each call. That is harmless for a cache, and wrong for a counter or a
running value. Both write an attribute, so when one does, the loss is run again with what the attribute held at the
end: only a cache then behaves as a new copy does.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from fzero import tree as trees
from fzero.errors import refuse
from fzero.runtime.rng import keeping_rng, seed_rng
from fzero.runtime.serialization.captured import Captured, without_side_effects
from fzero.training.algorithm import all_gather_weights
from fzero.training.batch.microbatch import Microbatch
from fzero.training.context import StepContext, StepInputs
from fzero.training.module_state.attributes import (
    Count,
    copied,
    distance,
    has_nan,
    is_log,
    magnitude,
    set_attribute,
    with_nans,
)
from fzero.training.module_state.buffers import Buffers
from fzero.training.module_state.watch import MISSING, AttributePlace, BoundModules, ChangeRecorder, Values
from fzero.training.params.compiling import eagerly
from fzero.training.precision import in_mixed_precision

# What counts as a difference: more than a share of the first call's change, and of the difference between two equal
# runs, which kernels that add in any order may have.
_SHARE_OF_CHANGE, _TIMES_THE_NOISE = 0.05, 10
_LOSS_TOLERANCE, _LOSS_TOLERANCE_IN_16_BITS = 1e-4, 1e-2


def refuse_lost_state(inputs: StepInputs) -> None:
    """Raise if a module keeps state. All ranks run the loss a few more times on one microbatch, without backward."""
    rank = inputs.rank
    context = StepContext(inputs._replace(tangents={}), "a check of its modules")
    context.open("to see what its modules remember")
    all_gather_weights(context)
    microbatch = next((each for each in inputs.local_batch.microbatches if each.rows != 0), None)
    problems: tuple[list[str], list[str]] = [], []
    if microbatch is not None:
        with keeping_rng(rank.device), eagerly(), torch.compiler.set_stance("force_eager"):
            problems = _StateCheck(context, microbatch).problems()
    everyone = context.close(problems)
    refuse(
        "The module keeps state in these attributes, but apply starts each call from a new copy, so it would be lost",
        _unique([name for names, _ in everyone for name in names]),
        "Make each a persistent buffer, as in self.calls = nn.Buffer(torch.tensor(0)), which params then carries. "
        "Or pass a value such as state.step to the loss_fn as a const, and set it on apply.bind(params).",
    )
    refuse(
        "The loss_fn reads these attributes from the original module, but forward sets them on a copy",
        _unique([name for _, names in everyone for name in names]),
        "In the loss_fn, write model = apply.bind(params), call that model, and read them from it.",
    )


def _unique(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


@dataclasses.dataclass
class _LossRun:
    """The outcome of one run of the loss. It is empty if the run failed."""

    result: list[Any] = dataclasses.field(default_factory=list)  # the loss, and then what else was returned
    before: Values = dataclasses.field(default_factory=dict)
    values: Values = dataclasses.field(default_factory=dict)
    assigned: set[AttributePlace] = dataclasses.field(default_factory=set)
    names: dict[AttributePlace, str] = dataclasses.field(default_factory=dict)
    classes: dict[AttributePlace, type] = dataclasses.field(default_factory=dict)


class _StateCheck:
    """Runs the loss with altered attributes. All ranks run it equally often, since it may have collectives."""

    def __init__(self, context: StepContext, microbatch: Microbatch) -> None:
        self._rank, self._context, self._microbatch = context.rank, context, microbatch
        self._loss_fn, self._consts = context.inputs.objective.fn, context.inputs.consts
        self._buffers = Buffers(context.rank, context.weights, context.weights.buffers)

    def problems(self) -> tuple[list[str], list[str]]:
        """The attributes that hold state, and those that the loss reads from the original module."""
        # With other random numbers than the rest, so that a draw which is made only once shows too.
        first = self._run(seed=0)
        self._fresh, self._again = self._run(), self._run()
        second = self._run(first.values)
        moving = {place for place in first.values if self._differs(place, second)}
        rewritten = (first.values.keys() & second.assigned) - moving

        counts = {place: Count.far_after(first.values[place]) for place in moving if type(first.values[place]) is int}
        probed = self._run(first.values | counts | {place: with_nans(first.values[place]) for place in rewritten})
        # A list of features may grow, and calls may be counted for a log, without any effect on training.
        logs = {place for place in moving if is_log(first.values[place]) and self._grows(place, second)}
        state = (moving - logs - counts.keys()) | self._decisive(counts, probed)
        state |= {p for p in rewritten if has_nan(probed.values.get(p)) and not has_nan(self._fresh.values.get(p))}
        if not state and self._has_new_nan(probed, 1):
            state = {place for place in rewritten if has_nan(with_nans(first.values[place]))}
        if not state and self._loss_differs(second):
            state = moving | {place for place, value in first.values.items() if type(value) is bool}

        misread = self._read_from_originals(first, moving | rewritten)
        return [first.names[place] for place in sorted(state)], [first.names[place] for place in sorted(misread)]

    def _read_from_originals(self, first: _LossRun, places: Collection[AttributePlace]) -> set[AttributePlace]:
        """The attributes that the loss reads from an original module, and not from its bound copy.

        They are spoilt on each module of the same class that the loss can reach, to see whether that shows.
        """
        reached = [variable.owner for variable in Captured(self._loss_fn, self._consts).variables]
        originals = [owner for owner in reached if issubclass(type(owner), nn.Module)]
        if not originals:
            return set()
        pairs: list[tuple[Any, AttributePlace]] = [
            (module, place) for module in originals for place in places if type(module) is first.classes[place]
        ]
        counts = {place: Count.far_after(first.values[place]) for _, place in pairs if type(first.values[place]) is int}
        spoilt = {place: with_nans(first.values[place]) for _, place in pairs}
        spoilt = {place: value for place, value in spoilt.items() if has_nan(value)}

        def spoil() -> None:
            for module, place in pairs:
                if place in counts or place in spoilt:
                    set_attribute(module, place.attribute, copied((spoilt | counts)[place]))

        run = self._run(prepare=spoil)
        return set(spoilt) if self._has_new_nan(run, len(run.result)) else self._decisive(counts, run)

    def _differs(self, place: AttributePlace, run: _LossRun) -> bool:
        """Whether an attribute ended otherwise than it does on a new copy."""
        if not all(place in each.values for each in (run, self._fresh, self._again)):
            return False
        fresh = self._fresh.values[place]
        change = distance(fresh, self._fresh.before.get(place, MISSING))
        scale = magnitude(fresh) if math.isinf(change) else change
        noise = distance(fresh, self._again.values[place])
        return distance(run.values[place], fresh) > max(_SHARE_OF_CHANGE * scale, _TIMES_THE_NOISE * noise)

    def _grows(self, place: AttributePlace, run: _LossRun) -> bool:
        return math.isinf(distance(run.values[place], self._fresh.values[place]))

    def _decisive(self, counts: Mapping[AttributePlace, Count], run: _LossRun) -> set[AttributePlace]:
        """The counters that decided something in `run`; failing that, all of them if its loss changed or it failed."""
        deciding = {place for place, count in counts.items() if count.decisions}
        has_failed = bool(self._fresh.result) and not run.result
        return deciding or (set(counts) if has_failed or self._loss_differs(run) else set())

    def _loss_differs(self, run: _LossRun) -> bool:
        if not (run.result and self._fresh.result and self._again.result):
            return False
        loss = self._fresh.result[0]
        tolerance = _LOSS_TOLERANCE_IN_16_BITS if in_mixed_precision() else _LOSS_TOLERANCE
        noise = distance(loss, self._again.result[0])
        return distance(run.result[0], loss) > max(tolerance * magnitude(loss), _TIMES_THE_NOISE * noise)

    def _has_new_nan(self, run: _LossRun, leaves: int) -> bool:
        pairs = zip(run.result[:leaves], self._fresh.result, strict=False)
        return any(has_nan(value) and not has_nan(usual) for value, usual in pairs)

    def _run(
        self, given: Mapping[AttributePlace, Any] = {}, seed: int = 1, prepare: Callable[[], None] = lambda: None
    ) -> _LossRun:
        """Run the loss once, on modules whose attributes start with the `given` values."""
        rank, recorder = self._rank, ChangeRecorder(given)

        def loss_fn(*arguments: Any) -> Any:
            with without_side_effects(self._loss_fn, self._consts):
                prepare()
                return self._loss_fn(*arguments)

        self._buffers.make_fresh_copies()
        seed_rng(rank.device, seed)
        rank.call_state(BoundModules).observer = recorder
        try:
            with torch.enable_grad():
                result = _numbers(self._context.weights.call(loss_fn, self._microbatch.on(rank.device)))
            values, assigned = recorder.after()
            before = {place: recorder.before.get(place, MISSING) for place in values}
            classes = {place: type(recorder.calls[place.call][1][place.module]) for place in values}
            names = {place: recorder.name(place) for place in values}
            return _LossRun(result, before, values, assigned, names, classes)
        except Exception as error:  # the loss need not work on what it is given here
            if rank.checker.must_raise(error):
                raise
            return _LossRun()
        finally:
            rank.call_state(BoundModules).observer = None
            recorder.restore()
            rank.after_use.close()  # frees the bound modules, and any graph that they hold


def _numbers(returned: Any) -> list[Any]:
    """Copies of the leaves of what a loss_fn returned."""
    leaves = []
    for leaf in trees.flatten(returned).leaves:
        leaves += _numbers(list(vars(leaf).values())) if dataclasses.is_dataclass(leaf) else [copied(leaf)]
    return leaves
