"""Exponential moving averages, of the updates and of the parameters."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from fzero import tree as trees
from fzero.errors import UsageError, require_number
from fzero.optim.many import map_many
from fzero.optim.transform import Transform, Trusted, note
from fzero.optim.updates import ages
from fzero.records import known_record
from fzero.tree import Tree, map_leaves, zip_leaves


@known_record
class EmaState(NamedTuple):
    """The state of `ema`: the number of updates so far, and their moving average before debiasing."""

    count: int  # type: ignore[assignment]
    ema: Tree
    starts: Mapping[str, int] | None = None  # see `ages`


class ParamsEmaState(NamedTuple):
    """The state of `params_ema`: the moving average of the weights."""

    params_ema: Tree


def ema(decay: float, debias: bool = True) -> Transform:
    """Replace the updates with their moving average. For an average of the weights, see `params_ema`."""
    require_number("decay", decay, below=1)

    def update(updates: Tree, state: EmaState, params: Tree = None) -> tuple[Tree, Tree]:
        note(ema=decay)
        count = state.count + 1
        mean = map_many(lambda u, m: m.lerp(u, 1 - decay), updates, state.ema)
        smoothed = mean
        if debias:
            smoothed = map_many(lambda m, age: m / (1 - decay**age), mean, numbers=ages(count, state.starts, mean))
        return smoothed, EmaState(count, mean, state.starts)

    return Trusted(lambda params: EmaState(0, map_leaves(torch.zeros_like, params)), update)


def params_ema(decay: float) -> Transform:
    """Keep a moving average of the updated weights, starting from the first ones. Put it last in a chain."""
    require_number("decay", decay, below=1)

    def update(updates: Tree, state: ParamsEmaState, params: Tree) -> tuple[Tree, Tree]:
        note(params_ema=decay)
        means = zip_leaves(lambda u, p, m: m.lerp((p + u).to(m.dtype), 1 - decay), updates, params, state.params_ema)
        return updates, ParamsEmaState(means)

    # The average is at least float32. In 16 bits, so small a step towards the weights would be rounded away.
    return Trusted(
        lambda params: ParamsEmaState(
            map_leaves(lambda p: p.to(torch.promote_types(p.dtype, torch.float32), copy=True), params)
        ),
        update,
    )


def averaged_params(params: Tree, opt_state: Tree) -> Tree:
    """`params` with the averages that `params_ema` keeps in `opt_state`. Frozen leaves and buffers stay as they are.

    >>> optimizer = fz.optim.chain(fz.optim.sgd(1.0), fz.optim.params_ema(0.75))
    >>> trainer = fz.zero(lambda w, x: w.sum(), optimizer, mesh)
    >>> state, _ = trainer.step(trainer.init(torch.zeros(2)), torch.ones(2))
    >>> fz.unshard(fz.optim.averaged_params(state.params, state.opt_state))
    tensor([-0.2500, -0.2500])
    """

    def is_average(node: Tree) -> bool:
        return getattr(node, "_fields", None) == ParamsEmaState._fields

    found = [trees.flatten(node.params_ema) for node in trees.flatten(opt_state, is_average).leaves if is_average(node)]
    means = {path: leaf for flat in found for path, leaf in zip(flat.paths, flat.leaves, strict=True)}
    if not found or len(means) < sum(len(flat.leaves) for flat in found):
        raise UsageError("opt_state must hold one average of each leaf. End the chain with fz.optim.params_ema(decay).")
    flat = trees.flatten(params)
    return flat.replacing({position: means[path] for position, path in enumerate(flat.paths) if path in means})
