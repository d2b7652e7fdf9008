"""The tests that both clients pass. They run the same on any number of ranks."""

import re
from pathlib import Path

import numpy as np
import pyadjoint
import pytest
from comparisons import (
    WORLD,
    along,
    assert_same,
    by_differences,
    count_calls,
    entries,
    functional,
    numbers,
    record,
    recording,
    ungrouped,
    vectors,
)
from mpi4py import MPI

import tapekit as tk
from tapekit.mpi import EnsembleFunctional
from tapekit.ops.foreign_values import scaled

MANUAL = Path(__file__).parents[2] / "docs" / "clients.md"


def solves(model):
    blocks = model.tape.get_blocks(flat=True)
    return [b for b in blocks if any(word in type(b).__name__ for word in ("Solve", "Problem"))]


class SharedTests:
    """Subclasses give the fixtures `build`, for each model, and `models`, their module."""

    right_sweeps = 4
    """How many of value, gradient, tangent and Hessian action are right on pyadjoint's tape."""

    def test_every_sweep_equals_pyadjoints(self, build):
        reference = record(build, pyadjoint.Tape())
        with pyadjoint.set_working_tape(reference.tape):
            expected = vectors(reference, functional(reference, pyadjoint))[: self.right_sweeps]
        for library, group in (
            (tk, ungrouped),
            (tk, tk.record_tape_block),
            (pyadjoint, tk.record_tape_block),
        ):
            model = record(build, group=group)
            assert_same(vectors(model, functional(model, library))[: self.right_sweeps], expected)

    def test_a_distributed_mesh_gives_the_serial_results_and_they_equal_differences(self, build):
        serial, model = record(build, comm=MPI.COMM_SELF), record(build, group=tk.record_tape_block)
        f = functional(serial)
        expected, found = numbers(serial, f), numbers(model, functional(model))
        assert_same(expected, by_differences(serial, f), 1e-4)
        assert_same(found, expected)

    def test_the_order_of_calls_does_not_matter_and_results_stay(self, build):
        model = record(build, group=tk.record_tape_block)
        f = functional(model)
        recorded = [control.tape_value()._ad_copy() for control in f.controls]
        expected = numbers(model, f)
        f(recorded)
        for control, value in zip(f.controls, model.point):
            control.update(value)
        hessian, tangent, gradient = (
            f.hessian(model.direction),
            f.tlm(model.direction),
            f.derivative(),
        )
        f(recorded), f.derivative(2.0), f.hessian(model.point)
        assert_same([along(model, gradient), tangent, along(model, hessian)], expected[1:])

    def test_scale_and_a_control_that_the_output_ignores(self, models):
        model = record(models.linear)
        expected = 3 * np.array(numbers(model, functional(model)))
        other = record(models.linear)
        model.controls += other.controls
        model.point += other.point
        model.direction += other.direction
        assert_same(numbers(model, functional(model, scale=3)), expected)

    def test_a_solution_can_be_a_control(self, models):
        model = record(models.linear, group=tk.record_tape_block)
        outer = functional(model)
        before = numbers(model, outer)
        control = pyadjoint.Control(solves(model)[0].get_outputs()[0].output)
        inner = tk.ReducedFunctional(model.output, [control])
        expected = float(models.misfit(model.point[0])) * 1.001
        found = numbers(model, inner)
        assert found[0] == pytest.approx(expected)
        assert_same(found, by_differences(model, inner), 1e-4)
        assert_same([along(model, outer.derivative())], before[1:2])

    def test_the_gradient_of_one_solve_skips_the_other(self, models):
        model = record(models.two_solves)
        adjoints = [count_calls(block, "evaluate_adj") for block in solves(model)]
        replays = [count_calls(block, "recompute") for block in solves(model)]
        f = functional(model, prune_replay=True)
        f(model.point), f.derivative()
        assert list(map(len, adjoints)) == list(map(len, replays)) == [1, 0]

    def test_jacobians_of_functions(self, models):
        model = record(lambda comm, group: models.linear(comm, group, n=3))
        u = solves(model)[0].get_outputs()[0].output
        f = tk.ReducedFunctional([u, model.output], pyadjoint.Control(model.controls[0]), scale=2)
        (point,), (direction,) = model.point, model.direction
        above, below = (f(point._ad_add(direction._ad_mul(step))) for step in (1e-5, -1e-5))
        f(point)
        of_u, of_output = f.jacobian()
        assert (of_u.shape, of_output.shape) == ((16, 16), (16,))
        slope = (entries(above[0]) - entries(below[0])) / 2e-5
        assert_same([of_u @ entries(direction), entries(f.tlm(direction)[0])], [slope] * 2, 1e-7)
        assert_same([of_output], [entries(f.derivative([None, 1.0]))])
        assert_same([f.jacobian(sparse=True)[0].toarray()], [of_u])

    def test_arrays_and_floats_go_on_from_a_clients_output(self, models):
        model = record(models.linear)
        value, slope = numbers(model, functional(model))[:2]
        with recording(model.tape):
            weights = tk.array([1.0, 2.0])
            J = np.sum((weights * model.output) ** 2)
        f = tk.ReducedFunctional(J, list(map(tk.Control, [*model.controls, weights])))
        by_field, by_weights = f.derivative()
        assert_same([along(model, [by_field])], [10 * value * slope])
        assert_same([by_weights], [value**2 * np.array([2, 4])])

    def test_recording_can_go_on_after_a_replay(self, models):
        model = record(models.linear)
        functional(model)(model.point)
        with recording(model.tape):
            (m,) = model.controls
            model.output = model.output * models.misfit(m)
        f = functional(model)
        slope = along(model, f.derivative())
        assert slope == pytest.approx(by_differences(model, f)[1], rel=1e-4)

    def test_riesz_maps_taylor_tests_and_minimize(self, models, riesz_map):
        results = []
        for library, tape in (pyadjoint, pyadjoint.Tape()), (tk, tk.Tape()):
            model = record(models.linear, tape)
            control = pyadjoint.Control(model.controls[0], riesz_map=riesz_map)
            f = library.ReducedFunctional(model.output, control, tape=tape)
            with pyadjoint.set_working_tape(tape):
                assert library.taylor_test(f, model.point[0], model.direction[0]) > 1.9
                f(model.point)
                mapped = f.derivative(apply_riesz=True)
                f = library.ReducedFunctional(
                    model.output, pyadjoint.Control(model.controls[0]), tape=tape
                )
                start = f(model.point)
                best = pyadjoint.minimize(f, scale=1e4, tol=1e-2)
            assert f(best) / 1e4 < start / 5
            results.append([entries(pyadjoint.create_overloaded_object(x)) for x in (mapped, best)])
        assert_same(*results, 1e-6)

    def test_tapekits_own_optimiser(self, models):
        model = record(lambda comm, group: models.linear(comm, group, n=2))
        f = functional(model)
        f(model.point)
        start = np.linalg.norm(entries(f.derivative()[0]))
        f(tk.minimize(f, "Newton-CG", tol=1e-2))
        assert np.linalg.norm(entries(f.derivative()[0])) <= 1e-2 * start

    def test_an_ensemble_of_meshes(self, models):
        model = record(models.linear, comm=MPI.COMM_SELF)
        alone = np.array(numbers(model, functional(model)))
        f = EnsembleFunctional(functional(model, scale=WORLD.rank + 1), WORLD)
        assert_same(numbers(model, f), sum(range(WORLD.size + 1)) * alone)

    def test_check_finds_no_fault_and_profile_times_every_sweep(self, build):
        model = record(build, group=tk.record_tape_block)
        f = functional(model)
        expected = numbers(model, f)
        report = f.check()
        assert (list(report), report.tested > 0) == ([], True)
        assert "No " not in str(f.profile())
        assert_same([along(model, f.derivative())], expected[1:2])

    def test_values_show_the_norm_of_the_gradient_and_keep_the_point(self, build, tmp_path):
        model = record(build, group=tk.record_tape_block)
        f = functional(model)
        expected = numbers(model, f)
        text, gradient = f.summary(values=True), f.derivative()
        f.visualise(tmp_path / "log", values=True)
        assert "unknown" not in text and f"  {np.linalg.norm(entries(gradient[0])):.3g}" in text
        assert_same(
            [along(model, gradient), along(model, f.hessian(model.direction))], expected[1::2]
        )

    def test_check_finds_a_solve_whose_adjoint_is_wrong(self, models):
        model = record(models.linear, group=tk.record_tape_block)
        (block,) = solves(model)
        right = block.evaluate_adj_component
        block.evaluate_adj_component = lambda *arguments: scaled(right(*arguments), 2.0)
        found = [(fault.problem, fault.block, fault.scope) for fault in functional(model).check()]
        assert found == [("wrong adjoint", "solve", "poisson")]

    def test_views_have_readable_labels_and_one_rank_writes_them(self, models, tmp_path):
        f = functional(record(models.linear, group=tk.record_tape_block))
        folder = tmp_path / str(WORLD.rank)
        folder.mkdir()
        f.visualise(folder / "log"), f.visualise(folder / "tape.dot")
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert len(files) == (0 if WORLD.rank else 2)
        for text in [f.summary().encode(), *(path.read_bytes() for path in files)]:
            assert all(word in text for word in (b"poisson", b"solve", b"assemble", b"log_k"))

    def test_the_documented_example(self, models, tmp_path, monkeypatch):
        client = models.__name__.removesuffix("_models")
        examples = re.findall(r"```py\n(.*?)```", MANUAL.read_text(), re.DOTALL)
        monkeypatch.chdir(tmp_path)
        exec(next(example for example in examples if f"{client}.svg" in example), {})
        assert WORLD.rank or "solve" in Path(f"{client}.svg").read_text()
