"""The gradients of a step's batch and plain consts, from the Hessian-vector product of its loss.

The batch's gradient is g = sum(W * grad(loss)) / sum(W), over microbatches of weights W. For a vector v, the derivative
of g.v with respect to an input has two parts. One comes from each microbatch's `W * loss / sum(W)`, with the divisor
held fixed. The other comes from that divisor: it is `-(g.v) / sum(W)` times the derivative of W.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fzero import tree as trees
from fzero.comm import bucketing
from fzero.errors import UsageError
from fzero.runtime.rank import Rank
from fzero.sharding.local import without_local
from fzero.sharding.sharded import mark_of
from fzero.sharding.specs import is_array
from fzero.training.axes import batch_axes
from fzero.training.batch.microbatch import is_strings, ready_made
from fzero.training.batch.ragged import Microbatches, Rows
from fzero.training.batch.results import Output, for_sending, in_batch_order
from fzero.training.batch.split import GlobalBatch, LocalBatch
from fzero.training.combine.reductions import Sum
from fzero.training.combine.terms import scalar_divisors
from fzero.training.grads.graph import leaves_behind
from fzero.training.loss import checked_loss, unpacked_loss
from fzero.training.precision import at_least_fp32
from fzero.tree import Flat, Tree

_ON_WHOLE_TENSORS = {"Abs", "Clone", "Exp", "Mean", "Pow", "Sigmoid", "Softmax", "Softplus", "Sum", "ToCopy"}


def differentiable_consts(consts: Flat) -> list[int]:
    """The positions of the float tensors, apart from repeats, buffers and frozen parameters."""
    arrays = [position for position in dict.fromkeys(consts.first_places) if is_array(consts.leaves[position])]
    return [
        position
        for position in arrays
        if _is_float(consts.leaves[position]) and mark_of(consts.leaves[position]).trains
    ]


def _is_float(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point


class _Input:
    """A tensor of one microbatch's arguments, and the gradient that has reached it so far."""

    def __init__(self, value: Tensor) -> None:
        self.leaf = (value.clone() if value.is_inference() else value).detach().requires_grad_()
        self.leaf.register_hook(functools.partial(_add_to, grad := torch.zeros_like(self.leaf)))
        self.grad = grad


def _add_to(total: Tensor, grad: Tensor) -> None:
    total += grad


class InputGradients:
    """Collects them on one rank, from the microbatches that it runs."""

    def __init__(
        self, rank: Rank, batch: LocalBatch, consts: Flat, weights: Sequence[float], total_weight: float, slope: float
    ) -> None:
        """`weights` are those that the step gave this rank's microbatches, and `slope` is g.v."""
        self._rank, self._local_batch = rank, batch
        self._waiting = zip([each for each in batch.microbatches if each.rows != 0], weights, strict=True)
        self._total_weight, self._slope = total_weight or 1.0, slope
        plain = {p: consts.leaves[p] for p in differentiable_consts(consts) if isinstance(consts.leaves[p], Tensor)}
        self._consts = {position: _Input(leaf.to(rank.device)) for position, leaf in plain.items()}
        self._const_places = consts.first_places
        self._outputs: list[Output] = []

    def following(self, loss_fn: Callable[..., Any]) -> Callable[..., Sum]:
        """`loss_fn` as its microbatch's share of the batch's loss, on inputs that autograd follows."""

        def share_of_the_loss(params: Tree, batch: Tree, *consts: Any) -> Sum:
            microbatch, weight = next(self._waiting)
            flat, given = trees.flatten(batch), trees.flatten(consts)
            inputs = {p: _Input(x) for p, x in enumerate(flat.leaves) if isinstance(x, Tensor) and _is_float(x)}
            grads = flat.only({position: each.grad for position, each in inputs.items()})
            self._outputs.append(Output(_by_leaf(microbatch.batch, grads), microbatch.rows))
            # Copies, since the loss may write to them.
            batch = flat.rebuild(inputs[p].leaf.clone() if p in inputs else x for p, x in enumerate(flat.leaves))
            own = {position: each.leaf.clone() for position, each in self._consts.items()}
            returned = loss_fn(params, batch, *given.rebuild(map(own.get, self._const_places, given.leaves)))
            plain = [each.leaf for each in (*inputs.values(), *self._consts.values())]
            if weight:
                self._refuse_hidden_weight(returned, microbatch.rows, [each.leaf for each in inputs.values()], given)
            return Sum(self._weighted(returned, microbatch.rows, weight, plain))

        return share_of_the_loss

    def _refuse_hidden_weight(self, returned: Any, rows: int | None, batch: list[Tensor], consts: Flat) -> None:
        """Refuse a weighted mean that does not say so. While the weights are equal, a step cannot tell it from a mean.

        The weights may be in the batch, or be picked from a const, as in `weights[batch["index"]]`.
        """
        loss, infos = checked_loss(returned, rows), self._rank.call_state(GlobalBatch).infos
        if loss.weight is not None or sum(info.microbatch_count for info in infos) < 2:
            return
        shared = [*(each.leaf for each in self._consts.values()), *consts.leaves]
        for divisor in scalar_divisors(loss.value):
            is_fixed = _depends_only_on(divisor, shared) and _takes_whole_tensors(divisor)
            if not is_fixed and _depends_only_on(divisor, [*batch, *shared]):
                raise UsageError(
                    "The loss is divided by a sum over its microbatch, such as mask.sum(), so its derivative would "
                    "depend on how the batch is cut. Give fz.grad_through that sum as well: return "
                    "fz.Loss(mean, weight=mask.sum()). If all microbatches have one divisor, return fz.Mean(loss)."
                )

    def _weighted(self, returned: Any, rows: int | None, weight: float, inputs: list[Tensor]) -> Tensor:
        loss = checked_loss(returned, rows)
        value = loss.value.to(at_least_fp32(loss.value.dtype))
        if not weight:  # its value may be NaN, but it owes the other ranks the backward pass of its collectives
            return value * 0 if self._rank.collectives.axes else torch.zeros_like(value)
        given = unpacked_loss(returned, rows)[1]
        if not (isinstance(given, Tensor) and given.requires_grad):
            return value * (weight / self._total_weight)

        given = given.reshape(())
        if not _depends_only_on(torch.autograd.graph.get_gradient_edge(given).node, inputs):
            raise UsageError(
                "The loss's weight depends on sharded weights, which fz.grad_through cannot differentiate it by. "
                "If they are a const, such as example weights, pass it as a plain tensor. "
                "Otherwise use weight.detach() to hold it fixed."
            )
        given.backward(torch.full_like(given, -self._slope / self._total_weight), retain_graph=True)
        return value * (given.to(value.dtype) / self._total_weight)

    def finish(self) -> tuple[list[Output], int, dict[int, Any]]:
        """The gradient of each microbatch, how many rows come before this process's own, and those of the consts."""
        rank, batch, axes = self._rank, self._local_batch, batch_axes(self._rank.grid)
        mine = for_sending(rank, self._outputs), batch.given
        everyone = rank.checker.barrier("the gradients of its microbatches", mine)
        outputs = in_batch_order(rank.grid, batch, [outputs for outputs, _ in everyone])
        first_own = sum(everyone[peer][1] for peer in rank.peers(axes)[: rank.along(axes)]) if batch.info.is_own else 0
        consts = {position: each.grad.contiguous() for position, each in self._consts.items()}
        with rank.checker.committed():
            bucketing.all_reduce(rank, consts, axes)
        return outputs, first_own, {position: rank.transport.to_host(grad) for position, grad in consts.items()}


