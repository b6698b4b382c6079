"""Checking that values which must be equal across ranks are. A check may raise, but never changes a number."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import xxhash
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import MismatchError
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.backend.transport import as_bytes, host_memory
from fzero.runtime.grid import Axes
from fzero.runtime.rank import Rank

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**20  # numbers that are hashed at once
_WORD = 8  # bytes
_LARGEST_REHASHED = 2**16  # bytes; a larger value is hashed again only if it shows signs of a change
_SAMPLED = 256  # elements of a large NumPy array, which keeps no count of its changes

_hashed: dict[int, tuple[Any, Any, weakref.ref[Any]]] = {}  # by id: the stamp, the hash, and the value


class SameOnAllProcesses:
    """Named values of which each launched process has its own, and which must be equal.

    Values on the host are compared at the next barrier. Those on a GPU are hashed and compared there, and a
    difference is raised at the next read.
    """

    def __init__(self, rank: Rank, complaint: str) -> None:
        """`complaint` has a `{}` for the names of the values that differ."""
        self._rank, self._complaint = rank, complaint
        self.checksums: dict[str, int | None] = {}  # None for a value on a GPU
        self._on_device: dict[str, Tensor] = {}

    def add(self, name: str, value: Any) -> None:
        """Add a value to compare. Anything but a number, a NumPy array or a tensor is left out."""
        if isinstance(value, Tensor):
            if value.is_meta or value.is_nested or type(value) not in (Tensor, torch.nn.Parameter):
                return
            with torch_private.plain_operations():
                self._add_tensor(name, value)
        elif isinstance(value, np.ndarray):
            if not value.dtype.hasobject:
                sample = value.flat[:: max(1, value.size // _SAMPLED)].tobytes()
                self.checksums[name] = _remembered(checksum, value, (value.shape, sample))
        elif isinstance(value, bool | int | float | complex | np.number | np.bool_):
            self.checksums[name] = digest(value.item() if isinstance(value, np.generic) else value)

    def _add_tensor(self, name: str, tensor: Tensor) -> None:
        if tensor.layout != torch.strided:
            return
        stamp = tensor.shape, tensor.dtype, 0 if tensor.is_inference() else torch_private.version(tensor)
        if _is_on_host(tensor):
            self.checksums[name] = _remembered(checksum, tensor, stamp)
        else:
            self.checksums[name] = None
            self._on_device[name] = _remembered(_fingerprint, tensor, stamp)

    def compare_at_next_barrier(self) -> None:
        self._rank.checker.comparison = self

    def verify(self, everyone: list[dict[str, int | None] | None]) -> None:
        """Raise if the processes' checksums differ. All ranks see the same ones, and so draw the same conclusion."""
        differing, on_devices = [], []
        for name in dict.fromkeys(name for each in everyone for name in each or {}):
            found = {(each or {}).get(name, "missing") for each in everyone}
            if found == {None}:
                on_devices.append(name)
            elif len(found - {None}) > 1:
                differing.append(name)
        if differing:
            raise MismatchError(self._complaint.format(", ".join(differing)))
        complaints = {self._complaint.format(name): self._on_device[name] for name in on_devices}
        require_equal(self._rank, complaints, self._rank.grid.names)


def compare_consts(rank: Rank, consts: tuple[Any, ...]) -> None:
    """Have the processes' plain consts compared at their next barrier. One inside `fz.local` is left out."""
    same = SameOnAllProcesses(
        rank,
        "The processes passed different values for {}. Build a const from one seed on every process, or fz.shard it, "
        "which takes rank 0's. If each process is meant to have its own, pass fz.local(const).",
    )
    flat = trees.flatten({"consts": consts})
    for name, leaf in zip(flat.names, flat.leaves, strict=True):
        same.add(name, leaf)
        if isinstance(leaf, torch.nn.Module):  # not its buffers, which may follow its own process's data
            for path, parameter in leaf.named_parameters(name):
                same.add(path, parameter)
    same.compare_at_next_barrier()


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _remembered(hash_of: Callable[[Any], Any], value: Tensor | np.ndarray, stamp: Any) -> Any:
    """`hash_of(value)`, which for a large value is kept for as long as its `stamp` stays the same."""
    if value.nbytes <= _LARGEST_REHASHED:
        return hash_of(value)
    key = id(value)
    if key not in _hashed or _hashed[key][0] != (hash_of, stamp):
        _hashed[key] = (hash_of, stamp), hash_of(value), weakref.ref(value, lambda _: _hashed.pop(key, None))
    return _hashed[key][1]


def require_equal(rank: Rank, complaints: Mapping[str, Tensor], axes: Axes) -> None:
    """Raise each complaint, at the next read, whose tensor differs along `axes`.

    The ranks must already have passed a collective check for this call.
    """
    if rank.grid.size(axes) == 1 or not complaints:
        return
    with rank.checker.committed():
        fingerprints = _fingerprints(list(complaints.values()), rank.device)
        both = torch.stack([fingerprints, ~fingerprints])  # so that one all-reduce finds the largest and the smallest
        highest, inverted_lowest = rank.transport.all_reduce(both, axes, "max").wait()
    for complaint, differs in zip(complaints, highest != ~inverted_lowest, strict=True):
        rank.check_later(differs, complaint)


