import numpy as np
from checker import case

from tapekit.scipy import linalg

la = np.linalg


def flipped(a):
    return np.swapaxes(a, -1, -2)


def regular(a):
    return a + 5 * np.eye(*a.shape[-2:])


def pivoting(a):
    return regular(a)[..., np.roll(np.arange(a.shape[-2]), 1), :]


def spaced(a):
    return a + 6 * np.eye(*a.shape[-2:]) * np.arange(1, a.shape[-1] + 1)


def projectors(vectors):
    """They do not depend on the vectors' signs, which LAPACK changes from point to point."""
    return vectors[..., :, None, :] * np.conjugate(vectors[..., None, :, :])


def pairs(found):
    return found[0], projectors(found[1])


def triples(found):
    u, s, vh = found
    return s, projectors(u), u[..., :, None, :] * flipped(vh)[..., None, :, :]


def bands(ab, diagonal):
    return ab + 7 * (np.arange(len(ab)) == diagonal)[:, None]


def with_lu(a, b):
    lu, pivots = factor = linalg.lu_factor(pivoting(a))
    solves = [linalg.lu_solve(f, b, k) for f in (factor, (lu * 1.0, pivots)) for k in (0, 1, 2)]
    return lu, pivots, solves


def with_cholesky(a, b):
    factors = [linalg.cho_factor(regular(a), lower) for lower in (False, True)]
    # What stands in the other triangle is unspecified, and differs between SciPy's versions.
    return [
        (
            np.tril(c if lower else c.T),
            linalg.cho_solve((c, lower), b),
            linalg.cho_solve((c * 1.0, lower), b),
        )
        for c, lower in factors
    ]


def least_squares(a, b):
    x, residues, *rest = linalg.lstsq(regular(a), b)
    return x, np.real(residues), *rest  # SciPy 1.18 gives this sum of squares a complex type.


STRUCTURES = None, "sym", "her", "pos", "diagonal", "tridiagonal", "upper triangular"

CASES = [
    case(lambda a, b: la.solve(pivoting(a), b), (3, 3), (3,)),
    case(lambda a, b: la.solve(pivoting(a), b), (3, 3), (2, 3, 2)),
    case(lambda a, b: (la.solve(regular(a), b), la.solve(regular(a), b[0])), (3, 2, 2), (2, 2)),
    case(lambda a, b: la.solve(regular(a), b * (1 + 2j)), (2, 2), (2, 3)),
    case(lambda a: (la.inv(regular(a)), la.det(a), la.slogdet(-regular(a))), (2, 3, 3)),
    case(lambda a: (la.inv(pivoting(a)), la.det(a), la.slogdet(pivoting(a))), (2, 2)),
    case(lambda a: la.det(a * [1, 1e-5, 1]) * 1e5, (2, 3, 3), skip="third"),
    case(lambda a: (la.cholesky(regular(a)), la.cholesky(regular(a), upper=True)), (2, 3, 3)),
    case(lambda a: (pairs(la.eigh(spaced(a))), la.eigvalsh(spaced(a), "U")), (2, 3, 3)),
    case(lambda a: (la.eigh(spaced(a)), la.eigh(spaced(a), "U")), (3, 3), guarded=True),
    case(lambda a: (triples(la.svd(spaced(a))), la.svdvals(spaced(a))), (2, 2, 2)),
    case(lambda a: [triples(la.svd(x, False)) for x in (spaced(a), spaced(a).T)], (4, 2)),
    case(lambda a: la.svd(spaced(a), full_matrices=False), (3, 2), guarded=True),
    case(lambda a: (la.cond(spaced(a)), la.cond(spaced(a), "fro"), la.matrix_rank(a)), (3, 3)),
    case(lambda a: (la.qr(regular(a)), la.qr(flipped(regular(a))), la.qr(a + 2, "r")), (2, 3, 2)),
    case(lambda a: (la.pinv(regular(a)), la.pinv(flipped(regular(a)))), (2, 3, 2)),
    case(lambda a, b: (la.lstsq(regular(a), b), la.lstsq(regular(a).T, b[:2, 0])), (4, 2), (4, 2)),
    case(lambda a: [la.matrix_power(regular(a) / 5, n) for n in (-2, 0, 1, 5)], (2, 2, 2)),
    case(lambda a, b: (la.multi_dot([b, a, a.T]), la.multi_dot([a, a.T, b])), (3, 2), (3,)),
    case(lambda a, b: la.tensorsolve(regular(a).reshape(2, 2, 4), b), (4, 4), (2, 2)),
    case(lambda a: la.tensorinv(regular(a).reshape(4, 2, 2), 1), (4, 4)),
    case(lambda a, b: [linalg.solve(regular(a), b, assume_a=s) for s in STRUCTURES], (3, 3), (3,)),
    case(lambda a, b: linalg.solve(regular(a), b, True, assume_a="pos"), (2, 2, 2), (2, 1)),
    case(lambda a, b: linalg.solve(pivoting(a), b, transposed=True), (3, 3), (3, 2)),
    case(lambda a, b: [linalg.solve_triangular(regular(a), b, k) for k in "NTC"], (3, 3), (3, 2)),
    case(lambda a, b: linalg.solve_triangular(a, b, 1, True, True), (3, 3), (3,)),
    case(lambda a, b: linalg.solve_triangular(a, b, 1, True, True), (2, 2, 2), (2, 3)),
    case(lambda ab, b: linalg.solve_banded((1, 1), bands(ab, 1), b), (3, 5), (5,)),
    case(lambda ab, b: linalg.solve_banded((1, 1), bands(ab, 1), b), (3, 2), (2, 2)),
    case(lambda ab, b: linalg.solve_banded((2, 1), bands(ab, 1), b), (4, 5), (5, 2)),
    case(lambda ab, b: linalg.solveh_banded(bands(ab, 2), b), (3, 4), (4,)),
    case(
        lambda ab, b: linalg.solveh_banded(bands(ab, 0), b, lower=True),
        (2, 4),
        (4, 2),
        skip="empty",
    ),
    case(with_lu, (3, 3), (3,)),
    case(with_cholesky, (3, 3), (3, 2)),
    case(lambda a: (linalg.cholesky(regular(a)), linalg.inv(regular(a)), linalg.det(a)), (3, 3)),
    case(lambda a, m: pairs(linalg.eigh(spaced(a), regular(m / 3))), (3, 3), (3, 3)),
    case(
        lambda a: pairs(linalg.eigh(spaced(a), lower=False, subset_by_index=[1, 2])),
        (3, 3),
        skip="empty",
    ),
    case(lambda a: linalg.eigvalsh(spaced(a), subset_by_value=[9, 30]), (3, 3)),
    case(lambda a, m: linalg.eigvalsh(spaced(a), regular(m / 3)), (2, 2, 2), (2, 2)),
    case(lambda a: (triples(linalg.svd(spaced(a))), linalg.svdvals(a), linalg.norm(a)), (2, 2)),
    case(lambda a: (linalg.qr(regular(a), mode="economic"), linalg.pinv(regular(a))), (3, 2)),
    case(least_squares, (3, 2), (3,)),
    case(lambda a: linalg.expm(a), (2, 2, 2)),
    case(lambda a: linalg.sqrtm(regular(a)), (2, 2)),
    case(lambda a: linalg.logm(regular(a)), (2, 2), skip="complex"),
]
