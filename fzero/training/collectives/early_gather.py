"""The one all-gather of stages 1 and 2, which is launched before forward and arrives behind its computation."""

from collections.abc import Collection

from torch import Tensor

from fzero import torch_private
from fzero.comm import bucketing
from fzero.runtime.backend.transport import Pending
from fzero.runtime.rank import Rank
from fzero.training.collectives.zeropp import ZeroPlusPlus

# Forward waits for the first bucket, so these are smaller than others.
_PARTS_OF_A_BUCKET = 8


class EarlyGather(dict[int, Pending[dict[int, Tensor]]]):
    """The collective that brings each leaf's full tensor, by position. It keeps the tensors that have arrived."""

    def __init__(self, rank: Rank, zeropp: ZeroPlusPlus, positions: Collection[int]) -> None:
        """Launch all of them, in the order in which the leaves were written, which is close to the order of use."""
        self._rank, table = rank, zeropp.table
        sizes = {p: table[p].full_bytes for p in sorted(positions, key=lambda position: table[position].order)}
        for bucket in bucketing.buckets(sizes, bucketing.BUCKET_BYTES // _PARTS_OF_A_BUCKET):
            self.update(dict.fromkeys(bucket, zeropp.all_gather(bucket, again=False)))
        for position in sizes:
            if table[position].two_hops:  # the wait launches the second hop, so all ranks must wait at one point
                self[position].wait()

    def add_arrived(self, position: int, full: Tensor) -> None:
        """Add a leaf that needs no collective."""
        self[position] = Pending(lambda: {position: full})

    def wait_for(self, position: int) -> Tensor:
        """The leaf's full tensor. Each rank may wait for it when it likes."""
        pending = self[position]
        if not pending.is_finished:
            with self._rank.checker.committed(), torch_private.plain_operations():
                pending.wait()
        return pending.wait()[position]
