"""Small scikit-fem programs, each a function of one parameter. They are run plain and hooked."""

import numpy as np
import skfem
from scipy.sparse.linalg import gmres, splu, spsolve
from skfem import *  # noqa: F403
from skfem import (
    Basis,
    BilinearForm,
    ElementTriP1,
    ElementTriP2,
    ElementVector,
    Functional,
    LinearForm,
    MeshTri,
    asm,
    condense,
    solve,
)
from skfem.helpers import *  # noqa: F403
from skfem.helpers import ddot, dot, grad, identity, jump
from skfem.models import laplace, linear_elasticity, mass, unit_load

SQUARE = MeshTri().refined(2).with_defaults()
V = Basis(SQUARE, ElementTriP1())
PLACES = np.array([[0.3, 0.66], [0.21, 0.4]])


@BilinearForm
def conduction(u, v, w):
    return (1 + w.k * w.x[0]) * dot(grad(u), grad(v))


def poisson(basis):
    return solve(*condense(asm(laplace, basis), asm(unit_load, basis), D=basis.get_dofs()))


def boundary_values(p):
    x, load = V.zeros(), unit_load.assemble(V)
    system = condense(laplace.assemble(V), x=x, D=V.get_dofs())
    x[V.get_dofs("left")] = p * p
    load[7] += p
    enforced = skfem.enforce(conduction.assemble(V, k=p), load, x, D=V.get_dofs())
    return (
        solve(*system) + solve(*enforced) + solve(*skfem.penalize(*enforced, D=V.get_dofs("top")))
    )


def edits(p):
    A, mesh, u = asm(laplace, V), SQUARE.copy(), np.sin(V.doflocs[0])
    A[3, 3] += p
    u += p * u
    points = mesh.p.copy()
    points[0] *= p
    part = MeshTri(points, mesh.t).restrict(np.arange(6))
    return np.append(solve(A, u), asm(unit_load, Basis(part, V.elem)))


def trilinear(p):
    form = skfem.TrilinearForm(lambda u, v, z, w: p * w.k * w.f * u * v * z)
    basis = Basis(MeshTri(), ElementTriP1())
    return asm(form, basis, k=p, f=p * basis.ones()).toarray().ravel()


def newton(p):
    residual = LinearForm(lambda v, w: (1 + w.u**2) * dot(grad(w.u), grad(v)) - 9 * p * v)
    u = V.zeros()

    @BilinearForm
    def tangent(du, v, w):
        return dot((1 + w.u**2) * grad(du) + 2 * w.u * du * grad(w.u), grad(v))

    for _ in range(6):
        field = V.interpolate(u)
        u -= solve(*condense(tangent.assemble(V, u=u), asm(residual, V, u=field), D=V.get_dofs()))
    return u


def heat(p):
    M, u = asm(mass, V), V.project(lambda x: np.sin(p * x[0]) + x[1])
    step = splu((M + 0.01 * asm(conduction, V, k=p)).tocsc()).solve
    for _ in range(4):
        u = step(M @ u)
    return V.interpolator(u)(PLACES)


def elasticity(p):
    basis = V.with_element(ElementVector(ElementTriP1()))
    weight = asm(lambda v, w: -0.01 * v[1], basis)
    u = solve(*condense(asm(linear_elasticity(p, 1.0), basis), weight, D=basis.get_dofs("left")))

    def stretch(w):
        F = identity(w.u)
        F += grad(w.u)
        return ddot(F, F)

    deformed = SQUARE.translated(u[basis.nodal_dofs])
    return np.append(Functional(stretch).elemental(basis, u=u), deformed.p)


def solvers(p):
    A, b, x, free = condense(asm(conduction, V, k=p), p * V.ones(), D=V.get_dofs())
    chosen = [
        skfem.solver_direct_scipy(permc_spec="NATURAL"),
        skfem.solver_iter_pcg(rtol=1e-12),
        skfem.solver_iter_pcg(M=skfem.build_pc_ilu(A), rtol=1e-12),
        skfem.solver_iter_krylov(gmres, M=skfem.build_pc_diag(A), rtol=1e-12),
        skfem.solver_iter_cg(tol=1e-12),
        lambda A, b: spsolve(A, b),
    ]
    *reordered, order = skfem.utils.rcm(A, b)
    found = [solve(A, b, x, free, solver=solver) for solver in chosen]
    return np.concatenate([*found, solve(*reordered, use_umfpack=False)[np.argsort(order)]])


