"""Going back through clipping and an elementwise optimizer's update, on each rank's shards."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.optim.schedules import shifting_rates
from fzero.optim.torch_optim.adapter import FromTorch
from fzero.optim.torch_optim.reach import Reach
from fzero.optim.transform import Composite, Fused, PerLeaf, Transform, noting
from fzero.runtime.rank import Rank
from fzero.sharding.sharded import Sharded, layout_of_leaf, private_copy, shard_of, with_shard_at
from fzero.training.algorithm import CLIP_EPSILON, clip_factor
from fzero.training.state import State
from fzero.training.update.sharded_update import sharded_optimizer
from fzero.training.update.updater import Updater
from fzero.transforms.through.tape import Tape
from fzero.tree import Path


class UpdateBack(NamedTuple):
    """The cotangents of what went into an update."""

    params: dict[int, Tensor]  # this rank's shards, by position
    grads: dict[int, Sharded]  # of the gradient before clipping
    slope: float  # the inner product of those with that gradient
    opt_state: dict[Path, Sharded]
    rate: float | None


class _OptimizerRun(NamedTuple):
    """What one run of the optimizer gave."""

    shards: list[Tensor]  # those that have cotangents: the updates, and then leaves of the new state
    scalars: list[Any]  # the rest of the new state
    rates: int  # how many different ones it used


def _parts(optimizer: Transform) -> Iterator[Transform]:
    if isinstance(optimizer, Composite):
        for part in optimizer.parts:
            yield from _parts(part)
    else:
        yield optimizer


def parts_that_need_full_leaves(optimizer: Transform) -> list[str]:
    """The names of the optimizer's parts that are not elementwise."""
    names = []
    for part in _parts(optimizer):
        if isinstance(part, FromTorch) and part.optimizer.reach > Reach.ELEMENT:
            names.append(f"the optimizer {part.optimizer.builder.name}")
        elif not isinstance(part, FromTorch) and not part.elementwise:
            is_per_leaf = isinstance(part, PerLeaf)
            names.append("muon, lamb, adafactor or per_leaf" if is_per_leaf else "a Transform without elementwise=True")
    return list(dict.fromkeys(names))


