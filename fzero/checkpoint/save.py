"""`save`: what is stored, and waiting for it. writing.py has each rank's part."""

import contextlib
import copy
import os
import secrets
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.checkpoint import files, manifest, structure
from fzero.checkpoint.manifest import Leaf
from fzero.checkpoint.rotation import Rotation
from fzero.checkpoint.writing import SavePlan, Writer
from fzero.comm.equality import checksum
from fzero.errors import CheckpointError, MeshError, MismatchError, UsageError, refuse
from fzero.paths import as_path
from fzero.runtime import background as pending
from fzero.runtime import signals
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.grid import Grid
from fzero.runtime.launch.env import is_one_of_several
from fzero.runtime.mesh import Mesh, is_open, launched_mesh, own_rank, run
from fzero.runtime.rank import Rank, on_a_rank
from fzero.sharding.layout import layout_of
from fzero.sharding.local import Local
from fzero.sharding.offload import OffloadedShard, Shard
from fzero.sharding.sharded import Sharded, identity, layout_of_leaf, mark_of, mesh_of, require_usable, stored
from fzero.sharding.specs import P
from fzero.tree import Tree

_ALONE = Grid((), ())
_OTHERS_SECONDS = 30.0  # how long a process that has no mesh waits for the others
_ON_ALL_RANKS = "All ranks must call fz.save, not only rank 0, and with one path and one tree."


def save(path: str | os.PathLike[str], tree: Tree, *, background: bool = False) -> "Saving":
    """Store a pytree of sharded values, tensors and JSON values in the folder `path`.

    The save is atomic: whatever happens, the folder holds the checkpoint that was there before, or this one. Under a
    launcher all ranks must call it. Values must then be equal on all, unless they are wrapped in `fz.local`.

    With `background=True` it returns once the shards are copied, and training may go on, donation included. Call
    `.wait()` on the result to hear how it ended; the next save, a load from `path`, or closing the mesh waits too.
    If it fails and nothing has waited, the program's exit code is 1.

    >>> fz.save(folder, {"w": fz.shard(torch.arange(3), fz.P("data"), mesh), "epoch": 2}).wait()
    >>> fz.load(folder)
    {'w': tensor([0, 1, 2]), 'epoch': 2}
    """
    return save_and_rotate(as_path(path), tree, background, None)


def save_and_rotate(folder: Path, tree: Tree, background: bool, rotation: Rotation | None) -> "Saving":
    """`save`. With `rotation`, the commit is followed at once by the removal of older steps, in the background too."""
    with signals.held(saves=True):
        mesh = mesh_of(trees.flatten(tree).leaves)
        if mesh is not None:
            return _save(folder, tree, mesh, background, rotation)
        if on_a_rank() or not is_one_of_several():
            return _save(folder, tree, None, background, rotation)
        return _save_plain_with_others(folder, tree, rotation)


def _save_plain_with_others(folder: Path, tree: Tree, rotation: Rotation | None) -> "Saving":
    """Save a tree with no sharded leaf under a launcher. The processes compare it, and only one commits it."""
    with contextlib.ExitStack() as resources:
        try:
            mesh = launched_mesh() or resources.enter_context(Mesh(device="cpu", timeout=_OTHERS_SECONDS))
            has_own_folder = run(mesh, "fz.save", _has_own_folder, folder)
        except MeshError:
            if any(isinstance(leaf, Local) for leaf in trees.flatten(tree).leaves):
                raise
            # The others have ended, or died. This process has the whole tree, so it need not be lost.
            saving = _save(folder, tree, None, background=False, rotation=rotation)
            warnings.warn(
                f"The other processes did not come to fz.save, so this one saved alone. {_ON_ALL_RANKS}", stacklevel=4
            )
            return saving
        return _save(folder, tree, None if has_own_folder else mesh, background=False, rotation=rotation)


def _save(folder: Path, tree: Tree, mesh: Mesh | None, background: bool, rotation: Rotation | None) -> "Saving":
    earlier = _finish_earlier(folder, mesh)
    if mesh is None:
        _save_alone(folder, tree, rotation)
        saving = Saving(None, "", folder)
    else:
        save_id = run(mesh, "fz.save", _start, folder, tree, background, rotation)
        saving = Saving(mesh if background else None, save_id, folder)
    if earlier is not None:
        outcome = "has begun" if saving._mesh else "is complete"
        raise CheckpointError(f"An earlier save failed in the background. {earlier}\nThis one, to {folder}, {outcome}.")
    return saving


