"""The reference for `assert_equivalent`: plain autograd on whole tensors.

It runs on a mesh of one rank, where a loss_fn's collectives and `apply`'s casts work, and uses no part of a step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.ranks.rank import Rank
from fzero.spmd.sharded import mark_of, marked
from fzero.training.autocast import autocast
from fzero.training.batch import Piece
from fzero.training.loss import as_number, checked_loss
from fzero.training.randomness import seed_piece
from fzero.tree import Tree


class Problem(NamedTuple):
    loss_fn: Callable[..., Any]
    arguments: tuple[Any, ...]  # the params and then the consts, all plain
    trainable: list[int]
    casts: dict[int, torch.dtype]  # by position in the flattened arguments
    seed: int


class Reference(NamedTuple):
    loss: float
    grads: dict[int, Tensor]  # in float64
    is_random: bool


def loss_and_gradients(rank: Rank, problem: Problem, shares: list[list[Piece]]) -> Reference:
    """Of the weighted mean over the pieces, each with the random numbers that a first step gives it."""
    rank.mixed_precision, flat = bool(problem.casts), trees.flatten(problem.arguments)
    sums = {p: torch.zeros(flat.leaves[p].shape, dtype=torch.float64) for p in problem.trainable}
    weighted, total, is_random = 0.0, 0.0, False
    for share, pieces in enumerate(shares):
        for microbatch, piece in ((i, piece) for i, piece in enumerate(pieces) if piece.rows):
            copies = {
                p: marked(x.detach().to(problem.casts.get(p, x.dtype), copy=True), mark_of(x)).requires_grad_(p in sums)
                for p, x in enumerate(flat.leaves)
                if isinstance(x, Tensor) and flat.first_places[p] == p
            }
            params, *consts = flat.replacing(copies)
            seed_piece(rank.device, (problem.seed, 0), share, microbatch)
            before = torch.get_rng_state()
            with torch.enable_grad(), autocast():
                loss = checked_loss(problem.loss_fn(params, piece.on(rank.device), *consts), piece.rows)
                is_random = is_random or not torch.equal(before, torch.get_rng_state())
                if not (weight := as_number(loss.weight)):
                    continue
                if loss.value.requires_grad:
                    loss.value.backward()
            weighted, total = weighted + weight * loss.value.item(), total + weight
            for position, grad in ((p, copies[p].grad) for p in sums):
                sums[position] += 0 if grad is None else weight * grad.to_dense().double()
    return Reference(weighted / (total or 1), {p: grad / (total or 1) for p, grad in sums.items()}, is_random)


def updated(optimizer: Any, params: Tree, grads: Tree, clip_norm: float | None) -> Tree:
    """The params after one update. Both trees have None for what does not train."""
    if clip_norm is not None:
        norm = sum(grad.double().square().sum().item() for grad in trees.flatten(grads).leaves) ** 0.5
        grads = trees.map_leaves(lambda grad: grad * min(1.0, clip_norm / (norm + 1e-6)), grads)
    return trees.zip_leaves(torch.add, params, optimizer.update(grads, optimizer.init(params), params)[0])
