"""A local worker: one rank, which runs the calls that its parent sends."""

import builtins
import contextlib
import ctypes
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from fzero.errors import Error, MeshError, UsageError
from fzero.runtime import signals
from fzero.runtime.job import join
from fzero.runtime.launch.rank_info import own_info
from fzero.runtime.local import settings, stdin
from fzero.runtime.local.controller import close_at_fork
from fzero.runtime.local.log_forwarding import LogForwarder
from fzero.runtime.local.messages import MESH, CallMessage, Sent, Settle, Start
from fzero.runtime.local.sync import sending
from fzero.runtime.local.sync.changes import Kept, Snapshot
from fzero.runtime.local.sync.shared_objects import SharedObjects
from fzero.runtime.mesh import mesh_of_worker
from fzero.runtime.rank import Rank
from fzero.runtime.serialization import namespaces, origins, pickling

_PR_SET_PDEATHSIG = 1


def main(server: int, channel: int, stdout: int, stderr: int, listener: int | None = None) -> None:
    """A worker's whole life: join the mesh, and answer the program's calls until the mesh closes."""
    _die_with(server)
    signal.signal(signal.SIGINT, signals.note)  # the parent passes Ctrl-C on
    signals.ignore_warnings()
    for given, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(given, standard)
        os.close(given)
    parent = close_at_fork(Connection(channel))

    def ask(wanted: stdin.LineWanted) -> str | None:
        sys.stdout.flush()
        worker.logs.send(wanted)
        return parent.recv()

    try:
        start = parent.recv()
        try:
            worker = Worker(_join(start, listener), LogForwarder(lambda said: parent.send_bytes(pickling.dumps(said))))
        except Exception as error:
            failure = error if isinstance(error, Error) else MeshError(f"A worker could not start: {error!r}")
            parent.send_bytes(pickling.dumps(failure))
            return
        builtins.input = stdin.programs_input(ask)
        parent.send_bytes(pickling.dumps(None))
        while worker.rank.closed_by is None:
            parent.send_bytes(worker.answer(parent.recv(), [parent.recv_bytes(), parent.recv_bytes()]))
            worker.settle(parent.recv())
    except (EOFError, ConnectionError):  # the parent has closed the mesh
        return


def _die_with(server: int) -> None:
    """Make this worker exit if the fork server is killed. Otherwise the server ends its workers itself."""

    def watchdog() -> None:
        while os.getppid() == server:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":  # this works even while a call holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watchdog, daemon=True).start()


def _join(start: Start, listener: int | None) -> Rank:
    """Take on the program's environment and a seed, and join the other workers."""
    os.environ.clear()
    os.environ.update(start.environ)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}")
    torch.set_num_threads(start.threads)
    torch.manual_seed(start.seed)
    settings.seed_python_and_numpy(start.seed)

    def open_store(patience: float) -> tuple[dist.Store, bool]:
        leads, timeout = listener is not None, timedelta(seconds=patience)
        port = start.store_port
        return dist.TCPStore("127.0.0.1", port, None, leads, timeout, False, master_listen_fd=listener), leads

    info = own_info(start.rank, start.grid.size(), start.rank, start.grid, start.device, "127.0.0.1")
    rank = join(info, start.grid, start.timeout, open_store)
    rank.reports = start.rank == 0
    rank.mesh = mesh_of_worker(rank)
    return rank


class Worker:
    """Runs the program's calls on one rank, and holds its sharded values between them."""

    def __init__(self, rank: Rank, logs: LogForwarder) -> None:
        self.rank, self.logs = rank, logs
        self._residents: dict[Any, Any] = {MESH: rank.mesh}
        self._kept = Kept()
        # These last from a call until the program has settled it.
        self._shared: SharedObjects | None = None
        self._overrides = contextlib.ExitStack()

    def answer(self, call: CallMessage, pickles: list[bytes]) -> bytes:
        """Run a call, and return its result or its error, pickled."""
        signals.forget()
        self.logs.begin(call.filters)
        for key in call.dropped:
            if key in self._residents:
                self._residents.pop(key)._release()
        made: dict[pickling.Key, pickling.Resident] = {}
        snapshot: Snapshot | None = None

        def refer(value: Any) -> Any:
            if isinstance(value, pickling.Resident):
                made[value._key] = value
                return value._key, *value._handle()
            if isinstance(value, type) and origins.is_users(str(value.__module__)) and self._shared is not None:
                # cloudpickle would overwrite the program's class with copies of the worker's methods.
                position = self._shared.index_of(value)
                return None if position is None else Sent(position)
            return MESH if value is self.rank.mesh else None

        def job() -> bytes:
            nonlocal snapshot
            settings.change_environment(call.environment)
            settings.adopt(call.settings)
            with _explaining_imports():
                received = sending.unpickle_call(pickles.pop(0), self._resolve, self._kept, self._overrides)
                own, to_put_back = pickling.loads(pickles.pop(0), self._resolve)
            (fn, args), self._shared = received.value, received.shared
            self._kept.put_back(to_put_back, received.shared)
            snapshot = Snapshot([fn, *args, *received.overrides], received.shared, received.logs)
            result = fn(self.rank, *own, *args)
            snapshot.require_carried()
            return pickling.dumps(result, refer)

        recorder = self.rank.transport.recorder
        if call.is_check:  # a trace shows only the program's calls
            self.rank.transport.recorder = None
        try:
            reply = self.rank.call(call.name, job)
        except Error as error:
            return pickling.dumps(error)
        finally:
            # A debugger leaves its own trace function and SIGINT handler behind.
            sys.settrace(None)
            signal.signal(signal.SIGINT, signals.note)
            if call.is_check:
                self.rank.transport.recorder = recorder
            if snapshot is not None and self.rank.closed_by is None and (report := snapshot.report(self.rank.reports)):
                self.logs.send(report)
            snapshot = None
            namespaces.end_call()
            self.logs.end()
        self._residents.update(made)
        return reply if self.rank.reports else pickle.dumps(None)

    def settle(self, order: Settle) -> None:
        """Finish a call: keep the state that the program asks for, and undo the overrides."""
        self._kept.update(order.keep, order.live_tokens, self._shared)
        self._overrides.close()
        self._shared = None

    def _resolve(self, reference: Any) -> Any:
        return self._residents[reference]


@contextlib.contextmanager
def _explaining_imports() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UsageError(
            f"A local worker could not import what this call needs: {error}. "
            "Put the module on sys.path, or pass it to cloudpickle.register_pickle_by_value."
        ) from error
