"""The Triton kernels for `quantize`'s references. Only CUDA runs import this file. A program takes TILE groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import quantize

GROUP = tl.constexpr(quantize.GROUP)
TILE = tl.constexpr(16)


@triton.jit
def _tile(length: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's number of groups, this program's groups, and their elements."""
    group = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    return (length.to(tl.int64) + GROUP - 1) // GROUP, group, group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def _addresses(row: tl.tensor, groups: tl.tensor, group: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of these groups' scales, and of their codes."""
    WIDTH: tl.constexpr = GROUP * BITS // 8
    codes = row + 4 * groups + group[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return row.to(tl.pointer_type(tl.float32)) + group, codes


@triton.jit(do_not_specialize=["length", "stride"])
def encode(
    rows: tl.tensor, coded: tl.tensor, length: tl.tensor, stride: tl.tensor, BITS: tl.constexpr, LEVELS: tl.constexpr
) -> None:
    groups, group, at = _tile(length)
    row = tl.program_id(1).to(tl.int64)
    x = tl.load(rows + row * length + at, mask=at < length, other=0.0).to(tl.float32)
    scale = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1)  # tl.max passes over a NaN
    ratio = tl.div_rn(x, tl.broadcast_to(scale[:, None], (TILE, GROUP)))
    codes = (tl.where(ratio == ratio, ratio, 0.0) * LEVELS + (LEVELS + 0.5)).to(tl.int32)
    if BITS == 4:
        low, high = tl.split(tl.reshape(codes, (TILE, GROUP // 2, 2)))
        codes = low + 16 * high
    scales_at, codes_at = _addresses(coded + row * stride, groups, group, BITS)
    tl.store(scales_at, scale, mask=group < groups)
    tl.store(codes_at, codes.to(tl.uint8), mask=group[:, None] < groups)


@triton.jit
def _decoded(
    row: tl.tensor, groups: tl.tensor, group: tl.tensor, BITS: tl.constexpr, LEVELS: tl.constexpr
) -> tl.tensor:
    scales_at, codes_at = _addresses(row, groups, group, BITS)
    codes = tl.load(codes_at, mask=group[:, None] < groups, other=0).to(tl.int32)
    if BITS == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    ratio = tl.div_rn((codes - LEVELS).to(tl.float32), tl.full((TILE, GROUP), LEVELS, tl.float32))
    return ratio * tl.load(scales_at, mask=group < groups, other=0.0)[:, None]


@triton.jit(do_not_specialize=["length", "stride"], do_not_specialize_on_alignment=["coded"])
def decode(
    rows: tl.tensor, coded: tl.tensor, length: tl.tensor, stride: tl.tensor, BITS: tl.constexpr, LEVELS: tl.constexpr
) -> None:
    groups, group, at = _tile(length)
    row = tl.program_id(1).to(tl.int64)
    tl.store(rows + row * length + at, _decoded(coded + row * stride, groups, group, BITS, LEVELS), mask=at < length)


@triton.jit(do_not_specialize=["length", "stride", "count", "skip"], do_not_specialize_on_alignment=["coded"])
def add_decoded(
    total: tl.tensor,
    coded: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    groups, group, at = _tile(length)
    sums = tl.load(total + at, mask=at < length, other=0.0)
    for row in range(count):
        if row != skip:
            sums += _decoded(coded + row * stride.to(tl.int64), groups, group, BITS, LEVELS)
    tl.store(total + at, sums, mask=at < length)


def launch(kernel: triton.JITFunction, rows: Tensor, coded: Tensor, bits: int, *more: int) -> None:
    """Run one of these kernels over `rows`, which must be contiguous.

    Products and sums are not fused, so that they round as the references' do.
    """
    count, length = rows.shape
    with torch.cuda.device_of(rows):  # Triton launches on the current device
        kernel[(triton.cdiv(quantize.groups_in(length), TILE.value), count)](
            rows, coded, length, coded.stride(0), *more, bits, quantize.LEVELS[bits], enable_fp_fusion=False
        )
