"""Events, dense output and taped times, against closed forms."""

import pickle

import numpy as np
import pytest
import scipy.integrate
from ode_checks import TIGHT, assert_same, assert_taylor_rates, functional, tight

import tapekit as tk
from tapekit.errors import BranchError, InputError
from tapekit.scipy.integrate import odeint, solve_ivp

METHODS = "RK45", "DOP853", "Radau"


def event(function, terminal=False, direction=0):
    function.terminal, function.direction = terminal, direction
    return function


def bouncing(p, method="RK45"):
    """The height at t = 2.6, after two bounces. `p` is the drop, gravity and restitution."""
    ground, t, y = event(lambda t, y: y[0], True, -1), 0.0, [p[0], 0.0]
    while True:
        flight = solve_ivp(
            lambda t, y: [y[1], -p[1]], (t, 2.6), y, method, events=ground, **tight(method)
        )
        if flight.status == 0:
            return flight.y[0, -1]
        t, y = flight.t[-1], [0.0, -p[2] * flight.y_events[0][0, 1]]


def bounced(p):
    speed = np.sqrt(2 * p[0] * p[1])
    since = 2.6 - speed / p[1] * (1 + 2 * p[2])
    return p[2] ** 2 * speed * since - p[1] * since**2 / 2


@pytest.mark.parametrize("method", METHODS)
def test_a_bouncing_ball(method):
    f = functional(lambda p: bouncing(p, method), [4.0, 9.0, 0.7])
    assert_same(f, functional(bounced, [4.0, 9.0, 0.7]), [4.2, 9.8, 0.8], 1e-6)
    assert_taylor_rates(f, [4.2, 9.8, 0.8])


def test_a_replay_with_another_number_of_bounces_raises_and_trace_records_again():
    with pytest.raises(BranchError):
        functional(bouncing, [4.0, 9.0, 0.7])([40.0, 9.0, 0.7])
    assert tk.trace(bouncing, np.array([4.0, 9.0, 0.7]))([40.0, 9.0, 0.7]) == pytest.approx(9.58)


