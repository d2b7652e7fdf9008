"""Stand-ins keep their originals' rules for odd input, and the meanings of their attributes."""

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose

import tapekit as tk
import tapekit.scipy
from tapekit.errors import InputError, SolveError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

START = np.array([1.0, 2.0, 3.5, 4.0, 7.0, 2.5])
POINT = START + 0.01 * np.cos(np.arange(6))
NAMES = {
    "np": np,
    "K": np.array([0.0, 0.7, 1.5, 2.1, 3.0, 4.0]),
    "STEPS": np.array([0.0, 0, 1, 2, 2, 3]),
    "AT": np.array([-0.5, 0, 0.3, 1, 2, 2.8, 4, 4.5]),
    "GAP": np.array([1, np.nan, 1, 1, np.inf, 1]),
    "T": np.array([-2.0, -1, 0, 1, 1.5, 3, 4, 5, 6]),
}


def run(text, library, x):
    *statements, result = text.split("; ")
    names = {**NAMES, "x": x, "sp": library}
    names |= {name: getattr(library, name) for name in ("integrate", "interpolate", "ndimage")}
    exec("\n".join(statements), names)
    return eval(result, names)


def functional(text):
    with tk.push_tape():
        control = tk.Control(x := tk.array(START))
        return tk.ReducedFunctional(run(text, tapekit.scipy, x.copy()) + 0 * x[0], control)


def assert_as_plain(text):
    f, expected = functional(text), run(text, scipy, POINT.copy())
    assert np.shape(f(POINT)) == np.shape(expected)
    assert_allclose(f(POINT), expected, rtol=1e-9, atol=1e-12)
    ahead, behind = (run(text, scipy, POINT + step * np.sin(START)) for step in (1e-6, -1e-6))
    slope = np.asarray((ahead - behind) / 2e-6)
    is_known = np.isfinite(slope)
    assert is_known.any()
    assert_allclose(np.asarray(f.tlm(np.sin(START)))[is_known], slope[is_known], 1e-6, 1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "integrate.simpson(x, STEPS)",
        "integrate.simpson(x[1:], STEPS[1:])",
        "integrate.simpson(x[:4], [0, 1, 2, 2])",
        "integrate.simpson(x, x[0] * STEPS)",
        "integrate.simpson(x, dx=0.0)",
        "integrate.simpson(x.reshape(2, 3), dx=np.array([1.0, 2.0]))",
        "integrate.cumulative_trapezoid(x.reshape(3, 2), dx=np.array([1.0, 2.0]), axis=0)",
        "integrate.trapezoid(x.reshape(1, 2, 3), K.reshape(2, 3) ** 2, axis=1)",
        "np.piecewise(x[:2], [True, False], [2.0, np.sin])",
        "np.piecewise(x[:2], (x[0] > 0, x[1] < 0), [np.sin, 3.0])",
        "np.piecewise(x, np.stack([x < 3, x > 5]), [np.sin, np.square, 1.0])",
        "np.piecewise(x.reshape(3, 2), [[True, False, True]], [1.0])",
        "np.piecewise(x.reshape(3, 2), [[True, False, True]], [lambda v: v[::-1], 1.0])",
        "np.piecewise(x, [K < 1], [x[4:], np.exp])",
        "np.piecewise(x[0], [x[0] < 0, x[0] >= 0], [np.sin, np.exp])",
        "np.piecewise(x[0], True, [np.sin, 1.0])",
        "np.interp(AT, K, x * GAP)",
        "np.interp(AT, [-np.inf, 1, 2, np.inf], x[[0, 0, 1, 1]])",
        "np.gradient(x * GAP, np.arange(6))",
        "np.cov(x, x[None] ** 2, rowvar=False)",
        "x[0] * (np.abs(np.corrcoef(np.outer(x, x))) <= 1)",
        "np.append(x, sp.special.logsumexp([1, np.inf], b=x[:2]))",
        "sp.linalg.norm(1e-200 * x) * 1e200",
        "sp.linalg.solve(x[0], x)",
        "ndimage.laplace(np.outer(x, x) + np.where(np.outer(K, K) == 16, np.nan, 0))",
        "ndimage.convolve(x * GAP, [1.0, 0, 0, 0, 2], mode='constant')",
    ],
)
def test_functions(text):
    assert_as_plain(text)


