"""What a trainer takes and returns."""

import math
from typing import Any, NamedTuple

from fzero.errors import UsageError
from fzero.records import known_record
from fzero.sharding.views import summary_of, table_of
from fzero.training.precision import LossScale
from fzero.tree import Tree


@known_record
class State(NamedTuple):
    """All that changes during training, as a pytree. Hyperparameters live in the trainer."""

    params: Tree
    """The master weights, sharded, in the structure that `init` was given."""
    opt_state: Tree
    step: int
    """How many updates have been applied. A skipped one does not count."""
    loss_scale: LossScale | None = None
    """With fp16: its `scale`, and the `good_steps` since that changed."""

    def replace(self, **fields: Any) -> "State":
        """A state with other values in these fields. They may be plain tensors; the next step shards them."""
        if unknown := fields.keys() - set(self._fields):
            raise UsageError(f"A state has no field {min(unknown)!r}. Its fields are {', '.join(self._fields)}.")
        return self._replace(**fields)

    def __repr__(self) -> str:
        scale = "" if self.loss_scale is None else f", loss_scale={self.loss_scale}"
        params, opt_state = summary_of(self.params), summary_of(self.opt_state)
        return f"State(step={self.step}, params=<{params}>, opt_state=<{opt_state}>{scale})"

    def _repr_html_(self) -> str:
        title = f"State at step {self.step}. Params: {summary_of(self.params)}"
        return table_of(self.params, title, f"Optimizer state: {summary_of(self.opt_state)}.").html()


@known_record
class Metrics(NamedTuple):
    """Python numbers, equal on all ranks."""

    loss: float
    """The whole batch's; NaN from `apply_gradients`, which computes none."""
    grad_norm: float
    """The global norm, before clipping."""
    skipped: bool
    """Whether the gradient was not finite, which leaves all but the loss scale as it was."""
    aux: Tree = None
    """From `Loss.aux`, for the whole batch: scalars are averaged, rows are concatenated, and a `Sum` is added up."""
    lr: float | None = None
    """The rate applied, before any `lr_scale`: 0 if the update was skipped, and None if there are several or none."""
    weight: float = math.nan
    """What the loss is a mean over: the batch's rows, its labels, or its summed `Loss.weight`. It is 1 for a `Sum`."""
