import pytest

from tests.support.processes import ROOT, output_of, python


@pytest.mark.long
def test_the_race_runs_and_all_engines_reach_one_loss():
    output = output_of(python(ROOT / "benchmarks/race.py", "--steps=3", "--layers=2", "--width=64"))
    assert all(engine in output for engine in ("| DDP |", "| FSDP2 |", "| fzero stage 3 |"))
    assert float(output.split()[-1]) < 1e-4


@pytest.mark.long
def test_the_checkpoint_race_runs():
    output = output_of(python(ROOT / "benchmarks/checkpoints.py", "--rounds=2", "--layers=1", "--width=64"))
    assert "| Save |" in output and "| Load |" in output
