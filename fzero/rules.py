"""Choosing leaves by globs on their dotted paths, or by a predicate."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero.errors import UsageError, refuse

Predicate = Callable[[str, Tensor], Any]
Selector = str | Iterable[str] | Predicate | None
Rule = tuple[str, ...] | Predicate


def rule_from(name: str, selector: Selector) -> Rule:
    """Check the user's argument `name`, and return it as a predicate or a tuple of globs. None selects nothing."""
    if callable(selector):
        return selector
    if selector is None:
        return ()
    is_several = isinstance(selector, Iterable) and not isinstance(selector, str | Mapping)
    globs: tuple[Any, ...] = tuple(selector) if is_several else (selector,)
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f'{name} must be globs, such as ["embed.*"], or f(path, leaf) -> bool, not {selector!r}.')
    return globs


def select(
    rule: Rule, names: Sequence[str], leaves: Sequence[Any], trains: Callable[[Any], bool] = lambda leaf: True
) -> list[int]:
    """The positions that `rule` chooses. `trains` gives the `requires_grad` that a predicate sees."""
    if callable(rule):
        arrays = [(position, leaf) for position, leaf in enumerate(leaves) if hasattr(leaf, "dtype")]
        return [position for position, leaf in arrays if rule(names[position], outline(leaf, trains(leaf)))]
    return [position for position, name in enumerate(names) if any(matches(name, glob) for glob in rule)]


def require_matches(name: str, rule: Rule, names: Sequence[str]) -> None:
    """Raise if a glob of `rule` matches none of `names`. `name` is the argument's, for the error."""
    refuse(
        f"{name} has patterns that match no leaf",
        [] if callable(rule) else [repr(glob) for glob in rule if not any(matches(each, glob) for each in names)],
        f"A pattern must match a whole dotted path, such as {list(names[:3])}; end it with * for a subtree.",
    )


def matches(name: str, glob: str) -> bool:
    """Whether the dotted path `name` equals or matches `glob`."""
    # A pattern may be taken from `named_parameters`, whose paths go through torch's checkpoint wrappers.
    unwrapped = torch_private.without_activation_wrappers(glob)
    return name in (glob, unwrapped) or fnmatch.fnmatchcase(name, unwrapped) or fnmatch.fnmatchcase(name, glob)


def outline(leaf: Any, trains: bool = True) -> Tensor:
    """The meta tensor that a predicate is shown for `leaf`, so that it chooses alike for plain and sharded leaves."""
    requires_grad = trains and leaf.dtype.is_floating_point
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta", requires_grad=requires_grad)
