"""Lining up the microbatches' outputs: a column is the value that each of them has at one path."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.training.batch.microbatch import is_strings
from fzero.training.batch.results import Output, Traced
from fzero.training.combine.findings import Way
from fzero.training.combine.reductions import Reduction, Sum, is_numeric
from fzero.training.combine.terms import Terms, label_terms, labels_of, scale_of_labels
from fzero.training.loss import Loss, as_number, weight_of_rows
from fzero.tree import Flat, Path, Tree

SAME_SCALE = 1e-4  # how far `scale_of_labels` may differ between microbatches


class Column(NamedTuple):
    """The value that each microbatch returned at one path."""

    path: Path
    outputs: Sequence[Output]  # in batch order, each with the value as its tree
    way: Way | None  # what a check has found
    is_declared: bool = False  # whether it is a loss with a weight

    @property
    def values(self) -> list[Any]:
        return [output.tree.value if isinstance(output.tree, Traced) else output.tree for output in self.outputs]

    @property
    def terms(self) -> list[Terms | None]:
        return [output.tree.terms if isinstance(output.tree, Traced) else None for output in self.outputs]

    @property
    def name(self) -> str:
        return trees.place_name(self.path)

    def row_weights(self) -> list[float]:
        return [weight_of_rows(output.rows, self.name) for output in self.outputs]

    def weights(self) -> list[float]:
        """Each microbatch's weight in the mean of a scalar that has no annotation."""
        if self.way is Way.BY_ROWS:
            return self.row_weights()
        if self.way is None and (labels := self._labels()) is not None:
            return labels
        return [self._weight_of(output) for output in self.outputs]

    def _weight_of(self, output: Output) -> float:
        if output.loss_weight is not None and (output.is_declared or self.way or output.rows is None):
            return as_number(output.loss_weight)
        return weight_of_rows(output.rows, self.name)

    def _labels(self) -> list[float] | None:
        """Each microbatch's count of labels, if all compute the scalar from mean cross-entropies in the same way."""
        counted = {}
        for index, (output, value, terms) in enumerate(zip(self.outputs, self.values, self.terms, strict=True)):
            has_nothing = (output.is_declared and output.loss_weight == 0) or (not terms and value == 0)
            if not has_nothing:
                if not terms or not label_terms(terms) or (self.is_declared and output.is_declared):
                    return None
                counted[index] = terms
        numbers = {len(label_terms(terms)) for terms in counted.values()}
        scales = [float(scale_of_labels(terms)) for terms in counted.values()]
        if len(numbers) != 1 or max(scales) - min(scales) > SAME_SCALE:
            return None
        return [as_number(labels_of(counted[index])) if index in counted else 0.0 for index in range(len(self.outputs))]


def map_columns(fn: Callable[[Column], Any], outputs: Sequence[Output], path: Path, ways: Mapping[Path, Way]) -> Tree:
    """The outputs' common tree, with `fn(column)` for each leaf, annotated value and list of rows."""
    return _Mapper(fn, ways).map(outputs, path)


def columns_of(outputs: Sequence[Output], path: Path, ways: Mapping[Path, Way]) -> list[Column]:
    """The columns that `map_columns` would visit, and each list that it had to guess has a fixed length."""
    columns = []

    def collect(column: Column) -> Any:
        columns.append(column)
        return column.values[0]

    mapper = _Mapper(collect, ways)
    mapper.map(outputs, path)
    return columns + mapper.guessed_lists