def _finish_earlier(folder: Path, mesh: Mesh | None) -> CheckpointError | None:
    """Wait for the background saves that use the folder or the mesh.

    Their error is returned and not raised, since it must not prevent the next save.
    """
    failure = None
    for wait in (lambda: settled(folder), *(saving.wait for saving in pending.pending_on(mesh))):
        try:
            wait()
        except CheckpointError as error:
            failure = error
    return failure


_unfinished: dict[Path, "Saving"] = {}
os.register_at_fork(after_in_child=_unfinished.clear)


def settled(path: Any) -> Path:
    """The folder of a checkpoint, once any save to it that this program has begun is over."""
    folder = as_path(path)
    if (saving := _unfinished.get(folder.resolve())) is not None:
        # Whoever has lost a mesh has had an error already, and loads the last complete checkpoint.
        has_mesh = saving._mesh is not None and is_open(saving._mesh)
        with contextlib.suppress(MeshError if has_mesh else CheckpointError):
            saving.wait()
    return folder


class Saving:
    """What `save` returns."""

    def __init__(self, mesh: Mesh | None, save_id: str, folder: Path) -> None:
        self._mesh, self._id, self._folder = mesh, save_id, folder.resolve()
        self._error: CheckpointError | None = None
        if mesh is not None:
            pending.begin(self, mesh)
            _unfinished[self._folder] = self

    def wait(self) -> None:
        """Return once the checkpoint is on the disk, or raise why it is not. All launched ranks must call it."""
        with signals.held(saves=True):
            if self._mesh is not None and not is_open(self._mesh):
                self._wait_alone()
            elif self._mesh is not None:
                try:
                    run(self._mesh, "the end of fz.save", _finish, self._id)
                except CheckpointError as error:
                    self._error = error
                self._forget()
        if self._error is not None:
            raise self._error

    def _wait_alone(self) -> None:
        assert self._mesh is not None
        with signals.held(saves=True):
            try:
                if (rank := own_rank(self._mesh)) is not None and self._id in _writers:
                    _writers.pop(self._id).finish_alone(rank)
                elif self._id.encode() not in manifest.version_of(self._folder):
                    raise CheckpointError(f"The mesh closed before the save to {self._folder} had ended.")
            except CheckpointError as error:
                self._error = error
                raise
            finally:
                self._forget()

    def _forget(self) -> None:
        self._mesh = None
        pending.end(self)
        _unfinished.pop(self._folder, None)


