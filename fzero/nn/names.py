"""The names of a module's tensors in `params`, which are those of its `state_dict`."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from fzero import torch_private
from fzero.checkpoint.renames import record_rename


class NamedTensors(NamedTuple):
    """Each of a module's tensors, once."""

    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]  # the persistent ones
    constants: dict[str, Tensor]  # the other buffers, such as rotary tables
    renamed: dict[str, str]  # from each attribute path that is not its tensor's name, to that name

    def all(self) -> dict[str, Tensor]:
        return self.parameters | self.buffers | self.constants


def named_tensors(module: nn.Module) -> NamedTensors:
    """A module's tensors, by the names that its `load_state_dict` takes.

    These differ from the attribute paths of `named_parameters` under a state-dict hook, which torch's wrappers for
    activation checkpointing and offload have.
    """
    state = module.state_dict(keep_vars=True)
    parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    names = _state_dict_names(parameters | buffers, state)
    renamed = {path: name for path, name in names.items() if name != path}
    for path, name in renamed.items():
        record_rename(path, name)
    saved = {id(value) for value in state.values()}
    persistent = [path for path, buffer in buffers.items() if id(buffer) in saved or names[path] in state]
    return NamedTensors(
        parameters={names[path]: parameter for path, parameter in parameters.items()},
        buffers={names[path]: buffers[path] for path in persistent},
        constants={names[path]: buffers[path] for path in buffers if path not in persistent},
        renamed=renamed,
    )


def _state_dict_names(tensors: Mapping[str, Tensor], state: Mapping[str, object]) -> dict[str, str]:
    """From each tensor's attribute path to its key in `state`. If two would share a key, all keep their paths."""
    first_keys: dict[int, str] = {}
    for key, value in state.items():
        first_keys.setdefault(id(value), key)
    names = {}
    for path, tensor in tensors.items():
        if state.get(path) is tensor:
            names[path] = path
        else:  # a hook may also leave a tensor out, or put a copy in its place
            names[path] = first_keys.get(id(tensor), torch_private.without_activation_wrappers(path))
    return names if len(set(names.values())) == len(names) else {path: path for path in tensors}
