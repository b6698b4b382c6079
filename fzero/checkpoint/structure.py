"""A pytree as JSON, and back. Nothing here runs code that a file names."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from fzero import tree as trees
from fzero.checkpoint.renames import stored_paths
from fzero.errors import refuse
from fzero.records import KNOWN_RECORDS, OPEN_RECORDS
from fzero.sharding.local import Local
from fzero.sharding.specs import is_array
from fzero.tree import Path, Tree

Node = Any  # a JSON scalar, or an object with one of the keys below
Process = tuple[int, int]  # this one's index, and how many there are


def encode(tree: Tree, array: Callable[[Path, Any], Node], local: Callable[[Path, Local], Node], at: Path = ()) -> Node:
    """`tree` as JSON. `array` and `local` give the node for a tensor and for a `fz.local`; `at` is the tree's path."""
    problems = []

    def visit(value: Any, path: Path) -> Node:
        if is_array(value):
            return array(path, value)
        if isinstance(value, Local):
            return local(path, value)
        if _is_scalar(value):
            return _scalar(value)
        children = _children(value)
        if children is None or not all(map(_is_scalar, children)):
            problems.append(
                f"{trees.dotted(path)}: {type(value).__name__}{'' if children is None else ' with such keys'}"
            )
            return None
        nodes = {key: visit(child, (*path, key)) for key, child in children.items()}
        if hasattr(value, "_fields"):
            return {"record": list(nodes.items()), "name": type(value).__name__}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(nodes.values())}
        return {"dict": [[_scalar(key), node] for key, node in nodes.items()]}

    node = visit(tree, at)
    refuse(
        "A checkpoint holds tensors and JSON values, and no pickles, so it cannot hold these",
        problems,
        "Convert each, for example with .tolist(), .item(), str() or .state_dict().",
    )
    return node


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _scalar(value: Any) -> Node:
    return {"float": repr(float(value))} if isinstance(value, float) and not math.isfinite(value) else value


