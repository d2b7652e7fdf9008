"""Implicit time loops as users write them. `scale` multiplies the number of steps."""

import numpy as np

from benchmarks.cases import Case, jax_peers, write


def thomas(scale=1, n=100):
    """Implicit 1-D diffusion with a hand-written Thomas algorithm, by the conductivities."""
    u0, steps = np.sin(np.linspace(0, np.pi, n)), int(50 * scale)

    def model(lib, k):
        if lib.name == "scanned":
            return with_scans(lib, k)
        lower, diagonal, upper, u = -k[:-1], 1 + k[:-1] + k[1:], -k[1:], lib.np.array(u0)
        for _ in range(steps):
            b, d = diagonal.copy(), u.copy()
            for i in range(1, n):
                w = lower[i] / b[i - 1]
                b[i] -= w * upper[i - 1]
                d[i] -= w * d[i - 1]
            u[-1] = d[-1] / b[-1]
            for i in range(n - 2, -1, -1):
                u[i] = (d[i] - upper[i] * u[i + 1]) / b[i]
        return lib.np.sum(u**2)

    def with_scans(lib, k):
        scan = lib.scan

        def down(last, row):
            pivot = row[1] - row[0] * last[0]
            return ((row[2] / pivot, (row[3] - row[0] * last[1]) / pivot),) * 2

        def step(u, _):
            _, rows = scan(down, (0.0, 0.0), (-k[:-1], 1 + k[:-1] + k[1:], -k[1:], u))
            return scan(lambda x, row: (row[1] - row[0] * x,) * 2, 0.0, rows, reverse=True)[1]

        return lib.np.sum(lib.loop(step, u0, steps) ** 2)

    return Case(model, np.linspace(1, 2, n + 1), jax_peers(with_scans, ["scan"]))


def transient_fem(scale=1, refinements=4, dt=0.005):
    """Nonlinear conduction on P1 triangles, with Newton's method in each step, by the source."""
    import skfem
    from skfem.helpers import dot, grad

    V = skfem.Basis(skfem.MeshTri().refined(refinements), skfem.ElementTriP1())
    fixed = V.get_dofs().flatten()

    @skfem.LinearForm
    def weak(v, w):
        return ((w.u - w.old) / dt - w.q) * v + (1 + w.u**2) * dot(grad(w.u), grad(v))

    @skfem.BilinearForm
    def tangent(d, v, w):
        return d * v / dt + dot((1 + w.u**2) * grad(d) + 2 * w.u * d * grad(w.u), grad(v))

    def plain_step(old, q):
        u, change = old, 1
        while np.abs(change).max() > 1e-6:  # The next change would be below 1e-10.
            r, A = weak.assemble(V, u=u, old=old, q=q), tangent.assemble(V, u=u)
            change = skfem.solve(*skfem.condense(A, r, D=fixed))
            u = u - change
        return u

    def taped_step(old, q):
        import tapekit as tk

        def residual(u):
            return write(tk.fem.assemble(weak, V, u=u, old=old, q=q), fixed, u[fixed])

        return tk.solve_nonlinear(residual, old)

    def model(lib, q):
        step = plain_step if lib.name == "plain" else taped_step
        return lib.np.sum(lib.loop(lambda u, _: step(u, q), V.zeros(), 40 * scale) ** 2)

    return Case(model, np.full(V.N, 20.0), tolerance=1e-6)
