"""Calls of compiled code, which reads an ndarray's memory and so takes no `Array`."""

from __future__ import annotations

import sys
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
from pyadjoint import AdjFloat

from tapekit.arrays import buffers, escapes, nests, origins
from tapekit.arrays.array import Array
from tapekit.arrays.lifting import holds_overloaded
from tapekit.arrays.plain_types import is_scalar
from tapekit.arrays.remedies import ON_PURPOSE
from tapekit.errors import UnsupportedError

_TAKE_ARRAYS = {*sys.stdlib_module_names, "numpy", "pyadjoint", "tapekit"}
"""Their compiled code holds any object, or dispatches on it."""
_DESCRIPTORS = {MethodDescriptorType, MethodWrapperType, WrapperDescriptorType}
_COMPILED_METHODS = {kind.__name__ for kind in (*_DESCRIPTORS, BuiltinFunctionType)}
_COMPILED_METHODS |= {"cython_function_or_method", "instancemethod", "nb_method"}
"""By name, since each extension has a class of its own: Cython's, pybind11's and nanobind's."""
CLASSES: set[type] = set()
"""Those whose instances are compiled functions, although a call of one begins in Python."""


def is_compiled(function: Any) -> bool:
    """Whether calling it runs the machine code of a package that knows nothing of an `Array`."""
    kind: Any = type(function)
    if kind is MethodType:
        return is_compiled(function.__func__)
    if kind is BuiltinFunctionType:
        owner = function.__self__
        if function.__module__ is None and not isinstance(owner, ModuleType):
            kind = owner if issubclass(type(owner), type) else type(owner)
            return _is_compiled_method(kind, function.__name__)
        return str(function.__module__).partition(".")[0] not in _TAKE_ARRAYS
    if kind in _DESCRIPTORS:
        return _is_compiled_method(function.__objclass__, function.__name__)
    if issubclass(kind, type):
        return _is_compiled_method(function, "__init__") or _is_compiled_method(function, "__new__")
    return _is_compiled_method(kind, "__call__")


@lru_cache(maxsize=4096)
def _is_compiled_method(kind: type, method: str) -> bool:
    """Whether that method of the class is machine code that knows nothing of an `Array`."""
    owner = next((base for base in kind.__mro__ if method in vars(base)), object)
    if method == "__call__" and owner in CLASSES:
        return True
    if owner.__name__ in ("cython_function_or_method", "fortran", "fused_cython_function"):
        return True
    member = vars(owner).get(method)
    if type(member).__name__ not in _COMPILED_METHODS:
        return False
    module = getattr(member, "__objclass__", owner).__module__
    return str(module).partition(".")[0] not in _TAKE_ARRAYS


def refusal(name: str) -> UnsupportedError:
    is_scipys = name.startswith(("scipy.", "SuperLU"))
    other = "Use tapekit.scipy's, or else give" if is_scipys else "Give"
    return UnsupportedError(
        f"{name} is compiled code, so a taped value would lose its derivative in it. "
        f"{other} it its rules with tapekit.primitive. {ON_PURPOSE}"
    )


def name_of(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    module = getattr(getattr(function, "__objclass__", function), "__module__", None)
    parts = module, name or type(function).__name__
    return ".".join(filter(None, parts)).removeprefix("builtins.")


def plain(value: Any, function: Any) -> Any:
    """An argument of `function`. The ndarray of a constant shares its memory."""
    if isinstance(value, list | tuple) and holds_overloaded(value):
        return nests.rebuilt(value, [plain(item, function) for item in value])
    if isinstance(value, AdjFloat) and nests.is_recording(value):
        raise refusal(name_of(function))
    if not isinstance(value, Array):
        return value
    if escapes.is_bound(value) and value.dtype.kind in "fc":
        raise refusal(name_of(function))
    return np.asarray(value)[()] if is_scalar(value) else np.asarray(value)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with an ndarray for each constant. Arrays of floats come back as buffers."""
    return run(function, function, args, kwargs)


def run(method: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """As `call`. It calls `method`, and errors name `function`."""
    olds = [*args, *kwargs.values()]
    news = [plain(old, function) for old in olds]
    token = buffers.IN_COMPILED_CODE.set(True)
    try:
        result = method(*news[: len(args)], **dict(zip(kwargs, news[len(args) :])))
    finally:
        buffers.IN_COMPILED_CODE.reset(token)

    def as_buffer(part: Any) -> Any:
        if type(part) is tuple:
            return tuple(map(as_buffer, part))
        if type(part) is not np.ndarray:
            return part
        for old, new in zip(olds, news):
            if new is part:
                return old
        if _is_new_from_numba(part, news):
            return buffers.as_buffer(part.copy("K"))
        return buffers.as_buffer(part, [part])  # The compiled code may still hold it.

    return origins.inherit(as_buffer(result), olds)


def _is_new_from_numba(array: Any, arguments: list[Any]) -> bool:
    """Its memory belongs to an object of Numba's, which counts those that share it."""
    given = (each for each in arguments if isinstance(each, np.ndarray))
    is_view = any(np.may_share_memory(array, each) for each in given)
    return getattr(array.base, "refcount", 0) == 1 and not is_view
