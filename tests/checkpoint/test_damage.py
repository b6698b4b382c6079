"""A checkpoint is whole or refused, whatever happens to the processes or the files."""

import itertools
import json
import os
import resource
import signal
import sys

import pytest
import torch

import fzero as fz
from fzero.checkpoint import manifest
from fzero.runtime.mesh import run
from tests.support.launcher import NO_ANSWER, launch


def generation(number, mesh):
    tensors = {"a": torch.full((6, 50), float(number)), "b": torch.full((3,), number)}
    return fz.shard(tensors, fz.P("data"), mesh) | {"number": number}


def generation_in(folder):
    loaded = fz.load(folder)
    assert (loaded["a"] == loaded["number"]).all() and (loaded["b"] == loaded["number"]).all()
    return loaded["number"]


def die_at(count, folder):
    """Kill this process before its `count`th operation on a file, a write halfway through among them."""
    operations = itertools.count()

    def tick():
        if next(operations) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, args):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.listdir") and str(folder) in str(args[0]):
            tick()

    fsync, memory_of = os.fsync, fz.checkpoint.files.memory_of
    os.fsync = lambda descriptor: (tick(), fsync(descriptor), tick())
    fz.checkpoint.files.memory_of = lambda tensor: (tick(), memory_of(tensor))[1]
    sys.addaudithook(audit)


@pytest.mark.long
@pytest.mark.parametrize(("victims", "existing"), [((0, 1), True), ((0,), True), ((1,), True), ((0, 1), False)])
def test_a_kill_at_every_file_operation(mesh, tmp_path, victims, existing):
    found = []
    for count in itertools.count():
        folder = tmp_path / str(count)
        if existing:
            fz.save(folder, generation(1, mesh))

        def program(number, count=count, folder=folder):
            tree = generation(2, fz.Mesh(device="cpu"))
            if number in victims:
                die_at(count, folder)
            fz.save(folder, tree)

        outcomes = launch(program, 2)
        found.append(generation_in(folder) if existing or (folder / "manifest.json").exists() else 1)
        fz.save(folder, generation(3, mesh))
        assert generation_in(folder) == 3 and len(os.listdir(folder)) == 1 + mesh.size
        if NO_ANSWER not in outcomes:
            break
    assert count > (15 if 0 in victims else 8) and (found[0], found[-1], outcomes) == (1, 2, [None, None])


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("limits", [(500, None), (None, 500), (1800, 1800)], ids=["rank 0", "rank 1", "the manifest"])
def test_a_full_disk_keeps_the_old_checkpoint(tmp_path, limits, background):
    def limit(rank, limits):
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (limits[rank.index] or resource.RLIM_INFINITY, resource.RLIM_INFINITY)
        )

    with fz.Mesh(data=2, device="cpu") as mesh:
        fz.save(tmp_path, generation(1, mesh))
        before = sorted(os.listdir(tmp_path))
        run(mesh, "a test", limit, limits)
        with pytest.raises(fz.CheckpointError, match=r"Cannot write .*fzero-.*: File too large"):
            fz.save(tmp_path, generation(2, mesh) | {"notes": "x" * 2000}, background=background).wait()
        assert (generation_in(tmp_path), sorted(os.listdir(tmp_path))) == (1, before)
        run(mesh, "a test", limit, (None, None))
        fz.save(tmp_path, generation(3, mesh))
    assert generation_in(tmp_path) == 3


def test_data_is_on_the_disk_before_the_manifest_names_it(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.readlink(f"/proc/self/fd/{fd}")[-16:]) or fsync(fd))
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(f"to {new.suffix}") or replace(old, new))
    fz.save(folder := tmp_path / "a-folder-for-it", torch.ones(1))
    parent, own = str(tmp_path)[-16:], str(folder)[-16:]
    assert events[0] == parent and events[1].endswith("00000.partial")
    assert events[2:] == ["to .safetensors", own, "manifest.partial", "to .json", own]


def test_files_that_fzero_did_not_write_are_left_alone(mesh, tmp_path):
    theirs = {"notes.txt": "a", "model.safetensors": "b", "fzero-backup.safetensors": "c"}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    for number in (1, 2):
        fz.save(tmp_path, generation(number, mesh))
    assert {name: (tmp_path / name).read_text() for name in theirs} == theirs
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(fz.CheckpointError, match=r"manifest\.json is not a manifest.*not be overwritten"):
        fz.save(tmp_path, generation(3, mesh))
    with pytest.raises(fz.CheckpointError, match=r"notes\.txt"):
        fz.save(tmp_path / "notes.txt", generation(3, mesh))
    assert sorted(os.listdir(tmp_path)) == before


