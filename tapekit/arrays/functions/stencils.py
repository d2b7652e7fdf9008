"""Differences, quadrature, convolution and interpolation."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tapekit.arrays.array import is_taped
from tapekit.arrays.functions.support import (
    conjugated,
    in_doubles,
    part,
    reduced_shape,
    reshaped,
    take_flat,
)
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of, record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ops.convolution import convolving


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = lift(a)
    if n < 0:
        raise InputError(f"order must be non-negative but got {n}")
    if n == 0:
        return a
    axis = normalize_axis_index(axis, a.ndim)
    if prepend is not None or append is not None:
        edge = reduced_shape(a.shape, (axis,), True)
        pieces = [lift(piece) for piece in (prepend, a, append) if piece is not None]
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in pieces], axis)
    difference = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = difference(part(a, axis, 1, None), part(a, axis, None, -1))
    return a


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    pieces = [p for p in (to_begin, diff(np.ravel(lift(ary))), to_end) if p is not None]
    return pieces[0] if len(pieces) == 1 else np.concatenate(list(map(lift, pieces)), None)


def _along(vector: Any, axis: int, ndim: int) -> Any:
    return reshaped(vector, (vector.size,) + (1,) * (ndim - axis - 1))


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = in_doubles(f)
    axes = tuple(range(f.ndim)) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = [lift(spacing) for spacing in varargs or [1.0]]
    if len(spacings) == 1 and not spacings[0].ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("gradient takes one spacing, or one for each axis.")
    if edge_order > 2:
        raise InputError("'edge_order' greater than 2 not supported")
    results = []
    for along, spacing in zip(axes, spacings):
        if f.shape[along] <= edge_order:
            raise InputError("gradient needs at least (edge_order + 1) entries along each axis.")
        if spacing.shape not in ((), (f.shape[along],)):
            raise InputError("A spacing must be a scalar, or have a coordinate for each entry.")
        if spacing.ndim and not is_taped(spacing) and np.ptp(steps := np.diff(spacing)) == 0:
            spacing = lift(steps[0])  # As in NumPy, an entry then has no part in its own slope.
        derivative = _uneven if spacing.ndim else _even
        results.append(np.concatenate(derivative(f, along, 1.0 * spacing, edge_order), along))
    return results[0] if len(results) == 1 else tuple(results)


def _even(f: Any, axis: int, h: Any, order: int) -> list[Any]:
    def at(i: int) -> Any:
        return part(f, axis, i, i + 1 or None)

    inner = (part(f, axis, 2, None) - part(f, axis, None, -2)) / (2.0 * h)
    if order == 1:
        return [(at(1) - at(0)) / h, inner, (at(-1) - at(-2)) / h]
    first = (2.0 * at(1) - 1.5 * at(0) - 0.5 * at(2)) / h
    return [first, inner, (1.5 * at(-1) - 2.0 * at(-2) + 0.5 * at(-3)) / h]


def _uneven(f: Any, axis: int, x: Any, order: int) -> list[Any]:
    """Slopes of the parabolas through three neighbours, from divided differences."""
    h = _along(np.diff(x), axis, f.ndim)
    slopes = np.diff(f, axis=axis) / h
    before, after = part(slopes, axis, None, -1), part(slopes, axis, 1, None)
    bends = (after - before) / (h[:-1] + h[1:])
    first, last = part(slopes, axis, 0, 1), part(slopes, axis, -1, None)
    if order == 2:
        first = first - part(bends, axis, 0, 1) * h[:1]
        last = last + part(bends, axis, -1, None) * h[-1:]
    return [first, before + bends * h[:-1], last]


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = lift(y)
    along = normalize_axis_index(axis, y.ndim)
    if x is not None:
        x = lift(x)
        dx = _along(np.diff(x), along, y.ndim) if x.ndim == 1 else np.diff(x, axis=axis)
    return np.sum(lift(dx) * (part(y, along, 1, None) + part(y, along, None, -1)), axis) / 2.0


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = np.atleast_1d(lift(a)), np.atleast_1d(lift(v))
    if a.ndim > 1 or v.ndim > 1 or not a.size or not v.size:
        raise InputError(f"Expected two vectors with entries, and got {a.shape} and {v.shape}.")
    if mode not in ("full", "same", "valid"):
        raise InputError(f"mode must be 'full', 'same' or 'valid', and is {mode!r}.")
    return record(convolving((a.size, v.size), mode), a, v)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = lift(a), conjugated(lift(v))
    if v.size <= a.size:
        return convolve(a, np.flip(v), mode)
    # NumPy swaps the two, and so centres the mode "same" on the other side.
    return np.copy(convolve(np.flip(a), v, mode)[::-1])


@implements(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, xp, fp = map(in_doubles, (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise InputError("xp and fp must be vectors of one length, with at least one entry.")
    if period is not None:
        if (period := abs(lift(period))) == 0:
            raise InputError("period must be a non-zero value")
        x, xp, left, right = x % period, xp % period, None, None
        order = np.argsort(xp)
        xp, fp = take_flat(xp, order), take_flat(fp, order)
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    if data_of(xp)[0] > data_of(xp)[-1]:
        raise InputError("np.interp needs rising xp, and misreads others. Pass xp[::-1], fp[::-1].")
    inside = np.clip(x, xp[0], xp[-1])
    upper = np.clip(np.searchsorted(xp, x, "right"), 1, xp.size - 1)
    lower = np.maximum(upper - 1, 0)
    start, low = take_flat(xp, lower), take_flat(fp, lower)
    width = take_flat(xp, upper) - start
    is_jump = width == 0  # Only where the first or the last knot repeats.
    fraction = (inside - start + (is_jump & (x >= start))) / (width + is_jump)
    high = take_flat(fp, upper)
    result = (1 - fraction) * low + fraction * high
    if not (np.isfinite(data_of(fp)).all() and np.isfinite(data_of(xp)).all()):
        # A neighbour without weight must not spoil the result, nor a knot at infinity.
        result = np.where((fraction == 1) | (start == -np.inf), high, result)
        result = np.where((fraction == 0) | (np.isinf(width) & (start > -np.inf)), low, result)
    result = result if left is None else np.where(x < xp[0], left, result)
    return result if right is None else np.where(x > xp[-1], right, result)
