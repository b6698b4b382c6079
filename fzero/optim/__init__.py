"""Optimizers in optax's shape. Recipes take torch.optim's argument names and defaults."""

from fzero.optim.recipes import adam, adamw, sgd
from fzero.optim.schedules import cosine_decay_schedule, linear_schedule, warmup_cosine_decay_schedule
from fzero.optim.transform import Transform, apply_updates, chain
from fzero.optim.updates import add_decayed_weights, scale, scale_by_adam, scale_by_learning_rate, trace

__all__ = [
    "Transform",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_updates",
    "chain",
    "cosine_decay_schedule",
    "linear_schedule",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "sgd",
    "trace",
    "warmup_cosine_decay_schedule",
]
