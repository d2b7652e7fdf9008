"""A dam break over a bump: finite volumes, a limiter, ghost cells and a class with state."""

import numpy as np

n, g = 24, 9.81
dx = 1 / n
x = (np.arange(n) + 0.5) * dx

start = 0.1 * np.exp(-40 * (x - 0.55) ** 2) + 0.02 * x  # The bed.


def limited(a, b):
    slope = np.zeros_like(a)
    np.divide(a * b * (a + b), a**2 + b**2 + 1e-2, out=slope, where=np.isfinite(a))
    return slope


class Channel:
    def __init__(self, bed):
        self.q = np.empty((2, n + 4))
        self.h, self.hu = self.q[:, 2:-2]
        surface = np.where(x < 0.4, 1.5, 1.0)
        surface -= bed
        self.h[:], self.hu[:] = surface, 0.3 + x
        self.slope = np.gradient(bed, dx)

    def step(self, dt):
        q = self.q
        q[:, :2], q[:, -2:] = q[:, 3:1:-1], q[:, -3:-5:-1]
        q[1, :2] *= -1
        jumps = np.diff(q, axis=1)
        slopes = limited(jumps[:, :-1], jumps[:, 1:])
        sides = q[:, 1:-2] + slopes[:, :-1] / 2, q[:, 2:-1] - slopes[:, 1:] / 2
        fluxes = [np.array([hu, hu**2 / h + g * h**2 / 2]) for h, hu in sides]
        speed = np.max(np.abs(self.hu / self.h) + np.sqrt(g * self.h))
        flux = (sum(fluxes) - speed * (sides[1] - sides[0])) / 2
        self.hu -= dt * g * self.h * self.slope
        q[:, 2:-2] -= dt / dx * (flux[:, 1:] - flux[:, :-1])


def model(bed):
    channel, gauge = Channel(bed), []
    for _ in range(8):
        channel.step(0.003)
        gauge.append(channel.h[n // 2])
    return np.linalg.norm(np.array(gauge) - 1) ** 2 + channel.hu.var()
