"""Noticing which attributes of a bound module change while a loss runs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fzero import torch_private
from fzero.runtime.rank import Rank
from fzero.runtime.serialization.captured import Captured
from fzero.training.module_state.attributes import attributes_of, copied, distance, floats_in, set_attribute

MISSING = object()
_MODELS_REMEMBERED = 256


class AttributePlace(NamedTuple):
    """An attribute of one of the modules that a loss binds."""

    call: int  # of `apply`, within one run of the loss
    module: int
    attribute: str


Values = dict[AttributePlace, Any]


class BoundModules:
    """What `apply` reports about the modules that it binds, during one call on a rank."""

    observer: Any = None  # its `bound` method is shown each one
    has_time_first = False  # whether one has batch_first=False


class CheckedModels(dict[Any, tuple[int, Any]]):
    """For each model that a rank has trained: its steps so far, and the attributes that may change."""


class ChangeRecorder:
    """Sees each module that `apply` binds, and notes which attributes then change."""

    def __init__(self, given: Mapping[AttributePlace, Any] | None = None) -> None:
        """With `given` the run is a check's: the modules start with those values, and `restore` must follow."""
        self._given = given or {}
        self._is_check = given is not None
        self.calls: list[tuple[Sequence[str], Sequence[nn.Module]]] = []
        self.before: Values = {}
        self._floats: dict[AttributePlace, list[Any]] = {}
        self._shared: list[Captured] = []

    def bound(self, model: Any, paths: Sequence[str], modules: Sequence[nn.Module]) -> None:
        """Record the attributes of modules that `apply` has just bound, after setting any that were given."""
        call = len(self.calls)
        self.calls.append((paths, modules))
        with torch_private.plain_operations():
            if self._is_check:
                values = [value for _, value in self._read(call)]
                self._shared.append(Captured(*(x for x in values if isinstance(x, Tensor | Collection))))
            for place, value in self._given.items():
                if place.call == call and place.module < len(modules):
                    set_attribute(modules[place.module], place.attribute, copied(value))
            for place, value in self._read(call):
                self._floats[place], self.before[place] = floats_in(value), copied(value)

    def restore(self) -> None:
        """Undo a check's writes to the tensors and inner containers that all copies of a module share."""
        for captured in reversed(self._shared):
            for variable in captured.variables:
                variable.restore()

    def _read(self, call: int) -> Iterator[tuple[AttributePlace, Any]]:
        for index, module in enumerate(self.calls[call][1]):
            for attribute, value in attributes_of(module).items():
                yield AttributePlace(call, index, attribute), value

    def after(self) -> tuple[Values, set[AttributePlace]]:
        """The attributes that changed or were given, and those of them whose floats were all assigned anew."""
        now = {place: value for call in range(len(self.calls)) for place, value in self._read(call)}
        with torch_private.plain_operations():
            values = {
                place: copied(value)
                for place, value in now.items()
                if place in self._given or distance(value, self.before.get(place, MISSING))
            }
        earlier = {place: set(map(id, self._floats.get(place, ()))) for place in values}
        return values, {place for place in values if earlier[place].isdisjoint(map(id, floats_in(now[place])))}

    def name(self, place: AttributePlace) -> str:
        return f"{self.calls[place.call][0][place.module]}.{place.attribute}".lstrip(".")


class ModuleWatch:
    """Notes whether a step's modules change any attribute. It looks at a model's 1st step, its 10th, and so on.

    What it has seen stays on the rank, since a local worker gets a new `apply` with each call.
    """

    def __init__(self, rank: Rank, loss_fn: Any) -> None:
        code = getattr(loss_fn, "__code__", None)
        self._loss = (code.co_filename, code.co_firstlineno) if code else type(loss_fn).__name__
        self._rank = rank
        self._phase = ""
        self._checked = rank.lasting_state(CheckedModels)
        self._models: set[Any] = set()
        self._recorder = ChangeRecorder()
        self._recorded: list[Any] = []  # the model of each of the recorder's calls
        self._changed: set[tuple[Any, str]] = set()
        self.needs_check = False  # whether `finish` was true on any rank; the context sets it

    def bound(self, model: Any, paths: Sequence[str], modules: Sequence[nn.Module]) -> None:
        """Note that `apply` has bound these modules. `model` is equal for all copies of one module in one mode."""
        if self._phase != self._rank.collectives.phase:  # a new microbatch
            self._phase = self._rank.collectives.phase
            self._collect()
        key = model, self._loss
        self._models.add(key)
        steps, _ = self._checked.get(key, (0, ()))
        if str(steps + 1).rstrip("0") == "1":  # a power of 10
            self._recorded.append(key)
            self._recorder.bound(model, paths, modules)

    def _collect(self) -> None:
        if self._recorded:
            changed, _ = self._recorder.after()
            self._changed |= {(self._recorded[place.call], self._recorder.name(place)) for place in changed}
            self._recorder, self._recorded = ChangeRecorder(), []

    def finish(self) -> bool:
        """Stop watching, and say whether an attribute has changed that no earlier check has passed."""
        self._rank.call_state(BoundModules).observer = None
        self._collect()
        return any(name not in self._checked.get(key, (0, ()))[1] for key, name in self._changed)

    def count_step(self) -> None:
        """Count a step, and accept its changes. A step that is refused skips this, so the next is checked again."""
        memory = self._checked
        for key in self._models:
            steps, names = memory.pop(key, (0, ()))
            memory[key] = steps + 1, {*names, *(name for each, name in self._changed if each == key)}
        while len(memory) > _MODELS_REMEMBERED:
            del memory[next(iter(memory))]
