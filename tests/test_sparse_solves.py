"""Sparse solves: their derivatives, what they reuse, and what they refuse."""

from functools import partial

import numpy as np
import pyamg
import pytest
import scipy.sparse
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose

import tapekit as tk
import tapekit.numpy as tnp
from benchmarks.workloads import grid_gradient, poisson, poisson_by_hand
from tapekit.errors import InputError, MissingRuleError, SolveError, UnsupportedError
from tapekit.scipy import sparse
from tapekit.scipy.sparse import linalg
from tapekit.solvers import AMG, Direct, direct, trial

N = 28  # Too wide for the banded solver, and large enough for two levels of multigrid.
G = grid_gradient(N)
LAPLACE, EYE, DRIFT = G.T @ G, scipy.sparse.eye_array(N * N), G[: N * N]
LOAD = 1 + np.sin(np.arange(N * N))


def functional(model, start):
    with tk.push_tape():
        x = tk.array(start)
        return tk.ReducedFunctional(model(x), tk.Control(x))


def assert_close(found, expected, tolerance):
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


class Inverse:
    """A user's own solver."""

    def __init__(self):
        self.setups = 0

    def setup(self, matrix):
        self.setups += 1
        return Inverted(np.linalg.inv(matrix.toarray()))


class Inverted:
    def __init__(self, inverse):
        self.solve, self.solve_transposed = inverse.__matmul__, inverse.T.__matmul__


@pytest.mark.parametrize("n", [5, 256])
@pytest.mark.usefixtures("back_end")
def test_poisson_equals_the_derivatives_by_hand(n):
    model, start = poisson(n)
    f = functional(partial(model, sparse=sparse), start)
    point, direction = start + 0.3 * np.cos(np.arange(start.size)), np.sin(np.arange(start.size))
    value, gradient, action = poisson_by_hand(point, n)
    assert_close(f(point), value, 1e-9)
    assert_close(f.derivative(), gradient, 1e-9)
    assert_close(f.hessian(direction), action(direction), 1e-9)


def test_an_entry_that_is_stored_twice():
    def model(x):
        return linalg.spsolve(sparse.csr_matrix((np.stack([x, x]), [0, 0], [0, 2])), [4])[0]

    f = functional(model, 3.0)
    assert (f(1.0), f.derivative(), f.hessian(1.0)) == pytest.approx((2, -2, 4))


@pytest.mark.usefixtures("back_end")
def test_entries_that_become_non_zero_reach_the_solve():
    def model(x):
        return linalg.spsolve(sparse.eye(2) + sparse.diags([x], [1], (2, 2)), [1, 1])[0]

    f = functional(model, 0.0)
    assert (f(3.0), f.derivative()) == pytest.approx((-2, -1))


def stokes():
    divergence = G.T[:-1] / N
    return scipy.sparse.block_array(
        [[scipy.sparse.eye_array(G.shape[0]), divergence.T], [divergence, None]]
    )


def penalised():
    return LAPLACE + scipy.sparse.diags_array(1e30 * (np.arange(N * N) < N))


