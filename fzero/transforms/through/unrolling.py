"""`grad_through`: train, and then go back through the steps, replaying them from a few kept states."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError, refuse, require_callable
from fzero.runtime.mesh import grid_of
from fzero.sharding.local import Local, without_local
from fzero.training.axes import user_axes
from fzero.training.quantize import Quantize
from fzero.training.state import State
from fzero.training.trainer import Trainer, prepare_consts
from fzero.transforms.derivatives import value_and_grad
from fzero.transforms.mapping import tree_map
from fzero.transforms.through import steps
from fzero.transforms.through.inputs import batch_gradient, differentiable_consts
from fzero.transforms.through.steps import NAME, Cotangents, Replayed
from fzero.transforms.through.update import parts_that_need_full_leaves
from fzero.tree import Tree


class Through(NamedTuple):
    """What `grad_through` gives. A gradient has the structure of its input, with None where there is none."""

    value: Tensor
    """The outer loss, at the trained weights."""
    state: State
    """The trained one."""
    params: Tree
    """The gradient of the first weights, sharded like them."""
    batches: list[Tree]
    """For each batch, the gradient of its float tensors. `fz.rows` and `fz.microbatches` get a list."""
    consts: tuple[Tree, ...]
    """The gradient of their float tensors. That of a sharded one is sharded."""
    lrs: Tensor | None
    """The gradient of each step's rate. It is None if the optimizer has several rates, or none."""


