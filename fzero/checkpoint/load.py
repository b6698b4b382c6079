"""`load` and `export`. A shard is put together from whichever stored shards overlap it."""

import contextlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from fzero import rules
from fzero import tree as trees
from fzero.checkpoint import files, manifest, structure
from fzero.checkpoint.manifest import Leaf, Manifest
from fzero.checkpoint.reading import ShardToRead, mesh_of_like, raising_on_all_ranks, read_shards
from fzero.checkpoint.save import settled
from fzero.checkpoint.structure import Stored
from fzero.errors import CheckpointError, MismatchError, UsageError
from fzero.paths import as_path
from fzero.runtime import signals
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.launch.env import read_launch
from fzero.runtime.mesh import Mesh, run
from fzero.runtime.rank import Rank
from fzero.sharding.sharded import Sharded, describe, mark_donated, marked
from fzero.tree import Tree

T = TypeVar("T")

_ON_ALL_RANKS = "All ranks must call fz.load with a sharded like, on one checkpoint."
_ATTEMPTS = 20  # at reading a folder that another job keeps saving to
_FILES_KEPT_OPEN = 256


def load(path: str | os.PathLike[str], like: Tree = None, *, donate: bool = False) -> Tree:
    """The tree that `save` stored. Without `like` it has plain tensors, and no mesh is needed.

    With `like`, the result has its structure and its layouts, on any number of ranks, and each rank reads only its own
    shards. An abstract state will do. Whatever `like` leaves out, or has None for, is not read. A plain or meta tensor
    in it gives a plain tensor, and `...` gives all that is stored there. If another job saves to `path` meanwhile, the
    result is the old checkpoint or the new one.

    `donate` frees the sharded leaves of `like` once it is found to match, so that the load needs room for one tree.
    Using their values then raises.

    >>> _ = fz.save(folder, {"w": torch.arange(3), "epoch": 2, "other": torch.ones(9)})
    >>> fz.load(folder, like={"w": fz.shard(torch.zeros(3, dtype=torch.int64), fz.P("data"), mesh), "epoch": 0})
    {'w': Sharded(int64[3], P('data')), 'epoch': 2}
    """
    folder = settled(path)
    mesh = mesh_of_like(like)
    if like is None:
        like = Ellipsis
    with signals.held(donates=True) if donate else contextlib.nullcontext():
        return _repeated_if_replaced(folder, mesh, lambda: _load(folder, like, mesh, donate))


def _repeated_if_replaced(folder: Path, mesh: Mesh | None, read: Callable[[], T]) -> T:
    """Call `read`, and again if it failed because a save replaced the checkpoint and removed its files."""
    for _ in range(_ATTEMPTS):
        version = manifest.version_of(folder)
        try:
            return read()
        except (CheckpointError, _DifferentCheckpoints) as error:
            is_replaced = manifest.version_of(folder) != version
            if mesh is not None and mesh.process_count > 1:
                is_replaced = run(mesh, "fz.load", _on_any_rank, is_replaced)
            if not is_replaced and isinstance(error, CheckpointError):
                raise
            if not is_replaced:
                raise MismatchError(f"The processes found different checkpoints. {_ON_ALL_RANKS}") from None
    raise CheckpointError(f"{folder} was replaced during each of {_ATTEMPTS} tries to read it. Load a copy of it.")


class _DifferentCheckpoints(Exception):
    """The ranks have read the manifests of different saves."""


def _on_any_rank(rank: Rank, is_replaced: bool) -> bool:
    return any(rank.checker.barrier("whether the checkpoint was replaced", is_replaced))


