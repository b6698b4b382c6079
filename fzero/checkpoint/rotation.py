"""A folder with one checkpoint for each step, of which only the latest are kept.

Note [Tickets]. Before a save writes, rank 0 makes an empty file in the step's folder, whose name has a number above all
before it. That gives the order of the saves, which neither the steps do, as a run may go back, nor the files' times, as
they may be copied. It also shows which folders are rotation's to remove, so it is the last file to go.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from fzero.checkpoint import files, manifest
from fzero.errors import CheckpointError

_TICKET = "fzero-save-"


class StepFolder(NamedTuple):
    """The folder of one step. These sort in the order in which they were saved."""

    ticket: int  # 0 if it has none
    step: int
    path: Path

    @property
    def is_committed(self) -> bool:
        return os.path.lexists(self.path / manifest.NAME)

    def damage(self) -> CheckpointError | None:
        """Why this is not a whole checkpoint, as far as its manifest and the sizes of its files tell."""
        try:
            for name, size, header in manifest.read(self.path).files:
                files.ShardFile(self.path / name, size, header).close()
        except CheckpointError as error:
            return error
        return None


def path_of(root: Path, step: int) -> Path:
    return root / f"step-{step:08}"


def step_folders(root: Path) -> list[StepFolder]:
    """Those in `root`, whole or not, with the latest last."""
    found = []
    for name in _names_in(root):
        if (match := re.fullmatch(r"step-([0-9]+)", name)) and (path := path_of(root, int(match[1]))).name == name:
            found.append(StepFolder(max(_tickets_in(path), default=0), int(match[1]), path))
    return sorted(found)


class Rotation(NamedTuple):
    """What rank 0 does before and after a save to a step's folder."""

    keep: int | None

    def begin(self, folder: Path) -> None:
        """See Note [Tickets]."""
        number = 1 + max((each.ticket for each in step_folders(folder.parent)), default=0)
        with files.explaining("write", folder):
            (folder / f"{_TICKET}{number}").touch()

    def end(self, folder: Path) -> None:
        """Remove what the checkpoint in `folder`, which is whole, has made needless. A failure leaves more behind."""
        with contextlib.suppress(CheckpointError, ValueError):
            found = step_folders(folder.parent)
            *earlier, latest = found[: [each.path for each in found].index(folder) + 1]
            kept = 1
            for each in reversed(earlier):
                if each.is_committed and (self.keep is None or (kept < self.keep and each.damage() is None)):
                    kept += 1
                # A run that starts over by mistake must not cost the steps that it has yet to reach.
                elif each.step < latest.step or not each.is_committed:
                    _remove(each)


def _remove(folder: StepFolder) -> None:
    """Remove the files that a save wrote there, and then the folder, unless it holds others."""
    if folder.ticket and not folder.path.is_symlink():
        with contextlib.suppress(OSError, CheckpointError):
            manifest.remove(folder.path)
            for number in sorted(_tickets_in(folder.path)):
                (folder.path / f"{_TICKET}{number}").unlink()
            folder.path.rmdir()


def _tickets_in(folder: Path) -> list[int]:
    return [int(match[1]) for name in _names_in(folder) if (match := re.fullmatch(rf"{_TICKET}([0-9]+)", name))]


def _names_in(folder: Path) -> list[str]:
    """Nothing if there is no such folder. Any other failure raises, since it might hide the latest checkpoint."""
    with files.explaining("read", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []
