from functools import partial

import firedrake as fd
import firedrake_models
import firedrake_programs as programs
import numpy as np
import pyadjoint
import pytest
from checkpoint_schedules import Revolve, SingleDiskStorageSchedule, SingleMemoryStorageSchedule
from comparisons import WORLD, assert_same, entries, functional, record, recording, vectors
from verdicts import assert_refused, assert_right, recorded

import tapekit as tk


def fields(start="varied", n=4):
    """Where to record, another point, and a direction."""
    with pyadjoint.stop_annotating():
        (first,), (point,), (direction,) = firedrake_models.fields(firedrake_models.space(WORLD, n))
        return first.assign(0) if start == "zero" else first, point, direction


def named(program):
    return lambda m: m.rename("m") or program(m)


@pytest.mark.parametrize("start", ["zero", "varied"])
@pytest.mark.parametrize("program", programs.REFUSED, ids=lambda program: program.__name__)
def test_a_fault_is_refused_with_its_line(program, start):
    text = assert_refused(named(program), fields(start)[0], programs.REFUSED[program])
    assert "firedrake_programs.py:" in text


@pytest.mark.parametrize("start", ["zero", "varied"])
@pytest.mark.parametrize("program", programs.SOUND, ids=lambda program: program.__name__)
def test_a_sound_program_passes_and_is_right(program, start):
    assert_right(program, *fields(start))


@pytest.mark.parametrize("program", [programs.boundary_expression, programs.written_array])
@pytest.mark.parametrize("library", [tk, pyadjoint])
def test_a_replay_is_refused_too_by_either_functional(program, library):
    start, point, _ = fields()
    assert_refused(program, start, programs.REFUSED[program], point, library=library)


@pytest.mark.parametrize("program", [programs.assembled_load, programs.boundary_expression])
def test_faults_on_pyadjoints_own_tape(program):
    words = programs.REFUSED[program]
    assert_refused(named(program), fields()[0], words, tape=pyadjoint.Tape())


def test_the_guard_under_a_schedule():
    tapes = [tk.Tape(), tk.Tape()]
    tapes[0].enable_checkpointing(Revolve(4, 2)), tapes[1].enable_checkpointing(Revolve(3, 2))
    assert_refused(programs.data_reloaded_in_a_loop, fields()[0], "not what", tape=tapes[0])
    assert_right(programs.time_in_a_constant, *fields(), tape=tapes[1])


@pytest.mark.parametrize("start", ["zero", "varied"])
@pytest.mark.parametrize(
    "options",
    [
        {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-1, "snes_rtol": 1e-1},
        {"ksp_type": "gmres", "pc_type": "sor", "ksp_rtol": 1e-2, "snes_atol": 1e-4},
        {"ksp_type": "gmres", "pc_type": "bjacobi"},
    ],
)
def test_loose_tolerances_pass(options, start):
    start, _, direction = fields(start, 24)
    loose, tight = (
        recorded(partial(programs.loosely, options=each), start).derivative()
        for each in (options, firedrake_models.NEWTON)
    )
    assert entries(loose) @ entries(direction) == pytest.approx(
        entries(tight) @ entries(direction), rel=0.3
    )


def test_a_function_as_the_output():
    def program(m):
        return programs.like(m).assign(m, subset=programs.wall(m).node_set)

    start, point, _ = fields("zero")
    assert_refused(program, start, "functional reads an assignment to a subset", point)


def test_a_constant_that_is_set_after_the_recording_reaches_the_replay():
    (start, point, _), weight = fields(), fd.Constant(1.0)
    f = recorded(lambda m: fd.assemble(weight * m * m * fd.dx), start)
    weight.assign(3.0)
    assert f(point) == pytest.approx(3 * fd.assemble(point * point * fd.dx))


def test_trials_call_no_callback_and_leave_the_users_function():
    seen, (start, _, _) = [], fields()
    u = programs.like(start)

    def program(m):
        a, L = programs.operator(m, fd.exp(m)), programs.load(m)
        return programs.cost(programs.solved(m, a, L, u=u, adj_cb=seen.append))

    f, before = recorded(program, start), entries(u)
    f.derivative()
    assert len(seen) == 1 and np.array_equal(entries(u), before)


def test_a_clients_own_error_has_the_line_and_the_remedy():
    start, _, direction = fields()
    f = recorded(programs.load_with_conditions, start)
    with pytest.raises(Exception, match=r"(?s)load as a form.*firedrake_programs\.py:"):
        f.hessian(direction)

    def number_as_a_boundary_value(m):
        condition = programs.wall(m, programs.cost(m))
        return programs.cost(
            programs.solved(m, programs.operator(m, 1), programs.load(m), condition)
        )

    with pytest.raises(Exception, match=r"(?s)Function\(R\).*firedrake_programs\.py:"):
        recorded(number_as_a_boundary_value, start).derivative()


def test_a_float_assigned_to_a_function_has_every_derivative():
    with recording(tk.Tape()):
        x = tk.AdjFloat(1.5)
        f = tk.ReducedFunctional(programs.cost(fields()[0].assign(x)), tk.Control(x))
    assert [f.tlm(tk.AdjFloat(2.0)), f.hessian(tk.AdjFloat(2.0))] == pytest.approx([24, 24])


def test_a_schedule_on_disk_writes_the_functions(tmp_path):
    folder, tape, whole = WORLD.bcast(tmp_path), tk.Tape(), record(firedrake_models.heat)
    with pyadjoint.set_working_tape(tape):
        fd.adjoint.enable_disk_checkpointing(dirname=str(folder))
    tape.enable_checkpointing(SingleDiskStorageSchedule())
    f = functional(model := record(firedrake_models.heat, tape))
    f(model.point)
    assert sum(path.stat().st_size for path in folder.rglob("*.npz")) > 6 * 8 * 49 / WORLD.size
    assert_same(vectors(model, f), vectors(whole, functional(whole)))


def test_a_schedule_with_a_copy_that_the_first_step_hands_on():
    def program(m):
        u, old, v = (
            programs.like(m),
            programs.like(m).assign(m),
            fd.TestFunction(m.function_space()),
        )
        F = (u + u**3 - old) * v * fd.dx
        total = 0.0
        for _ in firedrake_models.steps(3):
            fd.solve(F == 0, u, solver_parameters=firedrake_models.NEWTON)
            total = total + fd.assemble(old.assign(u) * m * fd.dx)
        return total

    (tape := tk.Tape()).enable_checkpointing(SingleMemoryStorageSchedule())
    start, point, _ = fields()
    f = recorded(program, start, tape)
    found = [f(point), f(start)]
    with pyadjoint.stop_annotating():
        assert found == pytest.approx([program(point), program(start)])
