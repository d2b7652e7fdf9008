import numpy as np
import pytest
import skfem
from numpy.testing import assert_allclose
from skfem import Basis
from skfem.helpers import curl, ddot, div, dot, grad, jump, sym_grad
from skfem.models import laplace, unit_load
from solve_checks import check_model, recorded

import tapekit as tk
from tapekit import fem
from tapekit.errors import InputError, UnsupportedError

TRI, QUAD = skfem.MeshTri().refined(2), skfem.MeshQuad().refined(2)
TET, HEX = skfem.MeshTet().refined(), skfem.MeshHex().refined()
P1 = skfem.ElementTriP1()


def shaken(mesh, seed=0):
    return mesh.p + np.random.default_rng(seed).uniform(-0.04, 0.04, mesh.p.shape)


def at(mesh, points):
    return type(mesh)(points, mesh.t)


@pytest.mark.parametrize("mesh", [TRI, QUAD])
def test_the_derivative_of_the_area_is_the_shoelace_formula(mesh):
    V = Basis(mesh, mesh.elem())
    f = recorded(lambda points: fem.assemble(lambda w: 1.0, V, points=points), mesh.p)
    ring = mesh.boundary_nodes()
    ring = ring[np.argsort(np.arctan2(*(mesh.p[::-1, ring] - 0.5)))]
    points, expected = shaken(mesh), np.zeros(mesh.p.shape)
    x, y = points[:, ring]
    expected[:, ring] = (np.roll(y, -1) - np.roll(y, 1)) / 2, (np.roll(x, 1) - np.roll(x, -1)) / 2
    assert_allclose(f(points), x @ expected[0, ring])
    assert_allclose(f.derivative(), expected, atol=1e-14)


@pytest.mark.parametrize("mesh", [TRI, QUAD, TET, HEX])
def test_poisson_compliance(mesh):
    V = Basis(mesh, mesh.elem(), intorder=2)
    D = V.get_dofs(lambda x: x[0] == 0).flatten()

    def model(points):
        load = fem.assemble(unit_load, V, points=points)
        return load @ fem.solve(fem.assemble(laplace, V, points=points), load, D=D)

    def plain(points):
        W = Basis(at(mesh, points), mesh.elem(), intorder=2)
        load = unit_load.assemble(W)
        return load @ skfem.solve(*skfem.condense(laplace.assemble(W), load, D=D))

    check_model(model, plain, mesh.p, step=0.02)


def on_facets(v, w):
    return (dot(grad(w.k), w.n) * v + dot(grad(v), w.x)) / w.h


def sides(mesh):
    return [skfem.InteriorFacetBasis(mesh, skfem.ElementDG(P1), side=i) for i in (0, 1)]


