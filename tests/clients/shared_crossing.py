"""NumPy on a client's tape. These run the same on any number of ranks."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from comparisons import WORLD, assert_same, entries, recording

import tapekit as tk
from tapekit.errors import InputError

EXAMPLES = Path(__file__).parents[2] / "examples"


class SharedCrossing:
    """Subclasses give the fixture `models`, and the methods `solved`, `real` and `masses`."""

    def around_a_solve(self, models, V, p):
        (like,), *_ = models.fields(V)
        x = entries(like)
        conductivity = tk.from_array(np.exp(p[0] * x + np.sin(p[1] * x**2)), like)
        u = self.solved(models, V, conductivity, tk.from_array(p[2] ** 2, self.real(V)))
        return np.stack([np.sum(x * tk.array(u) ** 2), np.sum(tk.array(u)) * p[0]])

    def test_all_sweeps_cross_both_ways_and_equal_differences_of_plain_runs(self, models):
        V, point, step = models.space(WORLD), np.array([0.3, -0.4, 1.2]), 1e-4

        def plain(p):
            return np.array(self.around_a_solve(models, V, p))

        with recording(tk.Tape()) as tape:
            p = tk.array([0.0, 0.0, 1.0])
            y = self.around_a_solve(models, V, p)
        f, shifts = tk.ReducedFunctional(y, tk.Control(p), tape=tape), step * np.eye(3)
        slopes = np.array([plain(point + h) - plain(point - h) for h in shifts]).T / (2 * step)
        v, w = np.array([1.0, -2.0, 0.5]), np.array([1.0, 3.0])
        assert_same([f(point)], [plain(point)])
        assert_same(
            [f.jacobian(), f.tlm(v), f.derivative(w)], [slopes, slopes @ v, w @ slopes], 1e-6
        )
        bend = (plain(point + step * v) - 2 * plain(point) + plain(point - step * v)) / step**2
        assert v @ f.hessian(v, adj_input=w) == pytest.approx(w @ bend, rel=1e-4)

    def test_a_function_as_control_of_array_code(self, models):
        (m,), (point,), (direction,) = models.fields(models.space(WORLD))
        with recording(tk.Tape()) as tape:
            J = np.sum(tk.array(m) ** 3)
        f, x = tk.ReducedFunctional(J, tk.Control(m), tape=tape), entries(point)
        assert f(point) == pytest.approx(np.sum(x**3))
        found = entries(f.derivative()), entries(f.hessian(direction))
        assert_same(found, [3 * x**2, 6 * x * entries(direction)])

    def test_a_taped_scalar_in_a_form_names_the_way(self, models):
        (m,), *_ = models.fields(models.space(WORLD))
        for spelling in lambda k: k * m, lambda k: m * k, lambda k: k * (m + m):
            with recording(tk.Tape()), pytest.raises(tk.TapeError, match=r'from_array.*"R", 0'):
                spelling(tk.array(2.0))

    def test_wrong_entries_are_refused(self, models):
        (m,), *_ = models.fields(models.space(WORLD))
        with pytest.raises(InputError, match=r"takes 49 real entries.*got 3"):
            tk.from_array([1, 2, 3], m)
        with pytest.raises(InputError, match="complex"):
            tk.from_array(1j, m)
        assert_same([entries(tk.from_array(np.arange(49).tolist(), m))], [np.arange(49)])

    def test_a_jacobian_with_few_outputs_takes_no_tangent(self, models):
        V = models.space(WORLD)
        (m,), _, (direction,) = models.fields(V)
        with recording(tk.Tape()) as tape:
            y = tk.array(self.solved(models, V, m, 1.0))[[10, 30]]
        f = tk.ReducedFunctional(y, tk.Control(m), tape=tape)
        expected = f.tlm(direction)
        for block in tape.get_blocks(flat=True):
            if hasattr(block, "__dict__"):
                block.evaluate_tlm = None
        assert_same([f.jacobian() @ entries(direction)], [expected])

    def test_matrices_of_the_client_and_a_solution_as_residuals(self, models):
        V = models.space(WORLD, 3)
        (m,), _, (direction,) = models.fields(V)
        with recording(tk.Tape()) as tape:
            u = self.solved(models, V, m, 30.0)
        f = tk.ReducedFunctional(u, tk.Control(m), tape=tape)
        G, h = f.jacobian(), entries(direction)
        assert_same([f.jacobian_operator().T @ h], [G.T @ h])
        dense, matrices = self.masses(V)
        for matrix in matrices:
            variance = entries(tk.laplace(f, matrix, 16).variance())
            assert_same([variance], [np.linalg.inv(dense + G.T @ G).diagonal()])
        with recording(tk.Tape()) as tape:
            J = np.sum((tk.array(m) - h) ** 2)
        f = tk.ReducedFunctional(J, tk.Control(m), tape=tape)
        best = tk.minimize(f, inner_product=matrices[0], options={"disp": False})
        assert_same([entries(best)], [h], 1e-6)

    def test_the_example_finds_its_parameters_within_its_error_bars(self, models):
        name = models.__name__.replace("models", "inversion.py")
        with recording(tk.Tape()):
            found = runpy.run_path(str(EXAMPLES / name))
        assert np.all(np.abs(found["best"] - found["truth"]) < 3 * found["deviation"])
        assert np.all(found["deviation"] < 0.1)
