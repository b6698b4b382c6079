"""An experiment that shows how a function's results depend on its rows.

A microbatch is halved into rows `a` and `b`, and the function runs on a, b, ab, aa and bb. A sum over examples adds
up: f(ab) = f(a) + f(b), and f(aa) = 2 f(a). So do the numerator and the count of a mean over examples. A function of
the microbatch as a whole, such as a loss with in-batch negatives, does neither.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.training.batch.results import Traced
from fzero.training.batch.split import Microbatch
from fzero.training.combine.reductions import Reduction, as_tensor, is_numeric
from fzero.training.combine.terms import Term, Terms, label_terms
from fzero.tree import Path, Tree

SUM, MEAN, MAX, MIN = "sum", "mean", "max", "min"
GROWS = "grows"  # a list or a tensor gets longer with the rows
LOOPS = "loops"  # there is a cross-entropy for each row
ACROSS = "across"  # a later dimension of a tensor has an entry for each row
ALONG_TIME = "along time"  # the rows are the steps of a sequence
UNCLEAR = "unclear"  # some term was zero

TOLERANCE, TOLERANCE_IN_16_BITS = 2e-4, 2e-2
_SAMPLES = "a", "b", "ab", "aa", "bb"
_MOST_ITEMS, _MOST_ELEMENTS = 1000, 2**22  # of a list and of a tensor; a count is far smaller
_EXTREMES = {"max": MAX, "amax": MAX, "any": MAX, "min": MIN, "amin": MIN, "all": MIN}


class Claim(NamedTuple):
    """A statement that the value at `path`, or one of its terms, combines in some `way`."""

    path: Path
    way: str
    kinds: tuple[str, ...] = ()  # of all its terms, since ranks may have taken different branches
    term: int | None = None


@dataclasses.dataclass
class Conditions:
    """What the runs so far have shown about how well their results can add up."""

    tolerance: float = TOLERANCE
    has_noise: bool = False  # that could not be switched off


class _Reading(NamedTuple):
    """What one run returned at one path."""

    value: Tensor | None  # in float64
    length: int | None
    terms: Terms
    shape: tuple[int, ...] = ()


class Probe:
    """Runs the experiment on one microbatch."""

    def __init__(self, run: Callable[[Microbatch], Tree], microbatch: Microbatch, conditions: Conditions) -> None:
        """`run` gives None if the function fails on those rows. One row serves as both halves."""
        assert microbatch.rows
        self._run, self._microbatch, self._conditions = run, microbatch, conditions
        half = max(1, microbatch.rows // 2)
        self._halves = {"a": range(half), "b": range(half, microbatch.rows) or range(half)}
        self._readings: dict[tuple[int, ...], dict[Path, _Reading]] = {}

    def claims(self, asked: Collection[Path]) -> dict[Claim, bool]:
        """Test the claims about values at or under the `asked` paths. What this microbatch cannot show is left out."""
        found: dict[Claim, bool] = {}
        growing: set[Path] = set()
        for path in list(self._read("a")):
            prefixes = {path[:length] for length in range(len(path) + 1)}
            if not prefixes.isdisjoint(asked) and prefixes.isdisjoint(growing):
                found |= {claim: holds for claim, holds in self._claims_at(path) if holds is not None}
                if found.get(Claim(path, GROWS)):
                    growing.add(path)
        return found

    def _read(self, sample: str) -> dict[Path, _Reading]:
        """The results of a run on `sample`, such as "ab". Each set of rows is run once."""
        rows = tuple(row for half in sample for row in self._halves[half])
        if rows not in self._readings:
            self._readings[rows] = dict(_readings_in(self._run(self._microbatch.only(rows)), ()))
        return self._readings[rows]

    def _claims_at(self, path: Path) -> Iterator[tuple[Claim, bool | None]]:
        once, twice = self._read("a")[path], self._read("aa").get(path)
        if twice is None:
            return
        rows = len(self._halves["a"])
        for dim, sizes in enumerate(zip(once.shape, twice.shape, strict=False)):
            if dim and sizes == (rows, 2 * rows):
                yield Claim(path, ACROSS, term=dim), True
        if once.length == 0 and path in self._read("b") and path in self._read("bb"):  # a filter kept none of `a`
            once, twice = self._read("b")[path], self._read("bb")[path]
        if once.length is not None and twice.length is not None:
            yield Claim(path, GROWS), (twice.length > once.length) if once.length else None
            if twice.length != once.length:
                return
        if once.value is None or any(path not in self._read(sample) for sample in _SAMPLES):
            return
        readings = {sample: self._read(sample)[path] for sample in _SAMPLES}
        values = {sample: reading.value for sample, reading in readings.items() if reading.value is not None}
        if len(values) < len(readings) or len({value.shape for value in values.values()}) > 1:
            return
        yield Claim(path, SUM), self._adds_up(values)
        yield from self._claims_about_extremes(path, values, once.terms)
        if once.length is not None:
            yield Claim(path, MEAN), self._is_mean_over_rows(values)
        if label_terms(once.terms):
            yield Claim(path, LOOPS), len(label_terms(twice.terms)) > len(label_terms(once.terms))
        if len({kinds_of(reading.terms) for reading in readings.values()}) == 1:
            kinds = kinds_of(once.terms)
            judged = [self._judge_term({name: x.terms[i] for name, x in readings.items()}) for i in range(len(kinds))]
            for index, (is_sum, is_mean) in enumerate(judged):
                yield Claim(path, SUM, kinds, index), is_sum
                yield Claim(path, MEAN, kinds, index), is_mean
            yield Claim(path, UNCLEAR), any(is_sum is None for is_sum, _ in judged)

    def _judge_term(self, terms: Mapping[str, Term]) -> tuple[bool | None, bool | None]:
        """Whether a term is a sum over examples, and whether it is a mean over them."""
        totals = {name: _number(term.value * term.elements if term.elements else 0) for name, term in terms.items()}
        adds_up = self._adds_up(totals)
        is_rough_sum = adds_up is False and self._conditions.has_noise and _roughly_adds_up(totals)
        if not adds_up and not (is_rough_sum and all(term.elements == 1 for term in terms.values())):
            return adds_up, adds_up
        present = {name: term for name, term in terms.items() if totals[name]}
        scales = torch.stack([_number(term.factor) / _number(term.denominator) for term in present.values()])
        is_sum = bool(scales.any()) and self._is_near(scales, scales[0], scales[0])
        counts = {name: _number(term.denominator) for name, term in terms.items()}
        # The count of nothing may have been clamped to 1.
        unclamped = {name: count * (name in present) for name, count in counts.items()}
        return is_sum, bool(adds_up and (self._adds_up(counts) or self._adds_up(unclamped)))

    def _claims_about_extremes(
        self, path: Path, values: Mapping[str, Tensor], terms: Terms
    ) -> Iterator[tuple[Claim, bool | None]]:
        a, b = values["a"], values["b"]
        size = a.abs() + b.abs()
        named = _EXTREMES.get(terms[0].kind) if len(terms) == 1 and terms[0].is_direct else None
        for way, extreme in ((MAX, torch.maximum(a, b)), (MIN, torch.minimum(a, b))):
            if not (self._is_near(values["ab"], extreme, size) and self._is_near(values["aa"], a, size)):
                yield Claim(path, way), False
            elif named is not None:
                yield Claim(path, way), named == way
            elif not self._is_near(a, b, 10 * size):  # a copy of the first row would pass too, in one order
                reversed_ = self._read("ba").get(path)
                value = None if reversed_ is None else reversed_.value
                yield Claim(path, way), value is not None and self._is_near(value, extreme, size)

    def _adds_up(self, x: Mapping[str, Tensor]) -> bool | None:
        """Whether the samples' values are those of a sum over rows; None if they are zero or not finite."""
        size = x["a"].abs() + x["b"].abs()
        if not size.any() or not size.isfinite().all():
            return None
        expected = {"ab": x["a"] + x["b"], "aa": 2 * x["a"], "bb": 2 * x["b"]}
        return all(self._is_near(x[sample], value, size) for sample, value in expected.items())

    def _is_mean_over_rows(self, x: Mapping[str, Tensor]) -> bool | None:
        size = x["a"].abs() + x["b"].abs()
        if self._is_near(x["a"], x["b"], 10 * size):
            return None
        rows_a, rows_b = map(len, self._halves.values())
        mean = (rows_a * x["a"] + rows_b * x["b"]) / (rows_a + rows_b)
        return self._is_near(x["ab"], mean, size) and self._is_near(x["aa"], x["a"], size)

    def _is_near(self, x: Tensor, y: Tensor, size: Tensor) -> bool:
        return bool(((x - y).abs() <= self._conditions.tolerance * size.abs().max()).all())


