"""Stages are placements: this is all that differs between them."""

from typing import NamedTuple

from fzero.errors import UsageError
from fzero.runtime.grid import Axes, Grid

REPLICA_AXIS, STATE_AXIS = "replica", "data"
BATCH_AXES = (REPLICA_AXIS, STATE_AXIS)  # any other axis is the user's
# Copies along a user's axis are computed separately, and GPU kernels may round them differently.
COPY_TOLERANCE = 1e-3


class Stage(NamedTuple):
    shards_state: bool  # master weights and optimizer state
    shards_gradients: bool  # each is reduced, and freed, as backward makes it
    shards_params: bool  # compute copies are gathered on use, and not for the whole step
    state_axes: Axes = (STATE_AXIS,)


STAGES = (
    Stage(shards_state=False, shards_gradients=False, shards_params=False),
    Stage(shards_state=True, shards_gradients=False, shards_params=False),
    Stage(shards_state=True, shards_gradients=True, shards_params=False),
    Stage(shards_state=True, shards_gradients=True, shards_params=True),
)


def stage_on(grid: Grid, stage: int, hpz: bool) -> Stage:
    if STATE_AXIS not in grid.names:
        raise UsageError(f"fz.zero shards over an axis named 'data', which {grid} lacks. Use fz.Mesh(data=...).")
    if hpz and REPLICA_AXIS not in grid.names:
        raise UsageError(
            f"hpz=True needs to know the hosts, which {grid} does not say. Use fz.Mesh(replica=hosts, data=ranks_each)."
        )
    # In this order, the shards that first cross the hosts to a rank are neighbours, and gather into place.
    return STAGES[stage]._replace(state_axes=(STATE_AXIS, REPLICA_AXIS)) if hpz else STAGES[stage]


def batch_axes(grid: Grid) -> Axes:
    return grid.active(BATCH_AXES)


def user_axes(grid: Grid) -> Axes:
    return grid.others(BATCH_AXES)
