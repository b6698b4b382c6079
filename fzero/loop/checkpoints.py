"""`Checkpoints`: the latest few checkpoints of a run, by step."""

import os
import warnings
from pathlib import Path

from fzero.checkpoint import files, manifest, rotation
from fzero.checkpoint.load import load
from fzero.checkpoint.reading import mesh_of_like
from fzero.checkpoint.save import Saving, save_and_rotate, settled
from fzero.errors import CheckpointError, require_int
from fzero.paths import as_path
from fzero.runtime import signals
from fzero.runtime.mesh import Mesh, run
from fzero.runtime.rank import Rank
from fzero.tree import Tree

_NAME = "checkpoints.restore"


class Checkpoints:
    """A folder with a checkpoint for each saved step, of which it keeps the latest `keep`, or all if that is None.

    The latest is the one that was saved last, even if the run had gone back to an earlier step. An old one is removed
    only once a newer one is whole, and no other file is touched. Under a launcher all processes must call `save` and
    `restore`.

    >>> checkpoints = fz.Checkpoints(folder, keep=2)
    >>> for step in (10, 20, 30):
    ...     _ = checkpoints.save(step, {"w": fz.shard(torch.full((4,), step), fz.P("data"), mesh)})
    >>> checkpoints.steps, checkpoints.restore({"w": ...})
    ([20, 30], (30, {'w': tensor([30, 30, 30, 30])}))
    """

    def __init__(self, folder: str | os.PathLike[str], keep: int | None = 2) -> None:
        self._folder = as_path(folder, "folder")
        self._keep = None if keep is None else require_int("keep", keep, 1)
        files.make_folder(self._folder)  # so that a bad path is found before any training

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._folder)!r}, keep={self._keep})"

    @property
    def steps(self) -> list[int]:
        """The steps whose checkpoints are whole, ascending. It does not wait for a save in the background."""
        return sorted(each.step for each in rotation.step_folders(self._folder) if each.damage() is None)

    def path(self, step: int) -> Path:
        """The folder of a step's checkpoint, for `fz.load` and `fz.export`."""
        return rotation.path_of(self._folder, require_int("step", step, 0))

    def save(self, step: int, tree: Tree, background: bool = False) -> Saving:
        """Store `tree` as `fz.save` does, and once it is whole, remove the oldest."""
        return save_and_rotate(self.path(step), tree, background, rotation.Rotation(self._keep))

    def restore(self, like: Tree, donate: bool = False) -> tuple[int, Tree]:
        """The latest step and its tree, or `(0, like)` if there is none. `like` and `donate` are as in `fz.load`."""
        mesh = mesh_of_like(like)
        for each in rotation.step_folders(self._folder):
            settled(each.path)
        with signals.held(donates=donate):
            step = self._latest(mesh)
            while step is not None:
                try:
                    return step, load(self.path(step), like, donate=donate)
                except CheckpointError:  # the job that saves here may have removed it meanwhile
                    failed, step = step, self._latest(mesh)
                    if step in (failed, None):
                        raise
        return 0, like

    def _latest(self, mesh: Mesh | None) -> int | None:
        step, damage = _find_latest(self._folder) if mesh is None else run(mesh, _NAME, _ask_rank_0, self._folder)
        for complaint in damage:
            warnings.warn(f"Restoring step {step}, since a later checkpoint is not whole: {complaint}", stacklevel=3)
        return step


def _ask_rank_0(rank: Rank, root: Path) -> tuple[int | None, list[str]]:
    """Hosts may not see a shared folder change at the same moment, and all must restore one step."""
    found = _find_latest(root) if rank.index == 0 else None
    return rank.checker.barrier(_NAME, found, hint=f"All processes must call {_NAME}, not only process 0.")[0]


def _find_latest(root: Path) -> tuple[int | None, list[str]]:
    """The latest whole step, and what is wrong with any later ones. None only if there never was one."""
    for _ in range(2):  # another job may commit one and remove the rest during a search
        damage: list[str] = []
        for each in reversed(rotation.step_folders(root)):
            if not (each.is_committed and (each.ticket or manifest.is_in(each.path))):
                continue
            if (error := each.damage()) is None:
                return each.step, damage
            damage.append(str(error))
    if damage:
        raise CheckpointError("\n".join([f"No checkpoint in {root} is whole. To start over, move them away.", *damage]))
    if manifest.is_in(root):
        raise CheckpointError(
            f"{root} is itself a checkpoint. Read it with fz.load, and give Checkpoints another folder."
        )
    return None, []
