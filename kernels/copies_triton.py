"""The Triton kernel for `copies.reference`. Only CUDA runs import this file."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from .table import (
    BLOCK,
    CHUNK,
    TYPES,
    Table,
    aligned,
    chunks,
    find,
    has_memory,
    misalignment,
    pointer,
    split,
    store,
    to_read,
    to_write,
)

MANY_ROWS = 4096


@triton.jit
def _block(
    target: tl.tensor, source: tl.tensor, scale: tl.tensor, mask: tl.tensor, WIDE: tl.constexpr, ADD: tl.constexpr
) -> None:
    value = tl.load(source, mask=mask).to(WIDE)
    if scale is not None:
        value = tl.where(scale == 0, 0.0, value * scale.to(WIDE))
    if ADD:
        value += tl.load(target, mask=mask).to(WIDE)
    store(target, value, mask)


@triton.jit(do_not_specialize=["count", "factor"])
def kernel(
    table: tl.tensor,
    count: tl.tensor,
    factor: tl.tensor,
    TARGET: tl.constexpr,
    SOURCE: tl.constexpr,
    WIDE: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    column, chunk = find(table, count)
    width = tl.load(column + count)
    chunks_in_row = (width + CHUNK - 1) // CHUNK
    row = chunk // chunks_in_row
    start = chunk % chunks_in_row * CHUNK
    target = pointer(column + 2 * count, row * tl.load(column + 4 * count) + start, TARGET)
    source = pointer(column + 3 * count, row * tl.load(column + 5 * count) + start, SOURCE)
    scale = None if factor is None else tl.load(factor)
    whole, end = split(width - start, misalignment(target) | misalignment(source))
    for offset in range(0, whole, BLOCK):
        at = offset + tl.arange(0, BLOCK)
        _block(aligned(target) + at, aligned(source) + at, scale, None, WIDE, ADD)
    for offset in range(whole, end, BLOCK):
        at = offset + tl.arange(0, BLOCK)
        _block(target + at, source + at, scale, at < end, WIDE, ADD)


def launch(
    pairs: Iterable[tuple[Tensor, Tensor]], device: torch.device, accumulate: bool, factor: Tensor | None
) -> list[tuple[Tensor, Tensor]]:
    """Copy the pairs that suit the kernel, and return the others."""
    groups, others = defaultdict(list), []
    for target, source in pairs:
        if _plain(target, device) and _plain(source, device) and (layout := _as_rows(target, source)):
            groups[target.dtype, source.dtype].append((target, source, *layout))
        else:
            others.append((target, source))
    for dtypes, group in groups.items():
        targets, sources, heights, widths, *strides = zip(*group, strict=True)
        programs = [height * in_row for height, in_row in zip(heights, chunks(widths), strict=True)]
        table = Table(programs, [widths, to_write(targets), to_read(sources), *strides], device)
        wide = tl.float64 if torch.float64 in dtypes else tl.float32
        table.launch(kernel, table.programs, factor, TYPES[dtypes[0]], TYPES[dtypes[1]], wide, bool(accumulate))
    return others


def _plain(x: Tensor, device: torch.device) -> bool:
    """Whether its values are simply the floats at its address."""
    ordinary = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_neg()
    return ordinary and x.dtype in TYPES and x.device == device and has_memory(x)


def _as_rows(target: Tensor, source: Tensor) -> tuple[int, int, int, int] | None:
    """A pair as contiguous rows: their number, their width, and each side's stride. None leaves the pair to torch."""
    if target.shape != source.shape:
        return None
    if target.is_contiguous() and source.is_contiguous():
        return 1, target.numel(), 0, 0
    height = target.shape[0]
    width = target.numel() // height
    if height > MANY_ROWS and width < BLOCK.value:  # a program for each row would mostly idle
        return None
    if _has_rows(target) and _has_rows(source) and target.stride(0) >= width:
        return height, width, target.stride(0), source.stride(0)
    return None


def _has_rows(x: Tensor) -> bool:
    """Whether each `x[i]` is contiguous, for a tensor of two or more dimensions."""
    if x.dim() == 2:
        return x.stride(1) == 1 or x.shape[1] == 1
    return x.dim() > 2 and x[0].is_contiguous()
