"""A small diffusion transformer whose expert is chosen by the timestep, with each rank drawing its own.

Ranks run different experts, of different sizes, in the same step. Nothing here tells fzero so.
Run it with `python`, or with `torchrun --nproc-per-node=2`.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

import fzero as fz

SIDE, PATCH, WIDTH = 8, 2, 32


class DiffusionTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.time = nn.Linear(PATCH**2, WIDTH), nn.Linear(2, WIDTH)
        self.positions = nn.Parameter(torch.randn((SIDE // PATCH) ** 2, WIDTH) / 10)
        self.experts = nn.ModuleList(  # from fine detail to coarse layout
            nn.TransformerEncoderLayer(WIDTH, 4, hidden, dropout=0.0, batch_first=True) for hidden in (32, 64, 128)
        )
        self.head = nn.Linear(WIDTH, PATCH**2)

    def forward(self, noisy: Tensor, t: Tensor) -> Tensor:
        h = self.patches(rearrange(noisy, "b (h p) (w q) -> b (h w) (p q)", p=PATCH, q=PATCH))
        h = h + self.positions + self.time(torch.stack([t, t * t]))
        h = self.experts[int(t * len(self.experts))](h)
        return rearrange(self.head(h), "b (h w) (p q) -> b (h p) (w q)", h=SIDE // PATCH, p=PATCH)


def stripes(count: int) -> Tensor:
    """Images of waves, each with its own direction and phase."""
    angle, phase = torch.rand(2, count, 1, 1) * 2 * math.pi
    steps = torch.arange(SIDE)
    return torch.sin(angle.cos() * steps + angle.sin() * steps[:, None] + phase)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    params, apply = fz.functional(DiffusionTransformer())

    def denoising_loss(params: dict[str, Tensor], images: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        noisy = (t * math.pi / 2).cos() * images + (t * math.pi / 2).sin() * noise
        return F.mse_loss(apply(params, noisy, t), noise)

    def loss_fn(params: dict[str, Tensor], images: Tensor) -> fz.Loss:
        t, noise = torch.rand((), device=images.device), torch.randn_like(images)  # each rank has its own stream
        return fz.Loss(denoising_loss(params, images, t, noise), aux={"t": t[None], "noise": noise})

    with fz.Mesh(data=2, device="cuda" if torch.cuda.device_count() > 1 else "cpu") as mesh:
        trainer = fz.zero(loss_fn, fz.optim.adamw(3e-3), mesh, stage=3, clip_norm=1.0)
        state = trainer.init(params)
        for step in range(steps):
            state, metrics = trainer.step(state, stripes(32))
            if mesh.process_index == 0 and step % -(-steps // 10) == 0:
                print(f"step {step:3}  loss {metrics.loss:.3f}  experts {(metrics.aux['t'] * 3).int().tolist()}")

        # Replay one step's draws without sharding.
        _, metrics, grads = trainer.gradients(state, images := stripes(32))
        microbatches = list(zip(images.chunk(2), metrics.aux["t"], metrics.aux["noise"].chunk(2), strict=True))
        grads, weights = fz.unshard((grads, state.params))
        expected = torch.func.grad(lambda p: torch.stack([denoising_loss(p, *x) for x in microbatches]).mean())(weights)
        if mesh.process_index == 0:
            distance = max((grads[name] - expected[name]).abs().max().item() for name in grads)
            print(f"Largest difference from the unsharded gradient: {distance:.1e}")


if __name__ == "__main__":
    main()
