"""A call, with all the state that it can reach, so that it can be made again as if for the first time.

A layer may update its buffers, append to a KV cache or store a tensor on itself. The program may change a loop
variable or an attribute before backward. The second run must see none of that, and must leave nothing behind.
"""

import contextlib
import contextvars
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.errors import UsageError
from fzero.runtime.serialization import variables
from fzero.runtime.serialization.captured import Captured
from fzero.training.params.guarded import Guarded
from fzero.training.remat.ambient import Ambient

_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_LARGEST_ARRAY_COPIED = 2**16  # bytes. Each layer would copy it, so a larger NumPy array counts as constant
_DATA: Any = Tensor.data  # a subclass's own setter may write elsewhere too


class SavedCall:
    """`f(*args, **kwargs)` as it would run now."""

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], owner: Any) -> None:
        """`owner` is the module or the user's function that `f` runs."""
        self._f, self._args, self._kwargs = f, args, kwargs
        self._ambient, self._context = Ambient(), contextvars.copy_context()
        self._state = _ReachedState(owner, args, kwargs, tuple(self._context.values()))
        self.iterators = [name for name, _ in self._state.iterators]  # which cannot be rewound

    @torch_private.without_function_modes
    def after_first_run(self) -> None:
        for tensor in self._state.tensors.values():
            tensor.drop_needless_copy()

    def rewind(self) -> None:
        """Undo a first run that was abandoned."""
        self._ambient.rewind()
        for variable in self._state.changed():
            variable.write(variable.saved)
        with torch_private.plain_operations():
            for each in self._state.tensors.values():
                if each.has_changed():
                    _DATA.__get__(each.tensor).copy_(each.old_values())

    def run_again(self) -> None:
        """Make the call in the state of that time, and then go back to the present state."""
        with self._ambient.replayed(), self._state.as_it_was() as stand_ins:
            args = [stand_ins.get(id(value), value) for value in self._args]
            kwargs = {name: stand_ins.get(id(value), value) for name, value in self._kwargs.items()}
            self._context.copy().run(self._f, *args, **kwargs)


class _TensorState:
    """A tensor's present values. They take no memory of their own unless it is written to."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self._name, self.tensor = name, tensor
        self._version, self.requires_grad = torch_private.version(tensor), tensor.requires_grad
        self._copy: Tensor | None = None
        # BatchNorm's kernels, and writes through `.data`, change a buffer without counting a version.
        self._changes_unseen = isinstance(tensor, nn.Buffer) or type(tensor) is not Tensor or tensor.ndim < 2
        if tensor.untyped_storage().resizable():  # else NumPy or a file has a share in its memory
            with contextlib.suppress(RuntimeError):  # it has another allocator, as shared memory does
                self._copy = torch_private.copy_on_write(tensor)

    def drop_needless_copy(self) -> None:
        """A compiled or custom kernel makes the copy real by merely reading. Each layer would keep one of a mask."""
        if self.has_changed() and not self._changes_unseen and torch_private.version(self.tensor) == self._version:
            self._copy = None

    def has_changed(self) -> bool:
        if self._copy is None:
            return torch_private.version(self.tensor) != self._version
        return not torch_private.share_memory(self.tensor, self._copy)

    def old_values(self) -> Tensor:
        if self._copy is None:
            raise UsageError(
                f"remat= cannot run a layer again, because a tensor of shape {tuple(self.tensor.shape)} that it can "
                f"read ({self._name}) has been changed in place. Write h = h + x in place of h += x, or clone it first."
            )
        return torch_private.copy_on_write(self._copy)


class _ReachedState(Captured):
    """What a layer can reach. The search also enters libraries' objects, such as a KV cache, and is lighter."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: dict[int, _TensorState] = {}
        self._empty: list[Any] = []  # mostly tables for hooks, of which each module has a dozen
        super().__init__(*roots)

    def _is_open(self, value: Any) -> bool:
        return True

    def _follow(self, values: Collection[Any], keys: Any, name_of: Callable[[Any], str], is_users: bool) -> None:
        if is_users and isinstance(keys, dict):  # an object's attributes
            self._empty += [value for value in values if type(value) in _CONTAINERS and not value]
            keys = {key: value for key, value in keys.items() if type(value) not in _CONTAINERS or value}
            values = keys.values()
        super()._follow(values, keys, name_of, is_users)

    def _add(self, kind: type[variables.Variable], name: str, owner: Any, is_wanted: bool) -> None:
        if kind is variables.TensorValues:
            if id(owner) not in self.tensors and _can_change(owner):
                self.tensors[id(owner)] = _TensorState(name, owner)
        elif kind is not variables.ArrayValues or owner.nbytes <= _LARGEST_ARRAY_COPIED:
            super()._add(kind, name, owner, is_wanted)

    def changed(self) -> list[variables.Variable]:
        """The variables that have changed, each with its contents of that time as `saved`."""
        changed = [variable for variable in self.variables if variable.has_changed()]
        for container in filter(None, self._empty):
            changed.append((variables.Items if isinstance(container, dict) else variables.Elements)("", container))
            changed[-1].saved.clear()
        return changed

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[dict[int, Tensor]]:
        """Give everything its old contents during the block, in place.

        A tensor's history cannot be rewound. So this yields, by id, a stand-in for each changed one that has a history.
        """
        with torch_private.plain_operations():
            tensors = [(each, each.old_values()) for each in self.tensors.values() if each.has_changed()]
            memory = [(each.tensor, _DATA.__get__(each.tensor)) for each, _ in tensors]
            with_history = [each for each, _ in tensors if each.tensor.requires_grad]
            leaves = {id(each.tensor): each.old_values().requires_grad_(each.requires_grad) for each in with_history}
        present = [(variable, variable.read()) for variable in self.changed()]
        with torch_private.keeping_versions([tensor for tensor, _ in memory]):
            try:
                for variable, _ in present:
                    variable.write(variable.saved)
                _set_memory([(each.tensor, values) for each, values in tensors])
                yield {key: leaf.clone() for key, leaf in leaves.items()}  # a leaf may not be written to
            finally:
                _set_memory(memory)
                for variable in self.changed():
                    variable.write(variable.saved)
                for variable, contents in present:
                    variable.write(contents)


def _set_memory(pairs: list[tuple[Tensor, Tensor]]) -> None:
    with torch_private.plain_operations():
        for tensor, values in pairs:
            _DATA.__set__(tensor, values)


def _can_change(tensor: Tensor) -> bool:
    """Whether `tensor` is dense numbers in memory, and no weight. A step refuses writes to those."""
    if isinstance(tensor, Guarded) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference()
    return tensor.layout == torch.strided and not is_special and not torch_private.is_transformed(tensor)
