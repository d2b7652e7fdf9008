"""Zero-dimensional arrays. Unlike scalars, they can be written into, and can have views.

One begins as a root that holds a scalar, which `+=` replaces. At any other write, or when it is
viewed, it becomes a view of a hidden vector of one entry, as `u[..., 0]` is from the start.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays import origins, paused, recording
from tapekit.arrays.array import Array, is_live, is_taped, wrap
from tapekit.ir.types import Shape, Value
from tapekit.ops import moves
from tapekit.ops.indexing import Slice, slicing

_FIRST = slicing((1,), (0,))


def entry(array: Array, part: Slice) -> Array:
    """The one entry that `part` picks out, as a view."""
    view = recording.view(part, array, ())
    view._is_zero_dimensional = True
    return view


def as_kind(array: Array, is_zero_dimensional: bool) -> Array:
    """The value of an `Array` without axes, as a new zero-dimensional array or a new scalar."""
    if array._placeholder is not None:
        return array
    if array._root is not None:
        new: Array = recording.record(moves.copy((), array.dtype), array)
    else:
        new = wrap(array._held, array._taped, array._name)
        if array._taped:  # It needs no node: nothing writes into a scalar.
            new._variable = array._variable or recording.current_variable(array)
            new._tape = array._tape
    if not isinstance(new, Array):
        new = wrap(new, taped=False)
    new._is_zero_dimensional = is_zero_dimensional
    return new


def copied(array: Array, order: Any = "K") -> Any:
    """`array.copy()`. Unlike `np.copy`, it leaves a scalar a scalar."""
    copy = np.copy(array, order)
    if not array._is_zero_dimensional:
        return copy
    return as_kind(copy if isinstance(copy, Array) else wrap(copy, taped=False), True)


def constant(data: Value, is_shared: bool) -> Array:
    """A constant for a zero-dimensional ndarray. With `is_shared`, writes reach that ndarray."""
    if not is_shared:
        return as_kind(wrap(data, taped=False), True)
    vector = wrap(data.reshape(1), taped=False)
    vector._lent = True
    return entry(vector, _FIRST)


def make_view(array: Array) -> None:
    """Turn a zero-dimensional root into a view of a new vector of one entry."""
    if array._root is not None:
        return
    if is_live(array):
        vector = recording.record(moves.reshape((), (1,)), array)
    else:
        vector = origins.inherit(wrap(np.reshape(array._held, 1), array._taped), [array])
        if array._taped:
            paused.leave_tape(array)
        vector._read_as_constant, vector._leaves = array._read_as_constant, array._leaves
    array._parent = array._root = vector
    array._view, array._depth, array._version = _FIRST, 1, vector._version
    vector._has_views = True


def reshaped(array: Array, shape: Shape) -> Any:
    """A view of an array without axes, in a shape of one entry."""
    if not shape:
        return array
    if is_live(array) or not is_taped(array):  # A paused tape would lose sight of a taped one.
        make_view(array)
    if array._parent is None:
        return np.reshape(array, shape)
    cell = array._parent[
        tuple(slice(i, i + 1 or None) if type(i) is int else i for i in array._view.key)
    ]
    return cell if cell.shape == shape else np.reshape(cell, shape)


def memory(array: Array) -> Value:
    """The data of an array as an ndarray, through which it can be written."""
    if array._shape:
        return array._current()
    make_view(array)
    assert array._parent is not None
    return array._parent._current()[(*array._view.index, ...)]
