import numpy as np
import scipy.linalg
from checker import between, case

from tapekit.scipy import sparse


def banded(diagonal, side):
    return sparse.diags_array([np.conjugate(side), np.real(diagonal), side], offsets=[-1, 0, 1])


def matrices(d, e):
    return banded(d + 5 * np.arange(1, 7), e), banded(1 + d / 10, e / 10)


def products(values, vectors):
    return values, vectors[:, None] * np.conjugate(vectors)


def generalised(d, e):
    a, m = matrices(d, e)
    values, vectors = sparse.linalg.eigsh(a, 2, m, sigma=0.0)
    return products(values, vectors)


def dense(d, e):
    a, m = matrices(d, e)
    return products(*scipy.linalg.eigh(a.toarray(), m.toarray(), subset_by_index=[0, 1]))


CASES = [
    case(generalised, between(-1, 1, (6,)), (5,), plain=dense, skip="0-d empty broadcast views"),
]
