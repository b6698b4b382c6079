"""What particular modules need, since their copies are made without `__init__`, and perhaps in another process."""

import sys

from torch import nn


def settle(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):  # on CUDA it would move the weights into one buffer, in place
        vars(module)["flatten_parameters"] = lambda: None
    # transformers looks a model up here to learn which outputs it can record, such as a router's logits.
    # Without an entry, it leaves those out of the loss and says nothing.
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if registry is not None and hasattr(type(module), "_can_record_outputs"):
        registry[str(type(module)) if type(registry) is dict else module] = module._can_record_outputs
