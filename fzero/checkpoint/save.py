"""`save`. Each rank writes a file under a new name, and whichever is last swaps in the manifest that names them."""

import contextlib
import copy
import os
import secrets
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.checkpoint import files, manifest, structure
from fzero.checkpoint.manifest import Leaf
from fzero.errors import CheckpointError, MeshError, MismatchError, UsageError, refuse
from fzero.ranks.agreement import digest
from fzero.ranks.grid import Grid
from fzero.ranks.launch import read_launch
from fzero.ranks.mesh import Mesh, finish_pending, note_pending, run
from fzero.ranks.rank import Rank
from fzero.spmd.checks import checksum
from fzero.spmd.homes import Block
from fzero.spmd.layout import layout_of
from fzero.spmd.local import Local
from fzero.spmd.sharded import Sharded, identity, layout_of_leaf, mark_of, require_usable, stored
from fzero.spmd.specs import P
from fzero.tree import Tree

_ALONE = Grid((), ())


def save(path: str | os.PathLike[str], tree: Tree, *, background: bool = False) -> "Saving":
    """Store a pytree of sharded values, tensors and JSON values in the folder `path`.

    The save is atomic: whatever happens, the folder holds the checkpoint that was there before, or this one. Under a
    launcher all ranks must call it. Values must then be equal on all, unless they are wrapped in `fz.local`.

    With `background=True` it returns once the blocks are copied, and training may go on, donation included. Call
    `.wait()` on the result to hear how it ended; the next save, a load from `path`, or closing the mesh waits too.

    >>> fz.save(folder, {"w": fz.shard(torch.arange(3), fz.P("data"), mesh), "epoch": 2}).wait()
    >>> fz.load(folder)
    {'w': tensor([0, 1, 2]), 'epoch': 2}
    """
    folder = settled(path)
    leaves = trees.flatten(tree).leaves
    mesh = next((leaf.mesh for leaf in leaves if isinstance(leaf, Sharded)), None)
    if mesh is None:
        if any(isinstance(leaf, Local) for leaf in leaves) and (read_launch(os.environ) or (0, 1))[1] > 1:
            raise UsageError("fz.save needs a mesh to gather fz.local values. Save them beside a sharded leaf.")
        _save_alone(folder, tree)
        return Saving(None, "", folder)
    finish_pending(mesh)
    saving = Saving(mesh, run(mesh, "fz.save", _start, folder, tree, background), folder)
    if not background:
        saving.wait()
    return saving


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise UsageError(f"The first argument must be a path, not {type(path).__name__ if path != '' else 'empty'}.")
    return Path(path).expanduser().absolute()


_unfinished: dict[Path, "Saving"] = {}


def settled(path: Any) -> Path:
    """The folder of a checkpoint, once any save to it that this program has begun is over."""
    folder = as_path(path)
    if (saving := _unfinished.pop(folder.resolve(), None)) is not None:
        with contextlib.suppress(MeshError):  # then nothing is writing any more
            saving.wait()
    return folder


class Saving:
    """What `save` returns."""

    def __init__(self, mesh: Mesh | None, save_id: str, folder: Path) -> None:
        self._mesh, self._id, self._folder = mesh, save_id, folder.resolve()
        self._error: CheckpointError | None = None
        if mesh is not None:
            note_pending(mesh, self.wait, True)
            _unfinished[self._folder] = self

    def wait(self) -> None:
        """Return once the checkpoint is on the disk, or raise why it is not. All launched ranks must call it."""
        if (mesh := self._mesh) is not None:
            try:
                run(mesh, "the end of fz.save", _finish, self._id)
            except CheckpointError as error:
                self._error = error
            self._mesh = None
            note_pending(mesh, self.wait, False)
            _unfinished.pop(self._folder, None)
        if self._error is not None:
            raise self._error


class _Plan(NamedTuple):
    """One rank's part of a save."""

    folder: Path
    id: str
    rank: int
    grid: Grid
    tree: structure.Node
    leaves: list[Leaf]

    def write(self, blocks: dict[str, Block]) -> None:
        entries = files.widest_first({key: files.Entry(x.dtype, tuple(x.shape)) for key, x in blocks.items()})
        checksums = {key: files.chunk_checksums(blocks[key].cpu()) for key in entries}
        partial = self.folder / manifest.file_name(self.id, self.rank, "partial")
        files.write_tensors(partial, entries, checksums, (blocks.pop(key).cpu() for key in entries))
        files.rename_durably(partial, self.folder / manifest.file_name(self.id, self.rank))
        self.commit()

    def commit(self) -> bool:
        return manifest.commit(self.folder, self.id, self.grid, self.tree, self.leaves)


