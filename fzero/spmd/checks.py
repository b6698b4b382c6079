"""Checking that values which must be equal across ranks are. A check may raise, but never changes a number."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from fzero.ranks.agreement import digest
from fzero.ranks.grid import Axes
from fzero.ranks.rank import Rank
from fzero.ranks.transport import host_memory

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**20


def require_equal(rank: Rank, complaints: Mapping[str, Tensor], axes: Axes) -> None:
    """Raise each complaint, at the next read, whose tensor differs along `axes`. Ranks must have agreed."""
    if rank.grid.size(axes) == 1 or not complaints:
        return
    with rank.agreement.committed():
        prints = torch.stack([_fingerprint(tensor).to(rank.device) for tensor in complaints.values()])
        highest, inverted_lowest = rank.transport.all_reduce(torch.stack([prints, ~prints]), axes, "max").wait()
    for complaint, differs in zip(complaints, highest != ~inverted_lowest, strict=True):
        rank.check_later(differs, complaint)


def _fingerprint(tensor: Tensor) -> Tensor:
    """A hash of the values, computed where they are."""
    values = tensor.detach().resolve_conj().reshape(-1)
    if values.is_complex():
        values = torch.view_as_real(values).reshape(-1)
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        if chunk.is_floating_point() and chunk.itemsize > 1:  # all zeros are equal, and so are all NaNs
            chunk = torch.where(chunk.isnan(), torch.nan, chunk + 0.0)
        mixed = chunk.contiguous().view(_INTEGER_OF_WIDTH[chunk.itemsize]).long()
        mixed = mixed + torch.arange(start, start + len(chunk), device=chunk.device) * 0x2545F4914F6CDD1D
        for _ in range(2):  # int64 wraps around
            mixed = (mixed ^ (mixed >> 31)) * 0x5851F42D4C957F2D
        total += mixed.sum()
    return total


def checksum(value: Any) -> int:
    """A host-side hash of a leaf that every launched process claims to have."""
    if isinstance(value, np.ndarray):
        data = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return digest((value.shape, str(value.dtype), xxhash.xxh3_64_intdigest(data)))
    if isinstance(value, Tensor):
        if value.is_meta:
            return 0
        dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous()
        return digest((tuple(value.shape), value.dtype, xxhash.xxh3_64_intdigest(host_memory(dense))))
    return digest(value) if isinstance(value, bool | int | float | str | list | tuple) else 0
