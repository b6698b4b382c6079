"""Opening a transformers model with no process ever holding it: each rank reads its own slices of the files."""

import json
import os
import pickle
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fzero import torch_private, transformers_private
from fzero.checkpoint.reading import Region, ShardToRead, read_shards
from fzero.comm.placement import shard_at
from fzero.errors import CheckpointError, Error, UsageError, is_out_of_memory, require_callable
from fzero.interop.huggingface.weight_files import StoredTensor, WeightReader, is_mappable
from fzero.nn.functional import Apply, split
from fzero.nn.meta_init.initialise import initialise_in_place
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import Mesh, grid_of, run
from fzero.runtime.rank import Rank
from fzero.sharding.layout import layout_of
from fzero.sharding.sharded import Sharded, mark_of, marked
from fzero.sharding.specs import partition
from fzero.training.offload import Offload, offload_from
from fzero.training.params.placeholder import Placeholder, Source


def from_pretrained(
    cls: Any,
    name: str | os.PathLike[str],
    mesh: Mesh,
    *,
    adapt: Callable[[nn.Module], nn.Module] | None = None,
    offload: str | Offload | None = None,
    **kwargs: Any,
) -> tuple[dict[str, Any], Apply]:
    """`fz.functional(cls.from_pretrained(name, **kwargs).train(), mesh)`, without the whole model in any process.

    `cls` is a transformers class, and `name` a folder or a model on the hub. The files are those that transformers
    would read, safetensors or `.bin`, and no code in them is run. They load as float32 unless `dtype=` says otherwise.
    What the files lack, such as a new head, is initialised.

    `adapt(module) -> module` runs before the weights are read, as in `lambda m: peft.get_peft_model(m, config)`.
    The weights follow its renames, and those that it freezes stay frozen. `offload` is as in `functional`.
    """
    grid, location = grid_of(mesh), offload_from(offload).params
    if not hasattr(cls, "from_pretrained"):
        raise UsageError(f"cls must be a transformers class, such as AutoModelForCausalLM, not {cls!r}.")
    if adapt is not None:
        require_callable("adapt", adapt)
    model, missing, paths = _on_meta(cls, os.fspath(name), kwargs)
    store = _Store(model, paths)
    _tie_stored_copies(model, store)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    absent = [key for key, tensor in tensors.items() if tensor.is_meta and not store.has(tensor)]
    # transformers has said which it lacks. Any other must not be initialised in silence.
    expected = model.state_dict().keys() - missing
    if lost := [key for key in absent if key in expected]:
        raise CheckpointError(
            f"fzero cannot tell where {name} stores {', '.join(lost)}. "
            "Open it with transformers, and pass the model to fz.functional(model, mesh)."
        )
    store.stand_in(model, absent)
    if adapt is not None:
        model = adapt(model)
        if not isinstance(model, nn.Module):
            raise UsageError(f"adapt must return the module, not {type(model).__name__}.")

    params, apply = split(model.train())
    specs = partition(params, mesh)
    stored = {key: x for key, x in params.items() if isinstance(x, Placeholder)}
    mappable = set(filter(is_mappable, paths))
    targets = {
        key: ShardToRead(source, layout_of(x.shape, specs[key], grid), x.dtype, mark_of(x), location)
        for key, x in stored.items()
        if isinstance(source := store.sources[x.position], StoredTensor) and source.file in mappable
    }
    loaded = run(mesh, "fz.from_pretrained", _read_shards, targets)
    # What transformers converts, or cannot be read in parts, passes through this process in full, file by file.
    for key in sorted(stored.keys() - loaded.keys(), key=lambda key: (store.file(stored[key].position), key)):
        position = stored[key].position
        full = marked(store.fetch([position])[position], mark_of(stored[key]))
        loaded[key] = shard_at(full, specs[key], mesh, location)
    store.close()
    return shard_at(params | loaded, specs, mesh, location), apply


