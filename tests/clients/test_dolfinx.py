import dolfinx_adjoint as da
import dolfinx_models
import pytest
from checkpoint_schedules import Revolve
from comparisons import (
    WORLD,
    Model,
    assert_same,
    by_differences,
    functional,
    numbers,
    record,
    vectors,
)
from shared_tests import SharedTests

import tapekit as tk


@pytest.fixture(params=dolfinx_models.MODELS, ids=lambda build: build.__name__)
def build(request):
    return request.param


@pytest.fixture
def models():
    return dolfinx_models


@pytest.fixture
def riesz_map():
    return {"riesz_representation": "L2", "petsc_options": dolfinx_models.DIRECT}


class TestDolfinx(SharedTests):
    # On pyadjoint's tape, the Hessian of a solve counts ghost entries twice.
    right_sweeps = 4 if WORLD.size == 1 else 3


def test_each_term_of_a_linear_combination_gets_its_own_gradient():
    def build(comm, group):
        V = dolfinx_models.space(comm)
        (a,), point, direction = dolfinx_models.fields(V)
        b, mix = dolfinx_models.field(V), da.Function(V)
        da.assign(2 * a + 3 * b, mix)
        return Model(dolfinx_models.misfit(mix), [a, b], point + direction, direction + point)

    model = record(build)
    f = functional(model)
    assert_same(numbers(model, f), by_differences(model, f), 1e-4)


def test_a_replay_runs_an_assignment_that_only_a_plain_boundary_condition_reads():
    def build(comm, group, at=0):
        V = dolfinx_models.space(comm)
        values, g = dolfinx_models.fields(V), da.Function(V)
        da.assign(values[at][0], g)
        u, problem = dolfinx_models.diffusion(V, 1, 1, dolfinx_models.fixed(V, g))
        return Model(dolfinx_models.misfit(u), *values, [problem])

    model, there = record(build), record(lambda comm, group: build(comm, group, at=1))
    assert functional(model)(model.point) == pytest.approx(there.output)


def test_checkpointing_changes_no_result():
    whole, tape = record(dolfinx_models.heat), tk.Tape()
    tape.enable_checkpointing(Revolve(4, 2))
    model = record(dolfinx_models.heat, tape, tk.record_tape_block)
    assert_same(vectors(model, functional(model)), vectors(whole, functional(whole)))


def test_the_hessian_of_a_curved_assign_is_refused():
    def build(comm, group):
        V = dolfinx_models.space(comm)
        (m,), point, direction = dolfinx_models.fields(V)
        k, product = da.Constant(V.mesh, 2.0), da.Function(V)
        da.assign(k * m, product)
        return Model(dolfinx_models.misfit(product), [m, k], [*point, k], [*direction, k])

    model = record(build)
    with pytest.raises(tk.TapeError, match="Use interpolate"):
        functional(model).hessian(model.direction)
    model.controls, model.point, model.direction = (
        model.controls[:1],
        model.point[:1],
        model.direction[:1],
    )
    assert_same(numbers(model, functional(model)), by_differences(model, functional(model)), 1e-4)
