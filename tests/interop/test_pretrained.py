"""transformers and peft, on tiny models that are saved to a folder first."""

import copy
import os

import peft
import pytest
import torch
import transformers as hf

import fzero as fz
from tests.support import reference
from tests.support.checks import assert_equal
from tests.support.memory import peak_growth

pytestmark = pytest.mark.sweep

SIZES = {"vocab_size": 19, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
CAUSAL = hf.AutoModelForCausalLM
FAMILIES = {
    "llama": (CAUSAL, lambda: hf.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "gpt2": (
        CAUSAL,
        lambda: hf.GPT2Config(vocab_size=19, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0),
    ),
    "mixtral": (
        CAUSAL,
        lambda: hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=11, output_router_logits=True),
    ),
    "bert": (hf.AutoModelForMaskedLM, lambda: hf.BertConfig(**SIZES)),
}
TOKENS = torch.randint(1, 19, (5, 6), generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.float32


def saved(family, folder, **options):
    cls, config = FAMILIES[family]
    (model := cls.from_config(config())).save_pretrained(folder, **options)
    return cls, model.eval()


def language_loss(forward, batch):
    return forward(input_ids=batch["ids"], labels=batch["ids"]).loss


def plain_gradients(model, ranks):
    leaves = {name: leaf for name, leaf in model.named_parameters() if leaf.requires_grad}
    pieces = reference.pieces({"ids": TOKENS}, ranks, 1)
    loss = reference.weighted_loss(lambda piece: (language_loss(model, piece), len(piece["ids"])), pieces)
    return dict(zip(leaves, reference.gradients(loss, leaves.values()), strict=True))


def trainer_of(apply, mesh, **options):
    return fz.zero(
        lambda p, batch: language_loss(lambda **kw: apply(p, **kw), batch), fz.optim.sgd(0.5), mesh, **options
    )


def logits_of(apply, params):
    return fz.evaluate(lambda p, ids: apply.eval()(p, input_ids=ids).logits)(params, TOKENS)


@pytest.mark.long
def test_weights_load_straight_to_disk_and_are_handed_back_from_there(mesh, tmp_path):
    cls, model = saved("mixtral", tmp_path / "base")
    params, apply = fz.from_pretrained(cls, tmp_path / "base", mesh, offload=fz.Offload(params=tmp_path))
    assert all("on disk" in repr(leaf) for leaf in params.values())
    fz.save_pretrained(tmp_path / "copy", params, apply)
    assert_equal(dict(cls.from_pretrained(tmp_path / "copy").state_dict()), dict(model.state_dict()))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_load_train_and_hand_back(mesh, tmp_path, family):
    cls, model = saved(family, tmp_path / "base", max_shard_size="8kB")
    params, apply = fz.from_pretrained(cls, tmp_path / "base", mesh)
    assert_equal(
        {name: leaf.data for name, leaf in fz.unshard(params).items()}, {n: x.data for n, x in model.named_parameters()}
    )
    assert apply.bind(fz.unshard(params)).training

    expected = plain_gradients(model, mesh.size)
    for stage, precision, bound in [(1, None, 1e-5), (3, "bf16", 0.05), (3, None, 1e-5)]:
        trainer = trainer_of(apply.eval(), mesh, stage=stage, precision=precision)
        grads = fz.unshard(trainer.gradients(state := trainer.init(params), {"ids": TOKENS})[2])
        torch.testing.assert_close(grads, expected, rtol=0, atol=bound)

    state, _ = trainer.step(state, {"ids": TOKENS})
    fz.save_pretrained(tmp_path / "tuned", state.params, apply)
    reopened, report = cls.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reopened(TOKENS).logits, logits_of(apply, state.params))
    assert not torch.allclose(reopened(TOKENS).logits, model(TOKENS).logits, atol=1e-3)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}, {"init_lora_weights": "pissa"}], ids=str
)
def test_adapters(mesh, tmp_path, options):
    cls, model = saved("llama", tmp_path / "base")

    def adapt(module):
        torch.manual_seed(1)
        return peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options))

    params, apply = fz.from_pretrained(cls, tmp_path / "base", mesh, adapt=adapt)
    plain = adapt(copy.deepcopy(model))
    torch.testing.assert_close(
        {n: x.data for n, x in fz.unshard(params).items()}, {n: x.data for n, x in plain.named_parameters()}
    )
    trainer = trainer_of(apply, mesh)
    state, _, grads = trainer.gradients(trainer.init(params), {"ids": TOKENS})
    torch.testing.assert_close(
        {n: x for n, x in fz.unshard(grads).items() if x is not None}, plain_gradients(plain, mesh.size)
    )

    state, _ = trainer.apply_gradients(state, grads)
    fz.save_pretrained(tmp_path / "adapter", state.params, apply)
    assert sorted(os.listdir(tmp_path / "adapter")) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "fzero-export.json",
    ]
    reopened = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    torch.testing.assert_close(reopened(TOKENS).logits, logits_of(apply, state.params))


def test_adapt_may_grow_the_vocabulary(mesh, tmp_path):
    cls, model = saved("llama", tmp_path)
    params, apply = fz.from_pretrained(cls, tmp_path, mesh, adapt=lambda m: m.resize_token_embeddings(23) and m)
    logits = logits_of(apply, params)
    assert logits.shape[-1] == 23 and "lm_head.weight" not in params
    torch.testing.assert_close(logits[..., :19], model(TOKENS).logits)


