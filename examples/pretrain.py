"""Pretrain a small GPT on the bytes of a text, in a run that survives pre-emption.

At SIGTERM it saves and stops. Run it again, on any number of ranks, and it goes on with the next batch. Each run
writes a CSV log beside the checkpoints.

    python examples/pretrain.py run
    torchrun --nproc-per-node=3 examples/pretrain.py run
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from fzero.demo.text import read_text

CONTEXT, BATCH_SIZE, VALIDATE_EVERY = 64, 32, 50


def pretrain(out: Path, text: Path | None, steps: int) -> None:
    tokens = torch.frombuffer(bytearray(read_text(text, 3 * CONTEXT).encode()), dtype=torch.uint8)
    passages = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    held_out = min(1 + len(passages) // 20, 512)
    training, validation = passages[:-held_out], passages[-held_out:]

    mesh = fz.Mesh()  # plumbing
    with torch.device("meta"):
        model = GPT(256, CONTEXT, width=128, layers=3, heads=4)
    params, apply = fz.functional(model, mesh)

    def loss_fn(params: dict[str, Tensor], batch: Tensor) -> Tensor:
        return next_token_loss(apply(params, batch[:, :-1].long()).float(), batch[:, 1:].long())

    schedule = fz.optim.warmup_cosine_decay_schedule(1e-4, 3e-3, steps // 10, steps, 3e-4)
    optimizer = fz.optim.adamw(schedule, weight_decay=0.1, mask=lambda path, leaf: leaf.ndim > 1)
    trainer = fz.zero(loss_fn, optimizer, mesh, precision="bf16", clip_norm=1.0, donate=True)
    validate = fz.evaluate(loss_fn, precision="bf16")

    checkpoints = fz.Checkpoints(out, keep=2)  # plumbing
    start, state = checkpoints.restore(trainer.init(params, donate=True), donate=True)  # plumbing
    batches = fz.loader(training, mesh, BATCH_SIZE, start=start, num_workers=2)  # plumbing
    bar = tqdm(range(start + 1, steps + 1), initial=start, total=steps, disable=mesh.process_index > 0)  # plumbing
    log_file = out / f"log-from-{start}.csv" if mesh.process_index == 0 else Path("/dev/null")  # plumbing

    with mesh, fz.Preemption(mesh) as preemption, log_file.open("w", buffering=1) as log:  # plumbing
        print("step,lr,loss,validation_loss", file=log)  # plumbing
        for step, batch in zip(bar, batches, strict=False):  # plumbing
            state, metrics = trainer.step(state, batch)
            is_due = step % VALIDATE_EVERY == 0 or step == steps
            validation_loss = validate(state.params, validation).item() if is_due else ""
            print(step, metrics.lr, metrics.loss, validation_loss, sep=",", file=log)  # plumbing
            bar.set_postfix(loss=metrics.loss, refresh=False)  # plumbing
            if (is_stopping := preemption.requested) or is_due:  # plumbing
                checkpoints.save(step, state, background=True)  # plumbing
            if is_stopping:  # plumbing
                break  # plumbing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the checkpoints and the logs")
    parser.add_argument("--text", type=Path, help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, default=600)
    pretrain(**vars(parser.parse_args()))
