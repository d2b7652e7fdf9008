"""Data that outweighs a prior by many digits, and controls that have no prior."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapekit as tk
from tapekit.errors import SolveError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

QUIET = {"disp": False}
RNG = np.random.default_rng(0)
BLUR = np.exp(-(np.subtract.outer(np.linspace(0, 1, 30), np.linspace(0, 1, 80)) ** 2) / 0.01)
SLOPES, DATA = 1e5 * RNG.standard_normal(30), RNG.standard_normal(30)
JACOBIAN = np.column_stack([BLUR, SLOPES])


def field_and_number():
    return tk.trace(lambda p: BLUR @ p["m"] + SLOPES * p["s"] - DATA, {"m": np.zeros(80), "s": 0.0})


@pytest.mark.parametrize("precision", [1e6, 1.0, 1e-4, 1e-10, 0])
def test_a_vague_prior_on_one_control(precision):
    covariance = np.linalg.inv(JACOBIAN.T @ JACOBIAN + np.diag([1.0] * 80 + [precision]))
    f, prior = field_and_number(), {"m": 1.0, "s": precision}
    best = tk.minimize(f, "Gauss-Newton", prior_precision=prior, options=QUIET)
    exact = covariance @ JACOBIAN.T @ DATA
    assert_allclose(best["m"], exact[:80], atol=1e-3)
    assert best["s"] == pytest.approx(exact[80], rel=1e-2)
    posterior = tk.laplace(f, prior)
    variance, units = posterior.variance(), np.eye(81)
    assert_allclose([*variance["m"], variance["s"]], covariance.diagonal(), rtol=1e-2)
    assert_allclose(
        posterior.covariance_operator() @ units[80], covariance[80], rtol=5e-2, atol=1e-9
    )
    predicted = posterior.variance(lambda p: BLUR[9] @ p["m"])
    assert predicted == pytest.approx(BLUR[9] @ covariance[:80, :80] @ BLUR[9], rel=1e-2)


def graded(size, count, largest):
    """A Jacobian `u * s @ v.T`, of which only `count` singular values are not zero."""
    rng = np.random.default_rng(size)
    u, v = (np.linalg.qr(rng.standard_normal((n, n)))[0] for n in (count, size))
    s = np.geomspace(largest, 0.1, count)
    return u * s @ v[:, :count].T, u, np.append(s, np.zeros(size - count)), v


@pytest.mark.parametrize("largest", [1e3, 1e6, 1e9])
@pytest.mark.parametrize("size", [20, 90, 510])
def test_precise_data(size, largest):
    J, u, s, v = graded(size, 20, largest)
    data = J @ np.cos(np.arange(size))
    f = tk.trace(lambda m: J @ m - data, np.zeros(size))
    best = tk.minimize(f, "Gauss-Newton", prior_precision=1.0, options=QUIET)
    assert_allclose(best, v[:, :20] @ (u.T @ data * (s / (1 + s**2))[:20]), atol=1e-3)
    assert_allclose(tk.laplace(f, 1.0).variance(), v**2 @ (1 / (1 + s**2)), rtol=1e-2)


@pytest.mark.parametrize(("method", "largest"), [("Gauss-Newton", 1e5), ("BFGS", 1e3)])
def test_a_few_correlated_parameters_without_a_prior(method, largest):
    J, truth = graded(12, 12, largest)[0], np.cos(np.arange(12))
    combined = (lambda r: r) if method == "Gauss-Newton" else (lambda r: r @ r)
    f = tk.trace(lambda m: combined(J @ (m - truth)), np.zeros(12))
    assert_allclose(tk.minimize(f, method, options=QUIET), truth, atol=1e-3)


def test_products_that_are_too_inexact_are_refused():
    J = graded(40, 20, 1e5)[0]
    rounded = tk.primitive(
        lambda m: J @ m,
        jvp=lambda t, y, m: J @ t,
        vjp=lambda g, y, m: (g.astype("f4") @ J.astype("f4")).astype(float),
    )
    with pytest.raises(SolveError, match=r"too inexact|rounding error"):
        tk.laplace(tk.trace(lambda m: 1e4 * rounded(m), np.zeros(40)), 1.0)


@pytest.mark.parametrize(
    ("residuals", "named"),
    [
        (lambda m, a, b: m + a, "determine control 2"),
        (lambda m, a, b: m + a + b, "a combination of control 1, control 2"),
    ],
)
def test_what_neither_prior_nor_data_determines_is_named(residuals, named):
    f = tk.trace(lambda m, a, b: residuals(m, a, b) + 0 * b, [np.zeros(3), 0.0, 0.0])
    with pytest.raises(SolveError, match=named):
        tk.laplace(f, [1.0, 0, 0])


def test_an_inner_product_with_a_zero_is_refused():
    with pytest.raises(tk.TapeError, match="positive definite"):
        tk.minimize(tk.trace(lambda m: m @ m, np.ones(2)), inner_product=np.array([1.0, 0.0]))
