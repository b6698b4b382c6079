"""A local worker reads its input from the program's user, so that `breakpoint()` and `input()` work on a rank."""

import signal
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from fzero.runtime.signals import Interrupted

_TURN_SECONDS = 1.0  # how long the rank that was just answered has to ask again, before another is served


class LineWanted(NamedTuple):
    """A worker's message to the program, which answers with a line."""

    prompt: str


def programs_input(ask: Callable[[LineWanted], str | None]) -> Callable[..., str]:
    """A worker's replacement for the built-in `input`, by which pdb reads its commands too."""

    def input(prompt: object = "", /) -> str:
        # Only a call's own thread may use the channel to the program.
        line = ask(LineWanted(str(prompt))) if threading.current_thread() is threading.main_thread() else ""
        if line is None:
            raise Interrupted
        if not line:
            raise EOFError("The program has no more input.")
        return line.removesuffix("\n")

    return input


class Waiting:
    """The ranks that wait for a line of input. The user stays with one of them until it stops asking."""

    def __init__(self, ranks: int) -> None:
        self._is_alone = ranks == 1
        self._prompts: dict[int, str] = {}
        self._last_rank = -1
        self._turn_ends = 0.0

    def add(self, rank: int, prompt: str) -> None:
        self._prompts[rank] = prompt

    def next_rank(self) -> int | None:
        """The rank to answer now, if any."""
        if self._last_rank in self._prompts:
            return self._last_rank
        return min(self._prompts) if self._prompts and time.monotonic() > self._turn_ends else None

    def read_line(self, rank: int) -> str | None:
        """Show a rank's prompt, and read the user's answer."""
        prompt = self._prompts.pop(rank)
        line = _read_line(prompt if self._is_alone else f"[rank {rank}] {prompt}")
        self._last_rank = rank
        self._turn_ends = time.monotonic() + _TURN_SECONDS
        return line


def _read_line(prompt: str) -> str | None:
    """A line from the program's user, "" if there is no more input, or None after Ctrl-C."""
    in_main = threading.current_thread() is threading.main_thread()
    # During a call Ctrl-C is only noted, which would not end the wait.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler) if in_main else None
    try:
        return input(prompt) + "\n"  # a notebook replaces `input` with its own
    except KeyboardInterrupt:
        return None
    except (EOFError, OSError, RuntimeError, ValueError):  # the stream is closed, or the front end takes no input
        return ""
    finally:
        if handler is not None:
            signal.signal(signal.SIGINT, handler)
