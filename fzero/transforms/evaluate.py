"""Running a function over a batch with sharded parameters, without gradients."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

from fzero import rules
from fzero import tree as trees
from fzero.errors import UsageError, require_callable, require_int
from fzero.ranks.mesh import run
from fzero.ranks.rank import Rank
from fzero.training.batch import Share, cutter
from fzero.training.buffers import Buffers
from fzero.training.precision import Precision, precision_from
from fzero.training.randomness import keeping_rng
from fzero.training.results import for_sending, in_batch_order, join, output_of
from fzero.training.stages import STAGES
from fzero.training.sweep import Sweep
from fzero.training.trainer import prepare_consts
from fzero.training.tuning import Tuning, tuning_from
from fzero.transforms.arguments import on_their_mesh
from fzero.tree import Tree


def evaluate(
    fn: Callable[..., Tree],
    *,
    microbatches: int = 1,
    precision: str | Precision | None = None,
    frozen: rules.Selector = None,
    seed: int = 0,
    pad_value: float | None = None,
    keep_gathered: float = 0,
    compile: bool = False,
) -> Callable[..., Tree]:
    """`fn(params, batch, *consts)` under `torch.no_grad`, for sharded `params`, which are gathered on use.

    The batch is cut as in a step. In the result, scalars are averaged like a loss, into CPU tensors; a `Loss`
    keeps its summed weight. Tensors and lists of strings are concatenated in batch order. Where their rows
    differ in length, as generated tokens do, `pad_value` fills them out. Changes to buffers are dropped.
    The other options are `zero`'s. Generation is much faster if `keep_gathered` has room for the whole model.

    >>> w = fz.shard(torch.tensor([1.0, 10.0]), fz.P("data"), mesh)
    >>> fz.evaluate(lambda w, x: {"y": x @ w, "mean": (x @ w).mean()})(w, torch.eye(2))
    {'y': tensor([ 1., 10.]), 'mean': tensor(5.5000)}
    """
    require_callable("evaluate's fn", fn)
    require_int("microbatches", microbatches, 1)
    require_int("seed", seed)
    options = seed, pad_value, precision_from(precision), tuning_from(keep_gathered, compile)
    rules.rule_from("frozen", frozen)  # nothing trains here, but options can be shared with `zero`
    if pad_value is not None and not isinstance(pad_value, Real):
        raise UsageError(f"pad_value must be a number, not {pad_value!r}.")

    @functools.wraps(fn, updated=())
    def evaluated(params: Tree, batch: Tree, *consts: Any) -> Tree:
        mesh, placed = on_their_mesh(params, "fz.evaluate")
        arguments = fn, placed, prepare_consts(consts, mesh), *options
        return run(mesh, "fz.evaluate", _evaluate, *arguments, own=cutter(batch, mesh, microbatches))

    return evaluated


def _evaluate(
    rank: Rank,
    share: Share,
    fn: Callable[..., Tree],
    params: Tree,
    consts: tuple[Any, ...],
    seed: int,
    pad_value: float | None,
    precision: Precision | None,
    tuning: Tuning,
) -> Tree:
    flats = trees.flatten(params), trees.flatten(consts)
    sweep = Sweep(rank, "fz.evaluate", *flats, STAGES[3], (), fn, precision, tuning)
    if not sweep.open(share, f"with seed {seed}"):
        raise UsageError("fz.evaluate got a batch with no rows, so there is no result. Skip empty batches.")
    buffers, outputs = Buffers(rank, sweep.weights, sweep.weights.buffers), []
    with keeping_rng(rank.device), torch.no_grad():
        for piece in sweep.pieces(share, (seed, 0)):
            buffers.hand_out()
            outputs.append(output_of(sweep.weights.call(fn, piece.on(rank.device)), piece.rows))
    return join(in_batch_order(rank.grid, sweep.close(for_sending(rank, outputs))), "the result", pad_value)
