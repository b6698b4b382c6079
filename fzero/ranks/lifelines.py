"""Idle connections between ranks, which carry news when something goes wrong, and nothing otherwise.

The kernel closes a dead process's sockets, and keeps a slow one's open. A heartbeat could not tell the two apart,
since a long call that holds the GIL silences it; and a store would die with the rank that hosts it.
Ranks that are a power of two apart, in a ring, are linked, so news goes around a few that are stuck.
"""

import contextlib
import json
import os
import selectors
import socket
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

_CONNECT_SECONDS = 5.0

DIED = "died"


class News(NamedTuple):
    rank: int
    kind: str
    text: str = ""


def neighbours(rank: int, size: int) -> list[int]:
    steps = [2**power for power in range((size - 1).bit_length())]
    return sorted({peer % size for step in steps for peer in (rank - step, rank + step)})


class Lifelines:
    """Start-up is `dial`, then a barrier, then `answer`. The port is open only until then."""

    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self.port: int = self._listener.getsockname()[1]
        self._links: dict[int, socket.socket] = {}
        self._stop, self._stopped = socket.socketpair()
        self._news: dict[tuple[int, str], News] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        _open.add(self)

    def dial(self, rank: int, peers: Mapping[int, tuple[str, int]], token: str) -> None:
        for peer, place in peers.items():
            with contextlib.suppress(OSError):
                self._links[peer] = socket.create_connection(place, _CONNECT_SECONDS)
                self._links[peer].sendall(_greeting(rank, token))

    def answer(self, peers: list[int], token: str, react: Callable[[News], None]) -> list[int]:
        """Accept those who dialled, and return the `peers` that are not linked. `react` runs on another thread."""
        expected = {_greeting(peer, token): peer for peer in peers if peer not in self._links}
        self._listener.settimeout(_CONNECT_SECONDS)
        with self._listener, contextlib.suppress(OSError):
            while expected:
                link, _ = self._listener.accept()
                link.settimeout(_CONNECT_SECONDS)
                with link, contextlib.suppress(OSError, KeyError):  # a stranger
                    peer = expected.pop(link.recv(len(_greeting(0, token))))
                    self._links[peer] = link.dup()
        for link in self._links.values():
            link.setblocking(False)
        if self._links:
            self._thread = threading.Thread(target=self._listen, args=[react], name="fzero lifelines", daemon=True)
            self._thread.start()
        return list(expected.values())

    def spread(self, news: News) -> bool:
        """Pass on news, and return whether it was new. Each rank has at most one piece of each kind."""
        with self._lock:
            if self._news.setdefault((news.rank, news.kind), news) is not news:
                return False
            for link in self._links.values():
                with contextlib.suppress(OSError):  # it has died, or has long stopped reading
                    link.send(json.dumps(news).encode() + b"\n")
        return True

    def heard(self, kind: str) -> dict[int, str]:
        with self._lock:
            return {news.rank: news.text for news in sorted(self._news.values()) if news.kind == kind}

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stop.send(b"!")
        if self._thread is not None:
            self._thread.join()
        self._close_sockets()

    def _close_sockets(self) -> None:
        self._thread = None
        for each in (self._listener, self._stop, self._stopped, *self._links.values()):
            each.close()

    def _listen(self, react: Callable[[News], None]) -> None:
        unread = dict.fromkeys(self._links, b"")
        with selectors.PollSelector() as selector:
            for peer, link in [*self._links.items(), (None, self._stopped)]:
                selector.register(link, selectors.EVENT_READ, peer)
            while True:
                for key, _ in selector.select():
                    if key.data is None:
                        return
                    arrived = _receive(key.data, self._links[key.data], unread)
                    if arrived is None:
                        selector.unregister(key.fileobj)
                    for news in [News(key.data, DIED)] if arrived is None else arrived:
                        if self.spread(news):
                            react(news)


def _receive(peer: int, link: socket.socket, unread: dict[int, bytes]) -> list[News] | None:
    """None once the link has closed."""
    try:
        data = link.recv(2**16)
    except BlockingIOError:
        return []
    except OSError:
        return None
    *lines, unread[peer] = (unread[peer] + data).split(b"\n")
    arrived = []
    for line in lines:
        with contextlib.suppress(ValueError):  # cut short by a full buffer
            arrived.append(News(*json.loads(line)))
    return arrived if data else None


def _greeting(rank: int, token: str) -> bytes:
    return f"{token} {rank:10}".encode()


_open: weakref.WeakSet[Lifelines] = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked child, such as a data loader's, would keep a dead rank's sockets open."""
    for lifelines in _open:
        lifelines._close_sockets()


os.register_at_fork(after_in_child=_close_in_child)
