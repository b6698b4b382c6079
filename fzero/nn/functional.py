"""Any nn.Module as a pure function of its parameters."""

import copy
import functools
import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero import tree as trees
from fzero.comm.placement import shard_at
from fzero.errors import UsageError, refuse, require_int
from fzero.nn import quirks
from fzero.nn.buffers import write_through
from fzero.nn.casting import compute_kept_modules_in_float32, has_float32, precision_marks, restore_float32
from fzero.nn.meta_init.constructors import check_constructors
from fzero.nn.meta_init.initialise import initialise_sharded
from fzero.nn.names import NamedTensors, named_tensors
from fzero.nn.original import FIX_AFTER_SURGERY, Original, copy_on_this_worker
from fzero.nn.quantised.layers import hand_back, shardable
from fzero.nn.skeleton import Skeleton
from fzero.nn.wrap_policy import find_layers, find_units, gathering, mark_layers
from fzero.runtime.mesh import Mesh, grid_of, run
from fzero.runtime.rank import on_a_rank, running_rank
from fzero.sharding.layout import layout_of
from fzero.sharding.sharded import Mark, Sharded, mark_of, private_copy, set_precision_mark
from fzero.sharding.specs import partition, specs_for
from fzero.training.module_state.watch import BoundModules
from fzero.training.offload import Offload, offload_from
from fzero.training.params.placing import refuse_hooks
from fzero.training.precision import in_mixed_precision
from fzero.training.remat.policy import is_recomputing_layers
from fzero.tree import Tree

_numbers = itertools.count()  # one for each `Apply`, by which a rank recognises it in a later call
_originals: "weakref.WeakKeyDictionary[Apply, Original]" = weakref.WeakKeyDictionary()  # not pickled with an `Apply`


def functional(
    module: nn.Module,
    mesh: Mesh | None = None,
    *,
    specs: Tree = None,
    seed: int = 0,
    offload: str | Offload | None = None,
) -> tuple[dict[str, Any], "Apply"]:
    """Split `module` into `params` and `apply`, so that `apply(params, *args)` is `module(*args)`.

    `params` has the module's own parameters and persistent buffers, by their names in `state_dict`; a tied weight
    appears once. With a `mesh`, they are sharded copies, placed by `specs` or else by `partition`. `apply` holds no
    weights, and stays in the module's present mode. Hooks and attributes that you set on the module later take effect.

    With a `mesh`, whatever is on the meta device is born sharded, from each module's `reset_parameters` or from
    transformers' initialisers. One that `__init__` sets otherwise is refused. The values depend on `seed`, and not on
    the mesh. Given the trainer's `offload`, each weight goes there as it is made, so the model need never fit in
    memory.

    A 4-bit layer of bitsandbytes has two frozen leaves of bytes: its codes and its scales. Other quantisation methods
    are refused.

    >>> params, apply = fz.functional(torch.nn.Linear(2, 1))
    >>> apply({"weight": torch.ones(1, 2), "bias": torch.zeros(1)}, torch.tensor([3.0, 4.0]))
    tensor([7.])
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"fz.functional takes an nn.Module, not {type(module).__name__}. A pytree needs no wrapping.")
    require_int("seed", seed)
    location = offload_from(offload).params
    params, apply = split(module)
    if mesh is None:
        if specs is not None or offload is not None:
            raise UsageError("specs need a mesh, as does offload: use fz.functional(module, mesh, ...).")
        return params, apply
    specs = partition(params, mesh) if specs is None else specs
    flat = trees.flatten(params)
    constants = apply._constants
    layouts = {
        flat.names[p]: layout_of(flat.leaves[p].shape, spec, grid_of(mesh))
        for p, spec in specs_for(flat, specs, grid_of(mesh), "specs").items()
    }
    targets = {name: (layouts[name], mark_of(leaf)) for name, leaf in params.items() if leaf.is_meta}
    meta_constants = [name for name, constant in constants.items() if constant.is_meta]
    if targets or meta_constants:
        outlines = {
            name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in (params | constants).items()
        }
        ties = check_constructors(module, apply._skeleton)
        initialise = functools.partial(initialise_sharded, ties=ties, seed=seed, location=location)
        arguments = apply._skeleton, outlines, targets, meta_constants
        new_params, new_constants = run(mesh, "fz.functional", initialise, *arguments)
        params |= new_params
        constants |= new_constants
    return shard_at(params, specs, mesh, location), apply


def split(module: nn.Module) -> tuple[dict[str, Any], "Apply"]:
    """`functional` without a mesh: the module's own tensors by name, and its `Apply`."""
    refuse(
        "The module has TorchScript parts, whose weights cannot be replaced",
        [name or "(root)" for name, part in module.named_modules() if isinstance(part, torch.jit.ScriptModule)],
        "Use the modules that they were scripted from.",
    )
    given, module = module, shardable(module)
    params: dict[str, Any] = dict(module.named_parameters())
    refuse(
        "The module has lazy parameters, whose shapes are not known yet",
        [name for name, value in params.items() if nn.parameter.is_lazy(value)],
        "Run it once on an example input first.",
    )
    refuse_hooks(params)
    tensors = named_tensors(module)
    marks = precision_marks(module)
    for weight in params.values():
        set_precision_mark(weight, marks.get(id(weight), Mark.NONE))
    buffers = {name: nn.Buffer(buffer.detach()) for name, buffer in tensors.buffers.items()}
    return tensors.parameters | buffers, Apply(module, tensors, Original.of_new_apply(given))


