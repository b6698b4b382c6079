"""The package as others get it, outside the checkout."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support.processes import ROOT, output_of, python

pytestmark = pytest.mark.long


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(source, tmp_path):
    if source == "wheel":
        output_of(python("-m", "build", "--outdir", tmp_path, ROOT))
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    output_of(python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package))
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"fzero"}

    # Without `site`, the editable install is not found, and the dependencies still are.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-m", "fzero.demo", "--steps=4"]
    finished = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert float(output_of(finished).split()[-1]) < 1e-5
