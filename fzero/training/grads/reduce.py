"""Starting each layer's reduce-scatter during backward, so that it overlaps the next layer's computation."""

import contextlib
from collections.abc import Container, Iterator, Mapping

from torch import Tensor

from fzero.training.collectives.prefetch import Prefetcher
from fzero.training.grads.sums import Gradients

POOL_BYTES = 256 * 1024  # small gradients wait until there are this many bytes of them


class GradientReducer:
    """Receives full gradients from a backward pass, and asks for the reduce-scatter of those that are due."""

    def __init__(self, gradients: Gradients, prefetcher: Prefetcher) -> None:
        self._gradients, self._prefetcher = gradients, prefetcher
        self.is_receiving = False
        self._due: Container[int] = ()
        self._factor: Tensor | None = None
        self._counts = True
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

    def reduce_scatter(self, full_grads: Mapping[int, Tensor]) -> None:
        """Add one layer's gradients to this rank's, and start summing the due ones over the ranks.

        They travel together. If they are small, they wait for more, or for `flush`.
        """
        if not self._counts:
            return
        self._gradients.accumulate(full_grads, self._factor)
        moving = self._gradients.unreduced(position for position in full_grads if position in self._due)
        size = self._gradients.full_bytes(moving)
        if size >= POOL_BYTES:
            self._prefetcher.reduce_scatter(moving)
            return
        self._pool.update(moving)
        self._pooled_bytes += size
        if self._pooled_bytes >= POOL_BYTES:
            self.flush()

    def flush(self) -> None:
        """Start the reduce-scatter of the small gradients that are waiting."""
        waiting = self._gradients.unreduced(self._pool)
        self._pool, self._pooled_bytes = set(), 0
        if waiting:
            self._prefetcher.reduce_scatter(waiting)
