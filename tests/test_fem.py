import subprocess
import sys

import meshio
import numpy as np
import pytest
import skfem
from numpy.testing import assert_allclose
from scipy.spatial import Delaunay
from skfem import Basis, BilinearForm, Functional, LinearForm
from skfem.helpers import (
    cross,
    curl,
    ddot,
    det,
    div,
    dot,
    eye,
    grad,
    inv,
    jump,
    mul,
    sym_grad,
    trace,
    transpose,
)
from skfem.models import laplace, mass, unit_load
from skfem.models.elasticity import linear_elasticity
from solve_checks import check_model, newton, recorded

import tapekit as tk
from tapekit import fem
from tapekit.arrays.capture import capture
from tapekit.errors import InputError, SolveError, UnsupportedError

P0, P1, P2 = skfem.ElementTriP0(), skfem.ElementTriP1(), skfem.ElementTriP2()


def square(n, kind=skfem.MeshTri):
    return kind.init_tensor(*[np.linspace(0, 1, n + 1)] * 2)


class Plain:
    """scikit-fem itself, under the names of `tapekit.fem`."""

    assemble = staticmethod(skfem.asm)
    condense, enforce, penalize = map(staticmethod, (skfem.condense, skfem.enforce, skfem.penalize))

    @staticmethod
    def interpolate(basis, x):
        return basis.interpolate(x)

    @staticmethod
    def solve(*system, x=None, D=None):
        return skfem.solve(*(system if D is None else skfem.condense(*system, x=x, D=D)))

    @staticmethod
    def project(basis, *arguments, **options):
        return basis.project(*arguments, **options)


def check(model, point, **options):
    """`model(library, control)` runs on both libraries."""
    return check_model(lambda m: model(fem, m), lambda m: model(Plain, m), point, **options)


@BilinearForm
def conduction(u, v, w):
    return w.k * dot(grad(u), grad(v))


@Functional
def squared(w):
    return w.u**2


def test_conductivity_on_an_unstructured_mesh_from_a_file(tmp_path):
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 17)[1:]
    points = np.vstack([np.c_[np.cos(angles), np.sin(angles)], rng.uniform(-0.65, 0.65, (25, 2))])
    cells = [("triangle", Delaunay(points).simplices)]
    meshio.Mesh(np.c_[points, 0 * points[:, 0]], cells).write(tmp_path / "disc.vtk")
    V = Basis(skfem.Mesh.load(tmp_path / "disc.vtk"), P2)
    Q = V.with_element(P0)

    def model(lib, m):
        K = lib.assemble(conduction, V, k=lib.interpolate(Q, np.exp(m)))
        u = lib.solve(K, unit_load.assemble(V), D=V.get_dofs())
        return lib.assemble(squared, V, u=u)

    check(model, np.zeros(Q.N), step=0.2)


def test_minimal_surface():
    V = Basis(square(6), P1)
    D = V.get_dofs().flatten()

    def area(w):
        return np.sqrt(1 + dot(grad(w.u), grad(w.u)))

    def tension(v, w):
        return dot(grad(w.u), grad(v)) / area(w)

    @BilinearForm
    def tangent(u, v, w):
        along = dot(grad(w.u), grad(u)) * dot(grad(w.u), grad(v))
        return dot(grad(u), grad(v)) / area(w) - along / area(w) ** 3

    def residual(lib, u, g):
        r = lib.assemble(tension, V, u=u)
        r[D] = u[D] - g
        return r

    def model(g):
        u = tk.solve_nonlinear(lambda u: residual(fem, u, g), V.zeros())
        return fem.assemble(area, V, u=u) + np.sum(u**2)

    def plain(g):
        u = newton(
            lambda u: residual(Plain, u, g),
            lambda u: skfem.enforce(tangent.assemble(V, u=u), D=D),
            V.zeros(),
        )
        return skfem.asm(area, V, u=u) + np.sum(u**2)

    check_model(model, plain, 0.3 * np.sin(4 * V.doflocs[0, D]))

    def by_hand(u):
        return fem.enforce(fem.assemble(tangent, V, u=u), D=D)

    g = np.sin(6 * V.doflocs[0, D])
    u = tk.solve_nonlinear(lambda u: residual(fem, u, g), V.zeros(), jacobian=by_hand)
    assert np.abs(residual(Plain, u, g)).max() < 1e-13