def _fingerprints(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A number for each tensor that depends on its values alone. Real scalars are their own, and are read together."""
    found: dict[int, Tensor] = {}
    scalars: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.ndim or tensor.is_complex():
            found[index] = _fingerprint(tensor).to(device)
        else:
            scalars.setdefault((tensor.dtype, tensor.device), []).append(index)
    for indices in scalars.values():
        words = _as_words(torch.stack([tensors[index] for index in indices]).detach())
        found.update(zip(indices, words.to(device).unbind(), strict=True))
    return torch.stack([found[index] for index in range(len(tensors))])


def _as_words(values: Tensor) -> Tensor:
    """The bits of each real number, as an int64."""
    if values.is_floating_point() and values.itemsize > 1:  # all zeros are equal, and so are all NaNs
        values = torch.where(values.isnan(), torch.nan, values + 0.0)
    return values.contiguous().view(_INTEGER_OF_WIDTH[values.itemsize]).long()


def _fingerprint(tensor: Tensor) -> Tensor:
    """A hash of the values, computed where they are."""
    values = tensor.detach().resolve_conj().reshape(-1)
    if values.is_complex():
        values = torch.view_as_real(values).reshape(-1)
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for start in range(0, len(values), _CHUNK):
        total += _hash_of_words(_as_words(values[start : start + _CHUNK]), start)
    return total


def _hash_of_words(words: Tensor, start: int) -> Tensor:
    """A hash of int64s and of their places, which count from `start`. It is exact, and so the same on any device."""
    # From 1, since the mixing takes x and ~x to one number, and so would confuse a first word of 0 with one of -1.
    places = torch.arange(start + 1, start + 1 + len(words), device=words.device)
    mixed = words + places * 0x2545F4914F6CDD1D
    for _ in range(2):  # int64 wraps around
        mixed = (mixed ^ (mixed >> 31)) * 0x5851F42D4C957F2D
    return mixed.sum()


class Checksums(NamedTuple):
    """What a process can say about some leaves without waiting for a GPU."""

    outline: int = 0  # of all but the tensors' values
    values: tuple[int | None, ...] = ()  # of each tensor; None for one on a GPU

    @staticmethod
    def of(leaves: Sequence[Any]) -> "Checksums":
        outline = digest([(tuple(x.shape), x.dtype) if _has_values(x) else checksum(x) for x in leaves])
        return Checksums(outline, tuple(checksum(x) if _is_on_host(x) else None for x in leaves if _has_values(x)))


def require_equal_leaves(
    rank: Rank,
    leaves: Sequence[Any],
    everyone: Sequence[tuple[Any, Checksums]],
    axes: Axes,
    error: Callable[[list[int], int], MismatchError],
) -> None:
    """Raise `error(ranks, first)` if the leaves of some ranks differ from those of the first rank along `axes`.

    `everyone` has each rank's checksums, beside anything else that must be equal. A tensor that any of the ranks has
    on a GPU is hashed where it is, and a difference in its values is raised at the next read.
    """
    groups = rank.grid.groups(axes)

    def mismatch(found: Mapping[int, Any] | Sequence[Any]) -> MismatchError | None:
        differing = (([peer for peer in group if found[peer] != found[group[0]]], group[0]) for group in groups)
        return next((error(peers, first) for peers, first in differing if peers), None)

    on_hosts, on_devices = {}, {}
    for group in groups:
        unread = {i for peer in group for i, value in enumerate(everyone[peer][1].values) if value is None}
        for peer in group:
            facts, (outline, values) = everyone[peer]
            on_hosts[peer] = facts, outline, [value for i, value in enumerate(values) if i not in unread]
            on_devices[peer] = unread
    if (found := mismatch(on_hosts)) is not None:
        raise found
    if rank.grid.size(axes) == 1 or not any(on_devices.values()):
        return

    tensors = [x for i, x in enumerate(filter(_has_values, leaves)) if i in on_devices[rank.index]]
    first_of = {peer: group[0] for group in groups for peer in group}
    with rank.checker.committed():
        hashes = torch.zeros(rank.grid.size(), dtype=torch.int64, device=rank.device)
        hashes[rank.index] = _hash_of_bytes(tensors, rank.device)
        hashes = rank.transport.all_reduce(hashes, rank.grid.names).wait()
    firsts = torch.tensor([first_of[peer] for peer in range(len(hashes))], device="cpu")
    differs = (hashes != hashes[firsts.to(rank.device, non_blocking=True)]).any()
    rank.raise_later(differs, lambda: cast(MismatchError, mismatch(rank.transport.read(hashes))))


def _has_values(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not leaf.is_meta


def _hash_of_bytes(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A hash of the tensors' bytes, computed where they are, and left on `device`."""
    total, start = torch.zeros((), dtype=torch.int64, device=device), 0
    for pieces in _in_chunks(tensors):
        # The pieces of one chunk may be on several devices. None goes from a GPU to the host.
        where = next((piece.device for piece in pieces if not piece.is_cpu), pieces[0].device)
        padding = torch.zeros(-sum(map(len, pieces)) % _WORD, dtype=torch.uint8, device=where)
        words = torch.cat([*(piece.to(where) for piece in pieces), padding]).view(torch.int64)
        total += _hash_of_words(words, start).to(device)
        start += len(words)
    return total


def _in_chunks(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The tensors' bytes, end to end, a chunk at a time. Small tensors share a chunk, and so its launches."""
    pieces, room = [], _CHUNK * _WORD
    for tensor in tensors:
        rest = as_bytes(tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous())
        while len(rest):
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(pieces[-1])
            if not room:
                yield pieces
                pieces, room = [], _CHUNK * _WORD
    if pieces:
        yield pieces


def checksum(value: Any) -> int:
    """A host-side hash of a leaf that every launched process claims to have."""
    if isinstance(value, np.ndarray):
        data = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return digest((value.shape, str(value.dtype), xxhash.xxh3_64_intdigest(data)))
    if isinstance(value, Tensor):
        if value.is_meta:
            return 0
        dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous()
        return digest((tuple(value.shape), value.dtype, xxhash.xxh3_64_intdigest(host_memory(dense))))
    return digest(value) if isinstance(value, bool | int | float | str | list | tuple) else 0
