from functools import partial

import dolfinx
import dolfinx_adjoint as da
import numpy as np
import pyadjoint
import pytest
from checkpoint_schedules import SingleDiskStorageSchedule
from comparisons import WORLD, assert_same, entries, functional, record, recording, vectors
from dolfinx_models import DIRECT, NEWTON, boundary_dofs, diffusion, field, fixed, heat, space
from dolfinx_models import fields as varied_fields
from ufl import TestFunction, TrialFunction, dx, exp, grad, inner
from verdicts import assert_refused, assert_right, recorded

import tapekit as tk

ALIVE = []
"""Solvers, which their blocks refer to only weakly."""


@pytest.fixture(autouse=True)
def solvers_of_one_test(collected_in_step):
    yield
    ALIVE.clear()


def fields(start="varied", n=4):
    """Where to record, another point, and a direction."""
    (first,), (point,), (direction,) = varied_fields(V := space(WORLD, n))
    return field(V) if start == "zero" else first, point, direction


def cost(u):
    return da.assemble_scalar((u + 0.5) ** 3 * dx)


def solved(m, k=1, bc=None):
    u, problem = diffusion(m.function_space, k, 1, bc)
    ALIVE.append(problem)
    return u


def stepped(m, before_step, k=1, value=None, options=DIRECT):
    V = m.function_space
    u, old, w, v = da.Function(V), da.Function(V), TrialFunction(V), TestFunction(V)
    a, L = (w * v + 0.1 * k * exp(m) * inner(grad(w), grad(v))) * dx(degree=4), (old + 1) * v * dx
    solvers = {"petsc_options": options, "adjoint_petsc_options": options}
    ALIVE.append(problem := da.LinearProblem(a, L, u=u, bcs=[fixed(V, value)], **solvers))
    for step in range(3):
        before_step(step + 1.0)
        problem.solve()
        da.assign(u, old)
    return cost(u)


def plain_condition(m):
    return cost(solved(m, bc=fixed(m.function_space, m)))


def plain_condition_after_assign(m):
    da.assign(2 * m, g := da.Function(m.function_space))
    return cost(solved(m, bc=fixed(m.function_space, g)))


def number_in_a_form(m):
    return da.assemble_scalar((m + 1 - da.assemble_scalar(m * dx)) ** 3 * dx)


def written_array(m):
    u = solved(m, exp(m))
    u.x.array[:] *= 3
    return cost(u)


def data_interpolated_in_a_loop(m):
    data, total = da.Function(m.function_space), 0.0
    for step in range(4):
        data.interpolate(lambda x, step=step: step + x[0])
        total = total + da.assemble_scalar((m - data) ** 2 * dx)
    return total


REFUSED = {
    plain_condition: "Use dolfinx_adjoint.dirichletbc",
    plain_condition_after_assign: "Use dolfinx_adjoint.dirichletbc",
    number_in_a_form: "taped number",
    written_array: "not what the program ran",
    data_interpolated_in_a_loop: "not what the program ran",
}


def taped_condition(m):
    V = m.function_space
    return cost(solved(m, bc=da.dirichletbc(m * m + m, boundary_dofs(V), V)))


def number_in_a_constant(m):
    da.assign(da.assemble_scalar(m * dx), mean := da.Constant(m.function_space.mesh, 0.0))
    return da.assemble_scalar((2 * m + 1 - mean) ** 3 * dx)


def time_in_a_plain_constant(m):
    t = dolfinx.fem.Constant(m.function_space.mesh, 0.0)
    return stepped(m, lambda time: setattr(t, "value", time), k=t)


def time_in_a_plain_condition(m):
    g = dolfinx.fem.Function(m.function_space)
    return stepped(m, lambda time: g.interpolate(lambda x: time * x[1]), value=g)


def time_assigned_to_a_plain_condition(m):
    g = da.Function(m.function_space)
    return stepped(m, lambda time: da.assign(time, g), value=g)