SYSTEMS = {
    "convection": lambda: LAPLACE + 3e3 * (DRIFT - DRIFT.T),
    "Helmholtz": lambda: LAPLACE - 900 * EYE,
    "Helmholtz with a weak diagonal": lambda: LAPLACE - 3364.001 * EYE,
    "damped Helmholtz": lambda: LAPLACE - (900 + 30j) * EYE,
    "saddle point": stokes,
    "penalty rows": penalised,
    "permutation": lambda: EYE.tocsr()[np.random.default_rng(0).permutation(N * N)],
    "band without a diagonal": lambda: scipy.sparse.diags([1.0, 2.0], [-1, 1], (8, 8)),
    "complex band": lambda: scipy.sparse.diags([1.0, 0.1j, 2, -1], [-2, 0, 1, 3], (9, 9)),
}


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.usefixtures("back_end")
def test_systems_of_all_kinds(name):
    A = SYSTEMS[name]().tocsr()
    rng = np.random.default_rng(1)
    b, w, scales = rng.uniform(1, 2, (3, A.shape[0]))
    f = functional(lambda s: np.real(w @ linalg.spsolve(A @ sparse.diags(s), b)), np.ones(len(b)))
    x = scipy.sparse.linalg.spsolve(A, b).real
    assert_close(f(scales), w @ (x / scales), 1e-8)
    assert_close(f.derivative(), -w * x / scales**2, 1e-8)
    assert_close(f.hessian(b), 2 * w * x * b / scales**3, 1e-8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("back_end")
def test_bad_scaling_is_not_taken_for_singularity(seed):
    rows, columns = 10.0 ** np.random.default_rng(seed).uniform(-30, 30, (2, N * N))
    A = scipy.sparse.diags_array(rows) @ LAPLACE @ scipy.sparse.diags_array(columns)
    assert_close(columns * linalg.splu(A, solver=Direct()).solve(A @ (LOAD / columns)), LOAD, 1e-10)


@pytest.mark.usefixtures("back_end")
def test_a_saddle_point_in_the_units_of_a_glacier():
    rows = np.where(np.arange(stokes().shape[0]) < G.shape[0], 1e10, 1e-10)
    A = scipy.sparse.diags_array(rows) @ stokes() @ scipy.sparse.diags_array(rows)
    x = np.random.default_rng(0).uniform(1, 2, (len(rows), 2))
    for trans in "NT":
        found = linalg.splu(A, solver=Direct()).solve(A @ (x / rows[:, None]), trans)
        assert_close(rows[:, None] * found, x, 1e-9)


@pytest.mark.usefixtures("back_end")
def test_a_diagonal_that_fails_as_pivots_is_noticed(monkeypatch):
    monkeypatch.setattr(trial, "_WEAK_DIAGONAL", 0)
    monkeypatch.setattr(direct, "_PIVOT_THRESHOLD", 0)
    A = LAPLACE.tocsr()
    A.data = np.random.default_rng(0).uniform(1, 2, A.nnz)
    A.setdiag(1e-12)
    assert_close(A @ linalg.splu(A, solver=Direct()).solve(LOAD), LOAD, 1e-8)


@pytest.mark.usefixtures("back_end")
def test_a_replay_repeats_the_recording_exactly():
    model, start = poisson(N)
    with tk.push_tape():
        m = tk.array(start)
        f = tk.ReducedFunctional(J := model(m, sparse), tk.Control(m))
    f(-start)
    assert f(start) == J.value


@pytest.mark.parametrize("is_taped", [True, False])
def test_one_factorisation_serves_all_steps_and_sweeps(is_taped):
    solver, L = Inverse(), scipy.sparse.csr_array([[2.0, -1], [-0.5, 3]])

    def model(x):
        A, u = L + sparse.diags_array(x) if is_taped else L, x
        for _ in range(4):
            u = linalg.spsolve(A.tocsc(), u * x, solver=solver)
            u = linalg.factorized(A, solver=solver)(u)
            u = linalg.splu(A.tocoo(), solver=solver).solve(u, "T")
        return u @ u

    f = functional(model, np.ones(2))
    assert solver.setups == 1
    f([2.0, 3.0]), f.derivative(), f.tlm([1.0, 0]), f.hessian([0, 1.0]), f.jacobian()
    assert solver.setups == (2 if is_taped else 1)


def test_a_transpose_shares_the_factorisation():
    def model(x):
        A = sparse.diags([x, [1]], [0, 1], format="csc", dtype=float)
        return linalg.spsolve(A.T, linalg.spsolve(A, [3, 1]))

    f = functional(model, np.ones(2))
    assert [block.op.name for block in f.tape.get_blocks()].count("factorise") == 1
    assert_allclose(f([2.0, 1.0]), [0.5, 0.5])


def test_a_constant_matrix_is_stored_once():
    def model(u):
        for _ in range(3):
            u = linalg.spsolve((EYE + LAPLACE).tocsc(), DRIFT.copy() @ u)
        return u

    ops = [block.op for block in functional(model, LOAD).tape.get_blocks()]
    assert [op.name for op in ops].count("factorise") == 1
    assert len(ops) == 7 and len(set(ops)) == 3


def test_a_factorisation_from_before_the_recording_keeps_its_matrix():
    A, solver = scipy.sparse.csc_array([[2.0, 1], [0, 4]]), Inverse()
    solve = linalg.factorized(A, solver=solver)
    A.data *= 10
    assert type(solve([3, 4])) is np.ndarray
    for _ in range(2):
        assert_allclose(functional(solve, np.ones(2)).jacobian(), [[0.5, -0.125], [0, 0.25]])
    assert solver.setups == 1


def test_a_matrix_that_is_changed_is_factorised_again():
    def model(x):
        A = sparse.diags_array(x).tocsr()
        early, first = linalg.splu(A), linalg.spsolve(A, [1, 1])
        A.data *= 2
        second = linalg.spsolve(A, [1, 1])
        A[0, 0] = 5
        return np.stack([first, second, linalg.spsolve(A, [1, 1]), early.solve([1, 1])])

    expected = [[1 / 2, 1 / 4], [1 / 4, 1 / 8], [1 / 5, 1 / 8], [1 / 2, 1 / 4]]
    assert_allclose(functional(model, np.ones(2))([2.0, 4.0]), expected)


def test_a_matrix_from_another_tape_is_a_leaf():
    with tk.push_tape():
        A = sparse.diags_array(tk.array([2.0, 4.0])).tocsr()
        solve = linalg.factorized(A)
    for use in (solve, partial(linalg.spsolve, A.T)):
        f = functional(use, np.ones(2))
        assert_allclose(f([4.0, 4.0]), [2, 1])
        assert_allclose(f.jacobian(), np.diag([0.5, 0.25]))


def test_the_data_of_a_matrix_can_be_a_control():
    with tk.push_tape():
        A = sparse.diags_array(tk.array([1.0, 1.0]) * 3).tocsr()
        control = tk.Control(A.data)
        f = tk.ReducedFunctional(np.sum(linalg.spsolve(A, [1, 1])), control)
    assert f([2.0, 4.0]) == pytest.approx(0.75)
    assert_allclose(f.derivative(), [-1 / 4, -1 / 16])
    with tk.push_tape(), pytest.raises(InputError, match="before A is used"):
        A = sparse.diags_array(tk.array([1.0, 1.0])).tocsr()
        tk.ReducedFunctional(np.sum(linalg.spsolve(A, [1, 1])), tk.Control(A.data))


def test_a_taped_value_can_be_written_into_a_solution_of_constants():
    def model(x):
        A = sparse.eye_array(2, format="csc") * 2
        u, v = linalg.spsolve(A, tnp.ones(2)), linalg.splu(A).solve(tnp.ones(2))
        u[0] = v[1] = x
        return u @ v

    assert functional(model, 1.0)(3.0) == pytest.approx(3)


@pytest.mark.usefixtures("back_end")
def test_checkpointing_gives_the_same_derivatives():
    L = scipy.sparse.diags_array([-1.0, 3, -0.5], offsets=[-1, 0, 1], shape=(4, 4)).tocsc()

    def results(schedule):
        with tk.push_tape() as tape:
            if schedule:
                tape.enable_checkpointing(schedule)
            u = x = tk.array(np.ones(4))
            fixed = L + sparse.diags_array(x)
            for step in tape.timestepper(range(6)):
                for A in (L, L * (1 + step) / 9, fixed, L + sparse.diags_array(u * u)):
                    u = linalg.spsolve(A, 2 * u)
            f = tk.ReducedFunctional(u @ u, tk.Control(x))
        point = np.array([0.5, 1, 2, 1.5])
        return np.hstack([f(point), f.derivative(), f.hessian(point)])

    assert_allclose(results(Revolve(6, 2)), results(None), rtol=1e-12)


def neumann(k):
    n = round(np.sqrt(len(k) / 2 + 0.25) + 0.5)
    d, same = scipy.sparse.diags([1.0, -1], [0, 1], (n - 1, n)), scipy.sparse.eye(n)
    D = scipy.sparse.vstack([scipy.sparse.kron(d, same), scipy.sparse.kron(same, d)])
    return D.T @ sparse.diags(k) @ D


@pytest.mark.parametrize(
    "build",
    [
        lambda x: sparse.diags_array(x[:3] * [1, 0, 1]),
        lambda x: sparse.csr_array(x[0] * np.array([[1.0, 2], [2, 4]])),
        lambda x: sparse.coo_array((x[:99], (np.arange(99), np.zeros(99))), (99, 99)),
        lambda x: neumann(x[: 2 * 5 * 4]),
        lambda x: neumann(x[: 2 * N * (N - 1)]),
    ],
)
@pytest.mark.usefixtures("back_end")
def test_a_singular_matrix_raises_at_once(build):
    with tk.push_tape() as tape, tape.name_scope("flow"):
        A = build(tk.array(2 + np.sin(np.arange(2000.0))))
        for matrix, load in ((A, np.ones(A.shape[0])), (A.value, tk.array(np.ones(A.shape[0])))):
            with pytest.raises(SolveError, match=r"(?s)singular.*boundary conditions.*'flow'"):
                linalg.spsolve(matrix, load)


@pytest.mark.parametrize(
    ("bad", "words"), [(0, "singular"), (np.nan, "finite"), (np.inf, "finite")]
)
@pytest.mark.usefixtures("back_end")
def test_the_tape_survives_a_bad_matrix_on_replay(bad, words):
    def model(x):
        with tk.get_working_tape().name_scope("flow"):
            return np.sum(linalg.spsolve(sparse.diags_array(x), [1, 1]))

    f = functional(model, np.ones(2))
    with pytest.raises(SolveError, match=rf"(?s){words}.*'flow'"):
        f([1.0, bad])
    assert f([2.0, 4.0]) == pytest.approx(0.75)
    assert_allclose(f.derivative(), [-1 / 4, -1 / 16])


def test_arguments_that_do_not_fit():
    with tk.push_tape():
        A = sparse.diags_array(tk.array([1.0, 2.0])).tocsr()
        with pytest.raises(InputError, match="square"):
            linalg.spsolve(A[:1], [1.0])
        with pytest.raises(InputError, match="right-hand side"):
            linalg.spsolve(A, np.ones(3))
        with pytest.raises(InputError, match="setup"):
            linalg.spsolve(A, np.ones(2), solver="amg")
        with pytest.raises(UnsupportedError, match="solve"):
            _ = linalg.splu(A).L
        lu = linalg.splu(A.value)
        assert_allclose((lu.L @ lu.U).diagonal()[lu.perm_c], [1, 2])
    with pytest.raises(InputError, match="gmres"):
        AMG("qmr")


def diffusion(solve, extra):
    def model(m):
        u = solve(G.T @ sparse.diags_array(np.exp(m)) @ G + extra, LOAD)
        return np.sum(np.real(u * u) * LOAD)

    f = functional(model, np.zeros(G.shape[0]))
    point = 0.3 * np.sin(np.arange(G.shape[0]))
    return f(point), f.derivative(), f.hessian(point)


def with_incomplete_factors(has_transpose, A, b):
    factors = linalg.spilu(A.tocsc())
    with pytest.raises(UnsupportedError, match="splu"), tk.push_tape():
        factors.solve(b)
    M = linalg.LinearOperator(
        A.shape, factors.solve, partial(factors.solve, trans="H") if has_transpose else None
    )
    return linalg.gmres(A, b, rtol=1e-11, M=M, maxiter=4)[0]


def test_a_krylov_method_keeps_its_guess_and_its_absolute_tolerance():
    def model(m, cg=linalg.cg):
        u, A = LOAD, EYE + np.exp(m[0]) * 1e-3 * LAPLACE
        for _ in range(3):
            u = cg(A, u, x0=u, rtol=0, atol=1e-3)[0]
        return 1e-9 * (u @ u)

    f = functional(model, np.zeros(1))
    exact = functional(partial(model, cg=lambda A, b, **_: [linalg.spsolve(A, b)]), np.zeros(1))
    point = np.array([0.4])
    assert_allclose(f(point), model(point), rtol=1e-13)
    assert_allclose(f(point), exact(point), rtol=1e-4)
    assert_allclose(f.derivative(), exact.derivative(), rtol=1e-3)
    assert_allclose(f.hessian(point), exact.hessian(point), rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda A, b: linalg.cg(A, b, callback=print), "drop the callback"),
        (lambda A, b: linalg.minres(A, b, shift=1.0), "Subtract it"),
        (lambda A, b: linalg.cg(A, b, atol=b[0]), "cannot be taped"),
        (lambda A, b: linalg.cg(A, b, rtol=0), "above 0"),
        (lambda A, b: linalg.cg(A, b, x0=b[:2]), "x0 has shape"),
        (lambda A, b: linalg.cg(A, np.stack([b, b], 1)), "one vector"),
    ],
)
def test_what_a_krylov_method_cannot_record(call, words):
    with pytest.raises(tk.TapeError, match=words):
        functional(partial(call, EYE), LOAD)


