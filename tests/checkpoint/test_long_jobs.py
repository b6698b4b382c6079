"""Saves in a long job: failures, forks, slow and shared disks, and other jobs in the same folder."""

import fcntl
import os
import resource
import textwrap
import threading
import time

import pytest
import torch

import fzero as fz
from fzero.checkpoint import files, manifest
from tests.support.launcher import free_port, launch
from tests.support.meshes import each_rank
from tests.support.processes import python


def tree_of(number, mesh):
    return {"w": fz.shard(torch.full((600,), float(number)), fz.P("data"), mesh), "number": number}


def number_in(loaded):
    assert (fz.unshard(loaded["w"]) == loaded["number"]).all()
    return loaded["number"]


def before_next_write(rank, victim, action):
    write = files.write_tensors

    def once(*args):
        files.write_tensors = write
        action()
        write(*args)

    if rank.index == victim:
        files.write_tensors = once


def no_memory():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("action", "cause"), [(no_memory, "out of memory"), (lambda: 1 / 0, "ZeroDivisionError")])
def test_a_failed_save_does_not_spoil_the_next(mesh, tmp_path, victim, action, cause):
    fz.save(tmp_path, tree_of(1, mesh))
    before = sorted(os.listdir(tmp_path))
    each_rank(mesh, before_next_write, victim, action)
    with pytest.raises(fz.CheckpointError, match=f"On rank {victim}: Cannot write .*{cause}"):
        fz.save(tmp_path, tree_of(2, mesh))
    assert (number_in(fz.load(tmp_path)), sorted(os.listdir(tmp_path))) == (1, before)
    fz.save(tmp_path, tree_of(3, mesh))
    assert number_in(fz.load(tmp_path)) == 3


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("second", ["first", "second"])
def test_the_next_save_goes_ahead_and_then_reports_one_that_nobody_waited_for(mesh, tmp_path, background, second):
    each_rank(mesh, before_next_write, 1, no_memory)
    fz.save(tmp_path / "first", tree_of(1, mesh), background=True)
    with pytest.raises(fz.CheckpointError, match=r"(?s)An earlier save failed.*first.*This one"):
        fz.save(tmp_path / second, tree_of(2, mesh), background=background)
    assert number_in(fz.load(tmp_path / second)) == 2


def test_a_background_save_is_committed_with_no_further_call(mesh, tmp_path):
    each_rank(mesh, before_next_write, 2, lambda: time.sleep(0.3))
    saving, deadline = fz.save(tmp_path, tree_of(1, mesh), background=True), time.monotonic() + 20
    while not (tmp_path / "manifest.json").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    saving.wait()


@pytest.mark.long
def test_a_rank_whose_disk_hangs_costs_the_save_and_not_the_mesh(tmp_path):
    with fz.Mesh(data=2, device="cpu", timeout=1) as mesh:
        each_rank(mesh, before_next_write, 1, lambda: time.sleep(600))
        with pytest.raises(fz.CheckpointError, match=r"On rank 1: .* 1 s longer than on other ranks"):
            fz.save(tmp_path, tree_of(1, mesh))
        for victim in (0, 1):  # all are slower than the timeout
            each_rank(mesh, before_next_write, victim, lambda: time.sleep(2))
        fz.save(tmp_path, tree_of(2, mesh))
    assert number_in(fz.load(tmp_path)) == 2


@pytest.mark.long
@pytest.mark.parametrize("ranks", [None, 2], ids=["workers", "torchrun"])
@pytest.mark.parametrize("limit", [1000, -1], ids=["it fails", "it succeeds"])
def test_the_exit_code_tells_how_the_last_save_ended(tmp_path, ranks, limit):
    (tmp_path / "job.py").write_text(
        textwrap.dedent(f"""
        import resource, torch, fzero as fz
        mesh = fz.Mesh(data=2)
        w = fz.shard(torch.ones(100_000), fz.P("data"), mesh)
        limit = lambda: (resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, -1)), torch.zeros(1))[1]
        fz.shard_map(limit, mesh, in_specs=(), out_specs=fz.P())()
        fz.save("run", w, background=True)
        print("the end")
        """)
    )
    job, fails = python("job.py", ranks=ranks, cwd=tmp_path), limit > 0
    assert (job.returncode, "File too large" in job.stderr, "the end" in job.stdout) == (int(fails), fails, True)
    assert (tmp_path / "run/manifest.json").exists() != fails


