"""Derivatives of a loss over sharded parameters. Each is that of the whole batch's loss, as in a step."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fzero import rules, torch_private
from fzero import tree as trees
from fzero.errors import UsageError, require_callable
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import run
from fzero.runtime.rank import Rank, running_rank
from fzero.runtime.rng import keeping_rng
from fzero.sharding.sharded import Sharded
from fzero.training.algorithm import all_gather_weights, each_microbatch
from fzero.training.batch.consts import check_consts, with_const_shapes
from fzero.training.batch.results import Output, Traced, for_sending, in_batch_order, kept_copy
from fzero.training.batch.split import LocalBatch
from fzero.training.checks import checked_gradients
from fzero.training.combine.checks import check_results
from fzero.training.combine.findings import Findings, Way
from fzero.training.combine.join import join
from fzero.training.combine.reductions import Sum
from fzero.training.combine.rerun import Rerun
from fzero.training.combine.tracing import Tracer
from fzero.training.context import Objective, StepContext, StepInputs
from fzero.training.grads.diagnostics import Diagnostics, GradStatistics
from fzero.training.loss import Loss, checked_loss
from fzero.training.module_state.buffers import Buffers
from fzero.training.precision import Precision, at_least_fp32
from fzero.training.steps import gradient_tree
from fzero.transforms.arguments import plain_attention, preparer, without_overflow
from fzero.transforms.mapping import tree_map
from fzero.transforms.norms import global_norm
from fzero.tree import Flat, Tree

_LOSS = "Loss"  # as errors name it


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    microbatches: int | None = None,
    microbatch_size: int | None = None,
    precision: str | Precision | None = None,
    frozen: rules.Selector = None,
    seed: int = 0,
    keep_gathered: float = 0,
    remat: bool | float = False,
) -> Callable[..., tuple[Any, Tree]]:
    """A function `(params, batch, *consts) -> (loss, grads)`, for sharded `params`.

    It is the first half of a stage 3 step, and the options are `zero`'s. The gradients are sharded like the
    parameters, with None for frozen leaves and buffers. With `has_aux`, it returns `((loss, aux), grads)`, where
    `aux` is that of `Loss`. Changes to buffers are dropped.

    >>> w = fz.shard(torch.zeros(2), fz.P("data"), mesh)
    >>> loss, grads = fz.value_and_grad(lambda w, x: (w - x).square().mean())(w, torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
    >>> loss, fz.unshard(grads)
    (tensor(12.5000), tensor([-2., -4.]))
    """
    prepare = preparer(
        "fz.value_and_grad",
        loss_fn,
        frozen,
        microbatches=microbatches,
        microbatch_size=microbatch_size,
        precision=precision,
        seed=seed,
        keep_gathered=keep_gathered,
        remat=remat,
    )
    if not isinstance(has_aux, bool):
        raise UsageError(f"has_aux must be True or False, not {has_aux!r}.")
    diagnostics = Diagnostics()

    @functools.wraps(loss_fn, updated=())
    def loss_and_grads(params: Tree, batch: Tree, *consts: Any) -> tuple[Any, Tree]:
        call = prepare(params, batch, consts)
        result = run(call.mesh, "fz.value_and_grad", _backward, *call.arguments, {}, own=call.local_batch)
        loss, aux, grads, stats, call.memory.findings = result
        diagnostics.note(stats, None, measured=False)
        return (loss, aux) if has_aux else loss, grads

    return loss_and_grads


def grad(loss_fn: Callable[..., Any], *, has_aux: bool = False, **options: Any) -> Callable[..., Any]:
    """A function `(params, batch, *consts) -> grads`: `value_and_grad` without the loss, and with its options.

    With `has_aux`, it returns `(grads, aux)`.

    >>> w = fz.shard(torch.zeros(2), fz.P("data"), mesh)
    >>> fz.unshard(fz.grad(lambda w, x: (w - x).square().mean())(w, torch.tensor([[1.0, 2.0], [3.0, 6.0]])))
    tensor([-2., -4.])
    """
    require_callable("fz.grad's loss_fn", loss_fn)
    loss_and_grads = value_and_grad(loss_fn, has_aux=has_aux, **options)

    @functools.wraps(loss_fn, updated=())
    def gradients(params: Tree, batch: Tree, *consts: Any) -> Any:
        value, grads = loss_and_grads(params, batch, *consts)
        return (grads, value[1]) if has_aux else grads

    return gradients


def hvp(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int | None = None,
    microbatch_size: int | None = None,
    precision: str | Precision | None = None,
    frozen: rules.Selector = None,
    seed: int = 0,
    keep_gathered: float = 0,
) -> Callable[..., Tree]:
    """A function `(params, vector, batch, *consts) -> the Hessian times the vector`, sharded like the gradients.

    `vector` is a tree like the gradients, plain or sharded. The options are `zero`'s.

    >>> w = fz.shard(torch.tensor([1.0, 2.0]), fz.P("data"), mesh)
    >>> fz.unshard(fz.hvp(lambda w, x: (w**3 * x).mean())(w, torch.ones(2), torch.ones(4, 2)))
    tensor([3., 6.])
    """
    prepare = preparer(
        "fz.hvp",
        loss_fn,
        frozen,
        microbatches=microbatches,
        microbatch_size=microbatch_size,
        precision=precision,
        seed=seed,
        keep_gathered=keep_gathered,
    )

    @functools.wraps(loss_fn, updated=())
    def product(params: Tree, vector: Tree, batch: Tree, *consts: Any) -> Tree:
        call = prepare(params, batch, consts)
        placed, factor = _near_one(call.placed_like_params(vector, "fz.hvp", "vector"), call.objective)
        _, _, result, _, call.memory.findings = run(
            call.mesh, "fz.hvp", _backward, *call.arguments, placed, own=call.local_batch
        )
        return result if factor == 1 else tree_map(lambda x: x / factor, result)

    return product


def jvp(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int | None = None,
    microbatch_size: int | None = None,
    precision: str | Precision | None = None,
    frozen: rules.Selector = None,
    seed: int = 0,
    keep_gathered: float = 0,
) -> Callable[..., tuple[Tensor, Tensor]]:
    """A function `(params, tangents, batch, *consts) -> (loss, its derivative along the tangents)`.

    It runs in forward mode, so it keeps no activations and makes no gradient. `tangents` is a tree like the
    gradients, plain or sharded. The options are `zero`'s.

    >>> w = fz.shard(torch.tensor([1.0, 2.0]), fz.P("data"), mesh)
    >>> fz.jvp(lambda w, x: (w**2 * x).mean())(w, torch.ones(2), torch.ones(4, 2))
    (tensor(2.5000), tensor(3.))
    """
    prepare = preparer(
        "fz.jvp",
        loss_fn,
        frozen,
        microbatches=microbatches,
        microbatch_size=microbatch_size,
        precision=precision,
        seed=seed,
        keep_gathered=keep_gathered,
    )

    @functools.wraps(loss_fn, updated=())
    def loss_and_slope(params: Tree, tangents: Tree, batch: Tree, *consts: Any) -> tuple[Tensor, Tensor]:
        call = prepare(params, batch, consts)
        placed, factor = _near_one(call.placed_like_params(tangents, "fz.jvp", "tangents"), call.objective)
        loss, slope, call.memory.findings = run(
            call.mesh, "fz.jvp", _forward, *call.arguments, placed, own=call.local_batch
        )
        return loss, slope / factor

    return loss_and_slope


def _backward(
    rank: Rank,
    local_batch: LocalBatch,
    objective: Objective,
    params: Tree,
    consts: tuple[Any, ...],
    vector: dict[int, Sharded],
) -> tuple[Tensor, Tree, Tree, GradStatistics, Findings]:
    flat = trees.flatten(params)
    inputs = StepInputs(rank, objective, flat, local_batch, consts, tangents=vector)
    if vector:
        rank.cleanup.enter_context(plain_attention())
    result = without_overflow(objective.config.precision, lambda loss_scale: checked_gradients(inputs, 0, loss_scale))
    return _scalar(result.loss, flat), result.aux, gradient_tree(rank, flat, result), result.stats, result.findings


def _forward(
    rank: Rank,
    local_batch: LocalBatch,
    objective: Objective,
    params: Tree,
    consts: tuple[Any, ...],
    tangents: dict[int, Sharded],
) -> tuple[Tensor, Tensor, Findings]:
    flat, trainable, seed = trees.flatten(params), objective.trainable, objective.config.seed
    inputs = with_const_shapes(StepInputs(rank, objective, flat, local_batch, consts))
    context = StepContext(inputs.training([])._replace(tangents=tangents), "fz.jvp")
    context.open(f"with seed {seed}, along #{digest(trainable):x}")
    all_gather_weights(context)
    weights = context.weights
    weights.cache.pairs_tangents = True
    along = {position: weights.copies[~position] for position in trainable}
    outputs = []
    with plain_attention(), torch_private.allowing_requires_grad():
        for microbatch in each_microbatch(context, Buffers(rank, weights, weights.buffers), (seed, 0)):
            push_forward = functools.partial(_push_forward, objective.fn, along, microbatch.rows)
            outputs.append(Output(context.forward(push_forward, microbatch), microbatch.rows))
    outputs = in_batch_order(rank.grid, local_batch, context.close(for_sending(rank, outputs)))
    if not outputs:
        return _scalar(0.0, flat), _scalar(0.0, flat), objective.findings

    def rerun() -> Rerun:
        return Rerun(inputs, "a check of fz.jvp", _observe_loss, grad_enabled=True)

    losses = [output._replace(tree=output.tree._replace(aux=None)) for output in outputs]
    findings = check_consts(inputs, objective.findings, has_collectives=context.has_collectives, grad_enabled=True)
    findings = check_results(findings, context, losses, _LOSS, rerun)
    total = join(outputs, _LOSS, {**findings.ways, (_LOSS, "aux"): Way.LIKE_THE_LOSS})
    return _scalar(float(total.value), flat), _scalar(float(total.aux), flat), findings


def _observe_loss(returned: Any, rows: int | None, tracer: Tracer, buffers: Buffers) -> Tree:
    return {_LOSS: kept_copy(Loss(checked_loss(returned, rows).value), rows, tracer)}


def _push_forward(
    loss_fn: Callable[..., Any], tangents: dict[int, Tensor], rows: int | None, params: Tree, batch: Tree, *consts: Any
) -> Loss:
    """A microbatch's loss, with its derivative as the aux."""
    given = trees.flatten((params, *consts))
    seen: list[Any] = []  # what is no tensor of the transform cannot be returned through it

    def value_of(duals: dict[int, Tensor]) -> Tensor:
        # A transform lets a function write only to tensors that were made under it.
        buffers = {p: nn.Buffer(x.clone()) for p, x in enumerate(given.leaves) if isinstance(x, nn.Buffer)}
        own_batch = trees.map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, batch)
        trained = {position: dual.requires_grad_() for position, dual in duals.items()}  # as they are in a step
        own_params, *own_consts = given.replacing(trained | buffers)
        tracer = Tracer()
        loss = checked_loss(tracer.watching(loss_fn)(own_params, own_batch, *own_consts), rows)
        weight = torch.func.debug_unwrap(loss.weight) if isinstance(loss.weight, Tensor) else loss.weight
        seen[:] = loss.is_sum, weight, tracer.terms_of(loss.value) or []
        return loss.value

    if tangents:
        primals = {position: given.leaves[position] for position in tangents}
        try:
            value, slope = _without_graph_if_possible(
                functools.partial(torch.func.jvp, value_of, (primals,), (tangents,))
            )
        except RuntimeError as error:
            error.add_note(
                "If this loss trains, it lacks a forward mode: take fz.vdot of its gradient and the tangents."
            )
            raise
    else:
        value, slope = value_of({}), 0.0
    (value, slope), (is_sum, weight, terms) = kept_copy((value, slope), rows), seen
    return Loss(Sum(value), None, Sum(slope)) if is_sum else Loss(Traced(value, terms), weight, slope)


