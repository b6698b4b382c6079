"""The text that the demo and the examples learn."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import chardet

from fzero.errors import UsageError


def read_text(path: Path | None, at_least: int) -> str:
    """The file's text, whatever its encoding and line ends; without a file, Python's own help topics."""
    if path is None:
        # Without its tables' rules and padding, which a small model would learn to repeat forever.
        return re.sub(r"([ =*~+-])\1+", r"\1", "\n".join(topics[name] for name in sorted(topics)))
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give --text a text file.") from None
    if (encoding := chardet.detect(data, max_bytes=len(data) + 1)["encoding"]) is None:
        raise UsageError(f"{path} is not text in any known encoding. Give --text a text file.")
    text = "\n".join(data.decode(encoding, errors="replace").splitlines())
    if len(text) < at_least:
        raise UsageError(f"{path} has {len(text)} characters, and at least {at_least} are needed. Use a longer file.")
    return text
