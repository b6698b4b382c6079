"""Optimizers made of others. These only route trees, so they work on sharded leaves as they do on tensors."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fzero import rules
from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.transform import Composite, Functions, Transform, require_transform
from fzero.tree import Flat, Tree

Labels = Callable[[str, Tensor], Hashable] | Mapping[str, Hashable]


def chain(*transforms: Transform) -> Transform:
    """Apply the transforms in order, each to the updates of the one before.

    >>> momentum_descent = fz.optim.chain(fz.optim.trace(0.9), fz.optim.scale(-0.1))
    >>> momentum_descent.elementwise
    True
    """
    for transform in transforms:
        require_transform("Each argument of chain", transform)
    return Composite.of(_chained, transforms)


def _chained(parts: Sequence[Transform]) -> Functions:
    def update(updates: Tree, opt_state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        states = []
        for part, state in zip(parts, opt_state, strict=True):
            updates, state = part.update(updates, state, params)
            states.append(state)
        return updates, tuple(states)

    return lambda params: tuple(part.init(params) for part in parts), update


def masked(inner: Transform, mask: rules.Selector) -> Transform:
    """Apply `inner` to the leaves that `mask` chooses, and pass the others' updates on as they are.

    `mask` is globs on the dotted path, or `f(path, leaf) -> bool`, which is shown a meta tensor.

    >>> halve = fz.optim.masked(fz.optim.scale(0.5), "head.*")
    >>> halve.update({"head.w": torch.ones(1), "body.w": torch.ones(1)}, ())[0]
    {'head.w': tensor([0.5000]), 'body.w': tensor([1.])}
    """
    require_transform("masked's inner", inner)
    return Composite.of(functools.partial(_masked, rules.rule_from("mask", mask)), [inner])


def _masked(rule: rules.Rule, parts: Sequence[Transform]) -> Functions:
    def init(params: Tree) -> Tree:
        flat = _flatten(params)
        rules.require_matches("mask", rule, flat.names)
        return parts[0].init(_only(flat, chosen_by(rule, params)))

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        return _update_some(parts[0], chosen_by(rule, updates), updates, state, params)

    return init, update


def chosen_by(rule: rules.Rule, tree: Tree) -> set[trees.Path]:
    """The paths of the leaves of `tree` that `rule` selects."""
    flat = trees.flatten(tree)
    return {flat.paths[position] for position in rules.select(rule, flat.names, flat.leaves)}


def partition(transforms: Mapping[Any, Transform], param_labels: Labels) -> Transform:
    """Give each leaf the transform that its label names.

    `param_labels` maps globs to labels, of which the first match counts, or is `f(path, leaf) -> label`.

    >>> optimizer = fz.optim.partition(
    ...     {"fast": fz.optim.sgd(1.0), "slow": fz.optim.sgd(0.1)}, {"head.*": "fast", "*": "slow"}
    ... )
    >>> grads = {"head.w": torch.ones(1), "body.w": torch.ones(1)}
    >>> optimizer.update(grads, optimizer.init(grads), grads)[0]
    {'head.w': tensor([-1.]), 'body.w': tensor([-0.1000])}
    """
    if not isinstance(transforms, Mapping) or not (callable(param_labels) or isinstance(param_labels, Mapping)):
        raise UsageError('partition takes {label: transform}, and then {"glob": label} or f(path, leaf) -> label.')
    for label, transform in transforms.items():
        require_transform(f"The transform for {label!r}", transform)
    return Composite.of(functools.partial(_partitioned, list(transforms), param_labels), list(transforms.values()))


def _partitioned(labels: list[Hashable], param_labels: Labels, parts: Sequence[Transform]) -> Functions:
    def label_of(name: str, leaf: Any) -> Hashable:
        if callable(param_labels):
            return param_labels(name, rules.outline(leaf))
        return next((label for glob, label in param_labels.items() if rules.matches(name, glob)), None)

    def groups(tree: Tree) -> dict[Hashable, set[trees.Path]]:
        flat = trees.flatten(tree)
        given = list(map(label_of, flat.names, flat.leaves))
        refuse(
            "partition has no transform for these leaves",
            [f"{name}: label {label!r}" for name, label in zip(flat.names, given, strict=True) if label not in labels],
            f'Give each one of {labels}. A last pattern "*" takes the rest.',
        )
        return {label: {path for path, own in zip(flat.paths, given, strict=True) if own == label} for label in labels}

    def init(params: Tree) -> Tree:
        flat = _flatten(params)
        paths = groups(params)
        if not callable(param_labels):
            rules.require_matches("param_labels", rules.rule_from("param_labels", list(param_labels)), flat.names)
        return {label: part.init(_only(flat, paths[label])) for label, part in zip(labels, parts, strict=True)}

    def update(updates: Tree, opt_state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        paths = groups(updates)
        states = {}
        for label, part in zip(labels, parts, strict=True):
            updates, states[label] = _update_some(part, paths[label], updates, opt_state[label], params)
        return updates, states

    return init, update


def _update_some(
    part: Transform, paths: set[trees.Path], updates: Tree, state: Tree, params: Tree
) -> tuple[Tree, Tree]:
    """Run `part` on the leaves at `paths`, and pass the other updates on unchanged."""
    given = _flatten(updates)
    some, state = part.update(_only(given, paths), state, None if params is None else _only(_flatten(params), paths))
    flat = _flatten(some)
    new = dict(zip(flat.paths, flat.leaves, strict=True))
    return given.rebuild(new[p] if p in paths else x for p, x in zip(given.paths, given.leaves, strict=True)), state


def _flatten(tree: Tree) -> Flat:
    return trees.flatten(tree, none_is_leaf=True)


def _only(flat: Flat, paths: set[trees.Path]) -> Tree:
    """The tree with None for every leaf that is not at one of `paths`."""
    return flat.rebuild(leaf if path in paths else None for path, leaf in zip(flat.paths, flat.leaves, strict=True))
