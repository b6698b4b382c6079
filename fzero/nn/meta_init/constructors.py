"""Refusing a meta module whose `__init__` gave a tensor other values than its initialisers will.

That code has run on meta tensors, to no effect, and cannot be run again. Two kinds of evidence remain. One is torch's
version counter, which counts the writes to each tensor, and so shows any beyond those that torch's own layers make.
But it misses a write through `.data`, `trunc_normal_` skips a meta tensor, and a copy starts a new count. So the code
of `__init__` is read as well.
"""

import collections
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fzero import torch_private, transformers_private
from fzero.errors import refuse
from fzero.nn.meta_init.statements import Statement, is_users, statements_of
from fzero.nn.meta_init.ties import HiddenTies, Slot, Ties
from fzero.nn.names import named_tensors
from fzero.nn.skeleton import Skeleton

_RUNS_INITIALISER = {"reset_parameters", "_reset_parameters", "post_init", "initialize_weights"}
_IN_PLACE = {name for name in (*dir(Tensor), *dir(nn.init)) if name.endswith("_") and not name.startswith("_")}
_IN_PLACE -= {"requires_grad_", "detach_", "share_memory_", "rename_"}
_ADJUSTS = {"mul_", "div_", "add_", "sub_", "clamp_"}  # these keep something of the old value
_UNCOUNTED = {"data", "trunc_normal_", "orthogonal_", "sparse_", "dirac_"}
_ALL_TENSORS = {"parameters", "named_parameters", "state_dict"}
_ALL_MODULES = {"apply", "modules", "named_modules", "children", "named_children"}
_NAMES_SHOWN = 4

_Place = tuple[list[str], nn.Module, Tensor]  # a path, the module at its end, and the tensor


def check_constructors(root: nn.Module, skeleton: Skeleton) -> Ties:
    """Raise if running the initialisers would lose an initialisation. Returns what the constructors say of the ties."""
    check = _ConstructorCheck(root, skeleton)
    check.visit(root, set())
    lost = check.lost
    reported = {tensor for tensors in lost.values() for tensor in tensors}
    lost["changed in place after its layer was built"] = check.written_again() - reported

    names = {id(tensor): name for name, tensor in named_tensors(root).all().items()}
    problems = []
    for cause, tensors in lost.items():
        if found := [name for tensor, name in names.items() if tensor in tensors]:
            more = f" and {len(found) - _NAMES_SHOWN} more" if len(found) > _NAMES_SHOWN else ""
            problems.append(f"{', '.join(found[:_NAMES_SHOWN])}{more}: {cause}")
    refuse(
        "These tensors were initialised on the meta device, to no effect, and no reset_parameters() does the same",
        problems,
        "Move that code into a reset_parameters() method of your module, and call it from __init__. "
        "Or build the module on the CPU.",
    )
    return check.ties


def _reset_method(module: nn.Module) -> Any:
    for name in "reset_parameters", "_reset_parameters":
        if (method := inspect.getattr_static(type(module), name, None)) is not None:
            return method
    return None


def _has_torchs_reset(module: nn.Module) -> bool:
    return str(getattr(_reset_method(module), "__module__", "")).startswith("torch.")


def _operations(statement: Statement) -> set[str]:
    """The writes in place that a statement makes."""
    operations = _IN_PLACE.intersection(statement.own_names)
    if "init" in statement.own_names:  # the old spelling, as in `nn.init.normal`
        operations |= {f"{name}_" for name in statement.own_names if hasattr(nn.init, f"{name}_")}
    if statement.assigned == "data" or (statement.assigned == "[]" and "data" in statement.names):
        operations.add("data")
    return operations


def _scales(statement: Statement) -> set[float]:
    """The statement's fractional constants, which cannot be sizes, and so may be the scale of an initialisation."""
    return {number for number in statement.numbers if number % 1}