def _on_meta(cls: Any, name: str, kwargs: Mapping[str, Any]) -> tuple[Any, set[str], list[Path]]:
    """The model on the meta device, the keys that the files lack, and the files. transformers checks the shapes."""
    if taken := sorted(kwargs.keys() & {"device_map", "quantization_config", "state_dict", "tp_plan", "gguf_file"}):
        raise UsageError(f"fz.from_pretrained places the weights itself, and cannot take {', '.join(taken)}.")
    if not kwargs.get("weights_only", True):
        raise UsageError("fz.from_pretrained runs no code from a file of weights, and cannot take weights_only=False.")
    defaults = {"use_kernels": False} | ({} if "torch_dtype" in kwargs else {"dtype": torch.float32})
    options = defaults | dict(kwargs) | {"device_map": "meta", "output_loading_info": True}
    try:
        with transformers_private.recording_weight_files() as chosen:
            model, report = cls.from_pretrained(name, **options)
    except Error:
        raise
    except pickle.UnpicklingError as error:
        cause = re.search(r"(Unsupported|Trying to|Can only) .*?(?=\. |$)", str(error), re.MULTILINE)
        # Not chained, since torch's own advice is to run the file.
        raise CheckpointError(
            f"The .bin weights of {name} are damaged, or cannot be read without running code from them"
            f"{f' ({cause[0]})' if cause else ''}. Download them again or, if they are yours, save only the tensors."
        ) from None
    except json.JSONDecodeError as error:  # transformers explains a damaged config itself
        raise CheckpointError(f"The .index.json of {name} is not valid JSON: {error}. Download it again.") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise CheckpointError(f"transformers could not open {name}: {str(error) or repr(error)}") from error
    if getattr(model, "hf_quantizer", None) is not None or transformers_private.has_own_adapters(model):
        raise UsageError(
            f"{name} is quantised, or is an adapter. Open its full-precision base model, with adapt= for LoRA."
        )
    vars(model).pop("hf_device_map", None)
    missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    missing |= transformers_private.keys_that_may_be_missing(model)
    paths = [Path(file).absolute() for file in chosen[0]] if chosen else []
    return model, missing, paths


def _tie_stored_copies(model: Any, store: "_Store") -> None:
    """Tie the weights that the config ties and that the files hold twice, as every `.bin` does.

    transformers ties them if they are equal, which it cannot tell on the meta device.
    """
    tensors = model.state_dict(keep_vars=True)
    for target, source in list(model.all_tied_weights_keys.items()):
        if tensors[target] is tensors[source] or not (store.has(tensors[target]) and store.has(tensors[source])):
            continue
        if store.are_equal(tensors[target], tensors[source]):
            owner, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensors[source])
        else:
            del model.all_tied_weights_keys[target]


class _Converted(NamedTuple):
    """A weight that transformers builds from stored tensors."""

    conversion: transformers_private.Conversion
    key: str
    shape: torch.Size


