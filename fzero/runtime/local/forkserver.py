"""A process that has torch imported, and forks local workers from itself.

multiprocessing's own fork server imports `__main__` again, which would run a script without a guard twice.
This one must never touch CUDA, not even to ask whether it is available: its children could then not use it.
"""

import contextlib
import importlib
import itertools
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from typing import NoReturn

from fzero.errors import MeshError
from fzero.runtime import signals

_PRELOADED = ["fzero", "fzero.runtime.local.worker", "torch._dynamo"]  # torch.func imports the last on first use
_POLL_SECONDS = 0.2
_LINGER_SECONDS = 1.5


class ForkServer:
    """The program's handle on the fork server. Its socket has no address, so nobody else can send it requests."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._lock = threading.RLock()  # a dropped mesh may be collected at any moment
        self.meshes = 0
        self._retirement: threading.Timer | None = None
        self._tickets = itertools.count()
        self._answers: dict[bytes, int] = {}
        self._socket, theirs = socket.socketpair()
        program = (
            f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; "
            f"from {__name__} import serve; serve({theirs.fileno()}, {self.owner})"
        )
        with theirs:
            # In a session of its own, so that Ctrl-C reaches the parent alone.
            self.process = subprocess.Popen(
                [sys.executable, "-c", program],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def fork(self, descriptors: list[int]) -> int:
        """Start a worker that inherits `descriptors`, and return its process id."""
        return self._request(0, descriptors)

    def kill(self, pid: int) -> int:
        """End a worker, and return its exit code. Only its parent can be sure that the id is still its own."""
        return self._request(pid, [])

    def release(self) -> None:
        """Note that a mesh has closed.

        After the last one the server ends too, unless another mesh starts at once, as when a cell is run again.
        """
        with _lock:
            self.meshes -= 1
            if self._retirement is not None:
                self._retirement.cancel()
            self._retirement = threading.Timer(_LINGER_SECONDS, self._retire)
            self._retirement.daemon = True
            with contextlib.suppress(RuntimeError):  # Python is exiting, and the server will notice
                self._retirement.start()

    def _retire(self) -> None:
        with _lock:
            if not self.meshes:
                self._socket.close()
                self.process.kill()
                self.process.wait()

    def _request(self, number: int, descriptors: list[int]) -> int:
        """Have the server kill the process `number`, or fork a worker if that is 0, and return its answer."""
        with self._lock, contextlib.suppress(OSError):
            ticket = _encode(next(self._tickets))
            socket.send_fds(self._socket, [ticket + _encode(number)], descriptors)
            # An answer with another ticket is for a request that Ctrl-C or the garbage collector interrupted.
            while ticket not in self._answers and (answer := self._socket.recv(16, socket.MSG_WAITALL)):
                self._answers[answer[:8]] = _decode(answer[8:])
            if ticket in self._answers:
                return self._answers.pop(ticket)
        raise MeshError("The process that starts local workers has exited; see its error on stderr.")


_server: ForkServer | None = None
_lock = threading.RLock()


def _renew_lock() -> None:
    """Replace the lock in a forked child, since the timer's thread may have held it at the fork."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def acquire_server() -> ForkServer:
    """The server for a new mesh, which must `release` it."""
    global _server
    with _lock:
        if _server is None or _server.owner != os.getpid() or _server.process.poll() is not None:
            _server = ForkServer()
        _server.meshes += 1
        return _server


def serve(descriptor: int, parent: int) -> NoReturn:
    """The server's main loop: fork and kill workers on request. When the parent is gone, end every worker."""
    signals.ignore_warnings()
    for module in _PRELOADED:
        importlib.import_module(module)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests = socket.socket(fileno=descriptor)
    workers: set[int] = set()
    try:
        # The socket alone would not tell: a child that the parent forked may hold it open.
        while os.getppid() == parent:
            if not select.select([requests], [], [], _POLL_SECONDS)[0]:
                continue
            message, descriptors, _, _ = socket.recv_fds(requests, 16, 8)
            if not message:
                break
            if pid := _decode(message[8:]):
                answer = _end(pid) if pid in workers else 0
                workers.discard(pid)
            else:
                answer = _fork(requests, descriptors)
                workers.add(answer)
            requests.sendall(message[:8] + _encode(answer))
    finally:
        for pid in workers:
            _end(pid)
        os._exit(0)


def _fork(requests: socket.socket, descriptors: list[int]) -> int:
    server = os.getpid()
    if pid := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        return pid
    try:
        os.setpgid(0, 0)  # so that whatever it starts ends with it
        requests.close()
        sys.modules["fzero.runtime.local.worker"].main(server, *descriptors)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _end(pid: int) -> int:
    """Kill a worker and its process group, and return its exit code."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _encode(number: int) -> bytes:
    return number.to_bytes(8, "little", signed=True)


def _decode(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
