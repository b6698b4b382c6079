"""What the program has changed in imported modules, which a local worker does not get by importing them.

Note [Overrides]. A worker imports the user's modules and the libraries itself, so that what they register on import
is there. Before a call, the program lists the places on which the call's code depends, and asks the workers once
whether they have the same there. What differs travels with each call, and is in place for as long as it runs.
So does the data in the user's modules, without asking, since it may change at any time.
"""

import functools
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from fzero.errors import refuse
from fzero.runtime.local.sync import definitions
from fzero.runtime.local.sync.changes import KeptOnWorkers
from fzero.runtime.local.sync.definitions import ABSENT, METHODS, Difference, Place, Question, origin_of, table_of
from fzero.runtime.local.sync.dependencies import Dependencies, is_data, is_imported
from fzero.runtime.serialization import origins, pickling
from fzero.runtime.serialization.captured import ATOMS, Captured

_LARGEST_ALWAYS_SENT = 2**16  # bytes; larger data is sent only if it differs from the workers' own
_PLANS_KEPT = 64
_DEEPEST = 4  # levels of an object that cannot be pickled, within which its other parts are sent

Ask = Callable[[list[Question], list[str]], dict[Place, Difference]]
Size = Callable[[Any], int | None]  # of a value's pickle; None if it has none


