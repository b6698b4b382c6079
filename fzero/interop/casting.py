"""Under mixed precision, a layer takes its inputs in the dtype of its own weights.

So float32 batches, and layers that are kept in float32, need no casts in the model. The batch itself stays as it
is, and with it the targets.
"""

import functools
from typing import Any

import torch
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
        done: list[tuple[Tensor, Tensor]] = []  # attention is faster when its query is its key
        args = _cast(args, dtype, done)
        kwargs = {k: _cast(v, dtype, done) if k in _INPUTS_BY_NAME else v for k, v in kwargs.items()}
        kept = {name: table[name] for name in strays}
        for name, bias in kept.items():
            table[name] = bias.to(dtype)
        try:
            return forward(*args, **kwargs)
        finally:
            for name, bias in kept.items():
                table[name] = bias

    vars(module)["forward"] = casting


def _cast(value: Any, dtype: torch.dtype, done: list[tuple[Tensor, Tensor]]) -> Any:
    """In Python plain enough for torch.compile to trace: it cannot follow `id`."""
    if type(value) is tuple:
        return tuple(_cast(item, dtype, done) for item in value)
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dtype == dtype:
        return value
    for given, result in done:
        if given is value:
            return result
    done.append((value, value.to(dtype)))
    return done[-1][1]
