"""The kernels compile for real GPUs, from the arguments that a real call passes. No GPU is needed."""

import re
from types import SimpleNamespace

import pytest
import torch

from fzero.kernels import adamw, dispatch, quantize
from tests.kernels.harness import CALLS, STEP, intercept_launches, needs_triton

pytestmark = needs_triton

VECTOR = r"\.(?:v4\.[bfu]32|v2\.[bfu]64)\b"  # 128 bits


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, cache, monkeypatch):
    """The list of the compiled kernels that calls would have launched."""
    from triton.backends.compiler import GPUTarget

    def compile_only(kernel, grid, *arguments, **options):
        kernels.append(kernel.run(*arguments, grid=grid, warmup=True, **options))
        assert kernels[-1].asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{request.param}" in kernels[-1].asm["ptx"]

    kernels = []
    gpu = SimpleNamespace(
        get_current_device=lambda: request.param,  # Triton keeps a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(dispatch, "uses_triton", lambda device: True)
    intercept_launches(monkeypatch, compile_only)
    return kernels


def columns(dtype, other=None, count=2, length=5):
    return [list(torch.ones(count, length, dtype=kind)) for kind in (dtype, other or dtype, dtype, dtype)]


def bytes_moved(ptx, access):
    """By one thread in unmasked 128-bit accesses. A masked one could be unaligned, so there must be none."""
    assert not re.search(rf"@%p\d+\s+{access}\.global\S*{VECTOR}", ptx)
    return 16 * len(re.findall(rf"{access}\.global\S*{VECTOR}", ptx))


@pytest.mark.long
@pytest.mark.parametrize(
    ("call", "dtype", "other", "read", "written"),  # in bytes for each element
    [
        ("adamw", torch.float32, torch.float32, 16, 12),
        ("adamw", torch.bfloat16, torch.float32, 10, 6),
        ("adamw", torch.float64, torch.float64, 32, 24),
        ("norms", torch.float32, torch.float32, 4, 0),
        ("norms", torch.float16, torch.float16, 2, 0),
        ("copy", torch.bfloat16, torch.float32, 4, 2),
        ("copy", torch.bfloat16, torch.float64, 8, 2),
        ("accumulate", torch.float32, torch.bfloat16, 6, 4),
    ],
    ids=str,
)
def test_whole_blocks_move_128_bits_at_a_time(compiled, call, dtype, other, read, written):
    CALLS[call](*columns(dtype, other))
    ptx = compiled[0].asm["ptx"]
    assert bytes_moved(ptx, "ld") >= 8 * read  # a thread has 8 elements of a block
    assert bytes_moved(ptx, "st") >= 8 * written
    assert not re.search(r"\b(atom|red)\.", "".join(kernel.asm["ptx"] for kernel in compiled))
    if dtype == torch.bfloat16:
        assert set(re.findall(r"cvt\.(\w+)\.bf16(?:x2)?\.f32", ptx)) == {"rn"}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("call", CALLS)
def test_other_counts_and_lengths_do_not_recompile(compiled, call):
    for count, length in ((2, 5), (1, 1), (16, 16), (17, 10_000)):
        a, b, c, d = columns(torch.float32, torch.bfloat16 if call == "accumulate" else None, count, length)
        CALLS[call](a, b, c[::-1], d)  # which also moves the factor off its alignment
    assert len({id(kernel) for kernel in compiled}) == (2 if call == "norms" else 1)


def test_other_steps_do_not_recompile(compiled):
    for step in (STEP, STEP._replace(number=16, lr=1, weight_decay=0, decoupled=False, grad_scale=1)):
        adamw.update(*columns(torch.float32), step)
    assert compiled[0] is compiled[1]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.bfloat16), (4, torch.float32)], ids=str)
def test_quantising_compiles_once_and_rounds_as_its_reference_does(compiled, bits, dtype):
    for count, length in ((2, 5), (1, 1), (16, 4096)):
        coded = quantize.encode(torch.ones(count, length, dtype=dtype), bits)
        quantize.decode(coded, length, bits, dtype)
        quantize.add_decoded(torch.zeros(length, dtype=torch.float32), coded, bits, skip=count - 1)
    assert len({id(kernel) for kernel in compiled}) == 3
    ptx = "".join(kernel.asm["ptx"] for kernel in compiled)
    assert "div.rn" in ptx and not re.search(r"\b(fma\.|div\.(full|approx))", ptx)
