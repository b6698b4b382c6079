"""`fz.causal_lm_loss` is a transformers model's own loss without all its logits, or it refuses the model by name."""

import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fzero as fz
from tests.support.checks import assert_close
from tests.support.chunks import Footprint, chunks_of
from tests.support.compiler import fresh_compiler

pytestmark = pytest.mark.float32  # transformers computes its loss in float32

CLASSES = 53
SIZES = {"vocab_size": CLASSES, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

assert_near = functools.partial(assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def _four_rows_a_chunk():
    with chunks_of(4 * CLASSES):
        yield


@pytest.fixture
def mesh(mesh):
    with chunks_of(4 * CLASSES, mesh):
        yield mesh


def tiny(kind, **options):
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SIZES | options))


def adapted(config, kind="llama"):
    return peft.get_peft_model(tiny(kind), config)


def lora(*targets, **options):
    config = {"task_type": "CAUSAL_LM", "r": 2, "init_lora_weights": False} | options
    return adapted(peft.LoraConfig(target_modules=list(targets), **config))


MODELS = {
    "tied": lambda: tiny("llama", tie_word_embeddings=True),
    "soft cap": lambda: tiny("gemma2", final_logit_softcapping=1.5),
    "multiplied": lambda: tiny("cohere", logit_scale=0.3),
    "divided": lambda: tiny("granite", logits_scaling=4.0),
    "bias": lambda: tiny("phi"),
    "router loss": lambda: tiny("mixtral", num_local_experts=3, output_router_logits=True, router_aux_loss_coef=0.5),
    "z-loss": lambda: tiny("bamba", attn_layer_indices=[0, 1], mamba_n_heads=2, z_loss_coefficient=0.1),
    "LoRA": lambda: lora("q_proj"),
    "LoRA on the head": lambda: lora("q_proj", "lm_head", lora_dropout=0.5),
    "LoRA as wide as the head": lambda: lora("lm_head", r=CLASSES),
    "DoRA on the head": lambda: lora("lm_head", use_dora=True),
    "a saved head": lambda: lora("q_proj", modules_to_save=["lm_head"]),
    "IA3 on the head": lambda: adapted(
        peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[], init_ia3_weights=False)
    ),
    "prompt tuning": lambda: adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
}


def padded(lengths=(6, 3)):
    ids = torch.randint(3, CLASSES - 1, (len(lengths), 6))
    return {"input_ids": ids, "labels": ids.where(torch.arange(6) < torch.tensor(lengths)[:, None], -100)}


def loss_and_grads(loss_fn, params):
    torch.manual_seed(1)
    trained = {name: x for name, x in params.items() if x.requires_grad}
    loss = loss_fn()
    grads = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return loss.detach(), dict(zip(trained, grads, strict=True))


def assert_is_own_loss(model, batch, check=assert_near):
    params, apply = fz.functional(model)
    ours = loss_and_grads(lambda: fz.causal_lm_loss(apply)(params, batch), params)
    check(ours, loss_and_grads(lambda: model(**batch)[0], params))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_models_own_loss(name):
    assert_is_own_loss(MODELS[name](), padded())


@pytest.mark.parametrize(
    "more",
    [
        {"shift_labels": torch.arange(12).view(2, 6)},
        {"num_items_in_batch": torch.tensor(20)},
        {"return_dict": False},
        {"logits_to_keep": 2, "labels": torch.ones(2, 2, dtype=torch.long)},
    ],
    ids=lambda more: next(iter(more)),
)
def test_the_models_options(more):
    assert_is_own_loss(tiny("llama"), padded() | more)


def test_a_tensor_is_its_own_labels_and_keywords_go_to_the_model():
    (params, apply), ids = fz.functional(tiny("llama")), padded()["input_ids"]
    expected = apply(params, ids, labels=ids, num_items_in_batch=3).loss
    assert_near(fz.causal_lm_loss(apply)(params, ids, num_items_in_batch=3), expected)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["soft cap", "z-loss", "LoRA on the head"])