def _without_graph_if_possible(push: Callable[[], Any]) -> Any:
    """A graph would keep the activations. Only a loss that calls `torch.autograd.grad` itself needs one."""
    try:
        with keeping_rng(running_rank("jvp").device), torch.no_grad():
            return push()
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():
        return push()


def _near_one(vector: dict[int, Sharded], objective: Objective) -> tuple[dict[int, Sharded], float]:
    """For fp16, `vector` times a power of two that suits its narrow range, and that factor."""
    precision = objective.config.precision
    if not vector or precision is None or precision.compute != torch.float16:
        return vector, 1.0
    norm, wanted = global_norm(vector).item(), min(1024, math.sqrt(sum(x.numel() for x in vector.values())) / 4)
    factor = 2.0 ** math.floor(math.log2(wanted / norm)) if 0 < norm < math.inf else 1.0
    return tree_map(lambda x: x.to(at_least_fp32(x.dtype)) * factor, vector), factor


def _scalar(value: float, params: Flat) -> Tensor:
    """As precise as the most precise parameter. Without a floating-point one, nothing is rounded."""
    floats = [x.dtype for x in params.leaves if isinstance(x, Sharded) and x.dtype.is_floating_point]
    return torch.tensor(value, dtype=functools.reduce(torch.promote_types, floats or [torch.float64], torch.float32))
