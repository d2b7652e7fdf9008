"""Products, stencils and polynomials."""

import numpy as np
from checker import between, case

KNOTS = np.array([-1.0, -0.2, 0.3, 1.1])


def einsum(subscripts, *shapes, **options):
    return case(lambda *xs: np.einsum(subscripts, *xs, **options), *shapes, name=subscripts)


def modes(function):
    return lambda a, v: [function(a, v, mode) for mode in ("full", "same", "valid")]


CASES = [
    *(
        case(np.matmul, left, right, name=f"matmul {left} {right}")
        for left, right in [
            ((3,), (3,)),
            ((2, 3), (3,)),
            ((2,), (2, 3)),
            ((2, 3), (3, 2)),
            ((2, 2, 3), (3,)),
            ((2, 2, 3), (3, 2)),
            ((2, 1, 1, 3), (2, 3, 2)),
        ]
    ),
    einsum("ij,jk", (2, 3), (3, 2)),
    einsum("eqi,ejq->jei", (2, 3, 4), (2, 4, 3), optimize=True),
    einsum("...i, ...i -> ...", (2, 1, 3), (2, 3)),
    einsum("i,ij,j", (2,), (2, 3), (3,)),
    einsum("ei,eq,ej,->eij", (2, 2), (2, 3), (2, 2), ()),
    einsum("iij,jK", (2, 2, 3), (3, 2)),
    einsum("ij,ij->i", (2, 1), (2, 3)),
    case(lambda a: [np.einsum(s, a) for s in ("ii", "ii->i", "ji", "ij->", "i...->...")], (3, 3)),
    case(lambda a, b: np.einsum(a, [30, 1], b, [1, ...], [..., 30]), (2, 3), (3, 2)),
    case(lambda a: np.einsum("ij,ij->i", a > 0, a < 1), (2, 3)),
    case(
        lambda a, b: (np.dot(a, b), np.inner(a, b.T[..., 0, :].T), np.dot(2, a)), (2, 3), (2, 3, 3)
    ),
    case(lambda a, b: (np.dot(a, b), np.inner(a, b), np.vdot(a, b), np.outer(a, b)), (3,), (3,)),
    case(lambda a, b: [np.tensordot(a, b, n) for n in (0, 2, ([1, 0], [1, 0]))], (2, 3), (2, 3)),
    case(lambda a, b: (np.vecdot(a, b), np.matvec(a, b), np.vecmat(b, a.T)), (2, 3), (3,)),
    case(lambda a, b: (np.kron(a, b), np.kron(b, a)), (2, 2), (3,)),
    case(lambda a, b: (np.cross(a, b), np.cross(a.T, b, axisa=0, axisc=0)), (2, 3), (3,)),
    case(lambda a: (np.trace(a), np.trace(a, 1, 2, 1), np.linalg.trace(a)), (2, 3, 3)),
    case(lambda a, b: [f(a, b) for f in (np.linalg.matmul, np.linalg.outer)], (3,), (3,)),
    case(lambda a, b: (np.linalg.cross(a, b), np.linalg.vecdot(a, b, axis=0)), (2, 3), (2, 3)),
    case(lambda a, b: np.linalg.tensordot(a, b, axes=1), (2, 3), (3,)),
    case(lambda a: (np.diff(a), np.diff(a, 2), np.diff(a, axis=0), np.diff(a > 0)), (2, 4)),
    case(lambda a, b: (np.diff(a, 1, 0, 0, b), np.ediff1d(a, b, 1.0)), (2, 3), (1, 3)),
    case(lambda a: (np.gradient(a), np.gradient(a, 0.1, 0.2, edge_order=2)), (3, 4)),
    case(lambda a, h: np.gradient(a, h, axis=-1), (2, 2), between(1, 2, ())),
    case(
        lambda a, x: [np.gradient(a, KNOTS + x, axis=0, edge_order=n) for n in (1, 2)],
        (4, 2),
        between(-0.1, 0.1, (4,)),
    ),
    case(lambda y, x: (np.trapezoid(y, x), np.trapezoid(y.T, x, axis=0)), (2, 3), (3,)),
    case(
        lambda y, h: (np.trapezoid(y, y**2, axis=0), np.trapezoid(y, dx=h)),
        (2, 3),
        (),
        skip="alone",
    ),
    *(case(modes(f), (5,), (n,)) for f in (np.convolve, np.correlate) for n in (3, 4)),
    *(case(modes(f), (2,), (5,)) for f in (np.convolve, np.correlate)),
    case(lambda x, d, f: np.interp(x, KNOTS + d / 9, f), (2, 3), (4,), (4,), skip="broadcast"),
    case(lambda x, f: np.interp(x.real, KNOTS, f, 2.0, f[0] ** 2), (6,), (4,)),
    case(lambda x, f: np.interp(3 * x, KNOTS, f, period=2.5), (6,), (4,)),
    case(lambda p, x: (np.polyval(p, x), np.polyval([1, 2, 3], x)), (3,), (2, 3)),
    case(lambda p, q: [f(p, q) for f in (np.polyadd, np.polysub, np.polymul)], (2,), (4,)),
    case(lambda p, q: (np.polydiv(p, q), np.poly(p)), (4,), between(1, 2, (3,))),
    case(lambda p: (np.polyder(p, 2), np.polyint(p, 2, [1, 2]), np.vander(p, 3)), (4,)),
    case(lambda x, y: np.polyfit(x, y, 2, w=[1, 2, 1, 3]), (4,), (4, 2), skip="complex"),
]

if np.lib.NumpyVersion(np.__version__) < "2.5.0":  # Later ones refuse vectors in the plane.
    CASES.append(case(lambda a, b: (np.cross(a, b), np.cross(a, b[:2])), (2, 2), (3,)))
