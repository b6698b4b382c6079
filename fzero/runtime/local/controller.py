"""Controlling local workers, for a notebook or a plain script."""

import contextlib
import functools
import math
import os
import pickle
import signal
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from fzero.errors import Error, MeshError, UsageError
from fzero.runtime import signals
from fzero.runtime.grid import Grid, name_ranks
from fzero.runtime.local import settings, stdin
from fzero.runtime.local.forkserver import ForkServer, acquire_server
from fzero.runtime.local.log_forwarding import LogPrinter, Printed, Warned, strict_filters
from fzero.runtime.local.messages import MESH, CallMessage, Sent, Settle, Start
from fzero.runtime.local.sync import definitions, sending
from fzero.runtime.local.sync.carried import Carried
from fzero.runtime.local.sync.changes import Report
from fzero.runtime.local.sync.definitions import Difference, Place, Question
from fzero.runtime.local.sync.shared_objects import SharedObjects
from fzero.runtime.rank import FORKED
from fzero.runtime.serialization import pickling

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 2.0  # how long after a death the other ranks have to say where they were
_SHORTEST_SILENCE_SECONDS = 5.0  # longer than the ranks' own watchdog, whose report says more
_SIGNALS = {number.value: number.name for number in signal.Signals}


class Workers:
    """The program's handle on its local workers: it starts them, sends them each call and collects the replies."""

    def __init__(self, mesh: Any, grid: Grid, devices: list[torch.device], timeout: float) -> None:
        self._mesh = weakref.ref(mesh)
        self.closed_by: str | None = None
        self.pids: list[int] = []
        self.places = list(map(str, devices))
        self._channels: list[Connection] = []
        self._server = acquire_server()
        self._end = weakref.finalize(self, _end_all, self._server, self.pids, self._channels)
        self._handles: dict[pickling.Key, weakref.KeyedRef[Any, Any]] = {}
        self._dropped: deque[weakref.KeyedRef[Any, Any]] = deque()
        self._timeout = max(timeout, _SHORTEST_SILENCE_SECONDS)
        self._lock = threading.Lock()
        self._refer = functools.partial(_refer, self._mesh)
        self._sender = sending.Sender(self._refer)
        self._carried = Carried()
        self._environment = settings.Environment()
        with self._closing_on_failure():
            self._start(grid, devices, timeout)
            if (failure := self._collect(LogPrinter(len(devices)), {}, id)) is not None:
                raise failure

    def _start(self, grid: Grid, devices: list[torch.device], timeout: float) -> None:
        threads = max(1, min(torch.get_num_threads(), usable_cores() // len(devices)))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            for rank, device in enumerate(devices):
                ours, theirs = socket.socketpair()
                for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # a worker may be stopped mid-message
                    ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(min(self._timeout, 2**31)), 0))
                self._channels.append(close_at_fork(Connection(ours.detach())))
                with theirs:
                    store = [listener.fileno()] if rank == 0 else []
                    self.pids.append(self._server.fork([theirs.fileno(), 1, 2, *store]))
                seed = (torch.initial_seed() + rank) % 2**64
                start = Start(grid, rank, device, timeout, port, threads, seed, self._environment.known)
                self._send(rank, [pickle.dumps(start)])

    def call(self, name: str, fn: Any, args: tuple[Any, ...], own: Callable[[int], tuple[Any, ...]]) -> Any:
        """Run `fn(rank, *own(rank.index), *args)` on every worker, and return rank 0's result or raise its error."""
        if os.getpid() != self._server.owner:
            raise UsageError(FORKED)
        with contextlib.ExitStack() as last, self._lock:
            if self.closed_by is not None:
                raise MeshError(self.closed_by)

            ask = functools.partial(self._ask, name, last)
            common, shared = self._sender.pickle_call(name, (fn, args), self._carried.before_call(), ask)
            owns = [own(rank) for rank in range(len(self._channels))]
            return _result_or_raise(self._exchange(name, common, shared, owns, last))

    def _ask(
        self, name: str, last: contextlib.ExitStack, questions: list[Question], modules: list[str]
    ) -> dict[Place, Difference]:
        """Ask the workers where their imported modules differ from the program's. See Note [Overrides]."""
        check = _answer, (pickle.dumps(questions), modules)
        common, shared = self._sender.pickle_call(name, check, [], functools.partial(self._ask, name, last))
        return _result_or_raise(self._exchange(name, common, shared, [()] * len(self._channels), last, is_check=True))

    def _exchange(
        self,
        name: str,
        common: bytes,
        shared: SharedObjects,
        owns: list[tuple[Any, ...]],
        last: contextlib.ExitStack,
        is_check: bool = False,
    ) -> list[Any]:
        """Run one call on the workers, and return its reply in a list. `last` is closed after the lock is released."""
        ranks = range(len(self._channels))
        first, others = ([], []) if is_check else self._carried.to_put_back(shared)
        with sending.explaining(name):
            pickles = [pickling.dumps((owns[r], others if r else first), self._refer, to_workers=True) for r in ranks]
        printer = LogPrinter(len(ranks))
        reports: dict[int, Report] = {}
        last.callback(printer.finish)
        with self._closing_on_failure():
            dropped = [self._dropped.popleft().key for _ in range(len(self._dropped))]
            for key in dropped:
                self._handles.pop(key, None)
            call = CallMessage(
                name, settings.current(), self._environment.changes(), dropped, strict_filters(), is_check
            )
            message = pickle.dumps(call)
            for rank in ranks:
                self._send(rank, [message, common, pickles.pop(0)])
            try:
                reply = self._collect(printer, reports, functools.partial(self._resolve, shared))
                keep = self._carried.after_call(reports, len(ranks), shared)
                message = pickle.dumps(Settle(keep, self._carried.live_tokens()))
                for rank in ranks:
                    self._send(rank, [message])
            except (MeshError, OSError):
                if self.closed_by is not None:  # by another thread
                    raise MeshError(f"The mesh was closed during {name}: {self.closed_by}") from None
                raise
        return [reply]

    def close(self, reason: str) -> None:
        if self.closed_by is None:
            self.closed_by = reason
            self._end()

    def _send(self, rank: int, messages: list[bytes]) -> None:
        try:
            for message in messages:
                self._channels[rank].send_bytes(message)
        except ConnectionError:  # `_collect` will find out why
            pass
        except BlockingIOError:
            raise self._timeout_error([rank]) from None

    def _collect(self, printer: LogPrinter, changes: dict[int, Report], resolve: Callable[[Any], Any]) -> Any:
        """Wait for all ranks, and return the first one's reply. What they report as changed goes into `changes`."""
        replies: dict[int, Any] = {}
        deaths: list[str] = []
        asking = stdin.Waiting(len(self._channels))
        awaited = set(range(len(self._channels)))
        deadline = math.inf
        while awaited and time.monotonic() < deadline:
            if signals.pending():  # on every pass, since a SIGINT may arrive where it cannot be raised
                for rank in awaited:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(self.pids[rank], signal.SIGINT)
            printer.print_overdue()
            if not deaths and (asker := asking.next_rank()) is not None:
                printer.print_all()
                self._send(asker, [pickle.dumps(asking.read_line(asker))])
            ready = wait([self._channels[rank] for rank in awaited], _POLL_SECONDS)
            for rank in [rank for rank in awaited if self._channels[rank] in ready]:
                try:
                    data = self._channels[rank].recv_bytes()
                except BlockingIOError:
                    raise self._timeout_error([rank]) from None
                except (EOFError, OSError):
                    deaths.append(self._death_of(rank))
                else:
                    reply = pickling.loads(data, resolve)
                    if isinstance(reply, Printed | Warned):
                        printer.receive(rank, reply)
                        continue
                    if isinstance(reply, stdin.LineWanted):
                        asking.add(rank, reply.prompt)
                        continue
                    if isinstance(reply, Report):
                        changes[rank] = reply
                        continue
                    replies[rank] = reply
                awaited.remove(rank)
                # The ranks end a call together. On a broken mesh, one report is enough.
                if isinstance(replies.get(rank), MeshError):
                    patience = 0.0
                elif deaths:
                    patience = _REPORT_SECONDS
                else:
                    patience = self._timeout
                deadline = min(deadline, time.monotonic() + patience)
        reports = [str(reply) for reply in replies.values() if isinstance(reply, MeshError)]
        if deaths or reports:
            raise MeshError("\n".join([*deaths, *(reports[:1] or ["The mesh is closed."])]))
        if awaited:
            raise self._timeout_error(awaited)
        return replies[0]

    def _death_of(self, rank: int) -> str:
        """Reap a worker whose channel has closed, and say how it ended."""
        try:
            code = self._server.kill(self.pids[rank])
        except MeshError as error:
            return f"Rank {rank} died. {error}"
        if code >= 0:
            return f"Rank {rank} exited with code {code}."
        return f"Rank {rank} was killed by {_SIGNALS.get(-code, f'signal {-code}')}."

    def _timeout_error(self, ranks: Iterable[int]) -> MeshError:
        return MeshError(
            f"The mesh is closed: {name_ranks(ranks)} did not answer its program within {self._timeout:g} s. "
            "If it was only slow, raise Mesh(timeout=)."
        )

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """Close the mesh if the block raises: a call that was cut short leaves the channels unusable."""
        try:
            yield
        except BaseException as error:
            self.close(str(error) if isinstance(error, MeshError) else f"{error!r} ended a call.")
            raise

    def _resolve(self, shared: SharedObjects, reference: Any) -> Any:
        """The program's object for a reference in a reply: one that was sent, the mesh, or a sharded value's handle."""
        if isinstance(reference, Sent):
            return shared[reference.position]
        if reference == MESH:
            return self._mesh()
        key, make, args = reference
        handle = self._handles[key]() if key in self._handles else None
        if handle is None:
            handle = make(self._mesh(), key, *args)
            # The callback runs no Python code, in which Ctrl-C would be printed and then ignored.
            self._handles[key] = weakref.KeyedRef(handle, self._dropped.append, key)
        return handle


