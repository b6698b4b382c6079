"""Running a function so that equal rows give equal results, whatever dropout and noise it has."""

import random
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private

_MOST_DRAWS = 20_000  # a loop that draws until its numbers differ would never end
_UNIFORM = {"rand", "rand_like", "uniform", "randint", "randint_like", "random"}
_OTHER_NOISE = {"randn", "randn_like", "normal", "exponential"}


class CannotRunAlone(Exception):
    """The function called a collective, or drew too many random numbers, so a check cannot run it."""

    pass


class Noiseless(torch_private.DispatchMode):
    """Switches randomness off: dropout keeps everything, and any other draw fills its tensor with one number.

    The numbers are the same in every run. A collective raises, since the other ranks are not making the same calls.
    """

    def __init__(self) -> None:
        super().__init__()
        self._random = random.Random(0)
        self._draws = 0
        self.used_16_bits = False
        self.has_noise_left = False  # from a draw that no one number can stand for

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace or self._draws > _MOST_DRAWS:
            raise CannotRunAlone
        if torch.Tag.nondeterministic_seeded in func.tags:
            result = self._without_noise(func, args, kwargs or {})
        else:
            result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point() and result.dtype.itemsize < 4:
            self.used_16_bits = True
        return result

    def _without_noise(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._draws += 1
        name = func.overloadpacket.__name__.strip("_")
        named = torch_private.named_arguments(func, args, kwargs)
        rates = ["p"] if name == "native_dropout" else [key for key in ("dropout_p", "dropout") if key in named]
        if rates:
            return func(**named | dict.fromkeys(rates, 0.0))
        result = func(*args, **kwargs)
        draw = self._random.random()
        if name == "bernoulli":
            return result.fill_(1)
        if name in _UNIFORM:
            low = named.get("low", named.get("from", 0))
            high = named.get("high", named.get("to", 1))
            number = low + draw * ((1 if high is None else float(high)) - low)
            return result.fill_(number if result.is_floating_point() else number // 1)
        self.has_noise_left |= name not in _OTHER_NOISE
        return result.fill_(draw) if name in _OTHER_NOISE else result
