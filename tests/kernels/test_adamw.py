"""Without a GPU, the Triton kernel runs in Triton's interpreter and is compiled for real GPUs."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fzero.kernels import adamw
from tests.support.checks import assert_close

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")

steps = st.builds(
    adamw.Step,
    number=st.sampled_from([1, 2, 1000]),
    lr=st.sampled_from([0.1, 0.0]),
    beta1=st.sampled_from([0.9, 0.0]),
    beta2=st.sampled_from([0.999, 0.5]),
    eps=st.sampled_from([1e-8, 0.1]),
    weight_decay=st.sampled_from([0.3, 0.0]),
    decoupled=st.booleans(),
    grad_scale=st.sampled_from([0.37, 1.0, 2.0**-16]),
)
lengths = st.sampled_from([1025, 1, 5, 1024, 3000])
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def check(run, length, dtype, step, device="cpu"):
    """Against the reference, to a few roundings; and nothing past the end is written."""
    wide = torch.promote_types(dtype, torch.float32)
    columns = [torch.randn(length + 8, dtype=kind, device=device) for kind in (dtype, wide, dtype, dtype)]
    columns[3].abs_().add_(0.1)
    expected = [column.clone() for column in columns]
    adamw.reference(*(column[:length] for column in expected), step)
    run(*(column[:length] for column in columns), step)
    bound = 4 * torch.finfo(dtype).eps
    del columns[1], expected[1]
    torch.testing.assert_close(columns, expected, rtol=bound, atol=bound)


def update(param, grad, mu, nu, step):
    adamw.update([param], [grad], [mu], [nu], step)


@given(steps)
def test_the_reference_is_torchs_adam(step):
    param, grad, mu, nu = torch.randn(5), torch.randn(5), torch.randn(5), torch.rand(5)
    leaf = param.clone()
    leaf.grad = grad * step.grad_scale
    kind = torch.optim.AdamW if step.decoupled else torch.optim.Adam
    oracle = kind([leaf], step.lr, (step.beta1, step.beta2), step.eps, step.weight_decay, foreach=False)
    state = oracle.state[leaf] = {"step": torch.tensor(step.number - 1.0), "exp_avg": mu + 0, "exp_avg_sq": nu + 0}
    oracle.step()
    adamw.reference(param, grad, mu, nu, step)
    assert_close((param, mu, nu), (leaf, state["exp_avg"], state["exp_avg_sq"]))


@given(lengths, st.sampled_from([*FLOATS, torch.float64]), steps)
def test_the_cpu_path(length, dtype, step):
    check(update, length, dtype, step)


@needs_triton
def test_the_kernel_in_the_interpreter():
    """In a process of its own, because Triton chooses between interpreter and compiler at import."""
    program = f"import tests.conftest, {__name__} as tests; tests.interpreted()"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@given(lengths, st.sampled_from(FLOATS), steps)
def interpreted(length, dtype, step):
    from fzero.kernels.adamw_triton import launch

    check(launch, length, dtype, step)


@needs_triton
@pytest.mark.parametrize(("capability", "dtype"), [(80, "fp32"), (90, "fp32"), (90, "bf16")])
def test_the_kernel_compiles_for_gpus(capability, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton
    from fzero.kernels.adamw_triton import BLOCK, kernel
    from triton.backends.compiler import GPUTarget

    signature = dict.fromkeys(kernel.arg_names, "fp32") | dict.fromkeys(["param", "mu", "nu"], f"*{dtype}")
    signature |= {"grad": "*fp32", "length": "i64", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": BLOCK})
    assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@given(lengths, st.sampled_from([*FLOATS, torch.float64]), steps)
def test_the_cuda_path(length, dtype, step):
    assert adamw.uses_triton(torch.device("cuda"), dtype) == (dtype != torch.float64)
    check(update, length, dtype, step, "cuda")


def test_the_cpu_path_needs_no_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, fzero.kernels.adamw as adamw
param, *others = torch.ones(4, 3)
adamw.update([param], *([x] for x in others), adamw.Step(1, 0.1, 0.9, 0.999, 1e-8, 0, True, 1.0))
assert (param < 1).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
