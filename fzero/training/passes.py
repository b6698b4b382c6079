"""ZeRO's forward and backward passes, as one rank runs them, at every stage.

The stage decides only when data moves. `Weights` gathers the compute copies, for the whole step or on each
use. `Gradients` reduces each gradient to the rank that owns it as backward makes it, in every microbatch or the last.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.ranks.agreement import digest
from fzero.ranks.rank import Rank
from fzero.spmd.homes import Block
from fzero.spmd.sharded import Sharded
from fzero.training.backward import Backward
from fzero.training.batch import Share
from fzero.training.buffers import Buffers
from fzero.training.curvature import BackwardTwice
from fzero.training.loss import checked_loss
from fzero.training.module_state import refusing_lost_state
from fzero.training.precision import Precision
from fzero.training.randomness import keeping_rng
from fzero.training.results import as_numbers, in_batch_order, join, on_their_way, output_of
from fzero.training.silence import Signs, signs_of
from fzero.training.stages import STAGES
from fzero.training.sweep import Sweep
from fzero.training.totals import PieceLoss, read_totals
from fzero.training.tuning import Tuning
from fzero.tree import Flat, Tree


class Objective(NamedTuple):
    loss_fn: Callable[..., Any]
    stage: int
    trainable: list[int]  # positions in the flattened parameters
    seed: int
    precision: Precision | None
    tuning: Tuning


class Passed(NamedTuple):
    loss: float
    grad_norm: float
    aux: Tree
    grads: dict[int, Block]  # this rank's blocks, still to be multiplied by `scale`
    scale: float
    buffers: dict[int, Tensor]
    signs: Signs


@refusing_lost_state
def forward_and_backward(
    rank: Rank,
    objective: Objective,
    params: Flat,
    step: int,
    loss_scale: float,
    share: Share,
    consts: tuple[Any, ...],
    vector: Mapping[int, Sharded] = {},
) -> Passed:
    """With a `vector`, the Hessian's product with it takes the place of the gradient."""
    loss_fn, stage, trainable, seed, precision, tuning = objective
    title, flats = "fz.hvp" if vector else f"a stage {stage} step", (params, trees.flatten(consts))
    sweep = Sweep(rank, title, *flats, STAGES[stage], trainable, loss_fn, precision, tuning, vector)
    rows = sweep.open(
        share, f"at step {step} with seed {seed} and loss scale {loss_scale}, training #{digest(trainable):x}"
    )
    weights = sweep.weights
    buffers = Buffers(rank, weights, [position for position in weights.buffers if position < len(params.leaves)])
    backward = (BackwardTwice if vector else Backward)(rank, sweep, trainable)

    losses, outputs = [], []
    with keeping_rng(rank.device), torch.enable_grad():
        for piece in sweep.pieces(share, (seed, step)):
            buffers.hand_out()
            loss = checked_loss(weights.call(loss_fn, piece.on(rank.device)), piece.rows)
            loss = loss._replace(weight=backward.usable(loss.weight))
            outputs.append(output_of(loss.aux, 0.0 if loss.aux is None else loss.weight))
            if isinstance(loss.weight, Tensor) or loss.weight:
                losses.append(PieceLoss(loss.value.detach().clone(), loss.weight, loss.value.requires_grad))
                buffers.read_back(loss.weight)
            backward.run(loss, piece.rows, rows, loss_scale)
            del loss  # with what is left of its graph
    has_aux = any(output.tree is not None for output in outputs)
    ends = sweep.close((has_aux, sweep.gradients.unsent(), sorted(backward.outsiders), rank.has_compiled))
    any_aux, unsent, outsiders, has_compiled = zip(*ends, strict=True)

    with rank.agreement.committed():
        grads, averaged = sweep.gradients.finish(sorted(set().union(*unsent))), buffers.average()
    outputs = on_their_way(outputs)
    totals = read_totals(rank, params, grads, losses, averaged)
    outputs = in_batch_order(rank.grid, rank.agreement.meet("the aux of its pieces", outputs)) if any(any_aux) else []
    loss_value, scale = 0.0, 1.0
    if totals.weight:  # backward had to guess it
        loss_value, scale = totals.weighted_loss / totals.weight, sweep.unit(rows) / totals.weight / loss_scale
    aux, signs = as_numbers(join(outputs, "aux")), signs_of(params, totals, set().union(*outsiders))
    signs = signs._replace(nothing_compiled=tuning.compile and rows > 0 and not any(has_compiled))
    return Passed(loss_value, totals.grad_norm * scale, aux, grads, scale, averaged, signs)
