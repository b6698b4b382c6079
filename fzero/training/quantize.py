"""The `quantize` option."""

import dataclasses
from typing import Any

from fzero.errors import UsageError

BITS = {"int8": 8, "int4": 4}


@dataclasses.dataclass(frozen=True)
class Quantize:
    """Send fewer bytes, for an approximate result: each 64 numbers travel as integers and one scale.

    A number is then off by at most 1/254 (int8) or 1/14 (int4) of the largest of its 64, each time that it is sent.
    Only leaves of two or more dimensions are quantised, and the master weights stay exact.

    Args:
        weights: None or "int8": how parameters are gathered. All ranks compute with the same rounded values.
        grads: None, "int8" or "int4": how gradients are exchanged. They are added up in float32.

    >>> trainer = fz.zero(lambda w, x: w[0, 1], fz.optim.sgd(), mesh, quantize=fz.Quantize(weights="int8"))
    >>> trainer.step(trainer.init(torch.tensor([[127.0, 3.4], [1.0, 1.0]])), torch.ones(2))[1].loss
    3.0
    """

    weights: str | None = None
    grads: str | None = None

    def __post_init__(self) -> None:
        if self.weights not in (None, "int8"):
            raise UsageError(f'Quantize\'s weights must be None or "int8", not {self.weights!r}.')
        if self.grads not in (None, *BITS):
            raise UsageError(f'Quantize\'s grads must be None, "int8" or "int4", not {self.grads!r}.')


def quantize_from(value: Any) -> Quantize:
    """The `quantize` option, checked, as a `Quantize`."""
    if value is not None and not isinstance(value, Quantize):
        raise UsageError(f'quantize must be such as fz.Quantize(weights="int8", grads="int4"), not {value!r}.')
    return value or Quantize()
