"""Singular systems under solvers that show no pivots, and converge all the same."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose
from test_singular_solves import (
    DIRECTION,
    EYE,
    LAPLACE,
    LOAD,
    POINT,
    SHAPES,
    SWEEPS,
    WAVE,
    G,
    assert_right,
    centred,
    differences,
    functional,
    least_squares,
    stiffness,
)

import tapekit as tk
from tapekit.errors import SolveError
from tapekit.scipy import sparse
from tapekit.scipy.sparse import linalg
from tapekit.solvers import AMG


class LeastSquares:
    calls = 0

    def setup(self, matrix):
        def solve(A, b):
            self.calls += 1
            return least_squares(A, b)

        return SimpleNamespace(
            solve=partial(solve, matrix), solve_transposed=partial(solve, matrix.T)
        )


def free(A):
    return linalg.LinearOperator(A.shape, matvec=lambda v: A @ v, dtype=A.dtype)


def jacobi(A):
    return sparse.diags_array(1 / A.diagonal())


TIGHT = {"rtol": 1e-11, "atol": 1e-13}
KRYLOV = {
    "cg": lambda A, b: linalg.cg(A, b, **TIGHT)[0],
    "bicgstab": lambda A, b: linalg.bicgstab(A, b, **TIGHT)[0],
    "gmres with M": lambda A, b: linalg.gmres(A, b, M=jacobi(A), **TIGHT)[0],
    "matrix-free gmres": lambda A, b: linalg.gmres(free(A), b, **TIGHT)[0],
}
SOLVERS = KRYLOV | {
    "cg with a guess": lambda A, b: linalg.cg(A, b, x0=A.diagonal(), **TIGHT)[0],
    "matrix-free minres": lambda A, b: linalg.minres(free(A), b, rtol=1e-13)[0],
    "AMG": partial(linalg.spsolve, solver=AMG()),
    "the user's": partial(linalg.spsolve, solver=LeastSquares()),
}
UNFELT = "gradient", "load that starts at zero", "complex load", "projection", "unsymmetric"


@pytest.mark.parametrize("name", UNFELT)
@pytest.mark.parametrize("solver", ["bicgstab", "gmres with M", "matrix-free gmres"])
def test_what_does_not_feel_the_null_space_is_right(solver, name):
    assert_right(name, KRYLOV[solver], rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver(solver, moves):
    def model(m, solve, finish):
        scales = 2 + moves * np.sin(m[0] + WAVE)  # The null vector is their reciprocal.
        A = sparse.diags_array(scales) @ stiffness(m) @ sparse.diags_array(scales)
        return finish(scales * solve(A, scales * LOAD))[3]

    f = functional(lambda m: model(m, SOLVERS[solver], centred))
    slopes = differences(lambda m: model(m, least_squares, centred), POINT)
    f(POINT)
    assert_allclose(f.derivative(), slopes, rtol=1e-6)
    assert_allclose(f.tlm(DIRECTION), slopes @ DIRECTION, rtol=1e-6)
    felt = functional(lambda m: model(m, SOLVERS[solver], lambda u: u))
    for sweep in ("value", "gradient", "tangent", "Hessian action"):
        with pytest.raises(SolveError, match="which of its solutions"):
            SWEEPS[sweep](felt)


@pytest.mark.parametrize("sweep", SWEEPS)
@pytest.mark.parametrize("solver", ["gmres with M", "matrix-free gmres"])
def test_every_sweep(solver, sweep):
    def model(m, finish=centred, solve=KRYLOV[solver]):
        return np.sum(finish(solve(stiffness(m), LOAD)) ** 2)

    def pinned(A, b):
        return linalg.spsolve(A + sp.diags_array(np.eye(len(b))[0]), b)

    run, regular = SWEEPS[sweep], functional(lambda m: model(m, solve=pinned))
    assert_allclose(run(functional(model)), run(regular), rtol=1e-7, atol=1e-7)
    with pytest.raises(SolveError, match="singular"):
        run(functional(lambda m: model(m, lambda u: u)))


@pytest.mark.parametrize("solver", KRYLOV)
def test_a_control_that_unbalances_the_load(solver):
    f = functional(lambda m: LOAD @ KRYLOV[solver](LAPLACE, LOAD + m[0] * (1 + WAVE)))
    for sweep in ("gradient", "tangent"):
        with pytest.raises(SolveError, match="unbalances"):
            SWEEPS[sweep](f)


@pytest.mark.parametrize("part", [np.real, np.imag])
def test_either_part_of_a_complex_solution_feels_it(part):
    f = functional(lambda m: part(KRYLOV["cg"](stiffness(m), (1 + 2j) * LOAD))[3])
    with pytest.raises(SolveError, match="which of its solutions"):
        f.tlm(DIRECTION)


def test_a_larger_null_space_in_the_same_pattern():
    """The second matrix falls into two bodies, whose levels are free one by one."""
    left = np.arange(len(WAVE)) < 10
    load = G.T @ ((G @ left == 0) * SHAPES[:, 0])

    def model(m):
        matrices = (G.T @ sparse.diags_array(np.exp(m[0]) * k) @ G for k in links)
        return sum(centred(KRYLOV["cg"](A, load))[3] for A in matrices)

    links = np.ones(len(SHAPES)), 1.0 * (G @ left == 0)
    with pytest.raises(SolveError, match="which of its solutions"):
        functional(model)(POINT)


@pytest.mark.parametrize("rtol", [1e-5, 1e-10])
@pytest.mark.parametrize("schedule", [None, partial(Revolve, 60, 4)])
def test_a_long_loop_of_warm_starts(schedule, rtol):
    def model(m, solve, steps=iter):
        v, p = SHAPES @ (1 + m), np.zeros(len(WAVE))
        for _ in steps(range(60)):
            v = v + 0.02 * np.sin(v) + 0.1 * SHAPES[:, 0]
            p = solve(G.T @ v, p)
            v = v - G @ p
        return np.sum(v**2)

    def warm(b, p):
        return linalg.cg(LAPLACE, b, x0=p, rtol=rtol)[0]

    def taped(m):
        return model(m, warm, tk.get_working_tape().timestepper)

    f = functional(taped, schedule=schedule and schedule())
    slopes = differences(lambda m: model(m, lambda b, _: least_squares(LAPLACE, b)), POINT)
    f(POINT)
    assert_allclose(f.derivative(), slopes, rtol=max(100 * rtol, 1e-6))


@pytest.mark.parametrize("solver", ["cg", "AMG", "the user's"])
def test_a_weak_spring_is_no_null_space(solver):
    def model(m, solve):
        return solve(stiffness(m) + 1e-9 * EYE, LOAD + 1e-9)[3]

    f = functional(lambda m: model(m, SOLVERS[solver]))
    assert_allclose(f(POINT), model(POINT, sp.linalg.spsolve), rtol=1e-5)


@pytest.mark.parametrize(("power", "searches"), [(1, 0), (2, 1)])
def test_a_regular_matrix_is_searched_once_unless_it_is_dominant(power, searches):
    solver, anchor = LeastSquares(), sp.diags_array(np.eye(len(WAVE))[0])
    A = sp.linalg.matrix_power(LAPLACE + anchor, power)
    f = functional(lambda m: linalg.spsolve(np.exp(m[0]) * A, LOAD, solver=solver)[3])
    assert solver.calls == 1 + searches
    f(POINT), f.derivative()
    assert solver.calls == 3 + searches


@pytest.mark.parametrize("bodies", [1, 3])
def test_a_solver_whose_choice_rounding_decides(bodies):
    """As a multigrid cycle's does, when it inverts a singular coarse matrix."""

    class Erratic:
        def setup(self, matrix):
            def solve(b):
                x = least_squares(matrix, b)
                return x + np.repeat(np.sin(1e15 * x[:bodies]), len(WAVE))

            return SimpleNamespace(solve=solve, solve_transposed=solve)

    def model(m, finish):
        A = sparse.block_diag([stiffness(m)] * bodies, "csr")
        return finish(linalg.spsolve(A, np.tile(LOAD, bodies), solver=Erratic())[: len(WAVE)])[3]

    f = functional(lambda m: model(m, centred))
    assert_allclose(f(POINT), least_squares(stiffness(POINT), LOAD)[3])
    with pytest.raises(SolveError, match="which of its solutions"):
        functional(lambda m: model(m, lambda u: u))(POINT)


