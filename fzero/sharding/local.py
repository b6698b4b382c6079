"""Values that belong to one process."""

from typing import Any

from fzero import tree as trees
from fzero.tree import Tree


class Local:
    """A value that is this process's own, from `fz.local`."""

    def __init__(self, value: Any, source: str = "") -> None:
        self.value = value
        self.source = source  # the batch of a loader that this is a part of, which all processes must name alike

    def __repr__(self) -> str:
        return f"local({self.value!r})"


def local(x: Tree) -> Local:
    """Mark a batch, a const or a value to save as this process's own, as from a loader with a `DistributedSampler`.

    The global batch is then the processes' batches, in rank order; their sizes may differ. Where one process
    runs the program, as in a notebook, its own batch is the global one.

    >>> fz.evaluate(lambda w, x: w * x)(fz.shard(torch.tensor(2), fz.P(), mesh), fz.local(torch.arange(3)))
    tensor([0, 2, 4])
    """
    return Local(x)


def without_local(tree: Tree) -> Tree:
    """`tree` with each `Local` replaced by its value."""
    flat = trees.flatten(tree)
    if not any(isinstance(leaf, Local) for leaf in flat.leaves):
        return tree
    return flat.rebuild(without_local(leaf.value) if isinstance(leaf, Local) else leaf for leaf in flat.leaves)
