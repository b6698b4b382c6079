"""Stages are placements: this is all that differs between them."""

from typing import NamedTuple

from fzero.ranks.grid import Axes, Grid

STATE_AXIS = "data"
BATCH_AXES = ("replica", "data")  # any other axis is the user's
# Copies along a user's axis are computed separately, and GPU kernels may round them differently.
COPY_TOLERANCE = 1e-3


class Stage(NamedTuple):
    shards_state: bool  # master weights and optimizer state
    shards_gradients: bool  # each is reduced, and freed, as backward makes it
    shards_params: bool  # compute copies are gathered on use, and not for the whole step


STAGES = (
    Stage(shards_state=False, shards_gradients=False, shards_params=False),
    Stage(shards_state=True, shards_gradients=False, shards_params=False),
    Stage(shards_state=True, shards_gradients=True, shards_params=False),
    Stage(shards_state=True, shards_gradients=True, shards_params=True),
)


def batch_axes(grid: Grid) -> Axes:
    return grid.active(BATCH_AXES)


def user_axes(grid: Grid) -> Axes:
    return grid.others(BATCH_AXES)
