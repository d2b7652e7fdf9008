"""Large matrices, which are assembled from the coefficients of their forms."""

import tracemalloc

import numpy as np
import pytest
import skfem
from skfem.helpers import cross, curl, ddot, div, dot, eye, grad, mul, sym_grad, trace
from skfem.models.elasticity import linear_elasticity

import tapekit as tk
import tapekit.numpy as tnp
from tapekit import fem
from tapekit.fem import coefficients
from tapekit.ops import cell_matrices, cells

SQUARE = skfem.MeshTri().refined(1)
SQUARE = skfem.MeshTri(SQUARE.p + 0.05 * np.sin(7 * SQUARE.p[::-1]), SQUARE.t)
P2, P1 = skfem.ElementTriP2(), skfem.ElementTriP1()
SCALAR = skfem.Basis(SQUARE, P2)
VECTOR = skfem.Basis(SQUARE, skfem.ElementVector(P2))
MIXED = skfem.Basis(SQUARE, skfem.ElementVector(P2) * P1)
EDGES = skfem.Basis(skfem.MeshTet(), skfem.ElementTetN1() * skfem.ElementTetP2())


def bricks(*shape):
    mesh = skfem.MeshHex.init_tensor(*(np.linspace(0, 1, n + 1) ** 1.2 for n in shape))
    return skfem.Basis(mesh, skfem.ElementVector(skfem.ElementHex1()), intorder=2)


def elastic(u, v, w):
    strain = sym_grad(u)
    return w.k**2 * ddot(strain + 0.7 * eye(trace(strain), len(strain)), sym_grad(v))


def written(u, v, w):
    flux = tnp.zeros(u.grad.shape)
    flux[0], flux[1] = w.k * u.grad[0], u.grad[0] / 3 - u / w.k
    return dot(flux, grad(v))


def stokes(u, p, v, q, w):
    return w.k * ddot(grad(u), grad(v)) - p * div(v) - q * div(u)


BILINEAR = {
    "bricks": (elastic, bricks(2, 1, 1)),
    "plane strain": (elastic, VECTOR),
    "scikit-fem's model": (lambda u, v, w: linear_elasticity(w.k, w.k**2).form(u, v, w), VECTOR),
    "unsymmetric": (lambda u, v, w: dot(mul(grad(u), w.x), v) * np.exp(w.k), VECTOR),
    "complex": (lambda u, v, w: dot(grad(u), grad(v)) - 1j * w.k**2 * u * np.conj(v), SCALAR),
    "a choice": (lambda u, v, w: np.where(w.k > 1.5, w.k * u, u.grad[0]) * v, SCALAR),
    "a list": (lambda u, v, w: dot(tnp.array([w.k**2 * u, u.grad[0]]), grad(v)), SCALAR),
    "writes": (written, SCALAR),
    "mixed": (stokes, MIXED),
    "curls": (lambda a, _, b, q, w: dot(w.k**2 * curl(a), cross(w.x, b)), EDGES),
    "facets": (lambda u, v, w: w.k**2 * dot(grad(u), w.n) * v, skfem.FacetBasis(SQUARE, P2)),
    "two bases": (lambda u, q, w: w.k**2 * div(u) * q, VECTOR, VECTOR.with_element(P1)),
}
OTHERS = {
    "a mean over the cell": lambda u, v, w: (w.k - 1) * np.mean(u, -1, keepdims=True) * v + u * v,
    "a hidden mean": lambda u, v, w: np.where(w.k > 1.5, u.mean(-1)[:, None], u) * v * w.k,
    "the next cell": lambda u, v, w: w.k**2 * np.roll(u.grad[0], 1, 0) * v,
    "reversed points": lambda u, v, w: w.k**2 * u[:, ::-1] * v,
    "shuffled points": lambda u, v, w: w.k**2 * u.T.reshape(u.shape) * v,
    "one point": lambda u, v, w: w.k**2 * u[:, :1] * v,
    "a constant term": lambda u, v, w: w.k**2 * (u + 1) * v,
    "a square": lambda u, v, w: w.k**2 * u * u * v,
    "no test function": lambda u, v, w: w.k**2 * u,
    "plain functions alone": lambda u, v, w: w.k**2 * np.asarray(u) * v,
}


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(coefficients, "_LARGE", 0)
    monkeypatch.setattr(cell_matrices, "_CHUNK", 150)


