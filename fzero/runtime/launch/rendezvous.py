"""Start-up: before the first collective, the processes send their rank info to a leader, who admits all or none.

A store may hold the keys of an earlier mesh, or of a job that torchrun has restarted. So each rendezvous has a fresh
name, and a process accepts only a verdict that lists the random ticket which it has just sent with its info.
"""

import contextlib
import json
import secrets
import time
import types
from collections.abc import Iterator
from typing import NamedTuple

from torch.distributed import DistError, Store

from fzero.errors import MeshError
from fzero.runtime.grid import name_ranks
from fzero.runtime.launch.rank_info import RankInfo, conflicts

_CURRENT = "fzero/rendezvous"
_STRAGGLER_SECONDS = 3.0  # how long a refusal waits for more processes, so that they hear it too


class Membership(NamedTuple):
    """The outcome of a successful rendezvous."""

    name: str  # unique, and known only to the job
    infos: list[RankInfo]  # by rank


def rendezvous(store: Store, info: RankInfo, leads: bool, patience: float) -> Membership:
    """Send `info` to the leader, and wait for its verdict. If it refuses the mesh, raise its reasons."""
    attendance = types.SimpleNamespace(awaits_verdict=False)
    try:
        return _attend(store, info, leads, patience, attendance)
    except DistError as error:
        if not attendance.awaits_verdict:  # this was the store of an earlier mesh, which rank 0 was closing
            raise
        raise MeshError("The mesh cannot start: rank 0 died during start-up. See its own output.") from error


def _attend(
    store: Store, info: RankInfo, leads: bool, patience: float, attendance: types.SimpleNamespace
) -> Membership:
    """The rendezvous itself. `attendance` tells the caller how far it had got, should the store fail."""
    ticket = secrets.token_hex(8)
    entry = json.dumps([ticket, info]) + "\n"
    if leads:
        _lead(store, secrets.token_hex(16), entry, info.world_size, patience)
    name = ""
    for _ in _polls(patience + 2 * _STRAGGLER_SECONDS):  # the leader's verdict says more than a timeout here
        current = store.get(_CURRENT).decode() if store.check([_CURRENT]) else ""
        closed = bool(name) and store.check([f"{name}/verdict"])
        attendance.awaits_verdict = bool(name) and not closed
        if closed:
            refusal, entries = json.loads(store.get(f"{name}/verdict"))
            if ticket in dict(entries):
                if not refusal:
                    return Membership(name, sorted(RankInfo(*fields) for _, fields in entries))
                with contextlib.suppress(DistError):  # the leader may count this process, and end before it replies
                    store.add(f"{name}/told", 1)
                for _ in _polls(_STRAGGLER_SECONDS if leads else 0):  # the store may end with this process
                    if store.add(f"{name}/told", 0) >= len(entries):
                        break
                raise MeshError(refusal)
        if current != name:
            name = current
            if not leads:
                _submit(store, name, entry)
    raise MeshError(
        f"Rank 0 did not admit {info} to a mesh within {patience:g} s. Check that every process makes the mesh, "
        "and that RANK and WORLD_SIZE describe one job."
    )


def _submit(store: Store, name: str, entry: str) -> None:
    store.append(f"{name}/infos", entry)  # type: ignore[attr-defined]
    store.add(f"{name}/count", 1)


def _lead(store: Store, name: str, entry: str, size: int, patience: float) -> None:
    """Collect the processes' infos, check them for conflicts, and publish the verdict."""
    _submit(store, name, entry)
    store.set(_CURRENT, name)
    count = 0
    last_arrival = 0.0
    for _ in _polls(patience):
        arrived = store.add(f"{name}/count", 0)
        if arrived > count:
            count, last_arrival = arrived, time.monotonic()
            entries = [json.loads(line) for line in store.get(f"{name}/infos").splitlines()]
            infos = [RankInfo(*fields) for _, fields in entries]
            problems = conflicts(infos)
        everyone = len(infos) >= max(info.world_size for info in infos)
        if everyone or (problems and time.monotonic() - last_arrival > _STRAGGLER_SECONDS):
            break
    missing = set(range(size)) - {info.rank for info in infos}
    if missing and not problems:
        problems = [
            f"WORLD_SIZE is {size}, but {name_ranks(missing)} did not join within {patience:g} s. "
            "See whether it was started, and its own output; if it was only slow, raise Mesh(timeout=)."
        ]
    refusal = "\n  ".join(["The mesh cannot start:", *problems]) if problems else ""
    store.set(f"{name}/verdict", json.dumps([refusal, entries]))


def _polls(seconds: float) -> Iterator[None]:
    """Pace a polling loop for `seconds`: yield at least once, and less often as time passes."""
    start = time.monotonic()
    yield
    while (passed := time.monotonic() - start) < seconds:
        time.sleep(min(0.002 + passed / 10, 0.5))
        yield
