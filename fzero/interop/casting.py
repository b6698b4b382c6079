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
    table = torch_private.parameter_table(module)
    dtypes = {name: x.dtype for name, x in table.items() if x is not None and x.is_floating_point()}
    if not dtypes or hasattr(module, "running_mean"):  # BatchNorm takes any dtype
        return
    dtype, forward = next(iter(dtypes.values())), module.forward
    # A bias that is kept in float32 follows its weight, as under autocast.
    strays = [name for name in dtypes if dtypes[name] != dtype and name in ("bias", "in_proj_bias")]

    @functools.wraps(forward)
    def casting(*args: Any, **kwargs: Any) -> Any:
        done: dict[int, Tensor] = {}  # attention is faster when its query is its key

        def cast(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(cast, value))
            if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype:
                return done[id(value)] if id(value) in done else done.setdefault(id(value), value.to(dtype))
            return value

        kept = {name: table[name] for name in strays}
        table.update({name: bias.to(dtype) for name, bias in kept.items()})
        try:
            return forward(*map(cast, args), **{k: cast(v) if k in _INPUTS_BY_NAME else v for k, v in kwargs.items()})
        finally:
            table.update(kept)

    vars(module)["forward"] = casting
