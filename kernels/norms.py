"""Sums of squares of many tensors, which also show whether each is finite."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A float32 dot product loses accuracy with its length, so longer tensors are added up piecewise in float64.
PIECE = 1 << 16


def reference(tensor: Tensor) -> Tensor:
    """What the kernel computes for one tensor."""
    return tensor.double().square().sum()


@torch.no_grad()
def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each contiguous tensor's sum of squares, as a float64 vector on their device. It never waits for a GPU.

    An entry is not finite if its tensor has an inf or a NaN, or squares beyond the range of float32 (or float64).
    """
    if tensors[0].is_cpu:
        return torch.tensor([_on_cpu(tensor) for tensor in tensors], dtype=torch.float64, device="cpu")
    return torch.stack([reference(tensor) for tensor in tensors])


def _on_cpu(tensor: Tensor) -> float:
    flat = tensor.flatten()
    if flat.numel() > PIECE:
        return sum(map(_on_cpu, flat.split(PIECE)))
    if flat.itemsize < 4:
        flat = flat.float()
    return flat.dot(flat).item()
