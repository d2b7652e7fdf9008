"""Reductions and scans."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from tapekit.arrays.functions.support import (
    along_one_axis,
    as_lines,
    axes_of,
    cast,
    mask_of,
    part,
    reduced_shape,
    reshaped,
    take_flat,
)
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ops import sums
from tapekit.ops.base import Value, numbered
from tapekit.ops.discrete import Query

_FIRST = {np.maximum: Query(np.argmax), np.minimum: Query(np.argmin)}


def _filled(a: Any, where: Any, neutral: Any) -> Any:
    if where is True:
        return a
    return np.where(np.broadcast_to(mask_of(where), a.shape), a, neutral)


@implements(np.sum)
def total(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a = _filled(cast(a, dtype), where, 0)
    result = record(sums.summing(a.shape, axes_of(axis, a.ndim), bool(keepdims)), a)
    return cast(result if initial is None else result + initial, dtype)


def fold(ufunc: np.ufunc, a: Any, axis: Any, keepdims: Any, initial: Any, where: Any) -> Any:
    """`ufunc.reduce`, for a function whose operands may come in any order.

    Products are taken in pairs, so no derivative divides, and all are right at zeros.
    """
    axes = axes_of(axis, a.ndim)
    shape = reduced_shape(a.shape, axes, keepdims)
    neutral = initial if ufunc.identity is None else ufunc.identity
    is_empty = not prod(a.shape[i] for i in axes)
    if neutral is None and (is_empty or where is not True):
        raise InputError(
            f"{ufunc.__name__} has no identity, so an empty or masked reduction needs initial=."
        )
    if is_empty:
        return total(a, axes, keepdims=keepdims, initial=neutral if initial is None else initial)
    a = _filled(a, where, neutral)
    result = _extreme(ufunc, a, axes) if ufunc in _FIRST else _in_pairs(ufunc, as_lines(a, axes))
    result = reshaped(result, shape)
    return result if initial is None else ufunc(result, initial)


def _in_pairs(ufunc: np.ufunc, lines: Any) -> Any:
    if lines.shape[-1] == 1:
        return np.copy(lines)
    while (length := lines.shape[-1]) > 1:
        half = length // 2
        paired = ufunc(lines[..., :half], lines[..., half : 2 * half])
        lines = np.concatenate([paired, lines[..., -1:]], -1) if length % 2 else paired
    return lines


def _extreme(ufunc: Any, a: Any, axes: tuple[int, ...]) -> Any:
    """The tape keeps only where the extremes are."""
    if len(axes) == a.ndim:
        return take_flat(a, record(_FIRST[ufunc], a))
    find = _FIRST[ufunc].function
    return take_flat(a, record(Query(_positions, find.__name__, find=find, axes=axes), a))


def _positions(x: Value, find: Any, axes: tuple[int, ...]) -> Value:
    """The flat position of the entry that `find` chooses in each slice along `axes`."""
    others = [i for i in range(x.ndim) if i not in axes]
    strides = [prod(x.shape[i + 1 :]) for i in range(x.ndim)]

    def offsets(chosen: Any) -> Value:
        grid = np.indices([x.shape[i] for i in chosen], sparse=True)
        return sum((index * strides[i] for index, i in zip(grid, chosen)), numbered(()))

    inner = offsets(axes).ravel()
    lines = x.transpose(*others, *axes).reshape(*(x.shape[i] for i in others), inner.size)
    return offsets(others) + inner[find(lines, -1)]


def _extremum(ufunc: np.ufunc, *functions: Any) -> None:
    @implements(*functions)
    def extremum(
        a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None, where: Any = True
    ) -> Any:
        return fold(ufunc, lift(a), axis, keepdims, initial, where)


_extremum(np.maximum, np.max, np.amax)
_extremum(np.minimum, np.min, np.amin)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _countable(a: Any, dtype: Any) -> Any:
    a = cast(a, dtype)
    return 1 * a if a.dtype == bool and dtype is None else a


@implements(np.prod)
def product(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    return fold(np.multiply, _countable(a, dtype), axis, keepdims, initial, where)


def scan(ufunc: np.ufunc, a: Any, axis: int) -> Any:
    """`ufunc.accumulate` for an associative function, in linear work and logarithmic depth."""
    if a.shape[axis] < 2:
        return np.copy(a)
    odd = scan(ufunc, ufunc(part(a, axis, 0, -1, 2), part(a, axis, 1, None, 2)), axis)
    even = part(a, axis, 2, None, 2)
    result, before = np.copy(a), (slice(None),) * axis
    result[(*before, slice(1, None, 2))] = odd
    result[(*before, slice(2, None, 2))] = ufunc(part(odd, axis, 0, even.shape[axis]), even)
    return result


@implements(np.cumsum)
def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a, axis = along_one_axis(cast(a, dtype), axis)
    return record(sums.cumulative_sum(a.shape, axis), a)


@implements(np.cumprod)
def cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return scan(np.multiply, *along_one_axis(_countable(a, dtype), axis))


def _cumulative(function: Any, accumulate: Any, identity: int) -> None:
    @implements(function)
    def cumulative(
        x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise InputError("For arrays which have more than one dimension axis is required.")
        result, axis = along_one_axis(accumulate(x, axis, dtype), axis)
        if not include_initial:
            return result
        first = np.full(reduced_shape(result.shape, (axis,), True), identity, result.dtype)
        return np.concatenate([first, result], axis)


_cumulative(np.cumulative_sum, cumsum, 0)
_cumulative(np.cumulative_prod, cumprod, 1)