@pytest.mark.parametrize(
    "build",
    [
        "interpolate.make_interp_spline(K, x)",
        "interpolate.make_interp_spline(K, x, 1)",
        "interpolate.make_interp_spline(K, x[[0, 1, 2, 3, 4, 0]], bc_type='periodic')",
        "interpolate.make_interp_spline(K, x, bc_type=([(1, x[0])], [(2, 1.0)]))",
        "interpolate.make_interp_spline(K, np.stack([x, x**2]), 2, axis=1)",
        "interpolate.BSpline(T, x, 2, extrapolate=False)",
        "interpolate.CubicSpline(K, x, bc_type=((1, x[1] ** 2), 'natural'))",
        "interpolate.CubicSpline(K, np.stack([x, x**2]), 1, ((1, x[:2]), (2, [1.0, 0])))",
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        "s.c",
        "s(AT + 0.05, 1)",
        "s.derivative().c",
        "s.antiderivative(2).c",
        "s.antiderivative()(AT + 0.05)",
        "s.integrate(-1, x[2])",
        "s(1.2); s.c[1] *= x[0]; s(AT + 0.05)",
    ],
)
def test_splines(build, use):
    assert_as_plain(f"s = {build}; {use}")


@pytest.mark.parametrize(
    "text",
    [
        "interpolate.make_interp_spline(K, K, 0)(x)",
        "interpolate.make_interp_spline(K, x, 0)(AT)",
        "interpolate.make_interp_spline(K, K**2).integrate(x[0], x[4], False)",
        "interpolate.splev(AT, (T, x, 2), 1)",
        "interpolate.splev(x, interpolate.BSpline(T, K, 2, extrapolate=False))",
        "interpolate.splev(AT, interpolate.make_interp_spline(K, x))",
        "interpolate.interp1d(STEPS, x, bounds_error=False)(AT)",
        "interpolate.interp1d(K[::-1], np.stack([x, x**2])).y",
        "f = interpolate.interp1d(K, x); x[1] = 0; f(K)",
        "f = interpolate.interp1d(K, x, 'cubic', -1, True, False); f.fill_value = 2; f(AT)",
        "f = interpolate.RegularGridInterpolator([K], x); x[1] *= x[0]; f([0.5, 1.0])",
        "interpolate.RegularGridInterpolator([K], x, 'nearest', False)([0.5, np.nan])",
        "s = t = interpolate.CubicSpline(K, x)(0.5); t += x[0]; s",
        "x * isinstance(interpolate.CubicSpline(K, x), interpolate.PPoly)",
    ],
)
def test_interpolants(text):
    assert_as_plain(text)


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("np.polyval(x, np.poly1d([1, 2]))", UnsupportedError, "coeffs"),
        ("np.polyadd(x, np.poly1d([1, 2]))", UnsupportedError, "coeffs"),
        ("np.interp(AT, K[::-1], x)", InputError, "rising"),
        ("np.piecewise(np.arange(6), x > 3, [x[0]])", UnsupportedError, "truncate"),
        ("sp.linalg.solve(0 * x[0], x)", SolveError, "ingular"),
        ("interpolate.make_interp_spline(K, x).insert_knot(1.0)", UnsupportedError, "insert_knot"),
        (
            "interpolate.RegularGridInterpolator([K], x, 'slinear')([1], nu=1)",
            UnsupportedError,
            "nu",
        ),
    ],
)
def test_what_would_mean_something_else_is_refused(text, error, words):
    with pytest.raises(error, match=words):
        functional(text)
