"""Finds taped values that a function's code names, although a run of it may never use them.

The right-hand side of an ODE may read a control only in a window of time that SciPy steps over.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from inspect import getattr_static
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tapekit.arrays.callers import is_installed
from tapekit.arrays.python_functions import cells_of, names_in
from tapekit.scipy._plain import has_taped

_LIBRARIES = "numpy", "scipy"
_MOST_VALUES = 2000


def mentions_taped(function: Any) -> bool:
    """Searches its variables, their items, the attributes that it names, and what it calls."""
    names, found, size = {"__call__"}, {id(function): function}, 0
    # A function that is reached late may name more attributes of an object that came early.
    while size < (size := len(found) + len(names)) < _MOST_VALUES:
        found |= {id(each): each for value in found.values() for each in _parts(value, names)}
        if any(map(has_taped, found.values())):
            return True
    return False


def _parts(value: Any, names: set[str]) -> Iterator[Any]:
    """A function also adds to the `names`."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        yield from (item for item in items if not isinstance(item, float | int))
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType):
        if str(value.__module__).partition(".")[0] not in _LIBRARIES:
            names |= (own := names_in(value.__code__))
            yield from (value.__globals__[name] for name in own if name in value.__globals__)
            yield from (value.__defaults__, value.__kwdefaults__)
            yield from cells_of(value).values()
    elif not isinstance(value, ModuleType) or _is_users(value):
        yield from (getattr_static(value, name, None) for name in names)


def _is_users(module: ModuleType) -> bool:
    """Such a module may hold parameters, as in `settings.rate`."""
    file = vars(module).get("__file__")
    return not (module.__name__.partition(".")[0] == "tapekit" or (file and is_installed(file)))
