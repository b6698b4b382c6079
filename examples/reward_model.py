"""A pairwise reward model: two forward passes through the same checkpointed layers, and one backward pass.

It learns to prefer the sequence that is more nearly sorted. Every kind of activation checkpointing gives the
unsharded gradient. Run it with `python`, or with `torchrun --nproc-per-node=2`.
"""

import argparse
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fzero as fz

VOCABULARY, LENGTH, WIDTH = 10, 8, 32

CHECKPOINTS: dict[str, Callable[[nn.Module, Tensor], Tensor]] = {
    "remat": lambda layer, h: fz.remat(layer)(h),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "none": lambda layer, h: layer(h),
}


class RewardModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=True) for _ in range(2))
        self.head = nn.Linear(WIDTH, 1, bias=False)

    def forward(self, tokens: Tensor, checkpointing: str) -> Tensor:
        h = self.tokens(tokens) + self.positions
        for layer in self.layers:
            h = CHECKPOINTS[checkpointing](layer, h)
        return self.head(h.mean(1)).squeeze(1)


def pairs(count: int) -> dict[str, Tensor]:
    rejected = torch.randint(VOCABULARY, (count, LENGTH))
    roughly_sorted = (rejected + 3 * torch.randn(count, LENGTH)).argsort()
    return {"chosen": rejected.gather(1, roughly_sorted), "rejected": rejected}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpointing", choices=list(CHECKPOINTS), default="reentrant")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    arguments = parser.parse_args()
    torch.manual_seed(0)
    params, apply = fz.functional(RewardModel())

    def loss_fn(params: dict[str, Tensor], batch: dict[str, Tensor], checkpointing: str) -> fz.Loss:
        margin = apply(params, batch["chosen"], checkpointing) - apply(params, batch["rejected"], checkpointing)
        return fz.Loss(-F.logsigmoid(margin).mean(), aux={"accuracy": (margin > 0).float().mean()})

    with fz.Mesh(data=2, device="cuda" if torch.cuda.device_count() > 1 else "cpu") as mesh:
        trainer = fz.zero(loss_fn, fz.optim.adamw(3e-3), mesh, stage=3, clip_norm=1.0)
        state = trainer.init(params)
        for step in range(arguments.steps):
            state, metrics = trainer.step(state, pairs(64), arguments.checkpointing)
            if mesh.process_index == 0 and step % -(-arguments.steps // 10) == 0:
                print(f"step {step:3}  loss {metrics.loss:.3f}  accuracy {metrics.aux['accuracy']:.2f}")

        batch = pairs(63)
        grads, weights = fz.unshard((trainer.gradients(state, batch, arguments.checkpointing)[2], state.params))
        expected = torch.func.grad(lambda p: loss_fn(p, batch, "none").value)(weights)
        if mesh.process_index == 0:
            distance = max((grads[name] - expected[name]).abs().max().item() for name in grads)
            print(f"Largest difference from the unsharded gradient: {distance:.1e}")


if __name__ == "__main__":
    main()
