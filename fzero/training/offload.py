"""The `offload` option."""

import dataclasses
import os
from typing import Any

from fzero.errors import UsageError
from fzero.paths import as_path
from fzero.sharding.offload import Location

_DEVICES = {"cuda", "disk", "gpu", "host", "meta", "none", "nvme", "ssd", "cpu"}


@dataclasses.dataclass(frozen=True, init=False)
class Offload:
    """Where a state lives: None is each rank's device, "cpu" is pinned host memory, and any other path is a folder.

    A step streams it through the device a few leaves at a time, and gives the same result. `offload="cpu"` is short
    for `Offload(optimizer="cpu")`. A folder gets one nameless file a rank, which goes when its states do.

    Args:
        optimizer: the optimizer's state, and each rank's shards of the gradients. With `precision`, also the
            float32 master weights, as in DeepSpeed, unless `params` says where they go.
        params: the master weights, frozen leaves and buffers.

    >>> trainer = fz.zero(lambda w, x: w.sum(), fz.optim.adamw(), mesh, offload=fz.Offload(params=folder))
    >>> trainer.init(torch.zeros(4)).params
    Sharded(float32[4], P('data'), on disk)
    """

    optimizer: Location
    params: Location

    def __init__(
        self, optimizer: str | os.PathLike[str] | None = None, params: str | os.PathLike[str] | None = None
    ) -> None:
        vars(self).update(optimizer=_location("optimizer", optimizer), params=_location("params", params))


def _location(name: str, value: Any) -> Location:
    if value is None or (isinstance(value, str) and value == "cpu"):
        return value  # type: ignore[return-value]
    if not isinstance(value, str | os.PathLike) or value == "" or "\0" in str(value):
        raise UsageError(f'Offload\'s {name} must be None, "cpu" or a folder, not {value!r}.')
    if isinstance(value, str) and value.lower().partition(":")[0] in _DEVICES:
        raise UsageError(
            f'Offload\'s {name} must be None, "cpu" or a folder. If {value!r} is a folder, write "./{value}".'
        )
    return as_path(value, f"Offload's {name}")


def offload_from(value: Any) -> Offload:
    """The `offload` option, checked, as an `Offload`."""
    if isinstance(value, Offload):
        return value
    if value is None or (isinstance(value, str) and value == "cpu"):
        return Offload(optimizer=value)
    raise UsageError(f'offload must be "cpu" or a fz.Offload(optimizer=..., params=...), not {value!r}.')
