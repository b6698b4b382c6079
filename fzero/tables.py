"""A table that reads well in a terminal and in a notebook."""

import dataclasses
import html
from collections.abc import Sequence

_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
# Dark enough for white text, and distinct to colour-blind readers as far as eight can be.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#aa4499", "#b8860b", "#332288", "#882255", "#3a9bc7")


class Shown:
    """Something whose text and HTML are those of a table."""

    def _table(self) -> "Table":
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


@dataclasses.dataclass(frozen=True, repr=False)
class Table(Shown):
    """Rows of strings under a title, shown as aligned text or as HTML."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # "<" or ">" for each column
    note: str = ""
    pictures: Sequence[str] = ()  # HTML for the end of each row, which the text leaves out

    def _table(self) -> "Table":
        return self

    def text(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, self.align, widths, strict=True))
            for row in rows
        ]
        return "\n".join(line.rstrip() for line in (self.title, *lines, self.note) if line)

    def html(self) -> str:
        def line(row: Sequence[str], tag: str, picture: str) -> str:
            styles = (f"text-align:{'left' if side == '<' else 'right'};white-space:pre" for side in self.align)
            cells = [f'<{tag} style="{style}">{html.escape(x)}</{tag}>' for x, style in zip(row, styles, strict=True)]
            last = f'<{tag} style="text-align:left">{picture}</{tag}>' * any(self.pictures)
            return f"<tr>{''.join(cells)}{last}</tr>"

        pictures = self.pictures or [""] * len(self.rows)
        body = "".join(line(row, "td", picture) for row, picture in zip(self.rows, pictures, strict=True))
        table = f"<table><thead>{line(self.header, 'th', 'held by')}</thead><tbody>{body}</tbody></table>"
        return f"<div><b>{html.escape(self.title)}</b>{table}<small>{html.escape(self.note)}</small></div>"


def colour_of(rank: int) -> str:
    return COLOURS[rank % len(COLOURS)]


def unit_for(size: float) -> tuple[str, int]:
    """The decimal unit in which `size` bytes have at most three digits, and the bytes in one."""
    power = next((power for power in range(len(_UNITS)) if size < 999.5 * 1000**power), len(_UNITS) - 1)
    return _UNITS[power], 1000**power


def in_units(size: float) -> str:
    """A number of bytes for people to read, such as "1.5 GB"."""
    unit, divisor = unit_for(size)
    return f"{size / divisor:.3g} {unit}"