@pytest.mark.parametrize(
    ("mesh", "element", "constant"),
    [
        (square(4, skfem.MeshQuad), skfem.ElementQuad1, skfem.ElementQuad0),
        (skfem.MeshTet().refined(), skfem.ElementTetP1, skfem.ElementTetP0),
    ],
)
def test_elasticity_with_a_density_control(mesh, element, constant):
    V = Basis(mesh, skfem.ElementVector(element()))
    Q, end = V.with_element(constant()), V.boundary(lambda x: x[0] == 1)

    @BilinearForm
    def stiffness(u, v, w):
        strain = w.rho**3 * sym_grad(u)
        return ddot(2 * strain + eye(trace(strain), mesh.dim()), sym_grad(v))

    def model(lib, rho):
        K = lib.assemble(stiffness, V, rho=lib.interpolate(Q, rho))
        load = lib.assemble(LinearForm(lambda v, w: -v[1]), end)
        return load @ lib.solve(K, load, D=V.get_dofs(lambda x: x[0] == 0))

    check(model, np.full(Q.N, 0.6))


def test_stokes_with_a_boundary_control():
    V = Basis(square(3), skfem.ElementVector(P2) * P1)
    D = V.get_dofs(lambda x: (x[0] == 0) | (x[1] % 1 == 0)).all(["u^1^1", "u^2^1"])

    @BilinearForm
    def stokes(u, p, v, q, w):
        return w.nu * ddot(grad(u), grad(v)) - p * div(v) - q * div(u)

    @Functional
    def objective(w):
        velocity, pressure = w.solution
        return (1 + curl(velocity) ** 2) ** 0.5 + pressure**2

    def model(lib, m):
        x = np.zeros_like(m, shape=V.N)
        x[D] = m[1:]
        solution = lib.solve(lib.assemble(stokes, V, nu=m[0]), V.zeros(), x=x, D=D)
        return lib.assemble(objective, V, solution=solution)

    check(model, np.r_[1.0, np.cos(3 * V.doflocs[1, D])], step=0.02)


def lid_driven_cavity():
    V = Basis(square(3), skfem.ElementVector(P2) * P1)
    D = np.r_[V.get_dofs().all(["u^1^1", "u^2^1"]), V.split_indices()[1][0]]

    @LinearForm
    def flow(v, q, w):
        u, p = w.state
        return ddot(grad(u), grad(v)) + dot(mul(grad(u), u), v) - p * div(v) - q * div(u)

    def residual(u):
        r = fem.assemble(flow, V, state=u)
        r[D] = u[D]
        return r

    return residual, V.N


def on_cells(form, **coefficients):
    def residual(u):
        return fem.assemble(form, SCALAR, **{name: of(u) for name, of in coefficients.items()})

    return residual, SCALAR.N


def with_facets(u):
    flux = fem.assemble(lambda v, w: w.u**4 * v, SCALAR.boundary(), u=u)
    return flux + u * fem.assemble(lambda v, w: np.exp(w.u) * grad(v)[0], SCALAR, u=u)


def across_facets(u):
    near, far = (fem.interpolate(side, u) for side in SIDES)
    return fem.assemble(lambda v, w: jump(w, v) * near * grad(far)[0], SIDES)


def moving(u):
    points = SCALAR.mesh.p + 0.02 * u[:9]
    return fem.assemble(lambda v, w: dot(grad(w.u), grad(v)), SCALAR, u=u, points=points)


