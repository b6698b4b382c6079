"""Small models, described by data, for the equivalence property. This file must not import fzero."""

import dataclasses
from typing import Any, NamedTuple

import torch

WIDTH = 3


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass
class Record:
    weight: Any
    extra: Any


def build(nest, leaves):
    """A pytree from a nest: a leaf's index, or (kind, children). An index that repeats is a tie."""
    if isinstance(nest, int):
        return leaves[nest]
    kind, children = nest
    built = [build(child, leaves) for child in children]
    if kind == "dict":
        return dict(zip("zay", built, strict=False))  # not in sorted order
    return kind(*built) if kind in (Pair, Record) else kind(built)


def places(nest, path=()):
    """Each (path, index) of a nest."""
    if isinstance(nest, int):
        return [(path, nest)]
    kind, children = nest
    keys = {"dict": "zay", Pair: Pair._fields, Record: ("weight", "extra")}.get(kind, range(len(children)))
    return [place for key, child in zip(keys, children, strict=False) for place in places(child, (*path, key))]


def at(tree, path):
    for key in path:
        tree = getattr(tree, key) if isinstance(tree, Pair | Record) else tree[key]
    return tree


def _pattern(rows, columns):
    """A fixed matrix with no symmetry, so that a misplaced element changes the loss."""
    return torch.sin(torch.arange(rows * columns, dtype=torch.float64) * 1.7 + 0.3).reshape(rows, columns)


def layer(kind, weights, h):
    """Mix leaves of any shape and dtype into the rows of `h`."""
    for w in weights:
        if kind == "matmul" and w.ndim == 2 and w.dtype == h.dtype:  # backward needs the weight, through a view
            h = h + torch.tanh(h @ _pattern(WIDTH, w.shape[1]) @ w.T) @ _pattern(w.shape[0], WIDTH)
        elif kind == "slice" and w.ndim and len(w) > 1:  # part of the leaf gets no gradient
            h = h * torch.cos(w[1:].double().reshape(1, -1) @ _pattern(w[1:].numel(), WIDTH))
        else:
            h = h + torch.tanh(h * (w.double().reshape(1, -1) @ _pattern(w.numel(), WIDTH)) + 0.5) / 2
    return h


class Layer(NamedTuple):
    kind: str
    paths: list
    wrapper: str
    routed: bool  # each piece then takes it 0, 1 or 2 times, as its first row says


def loss_and_weight(layers, masked, wrap, params, batch):
    """`wrap(name, f)` may add gathering or recomputation, and must not change the result."""
    h = batch["x"].clone().requires_grad_()  # a reentrant checkpoint needs an input with a gradient
    for number, (kind, paths, wrapper, routed) in enumerate(layers):
        for _ in range(batch["route"][0, number] if routed else 1):
            h = wrap(wrapper, lambda weights, h, kind=kind: layer(kind, weights, h))([at(params, p) for p in paths], h)
    errors = (h - batch["y"]).square().sum(1)
    if masked:  # NaN if all rows are masked
        return (errors * batch["mask"]).sum() / batch["mask"].sum(), batch["mask"].sum()
    return errors.mean(), len(errors)
