"""Idle connections between ranks, which carry a notice when something goes wrong, and nothing otherwise.

The kernel closes a dead process's sockets, and keeps a slow one's open. A heartbeat could not tell the two apart,
since a long call that holds the GIL silences it; and a store would die with the rank that hosts it.
Ranks that are a power of two apart, in a ring, are linked, so a notice goes around a few that are stuck.
"""

import contextlib
import json
import os
import selectors
import socket
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

_CONNECT_SECONDS = 5.0
_LONGEST_BACKLOG = 2**20

DIED = "died"


class Notice(NamedTuple):
    """A message about one rank, which is passed on until all ranks have it."""

    rank: int
    kind: str
    text: str = ""


def neighbours(rank: int, size: int) -> list[int]:
    """The ranks to which `rank` is linked: those a power of two away from it, in a ring."""
    steps = [2**power for power in range((size - 1).bit_length())]
    return sorted({peer % size for step in steps for peer in (rank - step, rank + step)})


class FailureDetector:
    """One rank's links to its neighbours, and the thread that listens on them.

    Each rank dials its neighbours, and sends on those links. Its port closes once they have all dialled it.
    """

    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self.port: int = self._listener.getsockname()[1]
        self._dialled: dict[socket.socket, int] = {}
        self._accepted: dict[socket.socket, bytes] = {}  # with what has arrived of the next line
        self._stop, self._stopped = socket.socketpair()
        self._notices: dict[tuple[int, str], Notice] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        _open.add(self)

    def connect(self, peers: Mapping[int, tuple[str, int]], token: str, react: Callable[[Notice], None]) -> list[int]:
        """Dial `peers`, start listening, and return the peers that cannot be reached.

        `react` is called with each notice, mostly on another thread.
        """
        gone = []
        for peer, place in peers.items():
            try:
                link = socket.create_connection(place, _CONNECT_SECONDS)
                self._dialled[link] = peer
                link.sendall(token.encode() + b"\n")
                link.setblocking(False)
            except ConnectionError:  # its port stays open until this rank has dialled
                gone.append(peer)
            except OSError:
                continue
        arguments = len(peers), token.encode(), react
        self._thread = threading.Thread(target=self._listen, args=arguments, name="fzero failure detector", daemon=True)
        self._thread.start()
        for notice in (Notice(peer, DIED) for peer in gone):
            if self.spread(notice):
                react(notice)
        return [peer for peer in peers if peer not in gone and peer not in self._dialled.values()]

    def spread(self, notice: Notice) -> bool:
        """Pass on a notice, and return whether it was new. Only the first notice of each kind about a rank counts."""
        with self._lock:
            if self._notices.setdefault((notice.rank, notice.kind), notice) is not notice:
                return False
            for link in self._dialled:
                with contextlib.suppress(OSError):  # it has died, or has long stopped reading
                    link.send(json.dumps(notice).encode() + b"\n")
        return True

    def heard(self, kind: str) -> dict[int, str]:
        """The text of each notice of this kind so far, by rank."""
        with self._lock:
            return {notice.rank: notice.text for notice in sorted(self._notices.values()) if notice.kind == kind}

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stop.send(b"!")
        if self._thread is not None:
            self._thread.join()
        self._close_sockets()

    def _close_sockets(self) -> None:
        self._thread = None
        for each in (self._listener, self._stop, self._stopped, *self._dialled, *self._accepted):
            each.close()

    def _listen(self, expected: int, token: bytes, react: Callable[[Notice], None]) -> None:
        """Accept the neighbours' links and pass on their notices. If a dialled link closes, its rank died."""
        trusted: set[socket.socket] = set()
        with selectors.PollSelector() as selector:
            for each in (self._stopped, self._listener, *self._dialled):
                selector.register(each, selectors.EVENT_READ)
            while True:
                if len(trusted) >= expected and self._listener.fileno() >= 0:
                    selector.unregister(self._listener)
                    self._listener.close()
                link = cast(socket.socket, selector.select()[0][0].fileobj)
                if link is self._stopped:
                    return
                if link is self._listener:
                    with contextlib.suppress(OSError):
                        new, _ = link.accept()
                        self._accepted[new] = b""
                        selector.register(new, selectors.EVENT_READ)
                    continue
                lines = self._read(link)
                if lines and link not in trusted and lines[0] == token:
                    trusted.add(link)
                if lines is None or (lines and link not in trusted):  # closed, or without the job's token
                    selector.unregister(link)
                    lines = [json.dumps(Notice(self._dialled[link], DIED)).encode()] if link in self._dialled else []
                for line in lines:
                    with contextlib.suppress(ValueError, TypeError):  # the token, or a line that a full buffer cut
                        notice = Notice(*json.loads(line))
                        if self.spread(notice):
                            react(notice)

    def _read(self, link: socket.socket) -> list[bytes] | None:
        """The lines that have arrived, or None once the link has closed."""
        try:
            data = link.recv(2**16)
        except OSError:
            return None
        if not data or link in self._dialled:
            return None
        backlog = (self._accepted[link] + data)[-_LONGEST_BACKLOG:]
        *lines, self._accepted[link] = backlog.split(b"\n")
        return lines


_open: weakref.WeakSet[FailureDetector] = weakref.WeakSet()


def _close_in_child() -> None:
    """Close the links in a forked child, such as a data loader's, which would keep a dead rank's sockets open."""
    for detector in _open:
        detector._close_sockets()


os.register_at_fork(after_in_child=_close_in_child)
