"""`laplace`, against the closed forms of linear Gaussian problems."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from scipy.optimize import curve_fit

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


def with_eigenvalues(values, size=400):
    """Residuals whose Hessian has these eigenvalues, in a random basis, and its covariance."""
    directions = np.linalg.qr(np.random.default_rng(3).standard_normal((size, len(values))))[0]
    design = (directions * np.sqrt(values)).T
    covariance = np.eye(size) - directions * (values / (1 + values)) @ directions.T
    return tk.trace(lambda m: design @ m, np.zeros(size)), covariance


@pytest.mark.parametrize(
    "values",
    [
        1e9 * 0.8 ** np.arange(200),
        50 / np.arange(1, 300) ** 2,
        np.full(100, 7.0),
        np.repeat([1e4, 3, 0.5, 1e-3], 37),
        np.full(400, 2.0),
        np.array([0.004, 0.001]),
    ],
    ids=["fast", "slow", "repeated", "clusters", "full", "faint"],
)
def test_without_a_rank_every_variance_is_right_to_a_percent(values):
    f, covariance = with_eigenvalues(values)
    posterior = tk.laplace(f, 1.0)
    ratios = linalg.eigvalsh(posterior.covariance(), covariance)
    assert 1 - 1e-3 < ratios[0] <= ratios[-1] < 1.0102
    count = np.count_nonzero(values > 0.01)
    assert_allclose(posterior.eigenvalues[:count], values[:count], rtol=1e-3)
    assert len(posterior.eigenvalues) <= max(2 * count, 2)


@pytest.mark.parametrize("values", [10 * 0.7 ** np.arange(60), np.full(40, 7.0)])
def test_a_rank_whose_next_eigenvalue_matters_is_refused(values):
    f, covariance = with_eigenvalues(values)
    enough = np.count_nonzero(values > 0.05)
    for rank in (1, 8, enough - 1):
        with pytest.raises(tk.TapeError, match=f"rank={rank} is too low.*Leave out rank"):
            tk.laplace(f, 1.0, rank)
    posterior = tk.laplace(f, 1.0, enough)
    assert_allclose(posterior.eigenvalues, values[:enough], rtol=1e-6)
    assert_allclose(posterior.variance(), covariance.diagonal(), rtol=0.05)


def test_eigenvectors_and_the_covariances_action():
    posterior = tk.laplace(record()[0], PRIOR)
    assert posterior.eigenvectors.shape == (OBSERVED, SIDE, SIDE)
    vectors = posterior.eigenvectors.reshape(OBSERVED, SIZE).T
    assert_allclose(B.T @ B @ vectors, PRIOR @ vectors * posterior.eigenvalues, atol=1e-8)
    assert_allclose(vectors.T @ PRIOR @ vectors, np.eye(OBSERVED), atol=1e-10)
    operator, loads = posterior.covariance_operator(), RNG.standard_normal((SIZE, 2))
    assert_allclose((B.T @ B + PRIOR) @ (operator @ loads), loads, atol=1e-8)
    assert_allclose(operator.T @ loads[:, 0], (operator @ loads)[:, 0])


@pytest.mark.parametrize("count", [2, 3 * SIZE])
def test_the_variance_of_a_prediction_is_taken_at_the_mean(count):
    misfit, mean = record()[0], np.linspace(0, 1, SIZE)
    misfit(mean.reshape(SIDE, SIDE))
    posterior, design = tk.laplace(misfit, PRIOR), RNG.standard_normal((count, SIZE))
    jacobian = design * np.exp(mean)
    expected = np.diag(jacobian @ np.linalg.solve(B.T @ B + PRIOR, jacobian.T))

    def predicted(m):
        return design @ np.exp(m.ravel())

    elsewhere = tk.trace(predicted, np.zeros((SIDE, SIDE)))
    for prediction in (predicted, elsewhere):
        assert_allclose(posterior.variance(prediction), expected, rtol=1e-8)
    assert not elsewhere.controls[0].tape_value().any()
    with pytest.raises(tk.TapeError, match="A prediction has controls of shapes"):
        posterior.variance(tk.trace(np.sum, np.zeros(3)))


TIMES = np.linspace(0, 2e5, 15)


def decay():
    """Its parameters are in very different units."""
    data = 3e8 * np.exp(-1e-5 * TIMES)

    def residuals(p):
        return (p["size"] * np.exp(-p["rate"] * TIMES) - data) / 1e6

    return tk.trace(residuals, {"size": 3e8, "rate": 1e-5}), data


def test_few_parameters_need_no_prior_and_have_correlations():
    f, data = decay()
    _, covariance = curve_fit(
        lambda t, a, b: a * np.exp(-b * t), TIMES, data, [3e8, 1e-5], np.full(15, 1e6), True
    )
    deviations = np.sqrt(covariance.diagonal())
    for posterior in (tk.laplace(f), pickle.loads(pickle.dumps(tk.laplace(f)))):
        assert posterior.mean == {"size": 3e8, "rate": 1e-5}
        assert_allclose(list(posterior.variance().values()), deviations**2, rtol=1e-5)
        assert_allclose(posterior.covariance(), covariance, rtol=1e-5)
        assert_allclose(posterior.correlation(), covariance / np.outer(*[deviations] * 2), 1e-5)
        assert_allclose(posterior.sample(20_000, 0)["rate"].std(), deviations[1], rtol=0.03)
        swapped = tk.trace(lambda p: p["size"] / p["rate"], {"rate": 1.0, "size": 1.0})
        slope = np.array([1e5, -3e18])
        assert posterior.variance(swapped) == pytest.approx(slope @ covariance @ slope, rel=1e-5)


@pytest.mark.parametrize(
    ("misfit", "words"),
    [
        (lambda p: TIMES * p["a"] * p["b"] + p["c"], "not determine a combination of a, b, so"),
        (lambda p: TIMES * p["a"] + p["c"] + 0 * p["b"], "not determine b, so"),
        (lambda p: p["a"] ** 2 + p["b"] ** 2 - p["c"] ** 2, "curves downwards along c"),
    ],
)
def test_without_a_prior_a_parameter_that_is_not_determined_is_named(misfit, words):
    with pytest.raises(tk.TapeError, match=words):
        tk.laplace(tk.trace(misfit, {"a": 1.0, "b": 2.0, "c": 3.0}))


def test_a_field_needs_a_prior():
    with pytest.raises(tk.TapeError, match="up to 2,000 parameters"):
        tk.laplace(tk.trace(np.sin, np.zeros(5000)))


@pytest.mark.parametrize("prior", [PRIOR, tk.bilaplacian(PRIOR, 2 * PRIOR)])
def test_a_pickle_holds_no_tape(prior):
    posterior = tk.laplace(record()[0], prior)
    data = pickle.dumps(posterior)
    assert b"tapekit.tape" not in data
    for copy in (pickle.loads(data), deepcopy(posterior)):
        assert_allclose(copy.variance(), posterior.variance())
        assert_allclose(copy.sample(2, 0), posterior.sample(2, 0))
    operator = pickle.loads(pickle.dumps(posterior.covariance_operator()))
    assert_allclose(operator @ np.ones(SIZE), posterior.covariance().sum(axis=1), atol=1e-12)


def test_a_taped_prior_is_not_lost():
    with tk.push_tape():
        weight = tk.array(2.0)
        J = np.sum(tk.laplace(record()[0], weight * np.ones(SIZE)).variance()) + weight
    with pytest.raises(tk.TapeError, match="Such a result is not recorded"):
        tk.ReducedFunctional(J, tk.Control(weight))
