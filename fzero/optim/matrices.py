"""Optimizers that need a full leaf at a time: Muon, LAMB and Adafactor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fzero import rules
from fzero.errors import UsageError, require_int, require_number
from fzero.optim import recipes
from fzero.optim.combine import chain, masked, partition
from fzero.optim.lr_scale import LrScale, given_factors
from fzero.optim.schedules import Rate, rate_at, require_rate
from fzero.optim.transform import Transform, note, per_leaf, with_notes
from fzero.optim.updates import add_decayed_weights, pair_of, scale, scale_by_adam, scale_by_learning_rate, trace
from fzero.records import known_record

# By `adjust_lr_fn`, the factor by which Muon scales the update of a matrix of this shape.
_GAINS = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def muon(
    lr: Rate = 1e-3,
    weight_decay: Rate = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    mask: rules.Selector = None,
    rest: Transform | None = None,
    lr_scale: LrScale = None,
) -> Transform:
    """`torch.optim.Muon` on the matrices, and `rest` on the other leaves: by default `adamw`, with this rate and decay.

    `mask` narrows which matrices Muon takes. Embeddings and heads usually train better under `rest`.
    """
    if adjust_lr_fn not in _GAINS:
        raise UsageError(f"adjust_lr_fn must be one of {list(_GAINS)}, not {adjust_lr_fn!r}.")
    if not isinstance(ns_coefficients, Sequence) or len(ns_coefficients) != 3:
        raise UsageError(f"ns_coefficients must be three numbers, not {ns_coefficients!r}.")
    require_number("eps", eps, positive=True)
    require_int("ns_steps", ns_steps, 1)
    rule = rules.rule_from("mask", "*" if mask is None else mask)

    def orthogonalise(update: Tensor, state: tuple[()], param: Tensor | None) -> tuple[Tensor, tuple[()]]:
        if not update.numel():
            return update, state
        nearest = _newton_schulz(update, ns_coefficients, ns_steps, eps)
        return nearest.to(update.dtype) * _GAINS[adjust_lr_fn](*update.shape), state

    def note_hyperparameters(state: tuple[()]) -> None:
        a, b, c = ns_coefficients
        note(ns_a=a, ns_b=b, ns_c=c, ns_steps=ns_steps, ns_eps=eps, match_rms=adjust_lr_fn == "match_rms_adamw")

    matrices = chain(
        trace(require_number("momentum", momentum, below=1), nesterov),
        scale(1 - momentum),  # torch keeps a mean, and not a sum
        with_notes(per_leaf(lambda param: (), orthogonalise, uses_params=False), note_hyperparameters),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(lr, lr_scale),
        masked(chain(), rule),  # which refuses a pattern that matches nothing
    )
    return partition(
        {"muon": matrices, "rest": rest or recipes.adamw(lr, weight_decay=weight_decay, lr_scale=lr_scale)},
        lambda path, leaf: "muon" if leaf.ndim == 2 and rules.select(rule, [path], [leaf]) else "rest",
    )


def _newton_schulz(matrix: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Push the singular values towards 1, by X <- (a + b XX' + c (XX')^2) X, in bfloat16 as torch does."""
    a, b, c = coefficients
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix).bfloat16()  # so that XX' is the smaller square
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        square = x @ x.T
        x = x.addmm(square.addmm(square, square, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


def lamb(
    lr: Rate = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: Rate = 0.0,
    *,
    mask: rules.Selector = None,
    lr_scale: LrScale = None,
) -> Transform:
    """AdamW's direction for each leaf, rescaled to that leaf's norm. `mask` chooses the leaves that decay."""

    def scale_by_trust_ratio(update: Tensor, state: tuple[()], param: Tensor) -> tuple[Tensor, tuple[()]]:
        param_norm, update_norm = param.norm(), update.norm()
        return update * torch.where((param_norm > 0) & (update_norm > 0), param_norm / update_norm, 1.0), state

    return chain(
        scale_by_adam(*pair_of("betas", betas), eps),
        add_decayed_weights(weight_decay, mask),
        with_notes(per_leaf(lambda param: (), scale_by_trust_ratio), lambda state: None),
        scale_by_learning_rate(lr, lr_scale),
    )


@known_record
class FactoredState(NamedTuple):
    """Adafactor's state for one leaf."""

    count: int  # type: ignore[assignment]
    squares: tuple[Tensor, ...]  # running means of the squared gradient: by row and by column, or of a vector in full
    start: int = 0  # how many of those updates the leaf has had no part in

    def starting_at(self, count: int) -> "FactoredState":
        return self._replace(count=count, start=count)

    def after_a_rest(self) -> "FactoredState":
        return self._replace(count=self.count + 1, start=self.start + 1)


def adafactor(
    lr: Rate = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: Rate = 0.0,
    *,
    lr_scale: LrScale = None,
) -> Transform:
    """`torch.optim.Adafactor`: for a matrix it keeps one number a row and one a column."""
    require_rate(lr)
    eps1, eps2 = pair_of("eps", eps)  # floors under the root mean squares of the gradient and of the parameter
    require_number("Minus beta2_decay", -beta2_decay)
    require_number("d", d, positive=True)
    require_rate(weight_decay, "weight_decay")

    def mean_squares(x: Tensor) -> tuple[Tensor, ...]:
        return (x * x,) if x.ndim < 2 else ((x * x).mean(-1, keepdim=True), (x * x).mean(-2, keepdim=True))

    def init(param: Tensor) -> FactoredState:
        return FactoredState(0, tuple(map(torch.zeros_like, mean_squares(param))))

    def update(grad: Tensor, state: FactoredState, given: tuple[Tensor, float]) -> tuple[Tensor, FactoredState]:
        param, factor = given
        count = state.count + 1
        age = count - state.start
        rate, decay = factor * rate_at(lr, state.count), rate_at(weight_decay, state.count, "weight decay")
        if not grad.numel():
            return grad, state._replace(count=count)
        floor = torch.finfo(param.dtype).eps if eps1 is None else eps1
        pairs = zip(state.squares, mean_squares(grad), strict=True)
        squares = tuple(old.lerp(new, age**beta2_decay) for old, new in pairs)
        variance = squares[0]
        if grad.ndim > 1:
            variance = squares[0] * squares[1] / squares[0].mean(-2, keepdim=True).clamp(min=floor)
        direction = grad / variance.clamp(min=floor * floor).sqrt()
        size = _rms(param).clamp(min=eps2) * min(rate, age**-0.5) / (_rms(direction) / d).clamp(min=1)
        return -size * direction - rate * decay * param, FactoredState(count, squares, state.start)

    def note_hyperparameters(state: FactoredState) -> None:
        note(lr=rate_at(lr, state.count), beta2_decay=beta2_decay, d=d)
        note(weight_decay=rate_at(weight_decay, state.count, "weight decay"))
        note(eps1=math.nan if eps1 is None else eps1, eps2=eps2)

    return given_factors(with_notes(per_leaf(init, update), note_hyperparameters), lr_scale, with_params=True)


def _rms(x: Tensor) -> Tensor:
    return x.norm() / math.sqrt(x.numel())
