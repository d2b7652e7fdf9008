"""Derivatives of ODE solutions past the Hessian, against closed forms."""

import tracemalloc

import numpy as np
import pytest
from checkpoint_schedules import Revolve
from ode_checks import functional

import tapekit as tk
from tapekit.scipy.integrate import odeint, solve_ivp

OPTIONS = {"rtol": 1e-6, "atol": 1e-9}


def derivative(f, weights, *directions):
    """Along each direction: that of the gradient for these weights, or else of the output."""
    (control,), (output,) = f._path.inputs, f._outputs
    seeds = None if weights is None else {output: np.array(weights, float)[()]}
    with tk.stop_annotating():
        return f._at_point().derivative(
            seeds, [{control: np.array(d, float)[()]} for d in directions]
        )[0]


def both_ways(f, order):
    """For a function of one number: by a cotangent, and by tangents alone."""
    return derivative(f, 1, *[1] * (order - 1)), derivative(f, None, *[1] * order)


@pytest.mark.parametrize(
    ("method", "order"), [("RK23", 3), ("RK45", 4), ("DOP853", 3), ("Radau", 3), ("Radau", 4)]
)
def test_the_logistic_equation_by_its_first_state_and_its_rate(method, order):
    times, at, weights = np.array([0, 0.37, 1]), [0.3, 2.0], [1, 2, 3]
    directions = [[0.3, -1], [1, 0.5], [-0.2, 0.7], [0.1, 1]][:order]

    def logistic(x):
        options = {"rtol": 1e-4 if method in ("RK23", "Radau") else 1e-6, "atol": 1e-9}
        return solve_ivp(lambda t, y: x[1] * y * (1 - y), (0, 1), x[:1], method, times, **options)

    f = functional(lambda x: logistic(x).y[0], at)
    exact = functional(lambda x: 1 / (1 + (1 / x[0] - 1) * np.exp(-x[1] * times)), at)
    for request in ((weights, *directions[1:]), (None, *directions)):
        expected = derivative(exact, *request)
        tolerance = (3e-3 if method in ("RK23", "Radau") else 1e-4) * abs(expected).max()
        assert derivative(f, *request) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("method", "order"), [("RK45", 4), ("DOP853", 3), ("Radau", 3)])
def test_an_oscillator_at_rest_that_only_the_highest_order_excites(method, order):
    def end(x):
        def slope(t, y):
            return [y[1], x**order - 9 * y[0]]

        return solve_ivp(slope, (0, 1.5), [0, 0], method, rtol=1e-5).y[0, -1]

    expected = np.prod(range(1, order + 1)) * (1 - np.cos(4.5)) / 9
    assert both_ways(functional(end, 0.0), order) == pytest.approx([expected] * 2, rel=1e-3)


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_the_third_harmonic_of_duffings_oscillator_at_rest(method):
    def end(x):
        def slope(t, y):
            return [y[1], -y[0] - y[0] ** 3]

        return solve_ivp(slope, (0, 3), np.stack([x, 0 * x]), method, rtol=1e-5).y[0, -1]

    expected = 6 * ((np.cos(9) - np.cos(3)) / 32 - 9 / 8 * np.sin(3))
    assert both_ways(functional(end, 0.0), 3) == pytest.approx([expected] * 2, rel=1e-3)


@pytest.mark.parametrize("checkpointing", [{}, {"schedule": Revolve(100, 4)}])
def test_a_stiff_equation_that_follows_a_slow_one(checkpointing):
    def end(x):
        def slope(y, t):
            return [-x * y[0] ** 2, 1e7 * (y[0] ** 2 - y[1])]

        return odeint(slope, [1, 1], [0, 1], rtol=1e-5, atol=1e-8)[-1, 1]

    f = functional(end, 1.0, **checkpointing)
    assert both_ways(f, 3) == pytest.approx([-24 / 2**5] * 2, rel=1e-4)