class _Tensors:
    """The tensors of a module and of its submodules, and which of them a statement is about. Results are ids."""

    def __init__(self, module: nn.Module) -> None:
        self.places: list[_Place] = []
        for prefix, owner in module.named_modules(remove_duplicate=False):
            for attribute, tensor in [*torch_private.parameter_table(owner).items(), *owner.named_buffers("", False)]:
                if tensor is not None:
                    self.places.append(([*filter(None, prefix.split(".")), attribute], owner, tensor))
        self.all = {id(tensor) for _, _, tensor in self.places}

    def best_matches(self, names: Iterable[str], statement: Statement) -> list[_Place]:
        """The places whose paths have the most of `names`. `self.weight` is never a submodule's `weight`."""
        names = set(names)
        scores = [len(names.intersection(path)) for path, _, _ in self.places]
        best = max(scores, default=0)
        places = [place for place, score in zip(self.places, scores, strict=True) if score == best > 0]
        own = [place for place in places if len(place[0]) == 1 and place[0][0] in statement.self_attributes]
        return own or places

    def mentioned(self, statement: Statement, or_all_if: set[str] = _ALL_TENSORS) -> set[int]:
        """The tensors that a statement names. If it names none but has one of `or_all_if`, all of them."""
        places = self.best_matches(statement.names, statement)
        return {id(tensor) for _, _, tensor in places} or (self.all if statement.names & or_all_if else set())

    def assigned(self, statement: Statement) -> list[_Place]:
        """The places in which a statement puts a tensor."""
        if statement.assigned is None:
            return []
        if {"Embedding", "from_pretrained"} <= statement.names:
            return [place for place in self.places if place[0] == [statement.assigned, "weight"]]
        places = self.best_matches(statement.owner_names | {statement.assigned}, statement)
        return [place for place in places if place[0][-1] == statement.assigned]


