"""Models in plain NumPy, for `bench_hook`. Each takes a coefficient, and gives a number."""

import numpy as np


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def bump(n):
    x, y = np.meshgrid(np.linspace(-1, 1, n), np.linspace(-1, 1, n))
    return np.exp(-20 * (x**2 + y**2))


def wave(c, n=256, steps=40):
    """Slices, and writes into arrays."""
    old, u, new = bump(n), bump(n), np.zeros((n, n))
    for _ in range(steps):
        new[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + c * laplacian(u)
        new[0] = new[-1] = 0.0
        old, u, new = u, new, old
    return np.sum(u**2)


def reaction(rate, n=256, steps=40):
    """Whole arrays, and NumPy's functions."""
    u = bump(n)
    for _ in range(steps):
        around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
        u += 0.1 * (around - 4 * u) + rate * u * (1 - u) * np.exp(-u)
        u = np.maximum(u, 1e-9)
    return np.mean(u)


class Pendulum:
    def __init__(self, drag):
        self.drag, self.angle, self.speed = drag, 1.0, 0.0

    def force(self):
        return -np.sin(self.angle) - self.drag * self.speed

    def step(self, dt):
        self.speed = self.speed + dt * self.force()
        self.angle = self.angle + dt * self.speed


def pendulum(drag, steps=1000):
    """Scalars and methods, where a call costs most beside the work."""
    body = Pendulum(drag)
    for _ in range(steps):
        body.step(0.01)
    return body.angle
