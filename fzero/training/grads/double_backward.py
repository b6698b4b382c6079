"""A Hessian-vector product, as a backward pass through a recorded backward pass.

Torch checks double backward for all its operators. Its forward-mode formulas are fewer, and not all of them can be
differentiated again. Three things keep the memory at stage 3's:

- Both graphs save placeholders, and never a gathered weight.
- Each gradient is dropped as it is made. Only its place in the graph is kept, and the vector starts from there.
- The second pass reaches each weight twice: through the recorded pass, and much later through the forward one.
  Autograd would hold the first part, whole, until the second comes, so it is taken out and reduced at once.
"""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from fzero import torch_private
from fzero.comm.primitives import StepBackward
from fzero.errors import UsageError
from fzero.runtime.signals import interruptible
from fzero.training.grads.backward import Backward
from fzero.training.grads.graph import nodes_since
from fzero.training.params.placeholder import Placeholder

Grads = tuple[Tensor | None, ...]


class BackwardTwice(Backward):
    def _pull(self, loss: Tensor, cotangent: Tensor) -> None:
        weights, first_node = self._context.weights, torch_private.next_node_number()
        edges = self._record(loss, cotangent)
        self._divert(nodes_since(first_node, [edge.node for edge in edges.values()]), first_node)
        weights.cache.pairs_tangents = True
        if edges:
            interruptible(torch.autograd.backward, list(edges.values()), [weights.copies[~p] for p in edges])
        weights.cache.pairs_tangents = False

    def _announce_uses(self, uses: list[int]) -> None:
        """Say nothing: each weight's gradient comes in more parts than the graph shows."""

    def _record(self, loss: Tensor, cotangent: Tensor) -> dict[int, GradientEdge]:
        """Where in the graph each leaf's gradient is made. A constant has no place."""
        edges = {}

        def keep_edge(position: int, grad: Tensor | None) -> Tensor | None:
            if grad is not None and grad.requires_grad:
                edges[position] = get_gradient_edge(grad.to_dense())
            return emptied(grad)

        leaves = {position: self._context.weights.copies[position] for position in self._context.inputs.tangents}
        hooks = [leaf.register_hook(functools.partial(keep_edge, position)) for position, leaf in leaves.items()]
        custom = [node for node in nodes_since(0, [loss.grad_fn]) if isinstance(node, FunctionCtx)]
        hooks += [node.register_hook(functools.partial(_require_recorded, node.name())) for node in custom]
        cotangent.requires_grad_()  # every gradient then has a graph, unless something has failed to record it
        self._rank.call_state(StepBackward).is_recorded = True
        try:
            record = functools.partial(torch.autograd.grad, create_graph=True, allow_unused=True)
            interruptible(record, loss, list(leaves.values()), cotangent)
        finally:
            self._rank.call_state(StepBackward).is_recorded = False
            for hook in hooks:
                hook.remove()
        return edges

    def _divert(self, recorded: Iterable[Node], first_node: int) -> None:
        for node in recorded:
            exits = {
                slot: GradientEdge(following, number)
                for slot, (following, number) in enumerate(node.next_functions)
                if following is not None and self._is_a_weight(following, first_node)
            }
            if exits:
                node.register_hook(functools.partial(_send_ahead, exits))

    def _is_a_weight(self, node: Node | None, first_node: int) -> bool:
        """Whether `node` stands for a leaf that trains, or for a view or a cast of one that forward made."""
        while node is not None and len(node.next_functions) == 1:
            if torch_private.node_number(node) >= first_node or not torch_private.is_stateless(node):
                return False
            node = node.next_functions[0][0]
        return id(getattr(node, "variable", None)) in self._positions

    def _accumulated(self, leaf: Tensor) -> None:
        if isinstance(leaf.grad, Placeholder):  # the vector itself has come through
            leaf.grad = leaf.grad.clone()
        super()._accumulated(leaf)


def _require_recorded(name: str, results: Grads, cotangents: Grads) -> None:
    """Torch would take the gradient for a constant, and leave its share of the Hessian out."""
    lost = [grad for grad in results if grad is not None and not grad.requires_grad]
    if any(x is not None and x.requires_grad for x in cotangents) and any(grad.any() for grad in lost):
        raise UsageError(
            f"{name} works outside autograd, so it has no second derivative. Give fz.hvp a loss with plain torch "
            "operations in its place."
        )


def _send_ahead(exits: dict[int, GradientEdge], grads: Grads, _: Grads) -> Grads:
    for slot, edge in exits.items():
        if (grad := grads[slot]) is not None:
            torch.autograd.backward([edge], [grad], retain_graph=True)
    return tuple(None if slot in exits else grad for slot, grad in enumerate(grads))


def emptied(grad: Tensor | None) -> Tensor | None:
    """For a hook to return: zeros that hold no memory, so that autograd does not keep the gradient."""
    if grad is None or grad.is_sparse:
        return None
    return torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
