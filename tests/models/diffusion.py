"""Crank-Nicolson steps for diffusion with a varying conductivity and a pulsed source."""

import numpy as np
import scipy.sparse as sparse
import scipy.sparse.linalg as linalg

nx, nt, dt, theta = 20, 12, 0.005, 0.5
x = np.linspace(0, 1, nx + 1)
dx = x[1] - x[0]

start = 1 + 0.3 * np.cos(3 * x)


def model(k):
    F = 0.5 * (k[1:] + k[:-1]) * dt / dx**2
    main, lower, upper = np.zeros(nx + 1), np.zeros(nx), np.zeros(nx)
    main[1:-1] = 1 + theta * (F[1:] + F[:-1])
    lower[:-1] = -theta * F[:-1]
    upper[1:] = -theta * F[1:]
    main[0] = main[nx] = 1
    A = sparse.diags([main, lower, upper], [0, -1, 1], shape=(nx + 1, nx + 1), format="csr")

    u, b, source = np.zeros(nx + 1), np.zeros(nx + 1), np.zeros(nx + 1)
    previous = np.exp(-50 * (x - 0.4) ** 2)
    history = np.zeros((nt, nx + 1))
    for n in range(nt):
        source[:] = np.sin(40 * n * dt) * x * (1 - x)
        b[1:-1] = previous[1:-1] + (1 - theta) * np.diff(F * np.diff(previous))
        b += dt * source
        b[0], b[-1] = 0.2, 0
        u[:] = linalg.spsolve(A, b)
        history[n] = u
        previous, u = u, previous
    return np.trapezoid(np.trapezoid(history**2, x), dx=dt)
