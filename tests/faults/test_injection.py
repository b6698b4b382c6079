import pytest

from tests.faults import harness

# Forty seeds go once through the deck. These draw each fault but the first two.
QUICK = {4, 12, 14, 21, 24, 28, 33, 38}


@pytest.mark.parametrize(
    "seed", [seed if seed in QUICK else pytest.param(seed, marks=pytest.mark.long) for seed in range(80)]
)
def test_a_fault_ends_in_the_reference_or_the_right_error(seed):
    harness.check(harness.draw(seed))