def _describe(
    tree: Tree, grid: Grid, values_by_process: Callable[[trees.Path, Local], list[Any]]
) -> tuple[structure.Node, list[Leaf], list[Any]]:
    """The tree as JSON, its tensors' records, and those tensors. A tied one is stored once."""
    leaves: list[Leaf] = []
    arrays: list[Any] = []
    indices: dict[int, int] = {}
    keys = {"__metadata__"}

    def array(path: trees.Path, value: Any) -> structure.Node:
        if id(value) not in indices:
            indices[id(value)] = len(leaves)
            key = trees.dotted(path)
            while key in keys:  # {"a.b": x} and {"a": {"b": y}}
                key += "'"
            keys.add(key)
            layout = layout_of_leaf(value) if isinstance(value, Sharded) else layout_of(value.shape, P(), grid)
            # The ranks that hold copies of a shard take turns to write.
            writer = len(leaves) % (grid.size() // layout.ranks) if isinstance(value, Sharded) else 0
            leaves.append(Leaf(key, value.dtype, layout, mark_of(value), writer))
            arrays.append(value)
        return {"tensor": indices[id(value)]}

    def local(path: trees.Path, value: Local) -> structure.Node:
        return {
            "local": [
                structure.encode(each, array, local, (*path, i))
                for i, each in enumerate(values_by_process(path, value))
            ]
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


def _shards(plan: SavePlan, arrays: list[Any]) -> dict[str, Shard]:
    """The shards that this rank writes, by their names in its file."""
    mine = [(leaf, x) for leaf, x in zip(plan.leaves, arrays, strict=True) if leaf.is_written_by(plan.rank)]
    return {leaf.key: stored(x) if isinstance(x, Sharded) else x.detach() for leaf, x in mine}


def _save_alone(folder: Path, tree: Tree, rotation: Rotation | None) -> None:
    """Save a tree with no sharded leaf from this process, without a mesh."""
    node, leaves, arrays = _describe(tree, _ALONE, lambda path, value: [value.value])
    plan = SavePlan(folder, secrets.token_hex(8), 0, _ALONE, node, leaves, rotation)
    plan.prepare()
    try:
        plan.write(_shards(plan, arrays))
        plan.commit()
    except Exception as error:
        failure = plan.explained(error)
        manifest.abandon(folder, plan.id)
        raise failure from (error.__cause__ if failure is error else error)


def _has_own_folder(rank: Rank, folder: Path) -> bool:
    """Whether every process is saving to a different folder."""
    folders = rank.checker.barrier("fz.save of plain values", folder, hint=_ON_ALL_RANKS)
    return len(set(folders)) == len(folders)


class _Unwritten(dict[str, Shard]):
    """The shards that a save has yet to write. Unlike a plain dict, it can be weakly referenced."""


_writers: dict[str, Writer] = {}  # of the saves in the background


def _start(rank: Rank, folder: Path, tree: Tree, background: bool, rotation: Rotation | None) -> str:
    """One rank's part of `save`: check that the ranks agree on the tree, and start writing. Returns the save's id."""
    flat = trees.flatten(tree)
    launched = rank.mesh.process_count > 1
    require_usable(rank, flat, "The tree given to fz.save")
    own = {path: x.value for path, x in zip(flat.paths, flat.leaves, strict=True) if isinstance(x, Local)}
    if any(isinstance(x, Sharded | Local) for x in trees.flatten(list(own.values())).leaves):
        raise UsageError("A value in fz.local cannot hold a sharded leaf, or another fz.local. Save that beside it.")
    _describe(tree, rank.grid, lambda path, value: [value.value])  # which refuses what could not even be sent
    shared = {
        n: checksum(x) for n, x in zip(flat.names, flat.leaves, strict=True) if launched and not isinstance(x, Local)
    }
    everyone = rank.checker.barrier(
        f"fz.save of {identity(flat)} #{digest((flat.paths, list(own))):x} to {folder}",
        (secrets.token_hex(8), shared, trees.map_leaves(_on_host, own) if launched else None),
        hint=_ON_ALL_RANKS,
    )
    if differing := [name for name in shared if any(theirs[name] != shared[name] for _, theirs, _ in everyone)]:
        raise MismatchError(f"{', '.join(differing)} differ between the processes. Wrap each in fz.local to keep all.")

    def values_by_process(path: trees.Path, value: Local) -> list[Any]:
        return [copy.deepcopy(theirs[path]) for _, _, theirs in everyone] if launched else [value.value]

    node, leaves, arrays = _describe(tree, rank.grid, values_by_process)
    plan = SavePlan(folder, everyone[0][0], rank.index, rank.grid, node, leaves, rotation)
    shards = _Unwritten(_shards(plan, arrays))
    if background:  # training goes on meanwhile, and may overwrite the shards
        for key, shard in shards.items():
            if isinstance(shard, OffloadedShard):  # it is never overwritten, so it needs no copy
                shard.holders[id(shards)] = shards
            else:
                shards[key] = shard.to("cpu", copy=True)
    try:
        plan.prepare()
        rank.checker.barrier("the start of writing")
    except Exception:
        if rank.index == 0:
            manifest.abandon(folder, plan.id)
        raise
    writer = Writer(plan, shards)
    if background:
        _writers[plan.id] = writer
    else:
        writer.finish(rank)
    return plan.id


def _on_host(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf


def _finish(rank: Rank, save_id: str) -> None:
    """One rank's part of `Saving.wait`."""
    rank.checker.barrier(f"waiting for save {save_id}", hint="All ranks must call .wait(), not only rank 0.")
    _writers.pop(save_id).finish(rank)
