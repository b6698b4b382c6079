"""These tests run on local workers, and again under torchrun: see tests/runtime/test_launch.py."""

import pytest

from tests.support.meshes import LAUNCHED, shared_mesh


@pytest.fixture
def mesh():
    return shared_mesh(data=LAUNCHED or 3)


@pytest.fixture(params=[LAUNCHED] if LAUNCHED else [1, 2, 3], ids="{} ranks".format)
def any_mesh(request):
    return shared_mesh(data=request.param)
