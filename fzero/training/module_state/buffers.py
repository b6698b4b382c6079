"""Buffers, such as BatchNorm's statistics: a step gives the loss copies, reads them back, and combines the ranks'."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fzero import rules
from fzero.comm import bucketing
from fzero.errors import UsageError, refuse
from fzero.runtime.rank import Rank
from fzero.sharding.sharded import Mark, mark_of
from fzero.sharding.specs import is_array
from fzero.training.axes import batch_axes
from fzero.training.bitwise.totals import exact_sum
from fzero.training.config import Config
from fzero.training.loss import Weight
from fzero.training.module_state.packs import Pack, own_copies, packs_of
from fzero.training.params.weights import Weights
from fzero.tree import Flat

_WAYS = "sum", "mean", "min", "max"
_BATCH_NORM_BUFFERS = "running_mean", "running_var", "num_batches_tracked"  # known to be means
_LARGE_BYTES = 2**20


def buffer_rules_from(option: Any) -> dict[str, str]:
    """The `buffers` option, checked."""
    if option is None:
        return {}
    if not isinstance(option, Mapping) or not all(
        isinstance(glob, str) and isinstance(way, str) and way in _WAYS for glob, way in option.items()
    ):
        raise UsageError(
            f'buffers must map globs to "sum", "mean", "min" or "max", as {{"*.tokens": "sum"}} does, not {option!r}.'
        )
    return dict(option)


def buffer_ways(params: Flat, buffer_rules: Mapping[str, str]) -> dict[int, str]:
    """How each buffer that a rule names combines over the ranks. The first rule that matches decides."""
    buffers = [p for p, leaf in enumerate(params.leaves) if is_array(leaf) and mark_of(leaf) is Mark.BUFFER]
    ways: dict[int, str] = {}
    unmatched = []
    for glob, way in buffer_rules.items():
        matched = [position for position in buffers if rules.matches(params.names[position], glob)]
        ways = {params.first_places[position]: way for position in matched} | ways
        if not matched:
            unmatched.append(repr(glob))
    refuse(
        "buffers has patterns that match no buffer",
        unmatched,
        f"A pattern must match the whole dotted path of an nn.Buffer: {[params.names[p] for p in buffers[:5]]}.",
    )
    refuse(
        "These buffers cannot combine as buffers= says",
        [
            f"{params.names[p]}: {params.leaves[p].dtype} has no {way}"
            for p, way in ways.items()
            if (params.leaves[p].dtype.is_complex and way in ("min", "max"))
            or (params.leaves[p].dtype == torch.bool and way == "sum")
        ],
        'A flag combines by "max" or "min", and a complex buffer by "sum" or "mean".',
    )
    return ways


class _Run(NamedTuple):
    """What some microbatches, one after another, have made of the step's first buffers."""

    values: Mapping[Pack, Tensor]
    rows: Any = 0  # of the microbatches that counted
    microbatches: Any = 0  # likewise


