"""One unchanged script on two hosts, which are network namespaces, and under each launcher."""

import re

import pytest

import fzero as fz
from fzero.runtime.launch.env import Launch, read_launch, read_master
from fzero.runtime.launch.slurm import first_host
from tests.support.hosts import Job, two_hosts
from tests.support.processes import ROOT, output_of, python

SCRIPT = ROOT / "examples/cluster.py"
STEPS = 12


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


def losses_in(output):
    return [(int(step), float(loss)) for step, loss in re.findall(r"step (\d+) +loss ([\d.]+)", output)]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The losses of the script on local workers."""
    losses = dict(losses_in(output_of(python(SCRIPT, "--folder", tmp_path_factory.mktemp("run"), f"--steps={STEPS}"))))
    assert len(losses) == STEPS and losses[STEPS] < 0.8 * losses[1]
    return pytest.approx(losses, abs=1e-4)


def srun(rank, **changes):
    """What srun(1) lists under OUTPUT ENVIRONMENT VARIABLES, for a step of 2 hosts by 2 tasks in a job of 3 hosts."""
    step = {"ID": 0, "NUM_TASKS": 4, "NUM_NODES": 2, "NODELIST": "host-a,host-b", "TASKS_PER_NODE": "2(x2)"}
    job = {"JOB_ID": 4711, "NTASKS": 4, "JOB_NUM_NODES": 3, "JOB_NODELIST": "another,host-a,host-b"}
    task = {"PROCID": rank, "LOCALID": rank % 2, "NODEID": rank // 2}
    variables = job | task | {f"STEP_{name}": value for name, value in step.items()}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()} | changes


def test_sruns_variables():
    assert read_launch(srun(3)) == read_launch(srun(3, WORLD_SIZE="4")) == Launch(3, 4, 1)
    assert len({read_master(srun(rank)) for rank in range(4)}) == 1 and read_master(srun(3))[0] == "host-a"
    assert read_master(srun(0, SLURM_STEP_ID="1"))[1] != read_master(srun(0))[1]
    assert read_master(srun(0, SLURM_STEP_NUM_NODES="1"))[0] == "127.0.0.1"
    assert read_master(srun(0, MASTER_ADDR="fast-a", MASTER_PORT="7")) == ("fast-a", 7)
    assert read_launch(srun(1, RANK="13", WORLD_SIZE="32", LOCAL_RANK="5")) == Launch(13, 32, 5)  # srun torchrun


def test_slurm_without_several_tasks_means_local_workers():
    batch_script = {name: value for name, value in srun(0).items() if "STEP" not in name}
    for environ in batch_script, srun(0, SLURM_STEP_NUM_TASKS="1"), srun(3, WORLD_SIZE="1"):
        assert read_launch(environ) is None


@pytest.mark.parametrize(
    ("nodelist", "first"),
    [("a", "a"), ("b,a", "b"), ("n[08-11,15],m", "n08"), ("m,n[1-2]", "m"), ("r[2,4]-g[7-9].ib,x[1]", "r2-g7.ib")],
)
def test_the_first_host_of_a_node_list(nodelist, first):
    assert first_host(nodelist) == first


@pytest.mark.long
def test_under_srun(hosts, tmp_path, expected):
    arguments = SCRIPT, "--folder", tmp_path, f"--steps={STEPS}"
    job = Job(hosts[rank // 2].start(*arguments, env=srun(rank)) for rank in range(4))
    outputs = list(map(output_of, job.finish()))
    assert dict(losses_in(outputs[0])) == expected and "Process 3 of 4" in outputs[3]


@pytest.mark.long
def test_under_ray_train(hosts, tmp_path, expected):
    """The host has no route out."""
    environ = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_DEDUP_LOGS": 0, "RAY_TMPDIR": "/mnt"}
    hosts[0].run("mount", "-t", "tmpfs", "private", "/mnt")  # the paths of Ray's sockets must be short
    launcher = ROOT / "examples/on_ray.py", "--workers=2", "--storage", tmp_path / "ray"
    job = Job([hosts[0].start(*launcher, SCRIPT, "--folder", tmp_path / "run", f"--steps={STEPS}", env=environ)])
    output = output_of(*job.finish())
    assert "Process 1 of 2" in output and fz.Checkpoints(tmp_path / "run").steps == [10, STEPS]
    assert dict(losses_in(output)) == expected


@pytest.mark.long
def test_a_cut_link_ends_the_job_with_the_lost_ranks_names(hosts, tmp_path):
    job = hosts.torchrun(SCRIPT, "--folder", tmp_path, "--steps=100000", "--timeout=15", ranks_each=2)
    job.wait_for_output("step 3 ")
    hosts.cut_link()
    first, second = job.finish(patience=120)
    assert first.returncode and re.search(r"MeshError: .*ranks 2-3", first.stderr), first.stderr
    assert second.returncode and re.search(r"MeshError: .*ranks 0-1", second.stderr), second.stderr


@pytest.mark.long
def test_torchrun_restarts_after_a_kill_and_goes_on_from_the_checkpoint(hosts, tmp_path):
    arguments = "--steps=60", "--save-every=5"
    whole = dict(losses_in(output_of(python(SCRIPT, "--folder", tmp_path / "whole", *arguments))))
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=host-a:29400", "--rdzv-id=job", "--max-restarts=3"]
    job = hosts.torchrun(SCRIPT, "--folder", tmp_path / "run", *arguments, ranks_each=2, options=options)
    job.wait_for_output("step 7 ")
    hosts[1].kill(re.search(r"has pid (\d+)", job[1].so_far().stdout)[1])
    losses = losses_in("".join(map(output_of, job.finish())))
    steps = [step for step, _ in losses]
    assert steps.count(1) == 1 and "died" in job[0].so_far().stderr
    assert "".join(process.so_far().stdout for process in job).count("Process 0 of 4") > 1
    assert set(whole) - set(steps) <= set(range(10, 61, 5))  # it may die between a save and its print
    assert [loss for _, loss in losses] == pytest.approx([whole[step] for step in steps], abs=2e-3)


SAVING = """
import sys, torch, fzero as fz
with fz.Mesh() as mesh:
    tree = {"w": fz.shard(torch.ones(4), fz.P("data"), mesh)}
    for background in (False, True):
        try:
            fz.save(sys.argv[1], tree, background=background).wait()
        except fz.CheckpointError as error:
            print(error)
    fz.save(sys.argv[2], tree)
"""


@pytest.mark.long
def test_a_save_to_a_folder_that_is_not_shared_is_refused(hosts, tmp_path):
    (tmp_path / "save.py").write_text(SAVING)
    views = [host.make_private(tmp_path / "own") for host in hosts]
    for view in views:
        fz.save(view, {"earlier": 1})
    before = [sorted(view.iterdir()) for view in views]
    for output in map(output_of, hosts.torchrun(tmp_path / "save.py", tmp_path / "own", tmp_path / "shared").finish()):
        assert output.count("a folder that all hosts share") == 2
    assert [sorted(view.iterdir()) for view in views] == before
    assert [fz.load(view) for view in views] == [{"earlier": 1}] * 2 and fz.load(tmp_path / "shared")["w"].sum() == 4
