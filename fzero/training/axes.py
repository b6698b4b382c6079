"""The mesh axes that a step uses: the batch is split along "replica" and "data", and the state along "data"."""

from fzero.runtime.grid import Axes, Grid

REPLICA_AXIS, STATE_AXIS = "replica", "data"
BATCH_AXES = (REPLICA_AXIS, STATE_AXIS)  # any other axis is the user's
# Copies along a user's axis are computed separately, and GPU kernels may round them differently.
COPY_TOLERANCE = 1e-3


def batch_axes(grid: Grid) -> Axes:
    """The axes that split the batch, leaving out those of one rank."""
    return grid.active(BATCH_AXES)


def user_axes(grid: Grid) -> Axes:
    """The other axes of several ranks, such as one for tensor parallelism. Ranks along them get the same rows."""
    return grid.others(BATCH_AXES)
