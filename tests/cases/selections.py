"""Choices, indices, and writes."""

import numpy as np
from checker import between, case, complex_input

HOLES = np.array([[0, np.nan, 0], [np.inf, 0, -np.inf]])


def writing(write, *inputs, **options):
    def written(a, *rest):
        write(a, *rest)
        return a

    name = f"write at line {write.__code__.co_firstlineno}"
    return case(written, *inputs, name=name, skip="alone", **options)


def three_bins(a):
    return np.digitize(a, [-0.5, 0.5])


def assignments(a, b):
    a[0] = b
    a[[1, 1], [0, 0]] = b[:2]
    a[a < -1] = 0
    a.flat[::4] = b[:2] ** 2
    a[np.argmax(b) % 2, 1:] *= b[0]


def scatters(a, b):
    np.add.at(a, ([0, 0, 1], [2, 2, 1]), b)
    np.subtract.at(a.T, [1, 1], b[:2])
    np.add.at(a[0], three_bins(b), b**2)


def combinations(a, b):
    for ufunc in (np.multiply, np.divide, np.maximum, np.minimum):
        ufunc.at(a, ([0, 0, 1], [2, 2, 1]), b + 2 * (ufunc is np.divide))


def puts(a, b):
    np.put(a, [0, -1, 0], b)
    a.put([7, 2], b[0], mode="wrap")
    np.put_along_axis(a, np.argmin(a, 1, keepdims=True), b[1], 1)


def masks(a, b):
    np.putmask(a, a > 0.5, b)
    np.place(a, a < -0.5, b[:2])
    np.copyto(a, b**2, where=a > 1)


def diagonals(a, b):
    np.fill_diagonal(a, b)
    np.fill_diagonal(a.T, b[0], wrap=True)
    np.einsum("ii->i", a[:, 1 : 1 + len(a)])[...] *= 3


def in_place_methods(a):
    a.sort(0)
    a[0].partition([0, 1])
    a[1, :1].fill(a[0, 0] ** 2)


def parts(z, b):
    z.real[0] = b
    z.imag[:, 1:] *= b[1:]
    np.add.at(z.imag[1], [0, 0], b[:2])


def outs(a, b):
    np.clip(a, -1, 1, a)
    np.sum(a, 0, None, b)
    a[0] = np.dot(b[:2], a, b.copy())


