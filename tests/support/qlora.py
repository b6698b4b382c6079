"""Tiny models for QLoRA, and what plain transformers with peft computes for them."""

from unittest import mock

import peft
import torch
import transformers as hf

import fzero as fz

CAUSAL = hf.AutoModelForCausalLM
# The weights end in a partial block of 64, and their bytes do not divide among 3 ranks.
SIZES = {"vocab_size": 19, "hidden_size": 40, "intermediate_size": 74, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": lambda **sizes: hf.LlamaConfig(**SIZES | sizes, tie_word_embeddings=True),
    # Transposed weights, with biases.
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=19,
        n_embd=40,
        n_layer=2,
        n_head=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    ),
    # Experts that transformers stacks, and does not quantise.
    "mixtral": lambda: hf.MixtralConfig(
        **SIZES | {"intermediate_size": 72}, num_key_value_heads=2, num_local_experts=3
    ),
}
TOKENS = torch.randint(1, 19, (6, 7), generator=torch.Generator().manual_seed(0))


def four_bits(quant_type="nf4", use_double_quant=True, skip=None, **options):
    options |= {"quant_type": quant_type, "use_double_quant": use_double_quant}
    options = {f"bnb_4bit_{name}": value for name, value in options.items()}
    return hf.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skip, **options)


def save_in_each_process(model, folder):
    """Under torchrun each process has a folder of its own, but transformers would write only rank 0's."""
    with mock.patch.object(type(model), "should_save_on_this_rank", return_value=True):
        model.save_pretrained(folder)


def save_base(folder, family="llama", **sizes):
    torch.manual_seed(0)
    model = CAUSAL.from_config(CONFIGS[family](**sizes))
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    save_in_each_process(model, folder)
    return folder


def lora(prepare=None, **options):
    """An `adapt`. Both matrices start random, so that both have gradients."""

    def adapt(model):
        if prepare is not None:
            model = peft.prepare_model_for_kbit_training(model, **prepare)
        torch.manual_seed(1)
        targets = ["q_proj", "v_proj"] if model.config.model_type == "mixtral" else "all-linear"
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
        )

    return adapt


def plain_model(folder, adapt=lambda model: model, dtype=torch.float32, **options):
    return adapt(CAUSAL.from_pretrained(folder, dtype=dtype, device_map="cpu", **options)).train()


def loss_of(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def plain_results(model, ranks, loss_of=loss_of):
    """The loss and the gradients, as means over equal parts of the batch, since in 16 bits the cut matters."""
    parts = TOKENS.chunk(ranks)
    losses = [loss_of(model, ids) for ids in parts]
    model.zero_grad()
    sum(losses).backward()
    grads = {name: x.grad / len(parts) for name, x in model.named_parameters() if x.requires_grad}
    return sum(losses).item() / len(parts), grads


def trainer_of(apply, mesh, loss_of=loss_of, **options):
    return fz.zero(lambda params, ids: loss_of(apply.bind(params), ids), fz.optim.sgd(0.5), mesh, **options)


def assert_trains_like(model, params, apply, mesh, bound=1e-5, loss_of=loss_of, **options):
    """Compare the loss, and each gradient to within `bound` of its largest element. Returns the trainer and state."""
    loss, expected = plain_results(model, mesh.size, loss_of)
    trainer = trainer_of(apply, mesh, loss_of, **options)
    state = trainer.init(params)
    for _ in range(2):  # the second time, with prefetching
        _, metrics, grads = trainer.gradients(state, TOKENS)
        grads = {name: grad for name, grad in fz.unshard(grads).items() if grad is not None}
        assert abs(metrics.loss - loss) <= bound and grads.keys() == expected.keys() and grads
        for name, grad in expected.items():
            error = ((grads[name] - grad).abs().max() / grad.abs().max()).item()
            assert error <= bound, f"{name} is off by {error}"
    return trainer, state
