"""The residuals of nonlinear solves, and assemblies, as kernels."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import skfem
from checkpoint_schedules import MultistageCheckpointSchedule
from comparing import assert_close, assert_same_sweeps, build, check, functional
from skfem.helpers import ddot, div, dot, grad

import tapekit as tk
from tapekit import fem
from tapekit.scipy import sparse

N = 6
LAPLACIAN = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(N, N)).tocsr()
START = np.linspace(0.3, 0.8, N)
MESH = skfem.MeshTri.init_symmetric()
P1 = skfem.Basis(MESH, skfem.ElementTriP1(), intorder=1)
MIXED = P1.with_element(skfem.ElementVector(P1.elem) * P1.elem)


def stepping(residual, size=N, **options):
    """`residual(u, old, m, k)` is that of step `k`."""

    def model(m, np, steps):
        u = np.zeros(size)
        for k in steps(range(3)):
            given = {name: lambda u, f=f: f(u, m) for name, f in options.items()}
            u = tk.solve_nonlinear(lambda new, u=u, k=k: residual(new, u, m, k), u, **given)
        return np.sum(np.sin(u) ** 2)

    return model


def bratu(u, old, m, k):
    return 4 * (u - old) + LAPLACIAN @ u - np.exp(m + 0.2 * u)


def richards(u, old, m, k):
    conductivity = np.exp(m) * (1 + u**2) ** -1.3
    r = u - old
    r[1:-1] -= np.diff((conductivity[1:] + conductivity[:-1]) * np.diff(u))
    r[0], r[-1] = u[0] - 0.1 * (k + 1), u[-1]
    return r


def heat(u, old, m, k):
    def form(v, w):
        return (w.u - w.old - m[0]) * v + (m[1] + w.u**2) * dot(grad(w.u), grad(v))

    r = fem.assemble(skfem.LinearForm(form), P1, u=u, old=old)
    r[[0, 1]] = u[[0, 1]] - m[2:4]
    return r


def coupled(u, old, m, k):
    """Two fields in two assemblies. At zero, the second does not feel the first."""
    a, b = u[: P1.N], u[P1.N :]
    first = fem.assemble(
        lambda v, w: (w.a - m[0] + w.b) * v + dot(grad(w.a), grad(v)), P1, a=a, b=b
    )
    second = fem.assemble(lambda v, w: (3 * w.b - m[1] * w.a**2) * v, P1, a=a, b=b)
    return np.concatenate([first, second]) + 0.1 * (u - old)


def mixed(u, old, m, k):
    def form(v, q, w):
        u, p = w.u
        flow = dot(u + p * u, v) + m[0] * ddot(grad(u), grad(v)) - p * div(v) - w.x[1] * v[0]
        return flow + q * (div(u) + p)

    return fem.assemble(skfem.LinearForm(form), MIXED, u=u) + u - old


RESIDUALS = {
    "a sparse product": stepping(bratu),
    "a boundary value for each step": stepping(richards),
    "a Jacobian that is given": stepping(
        bratu, jacobian=lambda u, m: LAPLACIAN + sparse.diags_array(4 - 0.2 * np.exp(m + 0.2 * u))
    ),
    "a form": stepping(heat, P1.N),
    "a coupling that starts at zero": stepping(coupled, 2 * P1.N),
    "a mixed element": stepping(mixed, 3 * P1.N),
}


@pytest.mark.parametrize("model", RESIDUALS.values(), ids=RESIDUALS)
def test_all_steps_share_kernels_that_agree_with_the_interpreter(emulated, model):
    f = check(model, START)
    closures = build(f).closures
    assert not closures.reasons
    assert {family.count for family in closures.families} == {3}
    assert all(family.retries <= 1 for family in closures.families)
    h = 1e-6 * np.cos(np.arange(N))
    slope = (model(START + h, np, iter) - model(START - h, np, iter)) / 2
    f(START)
    assert f.derivative() @ h == pytest.approx(slope, rel=1e-6)


def test_a_form_that_mixes_its_cells_gets_its_whole_jacobian(emulated):
    def residual(u, old, m, k):
        r = fem.assemble(lambda v, w: (w.u + np.roll(w.u[:], 1, 0) ** 2 / 4 - m[0]) * v, P1, u=u)
        return r + u - old

    check(stepping(residual, P1.N), START)


@pytest.mark.parametrize(
    "term",
    [
        lambda u, m: np.maximum(u, 0) ** 2 * m + np.abs(u) / 4,
        lambda u, m: np.where(u > 0, np.sqrt(np.where(u > 0, u, 0)) ** 3, 0) * m,
        lambda u, m: np.sort(u) * m / 4,
        lambda u, m: m * u**3 if u[0] < 0.6 else m * u**2,
        lambda u, m: tk.stop_gradient(u) * 1e-12 + m * u**2,
    ],
    ids=["ties", "a needless NaN", "no loop form", "a branch", "stop_gradient"],
)
@pytest.mark.parametrize("load", [0.0, 0.5])
def test_what_kernels_cannot_answer_is_left_to_the_interpreter(emulated, term, load):
    model = stepping(lambda u, old, m, k: 2 * u - old + term(u, m) - load * m)
    f, reference = functional(model, START).compile(), functional(model, START)
    assert_same_sweeps(f, reference, 1.01 * START)


def test_a_residual_is_compiled_under_checkpointing(emulated):
    f = check(stepping(richards), START, {"schedule": MultistageCheckpointSchedule(3, 1, 0)})
    assert "a residual of" in f.summary()


def test_the_summary_names_what_keeps_a_residual_from_kernels(emulated):
    f = functional(stepping(lambda u, old, m, k: 2 * u + np.sort(u) - m - old), START).compile()
    assert "not fused: the residual of 3 solves" in f.summary()


def test_a_double_root_and_a_failure_raise_as_in_the_interpreter(emulated):
    f = tk.trace(lambda a: tk.solve_nonlinear(lambda u: u**2 - a, 1.0), 4.0).compile()
    assert_close(f(9.0), 3.0)
    assert_close(f.derivative(), 1 / 6)
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        f(-1.0)
    g = tk.trace(lambda a: tk.solve_nonlinear(lambda u: (u - 1) ** 2 - a, 2.0, rtol=1e-6), 1.0)
    g.compile()(0.0)
    with pytest.raises(np.linalg.LinAlgError, match="no derivative"):
        g.derivative()


def test_assemblies_and_products_with_any_sparse_matrix_fuse(emulated):
    arrow = scipy.sparse.csr_array(np.eye(20) + np.eye(20)[0] + np.eye(20)[:, [3]])

    def model(x, np, steps):
        u, wide = x[: P1.N], np.outer(np.arange(20.0), x[:2])
        for _ in steps(range(4)):
            K = fem.assemble(lambda u, v, w: (1 + w.k**2) * dot(grad(u), grad(v)), P1, k=u)
            u = u - 0.1 * (K @ u) + fem.assemble(lambda v, w: np.sin(w.u) * v, P1, u=u)
            wide = np.tanh(arrow @ wide) * (arrow.T @ wide[:, 0])[:, None] / 20
        return np.sum(u**2) + np.sum(wide)

    assert not build(check(model, START)).layout.reasons


def test_a_hessian_action_takes_two_solves_and_no_factorisation(emulated):
    counts = Counter()

    class Counting:
        def setup(self, matrix):
            counts["setup"] += 1
            inverse = np.linalg.inv(matrix.toarray())

            def counted(a):
                return lambda b: counts.update(["solve"]) or a @ b

            return SimpleNamespace(solve=counted(inverse), solve_transposed=counted(inverse.T))

    def model(m, np, steps):
        return np.sum(
            tk.solve_nonlinear(lambda u: bratu(u, 0, m, 0), 0 * START, solver=Counting()) ** 3
        )

    f = functional(model, START).compile()
    f(1.1 * START)
    counts.clear()
    f.derivative(), f.hessian(START)
    assert counts["setup"] == 1
    counts.clear()
    f.hessian(START[::-1])
    assert counts == {"solve": 2}


@pytest.mark.parametrize("guess", [np.zeros(0), np.ones(2) + 0j, np.ones((2, 2))], ids=str)
def test_an_unknown_may_be_empty_complex_or_a_matrix(emulated, guess):
    def model(m, np, steps):
        load = m[0] + m[1] * (1j if guess.dtype == complex else 1)
        return np.sum(np.abs(tk.solve_nonlinear(lambda u: u**3 + u - load, guess)) ** 2) + m[0]

    assert_same_sweeps(functional(model, START).compile(), functional(model, START), 1.1 * START)


def test_residuals_that_all_differ_are_not_compiled(emulated):
    def model(m, np, steps):
        u = m
        for k in steps(range(6)):
            A = (1 + k) * LAPLACIAN
            u = tk.solve_nonlinear(lambda new, A=A, u=u: A @ new + new**3 - u, u)
        return np.sum(u**2)

    f = functional(model, START).compile()
    assert "the residual of 6 solves: its blocks or its constant matrices differ" in f.summary()
    assert_close(f(1.1 * START), model(1.1 * START, np, iter))