def _answer(rank: Any, questions: bytes, modules: list[str]) -> dict[Place, Difference]:
    return definitions.answer(pickle.loads(questions), modules)


def _result_or_raise(replies: list[Any]) -> Any:
    """Return the one reply in the list, or raise it if it is an error."""
    if isinstance(replies[0], Error):
        raise replies.pop()  # a variable would make a cycle, which keeps the caller's sharded values alive
    return replies[0]


def _refer(mesh: "weakref.ref[Any]", value: Any) -> Any:
    """The reference to pickle in place of a sharded value or the mesh. None for any other value."""
    if isinstance(value, pickling.Resident):
        if value.mesh is not mesh():
            raise UsageError(f"{value!r} lives on another mesh. Move it with fz.unshard and fz.shard.")
        return value._key
    return MESH if value is mesh() else None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_channels: weakref.WeakSet[Connection] = weakref.WeakSet()


def close_at_fork(channel: Connection) -> Connection:
    """Have `channel` closed in any forked child, such as a data loader's, which would hide this process's death."""
    _channels.add(channel)
    return channel


def _close_channels() -> None:
    for channel in list(_channels):
        channel.close()


os.register_at_fork(after_in_child=_close_channels)


def _end_all(server: ForkServer, pids: list[int], channels: list[Connection]) -> None:
    for channel in channels:
        channel.close()
    if os.getpid() == server.owner:
        with contextlib.suppress(MeshError):  # workers die with the server
            for pid in pids:
                server.kill(pid)
        server.release()