def _load(folder: Path, like: Tree, mesh: Mesh | None, donate: bool) -> Tree:
    """One try at `load`: this process reads the plain tensors, and then each rank reads its shards."""
    with raising_on_all_ranks(mesh, "fz.load"):
        reader, flat = _open(folder, like)
        wanted = {p: x for p, x in enumerate(flat.leaves) if isinstance(x, Stored)}
        # Ties are those of `like`, and where it has `...`, the checkpoint's.
        firsts: dict[tuple[int, int], int] = {}
        places: dict[int, int] = {}  # for each position, the first that it is tied to
        for position, stored in wanted.items():
            places[position] = firsts.setdefault((stored.index, id(stored.like)), position)
        distinct = {p: wanted[p] for p in firsts.values()}
        with contextlib.closing(reader):
            loaded: dict[int, Any] = {
                p: marked(reader.full(x.index), reader.leaves[x.index].mark)
                for p, x in distinct.items()
                if not isinstance(x.like, Sharded)
            }
    if mesh is not None:
        targets = {p: ShardToRead.like(x.like, x.index) for p, x in distinct.items() if p not in loaded}
        donated = [x for x in trees.flatten(like).leaves if isinstance(x, Sharded)] if donate else []
        shards = run(mesh, "fz.load", _read_shards, reader, targets, donated)
        if shards is None:
            raise _DifferentCheckpoints
        loaded |= shards
    return flat.rebuild(loaded[places[p]] if p in places else x for p, x in enumerate(flat.leaves))


def export(
    checkpoint: str | os.PathLike[str], file: str | os.PathLike[str], subtree: str = "", *, only: rules.Selector = None
) -> None:
    """Write full tensors from a checkpoint into one new safetensors file. This needs no mesh, and holds one at a time.

    `subtree` is a dotted path, such as "params"; tensors are named by the rest of theirs, and a tied one appears once.
    `only` narrows them by globs on those names, such as "*lora_*", or by `f(name, leaf) -> bool`. Nothing else is read.
    """
    target = as_path(file)
    rule = rules.rule_from("only", "*" if only is None else only)
    folder = settled(checkpoint)
    _repeated_if_replaced(folder, None, lambda: _export(folder, target, subtree, rule))


def _export(folder: Path, target: Path, subtree: str, rule: rules.Rule) -> None:
    reader, _ = _open(folder, None)
    with manifest.reading(reader.folder):
        tree = structure.decode(reader.manifest.tree, (0, 1))
    flat = trees.flatten(tree)
    stored = dict(zip(flat.paths, flat.leaves, strict=True))
    prefix = f"{subtree}." if subtree else ""
    found: dict[int, str] = {}  # by a stored tensor's index, its first name
    for path in (flat.paths[position] for position in trees.written_order(flat)):
        if isinstance(stored[path], Stored) and (name := trees.dotted(path)).startswith(prefix):
            found.setdefault(stored[path].index, name.removeprefix(prefix))
    if len(set(found.values())) < len(found):
        raise UsageError(f"Two tensors under {subtree!r} have one dotted name. Export a subtree that has only one.")
    if not found:
        raise UsageError(f"The checkpoint has no tensor under {subtree!r}. Its paths begin {flat.names[:3]}.")
    names = list(found.values())
    entries = [reader.entry(index) for index in found]
    rules.require_matches("only", rule, names)
    chosen = files.widest_first({names[i]: entries[i] for i in rules.select(rule, names, entries)})
    if os.path.lexists(target):
        raise CheckpointError(f"{target} exists, and will not be overwritten. Remove it, or choose another name.")
    indices = {name: index for index, name in found.items()}
    files.make_folder(target.parent)
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    with contextlib.closing(reader):
        files.write_tensors(partial, chosen, {"format": "pt"}, (reader.full(indices[name]) for name in chosen))
    files.rename_durably(partial, target)


