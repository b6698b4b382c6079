"""Checking a path that the user gives, before anything is read or written."""

import os
import re
from pathlib import Path
from typing import Any

from fzero.errors import UsageError

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # pathlib drops the second slash
# Patterns of mistakes in one component of a path, each with its complaint and fix.
_MISTAKES = {
    re.compile(r"\$\{?[A-Za-z_]"): "names a variable that was not expanded. Use os.path.expandvars, and set it",
    re.compile(r"\{[\w.]*(:[^{}]*)?\}"): "has a field that was not filled in. Put an f before the string",
    re.compile(r"^\s|\s$|[\x00-\x1f]"): "has a stray space, line break or control character. Remove it",
    re.compile(r"^[A-Za-z]:\\"): "is a path of Windows. Give one of this machine",
}


def as_path(path: Any, name: str = "The path") -> Path:
    """The user's `path` as an absolute `Path`. One that looks like a mistake is refused, unless it exists."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        if text == "":
            shown = "empty"
        elif text:
            shown = repr(text)
        else:
            shown = type(path).__name__
        raise UsageError(f"{name} must be a path, not {shown}.")
    if _URL.match(text):
        raise UsageError(
            f"{name} {text!r} is a URL, and fzero uses only the file system. Mount the bucket, or use a local folder "
            f"and copy it. If this is the name of a local folder, write './{text}'."
        )
    expanded = os.path.expanduser(text)
    if expanded.startswith("~"):
        raise UsageError(f"{name} is {text!r}, and no such home is known. Give the full path.")
    absolute_path = Path(expanded).absolute()
    for part in (absolute_path, *absolute_path.parents):
        for pattern, complaint in _MISTAKES.items():
            if pattern.search(part.name) and not os.path.lexists(part):
                raise UsageError(f"{name} {text!r} {complaint}.")
    return absolute_path
