"""Running a Trainer's own `training_step` and `prediction_step` on sharded weights.

The Trainer's loop hands over one microbatch at a time. They are kept until the last, and then run as one step of
`fz.zero`. Its loss is whatever the class's `training_step` gives to `accelerator.backward`, for a bound model.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fzero import tree as trees
from fzero.errors import UsageError
from fzero.interop.trainer.optimizers import settings_of, transform_of
from fzero.interop.trainer.options import ZeroArgument
from fzero.interop.trainer.stand_ins import ShardedModule, StandIn, unshard_module
from fzero.runtime.rank import on_a_rank
from fzero.sharding.local import local
from fzero.training.batch.ragged import microbatches
from fzero.training.combine.reductions import Sum
from fzero.training.state import Metrics, State
from fzero.training.trainer import Trainer, zero
from fzero.transforms.evaluate import evaluate
from fzero.transforms.mapping import tree_map
from fzero.tree import Tree


class Engine:
    """The sharded state of one Trainer."""

    model: ShardedModule  # within `sharded`
    metrics: Metrics  # of the latest step

    def __init__(self, trainer: Any, argument: ZeroArgument) -> None:
        self._trainer, self.argument = trainer, argument
        self.options: dict[str, Any] = {}  # of fz.zero
        self.trained: set[str] = set()  # the weights that may differ from those that the script starts with
        self._reference: ShardedModule | None = None
        self._is_sharded = False
        self._optimizer: Any = None
        self._state: State | None = None  # without its params, which the model's stand-ins hold
        self._pending: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        self._grads: dict[str, Tensor] = {}
        self._zero: tuple[Any, Trainer] | None = None  # with what it was made from

    @contextlib.contextmanager
    def sharded(self) -> Iterator[None]:
        """Shard the model and any reference. Below stage 3 the model is whole again afterwards, as in DeepSpeed."""
        if self._is_sharded:
            yield
            return
        reference = getattr(self._trainer, "ref_model", None)
        self._reference = self._shard(reference) if isinstance(reference, nn.Module) else None
        self.model = self._shard(self._trainer.model)
        self._is_sharded = True
        try:
            yield
        finally:
            self._is_sharded, self._reference, self._zero = False, None, None
            vars(self).pop("model", None)
        if self.options.get("stage", 3) < 3 and self.argument.location is None:
            unshard_module(self._trainer.model)

    def _shard(self, module: nn.Module) -> ShardedModule:
        return ShardedModule(module, self.argument.mesh, self.argument.location)

    @property
    def state(self) -> State:
        assert self._state is not None
        return self._state._replace(params=self.model.params)

    @state.setter
    def state(self, state: State) -> None:
        self.model.update(state.params)
        self._state = state._replace(params=None)

    def take_state(self) -> State:
        """The state, for a caller that will replace it. If that fails, the next `start` makes a new one."""
        state, self._state = self.state, None
        return state

    def start(self, optimizer: Any) -> None:
        """Begin training. As in torch, an optimizer that has trained before keeps its state."""
        if optimizer is not self._optimizer:
            self._state = None
        self._optimizer, self._pending, self._grads, self._zero = optimizer, [], {}, None
        self.up_to_date()

    def up_to_date(self) -> Trainer:
        """The result of `fz.zero`, made anew if the program has frozen weights or changed the optimizer's settings."""
        if self.model.has_changed():
            del self.model  # first, or the next `apply` would take it for another version of the module
            self.model, self._zero = self._shard(self._trainer.model), None
        key = settings_of(self._optimizer), self._shows_gradients()
        if self._zero is None or self._zero[0] != key:
            transform = transform_of(self._optimizer, self.model.weights)
            options: dict[str, Any] = self.options | ({"clip_norm": None} if self._shows_gradients() else {})
            trainer = zero(self._loss, transform, self.argument.mesh, **options)
            self.state = trainer.adopt(self.state) if self._state else trainer.init(self.model.params, donate=True)
            self.trained |= {name for name, weight in self.model.weights.items() if weight.requires_grad}
            self._zero = key, trainer
        return self._zero[1]

    def _shows_gradients(self) -> bool:
        """Whether a callback runs between backward and the update. If none does, one fused step does both."""
        from transformers import TrainerCallback

        hooks = [type(each).on_pre_optimizer_step for each in self._trainer.callback_handler.callbacks]
        return any(hook is not TrainerCallback.on_pre_optimizer_step for hook in hooks)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Keep a microbatch. At the last of a step, run them all, and return the sum of their losses."""
        trainer = self._trainer
        if not self._is_sharded or self._optimizer is None:
            raise UsageError("With fz.with_zero, training_step runs only within trainer.train().")
        if model is not self.model.module:
            raise UsageError("With fz.with_zero, the Trainer's model cannot be wrapped or replaced during train().")
        self._pending.append((inputs, args, kwargs))
        if not trainer.accelerator.sync_gradients:
            return torch.zeros((), device=trainer.args.device)
        if not model.training:
            model.train()
        self._have_run: set[int] = set()
        try:
            stepper = self.up_to_date()
            arguments = self.state, local(microbatches(range(len(self._pending)))), self._reference_params()
            if self._shows_gradients():
                self.state, self.metrics, grads = stepper.gradients(*arguments)
                self._show(grads)
            else:
                self.state, self.metrics = stepper.step(*arguments)
        finally:
            self._pending = []
        return torch.full((), self.metrics.loss, device=trainer.args.device)

    def _show(self, grads: Tree) -> None:
        """Clip the gradients, and make each the `.grad` of its weight, for callbacks to read or change."""
        if self.metrics.skipped:
            return
        scale = (self.options["clip_norm"] or math.inf) / (self.metrics.grad_norm + 1e-6)
        for name, grad in (tree_map(lambda grad: grad * scale, grads) if scale < 1 else grads).items():
            if grad is not None:
                weight = self.model.weights[name]
                weight.grad = self._grads[name] = StandIn.of(f"{name}.grad", grad, weight)

    def finish_step(self) -> None:
        """Apply the gradients that callbacks were shown, if the step has not updated the weights already."""
        if not self._grads:
            return
        grads: dict[str, Any] = {}
        for name in list(self._grads):
            grad, shown = self.model.weights[name].grad, self._grads.pop(name)
            if grad is None:
                raise UsageError(f"A callback removed the .grad of {name}. Set its requires_grad to False instead.")
            grads[name] = vars(shown)["source"].leaf if grad is shown else grad
        self.state, _ = self.up_to_date().apply_gradients(self.state, grads)

    def _loss(self, params: Tree, index: int, reference: Tree) -> Sum:
        trainer, losses = self._trainer, list[Tensor]()
        inputs, args, kwargs = self._pending[index]
        is_a_check = index in self._have_run
        self._have_run.add(index)
        with (
            _leaving_no_trace(trainer) if is_a_check else contextlib.nullcontext(),
            self._bound(params, reference),
            replaced(trainer.accelerator, backward=lambda loss, **options: losses.append(loss)),
        ):
            returned = type(trainer).training_step(trainer, trainer.model, copy.copy(inputs), *args, **kwargs)
        if len(losses) > 1:
            raise UsageError(
                "training_step calls accelerator.backward more than once, but backward runs only after it returns. "
                "Add up the losses, and call it once."
            )
        return Sum((losses[0] if losses else returned).reshape(()) / self.argument.mesh.size)  # DDP's mean

    def evaluated(self, method: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """`method(trainer, model, ...)` without gradients, for this process's own batch."""
        trainer, results = self._trainer, []
        if on_a_rank():  # another method has called it, with a bound model
            return method(trainer, model, *args, **kwargs)
        is_reference = model is getattr(trainer, "ref_model", None)

        def forward(params: Tree, index: int, reference: Tree) -> None:
            with self._bound(params, reference):
                results.append(method(trainer, trainer.ref_model if is_reference else trainer.model, *args, **kwargs))

        options = {
            name: self.options[name] for name in ("precision", "compile", "keep_gathered") if name in self.options
        }
        if self.options.get("stage", 3) < 3:  # there is room for all weights, which makes generation much faster
            options["keep_gathered"] = math.inf
        with self.sharded():
            if model is not self.model.module and not is_reference:  # such as the program's own average of the weights
                return method(trainer, model, *args, **kwargs)
            evaluate(forward, **options)(self.model.params, local(microbatches([0])), self._reference_params())
        return results[0]

    def _reference_params(self) -> Tree:
        return None if self._reference is None else self._reference.params

    def _bound(self, params: Tree, reference: Tree) -> contextlib.AbstractContextManager[None]:
        """A context in which the Trainer's attributes are modules that hold these weights."""
        model = self.model.in_mode[self.model.module.training].bind(params)
        modules = {"model": model, "model_wrapped": model}
        if self._reference is not None:
            modules["ref_model"] = self._reference.apply.bind(reference)
        return replaced(self._trainer, **modules)


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object other attributes during the block."""
    before = {name: vars(owner)[name] for name in values.keys() & vars(owner).keys()}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


def _leaving_no_trace(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """A context that undoes changes to the Trainer. A step's checks run a loss again, and TRL's logs its metrics."""
    tables = {name: trees.map_leaves(lambda leaf: leaf, x) for name, x in vars(trainer).items() if isinstance(x, dict)}
    return replaced(trainer, **vars(trainer) | tables)
