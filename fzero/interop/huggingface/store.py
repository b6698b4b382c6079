"""Placeholders for a transformers model's weights while they are still in its files."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fzero import torch_private, transformers_private
from fzero.interop.huggingface.quantised import QuantisedLeaf, QuantisedWeight, find_quantised
from fzero.interop.huggingface.weight_files import StoredTensor, WeightReader, is_mappable
from fzero.nn.meta_init.initialise import initialise_in_place
from fzero.nn.quantised.layers import layers_4bit, take_over
from fzero.training.params.lazy_casts import Cast
from fzero.training.params.placeholder import Placeholder, Source

_CPU = torch.device("cpu")


class _Converted(NamedTuple):
    """A weight that transformers builds from stored tensors."""

    conversion: transformers_private.Conversion
    key: str
    shape: torch.Size


class WeightEntry(NamedTuple):
    """One weight of a `Store`."""

    name: str
    source: Any  # a `StoredTensor`, a `_Converted` or a `QuantisedLeaf`
    shape: torch.Size
    dtypes: tuple[torch.dtype, ...]  # the one in which it loads, and then each that `adapt` casts it to

    def cast(self, values: Tensor, device: torch.device) -> Tensor:
        """A contiguous copy of what was read, in the weight's dtype."""
        for dtype in self.dtypes[:-1]:
            values = values.to(dtype)
        return values.to(device, self.dtypes[-1], copy=True, memory_format=torch.contiguous_format)


