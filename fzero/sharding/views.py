"""A tree as a short table: its leaves, where they live, and what they cost a rank."""

import re
from typing import Any

from fzero import tree as trees
from fzero.sharding.pictures import picture_of
from fzero.sharding.sharded import Sharded, describe, describe_location, distinct, layout_of_leaf, mark_of
from fzero.sharding.specs import is_array
from fzero.tables import Table, in_units
from fzero.tree import Tree

_ROWS_SHOWN = 24


def show(tree: Tree) -> Table:
    """A table of the leaves of `tree`, to print or to end a notebook's cell with. It sends nothing.

    In a notebook it has a picture of which rank holds what. Leaves that differ only in a number share a row.

    >>> fz.show(fz.shard({"blocks": [torch.ones(4, 8), torch.ones(4, 8)], "bias": torch.ones(3)}, fz.P("data"), mesh))
    3 leaves with 67 elements on Mesh(data=2): 136 B a rank
    leaf           shape          spec       a rank
    blocks.* (x2)  float32[4, 8]  P('data')   128 B
    bias           float32[3]     P('data')     8 B
    """
    return table_of(tree, summary_of(tree))


def summary_of(tree: Tree) -> str:
    """One line that counts a tree's leaves and elements, and the bytes that a rank holds."""
    flat = trees.flatten(tree)
    arrays = [flat.leaves[position] for position in set(flat.first_places) if is_array(flat.leaves[position])]
    counts = (
        f"{len(arrays)} {'leaf' if len(arrays) == 1 else 'leaves'} with {sum(x.numel() for x in arrays):,} elements"
    )
    meshes = dict.fromkeys(repr(leaf.mesh) for leaf in distinct(flat).values())
    return f"{counts} on {' and '.join(meshes)}: {in_units(bytes_held(tree))} a rank" if meshes else counts


def bytes_held(tree: Tree) -> int:
    """The bytes of the tree's shards on the rank that holds most."""
    return sum(layout_of_leaf(x).row_length * x.dtype.itemsize for x in distinct(trees.flatten(tree)).values())


def table_of(tree: Tree, title: str, note: str = "") -> Table:
    """A table of the leaves of `tree`, in which those that differ only in a number share a row."""
    flat = trees.flatten(tree, none_is_leaf=True)
    groups: dict[tuple[str, ...], list[int]] = {}
    for position in trees.written_order(flat):
        leaf, first = flat.leaves[position], flat.first_places[position]
        facts = (f"tied to {flat.names[first]}", "") if is_array(leaf) and first != position else _facts(leaf)
        groups.setdefault((re.sub(r"\d+(?=\.|$)", "*", flat.names[position]), *facts), []).append(position)
    rows, pictures = [], []
    for (pattern, kind, spec), positions in list(groups.items())[:_ROWS_SHOWN]:
        name = flat.names[positions[0]] if len(positions) == 1 else f"{pattern} (x{len(positions)})"
        leaves = [flat.leaves[position] for position in positions]
        is_held = isinstance(leaves[0], Sharded) and bool(spec)
        rows.append((name, kind, spec, in_units(bytes_held(leaves)) if is_held else ""))
        pictures.append(picture_of(layout_of_leaf(leaves[0])) if is_held else "")
    if hidden := sum(map(len, list(groups.values())[_ROWS_SHOWN:])):
        note = f"{hidden} more leaves are not shown. {note}".strip()
    return Table(title, ("leaf", "shape", "spec", "a rank"), rows, "<<<>", note, pictures)


def _facts(leaf: Any) -> tuple[str, str]:
    if not is_array(leaf):
        return repr(leaf)[:40], ""
    marks = "".join(f", {str(mark.name).lower().replace('_', ' ')}" for mark in mark_of(leaf))
    placement = f"{leaf.spec}{describe_location(leaf)}" if isinstance(leaf, Sharded) else "not sharded"
    return describe(leaf) + marks, placement
