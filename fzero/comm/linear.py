"""What all collectives share: each is a linear map across ranks, so one autograd rule serves them all.

The derivative of a linear map is itself, and its backward pass is its transpose. Each rule applies a
collective again, so derivatives of any order follow.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fzero import torch_private
from fzero.errors import MismatchError
from fzero.runtime.grid import Axes, name_ranks
from fzero.runtime.rank import Rank, running_rank

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Operand:
    """What a collective knows about one of its operands."""

    name: str
    dims: tuple[int, ...] = ()  # those along which it is split or joined
    lengths: tuple[int, ...] | None = None  # of the ranks' parts, where a transpose must undo uneven ones


@dataclasses.dataclass
class Collective:
    """One call of a collective, over some operands. primitives.py has a subclass for each kind."""

    axes: Axes
    leaves: Sequence[Operand]
    where: str
    # Which call this is the transpose of. Backward passes that ran in different orders must not pair up.
    origin: str = ""
    # Set by `run`: for each leaf, the lengths of the parts that it joined.
    joined: Sequence[tuple[int, ...] | None] = ()
    number: int = 0

    def run(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Agree with the other ranks, and move the data. Results are new tensors."""
        raise NotImplementedError

    def transpose(self, rank: Rank, leaves: Sequence[Operand]) -> list["Collective"]:
        """The collectives that make up the transpose, in order, over the differentiable `leaves`."""
        raise NotImplementedError

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _CollectiveFunction.apply(self, *tensors) if tensors else ()

    def over(self, leaves: Sequence[Operand]) -> Self:
        """The same collective, over other operands."""
        return dataclasses.replace(self, leaves=leaves, joined=())

    def turned(self, kind: type["Collective"], leaves: Sequence[Operand], **fields: Any) -> "Collective":
        """A collective of another `kind`, as part of this one's transpose."""
        axes = fields.pop("axes", self.axes)
        return kind(axes, leaves, self.where, f" in the backward pass of collective {self.number}", **fields)

    def count(self, rank: Rank) -> None:
        """Give this call its number among the function's collectives."""
        rank.collectives.count += 1
        self.number = rank.collectives.count

    def agree(
        self, rank: Rank, title: str, tensors: Sequence[Tensor], free: int | None = None
    ) -> list[list[tuple[Shape, tuple[int, ...] | None]]]:
        """Wait for all ranks, and return each leaf's shape and lengths on every rank along the axes.

        Shapes must be equal along the axes, except in the dimension `leaf.dims[free]`.
        """
        self.count(rank)
        rank.collectives.axes.update(self.axes)
        operands = ", ".join(
            f"{leaf.name}: {str(t.dtype).removeprefix('torch.')} of {t.ndim} dims"
            + (f" on dim {', '.join(map(str, leaf.dims))}" if leaf.dims else "")
            for leaf, t in zip(self.leaves, tensors, strict=True)
        )
        title = f"{title} over {', '.join(self.axes)}"
        everyone = rank.checker.barrier(
            f"{title} ({operands}){self.origin}{rank.collectives.phase}",
            (self.where, [(tuple(t.shape), leaf.lengths) for leaf, t in zip(self.leaves, tensors, strict=True)]),
            where=self.where,
            hint=_IN_A_LOSS if rank.collectives.phase else "",
        )
        rank.transport.name_operands(leaf.name for leaf in self.leaves)
        if any(other is not everyone[0] for other in everyone):
            self._require_shapes(rank, title, everyone, free)
        return [[everyone[peer][1][i] for peer in rank.peers(self.axes)] for i in range(len(tensors))]

    def _require_shapes(self, rank: Rank, title: str, everyone: list[Any], free: int | None) -> None:
        lines = []
        for group in rank.grid.groups(self.axes):
            for i, leaf in enumerate(self.leaves):
                shapes = {peer: everyone[peer][1][i][0] for peer in group}
                skip = None if free is None else leaf.dims[free]
                if len({tuple(n for dim, n in enumerate(s) if dim != skip) for s in shapes.values()}) > 1:
                    for shape in dict.fromkeys(shapes.values()):
                        peers = [peer for peer in group if shapes[peer] == shape]
                        lines.append(
                            f"  {name_ranks(peers)}: {leaf.name} has shape {shape}, at {everyone[peers[0]][0]}"
                        )
        if lines:
            fix = "Pad the tensors to one shape." if free is None else "Only the joined dimension may differ."
            message = "\n".join([f"Ranks disagree on the shapes for {title}, so no data was moved:", *lines, fix])
            raise rank.checker.conclude(MismatchError(message))


_IN_A_LOSS = (
    "A collective in a loss_fn spans one microbatch of each rank, in forward and in backward: "
    "no microbatch may be empty, and the loss must use its result on all ranks or on none."
)


def _differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _CollectiveFunction(torch.autograd.Function):
    @staticmethod
    def forward(collective: Collective, *tensors: Tensor) -> tuple[Tensor, ...]:
        rank = running_rank(type(collective).__name__)
        # `clone` is what gathers a stage 3 placeholder, and that must precede this collective's header.
        real = [(t if type(t) is Tensor else t.clone()).detach().resolve_conj().resolve_neg() for t in tensors]
        with torch_private.plain_operations():
            results = collective.run(rank, [tensor.to(rank.device) for tensor in real])
            rank.transport.name_operands(())
            return tuple(result.to(t.device).detach() for result, t in zip(results, tensors, strict=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        ctx.collective = inputs[0]
        # Not `requires_grad`: that may differ between ranks, and all must transpose the same leaves.
        ctx.floats = [i for i, output in enumerate(outputs) if _differentiable(output)]
        ctx.mark_non_differentiable(*(output for output in outputs if not _differentiable(output)))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        forward: Collective = ctx.collective
        joined = forward.joined or [None] * len(cotangents)
        leaves = [Operand(forward.leaves[i].name, forward.leaves[i].dims[::-1], joined[i]) for i in ctx.floats]
        values = tuple(cotangents[i] for i in ctx.floats)
        for collective in forward.transpose(running_rank(type(forward).__name__), leaves):
            values = collective(*values)
        results = dict(zip(ctx.floats, values, strict=True))
        return None, *(results.get(i) for i in range(len(cotangents)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        collective = ctx.collective.over([ctx.collective.leaves[i] for i in ctx.floats])
        results = dict(zip(ctx.floats, collective(*(tangents[i] for i in ctx.floats)), strict=True))
        return tuple(results.get(i) for i in range(len(tangents)))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], collective: Collective, *tensors: Tensor) -> Any:
        mapped = in_dims[1:]
        batched = collective.over(
            [
                leaf if at is None else dataclasses.replace(leaf, dims=tuple(dim + 1 for dim in leaf.dims))
                for leaf, at in zip(collective.leaves, mapped, strict=True)
            ]
        )
        results = batched(*(t if at is None else t.movedim(at, 0) for t, at in zip(tensors, mapped, strict=True)))
        collective.joined, collective.number = batched.joined, batched.number
        return results, tuple(None if at is None else 0 for at in mapped)
