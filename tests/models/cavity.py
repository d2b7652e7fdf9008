"""Lid-driven cavity flow by projection, with Jacobi sweeps for the pressure."""

import numpy as np

n, nt, nit = 11, 8, 10
dx = dy = 2 / (n - 1)
rho, dt = 1.0, 0.02

start = np.append(np.ones(n), 0.1)  # The lid's speed at each node, and the viscosity.


def source(b, u, v):
    ux = (u[1:-1, 2:] - u[1:-1, :-2]) / (2 * dx)
    uy = (u[2:, 1:-1] - u[:-2, 1:-1]) / (2 * dy)
    vx = (v[1:-1, 2:] - v[1:-1, :-2]) / (2 * dx)
    vy = (v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * dy)
    b[1:-1, 1:-1] = rho * ((ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2)


def pressure(p, b):
    pn = np.empty_like(p)
    for _ in range(nit):
        pn[:] = p
        around = pn[1:-1, 2:] + pn[1:-1, :-2] + pn[2:, 1:-1] + pn[:-2, 1:-1]
        p[1:-1, 1:-1] = (around - dx * dy * b[1:-1, 1:-1]) / 4
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[:, 0] = p[:, 1]
        p[-1, :] = 0


def transport(w, u, v, nu):
    c = w[1:-1, 1:-1]
    advection = u[1:-1, 1:-1] * (c - w[1:-1, :-2]) / dx + v[1:-1, 1:-1] * (c - w[:-2, 1:-1]) / dy
    diffusion = (w[1:-1, 2:] + w[1:-1, :-2] + w[2:, 1:-1] + w[:-2, 1:-1] - 4 * c) / dx**2
    return c + dt * (nu * diffusion - advection)


def model(parameters):
    lid, nu = parameters[:-1], parameters[-1]
    u, v, p, b = (np.zeros((n, n)) for _ in range(4))
    for _ in range(nt):
        un, vn = u.copy(), v.copy()
        source(b, u, v)
        pressure(p, b)
        u[1:-1, 1:-1] = transport(un, un, vn, nu) - dt / (2 * rho * dx) * (
            p[1:-1, 2:] - p[1:-1, :-2]
        )
        v[1:-1, 1:-1] = transport(vn, un, vn, nu) - dt / (2 * rho * dy) * (
            p[2:, 1:-1] - p[:-2, 1:-1]
        )
        u[0, :] = u[:, 0] = u[:, -1] = 0
        u[-1, :] = lid
        v[[0, -1], :] = 0
        v[:, [0, -1]] = 0
    return np.sum(u[1:-1] ** 2 + v[1:-1] ** 2) + np.mean(p**2)
