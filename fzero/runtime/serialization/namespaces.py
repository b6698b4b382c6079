"""Where a local worker keeps the code that it is sent by value.

A notebook's functions and classes are sent anew with each call, so that they are never stale. `torch.compile` knows a
function by the identity of its code and of its globals, and a module by that of its class. So these three stay from
call to call, and only what they hold is replaced.
"""

import contextlib
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from fzero.runtime.serialization.captured import names_in

T = TypeVar("T")
Closure = tuple[types.CellType, ...] | None

MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")
_MOST_KEPT = 4096

_modules: dict[str, types.ModuleType] = {}
_kept: OrderedDict[Any, Any] = OrderedDict()
_sent: set[tuple[str, str]] = set()  # each module and name that this call's code mentions


def function_in(code: types.CodeType, attributes: dict[str, Any], closure: Closure) -> types.FunctionType:
    """An empty function, whose globals stand for those of the module that has these attributes."""
    name = attributes["__name__"]
    if name not in _modules:
        # The compiler imports a function's globals by name, and the real module may hold other values here.
        alias = name if name == "__main__" else f"{name}:sent"
        _modules[name] = sys.modules[alias] = types.ModuleType(alias)
        vars(_modules[name]).update(attributes, __name__=alias)
    for mentioned in names_in(code):
        if (name, mentioned) not in _sent and not mentioned.startswith("__"):
            _sent.add((name, mentioned))
            vars(_modules[name]).pop(mentioned, None)  # it is sent next, unless the program has deleted it
    return empty_function(code, _modules[name], closure)


def empty_function(code: types.CodeType, module: types.ModuleType, closure: Closure) -> types.FunctionType:
    """A function with the globals of `module` and no attributes yet. It reuses an equal code object, if one is kept."""
    code = _keep((code, code.co_filename, module), code)
    return types.FunctionType(code, vars(module), closure=closure)


def kept_class(make: Callable[..., type], args: tuple[Any, ...]) -> type:
    """Make a class by `make(*args)`, and keep it alive: cloudpickle reuses a class only while it is."""
    made = make(*args)
    return _keep(id(made), made)


def fill_class(cls: type, sent: tuple[Callable[[type, Any], Any], tuple[dict[str, Any], Any]]) -> None:
    """Set a class's attributes as cloudpickle does, and also remove those that the program has deleted since."""
    fill, (attributes, rest) = sent
    before = _keep(("attributes", cls), set[str]())
    for name in before - attributes.keys():
        with contextlib.suppress(AttributeError):
            delattr(cls, name)
    # What `namedtuple` generated cannot have changed, and the compiler would take a copy for another function.
    is_named_tuple = issubclass(cls, tuple) and "_fields" in attributes
    fixed = before & {"__new__", *attributes["_fields"]} if is_named_tuple else ()
    before.clear()
    before.update(attributes)
    fill(cls, ({name: value for name, value in attributes.items() if name not in fixed}, rest))


def end_call() -> None:
    """Forget which globals this call sent. They stay until they are sent again, for a function that outlives it."""
    _sent.clear()


def _keep(key: Any, value: T) -> T:
    """The value kept under `key`, which is `value` if there was none. The least recently used is dropped."""
    value = _kept.setdefault(key, value)
    _kept.move_to_end(key)
    if len(_kept) > _MOST_KEPT:
        _kept.popitem(last=False)
    return value
