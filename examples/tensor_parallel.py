"""Stage 3 and tensor parallelism on a mesh of three axes: 8 ranks, which are local workers unless you launch them.

Each layer's hidden units are split along `model`, and stay so inside the loss. fzero shards each such part along
`data`, gathers it on use, and keeps copies along `replica`.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fzero as fz

WIDTH, HIDDEN, DEPTH = 16, 64, 3

Layer = Callable[[dict[str, Tensor], Tensor], Tensor]
LAYER_SPECS = {"up": fz.P("data", "model"), "down": fz.P("model", "data")}


def plain_layer(weights: dict[str, Tensor], h: Tensor) -> Tensor:
    return F.gelu(h @ weights["up"]) @ weights["down"]


@fz.gathered
def parallel_layer(weights: dict[str, Tensor], h: Tensor) -> Tensor:
    """Each rank along `model` has some of the hidden units, and so one term of the result."""
    return fz.psum(plain_layer(weights, fz.pvary(h, "model")), "model")


def loss_with(layer: Layer, params: dict[str, Any], x: Tensor) -> Tensor:
    h = x
    for weights in params["layers"]:
        h = h + layer(weights, h)
    return F.mse_loss(h @ params["head"], x[:, :4].abs())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    layers = [{"up": torch.randn(WIDTH, HIDDEN) / 4, "down": torch.randn(HIDDEN, WIDTH) / 16} for _ in range(DEPTH)]
    params = {"layers": layers, "head": torch.randn(WIDTH, 4) / 4}
    specs = {"layers": [LAYER_SPECS] * DEPTH, "head": fz.P("data")}

    with fz.Mesh(replica=2, data=2, model=2, device="cuda" if torch.cuda.device_count() >= 8 else "cpu") as mesh:
        trainer = fz.zero(lambda p, x: loss_with(parallel_layer, p, x), fz.optim.adamw(1e-2), mesh, specs=specs)
        state = trainer.init(params)
        for step in range(steps):
            state, metrics = trainer.step(state, torch.randn(64, WIDTH))
            if mesh.process_index == 0 and step % -(-steps // 10) == 0:
                print(f"step {step:3}  loss {metrics.loss:.3f}")

        x = torch.randn(63, WIDTH)
        grads, weights = fz.unshard((trainer.gradients(state, x)[2], state.params))
        expected = torch.func.grad(lambda p: loss_with(plain_layer, p, x))(weights)
        if mesh.process_index == 0:
            distance = fz.global_norm(fz.tree_map(torch.sub, grads, expected)).item()
            print(f"Distance from the unsharded gradient: {distance:.1e}")


if __name__ == "__main__":
    main()
