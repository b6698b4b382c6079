"""Requests: the gathers and reductions of a step, which ranks may need in different orders.

Note [Windows]. A header for each request would cost time and forbid prefetching. So at each mark (a barrier,
or the turn from forward to backward) a rank proposes the requests that followed that mark in its last step.
If all propose the same, they are committed to that window, and run it without headers. A rank that needs
something else, or raises, first serves the rest of the window, and speaks at the next header.

A window must not change a number. Gathers cannot. Reductions could, by summing the ranks' gradients in other
groups, so a window for backward opens only if all ranks are about to differentiate the same graph.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from fzero import torch_private
from fzero.runtime.backend.collective_check import TURN, CollectiveChecker, Post, Request, digest, earliest
from fzero.runtime.backend.transport import Pending

GATHER, REDUCE = "gather", "reduce"


class Segment(NamedTuple):
    """The requests that one rank made between two marks."""

    requests: tuple[Request, ...]
    trusted: bool  # false if they differed the time before


History = dict[Any, Segment]


class Requests:
    def __init__(
        self,
        checker: CollectiveChecker,
        start: Callable[[Request], Pending[Any]],
        expect: Callable[[tuple[int, ...]], None],
        history: History,
    ) -> None:
        """`start` launches a request's collectives. `history` is that of the last step of this kind.

        `expect` hears of a gather one turn before it is launched.
        """
        self._checker, self._start, self._expect, self._history = checker, start, expect, history
        self.recorded: History = {}
        self.turned = 0  # the last microbatch in which any rank has turned to backward
        self._graph = 0  # a digest of the graph that is being differentiated, or last was
        self._mark: tuple[int, int] | None = None
        self._made: list[Request] = []
        self._proposal: tuple[Request, ...] = ()
        self._window: deque[Request] = deque()
        self._prefetched: Pending[Any] | None = None

    def want(self, request: Request, order: tuple[int, ...]) -> Pending[Any]:
        """Launch `request`, or one that covers it, on all ranks. The lowest `order` goes first."""
        if self._checker.verdict is not None:
            raise self._checker.verdict
        self._made.append(request)
        if self._window and self._window[0] == request:
            return self._advance()
        self._drain()
        served = earliest(self._checker.post(Post(request, order)))
        assert served is not None
        return self._launch(served)

    def turn(self, microbatch: int, graph: int, order: tuple[int, ...], level: int) -> None:
        """Wait for ranks that are still in this microbatch's forward pass. `graph` digests what comes next."""
        self._graph = graph
        mine = Post(Request(TURN, (microbatch,)), order, self.pause(), level=level)
        posts = self._checker.post(mine)
        self.turned = microbatch
        self.resume(all((post.want, post.window) == (mine.want, mine.window) for post in posts))

    def pause(self) -> int:
        """End a segment, and return a digest of the window that this rank proposes next."""
        self._drain()
        if self._mark is not None:
            made, last = tuple(self._made), self._history.get(self._mark)
            self.recorded[self._mark] = Segment(made, trusted=last is None or last.requests == made)
        self._mark, self._made = (len(self.recorded), self._graph), []
        last = self._history.get(self._mark)
        self._proposal = last.requests if last is not None and last.trusted else ()
        return digest((self._graph, self._proposal)) if self._proposal else 0

    def resume(self, window_agreed: bool) -> None:
        if window_agreed:
            self._window.extend(self._proposal)
            self._prefetch()

    def serve(self, request: Request) -> None:
        if request.kind == TURN:
            self.turned = request.items[0]
        else:
            self._wait(self._launch(request))

    def _advance(self) -> Pending[Any]:
        request = self._window.popleft()
        if request.kind != GATHER:
            return self._launch(request)
        pending, self._prefetched = self._prefetched, None
        assert pending is not None
        self._prefetch()
        return pending

    def _prefetch(self) -> None:
        """Launch the window's next gather, ahead of any reduction before it: they share a communicator."""
        gathers = (request for request in self._window if request.kind == GATHER)
        if request := next(gathers, None):
            self._prefetched = self._launch(request)
        if request := next(gathers, None):
            with self._checker.committed(), torch_private.plain_operations():
                self._expect(request.items)

    def _drain(self) -> None:
        while self._window:
            self._wait(self._advance())

    def _launch(self, request: Request) -> Pending[Any]:
        with self._checker.committed(), torch_private.plain_operations():
            return self._start(request)

    def _wait(self, pending: Pending[Any]) -> None:
        with self._checker.committed(), torch_private.plain_operations():
            pending.wait()
