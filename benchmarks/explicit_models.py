"""Explicit time loops as users write them. `scale` multiplies the number of steps."""

from functools import partial

import numpy as np

from benchmarks.cases import Case, jax_peers, noise


def unit_square(n):
    return np.meshgrid(*[np.arange(n) / n] * 2, indexing="ij")


def spectral(scale=1, n=128, dt=0.01):
    """Vorticity form of 2-D Navier-Stokes, pseudo-spectral, by the initial vorticity."""
    kx, ky = np.fft.fftfreq(n, 1 / n)[:, None], np.fft.rfftfreq(n, 1 / n)[None]
    k2 = kx**2 + ky**2
    inverse, keep, decay = 1 / np.maximum(k2, 1), k2 < (n / 3) ** 2, np.exp(-1e-3 * k2 * dt)

    def model(lib, w0):
        fft = lib.np.fft

        def advection(w):
            psi = w * inverse
            u, v = fft.irfft2(1j * ky * psi), fft.irfft2(-1j * kx * psi)
            return -fft.rfft2(u * fft.irfft2(1j * kx * w) + v * fft.irfft2(1j * ky * w)) * keep

        def step(w, _):
            slope = advection(w)
            return decay * (w + dt / 2 * slope) + dt / 2 * advection(decay * (w + dt * slope))

        return lib.np.mean(fft.irfft2(lib.loop(step, fft.rfft2(w0), 100 * scale)) ** 4)

    x, y = 2 * np.pi * np.array(unit_square(n))
    return Case(model, np.sin(x) * np.cos(2 * y) + np.cos(3 * x + y) / 2, jax_peers(model))


def boltzmann(scale=1, nx=100, ny=50):
    """D2Q9 channel flow past a cylinder, with bounce-back, by a field of body force."""
    cx, cy = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1]), np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
    opposite = [0, 3, 4, 1, 2, 7, 8, 5, 6]
    w, ex, ey = (a[:, None, None] for a in (np.array([16] + [4] * 4 + [1] * 4) / 36, cx, cy))
    x, y = np.indices((nx, ny))
    solid = ((x - nx / 4) ** 2 + (y - ny / 2.1) ** 2 < (ny / 8) ** 2) | (y == 0) | (y == ny - 1)

    def model(lib, force):
        xp = lib.np

        def step(f, _):
            rho = f.sum(axis=0)
            ux, uy = (f * ex).sum(axis=0) / rho + force, (f * ey).sum(axis=0) / rho
            cu = 3 * (ex * ux + ey * uy)
            out = f + 1.2 * (w * rho * (1 + cu + cu**2 / 2 - 1.5 * (ux**2 + uy**2)) - f)
            for k in range(9):
                out[k, solid] = f[opposite[k], solid]
                out[k] = xp.roll(out[k], (cx[k], cy[k]), (0, 1))
            return out

        f = lib.loop(step, w * xp.ones((9, nx, ny)), 200 * scale)
        return xp.sum((f * ex).sum(axis=0) ** 2)

    def with_nine_arrays(lib, force):
        """XLA runs this twice as fast as it does one array of three axes."""

        def moment(f, c):
            return sum(float(weight) * part for weight, part in zip(c, f) if weight)

        def step(f, _):
            rho, out = sum(f), []
            ux, uy = moment(f, cx) / rho + force, moment(f, cy) / rho
            for k in range(9):
                cu = 3 * (cx[k] * ux + cy[k] * uy)
                rest = w[k] * rho * (1 + cu + cu**2 / 2 - 1.5 * (ux**2 + uy**2))
                new = lib.np.where(solid, f[opposite[k]], f[k] + 1.2 * (rest - f[k]))
                out.append(lib.np.roll(new, (cx[k], cy[k]), (0, 1)))
            return out

        f = lib.loop(step, list(w * np.ones((9, nx, ny))), 200 * scale)
        return lib.np.sum(moment(f, cx) ** 2)

    return Case(model, np.full((nx, ny), 1e-4), jax_peers(with_nine_arrays))


