"""Under mixed precision, a layer takes its inputs in the dtype of its own weights.

So float32 batches, and layers that are kept in float32, need no casts in the model. The batch itself stays as it
is, and with it the targets.
"""

import functools
from typing import Any

from torch import Tensor, nn

from fzero import torch_private

_INPUTS_BY_NAME = ("input", "query", "key", "value", "hx")


def cast_inputs(module: nn.Module) -> None:
    weights = [x for x in torch_private.parameter_table(module).values() if x is not None and x.is_floating_point()]
    if not weights or hasattr(module, "running_mean"):  # BatchNorm takes any dtype
        return
    dtype, forward = weights[0].dtype, module.forward

    @functools.wraps(forward)
    def casting(*args: Any, **kwargs: Any) -> Any:
        done: dict[int, Tensor] = {}  # attention is faster when its query is its key

        def cast(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(cast, value))
            if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype:
                return done[id(value)] if id(value) in done else done.setdefault(id(value), value.to(dtype))
            return value

        return forward(*map(cast, args), **{k: cast(v) if k in _INPUTS_BY_NAME else v for k, v in kwargs.items()})

    vars(module)["forward"] = casting