def test_it_holds_a_chunk_of_logits(name, monkeypatch):
    monkeypatch.setitem(SIZES, "vocab_size", 4000)
    (params, apply), ids = fz.functional(MODELS[name]()), torch.randint(4000, (32, 16))
    with chunks_of(16 * 4000), Footprint() as footprint:
        fz.causal_lm_loss(apply)(params, ids).backward()
    assert footprint.largest <= 16 * 4000


def with_loss(fn):
    """A Llama whose loss is `fn(logits, labels)`."""
    model = tiny("llama", num_hidden_layers=1)
    model.loss_function = lambda logits, labels, **_: fn(logits, labels)
    return model


def ce(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten(), **options)


def scaled_in_place(logits, labels):
    same = logits.float()
    logits /= 3
    return ce(same.clamp_(max=0.2), labels)


def changed_behind_a_view(logits, labels):
    view = logits.view(-1, CLASSES)
    logits *= 2
    return ce(view, labels)


def without_grad(logits, labels):
    with torch.no_grad():
        half = logits / 2
    return ce(logits - half, labels)


FOLLOWED = {
    "shifted": lambda x, y: ce(x[..., :-1, :].contiguous(), y[:, 1:]),
    "time first": lambda x, y: ce(x.transpose(0, 1), y.T),
    "masked rows": lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "one row": lambda x, y: ce(x[0, 1, None], y[0, 1], reduction="none").sum(),
    "fewer classes": lambda x, y: ce(x[:, :, :20], y.clamp(max=19)),
    "smoothed": lambda x, y: ce(x, y, label_smoothing=0.2),
    "unreduced": lambda x, y: (ce(x, y, reduction="none") * torch.arange(12)).mean(),
    "nll": lambda x, y: F.nll_loss(F.log_softmax(x, dim=2).flatten(0, 1), y.flatten()),
    "by class": lambda x, y: ce(1 - x.masked_fill(torch.arange(CLASSES) == 0, 9) * torch.rand(1, 1, CLASSES), y),
    "by row": lambda x, y: ce(torch.rand(2, 1, 1).type_as(x) * x.double(), y),
    "used twice": lambda x, y: ce(torch.where(x > 0, x, x.sigmoid() * x.detach()), y),
    "centred": lambda x, y: ce(x / x.abs().amax(-1, True), y) + (x.argmax(-1) == y).sum(),
    "entropy": lambda x, y: (x.softmax(-1) * x.log_softmax(-1)).sum(dim=-1).mean(),
    "in place": scaled_in_place,
}
REFUSED = {
    "mean": lambda x, y: ce(x - x.mean(1, keepdim=True), y),
    "transpose": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "view": lambda x, y: x.view(-1).sum(),
    "cross_entropy with weight=": lambda x, y: ce(x, y, weight=torch.ones(CLASSES)),
    "an index of the classes": lambda x, y: x[..., 0].mean(),
    "add with a tensor that has other rows": lambda x, y: ce(x + x[0], y),
    "mul in place": changed_behind_a_view,
    "div under torch.no_grad": without_grad,
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_a_model_does_to_each_row_is_followed(name):
    assert_is_own_loss(with_loss(FOLLOWED[name]), padded())


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_is_refused_by_name(name):
    params, apply = fz.functional(with_loss(REFUSED[name]))
    with pytest.raises(fz.UsageError, match=f"LlamaForCausalLM in chunks, since its logits go through {name}"):
        fz.causal_lm_loss(apply)(params, padded())


@pytest.mark.long
def test_a_model_with_several_heads_is_refused_by_name():
    config = hf.MusicgenDecoderConfig(
        vocab_size=CLASSES, hidden_size=16, num_hidden_layers=1, pad_token_id=0, bos_token_id=0
    )
    params, apply = fz.functional(hf.MusicgenForCausalLM(config))
    with pytest.raises(fz.UsageError, match="MusicgenForCausalLM in chunks"):
        fz.causal_lm_loss(apply)(params, padded())


@pytest.mark.long
def test_a_model_that_torch_compiles():
    assert_is_own_loss(torch.compile(tiny("gemma2", num_hidden_layers=1), backend="eager"), padded())


def test_a_hook_on_the_head_is_kept():
    model = tiny("llama")
    model.lm_head.register_forward_hook(lambda _, inputs, output: output * 2 if torch.is_tensor(output) else None)
    assert_is_own_loss(model, padded())


def test_bad_input():
    def call(module, batch):
        params, apply = fz.functional(module)
        return fz.causal_lm_loss(apply)(params, batch)

    model, batch = tiny("llama"), padded()
    for mistake, message in [
        (lambda: fz.causal_lm_loss(model), "takes the apply"),
        (lambda: call(nn.Linear(2, 2), batch), "Linear in chunks, since it is not a transformers model"),
        (lambda: call(model.model, batch), "LlamaModel in chunks, since its get_output_embeddings"),
        (lambda: call(model, list(batch.values())), "must be a dict"),
        (lambda: call(model, {"input_ids": batch["input_ids"]}), "has no labels"),
        (lambda: call(model, batch | {"labels": None, "shift_labels": batch["labels"]}), "returned no loss"),
        (lambda: call(model, batch | {"labels": batch["labels"][:1]}), "logits for 12 tokens, but got 6 labels"),
        (lambda: call(model, batch | {"labels": batch["input_ids"] + CLASSES}), "out of range"),
    ]:
        with pytest.raises(fz.UsageError, match=message):
            mistake()


def own_loss(apply):
    return lambda params, batch: apply(params, **batch).loss


def step_results(make_loss, model, batch, mesh, **options):
    params, apply = fz.functional(model)
    trainer = fz.zero(make_loss(apply), fz.optim.sgd(), mesh, **options)
    state = trainer.init(params)
    _, metrics, grads = trainer.gradients(state, batch)
    return metrics.loss, {name: x for name, x in fz.unshard(grads).items() if x is not None}


@pytest.mark.long
@pytest.mark.parametrize("name", ["tied", "soft cap", "bias", "LoRA", "DoRA on the head"])
def test_a_step_is_the_whole_batchs(mesh, stage, name):
    model, batch = MODELS[name](), padded((1, 1, 6, 3, 2, 5, 4))
    loss, grads = loss_and_grads(lambda: model(**batch).loss, dict(model.named_parameters()))
    assert_near(step_results(fz.causal_lm_loss, model, batch, mesh, stage=stage, microbatches=2), (loss.item(), grads))


@pytest.mark.long
@pytest.mark.parametrize("name", ["router loss", "LoRA on the head", "z-loss", "soft cap"])
def test_in_16_bits_a_step_is_as_exact_as_with_the_models_own_loss(mesh, name):
    model, batch = MODELS[name]().eval(), padded([6] * 6)
    for matrix in (weight for weight in model.parameters() if weight.ndim > 1):
        matrix.data *= 0.3  # attention is otherwise so sharp that bf16 alone changes a fifth of the gradient
    exact = step_results(own_loss, model, batch, mesh)
    assert_near(step_results(fz.causal_lm_loss, model, batch, mesh), exact)

    def error(make_loss, precision):
        if precision == "autocast":
            grads = step_results(lambda apply: torch.autocast("cpu")(make_loss(apply)), model, batch, mesh)[1]
        else:
            grads = step_results(make_loss, model, batch, mesh, precision=fz.Precision(precision, loss_scale=64))[1]
        return nn.utils.get_total_norm([x - exact[1][key] for key, x in grads.items()])

    for precision in ("bf16", "fp16", "autocast"):
        own_error = error(own_loss, precision)
        assert own_error < 0.2 * nn.utils.get_total_norm(exact[1].values()), precision
        assert error(fz.causal_lm_loss, precision) < 1.5 * own_error, precision


@pytest.mark.long
def test_compiled(mesh):
    model, batch = MODELS["soft cap"](), padded((6, 3, 2))
    with fresh_compiler(mesh) as graphs:
        ours = step_results(fz.causal_lm_loss, model, batch, mesh, compile=True)
        assert graphs()
    assert_near(ours, step_results(own_loss, model, batch, mesh))


@pytest.mark.long
@pytest.mark.parametrize("name", ["soft cap", "z-loss", "LoRA on the head"])
def test_fzeros_transforms(mesh, name):
    (params, apply), batch = (
        fz.functional(MODELS[name]().eval(), mesh),
        padded([4] * 6 if name != "z-loss" else [6] * 6),
    )
    vector = fz.value_and_grad(own_loss(apply))(params, batch)[1]

    def results(loss_fn):
        sharded = fz.hvp(loss_fn)(params, vector, batch), fz.per_example_grads(loss_fn)(params, batch)
        return fz.unshard(sharded), fz.jvp(loss_fn)(params, vector, batch), fz.evaluate(loss_fn)(params, batch)

    assert_near(results(fz.causal_lm_loss(apply)), results(own_loss(apply)), atol=1e-4)


# Sizes that some configs have beside SIZES, or in their place.
OTHER_SIZES = {
    **dict.fromkeys(["n_embd", "d_model", "dim", "emb_dim", "embedding_size", "word_embed_proj_dim", "lru_width"], 16),
    **dict.fromkeys(["ffn_dim", "decoder_ffn_dim", "d_inner", "dff", "dim_ff", "n_inner", "ffn_hidden_size"], 16),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 8),
    **dict.fromkeys(["n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "n_head", "n_heads"], 2),
    **dict.fromkeys(["decoder_attention_heads", "num_heads", "num_experts_per_tok", "mamba_n_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "rotary_dim", "mamba_d_state"], 4),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    **dict.fromkeys(["n_group", "topk_group", "n_groups"], 1),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size", "d_head", "dim_head"], 8),
    "mamba_d_head": 16,
    "vocab_size_per_layer_input": CLASSES,
    "is_decoder": True,
}
# For the kinds that those sizes do not suit, and that treat their logits in a way of their own.
OWN_SIZES = {
    "falcon_h1": {"mamba_d_ssm": 32, "lm_head_multiplier": 0.5},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "inkling_text": {"unpadded_vocab_size": CLASSES - 1},
    "mamba2": {"num_heads": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"]}
    | dict.fromkeys(["hidden_dropout_prob", "local_attention_probs_dropout_prob"], 0.0),  # it reseeds at random
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
}


def shrunk(config):
    """The arguments that make a config of this kind tiny."""
    fields = config.to_dict()
    sizes = {name: size for name, size in (SIZES | OTHER_SIZES).items() if name in fields}
    parts = {name: getattr(config, name) for name in config.sub_configs}
    parts = {name: shrunk(part) | {"model_type": part.model_type} for name, part in parts.items() if part is not None}
    return sizes | parts


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_each_causal_lm_of_transformers_gets_its_own_loss(kind):
    batch = padded() | {"use_cache": False}
    try:
        config = hf.AutoConfig.for_model(kind, **shrunk(hf.AutoConfig.for_model(kind)) | OWN_SIZES.get(kind, {}))
        with torch.device("meta"):
            assert hf.AutoModelForCausalLM.from_config(config).num_parameters() < 2e7, "too large"
        model = hf.AutoModelForCausalLM.from_config(config)
        model(**batch).loss.backward()
    except Exception as error:
        pytest.skip(f"transformers itself cannot run this kind with these sizes: {error!r:.80}")
    assert_is_own_loss(model, batch)
