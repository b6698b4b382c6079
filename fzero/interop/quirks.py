"""What particular modules need, since their copies are made without `__init__`, and perhaps in another process."""

import functools
import sys

from torch import Tensor, nn

from fzero import torch_private


def settle(module: nn.Module, mixed_precision: bool) -> None:
    torch_private.restore_composable_checkpoint(module)
    if isinstance(module, nn.RNNBase):  # on CUDA it would move the weights into one buffer, in place
        vars(module)["flatten_parameters"] = lambda: None
        if mixed_precision:
            vars(module)["check_input"] = functools.partial(_check_rnn_input, module)
    # transformers looks a model up here to learn which outputs it can record, such as a router's logits.
    # Without an entry, it leaves those out of the loss and says nothing.
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if registry is not None and hasattr(type(module), "_can_record_outputs"):
        registry[str(type(module)) if type(registry) is dict else module] = module._can_record_outputs


def _check_rnn_input(rnn: nn.RNNBase, x: Tensor, batch_sizes: Tensor | None) -> None:
    """An RNN refuses an input in another dtype than its weights', before the operation that would cast it."""
    like = x.new_empty((), dtype=rnn.all_weights[0][0].dtype).expand(x.shape)
    type(rnn).check_input(rnn, like, batch_sizes)