def solving(solver):
    return partial(linalg.spsolve, solver=solver)


@pytest.mark.parametrize(
    ("solve", "extra"),
    [
        (solving(AMG()), EYE),
        (solving(AMG()), 40 * DRIFT),
        (solving(AMG("bicgstab")), 40 * DRIFT),
        (solving(AMG()), 40j * EYE),
        (solving(AMG()), 40j * EYE + 20 * DRIFT),
        (solving(AMG(hierarchy=pyamg.ruge_stuben_solver)), 40 * DRIFT),
        (solving(Direct()), 40 * DRIFT),
        (lambda A, b: linalg.cg(A, b, rtol=1e-11)[0], EYE),
        (lambda A, b: linalg.bicgstab(A, b, LOAD, rtol=0, atol=1e-10)[0], 40 * DRIFT),
        (lambda A, b: linalg.lgmres(A, b, rtol=1e-11)[0], 40 * DRIFT),
        (lambda A, b: linalg.cgs(A, b, rtol=1e-11)[0], 400 * EYE),
        (lambda A, b: linalg.minres(A, b, rtol=1e-14)[0], EYE),
        (lambda A, b: linalg.cg(A, b, rtol=1e-11, M=sparse.diags(1 / A.diagonal()))[0], EYE),
        (partial(with_incomplete_factors, False), 3000 * DRIFT),
        (partial(with_incomplete_factors, True), 3000 * DRIFT + 40j * EYE),
    ],
)
def test_other_solvers_agree_with_the_direct_one(solve, extra):
    for found, expected in zip(diffusion(solve, extra), diffusion(linalg.spsolve, extra)):
        assert_close(found, expected, 1e-8)


