"""What `minimize` says of an infeasible result, and of a start where the gradient is zero."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optimisers import METHODS
from scipy.optimize import LinearConstraint, NonlinearConstraint

import tapekit as tk

pytestmark = pytest.mark.filterwarnings("error")
QUIET = {"disp": False}
DATA = np.array([2.0, -1.0, 0.5, -3.0])


def bowl():
    return tk.trace(lambda x: np.sum((x - 3) ** 4), np.full(3, 2.0))


def limits():
    """The start meets the first, and is far from the second one's last entry."""
    ball = tk.trace(lambda x: np.stack([x[0], 1e-9 * (x @ x) ** 4]), np.ones(3))
    return [LinearConstraint(np.ones(3), -50, 50), NonlinearConstraint(ball, -np.inf, [9, 1e-9])]


FAILS = r"infeasible: entry 1 of constraints\[1\] is [\d.e-]+, and must be at most 1e-09"


@pytest.mark.parametrize("method", METHODS)
def test_each_way_of_stopping_names_the_constraint(method):
    def stop(x):
        raise StopIteration

    def interrupt(x):
        raise KeyboardInterrupt

    with pytest.warns(RuntimeWarning, match=f"did not converge.*{FAILS}") as caught:
        tk.minimize(bowl(), method, constraints=limits(), options={"maxiter": 1, **QUIET})
    with pytest.warns(RuntimeWarning, match=f"stopped after 1 iterations.*{FAILS}"):
        tk.minimize(bowl(), method, constraints=limits(), options=QUIET, callback=stop)
    with pytest.raises(KeyboardInterrupt, match=FAILS) as error:
        tk.minimize(bowl(), method, constraints=limits(), options=QUIET, callback=interrupt)
    assert "best" not in str(caught[0].message) + error.value.__notes__[0]


def test_a_methods_own_success_is_not_trusted():
    """To SciPy's absolute test, the second entry is met."""
    both = NonlinearConstraint(tk.trace(lambda x: x[:2] * [1, 1e-13], np.ones(3)), -np.inf, [5, 0])
    with pytest.warns(RuntimeWarning, match=r"stopped.*entry 1 of constraints\[0\]"):
        tk.minimize(bowl(), constraints=both, options=QUIET)


def test_a_feasible_result_is_the_best_point():
    f, wide = bowl(), LinearConstraint(np.ones(3), -50, 50)
    with pytest.warns(RuntimeWarning, match="The result is the best point found"):
        found = tk.minimize(f, constraints=wide, options={"maxiter": 1, **QUIET})
    assert f(found) < 3


def rectified(x):
    return np.sum((np.where(x > 0, x, 0) - DATA) ** 2)


@pytest.mark.parametrize("method", METHODS)
def test_a_tie_at_the_start_is_left(method):
    found = tk.minimize(tk.trace(rectified, np.zeros(4)), method, options=QUIET)
    assert_allclose(np.maximum(found, 0), [2, 0, 0.5, 0], atol=1e-6)


FLAT = {
    "the other side": (lambda x: rectified(-x), np.zeros(4), {}, 10),
    "at a constant": (lambda x: rectified(x - 300), np.full(4, 300.0), {}, 10),
    "small units": (lambda x: rectified(1e7 * x * [1, 0, 0, 0]), np.zeros(1), {}, 10.25),
    "on a bound": (rectified, np.zeros(4), {"bounds": [0, 1]}, 11),
    "some entries": (lambda x: rectified(x[1:]) + (x[0] - 1) ** 2, np.zeros(5), {}, 10),
    "saddle": (lambda x: (x[0] * x[1] + 1) ** 2, np.zeros(2), {}, 0),
    "maximum": (lambda x: np.sum((x**2 - 1) ** 2), np.zeros(3), {}, 0),
    "branch": (lambda x: (x[0] - 1) ** 2 if x[0] > 0 else 1 + 0 * x[0], np.zeros(1), {}, 0),
    "SciPy's tests": (rectified, np.zeros(4), {"options": {"gtol": 1e-9, **QUIET}}, 10),
    "constrained": (
        rectified,
        np.zeros(4),
        {"constraints": LinearConstraint([1, 0, 0, 0], ub=1)},
        11,
    ),
}


@pytest.mark.parametrize("name", FLAT)
def test_a_zero_gradient_at_the_start_is_no_minimum(name):
    model, start, arguments, lowest = FLAT[name]
    f = tk.trace(model, start)
    assert f(tk.minimize(f, **{"options": QUIET} | arguments)) == pytest.approx(lowest, abs=1e-6)


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP"])
def test_a_start_that_is_a_minimum_stays(method):
    f = tk.trace(lambda x: np.sum(np.where(x > 0, x, 0)) + x[0] ** 2, np.zeros(3))
    assert not tk.minimize(f, method, options=QUIET).any()
    saddle, level = tk.trace(lambda x: x[0] * x[1], np.zeros(2)), LinearConstraint([1, -1], 0, 0)
    assert_allclose(tk.minimize(saddle, method, constraints=level, options=QUIET), 0, atol=1e-12)


def test_fixed_controls_are_not_probed():
    f = tk.trace(lambda a, b: (a - 1) ** 2 + np.cos(b), [0.0, 0.0], derivative_components=[0])
    assert_allclose(tk.minimize(f, options=QUIET), [1, 0])


def test_a_recorded_branch_that_ends_at_the_start_is_reported():
    with tk.push_tape():
        x = tk.array(0.0)
        f = tk.ReducedFunctional((x - 1) ** 2 if x > 0 else 1 + 0 * x, tk.Control(x))
    with pytest.warns(RuntimeWarning, match=r"could not look beside its start.*np\.where"):
        tk.minimize(f, options=QUIET)
