"""Stage 3's unit: a function whose weights are all-gathered together, and freed until backward needs them again."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import require_callable
from fzero.training.params.compiling import compiled, is_compiling
from fzero.training.params.guarded import Guarded, changed_in_place, guarded
from fzero.training.params.lazy_casts import Derived, Lent, is_autocasting
from fzero.training.params.placeholder import Placeholder
from fzero.training.params.weights import FullTensors, Weights

Args = ParamSpec("Args")
T = TypeVar("T")


def gathered(f: Callable[Args, T]) -> Callable[Args, T]:
    """`f`, with its sharded arguments gathered in one request, and freed by the next one.

    Without this, each stage 3 leaf is gathered by the operation that uses it. Inside `f` they are real tensors,
    which custom kernels can read; under a torch.func transform they stay placeholders. Backward gathers again
    those that it needs. With plain tensors this is just `f`. A step with `compile=True` compiles `f`.

    >>> layer = fz.gathered(lambda p, x: x @ p["w"] + p["b"])
    >>> layer({"w": torch.eye(2), "b": torch.ones(2)}, torch.ones(2))
    tensor([2., 2.])
    """
    require_callable("gathered's argument", f)

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> T:
        return _call_compiled(f, args, kwargs)

    return call


@torch_private.uncompiled
def _call_compiled(f: Callable[..., T], args: Any, kwargs: Any) -> T:
    return call_gathered(compiled(f), args, kwargs)


def call_gathered(f: Callable[..., T], args: Any, kwargs: Any) -> T:
    """Call `f`, with the placeholders among its arguments all-gathered as one unit."""
    placeholders = list({id(found): found for found in _placeholders((args, kwargs))}.values())
    if not placeholders:
        return f(*args, **kwargs)
    for placeholder in placeholders:
        placeholder.source.require_open(placeholder.position)
    weights = cast(Weights, placeholders[0].source)
    positions = {placeholder.position for placeholder in placeholders}

    # A transform's graph cannot be reached from here, so let it save placeholders.
    if torch_private.in_transform() or torch_private.in_dual_level() or weights.has_tangents:
        with weights.pinned(positions):
            weights.cache.keep_together(positions)
            return f(*args, **kwargs)

    first_node = torch_private.next_node_number()
    defers_casts = is_autocasting(placeholders[0].device) and not is_compiling()
    tensors = _AllGatherUnit.apply(weights, positions, defers_casts, *placeholders)
    with weights.pinned(positions) as full_tensors:
        if defers_casts:
            weights.cache.keep_together(positions)
        result = _call_replacing(f, args, kwargs, placeholders, tensors)
        roots = [leaf.grad_fn for leaf in trees.flatten(result).leaves if isinstance(leaf, Tensor)]
        _reshard(nodes_since(first_node, roots), weights, full_tensors)
    return result


class _AllGatherUnit(torch.autograd.Function):
    """Forward all-gathers a unit's weights, and backward starts the reduce-scatter of their gradients."""

    @staticmethod
    @torch_private.without_function_modes
    def forward(
        ctx: Any, weights: Weights, positions: set[int], defers_casts: bool, *placeholders: Placeholder
    ) -> tuple[Tensor, ...]:
        full_tensors = weights.fetch(positions)
        with torch_private.plain_operations():
            if defers_casts:
                tensors: list[Tensor] = [Lent.of(x, full_tensors[x.position]) for x in placeholders]
            else:
                tensors = [guarded(x.within(full_tensors[x.position])) for x in placeholders]

        ctx.weights = weights
        # The gradient of a view, or of a leaf with a hook, must first go on through autograd.
        ctx.positions = [
            x.position if x is weights.copies[x.position] and not torch_private.has_hooks(x) else None
            for x in placeholders
        ]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t, x in zip(tensors, placeholders, strict=True) if not x.requires_grad))
        return tuple(tensors)

    @staticmethod
    @torch_private.without_function_modes
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not ctx.weights.in_steps_backward or not torch_private.backward_accumulates():
            return None, None, None, *grads
        # Left to autograd, a leaf that two forward passes use would hold a full gradient between them.
        pairs = list(zip(ctx.positions, grads, strict=True))
        ctx.weights.reducer.reduce_scatter({p: grad for p, grad in pairs if p is not None and grad is not None})
        return None, None, None, *(grad if position is None else None for position, grad in pairs)


