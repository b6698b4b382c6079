"""Triton is used only where it can launch."""

import warnings

import pytest
import torch

from fzero.kernels import dispatch

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _nothing_cached(monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda *args, **options: None)  # which is for a GPU
    dispatch.uses_triton.cache_clear()
    yield
    dispatch.uses_triton.cache_clear()


def test_without_a_compiler_it_says_so_once(monkeypatch):
    def launch(tensors):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr("fzero.kernels.norms_triton.launch", launch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [dispatch.uses_triton(torch.device("cuda", 0)) for _ in range(3)] == [False] * 3
    assert len(caught) == 1 and "Failed to find C compiler" in str(caught[0].message)


def test_a_full_gpu_is_not_taken_for_a_missing_compiler(monkeypatch):
    errors = [torch.OutOfMemoryError()]

    def launch(tensors):
        if errors:
            raise errors.pop()

    monkeypatch.setattr("fzero.kernels.norms_triton.launch", launch)
    with pytest.raises(torch.OutOfMemoryError):
        dispatch.uses_triton(torch.device("cuda", 0))
    assert dispatch.uses_triton(torch.device("cuda", 0))
