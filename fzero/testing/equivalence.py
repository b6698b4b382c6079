"""Comparing sharded training of a user's own loss with unsharded training."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero import rules
from fzero import tree as trees
from fzero.comm.placement import shard, unshard
from fzero.errors import Error, UsageError, refuse, require_int, require_number
from fzero.optim import Transform, sgd
from fzero.runtime.launch.env import read_launch
from fzero.runtime.mesh import Mesh, run
from fzero.sharding.local import without_local
from fzero.sharding.sharded import distinct
from fzero.sharding.specs import partition
from fzero.tables import Table
from fzero.testing.unsharded import Problem, Reference, loss_and_gradients, updated
from fzero.training.batch.split import splitter
from fzero.training.combine.findings import Findings
from fzero.training.combine.reductions import as_tensor, is_numeric
from fzero.training.config import config_from
from fzero.training.module_state.buffers import buffer_rules_from, buffer_ways
from fzero.training.params.placing import trainable_positions
from fzero.training.precision import cast_positions, precision_from
from fzero.training.quantize import Quantize
from fzero.training.trainer import zero
from fzero.tree import Flat, Tree

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_FRACTION_OF_LARGEST = 0.1  # a gradient that cancels to zero still has the rounding of its terms
_UPDATE_TOLERANCE = 0.05  # an optimizer may work in bf16 whatever the weights, as Muon does
_ROWS_SHOWN = 6  # for each stage and number of ranks

_DEPENDS_ON_THE_SPLIT = (
    "The loss and the gradients do equal the weighted mean over the microbatches, so the result depends on how the "
    "batch is cut.\nReturn a sum or a count as fz.Sum(value), and a mean over tokens as fz.Loss(mean, weight=tokens) "
    "or fz.Mean(mean, weight=tokens). Name a buffer that counts in buffers=. Where rows are meant to interact within "
    "a microbatch, as in BatchNorm, pass by_piece=True."
)


class NotEquivalentError(Error, AssertionError):
    """Sharded training differs from unsharded training."""


def assert_equivalent(
    loss_fn: Callable[..., Any],
    params: Tree,
    batch: Tree,
    *,
    ranks: int | Iterable[int] = (1, 2, 3),
    stages: int | Iterable[int] = (0, 1, 2, 3),
    consts: tuple[Any, ...] = (),
    optimizer: Transform | None = None,
    by_piece: bool = False,
    tolerance: float | None = None,
    **zero_options: Any,
) -> None:
    """Raise unless `fz.zero` gives the loss, gradients, buffers and aux that plain PyTorch gives for the whole batch.

    The error lists the leaves that differ, with the stage, the number of ranks and the size of the difference.
    The ranks are local workers on the CPU, so use a small model.

    Args:
        consts: passed to the loss_fn after the batch.
        optimizer: also compare its first update with the one that it makes on full tensors, to 5%.
        by_piece: compare with the weighted mean over the microbatches instead, as dropout and BatchNorm need. The
            aux is then not compared, and nor is it for several `fz.microbatches`.
        tolerance: on each element, relative to its leaf's largest plus a tenth of the largest in any leaf.
            The coarsest dtype sets the default: 1e-9 for float64, 1e-4 for float32, 1e-2 for fp16 and 6e-2 for bf16.

    >>> fz.testing.assert_equivalent(lambda w, x: (x @ w).square().mean(), torch.ones(3), torch.rand(5, 3), ranks=2)
    """
    counts, stages = _numbers("ranks", ranks, 1), _numbers("stages", stages, 0)
    known = inspect.signature(zero).parameters.keys() - {"mesh", "stage"}
    refuse(
        "assert_equivalent does not take", sorted(zero_options.keys() - known), "Use ranks=, stages= or zero's options."
    )
    if zero_options.get("quantize") not in (None, Quantize()) and tolerance is None:
        raise UsageError("quantize gives an approximate result. Say how near it must be, with tolerance=.")
    if not isinstance(consts, tuple):
        raise UsageError(f"consts must be a tuple of the arguments after the batch, not a {type(consts).__name__}.")
    if read_launch(os.environ) is not None:
        raise UsageError("assert_equivalent starts its own ranks. Run it without a launcher or a process group.")
    given = trees.flatten(without_local(consts))
    rows = []
    split_explains = not by_piece  # whether splitting the batch explains every difference so far
    with _mesh_of(1, zero_options) as single_rank:
        zero(loss_fn, optimizer or sgd(), single_rank, stage=max(stages), **zero_options)  # which checks the options
        problem = _problem(loss_fn, unshard(params), given, zero_options)
        comparison = _TrainingComparison(single_rank, problem, without_local(batch), optimizer, tolerance, zero_options)
        unsplit = None if by_piece else _require_usable(comparison.reference(single_rank, whole=True), by_piece)
        for count in counts:
            with _mesh_of(count, zero_options) as mesh:
                reference = unsplit or _require_usable(comparison.reference(mesh), by_piece)
                placed = _moved(given, problem, mesh)
                for stage in stages:
                    result = comparison.train(mesh, stage, placed)
                    found = _abridged(comparison.differences(result, reference))
                    rows += [(f"stage {stage}, {count} rank{'s' * (count > 1)}", *row) for row in found]
                    if found and split_explains:
                        split_explains = not comparison.differences(result, comparison.reference(mesh))
    if rows:
        title = f"Sharded training differs from unsharded training, by more than a relative {comparison.tolerance:g}:"
        header = "where", "what", "differs by", "largest value", "ratio of norms"
        raise NotEquivalentError(Table(title, header, rows, "<<>>>", _DEPENDS_ON_THE_SPLIT * split_explains).text())


def _mesh_of(ranks: int, options: Mapping[str, Any]) -> Mesh:
    """A CPU mesh of this many ranks. For hpZ it stands for two hosts, if the ranks can be halved."""
    if not options.get("hpz"):
        return Mesh(data=ranks, device="cpu")
    hosts = 2 if ranks % 2 == 0 else 1
    return Mesh(replica=hosts, data=ranks // hosts, device="cpu")


def _moved(consts: Flat, problem: Problem, mesh: Mesh) -> tuple[Any, ...]:
    """The consts, with those that came sharded now sharded on `mesh`."""
    plain = trees.flatten(problem.arguments[1:]).leaves
    moving = {position: plain[position] for position in distinct(consts)}
    return consts.replacing(shard(moving, partition(moving, mesh), mesh))


def _abridged(rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    hidden = len(rows) - _ROWS_SHOWN
    return [*rows[:_ROWS_SHOWN], (f"and {hidden} more", "", "", "")] if hidden > 0 else rows


def _numbers(name: str, given: Any, least: int) -> list[int]:
    numbers = [require_int(f"Each of {name}", n, least) for n in (given if isinstance(given, Iterable) else [given])]
    if not numbers:
        raise UsageError(f"{name} is empty, so nothing would be checked.")
    return numbers


def _problem(loss_fn: Any, params: Tree, consts: Flat, options: Mapping[str, Any]) -> Problem:
    flat = trees.flatten(params)
    precision = precision_from(options.get("precision"))
    casts = {}
    if precision is not None:
        arrays = [position for position in flat.first_places if isinstance(flat.leaves[position], Tensor)]
        cast_consts = cast_positions(precision, consts, among=distinct(consts), skip=1)
        positions = [*cast_positions(precision, flat, among=arrays)]
        positions += [len(flat.leaves) + position for position in cast_consts]
        casts = dict.fromkeys(positions, precision.compute)
    trainable = trainable_positions(flat, rules.rule_from("frozen", options.get("frozen")))
    ways = buffer_ways(flat, buffer_rules_from(options.get("buffers")))
    arguments = params, *unshard(consts.rebuild(consts.leaves))
    return Problem(loss_fn, arguments, trainable, casts, options.get("seed", 0), ways)


def _require_usable(reference: Reference, by_piece: bool) -> Reference:
    """Refuse a reference against which the check could not fail, or could not pass."""
    if reference.is_random and not by_piece:
        raise UsageError(
            "The loss_fn draws random numbers, which differ for each microbatch. "
            "Turn dropout off, as with apply.eval(), or pass by_piece=True."
        )
    if not math.isfinite(reference.loss) or not all(grad.isfinite().all() for grad in reference.grads.values()):
        raise UsageError("The unsharded loss or gradient is not finite, so there is nothing to compare with.")
    if not any(grad.any() for grad in reference.grads.values()):
        raise UsageError("The unsharded gradient is all zero, which would hide any error. Use other params or data.")
    return reference


class Result(NamedTuple):
    """What one sharded step gave, as full tensors by position."""

    loss: float
    grads: dict[int, Tensor]
    params: dict[int, Tensor]  # after an update, if there is an optimizer
    buffers: dict[int, Tensor]
    aux: Tree


class _TrainingComparison:
    """Runs one problem sharded and unsharded, and lists where the results differ."""

    def __init__(
        self,
        single_rank: Mesh,
        problem: Problem,
        batch: Tree,
        optimizer: Transform | None,
        tolerance: float | None,
        options: Mapping[str, Any],
    ) -> None:
        self._single_rank, self._batch = single_rank, batch
        self._problem, self._optimizer, self._options = problem, optimizer, options
        self._params = trees.flatten(problem.arguments[0])
        dtypes = [*problem.casts.values(), *(self._params.leaves[position].dtype for position in problem.trainable)]
        default = max((_TOLERANCES.get(dtype, 1.0) for dtype in dtypes), default=0.0)
        self.tolerance = default if tolerance is None else require_number("tolerance", tolerance)

    def reference(self, mesh: Mesh, *, whole: bool = False) -> Reference:
        """The unsharded result, on the microbatches into which `mesh` would split the batch, or on the `whole`."""
        cutting = {name: self._options.get(name) for name in ("microbatches", "microbatch_size") if not whole}
        parts = list(map(splitter(self._batch, mesh, config_from(**cutting)), range(mesh.size)))
        local_batches = [part.microbatches for part in parts]
        if parts[0].in_turn:  # each microbatch counts as a rank
            local_batches = [[microbatch] for microbatch in parts[0].in_order(local_batches)]
        return run(self._single_rank, "the unsharded reference", loss_and_gradients, self._problem, local_batches)

    def train(self, mesh: Mesh, stage: int, consts: tuple[Any, ...]) -> Result:
        trainer = zero(self._problem.loss_fn, self._optimizer or sgd(), mesh, stage=stage, **self._options)
        trainer._findings = Findings(refuses=False)
        state = trainer.init(self._problem.arguments[0])
        while True:  # until fp16 has found its loss scale
            next_state, metrics, grads = trainer.gradients(state, self._batch, *consts)
            if not metrics.skipped or next_state.loss_scale == state.loss_scale:
                break
            state = next_state
        buffers = dict(enumerate(trees.flatten(unshard(next_state.params)).leaves))
        params = self._trained(trainer.apply_gradients(state, grads)[0].params) if self._optimizer else {}
        return Result(metrics.loss, self._trained(grads), params, buffers, metrics.aux)

    def differences(self, result: Result, reference: Reference) -> list[tuple[str, ...]]:
        """A row of the error's table for each value in which `result` differs from `reference`."""
        loss, grads, params, buffers, aux = result
        names = self._params.names
        losses = [{0: torch.tensor(value, dtype=torch.float64)} for value in (loss, reference.loss)]
        # A loss may cancel to zero, as PPO's does at first, and still have the rounding of its terms.
        rows = _rows(lambda p: "the loss", losses[0], losses[1], self.tolerance, {0: self.tolerance})
        rows += _rows(lambda p: f"the gradient of {names[p]}", grads, reference.grads, self.tolerance)
        for position, expected in reference.buffers.items():
            rows += _value_rows(f"the buffer {names[position]}", buffers[position], expected, self.tolerance)
        for expected in reference.aux:
            rows += _aux_rows(aux, expected, self.tolerance)
        if self._optimizer is not None:  # from the same gradients, since Adam would magnify their rounding
            before = {p: self._params.leaves[p].detach().to(grad.dtype) for p, grad in grads.items()}
            only = self._params.only
            after = self._trained(updated(self._optimizer, only(before), only(grads), self._options.get("clip_norm")))
            ours, theirs = ({p: x[p].double() - before[p].double() for p in before} for x in (params, after))
            rounding = {p: 2 * torch.finfo(x.dtype).eps * x.abs().max().item() for p, x in after.items() if x.numel()}
            rows += _rows(lambda p: f"the update of {names[p]}", ours, theirs, _UPDATE_TOLERANCE, rounding)
        return rows

    def _trained(self, tree: Tree) -> dict[int, Tensor]:
        """The trainable leaves of a tree like the params, as full tensors by position."""
        flat = trees.flatten(unshard(tree))
        by_path = dict(zip(flat.paths, flat.leaves, strict=True))
        return {position: by_path[self._params.paths[position]] for position in self._problem.trainable}


