import doctest
import importlib
import pkgutil
import runpy

import pytest
import torch

import fzero as fz
from tests.support.meshes import shared_mesh
from tests.support.processes import ROOT

MODULES = [info.name for info in pkgutil.walk_packages(fz.__path__, "fzero.") if "kernels" not in info.name]
EXAMPLES = [test for name in MODULES for test in doctest.DocTestFinder().find(importlib.import_module(name))]


@pytest.mark.parametrize("test", [test for test in EXAMPLES if test.examples], ids=lambda test: test.name)
def test_example(test, tmp_path):
    mesh = shared_mesh(data=2)

    def on_two_ranks(f, x):
        return fz.unshard(fz.shard_map(f, mesh, in_specs=fz.P("data"), out_specs=fz.P("data"))(x))

    torch.set_default_dtype(torch.float32)
    test.globs = {"fz": fz, "torch": torch, "mesh": mesh, "folder": tmp_path, "on_two_ranks": on_two_ranks}
    test.globs["deepspeed_folder"] = ROOT / "tests/interop/deepspeed_checkpoints/stage1_fp32"
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("script", ["build_reference.py", "build_keys.py"])
def test_the_generated_pages_are_up_to_date(script):
    build = runpy.run_path(ROOT / "docs" / script)
    assert build["PAGE"].read_text() == build["page"](), "run `make reference`"
