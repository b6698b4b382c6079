"""A scalar as a sum of terms, each of which is a reduction over a tensor, divided by something.

The terms show what a loss is a mean over. A step reads them from the autograd graph, which costs a few microseconds.
Where there is no graph, `tracing.py` finds the same terms as they are computed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fzero import torch_private
from fzero.training.loss import Weight, is_on_gpu

LABELS, MEAN = "labels", "mean"  # a mean cross-entropy, and any other mean


class Term(NamedTuple):
    """One reduction in a scalar: `factor * sum / (elements * divisor)`, for the sum of a tensor's elements."""

    kind: str  # LABELS, MEAN, or the name of another operation
    elements: Weight = 1.0  # what the reduction itself divides by
    divisor: Weight = 1.0
    factor: Weight = 1.0
    is_direct: bool = True  # whether the scalar is this reduction and nothing more
    is_counted: bool = False  # whether the elements are labels, or the divisor was computed from the data
    value: Weight = math.nan  # of the reduction, if it was traced

    @property
    def denominator(self) -> Weight:
        return self.elements * self.divisor

    def scaled(self, *, divisor: Weight = 1.0, factor: Weight = 1.0) -> "Term":
        return self._replace(divisor=self.divisor * divisor, factor=self.factor * factor, is_direct=False)


Terms = Sequence[Term]


def label_terms(terms: Terms) -> list[Term]:
    return [term for term in terms if term.kind == LABELS]


def labels_of(terms: Terms) -> Weight | None:
    """How many labels the scalar's cross-entropies have counted, on average; None if it has no cross-entropy."""
    counts = [term.elements for term in label_terms(terms)]
    if len(counts) < 2:
        return next(iter(counts), None)
    return sum(counts) / len(counts)


def is_plain_mean(terms: Terms, rows: int | None) -> bool:
    """Whether the scalar is one mean over labels or over the elements of rows, which needs no check."""
    if len(terms) != 1 or not terms[0].is_direct:
        return False
    return terms[0].kind == LABELS or (terms[0].kind == MEAN and float(terms[0].elements) % (rows or 1) == 0)


def scale_of_labels(terms: Terms) -> Weight:
    """A number that changes with how the cross-entropies enter the scalar, and with nothing else."""
    return sum((logarithm(term.factor) - logarithm(term.divisor) for term in label_terms(terms)), 0.0)


def number_from(value: Any) -> Weight:
    """A number or a one-element tensor as a float, unless it is on a GPU."""
    if not isinstance(value, Tensor):
        return float(value)
    # The sum gathers a stage 3 leaf. Unlike a copy, it also takes a saved Python number under a dispatch mode.
    value = (value + 0).detach().reshape(())
    return value.double() if is_on_gpu(value) else float(value)


def is_zero(number: Weight | None) -> bool:
    """Whether `number` is known to be zero without reading from a GPU."""
    return not isinstance(number, Tensor) and number == 0


_UNCHANGED = {"Alias", "Clone", "NanToNum", "Squeeze", "ToCopy", "Unsqueeze", "View"}
_SUMMED = {"Add", "Neg", "Rsub", "Stack", "Sub", "Where"}
_MEAN_REDUCTION = 1  # torch's code for reduction="mean"


def terms_in_graph(scalar: Tensor) -> list[Term]:
    """The terms of `scalar`, found by following its autograd graph back through arithmetic to the reductions."""
    terms, seen = [], set()
    waiting: list[tuple[Node | None, Term]] = [(scalar.grad_fn, Term(""))]
    while waiting:
        node, term = waiting.pop()
        if node is None or node in seen or not node.next_functions:
            continue
        seen.add(node)
        operation = node.name().partition("Backward")[0]
        if (inputs := _scalar_inputs(node, operation, term)) is not None:
            waiting.extend(reversed(inputs))
        else:
            kind, elements = _reduction(node, operation)
            if operation == "Sum" and (divisor := _scalar_divisor(node.next_functions[0][0])) is not None:
                term = term.scaled(divisor=divisor)
            is_direct = term.is_direct and not (kind == MEAN and _is_weighted(node.next_functions[0][0]))
            terms.append(term._replace(kind=kind, elements=elements, is_direct=is_direct))
    return terms


