"""What a controlling process tells its local workers."""

import os
import sys
from typing import NamedTuple

import torch

from fzero.ranks.grid import Grid
from fzero.ranks.shipping import Key
from fzero.ranks.voices import Filter


class Start(NamedTuple):
    grid: Grid
    rank: int
    device: torch.device
    timeout: float
    store_port: int
    threads: int
    seed: int
    environ: dict[str, str]


class Settings(NamedTuple):
    """The process-wide state that a launched rank would have got by running the program itself."""

    path: list[str]
    directory: str | None
    default_dtype: torch.dtype
    matmul_precision: str
    deterministic: tuple[bool, bool]
    grad_enabled: bool
    autocast: list[tuple[str, bool, torch.dtype]]

    @classmethod
    def current(cls) -> "Settings":
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = None
        return cls(
            list(sys.path),
            directory,
            torch.get_default_dtype(),
            torch.backends.cuda.matmul.fp32_precision,
            (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
            torch.is_grad_enabled(),
            [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        )

    def adopt(self) -> None:
        if self == self.current():
            return
        sys.path[:] = self.path
        if self.directory is not None:
            os.chdir(self.directory)
        torch.set_default_dtype(self.default_dtype)
        torch.backends.cuda.matmul.fp32_precision = self.matmul_precision
        if self.deterministic != self.current().deterministic:
            torch.use_deterministic_algorithms(self.deterministic[0], warn_only=self.deterministic[1])
        torch.set_grad_enabled(self.grad_enabled)
        for kind, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


class Call(NamedTuple):
    """Two pickles follow: the function with its arguments, and this rank's own argument."""

    name: str
    settings: Settings
    dropped: list[Key]  # of residents whose handles are gone
    filters: list[Filter]  # of warnings


MESH = "mesh"  # the reference that stands for the mesh itself in a pickle