class Store(Source):
    """The source of placeholders whose values are in the files. `adapt` may read them, as DoRA does."""

    writable = False

    def __init__(self, model: Any, paths: list[Path]) -> None:
        self._model = model
        self._reader = WeightReader()
        self._stored = self._reader.list_tensors(paths)
        self._mappable = set(filter(is_mappable, paths))
        self.entries: list[WeightEntry] = []  # by position
        # Kept so that their ids stay taken, even if the model drops one for a tie.
        self._tensors = model.state_dict(keep_vars=True)
        sources = self._find_sources()
        quantised = find_quantised(model, sources, self._stored, self._read)
        self._quantised = {id(self._tensors[key]): (key, weight) for key, weight in quantised.items()}
        self._latest: tuple[QuantisedWeight, tuple[Tensor, Tensor]] | None = None  # codes and scales come together
        self._positions: dict[int, int] = {}  # by the id of the model's tensor
        for key, source in sources.items():
            tensor = self._tensors.get(key)
            if tensor is not None and tensor.shape == source.shape and not self.has(tensor):
                self._positions[id(tensor)] = self._add(WeightEntry(key, source, tensor.shape, (tensor.dtype,)))

    def _add(self, entry: WeightEntry) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def _find_sources(self) -> dict[str, StoredTensor | _Converted]:
        """Where each weight comes from, by the model's name for it."""
        direct, conversions = transformers_private.match_stored_keys(self._model, self._stored)
        sources: dict[str, StoredTensor | _Converted] = {key: self._stored[each] for key, each in direct.items()}
        for conversion in conversions:
            inputs = {key: torch.empty(self._stored[key].shape, device="meta") for key in conversion.patterns}
            for key, output in conversion.run(self._model, inputs).items():
                sources[key] = _Converted(conversion, key, output.shape)
        return sources

    def _read(self, source: StoredTensor | _Converted | QuantisedLeaf) -> Tensor:
        if isinstance(source, StoredTensor):
            return self._reader.read(source)
        if isinstance(source, QuantisedLeaf):
            if self._latest is None or self._latest[0] is not source.owner:
                self._latest = source.owner, source.owner.make(self._read, _CPU)
            return self._latest[1][source.part]
        inputs = {key: self._reader.read(self._stored[key]) for key in source.conversion.patterns}
        return source.conversion.run(self._model, inputs)[source.key]

    def _origin(self, position: int) -> StoredTensor | _Converted:
        source = self.entries[position].source
        return source.owner.weight if isinstance(source, QuantisedLeaf) else source

    def file(self, position: int) -> Path:
        """The first file that a weight is read from."""
        origin = self._origin(position)
        return (origin if isinstance(origin, StoredTensor) else self._stored[min(origin.conversion.patterns)]).file

    def can_read_in_parts(self, weight: Placeholder) -> bool:
        """Whether the ranks can take `weight` from the files themselves. They cannot make a view or a cast of one."""
        if weight.source is not self or not _has_geometry(weight, self.outline(weight.position)):
            return False
        return isinstance(origin := self._origin(weight.position), StoredTensor) and origin.file in self._mappable

    def close(self) -> None:
        self._reader.close()
        self._latest = None

    def are_equal(self, first: Tensor, second: Tensor) -> bool:
        a, b = (self._read(self.entries[self._positions[id(tensor)]].source) for tensor in (first, second))
        return torch.equal(a, b)

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._positions or id(tensor) in self._quantised

    def stand_in(self, model: nn.Module, absent: list[str]) -> None:
        """Initialise the `absent` tensors, and then put a placeholder in for each stored one."""
        initialise_in_place(model, absent)
        if self._quantised:
            take_over(layers_4bit(model).values(), self._unread_4bit)
        for tensor in [*model.parameters(), *model.buffers()]:
            if id(tensor) in self._positions:
                _swap(tensor, self._unread(self._positions[id(tensor)]))

    def _unread(self, position: int) -> Tensor:
        return _Unread(self, position, self.outline(position), _CPU)

    def _unread_4bit(self, layer: Any) -> tuple[Any, Tensor, Tensor]:
        key, weight = self._quantised[id(layer.weight)]
        codes, scales = (
            self._unread(self._add(WeightEntry(key, QuantisedLeaf(weight, part), like.shape, (like.dtype,))))
            for part, like in enumerate(weight.packing.outlines())
        )
        return weight.packing, codes, scales

    def unread_as(self, position: int, dtype: torch.dtype) -> Tensor:
        """A placeholder for a weight that is cast to `dtype` as it is read."""
        entry = self.entries[position]
        return self._unread(self._add(entry._replace(dtypes=(*entry.dtypes, dtype))))

    def deferred_cast(self, weight: Placeholder, dtype: torch.dtype) -> Tensor | None:
        """Put off widening a 16-bit weight, which `prepare_model_for_kbit_training` does to all of them."""
        if weight.dtype not in (torch.bfloat16, torch.float16) or dtype != torch.float32:
            return None
        with torch_private.plain_operations():
            return Cast.of(weight, self, dtype)

    def fetch(self, positions: Collection[int]) -> dict[int, Tensor]:
        with torch_private.plain_operations():
            return {p: self.entries[p].cast(self._read(self.entries[p].source), _CPU) for p in positions}

    def outline(self, position: int) -> Tensor:
        entry = self.entries[position]
        with torch_private.plain_operations():
            return torch.empty(entry.shape, dtype=entry.dtypes[-1], device="meta")

    def name(self, position: int) -> str:
        return self.entries[position].name


class _Unread(Placeholder):
    """A placeholder for a weight that is still in the files."""

    source: Store

    def _replace_data(self, value: Tensor) -> None:
        """Become an ordinary tensor if `adapt` assigns other values, as when it grows the vocabulary.

        Given a deferred cast of itself, it stays in the files.
        """
        is_itself = isinstance(value, Placeholder) and value.position == self.position and _has_geometry(value, self)
        if is_itself and isinstance(value, Cast) and not value.has_memory:
            _swap(self, self.source.unread_as(self.position, value.dtype))
        elif not (is_itself and isinstance(value, _Unread)):
            _swap(self, value.detach().clone())

    def __deepcopy__(self, memo: Any) -> Tensor:
        real = self.detach().clone()
        return nn.Parameter(real, self.requires_grad) if isinstance(self, nn.Parameter) else real


def _has_geometry(tensor: Tensor, like: Tensor) -> bool:
    return (tensor.shape, tensor.stride()) == (like.shape, like.stride())


def _swap(tensor: Tensor, new: Tensor) -> None:
    """Make the object `tensor` hold `new`. A parameter stays one."""
    torch.utils.swap_tensors(
        tensor, nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
    )
