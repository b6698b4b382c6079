"""The reference for `assert_equivalent`: plain autograd on full tensors.

It runs on a mesh of one rank, where a loss_fn's collectives and `apply`'s casts work, and uses no part of a step.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.runtime.rank import Rank
from fzero.sharding.sharded import Mark, mark_of, marked
from fzero.training.batch.microbatch import Microbatch
from fzero.training.batch.randomness import rng_fingerprint, seed_microbatch
from fzero.training.batch.results import Output, kept_copy
from fzero.training.combine.columns import columns_of
from fzero.training.combine.join import join
from fzero.training.combine.reductions import Sum
from fzero.training.combine.tracing import Tracer
from fzero.training.loss import Loss, checked_loss
from fzero.training.params.autocast import autocast
from fzero.training.precision import MixedPrecision
from fzero.tree import Flat, Tree


class Problem(NamedTuple):
    """A user's loss and its arguments, with the options of `zero` that change the result."""

    loss_fn: Callable[..., Any]
    arguments: tuple[Any, ...]  # the params and then the consts, all plain
    trainable: list[int]
    casts: dict[int, torch.dtype]  # by position in the flattened arguments
    seed: int
    buffer_ways: Mapping[int, str]


class Reference(NamedTuple):
    """What plain autograd gives for a `Problem`. Tensors are by position in the flattened params."""

    loss: float
    grads: dict[int, Tensor]  # in float64
    buffers: dict[int, Tensor]
    aux: list[Tree]  # empty unless the batch ran as one microbatch
    is_random: bool


class _Pass(NamedTuple):
    """The results of one microbatch's forward and backward pass."""

    output: Output  # with a `Loss` as its tree
    aux: Tree
    grads: dict[int, Tensor]
    buffers: dict[int, Tensor]
    is_random: bool


def loss_and_gradients(rank: Rank, problem: Problem, local_batches: list[list[Microbatch]]) -> Reference:
    """The loss and gradients of the weighted mean over every rank's microbatches.

    Each microbatch gets the random numbers that a first step would give it.
    """
    rank.call_state(MixedPrecision).is_on = bool(problem.casts)
    params = trees.flatten(problem.arguments[0])
    initial = {p: params.leaves[p] for p in params.first_places if _is_buffer(params.leaves[p])}
    passes, ranks_buffers = [], []
    for rank_index, microbatches in enumerate(local_batches):
        buffers = initial
        for index, microbatch in enumerate(microbatches):
            if microbatch.rows != 0:
                seed_microbatch(rank.device, (problem.seed, 0), rank_index, index)
                passes.append(_run(rank, problem, microbatch, buffers))
                buffers = passes[-1].buffers
        local_rows = sum(1 if microbatch.rows is None else microbatch.rows for microbatch in microbatches)
        ranks_buffers.append((buffers, local_rows))
    grads = {p: torch.zeros(params.leaves[p].shape, dtype=torch.float64) for p in problem.trainable}
    if not passes:
        return Reference(0.0, grads, initial, [], False)

    outputs = [each.output for each in passes]
    for each, loss_weight in zip(passes, _loss_weights(outputs), strict=True):
        if loss_weight:
            for position, grad in each.grads.items():
                grads[position] += loss_weight * grad
    buffers = {
        p: _combined(problem.buffer_ways.get(p, "mean"), old, [(own[p], rows) for own, rows in ranks_buffers if rows])
        for p, old in initial.items()
    }
    aux = [join([Output(passes[0].aux, 1)], "aux", {})] if len(passes) == 1 else []
    return Reference(join(outputs, "Loss", {}).value.item(), grads, buffers, aux, any(x.is_random for x in passes))


def _run(rank: Rank, problem: Problem, microbatch: Microbatch, buffers: Mapping[int, Tensor]) -> _Pass:
    """Forward and backward on one microbatch, with fresh copies of the arguments."""
    flat = trees.flatten(problem.arguments)
    copies = {
        p: marked(buffers.get(p, x).detach().to(problem.casts.get(p, x.dtype), copy=True), mark_of(x))
        for p, x in enumerate(flat.leaves)
        if isinstance(x, Tensor) and flat.first_places[p] == p
    }
    for position in problem.trainable:
        copies[position].requires_grad_()
    params, *consts = flat.replacing(copies)
    rng_before = rng_fingerprint(rank.device)
    tracer = Tracer()
    with torch.enable_grad(), autocast():
        loss = checked_loss(
            tracer.watching(problem.loss_fn)(params, microbatch.on(rank.device), *consts), microbatch.rows
        )
        is_random = rng_fingerprint(rank.device) != rng_before
        new_buffers = _buffers_in(trees.flatten(params), flat, buffers)
        if loss.value.requires_grad:
            loss.value.backward()
    grads = {p: grad.to_dense().double() for p in problem.trainable if (grad := copies[p].grad) is not None}
    tree = kept_copy(Loss(Sum(loss.value)) if loss.is_sum else Loss(loss.value, loss.weight), microbatch.rows, tracer)
    return _Pass(Output(tree, microbatch.rows), kept_copy(loss.aux, microbatch.rows), grads, new_buffers, is_random)


def _is_buffer(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and mark_of(leaf) is Mark.BUFFER


def _buffers_in(params: Flat, arguments: Flat, old: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Copies of the buffers after a pass. They are found by path, since the loss_fn may have replaced one."""
    by_path = dict(zip(params.paths, params.leaves, strict=True))
    return {p: by_path.get(arguments.paths[p][1:], buffer).detach().to(buffer, copy=True) for p, buffer in old.items()}


def _loss_weights(outputs: list[Output]) -> list[float]:
    """What each microbatch's loss is multiplied by in the batch's."""
    if any(isinstance(output.tree.value, Sum) for output in outputs):
        return [float(isinstance(output.tree.value, Sum)) for output in outputs]
    (column,) = columns_of(outputs, ("the loss",), {})
    weights = column.weights()
    return [weight / (sum(weights) or 1) for weight in weights]


def _combined(way: str, old: Tensor, ranks: list[tuple[Tensor, int]]) -> Tensor:
    """A buffer's value after the step, from each rank's copy of it and number of rows."""
    wide = torch.promote_types(old.dtype, torch.float64)
    values = torch.stack([buffer.to(wide) for buffer, _ in ranks])
    if way == "sum":
        return old + (values - old.to(wide)).nan_to_num(0.0).sum(0)
    if way != "mean":
        return values.amax(0) if way == "max" else values.amin(0)
    mean = sum((value * rows for value, (_, rows) in zip(values, ranks, strict=True)), torch.zeros((), dtype=wide))
    mean = mean / sum(rows for _, rows in ranks)
    return mean if old.is_floating_point() or old.is_complex() else (mean + 0.5).floor()


def updated(optimizer: Any, params: Tree, grads: Tree, clip_norm: float | None) -> Tree:
    """The params after one update. Both trees have None for what does not train."""
    if clip_norm is not None:
        norm = sum(grad.double().square().sum().item() for grad in trees.flatten(grads).leaves) ** 0.5
        grads = trees.map_leaves(lambda grad: grad * min(1.0, clip_norm / (norm + 1e-6)), grads)
    return trees.zip_leaves(torch.add, params, optimizer.update(grads, optimizer.init(params), params)[0])
