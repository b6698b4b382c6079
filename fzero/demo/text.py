"""The text that the demo learns."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer

from fzero.errors import UsageError


def read_text(path: Path | None, at_least: int) -> str:
    """The file's text, whatever its encoding and line ends; without a file, Python's own help topics."""
    if path is None:
        # Without its tables' rules and padding, which a small model would learn to repeat forever.
        return re.sub(r"([ =*~+-])\1+", r"\1", "\n".join(topics[name] for name in sorted(topics)))
    try:
        matches = charset_normalizer.from_bytes(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give --text a text file.") from None
    if (best := matches.best()) is None:
        raise UsageError(f"{path} is not text in any known encoding. Give --text a text file.")
    # Windows' code pages are often tied, and the western one is by far the most used.
    western = (m for m in matches if "cp1252" in m.could_be_from_charset and not best < m)
    text = "\n".join(str(next(western, best)).splitlines())
    if len(text) < at_least:
        raise UsageError(f"{path} has {len(text)} characters, and the demo needs {at_least}. Use a longer file.")
    return text
