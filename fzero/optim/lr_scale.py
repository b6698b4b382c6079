"""`lr_scale`: a factor on the learning rate for each leaf."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fzero import rules
from fzero import tree as trees
from fzero.errors import UsageError, require_number
from fzero.optim.transform import Composite, Functions, Transform, note
from fzero.runtime.backend.collective_check import digest
from fzero.tree import Tree

LrScale = Mapping[str, float] | Callable[[str, Tensor], float] | None


def require_lr_scale(lr_scale: LrScale) -> None:
    if lr_scale is None or callable(lr_scale):
        return
    if not isinstance(lr_scale, Mapping) or not all(isinstance(glob, str) for glob in lr_scale):
        raise UsageError(
            f'lr_scale must map globs to factors, as in {{"layers.0.*": 0.1}}, or be f(path, leaf) -> float, '
            f"not {lr_scale!r}."
        )
    for glob, factor in lr_scale.items():
        require_number(f"lr_scale[{glob!r}]", factor)


def require_globs_match(lr_scale: LrScale, params: Tree) -> None:
    """Raise if a glob matches no leaf. A frozen leaf counts, since it may train later."""
    if isinstance(lr_scale, Mapping):
        rules.require_matches("lr_scale", tuple(lr_scale), trees.flatten(params, none_is_leaf=True).names)


def factors_of(lr_scale: LrScale, tree: Tree) -> list[float]:
    """The factor of each leaf. The leaves must have their full shapes, which a function may read."""
    flat = trees.flatten(tree)
    if lr_scale is None:
        return [1.0] * len(flat.leaves)
    if callable(lr_scale):
        factors = [
            require_number(f"lr_scale's factor for {name}", lr_scale(name, rules.outline(leaf)))
            for name, leaf in zip(flat.names, flat.leaves, strict=True)
        ]
    else:
        factors = _by_globs(tuple(lr_scale.items()), tuple(flat.names))
    note(checksum_of_lr_scale=digest(factors) % 10**9)
    return factors


@functools.lru_cache(maxsize=16)  # a glob for each layer would cost each step the square of their number
def _by_globs(globs: tuple[tuple[str, float], ...], names: tuple[str, ...]) -> list[float]:
    return [next((float(factor) for glob, factor in globs if rules.matches(name, glob)), 1.0) for name in names]


def given_factors(part: Transform, lr_scale: LrScale, *, with_params: bool) -> Transform:
    """`part`, whose update gets each leaf's factor in the place of its parameter, or `(parameter, factor)`.

    The factors are worked out here, since an elementwise part would see only the shapes of shards.
    """
    require_lr_scale(lr_scale)

    def combine(parts: Sequence[Transform]) -> Functions:
        def init(params: Tree) -> Tree:
            require_globs_match(lr_scale, params)
            return parts[0].init(params)

        def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
            flat = trees.flatten(updates)
            given: Sequence[Any] = factors_of(lr_scale, updates)
            if with_params:
                given = list(zip(flat.structure.flatten_up_to(params), given, strict=True))
            return parts[0].update(updates, state, flat.rebuild(given))

        return init, update

    return Composite.of(combine, [part])
