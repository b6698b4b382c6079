"""Options that change a step's time and memory, and at most the rounding of its result."""

import math
from typing import Any, NamedTuple

from fzero.errors import UsageError, require_number


class Tuning(NamedTuple):
    keep_gathered: float  # bytes
    compile: bool


def tuning_from(keep_gathered: Any, compile: Any) -> Tuning:
    if not isinstance(compile, bool):
        raise UsageError(f"compile must be True or False, not {compile!r}.")
    unlimited = isinstance(keep_gathered, float) and keep_gathered == math.inf
    return Tuning(math.inf if unlimited else require_number("keep_gathered, in bytes,", keep_gathered), compile)
