"""Fine-tune a pretrained language model on padded text, in full or with LoRA, in a run that survives being killed.

Run it again with the same --out, on any number of ranks, and it goes on from its last checkpoint. At the end it
exports the model, opens it with plain transformers, and compares the logits. It needs the `huggingface` extra.

    python examples/finetune.py --out run --ranks 2 --die-after 5
    python examples/finetune.py --out run --ranks 3
"""

import argparse
import os
import signal
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fzero as fz
from fzero.demo.text import read_text

ROWS, LONGEST = 6, 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the checkpoint and the result")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's own help topics")
    parser.add_argument("--ranks", type=int, default=int(os.environ.get("WORLD_SIZE", 2)))
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--save-every", type=int, default=4)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    parser.add_argument("--die-after", type=int, metavar="STEP", help="kill the program there, as a scheduler might")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    return parser.parse_args()


def batches_of(model: str, text: Path | None, count: int) -> list[dict[str, Tensor]]:
    """Random paragraphs of the text, each padded to the longest of its batch."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = [each.strip() for each in read_text(text, 1).split("\n\n") if len(each.split()) > 1]
    if not paragraphs:
        raise SystemExit(f"{text} has no paragraph of two words or more. Give --text a longer file.")
    batches = []
    for rows in torch.randint(len(paragraphs), (count, ROWS), generator=torch.Generator().manual_seed(0)).tolist():
        texts = [paragraphs[row] for row in rows]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
        ids, mask = batch["input_ids"], batch["attention_mask"]
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return batches


def with_lora(model: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM", target_modules="all-linear"))


def main() -> None:
    arguments = parse_arguments()
    checkpoints, result = fz.Checkpoints(arguments.out / "checkpoint", keep=1), arguments.out / "result"
    batches = batches_of(arguments.model, arguments.text, max(1, arguments.steps))
    mesh = fz.Mesh(data=arguments.ranks, device=None if torch.cuda.device_count() >= arguments.ranks else "cpu")
    torch.manual_seed(0)
    adapt = with_lora if arguments.lora else None
    params, apply = fz.from_pretrained(AutoModelForCausalLM, arguments.model, mesh, adapt=adapt)
    forward = apply.eval()  # no dropout, so that the losses do not depend on the number of ranks

    def loss_fn(params: dict[str, Tensor], batch: dict[str, Tensor]) -> Tensor:
        return forward(params, **batch, use_cache=False).loss  # a mean over labels, which fzero counts

    rate = fz.optim.linear_schedule(1e-3 if arguments.lora else 1e-4, 0.0, arguments.steps)
    optimizer = fz.optim.adamw(rate, mask=lambda path, leaf: leaf.ndim > 1)
    trainer = fz.zero(loss_fn, optimizer, mesh, stage=3, clip_norm=1.0, precision=arguments.precision, donate=True)
    start, state = checkpoints.restore(trainer.init(params, donate=True), donate=True)

    for position in range(start, arguments.steps):
        state, metrics = trainer.step(state, batches[position])
        if mesh.process_index == 0:
            print(f"step {position + 1:3}  loss {metrics.loss:.6f}  on {mesh}", flush=True)
        if (position + 1) % arguments.save_every == 0:
            checkpoints.save(position + 1, state)
        if position + 1 == arguments.die_after:
            os.kill(os.getpid(), signal.SIGKILL)

    fz.save_pretrained(result, state.params, apply)
    prompt = batches[-1]["input_ids"][:1]
    logits = fz.evaluate(lambda p, tokens: forward(p, input_ids=tokens).logits)(state.params, prompt)
    mesh.close()
    if mesh.process_index == 0:
        reopened = AutoModelForCausalLM.from_pretrained(
            arguments.model if arguments.lora else result, dtype=torch.float32
        )
        reopened = peft.PeftModel.from_pretrained(reopened, result) if arguments.lora else reopened
        distance = (reopened(prompt).logits - logits).abs().max().item()
        print(f"Largest difference from the logits of {result}, opened with transformers: {distance:.1e}")


if __name__ == "__main__":
    main()
