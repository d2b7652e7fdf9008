"""Piecewise polynomials and B-splines whose coefficients, breaks or arguments may be taped."""

from __future__ import annotations

from collections.abc import Callable
from math import factorial, perm
from numbers import Integral
from typing import Any

import numpy as np
import scipy.interpolate as _scipy

from tapekit.arrays import aliases
from tapekit.arrays.array import Array, is_taped, root_of
from tapekit.arrays.functions.support import in_doubles, pick
from tapekit.arrays.lifting import lift
from tapekit.arrays.origins import added_to
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse.entries import recording_of
from tapekit.errors import InputError, TooLargeError, UnsupportedError

_MOST_KNOTS = 4000


def widened(x: Any, ndim: int) -> Any:
    """`x`, with `ndim` more axes at its end."""
    return np.reshape(x, x.shape + (1,) * ndim) if ndim else x


def placed(result: Any, ndim: int, axis: int) -> Any:
    """`result`, with its first `ndim` axes, those of the points, moved to where the data had
    `axis`."""
    if isinstance(result, Array) and not result.shape:
        return aliases.as_kind(result, True)  # SciPy gives no scalar, but an array without axes.
    return np.moveaxis(result, range(ndim), range(axis, axis + ndim)) if axis and ndim else result


def interval(breaks: Any, x: Any, side: Any = "right") -> Any:
    return np.clip(np.searchsorted(breaks, x, side) - 1, 0, len(breaks) - 2)


class Interpolant:
    """Stands for an object of the class `_original`. Its attributes mean what SciPy's do."""

    _original: type

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._original, name):
            raise AttributeError(f"{self._original.__name__!r} object has no attribute {name!r}")
        raise UnsupportedError(
            f"{self._original.__name__}.{name} cannot be recorded with taped data. Call the "
            f"interpolant, and find where it takes a value with tapekit.scipy.optimize.brentq."
        )


class Piecewise(Interpolant):
    """As SciPy's `PPoly`: `c[m, i]` multiplies the m-th highest power of `x - self.x[i]`."""

    _original = _scipy.CubicSpline

    def __init__(self, c: Any, x: Any, extrapolate: Any, axis: int) -> None:
        self.c, self.x, self.extrapolate, self.axis = c, x, extrapolate, axis

    @staticmethod
    def of(spline: Any) -> Piecewise:
        """From one of SciPy's own objects."""
        if spline.x[0] > spline.x[-1]:
            raise UnsupportedError("A piecewise polynomial is recorded with rising breaks.")
        return Piecewise(spline.c, spline.x, spline.extrapolate, spline.axis)

    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        x, first, last, extra = in_doubles(x), self.x[0], self.x[-1], self.c.ndim - 2
        if extrapolate == "periodic":
            x = first + (x - first) % (last - first)
        piece = interval(self.x, x)
        offset = widened(x - pick(self.x, piece), extra)
        highest, *lower = (self.derivative(nu) if nu else self).c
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
        if nu < 0:
            return self.derivative(-nu)
        if nu == 0:
            return Piecewise(np.copy(self.c), self.x, self.extrapolate, self.axis)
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


class Spline(Interpolant):
    """As SciPy's `BSpline`: `c[i]` multiplies the i-th B-spline of degree `k` on the knots `t`."""

    _original = _scipy.BSpline
    _converted: Any = None

    def __init__(self, t: Any, c: Any, k: int, extrapolate: Any = True, axis: int = 0) -> None:
        self.t, self.c, self.k, self.extrapolate, self.axis = t, c, k, extrapolate, axis

    tck = property(lambda self: (self.t, self.c, self.k))

    @staticmethod
    def of(spline: Any) -> Spline:
        """From one of SciPy's own objects."""
        return Spline(spline.t, spline.c, spline.k, spline.extrapolate, spline.axis)

    def _pieces(self) -> Piecewise:
        """Made once for each recording, and again after a write into `c`."""
        state = isinstance(self.c, Array) and (root_of(self.c)._version, recording_of(self.c))
        if (
            self._converted is None
            or self._converted[0] is not self.c
            or self._converted[1] != state
        ):
            self._converted = self.c, state, _polynomials(self.t, self.c, self.k)
        c, breaks = self._converted[2]
        return Piecewise(c, breaks, self.extrapolate, self.axis)

    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
        return self._pieces()(x, nu, extrapolate)

    def _spans(self, t: Any, k: int) -> Any:
        """The width of each B-spline of degree `k` on the knots `t`, over its degree plus one."""
        return widened((t[k + 1 :] - t[: -k - 1]) / (k + 1), self.c.ndim - 1)

    def derivative(self, nu: int = 1) -> Spline:
        if nu < 0:
            return self.antiderivative(-nu)
        t, k, c = self.t, self.k, self.c[: len(self.t) - self.k - 1]
        for _ in range(nu):
            t, k = t[1:-1], k - 1
            if k < 0 or not (spans := self._spans(t, k)).all():
                raise InputError(f"This spline has no derivative of order {nu}.")
            c = np.diff(c, axis=0) / spans
        padding = np.zeros((k + 1, *c.shape[1:]))
        return Spline(t, np.concatenate([c, padding]), k, self.extrapolate, self.axis)

    def antiderivative(self, nu: int = 1) -> Spline:
        if nu <= 0:
            return self.derivative(-nu)
        t, k = self.t, self.k
        sums = np.cumsum(self.c[: len(t) - k - 1] * self._spans(t, k), 0)
        c = np.concatenate([np.zeros((1, *sums.shape[1:])), sums, *[sums[-1:]] * (k + 2)])
        extrapolate = self.extrapolate != "periodic" and self.extrapolate
        area = Spline(np.pad(t, 1, "edge"), c, k + 1, extrapolate, self.axis)
        return area.antiderivative(nu - 1) if nu > 1 else area

    def integrate(self, a: Any, b: Any, extrapolate: Any = None) -> Any:
        pieces = self._pieces()
        if self.extrapolate if extrapolate is None else extrapolate:
            return pieces.integrate(a, b, extrapolate)
        a, b = (np.clip(end, pieces.x[0], pieces.x[-1]) for end in (a, b))
        return pieces.integrate(a, b, True)