def check(form, *bases):
    """Against scikit-fem, away from the recorded point. Says which way it was assembled."""
    form, shape = skfem.BilinearForm(form, dtype=complex), bases[0].dx.shape
    x = np.cos(np.arange(bases[0].N))

    def model(k, assemble=fem.assemble):
        y = assemble(form, *bases, k=k) @ x
        return y.real + y.imag

    with tk.push_tape():
        k = tk.array(np.ones(shape))
        f = tk.ReducedFunctional(model(k), tk.Control(k))
    k, h = np.random.default_rng(0).uniform(1, 2, (2, *shape))
    ahead, here, behind = (model(k + step * h, skfem.asm) for step in (1e-5, 0, -1e-5))
    slope, weights = (ahead - behind) / 2e-5, np.sin(np.arange(len(here)))
    np.testing.assert_allclose(f(k), here, atol=1e-12)
    np.testing.assert_allclose(f.tlm(h), slope, atol=1e-7)
    gradient = f.derivative(adj_input=weights)
    assert np.vdot(gradient, h) == pytest.approx(weights @ slope)
    for jacobian in f.jacobian().reshape(len(here), -1), f.jacobian(sparse=True):
        np.testing.assert_allclose(weights @ jacobian, gradient.ravel(), atol=1e-11)
    return any(isinstance(op, cell_matrices.CellMatrices) for op in f._path.store.graph.ops)


@pytest.mark.parametrize("case", BILINEAR.values(), ids=BILINEAR)
def test_a_bilinear_form_goes_by_its_coefficients(as_if_large, case):
    assert check(*case)


@pytest.mark.parametrize("form", OTHERS.values(), ids=OTHERS)
def test_any_other_form_is_called_for_each_pair_of_functions(as_if_large, form):
    assert not check(form, SCALAR)


def test_shapes_and_second_derivatives_agree_with_those_of_the_pairs(monkeypatch):
    basis, direction = bricks(2, 2, 1), np.cos(np.arange(54.0)).reshape(3, -1)
    fixed = basis.get_dofs(lambda x: x[0] == 0)

    def compliance(points):
        K = fem.assemble(lambda u, v, w: elastic(u, v, w) * w.x[0], basis, k=2.0, points=points)
        return np.sum(fem.solve(K, basis.ones(), D=fixed))

    def sweeps():
        f = tk.trace(compliance, basis.mesh.p)
        return f(basis.mesh.p + 0.01 * direction), f.derivative(), f.hessian(direction)

    expected = sweeps()
    monkeypatch.setattr(coefficients, "_LARGE", 0)
    for found, wanted in zip(sweeps(), expected):
        np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-8 * np.abs(wanted).max())


def test_a_large_field_is_interpolated_without_a_matrix(monkeypatch):
    monkeypatch.setattr(cells, "_LARGE", 0)
    basis = bricks(2, 1, 1)
    energy = skfem.Functional(lambda w: ddot(grad(w.u), grad(w.u)) + dot(w.u, w.u))
    K = skfem.BilinearForm(lambda u, v, w: ddot(grad(u), grad(v)) + dot(u, v)).assemble(basis)
    f, u = tk.trace(lambda u: fem.assemble(energy, basis, u=u), basis.zeros()), basis.doflocs[0]
    assert f(u) == pytest.approx(u @ K @ u)
    np.testing.assert_allclose(f.derivative(), 2 * K @ u, atol=1e-13)
    np.testing.assert_allclose(tk.hessian(f)(u), 2 * K.toarray(), atol=1e-13)


def test_a_brick_costs_a_few_element_matrices():
    basis = bricks(10, 10, 10)
    with tk.push_tape():
        k = tk.array(np.ones(basis.dx.shape))
        tracemalloc.start()
        K = fem.assemble(skfem.BilinearForm(elastic), basis, k=k)
        kept, peak = np.array(tracemalloc.get_traced_memory()) / (basis.nelems * 24 * 24 * 8)
        tracemalloc.stop()
    assert K.shape == (basis.N, basis.N)
    assert kept < 2
    assert peak < 4
