"""Operands that are objects of the program's own, or of another library. They get their turn."""

from __future__ import annotations

from collections.abc import Callable
from inspect import isfunction
from numbers import Number
from typing import Any

import numpy as np
from pyadjoint import OverloadedType

from tapekit.arrays import buffers, escapes, frameworks, untaped
from tapekit.arrays.array import Array
from tapekit.arrays.lifting import array_behind

_KNOWN = Number, np.generic, list, tuple, OverloadedType, np.matrix, buffers.IndexArray
_DEFAULT = np.ndarray.__array_ufunc__


def is_foreign(operand: Any) -> bool:
    return type(operand) is not np.ndarray and not issubclass(type(operand), _KNOWN)


def operate(ufunc: np.ufunc, symbol: Callable[..., Any], left: Any, right: Any, other: Any) -> Any:
    """What NumPy's operator would come to, or None if that is to take `other` for an array."""
    array, kind = right if other is left else left, type(other)
    if package := frameworks.of_array(other):
        if not escapes.is_bound(array):
            return symbol(*_plain((left, right)))
        if other is left:
            escapes.to_framework(array, package)
        return None
    if (
        not hasattr(kind, "__array_ufunc__")
        and other is right
        and _is_deferred_to(array, other, symbol)
    ):
        return NotImplemented
    if not hasattr(kind, "__array_ufunc__") and array_behind(other) is not other:
        return None
    if untaped.data(array) is not None:
        return buffers.as_buffer(symbol(*_plain((left, right))))
    return _overridden(ufunc, "__call__", (left, right), {})


def _is_deferred_to(array: Array, other: Any, symbol: Callable[..., Any]) -> bool:
    if getattr(other, "__array_priority__", 0) > 0:
        return True
    if array._shape:
        return False
    # A scalar answers as Python's numbers do, unless only NumPy's could do anything.
    reflected = getattr(type(other), f"__r{symbol.__name__.rstrip('_')}__", None)
    return isfunction(reflected) or not (hasattr(other, "__len__") or hasattr(other, "__array__"))


def call(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: Any) -> Any:
    """The same for a ufunc."""
    arrays = [x for x in (*inputs, *options.get("out", ())) if isinstance(x, OverloadedType)]
    if untaped.all_data(arrays) is None or any(array_behind(x) is not x for x in inputs):
        return _overridden(ufunc, method, inputs, options)
    if "out" not in options:
        return buffers.as_buffer(getattr(ufunc, method)(*_plain(inputs), **options))
    getattr(ufunc, method)(*_plain(inputs), **options | {"out": _plain(options["out"])})
    return options["out"] if ufunc.nout > 1 else options["out"][0]


def _plain(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(np.asarray(x) if isinstance(x, Array) else x for x in operands)


def _overridden(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: Any) -> Any:
    for other in filter(is_foreign, inputs):
        if getattr(type(other), "__array_ufunc__", None) not in (None, _DEFAULT):
            result = other.__array_ufunc__(ufunc, method, *inputs, **options)
            if result is not NotImplemented:
                return result
    return None
