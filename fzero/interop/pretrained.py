"""Opening a transformers model with no process ever holding it: each rank reads its own slices of the files."""

import copy
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.errors import CheckpointError, Error, UsageError, require_callable
from fzero.interop.initialise import initialise_in_place
from fzero.interop.module import Apply, split
from fzero.ranks.agreement import digest
from fzero.ranks.mesh import Mesh, grid_of, run
from fzero.ranks.rank import Rank
from fzero.spmd.homes import Home
from fzero.spmd.layout import Layout, layout_of
from fzero.spmd.placement import shard_at
from fzero.spmd.sharded import Mark, Sharded, from_block, mark_of, marked
from fzero.spmd.specs import partition
from fzero.training.offload import Offload, offload_from
from fzero.training.placeholder import Placeholder

_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token")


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

    `cls` is a transformers class, and `name` a folder or a model on the hub, with safetensors weights. They load as
    float32 unless `dtype=` says otherwise. What the files lack, such as a new head, is initialised.

    `adapt(module) -> module` runs before the weights are read, as in `lambda m: peft.get_peft_model(m, config)`.
    The weights follow its renames, and those that it freezes stay frozen. `offload` is as in `functional`.
    """
    grid, home = grid_of(mesh), offload_from(offload).params
    if not hasattr(cls, "from_pretrained"):
        raise UsageError(f"cls must be a transformers class, such as AutoModelForCausalLM, not {cls!r}.")
    if adapt is not None:
        require_callable("adapt", adapt)
    model, missing = _on_meta(cls, os.fspath(name), kwargs)
    store = _Store(model, _weight_files(os.fspath(name), kwargs))
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    absent = [key for key, tensor in tensors.items() if tensor.is_meta and not store.has(tensor)]
    # transformers has said which it lacks. Any other must not be initialised in silence.
    if lost := [key for key in absent if key in model.state_dict().keys() - missing]:
        raise CheckpointError(
            f"fzero cannot tell where {name} stores {', '.join(lost)}. "
            "Open it with transformers, and pass the model to fz.functional(model, mesh)."
        )
    store.stand_in(model, absent)
    if adapt is not None and not isinstance(model := adapt(model), nn.Module):
        raise UsageError(f"adapt must return the module, not {type(model).__name__}.")

    params, apply = split(model.train())
    specs = partition(params, mesh)
    stored = {key: x for key, x in params.items() if isinstance(x, Placeholder)}
    targets = {
        key: _Target(source, layout_of(x.shape, specs[key], grid), x.dtype, mark_of(x))
        for key, x in stored.items()
        if isinstance(source := store.sources[x.position], _Slice)
    }
    loaded = run(mesh, "fz.from_pretrained", _read_blocks, targets, home)
    for key, x in stored.items():
        if key not in loaded:  # transformers converts it from the files' format, so it passes through here whole
            whole = marked(store.fetch([x.position])[x.position], mark_of(x))
            loaded[key] = shard_at(whole, specs[key], mesh, home)
    return shard_at(params | loaded, specs, mesh, home), apply


def _on_meta(cls: Any, name: str, kwargs: Mapping[str, Any]) -> tuple[Any, set[str]]:
    """transformers finds the files, makes the model and its ties, and checks the shapes. Nothing is read."""
    if taken := sorted(
        kwargs.keys() & {"device_map", "quantization_config", "state_dict", "tp_plan", "variant", "gguf_file"}
    ):
        raise UsageError(f"fz.from_pretrained places the weights itself, and cannot take {', '.join(taken)}.")
    options = {"use_kernels": False} | ({} if "torch_dtype" in kwargs else {"dtype": torch.float32})
    try:
        model, report = cls.from_pretrained(
            name,
            **options | dict(kwargs) | {"device_map": "meta", "use_safetensors": True, "output_loading_info": True},
        )
    except Error:
        raise
    except Exception as error:
        raise CheckpointError(f"transformers could not open {name}: {error}") from error
    if getattr(model, "hf_quantizer", None) is not None or getattr(model, "_hf_peft_config_loaded", False):
        raise UsageError(
            f"{name} is quantised, or is an adapter. Open its full-precision base model, with adapt= for LoRA."
        )
    vars(model).pop("hf_device_map", None)
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _weight_files(name: str, kwargs: Mapping[str, Any]) -> list[Path]:
    from transformers.utils import cached_file

    options = {option: kwargs[option] for option in _HUB_OPTIONS if option in kwargs}

    def find(file: str) -> Path:
        return Path(cached_file(name, file, local_files_only=True, **options))

    try:
        return [find("model.safetensors")]
    except (OSError, TypeError):
        index = json.loads(find("model.safetensors.index.json").read_text())
        return [find(file) for file in sorted(set(index["weight_map"].values()))]


class _Slice(NamedTuple):
    """A tensor that is stored as the model has it."""

    file: Path
    key: str

    def read(self, cuts: Any = Ellipsis) -> Tensor:
        from safetensors import safe_open

        # Opened each time: pages of a mapped file count as this process's memory until it is closed.
        with safe_open(self.file, "pt") as file:
            return file.get_tensor(self.key)[cuts]


class _Converted(NamedTuple):
    """One that transformers builds from several, as it stacks the experts of a layer."""

    converter: Any
    first: str
    parts: list[tuple[str, _Slice]]  # with the pattern that each matched
    key: str = ""


class _Store:
    """The source of placeholders whose values are in the files. `adapt` may read them, as DoRA does."""

    writable = False

    def __init__(self, model: Any, paths: list[Path]) -> None:
        self._model = model
        tensors = model.state_dict(keep_vars=True)
        found: dict[int, tuple[Any, ...]] = {}
        for key, (source, shape) in self._index(paths, tensors).items():
            if key in tensors and tensors[key].shape == shape:
                found.setdefault(id(tensors[key]), (key, tensors[key].detach(), source))
        self._positions = {tensor_id: position for position, tensor_id in enumerate(found)}
        self._names, self._outlines, self.sources = ([row[column] for row in found.values()] for column in range(3))

    def _index(self, paths: list[Path], tensors: Mapping[str, Tensor]) -> dict[str, tuple[Any, torch.Size]]:
        """Each source and its shape, by the model's name for it. This follows transformers' own renaming."""
        from safetensors import safe_open
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        shapes: dict[_Slice, torch.Size] = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                shapes |= {_Slice(path, key): torch.Size(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        conversions, prefix = getattr(self._model, "_weight_conversions", None) or [], self._model.base_model_prefix
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
        index: dict[str, tuple[Any, torch.Size]] = {}
        groups: dict[str, _Converted] = {}
        for source in sorted(shapes, key=lambda source: dot_natural_key(source.key)):
            key, pattern = rename_source_key(source.key, renamings, converters, prefix, dict(tensors))
            if key not in tensors and source.key in tensors:
                key, pattern = source.key, None
            if pattern is None:
                index[key] = source, shapes[source]
            elif key in tensors:
                converter = next(each for each in converters if pattern in each.source_patterns)
                groups.setdefault(key, _Converted(converter, key, [])).parts.append((pattern, source))
        for group in groups.values():
            outputs = self._convert(group, lambda source: torch.empty(shapes[source], device="meta"))
            index |= {key: (group._replace(key=key), output.shape) for key, output in outputs.items()}
        return index

    def _convert(self, group: _Converted, read: Callable[[_Slice], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(group.converter)
        for pattern, source in group.parts:
            converter.add_tensor(group.first, source.key, pattern, read(source))
        outputs = converter.convert(group.first, model=self._model, config=self._model.config)
        return {key: output[0] if isinstance(output, list) else output for key, output in outputs.items()}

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
        def whole(position: int) -> Tensor:
            source = self.sources[position]
            tensor = source.read() if isinstance(source, _Slice) else self._convert(source, _Slice.read)[source.key]
            return tensor.to(self._outlines[position].dtype, copy=True, memory_format=torch.contiguous_format)

        with torch_private.plain_operations():
            return {position: whole(position) for position in positions}

    def outline(self, position: int) -> Tensor:
        return self._outlines[position]

    def name(self, position: int) -> str:
        return self._names[position]

    def require_open(self, position: int) -> None:
        pass


class _Unread(Placeholder):
    def _replace_data(self, value: Tensor) -> None:
        """`adapt` may give a weight other values, as when it grows the vocabulary. It is then an ordinary one."""
        unchanged = isinstance(value, Placeholder) and (value.position, value.stride(), value.shape) == (
            self.position,
            self.stride(),
            self.shape,
        )
        if not unchanged:
            real = value.detach().clone()
            torch.utils.swap_tensors(
                self, nn.Parameter(real, self.requires_grad) if isinstance(self, nn.Parameter) else real
            )

    def __deepcopy__(self, memo: Any) -> Tensor:
        real = self.detach().clone()
        return nn.Parameter(real, self.requires_grad) if isinstance(self, nn.Parameter) else real


class _Target(NamedTuple):
    source: _Slice
    layout: Layout
    dtype: torch.dtype
    mark: Mark


def _read_blocks(rank: Rank, targets: dict[str, _Target], home: Home) -> dict[str, Sharded]:
    facts = [(key, target.layout.shape, target.dtype, target.mark) for key, target in targets.items()]
    rank.agreement.meet(f"fz.from_pretrained of {len(targets)} leaves #{digest(facts):x}")
    leaves = {}
    for key, (source, layout, dtype, mark) in targets.items():
        block = source.read(layout.slices(rank.index)).to(
            rank.device, dtype, copy=True, memory_format=torch.contiguous_format
        )
        leaves[key] = from_block(rank, block, layout, mark, home)
    return leaves
