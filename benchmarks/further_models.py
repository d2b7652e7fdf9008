"""Pair forces, departure points and element operators. `scale` multiplies the number of steps."""

import numpy as np

from benchmarks.cases import Case, jax_peers, noise


def molecules(scale=1, side=6, dt=0.002):
    """A periodic Lennard-Jones fluid by velocity Verlet, by the initial velocities."""
    box, count = 1.2 * side, side**3
    lattice, apart = 1.2 * np.indices((side,) * 3).reshape(3, -1).T, np.eye(count)

    def model(lib, v0):
        xp = lib.np

        def forces(x):
            d = x[:, None, :] - x[None, :, :]
            d = d - box * xp.round(d / box)
            r2 = xp.sum(d**2, axis=-1) + apart
            r6 = 1 / r2**3
            strength = xp.where(r2 < 2.5**2, 24 * r6 * (2 * r6 - 1) / r2, 0.0)
            return xp.sum(strength[:, :, None] * d, axis=1)

        def step(state, _):
            x, v, f = state
            x = x + dt * v + dt**2 / 2 * f
            new = forces(x)
            return x, v + dt / 2 * (f + new), new

        x0 = xp.asarray(lattice)
        return xp.mean(lib.loop(step, (x0, v0, forces(x0)), 100 * scale)[1] ** 2)

    return Case(model, 0.5 * noise(count, 3), jax_peers(model))


def smoke(scale=1, n=128, dt=0.7):
    """Semi-Lagrangian transport of a tracer and of the velocity itself, by the initial velocity."""
    i, j = np.indices((n, n))
    puff = np.exp(-((i - n / 2) ** 2 + (j - n / 3) ** 2) / (n / 8) ** 2)

    def model(lib, velocity):
        xp = lib.np

        def advect(q, u, v):
            x, y = (i - dt * u) % n, (j - dt * v) % n
            i0, j0 = xp.floor(x).astype(int), xp.floor(y).astype(int)
            i1, j1, s, t = (i0 + 1) % n, (j0 + 1) % n, x - i0, y - j0
            low = (1 - t) * q[i0, j0] + t * q[i0, j1]
            return (1 - s) * low + s * ((1 - t) * q[i1, j0] + t * q[i1, j1])

        def step(state, _):
            q, u, v = state
            return advect(q, u, v), advect(u, u, v), advect(v, u, v) + 0.002 * q

        start = xp.asarray(puff), velocity[0], velocity[1]
        return xp.sum((lib.loop(step, start, 50 * scale)[0] - puff.T) ** 2)

    x, y = 2 * np.pi * (np.array([i, j]) + 0.37) / n
    swirl = np.array([np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y)])
    return Case(model, swirl + 0.1, jax_peers(model))


def galerkin(scale=1, cells=16, nodes=6, dt=2e-3):
    """Nodal discontinuous Galerkin for 2-D Burgers' equation, by the initial state."""
    legendre = np.polynomial.legendre.Legendre.basis(nodes - 1)
    points = np.r_[-1, legendre.deriv().roots(), 1]
    values, gaps = legendre(points), points[:, None] - points + np.eye(nodes)
    D = values[:, None] / values / gaps
    D -= np.diag(D.sum(axis=1))
    lift = np.eye(nodes)[[0, -1]] * nodes * (nodes - 1) / 2

    def model(lib, u0):
        xp = lib.np

        def jumps(first, last, axis):
            beyond = xp.roll(first, -1, axis)
            flux = (last**2 + beyond**2) / 4 - (beyond - last)
            return xp.stack([xp.roll(flux, 1, axis) - first**2 / 2, last**2 / 2 - flux], axis=-1)

        def slope(u):
            f = u**2 / 2
            inner = xp.einsum("ik,xykj->xyij", D, f) + f @ D.T
            across = xp.einsum("xyjs,si->xyij", jumps(u[:, :, 0], u[:, :, -1], 0), lift)
            return across + jumps(u[..., 0], u[..., -1], 1) @ lift - inner

        def step(u, _):
            return u + dt * slope(u + dt / 2 * slope(u))

        return xp.mean(lib.loop(step, u0, 200 * scale) ** 4)

    x = np.pi * (2 * np.arange(cells)[:, None] + points + 1) / cells
    start = 1 + np.sin(x)[:, None, :, None] * np.cos(x)[None, :, None, :] / 2
    return Case(model, start, jax_peers(model))