def test_grad_three_times_with_a_force_from_an_energy():
    def end(k):
        force = tk.grad(lambda q: -k * q**2 / 2)
        return solve_ivp(lambda t, y: [y[1], force(y[0])], (0, 1), [1, 0], **OPTIONS).y[0, -1]

    expected = (3 * np.cos(1) - 2 * np.sin(1)) / 8
    assert tk.grad(tk.grad(tk.grad(end)))(1.0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("method", ["RK23", "DOP853"])
def test_a_table_in_time_that_is_zero(method):
    knots, v = np.linspace(0, 2, 3), np.array([1.0, -0.5, 2])
    areas = np.trapezoid(np.eye(3), knots)

    def end(p):
        return solve_ivp(lambda t, y: np.interp(t, knots, p) * y, (0, 2), [1], method).y[0, -1]

    found = derivative(functional(end, np.zeros(3)), 1, v, v)
    assert found == pytest.approx((areas @ v) ** 2 * areas, rel=5e-3)


def test_a_complex_state_and_branches_in_time():
    def end(x):
        def slope(t, y):
            return 1j * x * y if t < 1 else 1j * (2 * x) * y

        return solve_ivp(slope, (0, 2), [1 + 0j], t_eval=[2], **OPTIONS).y[0, 0].real

    assert both_ways(functional(end, 0.4), 3) == pytest.approx([27 * np.sin(1.2)] * 2, rel=1e-4)


def test_terms_that_cancel_to_rounding_errors_are_not_chased():
    def end(x):
        def slope(t, y):
            return 0.1 * (3 * np.exp(y)) - 0.3 * np.exp(y) - y

        return solve_ivp(slope, (0, 1), np.stack([x]), **OPTIONS).y[0, -1]

    for at in (0.0, 1.0):
        assert both_ways(functional(end, at), 3) == pytest.approx((0, 0), abs=1e-12)


def test_a_budget_bounds_the_memory_of_a_third_derivative():
    at, ones = np.linspace(0.5, 1, 8000), np.ones(8000)

    def model(x):
        steps = {"max_step": 1 / 80, "t_eval": [1]}
        return np.sum(solve_ivp(lambda t, u: -x * u * u, (0, 1), ones, "RK23", **steps).y)

    f = functional(model, at, memory="14 MB")
    assert derivative(f, 1, ones, ones) == pytest.approx(-6 / (1 + at) ** 4, rel=1e-4)
    tracemalloc.start()  # Not before, since making the code takes memory too.
    derivative(f, 1, ones, at)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 14e6 < 80 * 4 * at.nbytes


@pytest.mark.parametrize(
    ("shape", "order", "expected"),
    [
        (np.sign, 2, 0),
        (np.sign, 3, 0),
        (abs, 2, 2),
        (abs, 3, 0),
        (lambda s: s * abs(s), 3, -4),
        (lambda s: np.maximum(s, 0) ** 3, 4, 6),
        (lambda s: np.where(s > 0, np.exp(s), 0), 4, np.exp(0.5)),
    ],
)
def test_a_moving_switch_that_this_order_feels(shape, order, expected):
    def end(x):
        return solve_ivp(lambda t, y: shape(t - x), (0, 1), [0], **OPTIONS).y[0, -1]

    assert both_ways(functional(end, 0.5), order) == pytest.approx([expected] * 2, abs=1e-5)


@pytest.mark.parametrize(("power", "expected"), [(2, 1.4), (3, -4.2)])
def test_a_moving_switch_that_is_smooth_enough_for_this_order(power, expected):
    def end(x):
        return solve_ivp(lambda t, y: np.maximum(t - x, 0) ** power, (0, 1), [0]).y[0, -1]

    assert both_ways(functional(end, 0.3), power) == pytest.approx([expected] * 2, rel=1e-6)


@pytest.mark.parametrize("method", ["RK45", "Radau"])
@pytest.mark.parametrize(
    ("square", "order"),
    [
        (lambda y: np.maximum(y, 0) ** 2 + np.minimum(y, 0) ** 2, 3),
        (lambda y: np.where(y > -1, y * y, np.sqrt(-1 - y)), 3),
        (lambda y: y * y + np.sqrt(y - y), 2),
    ],
    ids=["ties", "unused NaN", "steady zeros"],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_singular_points_of_the_right_hand_side(square, order, method):
    def end(x):
        return solve_ivp(lambda t, y: square(y), (0, 1), np.stack([x]), method).y[0, -1]

    f = functional(end, 0.0)
    assert (f.derivative(), f.tlm(1.0), f.hessian(1.0)) == pytest.approx((1, 1, 2), rel=1e-4)
    assert both_ways(f, order) == pytest.approx([order * (order - 1)] * 2, rel=1e-3)
