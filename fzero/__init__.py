"""ZeRO as pure functions over sharded pytrees: the unsharded result, or an error that says why."""

from fzero import optim
from fzero.checkpoint.load import export, load
from fzero.checkpoint.save import save
from fzero.errors import CheckpointError, Error, MeshError, MismatchError, RankError, TrainingWarning, UsageError
from fzero.interop.module import functional
from fzero.interop.pretrained import from_pretrained
from fzero.interop.publish import save_pretrained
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
from fzero.spmd.local import local
from fzero.spmd.placement import shard, unshard
from fzero.spmd.shard_map import shard_map
from fzero.spmd.sharded import Sharded
from fzero.spmd.specs import P, partition
from fzero.training.gathered import gathered
from fzero.training.loss import Loss
from fzero.training.precision import Precision
from fzero.training.remat import remat
from fzero.training.state import Metrics, State
from fzero.training.trainer import zero
from fzero.transforms.evaluate import evaluate
from fzero.version import __version__ as __version__

__all__ = [
    "CheckpointError",
    "Error",
    "Loss",
    "Mesh",
    "MeshError",
    "Metrics",
    "MismatchError",
    "P",
    "Precision",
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
    "export",
    "from_pretrained",
    "functional",
    "gathered",
    "load",
    "local",
    "optim",
    "partition",
    "pmean",
    "ppermute",
    "psum",
    "pvary",
    "reduce_scatter",
    "remat",
    "save",
    "save_pretrained",
    "shard",
    "shard_map",
    "unshard",
    "zero",
]
