"""ZeRO (Rajbhandari et al., 2020), as each rank runs it.

A step is `forward_backward` and then `clip_and_update`:

    all-gather the weights
    for each microbatch: forward, backward, reduce-scatter the gradients
    clip
    update this rank's shards

The stage says what a rank holds in full, and so when data must move:

    stage   optimizer state,   gradients are              weights are
            master weights     reduce-scattered           all-gathered
    0       full               (all-reduced, as in DDP)   (never)
    1       sharded            in the last microbatch     once, before forward
    2       sharded            in every microbatch        once, before forward
    3       sharded            in every microbatch        on each use, and then freed

Stage 0 has no branch here. It is stage 1 with specs that split nothing: see `params.placing.default_spec`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import Rank
from fzero.runtime.rng import keeping_rng
from fzero.sharding.offload import Shard
from fzero.training.batch.microbatch import Microbatch
from fzero.training.context import StepContext, StepInputs
from fzero.training.grads.backward import Backward, first_cotangent
from fzero.training.grads.double_backward import BackwardTwice
from fzero.training.grads.metrics import GradientResult, MetricsAccumulator, Observed
from fzero.training.loss import checked_loss
from fzero.training.module_state.buffers import Buffers
from fzero.training.state import State
from fzero.training.update.updater import Updater

CLIP_EPSILON = 1e-6


def all_gather_weights(context: StepContext) -> None:
    """Give the user's function its weights. At stage 3 they are placeholders, which have the full shape and no data.

    A placeholder is all-gathered when forward or backward uses it. Up to stage 2, all weights set off now, and each
    layer waits only for its own.
    """
    weights, objective = context.weights, context.inputs.objective
    # Sharded consts, such as a teacher's weights, are gathered on use at every stage.
    on_use = weights.table.keys() if objective.config.stage == 3 else weights.const_positions
    with context.rank.checker.committed():
        weights.use_placeholders(on_use, objective.config.keep_gathered)
        weights.all_gather_the_rest(context.awaited_on_use)
        if objective.config.bitwise and not objective.waits_for_weights:
            weights.use_only_placeholders()
        weights.require_grads(objective.trainable)


def each_microbatch(context: StepContext, buffers: Buffers, seed: Any) -> Iterator[Microbatch]:
    """This rank's microbatches that have rows, each with its own random numbers and copies of the buffers.

    `evaluate` and the transforms run this loop too.
    """
    context.rank.after_use.enter_context(keeping_rng(context.rank.device))
    for index, microbatch in enumerate(context.inputs.local_batch.microbatches):
        if microbatch.rows != 0:
            context.begin_forward(index, seed)
            buffers.make_fresh_copies()
            yield microbatch


def forward_backward(
    inputs: StepInputs, step: int, loss_scale: float, by_labels: bool
) -> tuple[GradientResult, Observed]:
    """This rank's shards of the gradient of the whole batch's loss, and what checks.py needs to trust them.

    With `inputs.tangents`, the Hessian's product with them takes the gradient's place.
    With `by_labels`, a microbatch whose loss is a mean cross-entropy weighs its labels, and not its rows.
    """
    rank, objective, config = inputs.rank, inputs.objective, inputs.objective.config
    context = StepContext(inputs, "fz.hvp" if inputs.tangents else f"a stage {config.stage} step")
    context.open(_what_ranks_must_share(inputs, step, loss_scale))
    weights, gradients = context.weights, context.gradients

    all_gather_weights(context)

    param_buffers = [position for position in weights.buffers if position not in weights.const_positions]
    buffers = Buffers(rank, weights, param_buffers, objective.buffer_ways or {}, config=config)
    backward = BackwardTwice(context) if inputs.tangents else Backward(context)
    cotangent = first_cotangent(config.precision, loss_scale, context.microbatch_count)
    metrics = MetricsAccumulator(context, buffers, by_labels)

    with torch.enable_grad():
        for microbatch in each_microbatch(context, buffers, seed=(config.seed, step)):
            loss = checked_loss(context.forward(objective.fn, microbatch), microbatch.rows)
            weight = metrics.add(loss, microbatch.rows)
            buffers.read_back(weight, microbatch.rows or 1)
            # Backward starts each layer's reduce-scatter as soon as it has made that layer's gradients.
            backward.run(loss.value, weight, microbatch.rows or 1, cotangent, reduce_scatter=_due_now(context))
            del loss  # with what is left of its graph

    reports = context.close(metrics.report(backward.foreign_params))
    with rank.checker.committed():
        grad_shards = gradients.finish(context.unreduced)
        buffer_shards = buffers.combine(refuses=objective.buffer_ways is not None and objective.findings.refuses)
    return metrics.finish(reports, grad_shards, buffer_shards, cotangent)


def _due_now(context: StepContext) -> set[int]:
    """The leaves whose gradients this microbatch reduce-scatters. The others add up in full, for a later one."""
    objective = context.inputs.objective
    if objective.config.bitwise:  # each microbatch's are added to the sum in their turn
        return set() if objective.findings.holds_gradients else set(objective.trainable)
    if context.is_last_microbatch:
        return set(objective.trainable)
    if objective.config.stage >= 2:
        return context.gradients.sharded()
    return set()


def clip_and_update(
    rank: Rank,
    updater: Updater,
    state: State,
    grads: dict[int, Shard],
    *,
    scale: float,
    norm: float,
    buffers: Mapping[int, Tensor],
) -> tuple[State, float | None]:
    """The next state and the rate applied, given that the gradient is `scale * grads` and its global norm is `norm`.

    Each rank updates only its own shards. The next step's all-gather brings the new weights to the others.
    """
    return updater.apply(rank, state, grads, scale * clip_factor(updater.config.clip_norm, norm), buffers)


def clip_factor(clip_norm: float | None, norm: float) -> float:
    """What a gradient of this `norm` is multiplied by, as in `torch.nn.utils.clip_grad_norm_`."""
    return 1.0 if clip_norm is None else min(1.0, clip_norm / (norm + CLIP_EPSILON))


def _what_ranks_must_share(inputs: StepInputs, step: int, loss_scale: float) -> str:
    """A description of the step. Ranks whose descriptions differ raise a `MismatchError` that quotes them."""
    objective = inputs.objective
    description = f"at step {step} with seed {objective.config.seed} and loss scale {loss_scale}"
    description += f", training #{digest(objective.trainable):x}"
    if objective.buffer_ways:
        description += f", with buffers {objective.buffer_ways}"
    return description
