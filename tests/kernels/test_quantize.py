import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fzero.kernels import quantize
from tests.kernels.harness import floats
from tests.support.breadth import examples
from tests.support.checks import assert_equal

each_width = pytest.mark.parametrize("bits", [8, 4])


def round_trip(rows, bits):
    return quantize.decode(quantize.encode(rows, bits), rows.shape[1], bits, torch.float32)


@each_width
@examples(1 / 3)
@given(
    dtype=floats,
    count=st.integers(1, 3),
    length=st.sampled_from([1100, 0, 1, 63, 64, 65, 1024]),
    seed=st.integers(0, 99),
)
def test_each_number_is_within_half_a_level_of_its_groups_largest(device, bits, dtype, count, length, seed):
    torch.manual_seed(seed)
    sizes = 10.0 ** torch.randint(-3, 3, (count, 18)).repeat_interleave(64, 1)[:, :length]
    rows = (torch.randn(count, length) * sizes).to(device, dtype)
    coded = quantize.encode(rows, bits)
    assert coded.shape == (count, -(-length // 64) * {8: 68, 4: 36}[bits])
    back = quantize.decode(coded, length, bits, torch.float32)
    for given_group, group in zip(rows.double().split(64, 1), back.split(64, 1), strict=True) if length else ():
        bound = given_group.abs().amax(1, keepdim=True) * (1 / {8: 254, 4: 14}[bits] + 1e-6)
        assert ((group - given_group).abs() <= bound).all()
    if length:
        assert_equal(coded.cpu(), quantize.reference_encode(rows.cpu(), bits))
        expected = quantize.reference_decode(coded.cpu(), length, bits)
        assert_equal(quantize.decode(coded, length, bits, dtype).cpu(), expected.to(dtype))


@each_width
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rows_are_added_from_some_columns_of_a_parcel(device, bits, dtype):
    rows, total = torch.randn(3, 1100, device=device), torch.randn(1100, dtype=dtype, device=device)
    first, second = quantize.encode(rows[:, :5], bits), quantize.encode(rows, bits)
    back = round_trip(rows, bits)
    expected = total + back[0] + back[2]
    quantize.add_decoded(total, torch.cat([first, second], 1)[:, first.shape[1] :], bits, skip=1)
    assert_equal(total, expected)


@each_width
@pytest.mark.filterwarnings("ignore:invalid value")  # from NumPy, in the interpreter
def test_extreme_groups(device, bits):
    rows = torch.zeros(6, 128, dtype=torch.float32, device=device)
    rows[:, 64:] = -3
    rows[1:, 7] = torch.tensor([3e38, -1e-30, torch.inf, -torch.inf, torch.nan])
    back = round_trip(rows, bits)
    assert_equal(back[:3], rows[:3])
    assert back[3:, :64].isnan().all() and (back[3:, 64:] == -3).all()
