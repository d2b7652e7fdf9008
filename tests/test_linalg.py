"""What the checker's generic points miss: singular matrices, clusters, and shared factors."""

import numpy as np
import pytest
import scipy.linalg

import tapekit as tk
from tapekit.errors import InputError, SolveError, UnsupportedError
from tapekit.scipy import linalg

RNG = np.random.default_rng(0)
TURN = np.linalg.qr(RNG.normal(size=(3, 3))).Q
DOUBLE = np.diag([5.0, 2, 2])
DIRECTION, WEIGHTS = RNG.normal(size=(2, 3, 3))
CLUSTERED = [DOUBLE, TURN @ DOUBLE @ TURN.T]


def functional(function, at):
    with tk.push_tape():
        x = tk.array(at)
        return tk.ReducedFunctional(function(x), tk.Control(x))


def assert_like_differences(function, at, plain=None):
    f, plain, step = functional(function, at), plain or function, 1e-4
    direction = np.random.default_rng(1).normal(size=at.shape)
    units = step * np.eye(at.size).reshape(-1, *at.shape)

    def gradient(x):
        return np.reshape([plain(x + e) - plain(x - e) for e in units], at.shape) / (2 * step)

    action = (gradient(at + step * direction) - gradient(at - step * direction)) / (2 * step)
    assert f.derivative() == pytest.approx(gradient(at), abs=1e-6)
    assert f.tlm(direction) == pytest.approx(np.sum(gradient(at) * direction), abs=1e-5)
    assert f.jacobian(sparse=True).toarray()[0] == pytest.approx(gradient(at).ravel(), abs=1e-6)
    assert f.hessian(direction) == pytest.approx(action, abs=1e-4)


def names(f):
    return [block.op.name for block in f.tape.get_blocks(flat=True)]


def projector(a):
    vectors = np.linalg.eigh(a).eigenvectors[:, :2]
    return np.sum(WEIGHTS * (vectors @ vectors.T)) ** 2


def log_by_eigh(a):
    values, vectors = np.linalg.eigh(a)
    return vectors * np.log(values) @ vectors.T


@pytest.mark.parametrize("at", CLUSTERED)
@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.sum(np.linalg.eigh(a).eigenvectors[:, -1] ** 4 * [1, 2, 3]),
        lambda a: np.sum(np.linalg.eigvalsh(a)[:2]),
        lambda a: np.prod(np.linalg.eigh(a).eigenvalues[:2]),
        lambda a: np.sum(np.log(linalg.eigvalsh(a, 1.5 * np.eye(3) + (a + a.T) / 20)) ** 2),
        lambda a: np.sum(np.linalg.svdvals(a)[1:] ** 3),
        projector,
    ],
)
def test_what_is_smooth_at_a_repeated_eigenvalue_is_right(function, at):
    assert_like_differences(function, at)


def test_clusters_of_several_sizes_in_a_stack():
    stack = np.stack([np.eye(3), CLUSTERED[1], np.diag([1.0, 2, 3]), np.diag([1.0, 4, 4])])
    assert_like_differences(lambda a: np.sum(np.log(np.linalg.eigvalsh(a)) ** 2), stack)


@pytest.mark.parametrize("at", [*CLUSTERED, np.eye(3)])
@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.linalg.eigvalsh(a)[0],
        lambda a: np.min(np.linalg.eigvalsh(a)),
        lambda a: np.linalg.eigh(a).eigenvectors[1, 0],
        lambda a: np.linalg.svdvals(a)[-1],
        lambda a: log_by_eigh(a)[2, 1],
    ],
)
def test_what_is_not_raises_in_every_sweep(function, at):
    f = functional(function, at + np.diag([0, 1, 2]))
    f(at)
    for sweep in (
        f.derivative,
        f.jacobian,
        lambda: f.jacobian(sparse=True),
        lambda: f.tlm(DIRECTION),
        lambda: f.hessian(DIRECTION),
    ):
        with pytest.raises(SolveError, match="is repeated"):
            sweep()


def test_a_hessian_that_needs_the_basis_of_a_cluster_raises():
    f = functional(lambda a: log_by_eigh(a)[2, 1] ** 2, np.eye(3))
    assert not f.derivative().any()
    with pytest.raises(SolveError, match="is repeated"):
        f.hessian(DIRECTION)


def test_a_matrix_function_needs_no_eigenvectors():
    assert_like_differences(lambda a: linalg.sqrtm(a)[2, 1] ** 2 + linalg.expm(a)[0, 1], np.eye(3))


def test_small_eigenvalues_beside_a_huge_one_stay_apart():
    f = functional(lambda a: np.linalg.eigvalsh(a)[0], np.diag([1.0, 2, 1e20]))
    assert f(np.diag([1.0, 2, 1e20])) == 1
    assert f.derivative() == pytest.approx(np.diag([1, 0, 0]))


def test_a_singular_value_of_zero_is_a_kink():
    flat = TURN @ np.diag([3.0, 1, 0])
    assert_like_differences(lambda a: np.sum(np.linalg.svdvals(a) ** 2), flat)
    with pytest.raises(SolveError, match="is zero"):
        functional(lambda a: np.sum(np.linalg.svdvals(a)), flat).derivative()