def cavity(scale=1, n=41, dt=2e-3, nu=0.05):
    """A lid-driven cavity by projection, with 40 Jacobi sweeps a step, by the lid's velocity."""
    h, s = 1 / (n - 1), np.s_
    C, E, W, N, S = s[1:-1, 1:-1], s[2:, 1:-1], s[:-2, 1:-1], s[1:-1, 2:], s[1:-1, :-2]

    def model(lib, lid):
        xp, put = lib.np, lib.put

        def transport(a, u, v):
            advection = (u[C] * (a[E] - a[W]) + v[C] * (a[N] - a[S])) / (2 * h)
            return a[C] + dt * (nu * (a[E] + a[W] + a[N] + a[S] - 4 * a[C]) / h**2 - advection)

        def step(state, _):
            u, v, p = state
            new_u, new_v = transport(u, u, v), transport(v, u, v)
            u, v = put(u, C, new_u), put(v, C, new_v)
            source = (u[E] - u[W] + v[N] - v[S]) * h / (2 * dt)

            def jacobi(p, _):
                inner = (p[E] + p[W] + p[N] + p[S] - source) / 4
                if lib.name == "jax":
                    return xp.pad(xp.pad(inner, ((1, 1), (1, 0)), "edge"), ((0, 0), (0, 1)))
                p[C] = inner
                p[0], p[-1] = p[1], p[-2]
                p[:, 0] = p[:, 1]
                return p

            p = lib.loop(jacobi, p, 40)
            u = put(u, C, u[C] - dt * (p[E] - p[W]) / (2 * h))
            return u, put(v, C, v[C] - dt * (p[N] - p[S]) / (2 * h)), p

        start = put(xp.zeros((n, n)), s[:, -1], lid), xp.zeros((n, n)), xp.zeros((n, n))
        return xp.sum(lib.loop(step, start, 100 * scale)[1] ** 2)

    return Case(model, np.ones(n), jax_peers(model, ["scan"]))


