"""Fast paths for constants without an origin, as in a run with nothing taped.

Each gives None for any other operand, and its caller then takes the general path.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tapekit.arrays import recording, temporaries
from tapekit.arrays.array import Array
from tapekit.arrays.temporaries import LARGE_BYTES
from tapekit.context import THREAD

_PLAIN = {float, int, bool, complex, np.float64, np.int64}


def data(value: Any) -> Any:
    """The plain value to compute with, or None if `value` needs the general path."""
    kind = type(value)
    if kind is not Array:
        is_plain = kind in _PLAIN or (kind is np.ndarray and value.dtype.kind in "fcib")
        return value if is_plain else None
    root = value if value._root is None else value._root
    if root._taped or root._origin is not None or not value._shape:
        return None
    if THREAD.context._annotation_enabled is not False:
        recording.note_constants((value,))
    if root is value:
        return value._held
    return value._view.forward(root._held) if value._parent is root else value._current()


def computed(ufunc: np.ufunc, left: Any, right: Any) -> Any:
    """`left + right`, or a difference, product or quotient, with a constant on one side."""
    if (a := data(left)) is None or (b := data(right)) is None:
        return None
    if getattr(a, "nbytes", 0) >= LARGE_BYTES or getattr(b, "nbytes", 0) >= LARGE_BYTES:
        return temporaries.apply(ufunc, left, right, a, b, sys._getframe(2))
    result = object.__new__(Array)
    result._held = held = ufunc(a, b)
    result._shape, result._taped = held.shape, False
    return result


def all_data(values: Any) -> list[Any] | None:
    plain = []
    for value in values:
        plain.append(each := data(value))
        if each is None:
            return None
    return plain


def applied(ufunc: np.ufunc, operands: Any) -> Any:
    """Any ufunc of one result."""
    plain = all_data(operands)
    return None if plain is None else recording.wrap_result(ufunc(*plain), False)


def updated(ufunc: np.ufunc, target: Array, other: Any) -> Any:
    """`target += other`, or another augmented assignment."""
    if (old := _writable(target)) is None or (change := data(other)) is None:
        return None
    ufunc(old, change, out=old)
    return target


def assigned(target: Array, index: Any, source: Any) -> Any:
    """`target[index] = source`, for a basic index."""
    if (old := _writable(target)) is None or (new := data(source)) is None:
        return None
    old[index] = new
    return target


def _writable(target: Array) -> Any:
    is_open = target._writable and target._depth < 2 and not target._chosen_by
    return data(target) if is_open else None
