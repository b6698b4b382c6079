"""ZeRO as pure functions over sharded pytrees: the unsharded result, or an error that says why."""

from fzero import optim
from fzero.errors import Error, MeshError, MismatchError, RankError, TrainingWarning, UsageError
from fzero.interop.module import functional
from fzero.ranks.mesh import Mesh
from fzero.spmd.collectives import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    broadcast,
    pmean,
    ppermute,
    psum,
    pvary,
    reduce_scatter,
)
from fzero.spmd.placement import shard, unshard
from fzero.spmd.shard_map import shard_map
from fzero.spmd.sharded import Sharded
from fzero.spmd.specs import P, partition
from fzero.training.batch import local
from fzero.training.gathered import gathered
from fzero.training.loss import Loss
from fzero.training.remat import remat
from fzero.training.state import Metrics, State
from fzero.training.trainer import zero
from fzero.transforms.evaluate import evaluate
from fzero.version import __version__ as __version__

__all__ = [
    "Error",
    "Loss",
    "Mesh",
    "MeshError",
    "Metrics",
    "MismatchError",
    "P",
    "RankError",
    "Sharded",
    "State",
    "TrainingWarning",
    "UsageError",
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "broadcast",
    "evaluate",
    "functional",
    "gathered",
    "local",
    "optim",
    "partition",
    "pmean",
    "ppermute",
    "psum",
    "pvary",
    "reduce_scatter",
    "remat",
    "shard",
    "shard_map",
    "unshard",
    "zero",
]
