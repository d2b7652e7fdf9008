import dolfinx
import dolfinx_adjoint as da
import dolfinx_models
import numpy as np
import pyadjoint
import pytest
import ufl
from comparisons import (
    WORLD,
    Model,
    along,
    assert_same,
    entries,
    functional,
    numbers,
    record,
    recording,
)
from dolfinx_models import DIRECT, fields, misfit, space
from petsc4py import PETSc
from shared_crossing import SharedCrossing
from shared_reuse import SharedReuse, assert_equals_differences
from ufl import dx, grad, inner

import tapekit as tk

ALIVE = []
"""Problems, which their blocks refer to only weakly."""


@pytest.fixture
def models():
    return dolfinx_models


@pytest.fixture(autouse=True)
def problems(collected_in_step):
    yield
    ALIVE.clear()


class TestCrossing(SharedCrossing):
    def solved(self, models, V, conductivity, source):
        u, problem = models.diffusion(V, conductivity, source)
        ALIVE.append(problem)
        return u

    def real(self, V):
        return da.Constant(V.mesh, 0.0)

    def test_a_plain_function_crosses_too(self):
        plain = dolfinx.fem.Function(space(WORLD))
        plain.x.array[:] = 3
        assert_same([entries(tk.from_array(2 * tk.array(plain), plain))], [np.full(49, 6)])

    def masses(self, V):
        form, columns = ufl.TrialFunction(V) * ufl.TestFunction(V) * dx, []
        for unit in np.eye(V.dofmap.index_map.size_global):
            action = ufl.action(form, function := tk.from_array(unit, da.Function(V)))
            vector = dolfinx.fem.assemble_vector(dolfinx.fem.form(action))
            vector.scatter_reverse(dolfinx.la.InsertMode.add)
            columns.append(function._ad_to_list(vector))
        compiled = dolfinx.fem.form(form)
        summed, unsummed = (dolfinx.fem.assemble_matrix(compiled) for _ in range(2))
        summed.scatter_reverse()
        return np.array(columns), [dolfinx.fem.petsc.assemble_matrix(compiled), summed, unsummed]


def for_all_solves(options):
    return {"adjoint_petsc_options": options, "tlm_petsc_options": options}


class TestReuse(SharedReuse):
    def advection(self, comm, group, is_linear=False, steps=1, sides=1, options=DIRECT):
        """Its matrix is not symmetric."""
        V = space(comm)
        (m,), *rest = fields(V)
        u, old, v = da.Function(V), da.Function(V), ufl.TestFunction(V)
        w, speed = ufl.TrialFunction(V) if is_linear else u, dolfinx.fem.Constant(V.mesh, 3.0)
        conductivity = m + (old if is_linear else u) ** 2
        a = (conductivity * inner(grad(w), grad(v)) + (w + speed * w.dx(0)) * v) * dx(degree=4)
        L, total, problems = (5 + old) * v * dx(degree=4), 0.0, []
        for side in range(sides):
            dofs = dolfinx.fem.locate_dofs_geometrical(V, lambda x, at=side: np.isclose(x[0], at))
            given = {"u": u, "bcs": [dolfinx.fem.dirichletbc(0.1, dofs, V)]}
            given |= for_all_solves(options)
            newton = {**options, "snes_rtol": 1e-12, "snes_atol": 1e-12}
            problems.append(
                da.LinearProblem(a, L, petsc_options=options, **given)
                if is_linear
                else da.NonlinearProblem(a - L, petsc_options=newton, **given)
            )
        for _ in pyadjoint.get_working_tape().timestepper(iter(range(steps))):
            for problem in problems:
                problem.solve()
                total = total + misfit(u)
            da.assign(u, old)
        model = Model(total, [m], *rest, problems)
        model.set_speed = speed.value.fill
        return model

    def test_the_users_own_solve_does_not_leave_its_factors_to_the_tape(self, models):
        model = record(models.linear)
        f = functional(model)
        expected = numbers(model, f)
        model.alive[0].solve(annotate=False)
        assert_same([along(model, f.hessian(model.direction))], expected[3:])

    def test_integrals_that_differ_in_their_measures_alone(self):
        V = space(WORLD)
        (m,), (point,), _ = fields(V)
        measures = [dx(degree=1), dx(degree=4)]
        for side in 0, 1:
            on = dolfinx.mesh.locate_entities_boundary(V.mesh, 1, lambda x, at=side: x[0] == at)
            tags = dolfinx.mesh.meshtags(V.mesh, 1, on, 1)
            rule = {
                "quadrature_points": np.full((1, 2), side / 2),
                "quadrature_weights": np.ones(1),
            }
            measures += [ufl.ds(1, subdomain_data=tags)]
            measures += [dx(metadata={"quadrature_rule": "custom", **rule})]
        with recording(tk.Tape()) as tape:
            integrals = [da.assemble_scalar(m**3 * measure) for measure in measures]
        expected = [float(da.assemble_scalar(point**3 * measure)) for measure in measures]
        assert_same(tk.ReducedFunctional(integrals, tk.Control(m), tape=tape)(point), expected)

    def test_a_null_space_on_the_problems_matrix(self):
        def neumann(comm, group):
            V = space(comm)
            (m,), *rest = fields(V)
            u, w, v = da.Function(V), ufl.TrialFunction(V), ufl.TestFunction(V)
            options = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-13}
            a, x = m * inner(grad(w), grad(v)) * dx, ufl.SpatialCoordinate(V.mesh)
            L = 30 * (x[0] - 0.5) * v * dx
            problem = da.LinearProblem(a, L, u=u, petsc_options=options, **for_all_solves(options))
            problem.A.setNullSpace(PETSc.NullSpace().create(constant=True, comm=comm))
            problem.solve()
            return Model(misfit(u), [m], *rest, [problem])

        assert_equals_differences(record(neumann))

    def test_an_adjoint_solve_that_does_not_converge_raises(self):
        options = {"ksp_type": "gmres", "pc_type": "none", "ksp_max_it": 1}
        model = record(lambda *a: self.advection(*a, is_linear=True, options=options))
        with pytest.raises(tk.TapeError, match="KSPConvergedReason -3"):
            functional(model).derivative()
