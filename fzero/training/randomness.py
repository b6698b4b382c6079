"""A step has its own random numbers, and leaves the program's alone."""

import contextlib
from typing import Any

import torch

from fzero.ranks.agreement import digest


def keeping_rng(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def seed_rng(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_piece(device: torch.device, seed: Any, share: int, microbatch: int) -> None:
    seed_rng(device, digest((seed, share, microbatch)))
