"""`remat=` on transformers' models, whose layers write to a KV cache and report their outputs through hooks."""

import contextlib

import peft
import pytest
import torch
import transformers as hf

import fzero as fz
from tests.support.compiler import fresh_compiler
from tests.support.hub import ARCHITECTURES
from tests.support.meshes import shared_mesh
from tests.support.operations import counts_of

pytestmark = [pytest.mark.long, pytest.mark.float32, pytest.mark.filterwarnings("error::fzero.TrainingWarning")]


def language_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def with_router_loss(model, ids):
    output = model(input_ids=ids, labels=ids, output_router_logits=True, output_hidden_states=True)
    return output.loss + output.aux_loss + output.hidden_states[1].square().mean()


def continuing_from_the_cache(model, ids):
    cache = hf.DynamicCache()
    model(input_ids=ids[:, :3], cache=cache)
    return model(input_ids=ids[:, 3:], cache=cache).logits.square().mean()


def against_the_base(model, ids):
    logits = model(input_ids=ids).logits
    with model.disable_adapter():
        return (logits - model(input_ids=ids).logits + 1).square().mean()


def with_lora():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], lora_dropout=0.2, init_lora_weights=False)
    return peft.get_peft_model(ARCHITECTURES["llama"](), config)


def t5_with_repeated_blocks():
    sizes = {"vocab_size": 19, "d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0))


def checkpointing():
    model = ARCHITECTURES["llama"]()
    model.activation_checkpointing_enable()
    return model


CASES = {
    **{name: (ARCHITECTURES[name], language_loss, {}) for name in ("llama", "gpt2", "bert", "bart")},
    "t5": (t5_with_repeated_blocks, language_loss, {}),
    "router loss": (ARCHITECTURES["mixtral"], with_router_loss, {}),
    "cache": (ARCHITECTURES["llama"], continuing_from_the_cache, {}),
    "lora": (with_lora, against_the_base, {"precision": "bf16"}),
    "its own checkpoints": (checkpointing, language_loss, {}),
    "compiled": (ARCHITECTURES["llama"], language_loss, {"compile": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_remat_changes_no_gradient_and_adds_no_gather(case):
    build, loss, options = CASES[case]
    params, apply = fz.functional(build().train())
    mesh, ids = shared_mesh(data=2), torch.randint(1, 19, (4, 6))
    results, gathers, runs = [], [], []
    with fresh_compiler(mesh) if options.get("compile") else contextlib.nullcontext():
        for remat in (False, True):
            trainer = fz.zero(lambda p, ids: loss(apply.bind(p), ids), fz.optim.sgd(), mesh, remat=remat, **options)
            state = trainer.init(params)
            grads = trainer.gradients(state, ids)[2]
            results.append({name: grad for name, grad in fz.unshard(grads).items() if grad is not None})
            with fz.trace(mesh) as trace:
                trainer.gradients(state, ids)
            gathers.append(sum(event.kind == "all_gather" for event in trace.events))
            if case != "compiled":  # which a dispatch mode cannot follow
                runs.append(counts_of(lambda: trainer.gradients(state, ids), mesh).calls.total())  # noqa: B023
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    assert gathers[1] <= gathers[0]
    assert not runs or case == "its own checkpoints" or runs[1] > 1.1 * runs[0]
