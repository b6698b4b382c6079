"""Taking the wrappers off a module, so that its names are those that transformers and peft give it."""

import copy
import sys
from typing import Any

import torch
from torch import nn

from fzero import torch_private, transformers_private
from fzero.nn.names import named_tensors


def is_peft_model(module: nn.Module) -> bool:
    library = sys.modules.get("peft")
    return library is not None and isinstance(module, library.PeftModel)


def unwrapped(module: nn.Module) -> Any:
    """The model of transformers or peft that holds all of `module`'s weights, or else `module`, without wrappers.

    It changes `module`, which must be a copy from `apply.bind`.
    """
    module = _without_torch_wrappers(module)
    weights = _weight_ids(module)
    for model in module.modules():
        if (is_peft_model(model) or transformers_private.is_model(model)) and _weight_ids(model) == weights:
            _remove_own_wrappers(model.get_base_model() if is_peft_model(model) else model)  # type: ignore[operator]
            return model
    return module


def _weight_ids(module: nn.Module) -> set[int]:
    tensors = named_tensors(module)
    return set(map(id, (tensors.parameters | tensors.buffers).values()))


def _without_torch_wrappers(module: nn.Module) -> nn.Module:
    while (inner := torch_private.wrapped_module(module)) is not None:
        module = inner
    for name, child in list(module.named_children()):
        if (bare := _without_torch_wrappers(child)) is not child:
            setattr(module, name, bare)
    return module


def _remove_own_wrappers(model: Any) -> None:
    """Where a user's module holds nothing but the layer that the architecture has in that place, put the layer back."""
    if not transformers_private.is_model(model):
        return
    libraries = ("torch.", "transformers.", "peft.")
    suspects = [
        path
        for path, module in model.named_modules()
        if path and _only_child(module) is not None and not type(module).__module__.startswith(libraries)
    ]
    if not suspects:
        return
    try:
        with torch.device("meta"):
            architecture = dict(type(model)(copy.deepcopy(model.config)).named_modules())
    except TypeError:  # the class needs more than a config, so its layers are for its author to know
        return
    for path, original in architecture.items():  # parents come first
        owner, _, attribute = path.rpartition(".")
        try:
            layer = model.get_submodule(path)
        except AttributeError:
            continue
        inner = layer
        while inner is not None and not isinstance(inner, type(original)):
            inner = _only_child(inner)
        if inner is not None and inner is not layer:
            setattr(model.get_submodule(owner), attribute, inner)


def _only_child(module: nn.Module) -> nn.Module | None:
    """The child of a module that has exactly one, and no parameters of its own. Otherwise None."""
    children = list(module.children())
    return children[0] if len(children) == 1 and not list(module.parameters(recurse=False)) else None
