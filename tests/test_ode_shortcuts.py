"""A Python branch of a right-hand side that holds only while the state is at rest."""

import pickle

import numpy as np
import pytest
from checkpoint_schedules import Revolve
from ode_checks import TIGHT, functional

import tapekit as tk
from tapekit.errors import BranchError, SolveError
from tapekit.scipy.integrate import odeint, solve_ivp

SLIVER = r"only on a sliver[\s\S]*test_ode_shortcuts"
AT_REST = {
    "equal": lambda y: y[0] == 0,
    "any": lambda y: not y.any(),
    "abs": lambda y: abs(y[0]) < 1e-12,
    "norm": lambda y: np.linalg.norm(y) < 1e-9,
    "allclose": lambda y: np.allclose(y, 0),
    "neither sign": lambda y: not (y[0] > 0 or y[0] < 0),
}


def last(slope, y0, method="RK45", end=1.0):
    return solve_ivp(slope, (0, end), y0, method, [end], **TIGHT).y[0, 0]


def decay(y0, rate=2.0, is_at_rest=AT_REST["equal"], method="RK45"):
    return last(lambda t, y: np.zeros(1) if is_at_rest(y) else -rate * y, y0, method)


@pytest.mark.parametrize("test", AT_REST)
def test_a_shortcut_that_a_control_would_leave_is_refused(test):
    f = functional(lambda y0: decay(y0, is_at_rest=AT_REST[test]), np.zeros(1))
    assert f(np.zeros(1)) == 0
    for sweep in f.derivative, lambda: f.tlm(np.ones(1)), lambda: f.hessian(np.ones(1)):
        with pytest.raises(SolveError, match=SLIVER):
            sweep()


@pytest.mark.parametrize(
    "changed",
    [
        lambda model: functional(model, np.zeros(1)).compile().derivative(),
        lambda model: pickle.loads(pickle.dumps(functional(model, np.zeros(1)))).derivative(),
        lambda model: functional(model, np.zeros(1), schedule=Revolve(1, 1)).derivative(),
        lambda model: tk.grad(model)(np.zeros(1)),
        lambda model: tk.grad(lambda y: functional(model, np.zeros(1))(y) ** 2 + y[0])(np.zeros(1)),
    ],
    ids=["compiled", "pickled", "checkpointed", "grad", "called"],
)
def test_every_form_of_the_functional_refuses_it(changed):
    with pytest.raises(SolveError, match=SLIVER):
        changed(decay)


def test_a_source_at_zero_would_leave_it_too():
    def model(source):
        return odeint(lambda y, t: source if y[0] == 0 else source - y, [0.0], [0, 1])[-1, 0]

    with pytest.raises(SolveError, match=SLIVER):
        tk.grad(model)(0.0)


def test_so_would_a_parameter_that_is_tested_with_the_time():
    def model(a):
        return last(lambda t, y: -y + (a * t if a * t != 0 else 0.0), [1.0])

    with pytest.raises(SolveError, match=SLIVER):
        tk.grad(model)(0.0)


def test_each_point_is_judged_anew():
    def model(source):
        return last(lambda t, y: [source] if y[0] == 0 else source - y, [0.0])

    f = functional(model, 1.0)
    assert np.isclose(f.derivative(), 1 - np.exp(-1))
    assert f(0.0) == 0
    with pytest.raises(SolveError, match=SLIVER):
        f.derivative()
    f(3.0)
    assert np.isclose(f.derivative(), 1 - np.exp(-1))


@pytest.mark.parametrize("test", AT_REST)
def test_a_rest_that_no_control_disturbs_has_its_derivative(test):
    def model(x):
        def slope(t, y):
            return [-x * y[0], 0.0 if AT_REST[test](y[1:]) else -y[1]]

        return last(slope, [x, 0.0])

    assert np.isclose(tk.grad(model)(2.0), -np.exp(-2))


@pytest.mark.parametrize("test", AT_REST)
def test_a_rest_that_the_run_leaves_at_once_does_no_harm(test):
    def model(y0):
        return last(lambda t, y: np.ones(1) if AT_REST[test](y) else 1 - 2 * y, y0)

    assert np.isclose(tk.grad(model)(np.zeros(1)), np.exp(-2))


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_friction_may_stop_in_a_dead_band(method):
    def distance(x):
        def slope(t, y):
            return [0.0, 0.0] if abs(y[1]) < 1e-9 else [y[1], -x[1] * np.sign(y[1])]

        return last(slope, [0.0, x[0]], method, end=3.0)

    assert np.allclose(tk.grad(distance)(np.array([1.5, 2.0])), [1.5 / 2, -(1.5**2) / 8])


def test_a_status_that_is_read_by_get_is_guarded():
    def ground(t, y):
        return y[0]

    ground.terminal = True

    def model(speed):
        fall = solve_ivp(lambda t, y: -speed, (0, 1), [1.0], events=ground)
        return speed * fall.get("status")

    with pytest.raises(BranchError, match="the status of an integration"):
        functional(model, 2.0)(0.5)
