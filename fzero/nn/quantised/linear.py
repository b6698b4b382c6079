"""bitsandbytes' 4-bit linear layer, on weights that can be sharded. The kernels are bitsandbytes' own.

Its own layer keeps the scales outside the parameters, where they would not be sharded. And its backward keeps the
weight outside autograd's saved tensors, where a gathered one could not be freed.
"""

from collections.abc import Collection
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.errors import UsageError
from fzero.nn.quantised.packing import Packing
from fzero.training.params.placeholder import Placeholder, Source


class Linear4bit(bnb.nn.Linear4bit):
    """Its parameters are the codes, the bias and the scales. It is made from bitsandbytes' layer, by `take_over`."""

    packing: Packing

    @classmethod
    def take_over(cls, layer: Any, packing: Packing, codes: Tensor, scales: Tensor) -> None:
        """Turn bitsandbytes' `layer` into one of these, in place."""
        layer.__class__, layer.packing, layer.quant_state = cls, packing, None
        torch_private.parameter_table(layer).update({"weight": codes, layer.scales_name: scales})

    def hand_back(self) -> None:
        """Become bitsandbytes' own layer again, which peft can merge and transformers can save."""
        codes, scales = self.packed
        table, packing = torch_private.parameter_table(self), self.packing
        del table[self.scales_name], self.packing
        self.__class__ = bnb.nn.Linear4bit
        # That kernel rounds the scales for good, and a layer that has used it is saved wrongly.
        self.support_avx512bf16_for_cpu = False
        codes, state = packing.unpack_codes(codes), packing.stored_scales(scales)
        table["weight"] = bnb.nn.Params4bit.from_prequantized(codes, state, device=codes.device, module=self)
        if self.bias is not None and not self.bias.requires_grad:  # its forward casts the bias in place
            table["bias"] = nn.Parameter(self.bias.detach(), requires_grad=False)

    @property
    def scales_name(self) -> str:
        """It says the type, so that a checkpoint of nf4 weights does not load as fp4, whose shapes are the same."""
        return f"{self.packing.quant_type}_scales"

    @property
    def packed(self) -> tuple[Tensor, Tensor]:
        """The codes and the scales."""
        table = torch_private.parameter_table(self)
        return table["weight"], table[self.scales_name]

    @property
    @torch_private.uncompiled
    def weight(self) -> "Params4bit":
        codes, scales = self.packed
        source = _PackedWeight(self.packing, codes, scales)
        return Params4bit(source, 0, source.outline(0), codes.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, Params4bit) and value.source.codes is self.packed[0]):  # DoRA assigns it to itself
            raise UsageError(
                "A 4-bit weight cannot be replaced here, as merging an adapter or OLoRA would. "
                "Do that on apply.bind(fz.unshard(params)), or in plain transformers before fz.functional."
            )

    _save_to_state_dict = nn.Linear._save_to_state_dict  # the parameters as they are, without reading any

    @torch_private.uncompiled  # the compiler takes no Function with a `jvp`
    def forward(self, x: Tensor) -> Tensor:
        dtype, bias = self.compute_dtype or x.dtype, self.bias
        # The kernel adds a constant bias. One that may be differentiated or batched is left to torch.
        is_transformed = torch_private.in_transform() or torch_private.in_dual_level()
        is_fused = bias is not None and not bias.requires_grad and not is_transformed
        fused = bias.to(dtype, copy=True) if is_fused else None
        y = _Product.apply(x.to(dtype), fused, *self.packed, self.packing, False)
        return (y if bias is None or is_fused else y + bias.to(dtype)).to(x.dtype)


class _Product(torch.autograd.Function):
    """`x @ weight.T + bias`, or with `transposed`, `x @ weight`. Only `x` is differentiated.

    Each rule is a `_Product` again, so that derivatives of any order save only the packed weight.
    """

    @staticmethod
    def forward(
        x: Tensor, bias: Tensor | None, codes: Tensor, scales: Tensor, packing: Packing, transposed: bool
    ) -> Tensor:
        codes, state = packing.unpack_codes(codes), packing.unpack_scales(scales)
        if transposed:
            return x @ bnb.functional.dequantize_4bit(codes, state).to(x.dtype)
        return bnb.matmul_4bit(x.detach(), codes, state, bias=bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, _, codes, scales, ctx.packing, ctx.transposed = inputs
        ctx.save_for_backward(codes, scales)
        ctx.save_for_forward(codes, scales)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Product.apply(grad, None, *ctx.saved_tensors, ctx.packing, not ctx.transposed), *[None] * 5

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _Product.apply(tangent, None, *ctx.saved_tensors, ctx.packing, ctx.transposed)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], x: Tensor, *others: Any) -> tuple[Tensor, int]:
        if in_dims[0] is None or any(dim is not None for dim in in_dims[1:]):
            raise UsageError("vmap cannot map over 4-bit weights. Give them in_dims=None, or use a loop.")
        return _Product.apply(x.movedim(in_dims[0], 0), *others), 0


class _PackedWeight(Source):
    """The source of a layer's `weight`."""

    writable = False

    def __init__(self, packing: Packing, codes: Tensor, scales: Tensor) -> None:
        self.packing, self.codes, self.scales = packing, codes, scales

    def fetch(self, positions: Collection[int]) -> dict[int, Tensor]:
        return {0: self.packing.unpack_codes(self.codes)}

    def memory_of(self, position: int) -> Tensor | None:
        return None if type(self.codes) is Placeholder else self.fetch([0])[0]

    def outline(self, position: int) -> Tensor:
        with torch_private.plain_operations():
            return self.packing.unpack_codes(self.packing.outlines()[0])

    def name(self, position: int) -> str:
        return "a 4-bit weight"


class Params4bit(Placeholder, nn.Parameter):
    """A layer's `weight` as other code expects it. peft knows it by this class name.

    It is a placeholder, since peft asks each layer for its settings, and that must not read or quantise the weight.
    """

    source: _PackedWeight

    quant_state = property(lambda self: self.source.packing.unpack_scales(self.source.scales))
    quant_type = property(lambda self: self.source.packing.quant_type)
    quant_storage = property(lambda self: self.source.packing.storage)
    blocksize = property(lambda self: self.source.packing.blocksize)
    compress_statistics = property(lambda self: self.source.packing.nested_blocksize is not None)
