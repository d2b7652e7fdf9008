"""The method of moving asymptotes, from NLopt."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import LinearConstraint, NonlinearConstraint

import tapekit as tk
from benchmarks.inverse_models import QUIET, solves_for_a_design

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WEIGHTS = np.array([61.0, 37, 19, 7, 1])


def beam(unit=1.0, scale=1.0):
    """Svanberg's five segments, with the weight as the objective and the deflection limited."""
    weight = tk.trace(lambda x: scale * np.sum(x), np.full(5, 5 * unit))
    deflection = tk.trace(lambda x: np.sum(WEIGHTS / (x / unit) ** 3), np.full(5, 5 * unit))
    return weight, deflection


@pytest.mark.parametrize(("unit", "scale"), [(1, 1), (1e-6, 1e9), (1e5, 1e-12)])
@pytest.mark.parametrize("lower", [-np.inf, 0.5])
def test_a_closed_form_in_any_units(unit, scale, lower):
    weight, deflection = beam(unit, scale)
    limit = NonlinearConstraint(deflection, lower, 1)
    found = tk.minimize(weight, "MMA", bounds=[unit, 10 * unit], constraints=limit, options=QUIET)
    assert_allclose(found / unit, WEIGHTS**0.25 * np.sum(WEIGHTS**0.25) ** (1 / 3), rtol=2e-4)


@pytest.mark.parametrize("bounds", [None, [-1, 0.5], [None, 0.5]])
def test_without_constraints(bounds):
    f = tk.trace(lambda x: np.sum(np.cosh(x - np.array([0.2, 2]))), np.zeros(2))
    found = tk.minimize(f, "MMA", bounds=bounds, options=QUIET)
    assert_allclose(found, [0.2, 2 if bounds is None else 0.5], rtol=1e-4)


def test_two_sides_and_several_entries():
    f = tk.trace(lambda x: np.sum((x - np.array([3, -3, 0])) ** 2), np.zeros(3))
    found = tk.minimize(f, "MMA", constraints=LinearConstraint(np.eye(3), -1, 2), options=QUIET)
    assert_allclose(found, [2, -1, 0], atol=1e-5)


def test_a_topology_takes_fewer_solves_than_with_the_default():
    default, moving = solves_for_a_design((12, 2, 6))
    assert moving < default


def test_out_of_iterations_it_gives_its_best_feasible_point():
    (weight, deflection), seen = beam(), []
    with pytest.warns(RuntimeWarning, match="MMA did not converge in 4 iterations.*best point"):
        found = tk.minimize(
            weight,
            "MMA",
            bounds=[1, 10],
            constraints=NonlinearConstraint(deflection, 0, 1),
            options={"maxiter": 4},
            callback=seen.append,
        )
    assert deflection(found) <= 1
    assert found.sum() == min(x.sum() for x in seen if deflection(x) <= 1) < 25


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError, StopIteration])
def test_an_error_in_a_callback_comes_through(error):
    def fail(x):
        raise error

    f = tk.trace(lambda x: (x - 3) ** 2, 0.0)
    if error is StopIteration:
        assert 0 < tk.minimize(f, "MMA", callback=fail) < 2.9
    else:
        with pytest.raises(error, match="minimize stopped after 1 iterations"):
            tk.minimize(f, "MMA", callback=fail)


def test_an_equality_is_refused():
    weight, deflection = beam()
    with pytest.raises(tk.TapeError, match="no equality constraints"):
        tk.minimize(
            weight, "MMA", bounds=[1, 10], constraints=NonlinearConstraint(deflection, 1, 1)
        )


def test_an_unknown_option_is_refused():
    with pytest.raises(tk.TapeError, match="no option 'gtol'"):
        tk.minimize(beam()[0], "MMA", bounds=[1, 10], options={"gtol": 1e-3})


def test_without_nlopt_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nlopt", None)
    with pytest.raises(ModuleNotFoundError, match=r"tapekit\[mma\]"):
        tk.minimize(beam()[0], "MMA", bounds=[1, 10])
