"""What the tests of the kernels share."""

import functools
import os
import sys

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from fzero.kernels import adamw, copies, norms

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
STEP = adamw.Step(1, 0.1, 0.9, 0.999, 1e-8, 0.3, True, 0.5)

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")

floats = st.sampled_from(FLOATS)
lengths = st.sampled_from([1025, 0, 1, 5, 1024, 3000, 8192, 8193, 9300])  # around a block and a chunk
offsets = st.sampled_from([0, 0, 8, 1, 3, 4])  # in elements: 16 bytes apart or not, depending on the dtype

# Each takes four lists of tensors.
CALLS = {
    "adamw": lambda a, b, c, d: adamw.update(a, b, c, d, STEP),
    "norms": lambda a, b, c, d: norms.squared_norms(b),
    "copy": lambda a, b, c, d: copies.copy(a, b),
    "accumulate": lambda a, b, c, d: copies.copy(a, b, accumulate=True, factor=c[0][0]),
}


def round_to_nearest(bits, source, target, rounding):
    """For the interpreter, which truncates to bfloat16. GPUs round, as test_compiled.py checks."""
    source, target = ({"fp32": torch.float32, "bf16": torch.bfloat16}[kind.name] for kind in (source, target))
    converted = torch.frombuffer(bytearray(bits.tobytes()), dtype=source).to(target)
    return converted.view(torch.uint8).numpy().view(np.dtype(f"u{target.itemsize}")).reshape(bits.shape)


def intercept_launches(monkeypatch, launch):
    """Call `launch(kernel, grid, *arguments, **options)` in place of each `kernel[grid](*arguments, **options)`."""

    def bind(kernel, grid):
        return functools.partial(launch, kernel, grid)

    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", bind)
