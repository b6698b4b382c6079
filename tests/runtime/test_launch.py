"""One program, alone and under torchrun."""

import re

import pytest

from tests.support.processes import ROOT, output_of, python


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_equivalence_property_and_the_field_cases_under_torchrun(ranks):
    tests = ["tests/launched", "tests/cases", "tests/test_equivalence.py::test_training_equals_unsharded_in_float64"]
    tests.append("tests/test_whole_batch.py")
    output = output_of(python("-m", "pytest", "-xq", "-p", "no:cacheprovider", *tests, ranks=ranks, cwd=ROOT))
    assert len(re.findall(r"\d+ passed", output)) == ranks


@pytest.mark.long
def test_the_readmes_program_gives_one_result_with_no_main_guard_and_under_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    alone, launched = (output_of(python(script, ranks=ranks, cwd=tmp_path)) for ranks in (None, 2))
    losses = re.findall(r"loss (\d+\.\d+)", alone)
    assert float(losses[-1]) < float(losses[0]) / 10
    assert sorted(re.findall(r"loss (\d+\.\d+)", launched)) == sorted(2 * losses)
