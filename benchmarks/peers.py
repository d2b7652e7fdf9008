"""The time-dependent workloads for autograd and JAX, which have no writes into arrays."""

import numpy as np

from benchmarks.workloads import wave_survey


def wave_step(xp, n):
    source = np.zeros((n, n))
    source[n // 4, n // 2] = 1

    def step(k, previous, u, signal, observed):
        lap = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        inner = 2 * u[1:-1, 1:-1] - previous[1:-1, 1:-1] + k * lap
        new = xp.pad(inner, 1, "constant") + signal * source
        return new, 0.5 * xp.sum((new[n // 2] - observed) ** 2)

    return step


def wave_for_autograd(n=256, n_steps=500):
    import autograd.numpy as anp

    step = wave_step(anp, n)

    def model(c):
        k, previous, u, misfit = (0.4 * c[1:-1, 1:-1]) ** 2, np.zeros((n, n)), np.zeros((n, n)), 0
        for signal, observed in zip(*wave_survey(n, n_steps)):
            new, term = step(k, previous, u, signal, observed)
            previous, u, misfit = u, new, misfit + term
        return misfit

    return model


def lorenz96_step(xp, x, dt=1e-3):
    def rate(x):
        return (xp.roll(x, -1) - xp.roll(x, 2)) * xp.roll(x, 1) - x + 8

    a = rate(x)
    b = rate(x + dt / 2 * a)
    c = rate(x + dt / 2 * b)
    return x + dt / 6 * (a + 2 * b + 2 * c + rate(x + dt * c))


def lorenz96_for_autograd(n_steps=2000):
    import autograd.numpy as anp

    def model(x):
        for _ in range(n_steps):
            x = lorenz96_step(anp, x)
        return anp.sum(x * x)

    return model


def jax_in_double_precision():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def wave_for_jax(n=256, n_steps=500, scan=None):
    jax = jax_in_double_precision()
    scan = scan or jax.lax.scan
    step, zeros = wave_step(jax.numpy, n), np.zeros((n, n))

    def model(c):
        k = (0.4 * c[1:-1, 1:-1]) ** 2

        def body(state, survey):
            new, term = step(k, *state, *survey)
            return (state[1], new), term

        return scan(body, (zeros, zeros), wave_survey(n, n_steps))[1].sum()

    return model


def lorenz96_for_jax(n_steps=2000, scan=None):
    jax = jax_in_double_precision()
    scan = scan or jax.lax.scan

    def model(x):
        x, _ = scan(lambda x, _: (lorenz96_step(jax.numpy, x), None), x, np.arange(n_steps))
        return (x * x).sum()

    return model


def jax_scans():
    """The ways to run a time loop that JAX users try. Which is fastest depends on the model."""
    jax = jax_in_double_precision()

    def recomputing(body, state, xs):
        return jax.lax.scan(jax.checkpoint(body, prevent_cse=False), state, xs)

    # Unrolling made each of these models slower.
    return {"scan": jax.lax.scan, "scan with checkpoint": recomputing}
