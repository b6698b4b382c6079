"""Running a function over a batch with sharded parameters, without gradients."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fzero import rules
from fzero import tree as trees
from fzero.errors import UsageError, require_callable
from fzero.runtime.mesh import run
from fzero.runtime.rank import Rank
from fzero.sharding.sharded import distinct, mark_of
from fzero.training.algorithm import all_gather_weights, each_microbatch
from fzero.training.batch.consts import check_consts, with_const_shapes
from fzero.training.batch.randomness import rng_fingerprint
from fzero.training.batch.results import Output, for_sending, in_batch_order, kept_copy
from fzero.training.batch.split import LocalBatch, splitter
from fzero.training.combine.checks import check_results
from fzero.training.combine.findings import Findings, Memory
from fzero.training.combine.join import check_pad_value, join
from fzero.training.combine.rerun import Rerun
from fzero.training.combine.tracing import Tracer
from fzero.training.config import config_from
from fzero.training.context import Objective, StepContext, StepInputs
from fzero.training.module_state.buffers import Buffers
from fzero.training.precision import Precision
from fzero.training.trainer import prepare_consts
from fzero.transforms.arguments import on_their_mesh
from fzero.tree import Tree

_ROOT = "the result"


def evaluate(
    fn: Callable[..., Tree],
    *,
    microbatches: int | None = None,
    microbatch_size: int | None = None,
    precision: str | Precision | None = None,
    frozen: rules.Selector = None,
    seed: int | None = None,
    pad_value: Tree = None,
    keep_gathered: float = 0,
    compile: bool = False,
) -> Callable[..., Tree]:
    """`fn(params, batch, *consts)` under `torch.no_grad`, for sharded `params`, which are gathered on use.

    The batch is cut as in a step, and the result is the whole batch's. Scalars are averaged like a loss, into CPU
    tensors; a `Loss` keeps its summed weight. Tensors, and lists with entries for the rows, are concatenated in batch
    order. Mark anything else with `Sum`, `Mean`, `Max` or `Min`. Changes to buffers are dropped.

    Args:
        seed: of the random numbers inside `fn`. Without one each call draws anew, following `torch.manual_seed`.
        pad_value: fills out rows that differ in length, as generated tokens do: a number, or a prefix of the result,
            such as `{"ids": eos, "mask": False}`.
        keep_gathered: as in `zero`, like the other options. Generation is much faster with room for the whole model.

    >>> w = fz.shard(torch.tensor([1.0, 10.0]), fz.P("data"), mesh)
    >>> fz.evaluate(lambda w, x: {"y": x @ w, "mean": (x @ w).mean()})(w, torch.eye(2))
    {'y': tensor([ 1., 10.]), 'mean': tensor(5.5000)}
    """
    require_callable("evaluate's fn", fn)
    config = config_from(
        microbatches=microbatches,
        microbatch_size=microbatch_size,
        precision=precision,
        seed=0 if seed is None else seed,
        keep_gathered=keep_gathered,
        compile=compile,
    )
    check_pad_value(pad_value)
    rules.rule_from("frozen", frozen)  # nothing trains here, but options can be shared with `zero`
    memory = Memory()

    @functools.wraps(fn, updated=())
    def evaluated(params: Tree, batch: Tree, *consts: Any) -> Tree:
        mesh, placed = on_their_mesh(params, "fz.evaluate")
        if config.precision is not None:
            rules.require_matches("keep_fp32", config.precision.keep_fp32, trees.flatten(placed).names)
        with torch.random.fork_rng([]):
            drawn_seed = _draw_seed() if seed is None else None
        objective = Objective(fn, config, trainable=[], findings=memory.findings)
        arguments = objective, placed, prepare_consts(consts, mesh), pad_value, drawn_seed
        local_batch = splitter(batch, mesh, config)
        result, has_drawn, memory.findings = run(mesh, "fz.evaluate", _evaluate, *arguments, own=local_batch)
        if has_drawn and seed is None:  # as in plain torch, only a function that draws moves the generator on
            _draw_seed()
        return result

    return evaluated


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _evaluate(
    rank: Rank,
    local_batch: LocalBatch,
    objective: Objective,
    params: Tree,
    consts: tuple[Any, ...],
    pad_value: Tree,
    drawn_seed: int | None,
) -> tuple[Tree, bool, Findings]:
    """The result, whether any rank drew random numbers, and the new findings."""
    inputs = with_const_shapes(StepInputs(rank, objective, trees.flatten(params), local_batch, consts))
    context = StepContext(inputs, "fz.evaluate")
    seed = objective.config.seed
    context.open(f"with seed {seed if drawn_seed is None else None}")
    if not context.rows:
        raise UsageError("fz.evaluate got a batch with no rows, so there is no result. Skip empty batches.")
    all_gather_weights(context)
    if drawn_seed is not None:  # launched processes have each drawn their own
        seed = rank.checker.barrier("the seed of fz.evaluate", drawn_seed)[0]

    buffers = Buffers(rank, context.weights, context.weights.buffers)
    outputs, has_drawn = [], False
    with torch.no_grad():
        for microbatch in each_microbatch(context, buffers, (seed, 0)):
            before, tracer = rng_fingerprint(rank.device), Tracer()
            returned = context.forward(tracer.watching(objective.fn), microbatch)
            outputs.append(Output(kept_copy(returned, microbatch.rows, tracer), microbatch.rows))
            del returned, tracer
            has_drawn |= rng_fingerprint(rank.device) != before
    everyone, drew = zip(*context.close((for_sending(rank, outputs), has_drawn)), strict=True)
    outputs = in_batch_order(rank.grid, local_batch, list(everyone))

    def rerun() -> Rerun:
        floats = [p for p, x in distinct(inputs.params).items() if x.dtype.is_floating_point and mark_of(x).trains]
        return Rerun(inputs.training(floats), "a check of fz.evaluate", _observe, grad_enabled=False)

    findings = check_consts(inputs, objective.findings, has_collectives=context.has_collectives, grad_enabled=False)
    findings = check_results(findings, context, outputs, _ROOT, rerun)
    return join(outputs, _ROOT, findings.ways, pad_value), any(drew), findings


def _observe(returned: Any, rows: int | None, tracer: Tracer, buffers: Buffers) -> Tree:
    return {_ROOT: kept_copy(returned, rows, tracer)}
