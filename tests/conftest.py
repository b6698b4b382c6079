import collections
import os

import cloudpickle
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.support.breadth import quick_cases
from tests.support.meshes import LAUNCHED, shared_mesh

# From 10 examples on, Hypothesis spends some on near copies of earlier ones. Below that, only the first is minimal.
QUICK = settings(
    derandomize=True, deadline=None, database=None, max_examples=6, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", QUICK, phases=[Phase.generate])  # shrinking on real ranks takes minutes
settings.register_profile("long", QUICK, max_examples=160)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Importing bitsandbytes would ask the hub for a kernel. A test that downloads a model takes the fixture `online`.
os.environ["HF_HUB_OFFLINE"] = "1"

# tests/launched runs only under torchrun, which tests/runtime/test_launch.py starts.
collect_ignore = [] if LAUNCHED else ["launched"]


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    """Mark most cases of each test that is marked `sweep` as long."""
    if LAUNCHED:  # the run under torchrun is itself a long test
        return
    sweeps = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and item.get_closest_marker("sweep") and not item.get_closest_marker("long"):
            sweeps[item.function].append(item)
    for cases in sweeps.values():
        limit = cases[0].get_closest_marker("sweep").args
        quick = quick_cases([case.callspec.params for case in cases], *limit)
        for index, case in enumerate(cases):
            if index not in quick:
                case.add_marker(pytest.mark.long)


@pytest.fixture(autouse=True)
def _seeded_float64(request):
    cloudpickle.register_pickle_by_value(request.module)  # so that workers need not import it
    torch.manual_seed(0)
    if not request.node.get_closest_marker("float32"):
        torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def online(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


@pytest.fixture
def mesh():
    """Three ranks, so that most shapes split unevenly."""
    return shared_mesh(data=3)


@pytest.fixture(params=[0, 1, 2, 3], ids="stage{}".format)
def stage(request):
    return request.param
