"""`fz.Checkpoints` restores the latest whole checkpoint, and removes only what it wrote."""

import itertools
import os
import shutil
import time

import pytest
import torch

import fzero as fz
from fzero.loop import checkpoints as module
from tests.checkpoint.test_damage import die_at
from tests.support.launcher import NO_ANSWER, launch
from tests.support.meshes import shared_mesh


def tree_of(step, mesh=None):
    w = torch.full((5,), step)
    return {"w": w if mesh is None else fz.shard(w, fz.P("data"), mesh)}


def restored(checkpoints):
    step, tree = checkpoints.restore({"w": ...})
    assert tree["w"].tolist() == [step] * 5
    return step


def saved(folder, *steps, keep=2):
    checkpoints = fz.Checkpoints(folder, keep)
    for step in steps:
        checkpoints.save(step, tree_of(step))
    return checkpoints


@pytest.mark.parametrize("background", [False, True])
def test_the_latest_are_kept_and_restored_on_another_mesh(mesh, tmp_path, background):
    checkpoints, like = fz.Checkpoints(tmp_path / "new/run"), tree_of(0, shared_mesh(data=2))
    assert checkpoints.steps == [] and checkpoints.restore(like, donate=True) == (0, like)
    assert fz.unshard(like)["w"].sum() == 0
    for step in (9, 10, 10**9):
        checkpoints.save(step, tree_of(step, mesh), background=background)
    step, tree = checkpoints.restore(like)
    assert (step, fz.unshard(tree)["w"].tolist()) == (10**9, [10**9] * 5)
    assert checkpoints.steps == [10, 10**9] and len(os.listdir(tmp_path / "new/run")) == 2


def test_a_background_save_rotates_with_no_further_call(mesh, tmp_path):
    checkpoints, deadline = saved(tmp_path, 1, keep=1), time.monotonic() + 60
    saving = checkpoints.save(2, tree_of(2, mesh), background=True)
    while checkpoints.path(1).exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert checkpoints.steps == [2]
    saving.wait()


def test_keep_none_keeps_all(tmp_path):
    assert saved(tmp_path, 0, 1, 2, 2, keep=None).steps == [0, 1, 2]


def test_a_run_that_goes_back_resumes_from_there_and_loses_no_later_step_before_it_passes(tmp_path):
    checkpoints = saved(tmp_path / "run", 10, 20, 30, 5, 6, 7)
    assert (checkpoints.steps, restored(checkpoints)) == ([6, 7, 20, 30], 7)
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copyfile)
    assert restored(fz.Checkpoints(tmp_path / "copy")) == 7
    assert (saved(tmp_path / "run", 20).steps, restored(checkpoints)) == ([7, 20, 30], 20)
    assert saved(tmp_path / "run", 31).steps == [20, 31]


def test_rotation_removes_only_what_it_wrote(tmp_path):
    checkpoints, other = saved(root := tmp_path / "run", 5, keep=1), saved(tmp_path / "other", 1)
    checkpoints.path(1).symlink_to(other.path(1))
    fz.save(checkpoints.path(2), tree_of(2))
    shutil.copytree(checkpoints.path(5), root / "best")
    shutil.copytree(checkpoints.path(5), root / "step-5")
    checkpoints.path(3).mkdir()
    foreign = [root / "log.csv", checkpoints.path(4), checkpoints.path(3) / "manifest.json", checkpoints.path(5) / "a"]
    for path in foreign:
        path.write_text("mine")
    saved(root, 6, 7, keep=1)
    assert [path.read_text() for path in foreign] == ["mine"] * 4 and os.listdir(checkpoints.path(5)) == ["a"]
    assert (checkpoints.steps, other.steps, restored(checkpoints)) == ([1, 2, 7], [1], 7)
    assert fz.load(root / "best")["w"][0] == fz.load(root / "step-5")["w"][0] == 5


def test_a_failed_save_removes_nothing_and_the_next_removes_what_it_left(tmp_path, monkeypatch):
    checkpoints = saved(tmp_path, 1, keep=1)
    with monkeypatch.context() as patch, pytest.raises(fz.CheckpointError):
        patch.setattr(fz.checkpoint.files, "write_tensors", lambda *_: 1 / 0)
        checkpoints.save(9, tree_of(9))
    assert (checkpoints.steps, restored(checkpoints)) == ([1], 1)
    assert os.listdir(saved(tmp_path, 2, keep=1).path(2).parent) == [checkpoints.path(2).name]


def test_a_damaged_checkpoint_is_passed_over_with_a_warning_and_never_means_step_0(tmp_path):
    checkpoints = saved(tmp_path, 1, 2)
    os.truncate(next(checkpoints.path(2).glob("*.safetensors")), 9)
    with pytest.warns(UserWarning, match=r"Restoring step 1.*has 9 bytes"):
        assert (checkpoints.steps, restored(checkpoints)) == ([1], 1)
    assert saved(tmp_path, 3).steps == [1, 3] and not checkpoints.path(2).exists()
    for step in (1, 3):
        (checkpoints.path(step) / "manifest.json").write_text("")
    with pytest.raises(fz.CheckpointError, match=r"is whole\. To start over"):
        checkpoints.restore(tree_of(0))


