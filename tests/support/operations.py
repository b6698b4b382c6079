"""Counting the operations that the ranks run, and the tensors that those make."""

import collections
import gc
import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.meshes import each_rank


class Counts(NamedTuple):
    calls: collections.Counter  # by the operation's name
    largest: int  # the bytes of the largest storage
    peak: int  # the most bytes that were alive at once


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.live, self.largest, self.peak = collections.Counter(), weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls[func.overloadpacket.__name__] += 1
        if type(result) is torch.Tensor and not result.is_meta and not func.is_view:
            self.live.add(result.untyped_storage())
            self.largest = max(self.largest, result.untyped_storage().nbytes())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def _start(rank):
    rank.counting = Counting().__enter__()
    gc.disable()  # memory that waits for the collector is memory held


def _stop(rank):
    rank.counting.__exit__(None, None, None)
    gc.enable()
    return Counts(rank.counting.calls, rank.counting.largest, rank.counting.peak)


def counts_of(call, mesh):
    """The `Counts` of the first rank during `call()`."""
    each_rank(mesh, _start)
    try:
        call()
    finally:
        counts = each_rank(mesh, _stop)
    return counts[0]
