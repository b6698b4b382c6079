"""Noticing that the module which was given to `functional` has changed since, so that `apply` can follow it."""

import contextlib
import functools
import weakref
from array import array
from typing import Any

from torch import nn

from fzero import torch_private
from fzero.errors import refuse
from fzero.runtime.rank import on_a_rank, running_rank
from fzero.runtime.serialization import pickling

FIX_AFTER_SURGERY = "Call fz.functional after the last change to the module, or change a copy.deepcopy of it."
_Names = tuple[str, ...]
_SETTINGS = (bool, int, float, str, type(None))
_followed: "weakref.WeakSet[Original]" = weakref.WeakSet()

# On a local worker: the modules that came with this call, by their ids in the program.
_arrived: "dict[int, Original]" = {}

Kept = dict[str, dict[str, Any]]  # by the path of a module, attributes that keep these values


class Original:
    """A snapshot of a module's hooks, layers and attributes. It keeps neither them nor the module alive."""

    def __init__(self, root: nn.Module, kept: Kept) -> None:
        """Take the snapshot. Later changes to the training modes, and to the attributes in `kept`, are ignored."""
        self._paths, modules = zip(*root.named_modules(), strict=True)
        self._modules = list(map(weakref.ref, modules))
        # A model with adapters has thousands of modules, so like ones share what they can.
        modes, names = {mode: {"training": mode} for mode in (False, True)}, dict[_Names, _Names]()
        self.kept = {path: modes[bool(module.training)] for path, module in zip(self._paths, modules, strict=True)}
        self.kept |= {path: self.kept[path] | own for path, own in kept.items() if path in self.kept}
        self._fingerprints = list(map(_fingerprint, modules))
        self._names = [names.setdefault(own, own) for own in map(tuple, map(vars, modules))]
        # Held so that no later value can have the same id.
        self._settings = [value for module in modules for value in vars(module).values() if type(value) in _SETTINGS]
        self._is_superseded = False
        _followed.add(self)

    @classmethod
    def of_new_apply(cls, root: nn.Module) -> "Original":
        """The snapshot for a new call of `functional`.

        If the module has changed since an earlier call, the program wants both versions. The earlier `apply` then
        stops following the module, and the new one keeps the settings in which the two differ.
        """
        paths = {id(module): path for path, module in root.named_modules()}
        kept = Kept()
        overlapping = [each for each in _followed if any(id(module()) in paths for module in each._modules)]
        for earlier in overlapping:
            for module, names in earlier._changes():
                earlier._is_superseded = True
                own = {name: vars(module)[name] for name in names & vars(module).keys()}
                if id(module) in paths:
                    kept[paths[id(module)]] = {name: value for name, value in own.items() if type(value) in _SETTINGS}
        if id(root) not in pickling.ON_ARRIVAL:
            pickling.ON_ARRIVAL[id(root)] = functools.partial(_note_arrival, id(root))
            weakref.finalize(root, pickling.ON_ARRIVAL.pop, id(root))
        return cls(root, kept)

    @property
    def address(self) -> int | None:
        """The module's id, by which a local worker finds its copy of the module if the call holds one."""
        root = self._modules[0]()
        return None if root is None or self._is_superseded else id(root)

    def changed_module(self) -> nn.Module | None:
        """The module, if it has changed. It must still have the layers that `params` are for."""
        root = self._modules[0]()
        if root is None or not self._changes():
            return None
        known = {id(module) for reference in self._modules if (module := reference()) is not None}
        refuse(
            "These layers were put in the module after fz.functional, so params do not have their weights",
            [
                name
                for name, module in root.named_modules()
                if id(module) not in known and next(module.parameters(recurse=False), None) is not None
            ],
            FIX_AFTER_SURGERY,
        )
        return root

    def _changes(self) -> list[tuple[nn.Module, set[str]]]:
        """Each module that has changed, with the names of its changed attributes."""
        if self._is_superseded:
            return []
        changes = []
        for index, reference in enumerate(self._modules):
            module = reference()
            if module is None or (now := _fingerprint(module)) == (before := self._fingerprints[index]):
                continue
            differing = {*zip(vars(module), now[:-1], strict=True)} ^ {
                *zip(self._names[index], before[:-1], strict=True)
            }
            names = {name for name, _ in differing} - self.kept[self._paths[index]].keys()
            if names or now[-1] != before[-1]:
                changes.append((module, names))
            else:
                self._fingerprints[index], self._names[index] = now, tuple(vars(module))
        return changes


def _note_arrival(address: int, copy: nn.Module) -> None:
    """Snapshot a module that has just reached a local worker. A loss may change this copy, and `apply` follows."""
    with contextlib.suppress(AttributeError):  # reached through a layer's reference to it, so that layer is still empty
        _arrived[address] = Original(copy, {})


def copy_on_this_worker(address: int | None) -> Original | None:
    """The snapshot of this local worker's copy of the module at `address`, if one came with this call."""
    if address not in _arrived or not on_a_rank():
        return None
    running_rank("apply").cleanup.callback(_arrived.pop, address, None)
    return _arrived[address]


def _fingerprint(module: nn.Module) -> "array[int]":
    """The id of each attribute, and then a hash of the tables. It is taken at every step, so it loops only in C."""
    return array("q", (*map(id, vars(module).values()), hash(_tables(module))))


def _tables(module: nn.Module) -> tuple[Any, ...]:
    """The module's class name, and the ids of its children, buffers and hooks."""
    children, buffers = torch_private.module_table(module), torch_private.buffer_table(module)
    return (
        type(module).__name__,
        *map(id, children.values()),
        *map(id, buffers.values()),
        *torch_private.hook_ids(module),
    )
