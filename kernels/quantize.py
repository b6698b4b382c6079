"""Block quantisation: each group of 64 numbers travels as small integers and one float32 scale.

A coded row is bytes: the scales of all its groups, and then their codes, of which 4-bit ones are two to a byte.
A number x in a group whose largest magnitude is m comes back within m / (2 * LEVELS[bits]) of x, and float32's
rounding. Zero and m are exact. A group with an inf or a NaN comes back as all NaN, so an overflow is never hidden.
"""

import torch
from torch import Tensor

from . import dispatch

GROUP = 64
LEVELS = {8: 127, 4: 7}  # a code is in [-levels, levels], and is stored with `levels` added


def groups_in(length: int) -> int:
    return -(-length // GROUP)


def coded_bytes(length: int, bits: int) -> int:
    """The size of a row of `length` numbers once it is encoded."""
    return groups_in(length) * (4 + GROUP * bits // 8)


def reference_encode(rows: Tensor, bits: int) -> Tensor:
    """What the `encode` kernel computes."""
    count, length = rows.shape
    levels = LEVELS[bits]
    values = rows.float() if length % GROUP == 0 else torch.nn.functional.pad(rows.float(), (0, -length % GROUP))
    values = values.reshape(count, groups_in(length), GROUP)
    scales = values.abs().amax(2, keepdim=True).nan_to_num_(torch.inf, torch.inf)
    codes = (values / scales).nan_to_num_(0).mul_(levels).add_(levels + 0.5).to(torch.uint8).flatten(1)
    if bits == 4:
        codes = codes[:, 0::2] + 16 * codes[:, 1::2]
    return torch.cat([scales.view(torch.uint8).flatten(1), codes], 1)


def reference_decode(coded: Tensor, length: int, bits: int) -> Tensor:
    """What the `decode` kernel computes, in float32."""
    count, groups, levels = len(coded), groups_in(length), LEVELS[bits]
    scales = coded[:, : 4 * groups].reshape(count, groups, 4).contiguous().view(torch.float32)
    codes = coded[:, 4 * groups :]
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], 2)
    return codes.float().reshape(count, groups, GROUP).sub_(levels).div_(levels).mul_(scales).flatten(1)[:, :length]


@torch.no_grad()
def encode(rows: Tensor, bits: int) -> Tensor:
    """Quantise a matrix of floats into a matrix of bytes with as many rows."""
    coded = rows.new_empty(len(rows), coded_bytes(rows.shape[1], bits), dtype=torch.uint8)
    if not coded.numel():
        return coded
    if not dispatch.uses_triton(rows.device):
        return reference_encode(rows, bits)
    from . import quantize_triton as kernels

    kernels.launch(kernels.encode, rows.contiguous(), coded, bits)
    return coded


@torch.no_grad()
def decode(coded: Tensor, length: int, bits: int, dtype: torch.dtype) -> Tensor:
    """The rows of `length` numbers that `coded` stands for.

    `coded` may be some columns of a wider matrix, sliced at multiples of 4 bytes.
    """
    rows = coded.new_empty(len(coded), length, dtype=dtype)
    if not rows.numel():
        return rows
    if not dispatch.uses_triton(coded.device):
        return rows.copy_(reference_decode(coded, length, bits))
    from . import quantize_triton as kernels

    kernels.launch(kernels.decode, rows, coded, bits)
    return rows


@torch.no_grad()
def add_decoded(total: Tensor, coded: Tensor, bits: int, skip: int) -> None:
    """Add each decoded row but row `skip`, in order, to `total`: a contiguous float32 or float64 vector."""
    if not total.numel():
        return
    if dispatch.uses_triton(coded.device):
        from . import quantize_triton as kernels

        return kernels.launch(kernels.add_decoded, total[None], coded, bits, len(coded), skip)
    for index in range(len(coded)):
        if index != skip:
            total.add_(reference_decode(coded[index : index + 1], len(total), bits)[0])
