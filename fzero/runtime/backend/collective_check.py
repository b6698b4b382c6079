"""The collective check: ranks compare what they are about to do before any data moves.

Each rank sends a post that says what it wants, on one CPU group that spans the mesh. The exchange starts with a header,
which is one all-reduce of the posts' digests; the posts themselves travel only when the digests differ. A rank is then
in one of three situations, and all ranks draw the same conclusion from the same posts:

- It has failed. All ranks raise.
- It has a request, such as a gather of weights. All ranks serve the earliest request, and post again.
- It waits at a barrier, such as an explicit collective. Once all do, they must be at the same one.
"""

import contextlib
import dataclasses
import hashlib
import pickle
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from fzero.errors import (
    CheckpointError,
    Error,
    MeshError,
    MismatchError,
    NotATensorError,
    OutOfMemoryError,
    RankError,
    UsageError,
    is_out_of_memory,
)
from fzero.runtime import signals
from fzero.runtime.backend.launch_counts import Stranded
from fzero.runtime.backend.transport import Transport
from fzero.runtime.grid import by_value, name_ranks
from fzero.runtime.serialization import pickling
from fzero.runtime.user_frames import call_site, users_traceback

_OTHER_FAILURES_SHOWN = 8
PRE_BACKWARD = "pre-backward"  # the request to start backward, which needs no serving


class Request(NamedTuple):
    """A collective that one rank needs, such as a gather. Every rank can take part, whether or not it needs it."""

    kind: str
    items: tuple[int, ...]

    def covers(self, other: Any) -> bool:
        """Whether serving this request also serves `other`."""
        return isinstance(other, Request) and self.kind == other.kind and set(other.items) <= set(self.items)


class Failure(NamedTuple):
    """An exception on one rank, in the form in which the other ranks are told of it."""

    kind: type[Any]
    message: str
    summary: str


_STRANDED = Failure(Stranded, "", "")


class Withdrawn(RankError):
    """A call was withdrawn before it began, so that a signal handler can run first."""


class Post(NamedTuple):
    """What one rank tells the others in one round of the check."""

    want: str | Request | Failure  # a string names a barrier
    detail: Any = None  # may differ between ranks; for a request, how early it is
    proposal: int = 0  # a digest of the requests that this rank expects next
    where: str = ""
    hint: str = ""
    level: int = 0  # of which all ranks learn the highest
    checksums: Any = None  # see `Comparison`


@dataclasses.dataclass
class UserCollectives:
    """The collectives that the user's function has called, so far in this call or microbatch."""

    phase: str = ""  # of a step, such as " in microbatch 0"; ranks must make each collective in the same one
    count: int = 0
    axes: set[str] = dataclasses.field(default_factory=set)  # over which they have moved data
    axes_without_grad: set[str] = dataclasses.field(default_factory=set)  # over which one ran unseen by autograd
    forbidden_by: str | None = None  # the running transform, if its function may not call any


class Server(Protocol):
    """The part of a step that serves requests: see prefetch.py."""

    def pause(self) -> int: ...
    def serve(self, request: Request) -> None: ...
    def resume(self, order_agreed: bool) -> None: ...


class Comparison(Protocol):
    """Values that must be equal on all ranks. Their checksums are sent with a barrier, which saves a header."""

    checksums: Any

    def verify(self, everyone: list[Any]) -> None: ...


