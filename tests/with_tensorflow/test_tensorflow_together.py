"""Whole programs with TensorFlow present, and without it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from bridge_oracles import assert_taylor_rates, temperature
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tapekit as tk
from tapekit.tensorflow import call

ROOT = Path(__file__).parents[2]


def true_law(T):
    return 2 / (1 + T)


def misfit(evaluate, start):
    data = temperature(true_law)
    with tk.push_tape():
        weights = [tk.array(w) for w in start]
        T = temperature(lambda T: np.exp(evaluate(T.reshape(-1, 1), weights)).reshape(T.shape))
        return tk.ReducedFunctional(np.sum((T - data) ** 2), [tk.Control(w) for w in weights])


def test_a_law_inside_a_newton_solve(network):
    model, rng = network(), np.random.default_rng(0)
    start = model.get_weights()
    f = misfit(lambda T, w: call(model, T, weights=w), start)
    oracle = misfit(lambda T, w: np.tanh(T @ w[0] + w[1]) @ w[2] + w[3], start)
    assert_taylor_rates(f, oracle, start, rng)


def test_a_network_recovers_a_conductivity(network):
    model = network()
    f = misfit(lambda T, w: call(model, T, weights=w), model.get_weights())
    T = np.linspace(0, temperature(true_law).max(), 50)[:, None]

    def error():
        return np.max(abs(np.exp(model(T)) / true_law(T) - 1))

    assert error() > 0.3
    model.set_weights(tk.minimize(f, "BFGS", tol=1e-5, options={"disp": False}))
    assert error() < 0.05


def test_a_large_solve_stays_sparse():
    """Its dense Jacobian would take 80 GB."""
    with tk.push_tape():
        a = tk.array(2.0)
        u = tk.solve_nonlinear(lambda u: call(lambda u, a: tf.exp(u) - a, u, a), np.zeros(100_000))
        assert tk.compute_gradient(np.mean(u), tk.Control(a)) == pytest.approx(0.5)


def test_the_graph_and_the_curves_are_written(network, tmp_path):
    with tk.push_tape():
        x = tk.array([[1.0]])
        J = np.sum(call(network(), x) ** 2 + x**2)
    f = tk.ReducedFunctional(J, tk.Control(x))
    f.visualise(str(tmp_path / "graph"))
    (events,) = (tmp_path / "graph").rglob("events.*")
    nodes = EventAccumulator(str(events)).Reload().Graph().node
    assert any("law" in node.name for node in nodes)
    tk.minimize(f, logdir=tmp_path / "fit", options={"disp": False})
    runs = [EventAccumulator(str(p)).Reload() for p in (tmp_path / "fit").rglob("events.*")]
    assert any(run.Tags()["scalars"] or run.Tags()["tensors"] for run in runs)


def run(program, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "program.py"]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)


def test_one_thread_raises_and_does_not_hang(tmp_path, monkeypatch):
    program = """
import tensorflow as tf, tapekit as tk
tf.config.threading.set_inter_op_parallelism_threads(1)
with tk.push_tape():
    x = tk.array(1.0)
    f = tk.ReducedFunctional(tk.tensorflow.call(tf.sin, x), tk.Control(x))
tf.function(tk.tensorflow.as_function(f))(2.0)
"""
    assert "needs two threads" in run(program, tmp_path, monkeypatch).stderr
