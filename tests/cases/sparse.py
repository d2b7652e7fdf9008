"""Each function takes the module of sparse matrices first, so that SciPy's own is the oracle."""

import sys
from contextlib import suppress
from functools import partial

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from checker import Input, case, positive

from tapekit.errors import SolveError
from tapekit.scipy import sparse

P = np.array([[2.0, 0, -1, 0], [0, 0, 3, 0], [1, 0.5, 0, -2]])
S = np.array([[6.0, 1, 0, 0], [0, 7, 2, 0], [-1, 0, 8, 1], [0, 1, 0, 9]])
ROWS, COLUMNS = np.array([2, 0, 1, 2, 0, 2]), np.array([3, 1, 1, 0, 1, 2])


def wide(sp, a, kind="csr_array"):
    """Of shape (3, 4), from six triplets of which two repeat."""
    return getattr(sp, kind)((a, (ROWS, COLUMNS)), shape=(3, 4))


def square(sp, a, kind="csc_array"):
    return getattr(sp, kind)((a, (ROWS, COLUMNS)), shape=(4, 4)) + getattr(sp, kind)(S)


def densely(function, sp, *arrays):
    results = function(sp, *arrays)
    results = results if isinstance(results, tuple) else (results,)
    return [1 * r.toarray() if hasattr(r, "toarray") else getattr(r, "A", r) for r in results]


def both(function, *inputs, **options):
    name = f"sparse:{sys._getframe(1).f_lineno}"
    plain = partial(densely, function, scipy.sparse)
    options.setdefault("skip", "0-d broadcast empty")
    return case(partial(densely, function, sparse), *inputs, plain=plain, name=name, **options)


def diagonals(sp, a, b):
    return (
        sp.diags_array(a),
        sp.diags([a, b, 2.0 * b[0] * np.ones(2)], [0, 1, -2], format="csr"),
        sp.diags_array([a[0], -1.0, b[1]], offsets=[-1, 0, 2], shape=(3, 4)),
        sp.spdiags(np.stack([a, a * a]), [1, -1], 4, 3),
        sp.dia_array((np.stack([a, -a]), [0, 2]), shape=(4, 4)),
    )


def other_forms(sp, a):
    return (
        sp.csr_array((a, [3, 1, 1, 0, 2, 2], [0, 3, 3, 6]), shape=(3, 4)),
        sp.csc_matrix((a, [1, 0, 2, 2, 1, 0], [0, 2, 4, 6])),
        sp.coo_matrix((a, (1.0 * ROWS, 1.0 * COLUMNS)), shape=(3, 5)),
        sp.csr_array(a.reshape(2, 3)),
        sp.bsr_array((a.reshape(3, 1, 2), [0, 1, 0], [0, 2, 3])),
        sp.lil_array(wide(sp, a)),
    )


def sums_and_scalings(sp, a, b):
    A, B, C = wide(sp, a), wide(sp, a * a, "csc_array"), sp.coo_array(P)
    return A + B, C - A, A - C.tolil(), b[0] * A / b[1], C * b[2], -A.T, A + P, P - A, 0 + A


def products(sp, a, b):
    A, D, C = wide(sp, a), sp.diags_array(b), sp.csr_array(P)
    return A @ D, C @ A.T, A.T @ C, A @ A.T, A * C, A * A, A * b, C * b, A.multiply(P), A**2


def dense_products(sp, a, x):
    A, C, M = wide(sp, a), sp.csr_array(P), wide(sp, a, "csr_matrix")
    return A @ x, C @ x, A.T @ x[:3], x[:3].T @ A, x[:3].T @ C, M * x, M.dot(x), A @ S, P.T @ A


def reductions(sp, a):
    A, M = wide(sp, a), wide(sp, a, "csc_matrix")
    sums = A.sum(), A.sum(0), A.sum(axis=1), M.sum(axis=1), M.sum(0).A1, A.mean(1), M.mean()
    return *sums, A.diagonal(), A.T.diagonal(-1), A.trace(), M.todense(), A.conj(), A.real


def selections(sp, a):
    A, M, mask = wide(sp, a), wide(sp, a, "csc_matrix"), np.array([True, False, True])
    blocks = A[[2, 0, 2]][:, 1:], A[::-1, [3, 1]], A[np.ix_([0, 2], [1, 3])], A[mask], M[1], M[:, 1]
    entries = A[2, 3], A[[0, 1, 2], [1, 0, -1]], M[[0, 2], [1, 2]], A.T[1, 0]
    return *blocks, *entries, A[2], A[:, 1], A[2] @ S[0], A.reshape(2, 6), sp.tril(A), sp.triu(A, 1)


def blocks(sp, a, b):
    A, C, D = wide(sp, a), sp.csr_array(P), sp.diags_array(b)
    return (
        sp.bmat([[D, A.T], [C, None]]),
        sp.block_array([[A, P[:, :2]], [D, None]], format="csc"),
        sp.hstack([A, C]),
        sp.vstack([C, A, D]),
        sp.block_diag([A, D, C]),
    )


