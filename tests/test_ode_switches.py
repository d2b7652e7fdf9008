"""Jumps and kinks of a right-hand side that move with the state or a control."""

import numpy as np
import pytest
import scipy.integrate
from checkpoint_schedules import Revolve
from ode_checks import TIGHT, assert_same, assert_taylor_rates, functional, tight

import tapekit as tk
from tapekit.errors import SolveError
from tapekit.scipy import optimize
from tapekit.scipy.integrate import odeint, solve_ivp


def ending(slope, y0=(0.0,), method="RK45", end=1.0, **options):
    def model(x):
        options_ = TIGHT | options
        return np.sum(solve_ivp(slope, (0, end), y0, method, [end], args=(x,), **options_).y)

    return model


def in_two_phases(x):
    return 0.5 + 3 * x * (1 - 0.5 / x)


SWITCHES = {
    "where": (lambda t, y, x: np.where(t < x, t, 0.0), lambda x: x**2 / 2),
    "heaviside": (lambda t, y, x: np.heaviside(x - t, 1) * t, lambda x: x**2 / 2),
    "mask": (lambda t, y, x: t * (t <= x) + 2 * (t > x), lambda x: x**2 / 2 + 2 - 2 * x),
    "sign": (lambda t, y, x: x * (2 + np.sign(y - 0.5)), in_two_phases),
    "if": (lambda t, y, x: x if y[0] < 0.5 else 3 * x, in_two_phases),
    "copysign": (lambda t, y, x: 2 * x + np.copysign(x, y - 0.5), in_two_phases),
    "floor": (lambda t, y, x: x + 2 * x * np.minimum(np.floor(2 * y), 1), in_two_phases),
    "astype": (lambda t, y, x: x + 2 * x * np.minimum((2 * y).astype(int), 1), in_two_phases),
    "int": (lambda t, y, x: [t, 0][int(t / x)], lambda x: x**2 / 2),
    "argmax": (lambda t, y, x: x + 2 * x * np.argmax(np.append(0.5, y)), in_two_phases),
    "digitize": (lambda t, y, x: x + 2 * x * np.digitize(y, [0.5]), in_two_phases),
    "remainder": (lambda t, y, x: t % x, lambda x: (x**2 + (1 - x) ** 2) / 2),
    "fmod": (lambda t, y, x: np.fmod(t, x), lambda x: (x**2 + (1 - x) ** 2) / 2),
    "round": (lambda t, y, x: np.round(t / x), lambda x: 1 - x / 2),
    "isclose": (lambda t, y, x: t * np.isclose(t, x, 0.0, atol=0.1), lambda x: 0.2 * x),
    "arctan2": (
        lambda t, y, x: np.arctan2(t - x, -1.0) + np.arctan(t - x),
        lambda x: np.pi * (1 - 2 * x),
    ),
    "kink by where": (lambda t, y, x: 2 * x * np.where(y < 1, 1, y), lambda x: np.exp(2 * x - 1)),
    "maximum": (lambda t, y, x: 2 * x * np.maximum(y, 1), lambda x: np.exp(2 * x - 1)),
    "fmax": (lambda t, y, x: 2 * x * np.fmax(1, y), lambda x: np.exp(2 * x - 1)),
    "max": (lambda t, y, x: 2 * x * max(y[0], 1), lambda x: np.exp(2 * x - 1)),
    "np.max": (lambda t, y, x: 2 * x * np.max(np.append(y, 1)), lambda x: np.exp(2 * x - 1)),
    "sort": (lambda t, y, x: 2 * x * np.sort(np.append(y, 1))[1], lambda x: np.exp(2 * x - 1)),
    "clip": (lambda t, y, x: 2 * x * np.clip(y, 1, np.inf), lambda x: np.exp(2 * x - 1)),
    "abs": (lambda t, y, x: x * (1 + y + abs(y - 1)), lambda x: np.exp(2 * x - 1)),
    "interp": (
        lambda t, y, x: 2 * x * np.interp(y, [0, 1, 9], [1, 1, 9]),
        lambda x: np.exp(2 * x - 1),
    ),
    "a root past its domain": (
        lambda t, y, x: np.where(t > x, (t - x) ** 3.5, 0),
        lambda x: (1 - x) ** 4.5 / 4.5,
    ),
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", SWITCHES)
def test_each_spelling_to_second_order(name):
    slope, exact = SWITCHES[name]
    assert_same(functional(ending(slope), 0.8), functional(exact, 0.8), 0.7, 1e-5)


def test_a_quotient_by_abs_has_a_gradient_and_one_by_a_norm_raises():
    f = functional(ending(lambda t, y, x: 2 * x + x * (y - 0.5) / abs(y - 0.5)), 0.8)
    assert f.derivative() == pytest.approx(3)
    with pytest.raises(SolveError, match=r"np\.sign"):
        f.hessian(1.0)
    f = functional(ending(lambda t, y, x: 2 + x * (y - 0.5) / np.linalg.norm(y - 0.5)), 0.8)
    with pytest.raises(SolveError, match=r"jumps near t = 0\.41"):
        f.derivative()


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853", "Radau"])
def test_a_thermostat(method):
    """It heats fully below 1, and at a reduced power above."""

    def slope(t, y, p):
        return np.where(y < p[1], 3.0, p[2]) - p[0] * y

    def exact(p):
        since = 2 + np.log(1 - p[0] * p[1] / 3) / p[0]
        return p[2] / p[0] + (p[1] - p[2] / p[0]) * np.exp(-p[0] * since)

    f = functional(ending(slope, method=method, end=2.0, **tight(method)), [1.0, 1.0, 2.0])
    assert_same(f, functional(exact, [1.0, 1.0, 2.0]), [0.8, 1.2, 1.5], 1e-5)
    assert_taylor_rates(f, [0.8, 1.2, 1.5])


def test_a_thermostat_with_a_dead_band_by_events():
    def model(p):
        t, y, is_on = 0.0, [1.0], True
        for _ in range(4):

            def edge(t, y, is_on=is_on):
                return y[0] - (p[1] if is_on else 1)

            edge.terminal = True
            run = solve_ivp(lambda t, y: 3 * is_on - p[0] * y, (t, 50), y, events=edge, **TIGHT)  # noqa: B023
            t, y, is_on = run.t[-1], run.y[:, -1], not is_on
        return t

    def exact(p):
        return 2 * np.log(p[1] * (3 - p[0]) / (3 - p[0] * p[1])) / p[0]

    f = functional(model, [1.0, 2.0])
    assert_same(f, functional(exact, [1.0, 2.0]), [0.8, 1.5], 1e-6)
    assert_taylor_rates(f, [0.8, 1.5])


@pytest.mark.parametrize("checkpointing", [{}, {"schedule": Revolve(100, 4)}])
@pytest.mark.parametrize("method", ["RK45", "Radau", "LSODA"])
@pytest.mark.parametrize("at", [[1.0, 2.5, 0.5], [1.0, 1.0, 0.5], [1.0, 1.25, 0.5]])
def test_doses_at_taped_times_apart_together_and_back_to_back(method, at, checkpointing):
    def slope(t, y, p):
        return np.sum(((t >= p[:2]) & (t < p[:2] + 0.25)) * [1.0, 2.0]) - p[2] * y

    def exact(p):
        return np.sum([1, 2] * np.exp(p[2] * (p[:2] - 4))) * np.expm1(p[2] / 4) / p[2]

    model = ending(slope, method=method, end=4.0, rtol=1e-8)
    f = functional(model, [0.5, 3.0, 0.1], **checkpointing)
    assert_same(f, functional(exact, at), at, 1e-5)
    if not checkpointing:
        assert_taylor_rates(f, at)


def test_two_python_branches_that_only_happen_to_coincide_raise():
    def slope(t, y, p):
        return (1 if t > p[0] else 0) + (2 if t > p[1] else 0)

    assert functional(ending(slope), [0.4, 0.5]).derivative() == pytest.approx([-1, -2])
    with pytest.raises(SolveError, match=r"np\.where"):
        functional(ending(slope), [0.5, 0.5]).derivative()


def test_a_switch_in_the_state_at_the_time_of_a_fixed_one():
    def slope(t, y, x):
        return [x, 1.0 * (y[0] > 0.5) + 5 * (t > 0.5)]

    assert functional(ending(slope, [0.0, 0]), 1.0).derivative() == pytest.approx(1.5)


@pytest.mark.parametrize("time", [0.005, 0.13, 0.95])
def test_a_jump_among_the_kinks_of_a_field(time):
    def slope(t, y, x):
        waves = np.sin(40 * t + np.arange(30) + 1e-3 * y[0])
        return [0, np.sum(np.where(waves > 0, waves, 0)) + np.where(t < x, 1.0, 0.0)]

    assert functional(ending(slope, [1e3, 0], rtol=1e-3), time).derivative() == pytest.approx(1)


def test_a_jump_beside_a_large_rate():
    f = functional(ending(lambda t, y, x: [1e9, np.where(t > x, 1.0, 0.0)], [0.0, 0]), 0.5)
    assert f.derivative() == pytest.approx(-1)


def test_a_tank_that_runs_empty_and_stays_so():
    f = functional(ending(lambda t, y, x: [-x * (y[0] > 0), y[0]], [1.0, 0], end=3.0), 1.0)
    assert (f(0.5), f.derivative(), f.hessian(1.0)) == pytest.approx((1, -2, 8))

    def torricelli(t, y, x):
        return [-x * np.sqrt(np.maximum(y[0], 0)), y[0]]

    f = functional(ending(torricelli, [1.0, 0], end=3.0, rtol=1e-8, atol=1e-10), 1.0)
    assert (f(0.8), f.derivative()) == pytest.approx((2 / 3 / 0.8, -2 / 3 / 0.64), rel=1e-5)


@pytest.mark.parametrize("method", ["RK45", "Radau", "LSODA"])
@pytest.mark.parametrize("width", [1e-3, 1e-7])
@pytest.mark.parametrize("in_state", [False, True])
def test_a_steep_but_smooth_switch(in_state, width, method):
    def model(x):
        def slope(t, y):
            return [-y[0] * (1 + np.tanh((x - (y[1] if in_state else t)) / width)) / 2, 1]

        return solve_ivp(slope, (0, 2), [1.0, 0], method).y[0, -1]

    assert functional(model, 0.7).derivative() == pytest.approx(-np.exp(-0.7), rel=0.01)


def test_a_switch_that_is_too_steep_to_resolve_raises():
    f = functional(ending(lambda t, y, x: np.tanh((t - x) / 1e-14), rtol=1e-3, atol=1e-6), 0.7)
    with pytest.raises(SolveError, match="too steep"):
        f.derivative()


@pytest.mark.parametrize(
    "slope",
    [
        lambda t, y, x: 0.1 - x * np.sign(y),
        lambda t, y, x: -x if y[0] > 0 else x,
    ],
)
def test_sliding_raises_and_names_the_line(slope):
    line = rf"slides along.*test_ode_switches\.py:{slope.__code__.co_firstlineno}"
    with pytest.raises(SolveError, match=line):
        functional(ending(slope, [0.5]), 1.0)


def test_endless_chattering_raises():
    def slope(t, y, x):
        return [y[1], -x * np.sign(y[0]) - 0.5 * np.sign(y[1])]

    with pytest.raises(SolveError, match="without end"):
        functional(ending(slope, [1.0, 0], end=30.0), 1.0)


GRID = np.arange(40) / 40


def upwind(u, speed):
    return -40 * np.where(speed > 0, speed * (u - np.roll(u, 1)), speed * (np.roll(u, -1) - u))


def minmod(u, speed):
    a, b = u - np.roll(u, 1), np.roll(u, -1) - u
    face = u + np.where(a * b > 0, np.where(abs(a) < abs(b), a, b), 0) / 2
    return -40 * (1 + 0.1 * speed) * (face - np.roll(face, 1))


FIELDS = {
    "upwind": upwind,
    "minmod": minmod,
    "table": lambda u, speed: np.interp(speed, [-1, 0, 0.3, 2], [1, 0.2, 0.4, -1]),
    "relays": lambda u, speed: 1.0 + 2 * (speed > 0.5),
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_field_is_located_only_if_it_jumps(name, monkeypatch):
    def model(x, solve=solve_ivp, rtol=1e-7):
        def slope(t, u):
            return FIELDS[name](u, x * u + 0.2 * np.sin(9 * t))

        u0 = np.sin(2 * np.pi * GRID + 0.1)
        return np.sum(solve(slope, (0, 0.2), u0, t_eval=[0.2], rtol=rtol, atol=rtol).y ** 3)

    def plain(x):
        return model(x, scipy.integrate.solve_ivp, 1e-10)

    from tapekit.ode.trajectory import Trajectory

    f, runs, run = functional(model, 1.0), [], Trajectory._run
    monkeypatch.setattr(Trajectory, "_run", lambda self: runs.append(self) or run(self))
    assert f.derivative() == pytest.approx((plain(1.001) - plain(0.999)) / 0.002, rel=2e-3)
    assert len(runs) == (name == "relays")


def test_the_hessian_of_a_field_with_kinks():
    starts = np.linspace(0, 0.9, 12)

    def exact(x):
        return np.sum(np.exp(x - (1 - starts)))

    f = functional(ending(lambda t, y, x: x * np.maximum(y, 1), starts), 1.5)
    assert (f(1.2), f.hessian(1.0)) == pytest.approx([exact(1.2)] * 2, rel=1e-6)


def test_stop_gradient_leaves_a_shift_out():
    f = functional(ending(lambda t, y, x: np.where(t < tk.stop_gradient(x), x, 0.0)), 0.5)
    assert (f(0.7), f.derivative()) == pytest.approx((0.49, 0.7))


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_an_algebraic_equation_inside(method):
    def model(rate):
        def slope(t, y):
            return -optimize.fsolve(lambda z: z**3 + z - (rate * y) ** 3 - rate * y, [1.0])

        return solve_ivp(slope, (0, 1), [1.0], method, rtol=1e-6, atol=1e-9).y[0, -1]

    f, value = functional(model, 1.0), np.exp(-0.7)
    assert (f(0.7), f.derivative(), f.hessian(1.0)) == pytest.approx(
        (value, -value, value), rel=1e-4
    )


def test_odeint_with_a_switch_time_and_a_python_branch():
    def remaining(stop):
        return odeint(lambda y, t: -y if t < stop else 0 * y, [1.0], [0.0, 2.0])[-1, 0]

    assert tk.grad(tk.grad(tk.grad(remaining)))(0.5) == pytest.approx(-np.exp(-0.5), rel=1e-6)


@pytest.mark.parametrize(
    "slope",
    [
        lambda t, y, x: np.where(t >= x, 1.0, 0.0),
        lambda t, y, x: 1.0 * (t > x),
        lambda t, y, x: np.heaviside(t - x, 0.5),
        lambda t, y, x: 0 if t < x else 1,
    ],
)
@pytest.mark.parametrize("time", [0.0, 0.3])
def test_a_switch_at_the_start_of_one_of_two_calls_counts_once(slope, time):
    def model(x):
        y = solve_ivp(slope, (0, 0.1 + 0.2), [0.0], args=(x,)).y[:, -1]
        return solve_ivp(slope, (0.1 + 0.2, 1), y, args=(x,)).y[0, -1]

    f = functional(model, time)
    assert (f(time), f.derivative(), f.tlm(1.0)) == pytest.approx((1 - time, -1, -1))


def test_a_root_of_a_state_that_starts_at_zero():
    f = functional(ending(lambda t, y, x: [x, np.sqrt(y[0])], [0.0, 0]), 4.0)
    assert (f.derivative(), f.hessian(1.0)) == pytest.approx((7 / 6, -1 / 48))


def in_a_root(law):
    return lambda s: optimize.fsolve(lambda z: z + z**3 - 2 * law(s + 0 * z), [0.5])[0]


def in_a_scan(law):
    return lambda s: tk.scan(lambda c, _: (c + law(s + 0 * c) / 2, None), 0 * s, None, 2)[0]


HIDING = {
    "root": in_a_root,
    "scan": in_a_scan,
    "functional": lambda law: tk.trace(lambda s: law(s) + 0 * s, 0.3),
    "derivative": lambda law: tk.grad(lambda s: s * tk.stop_gradient(law(s))),
}


@pytest.mark.parametrize("name", HIDING)
def test_a_jump_inside_another_operation_raises(name):
    hidden = HIDING[name](lambda s: np.where(s > 0, 1.0, 0.0))
    with pytest.raises(SolveError, match=r"jumps near t = 0\.(5|4999).*Write the switch"):
        tk.grad(ending(lambda t, y, x: -hidden(x - t) * y, [1.0]))(0.5)


@pytest.mark.parametrize("name", ["scan", "functional"])
def test_a_kink_inside_another_operation_does_not(name):
    hidden = HIDING[name](lambda s: np.where(s > 0, s, 0.0))
    slope = tk.grad(ending(lambda t, y, x: -hidden(x - t) * y, [1.0]))(0.5)
    assert slope == pytest.approx(-0.5 * np.exp(-0.125), rel=1e-5)


@pytest.mark.parametrize("name", ["heaviside", "maximum", "absolute", "power", "hypot", "argmax"])
def test_a_primitive_is_no_switch_because_of_its_name(name):
    def linear(y, k):
        return k * y

    linear.__name__ = name
    rate = tk.primitive(linear, vjp=lambda g, out, y, k: (g * k, g @ y))
    f = functional(ending(lambda t, y, x: -rate(y, x), [1.0]), 0.5)
    assert np.allclose([f(0.7), f.derivative()], [np.exp(-0.7), -np.exp(-0.7)])
