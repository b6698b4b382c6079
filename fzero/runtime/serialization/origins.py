"""Telling the user's own modules from installed libraries."""

import functools
import sys
import types
from pathlib import PurePath

_ALWAYS_LIBRARIES = frozenset({"fzero", "torch", "numpy", *sys.stdlib_module_names})
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


def package_of(module: str) -> str:
    return module.partition(".")[0]


def module_of(function: types.FunctionType) -> str:
    """The name of the module whose globals `function` uses. A decorator may have overwritten its `__module__`."""
    return function.__globals__.get("__name__") or "__main__"


def is_standard(module: str) -> bool:
    """Whether a module is in Python's standard library."""
    return package_of(module) in sys.stdlib_module_names and module != "__main__"


@functools.cache
def is_machinery(module: str) -> bool:
    """Whether a module is Python's, fzero's or the pickler's. Their state is each process's own."""
    return package_of(module) in ("fzero", "cloudpickle") or is_standard(module)


@functools.cache
def is_users(module: str) -> bool:
    """Whether the module of this name is the user's own: a script, a notebook, a project or an editable install."""
    if module == "__main__":
        return True
    if package_of(module) in _ALWAYS_LIBRARIES:
        return False
    # A library's compiled submodules have no file, and neither has a namespace package.
    for name in (module, package_of(module)):
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        location = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
        if location is not None:
            return _INSTALL_FOLDERS.isdisjoint(PurePath(location).parts)
    return True
