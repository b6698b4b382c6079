"""Replacing the files of an export, so that a loader finds the old weights or the new ones, and never a mix."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import xxhash
from torch import Tensor

from fzero.checkpoint import files
from fzero.errors import CheckpointError

_RECORD = "fzero-export.json"  # which files fzero wrote here, so that it may replace those and no others
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SHARD = re.compile(r"(fzero-[0-9a-f]{16}-)?model-\d{5,}-of-\d{5,}\.safetensors")
_MODEL_FILE = re.compile(r".*(config\.json|model.*\.safetensors|\.index\.json|\.py)")
_ADAPTER_FILES = {"adapter_model.safetensors", "adapter_config.json"}


class Export(NamedTuple):
    """The files of one folder."""

    folder: Path
    weights: dict[str, dict[str, files.TensorInfo]]  # by file, in the order of writing
    other_files: dict[str, bytes]
    index_metadata: dict[str, int] | None  # None if one file has all the weights

    def names(self) -> list[str]:
        return [*self.other_files, *self.weights, *([] if self.index_metadata is None else [_INDEX])]

    def index_file(self, prefix: str = "") -> bytes:
        weight_map = {key: prefix + file for file, entries in self.weights.items() for key in entries}
        index = {"metadata": self.index_metadata, "weight_map": weight_map}
        return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()


def write_exports(exports: list[Export], tensors: Iterator[Tensor]) -> None:
    """Write each export beside what its folder holds, and only then put them all in place.

    `tensors` come in the order of the exports, their files and their keys.
    """
    with files.explaining("write", exports[0].folder), contextlib.ExitStack() as cleanup:
        own_files = [_own_files(export) for export in exports]
        stagings = [export.folder / f"fzero-{secrets.token_hex(8)}.partial" for export in exports]
        for export, staging in zip(exports, stagings, strict=True):
            files.make_folder(staging)
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            for name, data in export.other_files.items():
                files.write_durably(staging / name, [data])
            for name, entries in export.weights.items():
                files.write_tensors(staging / name, entries, {"format": "pt"}, itertools.islice(tensors, len(entries)))
            if export.index_metadata is not None:
                files.write_durably(staging / _INDEX, [export.index_file()])
        for export, staging, own in zip(exports, stagings, own_files, strict=True):
            _put_in_place(export, staging, own)


def allow_replacing(folder: Path) -> None:
    """Let the next export replace the model that is in `folder`, whoever wrote it."""
    with files.explaining("write", folder):
        names = {path.name for path in folder.glob("*") if path.is_file() and _MODEL_FILE.fullmatch(path.name)}
        if names:
            with tempfile.TemporaryDirectory(".partial", "fzero-", folder) as staging:
                _write_record(Path(staging), folder, [{name: _checksum(folder / name) for name in names}])


def _own_files(export: Export) -> dict[str, str]:
    """The checksum of each file that an earlier export left here. Any other file that is in the way is an error."""
    folder, new = export.folder, set(export.names())
    present = set(os.listdir(folder)) if folder.exists() else set()
    is_adapter = bool(new & _ADAPTER_FILES)
    if other_kind := sorted(present & ({_SINGLE, _INDEX} if is_adapter else _ADAPTER_FILES)):
        raise CheckpointError(
            f"{folder} has {', '.join(other_kind)}, which a loader could mix up with "
            f"{'an adapter' if is_adapter else 'a full model'}. Use another folder."
        )
    recorded = _read_record(folder)
    checksums = {name: _checksum(folder / name) for name in present & recorded.keys()}
    own = {name: checksum for name, checksum in checksums.items() if checksum in recorded[name]}
    if foreign := sorted(present & (new | {_SINGLE, _INDEX}) - own.keys()):
        raise CheckpointError(
            f"{folder} has files that fzero did not write, or that have changed since: {', '.join(foreign)}. "
            "They will not be overwritten: save to another folder, or move them."
        )
    return own


def _put_in_place(export: Export, staging: Path, own: dict[str, str]) -> None:
    """Move the staged files into the export's folder, and remove the earlier export's stale weights."""
    folder = export.folder
    new = {name: _checksum(staging / name) for name in export.names()}
    interim = {}
    if _INDEX in own and _INDEX in new and own.keys() & export.weights.keys():
        # The old index names shards that are about to be replaced one by one. So the new shards first appear
        # under other names, with an index of their own.
        prefix = f"{staging.stem}-"
        for name in export.weights:
            _link(staging / name, staging / (prefix + name))
            interim[prefix + name] = new[name]
        files.write_durably(staging / "interim", [export.index_file(prefix)])
        interim[_INDEX] = _checksum(staging / "interim")

    # The record goes first, with every version of each file, in case this is cut short.
    _write_record(staging, folder, [own, interim, new])
    for name in interim:
        files.rename_durably(staging / ("interim" if name == _INDEX else name), folder / name)
    for name in new:
        files.rename_durably(staging / name, folder / name)

    # A loader prefers the single file to an index, so that goes first. Shards go last.
    left = {name: checksum for name, checksum in (own | interim).items() if name not in new}
    stale = [name for name in (_SINGLE, _INDEX) if name in left] + list(filter(_SHARD.fullmatch, left))
    for name in stale:
        (folder / name).unlink()
        del left[name]
    _write_record(staging, folder, [left, new])


def _link(source: Path, target: Path) -> None:
    """Hard-link a file, or copy it where that cannot be done."""
    try:
        os.link(source, target)
    except OSError:  # a mounted bucket has no hard links
        with open(source, "rb") as file:
            files.write_durably(target, iter(lambda: file.read(files.CHUNK_BYTES), b""))


def _checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type, unused-ignore]


def _write_record(staging: Path, folder: Path, versions: Iterable[Mapping[str, str]]) -> None:
    record: dict[str, list[str]] = {}
    for checksums in versions:
        for name, checksum in checksums.items():
            record.setdefault(name, []).append(checksum)
    files.write_durably(staging / _RECORD, [json.dumps({"fzero": record}).encode()])
    files.rename_durably(staging / _RECORD, folder / _RECORD)


def _read_record(folder: Path) -> dict[str, list[str]]:
    try:
        return {name: list(each) for name, each in json.loads((folder / _RECORD).read_bytes())["fzero"].items()}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{folder / _RECORD} is not fzero's, and will not be overwritten. Move it.") from None
