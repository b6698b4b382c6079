"""One unchanged script under mpirun, and under DeepSpeed's and Accelerate's launchers."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import fzero as fz
from fzero.runtime.launch.env import Launch, read_launch, read_master
from tests.support.launcher import free_port
from tests.support.processes import ROOT, output_of, python

SCRIPT = ROOT / "examples/cluster.py"
# `make test-long` installs the first two, if it can.
MPIRUNS = [*sorted(ROOT.glob(".venv/*mpi*/bin/mpirun")), *filter(None, [shutil.which("mpirun")])]


def open_mpi(rank, local_size=4, **changes):
    places = {"RANK": rank, "SIZE": 4, "LOCAL_RANK": rank % local_size, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(n) for name, n in places.items()} | {"PMIX_NAMESPACE": "job@1"} | changes


def test_the_variables_of_each_mpi():
    mvapich = {name.replace("OMPI", "MV2"): value for name, value in open_mpi(3, 2).items()}
    mpich = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
    assert [read_launch(environ) for environ in (open_mpi(3, 2), mvapich, mpich)] == [Launch(3, 4, 1)] * 3


def test_where_the_processes_of_mpirun_meet():
    assert len({read_master(open_mpi(rank)) for rank in range(4)}) == 1
    assert read_master(open_mpi(0, PMIX_NAMESPACE="job@2")) != read_master(open_mpi(0))
    assert read_master(open_mpi(3, 2, MASTER_ADDR="host-a", MASTER_PORT="7")) == ("host-a", 7)
    with pytest.raises(fz.MeshError, match="mpirun env MASTER_ADDR="):
        read_master(open_mpi(3, 2))


def test_mpirun_inside_or_around_another_launcher():
    daemons = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
    assert read_launch(open_mpi(3, 2) | daemons) == Launch(3, 4, 1)
    assert read_launch(open_mpi(3, RANK="13", WORLD_SIZE="32", LOCAL_RANK="5")) == Launch(13, 32, 5)
    assert read_launch(open_mpi(3, WORLD_SIZE="1")) is read_launch({"PMI_RANK": "0", "PMI_SIZE": "1"}) is None


def losses_in(output):
    return [float(loss) for loss in re.findall(r"step \d+ +loss ([\d.]+)", output)]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The losses of the script on local workers."""
    losses = losses_in(output_of(python(SCRIPT, "--folder", tmp_path_factory.mktemp("run"), "--steps=4")))
    assert len(losses) == 4
    return pytest.approx(losses, abs=1e-4)


def assert_trains_on_two_processes(launcher, folder, expected, **environ):
    command = [*map(str, launcher), SCRIPT, "--folder", folder, "--steps=4"]
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environ
    output = output_of(subprocess.run(command, capture_output=True, text=True, env=environ, cwd=folder, timeout=300))
    assert sorted(re.findall(r"Process (\d) of 2", output)) == ["0", "1"] and losses_in(output) == expected


@pytest.mark.long
@pytest.mark.parametrize("mpirun", MPIRUNS or ["mpirun"], ids=lambda path: str(path).removeprefix(str(ROOT)))
def test_under_mpirun(mpirun, tmp_path, expected):
    in_a_container = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    in_a_container["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
    assert_trains_on_two_processes([mpirun, "-n", 2, sys.executable], tmp_path, expected, **in_a_container)


@pytest.mark.long
def test_under_deepspeeds_launcher(tmp_path, expected):
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2", f"--master_port={free_port()}"]
    assert_trains_on_two_processes(launcher, tmp_path, expected)


@pytest.mark.long
def test_under_accelerate_launch(tmp_path, expected):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    assert_trains_on_two_processes([*launcher, f"--main_process_port={free_port()}"], tmp_path, expected)
