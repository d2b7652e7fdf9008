"""Finds an object again by the name that a module has for it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib import import_module
from typing import Any

from tapekit.ir.op import Op
from tapekit.ops.rules import Rule

Name = tuple[Any, ...]
"""A module, a dotted name in it, and perhaps a key into that."""

_DISPATCHING = "scipy.fft"
"""Its functions are objects that `pickle` cannot name."""


def named(module: str, path: str, *keys: Any) -> Any:
    found: Any = import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return found[keys[0]] if keys else found


def is_importable(function: Any) -> bool:
    found: Any = sys.modules.get(getattr(function, "__module__", None) or "")
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is function


def singletons() -> dict[int, tuple[Name, Any]]:
    """By id: the operations, rules and markers that tapekit may compare by identity."""
    modules = (name for name in list(sys.modules) if name.startswith(("tapekit.", _DISPATCHING)))
    return _singletons(tuple(modules))


@lru_cache(maxsize=1)
def _singletons(modules: tuple[str, ...]) -> dict[int, tuple[Name, Any]]:
    # A module that defines a name is listed before those that import it.
    constants = [entry for module in modules for entry in _constants(module)]
    # Dicts come last, since a module that the worker has not imported may have added to them.
    entries = [
        ((*name, key), value)
        for kind in (list | tuple, dict)
        for name, table in constants
        if issubclass(type(table), kind)
        for key, value in (table.items() if kind is dict else enumerate(table))
    ]
    found = [
        (name, value)
        for name, value in constants + entries
        if type(value) is object or issubclass(type(value), Op | Rule)
    ]
    if fft := sys.modules.get(_DISPATCHING):
        found += [((_DISPATCHING, name), getattr(fft, name)) for name in fft.__all__]
    return {id(value): (name, value) for name, value in reversed(found)}


def _constants(module: str) -> Iterator[tuple[Name, Any]]:
    for name, value in list(vars(sys.modules[module]).items()):
        if name.isupper():
            yield (module, name), value
        elif issubclass(type(value), type) and value.__module__ == module:
            for inner in filter(str.isupper, list(vars(value))):
                yield (module, f"{name}.{inner}"), vars(value)[inner]
