"""Functions that copy entries into new arrangements."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapekit.arrays.array import is_live
from tapekit.arrays.dispatch import call_plain
from tapekit.arrays.functions.support import (
    along_one_axis,
    cast,
    fixed,
    rearranged,
    reshaped,
    take_flat,
)
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ir.op import Op
from tapekit.ir.types import Shape
from tapekit.ops import moves
from tapekit.ops.base import numbered
from tapekit.ops.indexing import hollow


@implements(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = [lift(part) for part in arrays]
    if axis is None:
        parts, axis = [np.ravel(part) for part in parts], 0
    shapes = tuple(part.shape for part in parts)
    if () in shapes:
        raise InputError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise InputError(f"Arrays of shapes {shapes} cannot be joined along axis {axis}.")
    return _joined(moves.concatenate(shapes, axis), parts, dtype, casting)


def _joined(op: Op, parts: list[Any], dtype: Any, casting: Any) -> Any:
    if dtype is not None and not all(np.can_cast(p.dtype, dtype, casting) for p in parts):
        raise TypeError(f"Cannot cast the arrays to {dtype} according to the rule {casting!r}")
    return cast(record(op, *parts), dtype)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [lift(part) for part in arrays]
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise InputError("all input arrays must have the same shape")
    axis = normalize_axis_index(axis, len(shape) + 1)
    return _joined(moves.stack(shape, len(parts), axis), parts, dtype, casting)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [np.atleast_1d(lift(part)) for part in tup]
    return concatenate(parts, min(1, parts[0].ndim - 1), dtype=dtype, casting=casting)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return concatenate([np.atleast_2d(lift(part)) for part in tup], dtype=dtype, casting=casting)


@implements(np.dstack)
def dstack(tup: Any) -> Any:
    return concatenate([np.atleast_3d(lift(part)) for part in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([reshaped(p, (p.size, 1)) if p.ndim < 2 else p for p in map(lift, tup)], 1)


@implements(np.block)
def block(arrays: Any) -> Any:
    def leaves(nest: Any, depth: int) -> list[tuple[int, int]]:
        if isinstance(nest, tuple):
            raise TypeError("Only lists can be used to arrange blocks.")
        if not isinstance(nest, list):
            return [(depth, np.ndim(nest))]
        return [leaf for item in nest for leaf in leaves(item, depth + 1)] or [(-1, 0)]

    def joined(nest: Any, axis: int) -> Any:
        if axis:
            return concatenate([joined(item, axis + 1) for item in nest], axis)
        return _with_rank(lift(nest), max(*depths, *ranks))

    depths, ranks = zip(*leaves(arrays, 0))
    if len(set(depths)) > 1:
        raise InputError("The lists of blocks must not be empty, and must have one depth.")
    return joined(arrays, -depths[0]) if depths[0] else np.copy(arrays)


def _with_rank(a: Any, rank: int) -> Any:
    return reshaped(a, (1,) * (rank - a.ndim) + a.shape)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([arr, values], axis)


def _where_to_cut(obj: Any) -> Any:
    if isinstance(obj, slice):
        return obj
    cuts = fixed(obj)
    return cuts if cuts.size else cuts.astype(np.intp)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, values = lift(arr), lift(values)
    order = np.insert(
        numbered(arr.shape), _where_to_cut(obj), arr.size + numbered(values.shape), axis
    )
    if arr.dtype.kind != "c":
        values = np.real(values)
    if arr.dtype.kind not in "fc" and values.dtype.kind == "f":
        raise InputError(f"Values would be truncated in an array of {arr.dtype}. Make it float.")
    return take_flat(concatenate([arr, values], None), order)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    return rearranged(np.delete, arr, _where_to_cut(obj), axis)


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    a = lift(a)
    return rearranged(np.resize, a, new_shape) if a.size else np.zeros_like(a, shape=new_shape)


def _spread(a: Any, narrow: Shape, wide: Shape, shape: Shape) -> Any:
    """A copy of `a`, seen as `narrow`, broadcast to `wide`, and given `shape`."""
    return reshaped(np.copy(np.broadcast_to(reshaped(a, narrow), wide), "C"), shape)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    counts = np.atleast_1d(fixed(reps)).tolist()
    a = _with_rank(lift(A), len(counts))
    pairs = list(zip([1] * (a.ndim - len(counts)) + counts, a.shape))
    narrow, wide = (m for _, n in pairs for m in (1, n)), (m for pair in pairs for m in pair)
    return _spread(a, tuple(narrow), tuple(wide), tuple(count * n for count, n in pairs))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = along_one_axis(a, axis)
    counts = fixed(repeats)
    if counts.ndim or counts.dtype.kind not in "iu":
        return rearranged(np.repeat, a, counts, axis)
    before, n, after, count = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :], int(counts)
    shape = (*before, n * count, *after)
    return _spread(a, (*before, n, 1, *after), (*before, n, count, *after), shape)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = lift(a)
    if axis is None and a.ndim != 1:
        return reshaped(roll(np.ravel(a), shift, 0), a.shape)
    if type(shift) is int and (axis is None or type(axis) is int):
        return record(moves.roll(a.shape, shift, normalize_axis_index(axis or 0, a.ndim)), a)
    steps = np.broadcast(fixed(shift), 0 if axis is None else axis)
    if steps.ndim > 1:
        raise InputError("'shift' and 'axis' should be scalars or 1D sequences")
    result = a
    for amount, along in steps:
        along = normalize_axis_index(int(along), a.ndim)
        result = roll(result, int(amount), along) if amount else result
    return np.copy(a) if result is a else result


@implements(np.meshgrid, aliasing=True)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    given = list(map(lift, xi))
    if copy and not any(map(is_live, given)):
        return call_plain(np.meshgrid, xi, {"sparse": sparse, "indexing": indexing})
    empty = np.meshgrid(*(hollow((x.size,)) for x in given), sparse=True, indexing=indexing)
    grids: Any = [np.reshape(x, like.shape) for x, like in zip(given, empty)]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(np.copy(grid, "C") if copy else grid for grid in grids)


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    arr = lift(arr)
    axis = normalize_axis_index(axis, arr.ndim)
    lines = np.moveaxis(arr, axis, -1)
    results = [func1d(lines[index], *args, **kwargs) for index in np.ndindex(lines.shape[:-1])]
    if not results:
        raise InputError("Cannot apply_along_axis when any iteration dimensions are 0")
    stacked = stack(results)
    rank = stacked.ndim - 1
    stacked = reshaped(stacked, lines.shape[:-1] + stacked.shape[1:])
    return np.moveaxis(stacked, tuple(range(-rank, 0)), tuple(range(axis, axis + rank)))


@implements(np.apply_over_axes)
def apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    for axis in np.atleast_1d(axes).tolist():
        result = func(a, axis % a.ndim)
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis % a.ndim)
    return a
