"""Checkpointing through solves, and through programs with views and writes."""

import weakref

import numpy as np
import programs
import pytest
import scipy.sparse.linalg
from checkpoint_schedules import Revolve, SingleDiskStorageSchedule
from test_checkpointing import SCHEDULES, assert_same, record

import tapekit as tk
from tapekit.scipy import sparse

SIZE, STEPS = 12, 14
X0, X1, V = np.random.default_rng(0).uniform(0.5, 1, (3, SIZE))
LAPLACE = sparse.diags_array(
    [-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIZE, SIZE), format="csc"
)
IDENTITY = sparse.eye_array(SIZE, format="csc")


class Counting:
    """SciPy's solver, which counts its factorisations: all so far, and the most alive at once."""

    def __init__(self):
        self.alive, self.made, self.most = weakref.WeakSet(), 0, 0

    def setup(self, matrix):
        factor = Factor(matrix)
        self.alive.add(factor)
        self.made, self.most = self.made + 1, max(self.most, len(self.alive))
        return factor


class Factor:
    def __init__(self, matrix):
        self.lu = scipy.sparse.linalg.splu(matrix.tocsc())

    def solve(self, b):
        return self.lu.solve(b)

    def solve_transposed(self, b):
        return self.lu.solve(b, "T")


def one_matrix(solver):
    def model(x, steps):
        A, u = IDENTITY + sparse.diags_array(x) @ LAPLACE, x
        for _ in steps(range(STEPS)):
            u = sparse.linalg.spsolve(A, u + 0.1 * u * u, solver=solver)
        return np.sum(u * u)

    return model


def matrix_for_each_step(solver):
    def model(x, steps):
        u = x
        for _ in steps(range(STEPS)):
            u = sparse.linalg.spsolve(
                IDENTITY + sparse.diags_array(u * x) @ LAPLACE, u, solver=solver
            )
        return np.sum(u * u)

    return model


def plain_matrix_for_each_step(solver):
    def model(x, steps):
        for i in steps(range(STEPS)):
            x = sparse.linalg.spsolve(IDENTITY + 0.1 * i * LAPLACE, np.sin(x), solver=solver)
        return np.sum(x * x)

    return model


def newton_for_each_step(solver):
    def model(x, steps):
        u = x
        for _ in steps(range(STEPS)):
            u = tk.solve_nonlinear(
                lambda w, old=u: w - old + 0.1 * (LAPLACE @ w + x * w**3), u, solver=solver
            )
        return np.sum(u * u)

    return model


@pytest.mark.parametrize("schedule", [Revolve(STEPS, 3), SingleDiskStorageSchedule()])
def test_the_factorisation_of_a_constant_matrix_is_kept(schedule):
    solver = Counting()
    f = record(one_matrix(solver), X0, schedule)
    assert_same(f, record(one_matrix(None), X0), X1, V)
    assert solver.made == 2  # One for each point.


@pytest.mark.parametrize(
    "model", [matrix_for_each_step, plain_matrix_for_each_step, newton_for_each_step]
)
def test_factorisations_of_single_steps_are_dropped(model):
    solver = Counting()
    assert_same(record(model(solver), X0, Revolve(STEPS, 3)), record(model(None), X0), X1, V)
    assert solver.most < STEPS / 2


def test_a_warm_start_is_refused():
    def model(x, steps):
        for _ in steps(range(2)):
            x = tk.solve_nonlinear(lambda w, old=x: w**3 + w - old, X0, warm_start=True)
        return np.sum(x)

    with pytest.raises(tk.TapeError, match="warm_start"):
        record(model, X0, Revolve(2, 1))
    f = record(model, X0)
    f.tape.enable_checkpointing(Revolve(2, 1))
    with pytest.raises(tk.TapeError, match="warm_start"):
        f(X1)


def test_the_summary_shows_the_schedule_and_what_cannot_be_dropped():
    def model(x, steps):
        for i in steps(range(5)):
            x = np.sin(x) + np.linspace(0, i + 1, 1000)
        return np.sum(x)

    f = record(model, np.ones(1000), Revolve(5, 2))
    text = f.summary()
    assert "Revolve over 5 steps" in text
    assert "2 in RAM and 0 on disk, of up to 8 kB each" in text
    assert "40 kB of plain arrays" in text
    assert "run 11 forward steps" in text


@pytest.mark.parametrize("seed", range(40))
def test_programs_with_views_and_writes(seed):
    program = programs.generate(seed, n_statements=8, n_steps=7, branches=False)
    schedule = list(SCHEDULES.values())[seed % len(SCHEDULES)](7)

    def model(x, steps):
        return program.model(x, tk.numpy, steps)

    f, reference = record(model, program.x0, schedule), record(model, program.x0)
    assert_same(f, reference, program.point(seed), program.point(seed + 1))