CASES = [
    case(lambda a, b: (np.where(a > b, a, b**2), np.where(a, b, 1.0)), (2, 3), (2, 3)),
    case(lambda a, b: (np.clip(a, -1, b), np.clip(a, min=b), a.clip(max=b)), (2, 3), (2, 3)),
    case(lambda a: (np.clip(a, -0.5, 0.5), np.ones(3).clip(a, a + 1)), (2, 3)),
    case(lambda a, b: np.select([a > 0.5, a > b], [a**2, b], a * b), (2, 3), (2, 3)),
    case(lambda a: np.piecewise(a, [a < -0.5, a > 0.5], [1.0, 2.0, 3.0]) * a, (2, 3)),
    case(lambda a: np.piecewise(a, [a < 0], [np.cumsum, 2.0]), (2, 3), guarded=True),
    case(lambda a: np.nan_to_num(a + HOLES, nan=2, posinf=3, neginf=-3), (2, 3)),
    case(lambda a: (np.tril(a), np.triu(a, 1), np.tril(a[0], -1)), (2, 2, 3)),
    case(lambda a: (np.take(a, [0, -1, 0]), a.take(1, 1), np.take(a, [[7]], mode="wrap")), (2, 3)),
    case(lambda a: (np.take(a, np.argmax(a, 0), 1), np.take(a, [-3, 9], 0, mode="clip")), (2, 3)),
    case(lambda a: np.take_along_axis(a, np.argsort(a**2, 0), 0), (3, 2)),
    case(
        lambda a, b: (np.choose(three_bins(a), [a, b, 1]), (a > 0).choose([a, b])),
        (2, 3),
        (3,),
        skip="alone",
    ),
    case(lambda a: (np.sort(a), np.sort(a, 0), np.sort(a, None), np.sort_complex(a)), (2, 3)),
    case(lambda a: (np.partition(a, 1)[:, 1], a[0, np.argpartition(a[0], 2)[2]]), (2, 4)),
    case(
        lambda a: (a[0, a[1].argmax()], a[:, a.argmin(1)], a.argsort(), a.argpartition(1)), (2, 3)
    ),
    case(lambda a: (np.argmin(a), np.nanargmax(a + HOLES, 0), np.nanargmin(a + HOLES)), (2, 3)),
    case(lambda a: a[np.ix_(np.argsort(a[:, 0]), [True, False, True])], (2, 3)),
    case(lambda a: a[np.unravel_index(np.argmax(a), a.shape)], (2, 3)),
    case(lambda a: np.ravel_multi_index((np.argmax(a, 0), [0, 1, 2]), a.shape), (2, 3)),
    case(lambda a: (np.any(a > 1), np.all(a > -1, 0), (a > 1).any(1), (a > 1).all()), (2, 3)),
    case(lambda a: (np.any(a > 0, 0, where=a < 1), np.count_nonzero(a > 0, axis=-1)), (2, 3)),
    case(lambda a, b: (np.isclose(a, b, atol=abs(b)), np.allclose(a, b, 0, 2)), (2, 3), (2, 3)),
    case(lambda a, b: (np.array_equal(a > 0, b > 0), np.array_equiv(a, a)), (2,), (2,)),
    case(lambda a: (np.round(a, 1) * a, np.around(a), a.round(), np.fix(a)), (2, 3)),
    case(lambda a: [f(a + HOLES) for f in (np.isposinf, np.isneginf)], (2, 3)),
    case(
        lambda a: (np.isreal(a), np.iscomplex(a), np.isin(a.round(), [0, 1]), np.lexsort(a)), (2, 3)
    ),
    case(lambda a, b: np.searchsorted(a, b, sorter=np.argsort(a)), (4,), (2, 3)),
    case(lambda a, b: np.sort(a).searchsorted(b, "right"), (4,), (2, 3), skip="alone"),
    case(
        lambda a: (a[np.nonzero(a > 0)], a[np.where(a > 1)], (a > 0).nonzero()),
        (2, 3),
        guarded=True,
    ),
    case(lambda a: (np.flatnonzero(a > 0), np.argwhere(a > 0), a[a > 0]), (2, 3), guarded=True),
    case(lambda a: (np.extract(a > 0, a), np.compress(a[0] > 0, a, 1)), (2, 3), guarded=True),
    case(lambda a: (a.compress([0, 1], 0), np.trim_zeros(a[0] * [0, 1, 0])), (2, 3)),
    case(lambda a: np.unique(np.concatenate([a, a[:1]]), True, True, True), (2, 2), guarded=True),
    writing(assignments, (2, 3), (3,)),
    writing(scatters, (2, 3), (3,)),
    writing(combinations, (2, 3), (3,)),
    writing(puts, (2, 3), (3,)),
    writing(masks, (2, 3), (3,)),
    writing(diagonals, (2, 5), (3,)),
    writing(in_place_methods, (2, 3)),
    writing(parts, complex_input(), (3,)),
    writing(outs, (2, 3), (3,)),
    case(lambda w: (np.bincount([0, 3, 0], w), np.bincount([1, 1, 0], w, minlength=4)), (3,)),
    case(
        lambda a, w: (np.bincount(three_bins(a), w, 3), np.bincount(a > 0, None, 2)),
        (5,),
        (5,),
        skip="empty",
    ),
    case(lambda a, w: np.histogram(a, 3, weights=w, density=True), (6,), between(1, 2, (6,))),
    case(lambda a: (np.histogram(a, [-1, 0, 1]), np.histogram(a, 2, (-1, 1), weights=a)), (6,)),
]
