"""Launching a step's all-gathers and reduce-scatters, which ranks may request in different orders.

Note [Prefetch order]. A header before each request would cost time, and nothing could be launched early. So at each
barrier, and before each backward pass, a rank proposes the requests that followed that point in its last step.
If all ranks propose the same, that is the prefetch order: they run it without headers, one all-gather ahead.
A rank that needs something else, or raises, first serves the rest of that order, and speaks at the next header.

Prefetching must not change a number. All-gathers cannot. Reductions could, by summing the ranks' gradients in other
groups, so backward gets a prefetch order only if all ranks are about to differentiate the same graph.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from fzero import torch_private
from fzero.runtime.backend.collective_check import PRE_BACKWARD, CollectiveChecker, Post, Request, digest, earliest
from fzero.runtime.backend.transport import Pending

GATHER, REDUCE = "gather", "reduce"


class Segment(NamedTuple):
    """The requests that one rank made between two barriers or pre-backwards."""

    requests: tuple[Request, ...]
    trusted: bool  # false if they differed the time before


History = dict[Any, Segment]


class Prefetcher:
    def __init__(
        self,
        checker: CollectiveChecker,
        start: Callable[[Request], Pending[Any]],
        expect: Callable[[tuple[int, ...]], None],
        history: History,
    ) -> None:
        """`start` launches a request's collectives. `history` is that of the last step of this kind.

        `expect` hears of a gather one request before it is launched.
        """
        self._checker, self._start, self._expect, self._history = checker, start, expect, history
        self.recorded: History = {}
        self.in_backward = 0  # the last microbatch whose backward any rank has begun
        self._graph = 0  # a digest of the graph that is being differentiated, or last was
        self._mark: tuple[int, int] | None = None
        self._made: list[Request] = []
        self._proposal: tuple[Request, ...] = ()
        self._agreed: deque[Request] = deque()
        self._prefetched: Pending[Any] | None = None

    def want(self, request: Request, order: tuple[int, ...]) -> Pending[Any]:
        """Launch `request`, or one that covers it, on all ranks. The lowest `order` goes first."""
        if self._checker.verdict is not None:
            raise self._checker.verdict
        self._made.append(request)
        if self._agreed and self._agreed[0] == request:
            return self._advance()
        self._drain()
        served = earliest(self._checker.post(Post(request, order)))
        assert served is not None
        return self._launch(served)

    def pre_backward(self, microbatch: int, graph: int, order: tuple[int, ...], level: int) -> None:
        """Wait for ranks that are still in this microbatch's forward pass. `graph` digests what comes next."""
        self._graph = graph
        mine = Post(Request(PRE_BACKWARD, (microbatch,)), order, self.pause(), level=level)
        posts = self._checker.post(mine)
        self.in_backward = microbatch
        self.resume(all((post.want, post.proposal) == (mine.want, mine.proposal) for post in posts))

    def pause(self) -> int:
        """End a segment, and return a digest of the prefetch order that this rank proposes next."""
        self._drain()
        if self._mark is not None:
            made, last = tuple(self._made), self._history.get(self._mark)
            self.recorded[self._mark] = Segment(made, trusted=last is None or last.requests == made)
        self._mark, self._made = (len(self.recorded), self._graph), []
        last = self._history.get(self._mark)
        self._proposal = last.requests if last is not None and last.trusted else ()
        return digest((self._graph, self._proposal)) if self._proposal else 0

    def resume(self, order_agreed: bool) -> None:
        if order_agreed:
            self._agreed.extend(self._proposal)
            self._prefetch()

    def serve(self, request: Request) -> None:
        if request.kind == PRE_BACKWARD:
            self.in_backward = request.items[0]
        else:
            self._wait(self._launch(request))

    def _advance(self) -> Pending[Any]:
        request = self._agreed.popleft()
        if request.kind != GATHER:
            return self._launch(request)
        pending, self._prefetched = self._prefetched, None
        assert pending is not None
        self._prefetch()
        return pending

    def _prefetch(self) -> None:
        """Launch the next agreed gather, ahead of any reduction before it: they share a communicator."""
        gathers = (request for request in self._agreed if request.kind == GATHER)
        if request := next(gathers, None):
            self._prefetched = self._launch(request)
        if request := next(gathers, None):
            with self._checker.committed(), torch_private.plain_operations():
                self._expect(request.items)

    def _drain(self) -> None:
        while self._agreed:
            self._wait(self._advance())

    def _launch(self, request: Request) -> Pending[Any]:
        with self._checker.committed(), torch_private.plain_operations():
            return self._start(request)

    def _wait(self, pending: Pending[Any]) -> None:
        with self._checker.committed(), torch_private.plain_operations():
            pending.wait()
