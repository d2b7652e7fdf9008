"""D2Q9 flow past a cylinder, with bounce-back and a Zou-He inlet."""

import numpy as np

nx, ny, steps, omega = 14, 8, 8, 1.4
c = np.array([[i, j] for i in (1, 0, -1) for j in (1, 0, -1)])
w = np.array([1, 4, 1, 4, 16, 4, 1, 4, 1]) / 36
right, middle, left = np.arange(3), np.arange(3, 6), np.arange(6, 9)
obstacle = np.fromfunction(lambda x, y: (x - 4) ** 2 + (y - 3.6) ** 2 < 3, (nx, ny))

start = 0.08 + 0.01 * np.sin(np.linspace(0, 2 * np.pi, ny))  # The inflow.


def moments(f):
    rho = np.sum(f, axis=0)
    u = np.zeros((2, nx, ny))
    for i in range(9):
        u[0, :, :] += c[i, 0] * f[i, :, :]
        u[1, :, :] += c[i, 1] * f[i, :, :]
    u /= rho
    return rho, u


def equilibrium(rho, u):
    square = 1.5 * (u[0] ** 2 + u[1] ** 2)
    cu = 3 * np.dot(c, u.transpose(1, 0, 2))
    feq = np.zeros((9, nx, ny))
    for i in range(9):
        feq[i] = rho * w[i] * (1 + cu[i] + 0.5 * cu[i] ** 2 - square)
    return feq


def model(inflow):
    velocity = np.zeros((2, nx, ny))
    velocity[0] = inflow
    f = equilibrium(1, velocity)
    for _ in range(steps):
        f[left, -1, :] = f[left, -2, :]
        rho, u = moments(f)
        u[:, 0, :] = velocity[:, 0, :]
        rho[0, :] = (f[middle, 0].sum(axis=0) + 2 * f[left, 0].sum(axis=0)) / (1 - u[0, 0, :])
        feq = equilibrium(rho, u)
        f[right, 0, :] = feq[right, 0, :] + f[left[::-1], 0, :] - feq[left[::-1], 0, :]
        collided = f - omega * (f - feq)
        for i in range(9):
            collided[i, obstacle] = f[8 - i, obstacle]
        for i, (cx, cy) in enumerate(c):
            f[i, :, :] = np.roll(np.roll(collided[i], cx, axis=0), cy, axis=1)
    rho, u = moments(f)
    u[:, obstacle] = 0
    return np.sum(rho * np.einsum("ixy,ixy->xy", u, u))
