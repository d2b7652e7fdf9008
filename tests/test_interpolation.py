"""Interpolants and root finders give SciPy's values, and the derivatives of those."""

import numpy as np
import pytest
import scipy.interpolate
import scipy.optimize

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import BranchError, UnsupportedError
from tapekit.scipy import interpolate, optimize

KNOTS = np.array([0.0, 0.7, 1.5, 2.1, 3.0])
TABLE = np.cos(np.arange(10.0)).reshape(2, 5)
POINTS = np.array([[-0.4, 0.3, 1.2], [1.7, 2.8, 3.5]])
START = np.array([1.0, 0.9])


def agrees(model, ours=interpolate, own=scipy.interpolate):
    with tk.push_tape():
        p = tk.array(START)
        f = tk.ReducedFunctional(model(ours, p), tk.Control(p))
    point = START + 0.013
    expected = model(own, point)
    assert np.shape(f(point)) == np.shape(expected)
    assert f(point) == pytest.approx(expected, nan_ok=True, rel=1e-8)
    slope = np.asarray((model(own, point + 1e-6 * START) - model(own, point - 1e-6 * START)) / 2e-6)
    known = np.isfinite(slope)
    assert np.asarray(f.tlm(START))[known] == pytest.approx(slope[known], abs=1e-6)


def each_way(model):
    """With taped data, taped points, and both."""
    agrees(lambda lib, p: model(lib, p[0] * TABLE, POINTS))
    agrees(lambda lib, p: model(lib, TABLE, p[0] * POINTS))
    agrees(lambda lib, p: model(lib, TABLE + p[1], p[0] * POINTS))


@pytest.mark.parametrize("kind", ["linear", "nearest", "previous", "next", "zero", "cubic", 2])
@pytest.mark.parametrize("fill", ["extrapolate", (0.5, [1.0, 2.0])])
def test_interp1d(kind, fill):
    options = {"bounds_error": False, "fill_value": fill}
    each_way(lambda lib, y, x: lib.interp1d(KNOTS[::-1], y, kind, **options)(x))


def test_lines_between_taped_knots():
    agrees(lambda lib, p: lib.interp1d(p[0] * KNOTS, TABLE[0])(p[1]))


@pytest.mark.parametrize("ends", ["not-a-knot", "natural", "periodic"])
def test_splines(ends):
    def closed(y):
        return y[:, [0, 1, 2, 3, 0]]

    each_way(lambda lib, y, x: lib.CubicSpline(KNOTS, closed(y), 1, ends)(x))
    each_way(lambda lib, y, x: lib.CubicSpline(KNOTS, closed(y).T, 0, ends).derivative()(x, 1))
    each_way(lambda lib, y, x: lib.make_interp_spline(KNOTS, closed(y), 3, None, ends, 1)(x))
    agrees(lambda lib, p: lib.CubicSpline(KNOTS, p[0] * closed(TABLE), 1, ends).integrate(-1, 4))


@pytest.mark.parametrize(("der", "ext"), [(0, 0), (0, 1), (0, 3), (1, 0), (1, 1), (1, 3)])
def test_splev(der, ext):
    agrees(lambda lib, p: lib.splev(p[0] * POINTS, lib.splrep(KNOTS, TABLE[0]), der, ext))


def test_ends_of_splines():
    each_way(lambda lib, y, x: lib.CubicSpline(KNOTS, y[0], bc_type=((1, 0), "natural"))(x))
    agrees(lambda lib, p: lib.PchipInterpolator(KNOTS, TABLE[0], extrapolate=False)(p[0] * POINTS))


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("fill", [None, 2.0])
def test_grids(method, fill):
    grid = [3.0, 0.0], KNOTS
    each_way(lambda lib, y, x: lib.RegularGridInterpolator(grid, y, method, False, fill)(x.T))
    each_way(lambda lib, y, x: lib.interpn(grid, y, (x[0, :, None], x[1]), method, False, fill))
    each_way(lambda lib, y, x: lib.interpn(grid, y, (x[0, 1], x[1, 1]), method))
    each_way(lambda lib, y, x: lib.RegularGridInterpolator(grid, y)((x[0, 1], x[1, 1])))
    each_way(lambda lib, y, x: lib.RegularGridInterpolator([KNOTS], y.T)(x[1, :2]))


def test_a_replay_that_leaves_the_table_raises():
    table = interpolate.interp1d(tnp.array(KNOTS), tnp.array(TABLE[0]))
    assert isinstance(table, scipy.interpolate.interp1d)
    with tk.push_tape():
        x = tk.array(1.0)
        f = tk.ReducedFunctional(table(x), tk.Control(x))
    with pytest.raises(BranchError):
        f(4.0)


@pytest.mark.parametrize(
    "build",
    [
        lambda y: interpolate.PchipInterpolator(KNOTS, y),
        lambda y: interpolate.CubicSpline(y, KNOTS),
        lambda y: interpolate.CubicSpline(KNOTS, y).roots(),
        lambda y: interpolate.RegularGridInterpolator([KNOTS], y, "cubic")([1.0]),
    ],
)
def test_what_cannot_be_recorded_is_refused(build):
    with tk.push_tape(), pytest.raises(UnsupportedError):
        build(tk.array(KNOTS))


@pytest.mark.parametrize(
    "model",
    [
        lambda lib, p: lib.brentq(lambda x: x * np.tan(x) - p[0], 0, 1.5),
        lambda lib, p: lib.newton(lambda x, c: x**3 - c, 1.0, args=(p[1],)),
        lambda lib, p: lib.fsolve(lambda x: [x[0] ** 3 + x[1] - p[1], x[1] - x[0] * p[0]], p),
        lambda lib, p: lib.root(lambda x, c: np.exp(x) - 2 * c, [0, 0], p, tol=1e-12).x,
        lambda lib, p: lib.root(lambda x: (x**3 - p, np.diag(3 * x**2)), [1, 1], jac=True).x,
        lambda lib, p: p * lib.brentq(lambda x: float(x) ** 2 - 2, 0, 2),
    ],
)
def test_roots(model):
    agrees(model, optimize, scipy.optimize)


def test_a_replay_whose_root_leaves_the_bracket_raises():
    with tk.push_tape():
        p = tk.array(1.0)
        f = tk.ReducedFunctional(optimize.brentq(lambda x: x**3 - p, 0, 2), tk.Control(p))
    with pytest.raises(BranchError):
        f(27.0)
