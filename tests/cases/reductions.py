"""Reductions, scans, statistics, and the methods of ufuncs."""

import numpy as np
from checker import between, case, positive

from tapekit.arrays.functions.ufunc_methods import ASSOCIATIVE, ORDERED, PAIRWISE

ZEROS = np.array([[1.0, 0, 1, 1, 1], [0, 1, 1, 0, 1]])
HOLES = np.array([[0, np.nan, 0], [0, 0, np.nan]])


def over_axes(name):
    function = getattr(np, name)
    return [
        case(lambda a: (function(a), function(a, keepdims=True)), (2, 3), name=name),
        case(
            lambda a: (function(a, 1), function(a, (2, 0), keepdims=True), function(a, ())),
            (2, 3, 2),
            name=f"{name} along axes",
        ),
    ]


def masked(a):
    keep = a < 1
    return (
        np.sum(a, 0, where=keep, initial=2.0),
        np.prod(a, 1, where=keep, initial=2.0),
        np.max(a, 0, where=keep, initial=-0.3),
        np.min(a, initial=0.1),
    )


def at_zeros(a):
    # The zeros are there at the point, and differences move off them.
    return np.prod(a * ZEROS, 1), np.cumprod(a * ZEROS, 1)


def scans(a):
    return (
        *(f(a, *axis) for f in (np.cumsum, np.cumprod) for axis in ((), (0,), (-1,))),
        np.cumulative_sum(a, axis=-1, include_initial=True),
        np.cumulative_prod(a, axis=0, include_initial=True),
    )


def methods_of(ufunc):
    def use(a):
        a = a > 0 if ufunc.__name__.startswith("logical") else a
        return ufunc.reduce(a), ufunc.reduce(a, -1, keepdims=True), ufunc.accumulate(a, -1)

    given = positive((2, 3)) if ufunc in ORDERED else (2, 5)
    return case(use, given, name=f"{ufunc.__name__}.reduce")


def norms(*orders, **options):
    return lambda a: [np.linalg.norm(a, order, **options) for order in orders]


CASES = [
    *(c for name in ["sum", "prod", "mean", "var", "max", "min"] for c in over_axes(name)),
    case(lambda a: (np.std(a), np.std(a, -1, ddof=1), np.std(a) ** 2), (2, 3)),
    case(lambda a: (np.amax(a, 0), np.amin(a, -1), np.ptp(a), np.ptp(a, 0)), (2, 3)),
    case(masked, (2, 3)),
    case(lambda a: [f(a, 1, where=ZEROS > 0) for f in (np.mean, np.var, np.std)], (2, 5)),
    case(lambda a, m: np.var(a, 0, mean=m, correction=1), (3, 2), (1, 2), skip="alone"),
    case(lambda a: (np.sum(a > 0) * a, np.mean(a > 0), np.sum(a > 0, dtype=float)), (2, 3)),
    case(at_zeros, (2, 5)),
    case(scans, (2, 3)),
    case(lambda a: (np.cumprod(a), np.prod(a), np.cumsum(a > 0)), (11,)),
    case(lambda a, w: np.average(a, weights=w), (2, 3), positive(), guarded=True),
    case(lambda a, w: np.average(a, 1, w, returned=True), (2, 3), positive((3,))),
    case(lambda a: np.average(a, 0, returned=True, keepdims=True), (2, 3)),
    case(lambda a: (np.cov(a), np.cov(a, rowvar=False, bias=True), np.corrcoef(a)), (2, 4)),
    case(lambda a, w: np.cov(a, a**2, fweights=[1, 2, 1], aweights=w.real), (3,), positive((3,))),
    case(lambda a: (np.median(a), np.median(a, 0), np.median(a, 1, keepdims=True)), (2, 3)),
    case(lambda a: (np.quantile(a, [0, 0.3, 1], 1), np.percentile(a, 35)), (2, 4)),
    case(lambda a: [np.quantile(a, 0.4, method=m) for m in ("lower", "hazen")], (2, 4)),
    case(np.quantile, (5,), between(0.1, 0.9, (2,)), skip="alone"),
    case(lambda a: [f(a + HOLES, 1) for f in (np.nansum, np.nanprod, np.nanmean)], (2, 3)),
    case(
        lambda a: [f(a + HOLES) for f in (np.nanvar, np.nanstd, np.nanmax, np.nanmin)],
        (2, 3),
        skip="0-d",
    ),
    case(lambda a: (np.nanmedian(a + HOLES, 1), np.nanpercentile(a + HOLES, 20)), (2, 3)),
    case(lambda a: np.nanquantile(a + HOLES, [0.3, 1], 0, keepdims=True), (2, 3)),
    case(lambda a: (np.nancumsum(a + HOLES), np.nancumprod(a + HOLES, 1)), (2, 3)),
    case(norms(None, 2, 1, 0, 3, -1.5, np.inf, -np.inf), (4,)),
    case(norms(None, "fro", 1, -1, np.inf, -np.inf), (2, 3)),
    case(norms(2, -2, "nuc"), (2, 3)),
    case(norms(None, 1, axis=(2, 0), keepdims=True), (2, 3, 2)),
    case(lambda a: (np.linalg.norm(a) ** 2, np.linalg.norm(a, axis=0)), (2, 3, 2)),
    case(lambda a: (np.linalg.vector_norm(a, axis=(0, 2)), np.linalg.matrix_norm(a)), (2, 3, 2)),
    *map(methods_of, ASSOCIATIVE + ORDERED),
    case(lambda a, b: [u.outer(a, b) for u in PAIRWISE], positive((2,)), positive((1, 3))),
    case(lambda a: [u.reduceat(a, [0, 3, 1, 2], -1) for u in ASSOCIATIVE[:4]], (2, 5)),
    case(lambda a: (a.sum(0), a.prod(), a.mean(), a.var(), a.std(1), a.max(), a.min(0)), (2, 3)),
    case(lambda a: (a.cumsum(), a.cumprod(0), a.trace(), a.dot(a.T)), (2, 3)),
    case(lambda a: (np.sum(a, 0, None, None, True), np.var(a, 0, None, None, 1)), (2, 3)),
]
