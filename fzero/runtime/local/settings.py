"""The process-wide settings that a launched rank gets by running the program itself, and a local worker is sent."""

import functools
import os
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.deterministic
from torch import backends

_SMALLEST_FLOAT = 5e-324


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _attribute(owner: Any, name: str) -> _Setting:
    return _Setting(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _older_tf32(setting: _Setting) -> _Setting:
    """Wrap an older TF32 flag, which torch refuses to read once the newer `fp32_precision` contradicts it."""

    def get() -> Any:
        try:
            return setting.get()
        except RuntimeError:
            return None

    return _Setting(get, lambda value: value is None or setting.set(value))


def _reduction(name: str) -> _Setting:
    """A flag for reduced-precision reductions and its `_split_k` flag, which torch sets together."""
    matmul = backends.cuda.matmul
    return _Setting(
        lambda: (getattr(matmul, name), getattr(matmul, f"{name}_split_k")), functools.partial(setattr, matmul, name)
    )


def _autocast(device_type: str) -> list[_Setting]:
    pairs = (
        (torch.is_autocast_enabled, torch.set_autocast_enabled),
        (torch.get_autocast_dtype, torch.set_autocast_dtype),
    )
    return [_Setting(*(functools.partial(function, device_type) for function in pair)) for pair in pairs]


def _directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


# Setting one of these also sets some that follow it, so they are always set together and in this order.
_mkldnn: Any = backends.mkldnn
_cudnn: Any = backends.cudnn
_TF32 = [
    _older_tf32(_Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)),
    _older_tf32(_attribute(_cudnn, "allow_tf32")),
    *(_attribute(owner, "fp32_precision") for owner in (backends, _cudnn, _mkldnn)),
    *(_attribute(owner, "fp32_precision") for owner in (backends.cuda.matmul, _cudnn.conv, _cudnn.rnn)),
    *(_attribute(owner, "fp32_precision") for owner in (_mkldnn.matmul, _mkldnn.conv, _mkldnn.rnn)),
]


def _set_tf32(values: list[Any]) -> None:
    for setting, value in zip(_TF32, values, strict=True):
        setting.set(value)


_SETTINGS = [
    _Setting(lambda: list(sys.path), lambda path: sys.path.__setitem__(slice(None), path)),
    _Setting(_directory, lambda directory: os.chdir(directory or os.curdir)),
    _Setting(torch.get_default_dtype, torch.set_default_dtype),
    _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    *_autocast("cpu"),
    *_autocast("cuda"),
    _Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda flags: torch.set_anomaly_enabled(*flags),
    ),
    _Setting(
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda flags: torch.use_deterministic_algorithms(flags[0], warn_only=flags[1]),
    ),
    _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
    _Setting(lambda: [setting.get() for setting in _TF32], _set_tf32),
    _reduction("allow_fp16_reduced_precision_reduction"),
    _reduction("allow_bf16_reduced_precision_reduction"),
    _attribute(backends.cuda.matmul, "allow_fp16_accumulation"),
    *(_attribute(_cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    *(_attribute(_mkldnn, name) for name in ("enabled", "deterministic")),
    _Setting(backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp),
    _Setting(backends.cuda.mem_efficient_sdp_enabled, backends.cuda.enable_mem_efficient_sdp),
    _Setting(backends.cuda.math_sdp_enabled, backends.cuda.enable_math_sdp),
    _Setting(backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp),
    _Setting(backends.cuda.fp16_bf16_reduction_math_sdp_allowed, backends.cuda.allow_fp16_bf16_reduction_math_sdp),
    _Setting(backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    _Setting(lambda: _SMALLEST_FLOAT * 2 == 0, torch.set_flush_denormal),  # which has no getter
    _Setting(np.geterr, lambda handling: np.seterr(**handling)),
]


def current() -> list[Any]:
    """The value of every setting in this process."""
    return [setting.get() for setting in _SETTINGS]


def adopt(values: list[Any]) -> None:
    """Take over the settings that `current` gave in another process."""
    for setting, value in zip(_SETTINGS, values, strict=True):
        if setting.get() != value:
            setting.set(value)


class Environment:
    """The program's environment variables, as its workers last heard of them."""

    def __init__(self) -> None:
        self.known = dict(os.environ)

    def changes(self) -> dict[str, str | None]:
        """What has changed since the last time, with None for what was removed."""
        before, self.known = self.known, dict(os.environ)
        if before == self.known:
            return {}
        return {name: self.known.get(name) for name, _ in before.items() ^ self.known.items()}


def change_environment(changes: Mapping[str, str | None]) -> None:
    """On a worker: apply what `Environment.changes` gave in the program."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def seed_python_and_numpy(seed: int) -> None:
    """Seed the global generators of `random` and `numpy.random`, from 64 bits."""
    random.seed(seed)
    # Both are Mersenne Twisters, which would draw the same numbers from the same words.
    np.random.seed([seed % 2**32, seed >> 32, 1])