def newton(m, options=NEWTON):
    V = m.function_space
    u, v = da.Function(V), TestFunction(V)
    F = ((1 + u * u) * exp(m) * inner(grad(u), grad(v)) - v) * dx(degree=4)
    linear = {name: value for name, value in options.items() if not name.startswith("snes")}
    solvers = {"petsc_options": options, "adjoint_petsc_options": linear}
    ALIVE.append(problem := da.NonlinearProblem(F, u=u, bcs=[fixed(V)], **solvers))
    problem.solve()
    return cost(u)


SOUND = [taped_condition, number_in_a_constant, newton]
SOUND += [time_in_a_plain_constant, time_in_a_plain_condition, time_assigned_to_a_plain_condition]


@pytest.mark.parametrize("start", ["zero", "varied"])
@pytest.mark.parametrize("program", REFUSED, ids=lambda program: program.__name__)
def test_a_fault_is_refused_with_its_line(program, start):
    assert ".py:" in assert_refused(program, fields(start)[0], REFUSED[program])


@pytest.mark.parametrize("start", ["zero", "varied"])
@pytest.mark.parametrize("program", SOUND, ids=lambda program: program.__name__)
def test_a_sound_program_passes_and_is_right(program, start):
    assert_right(program, *fields(start))


def test_a_replay_that_would_miss_a_plain_condition_is_refused():
    start, point, _ = fields()
    assert_refused(plain_condition, start, REFUSED[plain_condition], point)


@pytest.mark.parametrize("program", [newton, partial(stepped, before_step=float)])
@pytest.mark.parametrize(
    "options",
    [
        {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-1, "snes_rtol": 1e-1},
        {"ksp_type": "gmres", "pc_type": "sor", "ksp_rtol": 1e-2, "snes_atol": 1e-4},
        {"ksp_type": "gmres"},
    ],
)
def test_loose_tolerances_pass(program, options):
    start, _, direction = fields("zero", 24)
    loose, tight = (
        entries(recorded(partial(program, options=each), start).derivative()) @ entries(direction)
        for each in (options, NEWTON)
    )
    assert loose == pytest.approx(tight, rel=0.3)


def test_trials_leave_the_users_functions_as_they_are():
    f = functional(model := record(heat))
    functions = [v.output for block in model.tape.get_blocks() for v in block.get_outputs()]
    functions = [function for function in functions if hasattr(function, "x")]
    before = list(map(entries, functions))
    f.derivative()
    assert all(map(np.array_equal, before, map(entries, functions)))


def test_a_schedule_on_disk_writes_the_functions(tmp_path):
    folder, tape, whole = WORLD.bcast(tmp_path), tk.Tape(), record(heat)
    with pyadjoint.set_working_tape(tape):
        da.enable_disk_checkpointing(dirname=folder)
    tape.enable_checkpointing(SingleDiskStorageSchedule())
    model = record(heat, tape)
    assert_same(vectors(model, functional(model)), vectors(whole, functional(whole)))
    written = sum(path.stat().st_size for path in folder.iterdir())
    WORLD.barrier()
    da.checkpointing.disable_disk_checkpointing(tape)
    assert written > 4 * 8 * 49


def test_a_schedule_on_disk_needs_a_file():
    (tape := tk.Tape()).enable_checkpointing(SingleDiskStorageSchedule())
    with pytest.raises(tk.TapeError, match="enable_disk_checkpointing"):
        record(heat, tape)


def test_a_float_assigned_to_a_function_has_every_derivative():
    with recording(tk.Tape()):
        da.assign(x := tk.AdjFloat(1.5), u := fields()[0])
        f = tk.ReducedFunctional(cost(u), tk.Control(x))
    assert [f.tlm(tk.AdjFloat(2.0)), f.hessian(tk.AdjFloat(2.0))] == pytest.approx([24, 24])
