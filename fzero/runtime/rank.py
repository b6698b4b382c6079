"""One rank of a mesh. A local worker and a launched process run the same code from here on."""

import atexit
import contextlib
import os
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

from fzero.errors import Error, MeshError, MismatchError, OutOfMemoryError, UsageError
from fzero.runtime import memory_reserve, signals
from fzero.runtime.backend import raw_collectives
from fzero.runtime.backend.collective_check import CollectiveChecker, UserCollectives, Withdrawn
from fzero.runtime.backend.transport import Transport
from fzero.runtime.grid import Axes
from fzero.runtime.launch.env import use_device
from fzero.runtime.launch.rank_info import RankInfo
from fzero.runtime.serialization.pickling import Key
from fzero.runtime.user_frames import users_traceback

T = TypeVar("T")

FORKED = "This mesh belongs to the parent process. Make a new one after a fork."
_REMEMBERED = 32
_thread = threading.local()  # its `rank`, during a call


class Rank:
    """This process's part of a mesh: its place, its communication, and the state of the call that it is running."""

    mesh: Any
    simulated_shard: Callable[..., Any] | None = None  # in `trainer.plan`: makes the stand-in for an offloaded shard

    def __init__(self, transport: Transport, infos: list[RankInfo], resources: contextlib.ExitStack) -> None:
        """Made by `job.join`. Closing `resources` releases what the join set up."""
        self.grid, self.index, self.device = transport.grid, transport.rank, transport.device
        self.transport = transport
        self.infos = infos
        self._resources = resources
        self.checker = CollectiveChecker(transport)
        self.closed_by: str | None = None  # why the mesh closed; None while it is open
        self.reports = True  # whether this rank's results reach the program
        self.calls = 0
        self.cleanup = contextlib.ExitStack()  # runs when a call ends, after any last requests are served
        self.after_use = contextlib.ExitStack()  # runs as soon as the user's function has run for the last time
        self._lasting_states: dict[type, Any] = {}
        self._remembered: OrderedDict[Any, Any] = OrderedDict()
        self._reset()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)
        raw_collectives.intercept(current_rank)
        memory_reserve.hold()

    def _reset(self) -> None:
        """Clear the state that belongs to one call."""
        self.checker.reset()
        self.collectives = UserCollectives()
        self._call_states: dict[type, Any] = {}
        self._checks: list[tuple[Tensor, str, type[Error]]] = []
        self._causes: list[tuple[Tensor, Callable[[], Error]]] = []
        self._background: list[Future[Any]] = []
        self._keys = 0

    def call(self, name: str, job: Callable[[], T]) -> T:
        """Run this rank's part of a call. Either all ranks return, or all raise the same error."""
        if os.getpid() != self._pid:
            raise UsageError(FORKED)
        self._lock.acquire()
        self.calls += 1
        _thread.rank = self
        self.transport.watchdog.begin(name)
        try:
            use_device(self.device)
            if (recorder := self.transport.recorder) is not None and name != "fz.trace":
                recorder.begin(name)
                self.cleanup.callback(recorder.begin, "")
                self.cleanup.enter_context(torch.profiler.record_function(f"fzero: {name}"))
            # On CUDA, backward would otherwise run on another thread, which Ctrl-C does not reach.
            with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
                return self._run(name, job)
        except BaseException as error:
            if isinstance(error, MeshError) or not isinstance(error, Error):
                self.close(str(error) if isinstance(error, MeshError) else f"{error!r} ended {name}.", broken=True)
            raise
        finally:
            _thread.rank = None
            if isinstance(self.checker.verdict, Withdrawn):  # the other ranks have not made this call
                self.calls -= 1
            with contextlib.ExitStack() as last:
                last.callback(self._lock.release)
                last.callback(self.transport.watchdog.begin, "")
                self.after_use.close()
                self.cleanup.close()
                torch.clear_autocast_cache()  # an autocast around the call would keep its casts of the weights
                self._reset()
                if self.transport.needs_new_groups and self.closed_by is None:  # now that the call's memory is free
                    self._replace_groups()

    def _replace_groups(self) -> None:
        try:
            with memory_reserve.released():
                self.transport.replace_groups()
        except BaseException as error:
            self.close(str(error), broken=True)
            raise

    def _run(self, name: str, job: Callable[[], T]) -> T:
        """Run `job` and the barrier that ends the call. Turn a failure into the error that all ranks raise."""
        try:
            result = job()
            self.read()
            urgencies = self.checker.barrier(f"the end of {name}", signals.urgency())
            if len(urgencies) > 1:
                signals.note_reached_all(all(urgencies))
        except (MeshError, signals.Abandoned):
            raise
        except BaseException as error:  # such as the SystemExit of a loss_fn
            verdict = self.checker.fail(error)
            if not isinstance(verdict, MeshError):
                self.transport.settle()
            if isinstance(verdict, OutOfMemoryError):  # whoever catches it needs the memory that its frames hold
                for each in filter(None, (error, error.__cause__)):
                    traceback.clear_frames(each.__traceback__)
            try:
                if verdict is error:
                    raise
                raise verdict from (error.__cause__ if type(error) is type(verdict) else error)
            finally:
                del verdict  # it would make a cycle, which keeps the failed call's tensors until a garbage collection
        self.transport.settle()
        return result

    @property
    def is_simulated(self) -> bool:
        """Whether this is the rank of `trainer.plan`, whose peers do not exist."""
        return self.simulated_shard is not None

    @property
    def places(self) -> list[str]:
        """Where each rank runs."""
        return [f"{info.device} on {info.host}" for info in self.infos]

    def along(self, axes: Axes) -> int:
        """This rank's position along `axes`."""
        return self.grid.index(self.index, axes)

    def peers(self, axes: Axes) -> list[int]:
        """The ranks that differ from this one only along `axes`, itself included."""
        return self.grid.groups(axes)[self.along(self.grid.others(axes))]

    def call_state(self, kind: type[T]) -> T:
        """The running call's one instance of `kind`, made on first use. Higher layers keep their flags in these."""
        if kind not in self._call_states:
            self._call_states[kind] = kind()
        return self._call_states[kind]

    def lasting_state(self, kind: type[T]) -> T:
        """Like `call_state`, for an instance that lasts as long as this rank."""
        if kind not in self._lasting_states:
            self._lasting_states[kind] = kind()
        return self._lasting_states[kind]

    def new_key(self) -> Key:
        """A key for a new sharded value. Ranks that make their values in the same order get the same keys."""
        self._keys += 1
        return self.calls, self._keys

    def check_later(self, failed: Tensor, message: str, kind: type[Error] = MismatchError) -> None:
        """Raise at the next `read` if the 0-dim `failed` is true. Looking now would stall a GPU."""
        self._checks.append((failed, message, kind))

    def raise_later(self, failed: Tensor, error: Callable[[], Error]) -> None:
        """Like `check_later`, for a fault that may make other checks fail. The next `read` raises `error()` alone."""
        self._causes.append((failed, error))

    def await_later(self, work: Future[Any]) -> None:
        """The next `read` waits for `work`, and raises its result unless that is None."""
        self._background.append(work)

    def result_of(self, work: Future[T]) -> T:
        """Wait for background work, under the watchdog: it may be waiting for a GPU that waits for a lost rank."""
        if self.device.type == "cuda" and not work.done():
            self.transport.poll(work.done)
        return work.result()

    def read(self, values: Tensor | None = None) -> list[float]:
        """Copy a float64 vector to the host. First raise any error that was left for later."""
        background, self._background = self._background, []
        if errors := [error for work in background if (error := self.result_of(work)) is not None]:
            raise errors[0]
        checks, self._checks = self._checks, []
        causes, self._causes = self._causes, []
        flags = [failed for failed, _ in causes] + [failed for failed, _, _ in checks]
        parts = [failed.double().reshape(1) for failed in flags]
        if values is not None:
            parts.append(values)
        numbers = self.transport.read(torch.cat(parts)) if parts else []
        for (_, cause), failed in zip(causes, numbers, strict=False):
            if failed:
                raise cause()
        numbers = numbers[len(causes) :]
        kinds = {message: kind for (_, message, kind), failed in zip(checks, numbers, strict=False) if failed}
        if kinds:
            first_kind = next(iter(kinds.values()))
            raise first_kind("\n".join(kinds))
        return numbers[len(checks) :]

    def recall(self, key: Any) -> Any:
        """What an earlier call asked this rank to `remember`, or None."""
        return self._remembered.get(key)

    def remember(self, key: Any, value: Any) -> None:
        """Keep something that saves later calls time. Only the most recent values are kept."""
        self._remembered[key] = value
        self._remembered.move_to_end(key)
        if len(self._remembered) > _REMEMBERED:
            self._remembered.popitem(last=False)

    def close(self, reason: str, broken: bool = False) -> None:
        """Leave the mesh, and tell the other ranks why. If `broken`, abort the collectives that are in flight."""
        if self.closed_by is None and os.getpid() == self._pid:
            self.closed_by = reason
            atexit.unregister(self._close_at_exit)
            self.transport.watchdog.leave(reason)
            if broken:
                self.transport.abort()
            self._resources.close()

    def _close_at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        self.close("its program ended." if error is None else f"its program raised:\n{users_traceback(error)}")


def running_rank(caller: str) -> Rank:
    """The rank on which the user's code called `fz.<caller>`. It raises where no collective may be called."""
    if not on_a_rank():
        raise UsageError(f"fz.{caller} runs on a rank. Call it inside fz.shard_map or a loss_fn.")
    if (transform := _thread.rank.collectives.forbidden_by) is not None:
        raise UsageError(f"fz.{caller} cannot run in {transform}, whose function knows no ranks. Use fz.shard_map.")
    return _thread.rank


def lend_to_thread(rank: Rank) -> None:
    """Make a new thread part of the call that `rank` is running. The rank's own thread must sleep while it runs."""
    _thread.rank = rank
    use_device(rank.device)


def current_rank() -> Rank | None:
    """The rank whose call this thread is running."""
    return getattr(_thread, "rank", None)


def on_a_rank() -> bool:
    """Whether this thread is running a call on a mesh, as it is inside `shard_map` or a loss_fn."""
    return getattr(_thread, "rank", None) is not None
