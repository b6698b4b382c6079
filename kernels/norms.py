"""Sums of squares of many tensors, which also show whether each is finite."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import dispatch

# Torch's float32 norm and dot are off by up to 1e-3 over millions of elements. Norms of short rows, added up in
# float64, are off by 1e-7 and about as fast.
ROW = 256
SHORT = 1 << 12  # up to here one dot is accurate, and cheaper
PIECE = 1 << 18  # 16-bit tensors are widened a piece at a time, which stays in the cache


def reference(tensor: Tensor) -> Tensor:
    """What the kernel computes for one tensor."""
    return tensor.double().square().sum()


@torch.no_grad()
def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each contiguous tensor's sum of squares, as a float64 vector on their device. It never waits for a GPU.

    An entry is not finite if its tensor has an inf or a NaN, or squares beyond the range of float32 (or float64).
    """
    if dispatch.uses_triton(tensors[0].device):
        from .norms_triton import launch

        return launch(tensors)
    if tensors[0].is_cpu:
        return torch.tensor([_on_cpu(tensor) for tensor in tensors], dtype=torch.float64, device="cpu")
    return torch.stack([reference(tensor) for tensor in tensors])


def _on_cpu(tensor: Tensor) -> float:
    flat, length = tensor.flatten(), tensor.numel()
    if flat.itemsize < 4:
        return _on_cpu(flat.float()) if length <= PIECE else sum(map(_on_cpu, flat.split(PIECE)))
    if length <= SHORT:
        return flat.dot(flat).item()
    if rest := length % ROW:
        return _on_cpu(flat[:-rest]) + _on_cpu(flat[-rest:])
    rows = torch.linalg.vector_norm(flat.view(-1, ROW), dim=1).double()
    return rows.dot(rows).item()
