"""Nonlinear solves and finite elements, against SciPy and scikit-fem without a tape."""

import numpy as np
import skfem
from scipy.sparse.linalg import spsolve
from skfem.helpers import dot, grad

import tapekit as tk
from benchmarks import workloads
from benchmarks.harness import Row, milliseconds, seconds
from benchmarks.recording import on_tapekit
from tapekit import fem


def timed(plain, f, point, repeats):
    """The best times of a plain run, a replay, the gradient after it, and a further Hessian
    action. A gradient follows a replay, so that it finds no factorisation from an earlier one."""
    np.testing.assert_allclose(f(point), plain(point), rtol=1e-8)
    direction, rounds = np.cos(np.arange(point.size)), []
    for _ in range(repeats):
        times = [seconds(lambda: plain(point)), seconds(lambda: f(point)), seconds(f.derivative)]
        f.hessian(direction)
        rounds.append([*times, seconds(lambda: f.hessian(direction))])
    return np.min(rounds, axis=0)


def newton(residual, jacobian, u):
    """It ends at the first residual that is small, without a further solve."""
    r = residual(u)
    tolerance = 1e-10 * np.linalg.norm(r)
    while np.linalg.norm(r) > tolerance:
        u = u - spsolve(jacobian(u).tocsc(), r)
        r = residual(u)
    return u


def bratu():
    residual, jacobian, m0 = workloads.bratu()
    guess = np.zeros(m0.size)

    def plain(m):
        return np.sum(newton(lambda u: residual(u, m), lambda u: jacobian(u, m), guess) ** 2)

    f = on_tapekit(lambda m: np.sum(tk.solve_nonlinear(lambda u: residual(u, m), guess) ** 2), m0)
    loop, replay, gradient, hessian = timed(plain, f, m0 + 0.01, 5)
    for work, time, bound in (
        ("replay from the same guess", replay, 1.2),
        ("gradient", gradient, 0.3),
        ("each Hessian action", hessian, 0.05),
    ):
        detail = milliseconds(tapekit=time, loop=loop)
        yield Row(f"bratu: {work}", time / loop, "× a SciPy Newton loop", bound, detail=detail)


def square(n):
    return skfem.Basis(
        skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2), skfem.ElementTriP1()
    )


@skfem.BilinearForm
def conduction(u, v, w):
    return w.k * dot(grad(u), grad(v))


def conductivity():
    V = square(256)
    Q, fixed = V.with_element(skfem.ElementTriP0()), V.get_dofs()
    load = skfem.LinearForm(lambda v, w: v).assemble(V)

    def plain(m):
        K = conduction.assemble(V, k=Q.interpolate(np.exp(m)))
        return np.sum((skfem.solve(*skfem.condense(K, load, D=fixed)) - 0.03) ** 2)

    def model(m):
        K = fem.assemble(conduction, V, k=fem.interpolate(Q, np.exp(m)))
        return np.sum((fem.solve(K, load, D=fixed) - 0.03) ** 2)

    m0 = 0.1 * np.sin(0.01 * np.arange(Q.N))
    run, replay, gradient, hessian = timed(plain, on_tapekit(model, m0), m0 + 0.01, 5)
    for work, time, bound in (
        ("replay and gradient", replay + gradient, 1.2),
        ("each Hessian action", hessian, 0.2),
    ):
        detail = milliseconds(tapekit=time, plain=run)
        name = f"P1 conductivity on 256²: {work}"
        yield Row(name, time / run, "× plain scikit-fem", bound, detail=detail)


def minimal_surface():
    V = square(128)
    fixed = V.get_dofs().flatten()

    @skfem.LinearForm
    def tension(v, w):
        return dot(grad(w.u), grad(v)) / np.sqrt(1 + dot(grad(w.u), grad(w.u))) - w.m * v

    @skfem.BilinearForm
    def tangent(u, v, w):
        area = np.sqrt(1 + dot(grad(w.u), grad(w.u)))
        along = dot(grad(w.u), grad(u)) * dot(grad(w.u), grad(v))
        return (dot(grad(u), grad(v)) - along / area**2) / area

    def residual(assemble, u, m):
        r = assemble(tension, V, u=u, m=m)
        r[fixed] = u[fixed]
        return r

    def jacobian(u):
        return skfem.enforce(tangent.assemble(V, u=u), D=fixed)

    def plain(m):
        return np.sum(newton(lambda u: residual(skfem.asm, u, m), jacobian, V.zeros()) ** 2)

    def model(m):
        return np.sum(tk.solve_nonlinear(lambda u: residual(fem.assemble, u, m), V.zeros()) ** 2)

    m0 = 2.5 + np.sin(5 * V.doflocs[0])
    loop, replay, gradient, _ = timed(plain, on_tapekit(model, m0), m0 + 0.01, 3)
    yield Row(
        "minimal surface on 128², Jacobian derived: replay and gradient",
        (replay + gradient) / loop,
        "× a scikit-fem Newton loop",
        detail=milliseconds(replay=replay, gradient=gradient, loop=loop),
    )


def rows():
    yield from bratu()
    yield from conductivity()
    yield from minimal_surface()
