"""The named tuples that a checkpoint gives back as their own classes."""

from typing import Any, TypeVar

T = TypeVar("T", bound=type)

KNOWN_RECORDS: dict[tuple[str, ...], type] = {}  # by the name of the class, and then those of its fields
OPEN_RECORDS: set[type] = set()


def known_record(cls: T) -> T:
    """Let a named tuple come back as its own class. Any other comes back as a new one with the same fields.

    It may gain fields that have defaults: a checkpoint from before then gives those.
    """
    record: Any = cls
    for added in range(len(record._field_defaults) + 1):
        KNOWN_RECORDS[cls.__name__, *record._fields[: len(record._fields) - added]] = cls
    return cls


def open_record(cls: T) -> T:
    """A known record whose contents change their structure during training, so that `like` cannot foresee it.

    It is loaded as it was stored. A tensor is sharded if `like` has its like at the same path, and is otherwise plain.
    """
    OPEN_RECORDS.add(cls)
    return known_record(cls)
