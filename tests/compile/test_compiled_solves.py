"""Linear solves inside kernels: sparse, banded and dense, by a constant or a taped matrix."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from checkpoint_schedules import MultistageCheckpointSchedule
from comparing import assert_close, build, check

from tapekit.backends.native import factors
from tapekit.ops.sparse_pattern import split
from tapekit.scipy import linalg, sparse
from tapekit.solvers.factor import Factor

N = 7
START = np.linspace(0.5, 1.0, N)
RANDOM = np.random.default_rng(0).uniform(-1, 1, (40, 40))
DENSE, STEPS = RANDOM[:N, :N], 4
"""Its diagonal is weak, so that rows are swapped."""
BAND = scipy.sparse.csr_array(np.triu(np.tril(DENSE, 1), -2))


@pytest.fixture(autouse=True)
def shared_by_few(monkeypatch):
    monkeypatch.setattr(factors, "_FEWEST_READERS", STEPS)


def stepping(prepare, columns=(), is_taped=True):
    """`prepare(m, np)` gives the solve of each step."""

    def model(m, np, steps):
        solve = prepare(m if is_taped else START, np)
        u = np.multiply.outer(m, np.arange(1.0, 1 + sum(columns))) if columns else m
        for _ in steps(range(STEPS)):
            u = solve(1 + u + 0.3 * u**2)
            u = u / np.sqrt(1 + np.mean(u**2))
        return np.sum(np.sin(u))

    return model


def by_sparse(trans="N"):
    def prepare(m, np):
        lu = sparse.linalg.splu((BAND + sparse.diags_array(m**2 / 9)).tocsc())
        return lambda b: lu.solve(b, trans)

    return prepare


def by_bands(below, above):
    def prepare(m, np):
        bands = RANDOM[: below + above + 1, :N] * m
        return lambda b: linalg.solve_banded((below, above), bands, b)

    return prepare


def by_lu(trans):
    def prepare(m, np):
        lu = linalg.lu_factor(DENSE * m)
        return lambda b: linalg.lu_solve(lu, b, trans)

    return prepare


def by_cholesky(m, np):
    c = linalg.cho_factor(DENSE @ DENSE.T + np.diag(m))
    return lambda b: linalg.cho_solve(c, b)


def by_triangle(**options):
    def prepare(m, np):
        a = DENSE * m + 2 * np.eye(N)
        return lambda b: linalg.solve_triangular(a, b, **options)

    return prepare


SOLVES = {
    "sparse": by_sparse(),
    "sparse, transposed": by_sparse("T"),
    "tridiagonal": by_bands(1, 1),
    "banded": by_bands(2, 1),
    "an upper band": by_bands(0, 2),
    "LU": by_lu(0),
    "LU, transposed": by_lu(1),
    "Cholesky": by_cholesky,
    "upper": by_triangle(),
    "unit lower, transposed": by_triangle(lower=True, unit_diagonal=True, trans=1),
}


def left_out(f):
    layout = build(f).layout
    return [layout.graph.ops[layout.nodes[position]].name for position in layout.reasons]


@pytest.mark.parametrize("prepare", SOLVES.values(), ids=SOLVES)
@pytest.mark.parametrize(("columns", "is_taped"), [((), True), ((3,), True), ((), False)])
def test_a_time_loop_stays_in_kernels(emulated, prepare, columns, is_taped):
    f = check(stepping(prepare, columns, is_taped), START)
    assert not [name for name in left_out(f) if "solve" in name]


def semi_implicit(solve):
    def model(m, np, steps):
        u = m
        for _ in steps(range(STEPS)):
            k = np.exp(u) * m
            u = solve(k, 1 + 2 * k, np.roll(k, 1), u + 0.3 * u**2, np)
            u = u * (1 + 0.1 * np.cos(u))
            u = u / np.sqrt(1 + np.mean(u**2))
        return np.sum(u**2)

    return model


def with_bands(above, diagonal, below, b, np):
    return linalg.solve_banded((1, 1), np.stack([-above, diagonal, -3 * below]), b)


def with_matrix(above, diagonal, below, b, np, **options):
    A = sparse.diags_array([-above[1:], diagonal, -below[1:]], offsets=[1, 0, -1], format="csr")
    return sparse.linalg.spsolve(A, b, **options)


def test_a_tridiagonal_matrix_of_each_step_is_factorised_in_the_kernel(emulated):
    assert left_out(check(semi_implicit(with_bands), START)) == []


@pytest.mark.parametrize("schedule", [None, MultistageCheckpointSchedule(STEPS, 1, 0)])
def test_a_sparse_factor_of_each_step_is_called_back(emulated, schedule):
    f = check(semi_implicit(with_matrix), START, schedule and {"schedule": schedule})
    assert "spsolve" not in left_out(f)


def test_a_shared_factor_outlasts_the_snapshots(emulated):
    check(stepping(by_sparse()), START, {"schedule": MultistageCheckpointSchedule(STEPS, 1, 1)})


@pytest.mark.parametrize("error", [ArithmeticError, KeyboardInterrupt])
def test_what_a_solver_raises_inside_a_kernel_reaches_the_user(emulated, error):
    state = SimpleNamespace(fails=False)

    def solving(matrix):
        def solve(b):
            if state.fails:
                raise error
            return np.linalg.solve(matrix, b)

        return solve

    class Own:
        def setup(self, A):
            return SimpleNamespace(
                solve=solving(A.toarray()), solve_transposed=solving(A.T.toarray())
            )

    f = check(semi_implicit(lambda *parts: with_matrix(*parts, solver=Own())), START)
    expected, state.fails = f(START), True
    with pytest.raises(error):
        f(1.1 * START)
    state.fails = False
    assert f(START) == expected


@pytest.mark.parametrize(
    "solve",
    [
        lambda d, b, np: linalg.solve_banded((1, 1), np.stack([0 * d, d, 0 * d]), b),
        lambda d, b, np: linalg.solve_triangular(np.eye(N) * d, b),
        lambda d, b, np: sparse.linalg.spsolve(sparse.diags_array(d, format="csr"), b),
    ],
    ids=["tridiagonal", "triangular", "sparse"],
)
def test_a_singular_matrix_raises_as_in_the_interpreter(emulated, solve):
    def model(m, np, steps):
        u = m
        for _ in steps(range(STEPS)):
            u = np.tanh(solve(m * (1 + u**2), 1 + u + 0.3 * u**2, np))
        return np.sum(u)

    f = check(model, START)
    with pytest.raises(np.linalg.LinAlgError, match="ingular"):
        f(START - START[3])
    assert_close(f(START), model(START, np, iter))


LINE = scipy.sparse.diags_array([-1.0, 2.1, -0.9], offsets=[-1, 0, 1], shape=(50, 50))
SCATTERED = RANDOM * (RANDOM > 0.7) + 0.01 * np.eye(40)
MATRICES = {
    "a band with swaps": BAND,
    "a small mesh": scipy.sparse.kronsum(LINE.tocsr()[:14, :14], LINE.tocsr()[:14, :14]),
    "a larger mesh": scipy.sparse.kronsum(LINE, LINE),
    "weak pivots": SCATTERED,
    "uneven units": SCATTERED * 10.0 ** (np.arange(40) % 5 * 4),
}


@pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)
def test_the_triangles_multiply_to_the_matrix(matrix):
    matrix = scipy.sparse.csr_array(matrix)
    rows, columns, scales, pivots, lower, upper = Factor(*split(matrix)).as_substitution()
    z = np.cos(np.arange(len(rows)))
    y = pivots * (z + upper @ z)
    assert_close(y + lower @ y, matrix[rows][:, columns] @ (scales * z))
