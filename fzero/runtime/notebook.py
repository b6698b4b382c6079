"""Letting go of a mesh that a notebook has replaced.

Workers end when nothing refers to their mesh. IPython's cache of results would, for ever, once a cell has shown the
mesh or a value on it. So after each cell, a mesh that has lost its variable to a newer one is dropped from the cache.
Any other variable that holds it, such as a state, keeps it open.
"""

import gc
import re
import sys
import weakref
from typing import Any

from fzero import tree as trees

_CACHED = re.compile(r"_{1,3}|_\d+")
_meshes: list[weakref.ref[Any]] = []  # the oldest first


def note_mesh(mesh: Any) -> None:
    """Track a new mesh, so that it can be dropped once it is replaced. Outside IPython this does nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        _meshes.append(weakref.ref(mesh))
        shell.events.register("post_run_cell", _after_cell)  # which ignores a repeat


def _after_cell(result: Any) -> None:
    _meshes[:] = [reference for reference in _meshes if reference() is not None]
    if len(_meshes) > 1 and _uncache(sys.modules["IPython"].get_ipython()):
        gc.collect()


def _uncache(shell: Any) -> bool:
    """Drop the cached results that refer to a replaced mesh, and return whether there were any."""
    named = {id(value) for name, value in shell.user_ns.items() if not _CACHED.fullmatch(name)}
    replaced = {id(mesh) for reference in _meshes[:-1] if (mesh := reference()) is not None} - named

    def is_stale(value: Any) -> bool:
        for leaf in trees.flatten(value).leaves:
            attributes = getattr(leaf, "__dict__", {}).values()
            if {id(leaf), *map(id, attributes)} & replaced:
                return True
        return False

    cache = shell.user_ns.get("Out", {})
    stale = {id(value) for value in cache.values() if replaced and is_stale(value)}
    for number in [number for number, value in cache.items() if id(value) in stale]:
        del cache[number]
    for names in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
        names.update({name: None for name, value in names.items() if _CACHED.fullmatch(name) and id(value) in stale})
    return bool(stale)
