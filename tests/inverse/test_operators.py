"""Jacobians and Hessians as linear operators, against closed forms and inside SciPy's solvers."""

import numpy as np
import pytest
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose
from scipy.optimize import least_squares
from scipy.sparse.linalg import cg, eigsh

import tapekit as tk

RNG = np.random.default_rng(0)
A, X1, COLUMNS = RNG.standard_normal((7, 5)), RNG.random(5), RNG.standard_normal((5, 3))


def functionals(way="plain", scale=1.0):
    """r = A exp(x) - 1 and half its square, with x split into a matrix and a float."""
    with tk.push_tape() as tape:
        if way == "checkpointed":
            tape.enable_checkpointing(Revolve(2, 1))
        a, b = tk.array(np.zeros((2, 2))), tk.AdjFloat(0.0)
        r = np.concatenate([a.ravel(), tk.array(b)[None]])
        for step in tape.timestepper([np.exp, lambda x: A @ x - 1]):
            r = step(r)
        outputs = [r[:3], r[3:]], 0.5 * np.sum(r * r)
    pair = [tk.ReducedFunctional(y, [tk.Control(a), tk.Control(b)], scale=scale) for y in outputs]
    pair[0]([X1[:4].reshape(2, 2), X1[4]])
    return pair


JACOBIAN = A * np.exp(X1)
HESSIAN = JACOBIAN.T @ JACOBIAN + np.diag(JACOBIAN.T @ (A @ np.exp(X1) - 1))


@pytest.mark.parametrize("way", ["plain", "checkpointed"])
@pytest.mark.parametrize("given", [COLUMNS, COLUMNS[:, 0], np.arange(5), 1j * COLUMNS + 1])
def test_products(way, given):
    residual, misfit = functionals(way, scale=3.0)
    assert_allclose(residual.jacobian_operator() @ given, 3 * JACOBIAN @ given)
    assert_allclose(residual.jacobian_operator().T @ (A @ given), 3 * JACOBIAN.T @ A @ given)
    assert_allclose(misfit.hessian_operator() @ given, 3 * HESSIAN @ given)
    gauss_newton = residual.hessian_operator(gauss_newton=True)
    assert_allclose(gauss_newton @ given, 9 * JACOBIAN.T @ JACOBIAN @ given)


def test_a_batch_is_one_sweep():
    residual, _ = functionals()
    titles = []

    class Bar:
        iter = iter

        def __init__(self, title):
            titles.append(title)

    residual.tape.progress_bar = Bar
    residual.hessian_operator(gauss_newton=True) @ COLUMNS
    assert titles == ["Evaluating TLM", "Evaluating adjoint"]


def test_an_operator_stays_at_its_point_and_leaves_the_tape_at_its_own():
    residual, misfit = functionals()
    operator = residual.jacobian_operator()
    misfit([np.zeros((2, 2)), 0.0])
    assert_allclose(operator @ COLUMNS, JACOBIAN @ COLUMNS)
    assert_allclose(misfit.derivative()[1], A[:, 4] @ (A.sum(axis=1) - 1))


def test_the_hessian_has_the_weights_of_the_last_derivative_and_products_leave_them():
    residual, _ = functionals()
    weights = np.arange(7.0)
    residual.derivative([weights[:3], weights[3:]])
    residual.jacobian_operator().T @ np.ones(7)
    assert_allclose(residual.hessian_operator() @ np.eye(5), np.diag(JACOBIAN.T @ weights))


def test_scipys_solvers_take_them():
    residual, misfit = functionals()
    normal = JACOBIAN.T @ JACOBIAN
    solution, _ = cg(residual.hessian_operator(gauss_newton=True), X1, rtol=1e-13)
    assert_allclose(solution, np.linalg.solve(normal, X1))
    top = eigsh(misfit.hessian_operator(), 2, which="LA", return_eigenvectors=False)
    assert_allclose(np.sort(top), np.linalg.eigvalsh(HESSIAN)[-2:])


def test_least_squares_with_rejected_steps():
    data = A @ np.exp(X1)
    f = tk.trace(lambda x: A @ np.exp(x) - data, np.full(5, -3.0))
    fit = least_squares(f, np.full(5, -3.0), lambda x: f.jacobian_operator(), (-9, 9), gtol=1e-13)
    assert fit.nfev > fit.njev
    assert_allclose(fit.x, X1, rtol=1e-5)


def test_gauss_newton_of_a_scalar_is_refused():
    with pytest.raises(tk.TapeError, match="residuals"):
        functionals()[1].hessian_operator(gauss_newton=True)
