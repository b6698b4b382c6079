"""One program, alone and under torchrun."""

import re

import pytest
import torch

import fzero as fz
from fzero.ranks.launch import choose_device, read_launch
from fzero.ranks.rank import refuse_shared_gpus
from tests.support.processes import ROOT, output_of, python


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.long)])
def test_the_equivalence_property_and_the_launched_tests_under_torchrun(ranks):
    tests = ["tests/launched", "tests/test_equivalence.py::test_training_equals_unsharded_in_float64"]
    output = output_of(python("-m", "pytest", "-xq", "-p", "no:cacheprovider", *tests, ranks=ranks, cwd=ROOT))
    assert len(re.findall(r"\d+ passed", output)) == ranks


def test_the_readmes_program_gives_one_result_with_no_main_guard_and_under_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    alone, launched = (output_of(python(script, ranks=ranks, cwd=tmp_path)) for ranks in (None, 2))
    losses = re.findall(r"loss (\d+\.\d+)", alone)
    assert float(losses[-1]) < float(losses[0]) / 10
    assert sorted(re.findall(r"loss (\d+\.\d+)", launched)) == sorted(2 * losses)


@pytest.mark.parametrize(
    ("requested", "local_rank", "gpus", "expected"),
    [
        (None, 3, 0, "cpu"),
        (None, 3, 4, "cuda:3"),
        (None, 3, 1, "cuda:0"),
        ("cpu", 1, 4, "cpu"),
        ("cuda:1", 0, 2, "cuda:1"),
    ],
)
def test_the_choice_of_device(requested, local_rank, gpus, expected):
    assert choose_device(requested, local_rank, gpus) == torch.device(expected)


def test_conflicts_are_refused():
    with pytest.raises(fz.MeshError, match="Local rank 2 needs GPU 2, but 2 are visible"):
        choose_device(None, 2, 2)
    with pytest.raises(fz.MeshError, match="ranks 0, 2 share GPU a on one"):
        refuse_shared_gpus([("one", "a"), ("two", "a"), ("one", "a")])
    with pytest.raises(fz.MeshError, match="RANK is 2 and WORLD_SIZE is 2"):
        read_launch({"RANK": "2", "WORLD_SIZE": "2"})
    with pytest.raises(fz.MeshError, match="WORLD_SIZE is 'two'"):
        read_launch({"RANK": "0", "WORLD_SIZE": "two"})
