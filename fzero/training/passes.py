"""ZeRO's forward and backward passes, as one rank runs them, at every stage.

The stage decides only when data moves. `Weights` gathers the compute copies, for the whole step or on each
use. `Gradients` reduces each gradient to the rank that owns it as backward makes it, in every microbatch or the last.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Shard
from fzero.sharding.sharded import Sharded
from fzero.training.batch.randomness import keeping_rng
from fzero.training.batch.results import Output, as_numbers, in_batch_order, kept_copy, on_their_way
from fzero.training.batch.split import LocalBatch
from fzero.training.combine.checks import Seen, check_step, observe
from fzero.training.combine.findings import LOSS, Findings, Way
from fzero.training.combine.join import join
from fzero.training.combine.rerun import NO_EVIDENCE, Evidence, Rerun
from fzero.training.combine.weighing import Weighed, Weighing
from fzero.training.context import StepContext
from fzero.training.diagnostics import GradStatistics, stats_of
from fzero.training.grads.backward import Backward, first_cotangent
from fzero.training.grads.double_backward import BackwardTwice
from fzero.training.grads.totals import MicrobatchLoss, read_totals
from fzero.training.loss import checked_loss
from fzero.training.module_state.buffers import Buffers
from fzero.training.module_state.check import refusing_lost_state
from fzero.training.precision import Precision
from fzero.training.stages import STAGES, batch_axes
from fzero.training.tuning import Tuning
from fzero.tree import Flat, Path, Tree


class Objective(NamedTuple):
    loss_fn: Callable[..., Any]
    stage: int
    trainable: list[int]  # positions in the flattened parameters
    seed: int
    precision: Precision | None
    tuning: Tuning
    buffer_ways: Mapping[int, str] | None = None  # by position; None if changes to buffers are dropped
    findings: Findings = Findings()


class Passed(NamedTuple):
    loss: float
    grad_norm: float
    aux: Tree
    grads: dict[int, Shard]  # this rank's shards, still to be multiplied by `scale`
    scale: float
    buffers: dict[int, Tensor]
    stats: GradStatistics
    findings: Findings


class _Arguments(NamedTuple):
    rank: Rank
    objective: Objective
    params: Flat
    step: int
    loss_scale: float
    local_batch: LocalBatch
    consts: tuple[Any, ...]
    vector: Mapping[int, Sharded]

    def context(self, title: str, vector: Mapping[int, Sharded] = {}) -> StepContext:
        loss_fn, stage, trainable, _, precision, tuning, *_ = self.objective
        flats = self.params, trees.flatten(self.consts)
        return StepContext(self.rank, title, *flats, STAGES[stage], trainable, loss_fn, precision, tuning, vector)


class _Run(NamedTuple):
    """One run over the microbatches."""

    passed: Passed  # without the aux
    seen: Seen
    own_outputs: list[Output]
    is_cut: bool  # whether there was more than one microbatch
    has_collectives: bool


@refusing_lost_state
def forward_and_backward(
    rank: Rank,
    objective: Objective,
    params: Flat,
    step: int,
    loss_scale: float,
    local_batch: LocalBatch,
    consts: tuple[Any, ...],
    vector: Mapping[int, Sharded] = {},
) -> Passed:
    """The gradient of the whole batch's loss. With a `vector`, the Hessian's product with it takes its place."""
    call, findings = (
        _Arguments(rank, objective, params, step, loss_scale, local_batch, consts, vector),
        objective.findings,
    )
    run = _run_microbatches(call, findings.tries_labels)
    run, findings = _weighed_rightly(call, run, findings)
    if run.is_cut:
        findings = check_step(findings, run.seen, lambda asked: _investigate(call, run, asked))
        run, findings = _weighed_rightly(call, run, findings)
    aux = as_numbers(join(run.seen.outputs, "aux", findings.ways))
    return run.passed._replace(aux=aux, findings=findings)


def _run_microbatches(call: _Arguments, by_labels: bool) -> _Run:
    rank, objective, params, step, loss_scale, local_batch, _, vector = call
    loss_fn, stage, trainable, seed, precision, tuning, buffer_ways, findings = objective
    context = call.context("fz.hvp" if vector else f"a stage {stage} step", vector)
    detail = f"at step {step} with seed {seed} and loss scale {loss_scale}, training #{digest(trainable):x}"
    rows = context.open(local_batch, detail + (f", with buffers {buffer_ways}" if buffer_ways else ""))
    weights, weighing = context.weights, Weighing(by_labels)
    buffers = Buffers(rank, weights, [p for p in weights.buffers if p < len(params.leaves)], buffer_ways or {})
    backward = (BackwardTwice if vector else Backward)(rank, context, trainable)
    cotangent = first_cotangent(precision, loss_scale, context.microbatch_count)

    losses, outputs, has_collectives = [], [], False
    with keeping_rng(rank.device), torch.enable_grad():
        for microbatch in context.microbatches(local_batch, (seed, step)):
            buffers.hand_out()
            loss = checked_loss(weights.call(loss_fn, microbatch.on(rank.device)), microbatch.rows)
            weight = backward.usable(weighing.weight_of(loss, microbatch.rows))
            aux_weight, is_declared = None if loss.is_sum else weight, loss.weight is not None
            outputs.append(Output(kept_copy(loss.aux, microbatch.rows), microbatch.rows, aux_weight, is_declared))
            buffers.read_back(weight, microbatch.rows or 1)
            if isinstance(weight, Tensor) or weight:
                losses.append(MicrobatchLoss(loss.value.detach().clone(), weight, loss.value.requires_grad))
            has_collectives |= rank.collectives > 0
            backward.run(loss.value, weight, microbatch.rows or 1, cotangent)
            del loss  # with what is left of its graph
    has_aux = any(output.tree is not None for output in outputs)
    unsent, foreign_params = context.gradients.unsent(), sorted(backward.foreign_params)
    ends = context.close(
        _End(
            has_aux,
            unsent,
            foreign_params,
            rank.has_compiled,
            has_collectives,
            rank.has_time_first,
            sorted(weighing.forms),
        )
    )

    with rank.checker.committed():
        grads = context.gradients.finish(sorted({position for end in ends for position in end.unsent}))
        combined = buffers.combine(refuses=buffer_ways is not None and findings.refuses)
    outputs = on_their_way(outputs)
    watched = buffers.unknown if buffer_ways is not None and batch_axes(rank.grid) else []
    changed = buffers.have_changed() if watched else []
    totals = read_totals(rank, params, grads, losses, combined, [*changed, *weighing.sums])
    everyone = (
        rank.checker.barrier("the aux of its microbatches", outputs) if any(end.has_aux for end in ends) else None
    )

    weighed = Weighed([form for end in ends for form in end.forms], totals.extra[len(changed) :], by_labels)
    loss_value, total_weight = weighed.loss_and_weight(totals.weighted_loss, totals.weight)
    scale = context.unit / total_weight / cotangent if total_weight else 1.0
    stats = stats_of(params, totals, {name for end in ends for name in end.foreign_params})._replace(
        nothing_compiled=tuning.compile and rows > 0 and not any(end.has_compiled for end in ends),
        idle_ranks=context.idle_ranks,
        is_one_sequence=rows == 1 and local_batch.info.has_sequences,
    )
    passed = Passed(loss_value, totals.grad_norm * scale, None, grads, scale, combined, stats, findings)
    changed_buffers = [params.names[p] for p, ranks in zip(watched, totals.extra, strict=False) if ranks]
    has_time_first = any(end.has_time_first for end in ends)
    seen = Seen(weighed, in_batch_order(rank.grid, everyone) if everyone else [], changed_buffers, has_time_first)
    return _Run(passed, seen, outputs, context.microbatch_count > 1, any(end.has_collectives for end in ends))


class _End(NamedTuple):
    """What each rank tells the others after its last microbatch."""

    has_aux: bool
    unsent: list[int]
    foreign_params: list[str]
    has_compiled: bool
    has_collectives: bool
    has_time_first: bool
    forms: list[Any]


def _weighed_rightly(call: _Arguments, run: _Run, findings: Findings) -> tuple[_Run, Findings]:
    """`run`, or another if it guessed wrongly whether the microbatches weigh their labels."""
    weighed = run.seen.weighed
    if not weighed.has_labels:
        return run, findings
    by_labels = weighed.labels_agree and findings.ways.get(LOSS) is not Way.BY_ROWS
    if by_labels != weighed.by_labels and weighed.labels_matter:
        run.passed.grads.clear()
        run = _run_microbatches(call, by_labels)
    return run, dataclasses.replace(findings, tries_labels=by_labels)


def _investigate(call: _Arguments, run: _Run, asked: set[Path]) -> tuple[Evidence, list[Output]]:
    rank = call.rank
    outputs = in_batch_order(rank.grid, rank.checker.barrier("a check of the loss", run.own_outputs))
    if run.has_collectives:  # which a rank cannot run on rows of its own choice
        return NO_EVIDENCE, outputs
    context = call.context("a check of the loss")
    rerun = Rerun(rank, context, call.objective.loss_fn, call.consts, observe, grad_enabled=True)
    return rerun.gather_evidence(call.local_batch, asked, replay=True), outputs
