"""From the whole gradients that backward makes, to each rank's block of their sum."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from fzero.ranks.rank import Rank
from fzero.ranks.transport import Pending
from fzero.spmd import moves
from fzero.spmd.layout import Layout
from fzero.training.stages import batch_axes

POOL_BYTES = 256 * 1024  # small gradients wait until there are this many bytes of them


class Gradients:
    def __init__(
        self,
        rank: Rank,
        layouts: Mapping[int, Layout],
        dtypes: Mapping[int, torch.dtype],
        ask: Callable[[tuple[int, ...]], object] | None,
    ) -> None:
        """`dtypes` are those of the sums. `ask` reduces some once the ranks agree to; without it, all wait."""
        self._rank, self._layouts, self._ask = rank, layouts, ask
        self._dtypes = dtypes
        self._wholes: dict[int, Tensor] = {}
        self._blocks: dict[int, Tensor] = {}
        self._pool: dict[int, None] = {}
        self._pooled_bytes = 0
        self._in_flight: Pending[dict[int, Tensor]] | None = None

    def add(self, grads: Mapping[int, Tensor]) -> None:
        """Take gradients of this rank's loss. Several at once are a unit, and travel together."""
        for position, grad in grads.items():
            grad = grad.detach().to_dense().to(self._dtypes[position])
            self._wholes[position] = self._wholes[position] + grad if position in self._wholes else grad
        moving = [position for position in grads if self._layouts[position].ranks > 1]
        if self._ask is None or not moving:
            return
        if len(moving) > 1 or self._wholes[moving[0]].nbytes >= POOL_BYTES:
            self._ask(tuple(sorted(moving)))
            return
        self._pool[moving[0]] = None
        self._pooled_bytes += self._wholes[moving[0]].nbytes
        if self._pooled_bytes >= POOL_BYTES:
            self.flush()

    def flush(self) -> None:
        waiting = tuple(sorted(position for position in self._pool if position in self._wholes))
        self._pool, self._pooled_bytes = {}, 0
        if waiting and self._ask is not None:
            self._ask(waiting)

    def start_reduce(self, positions: Collection[int]) -> Pending[dict[int, Tensor]]:
        """Send what this rank has of these leaves, or zeros. One reduction is in flight at a time."""
        self._land()
        wholes = {p: self._wholes.pop(p) if p in self._wholes else self._zeros(p, whole=True) for p in positions}
        self._in_flight = moves.reduce_scatter(self._rank, wholes, self._layouts)
        return self._in_flight

    def finish(self) -> dict[int, Tensor]:
        """Reduce whatever is left, on all ranks together. An unused leaf gets zeros."""
        rank = self._rank
        if self._ask is None:
            sharded = {p: self._layouts[p] for p in self._dtypes if self._layouts[p].ranks > 1}
            sizes = {p: x.ranks * x.row_length * self._dtypes[p].itemsize for p, x in sharded.items()}
            for bucket in moves.buckets(sizes):
                self.start_reduce(bucket)
        self._land()
        self._blocks.update(_unaliased(self._wholes))  # of leaves that are not split
        self._wholes = {}
        blocks = {p: self._blocks.pop(p) if p in self._blocks else self._zeros(p, whole=False) for p in self._dtypes}

        copies: dict[tuple[str, ...], dict[int, Tensor]] = {}
        for position, block in blocks.items():
            along = tuple(axis for axis in batch_axes(rank.grid) if axis not in self._layouts[position].axes)
            copies.setdefault(along, {})[position] = block
        for along, tensors in copies.items():
            moves.all_reduce(rank, tensors, along)
        return blocks

    def _land(self) -> None:
        if self._in_flight is not None:
            blocks, self._in_flight = self._in_flight.wait(), None
            for position, block in blocks.items():
                self._blocks[position] = self._blocks[position].add_(block) if position in self._blocks else block

    def _zeros(self, position: int, whole: bool) -> Tensor:
        layout = self._layouts[position]
        shape = layout.shape if whole else layout.block_shape(self._rank.index)
        return torch.zeros(shape, dtype=self._dtypes[position], device=self._rank.device)


def _unaliased(grads: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Autograd may give two leaves views of one tensor, and these are about to be written to."""
    owned, storages = {}, set()
    for position, grad in grads.items():
        shared = grad.untyped_storage() in storages
        storages.add(grad.untyped_storage())
        owned[position] = grad.clone(memory_format=torch.contiguous_format) if shared else grad.contiguous()
    return owned
