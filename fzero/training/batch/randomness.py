"""A step has its own random numbers, and leaves the program's alone: torch's, NumPy's and Python's."""

import pickle
import random
from typing import Any

import numpy as np
import torch

from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rng import seed_rng


def seed_microbatch(device: torch.device, seed: Any, rank: int, index: int) -> None:
    seed_rng(device, digest((seed, rank, index)))


def rng_fingerprint(device: torch.device) -> int:
    """A number that changes when torch, NumPy or Python draws from its global generator."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return hash((*(state.numpy().tobytes() for state in states), python_rng_fingerprint()))


def python_rng_fingerprint() -> int:
    """A number that changes when NumPy or Python draws from its global generator."""
    return hash((pickle.dumps(np.random.get_state(legacy=False)), random.getstate()))
