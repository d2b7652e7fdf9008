"""SciPy's integrals, recursive filters, distances, surfaces and the like."""

import numpy as np
import scipy.sparse
from checker import between, case, complex_input, positive

from tapekit.scipy import fftpack, interpolate, linalg, signal, sparse, spatial, stats
from tapekit.scipy.integrate import quad
from tapekit.scipy.sparse.linalg import eigs, expm_multiply
from tapekit.scipy.spatial import distance

SHAPES = "0-d empty broadcast"
REAL = f"{SHAPES} complex"
APART = np.diag([0.0, 6.0, 12.0])
TURNING = np.array([[0.0, 6.0, 0.0], [-12.0, 0.0, 0.0], [0.0, 0.0, 9.0]])
GRID = np.linspace(-1, 1, 5) ** 3, np.linspace(-1, 2, 4)
TABLE = np.cos(np.add.outer(*GRID))
METRICS = "euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine"


def pencil(a, b):
    values, vectors = linalg.eig(a + TURNING, np.eye(3) + b / 9)
    return values, vectors / vectors[0], linalg.eigvals(a + APART, np.eye(3) + b / 9)


def nearest_modes(entries, weights):
    a = sparse.diags_array(
        [entries[:5] - 3, 6 * np.arange(6.0), entries[5:] + 5], offsets=[-1, 0, 1]
    )
    mass = sparse.diags_array(1 + weights / 9, format="csr")
    values, vectors = eigs(a.tocsr(), 2, mass, sigma=1.0)
    order = np.argsort(abs(values - 1))
    return values[order], abs(vectors[:, order]), eigs(a, 1, sigma=32, return_eigenvectors=False)


def filters(b, a, x, zi):
    a = np.concatenate([2 + a[:1] / 2, a[1:]])
    return [
        signal.lfilter(b, a, x),
        signal.lfilter(b, a[0], x, 0),
        signal.lfilter(b, a, x, zi=zi),
        signal.lfilter(b[0], a, x[:, :1].T, 0, zi.T),
    ]


def exponentials(entries, b, t):
    a = sparse.diags_array([entries[:2], 3 * entries[2:]], offsets=[-1, 0], format="csr")
    return expm_multiply(a, b), expm_multiply(a.toarray(), b[:, 0], t / 2, t, 3)


def surfaces(z, x, y):
    found = []
    for data in (z, TABLE):
        spline = interpolate.RectBivariateSpline(*GRID, data, ky=2)
        found += [spline.ev(x, y), spline(np.sort(x), y[0], 1), spline.ev(x[:, None], y, 2, 1)]
        found += [spline.integral(x[0], x[1], y[0], y[1])]
    return found


def normal(x, loc, scale):
    names = "pdf", "logpdf", "cdf", "logcdf", "sf", "logsf"
    frozen = stats.norm(loc, scale=scale)
    return [
        *(getattr(stats.norm, name)(x, loc, scale) for name in names),
        *(getattr(frozen, name)() for name in ("mean", "median", "std", "var", "entropy")),
        *(frozen.ppf(x), frozen.isf(x), frozen.interval(x), frozen.rvs(random_state=1)),
    ]


CASES = [
    case(
        lambda a: (np.linalg.eig(a + APART), np.linalg.eigvals(a + TURNING)),
        between(-1, 1, (3, 3)),
        skip=SHAPES,
    ),
    case(lambda a: linalg.eig(a + TURNING), between(-1, 1, (3, 3)), skip=SHAPES),
    case(
        lambda a: np.linalg.eig(a + APART[:2, :2]), complex_input((2, 2, 2)), skip=f"{SHAPES} real"
    ),
    case(
        pencil,
        between(-1, 1, (3, 3)),
        between(-1, 1, (3, 3)),
        skip=f"{SHAPES} narrow",
        guarded=True,
    ),
    case(
        lambda x, p: [fftpack.diff(x[:n], k, p) for n in (5, 6) for k in (-1, 1, 2, 3)],
        (6,),
        between(4, 8, ()),
        skip=f"{REAL} narrow",
    ),
    case(nearest_modes, (10,), (6,), skip=f"{REAL} narrow", guarded=True),
    case(fftpack.diff, (4,), skip="0-d empty"),
    case(filters, (2,), (3,), (2, 4), (2, 2), skip=f"{SHAPES} narrow alone"),
    case(exponentials, (5,), (3, 2), between(0.2, 0.9, ()), skip=f"{SHAPES} narrow alone"),
    case(lambda b: expm_multiply(scipy.sparse.csr_array(TURNING / 3), b), (3,), skip=SHAPES),
    case(surfaces, (5, 4), between(-1.2, 1.2, (2,)), (2,), skip=f"{REAL} narrow alone"),
    case(
        lambda a, b: [distance.cdist(a, b, metric) for metric in METRICS], (2, 3), (2, 3), skip=REAL
    ),
    case(lambda a, b: spatial.distance_matrix(a, b, 3), (2, 3), (1, 3), skip=f"{REAL} narrow"),
    case(lambda a: distance.squareform(distance.pdist(a)), (3, 2), skip=REAL),
    case(
        normal,
        between(0.1, 0.9, (2,)),
        (2,),
        positive((2,)),
        skip="empty complex narrow alone views",
    ),
    case(
        lambda k, a, b: quad(lambda x: np.exp(k[0] * x) + k[1] * x, a, b)[0],
        (2,),
        (),
        (),
        skip=f"{REAL} narrow alone",
    ),
]