@pytest.mark.parametrize("how", ["grown", "added"])
def test_other_ways_to_an_adapter_give_a_folder_that_peft_opens(mesh, tmp_path, how):
    def adapt(module):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        if how == "added":
            return module.add_adapter(config) or module
        module.resize_token_embeddings(23)
        return peft.get_peft_model(module, config)

    cls, model = saved("llama", tmp_path / "base")
    params, apply = fz.from_pretrained(cls, tmp_path / "base", mesh, adapt=adapt)
    fz.save_pretrained(tmp_path / "adapter", params, apply)
    model.resize_token_embeddings(23 if how == "grown" else None)
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(model, tmp_path / "adapter")(TOKENS).logits, logits_of(apply, params)
    )
    with pytest.raises(fz.CheckpointError, match="Use another folder"):
        fz.save_pretrained(tmp_path / "adapter", *fz.from_pretrained(cls, tmp_path / "base", mesh))


def test_lora_on_the_meta_device_starts_as_its_config_says(mesh):
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights="gaussian")
    with torch.device("meta"):
        model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(400, 4)), config)
    a, b = (leaf for name, leaf in fz.unshard(fz.functional(model, mesh)[0]).items() if "lora" in name)
    assert a.std().item() == pytest.approx(1 / 2, rel=0.2) and not b.any()


def test_a_new_head_is_initialised_and_rotary_buffers_survive_bf16(mesh, tmp_path):
    _, model = saved("llama", tmp_path)
    params, apply = fz.from_pretrained(
        hf.AutoModelForSequenceClassification, tmp_path, mesh, num_labels=50, pad_token_id=0
    )
    assert fz.unshard(params["score.weight"]).std().item() == pytest.approx(model.config.initializer_range, rel=0.2)
    inv_freq = fz.evaluate(lambda p, x: apply.bind(p).model.rotary_emb.inv_freq, precision="bf16")(
        params, torch.ones(1)
    )
    assert_equal(inv_freq, model.model.rotary_emb.inv_freq)


def test_generate_under_evaluate(mesh, tmp_path):
    cls, model = saved("gpt2", tmp_path)
    params, apply = fz.from_pretrained(cls, tmp_path, mesh)

    def generate(model, ids):
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=ids[0, 0].item() % 4 + 1, pad_token_id=0
        )

    expected = torch.nn.utils.rnn.pad_sequence([generate(model, ids[None])[0] for ids in TOKENS[:3]], True, -1)
    assert_equal(
        fz.evaluate(lambda p, ids: generate(apply.eval().bind(p), ids), pad_value=-1)(params, TOKENS[:3]), expected
    )


@pytest.mark.sweep(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_transformers_model_on_the_meta_device(mesh, family):
    cls, config = FAMILIES[family]
    with torch.device("meta"):
        meta = cls.from_config(config())
    params, apply = fz.functional(meta, mesh)
    model, weights = cls.from_config(config()).eval(), fz.unshard(params)
    for name, leaf in model.named_parameters():
        assert weights[name].std().item() == pytest.approx(leaf.std().item(), rel=5 / leaf.numel() ** 0.5), name
    model.load_state_dict(weights, strict=False)
    torch.testing.assert_close(logits_of(apply, params), model(TOKENS).logits)


@pytest.mark.long
def test_no_process_holds_the_whole_model(tmp_path):
    sizes = SIZES | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
    (model := hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))).save_pretrained(tmp_path / "base")
    whole = sum(leaf.nbytes for leaf in model.parameters())
    with fz.Mesh(data=4, device="cpu") as mesh:
        saved("llama", tmp_path / "tiny")  # so that the imports are not counted
        fz.save_pretrained(tmp_path / "warm", *fz.from_pretrained(CAUSAL, tmp_path / "tiny", mesh))
        program, *ranks = peak_growth(
            mesh, lambda: fz.save_pretrained(tmp_path / "out", *fz.from_pretrained(CAUSAL, tmp_path / "base", mesh))
        )
    print(f"of {whole >> 20} MiB, the program held {program >> 20} and a rank at most {max(ranks) >> 20}")
    assert program < 0.1 * whole and max(ranks) < 0.4 * whole


def test_save_pretrained_replaces_only_its_own_files(mesh, tmp_path):
    cls, _ = saved("llama", tmp_path / "base")
    params, apply = fz.from_pretrained(cls, tmp_path / "base", mesh)
    before = {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()}
    with pytest.raises(fz.CheckpointError, match=r"did not write.*config\.json.*model\.safetensors"):
        fz.save_pretrained(tmp_path / "base", params, apply)
    assert {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()} == before

    fz.save_pretrained(tmp_path / "out", params, apply)
    (tmp_path / "out/tokenizer.json").write_text("{}")
    fz.save_pretrained(tmp_path / "out", {name: leaf * 0 for name, leaf in fz.unshard(params).items()}, apply)
    assert (tmp_path / "out/tokenizer.json").exists() and not cls.from_pretrained(tmp_path / "out").lm_head.weight.any()


def test_bad_input(mesh, tmp_path):
    cls, _ = saved("llama", tmp_path)
    with pytest.raises(fz.UsageError, match="must be a transformers class"):
        fz.from_pretrained(str(tmp_path), cls, mesh)
    with pytest.raises(fz.UsageError, match="device_map"):
        fz.from_pretrained(cls, tmp_path, mesh, device_map="auto")
    with pytest.raises(fz.UsageError, match="must return the module"):
        fz.from_pretrained(cls, tmp_path, mesh, adapt=lambda module: None)
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(fz.CheckpointError, match=str(tmp_path)):
        fz.from_pretrained(cls, tmp_path, mesh)
