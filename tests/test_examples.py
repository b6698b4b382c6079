import re

import pytest

from tests.support.processes import ROOT, output_of, python


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.long)], ids=["local", "torchrun"])
@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_an_example_learns_with_the_unsharded_gradient(path, ranks, tmp_path):
    output = output_of(python(path, "--steps=40", ranks=ranks, cwd=tmp_path))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert min(losses[-3:]) < 0.7 * losses[0]
    assert float(output.split()[-1]) < 1e-5
