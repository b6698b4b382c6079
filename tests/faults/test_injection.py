import pytest

from tests.faults import harness

QUICK = range(40)  # once through the deck of faults


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(40, 80))])
def test_a_fault_ends_in_the_reference_or_the_right_error(seed):
    harness.check(harness.draw(seed))
