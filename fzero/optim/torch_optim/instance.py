"""One step of a torch optimizer as a pure function: build an instance, give it the state, step, and read the state."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.schedules import Rate, learning_rate_at, rate_at
from fzero.records import known_record, open_record
from fzero.runtime.backend.collective_check import digest
from fzero.tree import Tree

_CONTAINERS = ("state", "param_groups")  # the attributes in which torch.optim.Optimizer keeps its state


@known_record
class HostScalar(NamedTuple):
    """A 0-dim tensor that the optimizer keeps on the CPU, such as Adam's `step`. A shard would be on the GPU."""

    value: float
    dtype: str


@open_record
class LeafState(NamedTuple):
    """What the optimizer keeps for one parameter."""

    group: int  # which of `SharedState.groups` is this leaf's
    has_begun: bool  # until then, `entries` only reserves the room, and the optimizer makes its own
    entries: dict[Any, Any]  # `optimizer.state[param]`


@open_record
class SharedState(NamedTuple):
    """What the optimizer keeps beside its parameters' states. Of hyperparameters, it has those that a step changed."""

    groups: list[dict[str, Any]]  # from `optimizer.param_groups`
    attributes: dict[str, Any]
    entries: dict[Any, Any]  # those of `optimizer.state` whose key is not a parameter


class Member(NamedTuple):
    """One parameter, with all that a step needs for it."""

    param: Any  # a tensor, or a `Sharded` until it reaches the rank that runs it
    grad: Any
    state: LeafState
    lr_scale: float = 1.0
    decays: bool = True


class Outcome(NamedTuple):
    """What a step has made of some members."""

    updates: list[Tensor]
    states: list[LeafState]
    shared: SharedState


@dataclasses.dataclass(frozen=True)
class Builder:
    """How to build the optimizer."""

    cls: Callable[..., torch.optim.Optimizer]
    lr: Rate | None
    kwargs: Mapping[str, Any]
    method: str = "step"  # what `run` calls
    built_with: float = 1.0  # the rate that the constructor gets in the place of a schedule, which then scales it

    @property
    def name(self) -> str:
        cls = getattr(self.cls, "func", self.cls)  # of a functools.partial
        return getattr(cls, "__name__", type(cls).__name__)

    def build(self, params: Sequence[Tensor], members: Sequence[Member], count: int) -> torch.optim.Optimizer:
        """A new instance, ready to step, with a parameter group for each kind of member."""
        options = dict(self.kwargs)
        if self.lr is not None:
            options["lr"] = self.built_with if callable(self.lr) else learning_rate_at(self.lr, count)
        if "weight_decay" in options:
            options["weight_decay"] = rate_at(options["weight_decay"], count, "weight decay")
        groups: dict[tuple[float, bool], dict[str, Any]] = {}
        for param, member in zip(params, members, strict=True):
            settings = {} if member.lr_scale == 1 else {"lr": options["lr"] * member.lr_scale}
            settings |= {} if member.decays else {"weight_decay": 0.0}
            groups.setdefault((member.lr_scale, member.decays), settings | {"params": []})["params"].append(param)
        given = list(groups.values())
        optimizer = self.cls(list(params) if [list(group) for group in given] == [["params"]] else given, **options)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(f"{self.name} must give a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
        if has_modes(optimizer):
            optimizer.train()  # type: ignore[attr-defined]
        return optimizer

    def rates(self, optimizer: torch.optim.Optimizer, count: int) -> list[dict[str, float]]:
        """What the schedule sets in each group of a new instance, as `LambdaLR` would."""
        if not callable(self.lr):
            return [{} for _ in optimizer.param_groups]
        rate = learning_rate_at(self.lr, count)
        return [{"lr": group["lr"] / self.built_with * rate} for group in optimizer.param_groups]

    def run(self, members: Sequence[Member], shared: SharedState, count: int) -> Outcome:
        """Step once, after `count` earlier updates. This changes no argument."""
        params = [member.param.detach().clone().requires_grad_() for member in members]
        optimizer = self.build(params, members, count)
        rates = self.rates(optimizer, count)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group.update(rate)
        as_built = [_fingerprints(part) for part in (vars(optimizer), *optimizer.param_groups)]

        member_of = {id(param): member for param, member in zip(params, members, strict=True)}
        carried: list[dict[str, Any]] = []
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            own = [member_of[id(param)].state for param in group["params"]]
            carried.append(shared.groups[max(own, key=lambda state: state.has_begun).group] if own else {})
            group.update(_restored(carried[-1]) | rate)
        vars(optimizer).update(_restored(shared.attributes))
        optimizer.state.update(_restored(shared.entries))
        for param, member in zip(params, members, strict=True):
            param.grad = gradient_for(optimizer, member.grad)
            if member.state.has_begun:
                optimizer.state[param] = _restored(member.state.entries)

        with torch.no_grad():
            getattr(optimizer, self.method)()
            updates = [param.detach() - member.param for param, member in zip(params, members, strict=True)]

        group_of = {id(param): i for i, group in enumerate(optimizer.param_groups) for param in group["params"]}
        states = [LeafState(group_of.get(id(param), 0), True, self.entries_of(optimizer, param)) for param in params]
        groups = map(_changed, optimizer.param_groups, as_built[1:], carried)
        others: dict[Any, Any] = {key: x for key, x in optimizer.state.items() if not isinstance(key, Tensor)}
        self._require_storable(others)
        attributes = _changed(vars(optimizer), as_built[0], shared.attributes)
        return Outcome(updates, states, _stored(SharedState(list(groups), attributes, others), params[0]))

    def entries_of(self, optimizer: torch.optim.Optimizer, param: Tensor) -> dict[Any, Any]:
        """The state that `optimizer` has for `param`, in the form in which it is stored."""
        entries = dict(optimizer.state.get(param, {}))
        self._require_storable(entries)
        return _stored(entries, param)

    def _require_storable(self, entries: Mapping[Any, Any]) -> None:
        refuse(
            f"{self.name}'s state has objects that cannot be sharded or saved",
            [f"{key}: {type(value).__name__}" for key, value in entries.items() if not is_plain({key: value})],
            "Keep tensors, numbers and strings there, alone or in lists, tuples and dicts.",
        )


def has_modes(optimizer: Any) -> bool:
    """Whether it switches between training and evaluation weights, as a schedule-free optimizer does."""
    return all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))