def test_a_reader_follows_a_job_that_removes_the_checkpoint_under_it(tmp_path, monkeypatch):
    def late_load(*arguments, **options):
        saved(tmp_path, 2, keep=1)
        return fz.load(*arguments, **options)

    monkeypatch.setattr(module, "load", late_load)
    assert restored(saved(tmp_path, 1)) == 2


def test_bad_arguments(tmp_path):
    checkpoints = saved(tmp_path, 1)
    with pytest.raises(fz.CheckpointError, match="is itself a checkpoint"):
        fz.Checkpoints(checkpoints.path(1)).restore(tree_of(0))
    with pytest.raises(fz.CheckpointError, match="a file has that name"):
        fz.Checkpoints(checkpoints.path(1) / "manifest.json")
    with pytest.raises(fz.UsageError, match="keep must be"):
        fz.Checkpoints(tmp_path, keep=0)
    with pytest.raises(fz.UsageError, match="step must be"):
        checkpoints.save(tree_of(2), 2)


def test_like_is_donated_only_once_it_is_found_to_match(mesh, tmp_path):
    checkpoints, like = saved(tmp_path, 1), tree_of(0, mesh)
    with pytest.raises(fz.CheckpointError, match="does not match"):
        checkpoints.restore(like | {"other": like["w"]}, donate=True)
    assert fz.unshard(like)["w"].sum() == 0
    assert fz.unshard(checkpoints.restore(like, donate=True)[1])["w"].sum() == 5
    with pytest.raises(fz.UsageError, match="donated"):
        fz.unshard(like)


def growth_in_states(folder, donate):
    """How far the ranks' peaks rise in a restore. Each shard is large enough for glibc to give it back."""
    with fz.Mesh(data=2, device="cpu") as mesh:
        empty = mesh.memory_stats()
        make = fz.shard_map(
            lambda: [torch.ones(2**22 + 9) for _ in range(3)], mesh, in_specs=(), out_specs=fz.P("data")
        )
        checkpoints, like, state_bytes = fz.Checkpoints(folder), make(), 3 * 2**22 * 8
        checkpoints.save(1, like)
        before = mesh.memory_stats()
        assert [(b.present - a.present) / state_bytes for a, b in zip(empty, before, strict=True)] == [
            pytest.approx(1, abs=0.2)
        ] * 2
        checkpoints.restore(like, donate=donate)
        return max(b.peak - a.present for a, b in zip(before, mesh.memory_stats(), strict=True)) / state_bytes


@pytest.mark.long
@pytest.mark.parametrize(("donate", "growth"), [(False, 1), (True, 0)])
def test_a_restore_that_donates_needs_room_for_one_state(tmp_path, donate, growth):
    local = growth_in_states(tmp_path / "local", donate)
    launched = launch(lambda number: growth_in_states(tmp_path / "launched", donate), 2)
    assert [local, *launched] == [pytest.approx(growth, abs=0.1)] * 3


@pytest.mark.long
def test_launched_processes_restore_the_step_that_process_0_sees(tmp_path):
    def program(number):
        checkpoints, mesh = fz.Checkpoints(tmp_path), fz.Mesh(device="cpu")
        for step in (1, 2, 3):
            checkpoints.save(step, tree_of(step, mesh if step > 1 else None), background=True).wait()
        steps = checkpoints.steps
        if number == 1:  # a listing that is out of date
            fz.checkpoint.rotation.step_folders = lambda root: []
        step, tree = checkpoints.restore(tree_of(0, mesh), donate=True)
        return steps, step, fz.unshard(tree)["w"].tolist()

    assert launch(program, 2) == [([2, 3], 3, [3] * 5)] * 2


@pytest.mark.long
@pytest.mark.parametrize("background", [False, True])
def test_a_kill_at_every_file_operation_of_a_save_and_its_rotation(tmp_path, background):
    found = set()
    for count in itertools.count():
        checkpoints = saved(folder := tmp_path / str(count), 1, keep=1)

        def program(number, count=count, checkpoints=checkpoints, folder=folder):
            tree = tree_of(2, fz.Mesh(device="cpu"))
            if number == 0:
                die_at(count, folder)
            checkpoints.save(2, tree, background=background).wait()

        outcomes = launch(program, 2)
        found.add((tuple(checkpoints.steps), restored(checkpoints)))
        checkpoints.save(3, tree_of(3))
        assert {path.parent for path in folder.glob("*/*")} == {checkpoints.path(3)}
        if NO_ANSWER not in outcomes:
            break
    assert found == {((1,), 1), ((1, 2), 2), ((2,), 2)}
