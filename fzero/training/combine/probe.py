"""An experiment that shows how a function's results depend on its rows.

A microbatch is halved into rows `a` and `b`, and the function runs on a, b, ab, aa and bb. A sum over examples adds
up: f(ab) = f(a) + f(b), and f(aa) = 2 f(a). So do the numerator and the count of a mean over examples. A function of
the microbatch as a whole, such as a loss with in-batch negatives, does neither.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.training.batch.microbatch import Microbatch
from fzero.training.batch.results import Traced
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


class _Samples(NamedTuple):
    """One quantity, as each of the five runs gave it. Its tests give None where these numbers cannot tell."""

    a: Tensor
    b: Tensor
    ab: Tensor
    aa: Tensor
    bb: Tensor

    @property
    def size(self) -> Tensor:
        """The magnitude to which a tolerance is relative."""
        return (self.a.abs() + self.b.abs()).max()

    def is_near(self, x: Tensor, y: Tensor, tolerance: float) -> bool:
        return bool(((x - y).abs() <= tolerance * self.size).all())

    def halves_are_alike(self, tolerance: float) -> bool:
        """Whether `a` and `b` are too close to show how they combine."""
        return self.is_near(self.a, self.b, 10 * tolerance)

    def is_sum(self, tolerance: float) -> bool | None:
        """Whether these are the values of a sum over rows. Zeros show nothing, and nor does what is not finite."""
        if not self.size or not self.size.isfinite():
            return None
        pairs = (self.ab, self.a + self.b), (self.aa, 2 * self.a), (self.bb, 2 * self.b)
        return all(self.is_near(value, expected, tolerance) for value, expected in pairs)

    def is_roughly_sum(self) -> bool:
        """Whether twice the rows give nearer twice the value than once or four times."""
        ratios = self.ab / (self.a + self.b), (self.aa + self.bb) / (2 * (self.a + self.b))
        return all(2**-0.5 < ratio < 2**0.5 for ratio in ratios)

    def is_mean(self, rows_a: int, rows_b: int, tolerance: float) -> bool | None:
        """Whether these are the values of a mean over rows."""
        if self.halves_are_alike(tolerance):
            return None
        return self.combine_to((rows_a * self.a + rows_b * self.b) / (rows_a + rows_b), tolerance)

    def combine_to(self, expected: Tensor, tolerance: float) -> bool:
        """Whether both halves together give `expected`, and repeating a half changes nothing."""
        return self.is_near(self.ab, expected, tolerance) and self.is_near(self.aa, self.a, tolerance)


Verdicts = Iterator[tuple[Claim, bool | None]]  # None where this microbatch cannot tell


class Probe:
    """Runs the experiment on one microbatch. A run is made only when a claim needs it, and only once."""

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
        for path in self._read("a"):
            prefixes = [path[:length] for length in range(len(path) + 1)]
            is_asked = any(prefix in asked for prefix in prefixes)
            is_in_rows = any(found.get(Claim(prefix, GROWS)) for prefix in prefixes)  # an entry of a list that grows
            if is_asked and not is_in_rows:
                found |= {claim: holds for claim, holds in self._verdicts(path) if holds is not None}
        return found

    def _read(self, sample: str) -> dict[Path, _Reading]:
        """The results of a run on `sample`, such as "ab". There are none if it fails."""
        rows = tuple(row for half in sample for row in self._halves[half])
        if rows not in self._readings:
            self._readings[rows] = dict(_readings_in(self._run(self._microbatch.only(rows)), ()))
        return self._readings[rows]

    def _verdicts(self, path: Path) -> Verdicts:
        """Test a value's shape first. If the rows leave that alone, test the value, and then each of its terms."""
        once, twice = self._read("a")[path], self._read("aa").get(path)
        if twice is None:
            return
        yield from self._on_later_dimensions(path, once, twice)
        yield from self._on_length(path, once, twice)
        if (values := self._values_at(path)) is None:
            return
        yield from self._on_value(path, values)
        yield from self._on_extremes(path, values)
        yield from self._on_terms(path)

    def _on_later_dimensions(self, path: Path, once: _Reading, twice: _Reading) -> Verdicts:
        rows = len(self._halves["a"])
        for dim, sizes in enumerate(zip(once.shape, twice.shape, strict=False)):
            if dim and sizes == (rows, 2 * rows):
                yield Claim(path, ACROSS, term=dim), True

    def _on_length(self, path: Path, once: _Reading, twice: _Reading) -> Verdicts:
        if once.length == 0 and path in self._read("b") and path in self._read("bb"):  # a filter kept none of `a`
            once, twice = self._read("b")[path], self._read("bb")[path]
        if once.length and twice.length is not None:
            yield Claim(path, GROWS), twice.length > once.length

    def _values_at(self, path: Path) -> _Samples | None:
        """The value in each of the five runs, or None unless all gave numbers of one shape."""
        shape, values = self._read("a")[path].shape, {}
        for sample in ("a", "aa", "b", "ab", "bb"):  # the first two have been run already
            reading = self._read(sample).get(path)
            if reading is None or reading.value is None or reading.shape != shape:
                return None
            values[sample] = reading.value
        return _Samples(**values)

    def _on_value(self, path: Path, values: _Samples) -> Verdicts:
        tolerance = self._conditions.tolerance
        yield Claim(path, SUM), values.is_sum(tolerance)
        if values.a.ndim:  # a scalar's terms show whether it is a mean
            yield Claim(path, MEAN), values.is_mean(len(self._halves["a"]), len(self._halves["b"]), tolerance)

    def _on_extremes(self, path: Path, values: _Samples) -> Verdicts:
        tolerance, terms = self._conditions.tolerance, self._read("a")[path].terms
        computed_as = _EXTREMES.get(terms[0].kind) if len(terms) == 1 and terms[0].is_direct else None
        for way, extreme in ((MAX, values.a.maximum(values.b)), (MIN, values.a.minimum(values.b))):
            if not values.combine_to(extreme, tolerance):
                yield Claim(path, way), False
            elif computed_as is not None:
                yield Claim(path, way), computed_as == way
            elif not values.halves_are_alike(tolerance):  # a copy of the first row would pass too, in one order
                swapped = self._read("ba").get(path)
                value = None if swapped is None else swapped.value
                yield Claim(path, way), value is not None and values.is_near(value, extreme, tolerance)

    def _on_terms(self, path: Path) -> Verdicts:
        terms = {sample: self._read(sample)[path].terms for sample in _Samples._fields}
        if cross_entropies := len(label_terms(terms["a"])):
            yield Claim(path, LOOPS), len(label_terms(terms["aa"])) > cross_entropies
        kinds = kinds_of(terms["a"])
        if any(kinds_of(each) != kinds for each in terms.values()):  # the runs took different branches
            return
        is_unclear = False
        for place, term_in_each_run in enumerate(zip(*terms.values(), strict=True)):
            is_sum, is_mean = _judge_term(term_in_each_run, self._conditions)
            yield Claim(path, SUM, kinds, place), is_sum
            yield Claim(path, MEAN, kinds, place), is_mean
            is_unclear |= is_sum is None
        yield Claim(path, UNCLEAR), is_unclear


