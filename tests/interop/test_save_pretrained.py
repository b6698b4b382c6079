"""`fz.save_pretrained` against the `save_pretrained` of transformers and of peft."""

import copy
import itertools
import json
import math
import os

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

import fzero as fz
from fzero.checkpoint import files
from tests.support.checks import assert_equal
from tests.support.hub import ARCHITECTURES, assert_same_folder, tiny
from tests.support.wrappers import Hidden, Wrapper

pytestmark = pytest.mark.float32


def quick(names, *chosen):
    return [name if name in chosen else pytest.param(name, marks=pytest.mark.long) for name in names]


def assert_saves_alike(model, folder, mesh=None, tolerance=0, **options):
    fz.save_pretrained(folder / "ours", *fz.functional(model, mesh), **options)
    model.save_pretrained(folder / "theirs", **options)
    assert_same_folder(folder / "ours", folder / "theirs", tolerance)


@pytest.mark.parametrize("architecture", quick(ARCHITECTURES, "mixtral", "bert", "marian"))
def test_a_new_model_is_saved_as_transformers_saves_it(tmp_path, architecture):
    assert_saves_alike(tiny(architecture), tmp_path)


def shards_joined(folder, max_bytes):
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {file: load_file(folder / file) for file in set(weight_map.values())}
    assert all(len(shard) == 1 or sum(x.nbytes for x in shard.values()) <= max_bytes for shard in shards.values())
    return {key: shards[file][key] for key, file in weight_map.items()}


@pytest.mark.parametrize("architecture", quick(ARCHITECTURES, "llama"))
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.long)], ids=str)
def test_a_loaded_model_is_saved_in_the_same_shards_and_dtypes(mesh, tmp_path, architecture, dtype):
    model = tiny(architecture)
    model.save_pretrained(tmp_path / "base")
    params, apply = fz.from_pretrained(type(model), tmp_path / "base", mesh)
    fz.save_pretrained(tmp_path / "ours", params, apply, dtype=dtype, max_shard_size=1000)
    theirs = type(model).from_pretrained(tmp_path / "base", dtype=dtype or torch.float32)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size=1000)
    assert_equal(shards_joined(tmp_path / "ours", 1000), shards_joined(tmp_path / "theirs", math.inf))
    # transformers counts each expert as large as the stack that it is a view of, and so cuts elsewhere.
    if not any("experts" in name for name in params):
        assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_a_tie_that_the_config_does_not_make_is_saved_under_both_names(tmp_path):
    model = tiny("mixtral")
    model.lm_head.weight = model.model.embed_tokens.weight
    fz.save_pretrained(tmp_path, *fz.functional(model))
    assert_equal(dict(type(model).from_pretrained(tmp_path).state_dict()), dict(model.state_dict()))


WRAPPERS = {
    "checkpoint": checkpoint_wrapper,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "DataParallel": nn.DataParallel,
    "own": Wrapper,
    "nested": lambda module: offload_wrapper(Hidden(checkpoint_wrapper(Wrapper(module)))),
}


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("wrapper", quick(WRAPPERS, "nested", "compile"))
def test_wrappers_around_the_model_and_its_layers_leave_no_trace(tmp_path, wrapper, with_lora):
    model = tiny("llama" if with_lora else "mixtral")
    layers = model.model.layers
    if with_lora:
        model = peft.get_peft_model(model, lora(modules_to_save=["input_layernorm"]))
    model.save_pretrained(tmp_path / "theirs")
    for index, layer in enumerate(layers):
        layer.mlp = WRAPPERS[wrapper](layer.mlp)
        layers[index] = WRAPPERS[wrapper](layer)
    wrapped = WRAPPERS[wrapper](model)
    paths = [path for path, _ in wrapped.named_modules()]
    fz.save_pretrained(tmp_path / "ours", *fz.functional(wrapped))
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    assert [path for path, _ in wrapped.named_modules()] == paths


