"""Finding out why a wait does not end. The backends' own errors name no rank.

A rank that has waited too long, or whose backend has failed, polls the other ranks. Each rank's failure detector
answers with where its program is, and so all ranks write the same report.
"""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from fzero.errors import MeshError
from fzero.runtime.backend.failure_detector import DIED, FailureDetector, Notice
from fzero.runtime.grid import by_value, name_ranks
from fzero.runtime.user_frames import call_site

T = TypeVar("T")

LEFT, ALARM, WAITING, RUNNING, STOPPED = "left", "alarm", "waiting", "running", "stopped"

ANSWER_SECONDS = 1.0
# A rank may leave as soon as a job's last header ends for it, which is a moment before it does for the others.
_LAST_HEADER_SECONDS = 2.0
_LONGEST_REASON = 8000


class Watchdog:
    """Ends a wait on the backend that will never finish, with an error that names the ranks at fault."""

    def __init__(self, rank: int, size: int, detector: FailureDetector, timeout: float) -> None:
        self._rank, self._size, self._detector, self.timeout = rank, size, detector, timeout
        self._thread = threading.get_ident()
        self._call = ""
        self._waiting_since: float | None = None
        self._first_loss: float | None = None
        self._answered = False  # an alarm was raised, and this rank has said where it is
        self.device_waits = False  # the monitor has seen the GPU stand still behind a collective
        self.stopped: dict[int, dict[int, Any]] = {}  # by failure and by rank: see Note [Stranded ranks]

    @property
    def is_in_call(self) -> bool:
        return bool(self._call)

    def begin(self, call: str) -> None:
        """Note the call that this rank is in, or "" between calls."""
        self._thread, self._call = threading.get_ident(), call

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Wrap a wait on the backend, and explain its errors. The block must call `check` as it waits."""
        self._waiting_since = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            raise self._report(f"The backend failed on rank {self._rank}: {error}") from error
        finally:
            self._waiting_since = None

    def run_watched(self, work: Callable[[], T]) -> T:
        """Run `work` on another thread, and wait for it here, where deaths and Ctrl-C are noticed.

        This is for work that blocks until all ranks have done it, such as making process groups.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        with self.waiting():
            threading.Thread(target=run, name="fzero start-up", daemon=True).start()
            while not wait([outcome], 0.1).done:
                self.check()
            return outcome.result()

    def check(self) -> None:
        """Raise a `MeshError` if the current wait should be given up."""
        assert self._waiting_since is not None
        if self.should_stop_waiting(self._waiting_since):
            raise self._report("")

    def should_stop_waiting(self, since: float) -> bool:
        """Whether to give up a wait that began at `since`: a rank is lost, an alarm was raised, or time is up."""
        now = time.monotonic()
        lost = self._first_loss is not None and now - self._first_loss > _LAST_HEADER_SECONDS
        return lost or self._answered or now - since > self.timeout

    def require_no_alarm(self) -> None:
        """Raise a `MeshError` if any rank has raised the alarm."""
        if self._answered:
            raise self._report("")

    def gone(self) -> set[int]:
        """The ranks that have died or left."""
        return {*self._detector.heard(DIED), *self._detector.heard(LEFT)}

    def announce_stop(self, failure: int, tally: Any) -> None:
        """Send this failed rank's launch counts to the others. See Note [Stranded ranks]."""
        self._detector.spread(Notice(self._rank, f"{STOPPED} {failure}", json.dumps(tally)))

    def poll_ranks(self, backend_error: str) -> None:
        """Raise the alarm, at which every rank says where it is."""
        if not self._answered:
            self._detector.spread(Notice(self._rank, ALARM, backend_error))
            self._answer()

    def react(self, notice: Notice) -> None:
        """Take in a notice about another rank. This runs on the failure detector's thread."""
        if notice.kind in (DIED, LEFT) and self._first_loss is None:
            self._first_loss = time.monotonic()
        if notice.kind.startswith(STOPPED):
            self.stopped.setdefault(int(notice.kind.removeprefix(STOPPED)), {})[notice.rank] = json.loads(notice.text)
        if notice.kind == ALARM:
            self._answer()

    def leave(self, farewell: str) -> None:
        """Tell the other ranks that this one is leaving and why, so that they do not take it for dead."""
        self._detector.spread(Notice(self._rank, LEFT, farewell[-_LONGEST_REASON:]))
        self._detector.close()

    def _answer(self) -> None:
        """Tell the other ranks, once, where this one is and whether it is waiting."""
        if not self._answered:
            self._answered = True
            frame = sys._current_frames().get(self._thread)
            site = call_site(frame) if frame else ""
            place = ", ".join(filter(None, [self._call and f"in {self._call}", site and f"at {site}"]))
            is_waiting = self._waiting_since is not None or self.device_waits
            self._detector.spread(Notice(self._rank, WAITING if is_waiting else RUNNING, place))

    def _report(self, backend_error: str) -> MeshError:
        """Poll the ranks, and make from their answers the error that closes the mesh."""
        heard = self._detector.heard
        self.poll_ranks(backend_error)
        deadline = time.monotonic() + ANSWER_SECONDS
        while time.monotonic() < deadline and self._unresponsive():
            time.sleep(0.01)
        time.sleep(0.05)  # a rank's reason for leaving may arrive just after its link has closed
        waiting, running, left = heard(WAITING), heard(RUNNING), heard(LEFT)
        left = {rank: reason for rank, reason in left.items() if rank not in waiting and rank not in running}
        dead = [rank for rank in heard(DIED) if rank not in heard(LEFT)]
        late = [*running, *self._unresponsive()]
        failure = next(iter(heard(ALARM).values()), backend_error)

        if dead:
            cause = f"{name_ranks(dead)} died"
            fix = "See its own output. A silent end often means that memory ran out."
        elif left:
            cause = f"{name_ranks(left)} left while others still needed it"
            fix = (
                "All ranks must make the same calls: move fz.unshard, fz.save and their like out of `if rank == 0`. "
                "A rank whose data has ended can step on an empty fz.local batch."
            )
        elif late and not failure:
            cause = f"timed out after {self.timeout:g} s, waiting for {name_ranks(late)}"
            fix = "If it was only slow, raise Mesh(timeout=)."
        else:
            cause = f"timed out after {self.timeout:g} s, waiting for data" if not failure else "the backend failed"
            fix = f"{failure} Check the network with python -m fzero.doctor.".lstrip()
        lines = [f"{name_ranks(ranks)}: waited {place}" for place, ranks in by_value(waiting).items()]
        lines += [f"{name_ranks(ranks)}: still running {place}" for place, ranks in by_value(running).items()]
        if silent := self._unresponsive():
            lines.append(f"{name_ranks(silent)}: unresponsive (stopped, cut off, or in one long native call)")
        lines += [f"{name_ranks(ranks)}: left because {reason}" for reason, ranks in by_value(left).items()]
        return MeshError("\n".join([f"The mesh is closed: {cause}.", *(f"  {line}" for line in lines), fix]))

    def _unresponsive(self) -> list[int]:
        known = {rank for kind in (DIED, LEFT, WAITING, RUNNING) for rank in self._detector.heard(kind)}
        return [rank for rank in range(self._size) if rank not in known]
