"""A thread that frees a rank which is blocked in a CUDA call, behind a collective that will never end.

On NCCL, `wait()` returns at once. The host blocks later, perhaps in the user's own `.item()`, where fzero checks
nothing. Aborting the communicators ends that call, and the rank's next launch or header then raises.
"""

import threading
import time
from collections.abc import Callable

import torch

from fzero.runtime.backend.transport import Transport

TICK_SECONDS = 0.5


class Monitor:
    """Watches the GPU's progress, and aborts the communicators if the watchdog gives up or the rank is stranded."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._waits_marked = 0
        self._is_reached: Callable[[], bool] | None = None  # of the oldest mark that the GPU has not reached
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fzero monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def mark(self) -> Callable[[], bool]:
        """A function that says whether the GPU has done all that it had been given by now."""
        with torch.cuda.device(self._transport.device):
            return torch.cuda.current_stream().record_event().query

    def _run(self) -> None:
        transport = self._transport
        watchdog = transport.watchdog
        marked_at = 0.0
        while not self._closed.wait(TICK_SECONDS):
            groups = transport.groups  # first, since new ones may replace them at any moment
            if not watchdog.is_in_call:
                continue
            is_behind = self._is_reached is not None and not self._is_reached()
            watchdog.device_waits = is_behind
            if not is_behind:
                waits, self._waits_marked = self._waits_marked, transport.waits
                self._is_reached = self.mark() if waits != self._waits_marked else None
                marked_at = time.monotonic()
            if watchdog.should_stop_waiting(since=marked_at):
                watchdog.poll_ranks("")
                groups.abort()
            elif transport.launches.is_stranded():
                groups.abort()