def _aux_rows(actual: Tree, expected: Tree, tolerance: float) -> list[tuple[str, ...]]:
    ours, theirs = (trees.flatten({"aux": tree}) for tree in (actual, expected))
    if differences := trees.differences(theirs.paths, ours.paths):
        return [(line, "", "", "") for line in differences]
    by_name = dict(zip(ours.names, ours.leaves, strict=True))
    return [
        row
        for name, leaf in zip(theirs.names, theirs.leaves, strict=True)
        for row in _value_rows(name, by_name[name], leaf, tolerance)
    ]


def _value_rows(name: str, actual: Any, expected: Any, tolerance: float) -> list[tuple[str, ...]]:
    """A row, if a buffer or a leaf of the aux differs. Infinities and NaNs equal themselves here."""
    if not (is_numeric(actual) and is_numeric(expected)):
        return [] if np.array_equal(actual, expected) else [(name, "", "", "")]
    ours, theirs = (torch.view_as_real(as_tensor(x).to(torch.complex128)) for x in (actual, expected))
    if ours.shape != theirs.shape:
        return [(f"{name}, of shape {tuple(ours.shape[:-1])} and not {tuple(theirs.shape[:-1])}", "", "", "")]
    is_alike = ~theirs.isfinite() & ours.isclose(theirs, equal_nan=True)
    ours, theirs = ours.where(~is_alike, 0), theirs.where(~is_alike, 0)
    return _rows(lambda _: name, {0: ours}, {0: theirs}, tolerance, {0: tolerance})


def _rows(
    name: Callable[[int], str],
    actual: Mapping[int, Tensor],
    expected: Mapping[int, Tensor],
    tolerance: float,
    slack: Mapping[int, float] = {},
) -> list[tuple[str, ...]]:
    """A row for each leaf that differs by more than the relative `tolerance` and absolute `slack`, the worst first."""
    sizes = {position: leaf.abs().max().item() for position, leaf in expected.items() if leaf.numel()}
    errors = {p: (actual[p].double() - expected[p]).abs().nan_to_num(math.inf).max().item() for p in sizes}
    floor = _FRACTION_OF_LARGEST * max(sizes.values(), default=0.0)
    wrong = [p for p in sizes if not errors[p] <= tolerance * (sizes[p] + floor) + slack.get(p, 0)]
    return [
        (name(p), f"{errors[p]:.3g}", f"{sizes[p]:.3g}", f"{actual[p].double().norm() / expected[p].norm():.4g}")
        for p in sorted(wrong, key=lambda position: -errors[position])
    ]
