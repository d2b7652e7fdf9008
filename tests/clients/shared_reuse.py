"""Factors are kept, and never stale. These run the same on any number of ranks."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
from checkpoint_schedules import Revolve
from comparisons import WORLD, along, assert_same, by_differences, functional, numbers, record
from petsc4py import PETSc

import tapekit as tk
from tapekit.clients import known


@contextmanager
def factorisations(expected):
    PETSc.Log.begin()
    event = PETSc.Log.Event("MatLUFactorNum")
    before = event.getPerfInfo()["count"]
    yield
    assert event.getPerfInfo()["count"] - before == expected


@contextmanager
def own_methods():
    """As with a version that tapekit does not know."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(known, "_VERSIONS", {})
        known._adapters.cache_clear()
        yield
    known._adapters.cache_clear()


def assert_equals_differences(model, f=None, tolerance=1e-4):
    f = f or functional(model)
    assert_same(numbers(model, f), by_differences(model, f), tolerance)


class SharedReuse:
    """Subclasses give the fixture `models`, and the method `advection`."""

    for_heat_steps = 1

    def test_one_factorisation_serves_the_replay_and_all_derivatives(self, models):
        model = record(models.linear)
        f = functional(model)
        f.derivative()
        with factorisations(1):
            numbers(model, f), f.hessian(model.point)

    def test_further_hessian_actions_of_nonlinear_steps_factorise_nothing(self):
        model = record(partial(self.advection, steps=4))
        f = functional(model)
        expected = numbers(model, f)[3]
        with factorisations(0):
            assert along(model, f.hessian(model.direction)) == pytest.approx(expected)

    def test_time_steps_with_one_matrix_share_its_factors(self, models):
        model = record(models.heat)
        f = functional(model)
        f.derivative(), f(model.controls)
        with factorisations(self.for_heat_steps):
            numbers(model, f)

    def test_a_small_budget_keeps_one_solver_and_the_results(self):
        model, other = (record(partial(self.advection, steps=4)) for _ in range(2))
        expected, f = numbers(other, functional(other)), functional(model)
        before = tk.clients.set_memory(1)
        try:
            assert_same(numbers(model, f), expected)
            with factorisations(6):  # Each sweep begins with the factors that the last one left.
                f.hessian(model.direction)
        finally:
            tk.clients.set_memory(before)

    def test_an_unknown_version_runs_the_blocks_own_methods(self):
        model, other = record(self.advection), record(self.advection)
        with own_methods():
            f = functional(other)
            expected = numbers(other, f)
            with factorisations(2):
                f.hessian(other.direction)
        assert_same(numbers(model, functional(model)), expected)

    @pytest.mark.parametrize("is_linear", [True, False])
    @pytest.mark.parametrize(
        "options",
        [
            {"ksp_type": "gmres", "pc_type": "jacobi", "ksp_rtol": 1e-13, "ksp_gmres_restart": 99},
            {"ksp_type": "gmres", "pc_type": "gamg", "ksp_rtol": 1e-13},
        ],
    )
    def test_iterative_options_are_followed(self, options, is_linear):
        build = partial(self.advection, is_linear=is_linear, steps=2)
        model, direct = record(partial(build, options=options)), record(build)
        with factorisations(0) if options["pc_type"] == "jacobi" else nullcontext():
            found = numbers(model, functional(model))
        assert_same(found, numbers(direct, functional(direct)), 1e-7)

    @pytest.mark.parametrize("is_linear", [True, False])
    def test_a_plain_constant_that_moves_is_followed(self, is_linear):
        model = record(partial(self.advection, is_linear=is_linear))
        f = functional(model)
        before = numbers(model, f)
        model.set_speed(-7.0)
        assert abs(numbers(model, f)[0] / before[0] - 1) > 0.01
        assert_equals_differences(model, f)

    @pytest.mark.parametrize("is_linear", [True, False])
    def test_one_form_with_other_boundaries(self, is_linear):
        assert_equals_differences(record(partial(self.advection, is_linear=is_linear, sides=2)))

    def test_two_functionals_at_two_points_take_turns(self, models):
        model = record(models.linear)
        f, g = functional(model), functional(model, scale=2)
        there = numbers(model, f)
        for _ in range(2):
            g(model.controls)
            here = along(model, g.hessian(model.direction))
            assert_same(numbers(model, f), there)
        other = record(models.linear)
        assert_same(numbers(model, f), numbers(other, functional(other)))
        other = record(models.linear)
        assert here == pytest.approx(2 * along(other, functional(other).hessian(other.direction)))

    def test_checkpointed_steps(self):
        tape, build = tk.Tape(), partial(self.advection, steps=5)
        tape.enable_checkpointing(Revolve(5, 2))
        model, plain = record(build, tape), record(build, comm=WORLD)
        assert_same(numbers(model, functional(model)), numbers(plain, functional(plain)))
