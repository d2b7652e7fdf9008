import firedrake as fd
import firedrake_models
import pytest
from checkpoint_schedules import MultistageCheckpointSchedule, Revolve
from comparisons import (
    WORLD,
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