class Apply:
    """A module's `forward` as a function of its parameters. Made by `functional`."""

    def __init__(self, module: nn.Module, tensors: NamedTensors, original: Original) -> None:
        self._names = [*tensors.parameters, *tensors.buffers]
        self._parameters = list(tensors.parameters)
        self._renamed = tensors.renamed
        self._constants: dict[str, Tensor] = {}
        self._mode: bool | None = None
        self._number = next(_numbers)
        self._address: int | None = None  # in a pickled copy, the module's id in the process that pickled it
        marks = {name: mark_of(weight) for name, weight in tensors.parameters.items()}
        self._packed = [name for name, mark in marks.items() if Mark.PACKED in mark]
        self._kept = {
            name: mark
            for name, mark in marks.items()
            if Mark.NO_FP16 in mark and Mark.PACKED not in mark and tensors.parameters[name].dtype == torch.float32
        }
        self._read(module, tensors, original)

    def _read(self, module: nn.Module, tensors: NamedTensors, original: Original) -> None:
        """Take from the module all but its weights."""
        _originals[self] = original
        self._fixed = original.kept
        self._skeleton = Skeleton(module, tensors.all(), original.kept)
        self._units = find_units(module)
        self._layers = find_layers(module, self._units)
        self._with_quirks = [index for index, each in enumerate(module.modules()) if quirks.needs_settling(each)]
        constants = {name: constant.detach().clone() for name, constant in tensors.constants.items()}
        for name in constants.keys() & self._constants.keys():  # the module may have been emptied or cast since
            if constants[name].is_meta or constants[name].dtype != self._constants[name].dtype:
                constants[name] = self._constants[name]
        self._constants = constants
        names = {id(buffer): name for name, buffer in tensors.buffers.items()}
        self._buffers: dict[int, dict[str, str]] = {}  # by module and attribute, the name in params
        for index, each in enumerate(module.modules()):
            for attribute, buffer in each.named_buffers(recurse=False, remove_duplicate=False):
                if id(buffer) in names:
                    self._buffers.setdefault(index, {})[attribute] = names[id(buffer)]

    def _follow_original(self) -> None:
        """Take in the hooks and attributes that were changed on the module since it was last read."""
        original = _originals.get(self) or copy_on_this_worker(self._address)
        given = None if original is None else original.changed_module()
        if original is None or given is None:
            return
        with torch_private.plain_operations():
            module = shardable(given)
            tensors = named_tensors(module)
            refuse(
                "The module has gained or lost these weights since fz.functional, so params no longer fit it",
                sorted({*tensors.parameters, *tensors.buffers}.symmetric_difference(self._names)),
                FIX_AFTER_SURGERY,
            )
            self._read(module, tensors, Original(given, self._fixed))

    def __getstate__(self) -> dict[str, Any]:
        """Take in the module's latest changes before pickling, since a copy in another process cannot see it."""
        self._follow_original()
        return vars(self) | ({"_address": _originals[self].address} if self in _originals else {})

    def __call__(self, params: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        """`module(*args, **kwargs)` with these parameters. Like the module, it updates buffers in place."""
        return self._fill(params)[0](*args, **kwargs)

    def bind(self, params: Mapping[str, Tensor]) -> nn.Module:
        """A copy of the module that holds these parameters, for other methods such as `generate`."""
        module = self._fill(params)[0]
        if self._packed and not on_a_rank() and not torch_private.in_transform():
            hand_back(module)
        return module

    def train(self, mode: bool = True) -> "Apply":
        """A copy of this function in training mode."""
        twin = copy.copy(self)
        twin._mode = mode
        if self in _originals:
            _originals[twin] = _originals[self]
        return twin

    def eval(self) -> "Apply":
        """A copy of this function in evaluation mode."""
        return self.train(False)

    @torch_private.uncompiled  # a program may compile its whole loss
    def _fill(self, params: Mapping[str, Tensor]) -> list[nn.Module]:
        """A fresh copy of the module that holds `params`, as a list of its modules with the root first."""
        self._follow_original()
        if self._renamed and isinstance(params, Mapping):  # a checkpoint may hold the attribute paths
            params = {self._renamed.get(name, name): leaf for name, leaf in params.items()}
        self._require_fit(params)
        device = running_rank("apply").device if on_a_rank() else next((x.device for x in params.values()), None)
        with torch_private.plain_operations():
            constants = {name: x if x.is_meta else x.to(device) for name, x in self._constants.items()}
            if on_a_rank():  # so that they are moved to the device only once
                self._constants = constants
            constants = {name: _copy_for_one_call(constant) for name, constant in constants.items()}
        mixed_precision = in_mixed_precision()
        restored = restore_float32(params, self._kept) if mixed_precision else {}
        tensors = {**constants, **params, **restored}
        modules = self._skeleton.fill(tensors)
        write_through(modules, self._buffers, params)
        for index in self._with_quirks:
            quirks.settle(modules[index], mixed_precision)
        if self._mode is not None:
            modules[0].train(self._mode)
        if mixed_precision and has_float32(tensors[name] for name in self._parameters):
            compute_kept_modules_in_float32(modules[0], {id(params[name]) for name in self._packed})
        if on_a_rank():
            for index, slots in self._units.items():
                vars(modules[index])["forward"] = gathering(modules[index], modules, slots)
            if is_recomputing_layers():
                mark_layers(modules, self._layers)
            rank = running_rank("apply")
            rank.after_use.callback(_release_weights, list(map(weakref.ref, modules)))
            if (observer := rank.call_state(BoundModules).observer) is not None:
                observer.bound((self._number, self._mode), self._skeleton.paths, modules)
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


def _release_weights(modules: list[weakref.ref[nn.Module]]) -> None:
    """Make these modules drop their weights. They sit in reference cycles, so would wait for the garbage collector."""
    for reference in modules:
        if (module := reference()) is not None:
            vars(module).clear()
    for reference in modules:  # those that the program has kept
        if (module := reference()) is not None:
            nn.Module.__init__(module)
            vars(module)["forward"] = _refuse_late_call


def _refuse_late_call(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError("This module was kept from an earlier step, and its weights went with that step. Bind it again.")


def _copy_for_one_call(constant: Tensor) -> Tensor:
    """A copy of a non-persistent buffer for one call, so that what the call does to it does not reach the next."""
    return private_copy(constant) if constant.layout == torch.strided else constant
