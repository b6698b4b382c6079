"""Unsharded training in plain PyTorch. This file must not import fzero."""

import torch


def pieces(batch, ranks, microbatches, size=None):
    """The pieces of a dict of tensors that have any rows."""
    rows = torch.arange(len(next(iter(batch.values()))))
    if size is None:
        cuts = [cut for share in rows.tensor_split(ranks) for cut in share.tensor_split(microbatches)]
    else:
        cuts = rows.split(size)
    return [{name: column[cut] for name, column in batch.items()} for cut in cuts if len(cut)]


def weighted_loss(loss_and_weight, pieces):
    results = [loss_and_weight(piece) for piece in pieces]
    counted = [(loss, float(weight)) for loss, weight in results if weight > 0]
    total = sum(weight for _, weight in counted)
    return sum((loss * (weight / total) for loss, weight in counted), torch.zeros((), dtype=torch.float64))


def gradients(loss, leaves):
    """The gradient of each leaf by `.backward()`, which reentrant checkpoints need; zeros where it is unused."""
    for leaf in leaves:
        leaf.grad = None
    if loss.requires_grad:
        loss.backward()
    return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]


def mean_loss_and_gradients(loss_fn, params, batch, ranks, microbatches=1):
    """For a dict of float parameters, and a loss that is a mean over rows."""
    leaves = {name: leaf.detach().clone().requires_grad_() for name, leaf in params.items()}
    loss = weighted_loss(
        lambda piece: (loss_fn(leaves, piece), len(next(iter(piece.values())))), pieces(batch, ranks, microbatches)
    )
    return loss.item(), dict(zip(leaves, gradients(loss, list(leaves.values())), strict=True))


def trained(model, loss, batches, lr=0.1):
    """The `state_dict` of `model` after a step of SGD on each whole batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return dict(model.state_dict())
