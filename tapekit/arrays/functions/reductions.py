"""Reductions, and cumulative sums and products."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tapekit.arrays.functions import ties
from tapekit.arrays.functions.arithmetic import stop_gradient
from tapekit.arrays.functions.support import (
    along_one_axis,
    as_lines,
    axes_of,
    cast,
    mask_of,
    part,
    reduced_shape,
    reshaped,
)
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ops import extremes, sums
from tapekit.ops.discrete import Query
from tapekit.ops.ufuncs import CHOICES

_EQUAL = Query(np.equal)
"""`np.equal` as a query, since `check()` would report a comparison that is at its tie."""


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
    if ufunc in CHOICES:
        return reshaped(_extreme(ufunc, a, axes, initial, where), shape)
    result = reshaped(_in_pairs(ufunc, as_lines(_filled(a, where, neutral), axes)), shape)
    return result if initial is None else ufunc(result, initial)


def _in_pairs(ufunc: np.ufunc, lines: Any) -> Any:
    if lines.shape[-1] == 1:
        return np.copy(lines)
    while (length := lines.shape[-1]) > 1:
        half = length // 2
        paired = ufunc(lines[..., :half], lines[..., half : 2 * half])
        lines = np.concatenate([paired, lines[..., -1:]], -1) if length % 2 else paired
    return lines


def _extreme(ufunc: np.ufunc, a: Any, axes: tuple[int, ...], initial: Any, where: Any) -> Any:
    """The tape keeps only where the extremes are. In a tie, `initial` is one entry more."""
    is_of_spectrum = ufunc in extremes.FIRST and ties.is_of_spectrum(a)
    if initial is not None:
        worst = -np.inf if ufunc in (np.maximum, np.fmax) else np.inf
        lines = as_lines(_filled(a, where, worst if a.dtype.kind == "f" else initial), axes)
        first = np.broadcast_to(cast(initial, a.dtype), (*lines.shape[:-1], 1))
        a, axes = np.concatenate([first, lines], -1), (lines.ndim - 1,)
    if is_of_spectrum:  # See `ties.is_of_spectrum`.
        lines = as_lines(a, axes)
        return np.take_along_axis(lines, extremes.FIRST[ufunc](lines, -1, keepdims=True), -1)
    op = extremes.extreme(ufunc, a.shape, axes)
    return record(op, a, record(op.search, a))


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


def accumulated(ufunc: np.ufunc, a: Any, axis: int) -> Any:
    """`ufunc.accumulate` for an associative function."""
    shares_ties = ufunc in CHOICES and a.dtype.kind == "f"
    return (_running_extreme if shares_ties else _prefix_scan)(ufunc, a, axis)


def _running_extreme(ufunc: np.ufunc, a: Any, axis: int) -> Any:
    """A running maximum or minimum. Its derivative is the mean of those of the tied entries."""
    best = record(Query(ufunc.accumulate, ufunc.__name__, axis=axis), a)
    reaches = record(_EQUAL, a, best) & np.isfinite(a)
    is_summed = np.reshape([False, True, True], (3,) + (1,) * a.ndim)

    def merged(earlier: Any, later: Any) -> Any:
        return later + np.where(record(_EQUAL, earlier[0], later[0]) & is_summed, earlier, 0.0)

    tallies = np.stack([best, np.where(reaches, a, 0.0), reaches])
    _, summed, count = _prefix_scan(merged, tallies, axis + 1)
    mean = summed / np.maximum(stop_gradient(count), 1)
    return best + (mean - stop_gradient(mean))  # The mean itself is rounded.


def _prefix_scan(merge: Callable[[Any, Any], Any], a: Any, axis: int) -> Any:
    """The running `merge` along an axis, in linear work and logarithmic depth."""
    if a.shape[axis] < 2:
        return np.copy(a)
    odd = _prefix_scan(merge, merge(part(a, axis, 0, -1, 2), part(a, axis, 1, None, 2)), axis)
    even = part(a, axis, 2, None, 2)
    result, before = np.copy(a), (slice(None),) * axis
    result[(*before, slice(1, None, 2))] = odd
    result[(*before, slice(2, None, 2))] = merge(part(odd, axis, 0, even.shape[axis]), even)
    return result


@implements(np.cumsum)
def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a, axis = along_one_axis(cast(a, dtype), axis)
    return record(sums.cumulative_sum(a.shape, axis), a)


@implements(np.cumprod)
def cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return accumulated(np.multiply, *along_one_axis(_countable(a, dtype), axis))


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
