"""Integrations as machine code, against the interpreter. They are never emulated."""

import numpy as np
import pytest
import scipy.sparse
from ode_checks import assert_same, functional

from tapekit.errors import SolveError
from tapekit.ode.stepping import Stepper
from tapekit.scipy import optimize
from tapekit.scipy.integrate import solve_ivp

OPTIONS = {"rtol": 1e-7, "atol": 1e-10}


def robertson(k):
    def slope(t, y):
        a, b, c = 0.04 * k[0] * y[0], 1e4 * y[1] * y[2], 3e7 * k[1] * y[1] ** 2
        return [b - a, a - b - c, c]

    return solve_ivp(slope, (0, 40), [1.0, 0, 0], "Radau", [40], **OPTIONS).y[0, 0]


def dosed(p):
    def slope(t, y):
        return np.interp(t, [0, 1, 2], p) - np.where(y > 0.4, 1.3, 1) * np.sin(y) / 2

    def full(t, y):
        return y[0] - 0.9

    full.terminal = True
    return solve_ivp(slope, (0, 9), [0.0], events=full, **OPTIONS).t[-1]


@pytest.mark.parametrize(("model", "at"), [(robertson, [1.2, 0.9]), (dosed, [0.5, 0.9, 0.7])])
def test_no_step_runs_in_python(model, at, monkeypatch):
    interpreted, f = functional(model, at), functional(model, at).compile()
    assert "steps run as machine code" in f.summary()
    assert_same(f, interpreted, at, 1e-6)
    expected = interpreted.jacobian()
    monkeypatch.setattr(Stepper, "advance", None)
    f(at)
    assert f.jacobian() == pytest.approx(expected, abs=1e-6)


def test_a_stencil_as_a_sparse_matrix_within_a_budget():
    x = np.linspace(0, 1, 1200)
    matrix = scipy.sparse.diags_array([x[1:], -2 - x, x[3:]], offsets=[-1, 0, 3], format="csr")

    def model(rate):
        return solve_ivp(lambda t, u: matrix @ u - rate * u**2, (0, 1), x, t_eval=[1], **OPTIONS).y

    interpreted, f = functional(model, x), functional(model, x, memory="3 MB").compile()
    assert f(1 + x) == pytest.approx(interpreted(1 + x), rel=1e-9)
    weights = np.cos(9 * x)[:, None]
    assert f.derivative(weights) == pytest.approx(interpreted.derivative(weights), abs=1e-7)


def test_what_kernels_cannot_run_is_interpreted_and_named():
    def model(rate):
        def slope(t, y):
            return -optimize.fsolve(lambda z: z - rate * y, [1.0])

        return solve_ivp(slope, (0, 1), [1.0], rtol=1e-5).y[0, -1]

    f = functional(model, 1.0).compile()
    assert "steps are interpreted" in f.summary()
    assert (f(0.5), f.derivative()) == pytest.approx((np.exp(-0.5), -np.exp(-0.5)), rel=1e-4)


def test_a_failure_is_the_interpreters():
    f = functional(
        lambda x: solve_ivp(lambda t, y: x * y * y, (0, 1), [1], **OPTIONS).y[0, -1], 0.1
    )
    with pytest.raises(SolveError, match=r"failed at t = 0\.5"):
        f.compile()(2.0)
    assert f(0.5) == pytest.approx(2)
