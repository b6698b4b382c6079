"""Launching a step's all-gathers and reduce-scatters, which ranks may request in different orders.

Note [Prefetch order]. A header before each request would cost time, and nothing could be launched early. So at each
barrier, and before each backward pass, a rank proposes the requests that followed that point in its last step.
If all ranks propose the same, that is the prefetch order: they run it without headers, and all-gather ahead.
A rank that needs something else, or raises, first serves the rest of that order, and speaks at the next header.

Prefetching must not change a number. All-gathers cannot. Reductions could, by summing the ranks' gradients in other
groups, so backward gets a prefetch order only if all ranks are about to differentiate the same graph.

docs/internals.md draws this as a state machine.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fzero import torch_private
from fzero.runtime.backend.collective_check import PRE_BACKWARD, CollectiveChecker, Post, Request, digest, earliest
from fzero.runtime.backend.transport import Pending
from fzero.training.collectives.zeropp import ZeroPlusPlus
from fzero.training.grads.sums import Gradients

GATHER, REDUCE, LAST_REDUCE = "gather", "reduce", "last reduce"
_FORWARD, _BEFORE_BACKWARD, _BACKWARD = range(3)
_SMALL_PART = 8  # an all-gather is small if this many of it are less than the largest
_MOST_AHEAD = 4


class Segment(NamedTuple):
    """The requests that one rank made between two barriers or pre-backwards."""

    requests: tuple[Request, ...]
    trusted: bool  # false if they differed the time before


History = dict[tuple[int, int], Segment]  # by the segment's number in the step, and the digest of its graph


class Prefetcher:
    """Launches each request on all ranks in one order: early if it was expected, and after a header if not."""

    def __init__(
        self, checker: CollectiveChecker, zeropp: ZeroPlusPlus, gradients: Gradients, history: History
    ) -> None:
        """`history` is what the last step of this kind `recorded`."""
        self._checker, self._zeropp, self._gradients, self._history = checker, zeropp, gradients, history
        self.recorded: History = {}
        self._microbatch, self._phase = 0, _FORWARD
        self._graph = 0  # a digest of the graph that is being differentiated, or last was
        self._segment: tuple[int, int] | None = None  # the running one's key in the history
        self._made: list[Request] = []  # in this segment
        self._proposal: tuple[Request, ...] = ()
        self._agreed: deque[Request] = deque()  # the rest of the prefetch order
        # Its all-gathers, with their bytes: the next few, which have been launched, and the others.
        self._prefetched: deque[tuple[Pending[Any], int]] = deque()
        self._to_prefetch: deque[tuple[Request, int]] = deque()
        self._enough_bytes = 0

    def all_gather(self, positions: Sequence[int]) -> dict[int, Tensor]:
        """The full tensors of these leaves, and perhaps of others that another rank wanted with them."""
        pending = self._request(Request(GATHER, tuple(positions)))
        return self._wait(pending)

    def reduce_scatter(self, positions: Sequence[int], *, is_last: bool) -> None:
        """Start summing these leaves' gradients over the ranks, and if it `is_last` then over the replicas too."""
        self._request(Request(LAST_REDUCE if is_last else REDUCE, tuple(positions)))

    def begin_forward(self, microbatch: int) -> None:
        self._microbatch, self._phase = microbatch, _FORWARD

    def pre_backward(self, graph: int, level: int) -> None:
        """Wait for the ranks that are still in this microbatch's forward pass. `graph` digests what comes next."""
        self._graph = graph
        request = Request(PRE_BACKWARD, (self._microbatch,))
        mine = Post(request, (self._microbatch, _BEFORE_BACKWARD), self.pause(), level=level)
        posts = self._checker.post(mine)
        self._gradients.begin_round(self._microbatch)
        self.resume(all((post.want, post.proposal) == (mine.want, mine.proposal) for post in posts))
        self._phase = _BACKWARD

    def pause(self) -> int:
        """End a segment, and return a digest of the prefetch order that this rank proposes for the next."""
        self._drain()
        if self._segment is not None:
            made = tuple(self._made)
            last = self._history.get(self._segment)
            self.recorded[self._segment] = Segment(made, trusted=last is None or last.requests == made)
        self._segment = len(self.recorded), self._graph
        self._made = []
        last = self._history.get(self._segment)
        self._proposal = last.requests if last is not None and last.trusted else ()
        return digest((self._graph, self._proposal)) if self._proposal else 0

    def resume(self, order_agreed: bool) -> None:
        """Start the next segment, with prefetching if all ranks proposed the same order."""
        if order_agreed:
            self._agreed.extend(self._proposal)
            table = self._zeropp.table
            gathers = [request for request in self._proposal if request.kind == GATHER]
            sizes = [sum(table[position].full_bytes for position in request.items) for request in gathers]
            self._to_prefetch.extend(zip(gathers, sizes, strict=True))
            self._enough_bytes = max(sizes, default=0) // _SMALL_PART
            self._prefetch()

    def serve(self, request: Request) -> None:
        """Take part in another rank's request."""
        if request.kind == PRE_BACKWARD:
            self._gradients.begin_round(request.items[0])
        else:
            self._wait(self._launch(request))

    def _request(self, request: Request) -> Pending[Any]:
        """Launch `request`, or one that covers it, on all ranks."""
        if self._checker.verdict is not None:
            raise self._checker.verdict
        self._made.append(request)
        if self._agreed and self._agreed[0] == request:
            return self._advance()
        self._drain()
        served = earliest(self._checker.post(Post(request, self._priority(request))))
        assert served is not None
        return self._launch(served)

    def _priority(self, request: Request) -> tuple[int, ...]:
        """A key that sorts the requests of different ranks, so that those of a rank that is behind come first.

        It depends on this step alone. Otherwise the grouping of a gradient's sum, and so its rounding, would depend on
        the steps before.
        """
        order = min(self._zeropp.table[position].order for position in request.items)
        return self._microbatch, self._phase, order if self._phase == _FORWARD else -order, int(request.kind != GATHER)

    def _advance(self) -> Pending[Any]:
        """Take the next request of the prefetch order."""
        request = self._agreed.popleft()
        if request.kind != GATHER:
            return self._launch(request)
        pending, _ = self._prefetched.popleft()
        self._prefetch()
        return pending

    def _prefetch(self) -> None:
        """Launch the next agreed gather, ahead of any reduction before it: they share a communicator.

        A small one, such as a final norm, has too little computation to hide the next. So that sets off too.
        """
        while self._to_prefetch and len(self._prefetched) < _MOST_AHEAD:
            if sum(size for _, size in self._prefetched) > self._enough_bytes:
                break
            request, size = self._to_prefetch.popleft()
            self._prefetched.append((self._launch(request), size))
        if self._to_prefetch and self._zeropp.has_offloaded:
            with self._checker.committed(), torch_private.plain_operations():
                self._zeropp.load_offloaded(self._to_prefetch[0][0].items)

    def _drain(self) -> None:
        """Run the rest of the prefetch order, which the other ranks may be following."""
        while self._agreed:
            self._wait(self._advance())

    def _launch(self, request: Request) -> Pending[Any]:
        with self._checker.committed(), torch_private.plain_operations():
            if request.kind == GATHER:
                return self._zeropp.all_gather(request.items, again=True)
            return self._gradients.start_reduce(request.items, is_last=request.kind == LAST_REDUCE)

    def _wait(self, pending: Pending[Any]) -> Any:
        with self._checker.committed(), torch_private.plain_operations():
            return pending.wait()
