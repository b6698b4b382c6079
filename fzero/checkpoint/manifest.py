"""The manifest, which lists a checkpoint's contents, and the one rename that commits a save.

Note [Claims]. Locks do not reach between hosts, so nothing here takes one. Before any rank writes, rank 0 makes an
empty partial manifest: the save's claim. It commits by filling that file and renaming it. Whoever cleans up removes
another save's claim before its files, so a save can never commit files that are being removed.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fzero.checkpoint import files
from fzero.checkpoint.structure import Node
from fzero.errors import CheckpointError
from fzero.runtime.grid import Grid
from fzero.sharding.layout import Layout, layout_of
from fzero.sharding.sharded import Mark
from fzero.sharding.specs import P, misfit

VERSION = 1
NAME = "manifest.json"
LARGEST_BYTES = 64 * 2**20

_OPENING = b'{"format": "fzero"'
# No other file is ever opened for a load, or removed after a save.
_OUR_FILE = re.compile(r"fzero-([0-9a-f]{16})-(\d{5,}\.safetensors|\d{5,}\.partial|manifest\.partial)")
# Each combination of marks, as in "frozen no_fp16"
_MARKS = {Mark(bits): " ".join(str(one.name).lower() for one in Mark(bits)) or None for bits in range(2 ** len(Mark))}


class Leaf(NamedTuple):
    """One stored tensor."""

    key: str  # its name in the files
    dtype: torch.dtype
    layout: Layout
    mark: Mark
    copy: int  # of the ranks that held each shard, which one wrote it

    def writers(self) -> list[int]:
        """The ranks in whose files this tensor's shards are, one for each shard."""
        grid = self.layout.grid
        return grid.groups(self.layout.axes)[self.copy]

    def is_written_by(self, rank: int) -> bool:
        """Whether `rank` writes a shard of this tensor. An empty shard is not written."""
        grid = self.layout.grid
        return grid.index(rank, grid.others(self.layout.axes)) == self.copy and 0 not in self.layout.shard_shape(rank)


class Manifest(NamedTuple):
    """What a checkpoint holds: the mesh that saved it, its tree, its tensors and its files."""

    grid: Grid
    tree: Node
    leaves: list[Leaf]
    files: list[tuple[str, int, str]]  # each rank's: its name, its size, and its header's checksum


def file_name(save_id: str, rank: int | str, suffix: str = "safetensors") -> str:
    return f"fzero-{save_id}-{rank:0>5}.{suffix}"


def claim(folder: Path, save_id: str) -> None:
    """Make the empty partial manifest with which a save begins. See Note [Claims]."""
    _require_ours(folder)
    with files.explaining("write", folder):
        _claim_of(folder, save_id).touch(exist_ok=False)


def missing_ranks(folder: Path, save_id: str, grid: Grid) -> list[int]:
    """The ranks whose files are not there yet. Unlike a look for one name, a listing makes NFS ask its server."""
    with files.explaining("read", folder):
        present = set(os.listdir(folder))
    return [rank for rank in range(grid.size()) if file_name(save_id, rank) not in present]


def commit(folder: Path, save_id: str, grid: Grid, tree: Node, leaves: list[Leaf]) -> None:
    """Make the ranks' files the checkpoint, and remove those of the saves that began before this moment."""
    _require_ours(folder)
    with files.explaining("write", folder):
        others = {match[1] for name in os.listdir(folder) if (match := _OUR_FILE.fullmatch(name))} - {save_id}
        described = []
        for name in (file_name(save_id, rank) for rank in range(grid.size())):
            with open(folder / name, "rb") as file:
                described.append((name, os.fstat(file.fileno()).st_size, files.checksum(files.read_header(file))))
    content = _to_bytes(save_id, Manifest(grid, tree, leaves, described))
    files.write_durably(_claim_of(folder, save_id), [content], exists=True)
    files.rename_durably(_claim_of(folder, save_id), folder / NAME)
    for other in others:
        abandon(folder, other)


def abandon(folder: Path, save_id: str) -> bool:
    """Remove a save's files and return True, unless it is the checkpoint. The next save removes any that are left."""
    try:
        _claim_of(folder, save_id).unlink(missing_ok=True)
        if save_id.encode() in _opening_of(folder):
            return False
        names = os.listdir(folder)
    except OSError:
        return False
    for name in names:
        if (match := _OUR_FILE.fullmatch(name)) and match[1] == save_id:
            with contextlib.suppress(OSError):
                os.unlink(folder / name)
    return True


def remove(folder: Path) -> None:
    """Remove the checkpoint in `folder` and any unfinished saves. The manifest goes first, so none seems whole."""
    _require_ours(folder)
    (folder / NAME).unlink(missing_ok=True)
    files.sync_folder(folder)
    for name in sorted(filter(_OUR_FILE.fullmatch, os.listdir(folder)), reverse=True):  # see Note [Claims]
        os.unlink(folder / name)


def is_in(folder: Path) -> bool:
    """Whether `folder` has a manifest of fzero's, of any version."""
    return version_of(folder).startswith(_OPENING)


def was_overtaken(folder: Path, save_id: str) -> bool:
    """Whether another save has removed this one's claim."""
    return folder.is_dir() and not _claim_of(folder, save_id).exists() and save_id.encode() not in version_of(folder)


def version_of(folder: Path) -> bytes:
    """The first bytes of the manifest, which hold the id of its save. Empty if it cannot be read."""
    with contextlib.suppress(OSError):
        return _opening_of(folder)
    return b""


def _claim_of(folder: Path, save_id: str) -> Path:
    return folder / file_name(save_id, "manifest", "partial")