class _ConstructorCheck:
    """Walks a module's tree, and collects in `lost` the tensors whose initialisation would be lost."""

    def __init__(self, root: nn.Module, skeleton: Skeleton) -> None:
        self.lost: dict[str, set[int]] = {}  # the ids of the tensors, by cause
        self.ties = Ties(set(), set())
        self._indices = {module: index for index, module in enumerate(root.modules())}
        self._visited: set[nn.Module] = set()
        self._code: dict[Any, list[Statement]] = {}
        self._counts_unknown: set[int] = set()  # the tensors that other initialisers than torch's may have written

        named = named_tensors(root)
        self._meta = {id(tensor): tensor for tensor in named.all().values() if tensor.is_meta}
        self._parameters = set(map(id, named.parameters.values()))
        self._usual_counts = _counts_after_torchs_initialisers(named.all(), skeleton)
        holders = [torch_private.parameter_table(module).values() for module in self._indices]
        self._holder_counts = collections.Counter(id(tensor) for tensors in holders for tensor in tensors)
        self._has_copies = any(
            isinstance(each, nn.TransformerEncoder | nn.TransformerDecoder) for each in self._indices
        )

    def written_again(self) -> set[int]:
        """The parameters of torch's layers that had more writes than those layers make."""
        candidates = self._meta.keys() & self._parameters - self._counts_unknown
        return {key for key in candidates if 0 < self._usual_counts[key] < torch_private.version(self._meta[key])}

    def visit(self, module: nn.Module, overwritten: set[int]) -> None:
        """Check the constructors of `module` and its submodules.

        `overwritten` are the tensors that a parent's initialiser will set anew, whatever `module` does.
        """
        if module in self._visited:
            return
        self._visited.add(module)
        is_known = transformers_private.is_model(module) or hasattr(type(module), "reset_lora_parameters")
        classes = [cls for cls in reversed(type(module).__mro__) if is_users(cls)]
        if classes or is_known:
            tensors = _Tensors(module)
            initialiser = self._read(module, _reset_method(module))
            sets = self._set_anew(initialiser, tensors)
            for statement in initialiser:
                self._counts_unknown |= self._reinitialised(statement, tensors, tensors.all)
                self._counts_unknown |= tensors.mentioned(statement, _ALL_TENSORS | _ALL_MODULES)
            if is_known:
                self._counts_unknown |= tensors.all
            if transformers_private.is_model(module):
                initialiser = self._read(module, transformers_private.initialiser_of(module))
                sets = tensors.all
            constructor = [each for cls in classes for each in self._read(module, vars(cls).get("__init__"))]
            self._follow(module, constructor, initialiser, tensors, sets, overwritten)
            overwritten = overwritten | sets
        for child in module.children():
            self.visit(child, overwritten)

    def _read(self, module: nn.Module, method: Any) -> list[Statement]:
        """The statements of one of the module's methods, cached."""
        parts = frozenset(filter(is_users, map(type, module.modules())))
        key = type(module), parts, method
        if key not in self._code:
            self._code[key] = statements_of(method, type(module), parts, _RUNS_INITIALISER)
        return self._code[key]

    def _set_anew(self, initialiser: list[Statement], tensors: _Tensors) -> set[int]:
        """The tensors that an initialiser sets without regard to their old values."""
        found: set[int] = set()
        for statement in initialiser:
            if _operations(statement) and not _operations(statement) & _ADJUSTS:
                found |= tensors.mentioned(statement)
            found |= {id(tensor) for _, _, tensor in tensors.assigned(statement)}
        return found

    def _reinitialised(self, statement: Statement, tensors: _Tensors, own: set[int]) -> set[int]:
        """The tensors whose initialiser a statement runs. `own` are those that the module's own one sets."""
        if _RUNS_INITIALISER & statement.self_attributes:
            return own
        if _RUNS_INITIALISER.intersection(statement.own_names):
            return tensors.mentioned(statement) or tensors.all
        return set()

    def _follow(
        self,
        module: nn.Module,
        constructor: list[Statement],
        initialiser: list[Statement],
        tensors: _Tensors,
        sets: set[int],
        overwritten: set[int],
    ) -> None:
        """Go through a constructor, and keep the writes that nothing repeats or replaces."""
        own = sets | {id(tensor) for path, _, tensor in tensors.places if len(path) == 1}
        self._has_copies |= any("deepcopy" in statement.own_names for statement in constructor)
        pending: dict[str, set[int]] = {}
        given: set[Slot] = set()
        scales = set().union(*map(_scales, initialiser))
        initialiser_ran = False
        for statement in constructor:
            if replaced := self._reinitialised(statement, tensors, own):
                pending = {place: written - replaced for place, written in pending.items()}
                if not _RUNS_INITIALISER & statement.self_attributes:
                    self._counts_unknown |= replaced
                self.ties.given_late.difference_update(given)
                initialiser_ran = True
            written = self._written_in_place(statement, initialiser, tensors)
            for path, owner, tensor in tensors.assigned(statement):
                is_new = "Parameter" in statement.own_names or "from_pretrained" in statement.own_names
                if self._holder_counts[id(tensor)] > 1 and not is_new:
                    slot = self._indices[owner], path[-1]
                    given.add(slot)
                    if initialiser_ran:
                        self.ties.given_late.add(slot)
                elif is_new or "Parameter" in statement.names:
                    is_own = len(path) == 1 and not _has_torchs_reset(module)
                    # A module's own weight, or one that its initialiser sets, may be made with any values for now.
                    # Not so once that has run, or with a scale that it does not use.
                    awaits_initialiser = not initialiser_ran and not _scales(statement) - scales
                    is_provisional = awaits_initialiser if id(tensor) in sets else is_own
                    if not is_provisional:
                        written.add(id(tensor))
            pending[statement.place] = pending.get(statement.place, set()) | written
        self.ties.given.update(given)
        for place, written in pending.items():
            self.lost.setdefault(f"set at {place}", set()).update(written & self._meta.keys() - overwritten)

    def _written_in_place(self, statement: Statement, initialiser: list[Statement], tensors: _Tensors) -> set[int]:
        """The tensors that a statement writes, and that the initialiser does not write in the same way."""
        operations = _operations(statement)
        if not operations:
            return set()
        written = set(tensors.mentioned(statement))
        for other in initialiser:
            if (_operations(other), other.numbers) == (operations, statement.numbers):
                written -= tensors.mentioned(other)
        if self._has_copies or _UNCOUNTED & (statement.names | operations):
            return written
        # The count shows which tensors the statement reached, and whether it was in a branch that was taken.
        return {key for key in written if key in self._meta and self._was_written(key)}

    def _was_written(self, key: int) -> bool:
        return torch_private.version(self._meta[key]) != self._usual_counts[key]


def _counts_after_torchs_initialisers(tensors: dict[str, Tensor], skeleton: Skeleton) -> dict[int, int]:
    """By the id of each tensor, how often torch's own layers write to it when they are built."""
    fresh = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in tensors.items()}
    modules = skeleton.fill(fresh)
    HiddenTies(modules[0], Ties(set(), set()))
    with torch.no_grad():
        for module in modules:
            if _has_torchs_reset(module) and not parametrize.is_parametrized(module):
                _reset_method(module)(module)
    return {id(tensors[name]): torch_private.version(tensor) for name, tensor in fresh.items()}
