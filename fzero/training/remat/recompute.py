"""Dropping the tensors that autograd saves in one call of a layer, and making them again when backward asks.

This works as torch's non-reentrant checkpoint does. It differs in that the first run is an ordinary one: the layer
may change its arguments or its own state, and may run a backward pass of its own.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fzero import torch_private
from fzero.errors import UsageError
from fzero.training.remat.snapshot import SavedCall

T = TypeVar("T")


class _Activation:
    """What autograd holds in place of a tensor."""

    __slots__ = "__weakref__", "kind", "recomputation", "tensor", "version"

    def __init__(self, recomputation: "Recomputation", tensor: Tensor) -> None:
        self.recomputation, self.kind = recomputation, (tensor.shape, tensor.dtype)
        self.fill(tensor)

    def fill(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.version = torch_private.version(self.tensor)


class _Complete(BaseException):
    """Ends a second run that has made all that backward needs. It is no Exception, so that no layer catches it."""


class Recomputation:
    """One call of a layer."""

    def __init__(self, name: str, snapshot: SavedCall, without_memory: Callable[[Tensor], Tensor]) -> None:
        """`without_memory` gives a placeholder for a gathered weight, and any other tensor as it is."""
        self._name, self._without_memory = name, without_memory
        self._snapshot: SavedCall | None = snapshot
        self._activations: list[weakref.ref[_Activation]] = []  # in the order in which they were saved
        self._is_first_run = True
        self._made = self._needed = 0  # in a second run
        self._is_recorded = False  # whether the backward pass that asked for it is itself being differentiated
        self.may_stop_early = True

    def run(self, call: Callable[[], T]) -> T:
        """The first run, after which no activation is left."""
        assert self._snapshot is not None
        with saved_tensors_hooks(self._pack, _unpack):
            result = call()
        self._snapshot.after_first_run()
        self._is_first_run = False
        self._drop()
        return result

    def release(self) -> None:
        """Free everything. A tensor that the layer stores refers back to this through the graph, unseen by `gc`."""
        self._drop()
        self._snapshot = None

    def _drop(self) -> None:
        for reference in self._activations:
            if (activation := reference()) is not None:
                activation.tensor = None

    @torch_private.uncompiled
    @torch_private.without_function_modes
    def _pack(self, tensor: Tensor) -> Any:
        if _is_scalar(tensor):
            return tensor.detach()
        activation = _Activation(self, tensor)
        self._activations.append(weakref.ref(activation))
        return activation

    @torch_private.uncompiled
    @torch_private.without_function_modes
    def _pack_again(self, tensor: Tensor) -> Tensor:
        if not _is_scalar(tensor):
            if self._made < self._needed and (activation := self._activations[self._made]()) is not None:
                if activation.kind != (tensor.shape, tensor.dtype):
                    raise self._differs(
                        f"{_described(*activation.kind)}, then {_described(tensor.shape, tensor.dtype)}"
                    )
                activation.fill(self._without_memory(tensor) if self._is_recorded else tensor)
            self._made += 1
            if self._made == self._needed and self.may_stop_early:
                raise _Complete
        return tensor.detach()

    def take(self, activation: _Activation) -> Tensor:
        """The activation's tensor. If it is not there, the layer runs again, and all that are still needed return."""
        if activation.tensor is None:
            self._run_again()
        tensor = activation.tensor
        assert tensor is not None
        if torch_private.versions([tensor]) != [activation.version]:  # under hooks, autograd does not check this
            raise UsageError(
                f"{self._name} changed a tensor in place that backward needs: {_described(*activation.kind)}."
            )
        if not self._is_first_run:
            activation.tensor = None
        return tensor

    def _run_again(self) -> None:
        if self._snapshot is None:
            raise UsageError(f"The graph of {self._name} was kept from an earlier microbatch. Detach what you keep.")
        self._needed = 1 + max(index for index, reference in enumerate(self._activations) if reference() is not None)
        self._made, self._is_recorded = 0, torch.is_grad_enabled()
        with contextlib.suppress(_Complete), torch.enable_grad(), saved_tensors_hooks(self._pack_again, _unpack):
            self._snapshot.run_again()
        if self._made < self._needed or self._made > len(self._activations):
            raise self._differs(f"{len(self._activations)} tensors, then {self._made}")

    def _differs(self, how: str) -> UsageError:
        return UsageError(
            f"remat= ran {self._name} again, and it did something else: it saved {how}. It depends on something that "
            "cannot be rewound, such as a clock, a file or a library's global setting. Pass that in as an argument."
        )


@torch_private.uncompiled
def _unpack(saved: Any) -> Tensor:
    return saved.recomputation.take(saved) if type(saved) is _Activation else saved


def _is_scalar(tensor: Tensor) -> bool:
    """Whether it is one number, which is kept. A step reads some from the graph, such as a loss's count of labels."""
    return tensor.ndim == 0 and torch_private.base_of(tensor) is None


def _described(shape: torch.Size, dtype: torch.dtype) -> str:
    return f"a {dtype} tensor of shape {tuple(shape)}"
