"""The global random number generators: torch's, NumPy's and Python's."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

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