class _Store(Source):
    """The source of placeholders whose values are in the files. `adapt` may read them, as DoRA does."""

    writable = False

    def __init__(self, model: Any, paths: list[Path]) -> None:
        self._model = model
        self._reader = WeightReader()
        self._stored = self._reader.list_tensors(paths)
        self._positions: dict[int, int] = {}  # by the id of the model's tensor
        self._names: list[str] = []
        self._outlines: list[Tensor] = []
        self.sources: list[StoredTensor | _Converted] = []
        # Kept so that their ids stay taken, even if the model drops one for a tie.
        self._tensors = model.state_dict(keep_vars=True)
        for key, source in self._find_sources().items():
            tensor = self._tensors.get(key)
            if tensor is not None and tensor.shape == source.shape and not self.has(tensor):
                self._positions[id(tensor)] = len(self.sources)
                self._names.append(key)
                self._outlines.append(tensor.detach())
                self.sources.append(source)

    def _find_sources(self) -> dict[str, StoredTensor | _Converted]:
        """Where each weight comes from, by the model's name for it."""
        direct, conversions = transformers_private.match_stored_keys(self._model, self._stored)
        sources: dict[str, StoredTensor | _Converted] = {key: self._stored[each] for key, each in direct.items()}
        for conversion in conversions:
            inputs = {key: torch.empty(self._stored[key].shape, device="meta") for key in conversion.patterns}
            for key, output in conversion.run(self._model, inputs).items():
                sources[key] = _Converted(conversion, key, output.shape)
        return sources

    def _read(self, position: int) -> Tensor:
        source = self.sources[position]
        if isinstance(source, StoredTensor):
            return self._reader.read(source)
        inputs = {key: self._reader.read(self._stored[key]) for key in source.conversion.patterns}
        return source.conversion.run(self._model, inputs)[source.key]

    def file(self, position: int) -> Path:
        """The first file that a weight is read from."""
        source = self.sources[position]
        return (source if isinstance(source, StoredTensor) else self._stored[min(source.conversion.patterns)]).file

    def close(self) -> None:
        self._reader.close()

    def are_equal(self, first: Tensor, second: Tensor) -> bool:
        a, b = (self._read(self._positions[id(tensor)]) for tensor in (first, second))
        return torch.equal(a, b)

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._positions

    def stand_in(self, model: nn.Module, absent: list[str]) -> None:
        """Initialise the `absent` tensors, and then put a placeholder in for each stored one."""
        initialise_in_place(model, absent)
        for tensor in [*model.parameters(), *model.buffers()]:
            if self.has(tensor):
                lazy: Tensor = _Unread(self, self._positions[id(tensor)], tensor, torch.device("cpu"))
                is_parameter = isinstance(tensor, nn.Parameter)
                torch.utils.swap_tensors(tensor, nn.Parameter(lazy, tensor.requires_grad) if is_parameter else lazy)

    def fetch(self, positions: Collection[int]) -> dict[int, Tensor]:
        def full(position: int) -> Tensor:
            dtype = self._outlines[position].dtype
            return self._read(position).to(dtype, copy=True, memory_format=torch.contiguous_format)

        with torch_private.plain_operations():
            return {position: full(position) for position in positions}

    def outline(self, position: int) -> Tensor:
        return self._outlines[position]

    def name(self, position: int) -> str:
        return self._names[position]


class _Unread(Placeholder):
    """A placeholder for a weight that is still in the files."""

    def _replace_data(self, value: Tensor) -> None:
        """Become an ordinary tensor if `adapt` assigns other values, as when it grows the vocabulary."""
        unchanged = (
            isinstance(value, Placeholder)
            and value.position == self.position
            and value.stride() == self.stride()
            and value.shape == self.shape
        )
        if not unchanged:
            real = value.detach().clone()
            torch.utils.swap_tensors(
                self, nn.Parameter(real, self.requires_grad) if isinstance(self, nn.Parameter) else real
            )

    def __deepcopy__(self, memo: Any) -> Tensor:
        real = self.detach().clone()
        return nn.Parameter(real, self.requires_grad) if isinstance(self, nn.Parameter) else real


def _read_shards(rank: Rank, targets: dict[str, ShardToRead]) -> dict[str, Sharded]:
    facts = [(key, target.layout.shape, target.dtype, target.mark) for key, target in targets.items()]
    rank.checker.barrier(f"fz.from_pretrained of {len(targets)} leaves #{digest(facts):x}")
    reader = WeightReader()

    def read(source: StoredTensor, region: Region, dtype: torch.dtype) -> Tensor:
        return reader.read(source)[region].to(rank.device, dtype, copy=True, memory_format=torch.contiguous_format)

    by_file = dict(sorted(targets.items(), key=lambda item: item[1].source.file))
    return read_shards(rank, by_file, read)
