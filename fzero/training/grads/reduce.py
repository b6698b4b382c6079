"""Starting each layer's reduce-scatter during backward, so that it overlaps the next layer's computation."""

import contextlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping

from torch import Tensor

from fzero.comm import bucketing
from fzero.training.collectives.prefetch import Prefetcher
from fzero.training.grads.sums import Gradients
from fzero.training.stacked.layers import leaf_and_layer

POOL_BYTES = 256 * 1024  # small gradients wait until there are this many bytes of them


class GradientReducer:
    """Receives full gradients from a backward pass, and asks for the reduce-scatter of those that are due."""

    def __init__(self, gradients: Gradients, prefetcher: Prefetcher, *, has_groups: bool) -> None:
        """A backend that `has_groups` sends many gradients in one launch with no copy, so more are worth pooling."""
        self._gradients, self._prefetcher = gradients, prefetcher
        affordable = min(gradients.spare_bytes, bucketing.BUCKET_BYTES) if has_groups else 0
        self._pool_bytes = max(POOL_BYTES, affordable)
        self.is_receiving = False
        self._due: Container[int] = ()
        self._factor: Tensor | None = None
        self._counts = True
        self._uses_left: Counter[int] | None = None
        self._pool: set[int] = set()
        self._pooled_bytes = 0

    @contextlib.contextmanager
    def receiving(self, due: Container[int], factor: Tensor | None = None, counts: bool = True) -> Iterator[None]:
        """Receive the gradients of one backward pass, times any `factor`. Unless it `counts`, they are dropped.

        Those of the leaves that are `due` are reduced at once. The others stay in full, for a later microbatch.
        """
        self._due, self._factor, self._counts = due, factor, counts
        self.is_receiving = True
        try:
            yield
        finally:
            self.is_receiving = False

    def expect_last(self, uses: Iterable[int]) -> None:
        """Note that the step's last backward pass comes next. `uses` has a leaf's position once for each use.

        After a leaf's last use, its shard need not wait for the end of backward to go to the other replicas.
        """
        self._uses_left = Counter(uses) if self._gradients.has_replicas else None

    def reduce_scatter(self, full_grads: Mapping[int, Tensor], *, has_all_uses: bool = False) -> None:
        """Add one layer's gradients to this rank's, and start summing the due ones over the ranks.

        They travel together. If they are small, they wait for more, or for `flush`.
        """
        if not self._counts:
            return
        if self._uses_left is not None:
            for position in full_grads:
                self._uses_left[position] = 0 if has_all_uses else self._uses_left[position] - 1
        self._gradients.accumulate(full_grads, self._factor)
        moving = self._gradients.unreduced(
            position for position in full_grads if leaf_and_layer(position)[0] in self._due
        )
        size = self._gradients.full_bytes(moving)
        if size >= self._pool_bytes:
            self._request(moving)
            return
        self._pool.update(moving)
        self._pooled_bytes += size
        if self._pooled_bytes >= self._pool_bytes:
            self.flush()

    def flush(self) -> None:
        """Start the reduce-scatter of the small gradients that are waiting."""
        waiting = self._gradients.unreduced(self._pool)
        self._pool, self._pooled_bytes = set(), 0
        if waiting:
            self._request(waiting)

    def _request(self, positions: list[int]) -> None:
        uses_left = self._uses_left
        is_last = uses_left is not None and all(uses_left[position] <= 0 for position in positions)
        self._prefetcher.reduce_scatter(positions, is_last=is_last)
