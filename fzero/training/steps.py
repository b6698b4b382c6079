"""What each of a trainer's methods does on a rank."""

import math
from typing import Any

from fzero import tree as trees
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Block, Home, stow
from fzero.sharding.sharded import (
    Sharded,
    block_of,
    copy_of,
    distinct,
    give_up,
    home_of,
    identity,
    private_copy,
    rehomed,
    require_usable,
    stored,
    with_block,
)
from fzero.training.batch.split import Share
from fzero.training.combine.findings import Findings
from fzero.training.diagnostics import Signs, signs_of
from fzero.training.grads.totals import read_totals
from fzero.training.passes import Objective, Passed, forward_and_backward
from fzero.training.precision import Precision, at_least_fp32, next_scale, scale_in_use
from fzero.training.state import Metrics, State
from fzero.training.update.updater import Updater, rescaled
from fzero.tree import Flat, Tree


def init(
    rank: Rank,
    updater: Updater,
    placed: Tree,
    trainable: list[int],
    precision: Precision | None,
    donated: list[Sharded],
) -> State:
    given = trees.flatten(placed)
    require_usable(rank, given, "params", abstract=True)
    rank.agreement.meet(f"trainer.init on {identity(given)}, training #{digest(trainable):x}")
    masters = {p: at_least_fp32(given.leaves[p].dtype) for p in trainable if precision is not None}
    home, leaves = updater.offload.params, distinct(given)
    widened = {
        p: rehomed(rank, x, block_of(x).to(masters[p]), home)
        for p, x in leaves.items()
        if masters.get(p, x.dtype) != x.dtype
    }
    params = given.replacing({p: widened.get(p) or copy_of(rank, leaf, home) for p, leaf in leaves.items()})
    opt_state = updater.init(rank, trees.flatten(params), trainable)
    rank.read()
    rank.agreement.meet("the new state")
    for leaf in donated:
        give_up(leaf)
    return State(params, opt_state, 0, scale_in_use(precision, None))


def step(
    rank: Rank, share: Share, objective: Objective, updater: Updater, state: State, consts: tuple[Any, ...]
) -> tuple[State, Metrics, Signs, Findings]:
    state, passed, metrics = _passes(rank, share, objective, state, consts)
    if not metrics.skipped:
        state = updater.apply(rank, state, passed.grads, passed.scale, passed.grad_norm, passed.buffers)
    return state, metrics, passed.signs, passed.findings


def gradients(
    rank: Rank, share: Share, objective: Objective, state: State, consts: tuple[Any, ...]
) -> tuple[State, Metrics, Tree, Signs, Findings]:
    state, passed, metrics = _passes(rank, share, objective, state, consts)
    params = trees.flatten(state.params)
    if not metrics.skipped:
        buffers = {p: with_block(rank, params.leaves[p], block) for p, block in passed.buffers.items()}
        state = state._replace(params=params.replacing(buffers))
    grads = gradient_tree(rank, params, passed, objective.tuning.offload.optimizer)
    return state, metrics, grads, passed.signs, passed.findings


def gradient_tree(rank: Rank, params: Flat, passed: Passed, home: Home = None) -> Tree:
    """Shaped like the parameters, with None for what does not train."""
    grads = rescaled(rank, passed.grads, passed.scale, params, home)
    return params.rebuild(map(grads.get, params.first_places))


def apply_gradients(
    rank: Rank, updater: Updater, state: State, grads: Tree, trainable: list[int]
) -> tuple[State, Metrics, Signs]:
    params, given = trees.flatten(state.params), trees.flatten(grads)
    require_usable(rank, whole := trees.flatten(state), "The state")
    require_usable(rank, given, "grads")
    rank.agreement.meet(f"trainer.apply_gradients on {identity(whole)} with {identity(given)}")
    blocks: dict[int, Block] = {}
    for position, grad in zip(trainable, given.leaves, strict=True):
        dtype = at_least_fp32(params.leaves[position].dtype)
        is_ready = home_of(grad) is not None and grad.dtype == dtype
        block = stored(grad) if is_ready else private_copy(block_of(grad)).to(dtype)
        blocks[position] = stow(rank, block, updater.offload.optimizer)
    totals = read_totals(rank, params, blocks)
    norm = totals.grad_norm
    metrics = Metrics(math.nan, norm, skipped=not math.isfinite(norm))
    if not metrics.skipped:
        state = updater.apply(rank, state, blocks, 1.0, norm, {})
    return state, metrics, signs_of(params, totals, has_loss=False)


def _passes(
    rank: Rank, share: Share, objective: Objective, state: State, consts: tuple[Any, ...]
) -> tuple[State, Passed, Metrics]:
    """The state has its next loss scale."""
    require_usable(rank, trees.flatten(state), "The state")
    used, params = scale_in_use(objective.precision, state.loss_scale), trees.flatten(state.params)
    passed = forward_and_backward(rank, objective, params, state.step, used.scale if used else 1.0, share, consts)
    skipped = not math.isfinite(passed.grad_norm)
    if used is not None and objective.precision is not None:
        state = state._replace(loss_scale=(following := next_scale(objective.precision, used, skipped)))
        searching = (following.scale < used.scale or following.forgiven > used.forgiven) and math.isfinite(passed.loss)
        passed = passed._replace(signs=passed.signs._replace(finding_scale=searching))
    return state, passed, Metrics(passed.loss, passed.grad_norm, skipped, passed.aux)