class CollectiveChecker:
    """One rank's side of the check: its barriers, its requests and the reporting of failures."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.headers = self._highest_level = 0
        self.reset()

    def reset(self) -> None:
        """Clear the state that belongs to one call."""
        self.server: Server | None = None
        self.comparison: Comparison | None = None  # for the next barrier; all ranks have one, or none has
        # Once all ranks have raised, none posts again in this call, even if the user's code catches the error.
        self.verdict: Error | None = None
        self.level = 0  # the highest `Post.level` of the first pre-backward at which any was above 0
        self.loss_on_failure = ""  # what a failure from here on costs, for its message
        self._failure: Failure | None = None  # this rank's own
        self._has_passed_a_barrier = False

    def barrier(self, name: str, detail: Any = None, *, where: str = "", hint: str = "") -> list[Any]:
        """Wait until all ranks are here, and return each one's `detail`."""
        proposal = self.server.pause() if self.server else 0
        comparison, self.comparison = self.comparison, None
        checksums = None if comparison is None else comparison.checksums
        posts = self.post(Post(name, detail, proposal, where or call_site(), hint, checksums=checksums))
        if self.server:
            self.server.resume(all(post.proposal == proposal for post in posts))
        if comparison is not None:
            comparison.verify([post.checksums for post in posts])
        return [post.detail for post in posts]

    def post(self, mine: Post) -> list[Post]:
        """Send `mine`, and return all ranks' posts from the round that grants it. Until then, serve other requests."""
        while True:
            posts = self._exchange(mine)
            if any(isinstance(post.want, Failure) for post in posts):
                raise self._conclude_failure(posts)
            request = earliest(posts)
            if request is None:
                if all(post.want == mine.want for post in posts):
                    self._has_passed_a_barrier = True
                    return posts
                if self._has_passed_a_barrier or not self._some_withdraw():
                    raise self.conclude(_mismatch_of(posts))
                continue
            if request.kind == PRE_BACKWARD:
                self.level = self.level or self._highest_level
            if request.covers(mine.want):
                return posts
            if self.server is None:
                raise self.conclude(MeshError("Ranks have fallen out of step, which is a bug in fzero."))
            self.server.serve(request)

    def _some_withdraw(self) -> bool:
        """Whether a mismatch at the start of a call is due to a signal, so that other ranks withdraw their call.

        A signal may find some ranks at the start of a call, and others before it. The former raise `Withdrawn` here.
        """
        deadline = time.monotonic() + signals.SPREAD_SECONDS
        while True:
            urgency = signals.urgency()
            is_expected = signals.expects_warning() and time.monotonic() < deadline
            posts = self._exchange(Post("whether a signal has arrived", (urgency, is_expected)))
            urgencies, still_expected = zip(*(post.detail for post in posts), strict=True)
            if urgency > 0 and urgency == max(urgencies):
                raise self.conclude(Withdrawn("A signal has arrived."))
            if any(urgencies) or not any(still_expected):
                return any(urgencies)
            time.sleep(0.05)

    def fail(self, error: BaseException) -> Error:
        """Tell the other ranks of `error`, and return the error that all of them raise."""
        if self.verdict is None and self.server and not isinstance(error, Stranded):
            self._failure = self._described(error)
            if is_out_of_memory(error):
                # The rest of the prefetch order needs room, and the traceback holds all activations.
                traceback.clear_frames(error.__traceback__)
            with contextlib.suppress(Error):  # which is then the verdict
                self.server.pause()
        return self._stop(error)

    def _stop(self, error: BaseException) -> Error:
        """Launch nothing more, and post the failure. See Note [Stranded ranks]."""
        if self.verdict is not None:
            return self.verdict
        self.transport.launches.has_stopped = True
        return self._conclude_failure(self._exchange(Post(self._failure or self._described(error))))

    def _described(self, error: BaseException) -> Failure:
        if isinstance(error, Stranded):
            return _STRANDED
        summary = "".join(traceback.format_exception_only(error)).strip()
        # Any other subclass may have another constructor.
        if type(error) in (UsageError, NotATensorError, MismatchError, CheckpointError):
            kind, lines = type(error), [str(error)]
        elif is_out_of_memory(error):
            kind, lines = OutOfMemoryError, ["Ran out of memory.", users_traceback(error)]
        else:
            kind, lines = RankError, [users_traceback(error)]
        return Failure(kind, "\n".join(filter(None, [*lines, self.loss_on_failure])), summary)

    def _conclude_failure(self, posts: list[Post]) -> Error:
        """Compare the ranks' launch counts after a failure, and return the error that all of them raise."""
        launches = self.transport.launches
        tallies = [post.detail for post in self._exchange(Post("the end of a failure", launches.tally()))]
        self.transport.needs_new_groups = launches.end_failure(tallies)
        return self.conclude(_failure_of(posts))

    def must_raise(self, error: Exception) -> bool:
        """Whether an error in a trial run of the user's code must propagate, because it ends the whole call."""
        return self.verdict is not None or isinstance(error, MeshError | Stranded) or is_out_of_memory(error)

    def conclude(self, error: Error) -> Error:
        """Record an error that every rank is raising at this same point."""
        self.verdict = error
        return error

    @contextlib.contextmanager
    def committed(self) -> Iterator[None]:
        """Wrap collectives that all ranks are committed to launching.

        An error in the block ends the call on all ranks, even if the user's code catches it.
        """
        try:
            yield
        except MeshError as error:
            raise self.conclude(error) from error.__cause__
        except (Exception, signals.Interrupted) as error:
            if self._stop(error) is error:
                raise
            raise self._stop(error) from error  # the same verdict; in a variable, it would make a cycle

    def _exchange(self, mine: Post) -> list[Post]:
        """Run one round of the check, and return every rank's post."""
        if self.verdict is not None:
            raise self.verdict
        self.headers += 1
        message = pickling.dumps(mine)
        # Equal requests need no order.
        summary = digest((mine.want, mine.proposal)) if isinstance(mine.want, Request) else 0
        summary = summary or digest(pickling.dumps((mine.want, mine.proposal, mine.detail, mine.checksums)))
        try:
            # With the negated digest, one maximum gives both the highest digest and the lowest.
            header = [summary, -summary, len(message), mine.level]
            high, negated_low, longest, self._highest_level = self.transport.maximum_of_headers(header)
            if high == -negated_low:
                return [mine] * self.transport.grid.size()
            messages = self.transport.gather_messages(message, longest)
        except MeshError as error:
            raise self.conclude(error) from error.__cause__
        except Exception as error:  # the others are left inside this header
            cause = f"Rank {self.transport.rank} failed while the ranks were agreeing, so the mesh is closed"
            raise self.conclude(MeshError(f"{cause}: {error!r}")) from error
        if messages is None:
            size = f"{longest * self.transport.grid.size():,} bytes"
            raise self.conclude(
                OutOfMemoryError(f"A rank ran out of memory on the host for all ranks' results, {size}.")
            )
        return [pickle.loads(message) for message in messages]


