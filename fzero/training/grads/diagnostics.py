"""Warnings for training that runs on and learns nothing, once for each cause."""

import math
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fzero.errors import TrainingWarning
from fzero.training.grads.totals import Totals
from fzero.tree import Flat

SKIPS_IN_A_ROW = 5
STEPS_WITHOUT_GRADIENT = 20  # an expert, or an adapter that starts at zero, may rightly wait a few
STEPS_WITH_IDLE_RANKS, STEPS_WITH_ONE_SEQUENCE = 20, 3  # the second is most likely a packed batch
_NAMES_SHOWN = 20


class GradStatistics(NamedTuple):
    """What one gradient showed. It is the same on all ranks."""

    zero: list[str]
    not_finite: list[str]
    why_all_zero: str  # empty unless it was
    foreign_params: list[str]  # parameters that the loss used, and that are not in params
    finding_scale: bool = False  # fp16 overflowed, and will try a smaller loss scale
    nothing_compiled: bool = False
    why_kept: str = ""  # why `remat=` kept activations, if it did
    whole_stacks: Sequence[str] = ()
    idle_ranks: int = 0  # for which the batch had no microbatch
    is_one_sequence: bool = False  # whether the batch was a single row, of more than one number


def stats_of(params: Flat, totals: Totals, foreign_params: Iterable[str] = (), has_loss: bool = True) -> GradStatistics:
    """Find the leaves whose gradient is zero or not finite, and the likely cause if all are zero."""
    not_finite = [params.names[position] for position, norm in totals.norms.items() if not math.isfinite(norm)]
    if not totals.norms:
        why = f"every leaf is frozen ({_listed(params.names)}). Check frozen=, requires_grad and the dtypes"
    elif any(totals.norms.values()):
        why = ""
    elif not has_loss:
        why = "that is what apply_gradients was given"
    elif not totals.weight:
        why = "the batch had no rows, or every microbatch had weight 0. Check the data and its mask"
    elif not totals.reached:
        why = "the loss is detached from params. Look for .detach(), .item() or torch.no_grad() in the loss_fn"
    else:
        why = "nothing that trains affects the loss. Compute it from the params that the loss_fn is given"
    zero = [params.names[p] for p, norm in totals.norms.items() if norm == 0 and params.leaves[p].numel()]
    return GradStatistics(zero, not_finite, why, sorted(set(foreign_params)))


class Diagnostics:
    """Follows a trainer's gradient statistics from step to step, and warns. It affects no result."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._skips = self._steps = 0
        self._always_zero: list[str] | None = None
        self._idle_steps: int | None = 0  # None once a batch has filled the ranks: an epoch's last may be short

    def note(self, stats: GradStatistics, state: object, *, measured: bool = True, skipped: bool | None = None) -> None:
        """Record one gradient's statistics, and give any warning that is due.

        `measured` says that the gradient came from the loss. `skipped` is None unless an update was tried.
        """
        try:
            self._note_gradient(stats, measured)
            if measured:
                self._note_batch(stats)
            if skipped is not None:
                self._note_update(stats, skipped)
        except TrainingWarning as warning:  # the program has made it an error, and may have donated the old state
            vars(warning)["state"] = state
            warning.add_note("The new state is this warning's .state.")
            raise

    def _note_gradient(self, stats: GradStatistics, measured: bool) -> None:
        if stats.foreign_params:
            self._warn(
                "foreign_params",
                "The loss uses parameters from outside params, which get no gradient: "
                f"{_listed(stats.foreign_params)}. "
                "Call apply(params, ...) and not the module itself. If they are meant to stay fixed, detach them.",
            )
        if stats.nothing_compiled:
            self._warn(
                "compile",
                "compile=True compiled nothing. It applies to a module's repeated layers and to functions wrapped in "
                "fz.gathered, outside torch.func's transforms. Wrap the layers of the loss_fn in fz.gathered.",
            )
        if stats.why_kept:
            self._warn("remat", f"remat= kept activations that it was asked to drop, because {stats.why_kept}.")
        if stats.whole_stacks:
            self._warn(
                "stacks",
                f"The loss indexes these stacked leaves by layer, but a rank holds each one or its gradient whole: "
                f"{_listed(stats.whole_stacks)}. Pass them to fz.scan as they are, outside any fz.gathered, and "
                "transpose, cast or penalise each layer inside its function.",
            )
        if why := stats.why_all_zero:
            leaves = f" The leaves are {_listed(stats.zero)}." if stats.zero else ""
            self._warn(why, f"The gradient is all zero: {why}.{leaves}")
        elif measured and not stats.not_finite:
            zero = set(stats.zero)
            if self._always_zero is None:
                self._always_zero = stats.zero
            else:
                self._always_zero = [name for name in self._always_zero if name in zero]
            self._steps += 1
            if self._always_zero and self._steps >= STEPS_WITHOUT_GRADIENT:
                self._warn(
                    "never",
                    f"These leaves have had no gradient in {self._steps} steps: {_listed(self._always_zero)}. "
                    "Use them in the loss, or name them in frozen= so that weight decay leaves them alone.",
                )

    def _note_batch(self, stats: GradStatistics) -> None:
        if stats.idle_ranks and self._idle_steps is not None:
            self._idle_steps += 1
        else:
            self._idle_steps = None
        patience = STEPS_WITH_ONE_SEQUENCE if stats.is_one_sequence else STEPS_WITH_IDLE_RANKS
        if self._idle_steps is not None and self._idle_steps >= patience:
            self._warn(
                "idle",
                f"Every batch so far has had fewer rows than there are ranks, which leaves {stats.idle_ranks} idle. "
                "The batch is global: give it a row for each rank, or with microbatch_size that many rows. If one "
                "row holds packed sequences, pass a pack for each rank as fz.microbatches([...]).",
            )

    def _note_update(self, stats: GradStatistics, skipped: bool) -> None:
        if not skipped:
            self._skips = 0
        elif not stats.finding_scale:
            self._skips += 1
        if self._skips >= SKIPS_IN_A_ROW:
            self._warn(
                "skips",
                f"The last {self._skips} steps were skipped, because the gradient was not finite in "
                f"{_listed(stats.not_finite) or 'its norm'}. Check the data for NaN and infinity, and lower the rate.",
            )

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            caller = sys._getframe(4)  # `warn` would hide another trainer's like warning from the same line
            module = caller.f_globals.get("__name__")
            warnings.warn_explicit(message, TrainingWarning, caller.f_code.co_filename, caller.f_lineno, module)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
