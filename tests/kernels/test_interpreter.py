"""Without a GPU, the Triton kernels run in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.harness import needs_triton


@pytest.mark.long
@needs_triton
@pytest.mark.hypothesis
def test_the_kernels_in_the_interpreter():
    """In a process of its own, because Triton chooses between interpreter and compiler at import."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        "interpreted",
        Path(__file__).parent,
    ]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.long
def test_the_cpu_paths_need_no_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch
from fzero.kernels import adamw, copies, norms
param, grad, mu, nu = torch.ones(4, 3)
adamw.update([param], [grad], [mu], [nu], adamw.Step(1, 0.1, 0.9, 0.999, 1e-8, 0, True, 1.0))
copies.copy([mu, nu], [param, param])
assert norms.squared_norms([mu]) < 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)
