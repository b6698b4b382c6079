"""Write the table that ends from-deepspeed.md, from the keys that the reader knows. `make reference` runs this."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from fzero.interop.deepspeed.keys import BLOCKS, Fate, Key

PAGE = Path(__file__).with_name("from-deepspeed.md")
MARK = "<!-- `make reference` writes the rest. -->\n"


def page() -> str:
    blocks = [PAGE.read_text().partition(MARK)[0] + MARK.rstrip()]
    for block, keys in BLOCKS.items():
        blocks += [
            f"### {block or 'At the top'}",
            "\n".join(["| Key | Default | Here | |\n|---|---|---|---|", *rows(keys)]),
        ]
    return "\n\n".join(blocks) + "\n"


def rows(keys: list[Key]) -> Iterator[str]:
    for (default, fate, note), alike in itertools.groupby(keys, lambda key: (key.default, fate_of(key), key.note)):
        names = ", ".join(f"`{key.name}`" for key in alike)
        yield f"| {names} | {'' if default is None else json.dumps(default)} | {fate} | {note} |"


def fate_of(key: Key) -> str:
    allowed = " or ".join(map(json.dumps, key.harmless))
    return f"refused unless {allowed}" if key.fate is Fate.REFUSED and allowed else key.fate


if __name__ == "__main__":
    PAGE.write_text(page())
