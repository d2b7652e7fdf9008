"""Long loops, whose turns share a body that is printed as Python once it has run often."""

import gc
import weakref

import numpy as np
import pytest
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose

import tapekit as tk
from tapekit.backends.interpreter import WORTH_REUSING, Executable
from tapekit.errors import SolveError

TURNS = 48


def aliases(u, x, n):
    same, shifted = u.copy(), u + 0.1
    return np.sin(0.3 * (same + same) - 0.2 * (shifted + u)) + 0.1 * x * x


def writes(u, x, n):
    new = u + 0.0
    new[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
    new[n % 4] = u[0] * x[1]
    return np.sin(new[::-1]) * np.cos(x) + 0.1 * u


def complex_meets_real(u, x, n):
    z = np.exp(1j * u) * x - u
    return 0.5 * (-z).real + 0.1 * (z * z).imag + 0.1 * np.sin(x)


def dry_entries(u, x, n):
    return 0.5 * np.sqrt(np.maximum(u, 0)) * u + 0.3 * np.sin(x) + 0.1 * np.cos(u) * x


def run(step, x, steps=iter):
    u = x
    for n in steps(iter(range(TURNS))):
        u = step(u, x, n)
    return u


def record(step, point, checkpointed):
    with tk.push_tape() as tape:
        if checkpointed:
            tape.enable_checkpointing(Revolve(TURNS, 5))
        x = tk.array(point)
        return tk.ReducedFunctional(run(step, x, tape.timestepper), tk.Control(x))


@pytest.fixture
def printed(monkeypatch):
    """The bodies that run as printed code. Some were printed for an earlier recording."""
    bodies, original = [], Executable.__call__

    def call(self, *arguments):
        bodies.extend([self] if self._printed else [])
        return original(self, *arguments)

    monkeypatch.setattr(Executable, "__call__", call)
    return bodies


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("size", [5, WORTH_REUSING + 1])
@pytest.mark.parametrize("step", [aliases, writes, complex_meets_real, dry_entries])
def test_derivatives_agree_with_differences_and_leave_their_seeds(step, size, checkpointed):
    x, v, w = (
        0.6 * np.sign(np.cos(np.arange(size))) + np.linspace(0, 0.2, size),
        *(np.random.default_rng(0).uniform(-1, 1, (2, size))),
    )
    f, seeds = record(step, x / 2, checkpointed), np.stack([v, w])
    gradients = [(f(x + h * v), f.derivative(w))[1] for h in (1e-6, -1e-6)]
    slope = (run(step, x + 1e-6 * v) - run(step, x - 1e-6 * v)) / 2e-6
    assert_allclose(f(x), run(step, x))
    for _ in range(2):  # The second action reads the cotangents that the first has saved.
        assert_allclose(f.tlm(v), slope, atol=1e-7)
        assert_allclose(f.derivative(w) @ v, w @ slope, atol=1e-6)
        assert_allclose(f.hessian(v, adj_input=w), np.subtract(*gradients) / 2e-6, atol=1e-6)
    assert np.array_equal(seeds, [v, w])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_turns_share_printed_code_which_takes_batches(checkpointed, printed):
    x = np.linspace(0.1, 0.9, 5)
    f = record(aliases, x, checkpointed)
    columns = [run(aliases, x + 1e-20j * unit).imag / 1e-20 for unit in np.eye(5)]
    for _ in range(4):
        assert_allclose(f.jacobian(), np.transpose(columns))
    assert any(len(body.steps) < TURNS for body in printed)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("turn", [2, 23, TURNS - 2])
def test_an_error_in_a_derivative_names_its_line_and_step(turn, checkpointed):
    def step(u, x, n):
        u = np.sin(u) + 0.1 * np.cos(x) * u
        return u + 0.01 * np.linalg.eigvalsh(np.diag(x + np.array([n, 0.0])))[0]

    f = record(step, np.array([0.5, 0.0]), checkpointed)
    for _ in range(5):
        f.derivative()
    f(np.array([0.5, 0.5 + turn]))
    line = step.__code__.co_firstlineno + 2
    with pytest.raises(SolveError, match=rf"(?s)repeated.*step {turn} .*bodies.py:{line}\)"):
        f.derivative()


@pytest.mark.parametrize("turn", [2, 23, TURNS - 2])
def test_an_error_in_a_checkpointed_replay_names_its_line_and_step(turn):
    def step(u, x, n):
        u = np.sin(u) + 0.1 * np.cos(x) * u
        return u + 0.01 * np.linalg.cholesky(np.diag((x - n) ** 2))[0, 0]

    f = record(step, np.array([0.5, 0.5]), checkpointed=True)
    f.derivative()
    line = step.__code__.co_firstlineno + 2
    with pytest.raises(np.linalg.LinAlgError, match=rf"(?s)step {turn} .*bodies.py:{line}\)"):
        f(np.array([0.5, turn]))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_shared_body_does_not_keep_a_model_that_holds_its_functional(checkpointed):
    class Model:
        def __init__(self):
            double = tk.primitive(self.double, vjp=lambda g, y, x: 2 * g)
            with tk.push_tape() as tape:
                if checkpointed:
                    tape.enable_checkpointing(Revolve(3, 1))
                u = x = tk.array(np.ones(3))
                for _ in tape.timestepper(iter(range(3))):
                    u = np.sin(double(u)) + x
                self.functional = tk.ReducedFunctional(np.sum(u), tk.Control(x))

        def double(self, x):
            return 2 * x

    model = Model()
    model.functional.derivative()
    weak = weakref.ref(model)
    del model
    gc.collect()
    assert weak() is None
