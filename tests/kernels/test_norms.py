import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fzero.kernels import norms
from tests.kernels.harness import FLOATS, floats, lengths, offsets

leaves = st.lists(st.tuples(lengths, floats, offsets), min_size=1, max_size=5)


def among_nans(length, dtype, offset, device):
    """So that reading outside it shows. Its squares overflow float16."""
    buffer = torch.full((length + 16,), math.nan, dtype=dtype, device=device)
    return buffer[offset : offset + length].normal_(std=1000)


def check(tensors):
    actual = norms.squared_norms(tensors)
    assert (actual.shape, actual.dtype, actual.device) == ((len(tensors),), torch.float64, tensors[0].device)
    for entry, tensor in zip(actual, tensors, strict=True):
        bound = 1e-14 if tensor.dtype == torch.float64 else 1e-6
        torch.testing.assert_close(entry, norms.reference(tensor), rtol=bound, atol=0)
    return actual


@given(leaves)
def test_each_entry_is_the_reference(device, leaves):
    check([among_nans(*leaf, device) for leaf in leaves])


@given(leaves, st.sampled_from([math.nan, math.inf, -math.inf]), st.data())
def test_only_the_tensor_with_an_inf_or_nan_is_not_finite(device, leaves, poison, data):
    tensors = [among_nans(length + 1, dtype, offset, device) for length, dtype, offset in leaves]
    victim = data.draw(st.integers(0, len(tensors) - 1))
    tensors[victim][data.draw(st.just(-1) | st.integers(0, len(tensors[victim]) - 1))] = poison
    assert norms.squared_norms(tensors).isfinite().tolist() == [i != victim for i in range(len(tensors))]


def test_any_shape_and_the_same_bits_each_time(device):
    tensors = [torch.randn(shape, dtype=torch.float32, device=device) for shape in [(0, 3), (), (3, 70, 101), (0,)]]
    assert torch.equal(check(tensors), check(tensors))


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_rounding_does_not_build_up(device, dtype):
    """Equal terms are the worst case: a running float32 sum of these is off by 1e-5 or more."""
    check([torch.full((norms.PIECE + 777,), 0.1, dtype=dtype, device=device)])


def test_zeros_that_have_no_memory(device):
    (zeros,) = torch.autograd.grad((x := torch.ones(5, device=device, requires_grad=True)).sgn().sum(), x)
    assert zeros.data_ptr() == 0 and norms.squared_norms([zeros, x]).tolist() == [0, 5]
