"""Which tensors go to Triton, and which can share a launch."""

import functools
import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)


@functools.cache
def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None and _can_launch(device)


def _can_launch(device: torch.device) -> bool:
    """Try to launch a small kernel, and warn if that fails.

    torch installs Triton whether or not it can work. Its first launch needs a C compiler and Python's headers.
    """
    try:
        from .norms_triton import launch

        launch([torch.ones(1, dtype=torch.float32, device=device)])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(
            f"Triton cannot launch a kernel ({error!r}), so fzero uses torch's operations, which are slower. "
            "Install gcc and Python's headers (python3-dev), and check with python -m fzero.doctor.",
            stacklevel=1,
        )
        return False
    return True


def positions_by_key(keys: Iterable[Key]) -> dict[Key, list[int]]:
    """The positions at which each distinct key occurs."""
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return positions
