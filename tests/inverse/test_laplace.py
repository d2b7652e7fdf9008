"""A linear Gaussian problem, whose posterior has a closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

import tapekit as tk
from benchmarks.workloads import grid_gradient

SIDE, OBSERVED = 13, 6
SIZE = SIDE**2
RNG = np.random.default_rng(1)
B, DATA = 5 * RNG.standard_normal((OBSERVED, SIZE)), RNG.standard_normal(OBSERVED)
G = grid_gradient(SIDE)
PRIOR = sparse.csr_array(0.05 * G.T @ G + sparse.eye_array(SIZE))


def record():
    with tk.push_tape():
        m = tk.array(np.zeros((SIDE, SIDE)))
        r = B @ m.ravel() - DATA
        misfit = 0.5 * r @ r
        total = misfit + 0.5 * m.ravel() @ (PRIOR @ m.ravel())
    return [tk.ReducedFunctional(output, tk.Control(m)) for output in (r, misfit, total)]


def test_minimize_and_laplace_match_the_closed_form():
    _, misfit, total = record()
    covariance = np.linalg.inv(B.T @ B + PRIOR)
    mean = covariance @ B.T @ DATA
    assert_allclose(tk.minimize(total).ravel(), mean, atol=1e-5 * abs(mean).max())
    posterior = tk.laplace(misfit, prior_precision=PRIOR, rank=OBSERVED + 4)
    exact = linalg.eigvalsh(B.T @ B, PRIOR.toarray())[::-1][: OBSERVED + 4]
    assert_allclose(posterior.eigenvalues, exact, atol=1e-8)
    assert_allclose(posterior.variance(), np.diag(covariance).reshape(SIDE, SIDE), rtol=1e-9)
    draws = posterior.sample(20_000, rng=0)
    assert draws.shape == (20_000, SIDE, SIDE)
    white = (draws.reshape(-1, SIZE) - mean) @ np.linalg.cholesky(B.T @ B + PRIOR)
    assert_allclose(white.T @ white / len(white), np.eye(SIZE), atol=0.04)


@pytest.mark.parametrize(
    ("prior", "dense"),
    [
        (2, 2 * np.eye(SIZE)),
        (np.arange(1, SIZE + 1).reshape(SIDE, SIDE), np.diag(np.arange(1.0, SIZE + 1))),
        (PRIOR.toarray().tolist(), PRIOR.toarray()),
        (sparse.lil_matrix(PRIOR), PRIOR.toarray()),
    ],
    ids=["number", "diagonal", "lists", "lil"],
)
@pytest.mark.parametrize("rank", [OBSERVED, 1000])
def test_forms_of_the_prior_with_residuals(prior, dense, rank):
    posterior = tk.laplace(record()[0], prior, rank)
    assert_allclose(posterior.variance().ravel(), np.diag(np.linalg.inv(B.T @ B + dense)))


def test_several_controls_have_a_prior_each():
    f = tk.trace(lambda a, b: 0.5 * (a[0] + 2 * a[1] + b) ** 2, [[0.0, 0.0], 0.0])
    posterior = tk.laplace(f, [[[2, 1], [1, 2]], 4], rank=1)
    precision = np.outer([1, 2, 1], [1, 2, 1]) + linalg.block_diag([[2, 1], [1, 2]], 4)
    assert_allclose(np.append(*posterior.variance()), np.diag(np.linalg.inv(precision)))
    assert [part.shape for part in posterior.sample(3)] == [(3, 2), (3,)]


def test_data_that_says_nothing_leaves_the_prior():
    f = tk.trace(np.sum, np.zeros(SIZE))
    assert_allclose(tk.laplace(f, PRIOR, 3).variance(), np.diag(np.linalg.inv(PRIOR.toarray())))


@pytest.mark.parametrize(
    "prior",
    [-1.0, [[1, 2], [2, 1]], [[1, 1], [1, 1]], [[2, 1], [0, 2]], [np.nan, 1], np.eye(3), "wide"],
)
def test_a_bad_prior_is_refused(prior):
    with pytest.raises(tk.TapeError, match="prior_precision"):
        tk.laplace(tk.trace(lambda x: x @ x, np.zeros(2)), prior, 1)


def test_a_point_that_is_no_minimum_is_refused():
    with pytest.raises(tk.TapeError, match="no minimum here"):
        tk.laplace(tk.trace(lambda x: -x @ x, np.zeros(2)), 1.0, 2)


def test_a_prior_that_is_all_but_flat_leaves_the_variance_of_the_data():
    design = B[:, :3]
    posterior = tk.laplace(tk.trace(lambda x: design @ x, np.zeros(3)), 1e-16, 3)
    assert_allclose(posterior.variance(), np.diag(np.linalg.inv(design.T @ design)), rtol=1e-10)
