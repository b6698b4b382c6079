"""A trace as a picture."""

from collections.abc import Sequence
from typing import Any

from fzero.errors import UsageError
from fzero.runtime.backend.recorder import HEADER, Event
from fzero.tables import COLOURS, colour_of, unit_for

_RANKS_SHOWN = 8
_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "reduce")
_COLOURS = dict(zip(_KINDS, COLOURS, strict=False)) | {HEADER: "#999999"}


def timeline(logs: Sequence[tuple[list[Event], list[tuple[float, int]]]]) -> Any:
    """A matplotlib figure of the first few ranks' logs: their collectives above, and their gathered bytes below."""
    try:
        from matplotlib import colors, patches, pyplot
    except ImportError:
        raise UsageError("Plotting a trace needs matplotlib: pip install matplotlib.") from None
    shown = logs[:_RANKS_SHOWN]
    kinds = [kind for kind in _COLOURS if any(event.kind == kind for events, _ in shown for event in events)]
    lanes = max(1.2, 0.22 * len(kinds) * len(shown))
    figure, (above, below) = pyplot.subplots(
        2, sharex=True, figsize=(9, lanes + 2.8), height_ratios=(lanes, 1.8), layout="constrained"
    )
    pyplot.close(figure)  # or a notebook would show it twice
    origin = min((event.start for events, _ in shown for event in events), default=0.0)
    end = max((event.start + event.time for events, _ in shown for event in events), default=1e-3)
    unit, divisor = unit_for(max(size for _, gathered in shown for _, size in gathered))
    for rank, (events, gathered) in enumerate(shown):
        for lane, kind in enumerate(kinds):
            height = 0.85 / len(kinds)
            band = rank - 0.425 + lane * height, 0.85 * height
            own = [e for e in events if e.kind == kind]
            in_flight = [(1000 * (e.start - origin), 1000 * e.time) for e in own]
            waiting = [(1000 * (e.start + e.time - e.waited - origin), 1000 * e.waited) for e in own]
            above.broken_barh(in_flight, band, facecolor=[0.75 + part / 4 for part in colors.to_rgb(_COLOURS[kind])])
            above.broken_barh(waiting, band, facecolor=_COLOURS[kind])
        times, sizes = zip(*gathered, (max(end, gathered[-1][0]), gathered[-1][1]), strict=True)
        below.step(
            [1000 * (time - origin) for time in times],
            [size / divisor for size in sizes],
            where="post",
            color=colour_of(rank),
            linewidth=1,
            label=f"rank {rank}",
        )
    above.set_yticks(range(len(shown)), [f"rank {rank}" for rank in range(len(shown))])
    above.set_ylim(len(shown) - 0.5, -0.5)
    above.set_title("Collectives: pale while in flight, solid while the rank waits", loc="left", fontsize=10)
    beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "fontsize": 9}
    above.legend(handles=[patches.Patch(color=_COLOURS[kind], label=kind) for kind in kinds], **beside)
    below.set(xlabel="ms", ylabel=f"gathered, {unit}", xlim=(0, 1000 * (end - origin)), ylim=(0, None))
    below.legend(**beside)
    return figure
