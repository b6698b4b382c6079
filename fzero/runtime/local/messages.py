"""What a controlling process tells its local workers."""

from typing import Any, NamedTuple

import torch

from fzero.runtime.grid import Grid
from fzero.runtime.local.log_forwarding import Filter
from fzero.runtime.local.sync.changes import Keep
from fzero.runtime.serialization.pickling import Key


class Start(NamedTuple):
    """The first message to a worker: what it needs to join the mesh."""

    grid: Grid
    rank: int
    device: torch.device
    timeout: float
    store_port: int
    threads: int
    seed: int
    environ: dict[str, str]


class CallMessage(NamedTuple):
    """Announces a call.

    Two pickles follow: the function with its arguments, and this rank's own argument with what it must put back.
    """

    name: str
    settings: list[Any]  # from `settings.current`
    environment: dict[str, str | None]  # the variables that have changed
    dropped: list[Key]  # of sharded values that the program no longer holds
    filters: list[Filter]  # of warnings
    is_check: bool  # a question of fzero's own, which comes before the call of this name


class Settle(NamedTuple):
    """Tells a worker which of a call's changes to keep, once all have reported theirs. See Note [Carried state]."""

    keep: list[Keep]
    live_tokens: list[int]


class Sent(NamedTuple):
    """In a result, the reference to one of the call's own objects."""

    position: int


MESH = "mesh"  # the reference that stands for the mesh itself in a pickle
