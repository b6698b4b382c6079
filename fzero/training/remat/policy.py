"""Which calls of layers `remat=` recomputes."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from fzero import torch_private
from fzero.runtime.rank import Rank, current_rank
from fzero.training.remat.recompute import Recomputation
from fzero.training.remat.snapshot import SavedCall

T = TypeVar("T")

NO_LAYERS = (
    "the loss has no layers. They are the blocks that a module keeps in a list or a Sequential, and the functions "
    "that are wrapped in fz.gathered"
)
_TRANSFORMED = "they run under a torch.func transform or forward mode, or use a transform. There, use fz.remat"


class RematPolicy:
    """The state of `remat=` during one call on a rank."""

    def __init__(self) -> None:
        self.share = 0.0
        self.has_layers = False
        self.why_kept = ""  # why some layer that was due could not be recomputed
        self.is_choosing = False  # true while the loss runs, outside any layer
        self._calls = 0
        self._without_memory: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self._recomputations: weakref.WeakSet[Recomputation] = weakref.WeakSet()

    @contextlib.contextmanager
    def forward_pass(self, rank: Rank, without_memory: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Choose among the layers of one run of the loss. The backward pass of the run before it is over."""
        if self.share:
            self._release()
            rank.after_use.callback(self._release)
            self._calls, self._without_memory = 0, without_memory
        with self._choosing(self.share > 0):
            yield

    def _release(self) -> None:
        while self._recomputations:
            self._recomputations.pop().release()

    @contextlib.contextmanager
    def _choosing(self, is_choosing: bool) -> Iterator[None]:
        before, self.is_choosing = self.is_choosing, is_choosing
        try:
            yield
        finally:
            self.is_choosing = before

    def run(self, rank: Rank, owner: Any, f: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Call a layer, and drop its activations if it is due."""
        self.has_layers = True
        call = functools.partial(f, *args, **kwargs)
        with self._choosing(False):
            if not torch.is_grad_enabled() or torch_private.in_checkpoint() or not self._is_due():
                return call()
            if torch_private.in_transform() or torch_private.in_dual_level():
                return self._keep(call, _TRANSFORMED)
            snapshot = SavedCall(f, args, kwargs, owner)
            if snapshot.iterators:
                return self._keep(call, f"they can reach an iterator, {snapshot.iterators[0]}, which cannot be rewound")

            name = getattr(owner, "__qualname__", type(owner).__name__)
            recomputation, collectives = Recomputation(name, snapshot, self._without_memory), rank.collectives.count
            self._recomputations.add(recomputation)
            try:
                result = recomputation.run(call)
            except RuntimeError as error:
                if "saved tensor hooks" not in str(error):  # else the layer uses torch.func, which refuses them
                    raise
            else:
                # Ranks whose branches differ would stop at different points, and miss one another's collectives.
                recomputation.may_stop_early = rank.collectives.count == collectives
                return result
            snapshot.rewind()
            return self._keep(call, _TRANSFORMED)

    def _is_due(self) -> bool:
        """Count a call. Those that are due are evenly spread, from the first, since their number is not known yet."""
        before, after = (math.ceil(round(calls * self.share, 9)) for calls in (self._calls, self._calls + 1))
        self._calls += 1
        return after > before

    def _keep(self, call: Callable[[], T], why: str) -> T:
        self.why_kept = why
        return call()


def is_recomputing_layers() -> bool:
    """Whether the running call has `remat=`."""
    rank = current_rank()
    return rank is not None and rank.call_state(RematPolicy).share > 0


@torch_private.uncompiled
def run_layer(owner: Any, f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`f(*args, **kwargs)`, which runs the layer `owner`. With `remat=`, backward may run it again, with its gather."""
    rank = current_rank()
    if rank is None or not (policy := rank.call_state(RematPolicy)).is_choosing:
        return f(*args, **kwargs)
    return policy.run(rank, owner, f, args, kwargs)