def earliest(posts: list[Post]) -> Request | None:
    """The request among `posts` that is to be served first, if there is any."""
    requests = [(post.detail, post.want) for post in posts if isinstance(post.want, Request)]
    return min(requests)[1] if requests else None


def digest(value: Any) -> int:
    """63 bits that are the same in every process for equal bytes, or for values with equal reprs."""
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1


def _failure_of(posts: list[Post]) -> Error:
    """The error that reports the failures among `posts`: the first in full, and the others in a line each."""
    failures = by_value({rank: post.want for rank, post in enumerate(posts) if isinstance(post.want, Failure)})
    failures.pop(_STRANDED, None)
    (first, ranks), *others = failures.items()
    if not issubclass(first.kind, RankError) and len(ranks) == len(posts):
        return first.kind(first.message)
    lines = [f"On {name_ranks(ranks)}: {first.message}"]
    lines += [f"Also, on {name_ranks(r)}: {other.summary}" for other, r in others[:_OTHER_FAILURES_SHOWN]]
    if rest := [rank for _, ranks in others[_OTHER_FAILURES_SHOWN:] for rank in ranks]:
        lines.append(f"Further errors were raised on {name_ranks(rest)}.")
    return first.kind("\n".join(lines))


def _mismatch_of(posts: list[Post]) -> Error:
    """The error for ranks that wait at different barriers."""
    lines = ["Collective mismatch: the ranks made different calls, so no data was moved:"]
    for (want, where), ranks in by_value({rank: (post.want, post.where) for rank, post in enumerate(posts)}).items():
        lines.append(f"  {name_ranks(ranks)}: {want}" + (f", at {where}" if where else ""))
    lines.append("All ranks must make the same calls, in the same order, with matching arguments.")
    return MismatchError("\n".join([*lines, *dict.fromkeys(post.hint for post in posts if post.hint)]))