def test_eigenvectors_keep_their_signs():
    def matrix(angle):
        return np.cos(angle) * np.diag([1.0, -1]) + np.sin(angle) * (1 - np.eye(2))

    f = functional(lambda angle: np.linalg.eigh(matrix(angle)).eigenvectors, 0.1)
    angles = np.linspace(-2.5, 2.5, 11)
    assert np.abs(np.diff([np.linalg.eigh(matrix(a))[1] for a in angles], axis=0)).max() > 1
    assert np.abs(np.diff([f(a) for a in angles], axis=0)).max() < 0.3


@pytest.mark.parametrize(
    ("function", "unread"),
    [
        (np.linalg.cholesky, np.triu),
        (np.linalg.eigvalsh, np.triu),
        (lambda a: np.linalg.eigh(a, "U").eigenvectors, np.tril),
        (linalg.cholesky, np.tril),
    ],
)
def test_an_unread_triangle_has_no_gradient(function, unread):
    gradient = functional(lambda a: np.sum(function(a) ** 3), DOUBLE + WEIGHTS / 3).derivative()
    mask = unread(1 - np.eye(3)) > 0
    assert not gradient[mask].any() and gradient[~mask].all()


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_singular_matrix_has_a_determinant_with_derivatives(rank):
    assert_like_differences(np.linalg.det, WEIGHTS * (np.arange(3) < rank))


@pytest.mark.parametrize(
    ("factorise", "solve"),
    [
        (lambda a: a, np.linalg.solve),
        (lambda a: a, lambda a, u: linalg.solve(a, u, assume_a="pos")),
        (lambda a: a, lambda a, u: linalg.solve_banded((1, 1), a, u)),
        (linalg.lu_factor, linalg.lu_solve),
        (linalg.cho_factor, linalg.cho_solve),
    ],
)
def test_a_time_loop_factorises_once(factorise, solve):
    def model(a):
        factor, u = factorise(a), np.ones(3)
        for _ in range(4):
            u = solve(factor, u)
        return np.sum(u)

    at = np.array([[2, 0.3, 0.2], [1.1, 2, 1.2], [0.1, 0.4, 2]])
    assert names(functional(model, at)).count("factorise") == 1
    assert_like_differences(model, at)


def test_a_matrix_or_factor_that_is_written_to_is_read_again():
    def model(a):
        a = a.copy()
        first, (lu, pivots) = np.linalg.solve(a, np.ones(3)), linalg.lu_factor(a)
        a[0, 1:] += first[:2]
        second = linalg.lu_solve((lu, pivots), np.linalg.solve(a, first))
        lu[2, 2] *= 2
        return np.sum(linalg.lu_solve((lu, pivots), second))

    assert_like_differences(model, DOUBLE + WEIGHTS / 3)


def test_a_matrix_serves_a_second_tape():
    a = tk.array(DOUBLE)
    for _ in range(2):
        with tk.push_tape():
            f = tk.ReducedFunctional(np.linalg.solve(a, np.ones(3))[0], tk.Control(a))
    assert f(2 * DOUBLE) == pytest.approx(0.1)


def test_a_factor_is_refused_as_a_control():
    with tk.push_tape():
        factor = linalg.lu_factor(tk.array(DOUBLE))
        with pytest.raises(InputError, match="Make its matrix the control"):
            tk.ReducedFunctional(linalg.lu_solve(factor, np.ones(3))[0], tk.Control(factor[0]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: np.linalg.solve(a, np.ones(3)), "Singular"),
        (lambda a: linalg.solve_banded((1, 1), a, np.ones(3)), "Singular"),
        (lambda a: linalg.solve_triangular(a, np.ones(3)), "Singular"),
        (np.linalg.inv, "Singular"),
        (np.linalg.cholesky, "not positive definite"),
        (np.linalg.pinv, "full rank"),
    ],
)
def test_a_failed_replay_raises_and_the_next_is_right(function, message):
    good = 3 * np.eye(3) + 1
    f = functional(function, good)
    with pytest.raises(np.linalg.LinAlgError, match=message):
        f(np.zeros((3, 3)))
    assert f(2 * good) == pytest.approx(function(2 * good))


def test_other_forms_of_input():
    matrix = [[4, 1], [2, 5]]
    for a in (matrix, np.array(matrix), np.array(matrix, np.float32), np.asfortranarray(matrix)):
        f = functional(lambda b, a=a: np.linalg.solve(a, b), [1, 2])
        assert f.jacobian() == pytest.approx(np.linalg.inv(matrix), rel=1e-14)
    f = functional(lambda b: linalg.lu_solve(scipy.linalg.lu_factor(matrix), b), [1, 2])
    assert f.jacobian() == pytest.approx(np.linalg.inv(matrix), rel=1e-14)


def test_a_stack_of_solves_has_a_sparse_jacobian():
    f = functional(lambda a: np.linalg.solve(a, np.ones(3)), np.tile(DOUBLE, (50, 1, 1)))
    assert f.jacobian(sparse=True).nnz == 50 * 3 * 9


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda a: np.linalg.svd(a[:2]), UnsupportedError, "full_matrices=False"),
        (lambda a: np.linalg.solve(a, np.ones(2)), InputError, "right side"),
        (lambda a: np.linalg.inv(a[:2]), SolveError, "square"),
        (lambda a: linalg.solve_banded((1, 0), a, np.ones(3)), InputError, "3 rows"),
        (lambda a: linalg.eigh(a, a, type=2), UnsupportedError, "type=1"),
        (lambda a: linalg.sqrtm(-a), SolveError, "complex"),
        (linalg.schur, UnsupportedError, "would turn"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        functional(function, DOUBLE)
