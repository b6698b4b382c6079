"""A weight, as a loss_fn sees it. Torch does not count writes through `.data`, and a step must notice them all."""

from typing import Any

import torch
from torch import Tensor

from fzero import torch_private
from fzero.errors import UsageError
from fzero.training.precision import in_mixed_precision


class Guarded(Tensor):
    """A weight whose changes through `.data` are noticed.

    Like `nn.Parameter`, it changes no operation, and their results are plain tensors.
    """

    __torch_function__ = torch_private.no_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self._replace_data(value)

    def _replace_data(self, value: Tensor) -> None:
        """Refuse an assignment to `.data`, except those that `module.to(dtype)` makes.

        That assigns each weight to itself, or under mixed precision gives back the master's dtype.
        """
        is_widened = in_mixed_precision() and value.dtype != self.dtype and torch.equal(value, self.to(value.dtype))
        if value is not self and not is_widened:
            raise changed_in_place(f"the .data of a weight of shape {tuple(self.shape)}")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__(None).__reduce_ex__(protocol)


def guarded(tensor: Tensor) -> Tensor:
    """`tensor`, detached, as a `Guarded`."""
    return torch_private.detached_as(Guarded, tensor)


def changed_in_place(what: str) -> UsageError:
    return UsageError(
        f"The function changed {what} in place, but a step is pure, so that would be lost. "
        "Compute a new tensor, or make the leaf an nn.Buffer to have it read back."
    )
