import tempfile
from pathlib import Path

import pytest
import torch

import fzero as fz
from tests.support.meshes import LAUNCHED, each_rank, shared_mesh


@pytest.fixture
def mesh():
    return shared_mesh(data=LAUNCHED)


@pytest.fixture
def folder(mesh):
    with tempfile.TemporaryDirectory() as own:
        yield Path(each_rank(mesh, lambda rank: own)[0])
        each_rank(mesh, lambda rank: None)


@pytest.mark.parametrize("background", [False, True])
def test_each_process_gets_its_own_value_back(mesh, folder, background):
    w, index = fz.shard(torch.arange(5), fz.P("data"), mesh), mesh.process_index
    fz.save(folder, {"w": w, "own": fz.local({"row": index, "order": torch.arange(index)})}, background=background)
    loaded = fz.load(folder, {"w": w, "own": ...})
    assert (loaded["own"]["row"], loaded["own"]["order"].tolist()) == (index, list(range(index)))
    assert fz.unshard(loaded["w"]).tolist() == list(range(5))


def test_values_that_differ_need_local(mesh, folder):
    with pytest.raises(fz.MismatchError, match=r"row differ.*fz\.local"):
        fz.save(folder, {"w": fz.shard(torch.ones(2), fz.P(), mesh), "row": mesh.process_index})


def test_save_on_rank_0_only_raises(mesh, folder):
    w = fz.shard(torch.ones(2), fz.P("data"), mesh)
    with pytest.raises(fz.MismatchError, match=r"(?s)rank 0: fz.save.*All ranks must call fz.save"):
        fz.unshard(w) if mesh.process_index else fz.save(folder, w)
    assert list(folder.iterdir()) == []


def test_all_processes_save_one_plain_tree_at_once(mesh, folder):
    for number in range(5):
        fz.save(folder, {"x": torch.full((1000,), number)})
    each_rank(mesh, lambda rank: None)
    assert fz.load(folder)["x"].unique().tolist() == [4]
