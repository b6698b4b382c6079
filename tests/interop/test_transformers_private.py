"""One test for each private transformers API, so that an upgrade which changes one fails here first."""

import re
from pathlib import Path

import peft
import torch
import transformers as hf
from safetensors.torch import load_file

from fzero.interop.huggingface import transformers_private
from tests.support.hub import tiny

EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"


def test_each_function_has_a_test():
    functions = re.findall(r"^def (\w+)", Path(transformers_private.__file__).read_text(), re.MULTILINE)
    assert len(functions) > 5
    assert [name for name in functions if f"transformers_private.{name}" not in Path(__file__).read_text()] == []


def test_the_chosen_files_and_their_keys(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    with transformers_private.recording_weight_files() as chosen:
        model = hf.MixtralForCausalLM.from_pretrained(tmp_path)
    hf.MixtralForCausalLM.from_pretrained(tmp_path)
    assert chosen == [[str(tmp_path / "model.safetensors")]]

    stored = load_file(tmp_path / "model.safetensors")
    direct, conversions = transformers_private.match_stored_keys(model, stored)
    assert direct["model.layers.0.mlp.gate.weight"] == "model.layers.0.block_sparse_moe.gate.weight"
    converted = {key: x for each in conversions for key, x in each.run(model, stored).items()}
    assert torch.equal(converted[EXPERTS], model.get_parameter(EXPERTS))


def test_the_hubs_format():
    model = tiny("mixtral")
    state = model.state_dict()
    assert [EXPERTS] in transformers_private.converted_together(model, state)
    assert len(transformers_private.in_hub_format(model, {EXPERTS: state[EXPERTS]})) == 2 * 11
    assert transformers_private.in_hub_format(model, state)["lm_head.weight"] is state["lm_head.weight"]


def test_keys_that_are_ignored_or_kept_in_fp32():
    model, positions = tiny("marian"), "model.encoder.embed_positions.weight"
    assert positions in transformers_private.keys_ignored_on_save(model)
    assert positions in transformers_private.keys_that_may_be_missing(model)
    model, keys = tiny("t5"), ["DenseReluDense.wi.weight", "DenseReluDense.wo.weight"]
    assert transformers_private.keys_kept_in_fp32(model, keys, torch.float16) == {keys[1]}
    assert transformers_private.keys_kept_in_fp32(model, keys, torch.bfloat16) == set()


def test_a_models_own_adapters():
    model, config = tiny("llama"), peft.LoraConfig(r=2)
    assert not transformers_private.has_own_adapters(peft.get_peft_model(tiny("llama"), config))
    model.add_adapter(config)
    assert transformers_private.has_own_adapters(model)


def test_remote_code_is_copied(tmp_path, monkeypatch):
    (tmp_path / "modeling_mine.py").write_text("import transformers\nclass Mine(transformers.LlamaModel): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    cls = __import__("modeling_mine").Mine
    cls.register_for_auto_class()
    model = cls(tiny("llama").config)
    (tmp_path / "out").mkdir()
    transformers_private.save_remote_code(model, tmp_path / "out", model.config)
    assert (tmp_path / "out/modeling_mine.py").exists() and model.config.auto_map == {"AutoModel": "modeling_mine.Mine"}
