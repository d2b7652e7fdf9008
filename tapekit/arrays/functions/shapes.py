"""Functions that rearrange entries. Where NumPy gives a view, so do they."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tapekit.arrays.array import Array
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of, record, view
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ops import moves
from tapekit.ops.indexing import hollow


def _of_the_shape(function: Any) -> None:
    implements(function, aliasing=True)(
        lambda a, *rest, **more: function(data_of(a), *rest, **more)
    )


for _function in (np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj):
    _of_the_shape(_function)


def _is_fortran(a: Array, order: Any) -> bool:
    return bool(order == "F" or (order == "A" and np.isfortran(np.asarray(data_of(a)))))


@implements(np.reshape, aliasing=True)
def reshape(a: Array, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    if _is_fortran(a, order):
        return np.transpose(reshape(a.T, hollow(a.shape).reshape(shape).shape[::-1], copy=copy))
    data = data_of(a)
    reshaped = data.reshape(shape, copy=copy) if data.ndim else data.reshape(shape)
    op = moves.reshape(a.shape, reshaped.shape)
    is_view = a.shape and op.shape and (np.may_share_memory(reshaped, data) or not a.size)
    return view(op, a, op.shape) if is_view else record(op, a)


@implements(np.ravel, aliasing=True)
def ravel(a: Any, order: Any = "C") -> Any:
    data = np.asarray(data_of(a))
    if order == "K":
        a = np.transpose(a, np.argsort(-np.abs(data.strides), kind="stable").tolist())
    elif _is_fortran(a, order):
        a = a.T
    # Unlike reshape, ravel copies all that is not contiguous.
    return reshape(a, -1, copy=None if np.asarray(data_of(a)).flags.c_contiguous else True)


@implements(np.transpose, aliasing=True)
def transpose(a: Array, axes: Any = None) -> Any:
    order = tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise InputError("axes don't match array")
    if order == tuple(range(a.ndim)):
        return a
    return view(moves.Transpose(a.shape, order), a, tuple(a.shape[axis] for axis in order))


def _permuting(function: Any) -> None:
    @implements(function, aliasing=True)
    def permute(a: Array, *arguments: Any, **options: Any) -> Any:
        # On an array whose axis i has length i, the result's shape is the permutation.
        return transpose(a, function(hollow(tuple(range(a.ndim))), *arguments, **options).shape)


for _permutation in (np.swapaxes, np.moveaxis, np.rollaxis):
    _permuting(_permutation)


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0) -> Any:
    parts = [lift(part) for part in arrays]
    if axis is None:
        parts, axis = [np.ravel(part) for part in parts], 0
    axis = normalize_axis_index(axis, parts[0].ndim)
    shapes = [part.shape for part in parts]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise InputError(f"Arrays of shapes {shapes} cannot be joined along axis {axis}.")
    return record(moves.Concatenate(shapes, axis), *parts)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0) -> Any:
    parts = [lift(part) for part in arrays]
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise InputError("all input arrays must have the same shape")
    axis = normalize_axis_index(axis, len(shape) + 1)
    return concatenate(
        [np.reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis
    )


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = lift(a)
    if axis is None and a.ndim != 1:
        return np.reshape(roll(np.ravel(a), shift, 0), a.shape)
    for amount, along in np.broadcast(shift, 0 if axis is None else axis):
        a = record(moves.roll(a.shape, int(amount), normalize_axis_index(int(along), a.ndim)), a)
    return a
