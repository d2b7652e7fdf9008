"""Eigenvalues of a membrane with a density at each node."""

import numpy as np
import scipy.linalg
import scipy.sparse

from benchmarks.harness import Row, best_of, milliseconds
from benchmarks.recording import on_tapekit
from tapekit.scipy import sparse


def differences(n):
    return scipy.sparse.diags_array([-1.0, 1], offsets=[-1, 0], shape=(n + 1, n))


NX, NY = 200, 150
GRADIENT = scipy.sparse.vstack(
    [
        scipy.sparse.kron(scipy.sparse.eye_array(NY), differences(NX)),
        scipy.sparse.kron(differences(NY), scipy.sparse.eye_array(NX)),
    ],
    format="csr",
)
DENSITY = 1 + np.random.default_rng(0).random(NX * NY) / 2


def matrices(density):
    tension = sparse.diags_array(abs(GRADIENT) @ density**3)
    return GRADIENT.T @ tension @ GRADIENT, sparse.diags_array(density)


def lowest(density, k):
    stiffness, mass = matrices(density)
    return sparse.linalg.eigsh(stiffness, k, M=mass, sigma=0)


def eigenvalue_rows(k):
    stiffness, mass = (matrix.tocsc() for matrix in matrices(DENSITY))
    f = on_tapekit(lambda x: lowest(x, k)[0][0], DENSITY)
    mode = on_tapekit(lambda x: np.sum(lowest(x, k)[1][:, 0] ** 4), DENSITY)
    plain, replay, gradient, of_mode = best_of(
        lambda: scipy.sparse.linalg.eigsh(stiffness, k, M=mass, sigma=0),
        lambda: f(DENSITY),
        f.derivative,
        lambda: (mode(DENSITY), mode.derivative()),
        repeats=3,
    )
    name, unit = f"{NX * NY:,} unknowns, k = {k}", "× eigsh"
    detail = milliseconds(eigsh=plain, gradient=gradient)
    yield Row(f"{name}: an eigenvalue's gradient", gradient / plain, unit, 0.1, detail=detail)
    yield Row(f"{name}: replay, with assembly", replay / plain, unit)
    yield Row(f"{name}: replay and gradient of a mode", of_mode / plain, unit)


def rows():
    for k in (1, 6):
        yield from eigenvalue_rows(k)
