"""What each of a trainer's methods does on a rank."""

import math
from typing import Any

import torch

from fzero import tree as trees
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Location, Shard, move_to
from fzero.sharding.sharded import (
    Sharded,
    copy_of,
    distinct,
    identity,
    location_of,
    mark_donated,
    private_copy,
    require_usable,
    shard_of,
    stored,
    with_shard,
    with_shard_at,
)
from fzero.training.algorithm import clip_and_update
from fzero.training.batch.split import LocalBatch
from fzero.training.bitwise.totals import read_exact_totals
from fzero.training.checks import checked_gradients
from fzero.training.combine.findings import Findings
from fzero.training.config import Config
from fzero.training.context import Objective, StepInputs
from fzero.training.grads.diagnostics import GradStatistics, stats_of
from fzero.training.grads.metrics import GradientResult
from fzero.training.grads.totals import read_totals
from fzero.training.precision import at_least_fp32, next_scale, scale_in_use
from fzero.training.state import Metrics, State
from fzero.training.update.updater import Updater, rescaled
from fzero.tree import Flat, Tree


def init(rank: Rank, updater: Updater, placed: Tree, trainable: list[int], donated: list[Sharded]) -> State:
    given = trees.flatten(placed)
    require_usable(rank, given, "params", abstract=True)
    rank.checker.barrier(f"trainer.init on {identity(given)}, training #{digest(trainable):x}")
    params = _master_weights(rank, updater.config, given, trainable)
    opt_state = updater.init(rank, trees.flatten(params), trainable)
    rank.read()
    rank.checker.barrier("the new state")
    for leaf in donated:
        mark_donated(leaf)
    return State(params, opt_state, 0, scale_in_use(updater.config.precision, None))


def adopt(rank: Rank, updater: Updater, state: State, trainable: list[int]) -> State:
    flat = trees.flatten(state)
    require_usable(rank, flat, "The state", abstract=True)
    rank.checker.barrier(f"trainer.adopt on {identity(flat)}, training #{digest(trainable):x}")
    params = _master_weights(rank, updater.config, trees.flatten(state.params), trainable)
    opt_state = updater.adopt(rank, state._replace(params=params), trainable)
    rank.read()
    rank.checker.barrier("the new state")
    return state._replace(params=params, opt_state=opt_state)


def _master_weights(rank: Rank, config: Config, given: Flat, trainable: list[int]) -> Tree:
    """A copy of the parameters. Under mixed precision, those that train are at least float32."""
    masters = {p: at_least_fp32(given.leaves[p].dtype) for p in trainable if config.precision is not None}
    leaves = distinct(given)
    locations = config.locations(leaves, trainable)
    widened = {
        p: with_shard_at(rank, x, shard_of(x).to(masters[p]), locations[p])
        for p, x in leaves.items()
        if masters.get(p, x.dtype) != x.dtype
    }
    copies = {p: copy_of(rank, leaf, locations[p]) for p, leaf in leaves.items() if p not in widened}
    return given.replacing(widened | copies)


def step(
    rank: Rank, local_batch: LocalBatch, objective: Objective, updater: Updater, state: State, consts: tuple[Any, ...]
) -> tuple[State, Metrics, GradStatistics, Findings]:
    state, result, metrics = scaled_gradients(rank, local_batch, objective, state, consts)
    rate: float | None = 0.0
    if not metrics.skipped:
        state, rate = clip_and_update(
            rank, updater, state, result.grads, scale=result.scale, norm=result.grad_norm, buffers=result.buffers
        )
    return state, metrics._replace(lr=rate), result.stats, result.findings


def gradients(
    rank: Rank, local_batch: LocalBatch, objective: Objective, state: State, consts: tuple[Any, ...]
) -> tuple[State, Metrics, Tree, GradStatistics, Findings]:
    state, result, metrics = scaled_gradients(rank, local_batch, objective, state, consts)
    params = trees.flatten(state.params)
    if not metrics.skipped:
        buffers = {p: with_shard(rank, params.leaves[p], shard) for p, shard in result.buffers.items()}
        state = state._replace(params=params.replacing(buffers))
    grads = gradient_tree(rank, params, result, objective.config.offload.optimizer)
    return state, metrics, grads, result.stats, result.findings


def gradient_tree(rank: Rank, params: Flat, result: GradientResult, location: Location = None) -> Tree:
    """Shaped like the parameters, with None for what does not train."""
    grads = rescaled(rank, result.grads, result.scale, params, location)
    return params.rebuild(map(grads.get, params.first_places))


def apply_gradients(
    rank: Rank, updater: Updater, state: State, grads: Tree, trainable: list[int]
) -> tuple[State, Metrics, GradStatistics]:
    params, given = trees.flatten(state.params), trees.flatten(grads)
    require_usable(rank, flat_state := trees.flatten(state), "The state")
    require_usable(rank, given, "grads")
    rank.checker.barrier(f"trainer.apply_gradients on {identity(flat_state)} with {identity(given)}")
    shards: dict[int, Shard] = {}
    for position, grad in zip(trainable, given.leaves, strict=True):
        dtype = at_least_fp32(params.leaves[position].dtype)
        is_ready = location_of(grad) is not None and grad.dtype == dtype
        shard = stored(grad) if is_ready else private_copy(shard_of(grad)).to(dtype)
        shards[position] = move_to(rank, shard, updater.config.offload.optimizer)
    totals = (read_exact_totals if updater.config.bitwise else read_totals)(rank, params, shards)
    norm = totals.grad_norm
    metrics = Metrics(math.nan, norm, skipped=not math.isfinite(norm))
    rate: float | None = 0.0
    if not metrics.skipped:
        state, rate = clip_and_update(rank, updater, state, shards, scale=1.0, norm=norm, buffers={})
    return state, metrics._replace(lr=rate), stats_of(params, totals, has_loss=False)


def eval_params(rank: Rank, updater: Updater, state: State, trainable: list[int]) -> Tree:
    """The weights after an update with no gradient, by an optimizer that only switches to its evaluation weights."""
    flat, params = trees.flatten(state), trees.flatten(state.params)
    require_usable(rank, flat, "The state")
    rank.checker.barrier(f"trainer.eval_params on {identity(flat)}")
    location = updater.config.offload.optimizer
    zeros = {p: move_to(rank, torch.zeros_like(shard_of(params.leaves[p])), location) for p in trainable}
    switched, _ = updater.apply(rank, state, zeros, 1.0, {})
    return _master_weights(rank, updater.config, trees.flatten(switched.params), trainable)  # with its own buffers


def scaled_gradients(
    rank: Rank, local_batch: LocalBatch, objective: Objective, state: State, consts: tuple[Any, ...]
) -> tuple[State, GradientResult, Metrics]:
    """The gradients, and the state with its next loss scale."""
    require_usable(rank, trees.flatten(state), "The state")
    precision = objective.config.precision
    used = scale_in_use(precision, state.loss_scale)
    inputs = StepInputs(rank, objective, trees.flatten(state.params), local_batch, consts)
    result = checked_gradients(inputs, state.step, used.scale if used else 1.0)
    skipped = not math.isfinite(result.grad_norm)
    if used is not None and precision is not None:
        following = next_scale(precision, used, skipped)
        state = state._replace(loss_scale=following)
        searching = (following.scale < used.scale or following.forgiven > used.forgiven) and math.isfinite(result.loss)
        result = result._replace(stats=result.stats._replace(finding_scale=searching))
    return state, result, Metrics(result.loss, result.grad_norm, skipped, result.aux, weight=result.weight)