def _judge_term(runs: Sequence[Term], conditions: Conditions) -> tuple[bool | None, bool | None]:
    """Whether a term is a sum over examples, and whether it is a mean over them. `runs` has it in each of the five.

    Either needs a total that adds up. A sum then scales it by a fixed number, and a mean by a count that adds up too.
    """
    tolerance = conditions.tolerance
    totals = _samples_of(term.value * term.elements if term.elements else 0 for term in runs)
    adds_up = totals.is_sum(tolerance)
    if adds_up is None:
        return None, None
    is_noisy_sum = conditions.has_noise and all(term.elements == 1 for term in runs) and totals.is_roughly_sum()
    if not (adds_up or is_noisy_sum):
        return False, False

    present = [term for term, total in zip(runs, totals, strict=True) if total]
    scales = torch.stack([_number(term.factor) / _number(term.denominator) for term in present])
    has_fixed_scale = bool(scales.any() and ((scales - scales[0]).abs() <= tolerance * scales[0].abs()).all())

    counts = _samples_of(term.denominator for term in runs)
    # The count of nothing may have been clamped to 1.
    unclamped = _samples_of(count * bool(total) for count, total in zip(counts, totals, strict=True))
    return has_fixed_scale, adds_up and bool(counts.is_sum(tolerance) or unclamped.is_sum(tolerance))


def _samples_of(numbers: Iterable[Any]) -> _Samples:
    return _Samples(*map(_number, numbers))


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
