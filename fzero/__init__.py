"""ZeRO as pure functions over sharded pytrees: the unsharded result, or an error that says why."""

from fzero import optim, testing
from fzero.checkpoint.load import export, load
from fzero.checkpoint.save import save
from fzero.comm.collectives import (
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
from fzero.comm.placement import shard, unshard
from fzero.comm.shard_map import shard_map
from fzero.debug.plan import plan
from fzero.debug.trace import trace
from fzero.errors import (
    CheckpointError,
    Error,
    MeshError,
    MismatchError,
    OutOfMemoryError,
    RankError,
    TrainingWarning,
    UsageError,
)
from fzero.interop.deepspeed.arguments import from_deepspeed
from fzero.interop.deepspeed.checkpoint.load import load_deepspeed
from fzero.interop.dtensor import from_dtensor, to_dtensor
from fzero.interop.huggingface.load import from_pretrained
from fzero.interop.huggingface.save import save_pretrained
from fzero.interop.trainer.subclass import with_zero
from fzero.loop.autotune import autotune
from fzero.loop.checkpoints import Checkpoints
from fzero.loop.loader import loader
from fzero.loop.preemption import Preemption
from fzero.nn.functional import functional
from fzero.nn.losses.causal_lm import causal_lm_loss
from fzero.nn.losses.cross_entropy import linear_cross_entropy
from fzero.runtime.mesh import Mesh
from fzero.sharding.local import local
from fzero.sharding.sharded import Sharded
from fzero.sharding.specs import P, partition
from fzero.sharding.views import show
from fzero.training.batch.ragged import microbatches, rows
from fzero.training.combine.reductions import Max, Mean, Min, Sum
from fzero.training.loss import Loss
from fzero.training.offload import Offload
from fzero.training.params.gathered import gathered
from fzero.training.precision import Precision
from fzero.training.quantize import Quantize
from fzero.training.state import Metrics, State
from fzero.training.trainer import zero
from fzero.transforms import optimizers as _optimizers  # noqa: F401 (it lets fz.optim take sharded trees)
from fzero.transforms.derivatives import grad, hvp, jvp, value_and_grad
from fzero.transforms.evaluate import evaluate
from fzero.transforms.mapping import tree_map
from fzero.transforms.noise import randn_like
from fzero.transforms.norms import global_norm, vdot
from fzero.transforms.per_example import per_example_grads
from fzero.transforms.remat import remat
from fzero.transforms.scan import scan
from fzero.transforms.through.unrolling import grad_through
from fzero.version import __version__ as __version__

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "Error",
    "Loss",
    "Max",
    "Mean",
    "Mesh",
    "MeshError",
    "Metrics",
    "Min",
    "MismatchError",
    "Offload",
    "OutOfMemoryError",
    "P",
    "Precision",
    "Preemption",
    "Quantize",
    "RankError",
    "Sharded",
    "State",
    "Sum",
    "TrainingWarning",
    "UsageError",
    "all_gather",
    "all_to_all",
    "autotune",
    "axis_index",
    "axis_size",
    "broadcast",
    "causal_lm_loss",
    "evaluate",
    "export",
    "from_deepspeed",
    "from_dtensor",
    "from_pretrained",
    "functional",
    "gathered",
    "global_norm",
    "grad",
    "grad_through",
    "hvp",
    "jvp",
    "linear_cross_entropy",
    "load",
    "load_deepspeed",
    "loader",
    "local",
    "microbatches",
    "optim",
    "partition",
    "per_example_grads",
    "plan",
    "pmean",
    "ppermute",
    "psum",
    "pvary",
    "randn_like",
    "reduce_scatter",
    "remat",
    "rows",
    "save",
    "save_pretrained",
    "scan",
    "shard",
    "shard_map",
    "show",
    "testing",
    "to_dtensor",
    "trace",
    "tree_map",
    "unshard",
    "value_and_grad",
    "vdot",
    "with_zero",
    "zero",
]
