"""`minimize` with a prior, Gauss-Newton, and priors that are operators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from scipy.optimize import least_squares
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import tapekit as tk
from benchmarks.inverse_models import QUIET, Aquifer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SIZE, RNG = 40, np.random.default_rng(2)
B, DATA, MEAN = (RNG.standard_normal(shape) for shape in ((7, SIZE), 7, SIZE))
M = sparse.diags_array([1.0, 4.0, 1.0], offsets=[-1, 0, 1], shape=(SIZE, SIZE)) / 6
A = sparse.diags_array([-2.0, 4.0, -1.5], offsets=[-1, 0, 1], shape=(SIZE, SIZE)) + 0.2 * M
R = A.T @ np.linalg.solve(M.toarray(), A.toarray())
PRIORS = {
    "dense": R,
    "an operator": LinearOperator(R.shape, lambda v: R @ v),
    "a product": aslinearoperator(A.T) @ aslinearoperator(linalg.inv(M.toarray()) @ A),
    "bilaplacian": tk.bilaplacian(A, M),
    "bilaplacian of lists": tk.bilaplacian(A.toarray().tolist(), M.toarray().tolist()),
}
COVARIANCE = np.linalg.inv(B.T @ B + R)
BEST = COVARIANCE @ (B.T @ DATA + R @ MEAN)


def residuals():
    return tk.trace(lambda m: B @ m - DATA, np.zeros(SIZE))


@pytest.mark.parametrize("name", PRIORS)
def test_each_form_gives_the_closed_form(name):
    f, prior = residuals(), PRIORS[name]
    best = tk.minimize(f, "Gauss-Newton", prior_precision=prior, prior_mean=MEAN, options=QUIET)
    assert_allclose(best, BEST, atol=1e-7)
    posterior = tk.laplace(f, prior)
    assert_allclose(posterior.mean, best)
    assert_allclose(posterior.variance(), COVARIANCE.diagonal(), rtol=1e-9)
    assert_allclose(posterior.covariance(), COVARIANCE, atol=1e-9)


@pytest.mark.parametrize("name", ["an operator", "bilaplacian"])
@pytest.mark.parametrize("bounds", [None, [-100, 100]])
def test_an_operator_as_the_inner_product(name, bounds):
    f = tk.trace(lambda m: np.sum((B @ m - DATA) ** 2) + (m - MEAN) @ R @ (m - MEAN), 0 * MEAN)
    best = tk.minimize(f, bounds=bounds, inner_product=PRIORS[name], options=QUIET)
    assert_allclose(best, BEST, atol=1e-4)


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "gauss-newton-cg"])
def test_any_method_takes_residuals_or_a_likelihood_with_a_prior(method):
    prior = {"prior_precision": R, "prior_mean": MEAN.tolist(), "options": QUIET}
    assert_allclose(tk.minimize(residuals(), method, **prior), BEST, atol=1e-5)
    if "gauss" not in method:
        likelihood = tk.trace(lambda m: -0.5 * np.sum((B @ m - DATA) ** 2), np.zeros(SIZE))
        assert_allclose(tk.minimize(likelihood, method, -1, **prior), BEST, atol=1e-5)


def test_named_parameters_have_a_prior_each():
    f = tk.trace(lambda p: B @ p["field"] + p["offset"] - DATA, {"field": 0 * MEAN, "offset": 0.0})
    prior = {"offset": 3.0, "field": PRIORS["bilaplacian"]}
    best = tk.minimize(
        f, "Gauss-Newton", prior_precision=prior, prior_mean={"offset": 1.0}, options=QUIET
    )
    design = np.column_stack([B, np.ones(7)])
    covariance = np.linalg.inv(design.T @ design + linalg.block_diag(R, 3))
    expected = covariance @ (design.T @ DATA + 3 * np.eye(SIZE + 1)[-1])
    assert_allclose(np.append(*best.values()), expected, atol=1e-7)
    assert_allclose(np.append(*tk.laplace(f, prior).variance().values()), covariance.diagonal())


def test_a_curve_fit_without_a_prior():
    t = np.linspace(0, 3, 20)
    data = 2 * np.exp(-0.7 * t) + 0.05 * np.cos(9 * t)

    def misfit(p):
        return p[0] * np.exp(-p[1] * t) - data

    found = tk.minimize(tk.trace(misfit, np.zeros(2)), "Gauss-Newton", options=QUIET)
    assert_allclose(found, least_squares(misfit, [1, 1], xtol=1e-14, ftol=1e-14).x, rtol=1e-6)


def test_hessian_actions_do_not_grow_with_the_mesh():
    counts = []
    for model in (Aquifer(33), Aquifer(129)):
        (f, count), prior = model.residuals(), tk.bilaplacian(model.A, model.M)
        best = tk.minimize(f, "Gauss-Newton", prior_precision=prior, options=QUIET)
        counts.append(count["actions"])
        slope = prior @ best
        assert np.linalg.norm(f.derivative(f(best)) + slope) < 1e-2 * np.linalg.norm(slope)
    assert counts[1] <= 1.3 * counts[0] < 350


def test_a_large_operator_needs_only_products_beside_an_inner_product():
    size = 30_000
    f, prior = tk.trace(lambda m: m - 3, np.zeros(size)), LinearOperator((size, size), np.copy)
    with pytest.raises(tk.TapeError, match=r"limit is 20,000.*bilaplacian"):
        tk.minimize(f, "Gauss-Newton", prior_precision=prior)
    best = tk.minimize(f, "Gauss-Newton", prior_precision=prior, inner_product=1, options=QUIET)
    assert_allclose(best, 1.5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"method": "L-BFGS-B"}, 'method="Gauss-Newton"'),
        ({"scale": -1}, "no maximum"),
        ({"prior_mean": 1.0}, "needs a prior_precision"),
        ({"prior_precision": 1.0, "prior_mean": np.ones(3)}, "prior_mean .* has shape"),
        ({"prior_precision": aslinearoperator(np.eye(3))}, "has shape"),
        ({"prior_precision": aslinearoperator(A)}, "symmetric"),
        ({"prior_precision": aslinearoperator(-R)}, "positive definite"),
        ({"prior_precision": tk.bilaplacian(np.ones((SIZE, SIZE)), M)}, "must be regular"),
        ({"prior_precision": tk.bilaplacian(A, -M)}, "mass matrix"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(tk.TapeError, match=words):
        tk.minimize(residuals(), **{"method": "Gauss-Newton", **arguments})


def test_gauss_newton_refuses_a_scalar():
    with pytest.raises(tk.TapeError, match="functional of the residuals"):
        tk.minimize(tk.trace(lambda m: m @ m, np.ones(2)), "Gauss-Newton")


def test_a_stiffness_matrix_alone_is_no_prior():
    model = Aquifer(9)
    with pytest.raises(tk.TapeError, match="must be regular"):
        tk.laplace(model.residuals()[0], tk.bilaplacian(model.A - 0.5 * model.M, model.M))


def test_an_array_of_one_entry_beside_a_prior_is_refused():
    def best(objective):
        f = tk.trace(objective, np.zeros(1))
        return tk.minimize(f, prior_precision=2.0, options={"disp": False})

    with pytest.raises(tk.TapeError, match="the objective or a residual"):
        best(lambda m: (m - 1) ** 2 + 1)
    assert best(lambda m: np.sum((m - 1) ** 2 + 1)) == pytest.approx([0.5])


def test_the_remedy_for_a_semidefinite_prior_works():
    difference, data = np.diff(np.eye(3), axis=0), np.arange(3.0)
    stiffness, f = difference.T @ difference, tk.trace(lambda m: m - data, np.zeros(3))
    with pytest.raises(tk.TapeError, match="add a small multiple of the identity"):
        tk.minimize(f, "Gauss-Newton", prior_precision=stiffness)
    best = tk.minimize(f, "Gauss-Newton", prior_precision=stiffness + 1e-8 * np.eye(3))
    assert best == pytest.approx(np.linalg.solve(np.eye(3) + stiffness, data))
