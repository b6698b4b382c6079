"""The Triton kernel for `adamw.reference`. Only CUDA runs import this file."""

import triton
import triton.language as tl
from torch import Tensor

from .adamw import Step

BLOCK = 1024


@triton.jit
def kernel(
    param: tl.tensor,
    grad: tl.tensor,
    mu: tl.tensor,
    nu: tl.tensor,
    length: tl.tensor,
    grad_scale: float,
    l2: float,
    beta1: float,
    rest1: float,
    beta2: float,
    rest2: float,
    shrink: float,
    step_size: float,
    nu_correction: float,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < length
    p = tl.load(param + offsets, mask=inside).to(tl.float32)
    g = tl.load(grad + offsets, mask=inside).to(tl.float32) * grad_scale + l2 * p
    m = beta1 * tl.load(mu + offsets, mask=inside).to(tl.float32) + rest1 * g
    v = beta2 * tl.load(nu + offsets, mask=inside).to(tl.float32) + rest2 * g * g
    p = p * shrink - step_size * m / (tl.sqrt_rn(v) / nu_correction + eps)
    tl.store(param + offsets, p, mask=inside)
    tl.store(mu + offsets, m, mask=inside)
    tl.store(nu + offsets, v, mask=inside)


def launch(param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, step: Step) -> None:
    # 1 - beta is taken here, in float64: in float32, 1 - 0.999 is off by 1e-5 of itself.
    betas = step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2
    scalars = step.grad_scale, step.l2, *betas, step.shrink, step.step_size, step.nu_correction, step.eps
    grid = (triton.cdiv(param.numel(), BLOCK),)
    kernel[grid](param, grad, mu, nu, param.numel(), *map(float, scalars), BLOCK=BLOCK)