def _children(value: Any) -> dict[Any, Any] | None:
    """A container's children by key, or None if `value` is not a container."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        flat = trees.flatten(value, lambda node: node is not value, none_is_leaf=True)
        return {path[0]: leaf for path, leaf in zip(flat.paths, flat.leaves, strict=True)}
    return None


class Stored:
    """Stands for a stored tensor until it is read. `like` says where it is to go."""

    def __init__(self, index: int, like: Any = None) -> None:
        self.index, self.like = index, like
        self.must_match = True  # else a tensor that differs from `like` is read as a plain one


def decode(node: Node, process: Process) -> Tree:
    """The tree that `node` encodes, with a `Stored` for each tensor.

    A `fz.local` gives this process's value. If another number of processes saved it, it gives the list of all their
    values, or the value itself if there was only one.
    """
    match node:
        case {"tensor": int(index)}:
            return Stored(index)
        case {"local": [only]}:
            return decode(only, process)
        case {"local": list(values)}:
            return decode(values[process[0]] if len(values) == process[1] else {"list": values}, process)
        case {"float": str(text)}:
            return float(text)
        case {"list": list(items)}:
            return [decode(item, process) for item in items]
        case {"tuple": list(items)}:
            return tuple(decode(item, process) for item in items)
        case {"dict": list(pairs)}:
            return {decode(key, process): decode(item, process) for key, item in pairs}
        case {"record": list(pairs), "name": str(name)}:
            fields = [field for field, _ in pairs]
            cls = KNOWN_RECORDS.get((name, *fields)) or collections.namedtuple(name, fields)
            return cls(*(decode(item, process) for _, item in pairs))
        case None | bool() | int() | float() | str():
            return node
    raise ValueError(f"{str(node)[:80]} is not a node")


def shaped_like(like: Tree, node: Node, process: Process, problems: list[str]) -> Tree:
    """`like`, with what is stored at its paths. Each mismatch is added to `problems`.

    `like` may leave out keys, have None for unwanted tensors, and have `...` for whatever is stored there.
    """
    matcher = _TreeMatcher(process, problems)
    matched = matcher.match(like, node, ())
    if matcher.skipped_state and not problems:
        warnings.warn(
            "The checkpoint has optimizer state for leaves that are frozen in like, such as "
            f"{matcher.skipped_state[0]}. It is not loaded, so they would start fresh if they train again. To resume "
            "a run whose `frozen` has changed, load into a state of the trainer that saved this step.",
            stacklevel=2,
        )
    return matched


class _TreeMatcher:
    """Walks `like` and the stored tree together, and lists where they do not match."""

    def __init__(self, process: Process, problems: list[str]) -> None:
        self._process, self._problems = process, problems
        self.skipped_state: list[str] = []  # the paths within an `opt_state` at which `like` has None for tensors

    def match(self, like: Tree, node: Node, path: Path) -> Tree:
        """What `node` holds, in the shape of `like`. Both are at `path`."""
        if isinstance(like, Local):
            like = like.value
        if like is Ellipsis:
            return decode(node, self._process)
        if isinstance(node, dict) and "local" in node:
            node = self._own_node(node["local"], path)
        if is_array(like):
            return self._match_tensor(like, node, path)
        if type(like) in OPEN_RECORDS and type(record := decode(node, self._process)) is type(like):
            return _with_likes(record, like)

        wanted = _children(like)
        stored = _stored_children(node, self._process)
        if wanted == stored == {}:  # decoding would lose the container's class
            return like
        can_pair_children = bool(wanted) and stored is not None
        lines_up = can_pair_children and not _differs_in_length(like, stored)
        if lines_up or not _is_plain(like):
            return self._match_children(like, stored, path)

        # A plain value, such as a list of past losses, comes back as it was stored, whatever its length.
        value = decode(node, self._process)
        if not _has_tensors(value):
            return value
        if can_pair_children:  # its items may be None, to skip those tensors
            return self._match_children(like, stored, path)
        if like is not None:
            self._report(path, "the checkpoint has tensors there; put None to skip them, or ... to get them")
        elif "opt_state" in path[:-1]:
            self.skipped_state.append(trees.dotted(path))
        return None

    def _own_node(self, nodes: list[Node], path: Path) -> Node:
        """This process's node, among those that the processes saved with `fz.local`."""
        index, count = self._process
        if len(nodes) == count:
            return nodes[index]
        if any(node != nodes[0] for node in nodes):
            self._report(
                path,
                f"{len(nodes)} processes saved their own with fz.local, and there are now {count}; "
                "put ... there to get the list of all",
            )
        return nodes[0]

    def _match_tensor(self, like: Any, node: Node, path: Path) -> Stored | None:
        if isinstance(node, dict) and "tensor" in node:
            return Stored(node["tensor"], like)
        self._report(path, "the checkpoint has no tensor there")
        return None

    def _match_children(self, like: Tree, stored: dict[Any, Node] | None, path: Path) -> Tree:
        """The container `like`, with each child matched to the stored one that has its key."""
        stored = stored or {}
        if _differs_in_length(like, stored) and len(stored) > len(like):
            self._report(path, f"has {len(like)} items, and the checkpoint {len(stored)}; put None for those to skip")
        if isinstance(like, Mapping):
            stored = _with_renames(stored, like)
        # A known record may have gained fields since it was saved.
        defaults = like._field_defaults if stored and type(like) in KNOWN_RECORDS.values() else {}

        flat = trees.flatten(like, lambda each: each is not like, none_is_leaf=True)
        children = []
        for (key,), child in zip(flat.paths, flat.leaves, strict=True):
            if key in stored:
                # Numbers by name, such as Adam's `starts`, all come back, whichever names `like` has.
                has_numbers = key in defaults and isinstance(child, dict) and _is_plain(child) and child
                children.append(self.match({} if has_numbers else child, stored[key], (*path, key)))
            elif key in defaults:
                children.append(defaults[key])
            else:
                if child is not None:
                    self._report((*path, key), "not in the checkpoint")
                children.append(None)
        return flat.rebuild(children)

    def _report(self, path: Path, problem: str) -> None:
        self._problems.append(f"{trees.dotted(path)}: {problem}")


def _with_likes(decoded: Tree, like: Tree) -> Tree:
    """`decoded`, in which each tensor is to be read like the one at its path in `like`, if there is one."""
    flat, given = trees.flatten(decoded), trees.flatten(like)
    likes = dict(zip(given.paths, given.leaves, strict=True))
    for path, leaf in zip(flat.paths, flat.leaves, strict=True):
        if isinstance(leaf, Stored) and is_array(likes.get(path)):
            leaf.like, leaf.must_match = likes[path], False
    return decoded


def _is_plain(like: Tree) -> bool:
    """Whether `like` has no tensor, `fz.local` or `...` in it."""
    return not any(is_array(x) or isinstance(x, Local) or x is Ellipsis for x in trees.flatten(like).leaves)


def _has_tensors(decoded: Tree) -> bool:
    return any(isinstance(leaf, Stored) for leaf in trees.flatten(decoded).leaves)


def _differs_in_length(like: Tree, stored: dict[Any, Node] | None) -> bool:
    """Whether `like` is a list or a tuple, and the checkpoint has another number of items."""
    return type(like) in (list, tuple) and len(like) != len(stored or ())


def _with_renames(stored: dict[Any, Node], like: Mapping[Any, Any]) -> dict[Any, Node]:
    """`stored`, in which a weight that is there under its attribute path also has the name that `like` uses."""
    if like.keys() <= stored.keys():
        return stored
    paths = stored_paths(key for key in stored if key not in like)
    return {name: stored[path] for name, path in paths.items()} | stored


def _stored_children(node: Node, process: Process) -> dict[Any, Node] | None:
    match node:
        case {"list": list(items)} | {"tuple": list(items)}:
            return dict(enumerate(items))
        case {"dict": list(pairs)} | {"record": list(pairs)}:
            return {decode(key, process): item for key, item in pairs}
    return None
