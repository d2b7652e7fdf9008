"""`scipy.interpolate`, for taped data and taped points. Plain data give SciPy's own objects."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import scipy.interpolate as _scipy

from tapekit.arrays.array import is_taped
from tapekit.arrays.buffers import as_buffer
from tapekit.arrays.functions.support import pick
from tapekit.arrays.lifting import holds_overloaded, lift
from tapekit.arrays.recording import data_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.scipy._mirror import Mirror
from tapekit.scipy._splines import Piecewise, interval, placed, rows, through, widened
from tapekit.scipy.sparse._plain import call_scipy, has_taped, is_recorded

Mirror(_scipy, globals())

_DEGREES = {"zero": 0, "slinear": 1, "quadratic": 2, "cubic": 3}


def _stand_in(original: Any, of_plain: Callable[[Any], Any], of_taped: Any = None) -> Any:
    """SciPy's class. `of_plain(object)` takes taped points for it, and `of_taped` taped data."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if of_taped is not None and has_taped((*args, *kwargs.values())):
            return of_taped(*args, **kwargs)
        return object.__new__(cls)

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_recorded(*args, *kwargs.values()):
            raise UnsupportedError(
                f"scipy.interpolate.{original.__name__} cannot be recorded with taped data. "
                f"CubicSpline, make_interp_spline and interp1d can."
            )
        call_scipy(original.__init__, (self, *args), kwargs)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_recorded(*args, *kwargs.values()):
            return of_plain(self)(*args, **kwargs)
        result = call_scipy(original.__call__, (self, *args), kwargs)
        return as_buffer(result) if result.ndim and holds_overloaded(args) else result

    methods = {"__new__": new, "__init__": initialise, "__call__": call}
    return type(original.__name__, (original,), {**methods, "__doc__": original.__doc__})


def _check_bounds(outside: Any) -> None:
    """Call it before the result is recorded: a replay checks no guard after its last output."""
    if np.any(outside):
        raise InputError("A point to interpolate at is outside the range of the data.")


class _Curve:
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
            x, y = rows(x, order), rows(y, order)
        self.x, self._values, self.fill_value = x, y, fill_value
        self.extrapolates = isinstance(fill_value, str)
        if self.extrapolates and (bounds_error or fill_value != "extrapolate"):
            raise InputError("Cannot extrapolate and raise at the same time.")
        self.bounds_error = not self.extrapolates if bounds_error is None else bounds_error
        degree = 0 if kind == 0 else _DEGREES.get(kind, kind)
        self._spline = None if isinstance(degree, str) else _b_spline(x, y, degree)

    @staticmethod
    def of(own: Any) -> _Curve:
        kind = own._spline.k if own._kind == "spline" else own._kind
        return _Curve(own.x, own.y, kind, own.axis, True, own.bounds_error, own.fill_value, True)

    def __call__(self, x: Any) -> Any:
        x, extra = 1.0 * lift(x), self._values.ndim - 1
        if self.bounds_error:
            _check_bounds((x < self.x[0]) | (x > self.x[-1]))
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
            start, low = rows(knots, piece), rows(values, piece)
            fraction = widened((x - start) / (rows(knots, piece + 1) - start), values.ndim - 1)
            return low + fraction * (rows(values, piece + 1) - low)
        if self.kind == "previous":
            index = np.searchsorted(knots, x, "right") - 1
        elif self.kind == "next":
            index = np.searchsorted(knots, x)
        else:
            side: Any = "left" if self.kind == "nearest" else "right"
            index = np.searchsorted(knots[1:] / 2 + knots[:-1] / 2, x, side)
        return rows(values, np.clip(index, 0, len(knots) - 1))


class _Grid:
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
    def of(own: Any) -> _Grid:
        return _Grid(own.grid, own.values, own.method, own.bounds_error, own.fill_value)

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
            _check_bounds(outside)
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
    start = rows(knots, piece)
    fraction = (x - start) / (rows(knots, piece + 1) - start)
    if nearest:
        return [(piece + (fraction > 0.5), 1.0)]
    return [(piece, widened(1 - fraction, extra)), (piece + 1, widened(fraction, extra))]


