"""Checking a loss_fn's collectives along the user's own axes, such as one for tensor parallelism.

Along such an axis a value is shared by all ranks or varies between them, and the transposes rest on knowing
which. A mistake scales a gradient by the number of ranks, and comparing values cannot always reveal it: the
result of all_gather is equal everywhere, yet counts as varying. So the types are checked on the graph.
"""

from collections.abc import Mapping

from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node, get_gradient_edge

from fzero.comm.primitives import Psum, Pvary
from fzero.errors import UsageError
from fzero.sharding.specs import axes_of
from fzero.training.params.weights import Weights


def require_typed(loss: Tensor, axis: str, weights: Weights, positions: Mapping[int, int], some_hidden: bool) -> None:
    """Walk from the loss, which is shared, to the parameters; `positions` has theirs by id."""

    def expect(varies: bool, used_as_varying: bool, subject: str) -> None:
        if varies and not used_as_varying:
            raise UsageError(
                f"{subject} varies along {axis!r}, but reaches a value that must be shared, such as the loss. "
                f"Put fz.psum or fz.pmean over {axis!r} in between, or the gradient would be wrong."
            )
        if used_as_varying and not varies:
            raise UsageError(
                f"{subject} is shared along {axis!r}, but is used among values that vary, as under a psum. "
                f"Pass it through fz.pvary(x, {axis!r}), or the gradient would be wrong."
            )

    edge = get_gradient_edge(loss)
    waiting: list[tuple[Node | None, int, bool]] = [(edge.node, edge.output_nr, False)]
    seen = set()
    while waiting:
        visit = node, output, varying = waiting.pop()
        if node is None or visit in seen:
            continue
        seen.add(visit)
        inputs = node.next_functions
        if (collective := getattr(node, "collective", None)) is not None:
            if axis in collective.axes:
                expect(not isinstance(collective, Psum), varying, f"The result of the collective at {collective.where}")
                varying = not isinstance(collective, Pvary)
            inputs = inputs[output : output + 1]
        elif getattr(node, "weights", None) is weights:  # the gather of a `gathered` call
            inputs = inputs[output : output + 1]
        elif some_hidden and isinstance(node, FunctionCtx):  # a collective may be inside it
            continue
        elif (position := positions.get(id(getattr(node, "variable", None)))) is not None:
            expect(axis in axes_of(weights.table[position].storage.spec), varying, weights.name(position))
        waiting.extend((following, number, varying) for following, number in inputs)
