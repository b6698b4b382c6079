"""A table that reads well in a terminal and in a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple

_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # "<" or ">" for each column
    note: str = ""

    def text(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, self.align, widths, strict=True))
            for row in rows
        ]
        return "\n".join(line.rstrip() for line in (self.title, *lines, self.note) if line)

    def html(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            sides = ("left" if side == "<" else "right" for side in self.align)
            cells = zip(row, sides, strict=True)
            return "".join(f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>' for cell, side in cells)

        body = "".join(f"<tr>{line(row, 'td')}</tr>" for row in self.rows)
        table = f"<table><thead><tr>{line(self.header, 'th')}</tr></thead><tbody>{body}</tbody></table>"
        return f"<div><b>{html.escape(self.title)}</b>{table}<small>{html.escape(self.note)}</small></div>"


def in_units(size: float) -> str:
    """Bytes in decimal units, to three figures."""
    power = next((power for power in range(len(_UNITS)) if size < 999.5 * 1000**power), len(_UNITS) - 1)
    return f"{size / 1000**power:.3g} {_UNITS[power]}"
