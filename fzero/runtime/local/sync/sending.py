"""Pickling a call for local workers, with the overrides that its code needs, and unpickling it there."""

import contextlib
import importlib
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fzero.errors import Error, OutOfMemoryError, UsageError, is_out_of_memory
from fzero.runtime.local.sync import definitions
from fzero.runtime.local.sync.changes import WHOLE, Kept
from fzero.runtime.local.sync.definitions import Place
from fzero.runtime.local.sync.overrides import Ask, Overrides
from fzero.runtime.local.sync.shared_objects import SharedObjects
from fzero.runtime.serialization import pickling

Unsent = list[tuple[Any, tuple[int, Any]]]  # values that the workers have kept, each with its reference


class Sender:
    """Pickles the program's calls for its workers."""

    def __init__(self, refer: Callable[[Any], Any]) -> None:
        self._refer = refer
        self._overrides = Overrides()

    def pickle_call(self, name: str, value: Any, unsent: Unsent, ask: Ask) -> tuple[bytes, SharedObjects]:
        """Pickle `value` for the workers, and return the bytes and the objects that both sides then share.

        The bytes are several pickles with one memo: `value`, any lists of overrides, and last the references to logs.
        """
        try:
            return self._pickle_call(name, value, unsent, ask)
        except Error:
            raise
        except Exception:  # a module's data may no longer be what it was when its plan was made
            self._overrides.forget_plans()
        with explaining(name):
            return self._pickle_call(name, value, unsent, ask)

    def _pickle_call(self, name: str, value: Any, unsent: Unsent, ask: Ask) -> tuple[bytes, SharedObjects]:
        references = {id(each): reference for each, reference in unsent}
        copied: dict[int, Any] = {}

        def new_pickler(file: io.BytesIO) -> pickling.Pickler:
            pickler = pickling.Pickler(file, self._refer, to_workers=True, copied=copied)
            if references:
                pickler.persistent_id = lambda part: references.get(id(part))
            return pickler

        def size_of(part: Any) -> int | None:
            with contextlib.suppress(Exception), io.BytesIO() as file:
                new_pickler(file).dump(part)
                return file.tell()
            return None

        while True:  # again if something that was pickled by name turns out to need copying
            file = io.BytesIO()
            places: dict[Place, None] = {}
            pickler = new_pickler(file)
            pickler.dump(value)
            while roots := pickler.take_reached():
                plan = self._overrides.plan_for(roots, name, ask, size_of)
                copied |= plan.copied
                if new := [place for place in plan.sent if place not in places]:
                    places |= dict.fromkeys(new)
                    pickler.dump([(tuple(place), place.value()) for place in new])
            if pickler.named.isdisjoint(copied):
                break
        logs = [(log, reference) for log, reference in unsent if reference[1] is WHOLE]
        pickler.dump(tuple(reference for _, reference in logs))
        others = [*(log for log, _ in logs), *(place.owner() for place in places)]
        return file.getvalue(), SharedObjects(lambda: dict(pickler.memo.copy().values()), others)


@contextlib.contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn a failure to pickle the call `name` into one of fzero's errors."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError(
                f"The program ran out of memory as {name} sent its arguments to the workers."
            ) from error
        raise UsageError(
            f"{name} could not send its function or arguments to the local workers: {error}. "
            "Check the globals that the function uses: files, locks and generators cannot be pickled."
        ) from error


class Received(NamedTuple):
    """A call as a worker has unpickled it."""

    value: Any
    overrides: list[Any]  # their values
    shared: SharedObjects
    logs: set[int]


def unpickle_call(data: bytes, resolve: Callable[[Any], Any], kept: Kept, undo: contextlib.ExitStack) -> Received:
    """On a worker: unpickle a call and apply its overrides, which stay in place until `undo` is closed."""
    unpickler = pickling.Unpickler(io.BytesIO(data), resolve, kept.value_of)
    value = unpickler.load()
    overrides: list[tuple[Place, Any]] = []
    while isinstance(part := unpickler.load(), list):
        overrides += [(Place(*place), override) for place, override in part]
    for module in {place.module for place, _ in overrides}:
        with contextlib.suppress(ImportError):  # if the call needs it, the call will say so
            importlib.import_module(module)
    for place, override in sorted(overrides, key=lambda each: len(each[0].path)):
        undo.callback(definitions.override(place, override))
    logs = [kept.value_of(reference) for reference in part]
    shared = SharedObjects(unpickler.memo.copy, [*logs, *(place.owner() for place, _ in overrides)])
    return Received(value, [override for _, override in overrides], shared, set(map(id, logs)))