def _roughly_adds_up(x: Mapping[str, Tensor]) -> bool:
    """Whether twice the rows give nearer twice the value than once or four times."""
    ratios = [x["ab"] / (x["a"] + x["b"]), (x["aa"] + x["bb"]) / (2 * (x["a"] + x["b"]))]
    return all(2**-0.5 < ratio < 2**0.5 for ratio in ratios)


def kinds_of(terms: Terms) -> tuple[str, ...]:
    return tuple(term.kind for term in terms)


def _number(value: Any) -> Tensor:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _readings_in(tree: Tree, path: Path) -> Iterator[tuple[Path, _Reading]]:
    flat = trees.flatten(tree, lambda node: isinstance(node, Reduction | Traced) or type(node) is list)
    for key, leaf in zip(flat.paths, flat.leaves, strict=True):
        value, terms = (leaf.value, leaf.terms) if isinstance(leaf, Traced) else (leaf, [])
        if type(value) is list:
            yield path + key, _Reading(None, len(value), [])
            for index, item in enumerate(value[:_MOST_ITEMS]):
                yield from _readings_in(item, (*path, *key, index))
        elif is_numeric(value):
            tensor = as_tensor(value)
            is_readable = 0 < tensor.numel() <= _MOST_ELEMENTS and not tensor.is_complex()
            length = len(tensor) if tensor.ndim else None
            numbers = tensor.to("cpu", torch.float64) if is_readable else None
            yield path + key, _Reading(numbers, length, terms, tuple(tensor.shape))
