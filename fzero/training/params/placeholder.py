"""A stage 3 leaf, as a loss_fn sees it: a tensor of the global shape that holds no data.

It acts in `__torch_dispatch__`, below autograd and torch.func, which take it for an ordinary tensor. Any
operation on it gathers it, in forward or in backward. A view of it is a placeholder too, so what autograd
saves for backward is never the gathered weight.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from fzero import torch_private
from fzero import tree as trees
from fzero.errors import UsageError
from fzero.training.params.guarded import Guarded, changed_in_place


class Source(Protocol):
    """Where placeholders get their values: see weights.py."""

    writable: bool

    def fetch(self, positions: Collection[int]) -> dict[int, Tensor]:
        """Each leaf's full tensor."""

    def outline(self, position: int) -> Tensor:
        """A meta tensor like the full leaf."""

    def name(self, position: int) -> str:
        """The leaf's path, for messages."""

    def require_open(self, position: int) -> None:
        """Raise if the values are gone."""
        return

    def memory_of(self, position: int) -> Tensor | None:
        """The leaf's full tensor if it stays in one place for the whole step, as up to stage 2, or else None."""
        return None

    def place_of(self, position: int, view: Tensor) -> tuple[int, int]:
        """What to fetch for a view of a leaf, which may be one layer of it, and where in the leaf that starts."""
        return position, 0

    def note_hook(self, position: int) -> None:
        """Called when a placeholder is given a hook."""
        return

    def memory_for(self, view: "Placeholder", full: Tensor) -> tuple[Tensor, int]:
        """The tensor from which to compute with a view of `full`, and where in the leaf that starts."""
        return full, view.start

    def deferred_cast(self, weight: "Placeholder", dtype: torch.dtype) -> Tensor | None:
        """A placeholder for `weight.to(dtype)`, or None to make the cast now."""
        return None


