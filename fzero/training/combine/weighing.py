"""The weight of each microbatch in a step's loss.

A mean cross-entropy is weighted by its labels, provided that all microbatches compute their loss from it in the same
way. If they branch, or scale it differently, the loss is a function of the microbatch, and is weighted by its rows.
Backward cannot wait to learn which it is. So a step guesses, adds up a few statistics with its loss, and runs again if
it was wrong.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from fzero.errors import UsageError
from fzero.training.combine import terms as term_rules
from fzero.training.combine.columns import SAME_SCALE
from fzero.training.combine.terms import Terms, is_zero, logarithm
from fzero.training.loss import CheckedLoss, Weight, weight_of_rows

_MOST_TERMS_TOLD_APART = 8  # a loop over boxes would make a new form at every step


class Form(NamedTuple):
    """How one microbatch computed its loss."""

    annotation: str  # "sum", "weight", or "" for none
    kinds: tuple[str, ...] = ()  # of its terms
    terms: int = 0
    label_terms: int = 0
    is_plain: bool = True


class Spread:
    """The sums that show whether a number was the same in all microbatches of all ranks."""

    def __init__(self, sums: Sequence[Weight] = (0.0, 0.0, 0.0)) -> None:
        self.sums = list(sums)

    def add(self, number: Weight) -> None:
        self.sums = [total + more for total, more in zip(self.sums, (1.0, number, number * number), strict=True)]

    def is_constant(self) -> bool:
        count, total, squares = map(float, self.sums)
        return not count or squares - total * total / count <= SAME_SCALE**2 / 2 + 1e-13 * squares


class Weighing:
    """Chooses the weights of one rank's microbatches. Its `forms` and `sums` go to all ranks, for `Weighed`."""

    def __init__(self, by_labels: bool) -> None:
        self._by_labels = by_labels
        self.forms: set[Form] = set()
        self._counts, self._scales, self._labels = Spread(), Spread(), Spread()
        self._idle: list[Weight] = [0.0, 0.0]  # the weight and the weighted loss of the losses that have no terms

    @property
    def sums(self) -> list[Weight]:
        return [*self._counts.sums, *self._scales.sums, *self._labels.sums, *self._idle]

    def weight_of(self, loss: CheckedLoss, rows: int | None) -> Weight:
        """The weight of one microbatch's loss. This also adds the loss to the statistics."""
        if loss.weight is not None:
            if not is_zero(loss.weight):
                self.forms.add(Form("sum" if loss.is_sum else "weight"))
            return loss.weight
        terms = term_rules.terms_in_graph(loss.value)
        labels = term_rules.labels_of(terms)
        weighs_labels = labels is not None and (self._by_labels or rows is None)
        weight = labels if weighs_labels and labels is not None else weight_of_rows(rows, "The loss")
        if not terms:
            self._idle = [self._idle[0] + weight, self._idle[1] + loss.value.detach().double() * weight]
            return weight
        self.forms.add(_form_of(terms, rows))
        self._counts.add(sum(map(_log_count, terms)) - len(terms) * logarithm(weight))
        if labels is not None:
            self._scales.add(term_rules.scale_of_labels(terms))
            self._labels.add(logarithm(labels / (rows or 1)))
        return weight


def _log_count(term: term_rules.Term) -> Weight:
    return logarithm(term.denominator) - logarithm(term.factor)  # which may be `1 / mask.sum()`


def _form_of(terms: Terms, rows: int | None) -> Form:
    kinds = tuple(sorted({term.kind for term in terms}))
    count = min(len(terms), _MOST_TERMS_TOLD_APART)
    return Form("", kinds, count, len(term_rules.label_terms(terms)), term_rules.is_plain_mean(terms, rows))


class Weighed:
    """The statistics of all ranks' `Weighing`s, which show whether the step chose the right weights."""

    def __init__(self, forms: Collection[Form], sums: Sequence[float | Tensor], by_labels: bool) -> None:
        self.forms, self.by_labels = sorted(set(forms)), by_labels
        self._counts, self._scales, self._labels = (Spread(sums[start : start + 3]) for start in (0, 3, 6))
        self._idle_weight, self._idle_loss = map(float, sums[9:])
        self.is_sum = any(form.annotation == "sum" for form in forms)
        if self.is_sum and (len(self.forms) > 1 or self._idle_loss):
            raise UsageError("The loss is an fz.Sum in some microbatches and not in others. Return one in all of them.")

    @property
    def has_labels(self) -> bool:
        return any(form.label_terms for form in self.forms)

    @property
    def labels_agree(self) -> bool:
        """Whether every microbatch computed its loss from mean cross-entropies in the same way."""
        return self.has_labels and len({form.label_terms for form in self.forms}) == 1 and self._scales.is_constant()

    @property
    def labels_matter(self) -> bool:
        """Whether labels and rows give different results."""
        if not all(form.label_terms for form in self.forms):  # the others weighed their rows
            return any(self._labels.sums[1:])
        return not self._labels.is_constant() or (self.has_labels and self._idle_weight > 0)

    @property
    def counts_follow_weights(self) -> bool:
        """Whether what each term divides by was in proportion to its microbatch's weight."""
        return self._counts.is_constant()

    def loss_and_weight(self, weighted_loss: float, weight: float) -> tuple[float, float]:
        """The batch's loss, and what the sum of the weighted gradients is to be divided by."""
        if self.is_sum:
            return weighted_loss, 1.0
        if self.by_labels and self.labels_agree and not self._idle_loss:  # as from `logits.sum() * 0`, for no labels
            weight -= self._idle_weight
        return (weighted_loss / weight, weight) if weight > 0 else (0.0, 0.0)
