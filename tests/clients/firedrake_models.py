"""Models written with Firedrake. Each takes a communicator and a way to group blocks."""

import firedrake as fd
import firedrake.adjoint
import pyadjoint
from comparisons import Model
from firedrake import TestFunction, TrialFunction, dx, exp, grad, inner

DIRECT = {"ksp_type": "preonly", "pc_type": "lu", "pc_factor_mat_solver_type": "mumps"}
NEWTON = {**DIRECT, "snes_atol": 1e-13, "snes_rtol": 1e-13}


def space(comm, n=6):
    return fd.FunctionSpace(fd.UnitSquareMesh(n, n, comm=comm), "CG", 1)


@pyadjoint.no_annotations
def fields(V, name="m"):
    """A control, a point and a direction."""
    x, y = fd.SpatialCoordinate(V.mesh())
    formulas = 1 + x, 1.5 - x * y, fd.cos(x + 2 * y)
    return [[fd.Function(V, name=name).interpolate(formula)] for formula in formulas]


def diffusion(V, conductivity, source, boundary=0):
    u, w, v = fd.Function(V, name="u"), TrialFunction(V), TestFunction(V)
    a, L = conductivity * inner(grad(w), grad(v)) * dx(degree=4), source * v * dx
    fd.solve(a == L, u, fd.DirichletBC(V, boundary, 1), solver_parameters=DIRECT)
    return u


def misfit(u):
    return fd.assemble((u - 0.1) ** 4 * dx)


def steps(count):
    return pyadjoint.get_working_tape().timestepper(iter(range(count)))


def linear(comm, group, n=6):
    V = space(comm, n)
    (m,), *rest = fields(V, "log_k")
    with group("poisson"):
        u = diffusion(V, exp(m), 1)
    return Model(misfit(u) + 1e-3 * misfit(m), [m], *rest)


def nonlinear(comm, group, n=6):
    V = space(comm, n)
    (m,), *rest = fields(V)
    u, v = fd.Function(V), TestFunction(V)
    F = ((1 + u * u) * inner(grad(u), grad(v)) - m * m * v) * dx
    with group("newton"):
        fd.solve(F == 0, u, fd.DirichletBC(V, 0, 1), solver_parameters=NEWTON)
    return Model(misfit(u), [m], *rest)


def heat(comm, group, n=6, count=6):
    V = space(comm, n)
    (m,), *rest = fields(V)
    u, old, w, v = fd.Function(V), fd.Function(V), TrialFunction(V), TestFunction(V)
    a, L = (w * v + 0.1 * m * inner(grad(w), grad(v))) * dx, (old + 0.1 * m) * v * dx
    problem = fd.LinearVariationalProblem(a, L, u, fd.DirichletBC(V, 0, 1), constant_jacobian=True)
    solver, total = fd.LinearVariationalSolver(problem, solver_parameters=DIRECT), 0.0
    for _ in steps(count):
        with group("step"):
            with group("solve"):
                solver.solve()
            old.assign(u)
        total = total + misfit(old)
    return Model(total, [m], *rest)


def driven(comm, group, count=6):
    """Nonlinear steps, with a boundary value that follows the control and the state."""
    V = space(comm)
    (m,), *rest = fields(V)
    u, old, g, v = fd.Function(V), fd.Function(V), fd.Function(V), TestFunction(V)
    F = ((u - old) * v + 0.1 * (1 + u * u) * inner(grad(u), grad(v))) * dx
    bc = fd.DirichletBC(V, g, 1)
    for step in steps(count):
        with group("step"):
            g.assign(0.1 * (step + 1) * m + 0.5 * old)
            fd.solve(F == 0, u, bc, solver_parameters=NEWTON)
            old.assign(u)
    return Model(misfit(u), [m], *rest)


def boundary(comm, group):
    V = space(comm)
    (g,), *rest = fields(V)
    with group("poisson"):
        u = diffusion(V, 1, 1, g)
    return Model(misfit(u), [g], *rest)


