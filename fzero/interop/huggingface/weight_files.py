"""Tensors in a model's safetensors or `.bin` files, read without running anything that a file names."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAPPED_BYTES = 16 * 2**20  # pages that were read count as this process's memory until their file is closed


class StoredTensor(NamedTuple):
    """Where a tensor is in a model's files, and its shape."""

    file: Path
    key: str
    shape: torch.Size


def is_mappable(file: Path) -> bool:
    """Whether a part of the file can be read alone. It cannot in the format that torch wrote before version 1.6."""
    return file.suffix == ".safetensors" or zipfile.is_zipfile(file)


class WeightReader:
    """Reads tensors, and keeps the latest file open. A result may be a view of that file, so copy it to keep it."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._contents: Any = None
        self._bytes_read = 0

    def list_tensors(self, files: Iterable[Path]) -> dict[str, StoredTensor]:
        """The tensors in these files, by key. As in transformers, a later file overrides an earlier one."""
        found: dict[str, StoredTensor] = {}
        for file in files:
            contents = self._open(file)
            if isinstance(contents, dict):
                shapes = {key: value.shape for key, value in contents.items() if isinstance(value, Tensor)}
            else:
                shapes = {key: contents.get_slice(key).get_shape() for key in contents.keys()}  # noqa: SIM118
            found |= {key: StoredTensor(file, key, torch.Size(shape)) for key, shape in shapes.items()}
        return found

    def read(self, stored: StoredTensor) -> Tensor:
        if self._bytes_read > _MAPPED_BYTES and is_mappable(stored.file):
            self.close()
        contents = self._open(stored.file)
        tensor = contents[stored.key].detach() if isinstance(contents, dict) else contents.get_tensor(stored.key)
        self._bytes_read += tensor.nbytes
        return tensor

    def close(self) -> None:
        self._file, self._contents, self._bytes_read = None, None, 0

    def _open(self, file: Path) -> Any:
        from safetensors import safe_open

        if file != self._file:
            self.close()
            if file.suffix == ".safetensors":
                self._contents = safe_open(file, "pt")
            else:
                self._contents = torch.load(file, map_location="cpu", weights_only=True, mmap=is_mappable(file))
            self._file = file
        return self._contents
