"""A 4-bit weight of bitsandbytes as two tensors of bytes, which are sharded, gathered and saved like any others.

The codes are bitsandbytes' own. The scales are all the tensors of its `QuantState`, end to end.
Both are uint8 whatever they hold, so that nothing that casts or trains a model's floats can touch them.
"""

import dataclasses
import functools
import math

import torch
from bitsandbytes.functional import QuantState, quantize_4bit, quantize_blockwise
from torch import Tensor

_ALIGNMENT = 16  # bytes; each tensor within the scales starts at a multiple, as vector loads on a GPU need
_F32 = torch.float32
# The elements that a CPU quantises at a time, since its kernel makes several float32 copies. Any block size divides it.
_PIECE = 2**16


@dataclasses.dataclass(frozen=True)
class Packing:
    """All that describes a 4-bit weight, other than its values."""

    shape: torch.Size
    dtype: torch.dtype  # of the weight that was quantised
    quant_type: str
    blocksize: int
    nested_blocksize: int | None  # with double quantisation
    storage: torch.dtype  # in which bitsandbytes shows the codes

    @classmethod
    def of(cls, state: QuantState, storage: torch.dtype) -> "Packing":
        nested_blocksize = state.state2.blocksize if state.nested else None
        return cls(torch.Size(state.shape), state.dtype, state.quant_type, state.blocksize, nested_blocksize, storage)

    @functools.cached_property
    def _parts(self) -> list[tuple[int, int, torch.dtype]]:
        """The first byte, the end and the dtype of each of the tensors that `_tensors_of` lists."""
        blocks = math.ceil(self.shape.numel() / self.blocksize)
        if self.nested_blocksize is None:
            sizes = [(16, _F32), (blocks, _F32)]
        else:
            groups = math.ceil(blocks / self.nested_blocksize)
            sizes = [(16, _F32), (blocks, torch.uint8), (256, _F32), (groups, _F32), (1, _F32)]
        parts, end = [], 0
        for count, dtype in sizes:
            start = _rounded_up(end, _ALIGNMENT)
            end = start + count * dtype.itemsize
            parts.append((start, end, dtype))
        return parts

    def outlines(self) -> tuple[Tensor, Tensor]:
        """Meta tensors like the codes and the scales."""
        code_bytes = _rounded_up(math.ceil(self.shape.numel() / 2), self.storage.itemsize)
        empty = functools.partial(torch.empty, dtype=torch.uint8, device="meta")
        return empty(code_bytes, 1), empty(self._parts[-1][1])

    def fits(self, codes: Tensor, state: QuantState) -> bool:
        """Whether these have the right sizes. The kernels do not check, and would read past their ends."""
        counts = [(end - start) // dtype.itemsize for start, end, dtype in self._parts]
        return codes.nbytes == self.outlines()[0].nbytes and [x.numel() for x in _tensors_of(state)] == counts

    def pack(self, codes: Tensor, state: QuantState) -> tuple[Tensor, Tensor]:
        """bitsandbytes' codes and their state, as the two tensors of bytes. The codes keep their memory."""
        scales = state.absmax.new_zeros(self._parts[-1][1], dtype=torch.uint8)
        for (start, end, dtype), tensor in zip(self._parts, _tensors_of(state), strict=True):
            scales[start:end].view(dtype).copy_(tensor.flatten())
        return codes.detach().flatten().view(torch.uint8).unsqueeze(1), scales

    def quantise(self, weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """`pack(*quantize_4bit(weight))`, bit for bit, with little memory beside the result."""
        values = weight.flatten()
        codes = torch.zeros_like(self.outlines()[0], device=device)
        absmax = torch.empty(math.ceil(len(values) / self.blocksize), dtype=_F32, device=device)
        size = _PIECE if device.type == "cpu" else len(values)
        for start in range(0, len(values), size):
            piece = values[start : start + size].to(device, self.dtype)
            own, state = quantize_4bit(piece, blocksize=self.blocksize, quant_type=self.quant_type)
            codes.narrow(0, start // 2, len(own)).copy_(own)
            absmax.narrow(0, start // self.blocksize, len(state.absmax)).copy_(state.absmax)
        offset = state2 = None
        if self.nested_blocksize is not None:
            offset = absmax.mean()
            absmax, state2 = quantize_blockwise(absmax - offset, blocksize=self.nested_blocksize)
        state = QuantState(absmax, self.shape, state.code, self.blocksize, self.quant_type, self.dtype, offset, state2)
        return self.pack(codes, state)

    def unpack_codes(self, codes: Tensor) -> Tensor:
        """The codes as bitsandbytes holds them. Of a placeholder, a view in a dtype is a real tensor."""
        return codes.view(-1).view(self.storage).unsqueeze(1)

    def unpack_scales(self, scales: Tensor) -> QuantState:
        """bitsandbytes' state, whose tensors are views of `scales`."""
        code, absmax, *nested = (scales[start:end].view(dtype) for start, end, dtype in self._parts)
        offset = state2 = None
        if nested:
            offset = nested[2][0]
            state2 = QuantState(nested[1], code=nested[0], blocksize=self.nested_blocksize, dtype=_F32)
        return QuantState(absmax, self.shape, code, self.blocksize, self.quant_type, self.dtype, offset, state2)

    def stored_scales(self, scales: Tensor) -> dict[str, Tensor]:
        """The tensors that bitsandbytes stores beside the codes, by name, each with memory of its own."""
        return {name: x.clone() for name, x in self.unpack_scales(scales).as_dict(packed=True).items()}


def _tensors_of(state: QuantState) -> list[Tensor]:
    nested = [state.state2.code, state.state2.absmax, state.offset] if state.nested else []
    return [state.code, state.absmax, *nested]


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
