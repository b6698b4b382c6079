"""Controlling local workers, for a notebook or a plain script."""

import contextlib
import os
import pickle
import signal
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from fzero.errors import Error, MeshError, UsageError
from fzero.ranks import shipping
from fzero.ranks.forkserver import ForkServer, shared_server
from fzero.ranks.grid import Grid, name_ranks
from fzero.ranks.orders import MESH, Call, Settings, Start

_GRACE_SECONDS = 1.0  # how long after one rank reports a broken mesh the others may add their view


class Workers:
    def __init__(self, mesh: Any, grid: Grid, devices: list[torch.device], timeout: float) -> None:
        self._mesh = weakref.ref(mesh)
        self.closed_by: str | None = None
        self.pids: list[int] = []
        self._channels: list[Connection] = []
        self._server = shared_server()
        self._end = weakref.finalize(self, _end_all, self._server, self.pids, self._channels)
        self._handles: weakref.WeakValueDictionary[shipping.Key, Any] = weakref.WeakValueDictionary()
        self._dropped: deque[shipping.Key] = deque()
        self._awaited: set[int] = set()  # ranks that owe a reply
        self._replies: dict[int, Any] = {}
        self._lock = threading.Lock()
        with self._closing_if_interrupted():
            self._start(grid, devices, timeout)
            self._collect()

    def _start(self, grid: Grid, devices: list[torch.device], timeout: float) -> None:
        threads = max(1, min(torch.get_num_threads(), usable_cores() // len(devices)))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            for rank, device in enumerate(devices):
                ours, theirs = socket.socketpair()
                self._channels.append(Connection(ours.detach()))
                with theirs:
                    store = [listener.fileno()] if rank == 0 else []
                    self.pids.append(self._server.fork([theirs.fileno(), 1, 2, *store]))
                seed = (torch.initial_seed() + rank) % 2**64
                start = Start(grid, rank, device, timeout, port, threads, seed, dict(os.environ))
                self._send(rank, [pickle.dumps(start)])

    def call(self, name: str, fn: Any, args: tuple[Any, ...], own: Callable[[int], tuple[Any, ...]]) -> Any:
        if os.getpid() != self._server.owner:
            raise UsageError("This mesh belongs to the parent process. Make a new one after a fork.")
        common = self._pickle(name, (fn, args))
        owns = [self._pickle(name, own(rank)) for rank in range(len(self._channels))]
        with self._lock:
            if self._awaited:  # Ctrl-C left a call running. Let it end, unless Ctrl-C comes again.
                with self._closing_if_interrupted(), contextlib.suppress(Error):
                    self._collect()
            if self.closed_by is not None:
                raise MeshError(self.closed_by)
            with self._closing_if_interrupted():
                dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
                order = pickle.dumps(Call(name, Settings.current(), dropped))
                for rank in range(len(self._channels)):
                    self._send(rank, [order, common, owns.pop(0)])
            return self._collect()

    def close(self, reason: str) -> None:
        if self.closed_by is None:
            self.closed_by = reason
            self._awaited.clear()
            self._end()

    def _send(self, rank: int, messages: list[bytes]) -> None:
        self._awaited.add(rank)
        with contextlib.suppress(ConnectionError):  # `_collect` will find out why
            for message in messages:
                self._channels[rank].send_bytes(message)

    def _collect(self) -> Any:
        """Wait for all ranks, and return the first one's result or raise their error."""
        deadline = None
        while self._awaited:
            patience = None if deadline is None else max(0.0, deadline - time.monotonic())
            ready = wait([self._channels[rank] for rank in self._awaited], patience)
            if not ready:
                break
            for rank in [rank for rank in self._awaited if self._channels[rank] in ready]:
                with self._closing_if_interrupted():
                    self._replies[rank] = self._receive(rank)
                    self._awaited.remove(rank)
                if deadline is None and isinstance(self._replies[rank], MeshError):
                    deadline = time.monotonic() + _GRACE_SECONDS
        replies, self._replies = self._replies, {}
        broken = [reply for reply in replies.values() if isinstance(reply, MeshError)]
        if broken:
            silent = f"No answer from {name_ranks(self._awaited)}. " if self._awaited else ""
            self.close(f"{silent}{broken[0]}")
            raise MeshError(self.closed_by)
        if isinstance(replies[0], Error):
            raise replies.pop(0)
        return replies[0]

    def _receive(self, rank: int) -> Any:
        try:
            data = self._channels[rank].recv_bytes()
        except (EOFError, OSError):
            code = self._server.kill(self.pids[rank])
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            cause = " That often means that memory ran out." if code == -signal.SIGKILL else ""
            raise MeshError(f"Rank {rank} {how}, so the mesh is closed.{cause}") from None
        return shipping.loads(data, self._resolve)

    @contextlib.contextmanager
    def _closing_if_interrupted(self) -> Iterator[None]:
        """A message that was cut short leaves a channel unusable."""
        try:
            yield
        except BaseException as error:
            self.close(str(error) or f"{type(error).__name__} interrupted a call.")
            raise

    def _pickle(self, name: str, value: Any) -> bytes:
        try:
            return shipping.dumps(value, self._refer)
        except Error:
            raise
        except Exception as error:
            raise UsageError(
                f"{name} could not send its function or arguments to the local workers: {error}. "
                "Check the globals that the function uses: files, locks and generators cannot be pickled."
            ) from error

    def _refer(self, value: Any) -> Any:
        if isinstance(value, shipping.Resident):
            if value.mesh is not self._mesh():
                raise UsageError(f"{value!r} lives on another mesh. Move it with fz.unshard and fz.shard.")
            return value._key
        return MESH if value is self._mesh() else None

    def _resolve(self, reference: Any) -> Any:
        if reference == MESH:
            return self._mesh()
        key, make, args = reference
        handle = self._handles.get(key)
        if handle is None:
            handle = self._handles[key] = make(self._mesh(), key, *args)
            weakref.finalize(handle, self._dropped.append, key).atexit = False
        return handle


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _end_all(server: ForkServer, pids: list[int], channels: list[Connection]) -> None:
    for channel in channels:
        channel.close()
    if os.getpid() == server.owner:
        with contextlib.suppress(MeshError):  # workers die with the server
            for pid in pids:
                server.kill(pid)
