"""One microbatch's backward pass. It is plain autograd, on leaves that only this step can see."""

import contextlib
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero.comm.primitives import StepBackward
from fzero.errors import UsageError
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import running_rank
from fzero.runtime.signals import interruptible
from fzero.sharding.sharded import describe
from fzero.training.axes import batch_axes, user_axes
from fzero.training.context import StepContext
from fzero.training.grads.axis_types import require_typed
from fzero.training.grads.graph import leaves_behind
from fzero.training.loss import Weight
from fzero.training.params.autocast import autocast
from fzero.training.precision import MixedPrecision, Precision
from fzero.training.stacked.gradients import divert_layers


def first_cotangent(precision: Precision | None, loss_scale: float, microbatches: int) -> float:
    """What backward starts from: 1, unless the loss is scaled.

    The scale is then shared among the microbatches, so that one value suits any mesh. A power of two rounds nothing.
    It is noted on the rank, for a loss that computes its gradient in forward.
    """
    if precision is None or precision.compute != torch.float16:
        return 1.0
    noted = running_rank("backward").call_state(MixedPrecision)
    noted.cotangent = loss_scale / 2 ** max(0, microbatches - 1).bit_length()
    return noted.cotangent


class Backward:
    """Runs the backward pass of each microbatch, and hands the gradients to the step's reducer."""

    def __init__(self, context: StepContext) -> None:
        self._rank, self._context = context.rank, context
        leaves = {position: context.weights.copies[position] for position in context.inputs.objective.trainable}
        self._positions = {id(leaf): position for position, leaf in leaves.items()}
        self.foreign_params: set[str] = set()  # parameters that the loss reached, and that are not the step's
        hook = self._accumulated
        hooks = [torch_private.set_accumulation_hook(leaf, hook) for leaf in leaves.values()]
        self._rank.cleanup.callback(_clear_each, hooks)

    def run(self, loss: Tensor, weight: Weight, rows: int, cotangent: float, reduce_scatter: Container[int]) -> None:
        """Add the gradient of `loss`, times `cotangent * weight / context.unit_weight`, to the step's.

        The leaves at the positions `reduce_scatter` are summed over the ranks as backward finishes each layer.
        """
        rank, context = self._rank, self._context
        known_weight = rows if isinstance(weight, Tensor) else weight  # reading a tensor would stall a GPU
        # A microbatch of weight 0 still owes the other ranks the backward pass of its collectives.
        if not loss.requires_grad or not (known_weight or rank.collectives.axes):
            context.begin_backward(0, 0)
            return
        feeds_others = not rank.collectives.axes.isdisjoint(batch_axes(rank.grid))
        if feeds_others and context.inputs.objective.config.bitwise:
            raise UsageError(
                "bitwise=True cannot keep the same bits for a loss that calls a collective, as SyncBatchNorm does: "
                "which microbatches meet there depends on the mesh. Leave out the collective, or bitwise."
            )
        if feeds_others and not known_weight and not loss.isfinite():
            raise UsageError(
                "A microbatch of weight 0 has a non-finite loss, which would reach the other ranks' gradients through "
                "its collectives. Keep it finite, for example by dividing by weight.clamp(min=1)."
            )
        for axis in user_axes(rank.grid):
            require_typed(loss, axis, context.weights, self._positions, axis in rank.collectives.axes_without_grad)
        graph, foreign_leaves = self._survey(loss)
        self.foreign_params.update(describe(leaf) for leaf in foreign_leaves if isinstance(leaf, torch.nn.Parameter))
        counts = bool(known_weight) or feeds_others
        context.begin_backward(digest((graph, counts, context.is_last_microbatch, context.is_last_round)), known_weight)
        self._announce_uses(graph)

        # The weight multiplies the gradients and not the cotangent, so that one which a custom backward adds, as for a
        # router's penalty, has its true size.
        relative_weight = weight / context.unit_weight
        factor = None
        if isinstance(relative_weight, Tensor):
            factor = relative_weight
        elif feeds_others:  # gradients cross ranks, and must be weighted by then
            cotangent *= relative_weight
        elif relative_weight != 1:
            factor = torch.full((), relative_weight, dtype=torch.float64, device=rank.device)

        with (
            context.reducer.receiving(reduce_scatter, factor, counts),
            self._as_steps_backward(foreign_leaves),
            autocast(),  # for the checkpoints that recompute
        ):
            self._pull(loss, torch.full_like(loss, cotangent, dtype=torch.float64).to(loss.dtype))
        context.reducer.flush()

    def _announce_uses(self, uses: list[int]) -> None:
        if self._context.is_last_round:
            self._context.reducer.expect_last(uses)

    @contextlib.contextmanager
    def _as_steps_backward(self, foreign_leaves: list[Tensor]) -> Iterator[None]:
        """Tell the collectives whose backward pass this is, and leave the `.grad` of the user's tensors as it was."""
        step_backward = self._rank.call_state(StepBackward)
        saved = [foreign.grad for foreign in foreign_leaves]
        step_backward.varying = batch_axes(self._rank.grid)
        try:
            for foreign in foreign_leaves:
                foreign.grad = None
            yield
        finally:
            step_backward.varying = ()
            for foreign, grad in zip(foreign_leaves, saved, strict=True):
                foreign.grad = grad

    def _pull(self, loss: Tensor, cotangent: Tensor) -> None:
        weights = self._context.weights
        if not weights.is_bitwise and (stacks := weights.stacks.reduced_by_layer(weights.copies)):
            divert_layers(loss, stacks, self._context.reducer.reduce_scatter)
        interruptible(loss.backward, cotangent)

    @torch_private.without_function_modes
    def _accumulated(self, leaf: Tensor) -> None:
        """Take a gradient that autograd has put in `.grad`. Those of a gathered layer come through its all-gather."""
        position = self._positions[id(leaf)]
        grad, leaf.grad = leaf.grad, None
        if not self._context.reducer.is_receiving:
            raise UsageError(
                f"The loss_fn called .backward(), which reached {self._context.weights.name(position)}. Return the "
                "loss instead; for a gradient inside it, use torch.func.grad or torch.autograd.grad."
            )
        if grad is not None:
            if not self._context.weights.is_bitwise:  # else no use of a stack could have spared it
                self._context.weights.stacks.note_full_gradient(position)
            self._context.reducer.reduce_scatter({position: grad}, has_all_uses=True)

    def _survey(self, loss: Tensor) -> tuple[list[int], list[Tensor]]:
        """Walk the graph, and list the parameters that its edges reach, and the leaves that are not the step's."""
        reached, foreign_leaves = [], {}
        for leaf in leaves_behind(torch.autograd.graph.get_gradient_edge(loss).node):
            if (position := self._positions.get(id(leaf))) is None:
                foreign_leaves[id(leaf)] = leaf
            else:
                reached.append(position)
        return reached, list(foreign_leaves.values())


def _clear_each(tables: list[dict[Any, Any]]) -> None:
    for table in tables:
        table.clear()
