"""From a config file, which is Hjson as in DeepSpeed, to nested mappings."""

import collections
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import hjson

from fzero.errors import UsageError

MAX_BYTES = 64 * 1024  # real configs have a few thousand, and the parser is quadratic at worst
MAX_DEPTH = 16
_KEY = re.compile(r"""["']\s*:|,\s*\w+\s*:""")


def read_config(config: Any) -> tuple[str, Mapping[Any, Any]]:
    """What to call the config in messages, and its contents."""
    if isinstance(config, str | os.PathLike):
        name = f"The DeepSpeed config {os.fsdecode(config)}"
        return name, _parse(name, _text_of(name, config))
    if not isinstance(config, Mapping):
        raise UsageError(f"config must be the path of a DeepSpeed config or a dict, not {type(config).__name__}.")
    name = "The DeepSpeed config"
    list(_items(name, config))  # which checks the depth
    return name, config


def _text_of(name: str, path: Any) -> str:
    import chardet  # it is slow to import, and every rank imports fzero

    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"{name} cannot be read: {cause}. Pass the path of a file, or a dict.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is larger than the limit, {MAX_BYTES // 1024} KiB. Is it the right file?")
    if (encoding := chardet.detect(data)["encoding"]) is None:
        raise UsageError(f"{name} is not text in any known encoding. Is it the right file?")
    return data.decode(encoding, errors="replace")


def _parse(name: str, text: str) -> Mapping[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in collections.Counter(key for key, _ in pairs).items() if count > 1]:
            raise UsageError(f"{name} has {', '.join(map(repr, repeated))} twice in one block. Keep one.")
        return dict(pairs)

    try:
        tree = hjson.loads(text, object_pairs_hook=without_repeats)
    except UsageError:
        raise
    except hjson.HjsonDecodeError as error:
        cause = "it ends before its last bracket" if error.pos >= len(text) else error.msg
        raise UsageError(f"{name} is not JSON or Hjson. Line {error.lineno}, column {error.colno}: {cause}.") from None
    except RecursionError:
        raise _too_deep(name) from None
    except IndexError:  # the parser runs off the end
        raise UsageError(f"{name} ends inside a comment or a string. Close it.") from None
    except (OverflowError, ValueError):
        raise UsageError(f"{name} has a number that is too large for a float. Correct it.") from None
    if not isinstance(tree, Mapping) or not tree:
        raise UsageError(f'{name} has no keys. It must be one object, such as {{"train_batch_size": 8}}.')
    for key, value in _items(name, tree):
        # In Hjson, a word without quotes is a string that runs to the end of its line, over any other keys.
        if isinstance(value, str) and _KEY.search(value) and re.search(rf":\s*{re.escape(value)}", text):
            raise UsageError(f"{name} gives {key} the rest of its line, {value!r}. Write a JSON value there.")
    return tree


def _items(name: str, node: Any, depth: int = 1) -> Iterator[tuple[Any, Any]]:
    """Each key and its value, at any depth within the limit."""
    if isinstance(node, Mapping | list | tuple):
        if depth > MAX_DEPTH:
            raise _too_deep(name)
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield key, child
            yield from _items(name, child, depth + 1)


def _too_deep(name: str) -> UsageError:
    return UsageError(f"{name} is nested deeper than the limit, {MAX_DEPTH} levels. Is it the right one?")
