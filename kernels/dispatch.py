"""Which tensors go to Triton, and which can share a launch."""

import functools
import importlib.util
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)


@functools.cache
def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def positions_by_key(keys: Iterable[Key]) -> dict[Key, list[int]]:
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return positions
