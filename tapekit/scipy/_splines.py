"""Piecewise polynomials whose coefficients, breaks or arguments may be taped."""

from __future__ import annotations

from collections.abc import Callable
from math import factorial, perm
from typing import Any

import numpy as np
import scipy.interpolate as _scipy

from tapekit.arrays.array import is_taped
from tapekit.arrays.functions.support import pick
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.errors import TooLargeError, UnsupportedError

_MOST_KNOTS = 4000


def widened(x: Any, ndim: int) -> Any:
    """`x`, with `ndim` more axes at its end."""
    return np.reshape(x, x.shape + (1,) * ndim) if ndim else x


def placed(result: Any, ndim: int, axis: int) -> Any:
    """The first `ndim` axes, which are those of the points, go where the data had `axis`."""
    return np.moveaxis(result, range(ndim), range(axis, axis + ndim)) if axis and ndim else result


def interval(breaks: Any, x: Any, side: Any = "right") -> Any:
    return np.clip(np.searchsorted(breaks, x, side) - 1, 0, len(breaks) - 2)


class Piecewise:
    """As SciPy's `PPoly`: `c[m, i]` multiplies the m-th highest power of `x - self.x[i]`."""

    def __init__(self, c: Any, x: Any, extrapolate: Any, axis: int) -> None:
        self.c, self.x, self.extrapolate, self.axis = c, x, extrapolate, axis

    @staticmethod
    def of(spline: Any) -> Piecewise:
        """Of one of SciPy's own: a `PPoly` or a `BSpline`."""
        if not hasattr(spline, "t"):
            if spline.x[0] > spline.x[-1]:
                raise UnsupportedError("A piecewise polynomial is recorded with rising breaks.")
            return Piecewise(spline.c, spline.x, spline.extrapolate, spline.axis)
        degree = spline.k
        breaks = np.unique(spline.t[degree : len(spline.t) - degree])
        c = np.array([spline(breaks[:-1], m) / factorial(m) for m in range(degree, -1, -1)])
        return Piecewise(
            np.moveaxis(c, spline.axis + 1, 1), breaks, spline.extrapolate, spline.axis
        )

    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        x, first, last, extra = 1.0 * lift(x), self.x[0], self.x[-1], self.c.ndim - 2
        if extrapolate == "periodic":
            x = first + (x - first) % (last - first)
        piece = interval(self.x, x)
        offset = widened(x - pick(self.x, piece), extra)
        highest, *lower = self.derivative(nu).c
        result = pick(highest, piece)
        for coefficients in lower:
            result = result * offset + pick(coefficients, piece)
        if not extrapolate:
            result = np.where(widened((x < first) | (x > last), extra), np.nan, result)
        return placed(result, x.ndim, self.axis)

    def derivative(self, nu: int = 1) -> Piecewise:
        if nu <= 0:
            return self.antiderivative(-nu)
        factors = np.array([perm(power, nu) for power in range(len(self.c) - 1, -1, -1)], float)
        c = (self.c * widened(factors, self.c.ndim - 1))[: max(len(self.c) - nu, 1)]
        return Piecewise(c, self.x, self.extrapolate, self.axis)

    def antiderivative(self, nu: int = 1) -> Piecewise:
        if nu <= 0:
            return self.derivative(-nu) if nu else self
        powers = np.arange(len(self.c), 0, -1.0)
        c = self.c / widened(powers, self.c.ndim - 1)
        areas = np.sum(c * widened(np.diff(self.x) ** powers[:, None], c.ndim - 2), 0)
        c = np.concatenate([c, (np.cumsum(areas, 0) - areas)[None]])
        extrapolate = self.extrapolate != "periodic" and self.extrapolate
        return Piecewise(c, self.x, extrapolate, self.axis).antiderivative(nu - 1)

    def integrate(self, a: Any, b: Any, extrapolate: Any = None) -> Any:
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        area = self.antiderivative()
        if extrapolate != "periodic":
            return area(b, 0, extrapolate) - area(a, 0, extrapolate)
        first, last = self.x[0], self.x[-1]
        turns = (b - first) // (last - first) - (a - first) // (last - first)
        return area(b, 0, extrapolate) - area(a, 0, extrapolate) + turns * area(last)


def _through(
    build: Callable[[Any, Any], Any], x: Any, y: Any, axis: int, closed: bool
) -> Piecewise:
    """The spline `build(x, y)`, which is linear in `y`, from those through the unit vectors.

    A `closed` one is periodic, and has its first value also as its last.
    """
    x, y = lift(x), lift(y)
    if is_taped(x):
        raise UnsupportedError(
            "A spline cannot be recorded with taped knots. Interpolate linearly, or map the knots "
            "to fixed ones."
        )
    if x.size > _MOST_KNOTS:
        raise TooLargeError(
            f"A spline through taped values may have {_MOST_KNOTS} knots. Interpolate linearly."
        )
    y, units = np.moveaxis(y, axis, 0), np.eye(x.size)
    build(data_of(x), data_of(y))  # SciPy checks the arguments.
    if closed:
        y, units[-1, 0] = y[:-1], 1
    basis = Piecewise.of(build(data_of(x), units[:, : len(y)]))
    return Piecewise(np.tensordot(basis.c, y, 1), basis.x, basis.extrapolate, axis % y.ndim)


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


def cubic_spline(
    x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None
) -> Piecewise:
    def build(x: Any, y: Any) -> Any:
        return _scipy.CubicSpline(x, y, 0, _ends(bc_type, y), extrapolate)

    return _through(build, x, y, axis, _is_closed(bc_type))


# fmt: off
def b_spline(x: Any, y: Any, k: int = 3, t: Any = None, bc_type: Any = None, axis: int = 0,
              check_finite: bool = True) -> Piecewise:
    # fmt: on
    def build(x: Any, y: Any) -> Any:
        return _scipy.make_interp_spline(x, y, k, t, _ends(bc_type, y))

    spline = _through(build, x, y, axis, _is_closed(bc_type))
    if k == 0:  # Its last value holds from the last knot on.
        last = np.moveaxis(lift(y), axis, 0)[None, -1:]
        spline.c = np.concatenate([spline.c, last], 1)
        spline.x = np.append(spline.x, np.nextafter(spline.x[-1], np.inf))
    return spline