def _polynomials(t: Any, c: Any, k: int) -> tuple[Any, Any]:
    """The coefficients and the breaks of a B-spline's pieces."""
    count = len(t) - k - 1
    breaks = np.unique(t[k : count + 1])
    if k == 0 and t[count - 1] == t[count]:  # Its last value holds from the last knot on.
        breaks = np.append(breaks, np.nextafter(breaks[-1], np.inf))
    # A piece has k + 1 B-splines in a row, so those that are k + 1 apart can share a column.
    columns = np.arange(k + 1)
    basis = _scipy.BSpline.construct_fast(
        t, 1.0 * (np.arange(count)[:, None] % (k + 1) == columns), k
    )
    weights = np.array([basis(breaks[:-1], m) / factorial(m) for m in range(k, -1, -1)])
    last = np.minimum(np.searchsorted(t, breaks[:-1], "right"), count)[:, None] - 1
    return np.einsum("mij,ij...->mi...", weights, c[last - (last - columns) % (k + 1)]), breaks


def plain_knots(knots: Any) -> Any:
    if is_taped(knots := lift(knots)):
        raise UnsupportedError(
            "A spline cannot be recorded with taped knots. Interpolate linearly, or map the knots "
            "to fixed ones."
        )
    return np.array(data_of(knots))


def _through(build: Callable[..., Any], x: Any, y: Any, axis: int, ends: Any) -> tuple[Any, Any]:
    """An interpolating spline, as a plain basis and the taped values that multiply its columns.

    `build(x, y, ends)` is SciPy's constructor. It is linear in `y` and in the values at the ends,
    so the basis is its spline through the unit vectors.
    """
    x, y = plain_knots(x), np.moveaxis(added_to(in_doubles(y), [x]), axis, 0)
    if x.size > _MOST_KNOTS:
        raise TooLargeError(
            f"A spline through taped values may have {_MOST_KNOTS} knots. Interpolate linearly."
        )
    rows = [y]

    def checked(value: Any) -> Any:
        rows.append(np.broadcast_to(lift(value), y.shape[1:])[None])
        return np.asarray(data_of(lift(value)))

    build(x, data_of(y), _with_values(ends, checked))  # SciPy checks the arguments.
    units = np.eye(len(x) + len(rows) - 1)
    if isinstance(ends, str) and ends == "periodic":  # Its first value is also its last.
        units[-1, 0] = 1
        return build(x, units[:, :-1], ends), y[:-1]
    further = iter(units[len(x) :])
    basis = build(x, units[: len(x)], _with_values(ends, lambda value: next(further)))
    return basis, np.concatenate(rows) if len(rows) > 1 else y


def _with_values(ends: Any, change: Callable[[Any], Any]) -> Any:
    """`bc_type`, with `change(value)` in each pair of an order and a value."""
    if ends is None or isinstance(ends, str):
        return ends
    if isinstance(ends[0], Integral | float):
        return ends[0], change(ends[1])
    return [_with_values(end, change) for end in ends]


def cubic_spline(
    x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None
) -> Piecewise:
    def build(x: Any, y: Any, ends: Any) -> Any:
        return _scipy.CubicSpline(x, y, 0, ends, extrapolate)

    basis, data = _through(build, x, y, axis, bc_type)
    return Piecewise(np.tensordot(basis.c, data, 1), basis.x, basis.extrapolate, axis % data.ndim)


def b_spline(t: Any, c: Any, k: int, extrapolate: Any = True, axis: int = 0) -> Spline:
    c = in_doubles(c)
    own = _scipy.BSpline(plain_knots(t), data_of(c), k, extrapolate, axis)
    return Spline(own.t, np.moveaxis(added_to(c, [t]), axis, 0), own.k, own.extrapolate, own.axis)


# fmt: off
def interpolating_spline(x: Any, y: Any, k: int = 3, t: Any = None, bc_type: Any = None,
                         axis: int = 0, check_finite: bool = True) -> Spline:
    # fmt: on
    def build(x: Any, y: Any, ends: Any) -> Any:
        knots = None if t is None else plain_knots(t)
        return _scipy.make_interp_spline(x, y, k, knots, ends, 0, check_finite)

    basis, data = _through(build, x, y, axis, bc_type)
    c = added_to(np.tensordot(basis.c, data, 1), [t])
    return Spline(basis.t, c, basis.k, basis.extrapolate, axis % data.ndim)
