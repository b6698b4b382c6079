"""A unit: a function whose weights arrive together. At stage 3 they are freed until backward needs them again."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import require_callable
from fzero.training.grads.graph import nodes_since
from fzero.training.params.compiling import compiled, is_compiling
from fzero.training.params.guarded import changed_in_place, guarded
from fzero.training.params.lazy_casts import Lent, is_autocasting
from fzero.training.params.placeholder import Placeholder
from fzero.training.params.reshard import reshard
from fzero.training.params.weights import FullTensors, Weights, running_weights
from fzero.training.remat.policy import run_layer

Args = ParamSpec("Args")
T = TypeVar("T")
Given = tuple[int, Tensor]  # a leaf's position, and what the loss has passed for it: the leaf or a view of it


def gathered(f: Callable[Args, T]) -> Callable[Args, T]:
    """`f`, with its sharded arguments gathered in one request, and freed by the next one.

    Without this, each stage 3 leaf is gathered by the operation that uses it. Inside `f` they are real tensors,
    which custom kernels can read; under a torch.func transform they stay placeholders. Backward gathers again
    those that it needs. With plain tensors this is just `f`. A step with `compile=True` compiles `f`, and one
    with `remat=` takes it for a layer.

    >>> layer = fz.gathered(lambda p, x: x @ p["w"] + p["b"])
    >>> layer({"w": torch.eye(2), "b": torch.ones(2)}, torch.ones(2))
    tensor([2., 2.])
    """
    require_callable("gathered's argument", f)

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> T:
        return run_layer(f, _call_compiled, f, *args, **kwargs)

    return call


@torch_private.uncompiled
def _call_compiled(f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return call_gathered(compiled(f), args, kwargs)


def call_gathered(f: Callable[..., T], args: Any, kwargs: Any) -> T:
    """Call `f`, with the weights among its arguments all-gathered as one unit."""
    arguments = [*args, *kwargs.values()]
    flats = list(map(trees.flatten, arguments))

    def call(leaves: list[Any]) -> T:
        remaining, replaced = iter(leaves), []
        for argument, flat in zip(arguments, flats, strict=True):
            own = list(itertools.islice(remaining, len(flat.leaves)))
            # One without weights stays the same object, since `f` may be filling it, as with a cache.
            replaced.append(argument if all(map(operator.is_, own, flat.leaves)) else flat.rebuild(own))
        return f(*replaced[: len(args)], **dict(zip(kwargs, replaced[len(args) :], strict=True)))

    return run_unit(call, [leaf for flat in flats for leaf in flat.leaves])


def run_unit(run: Callable[[list[Any]], T], values: list[Any]) -> T:
    """`run(values)`, with a full tensor in the place of each of the step's weights among the `values`."""
    if (running := running_weights()) is not None:
        running.await_early(values)
    weights, found = _find_weights(values)
    if weights is None:
        return run(values)
    given, positions = list(found.values()), {position for position, _ in found.values()}

    with weights.pinned(positions) as full_tensors:
        # A transform's graph cannot be reached from here, so let it save placeholders.
        if torch_private.in_transform() or torch_private.in_dual_level() or weights.has_tangents:
            weights.cache.keep_together(positions)
            return run(values)

        tensors = _lend(weights, given, full_tensors)
        replacements = dict(zip(found, tensors, strict=True))
        first_node = torch_private.next_node_number()
        versions = torch_private.versions(tensors)
        result = run([replacements.get(id(value), value) for value in values])
        _take_back(weights, full_tensors, result, first_node, [position for position, _ in given])
    if (after := torch_private.versions(tensors)) != versions:
        changed = [position for (position, _), old, new in zip(given, versions, after, strict=True) if old != new]
        raise changed_in_place(", ".join(map(weights.name, changed)))
    return result


def gather_together(values: list[Any]) -> None:
    """From now on, gather all the weights among `values` when one is used. They then stay until the next gather."""
    weights, found = _find_weights(values)
    if weights is not None:
        weights.cache.keep_together({position for position, _ in found.values()})


def _find_weights(values: list[Any]) -> tuple[Weights | None, dict[int, Given]]:
    """The step's weights among `values`, by id, and the object that holds them."""
    found: dict[int, Given] = {}
    holder = None
    unwraps = torch_private.in_transform()
    for value in values:
        if unwraps and isinstance(value, Tensor):
            value = torch.func.debug_unwrap(value)
        if type(value) is Placeholder:
            value.source.require_open(value.position)
            holder, found[id(value)] = cast(Weights, value.source), (value.position, value)
    return holder, found


@torch_private.without_function_modes
def _lend(weights: Weights, given: list[Given], full_tensors: FullTensors) -> tuple[Tensor, ...]:
    """The tensors that the unit computes with."""
    defers_casts = is_autocasting(weights.device) and not is_compiling()
    if defers_casts:
        weights.cache.keep_together(set(full_tensors))
    tensors: list[Tensor] = []
    due_at_once: list[int | None] = []
    with torch_private.plain_operations():
        for position, weight in given:
            full, is_leaf = full_tensors[position], weight is weights.copies.get(position)
            is_early = position in weights.early
            if defers_casts and not is_early:
                tensors.append(Lent.of(cast(Placeholder, weight), full))
            else:
                tensors.append(guarded(full if is_leaf else cast(Placeholder, weight).within(full)))
            # The gradient of a view, or of a leaf with a hook, must first go on through autograd. Up to stage 2 all
            # do, so that a leaf that is used twice is reduced once.
            is_due = not weights.is_bitwise and is_leaf and not is_early and not torch_private.has_hooks(weight)
            due_at_once.append(position if is_due else None)
    return AllGatherUnit.apply(weights, tensors, due_at_once, *(weight for _, weight in given))


class AllGatherUnit(torch.autograd.Function):
    """Forward returns a unit's all-gathered weights, and backward starts the reduce-scatter of their gradients."""

    @staticmethod
    def forward(
        ctx: Any, weights: Weights, gathered: list[Tensor], due_at_once: list[int | None], *given: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.weights, ctx.due_at_once = weights, due_at_once
        ctx.set_materialize_grads(False)
        if frozen := [full for full, weight in zip(gathered, given, strict=True) if not weight.requires_grad]:
            ctx.mark_non_differentiable(*frozen)
        return tuple(gathered)

    @staticmethod
    @torch_private.without_function_modes
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not ctx.weights.in_steps_backward or not torch_private.backward_accumulates():
            return None, None, None, *grads
        # Left to autograd, a leaf that two forward passes use would hold a full gradient between them.
        pairs = list(zip(ctx.due_at_once, grads, strict=True))
        if due := {position: grad for position, grad in pairs if position is not None and grad is not None}:
            ctx.weights.reducer.reduce_scatter(due)
        return None, None, None, *[grad if position is None else None for position, grad in pairs]


@torch_private.without_function_modes
def _take_back(weights: Weights, full_tensors: FullTensors, result: Any, first_node: int, positions: list[int]) -> None:
    """Let the weights that were gathered for this unit go, until backward needs them again."""
    if gathered_on_use := {p: full for p, full in full_tensors.items() if p not in weights.early}:
        outputs = [result] if isinstance(result, Tensor) else trees.flatten(result).leaves
        roots = [output.grad_fn for output in outputs if isinstance(output, Tensor)]
        nodes = nodes_since(first_node, roots)
        reshard(nodes, weights, gathered_on_use)
        weights.stacks.note_unit(positions, first_node, nodes)
