"""Three time-dependent models, each as a NumPy user writes it and as a JAX user does.

A NumPy version gives `(model, control)`. A JAX version takes `scan`, which runs its time loop.
"""

import numpy as np


def _bump(n, dimensions):
    axes = np.meshgrid(*[np.linspace(-1, 1, n)] * dimensions, indexing="ij")
    return np.exp(-8 * sum((x - 0.1 * k) ** 2 for k, x in enumerate(axes, 1)))


def _gray_scott_step(xp, u, v, feed):
    def laplacian(a):
        return xp.roll(a, 1, 0) + xp.roll(a, -1, 0) + xp.roll(a, 1, 1) + xp.roll(a, -1, 1) - 4 * a

    reaction = u * v**2
    return (
        u + 0.16 * laplacian(u) - reaction + feed * (1 - u),
        v + 0.08 * laplacian(v) + reaction - (feed + 0.06) * v,
    )


def reaction_diffusion(n=256, n_steps=300):
    """Gray-Scott on a periodic grid. The control is the feed rate, a field."""
    bump = _bump(n, 2)

    def model(feed, steps=iter):
        u, v = 1 - 0.5 * bump, 0.25 * bump
        for _ in steps(range(n_steps)):
            u, v = _gray_scott_step(np, u, v, feed)
        return np.mean((v - 0.2 * bump) ** 2)

    return model, 0.035 + 0.005 * bump


def reaction_diffusion_for_jax(scan, n=256, n_steps=300):
    import jax.numpy as jnp

    bump = _bump(n, 2)

    def model(feed):
        def step(state, _):
            return _gray_scott_step(jnp, *state, feed), None

        (_, v), _ = scan(step, (1 - 0.5 * bump, 0.25 * bump), jnp.arange(n_steps))
        return jnp.mean((v - 0.2 * bump) ** 2)

    return model


def _laplacian_3d(T):
    return (
        T[2:, 1:-1, 1:-1]
        + T[:-2, 1:-1, 1:-1]
        + T[1:-1, 2:, 1:-1]
        + T[1:-1, :-2, 1:-1]
        + T[1:-1, 1:-1, 2:]
        + T[1:-1, 1:-1, :-2]
        - 6 * T[1:-1, 1:-1, 1:-1]
    )


def heat_3d(n=64, n_steps=100):
    """Heat in a block, warmed on one face and insulated on another, with sensors on that one."""
    bump = _bump(n, 3)

    def model(log_diffusivity, steps=iter):
        alpha = 0.1 * np.exp(log_diffusivity[1:-1, 1:-1, 1:-1])
        T, misfit = np.zeros_like(log_diffusivity) + bump, 0.0
        for i in steps(range(n_steps)):
            T[1:-1, 1:-1, 1:-1] += alpha * _laplacian_3d(T)
            T[0] = np.sin(0.1 * i)
            T[-1] = T[-2]
            misfit += np.sum((T[-1, ::4, ::4] - 0.01) ** 2)
        return misfit + np.mean(T**2)

    return model, 0.3 * bump


def heat_3d_for_jax(scan, n=64, n_steps=100):
    import jax.numpy as jnp

    bump = _bump(n, 3)

    def model(log_diffusivity):
        alpha = 0.1 * jnp.exp(log_diffusivity[1:-1, 1:-1, 1:-1])

        def step(T, i):
            T = T + jnp.pad(alpha * _laplacian_3d(T), 1)
            T = T.at[0].set(jnp.sin(0.1 * i))
            T = T.at[-1].set(T[-2])
            return T, jnp.sum((T[-1, ::4, ::4] - 0.01) ** 2)

        T, misfits = scan(step, jnp.asarray(bump), jnp.arange(n_steps))
        return misfits.sum() + jnp.mean(T**2)

    return model


def _muscl_step(xp, q, velocities):
    def minmod(a, b):
        return xp.where(a * b > 0, xp.sign(a) * xp.minimum(abs(a), abs(b)), 0.0)

    def flux_difference(q, velocity):
        """Along the first axis, with two ghost cells that copy the edge."""
        padded = xp.concatenate([q[:1], q[:1], q, q[-1:], q[-1:]])
        jumps = xp.diff(padded, axis=0)
        slopes = minmod(jumps[:-1], jumps[1:])
        left, right = padded[1:-2] + 0.5 * slopes[:-1], padded[2:-1] - 0.5 * slopes[1:]
        return xp.diff(xp.where(velocity > 0, velocity * left, velocity * right), axis=0)

    return q - 0.2 * (flux_difference(q, velocities[0]) + flux_difference(q.T, velocities[1].T).T)


def _swirl(n):
    centres, ones = np.linspace(-1, 1, n), np.ones(n + 1)
    return np.outer(ones, -centres), np.outer(centres, ones)


def finite_volumes(n=256, n_steps=200):
    """Upwind advection in a swirl, with a minmod limiter. The control is the initial state."""
    velocities, target = _swirl(n), _bump(n, 2).T

    def model(q, steps=iter):
        for _ in steps(range(n_steps)):
            q = _muscl_step(np, q, velocities)
        return np.sum((q - target) ** 2)

    # No two slopes tie, so the gradient does not depend on how a library breaks ties.
    return model, _bump(n, 2) + 1e-3 * np.random.default_rng(0).random((n, n))


def finite_volumes_for_jax(scan, n=256, n_steps=200):
    import jax.numpy as jnp

    velocities, target = _swirl(n), _bump(n, 2).T

    def model(q):
        q, _ = scan(lambda q, _: (_muscl_step(jnp, q, velocities), None), q, jnp.arange(n_steps))
        return jnp.sum((q - target) ** 2)

    return model