def test_penalty_rows_do_not_end_the_iteration_early():
    A, b = penalised(), LOAD + 1e30 * (np.arange(N * N) < N)
    assert_close(linalg.spsolve(A, b, solver=AMG()), linalg.spsolve(A.tocsc(), b), 1e-8)


def test_all_sweeps_share_one_hierarchy():
    built = []

    def hierarchy(matrix):
        built.append(matrix.shape)
        return pyamg.ruge_stuben_solver(matrix)

    diffusion(solving(AMG(hierarchy=hierarchy)), 40 * DRIFT)
    assert len(built) == 2  # One for the recording, and one for the replay.


def test_a_solve_that_misses_its_tolerance_raises():
    with pytest.raises(SolveError, match=r"after 2 iterations.*maxiter"):
        diffusion(solving(AMG(maxiter=2)), EYE)
    with pytest.raises(SolveError, match="missed its tolerance"):
        diffusion(lambda A, b: linalg.cg(A, b, maxiter=2)[0], EYE)
    with pytest.raises(SolveError):
        linalg.spsolve(neumann(np.ones(2 * N * (N - 1))), LOAD, solver=AMG(maxiter=40))


class Reused:
    """Keeps one matrix and one buffer, as a wrapper of a C library might."""

    def setup(self, matrix):
        self.matrix, self.buffer = matrix.toarray(), np.empty(matrix.shape[0])
        matrix.data[:] = np.nan
        return self

    def solve(self, b):
        self.buffer[:] = np.linalg.solve(self.matrix, b)
        return self.buffer

    def solve_transposed(self, b):
        b[:] = np.linalg.solve(self.matrix.T, b)
        return b


def two_solves(solver):
    def model(x):
        A = sparse.diags([x, [1.0]], [0, 1], dtype=float)
        return np.sum(
            linalg.spsolve(A @ A, linalg.spsolve(A, np.eye(2), solver=solver), solver=solver)
        )

    f = functional(model, np.ones(2))
    return np.hstack([f([2.0, 3.0]), f.derivative(), f.hessian([1.0, -2.0])])


@pytest.mark.parametrize("solver", [Inverse(), Reused()])
def test_a_users_own_solver(solver):
    assert_allclose(two_solves(solver), two_solves(None))


def test_a_users_solver_that_is_wrong_or_incomplete():
    class Untransposed(Reused):
        solve_transposed = Reused.solve

    class Forward:
        setup, solve = Reused.setup, Reused.solve

    with pytest.raises(SolveError, match=r"Untransposed\.solve_transposed"):
        two_solves(Untransposed())
    with pytest.raises(MissingRuleError, match=r"Forward\.solve_transposed"):
        two_solves(Forward())
