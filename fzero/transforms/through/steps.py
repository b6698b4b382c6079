"""One step of `grad_through` on a rank, forwards and backwards.

A step is `state = update(state, clip(gradient(params, batch, consts)))`. Going back through the update and the clipping
needs only shards. Going back through the gradient is a Hessian-vector product, which also reaches the batch.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fzero import tree as trees
from fzero.errors import UsageError
from fzero.runtime.rank import Rank
from fzero.sharding.sharded import Sharded, shard_of, with_shard_at
from fzero.training.algorithm import clip_and_update, forward_backward
from fzero.training.batch.split import LocalBatch
from fzero.training.combine.findings import Findings
from fzero.training.config import Config
from fzero.training.context import Objective, StepInputs
from fzero.training.grads.diagnostics import GradStatistics
from fzero.training.offload import Offload
from fzero.training.state import State
from fzero.training.steps import scaled_gradients
from fzero.training.update.updater import Updater, rescaled
from fzero.transforms.arguments import plain_attention
from fzero.transforms.through.inputs import InputGradients, differentiable_consts
from fzero.transforms.through.update import update_backward
from fzero.tree import Path, Tree

NAME = "fz.grad_through"


class Gradient(NamedTuple):
    """What a step's forward and backward passes gave."""

    skipped: bool
    loss: float
    norm: float
    shards: dict[int, Sharded]  # by position, before clipping
    weights: list[list[float]]  # of each rank's microbatches
    total_weight: float


class Replayed(NamedTuple):
    """A step, with all that going back through it needs."""

    state: State  # before it
    trainable: list[int]
    gradient: Gradient


class Cotangents(NamedTuple):
    """The gradient of the outer loss with respect to a state."""

    params: Tree
    opt_state: dict[Path, Sharded]  # a leaf that is missing has zeros


class StepBack(NamedTuple):
    """The gradient of the outer loss with respect to all that went into a step."""

    cotangents: Cotangents
    microbatches: list[Any]  # see `InputGradients.finish`, like the next two
    first_own: int
    consts: dict[int, Any]
    rate: float | None


def forward(
    rank: Rank,
    local_batch: LocalBatch,
    objective: Objective,
    updater: Updater,
    state: State,
    consts: tuple[Any, ...],
    keeps: bool,
) -> tuple[State, Any, GradStatistics, Findings]:
    """A trainer's step, which also gives its `Gradient` if it `keeps` that."""
    if rank.device.type == "cuda":  # whose fused attention draws other dropout masks than `backward` would
        rank.cleanup.enter_context(plain_attention())
    state, result, metrics = scaled_gradients(rank, local_batch, objective, state, consts)
    gradient = None
    if keeps:
        params, location = trees.flatten(state.params), objective.config.offload.optimizer
        shards = {} if metrics.skipped else rescaled(rank, dict(result.grads), result.scale, params, location)
        weights = rank.checker.barrier("the weights of its microbatches", list(map(float, result.own_weights)))
        gradient = Gradient(metrics.skipped, result.loss, result.grad_norm, shards, weights, result.weight)
    if not metrics.skipped:
        state, _ = clip_and_update(
            rank, updater, state, result.grads, scale=result.scale, norm=result.grad_norm, buffers=result.buffers
        )
    return state, gradient, result.stats, result.findings


def objective_for_backward(loss_fn: Callable[..., Any], config: Config, trainable: list[int]) -> Objective:
    """As for `fz.hvp`, with the trainer's microbatches and seed. Its results stay on the device."""
    return Objective(loss_fn, config._replace(stage=3, bitwise=False, offload=Offload()), trainable)


def backward(
    rank: Rank,
    local_batch: LocalBatch,
    objective: Objective,
    updater: Updater,
    step: Replayed,
    cotangents: Cotangents,
    consts: tuple[Any, ...],
) -> StepBack:
    """Go back through a step that was not skipped, given the `cotangents` of the state after it."""
    state, gradient = step.state, step.gradient
    params, flat_consts = trees.flatten(state.params), trees.flatten(consts)
    given = trees.flatten(cotangents.params)
    by_path = dict(zip(given.paths, given.leaves, strict=True))
    after = {position: by_path[params.paths[position]] for position in step.trainable}
    rank.checker.barrier(f"{NAME}, back through step {state.step}")
    update = update_backward(rank, updater, state, gradient.shards, gradient.norm, after, cotangents.opt_state)

    # A sharded const gets its gradient as a weight does. It has no part in the vector.
    first = len(params.leaves)
    sharded = [p for p in differentiable_consts(flat_consts) if isinstance(flat_consts.leaves[p], Sharded)]
    weights = gradient.weights[rank.index]
    inputs = InputGradients(rank, local_batch, flat_consts, weights, gradient.total_weight, update.slope)
    objective = objective._replace(
        fn=inputs.following(objective.fn), trainable=[*step.trainable, *(first + p for p in sharded)]
    )
    step_inputs = StepInputs(rank, objective, params, local_batch, consts, tangents=update.grads)
    rank.cleanup.enter_context(plain_attention())
    try:
        result, _ = forward_backward(step_inputs, state.step, 1.0, by_labels=False)
    except RuntimeError as error:
        fix = ".detach() one that cannot have a gradient, such as class weights"
        if "requires_grad flags" in str(error):  # detaching that input would lose its gradient
            fix = "write x.requires_grad_() in the place of x.requires_grad = True"
        error.add_note(
            f"{NAME} differentiates the loss twice, and with respect to each float tensor of the batch and the consts. "
            f"In the loss_fn, {fix}."
        )
        raise
    _require_same_loss(result.loss, gradient.loss, objective.config, state.step)

    products = rescaled(rank, result.grads, result.scale, step_inputs.trained, None)
    before = {
        position: with_shard_at(rank, params.leaves[position], direct + shard_of(products.pop(position)), None)
        for position, direct in update.params.items()
    }
    microbatches, first_own, const_grads = inputs.finish()
    const_grads |= {position - first: product for position, product in products.items()}
    tree = params.rebuild(map(before.get, params.first_places))
    return StepBack(Cotangents(tree, update.opt_state), microbatches, first_own, const_grads, update.rate)


def _require_same_loss(again: float, first: float, config: Config, step: int) -> None:
    """Refuse a loss that is not a function of its arguments and its seed. The gradient would be another run's."""
    is_narrow = config.precision is not None or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    tolerance = 2e-2 if is_narrow else 2e-3  # 16-bit weights and TF32 round otherwise without fused attention
    if math.isfinite(first) and not math.isclose(again, first, rel_tol=tolerance, abs_tol=tolerance / 100):
        raise UsageError(
            f"{NAME} ran step {step} again, and its loss was {again:.6g} and not {first:.6g}. The loss_fn depends on "
            "something that a replay cannot rewind, such as a generator or a counter of its own. "
            "Draw from torch's global generator, and put what changes from step to step in the batch."
        )