class OverridePlan:
    """The places whose values are sent with some code. It is valid until the program changes any of the others."""

    def __init__(self) -> None:
        self.sent: list[Place] = []
        self.copied: dict[int, Any] = {}  # functions and classes that a worker must not look up by name
        self._getters: list[Callable[[Any], Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._tables: list[Any] = []
        self._lengths: list[int] = []
        self._data: list[tuple[Place, type]] = []
        self._captured: list[Captured] = []

    def expect(self, place: Place, value: Any) -> None:
        """Make the plan depend on `place` holding this very object."""
        table = table_of(place.owner())
        self._getters.append(functools.partial(dict.get, table) if isinstance(table, dict) else table.get)
        self._keys.append(place.path[-1])
        self._values.append(None if value is ABSENT else value)

    def expect_contents(self, value: Any) -> None:
        """Make the plan depend on `value` not being changed in place."""
        self._captured.append(Captured(value))

    def expect_lengths(self, tables: list[Any]) -> None:
        """Make the plan depend on each of `tables` keeping its length."""
        self._tables, self._lengths = tables, list(map(len, tables))

    def always_send(self, place: Place, value: Any) -> None:
        """Send the data at `place` with every call. The plan depends only on its type."""
        self.sent.append(place)
        self._data.append((place, _kind_of(value)))

    def holds(self) -> bool:
        """Whether the plan is still valid."""
        # This runs before every call, over thousands of places, so the loops are left to `map`.
        return (
            all(map(operator.is_, map(operator.call, self._getters, self._keys), self._values))
            and list(map(len, self._tables)) == self._lengths
            and all(_kind_of(place.value()) is kind for place, kind in self._data)
            and not any(captured.has_changed() for captured in self._captured)
        )


def _kind_of(value: Any) -> type:
    return type(None) if type(value) in ATOMS else type(value)


class Overrides:
    """Makes override plans, and caches them and the workers' answers."""

    def __init__(self) -> None:
        self._plans: OrderedDict[frozenset[Any], OverridePlan] = OrderedDict()
        self._answers: dict[Question, Difference | None] = {}

    def forget_plans(self) -> None:
        self._plans.clear()

    def plan_for(self, roots: dict[Any, pickling.Reached], name: str, ask: Ask, size_of: Size) -> OverridePlan:
        """The plan for the code in `roots`, from the cache if it still holds. `name` is the call's, for an error."""
        key = frozenset(roots)
        plan = self._plans.pop(key, None)
        if plan is None or not plan.holds():
            plan = self._make_plan(Dependencies(roots.values()), name, ask, size_of)
        self._plans[key] = plan
        if len(self._plans) > _PLANS_KEPT:
            self._plans.popitem(last=False)
        return plan

    def _make_plan(self, dependencies: Dependencies, name: str, ask: Ask, size_of: Size) -> OverridePlan:
        plan = OverridePlan()
        questions = [Question(place.child(METHODS), None, False) for place in dependencies.classes]
        for place, value in dependencies.places.items():
            questions += _questions_about(place, value, plan, size_of, _DEEPEST)
        self._ask_what_is_new(questions, ask)
        unsendable = []
        for question in questions:
            place, difference = question.place, self._answers[question]
            if difference is None:
                continue
            if place.path[-1] == METHODS:
                deleted = [method for method in difference.methods if method not in vars(place.owner())]
                plan.sent += [Place(place.module, (*place.path[:-1], method)) for method in deleted]
                continue
            value = place.value()
            if _is_patch(place, value, difference):
                if size_of(value) is not None:
                    plan.sent.append(place)
                    plan.copied |= {id(each): each for each in _stale_definitions(place, value)}
                elif _must_travel(place, value):
                    unsendable.append(f"{place}: now a {type(value).__name__} from {origin_of(value)}")
        refuse(
            f"{name} depends on values that the program has changed since their modules were imported. "
            "Local workers import their own, and these cannot be pickled",
            unsendable,
            "Make the change in a module of your own as it is imported, or run the program under torchrun.",
        )
        plan.expect_lengths(dependencies.open_tables)  # last, since pickling may add an attribute to a class
        return plan

    def _ask_what_is_new(self, questions: list[Question], ask: Ask) -> None:
        new = [question for question in questions if question not in self._answers]
        if not new:
            return
        # A library may patch another as it is imported, and the workers can do the same.
        patchers = [origin_of(question.place.value()) for question in new]
        modules = [*(question.place.module for question in new), *(x for x in patchers if not origins.is_users(x))]
        differing = ask(new, list(filter(is_imported, dict.fromkeys(modules))))
        self._answers |= {question: differing.get(question.place) for question in new}


def _questions_about(place: Place, value: Any, plan: OverridePlan, size_of: Size, depth: int) -> list[Question]:
    """Add a place to the plan, and return what the workers must be asked about it."""
    is_users_data = origins.is_users(place.module) and is_data(value)
    size = None
    if is_users_data:
        size = 0 if type(value) in ATOMS else size_of(value)
    if size is not None and size <= _LARGEST_ALWAYS_SENT and not _is_librarys_object(value):
        plan.always_send(place, value)
        if type(value) is types.FunctionType:
            plan.copied[id(value)] = value
        return []
    plan.expect(place, value)
    if size is not None:
        plan.expect_contents(value)
        return [Question(place, definitions.checksum_of_data(value), True)]
    questions = [Question(place, definitions.describe(value), False)]
    if is_users_data and depth and not _is_librarys_object(value):  # such as settings that hold a lock or a file
        for key, part in list(table_of(value).items()):
            if type(key) in (str, int):
                questions += _questions_about(place.child(key), part, plan, size_of, depth - 1)
    return questions


def _is_librarys_object(value: Any) -> bool:
    """Whether `value` is a library's object, such as a logger or a tokenizer.

    A copy need not work as the original does, so a worker's own is preferred.
    """
    if type(value) in ATOMS or type(value) in (tuple, frozenset, types.FunctionType, functools.partial, KeptOnWorkers):
        return False
    return not any(variable.owner is value for variable in Captured(value, shallow={id(value)}).variables)


def _is_foreign(place: Place, origin: str | None) -> bool:
    """Whether the module `origin` belongs to another package than `place` does."""
    return origin is not None and origins.package_of(origin) != origins.package_of(place.module)


def _is_patch(place: Place, value: Any, difference: Difference) -> bool:
    """Whether a difference is a patch, which the workers must get too.

    Not every difference is: a library also fills caches and wraps its own functions as it runs.
    """
    if origins.is_users(place.module):
        return value is not ABSENT or difference.origin is not None
    if _is_foreign(place, origin_of(value)) or _is_foreign(place, difference.origin):
        return True
    if difference.origin is None:  # only a method can take effect by being added
        return isinstance(place.owner(), type)
    return definitions.place_of(value) != place or origin_of(value) != place.module


def _must_travel(place: Place, value: Any) -> bool:
    """Whether a patch is needed, so that it is an error if it cannot be pickled.

    A worker can do without what libraries have put in their own modules, or in one another's registries.
    """
    if origins.is_users(place.module) or origins.is_users(origin_of(value)):
        return True
    return _is_foreign(place, origin_of(value)) and not isinstance(place.owner(), dict)


def _stale_definitions(place: Place, value: Any) -> Iterable[Any]:
    """The definitions in `value` that pickle would send by a name under which the worker has something else."""
    for each in [value, *definitions.parts_of(value)]:
        is_users_class = isinstance(each, type) and origins.is_users(place.module)
        if (is_users_class or not isinstance(each, type)) and definitions.place_of(each) == place:
            yield each
