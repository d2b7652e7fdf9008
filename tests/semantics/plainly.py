"""Runs a model plain and taped, and compares the two away from the recorded point."""

import numpy as np
import pytest

import tapekit as tk
import tapekit.numpy as tnp


def record(model, x0):
    with tk.push_tape():
        x = tk.array(x0)
        control = tk.Control(x)
        return tk.ReducedFunctional(model(x), control)


def agrees(model, x0=(0.3, -0.7, 1.1, 0.5), x1=None):
    """`model(x, np)` gives an array. Its value and its Jacobian are checked at `x1`."""
    x0 = np.array(x0, float)
    x1 = x0 + 0.05 * np.cos(np.arange(x0.size)).reshape(x0.shape) if x1 is None else np.array(x1)

    def plain(x):
        return np.array(model(np.array(x, float), np), float)

    f = record(lambda x: tnp.asarray(model(x, tnp)), x0)
    assert f.functional.shape == plain(x0).shape
    assert f.functional.value == pytest.approx(plain(x0), rel=1e-12)
    assert f(x1) == pytest.approx(plain(x1), rel=1e-12)
    steps = 1e-6 * np.eye(x0.size).reshape(-1, *x0.shape)
    columns = np.stack([(plain(x1 + step) - plain(x1 - step)) / 2e-6 for step in steps], -1)
    expected = columns.reshape(plain(x0).shape + x0.shape)
    assert f.jacobian() == pytest.approx(expected, rel=1e-6, abs=1e-8)
    gradient = columns.reshape(-1, *x0.shape).sum(0)
    assert f.derivative() == pytest.approx(gradient, rel=1e-6, abs=1e-7)
    return f
