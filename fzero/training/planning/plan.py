"""The result of `fz.plan` and of `trainer.plan`."""

import dataclasses
from typing import Any

from fzero.errors import UsageError
from fzero.tables import COLOURS, Shown, Table, in_units, unit_for

STATE_KINDS = (
    "master weights",
    "frozen leaves and buffers",
    "optimizer state",
    "compute copies",
    "gradients",
    "second state",
    "updates",
)
STEP_KINDS = (*STATE_KINDS, "consts", "gathered weights", "gradients in flight", "activations")
_BAR_LENGTH = 30


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Shown):
    """Made by `trainer.plan` or `fz.plan`. The bytes are those of the rank that holds most. It prints as a table."""

    bytes_by_kind: dict[str, int]
    """On its device. From `trainer.plan`, they are those at the peak of a step."""
    offloaded_bytes: dict[str, int]
    """In host memory, under "cpu", and in each folder."""
    largest_unit: str
    """The path of the largest layer that is gathered at once at stage 3."""
    largest_unit_bytes: int
    bytes_sent: int
    """In one step, if the loss uses each leaf once. From stage 2, a leaf may travel again for each further use."""
    _title: str
    microbatch_rows: int | None = None
    """Of the largest microbatch. None from `fz.plan`, and for ready-made microbatches."""
    _timeline: tuple[dict[str, int], ...] = ()  # the bytes by kind at moments throughout a step

    @property
    def state_bytes(self) -> int:
        """The weights, the gradients and the optimizer's state, with their copies, but nothing that is in flight."""
        return sum(self.bytes_by_kind[kind] for kind in STATE_KINDS)

    @property
    def peak_bytes(self) -> int | None:
        """The most that a step holds at once: the sum of `bytes_by_kind`. None from `fz.plan`, which sees no loss."""
        return sum(self.bytes_by_kind.values()) if self._timeline else None

    def plot(self) -> Any:
        """A matplotlib figure of the bytes by kind throughout a step. It needs a plan from `trainer.plan`."""
        if self.peak_bytes is None:
            raise UsageError("fz.plan runs no step, so there is nothing to plot. Use trainer.plan(params, batch).")
        try:
            from matplotlib import pyplot
        except ImportError:
            raise UsageError("Plotting a plan needs matplotlib: pip install matplotlib.") from None
        unit, divisor = unit_for(self.peak_bytes)
        sizes = {kind: [moment.get(kind, 0) / divisor for moment in self._timeline] for kind in self.bytes_by_kind}
        shown = {kind: each for kind, each in sizes.items() if max(each) * divisor >= self.peak_bytes / 200}
        figure, axes = pyplot.subplots(figsize=(9, 3.5), layout="constrained")
        pyplot.close(figure)  # or a notebook would show it twice
        axes.stackplot(range(len(self._timeline)), *shown.values(), labels=list(shown), colors=COLOURS, step="mid")
        axes.set(xlabel="a step's allocations, in order", xticks=[], ylabel=unit, xlim=(0, len(self._timeline) - 1))
        axes.set_title(self._title, loc="left", fontsize=10)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9, reverse=True)
        return figure

    def _table(self) -> Table:
        total = sum(self.bytes_by_kind.values())
        kinds = [
            (f"  {kind}", in_units(size), "█" * round(_BAR_LENGTH * size / total))
            for kind, size in self.bytes_by_kind.items()
            if size
        ]
        others = [(f"offloaded to {location}", size) for location, size in self.offloaded_bytes.items()]
        others += [(f"largest unit, {self.largest_unit}", self.largest_unit_bytes), ("sent in a step", self.bytes_sent)]
        heading, note = "peak of a step", ""
        if self.peak_bytes is None:
            heading = "state"
            note = "Activations are not counted, and nor is anything in flight. trainer.plan counts both."
        rows = [(heading, in_units(total), ""), *kinds, *((label, in_units(size), "") for label, size in others)]
        return Table(self._title, ("", "a rank", ""), rows, "<><", note)