class Placeholder(Guarded):
    source: Source
    position: int  # of what must be fetched: the leaf, or the one layer of a stacked leaf in which this view lies
    leaf: int  # the position of that to which its strides and offset refer
    start: int  # the offset there of what is fetched

    @staticmethod
    def __new__(cls, source: Source, position: int, like: Tensor, device: torch.device) -> "Placeholder":
        """`like` gives the dtype, and where this view lies in the full leaf."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return Placeholder.__new__(cls, source, position, like, device)
        self = torch_private.tensor_without_storage(cls, like, device)
        self.source, self.position, self.leaf, self.start = source, position, position, 0
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def within(self, full: Tensor) -> Tensor:
        """The view of the `full` leaf or layer that this placeholder stands for."""
        return self._view_of(*self.source.memory_for(self, full))

    def _view_of(self, memory: Tensor, start: int) -> Tensor:
        return memory.as_strided(self.shape, self.stride(), self.storage_offset() - start)

    def _as_meta(self) -> Tensor:
        return self.source.outline(self.leaf).as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    @torch_private.uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, operations such as `reshape` arrive before they are reduced to views and copies.
        if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func in _VIEWS and isinstance(args[0], Placeholder):
            return args[0]._viewed(func, args[1:], kwargs)
        if func is torch_private.to_copy and (cast := args[0]._deferred_cast(kwargs)) is not None:
            return cast
        if func in _SIZE_QUERIES:
            return func(*(x._as_meta() if isinstance(x, Placeholder) else x for x in args))
        for written in trees.flatten(torch_private.written_arguments(func, args, kwargs)).leaves:
            if isinstance(written, Placeholder):
                written._prepare_write()
        if func.is_view and isinstance(args[0], Placeholder):  # such as one in another dtype
            args[0]._prepare_alias()
        flat = trees.flatten((args, kwargs))
        args, kwargs = flat.rebuild(with_values(flat.leaves))
        return func(*args, **kwargs)

    def _prepare_write(self) -> None:
        if not self.source.writable:
            raise changed_in_place(self.source.name(self.position))

    def _prepare_alias(self) -> None:
        """Called before a real tensor becomes a view of this one's values."""

    def _deferred_cast(self, options: dict[str, Any]) -> Tensor | None:
        """A placeholder for a cast of this one, or None to make the cast now."""
        # Only a view of the full leaf has the strides that its cast would have.
        is_full = self.numel() == self.source.outline(self.position).numel() and 0 not in self.stride()
        changes_dtype = options.keys() == {"dtype"} and options["dtype"] != self.dtype
        return self.source.deferred_cast(self, options["dtype"]) if is_full and changes_dtype else None

    def _viewed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def placeholder(like: Tensor) -> Placeholder:
            view = type(self)(self.source, self.leaf, like, self.device)
            view.position, view.start = self.source.place_of(self.leaf, like)
            return view

        if func is _aten.detach.default and (full := self.source.memory_of(self.position)) is not None:
            return self.within(full)  # it may be kept, or go to code that needs its memory
        with torch_private.plain_operations():
            views = func(self._as_meta(), *args, **kwargs)
        return placeholder(views) if isinstance(views, Tensor) else [placeholder(view) for view in views]

    def _replace_data(self, value: Tensor) -> None:
        self.detach().copy_(value) if self.source.writable else super()._replace_data(value)

    def register_hook(self, hook: Any) -> Any:
        self.source.note_hook(self.position)
        return super().register_hook(hook)

    # These read memory without an operation that could gather it.

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.clone().__dlpack__(**options)

    def __format__(self, spec: str) -> str:
        return format(self.detach().clone(), spec)

    # These would reach memory that at stage 3 is not there.

    def data_ptr(self) -> int:
        return self._in_memory("for a custom kernel to read").data_ptr()

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._in_memory("for its storage to show").untyped_storage()

    def share_memory_(self) -> NoReturn:
        raise self._no_memory("to share")

    def apply_(self, function: Any) -> Tensor:
        return self.copy_(self.clone().apply_(function))

    def _in_memory(self, purpose: str) -> Tensor:
        if (full := self.source.memory_of(self.position)) is None:
            raise self._no_memory(purpose)
        return self._view_of(full, self.start)

    def _no_memory(self, purpose: str) -> UsageError:
        return UsageError(
            f"{self.source.name(self.position)} is sharded here, so it has no memory {purpose}. "
            "Wrap the function that takes it in fz.gathered or, under a transform, give it a .clone()."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({self.source.name(self.position)}, shape={tuple(self.shape)}, dtype={self.dtype})"


def with_values(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """The leaves, with a real tensor for each placeholder. Those of one source come in one all-gather."""
    wanted: dict[Source, set[int]] = {}
    for leaf in leaves:
        if isinstance(leaf, Placeholder):
            leaf.source.require_open(leaf.position)
            wanted.setdefault(leaf.source, set()).add(leaf.position)
    full_tensors = {source: source.fetch(positions) for source, positions in wanted.items()}
    return tuple(x.within(full_tensors[x.source][x.position]) if isinstance(x, Placeholder) else x for x in leaves)


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    """Explain torch's error for native code that asks a placeholder for its address. It speaks of the compiler."""
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in ("Cannot access data pointer", "data is not allocated yet")):
            error.add_note("A sharded weight has no memory. Wrap the function that reads it in fz.gathered.")
        raise


def needed_memory(error: Exception) -> bool:
    """Whether a call failed because something could not take a placeholder. The ranks' errors travel as text."""
    signs = "is sharded here, so it has no memory", "A sharded weight has no memory", Placeholder.__name__
    return any(sign in str(error) for sign in signs)


def _require_memory(tensor: Tensor, value: Tensor) -> None:
    if isinstance(value, Placeholder) and not isinstance(tensor, Placeholder):
        raise value._no_memory("to become another tensor's .data")


_data_check = torch_private.before_assigning_data(_require_memory)
_aten = torch.ops.aten
_SIZE_QUERIES = {_aten.is_same_size.default, torch_private.same_storage_size}
# The views that keep the dtype, and need nothing but strides to describe them.
_VIEWS = {
    *(_aten.alias.default, _aten.detach.default, _aten.view.default),
    *(_aten.t.default, _aten.transpose.int, _aten.permute.default, _aten.expand.default),
    *(_aten.select.int, _aten.slice.Tensor, _aten.diagonal.default, _aten.unfold.default),
    *(_aten.squeeze.default, _aten.squeeze.dim, _aten.squeeze.dims, _aten.unsqueeze.default),
    *(_aten.split.Tensor, _aten.split_with_sizes.default, _aten.unbind.int, _aten.as_strided.default),
}
