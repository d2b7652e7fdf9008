import firedrake as fd
import firedrake_models
import numpy as np
import pytest
from comparisons import WORLD, Model, assert_same, entries, functional, numbers, record, recording
from firedrake import dx, grad, inner
from firedrake_models import DIRECT, fields, misfit, space
from shared_crossing import SharedCrossing
from shared_reuse import SharedReuse, assert_equals_differences, factorisations

import tapekit as tk
from tapekit.clients.vectors import as_scipy


@pytest.fixture
def models():
    return firedrake_models


def columns(form, V):
    """A bilinear form's matrix, from its action on each basis function."""
    units = (tk.from_array(unit, fd.Function(V)) for unit in np.eye(V.dim()))
    return np.array([tk.array(fd.assemble(fd.action(form, unit))).value for unit in units]).T


class TestCrossing(SharedCrossing):
    def solved(self, models, V, conductivity, source):
        return models.diffusion(V, conductivity, source)

    def real(self, V):
        return fd.Function(fd.FunctionSpace(V.mesh(), "R", 0))

    def masses(self, V):
        form = fd.TrialFunction(V) * fd.TestFunction(V) * dx
        matrix = fd.assemble(form)
        return columns(form, V), [matrix, matrix.petscmat]

    @pytest.mark.parametrize("mat_type", ["aij", "nest"])
    def test_a_mixed_matrix_is_numbered_as_the_entries_are(self, mat_type):
        Q = space(WORLD, 2)
        W = fd.VectorFunctionSpace(Q.mesh(), "CG", 1) * Q
        (u, p), (v, q) = fd.TrialFunctions(W), fd.TestFunctions(W)
        form = (inner(u, v) + p * fd.div(v) + 2 * p * q) * dx
        assert_same([as_scipy(fd.assemble(form, mat_type=mat_type)).toarray()], [columns(form, W)])

    def test_mixed_functions_and_cofunctions_cross(self):
        Q = space(WORLD, 2)
        W = fd.VectorFunctionSpace(Q.mesh(), "CG", 1) * Q
        mass, x = columns(inner(fd.TrialFunction(W), fd.TestFunction(W)) * dx, W), np.arange(27.0)
        with recording(tk.Tape()) as tape:
            p = tk.array(np.zeros(27))
            w = tk.from_array(p, fd.Function(W))
            J = np.sum(tk.array(fd.assemble(inner(w, fd.TestFunction(W)) * dx)) ** 2) / 2
        f = tk.ReducedFunctional(J, tk.Control(p), tape=tape)
        f(x)
        assert_same([f.derivative(), f.hessian(x)], [mass @ mass @ x] * 2)

    @pytest.mark.parametrize("family, degree", [("CG", 1), ("R", 0)])
    def test_a_taped_scalar_can_be_assigned(self, family, degree):
        u = fd.Function(fd.FunctionSpace(space(WORLD).mesh(), family, degree))
        with recording(tk.Tape()) as tape:
            k = tk.array(0.0)
            J = fd.assemble(u.assign(2 * k) ** 3 * dx)
        f = tk.ReducedFunctional(J, tk.Control(k), tape=tape)
        assert_same([f(2.0), f.derivative(), f.tlm(1.0), f.hessian(1.0)], [64, 96, 96, 96])

    def test_a_function_that_was_assigned_a_real_one_crosses(self):
        V = space(WORLD)
        with recording(tk.Tape()) as tape:
            k = tk.array(0.0)
            J = np.sum(tk.array(fd.Function(V).assign(tk.from_array(k, self.real(V)))) ** 2) / 49
        f = tk.ReducedFunctional(J, tk.Control(k), tape=tape)
        assert_same([f(3.0), f.derivative(), f.tlm(1.0), f.hessian(1.0)], [9, 6, 6, 2])

    def test_a_component_is_refused_and_the_remedy_works(self):
        w = fd.Function(fd.VectorFunctionSpace(space(WORLD).mesh(), "CG", 1))
        w.assign(fd.Constant((1, 2)))
        with pytest.raises(tk.TapeError, match="reshape"):
            tk.array(w.sub(1))
        assert np.array_equal(tk.array(w).reshape(-1, 2)[:, 1].value, np.full(49, 2))

    def test_a_constant_is_refused_as_the_type(self):
        with pytest.raises(tk.TapeError, match='"R", 0'):
            tk.from_array(tk.array(2.0), fd.Constant(0))


