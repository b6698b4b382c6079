"""`nn.SyncBatchNorm` on fzero's collectives. Torch's own needs a GPU, and a process group that it can use at will."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fzero import torch_private
from fzero.comm.collectives import all_gather
from fzero.errors import UsageError
from fzero.runtime.grid import Axes
from fzero.runtime.rank import on_a_rank, running_rank
from fzero.training.axes import batch_axes
from fzero.training.precision import at_least_fp32


def synchronised(cls: type[nn.Module]) -> type[nn.Module]:
    """`cls`, with fzero's `SyncBatchNorm` in place of torch's. A subclass's `super().forward` reaches it too."""
    if cls is nn.SyncBatchNorm:
        return SyncBatchNorm
    if issubclass(cls, nn.SyncBatchNorm) and not issubclass(cls, SyncBatchNorm):
        return type(cls.__name__, (cls, SyncBatchNorm), {})
    return cls


class SyncBatchNorm(nn.SyncBatchNorm):
    """Normalises by the statistics of the microbatches that the ranks are running at this moment."""

    @torch_private.uncompiled
    def forward(self, input: Tensor) -> Tensor:
        if not on_a_rank() or not self.training:
            return super().forward(input)
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")
        grid = running_rank("apply").grid
        axes = batch_axes(grid)
        if self.process_group is not None and self.process_group.size() != grid.size(axes):
            raise UsageError(
                f"This SyncBatchNorm has a process_group of {self.process_group.size()} ranks, but fzero takes its "
                f"statistics over all {grid.size(axes)} that share the batch. Leave process_group as None."
            )
        momentum = self._count_batch()
        running = (self.running_mean, self.running_var) if self.track_running_stats else (None, None)
        if grid.size(axes) == 1:
            return F.batch_norm(input, *running, self.weight, self.bias, True, momentum, self.eps)

        x = input.to(at_least_fp32(input.dtype))
        count, mean, variance = _statistics(x, axes)
        with torch.no_grad():
            unbiased = variance * count / (count - 1).clamp(min=1)
            for buffer, value in zip(running, (mean, unbiased), strict=True):
                if buffer is not None:
                    buffer.copy_(buffer + momentum * (count > 1).double() * (value - buffer))
        scale = torch.rsqrt(variance + self.eps) * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        shape = (-1, *[1] * (x.ndim - 2))
        # In this form autograd keeps no other tensor of the input's size.
        return torch.addcmul(shift.to(x.dtype).view(shape), x, scale.to(x.dtype).view(shape)).to(input.dtype)

    def _count_batch(self) -> float:
        """Count this batch, and return its weight in the running statistics."""
        if not self.track_running_stats or self.num_batches_tracked is None:
            return 0.0
        self.num_batches_tracked.add_(1)
        return 1 / self.num_batches_tracked.item() if self.momentum is None else self.momentum


def _statistics(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, mean and biased variance over all ranks, in float64."""
    dims = [0, *range(2, x.ndim)]
    count = x.numel() // x.shape[1]
    # A rank with no values, such as one whose images have no boxes, still takes part in backward.
    variance, mean = torch.var_mean(x, dims, correction=0) if count else (x.sum(dims), x.sum(dims))
    own = torch.stack([torch.full_like(mean, count, dtype=torch.float64), mean.double(), variance.double()])
    counts, means, variances = all_gather({"SyncBatchNorm": own[None]}, axes)["SyncBatchNorm"].unbind(1)
    counts = counts.detach()
    fractions = counts / counts.sum(0).clamp(min=1)
    mean = (fractions * means).sum(0)
    return counts.sum(0), mean, (fractions * (variances + (means - mean).square())).sum(0)
