"""Tiny transformers models, and the contents of the folders that they are saved in."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file

SIZES = {
    "vocab_size": 19,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = SIZES | {"num_key_value_heads": 2}
VISION = {k: v for k, v in SIZES.items() if k != "vocab_size"} | {"image_size": 8, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 19, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 8}
SEQ2SEQ |= {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim")}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}

ARCHITECTURES = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=11)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=19, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    ),
    "gpt_neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SIZES)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=19, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    ),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)),
    "marian": lambda: hf.MarianMTModel(hf.MarianConfig(**SEQ2SEQ, pad_token_id=1, decoder_start_token_id=1)),
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**DECODER, **EXPERTS, num_experts=3)),
    "deepseek_v3": lambda: hf.DeepseekV3ForCausalLM(
        hf.DeepseekV3Config(
            **DECODER, **EXPERTS, n_routed_experts=4, first_k_dense_replace=1, q_lora_rank=4, kv_lora_rank=4
        )
    ),
    "qwen3_vl_moe": lambda: hf.Qwen3VLMoeForConditionalGeneration(
        hf.Qwen3VLMoeConfig(
            text_config=DECODER | EXPERTS | {"num_experts": 3},
            vision_config={
                "depth": 1,
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_heads": 2,
                "out_hidden_size": 16,
                "patch_size": 2,
            },
        )
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)),
    "llava": lambda: hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(vision_config=hf.CLIPVisionConfig(**VISION), text_config=hf.LlamaConfig(**DECODER))
    ),
    "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])),
}


def tiny(architecture):
    """In float32, as the hub's models load."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        return ARCHITECTURES[architecture]()
    finally:
        torch.set_default_dtype(default)


def assert_same_folder(ours, theirs, tolerance=0):
    """The same files with the same contents, apart from fzero's record and peft's model card."""

    def listing(folder):
        files = [file for file in folder.rglob("*") if file.is_file()]
        return sorted(file.relative_to(folder) for file in files if file.name not in ("fzero-export.json", "README.md"))

    assert listing(ours) == listing(theirs)
    for file in listing(theirs):
        if file.suffix == ".safetensors":
            torch.testing.assert_close(load_file(ours / file), load_file(theirs / file), rtol=0, atol=tolerance)
        else:
            assert _read_json(ours / file) == _read_json(theirs / file), file


def _read_json(file):
    """peft writes its sets of module names in any order."""
    value = json.loads(file.read_text())
    return {
        key: sorted(each) if key.endswith("_modules") and isinstance(each, list) else each
        for key, each in value.items()
    }
