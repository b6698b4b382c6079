"""The Triton kernel for `adamw.reference`. Only CUDA runs import this file."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .adamw import Step
from .table import (
    BLOCK,
    CHUNK,
    TYPES,
    Table,
    aligned,
    chunks,
    find,
    misalignment,
    pointer,
    split,
    store,
    to_read,
    to_write,
    upload,
)


@triton.jit
def _block(
    param: tl.tensor, grad: tl.tensor, mu: tl.tensor, nu: tl.tensor, scalars: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> None:
    grad_scale, l2, beta1, rest1, beta2, rest2, shrink, step_size, nu_correction, eps = scalars
    p = tl.load(param + at, mask=mask).to(eps.dtype)
    g = tl.load(grad + at, mask=mask).to(eps.dtype) * grad_scale + l2 * p
    m = beta1 * tl.load(mu + at, mask=mask).to(eps.dtype) + rest1 * g
    v = beta2 * tl.load(nu + at, mask=mask).to(eps.dtype) + rest2 * g * g
    root = tl.sqrt(v) if eps.dtype == tl.float64 else tl.sqrt_rn(v)  # in float32, sqrt is approximate
    store(param + at, p * shrink - step_size * m / (root / nu_correction + eps), mask)
    store(mu + at, m, mask)
    store(nu + at, v, mask)


@triton.jit(do_not_specialize=["count"])
def kernel(
    table: tl.tensor,
    count: tl.tensor,
    numbers: tl.tensor,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    MU: tl.constexpr,
    NU: tl.constexpr,
) -> None:
    scalars = (
        tl.load(numbers),
        tl.load(numbers + 1),
        tl.load(numbers + 2),
        tl.load(numbers + 3),
        tl.load(numbers + 4),
        tl.load(numbers + 5),
        tl.load(numbers + 6),
        tl.load(numbers + 7),
        tl.load(numbers + 8),
        tl.load(numbers + 9),
    )
    column, chunk = find(table, count)
    start = chunk * CHUNK
    param = pointer(column + 2 * count, start, PARAM)
    mu = pointer(column + 3 * count, start, MU)
    nu = pointer(column + 4 * count, start, NU)
    grad = pointer(column + 5 * count, start, GRAD)
    misaligned = misalignment(param) | misalignment(grad) | misalignment(mu) | misalignment(nu)
    whole, end = split(tl.load(column + count) - start, misaligned)
    for offset in range(0, whole, BLOCK):
        _block(aligned(param), aligned(grad), aligned(mu), aligned(nu), scalars, offset + tl.arange(0, BLOCK), None)
    for offset in range(whole, end, BLOCK):
        at = offset + tl.arange(0, BLOCK)
        _block(param, grad, mu, nu, scalars, at, at < end)


def launch(
    params: Sequence[Tensor], grads: Sequence[Tensor], mus: Sequence[Tensor], nus: Sequence[Tensor], step: Step
) -> None:
    """Update all the parameters and moments in one launch. Each of the four lists has one dtype."""
    device = params[0].device
    lengths = list(map(Tensor.numel, params))
    grads = list(map(Tensor.contiguous, grads))
    # The kernel sees only addresses, so a mistake here would overwrite other tensors.
    if not all(map(Tensor.is_contiguous, [*params, *mus, *nus])):
        raise ValueError("Parameters and moments must be contiguous.")
    others = [*grads, *mus, *nus]
    sizes_match = list(map(Tensor.numel, others)) == 3 * lengths
    if not sizes_match or set(map(Tensor.get_device, others)) != {params[0].get_device()}:
        raise ValueError("A gradient and its moments must have their parameter's size and device.")
    table = Table(chunks(lengths), [lengths, to_write(params), to_write(mus), to_write(nus), to_read(grads)], device)
    # 1 - beta is taken here, in float64: in float32, 1 - 0.999 is off by 1e-5 of itself.
    betas = step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2
    scalars = step.grad_scale, step.l2, *betas, step.shrink, step.step_size, step.nu_correction, step.eps
    # The scalars go in a tensor, since as arguments they would be float32. The kernel computes in that tensor's dtype.
    numbers = upload(np.array(scalars, np.float64 if params[0].dtype == torch.float64 else np.float32), device)
    table.launch(kernel, table.programs, numbers, *(TYPES[each[0].dtype] for each in (params, grads, mus, nus)))