def assigned(comm, group):
    V = space(comm)
    (m,), *rest = fields(V)
    with group("assign"):
        copy = fd.Function(V).assign(m)
        mix = fd.Function(V).assign(2 * copy + 3 * m)
        mix += copy
    return Model(misfit(mix) * misfit(m), [m], *rest)


def interpolated(comm, group):
    V = space(comm)
    (m,), *rest = fields(V)
    with group("interpolate"):
        fine = fd.Function(fd.FunctionSpace(V.mesh(), "CG", 2)).interpolate(m * m)
        projected = fd.project(exp(fine), V, solver_parameters=DIRECT)
    return Model(misfit(projected), [m], *rest)


def scalars(comm, group):
    V = space(comm)
    R = fd.FunctionSpace(V.mesh(), "R", 0)
    k, weight = fd.Function(R, val=1.0), pyadjoint.AdjFloat(2.0)
    with group("poisson"):
        u = diffusion(V, k, 1)
    point = [fd.Function(R, val=1.3), pyadjoint.AdjFloat(1.5)]
    direction = [fd.Function(R, val=0.5), pyadjoint.AdjFloat(-1.0)]
    return Model(misfit(u) * weight**2, [k, weight], point, direction)


def spread_scalars(comm, group):
    V = space(comm)
    R = fd.FunctionSpace(V.mesh(), "R", 0)
    controls, *rest = ([fd.Function(R, val=x) for x in pair] for pair in ((1, 1), (2, 3), (1, -2)))
    with group("poisson"):
        level = fd.Function(R).assign(controls[1])
        u = diffusion(V, 1, fd.Function(V).assign(controls[0]), level)
    return Model(misfit(u), controls, *rest)


def overwritten_part(comm, group):
    V = space(comm)
    (m,), (constant,), direction = fields(V)
    pair = fd.Function(V * V)
    with group("parts"):
        pair.sub(0).assign(m)
        pair.sub(1).assign(m)
        pair.sub(1).assign(constant)
    return Model(fd.assemble(inner(pair, pair) ** 2 * dx), [m], [constant], direction)


def mixed(comm, group):
    V = space(comm)
    (m,), *rest = fields(V)
    pair = fd.Function(V * V)
    with group("parts"):
        pair.sub(0).assign(m)
        pair.sub(1).assign(diffusion(V, 1, pair.subfunctions[0]))
    return Model(fd.assemble(inner(pair, pair) ** 2 * dx), [m], *rest)


def cofunction(comm, group):
    V = space(comm)
    (m,), *rest = fields(V)
    u, w, v = fd.Function(V), TrialFunction(V), TestFunction(V)
    with group("load"):
        load = fd.assemble(m * m * v * dx, tensor=fd.Cofunction(V.dual()))
    fd.solve((w * v + inner(grad(w), grad(v))) * dx == load, u, solver_parameters=DIRECT)
    return Model(misfit(u), [m], *rest)


def shape(comm, group):
    V = space(comm)
    mesh = V.mesh()
    W, (x, y) = mesh.coordinates.function_space(), fd.SpatialCoordinate(mesh)
    with pyadjoint.stop_annotating():
        move, point, direction = (
            fd.Function(W).interpolate(size * fd.as_vector([x * y, fd.sin(x)]))
            for size in (0.01, 0.1, 0.3)
        )
    with group("move"):
        mesh.coordinates.assign(mesh.coordinates + move)
    return Model(misfit(diffusion(V, 1, 1)), [move], [point], [direction])


def two_solves(comm, group, n=6):
    """The output needs only the first."""
    V = space(comm, n)
    (m,), *rest = fields(V)
    u, other = diffusion(V, exp(m), 1), diffusion(V, 1, m)
    misfit(other)
    return Model(misfit(u), [m], *rest)


MODELS = [linear, nonlinear, heat, driven, boundary, assigned, interpolated, scalars]
MODELS += [mixed, shape]
