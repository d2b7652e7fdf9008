"""Controls that vary in time, at first guesses where the solution shows nothing of their shape."""

from types import ModuleType

import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
from ode_checks import functional

from tapekit.scipy.integrate import odeint, solve_ivp
from tapekit.scipy.interpolate import CubicSpline

KNOTS, CENTRES, TIMES = np.linspace(0, 4, 5), np.array([0.7, 3.21]), np.array([0, 1, 2.3, 4])
EDGES = np.unique([*np.linspace(0, 4, 41), *(CENTRES - 0.01), *(CENTRES + 0.01), *CENTRES, 1.01])
METHODS = "RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"


def chain(t, p):
    if t < 1:
        return p[0]
    return 50 * p[1] if t <= 1.01 else p[2]


def chebyshev(t, p):
    """By Clenshaw's rule, whose values on the way are all zero if `p` is."""
    x, b, c = t / 2 - 1, 0.0, 0.0
    for coefficient in p[:0:-1]:
        b, c = coefficient + 2 * x * b - c, b
    return p[0] + x * b - c


SHAPES = {
    "interp": (5, lambda t, p: np.interp(t, KNOTS, p)),
    "spline": (5, lambda t, p: CubicSpline(KNOTS, p)(t)),
    "integer": (4, lambda t, p: p[min(int(t), 3)]),
    "searchsorted": (4, lambda t, p: p[np.searchsorted(KNOTS[1:-1], t)]),
    "chain": (3, chain),
    "window": (2, lambda t, p: np.sum(np.where((t - CENTRES) ** 2 < 1e-4, 50 * p, 0))),
    "periodic": (1, lambda t, p: 10 * p[0] * (t % 1 < 0.1)),
    "hats": (5, lambda t, p: np.maximum(0, 1 - abs(t - KNOTS)) @ p),
    "pulse": (2, lambda t, p: np.exp(-(((t - CENTRES) / 0.003) ** 2)) @ p * 200),
    "lorentzian": (2, lambda t, p: 1 / (1 + ((t - CENTRES) / 0.003) ** 2) @ p * 100),
    "fourier": (3, lambda t, p: np.sin(np.pi * t * np.array([1, 2, 4])) @ p),
    "chebyshev": (11, chebyshev),
}


def integrals(name, weight=lambda t, end: 1.0):
    """Of each entry's shape, up to each output time, by Gauss's rule between all its features."""
    size, shape = SHAPES[name]
    x, w = np.polynomial.legendre.leggauss(14)
    half = np.diff(EDGES)[:, None] / 2
    t, w = (EDGES[:-1, None] + half * (1 + x)).ravel(), (half * w).ravel()
    if name == "spline":
        values = scipy.interpolate.CubicSpline(KNOTS, np.eye(size))(t)
    else:
        values = np.array([[shape(each, unit) for unit in np.eye(size)] for each in t])
    return np.array([w * (t < end) * weight(t, end) @ values for end in TIMES])


def assert_near(found, expected, tolerance):
    assert found == pytest.approx(expected, abs=tolerance * abs(expected).max())


def assert_all_sweeps(f, areas, at, tolerance):
    """For outputs that are `exp(-areas @ p)`."""
    y, v = np.exp(-areas @ at), np.cos(np.arange(len(at)))
    assert_near(f(at), y, tolerance)
    assert_near(f.derivative(np.ones(len(y))), -y @ areas, tolerance)
    assert_near(f.tlm(v), -y * (areas @ v), tolerance)
    assert_near(f.hessian(v), y * (areas @ v) @ areas, tolerance)


def decay(name, method, times=TIMES, **options):
    def model(p):
        def slope(t, y):
            return -SHAPES[name][1](t, p) * y

        return solve_ivp(slope, times[[0, -1]], [1.0], method, times, **options).y[0]

    return model


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_at_zero_and_in_a_replay(name):
    areas, zero = integrals(name), np.zeros(SHAPES[name][0])
    f = functional(decay(name, "RK45"), zero)
    assert_all_sweeps(f, areas, zero, 0.01)
    at = 0.2 + np.sin(np.arange(len(zero))) / 5
    assert_near(f(at), y := np.exp(-areas @ at), 0.01)
    assert_near(f.jacobian(), -y[:, None] * areas, 0.01)


