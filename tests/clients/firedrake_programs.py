"""Programs from a function to a number: some that Firedrake gets wrong, and sound ones."""

import firedrake as fd
import numpy as np
from firedrake import DirichletBC, Function, TestFunction, TrialFunction, dx, exp, grad, inner
from firedrake_models import DIRECT, NEWTON, steps
from pyadjoint import stop_annotating
from pyop2 import op2

import tapekit as tk


def cost(u):
    return fd.assemble((u + 0.5) ** 3 * dx)


def like(m):
    return Function(m.function_space())


def wall(m, value=0):
    return DirichletBC(m.function_space(), value, "on_boundary")


def real(m):
    return Function(fd.FunctionSpace(m.function_space().mesh(), "R", 0))


def operator(m, k):
    V = m.function_space()
    return k * inner(grad(TrialFunction(V)), grad(TestFunction(V))) * dx(degree=4)


def load(m, f=10):
    return f * TestFunction(m.function_space()) * dx(degree=4)


def solved(m, a, L, bcs=None, u=None, options=DIRECT, **more):
    u = like(m) if u is None else u
    fd.solve(a == L, u, bcs or wall(m), solver_parameters=options, **more)
    return u


def heat_step(m, old, k=1, f=0):
    V = m.function_space()
    return load(m, TrialFunction(V)) + operator(m, 0.1 * k), load(m, old + f)


# Wrong on pyadjoint's tape, and refused


def assembled_load(m):
    return cost(solved(m, operator(m, exp(m)), fd.assemble(load(m))))


def boundary_expression(m):
    return cost(solved(m, operator(m, 1), load(m), wall(m, m * m + m)))


def boundary_value_set_later(m):
    condition = wall(m, like(m))
    condition.set_value(m)
    return cost(solved(m, operator(m, 1), load(m), condition))


def picard_in_place(m):
    u = like(m).assign(m)
    return cost(solved(m, operator(m, 1 + u), load(m), u=u))


def subset(m):
    return cost(like(m).assign(m, subset=DirichletBC(m.function_space(), 0, 1).node_set))


def zeroed_subset(m):
    return cost(like(m).assign(2 * m).zero(subset=wall(m).node_set))


def applied_condition(m):
    u = like(m).assign(2 * m)
    wall(m).apply(u)
    return cost(u)


def applied_condition_in_an_array(m):
    u = like(m).assign(2 * m)
    wall(m).apply(u)
    return np.sum(tk.array(u) ** 2)


def applied_control(m):
    u = like(m)
    wall(m, m).apply(u)
    return cost(u)


def divided_by_a_number(m):
    u = like(m).assign(m)
    u /= fd.assemble((m + 1) * dx)
    return cost(u)


def number_in_a_form(m):
    return fd.assemble((m + 1 - fd.assemble(m * dx)) ** 3 * dx)


def number_in_a_constant(m):
    return fd.assemble(fd.Constant(fd.assemble(m * dx)) * (m + 1) * dx)


def number_as_val(m):
    k = Function(real(m).function_space(), val=fd.assemble(m * dx))
    return fd.assemble(k * (m + 1) * dx)


def vector_component(m):
    w = Function(m.function_space().mesh().coordinates.function_space())
    w.sub(0).assign(m)
    return cost(w[0])


def shared_data(m):
    u = like(m).assign(2 * m)
    return cost(Function(m.function_space(), val=u.dat))


def riesz_copy(m):
    return cost(fd.assemble(load(m, m)).riesz_representation("l2"))


def written_array(m):
    u = solved(m, operator(m, exp(m)), load(m))
    u.dat.data[:] *= 2
    return cost(u)


def data_reloaded_in_a_loop(m):
    data, total = like(m), 0.0
    for step in steps(4):
        data.dat.data[:] = step
        total = total + fd.assemble((m - data) ** 2 * dx)
    return total


def written_after_a_loop(m):
    u, old = like(m), like(m)
    for _ in steps(5):
        old.assign(u)
        solved(m, *heat_step(m, old, f=m + 1), u=u)
    u.dat.data[:] *= 2
    return cost(u)


