"""The kinds of value that a key takes. Each converts what people write, or raises `Expected` with what it wants."""

import math
import os
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

Kind = Callable[[Any], Any]

_FLAGS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_DTYPES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "bfp16": "bf16", "float32": "fp32", "float": "fp32"}


class Expected(Exception):
    """A value is of the wrong kind. The message completes "... must be"."""


def word(value: Any) -> str:
    """A value as text, less any trailing comma: Hjson reads `True,` and `.5,` as strings, with the comma."""
    return str(value).removesuffix(",").strip()


def flag(value: Any) -> bool:
    if (result := _FLAGS.get(word(value).lower())) is None:
        raise Expected("true or false")
    return result


def _number(wanted: str, fits: Callable[[float], bool], convert: Kind = float) -> Kind:
    def kind(value: Any) -> Any:
        try:
            if isinstance(value, str):
                number = float(word(value))
            else:
                number = float(value) if isinstance(value, Real) else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not math.isfinite(number) or not fits(number):
            raise Expected(wanted)
        return convert(number)

    return kind


def whole(least: int, most: float = math.inf) -> Kind:
    """The kind of an integer from `least` to `most`."""
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    return _number(f"a whole number {bounds}", lambda x: x.is_integer() and least <= x <= most, int)


number = _number("a number of at least 0", lambda x: x >= 0)
positive = _number("a number above 0", lambda x: x > 0)
fraction = _number("a number of at least 0 and below 1", lambda x: 0 <= x < 1)


def betas(value: Any) -> tuple[float, float]:
    try:
        first, second = map(fraction, value if isinstance(value, list | tuple) else ())
    except (Expected, ValueError):
        raise Expected("two numbers of at least 0 and below 1") from None
    return first, second


def choice(*names: str) -> Kind:
    """The kind of one of `names`, in upper or lower case."""

    def kind(value: Any) -> str:
        by_lower = {name.lower(): name for name in names}
        if (name := by_lower.get(word(value).lower())) is None:
            raise Expected(f"{', '.join(names[:-1])} or {names[-1]}")
        return name

    return kind


def dtype(value: Any) -> str:
    name = word(value).lower().removeprefix("torch.")
    return choice("fp16", "bf16", "fp32")(_DTYPES.get(name, name))


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not word(value):
        raise Expected("a string")
    return word(os.fspath(value))


def texts(value: Any) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise Expected("a list of strings")
    return list(value)


def switch(value: Any) -> bool:
    """Whether a feature is on: a flag, or a block that does not say otherwise."""
    return flag(value.get("enabled", True) if isinstance(value, Mapping) else value)


def apex_switch(value: Any) -> bool:
    """Whether Apex AMP is on. "auto" counts as off: the Trainer fills it only to choose how fp16 is run."""
    return not (isinstance(value, Mapping) and word(value.get("enabled")) == "auto") and switch(value)
