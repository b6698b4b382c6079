"""Small models, described by data, for the equivalence property. This file must not import fzero."""

import dataclasses
from typing import NamedTuple

import torch

WIDTH = 3


def _children(node):
    if dataclasses.is_dataclass(node) or hasattr(node, "_fields"):
        return node._asdict() if isinstance(node, tuple) else vars(node)
    return node if isinstance(node, dict) else dict(enumerate(node))


def build(nest, leaves):
    """From a nest, which is a pytree of indices, that of the leaves. An index that repeats is a tie."""
    if isinstance(nest, int):
        return leaves[nest]
    built = {key: build(child, leaves) for key, child in _children(nest).items()}
    return type(nest)(built.values()) if type(nest) in (list, tuple) else type(nest)(**built)


def places(nest, path=()):
    """Each (path, index) of a nest."""
    if isinstance(nest, int):
        return [(path, nest)]
    return [place for key, child in _children(nest).items() for place in places(child, (*path, key))]


def at(tree, path):
    for key in path:
        tree = _children(tree)[key]
    return tree


def _pattern(rows, columns, dtype):
    """A fixed matrix with no symmetry, so that a misplaced element changes the loss."""
    return torch.sin(torch.arange(rows * columns, dtype=dtype) * 1.7 + 0.3).reshape(rows, columns)


def layer(kind, weights, h):
    """Mix leaves of any shape and dtype into the rows of `h`."""
    for w in weights:
        if kind == "matmul" and w.ndim == 2 and w.dtype == h.dtype:  # backward needs the weight, through a view
            h = h + torch.tanh(h @ _pattern(WIDTH, w.shape[1], h.dtype) @ w.T) @ _pattern(w.shape[0], WIDTH, h.dtype)
        elif kind == "slice" and w.ndim and len(w) > 1:  # part of the leaf gets no gradient
            h = h * torch.cos(w[1:].to(h.dtype).reshape(1, -1) @ _pattern(w[1:].numel(), WIDTH, h.dtype))
        elif kind == "stacked" and w.ndim > 1:  # one layer at a time, and not all of them
            h = layer("matmul", list(w)[::-2], h)
        else:
            h = h + torch.tanh(h * (w.to(h.dtype).reshape(1, -1) @ _pattern(w.numel(), WIDTH, h.dtype)) + 0.5) / 2
    return h


class Layer(NamedTuple):
    kind: str
    paths: list
    wrapper: str
    routed: bool  # each piece then takes it 0, 1 or 2 times, as its first row says


def loss_and_weight(layers, masked, wrap, params, batch):
    """`wrap(name, f)` may add gathering or recomputation, and must not change the result."""
    h = batch["x"]
    for number, (kind, paths, wrapper, routed) in enumerate(layers):
        for _ in range(batch["route"][0, number] if routed else 1):
            h = wrap(wrapper, lambda weights, h, kind=kind: layer(kind, weights, h))([at(params, p) for p in paths], h)
    errors = (h - batch["y"]).square().sum(1)
    if masked:  # NaN if all rows are masked
        return (errors * batch["mask"]).sum() / batch["mask"].sum(), batch["mask"].sum()
    return errors.mean(), len(errors)