FORMS = {
    "P2": (TRI, lambda m: Basis(m, skfem.ElementTriP2()), lambda v, w: curl(w.k)[0] * v * w.h),
    "facets": (TRI, lambda m: Basis(m, P1).boundary(), on_facets),
    "facets of quadrilaterals": (QUAD, lambda m: Basis(m, m.elem()).boundary(), on_facets),
    "facets in space": (TET, lambda m: Basis(m, m.elem()).boundary(), on_facets),
    "facets of hexahedra": (HEX, lambda m: Basis(m, m.elem()).boundary(), on_facets),
    "subdomain": (TRI, lambda m: Basis(m, P1, elements=[1, 5]), lambda v, w: grad(w.k)[1] * v),
    "line": (
        skfem.MeshLine().refined(2),
        lambda m: Basis(m, m.elem()),
        lambda v, w: dot(grad(w.k), grad(v)),
    ),
    "vectors": (
        TET,
        lambda m: Basis(m, skfem.ElementVector(m.elem())),
        lambda v, w: ddot(sym_grad(w.k), grad(v)),
    ),
    "H(div)": (
        TRI,
        lambda m: Basis(m, skfem.ElementTriRT0() * skfem.ElementTriP0()),
        skfem.LinearForm(lambda t, v, w: dot(w.k[0], t) + div(t) * w.k[1] + v * div(w.k[0])),
    ),
    "H(curl)": (
        TRI,
        lambda m: Basis(m, skfem.ElementTriN1()),
        lambda v, w: dot(w.k, v) + curl(w.k) * curl(v),
    ),
    "H(curl) in space": (
        TET,
        lambda m: Basis(m, skfem.ElementTetN0()),
        lambda v, w: dot(w.k, v) + dot(curl(w.k), curl(v)),
    ),
    "far side": (TRI, lambda m: sides(m)[1], on_facets),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_equal_those_on_the_moved_mesh(name):
    mesh, basis_on, form = FORMS[name]
    V, points = basis_on(mesh), shaken(mesh)
    k = np.random.default_rng(1).normal(size=V.N)
    expected = skfem.asm(form, basis_on(at(mesh, points)), k=k)
    f = recorded(lambda p, k: fem.assemble(form, V, points=p, k=k), shaken(mesh, 2), 0 * k)
    assert_allclose(f([points, k]), expected, atol=1e-10)
    assert_allclose(fem.assemble(form, V, points=points, k=k), expected, atol=1e-10)


def test_interior_penalty():
    def form(u, v, w):
        across_u, across_v = jump(w, u, v)
        return across_u * across_v / w.h - dot(grad(u), w.n) * across_v

    both, points = sides(TRI), shaken(TRI)
    f = recorded(lambda p: fem.assemble(form, both, both, points=p).toarray(), TRI.p)
    moved = sides(at(TRI, points))
    assert_allclose(f(points), skfem.asm(form, moved, moved).toarray(), atol=1e-12)


def test_fields_move_once_however_they_are_passed():
    V, points, k = Basis(TRI, P1), shaken(TRI), np.sin(5 * TRI.p[0])

    def energy(w):
        return dot(grad(w.k), grad(w.k))

    expected = skfem.asm(energy, Basis(at(TRI, points), P1), k=k)
    with tk.push_tape():
        p, taped = tk.array(points), tk.array(k)
        moved, unmoved = fem.interpolate(V, taped, points=p), fem.interpolate(V, taped)
        for field in (V.interpolate(k), unmoved, moved):
            assert_allclose(fem.assemble(energy, V, points=p, k=field).value, expected)
        closed = fem.assemble(lambda w: dot(grad(moved), grad(moved)), V, points=p)
        assert_allclose(closed.value, expected)
        with pytest.raises(UnsupportedError, match="as a keyword"):
            fem.assemble(lambda w: grad(unmoved)[0], V, points=p)


@pytest.mark.parametrize("mesh", [TRI, QUAD, TET, HEX])
def test_an_inverted_cell_raises(mesh):
    V = Basis(mesh, mesh.elem())
    f = recorded(lambda points: fem.assemble(lambda w: 1.0, V, points=points), mesh.p)
    folded = mesh.p.copy()
    folded[:, np.argmin(np.linalg.norm(mesh.p - 0.5, axis=0))] += 0.6
    with pytest.raises(InputError, match="inverted"):
        f(folded)
    with pytest.raises(InputError, match="inverted"):
        fem.assemble(laplace, V, points=folded)
    assert f(2 * mesh.p) == pytest.approx(2 ** mesh.dim())


@pytest.mark.parametrize(
    ("basis", "points", "words"),
    [
        (Basis(TRI, P1), TRI.p.T, "shape of mesh.p"),
        (Basis(TRI, skfem.ElementTriMorley()), 2 * TRI.p, "cannot move"),
        (Basis(skfem.MeshTri2.init_circle(1), P1), TRI.p, "first-order"),
    ],
)
def test_what_cannot_move(basis, points, words):
    with pytest.raises(tk.TapeError, match=words):
        fem.assemble(laplace, basis, points=points)


@pytest.mark.parametrize("is_taped", [False, True])
def test_plain_fields_of_a_closure_do_not_stay_on_the_old_mesh(is_taped):
    V, W = Basis(TRI, P1), Basis(TRI, skfem.ElementTriRT0(), intorder=2)
    fields, flux = {"k": V.interpolate(TRI.p[0])}, W.interpolate(W.ones())
    with tk.push_tape():
        points = tk.array(2 * TRI.p) if is_taped else 2 * TRI.p
        for form in (
            lambda w: grad(fields["k"])[0],
            lambda w: V.interpolate(TRI.p[0]).grad[0],
            lambda w: flux[0],
        ):
            with pytest.raises(UnsupportedError, match="as a keyword"):
                fem.assemble(form, V, points=points)
        mean = fem.assemble(lambda w: fields["k"], V, points=points)
    assert float(mean) == pytest.approx(2)
    assert_allclose(fields["k"].grad[0], 1)
    assert "grad" not in vars(skfem.DiscreteField)
