"""One rank's part of a save. Each writes a file under a new name, and rank 0 then commits them: see manifest.py."""

import contextlib
import threading
import time
from pathlib import Path
from typing import NamedTuple

from fzero.checkpoint import files, manifest, structure
from fzero.checkpoint.manifest import Leaf
from fzero.checkpoint.rotation import Rotation
from fzero.errors import CheckpointError, is_out_of_memory
from fzero.runtime import memory_reserve
from fzero.runtime.grid import Grid, name_ranks
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Shard

_POLL_SECONDS = 0.25


class SavePlan(NamedTuple):
    """What one save stores and where, with the steps that one rank takes to store it."""

    folder: Path
    id: str
    rank: int
    grid: Grid
    tree: structure.Node
    leaves: list[Leaf]
    rotation: Rotation | None

    def prepare(self) -> None:
        """Make the folder, and on rank 0 claim it for this save."""
        files.make_folder(self.folder)
        if self.rank == 0:
            if self.rotation is not None:
                self.rotation.begin(self.folder)
            manifest.claim(self.folder, self.id)

    def write(self, shards: dict[str, Shard]) -> None:
        """Write this rank's file. Each shard is removed from `shards` as it is written, to free its memory."""
        entries = files.widest_first({key: files.TensorInfo(x.dtype, tuple(x.shape)) for key, x in shards.items()})
        checksums = {key: files.chunk_checksums(shards[key].cpu()) for key in entries}
        partial = self.folder / manifest.file_name(self.id, self.rank, "partial")
        files.write_tensors(partial, entries, checksums, (shards.pop(key).cpu() for key in entries))
        files.rename_durably(partial, self.folder / manifest.file_name(self.id, self.rank))

    def missing(self) -> list[int]:
        """The ranks whose files are not there yet."""
        return manifest.missing_ranks(self.folder, self.id, self.grid)

    def commit(self) -> None:
        manifest.commit(self.folder, self.id, self.grid, self.tree, self.leaves)
        if self.rotation is not None:
            self.rotation.end(self.folder)

    def explained(self, error: Exception) -> CheckpointError:
        """What to raise for an error in `write` or `commit`."""
        if is_out_of_memory(error):
            cause = "out of memory. A save needs host memory for its largest shard, and in the background for all"
        elif self.rank == 0 and manifest.was_overtaken(self.folder, self.id):
            cause = (
                "another job saved there at the same time, and its checkpoint was kept. Give each job its own folder"
            )
        elif isinstance(error, CheckpointError):
            return error
        else:
            cause = repr(error)
        return CheckpointError(f"Cannot write {self.folder}: {cause}.")


class Writer:
    """Writes one rank's file on a thread. Rank 0's also commits, so that a background save needs no further call."""

    def __init__(self, plan: SavePlan, shards: dict[str, Shard]) -> None:
        self._plan = plan
        self._failure = ""
        self._written = threading.Event()  # this rank's file is written, or has failed
        self._ended = threading.Event()  # the thread is done, with rank 0's commit
        self._none_to_come = threading.Event()  # no more files will appear
        self._is_cancelled = False
        try:
            with memory_reserve.released():
                threading.Thread(target=self._run, args=[shards], name="fzero save", daemon=True).start()
        except RuntimeError:  # there is no memory for its stack
            self._end(MemoryError())

    def finish(self, rank: Rank) -> None:
        """With all ranks, wait until the save is committed, or else remove its files and raise."""
        failures = self._await_all(rank, self._written)
        if not failures:
            self._none_to_come.set()
            failures = self._await_all(rank, self._ended, patient=True)
        if not failures:
            return
        self._is_cancelled = True
        self._none_to_come.set()
        folder, save_id = self._plan.folder, self._plan.id
        is_abandoned = rank.checker.barrier("a failed save", rank.index == 0 and manifest.abandon(folder, save_id))[0]
        if is_abandoned:
            with contextlib.suppress(OSError):  # rank 0 may not see this file
                (folder / manifest.file_name(save_id, rank.index)).unlink()
        if rank.index in failures:
            raise CheckpointError(failures[rank.index])

    def finish_alone(self, rank: Rank) -> None:
        """Wait for this rank's part, when the others may never come to `finish`."""
        self._written.wait()
        deadline = time.monotonic() + rank.transport.watchdog.timeout
        while not self._ended.wait(_POLL_SECONDS):
            gone = rank.transport.watchdog.gone()
            if time.monotonic() > deadline or gone.intersection(self._plan.missing()):
                self._none_to_come.set()
        if self._failure:
            raise CheckpointError(self._failure)

    def _await_all(self, rank: Rank, done: threading.Event, patient: bool = False) -> dict[int, str]:
        """Wait until all ranks are `done`, and return their failures. They keep passing barriers, so none times out.

        Unless `patient`, a rank fails when it is slower than the fastest by the mesh's timeout.
        """
        timeout = rank.transport.watchdog.timeout
        deadline = float("inf")
        while True:
            done.wait(min(_POLL_SECONDS, timeout / 4))
            outcome = self._failure if done.is_set() else None
            if outcome is None and time.monotonic() > deadline:
                outcome = (
                    f"Cannot write {self._plan.folder}: it took {timeout:g} s longer than on other ranks. "
                    "If the disk was only slow, raise Mesh(timeout=)."
                )
            outcomes = rank.checker.barrier("the progress of a save", outcome)
            if None not in outcomes:
                return {index: failure for index, failure in enumerate(outcomes) if failure}
            if not patient and any(each is not None for each in outcomes):
                deadline = min(deadline, time.monotonic() + timeout)

    def _run(self, shards: dict[str, Shard]) -> None:
        try:
            self._plan.write(shards)
            self._written.set()
            if self._plan.rank == 0:
                self._commit_when_complete()
        except Exception as error:
            shards.clear()
            self._end(error)
        else:
            self._end(None)

    def _commit_when_complete(self) -> None:
        """On rank 0: wait for every rank's file to appear, and commit unless the save was cancelled."""
        plan = self._plan
        pause = 0.002
        while plan.missing() and not self._none_to_come.wait(pause):
            pause = min(2 * pause, 1.0)
        if self._is_cancelled:
            return
        if missing := plan.missing():
            raise CheckpointError(
                f"Rank 0 cannot see the file of {name_ranks(missing)} in {plan.folder}. "
                "Save to a folder that all hosts share, and that no other job is saving to."
            )
        plan.commit()

    def _end(self, error: Exception | None) -> None:
        self._failure = "" if error is None else str(self._plan.explained(error))
        self._written.set()
        self._ended.set()
