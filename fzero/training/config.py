"""The options that `zero`, `plan` and the transforms share, checked once."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

from fzero.errors import UsageError, refuse, require_int, require_number
from fzero.runtime.grid import Axes, Grid
from fzero.sharding.offload import Location
from fzero.training.axes import REPLICA_AXIS, STATE_AXIS, user_axes
from fzero.training.offload import Offload, offload_from
from fzero.training.precision import Precision, precision_from
from fzero.training.quantize import Quantize, quantize_from


class Config(NamedTuple):
    """Made by `config_from`. `zero` documents each option."""

    stage: int
    microbatches: int  # of each rank; it is not used if there is a `microbatch_size`
    microbatch_size: int | None
    bitwise: bool
    clip_norm: float | None
    precision: Precision | None
    offload: Offload
    compile: bool
    donate: bool
    seed: int
    keep_gathered: float
    hpz: bool
    quantize: Quantize
    remat: float  # the share of the layers

    @property
    def state_axes(self) -> Axes:
        """The axes over which the master weights and the optimizer's state are sharded, from stage 1."""
        # In this order, the shards that first cross the hosts to a rank are neighbours, and gather into place.
        return (STATE_AXIS, REPLICA_AXIS) if self.hpz else (STATE_AXIS,)

    @property
    def reduces_each_microbatch(self) -> bool:
        """Whether each microbatch's gradients are reduce-scattered, and not first added up in full."""
        return self.stage >= 2 or self.bitwise

    @property
    def master_location(self) -> Location:
        """Where the weights that train are kept. Under mixed precision they count as the optimizer's state."""
        return self.offload.params or (None if self.precision is None else self.offload.optimizer)

    def locations(self, positions: Iterable[int], trainable: Iterable[int]) -> dict[int, Location]:
        """Where each of these leaves of the parameters is kept."""
        return dict.fromkeys(positions, self.offload.params) | dict.fromkeys(trainable, self.master_location)

    def require_axes(self, grid: Grid) -> None:
        """Raise unless `grid` has the axes over which the state is to be sharded."""
        if STATE_AXIS not in grid.names:
            raise UsageError(f"fz.zero shards over an axis named 'data', which {grid} lacks. Use fz.Mesh(data=...).")
        if self.hpz and REPLICA_AXIS not in grid.names:
            raise UsageError(
                f"hpz=True needs to know the hosts, which {grid} does not say. "
                "Use fz.Mesh(replica=hosts, data=ranks_each)."
            )
        if self.bitwise and (axes := user_axes(grid)):
            raise UsageError(
                f"bitwise=True cannot fix the order of the sums along {', '.join(axes)}, which the loss_fn makes. "
                'Use a mesh with only "data" and "replica", or leave out bitwise.'
            )


def config_from(
    *,
    stage: Any = 3,
    microbatches: Any = None,
    microbatch_size: Any = None,
    bitwise: Any = False,
    clip_norm: Any = None,
    precision: Any = None,
    offload: Any = None,
    compile: Any = False,
    donate: Any = False,
    seed: Any = 0,
    keep_gathered: Any = 0,
    hpz: Any = False,
    quantize: Any = None,
    remat: Any = False,
) -> Config:
    """Check the options as a user gave them, and convert each to one type."""
    if require_int("stage", stage) not in range(4):
        raise UsageError(f"stage must be 0, 1, 2 or 3, not {stage}.")
    for name, flag in (("compile", compile), ("donate", donate), ("hpz", hpz), ("bitwise", bitwise)):
        if not isinstance(flag, bool):
            raise UsageError(f"{name} must be True or False, not {flag!r}.")
    if not (isinstance(remat, Real) and 0 <= float(remat) <= 1):
        raise UsageError(f"remat must be True, False or the share of the layers, from 0 to 1, not {remat!r}.")
    if microbatches is not None and microbatch_size is not None:
        raise UsageError(
            "microbatches and microbatch_size both say how to cut the batch. Give only one: microbatches is a number "
            "for each rank, and microbatch_size gives the same microbatches on any mesh."
        )
    keeps_all = isinstance(keep_gathered, float) and keep_gathered == math.inf
    config = Config(
        stage=int(stage),
        microbatches=1 if microbatches is None else require_int("microbatches", microbatches, 1),
        microbatch_size=None if microbatch_size is None else require_int("microbatch_size", microbatch_size, 1),
        bitwise=bitwise,
        clip_norm=None if clip_norm is None else require_number("clip_norm", clip_norm, positive=True),
        precision=precision_from(precision),
        offload=offload_from(offload),
        compile=compile,
        donate=donate,
        seed=require_int("seed", seed),
        keep_gathered=math.inf if keeps_all else require_number("keep_gathered, in bytes,", keep_gathered),
        hpz=hpz,
        quantize=quantize_from(quantize),
        remat=float(remat),
    )
    if bitwise:
        _require_same_bits(config)
    return config


def _require_same_bits(config: Config) -> None:
    """Refuse the options with which a step's bits depend on the mesh."""
    if config.microbatch_size is None:
        raise UsageError(
            "bitwise=True needs the same microbatches on any mesh. Give microbatch_size=, and not microbatches=."
        )
    reasons = {
        "compile=True: the compiler picks its kernels by timing, and by the shapes that it has seen": config.compile,
        "quantize: what it rounds depends on where the shards end": config.quantize != Quantize(),
    }
    refuse(
        "bitwise=True cannot keep the same bits with these options",
        [reason for reason, applies in reasons.items() if applies],
        "Leave them out, or leave out bitwise.",
    )