def _is_closed(bc_type: Any) -> bool:
    """Also refuses the ends that would make a spline other than linear in its data."""
    ends = [] if bc_type is None or isinstance(bc_type, str) else bc_type
    for end in ends:
        if end is not None and not isinstance(end, str):
            values = np.reshape(lift(end), (-1, 2))[:, 1]
            if is_taped(values) or np.any(values):
                raise UnsupportedError(
                    "A spline through taped values is recorded with derivatives of zero at its "
                    "ends. Add a plain spline through zeros that has the ends you want."
                )
    return isinstance(bc_type, str) and bc_type == "periodic"


def _for_columns(end: Any, y: Any) -> Any:
    """A condition at one end, for data with the axes of `y`."""
    if end is None or isinstance(end, str):
        return end
    if np.ndim(end[0]):
        return [_for_columns(each, y) for each in end]
    return end[0], np.zeros(y.shape[1:])


def _ends(bc_type: Any, y: Any) -> Any:
    is_named = bc_type is None or isinstance(bc_type, str)
    return bc_type if is_named else tuple(_for_columns(end, y) for end in bc_type)


def _cubic(
    x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None
) -> Piecewise:
    def build(x: Any, y: Any) -> Any:
        return _scipy.CubicSpline(x, y, 0, _ends(bc_type, y), extrapolate)

    return through(build, x, y, axis, _is_closed(bc_type))


# fmt: off
def _b_spline(x: Any, y: Any, k: int = 3, t: Any = None, bc_type: Any = None, axis: int = 0,
              check_finite: bool = True) -> Piecewise:
    # fmt: on
    def build(x: Any, y: Any) -> Any:
        return _scipy.make_interp_spline(x, y, k, t, _ends(bc_type, y))

    spline = through(build, x, y, axis, _is_closed(bc_type))
    if k == 0:  # Its last value holds from the last knot on.
        last = np.moveaxis(lift(y), axis, 0)[None, -1:]
        spline.c = np.concatenate([spline.c, last], 1)
        spline.x = np.append(spline.x, np.nextafter(spline.x[-1], np.inf))
    return spline


interp1d = _stand_in(_scipy.interp1d, _Curve.of, _Curve)
RegularGridInterpolator = _stand_in(_scipy.RegularGridInterpolator, _Grid.of, _Grid)
CubicSpline = _stand_in(_scipy.CubicSpline, Piecewise.of, _cubic)
Akima1DInterpolator = _stand_in(_scipy.Akima1DInterpolator, Piecewise.of)
BSpline = _stand_in(_scipy.BSpline, Piecewise.of)
CubicHermiteSpline = _stand_in(_scipy.CubicHermiteSpline, Piecewise.of)
PchipInterpolator = _stand_in(_scipy.PchipInterpolator, Piecewise.of)
PPoly = _stand_in(_scipy.PPoly, Piecewise.of)


@wraps(_scipy.make_interp_spline)
def make_interp_spline(*args: Any, **kwargs: Any) -> Any:
    if has_taped((*args, *kwargs.values())):
        return _b_spline(*args, **kwargs)
    own = call_scipy(_scipy.make_interp_spline, args, kwargs)
    return BSpline.construct_fast(own.t, own.c, own.k, own.extrapolate, own.axis)


@wraps(_scipy.splev)
def splev(x: Any, tck: Any, der: int = 0, ext: int = 0) -> Any:
    if not is_recorded(x) or is_recorded(tck):
        return _scipy.splev(x, tck, der, ext)
    if not isinstance(tck, _scipy.BSpline) and (np.ndim(tck[1]) != 1 or ext not in range(4)):
        raise UnsupportedError("splev is recorded for a spline of splrep, with ext from 0 to 3.")
    x, spline = lift(x), Piecewise.of(tck if hasattr(tck, "t") else _scipy.BSpline(*tck))
    first, last = spline.x[0], spline.x[-1]
    if ext == 2:
        _check_bounds((x < first) | (x > last))
    result = spline(np.clip(x, first, last) if ext == 3 and not der else x, der)
    return np.where((x < first) | (x > last), 0.0, result) if ext == 1 else result


@wraps(_scipy.interpn)
def interpn(points: Any, values: Any, xi: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_recorded(points, values, xi, *args, *kwargs.values()):
        return call_scipy(_scipy.interpn, (points, values, xi, *args), kwargs)
    result = _Grid(points, values, *args, **kwargs)(xi)
    # SciPy gives one point that comes as a tuple of numbers an axis here.
    return result[None] if isinstance(xi, tuple) and not any(map(np.ndim, xi)) else result