class _CheckpointReader:
    """Reads any region of a checkpoint's tensors, and opens its files as they are needed."""

    def __init__(self, folder: Path, stored: Manifest) -> None:
        self.folder, self.manifest, self.leaves = folder, stored, stored.leaves
        self._files: dict[int, files.ShardFile] = {}

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def entry(self, index: int) -> files.TensorInfo:
        return files.TensorInfo(self.leaves[index].dtype, self.leaves[index].layout.shape)

    def full(self, index: int) -> Tensor:
        return self.region(self.leaves[index], tuple(slice(0, n) for n in self.leaves[index].layout.shape))

    def region(self, leaf: Leaf, wanted: tuple[slice, ...]) -> Tensor:
        """The part `wanted` of a tensor, put together from the stored shards that overlap it."""
        result = None
        for writer in leaf.writers():
            held = leaf.layout.slices(writer)
            common = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, wanted, strict=True)]
            if any(cut.start >= cut.stop for cut in common):
                continue
            file = self._file(writer)
            entry = files.TensorInfo(leaf.dtype, leaf.layout.shard_shape(writer))
            within = _relative(common, held)
            if held == wanted:
                return file.read(leaf.key, entry)
            result = _empty(leaf, wanted) if result is None else result
            result[_relative(common, wanted)] = file.read(leaf.key, entry, within[0])[(slice(None), *within[1:])]
        return _empty(leaf, wanted) if result is None else result

    def _file(self, rank: int) -> files.ShardFile:
        if rank not in self._files:
            name, size, header = self.manifest.files[rank]
            self._files[rank] = files.ShardFile(self.folder / name, size, header)
            if len(self._files) > _FILES_KEPT_OPEN:
                self._files[rank].close()
        return self._files[rank]


def _relative(cuts: list[slice], origin: tuple[slice, ...]) -> tuple[slice, ...]:
    """`cuts`, counted from the start of the region `origin`."""
    return tuple(slice(cut.start - at.start, cut.stop - at.start) for cut, at in zip(cuts, origin, strict=True))


def _empty(leaf: Leaf, region: tuple[slice, ...]) -> Tensor:
    return torch.empty([cut.stop - cut.start for cut in region], dtype=leaf.dtype, device="cpu")


def _open(folder: Path, like: Tree) -> tuple[_CheckpointReader, trees.Flat]:
    """Check `like` against the checkpoint. Returns a reader, and `like` with a `Stored` for each tensor."""
    reader = _CheckpointReader(folder, manifest.read(folder))
    problems: list[str] = []
    launch = read_launch(os.environ)
    process = (launch.rank, launch.world_size) if launch else (0, 1)
    with manifest.reading(folder):
        flat = trees.flatten(structure.shaped_like(like, reader.manifest.tree, process, problems))
        firsts: dict[int, tuple[str, int]] = {}
        for name, leaf in zip(flat.names, flat.leaves, strict=True):
            if isinstance(leaf, Stored):
                # `range.index` raises for an index that is negative or too large.
                entry = reader.entry(range(len(reader.leaves)).index(leaf.index))
                if leaf.like is not None and (leaf.like.dtype, tuple(leaf.like.shape)) != entry:
                    if leaf.must_match:
                        problems.append(f"{name}: {describe(leaf.like)}, but the checkpoint has {describe(entry)}")
                    leaf.like = None
                first, index = firsts.setdefault(id(leaf if leaf.like is None else leaf.like), (name, leaf.index))
                if index != leaf.index and isinstance(leaf.like, Sharded):
                    problems.append(f"{name}: tied to {first}, but not in the checkpoint")
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise CheckpointError(f"like does not match {folder}:{lines}\nLeave these out of like, or load without it.")
    return reader, flat


def _read_shards(
    rank: Rank, reader: _CheckpointReader, targets: dict[int, ShardToRead], donated: list[Sharded]
) -> dict[int, Sharded] | None:
    """Read this rank's shard of each target. None if the ranks have read different manifests."""
    names = rank.checker.barrier("fz.load", reader.manifest.files[0][0], hint=_ON_ALL_RANKS)
    if len(set(names)) > 1:
        return None
    rank.checker.barrier(
        f"fz.load of #{digest([(t.source, t.layout.spec) for t in targets.values()]):x}", hint=_ON_ALL_RANKS
    )
    for leaf in donated:
        mark_donated(leaf)
        rank.checker.loss_on_failure = "like was donated, so its values are lost. It can still serve as a like."
    with contextlib.closing(reader):
        return read_shards(rank, targets, lambda index, region, dtype: reader.region(reader.leaves[index], region))
