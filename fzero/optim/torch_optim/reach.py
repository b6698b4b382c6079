"""How much an optimizer must see at once, found by running it on a few small tensors, whole and in parts."""

import dataclasses
import enum
import inspect
import io
import itertools
import pickle
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from fzero import tree as trees
from fzero.errors import UsageError, refuse
from fzero.optim.torch_optim.instance import (
    Builder,
    LeafState,
    Member,
    Outcome,
    SharedState,
    gradient_for,
    has_modes,
    is_plain,
)
from fzero.optim.torch_optim.parts import PartOutcome, joined
from fzero.runtime.rng import keeping_rng, seed_rng

# These need no trial, and no check as they run.
KNOWN_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.ASGD, optim.RMSprop, optim.Rprop),
)
# The second is for optimizers that take only matrices.
_SHAPES: list[list[tuple[int, ...]]] = [[(6, 4), (4,), (6, 4), (4, 3, 2, 2)], [(6, 4), (4, 5), (6, 4)]]
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5}
_STEPS = 12
_LATE_STEPS = 4
_LATE_COUNT = 9_600_000 - 2  # past any warm-up, and just before a multiple of most periods
_RATE = 0.01  # in the place of a schedule, which may start at 0


class Reach(enum.IntEnum):
    """What an element's update may depend on."""

    ELEMENT = 0
    LEAF = 1
    TREE = 2


def try_out(builder: Builder) -> tuple[Reach, bool]:
    """The least that the optimizer must see to give its one-device result, and whether it has an `eval` mode.

    Refuse one that no form would suit.
    """
    devices = [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]
    errors = []
    for device, dtype, shapes in itertools.product(devices, _TOLERANCES, _SHAPES):
        try:
            with keeping_rng(device), warnings.catch_warnings(), torch.inference_mode(False):
                warnings.simplefilter("ignore")
                trial = _Trial(builder, shapes, dtype, device)
                return trial.reach(), has_modes(trial.build()[0])
        except UsageError:
            raise
        except Exception as error:  # it may want other shapes, float32 or a GPU
            errors.append(error)
    raise UsageError(
        f"{builder.name} raised {errors[-1]!r} in a trial on small tensors. Check its arguments. "
        "If it wants parameter groups, pass a function f(params, lr) that makes them and returns the optimizer. "
        "It must step with gradients alone: one that needs a closure or second derivatives cannot run here."
    ) from errors[-1]


Step = Callable[[Sequence[Member], SharedState, int], Outcome | None]


