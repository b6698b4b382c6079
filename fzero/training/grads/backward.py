"""One microbatch's backward pass. It is plain autograd, on leaves that only this step can see."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fzero import torch_private
from fzero.comm.primitives import StepBackward
from fzero.errors import UsageError
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.signals import interruptible
from fzero.sharding.sharded import describe
from fzero.training.axes import batch_axes, user_axes
from fzero.training.context import StepContext
from fzero.training.grads.axis_types import require_typed
from fzero.training.loss import Weight
from fzero.training.params.autocast import autocast
from fzero.training.precision import Precision

OnGradients = Callable[[Mapping[int, Tensor], Tensor | None], None]


def first_cotangent(precision: Precision | None, loss_scale: float, microbatches: int) -> float:
    """What backward starts from: 1, unless the loss is scaled.

    The scale is then shared among the microbatches, so that one value suits any mesh. A power of two rounds nothing.
    """
    if precision is None or precision.compute != torch.float16:
        return 1.0
    return loss_scale / 2 ** max(0, microbatches - 1).bit_length()


class Backward:
    def __init__(self, context: StepContext) -> None:
        self._rank, self._context = context.rank, context
        self._positions = {}
        self.foreign_params: set[str] = set()  # parameters that the loss reached, and that are not the step's
        for position in context.inputs.objective.trainable:
            leaf = context.weights.copies[position]
            self._positions[id(leaf)] = position
            hook = leaf.register_post_accumulate_grad_hook(functools.partial(self._accumulated, position))
            self._rank.cleanup.callback(hook.remove)

    def run(self, loss: Tensor, weight: Weight, rows: int, cotangent: float, on_gradients: OnGradients) -> None:
        """Differentiate `loss`, and call `on_gradients(grads, factor)` for each layer as backward finishes it.

        `grads * factor` is the gradient times `cotangent * weight / context.unit_weight`. A factor of None means 1.

        The weight multiplies the gradients and not the cotangent, so that one which a custom backward adds, as for a
        router's penalty, has its true size.
        """
        rank, context = self._rank, self._context
        axes, known_weight = batch_axes(rank.grid), rows if isinstance(weight, Tensor) else weight
        # A microbatch of weight 0 still owes the other ranks the backward pass of its collectives.
        feeds_others = not rank.collectives.axes.isdisjoint(axes)
        if not loss.requires_grad or not (known_weight or rank.collectives.axes):
            context.begin_backward(0, 0)
            return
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
        context.begin_backward(digest((graph, counts, context.is_last_microbatch)), known_weight)
        share = weight / context.unit_weight
        factor = share if isinstance(share, Tensor) else None
        if not isinstance(share, Tensor) and feeds_others:  # gradients cross ranks, and must be weighted by then
            cotangent *= share
        elif not isinstance(share, Tensor) and share != 1:
            factor = torch.full((), share, dtype=torch.float64, device=rank.device)

        saved = [foreign.grad for foreign in foreign_leaves]
        context.weights.collect = lambda grads: on_gradients(grads, factor) if counts else None
        rank.call_state(StepBackward).varying = axes
        try:
            for foreign in foreign_leaves:
                foreign.grad = None
            with autocast():  # for the checkpoints that recompute
                self._pull(loss, torch.full_like(loss, cotangent, dtype=torch.float64).to(loss.dtype))
        finally:
            context.weights.collect = None
            rank.call_state(StepBackward).varying = ()
            for foreign, grad in zip(foreign_leaves, saved, strict=True):
                foreign.grad = grad
        context.gradients.flush()

    def _pull(self, loss: Tensor, cotangent: Tensor) -> None:
        interruptible(loss.backward, cotangent)

    @torch_private.without_function_modes
    def _accumulated(self, position: int, leaf: Tensor) -> None:
        grad, leaf.grad = leaf.grad, None
        collect = self._context.weights.collect
        if collect is None:
            raise UsageError(
                f"The loss_fn called .backward(), which reached {self._context.weights.name(position)}. Return the "
                "loss instead; for a gradient inside it, use torch.func.grad or torch.autograd.grad."
            )
        if grad is not None:
            collect({position: grad})

    def _survey(self, loss: Tensor) -> tuple[list[int], list[Tensor]]:
        """The parameters that the graph reaches, in order, and the other leaves, whose `.grad` is not ours."""
        reached, foreign_leaves = [], []
        waiting, seen = [torch.autograd.graph.get_gradient_edge(loss).node], set()
        while waiting:
            node = waiting.pop()
            leaf = getattr(node, "variable", None) if not node.next_functions else None
            if leaf is not None and id(leaf) in self._positions:
                reached.append(self._positions[id(leaf)])
            if node not in seen:
                seen.add(node)
                waiting.extend(following for following, _ in node.next_functions if following is not None)
                if isinstance(leaf, Tensor) and id(leaf) not in self._positions:
                    foreign_leaves.append(leaf)
        return reached, foreign_leaves