class TestReuse(SharedReuse):
    for_heat_steps = 2  # A solver with a constant Jacobian keeps its factors to itself.

    def advection(self, comm, group, is_linear=False, steps=1, sides=1, options=DIRECT):
        """Its matrix is not symmetric."""
        V = space(comm)
        (m,), *rest = fields(V)
        u, old, v, speed = fd.Function(V), fd.Function(V), fd.TestFunction(V), fd.Constant(3.0)
        w = fd.TrialFunction(V) if is_linear else u
        conductivity = m + (old if is_linear else u) ** 2
        a = (conductivity * inner(grad(w), grad(v)) + (w + speed * w.dx(0)) * v) * dx(degree=4)
        L, total = (5 + old) * v * dx(degree=4), 0.0
        options = {**options, **({} if is_linear else {"snes_rtol": 1e-12})}
        for _ in firedrake_models.steps(steps):
            for side in range(sides):
                bc = fd.DirichletBC(V, 0.1, side + 1)
                fd.solve(a == L if is_linear else a - L == 0, u, bc, solver_parameters=options)
                total = total + misfit(u)
            old.assign(u)
        model = Model(total, [m], *rest)
        model.set_speed = speed.assign
        return model

    def test_a_null_space(self):
        def neumann(comm, group):
            V = space(comm)
            (m,), *rest = fields(V)
            u, w, v = fd.Function(V), fd.TrialFunction(V), fd.TestFunction(V)
            basis, (x, _) = fd.VectorSpaceBasis(constant=True, comm=comm), V.mesh().coordinates
            fd.solve(
                m * inner(grad(w), grad(v)) * dx == 30 * (x - 0.5) * v * dx,
                u,
                nullspace=basis,
                transpose_nullspace=basis,
                solver_parameters={"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-13},
            )
            return Model(misfit(u), [m], *rest)

        with factorisations(0):
            assert_equals_differences(record(neumann))

    def test_rough_linear_solves_inside_newton_do_not_spoil_derivatives(self):
        rough = {"ksp_type": "gmres", "pc_type": "jacobi", "ksp_rtol": 1e-2}
        model, direct = record(lambda *a: self.advection(*a, options=rough)), record(self.advection)
        assert_same(numbers(model, functional(model)), numbers(direct, functional(direct)), 1e-6)

    def test_a_matrix_free_solver_with_a_preconditioner_in_python(self):
        options = {"mat_type": "matfree", "ksp_type": "gmres", "ksp_rtol": 1e-12}
        options |= {"pc_type": "python", "pc_python_type": "firedrake.AssembledPC"}
        model = record(lambda *a: self.advection(*a, is_linear=True, steps=2, options=options))
        assert_equals_differences(model)

    @pytest.mark.parametrize("has_solver", [False, True])
    def test_navier_stokes_with_overlapping_boundary_values(self, has_solver):
        def cavity(comm, group):
            Q = space(comm, 3)
            (m,), *rest = fields(Q)
            W = fd.VectorFunctionSpace(Q.mesh(), "CG", 2) * Q
            state, (v, q) = fd.Function(W), fd.TestFunctions(W)
            u, p = fd.split(state)
            F = m * inner(grad(u), grad(v)) + inner(grad(u) * u, v) - p * fd.div(v) - q * fd.div(u)
            lid = fd.Function(W.sub(0)).interpolate(fd.as_vector([m, 0]))
            bcs = [fd.DirichletBC(W.sub(0), (0, 0), 1), fd.DirichletBC(W.sub(0).sub(1), 0, 3)]
            bcs = bcs if has_solver else [fd.DirichletBC(W.sub(0), lid, 4), *bcs]
            F = (F - v[0] * Q.mesh().coordinates[1]) * dx(degree=5)
            options = {"solver_parameters": firedrake_models.NEWTON}
            if has_solver:
                problem = fd.NonlinearVariationalProblem(F, state, bcs)
                fd.NonlinearVariationalSolver(problem, **options).solve()
            else:
                fd.solve(F == 0, state, bcs, **options)
            return Model(fd.assemble((inner(u, u) + p * p) * dx), [m], *rest)

        assert_equals_differences(record(cavity))

    @pytest.mark.parametrize("has_solver", [False, True])
    @pytest.mark.parametrize("method", ["ksponly", "newtonls"])
    def test_a_replay_that_starts_converged_leaves_no_old_factors(self, method, has_solver):
        V = space(WORLD)
        (m,), (point,), _ = fields(V)
        u, load, w, v = fd.Function(V), fd.Function(V), fd.TrialFunction(V), fd.TestFunction(V)
        a, L, options = m * w * v * dx, load * v * dx, {**DIRECT, "snes_type": method}
        with recording(tk.Tape()) as tape:
            if has_solver:
                problem = fd.LinearVariationalProblem(a, L, u)
                fd.LinearVariationalSolver(problem, solver_parameters=options).solve()
            else:
                fd.solve(a == L, u, solver_parameters=options)
            J = fd.assemble(u * dx)
        f = tk.ReducedFunctional(J, [tk.Control(m), tk.Control(load)], tape=tape)
        f([point, load]), f([m, m]), f([point, load])
        assert entries(f.derivative()[1]) @ entries(point) == pytest.approx(1)

    def test_geometric_multigrid(self):
        def poisson(comm, group):
            mesh = fd.MeshHierarchy(fd.UnitSquareMesh(4, 4, comm=comm), 1)[-1]
            V = fd.FunctionSpace(mesh, "CG", 1)
            (m,), *rest = fields(V)
            u, v = fd.Function(V), fd.TestFunction(V)
            F = ((m + u * u) * inner(grad(u), grad(v)) - 5 * v) * dx
            options = {"ksp_type": "gmres", "pc_type": "mg", "ksp_rtol": 1e-12, "snes_rtol": 1e-12}
            fd.solve(F == 0, u, fd.DirichletBC(V, 0.1, 1), solver_parameters=options)
            return Model(misfit(u), [m], *rest)

        assert_equals_differences(record(poisson))

    def test_the_adjoint_solution_is_where_users_read_it(self):
        V = space(WORLD)
        (m,), *_ = fields(V)
        with recording(tk.Tape()) as tape:
            J = fd.assemble((u := firedrake_models.diffusion(V, m, 1)) * dx)
        tk.ReducedFunctional(J, tk.Control(m), tape=tape).derivative()
        (block,) = (each for each in tape.get_blocks() if hasattr(each, "adj_sol"))
        assert_same([entries(block.adj_sol)], [entries(u)])