@pytest.mark.parametrize("method", [*METHODS, "LSODA"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_free_first_and_final_time(method, sign):
    def model(p):
        span = p[0], sign * p[1]
        return solve_ivp(lambda t, y: -p[2] * t * y**2, span, [1.0], method, **tight(method)).y[
            0, -1
        ]

    f = functional(model, [0.0, 1.0, 1.0])
    exact = functional(lambda p: 1 / (1 + p[2] * (p[1] ** 2 - p[0] ** 2) / 2), [0.0, 1.0, 1.0])
    assert_same(f, exact, [0.2, 1.5, 0.8], 1e-5)
    assert_taylor_rates(f, [0.2, 1.5, 0.8])


def test_taped_output_times_in_odeint_and_t_eval():
    def by_odeint(p):
        return odeint(lambda y, t: -p[0] * y, 1.0, np.linspace(0, p[1], 4))[:, 0]

    def by_t_eval(p):
        times = p[1] * np.arange(4) / 3
        found = solve_ivp(lambda t, y: -p[0] * y, (0, 3), [1.0], t_eval=times, **TIGHT)
        return found.y[0] + (found.t - times)

    exact = functional(lambda p: np.exp(-p[0] * p[1] * np.arange(4) / 3), [1.0, 1.0])
    for model in by_odeint, by_t_eval:
        assert_same(functional(model, [1.0, 1.0]), exact, [0.7, 2.0], 1e-6)
    with pytest.raises(InputError, match="within"):
        functional(by_t_eval, [1.0, 1.0])([1.0, 4.0])


def test_the_time_of_a_stiff_output_and_of_an_event_in_its_fast_entry():
    def model(p):
        def slope(t, y):
            return [-p[0] * y[0], 1e8 * (y[0] ** 2 - y[1])]

        level = event(lambda t, y: y[1] - 0.5)
        found = solve_ivp(slope, (0, p[1]), [1, 1], "Radau", events=level, rtol=1e-6, atol=1e-9)
        return np.stack([found.y[1, -1], found.t_events[0][0]])

    exact = functional(
        lambda p: np.stack([np.exp(-2 * p[0] * p[1]), np.log(2) / 2 / p[0]]), [1.0, 1]
    )
    assert_same(functional(model, [1.0, 1.0]), exact, [0.8, 1.2], 1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_events_that_go_on_with_directions_counts_and_args(method):
    def model(p):
        events = [
            event(lambda t, y, w: y[0] - p[1], direction=1),
            event(lambda t, y, w: y[1], terminal=3),
            lambda t, y, w: y[0] - 5,
        ]
        found = solve_ivp(
            lambda t, y, w: [y[1], -(w**2) * y[0]],
            (0, np.inf),
            [0.0, p[0]],
            method,
            events=events,
            args=(p[0],),
            **tight(method),
        )
        assert [len(t) for t in found.t_events] == [2, 3, 0] and found.status == 1
        return np.concatenate([*found.t_events, found.y_events[0][:, 1], [found.t[-1]]])

    def exact(p):
        up, turns = np.arcsin(p[1]) + np.array([0, 2 * np.pi]), np.pi * np.array([0.5, 1.5, 2.5])
        return np.concatenate([up / p[0], turns / p[0], p[0] * np.cos(up), turns[2:] / p[0]])

    assert_same(functional(model, [1.0, 0.1]), functional(exact, [1.0, 0.1]), [2.0, 0.4], 1e-5)


def test_the_recording_is_scipys_with_an_event_at_the_start_and_one_at_the_end():
    def run(solve, g):
        events = [lambda t, y: y[0], lambda t, y: t - 3, event(lambda t, y: y[1], direction=-1)]
        return solve(lambda t, y: [y[1], -g * y[0]], (0, 3), [0, 1], events=events)

    with tk.push_tape():
        found, plain = run(solve_ivp, tk.array(2.0)), run(scipy.integrate.solve_ivp, 2.0)
    for name in "t_events", "y_events":
        for ours, theirs in zip(found[name], plain[name], strict=True):
            assert ours.value == pytest.approx(theirs, abs=1e-9)
    assert found.t.value == pytest.approx(plain.t) and found.y.value == pytest.approx(plain.y)


def test_only_the_event_is_taped_and_may_or_may_not_end_the_run():
    def model(level):
        full = event(lambda t, y: y[0] - level, True)
        found = solve_ivp(lambda t, y: y, (0, 1), [1.0], events=full, **TIGHT)
        return found.t[-1] + found.y[0, -1]

    f = functional(model, 2.0)
    assert (f(1.5), f.derivative(), f.hessian(1.0)) == pytest.approx(
        (np.log(1.5) + 1.5, 5 / 3, -4 / 9)
    )
    assert (f(3.0), f.derivative()) == pytest.approx((1 + np.e, 0))
    assert pickle.loads(pickle.dumps(f))(2.0) == pytest.approx(np.log(2) + 2)


def test_an_event_whose_function_jumps_across_zero():
    def model(p):
        found = solve_ivp(lambda t, y: p, (0, 9), [0], events=lambda t, y: 1 if y[0] > 2 else -1)
        return found.t_events[0][0]

    f = functional(model, 1.0)
    assert (f(0.5), f.derivative(), f.hessian(1.0)) == pytest.approx((4, -8, 32))


def test_a_terminal_event_cuts_t_eval_short():
    def model(rate):
        full = event(lambda t, y: y[0] - 2.5, True)
        return solve_ivp(lambda t, y: rate, (0, 9), [0], t_eval=range(9), events=full).y[0]

    f = functional(model, 1.0)
    assert f(1.1) == pytest.approx([0, 1.1, 2.2])
    for rate in 0.5, 2.0:
        with pytest.raises(BranchError, match="output times"):
            f(rate)


@pytest.mark.parametrize("checkpointing", [{}, {"memory": "100 kB"}])
@pytest.mark.parametrize("method", METHODS)
def test_dense_output_at_plain_and_taped_times(method, checkpointing):
    def model(p):
        slope, y0 = (lambda t, y: p[0] * np.cos(t) * y), np.ones(40)
        found = solve_ivp(slope, (0, 2), y0, method, dense_output=True, **tight(method))
        return np.append(found.sol([1.7, 0, 0.3, 2])[0], found.sol(p[1])[0])

    exact = functional(lambda p: np.exp(p[0] * np.sin(np.append([1.7, 0, 0.3, 2], p[1]))), [0.0, 1])
    f = functional(model, [0.0, 1.0], **checkpointing)
    assert_same(f, exact, [0.6, 1.3], 1e-5)
    with pytest.raises(InputError, match="known only"):
        f([0.6, 2.5])


def test_the_times_of_the_steps_hold_only_where_the_steps_do():
    def area(rate, **options):
        found = solve_ivp(lambda t, y: -rate * y, (0, 2), [1.0], **options)
        return np.trapezoid(found.y[0], found.t)

    with pytest.raises(BranchError, match="t_eval or dense_output"):
        functional(area, 0.1)(8.0)
    assert tk.trace(area, 0.1)(8.0) == pytest.approx(area(8.0))
    fixed = {"first_step": 0.125, "max_step": 0.125}
    assert functional(lambda x: area(x, **fixed), 0.1)(0.3) == pytest.approx(area(0.3, **fixed))


def test_tcrit():
    def model(level):
        def slope(y, t):
            return (level[0] if t < 1 else level[1]) - y

        return odeint(slope, [0.0], [0.0, 1.0, 2.0], tcrit=[1.0, 7.0])[-1, 0]

    expected = (1 - 1 / np.e) * np.array([1 / np.e, 1])
    assert functional(model, [1.0, 2.0]).derivative() == pytest.approx(expected)


def test_an_event_at_a_taped_start():
    def model(start):

        found = solve_ivp(lambda t, y: [1, y[0]], (start, 2), [0, 0], events=lambda t, y: y[0])
        return found.t_events[0][0]

    assert functional(model, 0.5).derivative() == pytest.approx(1)
