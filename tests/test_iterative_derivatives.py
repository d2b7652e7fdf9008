"""Tangents and adjoints of iterative solves, where rows differ much in size."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as spla
from numpy.testing import assert_allclose
from solve_checks import recorded

from tapekit.scipy import sparse
from tapekit.scipy.sparse import linalg
from tapekit.solvers import AMG

N = 16
G = sp.diags_array([1.0, -1.0], offsets=[0, 1], shape=(N - 1, N))
K, ENDS, FIRST = np.linspace(1, 2, N - 1), np.r_[1.0, np.zeros(N - 2), 1.0], np.eye(N)[0]
METHODS = "cg", "cgs", "bicgstab", "gmres", "lgmres", "minres"


class OwnCG:
    def setup(self, matrix):
        def solve(b):
            return spla.cg(matrix, b, rtol=1e-6)[0]

        return SimpleNamespace(solve=solve, solve_transposed=solve)


def krylov(name, exact=None):
    return lambda A, b: getattr(linalg, name)(A, b, exact)[0]


SOLVES = {name: krylov(name) for name in METHODS} | {
    "AMG": lambda A, b: linalg.spsolve(A, b, solver=AMG(rtol=1e-6)),
    "own": lambda A, b: linalg.spsolve(A, b, solver=OwnCG()),
}


def bar(k, penalty):
    return (G.T @ sparse.diags_array(k) @ G + sp.diags_array(penalty * ENDS)).tocsr()


def close(found, expected):
    assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("penalty", [1e4, 1e12])
@pytest.mark.parametrize("name", SOLVES)
def test_penalty_rows_at_rest(name, penalty):
    """The load is zero, so that the program's own solve is exact."""
    A = bar(K, penalty)
    influence = np.linalg.solve(A.toarray(), penalty * FIRST)
    close(recorded(lambda b: penalty * SOLVES[name](A, b)[0], np.zeros(N)).derivative(), influence)
    close(recorded(lambda g: SOLVES[name](A, g * penalty * FIRST), 0.0).tlm(1.0), influence)


@pytest.mark.parametrize("name", METHODS)
def test_a_reaction_force_from_a_guess_that_has_converged(name):
    load = np.full(N, 0.01)

    def reaction(solve):
        return recorded(lambda k: 1e8 * solve(bar(k, 1e8), load)[0], K)

    A = bar(K, 1e8).toarray()
    u, w = np.linalg.solve(A, load), np.linalg.solve(A, 1e8 * FIRST)
    f = reaction(krylov(name, u))
    close(f.derivative(), -(G @ u) * (G @ w))
    close(f.hessian(K**2), reaction(linalg.spsolve).hessian(K**2))


@pytest.mark.parametrize("sides", ["rows", "columns", "both"])
@pytest.mark.parametrize("name", METHODS)
def test_uneven_units(name, sides):
    scales = 10.0 ** np.random.default_rng(0).integers(-5, 6, N)
    rows, columns = (np.ones(N) if sides == other else scales for other in ("columns", "rows"))
    A = sp.diags_array(rows) @ bar(K, 1.0) @ sp.diags_array(columns)
    f = recorded(lambda b: columns * SOLVES[name](A, rows * b), np.zeros(N))
    expected = np.linalg.solve(bar(K, 1.0).toarray(), np.ones(N))
    close(f.derivative(adj_input=np.ones(N)), expected)
    close(f.tlm(np.ones(N)), expected)


def test_cg_with_rows_that_were_replaced():
    """The program's load leaves those rows alone, and the adjoint's does not."""
    A = (sp.diags_array(1 - ENDS) @ bar(K, 0.0) + sp.diags_array(ENDS)).tocsr()
    f = recorded(lambda b: np.sum(linalg.cg(A, b)[0]), 1 - ENDS)
    close(f.derivative(), np.linalg.solve(A.toarray().T, np.ones(N)))


def test_a_guess_by_name_is_scipys():
    A, options = bar(K, 1.0), {"x0": "Mb", "M": sp.eye_array(N) / 3, "rtol": 1e-1}
    f = recorded(lambda b: linalg.cg(A, b, **options)[0], FIRST)
    assert_allclose(f(ENDS), spla.cg(A, ENDS, **options)[0], rtol=1e-12)


@pytest.mark.parametrize("name", METHODS)
def test_a_penalty_in_the_load_does_not_end_the_programs_own_solve(name):
    def energy(solve):
        return recorded(lambda k: np.sum(solve(bar(k, 1e10), 1e10 * FIRST) ** 2), K)

    f, exact = energy(SOLVES[name]), energy(linalg.spsolve)
    close(f(K**2), exact(K**2))
    close(f.derivative(), exact.derivative())
