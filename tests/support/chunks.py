"""Small chunks of logits, and how many logits are alive at once."""

import contextlib
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fzero.nn.losses import cross_entropy
from tests.support.meshes import each_rank


def _resize(rank, logits):
    cross_entropy.CPU_CHUNK_LOGITS = logits


@contextlib.contextmanager
def chunks_of(logits, mesh=None):
    """In this process, and on the ranks of `mesh`."""

    def resize(logits):
        _resize(None, logits)
        if mesh is not None:
            each_rank(mesh, _resize, logits)

    usual = cross_entropy.CPU_CHUNK_LOGITS
    resize(logits)
    try:
        yield
    finally:
        resize(usual)


class Footprint(TorchDispatchMode):
    """The elements of the largest new tensor, the most that were alive at once, and the matrix products."""

    def __init__(self):
        super().__init__()
        self.largest = self.peak = self.products = 0
        self._alive = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and not x.is_meta and not x._is_zerotensor():
                self._alive[x.untyped_storage()] = x.untyped_storage().nbytes() // x.element_size()
                self.products += func.overloadpacket.__name__ in ("mm", "addmm", "bmm") and x.numel() > 0
        self.largest = max([self.largest, *self._alive.values()])
        self.peak = max(self.peak, sum(self._alive.values()))
        return result
