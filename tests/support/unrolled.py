"""Training as one differentiable function, in plain PyTorch. This file must not import fzero."""

import torch


def root(x):
    """A square root whose derivative at zero is zero."""
    return torch.where(x > 0, x, 1).sqrt() * (x > 0)


def sgd(p, g, state, lr, count, momentum=0.0, weight_decay=0.0):
    velocity = momentum * state.get("velocity", 0) + g + weight_decay * p
    return p - lr * velocity, {"velocity": velocity}


def adamw(p, g, state, lr, count, eps=1e-8, weight_decay=0.01):
    mu, nu = 0.9 * state.get("mu", 0) + (1 - 0.9) * g, 0.999 * state.get("nu", 0) + (1 - 0.999) * g * g
    direction = mu / (1 - 0.9**count) / (root(nu / (1 - 0.999**count)) + eps)
    return p - lr * (direction + weight_decay * p), {"mu": mu, "nu": nu}


def rmsprop(p, g, state, lr, count, eps=1e-8):
    nu = 0.99 * state.get("nu", 0) + (1 - 0.99) * g * g
    return p - lr * g / (root(nu) + eps), {"nu": nu}


def trained(loss_fn, update, params, batches, lrs, clip_norm=None):
    """The list of `params` after an `update` of each on every batch."""
    states = [{} for _ in params]
    for count, (batch, lr) in enumerate(zip(batches, lrs, strict=True), 1):
        grads = torch.func.grad(loss_fn)(params, batch)
        if clip_norm is not None:
            factor = (clip_norm / (root(sum(grad.square().sum() for grad in grads)) + 1e-6)).clamp(max=1)
            grads = [grad * factor for grad in grads]
        params, states = zip(*(update(*row, lr, count) for row in zip(params, grads, states, strict=True)), strict=True)
        params = list(params)
    return params
