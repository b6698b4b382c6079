"""The Triton kernels for `norms.reference`. Only CUDA runs import this file.

One sums each chunk, and the other adds up a tensor's chunks in float64. Unlike atomics, that fixes the order.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import positions_by_key
from .table import BLOCK, CHUNK, TYPES, Table, aligned, chunks, find, has_memory, misalignment, pointer, split, to_read


@triton.jit(do_not_specialize=["count"])
def sum_chunks(table: tl.tensor, count: tl.tensor, partials: tl.tensor, TYPE: tl.constexpr, WIDE: tl.constexpr) -> None:
    column, chunk = find(table, count)
    start = chunk * CHUNK
    values = pointer(column + 2 * count, start, TYPE)
    whole, end = split(tl.load(column + count) - start, misalignment(values))
    sums = tl.zeros([BLOCK], WIDE)
    for offset in range(0, whole, BLOCK):
        x = tl.load(aligned(values) + (offset + tl.arange(0, BLOCK))).to(WIDE)
        sums += x * x
    for offset in range(whole, end, BLOCK):
        at = offset + tl.arange(0, BLOCK)
        x = tl.load(values + at, mask=at < end, other=0.0).to(WIDE)
        sums += x * x
    tl.store(partials + tl.program_id(0), tl.sum(sums, 0))


@triton.jit(do_not_specialize=["count"])
def sum_tensors(table: tl.tensor, count: tl.tensor, partials: tl.tensor, results: tl.tensor) -> None:
    column = table + tl.program_id(0)
    own = partials + tl.load(column)
    end = ((tl.load(column + count) + CHUNK - 1) // CHUNK).to(tl.int32)
    sums = tl.zeros([BLOCK], tl.float64)
    for offset in range(0, end, BLOCK):
        at = offset + tl.arange(0, BLOCK)
        sums += tl.load(own + at, mask=at < end, other=0.0)
    tl.store(results + tl.load(column + 3 * count), tl.sum(sums, 0))


def launch(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's sum of squares, as a float64 vector. It takes two launches for each dtype."""
    device = tensors[0].device
    if len(set(map(Tensor.get_device, tensors))) > 1:
        raise ValueError("The tensors must be on one device.")
    results = torch.empty(len(tensors), dtype=torch.float64, device=device)
    for dtype, positions in positions_by_key(tensor.dtype for tensor in tensors).items():
        group = [tensors[i].contiguous() if has_memory(tensors[i]) else tensors[i].new_empty(0) for i in positions]
        lengths = list(map(Tensor.numel, group))
        table = Table(chunks(lengths), [lengths, to_read(group), positions], device)
        partials = torch.empty(table.programs, dtype=torch.float64, device=device)
        wide = tl.float64 if dtype == torch.float64 else tl.float32
        table.launch(sum_chunks, table.programs, partials, TYPES[dtype], wide)
        table.launch(sum_tensors, table.count, partials, results)
    return results
