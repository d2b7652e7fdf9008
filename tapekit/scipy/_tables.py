"""Looks values up in a table, where the table, its knots and the points may be taped."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.interpolate as _scipy

from tapekit.arrays.functions.support import pick
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.scipy._splines import b_spline, interval, placed, widened

_DEGREES = {"zero": 0, "slinear": 1, "quadratic": 2, "cubic": 3}


def check_bounds(outside: Any) -> None:
    """Call it before the result is recorded: a replay checks no guard after its last output."""
    if np.any(outside):
        raise InputError("A point to interpolate at is outside the range of the data.")


class Curve:
    """`interp1d`."""

    # fmt: off
    def __init__(self, x: Any, y: Any, kind: Any = "linear", axis: int = -1, copy: bool = True,
                 bounds_error: Any = None, fill_value: Any = np.nan,
                 assume_sorted: bool = False) -> None:
        # fmt: on
        x, y = 1.0 * lift(x), 1.0 * lift(y)
        _scipy.interp1d(data_of(x), data_of(y), kind, axis)  # SciPy checks the arguments.
        self.kind, self.axis, y = kind, axis % y.ndim, np.moveaxis(y, axis, 0)
        if not assume_sorted:
            order = np.argsort(x, kind="stable")
            x, y = pick(x, order), pick(y, order)
        self.x, self._values, self.fill_value = x, y, fill_value
        self.extrapolates = isinstance(fill_value, str)
        if self.extrapolates and (bounds_error or fill_value != "extrapolate"):
            raise InputError("Cannot extrapolate and raise at the same time.")
        self.bounds_error = not self.extrapolates if bounds_error is None else bounds_error
        degree = _DEGREES.get(kind, kind)
        self._spline = None if isinstance(degree, str) else b_spline(x, y, degree)

    @staticmethod
    def of(own: Any) -> Curve:
        kind = own._spline.k if own._kind == "spline" else own._kind
        return Curve(own.x, own.y, kind, own.axis, True, own.bounds_error, own.fill_value, True)

    def __call__(self, x: Any) -> Any:
        x, extra = 1.0 * lift(x), self._values.ndim - 1
        if self.bounds_error:
            check_bounds((x < self.x[0]) | (x > self.x[-1]))
        result = self._inside(x)
        if not (self.bounds_error or self.extrapolates):
            fill = self.fill_value
            below, above = fill if isinstance(fill, tuple) and len(fill) == 2 else (fill, fill)
            result = np.where(widened(x < self.x[0], extra), lift(below), result)
            result = np.where(widened(x > self.x[-1], extra), lift(above), result)
        elif self.extrapolates and self.kind in ("previous", "next"):
            unknown = x < self.x[0] if self.kind == "previous" else x > self.x[-1]
            result = np.where(widened(unknown, extra), np.nan, result)
        return placed(result, x.ndim, self.axis)

    def _inside(self, x: Any) -> Any:
        knots, values = self.x, self._values
        if self._spline is not None:
            return self._spline(x)
        if self.kind == "linear":
            piece = interval(knots, x, "left")
            start, low = pick(knots, piece), pick(values, piece)
            fraction = widened((x - start) / (pick(knots, piece + 1) - start), values.ndim - 1)
            return low + fraction * (pick(values, piece + 1) - low)
        if self.kind == "previous":
            index = np.searchsorted(knots, x, "right") - 1
        elif self.kind == "next":
            index = np.searchsorted(knots, x)
        else:
            side: Any = "left" if self.kind == "nearest" else "right"
            index = np.searchsorted(knots[1:] / 2 + knots[:-1] / 2, x, side)
        return pick(values, np.clip(index, 0, len(knots) - 1))


class Grid:
    """`RegularGridInterpolator`."""

    # fmt: off
    def __init__(self, points: Any, values: Any, method: str = "linear",
                 bounds_error: bool = True, fill_value: Any = np.nan) -> None:
        # fmt: on
        self.grid, self.values = [1.0 * lift(axis) for axis in points], 1.0 * lift(values)
        _scipy.RegularGridInterpolator(list(map(data_of, self.grid)), data_of(self.values))
        for axis, knots in enumerate(self.grid):
            if knots[0] > knots[-1]:
                self.grid[axis], self.values = knots[::-1], np.flip(self.values, axis)
        self.method, self.bounds_error, self.fill_value = method, bounds_error, fill_value

    @staticmethod
    def of(own: Any) -> Grid:
        return Grid(own.grid, own.values, own.method, own.bounds_error, own.fill_value)

    def __call__(self, xi: Any, method: str | None = None) -> Any:
        method, extra = method or self.method, self.values.ndim - len(self.grid)
        if method not in ("linear", "slinear", "nearest"):
            raise UnsupportedError(
                f"Interpolation on a grid is recorded as 'linear' or 'nearest', not {method!r}. "
                f"tapekit.scipy.ndimage.map_coordinates has splines."
            )
        if isinstance(xi, tuple) and len(xi) > 1:
            points = np.stack(np.broadcast_arrays(*map(lift, xi)), -1)
        else:
            points = lift(xi[0] if isinstance(xi, tuple) else xi)
            points = np.reshape(points, (-1, len(self.grid))) if points.ndim < 2 else points
        if points.shape[-1] != len(self.grid):
            raise InputError(f"Each point must have {len(self.grid)} coordinates.")
        stencils, outside = [], np.False_
        for knots, x in zip(self.grid, np.moveaxis(points, -1, 0)):
            outside = outside | (x < knots[0]) | (x > knots[-1])
            stencils.append(_stencil(knots, x, method == "nearest", extra))
        if self.bounds_error:
            check_bounds(outside)
        result = self._blended(stencils, ())
        if not self.bounds_error and self.fill_value is not None:
            result = np.where(widened(outside, extra), lift(self.fill_value), result)
        return result

    def _blended(self, stencils: list[Any], index: tuple[Any, ...]) -> Any:
        if not stencils:
            return pick(self.values, *index)
        first, *rest = (w * self._blended(stencils[1:], (*index, i)) for i, w in stencils[0])
        return sum(rest, first)


def _stencil(knots: Any, x: Any, nearest: bool, extra: int) -> list[tuple[Any, Any]]:
    if len(knots) == 1:
        return [(np.zeros(x.shape, int), 1.0)]
    piece = interval(knots, x)
    start = pick(knots, piece)
    fraction = (x - start) / (pick(knots, piece + 1) - start)
    if nearest:
        return [(piece + (fraction > 0.5), 1.0)]
    return [(piece, widened(1 - fraction, extra)), (piece + 1, widened(fraction, extra))]
