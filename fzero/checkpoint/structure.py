"""A pytree as JSON, and back. Nothing here runs code that a file names."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fzero import tree as trees
from fzero.checkpoint.renames import stored_paths
from fzero.errors import refuse
from fzero.sharding.local import Local
from fzero.sharding.specs import is_array
from fzero.tree import Path, Tree

T = TypeVar("T", bound=type)

Node = Any  # a JSON scalar, or an object with one of the keys below
Process = tuple[int, int]  # this one's index, and how many there are

_known_records: dict[tuple[str, ...], type] = {}


def known_record(cls: T) -> T:
    """Let a named tuple come back as its own class. Any other comes back as a new one with the same fields.

    It may gain fields that have defaults: a checkpoint from before then gives those.
    """
    record: Any = cls
    for added in range(len(record._field_defaults) + 1):
        _known_records[cls.__name__, *record._fields[: len(record._fields) - added]] = cls
    return cls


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
            cls = _known_records.get((name, *fields)) or collections.namedtuple(name, fields)
            return cls(*(decode(item, process) for _, item in pairs))
        case None | bool() | int() | float() | str():
            return node
    raise ValueError(f"{str(node)[:80]} is not a node")


def shaped_like(like: Tree, node: Node, process: Process, problems: list[str], path: Path = ()) -> Tree:
    """`like`, with what is stored at its paths. Each mismatch is added to `problems`.

    `like` may leave out keys, and have None for unwanted tensors.
    """
    name = trees.dotted(path)
    like = like.value if isinstance(like, Local) else like
    if like is Ellipsis:
        return decode(node, process)
    if isinstance(node, dict) and "local" in node:
        values = node["local"]
        if len(values) != process[1] and any(value != values[0] for value in values):
            problems.append(
                f"{name}: {len(values)} processes saved their own with fz.local, and there are now {process[1]}; "
                "put ... there to get the list of all"
            )
        node = values[process[0] if len(values) == process[1] else 0]
    if is_array(like):
        if isinstance(node, dict) and "tensor" in node:
            return Stored(node["tensor"], like)
        problems.append(f"{name}: the checkpoint has no tensor there")
        return None

    wanted = _children(like)
    stored = _stored_children(node, process)
    selects = any(is_array(x) or isinstance(x, Local) or x is Ellipsis for x in trees.flatten(like).leaves)
    has_grown = type(like) in (list, tuple) and len(like) != len(stored or ())
    if wanted == stored == {}:  # it keeps its class
        return like
    if not selects and (not wanted or stored is None or has_grown):  # a plain value, whatever its length
        value = decode(node, process)
        if not any(isinstance(leaf, Stored) for leaf in trees.flatten(value).leaves):
            return value
        if like is None:
            return None
        if not wanted or stored is None:
            problems.append(f"{name}: the checkpoint has tensors there; put None to skip them, or ... to get them")
            return None
    if has_grown and stored is not None and len(stored) > len(like):
        problems.append(f"{name}: has {len(like)} items, and the checkpoint {len(stored)}; put None for those to skip")
    flat = trees.flatten(like, lambda each: each is not like, none_is_leaf=True)
    if stored is not None and isinstance(like, Mapping):
        stored = _with_renames(stored, like)
    children = []
    for (key,), child in zip(flat.paths, flat.leaves, strict=True):
        if stored is not None and key in stored:
            children.append(shaped_like(child, stored[key], process, problems, (*path, key)))
        elif stored and type(like) in _known_records.values() and key in like._field_defaults:
            children.append(like._field_defaults[key])
        else:
            if child is not None:
                problems.append(f"{trees.dotted((*path, key))}: not in the checkpoint")
            children.append(None)
    return flat.rebuild(children)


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