def _describe(
    tree: Tree, grid: Grid, everyones: Callable[[trees.Path, Local], list[Any]]
) -> tuple[structure.Node, list[Leaf], list[Any]]:
    """The tree as JSON, its tensors' records, and those tensors. A tied one is stored once."""
    leaves: list[Leaf] = []
    arrays: list[Any] = []
    indices: dict[int, int] = {}
    keys = {"__metadata__"}

    def array(path: trees.Path, value: Any) -> structure.Node:
        if id(value) not in indices:
            indices[id(value)], key = len(leaves), trees.dotted(path)
            while key in keys:  # {"a.b": x} and {"a": {"b": y}}
                key += "'"
            keys.add(key)
            layout = layout_of_leaf(value) if isinstance(value, Sharded) else layout_of(value.shape, P(), grid)
            writer = len(leaves) % (grid.size() // layout.ranks) if isinstance(value, Sharded) else 0
            leaves.append(Leaf(key, value.dtype, layout, mark_of(value), writer))
            arrays.append(value)
        return {"tensor": indices[id(value)]}

    def local(path: trees.Path, value: Local) -> structure.Node:
        return {
            "local": [structure.encode(each, array, local, (*path, i)) for i, each in enumerate(everyones(path, value))]
        }

    node = structure.encode(tree, array, local)
    refuse(
        "These tensors cannot be saved",
        [
            f"{leaf.key}: {leaf.dtype}" + (" with no dense values" if files.is_storable(leaf.dtype) else "")
            for leaf, x in zip(leaves, arrays, strict=True)
            if not files.is_storable(leaf.dtype) or (isinstance(x, Tensor) and (x.is_meta or x.layout != torch.strided))
        ],
        "Save dense tensors that are on a real device.",
    )
    return node, leaves, arrays


def _blocks(plan: _Plan, arrays: list[Any]) -> dict[str, Block]:
    mine = [(leaf, x) for leaf, x in zip(plan.leaves, arrays, strict=True) if leaf.is_written_by(plan.rank)]
    return {leaf.key: stored(x) if isinstance(x, Sharded) else x.detach() for leaf, x in mine}


def _prepare(folder: Path) -> None:
    files.make_folder(folder)
    manifest.require_ours(folder)


def _save_alone(folder: Path, tree: Tree) -> None:
    node, leaves, arrays = _describe(tree, _ALONE, lambda path, value: [value.value])
    plan = _Plan(folder, secrets.token_hex(8), 0, _ALONE, node, leaves)
    _prepare(folder)
    with files.explaining("write", folder), manifest.locked(folder):  # every launched process may be doing this
        try:
            plan.write(_blocks(plan, arrays))
        except BaseException:
            manifest.abandon(folder, plan.id)
            raise


_in_progress: dict[str, tuple[_Plan, Future[None]]] = {}


def _start(rank: Rank, folder: Path, tree: Tree, background: bool) -> str:
    flat, launched = trees.flatten(tree), rank.mesh.process_count > 1
    require_usable(rank, flat, "The tree given to fz.save")
    own = {path: x.value for path, x in zip(flat.paths, flat.leaves, strict=True) if isinstance(x, Local)}
    if any(isinstance(x, Sharded | Local) for x in trees.flatten(list(own.values())).leaves):
        raise UsageError("A value in fz.local cannot hold a sharded leaf, or another fz.local. Save that beside it.")
    _describe(tree, rank.grid, lambda path, value: [value.value])  # which refuses what could not even be sent
    shared = {
        n: checksum(x) for n, x in zip(flat.names, flat.leaves, strict=True) if launched and not isinstance(x, Local)
    }
    everyone = rank.agreement.meet(
        f"fz.save of {identity(flat)} #{digest((flat.paths, list(own))):x} to {folder}",
        (secrets.token_hex(8), shared, trees.map_leaves(_on_host, own) if launched else None),
        hint="All ranks must call fz.save, not only rank 0, and with one path and one tree.",
    )
    if differing := [name for name in shared if any(theirs[name] != shared[name] for _, theirs, _ in everyone)]:
        raise MismatchError(f"{', '.join(differing)} differ between the processes. Wrap each in fz.local to keep all.")

    def everyones(path: trees.Path, value: Local) -> list[Any]:
        return [copy.deepcopy(theirs[path]) for _, _, theirs in everyone] if launched else [value.value]

    node, leaves, arrays = _describe(tree, rank.grid, everyones)
    plan = _Plan(folder, everyone[0][0], rank.index, rank.grid, node, leaves)
    _prepare(folder)
    blocks = _blocks(plan, arrays)
    if background:  # an offloaded block is never overwritten
        blocks |= {key: x.to("cpu", copy=True) for key, x in blocks.items() if isinstance(x, Tensor)}
    rank.agreement.meet("the start of writing")
    pool = ThreadPoolExecutor(1, "fzero save")
    _in_progress[plan.id] = plan, pool.submit(plan.write, blocks)
    pool.shutdown(wait=not background)  # blocks that were not copied may be donated as soon as this call ends
    return plan.id


def _on_host(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf


def _finish(rank: Rank, save_id: str) -> None:
    rank.agreement.meet(f"waiting for save {save_id}", hint="All ranks must call .wait(), not only rank 0.")
    plan, writing = _in_progress[save_id]
    failure = writing.exception()
    everyone = rank.agreement.meet("the end of writing", failure is not None)
    del _in_progress[save_id]
    try:
        if failure is not None:
            raise failure
        # A network file system may have hidden the last file from the rank that wrote it second to last.
        if not any(everyone) and rank.index == 0 and not plan.commit():
            raise CheckpointError(
                f"Rank 0 cannot see every rank's file in {plan.folder}. "
                "Save to a folder that all hosts share, and that no other job is saving to."
            )
        rank.agreement.meet("the checkpoint")
    except Exception:
        manifest.abandon(plan.folder, plan.id)
        raise
