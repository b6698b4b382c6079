"""`from_torch`, and the state of its optimizers."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import rules
from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.combine import chosen_by
from fzero.optim.lr_scale import LrScale, factors_of, require_globs_match, require_lr_scale
from fzero.optim.schedules import Rate, rate_at, require_rate
from fzero.optim.torch_optim.instance import Builder, LeafState, Member, Outcome, SharedState, gradient_for
from fzero.optim.torch_optim.reach import Reach, try_out
from fzero.optim.transform import ADOPT_OR_INIT, Composite, Transform, note
from fzero.optim.trial import OperationLog
from fzero.records import known_record
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rng import keeping_rng
from fzero.tree import Tree


@known_record
class TorchState(NamedTuple):
    """The state of an optimizer from `from_torch`."""

    count: int  # type: ignore[assignment]
    name: str  # of its class
    leaves: Tree  # a `LeafState` for each parameter
    shared: SharedState


def from_torch(
    cls: Callable[..., torch.optim.Optimizer],
    lr: Rate | None = None,
    *,
    mask: rules.Selector = None,
    lr_scale: LrScale = None,
    **kwargs: Any,
) -> Transform:
    """The optimizer `cls(params, lr=lr, **kwargs)`, for any `torch.optim.Optimizer` class, with its one-device result.

    An elementwise one runs on each rank's shards. One that needs full leaves gets each on one rank, and one that
    couples the leaves gets them all on one rank. A short trial on small tensors shows which it is.

    `lr` and `weight_decay` may be schedules. `mask` chooses the leaves that decay, and `lr_scale` gives leaves a factor
    on the rate, both as for `adamw`.

    >>> optimizer = fz.optim.from_torch(torch.optim.RMSprop, 0.01, momentum=0.9)
    >>> trainer = fz.zero(lambda w, x: w.sum(), optimizer, mesh)
    >>> fz.unshard(trainer.step(trainer.init(torch.zeros(2)), torch.ones(2))[0].params)
    tensor([-0.1000, -0.1000])
    """
    if isinstance(cls, torch.optim.Optimizer) or not callable(cls):
        raise UsageError(
            "from_torch takes an optimizer's class and its arguments, as in "
            f"fz.optim.from_torch(torch.optim.RMSprop, 1e-3, momentum=0.9), not a {type(cls).__name__}."
        )
    require_lr_scale(lr_scale)
    if lr is not None or lr_scale is not None:
        require_rate(lr)  # type: ignore[arg-type]
    builder = Builder(cls, lr, kwargs)
    rule = None if mask is None else rules.rule_from("mask", mask)
    reach, has_modes = try_out(builder)
    return FromTorch.of(TorchOptimizer(builder, reach, has_modes, rule, lr_scale))


@dataclasses.dataclass(frozen=True)
class TorchOptimizer:
    """A torch optimizer for a tree of parameters. `init` and `update` take plain leaves, and the others any."""

    builder: Builder
    reach: Reach
    has_modes: bool  # for training and for evaluation
    mask: rules.Rule | None
    lr_scale: LrScale

    def init(self, params: Tree) -> TorchState:
        return self.first_state(params, lambda param, like: param.new_zeros(like.shape, dtype=like.dtype))

    def update(self, updates: Tree, state: TorchState, params: Tree) -> tuple[Tree, TorchState]:
        members = self.members(updates, state, params)
        if not members:
            return self.result(updates, state, Outcome([], [], state.shared))
        # In the order of a module's parameters, which an optimizer that numbers them would see on one device.
        order = trees.written_order(trees.flatten(updates))
        changes, states, shared = self.builder.run([members[index] for index in order], state.shared, state.count)
        places = sorted(range(len(order)), key=order.__getitem__)
        return self.result(updates, state, Outcome([changes[p] for p in places], [states[p] for p in places], shared))

    def first_state(self, params: Tree, zeros: Callable[[Any, Tensor], Any]) -> TorchState:
        """A state with room for what the optimizer makes on first use, so that it can be planned for and loaded into.

        `zeros(param, like)` makes a tensor for that parameter's state.
        """
        require_globs_match(self.lr_scale, params)
        rules.require_matches("mask", self.mask or (), trees.flatten(params, none_is_leaf=True).names)
        outline = functools.cache(self._outline)

        def leaf_state(param: Any) -> LeafState:
            entries = outline(tuple(param.shape), param.dtype)
            return LeafState(
                0, False, trees.map_leaves(lambda x: zeros(param, x) if torch.is_tensor(x) else x, entries)
            )

        return TorchState(0, self.builder.name, trees.map_leaves(leaf_state, params), SharedState([{}], {}, {}))

    def _outline(self, shape: tuple[int, ...], dtype: torch.dtype) -> dict[Any, Any]:
        """The state after a first step on a meta tensor, or as much as there was when that needed real values."""
        param = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
        optimizer = None
        with contextlib.suppress(Exception), warnings.catch_warnings(), keeping_rng(param.device), OperationLog():
            warnings.simplefilter("ignore")
            # torch's fused and capturable forms want a real device. Their state is the same.
            kwargs = {key: value for key, value in self.builder.kwargs.items() if key not in ("fused", "capturable")}
            builder = dataclasses.replace(self.builder, kwargs=kwargs)
            optimizer = builder.build([param], [Member(param, param, LeafState(0, False, {}))], 0)
            param.grad = gradient_for(optimizer, param.detach())
            optimizer.step()
        return {} if optimizer is None else self.builder.entries_of(optimizer, param)

    def members(self, updates: Tree, state: TorchState, params: Tree) -> list[Member]:
        """A member for each leaf of `updates`. This also notes the hyperparameters."""
        if state.name != self.builder.name:
            raise UsageError(
                f"The optimizer is {self.builder.name}, but its state is from {state.name}. "
                "Keep the optimizer, or start anew with trainer.init(state.params)."
            )
        if params is None and updates is not None:
            raise UsageError("A torch optimizer needs the parameters: call update(grads, opt_state, params).")
        flat = trees.flatten(updates)
        states: list[Any] = flat.structure.flatten_up_to(state.leaves)
        refuse(
            "The optimizer has no state for these leaves",
            [name for name, each in zip(flat.names, states, strict=True) if each is None],
            ADOPT_OR_INIT,
        )
        decaying = set(flat.paths) if self.mask is None else chosen_by(self.mask, updates)
        self._note(state.count, len(decaying))
        columns = flat.structure.flatten_up_to(params), flat.leaves, states, factors_of(self.lr_scale, updates)
        return _with_newcomers_grouped(list(map(Member, *columns, (path in decaying for path in flat.paths))))

    def _note(self, count: int, leaves_that_decay: int) -> None:
        settings = dict(self.builder.kwargs)
        if self.builder.lr is not None:
            note(lr=rate_at(self.builder.lr, count))
        if callable(settings.get("weight_decay")):
            note(weight_decay=rate_at(settings.pop("weight_decay"), count, "weight decay"))
        plain = [leaf for leaf in trees.flatten(settings).leaves if isinstance(leaf, int | float | str)]
        note(checksum_of_arguments=digest((self.builder.name, sorted(settings), plain)) % 10**9)
        note(leaves_that_decay=leaves_that_decay)

    def result(self, updates: Tree, state: TorchState, outcome: Outcome) -> tuple[Tree, TorchState]:
        """What `update` returns, given the outcome for its members."""
        flat = trees.flatten(updates)
        new_state = TorchState(state.count + 1, state.name, flat.rebuild(outcome.states), outcome.shared)
        return flat.rebuild(outcome.updates), new_state


def _with_newcomers_grouped(members: list[Member]) -> list[Member]:
    """Put each leaf that has just begun to train in the group of a like one, from which it may be stepped apart."""

    def kinds_of(member: Member) -> tuple[Any, Any]:
        settings = member.lr_scale, member.decays
        return (settings, member.grad.ndim), settings  # a function that makes its own groups chooses by shape

    groups = {kind: member.state.group for member in members if member.state.has_begun for kind in kinds_of(member)}

    def grouped(member: Member) -> Member:
        group = next((groups[kind] for kind in kinds_of(member) if kind in groups), 0)
        return member._replace(state=member.state._replace(group=group))

    return [member if member.state.has_begun else grouped(member) for member in members]


@dataclasses.dataclass(frozen=True)
class FromTorch(Transform):
    """Made by `from_torch`."""

    optimizer: TorchOptimizer

    @classmethod
    def of(cls, optimizer: TorchOptimizer) -> "FromTorch":
        return cls(optimizer.init, optimizer.update, optimizer)


def evaluating(optimizer: Transform) -> Transform:
    """A transform with the same state, whose updates for zero gradients lead to the weights for evaluation."""
    switching: list[Transform] = []

    def switch(part: Transform) -> Transform:
        if isinstance(part, Composite):
            return Composite.of(part.combine, list(map(switch, part.parts)))
        if not isinstance(part, FromTorch) or not part.optimizer.has_modes:
            return Composite.of(lambda _: (part.init, lambda updates, state, params=None: (updates, state)), [])
        builder = dataclasses.replace(part.optimizer.builder, method="eval")
        switching.append(FromTorch.of(dataclasses.replace(part.optimizer, builder=builder)))
        return switching[-1]

    result = switch(optimizer)
    if not switching:
        raise UsageError(
            "This optimizer has no separate weights for evaluation: use state.params. "
            "For those of fz.optim.params_ema, use fz.optim.averaged_params."
        )
    return result