def update_backward(
    rank: Rank,
    updater: Updater,
    state: State,
    grads: Mapping[int, Sharded],
    norm: float,
    new_params: Mapping[int, Sharded],
    new_opt_state: Mapping[Path, Sharded],
) -> UpdateBack:
    """The cotangents of an update of `state` with `grads` of this `norm`, from those of its `new_*` results."""
    params, opt_state = trees.flatten(state.params), trees.flatten(state.opt_state)
    factor = clip_factor(updater.config.clip_norm, norm)

    def on_device(leaf: Sharded, shard: Tensor) -> Sharded:
        return with_shard_at(rank, leaf, private_copy(shard), None)

    clipped = {position: on_device(grad, shard_of(grad) * factor) for position, grad in grads.items()}
    weights = {position: on_device(params.leaves[position], shard_of(params.leaves[position])) for position in grads}
    moments = {p: on_device(x, shard_of(x)) for p, x in enumerate(opt_state.leaves) if isinstance(x, Sharded)}
    floats = {position: leaf for position, leaf in moments.items() if leaf.dtype.is_floating_point}
    config = updater.config._replace(bitwise=False)
    optimizer = sharded_optimizer(updater.optimizer, rank, config, None, (config.seed, state.step))

    def run(shift: float) -> _OptimizerRun:
        own_state = opt_state.rebuild(moments.get(p, leaf) for p, leaf in enumerate(opt_state.leaves))
        with torch.no_grad(), noting() as used, shifting_rates(shift):
            updates, new_state = map(
                trees.flatten, optimizer.update(params.only(clipped), own_state, params.only(weights))
            )
        update_at, state_at = (dict(zip(flat.paths, flat.leaves, strict=True)) for flat in (updates, new_state))
        made = [*(update_at[params.paths[p]] for p in grads), *(state_at[path] for path in new_opt_state)]
        scalars = [shard_of(x) if isinstance(x, Sharded) else x for x in new_state.leaves if not getattr(x, "ndim", 0)]
        return _OptimizerRun(list(map(shard_of, made)), scalars, sum(name == "lr" for name, _ in used))

    with Tape(map(shard_of, [*clipped.values(), *weights.values(), *floats.values()])) as tape:
        made = run(0.0)
    results = [*(new_params[position] for position in grads), *new_opt_state.values()]
    cotangents = [shard_of(leaf).to(shard.dtype) for leaf, shard in zip(results, made.shards, strict=True)]
    found = iter(tape.vjp(made.shards, cotangents))
    del tape
    of_clipped, of_weights, of_moments = ({p: next(found) for p in leaves} for leaves in (clipped, weights, floats))

    # Most steps are linear in their rate, so a difference is the exact derivative. A second one shows if this is.
    shifts = () if made.rates != 1 else (1.0,) if isinstance(updater.optimizer, Fused) else (1.0, 2.0)
    shifted = list(map(run, shifts))
    sums = [_inner_product(rank, grads.values(), map(shard_of, grads.values()), of_clipped.values())]
    sums += [_inner_product(rank, results, cotangents, map(torch.sub, x.shards, made.shards)) for x in shifted[:1]]
    if len(shifted) == 2:
        sums.append(_count_of_curves(rank, made, *shifted))
        if any(isinstance(part, FromTorch) for part in _parts(updater.optimizer)):
            # A number in its state, such as ASGD's, may carry the rate into later steps, where nothing follows it.
            sums += [
                torch.as_tensor(x != y).to(sums[0]) for x, y in zip(made.scalars, shifted[0].scalars, strict=False)
            ]
    with rank.checker.committed():
        totals = rank.transport.all_reduce(torch.stack(sums), rank.grid.names).wait()
    along, *by_rate = rank.read(totals)
    rate = by_rate[0] if by_rate and not any(by_rate[1:]) else None

    # The factor falls as the norm rises, which takes some of the cotangent's part along the gradient away.
    shrink = factor * along / ((norm + CLIP_EPSILON) * norm) if factor < 1 and norm > 0 else 0.0
    of_grads = {
        p: with_shard_at(rank, x, (of_clipped[p] * factor).sub_(shard_of(x), alpha=shrink).contiguous(), None)
        for p, x in grads.items()
    }
    return UpdateBack(
        {position: shard_of(new_params[position]) + grad for position, grad in of_weights.items()},
        of_grads,
        factor * along - shrink * norm * norm,
        {opt_state.paths[position]: on_device(floats[position], grad) for position, grad in of_moments.items()},
        rate,
    )


def _inner_product(rank: Rank, leaves: Iterable[Sharded], a: Iterable[Tensor], b: Iterable[Tensor]) -> Tensor:
    """This rank's part of the inner product of two lists of shards, which are split as `leaves` are."""
    total = torch.zeros((), dtype=torch.float64, device=rank.device)
    for leaf, x, y in zip(leaves, a, b, strict=True):
        if rank.along(rank.grid.others(layout_of_leaf(leaf).axes)) == 0:  # copies count once
            total += (x * y).sum(dtype=torch.float64)
    return total


def _count_of_curves(rank: Rank, first: _OptimizerRun, second: _OptimizerRun, third: _OptimizerRun) -> Tensor:
    """How many results of three runs, at evenly spaced rates, do not lie on a line."""
    count = torch.zeros((), dtype=torch.float64, device=rank.device)
    for x, y, z in zip(first.shards, second.shards, third.shards, strict=True):
        if x.numel():
            rounding = 64 * torch.finfo(x.dtype).eps * (1 + z.abs().max())
            count += (x - 2 * y + z).abs().max() > rounding
    return count
