"""The settings of the process that decide what a function computes, so that it can be run again under the same."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch.backends import cuda

from fzero import torch_private

# The kernels that attention may choose, as `sdpa_kernel` sets them. They apply to the CPU too.
_ATTENTION_FLAGS = (
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
)


class Ambient:
    """The present state of the global random number generators, of autocast and of the choice of attention kernels."""

    def __init__(self) -> None:
        self._gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        self._states = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        self._python_state, self._numpy_state = random.getstate(), np.random.get_state(legacy=False)
        kinds = ["cpu", "cuda"] if self._gpus else ["cpu"]
        self._autocast = [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]
        self._attention = [(enable, is_enabled()) for is_enabled, enable in _ATTENTION_FLAGS]

    def rewind(self) -> None:
        """Put back all but autocast."""
        with torch_private.plain_operations():
            torch.set_rng_state(self._states[0])
            for gpu, state in zip(self._gpus, self._states[1], strict=True):
                torch.cuda.set_rng_state(state, gpu)
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        for enable, was_enabled in self._attention:
            enable(was_enabled)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Run the block under these settings, and then go back to the present ones."""
        now = Ambient()
        self.rewind()
        try:
            with contextlib.ExitStack() as stack:
                for kind, dtype, enabled in self._autocast:
                    stack.enter_context(torch.autocast(kind, dtype, enabled))
                yield
        finally:
            now.rewind()
