"""The options and arguments that the transforms share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from torch.nn.attention import SDPBackend, sdpa_kernel

from fzero import rules
from fzero import tree as trees
from fzero.comm.placement import place, refuse_transform
from fzero.errors import UsageError, require_callable
from fzero.runtime.mesh import Mesh, grid_of
from fzero.sharding.sharded import Sharded, mesh_of
from fzero.sharding.specs import P, is_array
from fzero.training.batch.split import LocalBatch, splitter
from fzero.training.combine.findings import Memory
from fzero.training.config import config_from
from fzero.training.context import Objective
from fzero.training.params import placing
from fzero.training.precision import Precision, next_scale, scale_in_use
from fzero.training.trainer import prepare_consts
from fzero.tree import Tree


class Call(NamedTuple):
    """One call of a transform, ready for the ranks."""

    mesh: Mesh
    objective: Objective
    params: Tree
    consts: tuple[Any, ...]
    local_batch: Callable[[int], LocalBatch]
    memory: Memory

    @property
    def arguments(self) -> tuple[Objective, Tree, tuple[Any, ...]]:
        return self.objective, self.params, self.consts

    def placed_like_params(self, tree: Tree, name: str, argument: str) -> dict[int, Sharded]:
        """The leaves of `tree` by the position of the trainable parameter that each belongs to."""
        params, trainable = trees.flatten(self.params), self.objective.trainable
        complaint = f"{argument} and params do not match"
        placed = placing.place_like(params, trainable, tree, self.mesh, name=name, complaint=complaint)
        return dict(zip(trainable, placed, strict=True))


def preparer(name: str, loss_fn: Any, frozen: Any, **options: Any) -> Callable[[Tree, Tree, tuple[Any, ...]], Call]:
    """Check a transform's options now, and return a function that checks the arguments of each call."""
    require_callable(f"{name}'s loss_fn", loss_fn)
    config, rule, memory = config_from(**options), rules.rule_from("frozen", frozen), Memory()

    def prepare(params: Tree, batch: Tree, consts: tuple[Any, ...]) -> Call:
        mesh, placed = on_their_mesh(params, name)
        flat = trees.flatten(placed)
        if config.precision is not None:
            rules.require_matches("keep_fp32", config.precision.keep_fp32, flat.names)
        objective = Objective(loss_fn, config, placing.trainable_positions(flat, rule), findings=memory.findings)
        local_batch = splitter(batch, mesh, config)
        return Call(mesh, objective, placed, prepare_consts(consts, mesh), local_batch, memory)

    return prepare


def on_their_mesh(params: Tree, name: str) -> tuple[Mesh, Tree]:
    """The mesh of the sharded leaves, and the tree with any plain ones copied to it."""
    refuse_transform(name)
    flat = trees.flatten(params)
    mesh = mesh_of(flat.leaves)
    if mesh is None:
        raise UsageError(
            f"The params given to {name} have no sharded leaf. Pass state.params, or the result of fz.shard."
        )
    specs = {p: x.spec if isinstance(x, Sharded) else P() for p, x in enumerate(flat.leaves) if is_array(x)}
    placing.require_gatherable(flat, specs, grid_of(mesh))
    return mesh, place(flat, specs, mesh, name)


class Scaled(Protocol):
    @property
    def loss(self) -> float: ...
    @property
    def grad_norm(self) -> float: ...


S = TypeVar("S", bound=Scaled)


def without_overflow(precision: Precision | None, attempt: Callable[[float], S]) -> S:
    """`attempt(loss_scale)`. A transform has no state in which fp16 could keep a scale, so it searches each time."""
    used = scale_in_use(precision, None)
    while True:
        result = attempt(used.scale if used else 1.0)
        if not (used and precision) or math.isfinite(result.grad_norm) or not math.isfinite(result.loss):
            return result
        if (smaller := next_scale(precision, used, overflowed=True)) == used:
            return result
        used = smaller
        del result


def plain_attention() -> Any:
    """A context for attention without fused kernels, which have no second derivative, forward mode or vmap."""
    return sdpa_kernel(SDPBackend.MATH)
