"""DataLoader workers that outlive a scheduler's warning, and end with the program.

A scheduler signals every process of a job. Torch's workers would die of that, and the loop would raise before it saves.
"""

import contextlib
import functools
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from fzero.runtime import signals
from fzero.runtime.local.controller import close_at_fork


class WorkerSetup:
    """The `worker_init_fn` of `fz.loader`. It ends by calling the user's."""

    def __init__(self, dataset: Any, users_fn: Callable[[int], None] | None) -> None:
        self._dataset, self._users_fn = dataset, users_fn
        self._program = _open_until_exit(os.getpid())

    def __call__(self, worker_id: int) -> None:
        signals.ignore_warnings()
        threading.Thread(target=self._exit_with_program, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.WARNINGS)
        # Users' code looks for its data set there, and would find the loader's wrapper.
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._users_fn is not None:
            self._users_fn(worker_id)

    def _exit_with_program(self) -> None:
        self._program.poll(None)
        os._exit(0)


@functools.cache
def _open_until_exit(pid: int) -> Connection:
    """The reading end of a pipe that closes when this process exits or is killed. The cache makes one a process."""
    reading, writing = multiprocessing.Pipe(duplex=False)
    # This runs before multiprocessing sends SIGTERM to the workers that are left, and waits for them.
    multiprocessing.util.Finalize(None, close_at_fork(writing).close, exitpriority=0)
    return reading


@contextlib.contextmanager
def holding_back_signals(loader: DataLoader[Any]) -> Iterator[None]:
    """Block a scheduler's warnings while workers start. They inherit that, and so are safe until `WorkerSetup` runs."""
    context = loader.multiprocessing_context or multiprocessing
    # A fork server would pass it on to all that it starts later, for any part of the program.
    blocks = loader.num_workers > 0 and context.get_start_method() != "forkserver"
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.WARNINGS if blocks else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
