"""Fine-tune SmolLM2 with TRL's SFTTrainer and a DeepSpeed config. Two lines differ from the script for DeepSpeed.

It learns to recite Python's own help topics. Run it again with the same --out, on any number of ranks that divides 4,
and it goes on from its last checkpoint. It needs the `trl` extra.

    torchrun --nproc-per-node=2 examples/trl_sft.py --out run
    python examples/trl_sft.py --out run --steps 12
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import fzero as fz

EXAMPLES_A_STEP = 4


def conversations() -> Dataset:
    """A question on each topic, and its first paragraph of prose as the answer."""
    rows = []
    for topic, text in topics.items():
        paragraphs = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
        answer = next((paragraph for paragraph in paragraphs if paragraph.endswith(".")), paragraphs[0])
        question = {"role": "user", "content": f"What does Python's manual say about {topic}?"}
        rows.append({"prompt": [question], "completion": [{"role": "assistant", "content": answer}]})
    return Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", required=True, help="the folder for the checkpoints and the result")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lora", action="store_true")
    arguments = parser.parse_args()

    data = conversations().train_test_split(test_size=4, seed=0)
    args = SFTConfig(
        arguments.out,
        max_steps=arguments.steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=max(1, EXAMPLES_A_STEP // int(os.environ.get("WORLD_SIZE", 1))),
        learning_rate=1e-3 if arguments.lora else 1e-4,
        lr_scheduler_type="constant",
        max_length=128,
        pad_to_multiple_of=None,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        logging_steps=1,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        save_total_limit=1,
    )
    trainer = fz.with_zero(SFTTrainer)(
        arguments.model,
        args,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if arguments.lora else None,
        zero=Path(__file__).with_name("ds_config.json"),
    )
    trainer.train(get_last_checkpoint(arguments.out) if os.path.isdir(arguments.out) else None)
    trainer.save_model()


if __name__ == "__main__":
    main()