def kronecker(sp, a, b):
    A, D = sp.diags_array(a, offsets=1), sp.diags_array(b)
    return sp.kron(A, D), sp.kron(sp.eye_array(2), A), sp.kron(A, P[:2, :2]), sp.kronsum(A, D)


def assignments(sp, a, b):
    A = square(sp, a * (1 + 0 * b[0])).tolil()
    A[0, :] = 0
    A[0, 0] = 1
    A[1, 3] += b[0]
    A[1, 3] *= b[1]
    A[:, 2] = 0
    A[2] = b
    A[np.ix_([1, 3], [0, 3])] += b.reshape(2, 2)
    before = A.tocsr()
    A[[0, 3], [1, 1]] = b[:2]
    A.setdiag(b * b, 1)
    A[1:3, :] = before[:2]
    A.setdiag(0.5, -3)
    return before, A


def into_a_buffer(sp, a):
    A = sp.lil_matrix((3, 3), dtype=a.dtype)
    A[0, 0] = 2.0
    for i in range(2):
        A[i, i] += a[i]
        A[i, i + 1] = -a[i]
        A[i + 1, i + 1] += a[i] * a[2]
    return A.tocsr()


def through_data(sp, a):
    A, C = wide(sp, a), wide(sp, a * a, "coo_array")
    transposed, before = A.T, A.copy()
    A.data[A.indptr[2] : A.indptr[3]] *= a[0]
    C.data = C.data * np.arange(6)
    B = wide(sp, a, "csc_array")
    B.data[B.indices == 2] = 1.0
    B *= a[1]
    return A, transposed, before, B, C


def solves(sp, a, b):
    A, C = square(sp, a), sp.csc_array(S + 0 * np.zeros((), b.dtype))
    lu = sp.linalg.splu(A.astype(np.result_type(a.dtype, b.dtype)))
    solutions = lu.solve(b), lu.solve(b, "T"), lu.solve(b, "H"), sp.linalg.factorized(C)(b)
    return (
        *solutions,
        sp.linalg.spsolve(A.T, b),
        sp.linalg.spsolve(A, S[0]),
        sp.linalg.spsolve(C, b),
    )


def more_linalg(sp, a):
    A = square(sp, a)
    return (
        sp.linalg.inv(A),
        sp.linalg.spsolve(A, sp.csc_array(P.T)),
        sp.linalg.spsolve_triangular(sp.tril(A, format="csr"), a[:4]),
        sp.linalg.matrix_power(A / 8, 3),
    )


def iterations(sp, a, b):
    A = square(sp, a)
    normal = A.conj().T @ A
    return sp.linalg.gmres(A, b, rtol=1e-14)[0], sp.linalg.cg(normal, b, x0=b / 50, rtol=1e-14)[0]


def incomplete_solves(sp, b):
    factors = sp.linalg.spilu(scipy.sparse.csc_array(S), drop_tol=0.2)
    return factors.solve(b), factors.solve(b, "T")


def norms(sp, a):
    A = wide(sp, a)
    return sp.linalg.norm(A), sp.linalg.norm(A, 1), sp.linalg.norm(A, axis=1), abs(A), A.power(1.5)


def neumann(solve, k, b):
    """Only differences are the same for all solutions."""
    D = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, 1], shape=(3, 4))
    return np.diff(solve(D, k, b - np.mean(b)))


def by_tapekit(D, k, b):
    A = D.T @ sparse.diags_array(k) @ D
    with suppress(SolveError):  # This load is not balanced.
        sparse.linalg.spsolve(A, b + 1)
    return sparse.linalg.spsolve(A, b)


def by_iteration(D, k, b):
    return sparse.linalg.cg(D.T @ sparse.diags_array(k) @ D, b, rtol=1e-13, atol=1e-14)[0]


def by_least_squares(D, k, b):
    return np.linalg.lstsq(D.T @ np.diag(k) @ D, b, 1e-10)[0]


CASES = [
    *(
        case(
            partial(neumann, solve),
            positive((3,)),
            (4,),
            plain=partial(neumann, by_least_squares),
            skip="0-d empty broadcast complex narrow alone",
        )
        for solve in (by_tapekit, by_iteration)
    ),
    both(diagonals, (4,), (3,)),
    both(other_forms, (6,)),
    both(sums_and_scalings, (6,), positive((3,))),
    both(products, (6,), (4,)),
    both(dense_products, (6,), (4,)),
    both(dense_products, (6,), (4, 2)),
    both(reductions, (6,)),
    both(selections, (6,)),
    both(blocks, (6,), (4,)),
    both(kronecker, (2,), (2,)),
    both(assignments, (6,), (4,)),
    both(into_a_buffer, (3,)),
    both(through_data, (6,)),
    both(solves, (6,), (4,)),
    both(solves, (6,), (4, 2)),
    both(solves, (6,), Input((4,), is_complex=True)),
    both(more_linalg, (6,)),
    both(iterations, (6,), (4,)),
    both(incomplete_solves, (4,)),
    both(incomplete_solves, (4, 2)),
    both(norms, positive((6,))),
]
