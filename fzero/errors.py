"""Every error that fzero raises."""

import errno
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch

# How torch's CPU allocator, C++, the CUDA libraries and the system say it, in an error of no special class.
_NO_MEMORY = ("can't allocate memory", "not enough memory", "bad_alloc", "out of memory", "_ALLOC_FAILED")


class Error(Exception):
    """The base of all fzero's errors."""


class UsageError(Error, ValueError):
    """An argument cannot be used. Nothing has changed, and the mesh stays usable."""


class NotATensorError(UsageError, TypeError):
    """A `Sharded` was used as a tensor. Code that tries `len(x)` or `float(x)` on any object expects a `TypeError`."""


class MismatchError(Error):
    """Ranks asked for different things, or hold different values that must be equal. The mesh stays usable."""


class RankError(Error):
    """Your code raised on a rank; the message has the rank and its traceback. The mesh stays usable."""


class OutOfMemoryError(RankError, torch.OutOfMemoryError):
    """An allocation failed on a rank. The mesh stays usable, and so does the state unless the message says not."""


class MeshError(Error):
    """The mesh could not start, has lost a rank, or is closed."""


class CheckpointError(Error):
    """A file is missing, damaged or foreign, or could not be written. What was stored before is untouched."""


class TrainingWarning(UserWarning):
    """Training goes on, but some or all of the model is learning nothing."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a failed allocation, on any device. Every broad `except` must let one pass."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    says_so = isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def refuse(headline: str, problems: Sequence[str], fix: str) -> None:
    """Raise one error that lists all `problems`, if there are any."""
    if problems:
        raise UsageError("\n".join([f"{headline}:", *(f"  {problem}" for problem in problems), fix]))


def require_int(name: str, value: Any, minimum: int | None = None) -> int:
    """`value` as an int, which must be at least `minimum`. A bool is refused."""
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