def test_any_other_module_is_saved_by_the_names_of_its_state_dict(tmp_path):
    model = nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    fz.save_pretrained(tmp_path, *fz.functional(model), dtype="float16")
    assert_equal(load_file(tmp_path / "model.safetensors"), dict(model.half().state_dict()))


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options)


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
QUERY = {"target_modules": ["q_proj"]}
ADAPTERS = {
    "lora": lambda: lora(task_type="CAUSAL_LM"),
    "dora": lambda: lora(use_dora=True),
    "modules_to_save": lambda: lora(modules_to_save=["norm"]),
    "lora on embeddings": lambda: lora(target_modules=["embed_tokens"]),
    "lora by pattern": lambda: lora(target_modules=".*embed_tokens"),
    "lora with tokens": lambda: lora(trainable_token_indices=[1, 2]),
    "trainable tokens": lambda: peft.TrainableTokensConfig(token_indices=[1, 2]),
    "prompt tuning": lambda: peft.PromptTuningConfig(**PROMPT),
    "prefix tuning": lambda: peft.PrefixTuningConfig(**PROMPT),
    "projected prefix": lambda: peft.PrefixTuningConfig(**PROMPT, prefix_projection=True, encoder_hidden_size=4),
    "p-tuning": lambda: peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=4),
    "p-tuning by lstm": lambda: peft.PromptEncoderConfig(
        **PROMPT, encoder_hidden_size=4, encoder_reparameterization_type="LSTM"
    ),
    "multitask prompts": lambda: peft.MultitaskPromptTuningConfig(**PROMPT, num_tasks=2),
    "adaption prompt": lambda: peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM"),
    "ia3": lambda: peft.IA3Config(),
    "adalora": lambda: peft.AdaLoraConfig(**QUERY, init_r=3, target_r=2, total_step=10),
    "loha": lambda: peft.LoHaConfig(**QUERY, r=2),
    "lokr": lambda: peft.LoKrConfig(**QUERY, r=2),
    "oft": lambda: peft.OFTConfig(**QUERY, r=0, oft_block_size=4),
    "vera": lambda: peft.VeraConfig(**QUERY, r=2),
    "vblora": lambda: peft.VBLoRAConfig(**QUERY, r=2, vector_length=4, num_vectors=6, save_only_topk_weights=True),
    "layer norm": lambda: peft.LNTuningConfig(),
}


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter))
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("adapter", quick(ADAPTERS, "projected prefix", "modules_to_save", "ia3"))
def test_an_adapter_is_saved_as_peft_saves_it(mesh, tmp_path, adapter):
    model = tiny("llama")
    model.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(type(model).from_pretrained(tmp_path / "base"), ADAPTERS[adapter]())
    # The prompt is computed on saving, and torch has more than one kernel for an LSTM.
    assert_saves_alike(trained(model), tmp_path, mesh, tolerance=1e-6 if "lstm" in adapter else 0)
    assert model.peft_config["default"].base_model_name_or_path == str(tmp_path / "base")


@pytest.mark.parametrize("selected", [None, ["default"], ["reference"]], ids=str)
def test_several_adapters(tmp_path, selected):
    model = peft.get_peft_model(tiny("llama"), lora())
    model.add_adapter("reference", lora(r=3))
    assert_saves_alike(trained(model), tmp_path, selected_adapters=selected)


def test_of_adapters_that_transformers_added_the_active_one_is_saved(tmp_path):
    model = tiny("llama")
    model.add_adapter(lora(), "first")
    model.add_adapter(lora(r=3), "second")
    fz.save_pretrained(tmp_path / "ours", *fz.functional(trained(model)))
    model.save_pretrained(tmp_path / "theirs")
    assert_equal(*(load_file(tmp_path / side / "adapter_model.safetensors") for side in ("ours", "theirs")))


def test_an_adapter_takes_a_dtype_and_is_never_split(tmp_path):
    model = trained(peft.get_peft_model(tiny("llama"), lora()))
    fz.save_pretrained(tmp_path / "ours", *fz.functional(model), dtype=torch.bfloat16, max_shard_size=1)
    model.bfloat16().save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_a_save_removes_its_own_stale_shards_and_no_other_file(tmp_path):
    model, ours = tiny("llama"), tmp_path / "ours"
    ours.mkdir()
    (foreign := ours / "model-00001-of-00099.safetensors").write_text("not fzero's")
    for size in "4kB", "4kB", "8kB", "1GB", "8kB":
        fz.save_pretrained(ours, *fz.functional(trained(model)), max_shard_size=size)
        model.save_pretrained(theirs := tmp_path / size, max_shard_size=size)
        assert set(os.listdir(ours)) == {*os.listdir(theirs), foreign.name, "fzero-export.json"}
    foreign.unlink()
    assert_same_folder(ours, theirs)


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    "sizes", [("12kB", "12kB"), *quick([("1GB", "12kB"), ("12kB", "1GB"), ("8kB", "12kB")])], ids=str
)
def test_a_save_that_is_cut_short_leaves_the_old_weights_or_the_new(tmp_path, monkeypatch, sizes):
    old = tiny("llama")
    new, rename = trained(copy.deepcopy(old)), files.rename_durably
    for renames in itertools.count():
        folder, count = tmp_path / str(renames), itertools.count(renames, -1)
        fz.save_pretrained(folder, *fz.functional(old), max_shard_size=sizes[0])

        def rename_or_die(source, target, count=count):
            if next(count) == 0:
                raise Killed
            rename(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(files, "rename_durably", rename_or_die)
            try:
                fz.save_pretrained(folder, *fz.functional(new), max_shard_size=sizes[1])
                break
            except Killed:
                pass
        found = type(old).from_pretrained(folder).state_dict()
        assert any(all(torch.equal(found[key], x) for key, x in model.state_dict().items()) for model in (old, new))
        fz.save_pretrained(folder, *fz.functional(new))
        assert [name for name in os.listdir(folder) if "safetensors" in name] == ["model.safetensors"]
    assert renames > 3


def test_bad_options(tmp_path):
    model = tiny("llama")
    for options, message in [
        ({"dtype": torch.int8}, "floating-point"),
        ({"dtype": "auto"}, "floating-point"),
        ({"max_shard_size": "large"}, "max_shard_size"),
        ({"max_shard_size": None}, "max_shard_size"),
        ({"selected_adapters": ["default"]}, "has none"),
    ]:
        with pytest.raises(fz.UsageError, match=message):
            fz.save_pretrained(tmp_path, *fz.functional(model), **options)
    adapted = fz.functional(peft.get_peft_model(model, lora()))
    for selected in "default", [], ["other"]:
        with pytest.raises(fz.UsageError, match=r"some of \['default'\]"):
            fz.save_pretrained(tmp_path, *adapted, selected_adapters=selected)
    assert not os.listdir(tmp_path)
