"""Optimizers in optax's shape. Recipes take torch.optim's argument names and defaults."""

from fzero.optim.averaging import averaged_params, ema, params_ema
from fzero.optim.combine import chain, masked, partition
from fzero.optim.matrices import adafactor, lamb, muon
from fzero.optim.recipes import adam, adamw, lion, sgd
from fzero.optim.schedules import (
    cosine_decay_schedule,
    join_schedules,
    linear_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_stable_decay_schedule,
)
from fzero.optim.torch_optim.adapter import from_torch
from fzero.optim.transform import Transform, apply_updates, per_leaf
from fzero.optim.updates import add_decayed_weights, scale, scale_by_adam, scale_by_learning_rate, trace

__all__ = [
    "Transform",
    "adafactor",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_updates",
    "averaged_params",
    "chain",
    "cosine_decay_schedule",
    "ema",
    "from_torch",
    "join_schedules",
    "lamb",
    "linear_schedule",
    "lion",
    "masked",
    "muon",
    "params_ema",
    "partition",
    "per_leaf",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "sgd",
    "trace",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_stable_decay_schedule",
]
