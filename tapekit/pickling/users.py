"""The user's own functions and objects, which pickle only as far as Python lets them."""

from __future__ import annotations

import pickle
import sys
from contextlib import suppress
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import pyadjoint

from tapekit.ops.custom import Rules
from tapekit.pickling.names import is_importable, named

_LIBRARIES = {*sys.stdlib_module_names, "tapekit", "numpy", "scipy", "pyadjoint"}
_LIBRARIES |= {"checkpoint_schedules", "uarray"}
_EMBEDDING: ContextVar[tuple[int, ...]] = ContextVar("embedding", default=())
_DEEPEST = 3
"""How deep pickles nest. Functions that refer to each other's functionals would never end."""


def is_users(value: Any) -> bool:
    """Whether the caller's own pickler gets `value`, as it does a functional inside another."""
    if type(value) is FunctionType:
        # A wrapper may have the name of what it wraps.
        module = value.__globals__.get("__name__", "")
        if is_importable(value):
            module = value.__module__
    elif issubclass(type(value), pyadjoint.ReducedFunctional | Made | Shared):
        return True
    else:
        module = (value if issubclass(type(value), type) else type(value)).__module__
    return is_users_module(module)


def is_users_module(name: str) -> bool:
    return name.partition(".")[0] not in _LIBRARIES


def _by_value() -> Any:
    """A pickler of lambdas, if the program has one loaded, as joblib, Dask and Ray do."""
    names = (name for name in list(sys.modules) if name.endswith("cloudpickle") or name == "dill")
    return sys.modules.get(min(names, key=len, default=""))


class _Probe(pickle.Pickler):
    """Pickles without writing, and skips functionals, since one of them is being pickled."""

    def __init__(self) -> None:
        super().__init__(self, pickle.HIGHEST_PROTOCOL)

    def write(self, data: Any) -> None: ...

    def reducer_override(self, value: Any) -> Any:
        is_functional = issubclass(type(value), pyadjoint.ReducedFunctional)
        return (int, ()) if is_functional else NotImplemented


def failure_of(value: Any) -> Exception | None:
    """The error from pickling `value`, if any. With cloudpickle loaded, that is left to tell."""
    try:
        _Probe().dump(value)
    except Exception as error:
        return error if _by_value() is None else None
    return None


class Made:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Shared:
    """`deepcopy` replaces it with `value` itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: Any) -> Any:
        return self.value


def by_name(rules: Rules) -> Any:
    """The primitive with these rules, if a module has it. Its rules may then be lambdas."""
    for function in filter(callable, rules):
        module = getattr(function, "__module__", None) or ""
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if type(value) is FunctionType and vars(value).get("rules") is rules:
                if is_importable(value):
                    return value
                # The workers of cloudpickle's users do not run the main script.
                if module == "__main__" and _by_value() and (data := embedded(value)):
                    return Made(pickle.loads, data)
                return Made(named, module, name)
    return None


def embedded(function: Any) -> bytes | None:
    """A separate pickle of a function that may never be needed, or None if it does not pickle."""
    around, owner = _EMBEDDING.get(), id(getattr(function, "__self__", function))
    if owner in around or len(around) == _DEEPEST:
        return None
    token = _EMBEDDING.set((*around, owner))
    try:
        with suppress(Exception):
            data: bytes = (_by_value() or pickle).dumps(function)
            return data
        return None
    finally:
        _EMBEDDING.reset(token)
