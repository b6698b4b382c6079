"""A step has its own random numbers, and leaves the program's alone: torch's, NumPy's and Python's."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fzero.runtime.backend.collective_check import digest
from fzero.runtime.local.settings import seed_python_and_numpy


@contextlib.contextmanager
def keeping_rng(device: torch.device) -> Iterator[None]:
    """Put the global random number generators back as they were, on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_rng(device: torch.device, seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    seed_python_and_numpy(seed)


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
