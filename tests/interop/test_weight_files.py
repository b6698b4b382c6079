"""`fz.from_pretrained` reads the files that transformers reads, and runs no code from them."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fzero as fz
from tests.support.checks import assert_equal
from tests.support.hub import ARCHITECTURES, tiny

pytestmark = pytest.mark.float32


def assert_loads_alike(cls, folder, mesh, **options):
    """The same values and the same ties as transformers gives. Returns its model."""
    params, _ = fz.from_pretrained(cls, folder, mesh, **options)
    model = cls.from_pretrained(folder, **options)
    expected = dict(model.named_parameters()) | {k: x for k, x in model.named_buffers() if k in model.state_dict()}
    assert_equal({k: x.data for k, x in fz.unshard(params).items()}, {k: x.data for k, x in expected.items()})
    return model


def save_bins(state, folder, count=1, **options):
    if count == 1:
        return torch.save(state, folder / "pytorch_model.bin", **options)
    files = {key: f"pytorch_model-{i % count + 1:05}-of-{count:05}.bin" for i, key in enumerate(state)}
    for file in set(files.values()):
        torch.save({key: state[key] for key in state if files[key] == file}, folder / file, **options)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("count", [1, 3])
def test_bin_files_with_a_tied_weight_under_both_names(mesh, tmp_path, count, zipped):
    model = tiny("llama")
    model.config.save_pretrained(tmp_path)
    save_bins(model.state_dict(), tmp_path, count, _use_new_zipfile_serialization=zipped)
    loaded = assert_loads_alike(type(model), tmp_path, mesh)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("keys", ["the hub's", "the module's"])
def test_bin_files_of_each_architecture(mesh, tmp_path, architecture, keys):
    from safetensors.torch import load_file

    model = tiny(architecture)
    model.save_pretrained(tmp_path)
    save_bins(load_file(tmp_path / "model.safetensors") if keys == "the hub's" else model.state_dict(), tmp_path, 2)
    (tmp_path / "model.safetensors").unlink()
    assert_loads_alike(type(model), tmp_path, mesh)


def test_stored_weights_that_differ_stay_apart_though_the_config_ties_them(mesh, tmp_path):
    model = tiny("llama")
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict() | {"lm_head.weight": torch.randn(19, 16)}, tmp_path / "model.safetensors")
    loaded = assert_loads_alike(type(model), tmp_path, mesh)
    assert loaded.lm_head.weight is not loaded.model.embed_tokens.weight


def test_the_order_of_preference_among_files(mesh, tmp_path):
    folder = tmp_path / "sub"
    models = {name: tiny("llama") for name in ("shards", "single", "variant", "bin", "named")}
    models["shards"].save_pretrained(folder, max_shard_size="8kB")
    models["variant"].save_pretrained(folder, variant="ema")
    save_bins(models["bin"].state_dict(), folder)

    def chosen(**options):
        params, _ = fz.from_pretrained(type(models["bin"]), tmp_path, mesh, subfolder="sub", **options)
        weight = fz.unshard(params["model.embed_tokens.weight"])
        return next(name for name, model in models.items() if torch.equal(weight, model.lm_head.weight))

    assert [chosen(), chosen(variant="ema"), chosen(use_safetensors=False)] == ["shards", "variant", "bin"]
    for name, file in ("single", "model.safetensors"), ("named", "tuned.safetensors"):
        save_file(dict(models[name].named_parameters()), folder / file)
    assert chosen() == "single"
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "tuned.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))
    assert chosen() == "named"

    # An export must not point at a file that it does not have.
    fz.save_pretrained(tmp_path / "out", *fz.from_pretrained(type(models["bin"]), folder, mesh))
    reopened = type(models["bin"]).from_pretrained(tmp_path / "out")
    assert_equal(reopened.lm_head.weight.data, models["named"].lm_head.weight.data)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_in_a_bin_file_is_run(mesh, tmp_path, monkeypatch, zipped):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    model, marker = tiny("llama"), tmp_path / "marker"
    model.config.save_pretrained(tmp_path)
    save_bins(model.state_dict() | {"extra": MakesAFile(marker)}, tmp_path, _use_new_zipfile_serialization=zipped)
    for options in {}, {"dtype": "auto"}:
        with pytest.raises(fz.CheckpointError, match="without running code"):
            fz.from_pretrained(type(model), tmp_path, mesh, **options)
    with pytest.raises(fz.UsageError, match="weights_only=False"):
        fz.from_pretrained(type(model), tmp_path, mesh, dtype="auto", weights_only=False)
    assert not marker.exists()
    torch.load(tmp_path / "pytorch_model.bin", weights_only=False)
    assert marker.exists()


@pytest.mark.parametrize("size", [0, 5000])
def test_a_bin_file_that_is_cut_short(mesh, tmp_path, size):
    model = tiny("llama")
    model.config.save_pretrained(tmp_path)
    save_bins(model.state_dict(), tmp_path)
    os.truncate(tmp_path / "pytorch_model.bin", size)
    with pytest.raises(fz.CheckpointError, match=re.escape(str(tmp_path))):
        fz.from_pretrained(type(model), tmp_path, mesh)


def test_a_damaged_index_is_named(mesh, tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path, max_shard_size="8kB")
    os.truncate(tmp_path / "model.safetensors.index.json", 100)
    with pytest.raises(fz.CheckpointError, match=r"index\.json .* is not valid JSON"):
        fz.from_pretrained(type(model), tmp_path, mesh)