class _Trial:
    """Trains small tensors on made-up gradients, whose sizes vary widely so that any clipping shows."""

    def __init__(
        self, builder: Builder, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device
    ) -> None:
        kwargs = {key: 0.1 if key == "weight_decay" and callable(x) else x for key, x in builder.kwargs.items()}
        self._builder = dataclasses.replace(
            builder, lr=_constant if callable(builder.lr) else builder.lr, kwargs=kwargs
        )
        self._device, self._tolerance = device, _TOLERANCES[dtype]
        generator = torch.Generator().manual_seed(0)

        def draw(size: float) -> list[Tensor]:
            leaves = [torch.randn(shape, generator=generator, dtype=dtype, device="cpu") for shape in shapes]
            return [(leaf * size * 3**index).to(device) for index, leaf in enumerate(leaves)]

        self._params = draw(0.01)
        self._grads = [draw(10.0 ** (0, -2, 3, -4, 1)[step % 5]) for step in range(_STEPS + _LATE_STEPS)]

    def reach(self) -> Reach:
        builder = self._builder
        if any(builder.cls is cls for cls in KNOWN_ELEMENTWISE):
            return Reach.ELEMENT
        expected = self._train_one_instance()
        whole = self._train(builder.run)
        if not self._same(whole[:_STEPS], expected):
            raise UsageError(
                f"{builder.name} keeps state that fzero cannot find, so it would not give its one-device result. "
                "Keep all state in self.state, in param_groups, or in attributes that hold tensors and numbers."
            )
        if callable(builder.lr) and not self._same(
            whole, self._train(dataclasses.replace(builder, built_with=0.5).run)
        ):
            raise UsageError(
                f"{builder.name} uses the rate that it was constructed with, which a schedule does not give. "
                "Give lr as a number."
            )
        if not self._same(whole, self._train(self._leaf_by_leaf)):
            return Reach.TREE
        try:
            return Reach.ELEMENT if self._same(whole, self._train(self._leaf_by_leaf, rows=2), rows=2) else Reach.LEAF
        except Exception:  # it cannot take a part of a leaf
            return Reach.LEAF

    def build(self) -> tuple[optim.Optimizer, list[Tensor]]:
        params = [param.clone().requires_grad_() for param in self._params]
        return self._builder.build(params, [Member(x, x, LeafState(0, False, {})) for x in params], 0), params

    def _train_one_instance(self) -> list[list[Tensor]]:
        """The parameters after each step of the optimizer as it is meant to be used."""
        seed_rng(self._device, 0)
        optimizer, params = self.build()
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise UsageError(
                f"{self._builder.name} needs a closure, to run the loss again, but a step computes one gradient. "
                "Write its loop with fz.value_and_grad and fz.tree_map."
            )
        for group, rate in zip(optimizer.param_groups, self._builder.rates(optimizer, 0), strict=True):
            group.update(rate)
        before, history = _hidden_state(optimizer, params), []
        for step, grads in enumerate(self._grads[:_STEPS]):
            for param, grad in zip(params, grads, strict=True):
                param.grad = gradient_for(optimizer, grad)
            seed_rng(self._device, step)
            optimizer.step()
            history.append([param.detach().clone() for param in params])
        refuse(
            f"{self._builder.name} keeps state in objects that cannot be sharded or saved",
            [f"self.{name}" for name, state in _hidden_state(optimizer, params).items() if state != before.get(name)],
            "Keep it in self.state, as tensors and numbers.",
        )
        return history

    def _train(self, step: Step, rows: int | None = None) -> list[list[Tensor]]:
        """The parameters, or their first `rows`, after each step. It ends early if a step gives no outcome."""
        params = [param[:rows] for param in self._params]
        states, shared = [LeafState(0, False, {}) for _ in params], SharedState([{}], {}, {})
        history: list[list[Tensor]] = []
        for count, grads in enumerate(self._grads):
            if count == _STEPS:
                states, shared = trees.map_leaves(_much_later, (states, shared))
            seed_rng(self._device, count)
            try:
                outcome = step(list(map(Member, params, (grad[:rows] for grad in grads), states)), shared, count)
            except Exception:
                if count < _STEPS:
                    raise
                break  # what `_much_later` took for a count was none
            if outcome is None:
                break
            updates, states, shared = outcome
            params = [param + update for param, update in zip(params, updates, strict=True)]
            history.append(params)
        return history

    def _leaf_by_leaf(self, members: Sequence[Member], shared: SharedState, count: int) -> Outcome | None:
        outcomes = [self._builder.run([member], shared, count) for member in members]
        return joined(members, [([index], PartOutcome.of(outcome)) for index, outcome in enumerate(outcomes)])

    def _same(self, first: list[list[Tensor]], second: list[list[Tensor]], rows: int | None = None) -> bool:
        if len(first) != len(second):
            return False
        pairs = [(a[:rows], b) for a, b in zip(itertools.chain(*first), itertools.chain(*second), strict=True)]
        return all(
            torch.allclose(
                a, b, rtol=0, atol=self._tolerance * a.nan_to_num(0, 0, 0).abs().max().item(), equal_nan=True
            )
            for a, b in pairs
        )


def _constant(count: int) -> float:
    return _RATE


def _much_later(leaf: Any) -> Any:
    """A count of the steps, moved on to where an optimizer may behave otherwise. Any other leaf stays."""
    number = leaf.item() if isinstance(leaf, Tensor) and leaf.numel() == 1 else leaf
    is_count = isinstance(number, int | float) and number in (_STEPS, _STEPS + 1)
    return leaf + (_LATE_COUNT - _STEPS) if is_count else leaf


def _hidden_state(optimizer: optim.Optimizer, params: Sequence[Tensor]) -> dict[str, bytes]:
    """A pickle of each attribute that a step cannot carry, without the state that it can."""
    known = [optimizer, optimizer.state, optimizer.param_groups, *optimizer.param_groups, *params]
    known_ids = set(map(id, known))

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if id(value) in known_ids or inspect.isroutine(value) or inspect.isclass(value):
                return id(value)
            return repr(value.tolist()) if isinstance(value, Tensor) else None

    pickles = {}
    for name, value in vars(optimizer).items():
        if id(value) not in known_ids and not is_plain(value):
            Pickler(file := io.BytesIO()).dump(value)
            pickles[name] = file.getvalue()
    return pickles
