"""Gauss-Newton for a few controls: any units, bounds, priors, and trial points that fail."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

import tapekit as tk
from tapekit.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def fit(f, **arguments):
    options = {"disp": False, **arguments.pop("options", {})}
    return tk.minimize(f, "Gauss-Newton", options=options, **arguments)


@pytest.mark.parametrize("seed", range(12))
def test_a_linear_fit_in_any_units_with_bounds_and_a_partial_prior(seed):
    rng, size = np.random.default_rng(seed), 1 + seed
    units = 10 ** rng.uniform(-8, 8, size)
    A, data = rng.standard_normal((20, size)), rng.standard_normal(20)
    lower = rng.choice([-np.inf, 0.0, -0.1], size)
    upper, weights = rng.choice([np.inf, 0.1], size), rng.choice([0.0, 4.0], size)
    stacked = np.vstack([A, np.diag(np.sqrt(weights))]), np.append(data, np.zeros(size))
    exact = lsq_linear(*stacked, (lower, upper), "bvls", tol=1e-14).x
    f = tk.trace(lambda x: A @ (x / units) - data, np.zeros(size))
    best = fit(f, bounds=[lower * units, upper * units], prior_precision=weights / units**2)
    assert_allclose(best / units, exact, atol=1e-5)


def test_arrhenius_parameters_in_si_units_take_few_iterations():
    def rates(p):
        return p["A"] * np.exp(-p["E"] / (8.314 * np.linspace(380, 450, 20)))

    data, iterates = rates({"A": 2e6, "E": 7.5e4}), []
    f = tk.trace(lambda p: (rates(p) - data) / 1e-5, {"A": 1e9, "E": 9.5e4})
    assert fit(f, callback=iterates.append) == pytest.approx({"A": 2e6, "E": 7.5e4}, rel=1e-6)
    assert len(iterates) < 150


@pytest.mark.parametrize("root", [np.sqrt, lambda x: np.linalg.cholesky(x * np.eye(1))[0, 0]])
def test_a_trial_point_outside_the_domain_shortens_the_step(root):
    f = tk.trace(lambda x: np.stack([root(x - 5) - 0.1]), 9.0)
    assert fit(f) == pytest.approx(5.01)


@pytest.mark.parametrize("bounds", [None, [-5, 5]])
def test_fewer_residuals_than_controls(bounds):
    f = tk.trace(lambda x: np.stack([x[0] + np.sinh(x[1]) - 2]), np.zeros(3))
    best = fit(f, bounds=bounds)
    assert f(best) == pytest.approx(0, abs=1e-7) and best[2] == 0


def rosenbrock():
    return tk.trace(lambda x: np.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]]), np.array([-1.2, 1]))


def test_equal_bounds_hold_an_entry():
    best = fit(rosenbrock(), bounds=[np.array([0.5, -9]), np.array([0.5, 9])])
    assert best == pytest.approx([0.5, 0.25])


def test_it_says_when_its_iterations_run_out():
    with pytest.warns(RuntimeWarning, match="did not converge in 2 iterations"):
        fit(rosenbrock(), options={"maxiter": 2})


def test_tolerances_among_the_options_are_scipys():
    assert fit(rosenbrock(), options={"gtol": 1e-12}) == pytest.approx([1, 1])


def test_a_fit_on_its_bound_has_a_derivative():
    def best(p):
        f = tk.trace(lambda x: np.stack([x[0] - 2, x[1] - p[1] * x[0]]), np.zeros(2))
        return fit(f, bounds=[None, np.stack([p[0], np.inf])])[1]

    f = tk.trace(best, np.array([1.0, 3.0]))
    assert f(np.array([1.5, 2.0])) == pytest.approx(3)
    assert f.derivative() == pytest.approx([2, 1.5])


@pytest.mark.parametrize(("rows", "columns"), [(201, 201), (2, 501), (100_001, 100)])
def test_a_large_problem_takes_no_bounds(rows, columns):
    with pytest.raises(InputError, match="takes no bounds beside constraints, or in a large"):
        fit(tk.trace(lambda x: x[0] - np.ones(rows), np.zeros(columns)), bounds=[0, 1])


def test_a_small_field_with_a_bounded_number():
    rng = np.random.default_rng(0)
    A, data = rng.standard_normal((20, 61)), rng.standard_normal(20)
    stacked = np.vstack([A, np.eye(60, 61)]), np.append(data, np.zeros(60))
    exact = lsq_linear(*stacked, (np.append(np.full(60, -np.inf), 2), np.inf), "bvls").x
    f = tk.trace(lambda p: A @ np.append(p["m"], p["s"]) - data, {"m": np.zeros(60), "s": 3.0})
    best = fit(f, prior_precision={"m": 1, "s": 0}, bounds={"s": (2, None)})
    assert_allclose([*best["m"], best["s"]], exact, atol=1e-6)


@pytest.mark.parametrize("method", ["Gauss-Newton", "L-BFGS-B"])
def test_a_symmetric_guess_does_not_end_on_its_saddle(method):
    times = np.linspace(0, 3, 20)
    data = np.exp(-0.5 * times) + np.exp(-2 * times)

    def misfit(rates):
        residuals = np.exp(-rates[0] * times) + np.exp(-rates[1] * times) - data
        return residuals if method == "Gauss-Newton" else residuals @ residuals

    best = tk.minimize(tk.trace(misfit, np.ones(2)), method, options={"disp": False})
    assert np.sort(best) == pytest.approx([0.5, 2], rel=1e-4)


def test_many_constraints_need_no_tangent_rule():
    levels = np.linspace(1, 2, 5)
    scaled = tk.primitive(lambda x: levels * x, vjp=lambda g, y, x: g @ levels)
    below = {"type": "ineq", "fun": tk.trace(lambda x: 1 - scaled(x), 0.0)}
    best = tk.minimize(tk.trace(lambda x: (x - 3) ** 2, 0.0), "SLSQP", constraints=below)
    assert best == pytest.approx(0.5)
