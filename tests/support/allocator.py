"""An allocator that fails when told to, in fzero's own code as well as in a loss."""

import itertools
import sys

import torch

ALLOCATING = {
    *("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros", "full", "tensor"),
    *("clone", "contiguous", "to", "cat", "stack", "square", "tanh", "mean"),
}
_HEADERS = {"maximum_of_headers", "gather_messages"}  # a few bytes on the host, without which no rank can report


def fail_allocation(number, on_failure=lambda: None):
    """Make this thread's allocation with that number raise, as on a full GPU."""
    counted = itertools.count()

    def profile(frame, event, function):
        is_allocation = event == "c_call" and function.__name__ in ALLOCATING and frame.f_code.co_name not in _HEADERS
        if is_allocation and next(counted) == number:
            on_failure()
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")  # this ends profiling

    sys.setprofile(profile)


def stop_failing():
    sys.setprofile(None)
