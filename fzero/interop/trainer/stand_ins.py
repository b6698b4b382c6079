"""Sharding a module's weights, while the program goes on holding the module.

Each weight stays the same object, so optimizers and ties still refer to it, but becomes a stand-in for its sharded
leaf. Reading one gathers the leaf, and writing to one shards the result. So the module is never out of date.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fzero import rules, torch_private
from fzero import tree as trees
from fzero.comm.placement import full_tensors_of, shard_at
from fzero.errors import UsageError
from fzero.nn.functional import split
from fzero.nn.names import named_tensors
from fzero.runtime.mesh import Mesh, own_rank, run
from fzero.runtime.rank import Rank, on_a_rank
from fzero.sharding.offload import Location
from fzero.sharding.sharded import (
    Mark,
    Sharded,
    from_shard,
    is_packed,
    layout_of_leaf,
    location_of,
    mark_of,
    marked,
    private_copy,
    require_usable,
    stored,
)
from fzero.sharding.specs import partition
from fzero.training.params.placeholder import Placeholder, Source

QUANTISED = (
    "fz.with_zero cannot take a quantised model, as from quantization_config. "
    "Load it in 16 or 32 bits: stage 3 divides it among the ranks."
)
_COPIES_IN_A_GATHER = 4  # of a 16-bit weight: its float32 master, the cast of that, and the result
_ON_ALL_RANKS = (
    "The model's weights are sharded, so every process must read or write them, and not only the main one. "
    "After trainer.unshard_model() they are ordinary tensors."
)


class LeafSource(Source):
    """The sharded leaf behind one stand-in."""

    writable = True

    def __init__(self, name: str, leaf: Sharded, owner: Tensor) -> None:
        self.leaf, self.owner = leaf, id(owner)
        self._name, self._outline = name, rules.outline(owner, trains=False)
        self.edited: Tensor | None = None  # the full tensor, during an operation that writes to it

    def full(self) -> Tensor:
        """A full copy on the rank's device, in the module's dtype."""
        if on_a_rank():
            raise UsageError(
                f"{self._name} belongs to the model that was given to the trainer, whose weights are sharded. "
                "In a loss, use the method's own `model` argument, or self.model."
            )
        with torch_private.plain_operations():
            return run(self.leaf.mesh, "A read of the model", _gather, self._name, self.leaf).to(self._outline.dtype)

    def store(self, full: Tensor) -> None:
        old = self.leaf
        with torch_private.plain_operations():
            self.leaf = shard_at(marked(full.to(old.dtype), mark_of(old)), old.spec, old.mesh, location_of(old))

    def fetch(self, positions: Collection[int]) -> dict[int, Tensor]:
        return {0: self.full() if self.edited is None else self.edited}

    def outline(self, position: int) -> Tensor:
        return self._outline

    def name(self, position: int) -> str:
        return self._name


def _gather(rank: Rank, name: str, leaf: Sharded) -> Tensor:
    require_usable(rank, trees.flatten({name: leaf}), "The model")
    rank.checker.barrier(f"a read of {name}", hint=_ON_ALL_RANKS)
    ((_, full),) = full_tensors_of(rank, {0: leaf})
    return private_copy(full)


class StandIn(Placeholder):
    """A weight of the program's module, or a view of one."""

    source: LeafSource

    @classmethod
    def of(cls, name: str, leaf: Sharded, like: Tensor) -> Tensor:
        source, rank = LeafSource(name, leaf, like), own_rank(leaf.mesh)
        assert rank is not None
        return cls(source, 0, source.outline(0), rank.device)

    @classmethod
    @torch_private.uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = trees.flatten(torch_private.written_arguments(func, args, kwargs or {})).leaves
        sources = list(dict.fromkeys(x.source for x in written if isinstance(x, StandIn)))
        try:
            for source in sources:
                source.edited = source.full()
            result = super().__torch_dispatch__(func, types, args, kwargs)
            for source in sources:
                source.store(source.fetch([0])[0])
            return result
        finally:
            for source in sources:
                source.edited = None

    def _replace_data(self, value: Tensor) -> None:
        """Take other values. With another shape, dtype or device, as a larger vocabulary has, become a plain tensor."""
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            _put_in(self, value.detach().clone())
        elif not (isinstance(value, StandIn) and value.source is self.source and value.stride() == self.stride()):
            self.detach().copy_(value.detach())

    def __deepcopy__(self, memo: Any) -> Tensor:
        full = self.detach().clone()
        return nn.Parameter(full, self.requires_grad) if isinstance(self, nn.Parameter) else full

    def _no_memory(self, purpose: str) -> UsageError:
        return UsageError(
            f"{self.source.name(0)} is sharded, so it has no memory {purpose}. To save the model, call "
            "trainer.save_model(folder) on every process. For ordinary tensors, call trainer.unshard_model() likewise."
        )


