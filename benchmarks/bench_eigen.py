"""Eigenvalues of a membrane with a density at each node, and time loops with one dense factor."""

import numpy as np
import scipy.linalg
import scipy.sparse

import tapekit as tk
from benchmarks.harness import Row, best_of, milliseconds
from tapekit.scipy import linalg, sparse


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


def recorded(function, at):
    with tk.push_tape():
        x = tk.array(at)
        return tk.ReducedFunctional(function(x), tk.Control(x))


def eigenvalue_rows(k):
    stiffness, mass = (matrix.tocsc() for matrix in matrices(DENSITY))
    f = recorded(lambda x: lowest(x, k)[0][0], DENSITY)
    mode = recorded(lambda x: np.sum(lowest(x, k)[1][:, 0] ** 4), DENSITY)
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


def tridiagonal_steps(solve_banded, diffusivity):
    bands = np.stack([-diffusivity, 1 + 2 * diffusivity, -diffusivity])
    u = np.sin(np.linspace(0, 3, len(diffusivity)))
    for _ in range(500):
        u = solve_banded((1, 1), bands, u)
    return np.sum(u**2)


def rows():
    for k in (1, 6):
        yield from eigenvalue_rows(k)
    for n in (100, 10_000):
        at = np.linspace(1, 2, n)
        f = recorded(lambda x: tridiagonal_steps(linalg.solve_banded, x), at)
        plain, both = best_of(
            lambda at=at: tridiagonal_steps(scipy.linalg.solve_banded, at),
            lambda f=f, at=at: (f(at), f.derivative()),
        )
        name = f"500 tridiagonal solves of {n:,}: replay and gradient"
        yield Row(name, both / plain, "× solve_banded", detail=milliseconds(plain=plain, both=both))
