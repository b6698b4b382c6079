import re

import pytest

from tests.support.processes import ROOT, output_of, python


@pytest.mark.long
@pytest.mark.timeout(1800)  # with cold caches, it compiles DeepSpeed's optimizer and two engines
def test_every_engine_reaches_one_loss_and_fzero_sends_the_papers_bytes(tmp_path):
    """The benchmarks fail by themselves if losses differ."""
    chart = tmp_path / "chart.svg"
    output = output_of(python(ROOT / "benchmarks/targets.py", "--tiny", "--steps=5", "--chart", chart, timeout=1700))
    assert all(f"| {engine} |" in output for engine in ("DDP", "FSDP2", "DeepSpeed 3", "fzero 3, compiled"))
    ratios = dict(re.findall(r"Bytes: fzero (\d) / DDP \| (\S+)", output))
    assert [float(ratios[stage]) for stage in "12"] == pytest.approx([1, 1], abs=0.05)
    assert 1 < float(ratios["3"]) <= 1.5
    assert "| Collectives a layer on NCCL | 3.00 |" in output and "| Time, slow link: fzero 1 / DDP |" in output
    assert "DeepSpeed 3" in chart.read_text()


@pytest.mark.long
def test_the_checkpoint_race_runs():
    output = output_of(python(ROOT / "benchmarks/checkpoints.py", "--rounds=2", "--layers=1", "--width=64"))
    assert "| Save |" in output and "| Load |" in output


@pytest.mark.long
def test_the_transforms_benchmark_runs():
    output = output_of(python(ROOT / "benchmarks/transforms.py", "--rounds=2", "--layers=2", "--width=64"))
    assert "| Time: hvp / gradient |" in output and "| per_example_grads |" in output


@pytest.mark.long
def test_the_reductions_benchmark_runs():
    output = output_of(python(ROOT / "benchmarks/reductions.py", "--rounds=2", "--leaves=5"))
    assert "| Time: each leaf's norm / global_norm |" in output


@pytest.mark.long
def test_the_losses_benchmark_runs():
    output = output_of(python(ROOT / "benchmarks/losses.py", "--rounds=2", "--tokens=64", "--widths=8"))
    assert "| bfloat16 | 8 |" in output and "| Time: linear_cross_entropy / plain" in output


@pytest.mark.long
def test_the_offload_benchmark_runs(tmp_path):
    arguments = "--steps=2", "--layers=2", "--width=64", "--folder", tmp_path
    assert "| Both on disk |" in output_of(python(ROOT / "benchmarks/offload.py", *arguments))


@pytest.mark.long
@pytest.mark.timeout(900)  # with cold caches, it compiles DeepSpeed's CPU optimizer
def test_the_gpu_offload_benchmark_runs_on_the_cpu():
    sizes = "--layers=2", "--width=64", "--tokens=8", "--steps=2"
    output = output_of(python(ROOT / "benchmarks/offload_gpu.py", "--device=cpu", *sizes, timeout=800))
    assert "| DeepSpeed 3, both offloaded |" in output and "| fzero, both offloaded |" in output


@pytest.mark.long
def test_a_rank_of_1024_launches_the_collectives_of_a_rank_of_8():
    output = output_of(python(ROOT / "benchmarks/scale.py", "--layers=3", "--steps=2"))
    few, many = (re.search(rf"data={ranks}\) \|(.*)", output)[1].split("|")[2:6] for ranks in (8, 1024))
    assert few == many and min(map(int, many)) > 0


@pytest.mark.long
def test_the_startup_benchmark_runs():
    output = output_of(python(ROOT / "benchmarks/startup.py", "--layers=1", "--moe=1", "--rounds=2"))
    assert "| Growth: Meta initialisation, experts |" in output and "| Growth: from_pretrained, Mixtral |" in output


@pytest.mark.long
def test_the_benchmark_of_with_zero_runs():
    sizes = "--steps=2", "--layers=1", "--width=64", "--length=8"
    output = output_of(python(ROOT / "benchmarks/with_zero.py", *sizes, ranks=2, env={"CI": "1"}))
    assert re.findall(r"^(\w+) +\d+ +[\d.]+ +[\d.]+$", output, re.MULTILINE) == ["Trainer", "SFT", "DPO", "Reward"]


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_plans_are_within_10_percent_of_resident_memory_for_each_family():
    output = output_of(python(ROOT / "benchmarks/plans.py", "--rows=4", "--cases", "2", "5", timeout=1700))
    assert "| Llama |" in output and "| at most 10 | met |" in output


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_autotunes_choices_fit_their_budgets():
    output = output_of(python(ROOT / "benchmarks/autotune.py", "--rounds=1", timeout=1700))
    assert "| at most 1 | met |" in output


@pytest.mark.long
def test_the_table_of_bitwise_steps_runs():
    sizes = "--layers=1", "--width=16", "--rounds=2", "--steps=2", "--demo_steps=3"
    assert "| Different hashes | 1.00 |" in output_of(python(ROOT / "benchmarks/pure_steps.py", *sizes))


@pytest.mark.long
def test_the_table_of_savings_runs():
    sizes = "--layers=2", "--width=32", "--tokens=8", "--rounds=1"
    assert "| `remat=True` |" in output_of(python(ROOT / "benchmarks/savings.py", *sizes))