class Buffers:
    """One rank's buffers during a step. Each microbatch sees what the one before it left.

    With `microbatch_size`, each sees the step's first values, and counts as a rank of its own would.
    They are kept in packs, so the operations on them do not grow with their number.
    """

    def __init__(
        self,
        rank: Rank,
        weights: Weights,
        positions: list[int],
        ways: Mapping[int, str] = {},
        config: Config | None = None,
    ) -> None:
        """Only a step that reads the buffers back gives its `config`."""
        self._rank, self._weights, self._positions = rank, weights, positions
        self._are_apart = config is not None and config.microbatch_size is not None
        self._is_bitwise = config is not None and config.bitwise
        self._runs: list[_Run] = []
        self.unknown = [  # those for which nothing says how they combine
            position
            for position in positions
            if position not in ways and weights.name(position).rpartition(".")[2] not in _BATCH_NORM_BUFFERS
        ]
        unknown = set(self.unknown)
        given = {position: weights.copies[position].detach() for position in positions}
        packs = packs_of(given, {position: (ways.get(position, "mean"), position in unknown) for position in positions})
        self._ways = {pack: ways.get(pack.positions[0], "mean") for pack in packs}
        self._unknown_packs = [pack for pack in packs if pack.positions[0] in unknown]
        self._initial = self._kept = {pack: pack.join([given[p] for p in pack.positions]) for pack in packs}

    def make_fresh_copies(self) -> None:
        """Give the next microbatch its own copy of each buffer."""
        for pack, kept in self._kept.items():
            self._weights.copies.update({p: nn.Buffer(copy) for p, copy in own_copies(pack.views(kept)).items()})

    def read_back(self, weight: Weight, rows: int) -> None:
        """Keep what a microbatch's forward pass wrote to its copies.

        Call it before backward, so that what a recomputation does to them is dropped. A microbatch of weight 0 adds
        nothing to a mean, which it may have made NaN. It still adds to a count.
        """
        if not self._kept:
            return
        new = self._weights.copies
        shapes = {p: shape for pack in self._kept for p, shape in zip(pack.positions, pack.shapes, strict=True)}
        refuse(
            "The loss_fn changed the shape of these buffers",
            [self._weights.name(p) for p in self._positions if getattr(new[p], "shape", None) != shapes[p]],
            "Give each its final shape first, for example by running the module once before fz.functional.",
        )
        counts = weight != 0 if isinstance(weight, Tensor) else torch.full((), weight != 0, device=self._rank.device)
        values = {}
        for pack, old in self._kept.items():
            value = pack.join([new[position].detach().to(old) for position in pack.positions])
            # A large constant, such as a causal mask, must not be kept once for each microbatch.
            if self._are_apart and old.nbytes >= _LARGE_BYTES and not self._rank.is_simulated and value.equal(old):
                values[pack] = old
            else:
                values[pack] = value.where(counts, old) if self._ways[pack] == "mean" else value.clone()
        before = _Run(self._kept) if self._are_apart or not self._runs else self._runs.pop()
        self._runs.append(_Run(values, before.rows + counts * rows, before.microbatches + counts))
        if not self._are_apart:
            self._kept = values

    def changes(self) -> dict[str, dict[str, Tensor]]:
        """For each buffer whose way is not known, its value after the latest call, and what that call added."""
        kept = {p: view for pack in self._unknown_packs for p, view in pack.views(self._kept[pack]).items()}
        changes = {}
        for position in self.unknown:
            new, old = _widened(self._weights.copies[position].detach()), _widened(kept[position])
            changes[self._weights.name(position)] = {"value": new.nan_to_num(0, 0, 0), "change": new - old}
        return changes

    def have_changed(self) -> list[Tensor]:
        """For each buffer whose way is not known, whether this rank has changed it."""
        changed: dict[int, Tensor] = {}
        for pack in self._unknown_packs:
            first = self._initial[pack]
            each = [~run.values[pack].isclose(first, 0, 0, equal_nan=True) for run in self._runs or [_Run(self._kept)]]
            differs = functools.reduce(torch.logical_or, each)
            changed.update(zip(pack.positions, pack.any_in_each(differs), strict=True))
        return [changed[position] for position in self.unknown]

    def combine(self, *, refuses: bool) -> dict[int, Tensor]:
        """This rank's shard of each buffer, combined over the ranks. By default that is a mean, weighted by rows."""
        if not self._initial:
            return {}
        rank, table = self._rank, self._weights.table
        counts = torch.zeros(3, dtype=torch.int64, device=rank.device)
        for run in self._runs:
            counts += torch.stack([run.rows, run.rows * run.microbatches, torch.ones_like(run.rows)])
        parts = self._all_reduce(counts)
        if refuses:
            self._require_equal_integers(parts, counts)
        shards: dict[int, Tensor] = {}
        for pack, old in self._initial.items():
            fulls = pack.views(_combined(self._ways[pack], parts[pack], old, counts[0], counts[2]))
            shards |= own_copies({p: full[table[p].layout.slices(rank.index)] for p, full in fulls.items()})
            del fulls  # before the next pack's temporaries
        return {position: shards[position] for position in self._positions}

    def _parts_of(self, pack: Pack) -> Iterator[Tensor]:
        way, old = self._ways[pack], self._initial[pack]
        yield from (_own_part(way, run.values[pack], old, run.rows) for run in self._runs)
        if not self._runs:
            yield _no_part(way, old)

    def _all_reduce(self, counts: Tensor) -> dict[Pack, Tensor]:
        """Each pack's total over all ranks' runs. This also adds up the ranks' `counts`, in place."""
        rank, axes = self._rank, batch_axes(self._rank.grid)
        sums, extremes, exact = dict[Pack, Tensor](), dict[Pack, Tensor](), dict[Pack, Tensor]()
        for pack, way in self._ways.items():
            is_float = self._initial[pack].is_floating_point() or self._initial[pack].is_complex()
            if way in ("min", "max"):
                extremes[pack] = functools.reduce(torch.maximum, self._parts_of(pack))
            elif self._is_bitwise and is_float:
                exact[pack] = exact_sum(rank, functools.partial(self._parts_of, pack))
            else:
                sums[pack] = functools.reduce(torch.add, self._parts_of(pack))
        summed = {pack.positions[0]: part for pack, part in sums.items()}
        floats = [pack for pack, part in sums.items() if part.is_floating_point()]
        if len(floats) > 1:  # a sum's rounding depends on its place in the collective, so keep the order of the tree
            summed |= {p: view for pack in floats for p, view in pack.views(sums[pack]).items()}
        in_order: dict[int | None, Tensor] = {p: summed[p] for p in self._positions if p in summed}
        bucketing.all_reduce(rank, in_order | {None: counts}, axes)
        bucketing.all_reduce(rank, {pack.positions[0]: part for pack, part in extremes.items()}, axes, "max")
        return sums | extremes | exact

    def _require_equal_integers(self, sums: Mapping[Pack, Tensor], totals: Tensor) -> None:
        """Refuse a mean of integers, unless all runs made the same change, or the same in each microbatch."""
        refused: dict[int, Tensor] = {}
        for pack in self._unknown_packs:
            if not sums[pack].is_floating_point() and self._runs:
                each = []
                for run in self._runs:
                    own = _widened(run.values[pack]) - _widened(self._initial[pack])
                    differs = pack.any_in_each(own * totals[0] != sums[pack])
                    differs_each_time = pack.any_in_each(own * totals[1] != sums[pack] * run.microbatches)
                    each.append((run.rows > 0) & differs & differs_each_time)
                # In the dtype of the read, which would otherwise cast each one.
                refused.update(zip(pack.positions, functools.reduce(torch.logical_or, each).double(), strict=True))
        for position in self.unknown:
            if position in refused:
                name = self._weights.name(position)
                self._rank.check_later(
                    refused[position],
                    f"The ranks changed the buffer {name} by different whole numbers, as they would a count. Say how "
                    f"it combines, with fz.zero(..., buffers={{{name!r}: 'sum'}}), or with 'mean', 'min' or 'max'.",
                    UsageError,
                )


