"""`Preemption`: a scheduler's warning, as a flag on which all processes agree."""

import contextlib
import signal
import threading
import warnings

from fzero.errors import UsageError
from fzero.runtime import background, signals
from fzero.runtime.mesh import Mesh, grid_of, is_open, own_rank, run
from fzero.runtime.rank import Rank

_NAME = "preemption.requested"


class Preemption:
    """Inside this `with` block, SIGTERM and SIGUSR1 do not end the program, and set `requested` instead.

    The loop then saves and stops. The end of the block waits for that save if it is in the background, and puts the
    earlier handlers back.

    >>> import signal
    >>> with fz.Preemption(mesh) as preemption:
    ...     before = preemption.requested
    ...     signal.raise_signal(signal.SIGTERM)
    ...     before, preemption.requested
    (False, True)
    """

    def __init__(self, mesh: Mesh) -> None:
        grid_of(mesh)
        self._mesh = mesh
        self._flag: signals.Flag | None = None
        self._is_requested = False
        self._handlers = contextlib.ExitStack()

    @property
    def requested(self) -> bool:
        """Whether any process has had a signal. All launched processes must read it together, and get one answer."""
        if self._flag is None:
            raise UsageError("A Preemption hears signals only in its block: `with fz.Preemption(mesh) as preemption:`.")
        if not self._is_requested:
            is_set = self._flag.is_set
            self._is_requested = run(self._mesh, _NAME, _on_any_rank, is_set) if is_open(self._mesh) else is_set
        return self._is_requested

    def __enter__(self) -> "Preemption":
        outer = signal.getsignal(signal.SIGTERM)
        self._flag = outer if isinstance(outer, signals.Flag) else signals.Flag()
        if self._flag is not outer and own_rank(self._mesh) is None:  # forget what the workers got before the block
            run(self._mesh, _NAME, _on_any_rank, False)
        if threading.current_thread() is not threading.main_thread():  # as under Ray Train
            warnings.warn("fz.Preemption will hear no signal here: Python gives them to the main thread.", stacklevel=2)
            return self
        for number in signals.PREEMPTIONS:
            earlier = signal.signal(number, self._flag)  # None if C code installed it
            self._handlers.callback(signal.signal, number, earlier or signal.SIG_DFL)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._handlers:
            if self._is_requested:  # a launcher may repeat the scheduler's signal, which would cut the last save short
                background.finish(self._mesh, together=error is None)


def _on_any_rank(rank: Rank, is_set: bool) -> bool:
    """Whether any rank's program has set its flag, or any local worker has had a signal of its own."""
    is_set |= not signals.take_ignored().isdisjoint(signals.PREEMPTIONS)
    return any(rank.checker.barrier(_NAME, is_set, hint=f"All processes must read {_NAME}, not only process 0."))
