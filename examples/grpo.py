"""A few steps of GRPO: generate a group of answers to each prompt, score them, and move towards the better ones.

The reward is for adding two numbers, and for saying little else. One set of sharded weights generates and trains, and
the reference model is a sharded copy. It needs the `huggingface` extra.
Run it with `python`, or with `torchrun --nproc-per-node=2`.
"""

import argparse
import copy
import math
import re
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import fzero as fz

PROMPTS, GROUP, ANSWER_TOKENS = 2, 8, 12
UPDATES, CLIP, KL_WEIGHT = 2, 0.2, 0.04  # several updates use each set of answers

Batch = dict[str, Tensor]


def reward(answer: str, total: int) -> float:
    is_right = re.findall(r"\d+", answer)[-1:] == [str(total)]
    return is_right + sum(map(str.isdigit, answer)) / max(1, len(answer))


def log_probabilities(model: Any, batch: Batch) -> Tensor:
    """Those of the answers' tokens. The prompts are padded on the left, and the answers on the right."""
    tokens = torch.cat([batch["prompt"], batch["answer"]], 1)[:, :-1]
    mask = torch.cat([batch["prompt_mask"], torch.ones_like(batch["answer"])], 1)[:, :-1]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    kept = batch["answer"].shape[1]
    logits = model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=kept, use_cache=False).logits
    return logits.log_softmax(2).gather(2, batch["answer"][..., None])[..., 0]


def objective(new: Tensor, batch: Batch) -> fz.Loss:
    """The clipped policy gradient and a penalty for leaving the reference, as a mean over all answers' tokens."""
    ratio, advantage = (new - batch["old"]).exp(), batch["advantage"][:, None]
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    kl = (batch["reference"] - new).exp() - (batch["reference"] - new) - 1
    mask = batch["answer_mask"]
    return fz.Loss((KL_WEIGHT * kl - gain)[mask].mean(), mask.sum(), {"kl": fz.Mean(kl[mask].mean(), mask.sum())})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    arguments = parser.parse_args()
    torch.manual_seed(0)  # launched processes must draw the same prompts

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id
    # The objective assumes that the answers come from the whole distribution.
    sampling = GenerationConfig(
        do_sample=True,
        top_k=0,
        top_p=1.0,
        temperature=1.0,
        max_new_tokens=ANSWER_TOKENS,
        eos_token_id=end,
        pad_token_id=end,
    )

    def prompt_for(a: int, b: int) -> str:
        if tokenizer.chat_template is None:
            return f"{a} + {b} ="
        chat = [{"role": "user", "content": f"What is {a} + {b}?"}]
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    with fz.Mesh(data=2, device="cuda" if torch.cuda.device_count() > 1 else "cpu") as mesh:
        params, apply = fz.from_pretrained(AutoModelForCausalLM, arguments.model, mesh)
        policy = apply.eval()  # no dropout, so that all passes see one distribution

        def sample(params: Batch, batch: Batch) -> Tensor:
            model: Any = policy.bind(params)
            tokens = model.generate(batch["prompt"], sampling, attention_mask=batch["prompt_mask"])
            return tokens[:, batch["prompt"].shape[1] :]

        def score(params: Batch, batch: Batch) -> Tensor:
            return log_probabilities(policy.bind(params), batch)

        generate = fz.evaluate(sample, pad_value=end, keep_gathered=math.inf)  # ranks may stop at different lengths
        likelihoods = fz.evaluate(score)
        optimizer = fz.optim.adamw(arguments.lr, weight_decay=0.0)
        trainer = fz.zero(
            lambda p, batch: objective(score(p, batch), batch), optimizer, mesh, clip_norm=1.0, donate=True
        )
        reference, state = copy.deepcopy(params), trainer.init(params, donate=True)

        for step in range(arguments.steps):
            # Generate. Every process gets all the answers.
            pairs = torch.randint(10, 50, (PROMPTS, 2)).repeat_interleave(GROUP, 0).tolist()
            prompts = tokenizer([prompt_for(*pair) for pair in pairs], padding=True, return_tensors="pt")
            batch = {"prompt": prompts["input_ids"], "prompt_mask": prompts["attention_mask"]}
            batch["answer"] = generate(state.params, batch)
            is_end = batch["answer"] == end
            batch["answer_mask"] = is_end.cumsum(1) == is_end  # up to the first end token, and that too

            # Score. An answer's advantage is over the others of its group.
            answers = tokenizer.batch_decode(batch["answer"], skip_special_tokens=True)
            rewards = torch.tensor(list(map(reward, answers, map(sum, pairs)))).view(PROMPTS, GROUP)
            spread, mean = torch.std_mean(rewards, 1, keepdim=True)
            batch["advantage"] = ((rewards - mean) / (spread + 1e-4)).flatten()

            # Update.
            batch |= {"old": likelihoods(state.params, batch), "reference": likelihoods(reference, batch)}
            for _ in range(UPDATES):
                state, metrics = trainer.step(state, batch)
            if mesh.process_index == 0:
                example = f"{pairs[0][0]} + {pairs[0][1]}: {answers[0]!r}"
                print(f"step {step}  reward {rewards.mean():.3f}  kl {metrics.aux['kl']:.4f}  {example}", flush=True)


if __name__ == "__main__":
    main()