RESIDUALS = {
    "mixed": lid_driven_cavity,
    "two fields": lambda: on_cells(lambda v, w: w.a * grad(w.b)[0] * v, a=np.exp, b=np.flip),
    "mixes its cells": lambda: on_cells(lambda v, w: np.roll(w.u, 1, 0) * w.u * v, u=np.copy),
    "scalar unknown": lambda: on_cells(lambda v, w: w.a * w.u * v, u=np.copy, a=lambda u: u[3]),
    "facets": lambda: (with_facets, SCALAR.N),
    "interior facets": lambda: (across_facets, SIDES[0].N),
    "moving mesh": lambda: (moving, SCALAR.N),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_the_jacobian_of_a_residual_is_that_of_dense_tangents(name):
    residual, size = RESIDUALS[name]()
    with tk.push_tape():
        function, _ = capture(lambda u: [residual(u)], [np.zeros(size)], "the residual")
    dense = recorded(residual, np.zeros(size))
    for point in (np.zeros(size), np.sin(np.arange(size))):
        dense(point)
        assert_allclose(function.at([point]).jacobian(0).toarray(), dense.jacobian(), atol=1e-13)


def test_hyperelasticity_under_a_small_and_a_large_load():
    V = Basis(square(3), skfem.ElementVector(P1))
    D = V.get_dofs(lambda x: x[0] == 0)

    @LinearForm
    def balance(v, w):
        F = grad(w.u) + eye(np.ones(w.h.shape), 2)
        stress = F + (np.log(det(F)) - 1) * transpose(inv(F))
        return ddot(stress, grad(v)) - w.load * v[1]

    def model(load):
        def residual(u):
            r = fem.assemble(balance, V, u=u, load=load)
            r[D] = u[D]
            return r

        return tk.solve_nonlinear(residual, V.zeros())

    f = recorded(model, 0.0)
    load = LinearForm(lambda v, w: v[1]).assemble(V)
    linear = Plain.solve(linear_elasticity(1.0, 1.0).assemble(V), load, D=D)
    assert_allclose(f(1e-9), 1e-9 * linear, atol=1e-14)
    assert_allclose(f.tlm(1.0), linear, atol=1e-7)
    assert np.abs(np.delete(balance.assemble(V, u=f(0.4), load=0.4), D)).max() < 1e-13


@pytest.mark.parametrize(
    ("n", "error"), [(16, 3.83e-2), (32, 1.69e-2), (64, 8.05e-3), (128, 3.97e-3)]
)
def test_the_table_of_poisson_control(n, error):
    from scipy.sparse.linalg import LinearOperator, cg

    V, alpha = Basis(square(n), P1, intorder=4), 1e-6
    Q = V.with_element(P0)
    bump = np.prod(np.sin(np.pi * np.asarray(V.global_coordinates())), axis=0)

    def model(f):
        f = fem.interpolate(Q, f)
        load = fem.assemble(lambda v, w: w.f * v, V, f=f)
        u = fem.solve(laplace.assemble(V), load, D=V.get_dofs())
        return fem.assemble(
            lambda w: ((w.u - bump / (2 * np.pi**2)) ** 2 + alpha * w.f**2) / 2, V, u=u, f=f
        )

    J = recorded(model, Q.zeros())
    hessian = LinearOperator((Q.N, Q.N), J.hessian, dtype=float)
    f, failed = cg(hessian, -J.derivative(), rtol=1e-8)
    exact = bump / (1 + 4 * alpha * np.pi**4)
    assert not failed
    assert squared.assemble(Q, u=Q.interpolate(f) - exact) ** 0.5 == pytest.approx(error, rel=0.05)


TET = skfem.MeshTet()
SCALAR = Basis(square(2), P2)
SIDES = [skfem.InteriorFacetBasis(square(2), skfem.ElementDG(P1), side=i) for i in (0, 1)]
FORMS = {
    "gradient of a coefficient": (lambda u, v, w: dot(grad(w.k), grad(u)) * v * w.k, SCALAR),
    "facets": (lambda v, w: dot(grad(w.k), w.n) ** 2 * v / w.h, SCALAR.boundary()),
    "curl of a scalar": (lambda v, w: cross(curl(w.k), grad(v)) * w.k, SCALAR),
    "cross and curl": (
        lambda v, w: dot(cross(curl(w.k), w.k), v),
        Basis(TET, skfem.ElementVector(skfem.ElementTetP1())),
    ),
    "edge elements": (
        lambda u, v, w: dot(curl(u), cross(curl(w.k), v)) * w.k[0],
        Basis(TET, skfem.ElementTetN0()),
    ),
    "mixed": (
        BilinearForm(lambda s, u, t, v, w: dot(s, t) * w.k[1] ** 2 + div(w.k[0]) * u * v),
        Basis(square(2), skfem.ElementTriRT0() * P0),
    ),
    "hessians": (
        lambda v, w: ddot(w.k.hess, v.hess) * w.k,
        Basis(square(2), skfem.ElementTriMorley()),
    ),
    "two bases": (lambda u, v, w: w.k**2 * u * grad(v)[0], SCALAR, SCALAR.with_element(P1)),
    "composite basis": (
        BilinearForm(lambda u, p, v, q, w: w.k[0] * w.k[1] * u * q),
        SCALAR * SCALAR.with_element(P1),
    ),
    "jumps": (lambda u, v, w: w.k**2 * np.prod(jump(w, u, v), axis=0), SIDES, SIDES),
    "subdomain": (lambda v, w: np.sin(w.k) * v * w.x[0], SCALAR.with_elements([0, 3])),
    "line": (
        lambda u, v, w: w.k**2 * dot(grad(u), grad(v)),
        Basis(skfem.MeshLine().refined(), skfem.ElementLineP2()),
    ),
    "vector functional": (lambda w: mul(eye(w.k, 2), grad(w.k)), SCALAR),
}


def dense(result):
    return result.toarray() if hasattr(result, "toarray") else result


@pytest.mark.parametrize("name", FORMS)
def test_forms_equal_those_of_scikit_fem(name):
    form, *bases = FORMS[name]
    size = (bases[0][0] if isinstance(bases[0], list) else bases[0]).N
    first, point, direction = np.random.default_rng(0).uniform(0.5, 1.5, (3, size))

    def plain(k):
        return dense(skfem.asm(form, *bases, k=k))

    f = recorded(lambda k: dense(fem.assemble(form, *bases, k=k)), first)
    tiny = 1e-12 * np.abs(plain(point)).max()
    assert_allclose(f(point), plain(point), atol=tiny)
    difference = (plain(point + 1e-5 * direction) - plain(point - 1e-5 * direction)) / 2e-5
    assert_allclose(f.tlm(direction), difference, atol=1e4 * tiny)
    assert_allclose(f.derivative(difference) @ direction, np.sum(difference**2), rtol=1e-7)
    untaped = fem.assemble(form, *bases, k=point)
    assert type(untaped) is type(skfem.asm(form, *bases, k=point))
    assert_allclose(dense(untaped), plain(point), atol=tiny)


def test_every_kind_of_coefficient_keeps_its_derivative():
    with tk.push_tape():
        a, b, c = tk.AdjFloat(2.0), tk.array(3.0), tk.array(np.ones(SCALAR.dx.shape))
        k = fem.interpolate(SCALAR, b * SCALAR.ones())
        J = fem.assemble(lambda w: w.a * w.x[0] + b * w.c + w.k.value, SCALAR, a=a, c=c, k=k)
    by_a, by_b, by_c = tk.compute_gradient(J, [tk.Control(x) for x in (a, b, c)])
    assert_allclose([by_a, by_b], [0.5, 2])
    assert_allclose(by_c, 3 * SCALAR.dx)


def test_a_form_may_close_over_an_adjfloat_and_write_into_its_own_arrays():
    def form(v, w):
        part, term = w.x[0], grad(v)[0] * 0.0
        part *= 2
        term += a * part * v
        return term + a * a * w.x[0] * v + a * w.k[:] * v

    with tk.push_tape():
        a = tk.AdjFloat(3.0)
        J = np.sum(fem.assemble(form, SCALAR, k=tk.array(SCALAR.ones())))
    assert_allclose([J.value, tk.compute_gradient(J, tk.Control(a))], [10.5, 5])


def test_a_write_into_part_of_a_field_leaves_the_field_alone():
    def form(v, w):
        part = w.k[:]
        part += 1
        return part * w.k * v

    check(lambda lib, k: np.sum(lib.assemble(form, SCALAR, k=k**2)), SCALAR.ones())


def test_complex_forms():
    def model(lib, k):
        form = BilinearForm(lambda u, v, w: dot(grad(u), grad(v)) - 3j * w.k * u * v, dtype=complex)
        A = lib.assemble(form, SCALAR, k=k)
        return np.sum(abs(lib.solve(A, SCALAR.ones() + 0j, D=SCALAR.get_dofs())) ** 2)

    check(model, SCALAR.ones())


@pytest.mark.parametrize("how", ["condense", "enforce", "penalize"])
@pytest.mark.parametrize("taped_matrix", [False, True])
def test_boundary_conditions(how, taped_matrix):
    V = Basis(square(3), P1)
    where = {"I": V.complement_dofs(V.get_dofs())} if taped_matrix else {"D": V.get_dofs()}

    def system(lib, m):
        K = lib.assemble(conduction, V, k=m if taped_matrix else 1.0)
        return getattr(lib, how)(K, m**2, x=np.sin(m), **where)

    point = np.linspace(1, 2, V.N)
    check(lambda lib, m: np.sum(lib.solve(*system(lib, m)) ** 2), point)
    for ours, theirs in zip(system(fem, point), system(Plain, point), strict=True):
        assert_allclose(dense(ours), dense(theirs), atol=1e-14)
    alone = getattr(fem, how)(mass.assemble(V), D=V.get_dofs())
    assert isinstance(alone, tuple) == (how == "condense")


@pytest.mark.parametrize("how", ["condense", "enforce", "penalize"])
def test_steps_and_loads_share_one_factorisation(how):
    V = Basis(square(3), P1)
    loads, x = np.stack([V.ones(), V.doflocs[0]], axis=1), V.doflocs[1]

    def step(lib, K, load):
        return lib.solve(*getattr(lib, how)(K, load, x=x, D=V.get_dofs()))

    def model(k):
        K = fem.assemble(conduction, V, k=k)
        return np.sum(step(fem, K, step(fem, K, loads)) ** 2)

    def plain(k):
        K = conduction.assemble(V, k=k)
        return sum(np.sum(step(Plain, K, step(Plain, K, load.copy())) ** 2) for load in loads.T)

    f = check_model(model, plain, V.ones())
    assert [block.tf_name for block in f.tape.get_blocks(flat=True)].count("factorise") == 1


def test_a_condensed_matrix_follows_writes_into_the_full_one_and_not_into_its_siblings():
    with tk.push_tape():
        A = fem.assemble(conduction, SCALAR, k=tk.array(1.0))
        first = fem.condense(A, D=[0], expand=False)
        first.data[:] = 0
        A *= 2
        second = fem.condense(A, D=[0], expand=False)
        second.setdiag(0)
        third = fem.condense(A, D=[0], expand=False)
    assert_allclose(third.value.toarray(), 2 * K.toarray()[1:, 1:], atol=1e-14)


def test_overwriting_and_other_forms_of_dofs():
    V = Basis(square(2), P1)
    D = V.get_dofs().flatten()
    expected = Plain.solve(laplace.assemble(V), V.ones(), x=V.doflocs[0], D=D)
    for fixed in (list(D), np.r_[D, D], {"all": V.get_dofs()}, np.isin(np.arange(V.N), D)):
        found = fem.solve(laplace.assemble(V).tolil(), [1] * V.N, x=V.doflocs[0], D=fixed)
        assert_allclose(found, expected)

    def model(k):
        K, load = fem.assemble(conduction, V, k=k), k * V.ones()
        fem.enforce(K, load, x=V.doflocs[0], D=D, overwrite=True)
        return fem.solve(K, load)

    assert_allclose(recorded(model, 1.0)(3.0), expected)


def test_multipoint_constraints():
    V = Basis(square(3), P1)
    left, right = (V.get_dofs(lambda x, at=at: x[0] == at).flatten() for at in (0, 1))
    A, y, x, places = skfem.utils.mpc(
        (laplace.assemble(V) + mass.assemble(V)), V.ones(), left, right
    )
    check(lambda lib, m: np.sum(lib.solve(A, y * m, x, places) ** 3), np.linspace(1, 2, len(y)))


@pytest.mark.parametrize(
    ("basis", "options"),
    [
        (SCALAR, {}),
        (SCALAR, {"elements": [0, 1]}),
        (SCALAR.boundary(), {}),
        (SCALAR.with_element(skfem.ElementVector(P1)), {}),
        (SCALAR.with_element(P1 * P0), {}),
    ],
)
def test_projections(basis, options):
    def target(m, x):
        if isinstance(basis.elem, skfem.ElementComposite):
            return np.sin(m[0] * x[0]), np.exp(m[1] * x[1])
        return np.sin(m[0] * (x if isinstance(basis.elem, skfem.ElementVector) else x[0])) * m[1]

    def model(lib, m):
        return np.sum(lib.project(basis, lambda x: target(m, x), **options) ** 2)

    check(model, [1.0, 2.0])


def test_projection_between_bases():
    coarse, x = SCALAR.with_element(P1), SCALAR.doflocs[0]
    f = recorded(lambda u: fem.project(u, SCALAR, coarse, diff=0), x)
    assert_allclose(f(x**2), 2 * coarse.doflocs[0], atol=1e-13)


def test_each_assembly_is_one_block():
    with tk.push_tape() as tape:
        K = fem.assemble(conduction, SCALAR, k=tk.array(SCALAR.ones()))
        fem.solve(K, SCALAR.ones(), D=SCALAR.get_dofs())
    assert [block.tf_name for block in tape.get_blocks()] == ["assemble(conduction)", "solve"]


K = laplace.assemble(SCALAR)
BAD = {
    "degrees of freedom": lambda k: fem.assemble(conduction, SCALAR, k=k[1:]),
    "same quadrature": lambda k: fem.assemble(
        conduction, Basis(square(2), P1), k=fem.interpolate(SCALAR, k)
    ),
    "contract vectors": lambda k: fem.assemble(lambda v, w: w.k * grad(v), SCALAR, k=k),
    "Expected a basis": lambda k: fem.assemble(conduction, SCALAR.mesh, k=k),
    "as keywords": lambda k: fem.assemble(squared, SCALAR, k),
    "takes a BilinearForm": lambda k: fem.assemble(SCALAR, conduction),
    "either I": lambda k: fem.condense(K, k),
    "integers below": lambda k: fem.solve(K, k, D=[SCALAR.N]),
    "free or fixed": lambda k: fem.solve(K, k, x=k[:2], D=[0, 1]),
    "Name those with D": lambda k: fem.solve(K, k, x=k),
    "square sparse matrix": lambda k: fem.condense(K[1:], k, D=[0]),
    "two matrices have shapes": lambda k: fem.condense(K, K[1:], D=[0]),
    "cannot depend on taped": lambda k: fem.condense(K, k, D=k > 0),
    "Expected a sparse matrix": lambda k: fem.solve(K.toarray(), k),
    "has no option 'k'": lambda k: fem.solve(K, k, k=3),
    "returned None": lambda k: fem.assemble(lambda w: None, SCALAR, k=k),
    "singular": lambda k: fem.solve(K, k),
    "needs values of shapes": lambda k: fem.project(SCALAR, k),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input(words):
    with tk.push_tape(), pytest.raises((InputError, UnsupportedError, SolveError), match=words):
        BAD[words](tk.array(SCALAR.ones()))


def test_the_missing_extra_is_named():
    program = "import sys; sys.modules['skfem'] = None; import tapekit; tapekit.fem"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "tapekit[fem]" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("how", ["D", "condense", "enforce"])
def test_modes_of_a_plate_with_a_density_control(how):
    from scipy.linalg import eigh

    mesh = skfem.MeshTri.init_tensor(np.linspace(0, 1.4, 5), np.linspace(0, 1, 4))
    V = Basis(mesh, skfem.ElementTriMorley())
    Q, D = V.with_element(P0), V.get_dofs(lambda x: x[0] == 0)
    free = V.complement_dofs(D)

    def pencil(lib, rho):
        rho = lib.interpolate(Q, rho)
        bending = lib.assemble(lambda u, v, w: w.rho**3 * ddot(u.hess, v.hess), V, rho=rho)
        return bending, lib.assemble(lambda u, v, w: w.rho * u * v, V, rho=rho)

    def model(rho):
        K, M = pencil(fem, rho)
        if how == "D":
            values, modes = fem.solve(K, M, D=D, k=3, sigma=0)
        else:
            values, modes = fem.solve(*getattr(fem, how)(K, M, D=D), k=3, sigma=0)
        assert modes.shape == (V.N, 3) and not modes.value[D].any()
        return np.sum(np.sqrt(values)) + np.sum(modes[:, 0] ** 2)

    def plain(rho):
        values, modes = eigh(*(A.toarray()[np.ix_(free, free)] for A in pencil(Plain, rho)))
        return np.sum(np.sqrt(values[:3])) + np.sum(modes[:, 0] ** 2)

    check_model(model, plain, np.ones(Q.N), step=0.2, rtol=1e-8)


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_plain_eigenvalues_are_those_of_scikit_fem():
    system = skfem.condense(K, mass.assemble(SCALAR), D=SCALAR.get_dofs())
    assert_allclose(np.sort(fem.solve(*system)[0]), np.sort(skfem.solve(*system)[0].real))


def test_the_helpers_are_changed_only_while_a_tape_needs_them():
    program = """if True:
        import gc, numpy as np, skfem, skfem.helpers as helpers, tapekit as tk
        from tapekit import fem

        def record():
            V = skfem.Basis(skfem.MeshTri(), skfem.ElementTriP1())
            with tk.push_tape():
                assert isinstance(helpers.curl(fem.interpolate(V, tk.array(V.ones()))), tk.Array)

        assert helpers.np is np
        record()
        gc.collect()
        assert helpers.np is np
    """
    subprocess.run([sys.executable, "-c", program], check=True)
