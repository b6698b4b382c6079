"""Tensors in the files of `torch.save`, read without running anything that a file names."""

import math
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero.checkpoint.files import explaining
from fzero.errors import CheckpointError, is_out_of_memory
from fzero.sharding.layout import Shape

Keys = tuple[Any, ...]  # the path to a value within a file

_MAPPED_BYTES = 32 * 2**20  # pages that were read count as this process's memory until their file is closed
_ZIP_START = b"PK\x03\x04"
_LEGACY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class _Inert:
    """Stands in for a class or function that a pickle names. It keeps an instance's attributes, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _InertDict:
    """Stands in for a class such as `defaultdict`, as an `OrderedDict`: torch fills only a few kinds of dict."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def unpickled(path: Path) -> Any:
    """A file's contents. Its tensors are mapped, and so not yet read."""
    with explaining("read", path), open(path, "rb") as file:
        start = file.read(len(_LEGACY_START))
    if start == _LEGACY_START:
        raise CheckpointError(
            f"{path} is in torch's old format, which cannot be read in parts. "
            "Save it again with DeepSpeed's checkpoint_serialization on."
        )
    if not start.startswith(_ZIP_START):
        raise damaged(path, "torch.save did not write it" if start else "it is empty")
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: Any = [(_InertDict if name.lower().endswith("dict") else _Inert, name) for name in foreign]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        # torch's own advice, which surrounds the cause, is to run the file.
        cause = re.search(r"(Unsupported|Trying to|Can only) .*", str(error))
        raise CheckpointError(
            f"{path} cannot be read without running code from it{f' ({cause[0]})' if cause else ''}. "
            "If it is yours, save it again with only tensors and plain values in client_state."
        ) from None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        is_cut_short = "central directory" in str(error)
        raise damaged(path, "it is cut short" if is_cut_short else f"torch raised {error!r}") from error


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}. Restore it, or load another checkpoint.")


class PartitionedTensor(NamedTuple):
    """A stored tensor. Each of `files` has a vector under `keys`, and gives `run` of its elements from `offset` on.

    The tensor is those runs end to end, from `skip` on.
    """

    shape: Shape
    dtype: torch.dtype
    files: tuple[Path, ...]
    keys: Keys
    run: int
    offset: int = 0
    skip: int = 0


class PartitionReader:
    """Reads regions of stored tensors, and opens only the files that hold them."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._bytes_read = 0

    def region(self, spread: PartitionedTensor, cuts: tuple[slice, ...], dtype: torch.dtype) -> Tensor:
        """Part of a tensor, in new memory. Only its rows are read."""
        result = torch.empty([cut.stop - cut.start for cut in cuts], dtype=dtype, device="cpu")
        width = math.prod(spread.shape[1:])
        first = cuts[0].start if cuts else 0
        if result.shape[1:] == spread.shape[1:]:
            self._fill(result.view(-1), spread, first * width)
        elif result.numel():
            rows = result.new_empty(len(result), *spread.shape[1:])
            self._fill(rows.view(-1), spread, first * width)
            result.copy_(rows[(slice(None), *cuts[1:])])
        return result

    def _fill(self, target: Tensor, spread: PartitionedTensor, start: int) -> None:
        """Fill `target` with the flattened tensor's elements from `start` on."""
        done = 0
        while done < len(target):
            file, within = divmod(spread.skip + start + done, spread.run)
            count = min(spread.run - within, len(target) - done, _MAPPED_BYTES // spread.dtype.itemsize)
            target[done : done + count] = self._elements(spread.files[file], spread.keys, spread.offset + within, count)
            done += count

    def _elements(self, path: Path, keys: Keys, start: int, count: int) -> Tensor:
        if self._bytes_read >= _MAPPED_BYTES:
            self._open, self._bytes_read = {}, 0
        if path not in self._open:
            self._open[path] = unpickled(path)
        try:
            elements = value_at(self._open[path], keys).detach().reshape(-1).narrow(0, start, count)
        except (LookupError, AttributeError, TypeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise damaged(path, "it changed while it was being read, or differs between hosts") from error
        self._bytes_read += elements.nbytes
        return elements


def value_at(contents: Any, keys: Keys) -> Any:
    for key in keys:
        contents = contents[key]
    return contents
