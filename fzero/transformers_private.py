"""Every private transformers API that fzero uses. One that has moved raises, since a default would change results.

Each has a test in tests/test_transformers_private.py.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fzero.errors import UsageError

_MODELS = "transformers.modeling_utils"
HAS_RECORDING_HOOKS = "_output_capturing_hooks_installed"  # a model sets it when first asked for its router's logits


def _required(owner: Any, name: str) -> Any:
    """An attribute of an object, or of the module that has this name."""
    try:
        return getattr(importlib.import_module(owner) if isinstance(owner, str) else owner, name)
    except (AttributeError, ModuleNotFoundError) as error:
        raise _moved(name) from error


def _conversions_of(model: Any) -> Any:
    """The weight conversions with which the model was loaded, or None if it was built and not loaded."""
    _require_set_in("transformers.core_model_loading", "_weight_conversions")
    return getattr(model, "_weight_conversions", None)


@functools.cache
def _require_set_in(module: str, name: str) -> None:
    """Raise unless the source of `module` assigns the attribute `name`, which only some objects have."""
    if f".{name} = " not in inspect.getsource(importlib.import_module(module)):
        raise _moved(name)


def _moved(name: str) -> UsageError:
    version = sys.modules["transformers"].__version__
    return UsageError(f"fzero needs {name}, which transformers {version} lacks. Upgrade fzero, or install 5.27.")


def is_model(module: nn.Module) -> bool:
    """Whether `module` is a `PreTrainedModel`. It does not import transformers."""
    library = sys.modules.get(_MODELS)
    return library is not None and isinstance(module, library.PreTrainedModel)


def register_outputs(model: Any) -> None:
    """Register a copy's recordable outputs, as `__init__` does. Otherwise it silently leaves a router's loss out."""
    registry = _required(_MODELS, "_CAN_RECORD_REGISTRY")
    registry[str(type(model)) if type(registry) is dict else model] = _required(model, "_can_record_outputs")


def initialise(model: Any) -> None:
    """Run the model's initialisers, also on the modules that it takes for initialised."""
    _require_set_in(_MODELS, "_is_hf_initialized")
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()


def initialiser_of(model: Any) -> Any:
    """The method with which the model's class initialises one module's weights."""
    return _required(type(model), "_init_weights")


def modules_kept_in_fp32(model: Any) -> tuple[Iterable[str], Iterable[str]]:
    """Patterns of the modules that stay in float32: under fp16, and under both 16-bit dtypes.

    diffusers has the first kind too.
    """
    names = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
    if is_model(model):
        loose, strict = (_required(model, name) for name in names)
    else:  # not `getattr`: a wrapper, such as peft's, would answer for the model inside it, whose names are shorter
        loose, strict = (vars(model).get(name, getattr(type(model), name, None)) for name in names)
    return loose or (), strict or ()


@contextlib.contextmanager
def recording_weight_files() -> Iterator[list[list[str]]]:
    """Gives a list that gains, for each `from_pretrained` in the block, the files that transformers chose.

    It does not report them, and to choose again could give other files, such as those of a newer revision.
    """
    resolve, chosen = _required(_MODELS, "_get_resolved_checkpoint_files"), []

    def recording(*args: Any, **kwargs: Any) -> Any:
        files, metadata = resolve(*args, **kwargs)
        chosen.append(files)  # this very list, since the caller may add a model's extra files to it
        return files, metadata

    with _replacing(sys.modules[_MODELS], "_get_resolved_checkpoint_files", recording):
        yield chosen