def _put_in(tensor: Tensor, value: Tensor) -> None:
    """Make `tensor` hold `value`, which is used up. It keeps its identity, its attributes and its `requires_grad`."""
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    kind = type(value)
    torch_private.become(tensor, value)
    if type(tensor) is not kind:
        raise UsageError("A weight of the model is still in use by autograd. Delete the results of earlier calls.")
    for name in ("source", "position"):
        vars(tensor).pop(name, None)
    vars(tensor).update(vars(value))


def _weights_of(module: nn.Module) -> dict[str, Tensor]:
    tensors = named_tensors(module)
    return tensors.parameters | tensors.buffers


def has_stand_ins(module: nn.Module) -> bool:
    return any(isinstance(weight, StandIn) for weight in module.parameters())


def stand_in_for(module: nn.Module, leaves: Mapping[str, Sharded]) -> None:
    """Turn the module's weights that `leaves` names into stand-ins for those leaves."""
    weights = _weights_of(module)
    for name, leaf in leaves.items():
        _put_in(weights[name], StandIn.of(name, leaf, weights[name]))


def unshard_module(module: nn.Module) -> None:
    """Turn each stand-in into a full tensor, and free its shards. If the GPU lacks room, the module goes to the CPU."""
    stand_ins = [weight for weight in _weights_of(module).values() if isinstance(weight, StandIn)]
    if not stand_ins:
        return
    device, sizes = stand_ins[0].device, [weight.nbytes for weight in stand_ins]
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if sum(sizes) + _COPIES_IN_A_GATHER * max(sizes) > torch.cuda.mem_get_info(device)[0]:
            device = torch.device("cpu")
    for weight in stand_ins:
        _put_in(weight, weight.detach().to(device, copy=True))
    module.to(device)


def require_unquantised(module: nn.Module) -> None:
    if getattr(module, "hf_quantizer", None) is not None or any(map(is_packed, module.parameters())):
        raise UsageError(QUANTISED)


class ShardedModule:
    """A module as it is now, with all its weights sharded. Those that were sharded before are not moved."""

    def __init__(self, module: nn.Module, mesh: Mesh, location: Location) -> None:
        self.module, self.weights = module, _weights_of(module)
        require_unquantised(module)
        rank = own_rank(mesh)
        assert rank is not None
        for constant in named_tensors(module).constants.values():
            constant.data = constant.to(rank.device)
        params, self.apply = split(module)
        self.in_mode = {True: self.apply.train(), False: self.apply.eval()}
        marks = {name: mark_of(weight) for name, weight in params.items()}
        leaves = {name: vars(x)["source"].leaf for name, x in self.weights.items() if _owns_its_leaf(x)}
        plain = {
            name: marked(x.detach().clone(), marks[name]) if isinstance(x, StandIn) else x
            for name, x in params.items()
            if name not in leaves
        }
        leaves = run(mesh, "fz.with_zero", _with_marks, leaves, marks)
        stand_in_for(module, leaves | shard_at(plain, partition(plain, mesh), mesh, location))
        self._sources: dict[str, LeafSource] = {name: vars(x)["source"] for name, x in self.weights.items()}
        self._kinds = self._kinds_now()

    @property
    def params(self) -> dict[str, Sharded]:
        return {name: source.leaf for name, source in self._sources.items()}

    def update(self, params: Mapping[str, Sharded]) -> None:
        for name, leaf in params.items():
            self._sources[name].leaf = leaf

    def has_changed(self) -> bool:
        """Whether a weight has been frozen, unfrozen or made a plain tensor."""
        return self._kinds_now() != self._kinds

    def _kinds_now(self) -> list[tuple[type, bool]]:
        return [(type(weight), weight.requires_grad) for weight in self.weights.values()]


def _owns_its_leaf(weight: Any) -> Any:
    """False for a plain tensor, and for a new parameter that was made from a stand-in's `.data`."""
    return isinstance(weight, StandIn) and weight.source.owner == id(weight)


def _with_marks(rank: Rank, leaves: dict[str, Sharded], marks: dict[str, Mark]) -> dict[str, Sharded]:
    """The same shards with new marks. peft, for one, freezes weights after they are sharded."""
    return {
        name: from_shard(rank, stored(leaf), layout_of_leaf(leaf), marks[name], location_of(leaf))
        for name, leaf in leaves.items()
    }
