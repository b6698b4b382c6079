import re

import pytest
import torch

import fzero as fz
from fzero import doctor
from fzero.runtime.mesh import run
from tests.support.meshes import shared_mesh
from tests.support.processes import output_of, python


@pytest.mark.long
@pytest.mark.parametrize("ranks", [None, 3], ids=["alone", "torchrun"])
def test_one_table_with_each_collective(ranks):
    output = output_of(python("-m", "fzero.doctor", ranks=ranks))
    assert all(line.startswith("|") for line in output.splitlines()) and output.count("| Check") == 1
    assert f"Mesh(data={ranks or 2})" in output and output.count("| ok, ") == 2 + len(doctor.collectives(0, 1)) + 4
    assert output.count(" kernel (torch) ") == 4


@pytest.mark.long
def test_a_conflict_is_in_the_table():
    finished = python("-m", "fzero.doctor", env={"RANK": "5", "WORLD_SIZE": "2"})
    assert (finished.returncode, finished.stderr) == (1, "")
    assert re.search("FAILED: .*RANK is 5 and WORLD_SIZE is 2", finished.stdout) and "| Versions" in finished.stdout


def test_a_kernel_that_is_wrong_fails():
    def corrupted(rank):
        doctor.copies.copy, copy = (lambda targets, *args, **options: None), doctor.copies.copy
        checks = doctor.kernels(torch.ones(1024, dtype=torch.float32))
        results = {name: check() for name, check in checks.items()}
        doctor.copies.copy = copy
        return results

    results = run(shared_mesh(data=1), "a test", corrupted)
    assert results == {"adamw": True, "copies": False, "norms": True, "quantize": True}


def test_a_collective_that_corrupts_data_fails():
    def corrupted(rank):
        broadcast = rank.transport.broadcast
        rank.transport.broadcast = lambda x, *args: broadcast(x.mul_(2), *args)
        return doctor.examine(rank)

    with fz.Mesh(data=2, device="cpu") as mesh:
        failed = [name for name, result in run(mesh, "a test", corrupted) if result.startswith("FAILED")]
    assert failed == ["broadcast, 1 MiB"]
