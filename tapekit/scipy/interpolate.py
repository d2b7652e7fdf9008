"""`scipy.interpolate`, for taped data and taped points. Plain data give SciPy's own objects."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import scipy.interpolate as _scipy

from tapekit.arrays.array import Array
from tapekit.arrays.buffers import as_buffer
from tapekit.arrays.lifting import holds_overloaded, lift
from tapekit.arrays.origins import added_to, inherit
from tapekit.errors import InputError, UnsupportedError
from tapekit.scipy._mirror import Mirror
from tapekit.scipy._plain import call_scipy, has_taped, is_recorded
from tapekit.scipy._splines import (
    Interpolant,
    Piecewise,
    Spline,
    b_spline,
    cubic_spline,
    interpolating_spline,
)
from tapekit.scipy._surfaces import Surface, surface_through
from tapekit.scipy._tables import Curve, Grid, check_bounds

Mirror(_scipy, globals())


class _StandIn(type):
    """SciPy's own objects count as instances, and so do the taped ones that stand for them."""

    def __instancecheck__(cls, value: Any) -> bool:
        if (original := vars(cls).get("_stands_for")) is None:  # A user's subclass.
            return super().__instancecheck__(value)
        kind = value._original if isinstance(value, Interpolant) else type(value)
        return issubclass(kind, original)


def _stand_in(original: Any, of_plain: Callable[[Any], Any], of_taped: Any = None) -> Any:
    """A subclass of SciPy's class `original`, which takes taped points and taped data.

    `of_plain(object)` converts one of its objects, to be called at taped points. `of_taped` is the
    constructor for taped data, if those can be recorded.
    """

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if of_taped is not None and has_taped((*args, *kwargs.values())):
            if "_stands_for" not in vars(cls):
                raise UnsupportedError(
                    f"A subclass of {original.__name__} cannot be recorded with taped data. Hold "
                    f"a {original.__name__} in an attribute instead."
                )
            return of_taped(*args, **kwargs)
        return object.__new__(cls)

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_recorded(*args, *kwargs.values()):
            raise UnsupportedError(
                f"scipy.interpolate.{original.__name__} cannot be recorded with taped data. "
                f"CubicSpline, BSpline, make_interp_spline and interp1d can."
            )
        call_scipy(original.__init__, (self, *args), kwargs)
        _note_data(self, [*args, *kwargs.values()])

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_recorded(*args, *kwargs.values()):
            return added_to(of_plain(self)(*args, **kwargs), self._made_of)
        result = call_scipy(original.__call__, (self, *args), kwargs)
        result = as_buffer(result) if result.ndim and holds_overloaded(args) else result
        return added_to(result, self._made_of)

    def integral(name: str) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_recorded(*args, *kwargs.values()):
                result = getattr(of_plain(self), name)(*args, **kwargs)
            else:
                result = call_scipy(getattr(original, name), (self, *args), kwargs)
            return added_to(result, self._made_of)

        return method

    def derived(name: str) -> Any:
        @wraps(own := getattr(original, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return _note_data(own(self, *args, **kwargs), self._made_of)

        return method

    names = {"__new__": new, "__init__": initialise, "__call__": call, "_stands_for": original}
    names |= {name: integral(name) for name in ("integrate", "integral") if hasattr(original, name)}
    names |= {n: derived(n) for n in ("derivative", "antiderivative") if hasattr(original, n)}
    names |= {"_made_of": (), "__doc__": original.__doc__}
    return _StandIn(original.__name__, (original,), names)


def _note_data(interpolant: Any, data: Any) -> Any:
    """SciPy's object holds plain data. A zero keeps their origins, for its results."""
    if isinstance(zero := inherit(0.0, data), Array):
        interpolant._made_of = (zero,)
    return interpolant


interp1d = _stand_in(_scipy.interp1d, Curve.of, Curve)
RegularGridInterpolator = _stand_in(_scipy.RegularGridInterpolator, Grid.of, Grid)
CubicSpline = _stand_in(_scipy.CubicSpline, Piecewise.of, cubic_spline)
Akima1DInterpolator = _stand_in(_scipy.Akima1DInterpolator, Piecewise.of)
BSpline = _stand_in(_scipy.BSpline, Spline.of, b_spline)
CubicHermiteSpline = _stand_in(_scipy.CubicHermiteSpline, Piecewise.of)
PchipInterpolator = _stand_in(_scipy.PchipInterpolator, Piecewise.of)
RectBivariateSpline = _stand_in(_scipy.RectBivariateSpline, Surface.of, surface_through)
PPoly = _stand_in(_scipy.PPoly, Piecewise.of)


@wraps(_scipy.make_interp_spline)
def make_interp_spline(*args: Any, **kwargs: Any) -> Any:
    if has_taped((*args, *kwargs.values())):
        return interpolating_spline(*args, **kwargs)
    own = call_scipy(_scipy.make_interp_spline, args, kwargs)
    spline = BSpline.construct_fast(own.t, own.c, own.k, own.extrapolate, own.axis)
    return _note_data(spline, [*args, *kwargs.values()])


@wraps(_scipy.splev)
def splev(x: Any, tck: Any, der: int = 0, ext: int = 0) -> Any:
    if not (is_recorded(x, tck) or isinstance(tck, Spline)):
        return call_scipy(_scipy.splev, (x, tck, der, ext), {})
    is_object = isinstance(tck, BSpline)
    t, c, k = tck.tck if is_object else tck
    if lift(c).ndim != 1:
        raise UnsupportedError("splev is recorded for one curve at a time. Pass (t, c[i], k).")
    if ext not in range(1 if is_object else 4) or not (is_object or 0 <= der <= k):
        raise InputError("splev takes der from 0 to k, and ext from 0 to 3, or 0 with a BSpline.")
    x, spline = lift(x), b_spline(t, c, k)
    first, last = spline.t[k], spline.t[-k - 1]
    if ext == 2:
        check_bounds((x < first) | (x > last))
    result = spline(np.clip(x, first, last) if ext == 3 and not der else x, der)
    return np.where((x < first) | (x > last), 0.0, result) if ext == 1 else result


@wraps(_scipy.interpn)
def interpn(points: Any, values: Any, xi: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_recorded(points, values, xi, *args, *kwargs.values()):
        return call_scipy(_scipy.interpn, (points, values, xi, *args), kwargs)
    result = Grid(points, values, *args, **kwargs)(xi)
    # SciPy gives one point that comes as a tuple of numbers an axis here.
    return result[None] if isinstance(xi, tuple) and not any(map(np.ndim, xi)) else result
