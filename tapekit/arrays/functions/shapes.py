"""Functions that see the same entries in another shape. Where NumPy gives a view, so do they."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from tapekit.arrays.array import Array
from tapekit.arrays.functions.support import fixed, part
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of, record, view
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops import moves
from tapekit.ops.indexing import hollow


def _is_fortran(a: Array, order: Any) -> bool:
    if order not in ("C", "F", "A", "c", "f", "a", None):
        raise InputError(f"order must be 'C', 'F' or 'A', and is {order!r}.")
    return order in ("F", "f") or (order in ("A", "a") and np.isfortran(np.asarray(data_of(a))))


@implements(np.reshape, aliasing=True)
def reshape(a: Array, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    if order != "C" and _is_fortran(a, order):
        return np.transpose(reshape(a.T, hollow(a.shape).reshape(shape).shape[::-1], copy=copy))
    data = data_of(a)
    reshaped = data.reshape(shape, copy=copy) if data.ndim else data.reshape(shape)
    op = moves.reshape(a.shape, reshaped.shape)
    is_view = a.shape and op.shape and (np.may_share_memory(reshaped, data) or not a.size)
    if is_view:
        return view(op, a, op.shape)
    # A copy is contiguous, which decides whether a later reshape is a view.
    return record(op, np.copy(a, "C") if copy and a.shape else a)


@implements(np.ravel, aliasing=True)
def ravel(a: Any, order: Any = "C") -> Any:
    data = np.asarray(data_of(a))
    if order in ("K", "k"):
        a = np.transpose(a, np.argsort(-np.abs(data.strides), kind="stable").tolist())
    elif _is_fortran(a, order):
        a = a.T
    # Unlike reshape, ravel copies all that is not contiguous.
    return reshape(a, -1, copy=None if np.asarray(data_of(a)).flags.c_contiguous else True)


def _reshaping(function: Any) -> None:
    @implements(function, aliasing=True)
    def reshape_as(a: Array, *arguments: Any, **options: Any) -> Any:
        shape = function(hollow(a.shape), *arguments, **options).shape
        return a if shape == a.shape else reshape(a, shape)


def _raising_rank(function: Any) -> None:
    @implements(function, aliasing=True)
    def at_least(*arys: Any) -> Any:
        shaped = [(a, function(hollow(a.shape)).shape) for a in map(lift, arys)]
        results = tuple(a if shape == a.shape else np.reshape(a, shape) for a, shape in shaped)
        return results[0] if len(results) == 1 else results


for _function in (np.squeeze, np.expand_dims):
    _reshaping(_function)
for _rank in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _raising_rank(_rank)


@implements(np.transpose, aliasing=True)
def transpose(a: Array, axes: Any = None) -> Any:
    order = tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise InputError("axes don't match array")
    if order == tuple(range(a.ndim)):
        return a
    return view(moves.transpose(a.shape, order), a, tuple(a.shape[axis] for axis in order))


def _permuting(function: Any) -> None:
    @implements(function, aliasing=True)
    def permute(a: Array, *arguments: Any, **options: Any) -> Any:
        # On an array whose axis i has length i, the result's shape is the permutation.
        return transpose(a, function(hollow(tuple(range(a.ndim))), *arguments, **options).shape)


for _permutation in (
    np.swapaxes,
    np.moveaxis,
    np.rollaxis,
    np.matrix_transpose,
    np.linalg.matrix_transpose,
):
    _permuting(_permutation)


@implements(np.flip, aliasing=True)
def flip(m: Array, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else None) for i in range(m.ndim))]


implements(np.flipud, aliasing=True)(lambda m: flip(m, 0))
implements(np.fliplr, aliasing=True)(lambda m: flip(m, 1))


@implements(np.rot90, aliasing=True)
def rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(tuple(axes), m.ndim)
    flipped = flip(m, [(), second, (first, second), first][k % 4])
    return np.swapaxes(flipped, first, second) if k % 2 else flipped


@implements(np.broadcast_to, aliasing=True)
def broadcast_to(array: Array, shape: Any, subok: bool = False) -> Any:
    shape = np.broadcast_to(hollow(array.shape), shape).shape
    return view(moves.broadcast(array.shape, shape), array, shape, False) if shape else array


@implements(np.broadcast_arrays, aliasing=True)
def broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    arrays = list(map(lift, args))
    shape = np.broadcast_shapes(*(a.shape for a in arrays))
    return tuple(a if a.shape == shape else np.broadcast_to(a, shape) for a in arrays)


def square_diagonal(a: Any, axis1: int, axis2: int, writable: bool) -> Any:
    """Of two axes of one length. It becomes the last axis."""
    a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    op = moves.Diagonal(a.shape)
    return view(op, a, a.shape[:-1], writable) if isinstance(a, Array) else op.forward(a)


@implements(np.diagonal, aliasing=True)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    length = np.diagonal(hollow(a.shape), offset, axis1, axis2).shape[-1]
    for axis, start in ((axis1, max(-offset, 0)), (axis2, max(offset, 0))):
        a = a if a.shape[axis] == length else part(a, axis, start, start + length)
    return square_diagonal(a, axis1, axis2, writable=False)


@implements(np.linalg.diagonal, aliasing=True)
def last_diagonal(x: Array, /, *, offset: int = 0) -> Any:
    return diagonal(x, offset, -2, -1)


@implements(sliding_window_view, aliasing=True)
def windows(
    x: Array, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    if writeable:
        raise UnsupportedError("Windows overlap, so they are read-only. Write into the array.")
    widths = sliding_window_view(hollow(x.shape), window_shape, axis).shape[x.ndim :]
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    for width, along in zip(widths, axes):
        op = moves.Windows(x.shape, width, along)
        x = view(op, x, op.shape, writable=False)
    return x


def _splitting(function: Any, axis_for: Any = None) -> None:
    @implements(function, aliasing=True)
    def split(ary: Any, indices_or_sections: Any, *axis: Any, **options: Any) -> Any:
        ary, cuts = lift(ary), fixed(indices_or_sections)
        pieces = function(hollow(ary.shape), cuts, *axis, **options)
        along = axis_for(ary) if axis_for else axis[0] if axis else options.get("axis", 0)
        ends = cuts.tolist() if cuts.ndim else np.cumsum([p.shape[along] for p in pieces[:-1]])
        return [part(ary, along, start, stop) for start, stop in pairwise([0, *ends, None])]


_splitting(np.split)
_splitting(np.array_split)
_splitting(np.vsplit, lambda a: 0)
_splitting(np.hsplit, lambda a: min(1, a.ndim - 1))
_splitting(np.dsplit, lambda a: 2)


@implements(np.unstack, aliasing=True)
def unstack(x: Array, /, *, axis: int = 0) -> Any:
    return tuple(np.moveaxis(x, normalize_axis_index(axis, x.ndim), 0))
