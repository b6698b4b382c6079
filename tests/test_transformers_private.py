"""One test for each private transformers API, so that an upgrade which changes one fails here first."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import fzero as fz
from fzero import transformers_private
from tests.support.hub import tiny

EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"


def test_each_function_has_a_test():
    functions = re.findall(r"^def ([a-z]\w+)", Path(transformers_private.__file__).read_text(), re.MULTILINE)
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


@pytest.mark.float32
def test_a_stored_4_bit_model_opens_on_the_meta_device(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    config, checked = hf.BitsAndBytesConfig(load_in_4bit=True), []
    hf.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu").save_pretrained(
        tmp_path / "4"
    )
    with transformers_private.quantising_on_meta(checked.append):
        model = hf.LlamaForCausalLM.from_pretrained(tmp_path / "4", device_map="meta", use_kernels=False)
    assert checked[0]["load_in_4bit"] and model.model.layers[0].mlp.up_proj.weight.shape == (24, 16)
    assert (
        hf.LlamaForCausalLM.from_pretrained(tmp_path / "4", use_kernels=False)
        .model.layers[0]
        .mlp.up_proj.weight.quant_state
    )

    transformers_private.forget_quantiser_conversions(model)
    direct, conversions = transformers_private.match_stored_keys(model, load_file(tmp_path / "4/model.safetensors"))
    assert "model.layers.0.mlp.up_proj.weight" in direct and not conversions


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


def test_a_copy_records_its_routers_logits_once_it_is_registered():
    model = tiny("mixtral")
    twin = object.__new__(type(model.model))
    vars(twin).update(vars(model.model))
    assert transformers_private.is_model(twin) and not transformers_private.is_model(model.lm_head)
    transformers_private.register_outputs(twin)
    assert twin(torch.ones(1, 3, dtype=torch.int64), output_router_logits=True).router_logits


@pytest.mark.long
def test_the_flag_of_the_recording_hooks_is_not_taken_for_lost_state(mesh):
    model, tokens = tiny("mixtral"), torch.arange(12).view(3, 4)
    model.router_aux_loss_coef = 1.0
    params, apply = fz.functional(model)

    def loss_fn(params, tokens):
        return fz.Mean(apply(params, tokens, labels=tokens, output_router_logits=True).loss)

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh)
    _, metrics = trainer.step(trainer.init(params), tokens)
    losses = [model(row, labels=row, output_router_logits=True).loss.item() for row in tokens.split(1)]
    assert metrics.loss == pytest.approx(sum(losses) / 3, rel=1e-5)
    assert getattr(model.model, transformers_private.HAS_RECORDING_HOOKS)


def test_initialising_again():
    model = tiny("mixtral")
    model.lm_head.weight.data.fill_(7)
    transformers_private.initialise(model)
    assert model.lm_head.weight.abs().max() < 7
    assert transformers_private.initialiser_of(model).__name__ == "_init_weights"


def test_the_modules_that_stay_in_float32():
    model = hf.T5Model(hf.T5Config(vocab_size=4, d_model=4, d_ff=4, num_layers=1))
    assert [list(patterns) for patterns in transformers_private.modules_kept_in_fp32(model)] == [["wo"], []]


def test_a_name_that_has_moved_is_an_error(monkeypatch):
    params, apply = fz.functional(model := tiny("mixtral"))
    monkeypatch.delattr(hf.modeling_utils, "_CAN_RECORD_REGISTRY")
    with pytest.raises(fz.UsageError, match=r"needs _CAN_RECORD_REGISTRY, which transformers .* lacks"):
        apply(params, torch.ones(1, 3, dtype=torch.int64))
    monkeypatch.setattr("inspect.getsource", lambda module: "")
    transformers_private._require_set_in.cache_clear()
    with pytest.raises(fz.UsageError, match="needs _weight_conversions"):
        transformers_private.converted_together(model, [])


def test_no_other_file_names_transformers_private_attributes():
    ours = Path(transformers_private.__file__)
    names = set(re.findall(r'"(_\w+)"', ours.read_text()))
    others = [path for path in Path(fz.__file__).parent.rglob("*.py") if path != ours]
    assert len(names) > 8
    assert [
        (path.name, name) for path in others for name in names if re.search(rf'[."]{name}\b', path.read_text())
    ] == []
