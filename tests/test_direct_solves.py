"""What every back end of `Direct` owes: accuracy, one analysis, and memory that is given back."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import tapekit as tk
from tapekit.errors import SolveError
from tapekit.ops.sparse_pattern import split
from tapekit.scipy import sparse
from tapekit.solvers import Direct, direct, pardiso, supernodal
from tapekit.solvers.factor import Factor

SIDE = 9
SIZE = SIDE**3
LINE, SAME = sp.diags_array([1.0, -1], offsets=[0, -1], shape=(SIDE + 1, SIDE)), sp.eye_array(SIDE)
AXES = (LINE, SAME, SAME), (SAME, LINE, SAME), (SAME, SAME, LINE)
G = sp.vstack([sp.kron(sp.kron(x, y, "csr"), z, "csr") for x, y, z in AXES], format="csr")
LAPLACE, EYE = (G.T @ G).tocsr(), sp.eye_array(SIZE)
SKEW = sp.triu(LAPLACE, 1) - sp.tril(LAPLACE, -1)


def with_random_entries(seed, is_symmetric):
    """Its diagonal is of no use, so a solver that pivots within supernodes has to perturb."""
    A, random = LAPLACE.copy(), np.random.default_rng(seed)
    A.data = random.standard_normal(A.nnz) * 10 ** random.uniform(-2, 2, A.nnz)
    A.setdiag(1e-9 * A.diagonal())
    A[0, 0] = 1  # The grid has an odd number of points.
    return A + A.T if is_symmetric else A


MATRICES = {
    "definite": lambda: LAPLACE,
    "negative definite": lambda: -LAPLACE,
    "indefinite": lambda: LAPLACE - 4.1 * EYE,
    "a leading block is singular": lambda: LAPLACE - sp.diags(6 - 0.1 * (np.arange(SIZE) > 300)),
    "unsymmetric": lambda: LAPLACE + 0.7 * SKEW,
    "nearly symmetric": lambda: LAPLACE + 1e-10 * SKEW,
    "skew above all": lambda: 1e-3 * LAPLACE + SKEW,
    "complex symmetric": lambda: LAPLACE - (2 + 0.1j) * EYE,
    "Hermitian": lambda: LAPLACE + 0.2j * SKEW,
    "saddle point": lambda: sp.block_array([[sp.eye_array(G.shape[0]), G], [G.T, None]]),
    "penalty": lambda: LAPLACE + 0.1 * SKEW + sp.diags_array(1e30 * (np.arange(SIZE) < 50)),
    "tiny": lambda: 1e-150 * (LAPLACE - EYE),
    "random symmetric": lambda: with_random_entries(0, True),
    "random": lambda: with_random_entries(1, False),
}


def assert_solves(factors, A):
    b = np.random.default_rng(0).standard_normal((A.shape[0], 3)).astype(A.dtype)
    for solve, matrix in ((factors.solve, A), (factors.solve_transposed, A.T)):
        for load in (b, b[:, 1]):
            x = solve(load)
            assert (
                abs(load - matrix @ x) <= 1e-12 * (abs(matrix) @ np.full(x.shape, abs(x).max()))
            ).all()


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("name", MATRICES)
def test_solves_are_backward_stable(name):
    A = sp.csr_array(MATRICES[name]())
    assert_solves(Direct().setup(A), A)


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("first", ["definite", "indefinite", "complex symmetric", "random"])
def test_factors_of_one_pattern_live_side_by_side(first):
    """The analysis has seen the values of the first alone."""
    names = [first, *(name for name in MATRICES if name != "saddle point")]
    pattern, matrices = split(LAPLACE)[0], [sp.csr_array(MATRICES[name]()) for name in names]
    factors = [Factor(pattern, A[pattern.rows, pattern.indices]) for A in matrices]
    for factor, A in zip(factors, matrices):
        assert_solves(factor, A)
    again = Factor(pattern, matrices[0][pattern.rows, pattern.indices])
    assert_array_equal(again.solve(np.ones(SIZE)), factors[0].solve(np.ones(SIZE)))


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("name", ["definite", "unsymmetric", "complex symmetric", "random"])
def test_a_perturbed_pivot_does_not_hide_a_singular_matrix(name):
    A = sp.csr_array(MATRICES[name]())
    with pytest.raises(SolveError, match="singular"):
        Direct().setup(A - sp.diags_array(A @ np.ones(SIZE)))


@pytest.mark.usefixtures("back_end")
def test_a_singular_matrix_without_negative_entries():
    columns = np.random.default_rng(0).uniform(1, 2, (40, 39))
    with pytest.raises(SolveError, match="singular"):
        Direct().setup(sp.csr_array(columns @ columns.T))


def conduction(m):
    return sparse.linalg.spsolve(G.T @ sparse.diags_array(np.exp(m)) @ G, np.ones(SIZE)).sum()


def test_a_pattern_is_analysed_once(back_end, monkeypatch):
    libraries = {library.__name__: library for library in supernodal.LIBRARIES}
    owner = {"LAPACK": direct._Analysis, "SuperLU": direct._Ordering, **libraries}[back_end]
    analyse, calls = owner.__init__, []
    monkeypatch.setattr(owner, "__init__", lambda *xs: calls.append(analyse(*xs)))
    f = tk.trace(lambda m: conduction(m) + conduction(2 * m), np.zeros(G.shape[0]))
    value = f(np.zeros(G.shape[0])) / 2
    for m in (0.1, 0.2, 0.3):
        assert_allclose(f(np.full(G.shape[0], m)), value * (np.exp(-m) + np.exp(-2 * m)))
    assert len(calls) == 1


@pytest.mark.usefixtures("back_end")
def test_factors_count_their_fill():
    exact = sp.linalg.splu(LAPLACE.tocsc(), "MMD_AT_PLUS_A", 0).L.nnz * 8
    assert 0.7 * exact < Factor(*split(LAPLACE)).nbytes < 5 * exact


def test_native_factors_are_freed_with_the_tape(back_end, monkeypatch):
    phases, call = [], pardiso._call
    monkeypatch.setattr(pardiso, "_call", lambda *xs: phases.append(xs[3]) or call(*xs))
    monkeypatch.setattr(pardiso, "_SLOTS", 2)
    gc.collect()
    before = sum(type(x) is Factor for x in gc.get_objects())
    A = LAPLACE[:-1, :-1]  # A pattern that nothing else holds.
    f = tk.trace(
        lambda x: sum(sparse.linalg.spsolve(k * A, np.ones(SIZE - 1))[0] for k in x), [1.0, 1, 1]
    )
    assert_allclose(f([1.0, 2, 4]), 1.75 * sp.linalg.spsolve(A, np.ones(SIZE - 1))[0])
    del f
    gc.collect()
    assert sum(type(x) is Factor for x in gc.get_objects()) == before
    assert (pardiso._FREE_FACTORS in phases) == (back_end == "Pardiso")
    assert phases.count(pardiso._ANALYSE) == phases.count(pardiso._FREE_ALL)


@pytest.mark.usefixtures("back_end")
def test_factors_pickle_inside_a_preconditioner():
    def model(k):
        solve = sparse.linalg.factorized(LAPLACE.tocsc(), solver=Direct())
        M = sparse.linalg.LinearOperator(LAPLACE.shape, solve)
        return sparse.linalg.cg(k * LAPLACE, LAPLACE @ np.ones(SIZE), M=M, maxiter=2)[0].sum()

    f = pickle.loads(pickle.dumps(tk.trace(model, 1.0)))
    assert_allclose([f(2.0), f.derivative()], [SIZE / 2, -SIZE / 4])


@pytest.mark.usefixtures("back_end")
def test_a_memory_budget_counts_the_factors():
    """It has room for the states of all steps, and for the factors of a few."""
    budget = 8 * Factor(*split(LAPLACE)).nbytes

    def alive():
        return sum(type(x) is Factor for x in gc.get_objects())

    before = alive()
    with tk.push_tape() as tape:
        tape.enable_checkpointing(memory=budget)
        u = k = tk.array(np.ones(SIZE))
        for _ in tape.timestepper(range(20)):
            u = sparse.linalg.spsolve(LAPLACE + sparse.diags_array(u * u), u)
        f = tk.ReducedFunctional(u.sum(), tk.Control(k))
    for sweep in (lambda: f(np.full(SIZE, 2.0)), f.derivative):
        sweep()
        assert alive() - before <= 8


@pytest.mark.usefixtures("back_end")
def test_threads_and_pickles():
    f = tk.trace(conduction, np.zeros(G.shape[0]))
    value, points = f(np.zeros(G.shape[0])), np.linspace(0, 1, 8)
    with ThreadPoolExecutor(4) as pool:
        slopes = pool.map(lambda m: tk.grad(f)(np.full(G.shape[0], m)).sum(), points)
    assert_allclose(list(slopes), -value * np.exp(-points))
    assert_allclose(pickle.loads(pickle.dumps(f)).derivative().sum(), -value)
