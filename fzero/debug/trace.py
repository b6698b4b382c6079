"""Recording what the ranks send, and what they hold gathered."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fzero.debug.timeline import timeline
from fzero.errors import UsageError
from fzero.paths import as_path
from fzero.runtime.backend.recorder import HEADER, Event, Recorder, abridged
from fzero.runtime.mesh import Mesh, grid_of, own_rank, run
from fzero.runtime.rank import Rank
from fzero.tables import Shown, Table, in_units

Log = tuple[list[Event], list[tuple[float, int]]]  # one rank's collectives, and its gathered bytes over time


@contextlib.contextmanager
def trace(mesh: Mesh, *, profile: str | os.PathLike[str] | None = None) -> Iterator["Trace"]:
    """A context that records each collective on `mesh`, and the bytes of gathered weights over time.

    While it is open, each call and each collective is also a range named "fzero..." in `torch.profiler`. A profiler
    sees only its own process, so for local workers give `profile` a folder: each rank then runs one, and writes
    `rank0.json` and so on for Perfetto. Under a launcher, all ranks must enter and leave the context.

    >>> w = fz.shard({"w": torch.ones(1000)}, fz.P("data"), mesh)
    >>> with fz.trace(mesh) as t:
    ...     _ = fz.unshard(w)
    >>> t.events[0][:4], t.bytes_sent, t.peak_gathered_bytes
    (('all_gather', ('w',), 2000, 0), 2000, 4000)
    """
    grid_of(mesh)
    if not (profile is None or isinstance(profile, str | os.PathLike)):
        raise UsageError(f"profile must be a folder for the ranks' profiles, not {profile!r}.")
    result = Trace()
    folder = None if profile is None else as_path(profile, "profile")
    run(mesh, "fz.trace", _start, folder)
    mesh._is_traced = True
    try:
        yield result
    except BaseException:
        if (rank := own_rank(mesh)) is not None:  # the other processes may not be here
            _stop(rank, folder)
        else:
            with contextlib.suppress(Exception):  # the first error says more
                result._logs = run(mesh, "fz.trace", _collect, folder)
        raise
    else:
        result._logs = run(mesh, "fz.trace", _collect, folder)
    finally:
        mesh._is_traced = False


class _Profiling:
    """A rank's profiler, while a trace runs one."""

    profiler: torch.profiler.profile | None = None


def _start(rank: Rank, folder: Path | None) -> None:
    if rank.transport.recorder is not None:
        raise UsageError("This mesh is being traced already. Use one fz.trace at a time.")
    if folder is not None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"fz.trace cannot make {folder}: {error.strerror}. Give profile= a folder.") from None
    rank.checker.barrier(f"fz.trace{'' if folder is None else ' with a profile'}")
    if folder is not None:
        profiling = rank.lasting_state(_Profiling)
        profiling.profiler = torch.profiler.profile()
        profiling.profiler.start()
        rank.checker.barrier("the start of the profilers")  # which takes each rank a different time
    rank.transport.recorder = Recorder(rank.index)


def _stop(rank: Rank, folder: Path | None) -> Log:
    profiling = rank.lasting_state(_Profiling)
    recorder, profiler = rank.transport.recorder, profiling.profiler
    rank.transport.recorder = profiling.profiler = None
    if profiler is not None and folder is not None:
        profiler.stop()
        profiler.export_chrome_trace(str(folder / f"rank{rank.index}.json"))
    assert recorder is not None
    return [event for event in recorder.events if event.call], list(recorder.gathered)


def _collect(rank: Rank, folder: Path | None) -> list[Log]:
    """Stop recording, and return every rank's log."""
    return rank.checker.barrier("the end of the trace", _stop(rank, folder))


class Trace(Shown):
    """What `trace` recorded. It can be read once the context has ended, and prints as a table."""

    _logs: list[Log] | None = None

    @property
    def events(self) -> list[Event]:
        """The collectives that moved tensors, of one rank after another, each in the order of launch."""
        return [event for events, _ in self._ended() for event in events if event.kind != HEADER]

    @property
    def headers(self) -> list[Event]:
        """The messages by which ranks agree. They also carry `aux` and the results of `evaluate`."""
        return [event for events, _ in self._ended() for event in events if event.kind == HEADER]

    @property
    def gathered(self) -> list[list[tuple[float, int]]]:
        """For each rank, the bytes of gathered weights that it held from each time on, prefetched ones included."""
        return [gathered for _, gathered in self._ended()]

    @property
    def bytes_sent(self) -> int:
        """The bytes of `events`, for the rank that sent most."""
        return max(map(_sent, self._ended()))

    @property
    def peak_gathered_bytes(self) -> int:
        """The most that any rank held gathered at once."""
        return max(size for gathered in self.gathered for _, size in gathered)

    def plot(self) -> Any:
        """A matplotlib figure: each rank's collectives over time, above its gathered bytes."""
        return timeline(self._ended())

    def _ended(self) -> list[Log]:
        if self._logs is None:
            raise UsageError("A trace is read after its `with` block has ended, on a mesh that is still open then.")
        return self._logs

    def _table(self) -> Table:
        if self._logs is None:
            return Table("A trace that has not ended", (), [], "")
        rank = max(range(len(self._logs)), key=lambda rank: _sent(self._ended()[rank]))
        groups = defaultdict(list)
        for event in self._logs[rank][0]:
            groups[event.call, event.kind].append(event)
        rows = [
            (
                *key,
                str(len(events)),
                in_units(sum(event.bytes for event in events)),
                f"{1000 * sum(event.waited for event in events):.1f} ms",
                abridged(max(events, key=lambda event: event.bytes).leaves),
            )
            for key, events in groups.items()
        ]
        return Table(
            f"Trace: {in_units(self.bytes_sent)} sent a rank, at most {in_units(self.peak_gathered_bytes)} gathered",
            ("call", "collective", "count", "sent", "waited", "the largest carried"),
            rows,
            "<<>>><",
            f"The rows are those of rank {rank} of {len(self._logs)}, which sent the most.",
        )


def _sent(log: Log) -> int:
    return sum(event.bytes for event in log[0] if event.kind != HEADER)
