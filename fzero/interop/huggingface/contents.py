"""What transformers or peft would save for a module, worked out without gathering its weights."""

import copy
import functools
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fzero import rules, torch_private, transformers_private
from fzero import tree as trees
from fzero.checkpoint.files import TensorInfo
from fzero.comm.placement import unshard
from fzero.errors import UsageError, refuse
from fzero.interop.huggingface.unwrap import is_peft_model, unwrapped
from fzero.nn.functional import Apply
from fzero.nn.quantised.layers import layers_4bit
from fzero.training.params.placeholder import Placeholder, Source

MODEL_FILE, ADAPTER_FILE = "model.safetensors", "adapter_model.safetensors"


class TensorSource(NamedTuple):
    """Where a saved tensor comes from: one leaf, or those from which `convert` makes it and its siblings."""

    leaves: dict[str, Any]  # plain or sharded
    convert: Callable[[Mapping[str, Tensor]], dict[str, Tensor]] | None = None


class Contents(NamedTuple):
    """What one folder gets: a model, or one adapter."""

    subfolder: str
    weights_file: str  # its name, unless the weights take several
    entries: dict[str, TensorInfo]
    sources: dict[str, TensorSource]
    other_files: dict[str, bytes]
    parameter_count: int = 0


def contents_of(
    params: Mapping[str, Any], apply: Apply, dtype: torch.dtype | None, selected_adapters: Sequence[str] | None
) -> list[Contents]:
    """What to save, for each folder: the model, or else each selected adapter."""
    leaves = _Leaves(params)
    module = unwrapped(apply.bind(leaves.placeholders())).eval()
    with torch.no_grad():
        if getattr(module, "peft_config", None):
            subfolders = _adapter_subfolders(module, selected_adapters)
            return [_adapter(module, name, subfolder, leaves, dtype) for name, subfolder in subfolders.items()]
        if selected_adapters is not None:
            raise UsageError("selected_adapters is for a model with peft's adapters, and this one has none.")
        if transformers_private.is_model(module):
            # Parameters, since a conversion may ask the model for one.
            on_meta = {name: nn.Parameter(outline, requires_grad=False) for name, outline in leaves.outlines.items()}
            return [_model(module, unwrapped(apply.bind(on_meta)), leaves, dtype)]
        state, quantised = _stored_tensors_of(module, leaves)
        state = _first_names(state)
        entries = _entries(state, dtype) | _entries({key: state[key] for key in quantised if key in state}, None)
        return [Contents("", MODEL_FILE, entries, leaves.sources(state), {})]


