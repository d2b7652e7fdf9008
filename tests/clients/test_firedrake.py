from functools import partial

import firedrake as fd
import firedrake_models
import numpy as np
import pytest
from checkpoint_schedules import MultistageCheckpointSchedule, Revolve
from comparisons import (
    WORLD,
    Model,
    along,
    assert_same,
    by_differences,
    functional,
    numbers,
    record,
    recording,
    vectors,
)
from shared_tests import SharedTests

import tapekit as tk


@pytest.fixture(params=firedrake_models.MODELS, ids=lambda build: build.__name__)
def build(request):
    return request.param


@pytest.fixture
def models():
    return firedrake_models


@pytest.fixture
def riesz_map():
    return "H1"


class TestFiredrake(SharedTests):
    pass


@pytest.mark.parametrize("build", [firedrake_models.heat, firedrake_models.driven])
@pytest.mark.parametrize("schedule", [Revolve(6, 2), MultistageCheckpointSchedule(6, 1, 1)])
def test_checkpointing_changes_no_result(build, schedule):
    whole, tape = record(build), tk.Tape()
    tape.enable_checkpointing(schedule)
    model = record(build, tape, tk.record_tape_block)
    f, expected = functional(model), vectors(whole, functional(whole))
    for _ in range(2):
        assert_same(vectors(model, f), expected)


def test_a_cofunction_as_the_load():
    model = record(firedrake_models.cofunction, group=tk.record_tape_block)
    f = functional(model)
    found = [f(model.point), along(model, f.derivative()), f.tlm(model.direction)]
    assert_same(found, by_differences(model, f)[:3], 1e-4)


def test_a_constant_jacobian_is_assembled_again_after_a_replay_that_skipped_it():
    model, reference = record(firedrake_models.heat), record(firedrake_models.heat)
    with recording(model.tape):
        aside = firedrake_models.misfit(model.controls[0])
    tk.ReducedFunctional(aside, tk.Control(model.controls[0]), prune_replay=True)(model.direction)
    assert_same(vectors(model, functional(model)), vectors(reference, functional(reference)))


def test_firedrakes_own_checkpoints_on_disk(tmp_path, monkeypatch):
    def on_disk(comm, group):
        fd.adjoint.enable_disk_checkpointing(dirname=WORLD.bcast(str(tmp_path)))
        return firedrake_models.heat(comm, group)

    whole, make_mesh = record(firedrake_models.heat), fd.UnitSquareMesh
    expected = numbers(whole, functional(whole))
    monkeypatch.setattr(
        fd, "UnitSquareMesh", lambda *a, **k: fd.adjoint.checkpointable_mesh(make_mesh(*a, **k))
    )
    try:
        model = record(on_disk, group=tk.record_tape_block)
        assert_same(numbers(model, functional(model)), expected)
    finally:
        fd.adjoint.pause_disk_checkpointing()


def test_the_jacobian_of_a_function_on_a_mixed_space():
    with recording(tk.Tape()):
        V = firedrake_models.space(WORLD, 2)
        pair, scaled = fd.Function(V * V), fd.Function(V * V)
        control = tk.Control(pair)
        scaled.sub(0).assign(3 * pair.sub(1))
    assert_same([tk.compute_jacobian(scaled, control)], [3 * np.eye(18, k=9)])


@pytest.mark.parametrize(
    "build", [firedrake_models.spread_scalars, firedrake_models.overwritten_part]
)
def test_models_that_go_wrong_on_pyadjoints_tape(build):
    model = record(build, group=tk.record_tape_block)
    f = functional(model)
    assert_same(numbers(model, f), by_differences(model, f), 1e-4)


def test_a_float_assigned_to_a_distributed_function():
    with recording(tk.Tape()):
        x = tk.AdjFloat(2.0)
        J = firedrake_models.misfit(fd.Function(firedrake_models.space(WORLD)).assign(x))
    assert tk.compute_derivative(J, tk.Control(x)) == pytest.approx(4 * 1.9**3)


def test_the_hessian_of_a_curved_assign_is_refused_and_that_of_interpolate_is_right():
    def build(comm, group, method):
        V = firedrake_models.space(comm)
        k, *rest = ([fd.Function(fd.FunctionSpace(V.mesh(), "R", 0), val=x)] for x in (1, 2, 1))
        product = getattr(fd.Function(V), method)(k[0] * k[0] * firedrake_models.fields(V)[0][0])
        return Model(firedrake_models.misfit(product), k, *rest)

    model = record(partial(build, method="assign"))
    with pytest.raises(tk.TapeError, match="Use interpolate"):
        numbers(model, functional(model))
    model = record(partial(build, method="interpolate"))
    assert_same(numbers(model, functional(model)), by_differences(model, functional(model)), 1e-4)
