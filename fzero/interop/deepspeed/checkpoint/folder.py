"""Finding a checkpoint's files, and telling from their names what cannot be read."""

import re
from pathlib import Path
from typing import NamedTuple

from fzero.checkpoint.files import explaining
from fzero.errors import CheckpointError

_OPTIMIZER_FILE = re.compile(r"(bf16_|fp16_|)zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_STAGE_3_MODEL_FILE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_MODEL_FILE = "mp_rank_00_model_states.pt"
_LONGEST_TAG = 4096
_FILES_SHOWN = 4

MERGE_FIRST = "Merge its weights with DeepSpeed's own tools, and pass the model to fz.functional."
_UNSUPPORTED = {
    r"(layer_\d+_)?expert_\d+_.*\.pt|expp_rank_.*\.pt": ("has mixture-of-experts layers", MERGE_FIRST),
    r"layer_\d+-.*\.pt": ("is pipeline-parallel", MERGE_FIRST),
    r".*mp_rank_0*[1-9]\d*_.*\.pt": ("is tensor-parallel", MERGE_FIRST),
    r"offloaded_tensors": ("keeps its optimizer in NVMe swap files", MERGE_FIRST),
    r"zero": ("is a universal checkpoint", "Load the checkpoint from which it was converted."),
}


def unsupported(folder: Path, what: str, fix: str) -> CheckpointError:
    return CheckpointError(f"{folder} {what}, which fz.load_deepspeed does not read. {fix}")


class Files(NamedTuple):
    """The files in the folder of one tag."""

    folder: Path
    names: frozenset[str]

    @property
    def first_model(self) -> Path:
        return self.models(1, is_stage_3=_MODEL_FILE not in self.names and self._has(r"zero_pp_.*_model_states\.pt"))[0]

    def models(self, ranks: int, is_stage_3: bool) -> tuple[Path, ...]:
        """The model files: one for each rank at stage 3, and otherwise only one."""
        return self._all([_STAGE_3_MODEL_FILE.format(rank) for rank in range(ranks)] if is_stage_3 else [_MODEL_FILE])

    def optimizers(self, ranks: int | None = None) -> tuple[Path, ...]:
        """The optimizer file of each of `ranks` ranks, which must be all there are. Without `ranks`, rank 0's."""
        found = [match for name in self.names if (match := _OPTIMIZER_FILE.fullmatch(name))]
        prefixes = {match[1] for match in found} or {""}
        highest = max((int(match[2]) for match in found), default=0)
        if len(prefixes) > 1 or (ranks is not None and highest >= ranks):
            raise CheckpointError(
                f"{self.folder} has more optimizer files than its run had partitions. Remove any that an earlier run "
                "left under this tag. If there are none, it used MiCS, which fz.load_deepspeed does not read."
            )
        (prefix,) = prefixes
        return self._all([f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks or 1)])

    def _has(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in self.names)

    def _all(self, names: list[str]) -> tuple[Path, ...]:
        if missing := [name for name in names if name not in self.names]:
            more = f" and {len(missing) - _FILES_SHOWN} more" if len(missing) > _FILES_SHOWN else ""
            raise CheckpointError(
                f"{self.folder} lacks {', '.join(missing[:_FILES_SHOWN])}{more}. "
                "If each host saved to a disk of its own, copy their files into one folder."
            )
        return tuple(self.folder / name for name in names)


def find_files(path: Path) -> Files:
    """The files of a checkpoint. `path` is the folder that has `latest`, or that of one tag."""
    files = _listed(path)
    if "latest" in files.names and (path / "latest").is_file():
        with explaining("read", path), open(path / "latest", errors="replace") as file:
            tag = file.read(_LONGEST_TAG).strip()
        if not tag or not tag.isprintable() or not _is_a_tag(path / tag):
            raise CheckpointError(f"{path / 'latest'} names {tag[:80]!r}, which is no checkpoint. {_advice(path)}")
        files = _listed(path / tag)
    elif not _is_a_tag(path):
        raise CheckpointError(f"{path} has neither a file named latest nor DeepSpeed's *_states.pt. {_advice(path)}")
    for pattern, (what, fix) in _UNSUPPORTED.items():
        if files._has(pattern):
            raise unsupported(files.folder, what, fix)
    return files


def _listed(folder: Path) -> Files:
    with explaining("read the folder", folder):
        return Files(folder, frozenset(each.name for each in folder.iterdir()))


def _is_a_tag(folder: Path) -> bool:
    with explaining("read the folder", folder):
        return any(folder.glob("*_states.pt"))


def _advice(folder: Path) -> str:
    if (folder / "manifest.json").exists():
        return "If fzero wrote it, use fz.load."
    if tags := sorted({file.parent.name for file in folder.glob("*/*_states.pt")}):
        return f"Pass the folder of one of its tags: {', '.join(tags)}."
    return "Pass the folder that was given to save_checkpoint."
