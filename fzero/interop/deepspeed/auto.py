"""What transformers' Trainer puts in place of "auto"."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from fzero.errors import UsageError
from fzero.interop.deepspeed import kinds


class Missing(Exception):
    """`auto` lacks the argument that the message names."""


class Auto:
    """The source of the values that are "auto": a `TrainingArguments`, or a mapping with its names."""

    def __init__(self, source: Any) -> None:
        if source is not None and not isinstance(source, Mapping) and not hasattr(source, "__dict__"):
            raise UsageError(f"auto must be a TrainingArguments or a dict with its names, not {type(source).__name__}.")
        self._source = source

    def get(self, name: str) -> Any:
        return self._source.get(name) if isinstance(self._source, Mapping) else getattr(self._source, name, None)

    def need(self, *names: str) -> Any:
        """The value of one argument, or a list of several. Raises `Missing` if any is not set."""
        values = [self.get(name) for name in names]
        if any(value is None for value in values):
            raise Missing(" and ".join(names))
        return values[0] if len(names) == 1 else values


def _total_steps(auto: Auto) -> Any:
    if auto.get("max_steps") in (None, -1):  # the Trainer would count the batches of its data set
        raise Missing("max_steps, above 0")
    return auto.get("max_steps")


def _warmup_steps(auto: Auto) -> float:
    """The length of the warm-up in steps.

    A `warmup_steps` below 1 is a fraction of the run, as `warmup_ratio` was before transformers 5.
    """
    ratio = auto.get("warmup_ratio")
    steps = kinds.number(auto.need("warmup_steps") if ratio is None else auto.get("warmup_steps") or ratio)
    return math.ceil(steps * kinds.number(_total_steps(auto))) if 0 < steps < 1 else int(steps)


def _uses(auto: Auto, dtype: str, other: str) -> Any:
    """Whether the Trainer runs in `dtype`. If that is not set and `other` is on, it does not."""
    if auto.get(dtype) is None and kinds.flag(auto.get(other) or False):
        return False
    return auto.get(f"{dtype}_full_eval") or auto.need(dtype)


# The Trainer fills these whatever its arguments are. The batch size follows from its two factors.
CONSTANTS = {"train_batch_size": None, "scheduler.params.warmup_min_lr": 0}
FILLS: dict[str, Callable[[Auto], Any]] = {
    "train_micro_batch_size_per_gpu": lambda auto: auto.need("per_device_train_batch_size"),
    "gradient_accumulation_steps": lambda auto: auto.need("gradient_accumulation_steps"),
    "gradient_clipping": lambda auto: auto.need("max_grad_norm"),
    "optimizer.params.lr": lambda auto: auto.need("learning_rate"),
    "optimizer.params.betas": lambda auto: auto.need("adam_beta1", "adam_beta2"),
    "optimizer.params.eps": lambda auto: auto.need("adam_epsilon"),
    "optimizer.params.weight_decay": lambda auto: auto.need("weight_decay"),
    "scheduler.params.warmup_max_lr": lambda auto: auto.need("learning_rate"),
    "scheduler.params.warmup_num_steps": _warmup_steps,
    "scheduler.params.total_num_steps": _total_steps,
    "fp16.enabled": lambda auto: _uses(auto, "fp16", "bf16"),
    "bf16.enabled": lambda auto: _uses(auto, "bf16", "fp16"),
}

# Where DeepSpeed itself takes any other "auto" as the default.
DEFAULTING = ("zero_optimization.", "fp16.", "bf16.", "data_types.keep_in_fp32_modules")