def _by_leaf(batch: Tree, grads: Tree) -> list[Any]:
    """For each leaf of a batch, its part of `grads`, which are shaped like what the loss_fn gets."""
    return trees.flatten(batch, is_strings).structure.flatten_up_to(grads)


def _depends_only_on(node: Node, inputs: list[Tensor]) -> bool:
    return set(map(id, leaves_behind(node))) <= set(map(id, inputs))


def _takes_whole_tensors(node: Node | None) -> bool:
    """Whether `node` is known to pick no elements from its leaves, as `x.exp().sum()` does not."""
    if node is None or not node.next_functions:
        return node is not None
    is_whole = node.name().partition("Backward")[0] in _ON_WHOLE_TENSORS
    return is_whole and all(_takes_whole_tensors(source) for source, _ in node.next_functions)


def batch_gradient(batch: Tree, microbatches: list[Output], first_own: int) -> Tree:
    """The gradient of a batch, from those of all microbatches. With none, as for a skipped step, it is zero."""
    batch = without_local(batch)
    if isinstance(batch, Microbatches):
        remaining = iter(microbatches[first_own:])
        counts = [0 if each.rows == 0 else 1 for each in ready_made(batch)]
        return [_joined(x, list(itertools.islice(remaining, n))) for x, n in zip(batch.entries, counts, strict=True)]
    return _joined(batch, microbatches, first_own)


def _joined(batch: Tree, microbatches: list[Output], first_row: int = 0) -> Tree:
    """A tree like `batch`, whose rows begin at `first_row` of those of the `microbatches`."""
    flat = trees.flatten(batch, is_strings)
    starts = list(itertools.accumulate((each.rows or 0 for each in microbatches), initial=-first_row))

    def joined(position: int, leaf: Any) -> Any:
        parts = [each.tree[position] for each in microbatches]
        if isinstance(leaf, Rows):
            entries = list(itertools.chain(*parts))[first_row : first_row + len(leaf)]
            return entries if parts else [_joined(entry, []) for entry in leaf.entries]
        if not (isinstance(leaf, Tensor) and _is_float(leaf)):
            return None
        grad = torch.zeros_like(leaf)
        for start, part in zip(starts, parts, strict=False):
            if not leaf.ndim:  # each microbatch has had all of it
                grad += part.to(grad)
            elif -len(part) < start < len(leaf):
                grad[max(start, 0) : start + len(part)] = part[max(-start, 0) : len(leaf) - start]
        return grad

    return flat.rebuild(itertools.starmap(joined, enumerate(flat.leaves)))
