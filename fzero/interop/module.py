"""Any nn.Module as a pure function of its parameters."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.errors import UsageError, refuse, require_int
from fzero.interop import quirks
from fzero.interop.buffers import WriteThrough
from fzero.interop.skeleton import Skeleton
from fzero.interop.units import find_units, gathering
from fzero.ranks.mesh import Mesh
from fzero.ranks.rank import on_a_rank, running_rank
from fzero.spmd.placement import shard
from fzero.spmd.sharded import Sharded, private_copy
from fzero.spmd.specs import partition
from fzero.training.placing import refuse_hooks
from fzero.tree import Tree


def functional(
    module: nn.Module, mesh: Mesh | None = None, *, specs: Tree = None, seed: int = 0
) -> tuple[dict[str, Any], "Apply"]:
    """Split `module` into `params` and `apply`, so that `apply(params, *args)` is `module(*args)`.

    `params` maps dotted names to the module's own parameters and persistent buffers; a tied weight appears
    once. With a `mesh`, they are sharded copies, placed by `specs` or else by `partition`. `apply` holds no
    weights, and is in the module's present mode. `seed` is reserved for modules on the meta device.

    >>> params, apply = fz.functional(torch.nn.Linear(2, 1))
    >>> apply({"weight": torch.ones(1, 2), "bias": torch.zeros(1)}, torch.tensor([3.0, 4.0]))
    tensor([7.])
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"fz.functional takes an nn.Module, not {type(module).__name__}. A pytree needs no wrapping.")
    require_int("seed", seed)
    refuse(
        "The module has TorchScript parts, whose weights cannot be replaced",
        [name or "(root)" for name, part in module.named_modules() if isinstance(part, torch.jit.ScriptModule)],
        "Use the modules that they were scripted from.",
    )
    params: dict[str, Any] = dict(module.named_parameters())
    refuse(
        "The module has lazy parameters, whose shapes are not known yet",
        [name for name, value in params.items() if nn.parameter.is_lazy(value)],
        "Run it once on an example input first.",
    )
    refuse_hooks(params)
    saved = {id(value) for value in module.state_dict(keep_vars=True).values()}
    buffers = {name: buffer for name, buffer in module.named_buffers() if id(buffer) in saved}
    constants = {name: buffer for name, buffer in module.named_buffers() if name not in buffers}
    apply = Apply(module, params, buffers, constants)
    params |= {name: nn.Buffer(buffer.detach()) for name, buffer in buffers.items()}
    if mesh is None:
        if specs is not None:
            raise UsageError("specs need a mesh: use fz.functional(module, mesh, specs=...).")
        return params, apply
    refuse(
        "The module has tensors on the meta device, which this version of fzero cannot initialise",
        [name for name, value in (params | constants).items() if value.is_meta],
        "Build the module on the CPU.",
    )
    return shard(params, partition(params, mesh) if specs is None else specs, mesh), apply


class Apply:
    """A module's `forward` as a function of its parameters. Made by `functional`."""

    def __init__(
        self, module: nn.Module, params: dict[str, Tensor], buffers: dict[str, Tensor], constants: dict[str, Tensor]
    ) -> None:
        """`constants` are the buffers that are not persistent, such as rotary tables."""
        self._names = [*params, *buffers]
        self._skeleton = Skeleton(module, params | buffers | constants)
        self._units = find_units(module)
        self._constants = {name: constant.detach().clone() for name, constant in constants.items()}
        self._mode: bool | None = None
        names = {id(buffer): name for name, buffer in buffers.items()}
        self._buffers: dict[int, dict[str, str]] = {}  # by module and attribute, the name in params
        for index, each in enumerate(module.modules()):
            for attribute, buffer in each.named_buffers(recurse=False, remove_duplicate=False):
                if id(buffer) in names:
                    self._buffers.setdefault(index, {})[attribute] = names[id(buffer)]

    def __call__(self, params: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        """`module(*args, **kwargs)` with these parameters. Like the module, it updates buffers in place."""
        return self._fill(params)[0](*args, **kwargs)

    def bind(self, params: Mapping[str, Tensor]) -> nn.Module:
        """A copy of the module that holds these parameters, for other methods such as `generate`."""
        return self._fill(params)[0]

    def train(self, mode: bool = True) -> "Apply":
        """A twin in training mode."""
        twin = copy.copy(self)
        twin._mode = mode
        return twin

    def eval(self) -> "Apply":
        """A twin in evaluation mode."""
        return self.train(False)

    def _fill(self, params: Mapping[str, Tensor]) -> list[nn.Module]:
        self._require_fit(params)
        device = running_rank("apply").device if on_a_rank() else next((x.device for x in params.values()), None)
        with torch_private.plain_operations():
            for name, constant in self._constants.items():
                if device is not None and constant.device != device and not constant.is_meta:
                    self._constants[name] = constant.to(device)
            constants = {name: _scratch(constant) for name, constant in self._constants.items()}
        modules = self._skeleton.fill({**constants, **params})
        for index, names in self._buffers.items():
            WriteThrough({attribute: params[name] for attribute, name in names.items()}).install(modules[index])
        for module in modules:
            quirks.settle(module)
        if self._mode is not None:
            modules[0].train(self._mode)
        if on_a_rank():
            for index, slots in self._units.items():
                vars(modules[index])["forward"] = gathering(modules[index].forward, modules, slots)
        return modules

    def _require_fit(self, params: Mapping[str, Tensor]) -> None:
        if not isinstance(params, Mapping):
            raise UsageError(f"apply takes the params first, as apply(params, x), not a {type(params).__name__}.")
        if any(isinstance(leaf, Sharded) for leaf in params.values()):
            raise UsageError("apply got sharded params. Call it in a loss_fn or under fz.evaluate, or fz.unshard them.")
        known = set(self._names)
        problems = [f"{name}: missing" for name in self._names if name not in params]
        problems += [f"{name}: unexpected" for name in params if name not in known]
        refuse("params do not match the module", problems, "Use the names that fz.functional gave.")


def _scratch(constant: Tensor) -> Tensor:
    """What one call does to a non-persistent buffer must not reach the next."""
    return private_copy(constant) if constant.layout == torch.strided else constant
