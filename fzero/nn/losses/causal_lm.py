"""A transformers model's own loss, without all its logits.

The model runs as it is, but its head returns `LazyLogits`. So no model needs code of its own here.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fzero import torch_private, transformers_private
from fzero.errors import UsageError
from fzero.nn.functional import Apply
from fzero.nn.losses.cross_entropy import linear_formula
from fzero.nn.losses.lazy_logits import LazyLogits, NeedsAllLogits
from fzero.training.params.compiling import eagerly


def causal_lm_loss(apply: Apply) -> Callable[..., Tensor]:
    """A `loss_fn(params, batch)` that gives `apply(params, **batch).loss`, and holds only a chunk of the logits.

    `apply` is that of a transformers causal LM, with or without peft. The batch is a dict of the model's arguments,
    with `labels`, or a tensor of token ids that are their own labels. Keywords of `loss_fn` go to the model too.
    Whatever the model does to each token's logits, or adds to its loss, is kept. One that needs all its logits at
    once is refused.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> config = LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    >>> params, apply = fz.functional(LlamaForCausalLM(config))
    >>> batch = dict.fromkeys(["input_ids", "labels"], torch.randint(99, (2, 5)))
    >>> torch.allclose(fz.causal_lm_loss(apply)(params, batch), apply(params, **batch).loss)
    True
    """
    if not isinstance(apply, Apply):
        raise UsageError(
            f"causal_lm_loss takes the apply of fz.from_pretrained or fz.functional, not a {type(apply).__name__}."
        )

    def loss_fn(params: Mapping[str, Tensor], batch: Any, **options: Any) -> Tensor:
        arguments = _arguments(batch) | options
        module = apply.bind(params)
        model = next(filter(transformers_private.is_model, module.modules()), None)
        try:
            with _lazy_head(model):
                output = module(**arguments)
        except NeedsAllLogits as error:
            raise UsageError(
                f"causal_lm_loss cannot compute the loss of {type(model or module).__name__} in chunks, since {error}. "
                "Use apply(params, **batch).loss, or give its hidden states to fz.linear_cross_entropy."
            ) from error
        loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise UsageError(f"{type(model).__name__} returned no loss. It was given {', '.join(arguments)}.")
        return loss

    return loss_fn


def _arguments(batch: Any) -> dict[str, Any]:
    """The model's keyword arguments."""
    if isinstance(batch, Tensor):
        return {"input_ids": batch, "labels": batch}
    if not isinstance(batch, Mapping):
        raise UsageError(f"The batch must be a dict of the model's arguments, not a {type(batch).__name__}.")
    if batch.get("labels") is None and batch.get("shift_labels") is None:
        raise UsageError("The batch has no labels. Add them: most often they are the input_ids, with -100 for padding.")
    return dict(batch)


@contextlib.contextmanager
def _lazy_head(model: Any) -> Iterator[None]:
    """Make the model's head return `LazyLogits`. Raise if the block ends and it has not."""
    if model is None:
        raise NeedsAllLogits("it is not a transformers model")
    head = model.get_output_embeddings()
    if not isinstance(classes := getattr(head, "out_features", None), int):
        raise NeedsAllLogits("its get_output_embeddings() gives no linear layer")
    deferring, attributes = _Deferring(head.forward, classes), vars(head)
    own = {"forward": head.forward} if "forward" in attributes else {}
    attributes["forward"] = deferring.run
    try:
        yield
    finally:  # a step would take the new attribute for state that the model keeps
        del attributes["forward"]
        attributes.update(own)
    if not deferring.has_deferred:
        raise NeedsAllLogits("its logits do not come from F.linear in its head")


class _Deferring(TorchFunctionMode):
    """Runs a head so that each `F.linear` that has a row for each token and a column for each class is lazy.

    The rest runs as it is, such as an adapter's dropout and its narrow layer.
    """

    def __init__(self, forward: Callable[..., Any], classes: int) -> None:
        super().__init__()
        self._forward, self._classes, self.has_deferred = forward, classes, False

    @torch_private.uncompiled
    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._rows = next(x.shape[:-1] for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        with eagerly(), self:
            return self._forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._linear(*args, **kwargs or {}) if func is F.linear else func(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(input, LazyLogits):  # an adapter's rank happens to be the number of classes
            input = input.formula.reduced()
        if weight.shape[:-1] != (self._classes,) or input.shape[:-1] != self._rows:
            return F.linear(input, weight, bias)
        self.has_deferred = True
        return LazyLogits(linear_formula(input, weight, bias))
