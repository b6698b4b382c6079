"""Finding a weight that was stored under its attribute path, where `params` has its name in `state_dict`.

The two differ under a module with a state-dict hook. DeepSpeed stores attribute paths, and so did fzero 0.1.
"""

from collections.abc import Iterable
from typing import Any

from fzero import torch_private

# A checkpoint cannot say what a module's own hook does to a name, so `fz.functional` leaves that here.
_state_dict_names: dict[str, set[str]] = {}


def record_rename(path: str, name: str) -> None:
    """Note that `state_dict` gives the name `name` to the weight at the attribute path `path`."""
    _state_dict_names.setdefault(path, set()).add(name)


def stored_paths(keys: Iterable[Any]) -> dict[str, str]:
    """Those of `keys` that are attribute paths, by the name that `state_dict` has for each."""
    paths: dict[str, str] = {}
    for key in keys:
        if isinstance(key, str):
            names = {torch_private.without_activation_wrappers(key), *_state_dict_names.get(key, ())}
            paths |= dict.fromkeys(names - {key}, key)
    return paths