@pytest.mark.parametrize(("size", "contrast"), [(257, 1), (65, 1e6)])
def test_multigrid_on_a_large_free_body(size, contrast):
    line = sp.diags_array([1.0, -1], offsets=[0, 1], shape=(size - 1, size))
    same = sp.eye_array(size)
    steps = sp.vstack([sp.kron(line, same, "csr"), sp.kron(same, line, "csr")], format="csr")
    inside = np.abs(np.indices((size, size)) / size - 0.5).max(axis=0).ravel() < 0.25
    A = steps.T @ sp.diags_array(np.where(abs(steps) @ inside == 2, contrast, 1.0)) @ steps
    load = A @ np.random.default_rng(0).standard_normal(size**2)
    f = functional(lambda m: linalg.spsolve(np.exp(m[0]) * A, load, solver=AMG())[-1])
    with pytest.raises(SolveError, match="which of its solutions"):
        f(POINT)


@pytest.mark.parametrize("wrap", [lambda A: A, free])
def test_a_solver_that_fails_in_the_search(wrap):
    """One iteration solves for an eigenvector, and ten do not solve for a random load."""
    mode = np.linalg.eigh(LAPLACE.toarray())[1][:, 1]

    def model(m, finish):
        u, _ = linalg.gmres(wrap(np.exp(m[0]) * LAPLACE), mode, restart=1, maxiter=1)
        return finish(u)[3]

    expected = least_squares(LAPLACE, mode)[3] * np.exp(-POINT[0])
    assert_allclose(functional(lambda m: model(m, centred))(POINT), expected)
    with pytest.raises(SolveError, match="which of its solutions"):
        functional(lambda m: model(m, lambda u: u))(POINT)


@pytest.mark.parametrize("solver", [*SOLVERS, "matrix-free with M"])
def test_a_matrix_that_turns_singular(solver):
    def with_M(A, b):
        return linalg.cg(free(A), b, M=jacobi(A), **TIGHT)[0]

    def model(m):
        return SOLVERS.get(solver, with_M)(stiffness(m) + m[0] * EYE, LOAD)[3]

    f, point = functional(model, np.ones(3)), np.array([0.0, 1, 1])
    with pytest.raises(SolveError, match="had none when it was recorded"):
        f(point)
        assert "with M" not in solver  # Its replay has raised.
        f.tlm(DIRECTION)
    assert_allclose(f(POINT), least_squares(stiffness(POINT) + POINT[0] * EYE, LOAD)[3], rtol=1e-8)
