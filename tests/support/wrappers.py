"""Modules whose names in `state_dict` are not their attribute paths."""

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class Hidden(Wrapper):
    """A wrapper whose own hooks leave it out of the names."""

    def __init__(self, inner):
        super().__init__(inner)
        self.register_state_dict_post_hook(lambda _, state, prefix, *rest: _rename(state, prefix + "inner.", prefix))
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *rest: _rename(state, prefix, prefix + "inner.")
        )


def _rename(state, old, new):
    moved = {new + key.removeprefix(old): state.pop(key) for key in list(state) if key.startswith(old)}
    state.update(moved)


def wrapped_layers():
    block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    return nn.Sequential(checkpoint_wrapper(block), Hidden(nn.Linear(3, 3)), nn.Linear(3, 1)).double().eval()