def modes(p):
    system = condense(asm(conduction, V, k=p), asm(mass, V), D=V.get_dofs("left"))
    values, vectors = solve(*system, solver=skfem.solver_eigen_scipy_sym(k=2, sigma=0))
    return np.concatenate([values, abs(vectors[:, 0]), np.sort(solve(*system, k=3)[0].real)])


def blocks(p):
    A, M = conduction.elemental(V, k=p), asm(mass, V)
    K = skfem.bmat([[A, M], [M, -p * M]], "csr")
    first, second = np.split(solve(K, np.ones(2 * V.N)), K.blocks)
    ends = V.get_dofs("left").all(), V.get_dofs("right").all()
    return first * second + solve(*skfem.mpc(A.tocsr() + M, V.ones(), *ends, g=p * np.ones(5)))


def local_matrices(p):
    basis = V.with_element(skfem.ElementDG(ElementTriP1()))
    weighted = BilinearForm(lambda u, v, w: (2 + p * w.x[0]) * u * v + u.grad[0] * v / 99)
    load = LinearForm(lambda v, w: p * p * v).elemental(basis)
    inverse = weighted.elemental(basis).inverse()
    return inverse.tocsr() @ load.toarray() + inverse.dot(basis.ones())


def jumps(p):
    basis = V.with_element(skfem.ElementDG(ElementTriP1()))
    sides = [skfem.InteriorFacetBasis(SQUARE, basis.elem, side=side) for side in (0, 1)]
    penalty = BilinearForm(lambda u, v, w: p * np.prod(jump(w, u, v), 0))
    joined = BilinearForm(lambda u, u2, v, v2, w: p * (u - u2) * (v - v2))
    parts = asm(penalty, sides, sides, to=list)
    A = asm(penalty, sides, sides) + joined.assemble(sides[0] @ sides[1]) + parts[0].tocsr()
    return A @ np.sin(np.arange(basis.N)) + penalty.assemble(sides[0]).diagonal()


def complex_form(p):
    A = BilinearForm(lambda u, v, w: p * u * v, dtype=complex).assemble(V)
    A = A + 1j * asm(laplace, V)
    return abs(solve(A, V.project(lambda x: x[0] + 1j, dtype=complex)))


def moving_source(p):
    basis = Basis(SQUARE, ElementTriP2())
    load = basis.point_source(np.array([0.3 + p / 50, 0.21]))
    u = solve(*condense(asm(laplace, basis), load, D=basis.get_dofs()))
    return basis.refinterp(u, 1)[1]


def rectangle(p):
    mesh = skfem.MeshLine(np.linspace(0, 1 + p / 20, 3)) * skfem.MeshLine()
    mesh = mesh.with_defaults().refined().with_boundaries({"end": lambda x: x[0] > 0.99})
    basis = Basis(mesh, skfem.ElementQuad2())
    x = basis.zeros()
    x[:] = basis.doflocs[0] ** 2
    u = solve(*condense(asm(laplace, basis), x=x, D=basis.get_dofs(lambda x: x[1] == 0)))
    flux = Functional(lambda w: dot(w.n, grad(w.u))).assemble(basis.boundary("end"), u=u)
    fine, values = basis.refinterp(u)
    return np.concatenate([basis.probes(PLACES) @ u, [flux], values * fine.p[0]])


def bent_mesh(p):
    mesh = SQUARE.morphed(lambda x: x[0] + p / 30 * x[1] ** 2).scaled(1.1)
    basis = Basis(mesh, ElementTriP1())
    old, u = V.interpolate(poisson(V)), poisson(basis)
    energy = Functional(lambda w: dot(grad(w.old), grad(w.u))).assemble(basis, old=old, u=u)
    vectors = basis.with_element(ElementVector(ElementTriP1()))
    slopes = vectors.project(grad(basis.interpolate(u)))
    return np.append(
        vectors.probes(PLACES) @ slopes, [100 * energy, vectors.split(slopes)[1][0][3]]
    )


def solid(p):
    mesh = skfem.MeshHex.init_tensor(np.linspace(0, 1 + p, 3), *[np.linspace(0, 1, 3)] * 2)
    return poisson(Basis(mesh, skfem.ElementHex1(), intorder=2))


def adaptive(p):
    errors = Functional(lambda w: (w.x[0] + p / 99) ** 9).elemental(V)
    return p * p * poisson(Basis(SQUARE.refined(skfem.adaptive_theta(errors)), ElementTriP1()))


PROGRAMS = """boundary_values edits trilinear newton heat elasticity solvers modes blocks
    local_matrices jumps complex_form moving_source rectangle bent_mesh solid adaptive"""