def interpolated_subset(m):
    u = like(m).assign(3)
    cells = m.function_space().mesh().cell_set
    return cost(u.interpolate(m, subset=op2.Subset(cells, [*range(cells.size // 2)])))


REFUSED = {
    assembled_load: "wrong derivative by 'm'.*load as a form",
    boundary_expression: "Interpolate the value into a function",
    boundary_value_set_later: "make a new DirichletBC",
    picard_in_place: "Solve into another function",
    subset: "assignment to a subset .*firedrake_programs.py",
    zeroed_subset: "assignment to a subset",
    applied_condition: "bc.apply changed .*firedrake_programs.py",
    applied_condition_in_an_array: "bc.apply changed",
    applied_control: "bc.apply changed",
    divided_by_a_number: "taped number",
    number_in_a_form: "taped number",
    number_in_a_constant: "taped number",
    number_as_val: "taped number",
    vector_component: "recorded under another function",
    shared_data: "recorded under another function",
    riesz_copy: "Riesz representation",
    written_array: "not what the program ran",
    data_reloaded_in_a_loop: "not what the program ran",
    written_after_a_loop: "not what the program ran",
    interpolated_subset: "not what the program ran",
}


# The remedies


def boundary_function(m):
    return cost(solved(m, operator(m, 1), load(m), wall(m, like(m).interpolate(m * m + m))))


def picard(m):
    u = like(m).assign(m)
    for _ in range(3):
        u.assign(solved(m, operator(m, 1 + u), load(m)))
    return cost(u)


def masked(m):
    with stop_annotating():
        wall(m, 1).apply(mask := like(m))
    u = like(m).assign(2 * m)
    return cost(u.interpolate(mask * m * m + (1 - mask) * u))


def number_on_the_real_space(m):
    return cost(like(m).interpolate(m / real(m).assign(fd.assemble((m + 1) * dx))))


def whole_vector(m):
    w = Function(m.function_space().mesh().coordinates.function_space())
    return cost(w.interpolate(fd.as_vector([m, w[1]]))[0])


def copied_entries(m):
    return cost(tk.from_array(tk.array(fd.assemble(load(m, m))), m))


def riesz_solve(m):
    return cost(fd.assemble(load(m, m * m)).riesz_representation("L2"))


def number_on_the_boundary(m):
    return cost(solved(m, operator(m, 1), load(m), wall(m, real(m).assign(cost(m)))))


# Wrong on pyadjoint's tape, and mended


def time_in_a_constant(m):
    u, old, t = like(m), like(m), fd.Constant(0.0)
    a, L = heat_step(m, old, 1 + t, m * t)
    condition = wall(m, fd.sin(t))
    for step in steps(3):
        t.assign(step + 1.0)
        old.assign(solved(m, a, L, condition, u))
    return cost(u)


def solver_with_a_moving_boundary(m):
    u, old, g = like(m), like(m), like(m)
    problem = fd.LinearVariationalProblem(*heat_step(m, old), u, wall(m, g))
    solver = fd.LinearVariationalSolver(problem, solver_parameters=DIRECT)
    for step in steps(3):
        g.assign((step + 1) * m)
        solver.solve()
        old.assign(u)
    return cost(u)


def sums_in_place(m):
    u = like(m)
    u += m
    u *= 2
    w = solved(m, operator(m, exp(u)), load(m))
    w -= m
    return cost(w)


def part_overwritten(m):
    pair, (w, z) = Function(W := m.function_space() * m.function_space()), fd.TrialFunctions(W)
    v, q = fd.TestFunctions(W)
    a, L = (exp(m) * w * v + z * v + exp(m) * z * q) * dx(degree=4), (3 * v + q) * dx
    fd.solve(a == L, pair, solver_parameters=DIRECT)
    pair.sub(1).assign(5)
    return fd.assemble(inner(pair, pair) * dx)


# Sound, though they look like the faults


def heat_in_place(m):
    u = like(m)
    for _ in steps(3):
        solved(m, *heat_step(m, u, exp(m), 1 + m), u=u)
    return cost(u)


def condition_on_the_first_guess(m):
    u, v = like(m).assign(m), TestFunction(m.function_space())
    wall(m).apply(u)
    F = (1 + u * u) * inner(grad(u), grad(v)) * dx - load(m, 1 + m)
    fd.solve(F == 0, u, wall(m), solver_parameters=NEWTON)
    wall(m).apply(u)
    return cost(u)


def numbers_in_a_log(m):
    u = solved(m, operator(m, exp(m)), load(m))
    fd.assemble((u - fd.assemble(u * dx)) ** 2 * dx)
    return fd.assemble(fd.assemble(like(m).assign(2) * dx) * u * dx)


def kinks(m):
    x, _ = fd.SpatialCoordinate(m.function_space().mesh())
    k = fd.max_value(m + x, 0.47) + abs(m - 2 * x - 0.013) + fd.conditional(m > 5, 1, 0)
    return cost(solved(m, operator(m, k), load(m)))


def floating(m):
    constants = fd.VectorSpaceBasis(constant=True, comm=m.comm)
    x, _ = fd.SpatialCoordinate(m.function_space().mesh())
    u, spaces = like(m), {"nullspace": constants, "transpose_nullspace": constants}
    options = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-12}
    fd.solve(operator(m, exp(m)) == load(m, x - 0.5), u, solver_parameters=options, **spaces)
    return cost(u)


def load_with_conditions(m):
    return cost(solved(m, operator(m, 1), fd.assemble(load(m, 1 + m), bcs=wall(m))))


def overlapping_conditions(m):
    V = m.function_space()
    conditions = [DirichletBC(V, m, 1), DirichletBC(V, 0, (3, 4))]
    return cost(solved(m, operator(m, 1), load(m), conditions))


def projected_in_place(m):
    u = like(m).assign(1 + m)
    return cost(fd.project(u + u * u, u, solver_parameters=DIRECT))


def tiny_and_huge_units(m):
    k = like(m).interpolate(1e11 * exp(m))
    return cost(1e11 * solved(m, operator(m, k), load(m)))


SOUND = [boundary_function, picard, masked, number_on_the_real_space, whole_vector]
SOUND += [number_on_the_boundary, copied_entries, riesz_solve]
SOUND += [time_in_a_constant, solver_with_a_moving_boundary, sums_in_place, part_overwritten]
SOUND += [heat_in_place, condition_on_the_first_guess, numbers_in_a_log, kinks, floating]
SOUND += [load_with_conditions, overlapping_conditions, projected_in_place, tiny_and_huge_units]


def loosely(m, options):
    u, old, v = like(m), like(m), TestFunction(m.function_space())
    F = (u - old) * v * dx + (1 + u * u) * exp(m) * inner(grad(u), grad(v)) * dx - load(m, 1 + m)
    for _ in steps(3):
        fd.solve(F == 0, u, wall(m), solver_parameters=options)
        old.assign(u)
    return cost(solved(m, operator(m, exp(m)), load(m, u), options=options))