def _opening_of(folder: Path) -> bytes:
    try:
        with open(folder / NAME, "rb") as file:
            return file.read(80)
    except FileNotFoundError:
        return b""


def _require_ours(folder: Path) -> None:
    """Refuse to save over a manifest that this version of fzero did not write."""
    with files.explaining("read", folder / NAME):
        opening = _opening_of(folder)
    if os.path.lexists(folder / NAME) and not opening.startswith(_OPENING + b', "version": %d,' % VERSION):
        raise CheckpointError(
            f"{folder / NAME} is not a manifest of this version of fzero, so it will not be overwritten. "
            "Save to another folder, or move that file."
        )


def _to_bytes(save_id: str, manifest: Manifest) -> bytes:
    content = {
        "mesh": list(zip(manifest.grid.names, manifest.grid.sizes, strict=True)),
        "files": [dict(zip(("name", "bytes", "header"), file, strict=True)) for file in manifest.files],
        "tensors": [
            {
                "key": leaf.key,
                "dtype": str(leaf.dtype).removeprefix("torch."),
                "shape": leaf.layout.shape,
                "spec": list(leaf.layout.spec),
                "mark": _MARKS[leaf.mark],
                "copy": leaf.copy,
            }
            for leaf in manifest.leaves
        ],
        "tree": manifest.tree,
    }
    data = json.dumps({"format": "fzero", "version": VERSION, "id": save_id, "checksum": _checksum(content), **content})
    if len(data) > LARGEST_BYTES:
        raise CheckpointError(f"The manifest would pass {LARGEST_BYTES >> 20} MiB. Store long lists as tensors.")
    return data.encode()


def _checksum(content: dict[str, Any]) -> str:
    return files.checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


_OTHER_FORMATS = {
    "*model_states.pt": "If DeepSpeed wrote it, use fz.load_deepspeed",
    "*/*model_states.pt": "If DeepSpeed wrote it, use fz.load_deepspeed",
    "*.distcp": "If torch.distributed.checkpoint wrote it, load it with that, and then use fz.from_dtensor",
    "config.json": "If it is a Hugging Face model, use fz.from_pretrained",
}


def read(folder: Path) -> Manifest:
    """Read and check the manifest in `folder`."""
    path = folder / NAME
    with files.explaining("read", path):
        if not path.is_file():
            if folder.is_dir():
                cause = f"it has no {NAME}"
            elif folder.exists():
                cause = "it is not a folder"
            else:
                cause = "it does not exist"
            fixes = (fix for pattern, fix in _OTHER_FORMATS.items() if any(folder.glob(pattern)))
            fix = next(fixes, "Pass a folder that fz.save finished writing")
            raise CheckpointError(f"{folder} is not a checkpoint: {cause}. {fix}.")
        if (size := path.stat().st_size) > LARGEST_BYTES:
            raise CheckpointError(f"{path} has {size} bytes, and a manifest has at most {LARGEST_BYTES >> 20} MiB.")
        data = path.read_bytes()
    with reading(folder):
        content = json.loads(data)
        if not isinstance(content, dict) or content.pop("format", None) != "fzero":
            raise CheckpointError(f"{path} is not a manifest of fzero's. Pass a folder that fz.save wrote.")
        if (version := content.pop("version")) != VERSION:
            raise CheckpointError(
                f"{path} has format version {version!r}, and this fzero reads {VERSION}. Upgrade fzero."
            )
        save_id, stated = content.pop("id"), content.pop("checksum")
        if stated != _checksum(content):
            raise ValueError("it does not match its checksum")
        return _parsed(content, save_id)


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Wrap code that trusts the manifest's structure, and report its errors as a damaged manifest."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = str(error) if type(error) is ValueError else repr(error)
        raise CheckpointError(f"{folder / NAME} is damaged: {cause}. Restore it, or load another checkpoint.") from None


def _parsed(content: dict[str, Any], save_id: str) -> Manifest:
    """Turn a manifest's JSON into a `Manifest`, and check that its files and tensors are possible."""
    grid = Grid.of(dict(content["mesh"]))
    listed = [(file["name"], int(file["bytes"]), file["header"]) for file in content["files"]]
    if not all(type(size) is int and size > 0 for size in grid.sizes) or len(listed) != grid.size():
        raise ValueError("its files are not one for each rank")
    for rank, (name, _, _) in enumerate(listed):
        if name != file_name(save_id, rank) or not _OUR_FILE.fullmatch(name):
            raise ValueError(f"{name!r} is not a file of this checkpoint")
    marks = {text: mark for mark, text in _MARKS.items()}
    leaves = []
    for leaf in content["tensors"]:
        dtype, shape, spec = getattr(torch, leaf["dtype"]), leaf["shape"], P(*leaf["spec"])
        if problem := misfit(spec, shape, grid):
            raise ValueError(problem)
        if not (files.is_storable(dtype) and all(type(n) is int and n >= 0 for n in shape)):
            raise ValueError(f"{leaf['key']} has an impossible dtype or shape")
        leaves.append(Leaf(leaf["key"], dtype, layout_of(shape, spec, grid), marks[leaf["mark"]], leaf["copy"]))
        if leaf["copy"] not in range(grid.size() // leaves[-1].layout.ranks):
            raise ValueError(f"{leaf['key']} was written by no rank")
    tensor_bytes = sum(files.TensorInfo(leaf.dtype, leaf.layout.shape).nbytes for leaf in leaves)
    file_bytes = sum(size for _, size, _ in listed)
    if tensor_bytes > file_bytes:
        raise ValueError("its tensors are larger than its files")
    return Manifest(grid, content["tree"], leaves, listed)
