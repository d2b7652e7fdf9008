"""Piecewise polynomials whose coefficients, breaks or arguments may be taped."""

from __future__ import annotations

from collections.abc import Callable
from math import factorial, perm
from typing import Any

import numpy as np

from tapekit.arrays.array import is_taped
from tapekit.arrays.functions.support import pick
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.errors import TooLargeError, UnsupportedError

_MOST_KNOTS = 4000


def rows(table: Any, index: Any) -> Any:
    """`table[index]`, also where only the index is taped."""
    return pick(table, index)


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
        offset = widened(x - rows(self.x, piece), extra)
        highest, *lower = self.derivative(nu).c
        result = rows(highest, piece)
        for coefficients in lower:
            result = result * offset + rows(coefficients, piece)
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


def through(build: Callable[[Any, Any], Any], x: Any, y: Any, axis: int, closed: bool) -> Piecewise:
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