def grad_through(trainer: Trainer, outer_loss: Callable[[Tree, Tree], Any]) -> Callable[..., Through]:
    """A function `(state, batches, outer_batch, *consts)` that differentiates a final loss through training.

    It takes a step of `trainer` on each of `batches`, and computes `outer_loss(params, outer_batch)` at the trained
    weights. The result has that loss's gradient with respect to all that went in. `state` stays usable.

    The optimizer must be elementwise. For T steps, a rank holds its shards of about 2 * sqrt(T) states.

    >>> trainer = fz.zero(lambda w, x: (w - x).square().mean(), fz.optim.sgd(0.25), mesh)
    >>> batches, outer_batch = [torch.tensor([2.0, 6.0])], torch.tensor([5.0, 5.0])
    >>> through = fz.grad_through(trainer, lambda w, y: (w - y).square().mean())
    >>> result = through(trainer.init(torch.zeros(())), batches, outer_batch)
    >>> result.value, fz.unshard(result.params), result.batches, result.lrs
    (tensor(9.), tensor(-3.), [tensor([-1.5000, -1.5000])], tensor([-48.]))
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"{NAME} takes the trainer from fz.zero first, not a {type(trainer).__name__}.")
    require_callable("outer_loss", outer_loss)
    unrolled = _Unrolled(trainer, outer_loss)

    def through(state: State, batches: Iterable[Tree], outer_batch: Tree, *consts: Any) -> Through:
        return unrolled.differentiate(state, _as_list(batches), outer_batch, consts)

    return through


def _as_list(batches: Any) -> list[Tree]:
    """The batches, each of which is needed three times."""
    if not isinstance(batches, Iterable) or not isinstance(batches, Sized) or isinstance(batches, Mapping | str):
        fix = "list(itertools.islice(batches, steps))" if isinstance(batches, Iterator) else "[batch] * steps"
        raise UsageError(f"{NAME} takes a list with a batch for each step, not a {type(batches).__name__}. Pass {fix}.")
    return list(batches)


class _Unrolled(Trainer):
    """A trainer that never donates, and whose steps can be differentiated."""

    def __init__(self, trainer: Trainer, outer_loss: Callable[[Tree, Tree], Any]) -> None:
        config, optimizer = trainer._config._replace(donate=False), trainer._updater.optimizer
        options = {"specs": trainer._specs, "frozen": trainer._frozen, "buffers": trainer._buffer_rules}
        super().__init__(trainer._loss_fn, optimizer, trainer._mesh, config, **options)
        self._refuse_options()
        cutting: dict[str, Any] = {"microbatch_size": config.microbatch_size}
        self._outer = value_and_grad(
            outer_loss,
            precision=config.precision,
            frozen=self._frozen,
            seed=config.seed,
            keep_gathered=config.keep_gathered,
            remat=config.remat,
            **(cutting if config.microbatch_size else {"microbatches": config.microbatches}),
        )

    def _refuse_options(self) -> None:
        config, axes = self._config, user_axes(grid_of(self._mesh))
        is_fp16 = config.precision is not None and config.precision.compute == torch.float16
        reasons = {
            "compile=True: compiled code has no second derivative": config.compile,
            "quantize: its rounding has no derivative": config.quantize != Quantize(),
            'precision="fp16": second derivatives leave its range, so use "bf16"': is_fp16,
            f"the mesh's {', '.join(axes)}: nothing says how the batch's gradient combines along it": axes,
        }
        problems = [reason for reason, applies in reasons.items() if applies]
        problems += [f"{part}: it is not elementwise" for part in parts_that_need_full_leaves(self._updater.optimizer)]
        refuse(
            f"{NAME} cannot differentiate through this trainer",
            problems,
            "Make one without these. Elementwise optimizers include sgd, adam, adamw, lion and most of torch.optim.",
        )

    def differentiate(self, state: State, batches: list[Tree], outer_batch: Tree, consts: tuple[Any, ...]) -> Through:
        state, _ = self._prepare(state, NAME)
        if self._mesh.process_count > 1 and any(isinstance(leaf, Local) for leaf in trees.flatten(consts).leaves):
            raise UsageError(
                f"{NAME} sums a const's gradient over the processes, so it takes no fz.local one. "
                "Put that value in each batch."
            )
        length = math.isqrt(max(0, len(batches) - 1)) + 1
        segments = [batches[start : start + length] for start in range(0, len(batches), length)] or [[]]
        kept = [state]
        for segment in segments[:-1]:
            kept.append(self._train(kept[-1], segment, consts, keeps=False, is_first=True)[0])

        trained, replayed = self._train(kept.pop(), segments[-1], consts, keeps=True, is_first=True)
        value, outer_grads = self._outer(trained.params, outer_batch)
        cotangents = Cotangents(outer_grads, {})
        backwards = []
        const_grads: dict[int, Any] = {}
        for segment in reversed(segments):
            if not replayed and segment:
                replayed = self._train(kept.pop(), segment, consts, keeps=True, is_first=False)[1]
            for batch in reversed(segment):
                cotangents, batch_grad, more, rate_grad = self._step_back(replayed.pop(), cotangents, batch, consts)
                backwards.append((batch_grad, rate_grad))
                if more:
                    const_grads = _map_each_kind(operator.add, const_grads, more) if const_grads else more

        batch_grads, rate_grads = ([each[column] for each in reversed(backwards)] for column in (0, 1))
        lrs = None if None in rate_grads else torch.tensor(rate_grads, dtype=value.dtype)
        return Through(value, trained, cotangents.params, batch_grads, _like_consts(consts, const_grads), lrs)

    def _train(
        self, state: State, batches: list[Tree], consts: tuple[Any, ...], *, keeps: bool, is_first: bool
    ) -> tuple[State, list[Replayed]]:
        """The state after these steps and, if it `keeps` them, what going back through each needs."""
        replayed = []
        for batch in batches:
            state, objective = self._prepare(state, NAME)
            arguments = self._updater, state, prepare_consts(consts, self._mesh), keeps
            following, kept, stats, self._findings = self._run_loss(NAME, steps.forward, batch, objective, *arguments)
            self._latest = self._fingerprint(following), objective
            if is_first:
                self._diagnostics.note(stats, following, skipped=following.step == state.step)
            if keeps:
                replayed.append(Replayed(state, objective.trainable, kept))
            state = following
        return state, replayed

    def _step_back(
        self, step: Replayed, cotangents: Cotangents, batch: Tree, consts: tuple[Any, ...]
    ) -> tuple[Cotangents, Tree, dict[int, Any], float | None]:
        """The cotangents of the state before a step, and the gradients of its batch, its consts and its rate."""
        if step.gradient.skipped or not step.trainable:
            return cotangents, batch_gradient(batch, [], 0), {}, 0.0
        objective = steps.objective_for_backward(self._loss_fn, self._config, step.trainable)
        arguments = self._updater, step, cotangents, prepare_consts(consts, self._mesh)
        back = self._run_loss(NAME, steps.backward, batch, objective, *arguments)
        return back.cotangents, batch_gradient(batch, back.microbatches, back.first_own), back.consts, back.rate


def _map_each_kind(fn: Callable[..., Any], first: Mapping[int, Any], *others: Mapping[int, Any]) -> dict[int, Any]:
    """`tree_map`, in which plain tensors stay plain beside sharded ones."""
    mapped: dict[int, Any] = {}
    for is_plain in (True, False):
        keys = [key for key, leaf in first.items() if isinstance(leaf, Tensor) == is_plain]
        mapped |= tree_map(fn, *({key: tree[key] for key in keys} for tree in (first, *others)))
    return mapped


def _like_consts(consts: tuple[Any, ...], grads: Mapping[int, Any]) -> tuple[Tree, ...]:
    """The gradients, by position, as a tree like the consts."""
    flat = trees.flatten(without_local(consts))
    given = {position: flat.leaves[position] for position in differentiable_consts(flat)}
    full = grads or _map_each_kind(torch.zeros_like, given)  # no step was taken
    placed = {p: full[p].to(leaf.device) if isinstance(leaf, Tensor) else full[p] for p, leaf in given.items()}
    return flat.rebuild(map(placed.get, flat.first_places))
