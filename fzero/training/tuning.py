"""Options that say how a step keeps and moves its data. Only `quantize` changes more than the result's rounding."""

import math
from typing import Any, NamedTuple

from fzero.errors import UsageError, require_number
from fzero.training.offload import Offload, offload_from
from fzero.training.quantize import Quantize, quantize_from


class Tuning(NamedTuple):
    keep_gathered: float  # bytes
    compile: bool
    offload: Offload
    hpz: bool
    quantize: Quantize


def tuning_from(
    keep_gathered: Any, compile: Any, offload: Any = None, hpz: Any = False, quantize: Any = None
) -> Tuning:
    for name, flag in (("compile", compile), ("hpz", hpz)):
        if not isinstance(flag, bool):
            raise UsageError(f"{name} must be True or False, not {flag!r}.")
    unlimited = isinstance(keep_gathered, float) and keep_gathered == math.inf
    budget = math.inf if unlimited else require_number("keep_gathered, in bytes,", keep_gathered)
    return Tuning(budget, compile, offload_from(offload), hpz, quantize_from(quantize))