def gradient_for(optimizer: torch.optim.Optimizer, grad: Tensor) -> Tensor:
    """A copy of `grad` that the optimizer may overwrite. SparseAdam gets the rows that are not all zero."""
    if not isinstance(optimizer, torch.optim.SparseAdam):
        return grad.clone()
    if grad.is_meta:
        return torch.empty(grad.shape, dtype=grad.dtype, layout=torch.sparse_coo, device="meta")
    return grad.to_sparse(min(grad.ndim, 1))


def is_plain(value: Any) -> bool:
    """Whether `value` is state that a checkpoint can hold. A parameter is not: the optimizer only refers to it."""
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not (value.requires_grad and value.is_leaf)
    if isinstance(value, dict):
        return all(isinstance(key, int | float | str) and is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def fingerprint(tree: Tree) -> int:
    """Equal for trees with equal values, on any rank."""
    flat = trees.flatten(tree, none_is_leaf=True)
    return digest(repr((flat.paths, [x.tolist() if isinstance(x, Tensor) else x for x in flat.leaves])))


def _fingerprints(settings: Mapping[str, Any]) -> dict[str, str]:
    """The text of each plain setting that has no tensor in it. One with a tensor may change unseen, in place."""
    plain = {key: x for key, x in settings.items() if key not in _CONTAINERS and is_plain(x)}
    return {key: repr(x) for key, x in plain.items() if not any(map(torch.is_tensor, trees.flatten(x).leaves))}


def _changed(settings: Mapping[str, Any], as_built: Mapping[str, str], carried: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the next instance would not get from its constructor."""
    now = _fingerprints(settings)
    return {
        key: value
        for key, value in settings.items()
        if key not in _CONTAINERS and is_plain(value) and (key in carried or now.get(key, "") != as_built.get(key))
    }


def _stored(tree: Tree, param: Tensor) -> Tree:
    def store(path: trees.Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.is_cpu and not leaf.ndim and (path[-1] == "step" or not param.is_cpu):
            return HostScalar(leaf.item(), str(leaf.dtype).removeprefix("torch."))
        return leaf.detach()

    flat = trees.flatten(tree)
    return flat.rebuild(map(store, flat.paths, flat.leaves))


def _restored(tree: Tree) -> Tree:
    """A copy of what `_stored` made, which the optimizer may overwrite."""

    def restore(leaf: Any) -> Any:
        if isinstance(leaf, HostScalar):
            return torch.tensor(leaf.value, dtype=getattr(torch, leaf.dtype), device="cpu")
        return leaf.clone() if isinstance(leaf, Tensor) else leaf

    return trees.map_leaves(restore, tree, lambda node: isinstance(node, HostScalar))
