"""A small network as a plain pytree, for the tests that are about something else."""

import torch


def mlp(depth=2, width=4):
    params = {f"w{i}": torch.randn(width, width) / width**0.5 for i in range(depth)}
    return params | {f"b{i}": torch.randn(width) / 4 for i in range(depth)}


def layer(w, b, h):
    return torch.tanh(h @ w.T + b)


def forward(params, h, layer=layer):
    for i in range(len(params) // 2):
        h = layer(params[f"w{i}"], params[f"b{i}"], h)
    return h


def mse(params, batch, *, layer=layer):
    return (forward(params, batch["x"], layer) - batch["y"]).square().mean()


def regression(rows=7, width=4):
    return {"x": torch.randn(rows, width), "y": torch.randn(rows, width)}
