"""Models written with dolfinx-adjoint. Each takes a communicator and a way to group blocks."""

import dolfinx
import dolfinx_adjoint as da
import numpy as np
import pyadjoint
import ufl
from comparisons import Model
from ufl import TestFunction, TrialFunction, div, dx, exp, grad, inner

DIRECT = {"ksp_type": "preonly", "pc_type": "lu", "pc_factor_mat_solver_type": "mumps"}
OPTIONS = {"adjoint_petsc_options": DIRECT, "tlm_petsc_options": DIRECT}
NEWTON = {**DIRECT, "snes_atol": 1e-13, "snes_rtol": 1e-13, "snes_linesearch_type": "none"}


def space(comm, n=6):
    return dolfinx.fem.functionspace(dolfinx.mesh.create_unit_square(comm, n, n), ("Lagrange", 1))


def field(V, formula=lambda x: 0 * x[0], name=None):
    function = da.Function(V, name=name)
    function.interpolate(formula)
    function.x.scatter_forward()
    return function


def fields(V, name="m"):
    """A control, a point and a direction."""
    formulas = lambda x: 1 + x[0], lambda x: 1.5 - x[0] * x[1], lambda x: np.cos(x[0] + 2 * x[1])
    return [[field(V, formula, name)] for formula in formulas]


def boundary_dofs(V):
    return dolfinx.fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0], 0))


def fixed(V, value=None):
    value = dolfinx.fem.Function(V) if value is None else value
    return dolfinx.fem.dirichletbc(value, boundary_dofs(V))


def diffusion(V, conductivity, source, bc=None):
    u, w, v = da.Function(V, name="u"), TrialFunction(V), TestFunction(V)
    a, L = conductivity * inner(grad(w), grad(v)) * dx(degree=4), source * v * dx
    problem = da.LinearProblem(a, L, u=u, bcs=[bc or fixed(V)], petsc_options=DIRECT, **OPTIONS)
    problem.solve()
    return u, problem


def misfit(u):
    return da.assemble_scalar((u - 0.1) ** 4 * dx)


def linear(comm, group, n=6):
    V = space(comm, n)
    (m,), *rest = fields(V, "log_k")
    with group("poisson"):
        u, problem = diffusion(V, exp(m), 1)
    return Model(misfit(u) + 1e-3 * misfit(m), [m], *rest, [problem])


def nonlinear(comm, group, n=6):
    V = space(comm, n)
    (m,), *rest = fields(V)
    u, v = da.Function(V), TestFunction(V)
    F = ((1 + u * u) * inner(grad(u), grad(v)) - m * m * v) * dx
    with group("newton"):
        problem = da.NonlinearProblem(F, u=u, bcs=[fixed(V)], petsc_options=NEWTON, **OPTIONS)
        problem.solve()
    return Model(misfit(u), [m], *rest, [problem])


def heat(comm, group, n=6, count=4):
    V = space(comm, n)
    (m,), *rest = fields(V)
    u, old, w, v = da.Function(V), da.Function(V), TrialFunction(V), TestFunction(V)
    a, L = (w * v + 0.1 * m * inner(grad(w), grad(v))) * dx, (old + 0.1 * m) * v * dx
    problem = da.LinearProblem(a, L, u=u, bcs=[fixed(V)], petsc_options=DIRECT, **OPTIONS)
    total = 0.0
    for _ in pyadjoint.get_working_tape().timestepper(iter(range(count))):
        with group("step"):
            with group("solve"):
                problem.solve()
            da.assign(u, old)
        total = total + misfit(old)
    return Model(total, [m], *rest, [problem])


def boundary(comm, group):
    V = space(comm)
    (g,), *rest = fields(V)
    with group("poisson"):
        u, problem = diffusion(V, 1, 1, da.dirichletbc(g, boundary_dofs(V)))
    return Model(misfit(u), [g], *rest, [problem])


def stokes(comm, group):
    """The misfit ignores the pressure, whose tangent the solve needs for its curvature."""
    Q = space(comm, 4)
    V = dolfinx.fem.functionspace(Q.mesh, ("Lagrange", 2, (2,)))
    (m,), *rest = fields(Q, "log_viscosity")
    W, x = ufl.MixedFunctionSpace(V, Q), ufl.SpatialCoordinate(Q.mesh)
    (w, p), (v, q) = ufl.TrialFunctions(W), ufl.TestFunctions(W)
    a = (exp(m) * inner(grad(w), grad(v)) - p * div(v) - q * div(w)) * dx(degree=4)
    L = (20 * x[0] * v[1] + 0.1 * q) * dx
    velocity, pressure = da.Function(V), da.Function(Q)
    with group("stokes"):
        problem = da.LinearProblem(
            ufl.extract_blocks(a),
            ufl.extract_blocks(L),
            u=[velocity, pressure],
            bcs=[fixed(V)],
            petsc_options=DIRECT,
            **OPTIONS,
        )
        problem.solve()
    return Model(da.assemble_scalar(inner(velocity, velocity) * dx), [m], *rest, [problem])


def assigned(comm, group):
    V = space(comm)
    (m,), *rest = fields(V)
    copy, mix = da.Function(V), da.Function(V)
    with group("assign"):
        da.assign(m, copy)
        da.assign(3 * copy, mix)
    return Model(misfit(mix) * misfit(m), [m], *rest)


def interpolated(comm, group):
    V = space(comm)
    (m,), *rest = fields(V)
    with group("interpolate"):
        fine = da.interpolate(m, dolfinx.fem.functionspace(V.mesh, ("Lagrange", 2)))
        bent = da.interpolate(exp(fine), V)
    return Model(misfit(bent), [m], *rest)


def scalars(comm, group):
    V = space(comm)
    k, weight = da.Constant(V.mesh, 1.0), pyadjoint.AdjFloat(2.0)
    with group("poisson"):
        u, problem = diffusion(V, k, 1)
    point = [da.Constant(V.mesh, 1.3), pyadjoint.AdjFloat(1.5)]
    direction = [da.Constant(V.mesh, 0.5), pyadjoint.AdjFloat(-1.0)]
    return Model(misfit(u) * weight**2, [k, weight], point, direction, [problem])


def two_solves(comm, group, n=6):
    """The output needs only the first."""
    V = space(comm, n)
    (m,), *rest = fields(V)
    (u, first), (other, second) = diffusion(V, exp(m), 1), diffusion(V, 1, m)
    misfit(other)
    return Model(misfit(u), [m], *rest, [first, second])


MODELS = [linear, nonlinear, heat, boundary, stokes, assigned, interpolated, scalars]