@pytest.mark.long
@pytest.mark.parametrize("limit", [1000, -1], ids=["it fails", "it succeeds"])
def test_a_process_of_multiprocessing_ends_its_last_save(tmp_path, limit):
    (tmp_path / "job.py").write_text(
        textwrap.dedent(f"""
        import multiprocessing, os, resource, sys, torch, fzero as fz
        def train():
            os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}")
            w = fz.shard(torch.ones(10**7), fz.P("data"), fz.Mesh())
            resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, -1))
            fz.save("run", w, background=True)
        (process := multiprocessing.get_context("fork").Process(target=train)).start()
        process.join()
        sys.exit(process.exitcode)
        """)
    )
    assert python("job.py", cwd=tmp_path).returncode == (limit > 0) != (tmp_path / "run/manifest.json").exists()


@pytest.mark.long
def test_a_launched_program_that_raises_still_ends_its_background_save(tmp_path):
    def program(number):
        with fz.Mesh(device="cpu") as mesh:
            each_rank(mesh, before_next_write, 1, lambda: time.sleep(0.5))
            fz.save(tmp_path, tree_of(1, mesh), background=True)
            raise KeyError

    assert list(map(type, launch(program, 2))) == [KeyError] * 2
    assert number_in(fz.load(tmp_path)) == 1


@pytest.mark.long
def test_a_child_that_was_forked_during_a_save_holds_nothing_up(tmp_path):
    def program(number):
        mesh = fz.Mesh(device="cpu", timeout=10)
        each_rank(mesh, before_next_write, number, lambda: time.sleep(0.2))
        fz.save(tmp_path, tree := tree_of(1, mesh), background=True)
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                fz.unshard(tree)
            except fz.UsageError as error:
                fz.save(tmp_path / f"child {number}", str(error))
            os.read(reading, 1)
            os._exit(0)
        fz.save(tmp_path, tree_of(2, mesh))
        os.write(writing, b"!")
        os.waitpid(child, 0)
        return number_in(fz.load(tmp_path)), fz.load(tmp_path / f"child {number}")

    assert launch(program, 2) == [(2, "This mesh belongs to the parent process. Make a new one after a fork.")] * 2


def test_only_rank_0_commits_and_nothing_is_locked(tmp_path):
    def program(number):
        fcntl.flock = fcntl.lockf = None
        if number:
            manifest.commit = manifest.abandon = None
        with fz.Mesh(device="cpu") as mesh:
            for step in range(20):
                fz.save(tmp_path, tree_of(step, mesh) if step % 2 else {"w": torch.full((3,), step), "number": step})
                assert number_in(fz.load(tmp_path)) == step
            return len(os.listdir(tmp_path))

    assert launch(program, 3) == [4] * 3


@pytest.mark.parametrize("has_mesh", [True, False])
def test_plain_values_under_a_launcher(tmp_path, has_mesh):
    def program(number):
        mesh = fz.Mesh(device="cpu") if has_mesh else None  # noqa: F841
        with pytest.raises(fz.MismatchError, match=r"position differ.*fz\.local"):
            fz.save(tmp_path, {"position": 100 + number})
        fz.save(tmp_path, {"position": fz.local(100 + number)})
        fz.save(tmp_path / f"own {number}", number)
        return fz.load(tmp_path)["position"], fz.load(tmp_path / f"own {number}")

    assert launch(program, 2) == [(100, 0), (101, 1)]


@pytest.mark.long
def test_a_plain_tree_is_saved_even_if_the_other_processes_have_ended(tmp_path):
    def program(number):
        with fz.Mesh(device="cpu") as mesh:
            whole = fz.unshard(tree_of(1, mesh))
            if number == 0:
                with pytest.warns(UserWarning, match="saved alone"):
                    fz.save(tmp_path, whole)

    assert launch(program, 2) == [None] * 2 and number_in(fz.load(tmp_path)) == 1