def acoustic(scale=1, n=200):
    """An 8th-order acoustic wave with a sponge and a line of receivers, by the Courant number²."""
    steps, weights = int(400 * scale), [-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560]
    edge = np.maximum(0, np.abs(np.arange(n) - n / 2) - 0.4 * n) / n
    damping = 10 * (edge[:, None] ** 2 + edge**2)
    phase = (np.arange(steps) - 40) / 12
    wavelet, source, row = (1 - 2 * phase**2) * np.exp(-(phase**2)), (n // 2, n // 2), n // 3

    def model(lib, c2):
        xp = lib.np
        pulse, a, b = xp.asarray(wavelet), 1 / (1 + damping), 1 - damping

        def step(state, i):
            old, u, misfit = state
            p = xp.pad(u, 4)
            lap = 2 * weights[0] * u
            for k in range(1, 5):
                up, down = slice(4 + k, 4 + k + n), slice(4 - k, 4 - k + n)
                lap = lap + weights[k] * (p[up, 4:-4] + p[down, 4:-4] + p[4:-4, up] + p[4:-4, down])
            new = a * (2 * u - b * old + c2 * lap)
            new = lib.put(new, source, new[source] + pulse[i])
            return u, new, misfit + xp.sum(u[row] ** 2) / 2

        return lib.loop(step, (xp.zeros((n, n)), xp.zeros((n, n)), 0.0), steps)[2]

    def devito_peer():
        import devito as dv

        dv.configuration["log-level"] = "ERROR"
        grid = dv.Grid((n, n), extent=(n - 1, n - 1), dtype=np.float64)
        c2, d, g = (dv.Function(name=name, grid=grid) for name in ("c2", "d", "g"))
        wave = partial(dv.TimeFunction, grid=grid, time_order=2, space_order=8)
        u, w = wave(name="u", save=steps + 2), wave(name="w")
        points = partial(dv.SparseTimeFunction, grid=grid, nt=steps + 2)
        shot = points(name="shot", npoint=1, coordinates=np.array([source]))
        line = points(name="line", npoint=n, coordinates=np.c_[np.full(n, row), np.arange(n)])
        d.data[:], shot.data[1:-1, 0] = damping, wavelet

        def advance(new, now, old):
            return dv.Eq(new, (2 * now - (1 - d) * old + c2 * now.laplace) / (1 + d))

        forward = [advance(u.forward, u, u.backward), shot.inject(u.forward, shot)]
        back = [advance(w.backward, w, w.forward), line.inject(w.backward, line * c2 / (1 + d))]
        forward = dv.Operator([*forward, line.interpolate(u)], subs=grid.spacing_map)
        back = dv.Operator([*back, dv.Inc(g, w * u.laplace)], subs=grid.spacing_map)

        def gradient(point):
            c2.data[:], g.data[:], w.data[:] = point, 0, 0
            forward(time_m=1, time_M=steps)
            back(time_m=1, time_M=steps)
            return np.array(g.data) / point

        return gradient

    point = 0.15 + 0.05 * unit_square(n)[0]
    return Case(model, point, {**jax_peers(model), "Devito": devito_peer}, tolerance=1e-5)


def particles(scale=1, n=20_000, cells=128, dt=0.1):
    """Two-stream instability by 1-D particle-in-cell, by the initial velocities."""
    x0, h = np.random.default_rng(0).uniform(0, cells, n), 30 / cells

    def model(lib, v0):
        xp = lib.np

        def step(state, _):
            x, v, _ = state
            left = xp.floor(x).astype(int)
            right, part = (left + 1) % cells, x - left
            if lib.name == "jax":
                rho = xp.zeros(cells).at[left].add(1 - part).at[right].add(part)
            else:
                rho = xp.zeros(cells)
                xp.add.at(rho, left, 1 - part)
                xp.add.at(rho, right, part)
            e = h * xp.cumsum(rho * cells / n - 1)
            e = (e + xp.roll(e, 1)) / 2 - xp.mean(e)
            v = v + dt * (e[left] * (1 - part) + e[right] * part)
            return (x + dt * v / h) % cells, v, e

        return xp.sum(lib.loop(step, (x0, v0, xp.zeros(cells)), 100 * scale)[2] ** 2)

    return Case(model, (-1.0) ** np.arange(n) + 0.1 * noise(n), jax_peers(model))


def closure(scale=1, n=256, width=32):
    """Burgers' equation with a two-layer network as its subgrid flux, by the weights."""
    x, cuts = np.linspace(0, 2 * np.pi, n, endpoint=False), np.cumsum([5, 1, width, 1]) * width

    def model(lib, weights):
        xp = lib.np
        W1, b1, W2, b2, W3 = xp.split(weights, cuts)
        W1, W2 = W1.reshape(5, width), W2.reshape(width, width)

        def step(u, _):
            stencil = xp.stack([xp.roll(u, k) for k in range(-2, 3)], axis=1)
            learnt = xp.tanh(xp.tanh(stencil @ W1 + b1) @ W2 + b2) @ W3
            flux = (u**2 + xp.roll(u, -1) ** 2) / 4 - (xp.roll(u, -1) - u) + 0.1 * learnt
            return u - 0.2 * (flux - xp.roll(flux, 1))

        return xp.mean((lib.loop(step, np.sin(x), 200 * scale) - np.sin(x) / 2) ** 2)

    return Case(model, 0.2 * noise(cuts[-1] + width), jax_peers(model))


def diffusion(source, scale=1, n=128):
    """Periodic diffusion with the source term `source(k * u)`, by `k`."""

    def model(lib, k):
        xp = lib.np

        def step(u, _):
            around = sum(xp.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
            return u + 0.1 * (around - 4 * u) + 0.01 * getattr(xp, source)(k * u)

        return xp.sum(lib.loop(step, k, 200 * scale) ** 2)

    return Case(model, np.random.default_rng(0).uniform(size=(n, n)), jax_peers(model))


def burgers(scale=1, n=200):
    """The final state, as a function of a viscosity with 50 controls, and their values."""
    x = np.linspace(0, 1, n, endpoint=False)
    bumps = np.exp(-((40 * (x[:, None] - np.linspace(0, 1, 50))) ** 2))

    def final_state(lib, m):
        xp = lib.np
        nu = 0.1 * xp.exp(bumps @ m)

        def step(u, _):
            flux = 0.1 * u**2 - nu * (xp.roll(u, -1) - u)
            return u - (flux - xp.roll(flux, 1))

        return lib.loop(step, 1 + np.sin(2 * np.pi * x) / 2, 500 * scale)

    return final_state, 0.1 * noise(50)


def jacobian(scale=1):
    """The 200 x 50 Jacobian of Burgers' final state by its viscosity."""
    model, point = burgers(scale)
    return Case(model, point, jax_peers(model, ["scan"], "jacfwd"), "jacobian")


def hessian(scale=1):
    """The 50 x 50 Hessian of a misfit of the same model."""
    final_state, point = burgers(scale)

    def model(lib, m):
        return lib.np.sum((final_state(lib, m) - 1) ** 2)

    return Case(model, point, jax_peers(model, transform="hessian"), "hessian")
