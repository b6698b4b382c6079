"""One rank of a mesh. A local worker and a launched process run the same code from here on."""

import contextlib
import socket
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fzero.errors import Error, MeshError, MismatchError, UsageError
from fzero.ranks.agreement import Agreement
from fzero.ranks.grid import Axes, Grid, name_ranks
from fzero.ranks.requests import History
from fzero.ranks.shipping import Key
from fzero.ranks.transport import Transport

T = TypeVar("T")

_HISTORIES_KEPT = 16
_running: "Rank | None" = None


class Rank:
    mesh: Any

    def __init__(self, grid: Grid, index: int, device: torch.device, timeout: float) -> None:
        self.grid, self.index, self.device = grid, index, device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.transport = Transport(grid, index, device, timeout)
        self.agreement = Agreement(self.transport)
        self.closed_by: str | None = None
        self.reports = True  # whether this rank's results reach the program
        self.calls = 0
        self.cleanup = contextlib.ExitStack()  # runs when a call ends, after any last requests are served
        self._histories: OrderedDict[Any, History] = OrderedDict()
        self._reset()
        self._check_devices()
        self.transport.connect()

    def _reset(self) -> None:
        self.agreement.server = self.agreement.verdict = None
        self.collectives = 0  # explicit ones, so far in this call or microbatch
        self.coupled: set[str] = set()  # the axes over which they have moved data
        self.phase = ""  # of a step; explicit collectives must match in it
        self.varying: Axes = ()  # see Note [Collectives in a loss_fn]
        self._checks: list[tuple[Tensor, str]] = []
        self._keys = 0

    def call(self, name: str, job: Callable[[], T]) -> T:
        """Run this rank's part of a call. Either all ranks return, or all raise the same error."""
        global _running
        self.calls += 1
        _running = self
        try:
            # On CUDA, backward would otherwise run on another thread, which Ctrl-C does not reach.
            with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
                return self._run(name, job)
        except BaseException as error:
            if isinstance(error, MeshError) or not isinstance(error, Error):
                self.close(str(error) or f"{type(error).__name__} interrupted {name}.")
            raise
        finally:
            _running = None
            self.cleanup.close()
            self._reset()

    def _run(self, name: str, job: Callable[[], T]) -> T:
        try:
            result = job()
            self.read()
            self.agreement.meet(f"the end of {name}")
        except MeshError:
            raise
        except Exception as error:
            verdict = self.agreement.fail(error)
            if not isinstance(verdict, MeshError):
                self.transport.settle()
            if verdict is error:
                raise
            raise verdict from (error.__cause__ if isinstance(error, Error) else error)
        self.transport.settle()
        return result

    def along(self, axes: Axes) -> int:
        return self.grid.index(self.index, axes)

    def peers(self, axes: Axes) -> list[int]:
        """The ranks that differ from this one only along `axes`, itself included."""
        return self.grid.groups(axes)[self.along(self.grid.others(axes))]

    def new_key(self) -> Key:
        self._keys += 1
        return self.calls, self._keys

    def check_later(self, failed: Tensor, message: str) -> None:
        """Raise at the next `read` if the 0-dim `failed` is true. Looking now would stall a GPU."""
        self._checks.append((failed, message))

    def read(self, values: Tensor | None = None) -> list[float]:
        """Bring a float64 vector to the host, along with the outcome of all checks so far."""
        checks, self._checks = self._checks, []
        parts = [failed.double().reshape(1) for failed, _ in checks] + ([] if values is None else [values])
        numbers = self.transport.read(torch.cat(parts)) if parts else []
        messages = [message for (_, message), failed in zip(checks, numbers, strict=False) if failed]
        if messages:
            raise MismatchError("\n".join(dict.fromkeys(messages)))
        return numbers[len(checks) :]

    def recall(self, program: Any) -> History:
        return self._histories.get(program, {})

    def remember(self, program: Any, history: History) -> None:
        self._histories[program] = history
        self._histories.move_to_end(program)
        if len(self._histories) > _HISTORIES_KEPT:
            self._histories.popitem(last=False)

    def close(self, reason: str) -> None:
        if self.closed_by is None:
            self.closed_by = reason
            self.transport.close()

    def _check_devices(self) -> None:
        gpu = str(torch.cuda.get_device_properties(self.device).uuid) if self.device.type == "cuda" else None
        places = self.agreement.meet(f"{self.grid} on {self.device.type}", gpu and (socket.gethostname(), gpu))
        refuse_shared_gpus(places)


def refuse_shared_gpus(places: list[tuple[str, str] | None]) -> None:
    """`places` has each rank's host and GPU. NCCL may hang if two ranks share one."""
    users: dict[tuple[str, str], list[int]] = {}
    for rank, place in enumerate(places):
        if place is not None:
            users.setdefault(place, []).append(rank)
    shared = [f"{name_ranks(r)} share GPU {gpu} on {host}" for (host, gpu), r in users.items() if len(r) > 1]
    if shared:
        raise MeshError(
            f"Each rank needs its own GPU, but {'; '.join(shared)}. "
            'Check LOCAL_RANK and CUDA_VISIBLE_DEVICES, use fewer ranks, or pass device="cpu".'
        )


def running_rank(caller: str) -> Rank:
    if _running is None:
        raise UsageError(f"fz.{caller} runs on a rank. Call it inside fz.shard_map or a loss_fn.")
    return _running


def on_a_rank() -> bool:
    return _running is not None