class _Leaves(Source):
    """The source of placeholders for params. Only one that a library computes with, such as a prompt, is gathered."""

    writable = False

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._names, self._leaves = list(params), list(params.values())
        self.outlines = {name: rules.outline(leaf, trains=False) for name, leaf in params.items()}
        self._derived: dict[int, tuple[Tensor, Any, Callable[[Tensor], Tensor]]] = {}  # by the id of the first

    def placeholders(self) -> dict[str, Tensor]:
        cpu = torch.device("cpu")
        return {name: Placeholder(self, i, self.outlines[name], cpu) for i, name in enumerate(self._names)}

    def leaf(self, tensor: Tensor) -> Any:
        """The leaf of params that `tensor` stands for, or else its computed value."""
        if not isinstance(tensor, Placeholder):
            return tensor.detach()
        outline = self.outline(tensor.position)
        is_full = (tensor.shape, tensor.stride()) == (outline.shape, outline.stride())
        return self._leaves[tensor.position] if is_full else tensor.clone()

    def derived(self, tensor: Tensor, f: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        """A meta tensor that stands for `f(tensor)` in `sources`. That is computed when it is written."""
        outline = torch.empty_like(like, device="meta")
        self._derived[id(outline)] = outline, self.leaf(tensor), f
        return outline

    def sources(self, state: Mapping[str, Tensor]) -> dict[str, TensorSource]:
        return {key: self._source(key, tensor) for key, tensor in state.items()}

    def _source(self, key: str, tensor: Tensor) -> TensorSource:
        if id(tensor) not in self._derived:
            return TensorSource({key: self.leaf(tensor)})
        _, leaf, f = self._derived[id(tensor)]
        return TensorSource({key: leaf}, functools.partial(trees.map_leaves, f))

    def fetch(self, positions: Collection[int]) -> dict[int, Tensor]:
        with torch_private.plain_operations():
            return {p: unshard(self._leaves[p]).detach().cpu().contiguous() for p in sorted(positions)}

    def outline(self, position: int) -> Tensor:
        return self.outlines[self._names[position]]

    def name(self, position: int) -> str:
        return self._names[position]


def _tensors_of(module: Any) -> dict[str, Tensor]:
    return {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def _stored_tensors_of(module: Any, leaves: _Leaves) -> tuple[dict[str, Tensor], set[str]]:
    """`_tensors_of`, with 4-bit weights as bitsandbytes stores them, and the keys of those, which must not be cast."""
    state, quantised = _tensors_of(module), dict[str, Tensor]()
    for path, layer in layers_4bit(module).items():
        packing, (codes, scales), prefix = layer.packing, layer.packed, f"{path}." if path else ""
        del state[prefix + layer.scales_name]
        quantised[f"{prefix}weight"] = leaves.derived(codes, packing.unpack_codes, layer.weight)
        for name, like in packing.stored_scales(scales.clone()).items():
            pick = functools.partial(_stored_scale, packing, name)
            quantised[f"{prefix}weight.{name}"] = leaves.derived(scales, pick, like)
    return state | quantised, set(quantised)


def _stored_scale(packing: Any, name: str, scales: Tensor) -> Tensor:
    return packing.stored_scales(scales)[name]


def _first_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state`, with each tied tensor under its first name only."""
    firsts: dict[int, str] = {}
    return {key: tensor for key, tensor in state.items() if firsts.setdefault(id(tensor), key) == key}


def _entries(state: Mapping[str, Tensor], dtype: torch.dtype | None) -> dict[str, TensorInfo]:
    return {key: TensorInfo(_cast(tensor.dtype, dtype), tuple(tensor.shape)) for key, tensor in state.items()}


def _cast(own: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    return wanted if wanted is not None and own.is_floating_point else own


def _files_written_by(write: Callable[[Path], None]) -> dict[str, bytes]:
    """The files that `write(folder)` makes, by name, so that they can be written later with the weights."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}


def _model(model: Any, meta_model: Any, leaves: _Leaves, dtype: torch.dtype | None) -> Contents:
    """What transformers would save for `model`.

    `meta_model` is `model` with meta tensors, which can travel to the rank that converts.
    """
    state, quantised = _stored_tensors_of(model, leaves)
    transformers_private.forget_quantiser_conversions(meta_model)
    # A tie that the config does not make again on loading needs the weight under both names.
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {target for target, source in ties.items() if target != source and state.get(target) is state.get(source)}
    left_out = tied | transformers_private.keys_ignored_on_save(model)
    state = {key: tensor for key, tensor in state.items() if key not in left_out}

    in_fp32 = transformers_private.keys_kept_in_fp32(model, state, dtype) if dtype else set()
    dtypes = dict.fromkeys(state, dtype) | dict.fromkeys(in_fp32, torch.float32) | dict.fromkeys(quantised)
    outlines = {key: torch.empty(x.shape, dtype=_cast(x.dtype, dtypes[key]), device="meta") for key, x in state.items()}
    groups = transformers_private.converted_together(meta_model, state)
    refuse(
        "transformers would join or split these 4-bit weights to save them, which would destroy them",
        [key for group in groups for key in group if key in quantised and key.endswith("weight")],
        "Use fz.save, or save only an adapter.",
    )
    convert = functools.partial(transformers_private.in_hub_format, meta_model)
    saved = convert(outlines)

    keys = {id(outline): key for key, outline in outlines.items()}
    sources = leaves.sources({new: state[keys[id(x)]] for new, x in saved.items() if id(x) in keys})
    for group in groups:
        source = TensorSource({key: leaves.leaf(state[key]) for key in group}, convert)
        sources |= dict.fromkeys(convert({key: outlines[key] for key in group}), source)
    refuse(
        "fzero cannot tell how transformers makes these tensors from the model's weights",
        sorted(saved.keys() ^ sources.keys()),
        "Use apply.bind(fz.unshard(params)).save_pretrained(path).",
    )
    configs = _files_written_by(functools.partial(_write_model_configs, model, dtype))
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    for layer in layers_4bit(model).values():
        parameter_count += layer.packing.shape.numel() - sum(leaf.numel() for leaf in layer.packed)
    return Contents("", MODEL_FILE, _entries(saved, None), sources, configs, parameter_count)


def _write_model_configs(model: Any, dtype: torch.dtype | None, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = dtype or model.dtype
    for name in config.sub_configs:
        if getattr(getattr(config, name, None), "dtype", None) is not None and dtype is not None:
            getattr(config, name).dtype = dtype
    transformers_private.save_remote_code(model, folder, config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _adapter_subfolders(module: Any, selected: Sequence[str] | None) -> dict[str, str]:
    """The adapters to save, each with its subfolder."""
    known = list(module.peft_config)
    if selected is None and not is_peft_model(module):
        active = module.active_adapters() if transformers_private.has_own_adapters(module) else known
        if len(active) == 1:  # transformers saves it in the folder itself, whatever its name
            return {active[0]: ""}
    if selected is not None and (isinstance(selected, str) or not selected or not set(selected) <= set(known)):
        raise UsageError(f"selected_adapters must be a list of some of {known}, not {selected!r}.")
    return {name: "" if name == "default" else name for name in selected or known}


def _adapter(module: Any, name: str, subfolder: str, leaves: _Leaves, dtype: torch.dtype | None) -> Contents:
    """What peft would save for the adapter `name`."""
    from peft import get_peft_model_state_dict

    config = copy.deepcopy(module.peft_config[name])
    is_resized = _is_vocabulary_resized(module)
    if is_resized is not None:  # or peft would ask the hub for the base model's config
        module.peft_config[name] = copy.copy(config)
        module.peft_config[name].base_model_name_or_path = None
    state = get_peft_model_state_dict(module, _tensors_of(module), name, save_embedding_layers=is_resized or "auto")
    if transformers_private.has_own_adapters(module):
        state = {f"base_model.model.{key}": tensor for key, tensor in state.items()}
    configs = _files_written_by(functools.partial(_write_adapter_config, module, config))
    return Contents(subfolder, ADAPTER_FILE, _entries(state, dtype), leaves.sources(state), configs)


def _is_vocabulary_resized(module: Any) -> bool | None:
    """Whether the vocabulary's size differs from the base model's. None if its config is not on this machine."""
    from transformers import PreTrainedConfig

    config = getattr(module, "config", None)
    if not isinstance(config, PreTrainedConfig) or not config.name_or_path:
        return None
    try:
        stored, _ = PreTrainedConfig.get_config_dict(config.name_or_path, local_files_only=True)
    except OSError:
        return None
    if not stored:
        return None
    sizes = [getattr(each.get_text_config(), "vocab_size", None) for each in (config.from_dict(stored), config)]
    return sizes[0] != sizes[1]


def _write_adapter_config(module: Any, config: Any, folder: Path) -> None:
    base = module.get_base_model() if is_peft_model(module) else module
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    # Without a task, this is how peft's auto classes find the base model's class.
    base_class = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    needs_class = config.task_type is None and is_peft_model(module)
    config.save_pretrained(folder, auto_mapping_dict=base_class if needs_class else None)
