"""Safetensors files, written a tensor at a time and read in checked chunks.

The safetensors library needs all of a file's tensors in memory to write it, and cannot read a range of bytes.
"""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash
from torch import Tensor

from fzero.errors import CheckpointError
from fzero.runtime.backend.transport import host_memory

CHUNK_BYTES = 2**20
_LONGEST_HEADER = 100_000_000  # the library's own limit

DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class TensorInfo(NamedTuple):
    """A tensor's dtype and shape, without its data."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_storable(dtype: torch.dtype) -> bool:
    return dtype.to_real() in _CODES


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def memory_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes on the host. They are copied only if it is not a plain contiguous CPU tensor."""
    return host_memory(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous())


def chunk_checksums(tensor: Tensor) -> str:
    """The checksum of each chunk of a tensor's bytes, joined: 16 hex digits a chunk."""
    data = memory_of(tensor)
    return "".join(checksum(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES))


@contextlib.contextmanager
def explaining(action: str, path: Path | str) -> Iterator[None]:
    """Turn an `OSError` in the block into a `CheckpointError`: "Cannot <action> <path>"."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {action} {error.filename or path}: {error.strerror or error}.") from error


def _header_of(entries: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> bytes:
    """The safetensors header for `entries`. They should come widest dtype first, so that each is aligned."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, entry in entries.items():
        shape = [*entry.shape, 2] if entry.dtype.is_complex else list(entry.shape)
        header[name] = {
            "dtype": _CODES[entry.dtype.to_real()],
            "shape": shape,
            "data_offsets": [offset, offset + entry.nbytes],
        }
        offset += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def widest_first(entries: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """`entries`, ordered by falling element size, which keeps every tensor in a file aligned."""
    return dict(sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize))


def write_durably(path: Path, parts: Iterable[bytes | memoryview], *, exists: bool = False) -> None:
    """Fill a new file, or an empty one that `exists`, and sync it. If that fails, a new one is removed."""
    with explaining("write", path), open(path, "r+b" if exists else "xb") as file:
        try:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            if not exists:
                path.unlink(missing_ok=True)
            raise


def write_tensors(
    path: Path, entries: Mapping[str, TensorInfo], metadata: Mapping[str, str], tensors: Iterable[Tensor]
) -> None:
    """Write a safetensors file. `tensors` come in the order of `entries`, and only one need exist at a time."""
    write_durably(path, itertools.chain([_header_of(entries, metadata)], map(memory_of, tensors)))


def rename_durably(old: Path, new: Path) -> None:
    """Rename a file atomically, and sync its folder."""
    with explaining("write", new):
        os.replace(old, new)
        sync_folder(new.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Make a folder and its missing parents, and sync each new entry."""
    if os.path.isfile(folder):
        raise CheckpointError(f"Cannot make the folder {folder}: a file has that name. Choose another, or remove it.")
    with explaining("make the folder", folder):
        new = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for each in new:
            sync_folder(each.parent)


def read_header(file: BinaryIO) -> bytes:
    """The header of a safetensors file, with the 8 bytes that give its length."""
    length = file.read(8)
    return length + file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))


class ShardFile:
    """Reads one rank's file, after checking its size and header against the manifest.

    While it is open, it can be read even if a save removes it.
    """

    def __init__(self, path: Path, size: int, header_checksum: str) -> None:
        self.path = path
        with explaining("read", path), contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(open(path, "rb", buffering=0))
            found = os.fstat(self._file.fileno()).st_size
            if found != size:
                raise self._damaged(f"it has {found} bytes, and the manifest says {size}")
            header = read_header(self._file)
            if checksum(header) != header_checksum:
                raise self._damaged("its header does not match the manifest's checksum")
            on_failure.pop_all()
        self._start = len(header)
        self._size = size
        self._header: Any = header  # parsed on first use

    def close(self) -> None:
        """Close the file. It can still be read, and each read then opens it anew."""
        self._file.close()

    def read(self, name: str, entry: TensorInfo, rows: slice | None = None) -> Tensor:
        """Some rows of a tensor, or all of it. Only the chunks that hold them are read."""
        offset, checksums = self._locate(name, entry)
        start, stop, shape = 0, entry.nbytes, entry.shape
        if rows is not None:
            start, stop = (row * entry.nbytes // shape[0] for row in (rows.start, rows.stop))
            shape = (rows.stop - rows.start, *shape[1:])
        # Round outwards to whole chunks, since only those have checksums.
        first = start - start % CHUNK_BYTES
        last = min(stop + -stop % CHUNK_BYTES, entry.nbytes)
        data = torch.empty(last - first, dtype=torch.uint8, device="cpu")
        memory = host_memory(data)
        with explaining("read", self.path), self._opened() as file:
            file.seek(self._start + offset + first)
            for at in range(0, last - first, CHUNK_BYTES):
                chunk = memory[at : at + CHUNK_BYTES]
                number = (first + at) // CHUNK_BYTES
                if file.readinto(chunk) != len(chunk) or checksum(chunk) != checksums[16 * number : 16 * number + 16]:
                    raise self._damaged(f"the bytes of {name} do not match their checksum")
        return data[start - first : stop - first].view(entry.dtype).view(shape)

    def _opened(self) -> contextlib.AbstractContextManager[Any]:
        return open(self.path, "rb", buffering=0) if self._file.closed else contextlib.nullcontext(self._file)

    def _locate(self, name: str, entry: TensorInfo) -> tuple[int, str]:
        """A tensor's offset after the header, and the checksums of its chunks."""
        try:
            if isinstance(self._header, bytes):
                self._header = json.loads(self._header[8:])
            header = self._header
            start, stop = header[name]["data_offsets"]
            if 0 <= start <= stop <= self._size - self._start and stop - start == entry.nbytes:
                return start, header["__metadata__"][name]
        except (ValueError, KeyError, TypeError):
            pass
        raise self._damaged(f"it does not hold {name} as the manifest describes it")

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {cause}. Restore it, or load another checkpoint.")
