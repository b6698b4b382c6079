"""One script for a laptop, torchrun, srun and Ray Train. It saves as it goes, and a restarted job goes on from there.

`--folder` must be one that all hosts share. docs/cluster.md has the commands.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import Tensor

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss

VOCABULARY, CONTEXT, ROWS = 32, 16, 16


def batch_of(step: int) -> Tensor:
    """Counting in strides. It depends on the step alone, so a resumed job sees the same data."""
    start, stride = torch.randint(VOCABULARY, (2, ROWS, 1), generator=torch.Generator().manual_seed(step))
    return (start + stride % 3 * torch.arange(CONTEXT + 1)) % VOCABULARY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--timeout", type=float, default=600, help="seconds to wait for a lost host (default: 600)")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    given = parser.parse_args()

    with fz.Mesh(timeout=given.timeout) as mesh:
        print(f"Process {mesh.process_index} of {mesh.process_count} has pid {os.getpid()}.\n", end="", flush=True)
        with torch.device("meta"):
            model = GPT(VOCABULARY, CONTEXT, width=32, layers=2, heads=2)
        params, apply = fz.functional(model, mesh)

        def loss_fn(params: dict[str, Tensor], rows: Tensor) -> Tensor:
            return next_token_loss(apply(params, rows[:, :-1]), rows[:, 1:])

        trainer = fz.zero(loss_fn, fz.optim.adamw(1e-2, eps=1e-4), mesh, clip_norm=1.0, donate=True)
        checkpoints = fz.Checkpoints(given.folder)
        first, state = checkpoints.restore(trainer.init(params, donate=True), donate=True)
        for step in range(first, given.steps):
            state, metrics = trainer.step(state, batch_of(step))
            if (step + 1) % given.save_every == 0 or step + 1 == given.steps:
                checkpoints.save(step + 1, state)
            if mesh.process_index == 0:
                print(f"step {step + 1}  loss {metrics.loss:.6f}", flush=True)


if __name__ == "__main__":
    main()
