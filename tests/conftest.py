import os

import cloudpickle
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.support.meshes import LAUNCHED, shared_mesh

QUICK = settings(
    derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", QUICK, phases=[Phase.generate])  # shrinking on real ranks takes minutes
settings.register_profile("long", QUICK, max_examples=120)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# tests/launched runs only under torchrun, which tests/ranks/test_launch.py starts.
collect_ignore = [] if LAUNCHED else ["launched"]


@pytest.fixture(autouse=True)
def _seeded_float64(request):
    cloudpickle.register_pickle_by_value(request.module)  # so that workers need not import it
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def mesh():
    """Three ranks, so that most shapes split unevenly."""
    return shared_mesh(data=3)


@pytest.fixture(params=[0, 1, 2, 3], ids="stage{}".format)
def stage(request):
    return request.param