def test_of_two_jobs_that_save_at_once_one_is_kept_whole(mesh, tmp_path):
    def other_job():
        while len(list(tmp_path.glob("*.safetensors"))) < mesh.size - 1:
            time.sleep(0.01)
        fz.save(tmp_path / "." / "alias" / "..", {"w": torch.full((3,), 7), "number": 7})

    (tmp_path / "alias").mkdir()
    each_rank(mesh, before_next_write, 1, lambda: time.sleep(1))
    (thread := threading.Thread(target=other_job)).start()
    with pytest.raises(fz.CheckpointError, match="another job saved there at the same time"):
        fz.save(tmp_path, tree_of(1, mesh))
    thread.join()
    assert number_in(fz.load(tmp_path)) == 7 and len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("reader", ["plain", "sharded", "export"])
def test_a_save_between_the_manifest_and_the_files_gives_the_new_checkpoint(mesh, tmp_path, monkeypatch, reader):
    def read_and_replace(folder, read=manifest.read):
        monkeypatch.undo()
        stored = read(folder)
        fz.save(folder, tree_of(2, mesh))
        return stored

    fz.save(tmp_path, like := tree_of(1, mesh))
    monkeypatch.setattr(manifest, "read", read_and_replace)
    if reader == "export":
        fz.export(tmp_path, tmp_path / "out.safetensors")
        assert (tmp_path / "out.safetensors").read_bytes().endswith(torch.full((600,), 2.0).numpy().tobytes())
    else:
        assert number_in(fz.load(tmp_path, like if reader == "sharded" else None)) == 2


@pytest.mark.long
def test_launched_ranks_load_one_checkpoint_while_another_job_saves(tmp_path):
    def save(number):
        fz.save(tmp_path, {"w": torch.full((600,), float(number)), "number": number})

    def keep_saving():
        for number in range(1, 10**6):
            save(number)
            if done.wait(0.02):
                return

    def program(number):
        like = tree_of(0, fz.Mesh(device="cpu"))
        return [number_in(fz.load(tmp_path, like)) for _ in range(200)]

    save(0)
    done = threading.Event()
    threading.Thread(target=keep_saving).start()
    try:
        first, second = launch(program, 2)
    finally:
        done.set()
    assert first == second and len(set(first)) > 3


def test_a_save_needs_few_open_files(tmp_path):
    def program(number):
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        for step in range(100):
            fz.save(tmp_path, {"w": torch.full((3,), step), "number": step})
            assert number_in(fz.load(tmp_path)) == step

    assert launch(program, 1) == [None]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("s3://bucket/run", "'s3://bucket/run' is a URL"),
        ("gs:/bucket", "is a URL"),
        ("https://example.org/run", "is a URL"),
        ("$SCRATCH/run", "variable that was not expanded"),
        ("runs/${JOB}", "variable that was not expanded"),
        ("run/step-{step:05d}", "field that was not filled in"),
        ("run\n", "stray space"),
        (" run", "stray space"),
        ("C:\\runs", "Windows"),
        ("~no-such-user/run", "no such home"),
        ("a\0b", "must be a path"),
        (b"run", "must be a path, not bytes"),
        (None, "must be a path, not NoneType"),
    ],
)
def test_a_path_that_cannot_be_meant(tmp_path, monkeypatch, path, cause):
    monkeypatch.chdir(tmp_path)
    for use in (lambda: fz.save(path, 1), lambda: fz.load(path), lambda: fz.export(tmp_path, path)):
        with pytest.raises(fz.UsageError, match=cause):
            use()
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["./s3:/bucket", "$RUN", "{step}", "run ", "lr=0.1, 12:30", "{'lr': 1}", "naïve"])
def test_an_odd_name_that_exists_is_used(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    os.makedirs(name)
    fz.save(name, 1)
    assert fz.load(name) == 1