def scalar_divisors(scalar: Tensor) -> list[Node]:
    """The sums in the graph by which `scalar` or one of its terms is divided, as in `losses.sum() / mask.sum()`."""
    divisors, seen = [], set()
    waiting: list[tuple[Node | None, bool]] = [(scalar.grad_fn, False)]
    while waiting:
        visit = node, is_divisor = waiting.pop()
        if node is None or visit in seen:
            continue
        seen.add(visit)
        operation, sources = node.name().partition("Backward")[0], [source for source, _ in node.next_functions]
        if is_divisor and node.name() in ("SumBackward0", "MeanBackward0"):
            divisors.append(node)
        elif operation in ("Div", "Reciprocal"):
            waiting += [(source, is_divisor or slot == 1 or operation != "Div") for slot, source in enumerate(sources)]
        elif operation in (*_UNCHANGED, *_SUMMED, "Mul", "Sum", "Mean", "Clamp", "ClampMin", "Maximum"):
            waiting += [(source, is_divisor) for source in sources]
    return divisors


def _scalar_inputs(node: Node, operation: str, term: Term) -> list[tuple[Node, Term]] | None:
    """If `node` is linear in scalars, the node of each, with how it is scaled on the way to the loss."""
    inputs = {slot: source for slot, (source, _) in enumerate(node.next_functions) if source is not None}
    if operation in _UNCHANGED:
        return [(inputs[0], term)]
    if operation in _SUMMED:
        return [(source, term.scaled()) for source in inputs.values()]
    if operation in ("Sum", "Mean"):
        shape = torch_private.input_shape(node)
        if not shape:
            return [(inputs[0], term)]
        if inputs[0].name().startswith("StackBackward") and shape == (len(inputs[0].next_functions),):
            return [(inputs[0], term.scaled(divisor=shape[0] if operation == "Mean" else 1.0))]
    if operation == "Div" and list(inputs) == [0]:  # with a gradient in the divisor it is a ratio, as in a Dice loss
        divisor = torch_private.saved_by(node, "other")
        if divisor is not None:
            return [(inputs[0], term.scaled(divisor=number_from(divisor)))]
    if operation == "Mul":
        saved = {slot: torch_private.saved_by(node, "self" if slot else "other") for slot in inputs}
        if all(factor is not None for factor in saved.values()):
            factors = {slot: number_from(factor) for slot, factor in saved.items()}
            return [(inputs[slot], term.scaled(factor=x)) for slot, x in factors.items() if not is_zero(x)]
    return None


def _reduction(node: Node, operation: str) -> tuple[str, Weight]:
    """The kind and the elements of a term."""
    is_mean = operation == "Mean" or torch_private.saved_by(node, "reduction") == _MEAN_REDUCTION
    if not is_mean or _is_sum_over_rows(node.next_functions[0][0]):
        return operation, 1.0
    if operation in ("NllLoss", "NllLoss2D"):
        labels = torch_private.saved_by(node, "total_weight", unpack=True)
        return (operation, 1.0) if labels is None else (LABELS, number_from(labels))
    return MEAN, float(math.prod(torch_private.input_shape(node)))


def _scalar_divisor(node: Node | None) -> Weight | None:
    """The number by which `node` divides a tensor, as in `losses / mask.sum()`."""
    if node is None or not node.name().startswith("DivBackward") or any(x for x, _ in node.next_functions[1:]):
        return None
    divisor = torch_private.saved_by(node, "other")
    return None if divisor is None or (isinstance(divisor, Tensor) and divisor.numel() != 1) else number_from(divisor)


def _is_weighted(node: Node | None) -> bool:
    """Whether `node` multiplies by something that has no gradient, such as a mask that was divided by its mean."""
    while node is not None and node.name().partition("Backward")[0] in (*_UNCHANGED, "Where", "MaskedFill"):
        node = next((source for source, _ in reversed(node.next_functions) if source is not None), None)
    if node is None or node.name() != "MulBackward0":
        return False
    return any(source is None for source, _ in node.next_functions)


def _is_sum_over_rows(node: Node | None) -> bool:
    if node is None or not node.name().startswith("SumBackward"):
        return False
    return 0 in (torch_private.saved_by(node, "dim") or ())


def logarithm(x: Weight) -> Weight:
    """The logarithm of `abs(x)`, clamped so that it is finite for zero, infinity and NaN too."""
    if isinstance(x, Tensor):
        return torch.log(x.abs().nan_to_num(0.0).clamp(min=1e-300))
    return math.log(min(abs(x), 1e300)) if abs(x) > 1e-300 else math.log(1e-300)
