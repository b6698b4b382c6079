"""The gradient of each row of a batch, sharded like the parameters."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import rules, torch_private
from fzero import tree as trees
from fzero.errors import OutOfMemoryError, RankError, UsageError
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import grid_of, run
from fzero.runtime.rank import Rank
from fzero.sharding.layout import layout_of
from fzero.sharding.offload import Shard, loaded
from fzero.sharding.sharded import from_shard, private_copy
from fzero.sharding.specs import P
from fzero.training.algorithm import all_gather_weights, each_microbatch
from fzero.training.axes import BATCH_AXES, user_axes
from fzero.training.batch.consts import check_consts, with_const_shapes
from fzero.training.batch.microbatch import Microbatch, has_rows, is_strings
from fzero.training.batch.ragged import Rows
from fzero.training.batch.split import LocalBatch
from fzero.training.combine.findings import Findings
from fzero.training.combine.weighing import Weighing
from fzero.training.context import Objective, StepContext, StepInputs
from fzero.training.grads.backward import Backward
from fzero.training.grads.double_backward import emptied
from fzero.training.grads.totals import MicrobatchLoss, read_totals
from fzero.training.loss import as_number, checked_loss, unpacked_loss
from fzero.training.module_state.buffers import Buffers
from fzero.training.precision import Precision
from fzero.transforms.arguments import plain_attention, preparer, without_overflow
from fzero.tree import Tree

_NAME = "fz.per_example_grads"


def per_example_grads(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int = 1,
    precision: str | Precision | None = None,
    frozen: rules.Selector = None,
    seed: int = 0,
    keep_gathered: float = 0,
) -> Callable[..., Tree]:
    """A function `(params, batch, *consts) -> grads`, with the gradient of each row as a batch of its own.

    Each leaf gains a leading dimension for the rows, which is not split. A row whose `Loss.weight` is 0 has
    gradient zero. The rows of a microbatch run together under `torch.func.vmap`; a loss that vmap cannot run, such as
    one that branches on its data, is run a row at a time. The options are `zero`'s.

    >>> w = fz.shard(torch.zeros(2), fz.P("data"), mesh)
    >>> grads = fz.per_example_grads(lambda w, x: (w * x).sum())(w, torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]))
    >>> grads, fz.unshard(grads).tolist()
    (Sharded(float32[3, 2], P(None, 'data')), [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    """
    prepare = preparer(
        _NAME, loss_fn, frozen, microbatches=microbatches, precision=precision, seed=seed, keep_gathered=keep_gathered
    )

    @functools.wraps(loss_fn, updated=())
    def grads_of_rows(params: Tree, batch: Tree, *consts: Any) -> Tree:
        call = prepare(params, batch, consts)

        def attempt(mapped: bool) -> Tree:
            result = run(call.mesh, _NAME, _per_example, *call.arguments, mapped, own=call.local_batch)
            grads, call.memory.findings = result
            return grads

        if not user_axes(grid_of(call.mesh)):  # along those, collectives are checked on plain autograd's graph
            try:
                return attempt(mapped=True)
            except OutOfMemoryError:
                raise
            except (RankError, UsageError):  # one that is not due to vmap comes again, and plainer
                pass
        return attempt(mapped=False)

    return grads_of_rows


class _Attempt(NamedTuple):
    loss: float
    grad_norm: float
    shards: dict[int, Shard]
    loss_scale: float
    has_collectives: bool


def _per_example(
    rank: Rank, local_batch: LocalBatch, objective: Objective, params: Tree, consts: tuple[Any, ...], mapped: bool
) -> tuple[Tree, Findings]:
    flat, microbatches = trees.flatten(params), local_batch.microbatches
    columns = trees.flatten([microbatch.batch for microbatch in microbatches], is_strings).leaves
    is_ragged = any(isinstance(column, Rows) for column in columns)
    if not mapped or is_ragged or any(microbatch.rows is None for microbatch in microbatches):
        microbatches = [row for microbatch in microbatches for row in _rows_of(microbatch)]
    if microbatches and not any(map(has_rows, columns)):
        raise UsageError(f"{_NAME} found no rows in the batch. Give it tensors whose dimension 0 is the examples.")

    inputs = StepInputs(rank, objective, flat, local_batch._replace(microbatches=microbatches), consts)
    inputs = with_const_shapes(inputs, row_by_row=True)
    result = without_overflow(objective.config.precision, functools.partial(_attempt, inputs))
    findings = check_consts(inputs, objective.findings, has_collectives=result.has_collectives, grad_enabled=True)
    grads = {}
    for position in objective.trainable:
        leaf, shard = flat.leaves[position], loaded(result.shards.pop(position))
        if result.loss_scale != 1:
            shard = shard.to(torch.promote_types(shard.dtype, leaf.dtype)) / result.loss_scale
        layout = layout_of((len(shard), *leaf.shape), P(None, *leaf.spec), rank.grid)
        grads[position] = from_shard(rank, private_copy(shard.to(leaf.dtype)), layout)
    return flat.rebuild(map(grads.get, flat.first_places)), findings


def _rows_of(microbatch: Microbatch) -> list[Microbatch]:
    if microbatch.rows is None:
        raise UsageError(f"{_NAME} needs rows, and the tensors of one of fz.microbatches do not agree on them.")
    return [microbatch.only([row]) for row in range(microbatch.rows)]


def _attempt(inputs: StepInputs, loss_scale: float) -> _Attempt:
    """A stage 3 forward and backward, in which each example's gradient is sent on its own."""
    rank, objective, seed = inputs.rank, inputs.objective, inputs.objective.config.seed
    context = StepContext(inputs, _NAME, per_example=True)
    context.open(f"with seed {seed} and loss scale {loss_scale}, training #{digest(objective.trainable):x}")
    all_gather_weights(context)
    backward, losses = Backward(context), []
    buffers = Buffers(rank, context.weights, context.weights.buffers)
    with torch.enable_grad():
        for microbatch in each_microbatch(context, buffers, (seed, 0)):
            if microbatch.rows != 1 and objective.trainable:
                value = context.forward(functools.partial(_together, context, loss_scale), microbatch)
            else:
                loss = checked_loss(context.forward(objective.fn, microbatch), 1)
                _refuse_coupling(rank)
                counts = float(as_number(Weighing(by_labels=True).weight_of(loss, 1)) > 0)
                backward.run(loss.value, counts, 1, loss_scale, reduce_scatter=set(objective.trainable))
                value = loss.value.detach() if counts else torch.zeros(())
                del loss
            losses.append(MicrobatchLoss(value, 1.0, True))
    context.close(None)
    with rank.checker.committed():
        shards = context.gradients.finish(())
    totals = read_totals(rank, inputs.params, shards, losses)
    return _Attempt(totals.weighted_loss, totals.grad_norm, shards, loss_scale, context.has_collectives)


def _together(context: StepContext, loss_scale: float, params: Tree, batch: Tree, *consts: Any) -> Tensor:
    """Forward and backward for all the rows of a microbatch at once. Returns the sum of their losses."""
    rank, objective = context.rank, context.inputs.objective
    leaves, columns = trees.flatten(params), trees.flatten(batch, is_strings)
    cut = {position: column for position, column in enumerate(columns.leaves) if has_rows(column)}

    def one_example(row: dict[int, Tensor]) -> Tensor:
        mapped = next(iter(row.values()))

        def loss_of(trained: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
            example = columns.rebuild(row[p][None].clone() if p in row else x for p, x in enumerate(columns.leaves))
            returned = objective.fn(leaves.replacing(trained), example, *consts)
            value, weight, _, _ = unpacked_loss(returned, 1)
            value = checked_loss(value, 1).value
            weight = torch.as_tensor(1 if weight is None else weight, device=value.device).detach().reshape(())
            for position, leaf in trained.items():
                leaf.register_hook(functools.partial(hand_over, position, weight))
            return value, weight

        def hand_over(position: int, weight: Tensor, grad: Tensor | None) -> Tensor | None:
            if grad is not None:
                _Unmapped.apply(functools.partial(_add, context, position), mapped, grad, weight)
            return emptied(grad)

        trained = {position: leaves.leaves[position].detach() for position in objective.trainable}
        value, pull, weight = torch.func.vjp(loss_of, trained, has_aux=True)  # type: ignore[misc]
        _refuse_coupling(rank)
        _Unmapped.apply(functools.partial(_begin_backward, context), mapped, weight)
        with torch.no_grad(), context.reducer.receiving(due=trained.keys()):
            pull(torch.full_like(value, loss_scale), retain_graph=False)
        return value.detach().where(weight > 0, 0)

    with plain_attention():
        values = torch.func.vmap(one_example, randomness="different")(cut)
    context.reducer.flush()
    return values.sum()


def _begin_backward(context: StepContext, weights: Tensor) -> None:
    complaint = "A weight must be one finite number of at least 0."
    context.rank.check_later(~(weights.isfinite() & (weights >= 0)).all(), complaint, UsageError)
    # No sum is taken over ranks, so prefetching cannot change a number, whatever the graph.
    context.begin_backward(graph=1, weight=1)


def _add(context: StepContext, position: int, grads: Tensor, weights: Tensor) -> None:
    counted = grads.where((weights > 0).view(-1, *[1] * (grads.ndim - 1)), 0)
    context.reducer.reduce_scatter({position: counted})


def _refuse_coupling(rank: Rank) -> None:
    if axes := [axis for axis in BATCH_AXES if axis in rank.collectives.axes]:
        raise UsageError(
            f"The loss_fn uses a collective over {axes[0]!r}, which mixes examples, so one example has no gradient "
            f"of its own. Give {_NAME} a loss without it."
        )


class _Unmapped(torch.autograd.Function):
    """Under vmap, call `fn` once, with the values of all examples along dimension 0.

    Torch skips the rule unless an operand is mapped, so the first is one that is, and `fn` does not get it.
    """

    @staticmethod
    def forward(fn: Callable[..., None], *tensors: Tensor) -> Tensor:
        raise AssertionError("the first operand is always mapped")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], fn: Callable[..., None], *tensors: Tensor) -> Any:
        pairs = zip(tensors[1:], in_dims[2:], strict=True)
        with torch_private.plain_operations():
            fn(*(x.expand(info.batch_size, *x.shape) if at is None else x.movedim(at, 0) for x, at in pairs))
        return torch.empty(0), None
