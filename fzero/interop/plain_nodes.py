"""Converting a tree to one made only of lists and of dicts with string keys, and back.

torch.distributed.checkpoint looks inside nothing else. It would pickle a named tuple whole, and keep one rank's copy.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import optree

from fzero import tree as trees
from fzero.tree import Tree


class _Fields(dict[str, Any]):
    """A dict that stands for a node with named children.

    It keeps the structure of the whole subtree, since a load replaces each list below it.
    """

    stands_for: optree.PyTreeSpec

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _NumberedChildren(list[Any]):
    """A list that stands for a node with numbered children, such as a tuple."""

    stands_for: optree.PyTreeSpec


def in_plain_nodes(tree: Tree) -> Tree:
    """`tree`, with a stand-in for each node that torch.distributed.checkpoint would not look inside."""
    flat = trees.flatten(tree)
    return _plain(flat.structure, iter(flat.leaves))


def in_own_nodes(tree: Tree) -> Tree:
    """The inverse of `in_plain_nodes`, wherever its results are in `tree`."""
    return trees.map_leaves(lambda x: _own(x.stands_for, x) if _is_stand_in(x) else x, tree, _is_stand_in)


def _is_stand_in(node: Any) -> bool:
    return isinstance(node, _Fields | _NumberedChildren)


def _plain(structure: optree.PyTreeSpec, leaves: Iterator[Any]) -> Tree:
    if (level := structure.one_level()) is None:
        return next(leaves)
    children = [_plain(child, leaves) for child in structure.children()]
    node = level.unflatten(children)
    keys = _keys(level)
    is_mapping = isinstance(node, Mapping)
    is_plain = node is None or isinstance(node, list) or (is_mapping and all(type(key) is str for key in keys))
    if is_plain and not any(map(_is_stand_in, children)):
        return node
    is_numbered = not is_mapping and all(type(key) is int for key in keys)
    stand_in = _NumberedChildren(children) if is_numbered else _Fields(zip(map(str, keys), children, strict=True))
    stand_in.stands_for = structure
    return stand_in


def _own(structure: optree.PyTreeSpec, node: Tree) -> Tree:
    if (level := structure.one_level()) is None:
        return node
    keys = [str(key) for key in _keys(level)]
    if isinstance(node, Mapping) and node.keys() != set(keys):  # the user has added or removed some
        return {key: in_own_nodes(child) for key, child in node.items()}
    if isinstance(node, list) and len(node) != len(keys):
        return list(map(in_own_nodes, node))
    children = [node[key] for key in keys] if isinstance(node, Mapping) else node or []
    return level.unflatten(map(_own, structure.children(), children))


def _keys(level: optree.PyTreeSpec) -> list[Any]:
    return [key for (key,) in trees.Flat([], level).paths]
