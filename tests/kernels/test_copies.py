import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fzero.kernels import copies
from tests.kernels.harness import floats, lengths, offsets
from tests.support.checks import assert_equal

# With sources of 11 bits its products are exact in float32, so that a fused multiply-add changes nothing.
FACTOR = 0.5 + 2**-12

sides = st.tuples(floats, offsets, st.sampled_from([0, 8, 3]))  # the dtype, the start, and the gap between rows
pairs = st.lists(st.tuples(st.sampled_from([2, 1, 3]), lengths, sides, sides), max_size=3)
factors = st.sampled_from([None, FACTOR, 0.0, 1.0])

VIEWS = {
    "whole": lambda x: x[:2, :3].contiguous(),
    "columns": lambda x: x[:2, 1:4],
    "transposed": lambda x: x[:3, :2].T,
    "strided": lambda x: x[:2, ::2],
}


def rows_of(buffer, height, width, start, gap):
    return buffer.as_strided((height, width), (width + gap, 1), start)


def as_tensor(factor, device):
    return None if factor is None else torch.tensor(factor, dtype=torch.float32, device=device)


def check(targets, sources, **options):
    expected = [target.clone() for target in targets]
    for target, source in zip(expected, sources, strict=True):
        copies.reference(target, source, **options)
    copies.copy(targets, sources, **options)
    assert_equal(targets, expected)


@given(pairs, st.booleans(), factors)
def test_each_copy_is_exactly_the_reference(device, pairs, accumulate, factor):
    """And nothing outside the targets is written."""
    options = {"accumulate": accumulate, "factor": as_tensor(factor, device)}
    targets, sources, buffers, expected = [], [], [], []
    for height, width, (dtype, *place), (source_dtype, *source_place) in pairs:
        buffer, values = torch.randn(2, height * (width + 8) + 16, device=device)
        buffers.append(buffer.to(dtype, copy=True))
        expected.append(buffers[-1].clone())
        values = values.half() if factor == FACTOR else values
        sources.append(rows_of(values.to(source_dtype, copy=True), height, width, *source_place))
        targets.append(rows_of(buffers[-1], height, width, *place))
        copies.reference(rows_of(expected[-1], height, width, *place), sources[-1], **options)
    copies.copy(targets, sources, **options)
    assert_equal(buffers, expected)


@pytest.mark.parametrize("factor", [None, 1.0])
def test_a_sum_is_rounded_once(device, factor):
    """Cast first, the source would be 2**-8, and the tie would round down to 1."""
    targets = list(torch.ones(2, 3, dtype=torch.bfloat16, device=device))
    source = torch.full((3,), 2**-8 + 2**-20, dtype=torch.float32, device=device)
    copies.copy(targets, [source, source], accumulate=True, factor=as_tensor(factor, device))
    assert torch.cat(targets).tolist() == [1 + 2**-7] * 6


@pytest.mark.filterwarnings("ignore:invalid value")  # from numpy, in the interpreter
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("factor", [0.0, 2.0])
def test_a_factor_of_zero_hides_inf_and_nan(device, accumulate, factor):
    source = torch.tensor([math.nan, math.inf, -math.inf, 1], dtype=torch.float32, device=device).repeat(300)
    targets = [torch.ones_like(source), source.new_ones(2400)[::2]]
    copies.copy(targets, [source, source], accumulate=accumulate, factor=as_tensor(factor, device))
    assert_equal(targets, [(source * factor if factor else torch.zeros_like(source)) + accumulate] * 2)


@given(st.sampled_from(list(VIEWS)), st.sampled_from([*VIEWS, "expanded", "repeated"]), st.booleans(), factors)
def test_other_strides(device, target_view, source_view, accumulate, factor):
    views = VIEWS | {"expanded": lambda x: x[0, 0].expand(2, 3), "repeated": lambda x: x[0, :3].expand(2, 3)}
    a, b, c, d = torch.randn(4, 6, 6, dtype=torch.float16, device=device).float()
    targets = [views[target_view](a), b[:2, :4].unflatten(1, (2, 2)), b[2, ::2], b[3, 3], b[4:, :0]]
    sources = [views[source_view](c), d[:2, 2:].unflatten(1, (2, 2)), d[:3, 0], d[3, 3], d[4:, :0]]
    check(targets, sources, accumulate=accumulate, factor=as_tensor(factor, device))


@pytest.mark.parametrize(
    ("target", "source", "copied", "added", "doubled"),
    [
        (2**60, 2**53 + 1, 2**53 + 1, 2**60 + 2**53 + 1, 2**54),
        (2**40 + 1, 2.5, 2, 2**40 + 3, 5),
        (0.5, 3, 3, 3.5, 6),
        (True, False, False, True, False),
        (1j, 2 + 1j, 2 + 1j, 2 + 2j, 4 + 2j),
    ],
)
def test_other_dtypes(device, target, source, copied, added, doubled):
    for options, expected in ({}, copied), ({"accumulate": True}, added), ({"factor": as_tensor(2, device)}, doubled):
        targets, sources = ([torch.tensor([x], device=device) for x in (first, 1.0)] for first in (target, source))
        copies.copy(targets, sources, **options)
        assert targets[0].item() == expected


def test_shapes_that_differ_are_refused(device):
    with pytest.raises(RuntimeError, match="size"):
        copies.copy(list(torch.ones(2, 3, device=device)), list(torch.ones(2, 4, device=device)))


def test_zeros_that_have_no_memory(device):
    (zeros,) = torch.autograd.grad((x := torch.ones(5, device=device, requires_grad=True)).sgn().sum(), x)
    copies.copy(targets := [torch.ones(5, device=device) for _ in range(2)], [zeros, zeros])
    assert zeros.data_ptr() == 0 and [target.tolist() for target in targets] == [[0] * 5] * 2