@pytest.mark.parametrize("name", SHAPES)
def test_odeint_on_a_solution_that_is_zero(name):
    def model(p):
        return odeint(lambda y, t: [y[1], SHAPES[name][1](t, p) - y[0]], [0, 0], TIMES)[:, 0]

    expected = integrals(name, lambda t, end: np.sin(end - t)).sum(0)
    f = functional(model, np.zeros(SHAPES[name][0]))
    assert_near(f.derivative(np.ones(4)), expected, 1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_backwards_from_a_flat_guess(method):
    flat, areas = np.full(5, 0.25), integrals("interp")
    f = functional(decay("interp", method, TIMES[::-1], rtol=1e-5), flat)
    assert_all_sweeps(f, areas[::-1] - areas[-1], flat, 3e-4)


@pytest.mark.parametrize("at", [0.25, 1e-13])
def test_coefficients_that_are_nearly_zero_do_not_excuse_an_error(at):
    f = functional(decay("spline", "RK23"), flat := np.full(5, at))
    assert_all_sweeps(f, integrals("spline"), flat, 6e-3)


def test_checkpointing_repeats_steps_on_the_right_side_of_each_jump():
    flat = np.full(3, 0.25)
    f = functional(decay("chain", "RK45", max_step=0.3), flat, memory="60 kB")
    assert_all_sweeps(f, integrals("chain"), flat, 1e-5)


@pytest.mark.parametrize(
    "shape",
    [lambda t, p: p[min(int(t / 0.1), 59)], lambda t, p: p[np.digitize(t, np.arange(1, 60) / 10)]],
)
def test_a_long_table(shape):
    def model(p):
        return solve_ivp(lambda t, y: shape(t, p), (0, 6), [0], t_eval=[3, 6]).y[0]

    expected = 0.1 * np.array([np.arange(60) < 30, np.ones(60)])
    assert_near(functional(model, np.zeros(60)).jacobian(sparse=True).toarray(), expected, 1e-10)


@pytest.mark.parametrize("method", ["Radau", "LSODA"])
def test_a_stiff_system_at_rest_follows_its_control_at_once(method):
    def model(p):
        def slope(t, y):
            return [1e7 * (SHAPES["searchsorted"][1](t, p) - y[0]), y[0]]

        return np.sum(solve_ivp(slope, (0, 4), [0, 0], method, [2.3]).y)

    f, expected = functional(model, np.zeros(4)), np.array([1, 1, 1.3, 0])
    assert_near(f.derivative(), expected, 1e-3)
    assert f(np.arange(4.0)) == pytest.approx(expected @ np.arange(4), rel=1e-3)


@pytest.mark.parametrize("name", ["interp", "window", "pulse", "lorentzian", "chebyshev"])
def test_a_clock_in_the_state(name):
    def model(p):
        def slope(t, y):
            return [SHAPES[name][1](y[1], p), 1]

        return solve_ivp(slope, (0, 4), [0, 0], "DOP853", [4]).y[0, 0]

    f = functional(model, np.zeros(SHAPES[name][0]))
    assert_near(f.derivative(), integrals(name)[-1], 0.02)


def test_a_flat_table_in_the_state():
    def model(p):
        return solve_ivp(lambda t, y: np.interp(y, KNOTS, p) * y, (0, 1), [1.0]).y[0, -1]

    def hat(t):
        return np.maximum(0, 1 - abs(np.exp(t) - KNOTS))

    expected = np.e * scipy.integrate.quad_vec(hat, 0, 1, points=[np.log(2)])[0]
    assert_near(functional(model, np.ones(5)).derivative(), expected, 3e-3)


def test_the_pieces_follow_a_pulse_that_a_replay_moves():
    def model(p):
        def slope(t, y):
            return p[0] * t * np.exp(-(((t - p[1]) / 0.01) ** 2)) / (0.01 * np.pi**0.5)

        return solve_ivp(slope, (0, 4), [0], t_eval=[4], rtol=1e-5).y[0, 0]

    f = functional(model, [0.0, 1.0])
    assert (f([0.0, 3.0]), *f.derivative()) == pytest.approx((0, 3, 0), abs=1e-3)
    assert (f([0.5, 2.0]), *f.derivative()) == pytest.approx((1, 2, 0.5), abs=1e-3)


def test_a_state_that_leaves_a_kink_as_a_window_opens_makes_no_moving_jump():
    def model(p):
        def slope(t, y):
            return [np.where(t < 1, 0, p), np.where(y[0] > 0, y[0], 0)]

        return solve_ivp(slope, (0, 3), [0, 0]).y[1, -1]

    assert functional(model, 1.0).derivative() == pytest.approx(2, rel=1e-3)


def test_jumps_at_taped_knots():
    def model(knots):
        return odeint(lambda y, t: 1.0 * np.searchsorted(knots, t), [0], [0, 3])[-1, 0]

    assert functional(model, [1.0, 2.0]).derivative() == pytest.approx([-1, -1])


@pytest.mark.parametrize(
    ("shape", "area"),
    [
        (lambda t: np.e ** -(((t - 3) / 0.01) ** 2), 0.01 * np.pi**0.5),
        (lambda t: np.tanh((t - 3) / 1e-4) - np.tanh((t - 3.01) / 1e-4), 0.02),
        (lambda t: np.exp(1e4 * (np.cos(t - 2) - 1)), 0.02 * (2 * np.pi) ** 0.5),
        (lambda t: np.clip(1 - ((t - 3) / 0.01) ** 2, 0, 1), 0.04 / 3),
        (lambda t: np.isclose(t, 3, rtol=0, atol=0.01), 0.02),
        (lambda t: np.sqrt((t - 3) ** 2 + 0.004**2) < 0.005, 0.006),
        (lambda t: np.sin(t) > 0.9999, 4 * np.arccos(0.9999)),
        (lambda t: np.real(np.exp(20j * t)), np.sin(200) / 20),
        (lambda t: 1 + 0 * (np.sin(t) ** 2 + np.cos(t) ** 2 > 1), 10),
    ],
)
def test_other_spellings_of_a_pulse_of_zero_amplitude(shape, area):
    f = functional(lambda a: solve_ivp(lambda t, y: a * shape(t), (0, 10), [0]).y[0, -1], 0.0)
    assert (f.derivative(), f.tlm(1.0)) == pytest.approx((area, area), rel=0.01)


class Patient:
    def __init__(self, dose):
        self.given = {"dose": dose}

    def infusion(self, t):
        return self.given["dose"] if 5 < t < 5.1 else 0

    def __call__(self, t, y):
        return self.infusion(t)


def from_a_module(p):
    settings = ModuleType("settings")
    settings.dose = p
    return lambda t, y: settings.dose if 5 < t < 5.1 else 0


@pytest.mark.parametrize(
    "slope", [Patient, from_a_module, lambda p: lambda t, y: p if 5 < t < 5.1 else 0]
)
def test_a_closed_over_control_in_a_window_that_scipy_steps_over(slope):
    f = functional(lambda p: solve_ivp(slope(p), (0, 10), [0]).y[0, -1] + p**2, 0.0)
    assert (f.derivative(), f(2.0)) == pytest.approx((0.1, 4.2))


@pytest.mark.parametrize("options", [{}, {"dense_output": True}])
def test_a_function_that_reads_only_the_value_of_a_control_stays_with_scipy(options):
    def model(p):
        found = solve_ivp(lambda t, y: p.value * (t < 1), (0, 2), [0], **options).y
        assert np.array_equal(found, scipy.integrate.solve_ivp(lambda t, y: t < 1, (0, 2), [0]).y)
        return p**2

    assert functional(model, 1.0).derivative() == 2