@pytest.fixture
def saved(mesh, tmp_path):
    fz.save(tmp_path, generation(1, mesh))
    return tmp_path


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: os.truncate(path, 100), "it has 100 bytes"),
        (lambda path: flip(path, -100), "bytes of a do not match"),
        (lambda path: flip(path, 20), "header does not match"),
        (lambda path: flip(path, 6), "header does not match"),
    ],
)
def test_a_damaged_shard_is_refused(mesh, saved, damage, cause):
    damage(path := sorted(saved.glob("*.safetensors"))[1])
    for like in (None, generation(0, mesh)):
        with pytest.raises(fz.CheckpointError, match=f"{path.name}.*{cause}"):
            fz.load(saved, like)


def test_any_flipped_byte_of_the_manifest_is_noticed(saved):
    for at in range((path := saved / "manifest.json").stat().st_size):
        flip(path, at)
        with pytest.raises(fz.CheckpointError, match=r"manifest\.json"):
            fz.load(saved)
        flip(path, at)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(version=2), "version 2.*Upgrade fzero"),
        (lambda m: m.update(format="other"), "not a manifest of fzero's"),
        (lambda m: m["files"][0].update(name="../secret.safetensors"), "not a file of this checkpoint"),
        (lambda m: (m.update(id="../x"), m["files"][0].update(name="fzero-../x-00000.safetensors")), "not a file of"),
        (lambda m: m["tensors"][0].update(shape=[10**9, 10**9]), "larger than its files"),
        (lambda m: m["tensors"][0].update(shape=[6, 5]), "does not hold a as"),
        (lambda m: m["tensors"][0].update(dtype="load"), "damaged"),
        (lambda m: m.update(mesh=[["data", 10**12]]), "not one for each rank"),
        (lambda m: m.update(tree={"tensor": -1}), "damaged"),
        (lambda m: m.update(tree={"pickle": "cos"}), "not a node"),
        (lambda m: m.update(tree={"record": [], "name": "print('x')"}), "damaged"),
    ],
)
def test_a_manifest_that_was_made_up(saved, change, cause):
    content = json.loads((saved / "manifest.json").read_text())
    change(content)
    content["checksum"] = manifest._checksum({key: content[key] for key in ("mesh", "files", "tensors", "tree")})
    (saved / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(fz.CheckpointError, match=cause):
        fz.load(saved)


@pytest.mark.parametrize(
    ("file", "reader"),
    [
        ("mp_rank_00_model_states.pt", "fz.load_deepspeed"),
        ("global_step3/zero_pp_rank_0_mp_rank_00_model_states.pt", "fz.load_deepspeed"),
        ("__0_0.distcp", "fz.from_dtensor"),
        ("config.json", "fz.from_pretrained"),
    ],
)
def test_another_librarys_checkpoint_names_its_reader(tmp_path, file, reader):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    with pytest.raises(fz.CheckpointError, match=reader):
        fz.load(tmp_path)


def test_what_is_not_a_checkpoint(tmp_path):
    for path, cause in [(tmp_path, "has no manifest.json"), (tmp_path / "none", "does not exist")]:
        with pytest.raises(fz.CheckpointError, match=cause):
            fz.load(path)
    (path := tmp_path / "manifest.json").write_text("[" * 10**6)
    with pytest.raises(fz.CheckpointError, match="damaged"):
        fz.load(tmp_path)
    os.truncate(path, 2**40)  # sparse
    with pytest.raises(fz.CheckpointError, match="at most 64 MiB"):
        fz.load(tmp_path)


def test_a_tree_of_another_shape_is_refused(mesh, saved):
    like = {"a": torch.ones(6, 51), "b": torch.ones(3), "c": torch.ones(1), "number": torch.ones(())}
    lines = (
        r"(?s)c: not in the.*number: .*no tensor.*a: float64\[6, 51\], but .*\[6, 50\].*b: float64\[3\], but .*int64"
    )
    with pytest.raises(fz.CheckpointError, match=lines):
        fz.load(saved, fz.shard(like, fz.P(), mesh))
