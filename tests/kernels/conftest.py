import pytest
import torch

from fzero.kernels import dispatch
from tests.kernels.harness import INTERPRETING, round_to_nearest

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


def _device(request, monkeypatch):
    if request.param == "cuda":
        pytest.importorskip("triton")
    if request.param != "interpreted":
        return request.param
    monkeypatch.setattr(dispatch, "uses_triton", lambda device: True)
    monkeypatch.setattr("triton.runtime.interpreter._convert_float", round_to_nearest)
    return "cpu"


@pytest.fixture(params=["interpreted"] if INTERPRETING else ["cpu", CUDA])
def device(request, monkeypatch):
    """Each way that a call can run. test_interpreter.py starts the process that interprets."""
    return _device(request, monkeypatch)


@pytest.fixture(params=["interpreted"] if INTERPRETING else [CUDA])
def triton_device(request, monkeypatch):
    return _device(request, monkeypatch)
