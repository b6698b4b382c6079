"""The time of a step under fz.with_zero, as a ratio to fz.zero on the same model, loss and microbatches.

    torchrun --standalone --nproc-per-node=2 benchmarks/with_zero.py [--stage 3] [Trainer SFT DPO Reward]

The two take turns, step by step. The Trainer's time is all of its loop: loading, callbacks, logging and TRL's metrics.
It needs the `trl` extra.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import torch
import transformers as hf
import trl
from tokenizers import Tokenizer, models
from torch.nn.functional import logsigmoid
from trl.trainer.utils import add_fused_lm_head

import fzero as fz

KINDS = ("Trainer", "SFT", "DPO", "Reward")
VOCABULARY, ROWS, MICROBATCHES, WARM_UP = 4096, 4, 2, 3


def save_model(folder: str, width: int, layers: int) -> None:
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    config = hf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, pad_token_id=0, use_cache=False, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder)


def make_trainer(kind: str, folder: str, arguments: argparse.Namespace) -> Any:
    rows = ROWS * MICROBATCHES * int(os.environ.get("WORLD_SIZE", 1)) * (WARM_UP + arguments.steps)
    tokens = torch.randint(2, VOCABULARY, (3, rows, arguments.length), generator=torch.Generator().manual_seed(0))
    half = arguments.length // 2
    columns = {
        "DPO": {
            "prompt_ids": tokens[0, :, :half],
            "chosen_ids": tokens[1, :, half:],
            "rejected_ids": tokens[2, :, half:],
        },
        "Reward": {"chosen_ids": tokens[0], "rejected_ids": tokens[1]},
    }.get(kind, {"input_ids": tokens[0], "labels": tokens[0]})
    config = hf.TrainingArguments if kind == "Trainer" else getattr(trl, f"{kind}Config")
    args = config(
        os.path.join(folder, "out"),
        **({} if kind == "Trainer" else {"pad_to_multiple_of": None}),
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        activation_checkpointing=False,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=MICROBATCHES,
        num_train_epochs=1,
        weight_decay=0.01,
        logging_steps=10,
        save_strategy="no",
        disable_tqdm=True,
        log_level_replica="error",
    )

    class Keeping(hf.Trainer if kind == "Trainer" else getattr(trl, f"{kind}Trainer")):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
            return dataset  # it has tokens already

        def get_batch_samples(self, *args: Any) -> Any:
            self.latest, count = super().get_batch_samples(*args)
            return self.latest, count

    dataset = datasets.Dataset.from_dict({name: column.tolist() for name, column in columns.items()})
    trainer = fz.with_zero(Keeping)(folder, args=args, train_dataset=dataset, zero={"stage": arguments.stage})
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def make_own_step(kind: str, folder: str, stage: int, mesh: fz.Mesh) -> Callable[[list[Any]], None]:
    """A step of fz.zero, with the same calls of the model as the trainer makes."""

    def opened(*outputs: str) -> Any:
        def adapt(model: Any) -> Any:
            if outputs:
                add_fused_lm_head(model, outputs=outputs)
            return model

        if kind == "Reward":
            return fz.from_pretrained(hf.AutoModelForSequenceClassification, folder, mesh, num_labels=1)
        return fz.from_pretrained(hf.AutoModelForCausalLM, folder, mesh, adapt=adapt)

    outputs = {"SFT": ["log_probs", "entropy", "is_top1"], "DPO": ["log_probs", "entropy", "mean_logits", "is_top1"]}
    params, apply = opened(*outputs.get(kind, []))
    reference, apply_reference = opened("log_probs") if kind == "DPO" else (None, apply)

    def loss_fn(params: Any, batch: Any, reference: Any) -> Any:
        if kind in ("Trainer", "SFT"):
            return fz.Mean(apply(params, **batch, **({"fused_lm_head": True} if kind == "SFT" else {})).loss)
        if kind == "Reward":
            scores = apply(params, **batch).logits
        else:
            batch["labels"] = batch["input_ids"].masked_fill(batch.pop("completion_mask") == 0, -100)
            scores = 0.1 * apply(params, **batch, fused_lm_head=True).log_probs.sum(1)
            with torch.no_grad():
                fixed = 0.1 * apply_reference(reference, **batch, fused_lm_head=True).log_probs.sum(1)
            scores = scores - fixed
        chosen, rejected = scores.chunk(2)
        return fz.Mean(-logsigmoid(chosen - rejected).mean())

    optimizer = fz.optim.adamw(5e-5, mask=lambda path, leaf: leaf.ndim > 1)
    trainer = fz.zero(loss_fn, optimizer, mesh, stage=stage, clip_norm=1.0, donate=True)
    state = trainer.init(params, donate=True)

    def step(batches: list[Any]) -> None:
        nonlocal state
        state, _ = trainer.step(state, fz.local(fz.microbatches(map(dict, batches))), reference)

    return step


def clocks() -> torch.Tensor:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)


def measure(kind: str, folder: str, arguments: argparse.Namespace) -> None:
    trainer = make_trainer(kind, folder, arguments)
    own_step = make_own_step(kind, folder, arguments.stage, trainer.zero_mesh)
    marks = [clocks()]

    class TakingTurns(hf.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            marks.append(clocks())
            own_step(trainer.latest)
            marks.append(clocks())

    trainer.add_callback(TakingTurns)
    trainer.train()
    ours, plain = torch.stack(marks).diff(dim=0).view(-1, 2, 2)[WARM_UP:].unbind(1)
    wall, processor = (statistics.median(column) for column in (ours / plain).T.tolist())
    if trainer.is_world_process_zero():
        print(f"{kind:8}{1000 * plain[:, 0].median():13.0f}{wall:12.3f}{processor:17.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"some of {', '.join(KINDS)}")
    for name, default in {"stage": 3, "steps": 15, "width": 256, "layers": 4, "length": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if os.environ.get("RANK", "0") == "0":
        print(f"{'':8}{'fz.zero, ms':>13}{'wall ratio':>12}{'processor ratio':>17}", flush=True)
    with tempfile.TemporaryDirectory() as folder:  # each process makes the same model
        save_model(folder, arguments.width, arguments.layers)
        for kind in arguments.kinds:
            measure(kind, folder, arguments)


if __name__ == "__main__":
    main()
