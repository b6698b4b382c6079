"""ZeRO's forward and backward passes, as one rank runs them, at every stage.

The stage decides only when data moves. `Weights` gathers the compute copies, for the whole step or on each
use. `Gradients` reduces each gradient to the rank that owns it, at the end or as backward makes it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.ranks.agreement import digest
from fzero.ranks.rank import Rank
from fzero.training.backward import Backward
from fzero.training.batch import Share
from fzero.training.buffers import Buffers
from fzero.training.loss import checked_loss
from fzero.training.precision import Precision
from fzero.training.randomness import keeping_rng
from fzero.training.results import as_numbers, join, output_of
from fzero.training.silence import Signs, signs_of
from fzero.training.stages import STAGES
from fzero.training.sweep import Sweep
from fzero.training.totals import PieceLoss, read_totals
from fzero.tree import Flat, Tree


class Objective(NamedTuple):
    loss_fn: Callable[..., Any]
    stage: int
    trainable: list[int]  # positions in the flattened parameters
    seed: int
    precision: Precision | None


class Passed(NamedTuple):
    loss: float
    grad_norm: float
    aux: Tree
    grads: dict[int, Tensor]  # this rank's blocks, still to be multiplied by `scale`
    scale: float
    buffers: dict[int, Tensor]
    signs: Signs


def forward_and_backward(
    rank: Rank, objective: Objective, params: Flat, step: int, loss_scale: float, share: Share, consts: tuple[Any, ...]
) -> Passed:
    loss_fn, stage, trainable, seed, precision = objective
    sweep = Sweep(
        rank, f"a stage {stage} step", params, trees.flatten(consts), STAGES[stage], trainable, loss_fn, precision
    )
    rows = sweep.open(
        share, f"at step {step} with seed {seed} and loss scale {loss_scale}, training #{digest(trainable):x}"
    )
    weights = sweep.weights
    buffers = Buffers(rank, weights, [position for position in weights.buffers if position < len(params.leaves)])
    backward = Backward(rank, sweep, trainable)

    losses, outputs = [], []
    with keeping_rng(rank.device), torch.enable_grad():
        for piece in sweep.pieces(share, (seed, step)):
            buffers.hand_out()
            loss = checked_loss(weights.call(loss_fn, piece.on(rank.device)), piece.rows)
            outputs.append(output_of(loss.aux, 0.0 if loss.aux is None else loss.weight))
            if loss.weight:
                losses.append(PieceLoss(loss.value.detach().clone(), loss.weight, loss.value.requires_grad))
                buffers.read_back()
            backward.run(loss, piece.rows, rows, loss_scale)
            del loss  # with what is left of its graph
    outputs, outsiders = sweep.close(outputs, backward.outsiders)

    with rank.agreement.committed():
        grads, averaged = sweep.gradients.finish(), buffers.average()
    totals = read_totals(rank, params, grads, losses, averaged)
    loss_value, scale = 0.0, 1.0
    if totals.weight:  # backward had to guess it
        loss_value, scale = totals.weighted_loss / totals.weight, sweep.unit(rows) / totals.weight / loss_scale
    aux, signs = as_numbers(join(outputs, "aux")), signs_of(params, totals, outsiders)
    return Passed(loss_value, totals.grad_norm * scale, aux, grads, scale, averaged, signs)