@contextlib.contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = _required(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def quantising_on_meta(check: Callable[[Any], None]) -> Iterator[None]:
    """Let `from_pretrained` in the block put a stored 4-bit model on the meta device, where it cannot read the scales.

    `check` sees each quantisation config, stored or given, before transformers asks for that method's packages.
    """
    choose = _required(_MODELS, "get_hf_quantizer")

    def outline(self: Any, tensors: dict[str, Any], *, model: Any, full_layer_name: str, **_: Any) -> dict[str, Any]:
        if len(tensors) == 1:  # a weight with no scales
            return tensors
        return {"weight": torch.empty(model.get_parameter(full_layer_name).shape, device="meta")}

    def checking(config: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        stored = [getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
        if configs := [each for each in (*stored, given) if each is not None]:
            for each in configs:
                check(each)
            reader = _required("transformers.integrations.bitsandbytes", "Bnb4bitDeserialize")
            stack.enter_context(_replacing(reader, "convert", outline))
            stack.enter_context(_leaving_files_unread())
        return choose(config, given, *args, **kwargs)

    with contextlib.ExitStack() as stack, _replacing(sys.modules[_MODELS], "get_hf_quantizer", checking):
        yield


@contextlib.contextmanager
def _leaving_files_unread() -> Iterator[None]:
    """Make meta tensors from a file's header. Slicing each of a 4-bit model's many tensors maps the pages around it."""
    loading = importlib.import_module("transformers.core_model_loading")
    read, dtypes = _required(loading, "_materialize_copy"), _required(_MODELS, "str_to_torch_dtype")

    def outline(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        if str(device) != "meta" or not hasattr(stored, "get_dtype") or stored.get_dtype() not in dtypes:
            return read(stored, device, dtype)
        return torch.empty(stored.get_shape(), dtype=dtype or dtypes[stored.get_dtype()], device="meta")

    with _replacing(loading, "_materialize_copy", outline):
        yield


def forget_quantiser_conversions(model: Any) -> None:
    """Drop the conversion with which a quantised model was read. It matches every weight, and changes none."""
    if conversions := _conversions_of(model):
        model._weight_conversions = [
            each
            for each in conversions
            if not any(hasattr(op, "hf_quantizer") for op in getattr(each, "operations", ()))
        ]


def has_own_adapters(model: Any) -> bool:
    """Whether adapters came through the model's own `add_adapter` or `load_adapter`, and not through a `PeftModel`."""
    return is_model(model) and bool(_required(model, "_hf_peft_config_loaded"))


def keys_ignored_on_save(model: Any) -> set[str]:
    return set(_required(model, "_keys_to_ignore_on_save") or ())


def keys_that_may_be_missing(model: Any) -> set[str]:
    """The keys that transformers initialises without reporting them as missing, such as sinusoidal positions."""
    patterns = _required(model, "_keys_to_ignore_on_load_missing") or ()
    return {key for key in model.state_dict() if any(re.search(pattern, key) for pattern in patterns)}


def keys_kept_in_fp32(model: Any, keys: Iterable[str], dtype: torch.dtype) -> set[str]:
    """Those of `keys` that transformers leaves in float32 when it loads the model in `dtype`."""
    from transformers.core_model_loading import build_glob_alternation

    globs = list(_required(model, "_get_dtype_plan")(dtype))
    return set(filter(build_glob_alternation(globs)[0].search, keys)) if globs else set()


def save_remote_code(model: Any, folder: Path, config: Any) -> None:
    """Copy the source of a model that is not part of transformers, and name its classes in `config`."""
    from transformers.dynamic_module_utils import custom_object_save

    if model.is_remote_code():
        custom_object_save(model, folder, config=config)


class Conversion(NamedTuple):
    """How transformers builds weights from stored tensors, as when it stacks the experts of a layer."""

    converter: Any
    first_key: str
    patterns: dict[str, str]  # by each stored key that it takes, the pattern that this matched

    def run(self, model: Any, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Build the weights from the `stored` tensors, and return them by key."""
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.first_key, key, pattern, stored[key])
        outputs = converter.convert(self.first_key, model=model, config=model.config)
        return {key: output[0] if isinstance(output, list) else output for key, output in outputs.items()}


def match_stored_keys(model: Any, stored_keys: Iterable[str]) -> tuple[dict[str, str], list[Conversion]]:
    """For a loaded model: the stored key of each weight that is stored as it is, and the conversions."""
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    state, prefix = model.state_dict(), model.base_model_prefix
    transforms = _conversions_of(model) or []
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    direct: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for stored_key in sorted(stored_keys, key=dot_natural_key):
        key, pattern = rename_source_key(stored_key, renamings, converters, prefix, state)
        if key not in state and stored_key in state:
            key, pattern = stored_key, None
        if key not in state:
            continue
        if pattern is None:
            direct.setdefault(key, stored_key)
        else:
            converter = next(each for each in converters if pattern in each.source_patterns)
            conversions.setdefault(key, Conversion(converter, key, {})).patterns[stored_key] = pattern
    return direct, list(conversions.values())


def in_hub_format(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state` with the keys and shapes that the hub has. A tensor that is only renamed is the same object."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(state))


def converted_together(model: Any, keys: Iterable[str]) -> list[list[str]]:
    """The groups of `keys` that `in_hub_format` must be given together."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, apply_converters

    transforms = _conversions_of(model)
    if transforms is None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
    converters = [each.reverse_transform() for each in reversed(transforms) if isinstance(each, WeightConverter)]
    groups: dict[str, list[str]] = {}
    for key in keys:
        first_key, pattern = apply_converters(key, converters)
        if pattern is not None:
            groups.setdefault(first_key, []).append(key)
    return list(groups.values())