def _widened(buffer: Tensor) -> Tensor:
    """A contiguous copy in float64 or int64."""
    buffer = torch.view_as_real(buffer) if buffer.is_complex() else buffer
    wide = torch.float64 if buffer.is_floating_point() else torch.int64
    return buffer.to(wide, copy=True, memory_format=torch.contiguous_format)


def _order_reversed(x: Tensor) -> Tensor:
    """Turns a minimum into a maximum, and back. Integers are inverted, since negating the smallest overflows."""
    return -x if x.is_floating_point() else ~x


def _own_part(way: str, new: Tensor, old: Tensor, rows: Tensor) -> Tensor:
    """What one run sends. Parts are added up, or for "min" and "max" the largest is taken."""
    new, old = _widened(new), _widened(old)
    if way in ("min", "max"):
        return new if way == "max" else _order_reversed(new)
    if way == "sum":
        return (new - old).where(new != old, 0)
    return (new * rows).where(rows > 0, 0) if new.is_floating_point() else (new - old) * rows


def _no_part(way: str, old: Tensor) -> Tensor:
    """What a rank sends that has run no microbatch."""
    like = _widened(old)
    lowest = -torch.inf if like.is_floating_point() else torch.iinfo(like.dtype).min
    return like.fill_(lowest if way in ("min", "max") else 0)


def _combined(way: str, total: Tensor, old: Tensor, rows: Tensor, runs: Tensor) -> Tensor:
    """A buffer's new value, from the `total` of the parts of so many `runs`."""
    before = _widened(old)
    if way in ("min", "max"):
        after = (total if way == "max" else _order_reversed(total)).where(runs > 0, before)
    elif way == "sum":
        after = before + total
    elif not total.is_floating_point():
        after = before + (total + rows // 2) // rows.clamp(min=1)
    else:
        # A buffer that no rank changed must not drift by the rounding of its mean.
        mean = total / rows
        rounding = before.abs().nan_to_num(posinf=0) * (runs + 1) * 2.0**-52
        after = torch.where((rows == 0) | ((mean - before).abs() <= rounding), before, mean)
    return (torch.view_as_complex(after) if old.is_complex() else after).to(old.dtype)