class _Mapper:
    """Walks the trees of all microbatches in step."""

    def __init__(self, fn: Callable[[Column], Any], ways: Mapping[Path, Way]) -> None:
        self._fn, self._ways = fn, ways
        self.guessed_lists: list[Column] = []

    def map(self, outputs: Sequence[Output], path: Path) -> Tree:
        column = Column(path, outputs, self._ways.get(path))
        if all(isinstance(value, Loss) for value in column.values):
            return self._map_loss(column)
        if all(type(value) is list for value in column.values):
            return self._fn(column) if _is_concatenated(column) else self._map_positions(column)
        flats = [trees.flatten(output.tree, _is_leaf) for output in outputs]
        if all(flat.structure.is_leaf() for flat in flats):
            return self._fn(column)
        require_same_leaves(flats, column.name)
        tables = [dict(zip(flat.paths, flat.leaves, strict=True)) for flat in flats]
        return flats[0].rebuild(
            self.map(_with_trees(outputs, [table[key] for table in tables]), path + key) for key in flats[0].paths
        )

    def _map_positions(self, lists: Column) -> list[Any]:
        lengths = dict.fromkeys(map(len, lists.values))
        if len(lengths) > 1:
            raise UsageError(
                f"{lists.name} is a list whose length differs between microbatches ({', '.join(map(str, lengths))}), "
                "and does not follow their rows. Give it one length, or return fz.rows(list) to have it concatenated."
            )
        if is_undecided(lists):
            self.guessed_lists.append(lists)
        return [
            self.map(_with_trees(lists.outputs, items), (*lists.path, index))
            for index, items in enumerate(zip(*lists.values, strict=True))
        ]

    def _map_loss(self, column: Column) -> Loss:
        """Map a `Loss`: its value is a column, and its weights are passed on to its aux."""
        losses, path = column.values, (*column.path, "value")
        outputs = [
            output._replace(tree=loss.value)
            if loss.weight is None
            else Output(loss.value, output.rows, as_number(loss.weight), is_declared=True)
            for output, loss in zip(column.outputs, losses, strict=True)
        ]
        if any(isinstance(loss.value, Sum) for loss in losses):
            values = Column(path, [output for output in outputs if output.loss_weight != 0], None)
            weights = [float(output.rows or 1) for output in outputs]
        else:
            values = Column(path, outputs, self._ways.get(path), is_declared=any(loss.weight for loss in losses))
            weights = values.weights()
            outputs = [output._replace(loss_weight=weight) for output, weight in zip(outputs, weights, strict=True)]
        aux = self.map(_with_trees(outputs, [loss.aux for loss in losses]), (*column.path, "aux"))
        return Loss(self._fn(values), torch.tensor(sum(weights), dtype=torch.float64), aux)


def require_same_leaves(flats: Sequence[Flat], name: str) -> None:
    refuse(
        f"{name} has other leaves for one microbatch than for the first",
        list(dict.fromkeys(line for flat in flats for line in trees.differences(flats[0].paths, flat.paths))),
        "Return the same tree for every microbatch; fz.Mean(0.0, weight=0) stands for a value that one lacks.",
    )


def _with_trees(outputs: Sequence[Output], values: Sequence[Any]) -> list[Output]:
    return [output._replace(tree=value) for output, value in zip(outputs, values, strict=True)]


def _is_leaf(node: Any) -> bool:
    return isinstance(node, Loss | Reduction | Traced) or type(node) is list or is_strings(node)


def is_scalar(value: Any) -> bool:
    return is_numeric(value) and not getattr(value, "ndim", 0)


def is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, Integral) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biu")


def is_undecided(column: Column) -> bool:
    """Whether a column's lists may or may not have an entry a row: `[loss, accuracy]` looks like two predictions."""
    is_list = all(type(value) is list for value in column.values)
    return is_list and column.way is None and _evidently_concatenated(column) is None


def _is_concatenated(lists: Column) -> bool:
    """Whether lists have entries for the rows, as from `.tolist()`, or else one for each of several things."""
    if (evident := _evidently_concatenated(lists)) is not None:
        return evident
    if lists.way is not None:
        return lists.way is Way.CONCATENATED
    # A guess, for when the check cannot tell.
    are_integers = all(isinstance(item, int) for value in lists.values for item in value)
    return are_integers or _have_one_entry_a_row(lists) or len(set(map(len, lists.values))) > 1


def _evidently_concatenated(lists: Column) -> bool | None:
    items = [item for value in lists.values for item in value]
    if any(isinstance(item, Loss | Reduction) for item in items):
        return False
    if all(isinstance(item, str) for item in items):
        return True
    has_several_lengths = len(set(map(len, lists.values))) > 1
    if _have_one_entry_a_row(lists) and (has_several_lengths or all(type(item) is list for item in items)):
        return True
    return None


def _have_one_entry_a_row(lists: Column) -> bool:
    return all(len(output.tree) == output.rows for output in lists.outputs)
