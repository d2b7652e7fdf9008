"""Models that are more than stencils. Each takes NumPy's names as `xp`, and a time `loop`."""

import numpy as np


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def python_loop(step, state, count):
    for _ in range(count):
        state = step(state)
    return state


def added_at(xp, total, positions, values):
    if hasattr(total, "at"):
        return total.at[positions].add(values)
    xp.add.at(total, positions, values)
    return total


def particles(n=20_000, cells=128, dt=0.1):
    """The two-stream instability by particle-in-cell, by the initial velocities."""
    x0, h = np.random.default_rng(0).uniform(0, cells, n), 30 / cells

    def model(xp, loop, v0):
        def step(state):
            x, v, _ = state
            left = xp.floor(x).astype(int)
            right, part = (left + 1) % cells, x - left
            rho = added_at(xp, added_at(xp, xp.zeros(cells), left, 1 - part), right, part)
            e = h * xp.cumsum(rho * cells / n - 1)
            e = (e + xp.roll(e, 1)) / 2 - xp.mean(e)
            v = v + dt * (e[left] * (1 - part) + e[right] * part)
            return (x + dt * v / h) % cells, v, e

        return xp.sum(loop(step, (x0, v0, xp.zeros(cells)), 100)[2] ** 2)

    return model, (-1.0) ** np.arange(n) + 0.1 * noise(n)


def closure(n=256, width=32):
    """Burgers' equation with a two-layer network as its subgrid flux, by the weights."""
    x, cuts = np.linspace(0, 2 * np.pi, n, endpoint=False), np.cumsum([5, 1, width, 1]) * width

    def model(xp, loop, weights):
        W1, b1, W2, b2, W3 = xp.split(weights, cuts)
        W1, W2 = W1.reshape(5, width), W2.reshape(width, width)

        def step(u):
            stencil = xp.stack([xp.roll(u, k) for k in range(-2, 3)], axis=1)
            learnt = xp.tanh(xp.tanh(stencil @ W1 + b1) @ W2 + b2) @ W3
            flux = (u**2 + xp.roll(u, -1) ** 2) / 4 - (xp.roll(u, -1) - u) + 0.1 * learnt
            return u - 0.2 * (flux - xp.roll(flux, 1))

        return xp.mean((loop(step, np.sin(x), 200) - np.sin(x) / 2) ** 2)

    return model, 0.2 * noise(cuts[-1] + width)


def diffusion(source, n=128):
    """Periodic diffusion with the source term `source(k * u)`, by `k`."""

    def model(xp, loop, k):
        def step(u):
            around = sum(xp.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
            return u + 0.1 * (around - 4 * u) + 0.01 * getattr(xp, source)(k * u)

        return xp.sum(loop(step, k, 200) ** 2)

    return model, np.random.default_rng(0).uniform(size=(n, n))
