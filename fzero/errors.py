"""Every error that fzero raises."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any


class Error(Exception):
    """The base of all fzero's errors."""


class UsageError(Error, ValueError):
    """An argument cannot be used. Nothing has changed, and the mesh stays usable."""


class MismatchError(Error):
    """Ranks asked for different things, or hold different values that must be equal. The mesh stays usable."""


class RankError(Error):
    """Your code raised on a rank; the message has the rank and its traceback. The mesh stays usable."""


class MeshError(Error):
    """The mesh could not start, has lost a rank, or is closed."""


class CheckpointError(Error):
    """A file is missing, damaged or foreign, or could not be written. What was stored before is untouched."""


class TrainingWarning(UserWarning):
    """Training goes on, but some or all of the model is learning nothing."""


def refuse(headline: str, problems: Sequence[str], fix: str) -> None:
    """Raise one error that lists all `problems`, if there are any."""
    if problems:
        raise UsageError("\n".join([f"{headline}:", *(f"  {problem}" for problem in problems), fix]))


def require_int(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or (minimum is not None and value < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise UsageError(f"{name} must be an integer{bound}, not {value!r}.")
    return int(value)


def require_number(name: str, value: Any, *, positive: bool = False, below: float = float("inf")) -> float:
    """`value` as a float in [0, below), or in (0, below) if it must be positive."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else float("nan")
    if not 0 <= number < below or (positive and number == 0):
        lower = "above 0" if positive else "of at least 0"
        upper = "" if below == float("inf") else f" and below {below:g}"
        raise UsageError(f"{name} must be a finite number {lower}{upper}, not {value!r}.")
    return number


def require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise UsageError(f"{name} must be a function, not {type(value).__name__}.")