def _placeholders(tree: Any) -> Iterator[Placeholder]:
    for leaf in trees.flatten(tree).leaves:
        inner = torch.func.debug_unwrap(leaf) if isinstance(leaf, Tensor) else None
        if isinstance(inner, Placeholder) and not isinstance(inner, Derived):
            yield inner


def _call_replacing(
    f: Callable[..., T], args: Any, kwargs: Any, placeholders: list[Placeholder], tensors: Sequence[Tensor]
) -> T:
    """Call `f` with `tensors` in place of the `placeholders`, and raise if it writes to one."""
    by_id = dict(zip(map(id, placeholders), tensors, strict=True))
    versions = [torch_private.version(tensor) for tensor in tensors]

    def replaced(argument: Any) -> Any:
        flat = trees.flatten(argument)
        if by_id.keys().isdisjoint(map(id, flat.leaves)):
            return argument  # the same object, since `f` may be filling it, as with a cache
        return flat.rebuild(by_id.get(id(leaf), leaf) for leaf in flat.leaves)

    result = f(*map(replaced, args), **{name: replaced(value) for name, value in kwargs.items()})
    changed = [
        placeholder.source.name(placeholder.position)
        for placeholder, tensor, version in zip(placeholders, tensors, versions, strict=True)
        if torch_private.version(tensor) != version
    ]
    if changed:
        raise changed_in_place(", ".join(changed))
    return result


def nodes_since(first_node: int, roots: Iterable[Node | None]) -> Iterator[Node]:
    """The part of the graph behind `roots` that was made from node number `first_node` on."""
    waiting, seen = list(roots), set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and torch_private.node_number(node) >= first_node:
            seen.add(node)
            waiting.extend(following for following, _ in node.next_functions)
            yield node


@torch_private.without_function_modes
def _reshard(nodes: Iterator[Node], weights: Weights, full_tensors: FullTensors) -> None:
    """Swap each weight that autograd has saved for a placeholder, so that it is freed until backward needs it.

    Hooks around the call would do the same, but torch.func refuses to run under them, and they would displace
    those of an enclosing checkpoint.
    """
    # By id, since the hooks outlive the call and must not hold the storages.
    owners = {id(full.untyped_storage()): position for position, full in full_tensors.items()}
    unit: set[int] = set()
    unused: set[int] = set()  # the handles, by id, that backward has yet to ask for

    def pack(saved: Tensor) -> Placeholder:
        handle = Placeholder(weights, owners[id(saved.untyped_storage())], saved, saved.device)
        weights.cache.claim(handle.position)
        unused.add(id(handle))
        return handle

    @torch_private.without_function_modes
    def unpack(handle: Any) -> Tensor:
        if torch.is_grad_enabled():  # this backward pass is being recorded, and would save the real weight
            weights.cache.keep_together(unit)
            return handle
        full = weights.refetch(handle.position, unit)
        if id(handle) in unused:
            unused.remove(id(handle))
            weights.cache.settle_claim(handle.position)
        return handle.within(full)

    for node in nodes:
        for slot in torch_private.saved_tensors(node):
            saved = slot.data
            if type(saved) in (Tensor, Guarded, Lent) and saved.layout == torch.strided:
                position = owners.get(id(saved.untyped_storage()))
                if position is not None and saved.dtype == full_tensors[position].dtype:
                    unit.add(position)
                    slot.register_hooks(pack, unpack)
