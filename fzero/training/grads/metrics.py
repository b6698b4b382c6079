"""Adding up what the microbatches of a step return: their losses, their weights and their aux."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fzero.errors import UsageError
from fzero.sharding.offload import Shard
from fzero.training.axes import batch_axes
from fzero.training.batch.results import Output, in_batch_order, kept_copy, start_copy_to_host
from fzero.training.bitwise.totals import read_exact_totals
from fzero.training.combine.findings import Findings
from fzero.training.combine.weighing import Form, Weighed, Weighing
from fzero.training.context import StepContext
from fzero.training.grads.diagnostics import GradStatistics, stats_of
from fzero.training.grads.totals import MicrobatchLoss, read_totals
from fzero.training.loss import CheckedLoss, Weight, as_number
from fzero.training.module_state.buffers import Buffers
from fzero.tree import Tree

_WEIGHT_RANGE = 1e9  # the squares of gradients times such a weight still fit float32


class GradientResult(NamedTuple):
    """What forward and backward produce, for the update. All but the shards are the same on every rank."""

    loss: float
    weight: float
    grad_norm: float
    grads: dict[int, Shard]  # this rank's shards, still to be multiplied by `scale`
    scale: float
    buffers: dict[int, Tensor]  # this rank's shards of their new values
    stats: GradStatistics
    findings: Findings
    own_weights: list[Weight]  # of this rank's microbatches
    aux: Tree = None  # is joined after the checks, which say how


class Observed(NamedTuple):
    """What a step has shown about its loss, for the checks. All but `own_outputs` is the same on every rank."""

    weighed: Weighed
    outputs: Sequence[Output]  # each microbatch's aux, in batch order; none if no microbatch had any
    own_outputs: list[Output]  # those of this rank's microbatches
    changed_buffers: list[str]  # of those for which nothing says how they combine
    microbatch_count: int
    has_collectives: bool
    has_time_first: bool  # whether any rank has used a module with batch_first=False
    is_out_of_order: bool  # see `OrderedGradients`


class RankReport(NamedTuple):
    """What each rank tells the others after its last microbatch."""

    has_aux: bool
    foreign_params: list[str]
    loss_forms: list[Form]


class MetricsAccumulator:
    """Collects each microbatch's loss, weight and aux. They stay on the device, so that a step reads only once."""

    def __init__(self, context: StepContext, buffers: Buffers, by_labels: bool) -> None:
        self._context, self._rank, self._buffers = context, context.rank, buffers
        self._by_labels = by_labels
        self._weighing = Weighing(by_labels)
        self._losses: list[MicrobatchLoss] = []
        self._outputs: list[Output] = []

    def add(self, loss: CheckedLoss, rows: int | None) -> Weight:
        """Record one microbatch's loss and aux, and return its weight in the whole batch's loss."""
        weight = self._usable(self._weighing.weight_of(loss, rows))
        aux_weight = None if loss.is_sum else weight
        is_declared = loss.weight is not None
        self._outputs.append(Output(kept_copy(loss.aux, rows), rows, aux_weight, is_declared))
        if isinstance(weight, Tensor) or weight:
            value = loss.value.detach().clone()
            self._losses.append(MicrobatchLoss(value, weight, loss.value.requires_grad, self._context.place))
        return weight

    def _usable(self, weight: Weight) -> Weight:
        """Bring a weight on a GPU to the host, unless it can multiply the gradients as they are added up.

        It cannot if they cross ranks during backward, or if their sums have float16's narrow range.
        """
        if isinstance(weight, float):
            return weight
        if self._rank.collectives.axes or torch.float16 in self._context.gradients.dtypes.values():
            return as_number(self._rank.transport.read(weight))
        self._rank.check_later(
            (weight != 0) & ~((weight >= 1 / _WEIGHT_RANGE) & (weight <= _WEIGHT_RANGE)),
            f"A Loss's weight must be one finite number of at least 0. On a GPU it must be 0, or between "
            f"{1 / _WEIGHT_RANGE:g} and {_WEIGHT_RANGE:g}; give any other as a Python float.",
            UsageError,
        )
        return weight

    def report(self, foreign_params: Collection[str]) -> RankReport:
        """What this rank must tell the others before `finish`."""
        has_aux = any(output.tree is not None for output in self._outputs)
        return RankReport(has_aux, sorted(foreign_params), sorted(self._weighing.forms))

    def finish(
        self, reports: list[RankReport], grads: dict[int, Shard], buffers: dict[int, Tensor], cotangent: float
    ) -> tuple[GradientResult, Observed]:
        """Sum over the ranks, and work out the factor that turns `grads` into the gradient of the batch's loss."""
        rank, context = self._rank, self._context
        params, objective = context.inputs.trained, context.inputs.objective
        own_outputs = start_copy_to_host(self._outputs)
        is_combined = bool(batch_axes(rank.grid)) or context.inputs.local_batch.in_turn
        checks_buffers = objective.buffer_ways is not None and is_combined
        watched = self._buffers.unknown if checks_buffers else []
        changed = self._buffers.have_changed() if watched else []
        extra = [*changed, *self._weighing.sums]
        if objective.config.bitwise:
            totals = read_exact_totals(rank, params, grads, self._losses, context.microbatch_count, extra)
        else:
            totals = read_totals(rank, params, grads, self._losses, buffers, extra)
        ranks_that_changed, weighing_sums = totals.extra[: len(changed)], totals.extra[len(changed) :]
        outputs = []
        if any(report.has_aux for report in reports):
            everyone = rank.checker.barrier("the aux of its microbatches", own_outputs)
            outputs = in_batch_order(rank.grid, context.inputs.local_batch, everyone)

        weighed = Weighed([form for report in reports for form in report.loss_forms], weighing_sums, self._by_labels)
        loss, total_weight = weighed.loss_and_weight(totals.weighted_loss, totals.weight)
        scale = context.unit_weight / total_weight / cotangent if total_weight else 1.0
        foreign_params = {name for report in reports for name in report.foreign_params}
        stats = stats_of(params, totals, foreign_params)._replace(
            nothing_compiled=objective.config.compile and context.rows > 0 and not context.has_compiled,
            why_kept=context.why_kept if objective.config.remat and context.rows > 0 else "",
            whole_stacks=context.whole_stacks,
            idle_ranks=context.idle_ranks,
            is_one_sequence=context.rows == 1 and context.inputs.local_batch.info.has_sequences,
        )
        norm = totals.grad_norm * scale
        weights = [1.0 if output.loss_weight is None else output.loss_weight for output in own_outputs]
        result = GradientResult(loss, total_weight, norm, grads, scale, buffers, stats, objective.findings, weights)
        observed = Observed(
            weighed=weighed,
            outputs=outputs,
            own_outputs=own_outputs,
            changed_buffers=[params.names[p] for p, ranks in zip(watched, ranks_that_changed, strict=True) if ranks],
            microbatch_count=context.microbatch_count,
            has_collectives=context.has_collectives,
            has_time_first=context.has_time_first,
            is_out_of_order=context.is_out_of_order,
        )
        return result, observed
