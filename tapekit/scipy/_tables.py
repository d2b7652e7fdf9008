"""Looks values up in a table, where the table, its knots and the points may be taped."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.interpolate as _scipy

from tapekit.arrays.functions.support import in_doubles, pick
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.scipy._splines import Interpolant, interpolating_spline, interval, placed, widened

_DEGREES = {"zero": 0, "slinear": 1, "quadratic": 2, "cubic": 3}


def check_bounds(outside: Any) -> None:
    """Raise if any point is outside. The test is a guard, so a replay makes it again."""
    if np.any(outside):
        raise InputError("A point to interpolate at is outside the range of the data.")


class Curve(Interpolant):
    """`interp1d`."""

    _original = _scipy.interp1d
    y = property(lambda self: np.moveaxis(self._values, 0, self.axis))
    extrapolates = property(lambda self: isinstance(self.fill_value, str))

    # fmt: off
    def __init__(self, x: Any, y: Any, kind: Any = "linear", axis: int = -1, copy: bool = True,
                 bounds_error: Any = None, fill_value: Any = np.nan,
                 assume_sorted: bool = False) -> None:
        # fmt: on
        x, y = (np.copy(v) if copy and assume_sorted else v for v in (lift(x), in_doubles(y)))
        _scipy.interp1d(data_of(x), data_of(y), kind, axis)  # SciPy checks the arguments.
        self.kind, self.axis, y = kind, axis % y.ndim, np.moveaxis(y, axis, 0)
        if not assume_sorted:
            order = np.argsort(x, kind="stable")
            x, y = pick(x, order), pick(y, order)
        self.x, self._values, self.fill_value = x, y, fill_value
        if self.extrapolates and (bounds_error or fill_value != "extrapolate"):
            raise InputError("Cannot extrapolate and raise at the same time.")
        self.bounds_error = not self.extrapolates if bounds_error is None else bounds_error
        # SciPy leaves these to np.interp, which has rules of its own for repeats and for NaN.
        self._is_numpys = kind == "linear" and y.ndim == 1 and y.dtype == float
        self._is_numpys &= not self.extrapolates
        self._is_irregular = not (np.diff(data_of(x)).all() and np.isfinite(data_of(y)).all())
        degree = _DEGREES.get(kind, kind)
        self._spline = None if isinstance(degree, str) else interpolating_spline(x, y, degree)

    @staticmethod
    def of(own: Any) -> Curve:
        kind = own._spline.k if own._kind == "spline" else own._kind
        return Curve(own.x, own.y, kind, own.axis, True, own.bounds_error, own.fill_value, True)

    def __call__(self, x: Any) -> Any:
        x, extra = in_doubles(x), self._values.ndim - 1
        if self.bounds_error and not self.extrapolates:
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
        knots, values = in_doubles(self.x), self._values
        if self._spline is not None:
            return self._spline(x)
        if self._is_numpys and (self.extrapolates or self._is_irregular):
            return np.interp(x, knots, values)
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


class Grid(Interpolant):
    """`RegularGridInterpolator`. As SciPy's, it follows later writes into its values."""

    _original = _scipy.RegularGridInterpolator
    grid = property(lambda self: tuple(self._grid))
    values = property(lambda self: self._values)

    # fmt: off
    def __init__(self, points: Any, values: Any, method: str = "linear",
                 bounds_error: bool = True, fill_value: Any = np.nan, *, solver: Any = None,
                 solver_args: Any = None) -> None:
        # fmt: on
        self._grid, self._values = list(map(in_doubles, points)), in_doubles(values)
        _scipy.RegularGridInterpolator(list(map(data_of, self.grid)), data_of(self.values))
        for axis, knots in enumerate(self.grid):
            if knots[0] > knots[-1]:
                self._grid[axis], self._values = knots[::-1], np.flip(self.values, axis)
        self.method, self.bounds_error, self.fill_value = method, bounds_error, fill_value

    @staticmethod
    def of(own: Any) -> Grid:
        return Grid(own.grid, own.values, own.method, own.bounds_error, own.fill_value)

    def __call__(self, xi: Any, method: str | None = None, *, nu: Any = None) -> Any:
        method, extra = method or self.method, self.values.ndim - len(self.grid)
        if nu is not None:
            raise UnsupportedError("Interpolation on a grid is recorded without nu=. Leave it out.")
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
        is_unknown = np.any(np.isnan(points), -1)
        if self.bounds_error:
            check_bounds(outside | is_unknown)
        result = self._blended(stencils, ())
        if method == "nearest" and not self.bounds_error:
            result = np.where(widened(is_unknown, extra), np.nan, result)
        if not self.bounds_error and self.fill_value is not None:
            result = np.where(widened(outside, extra), lift(self.fill_value), result)
        return placed(result, 0, 0)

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
