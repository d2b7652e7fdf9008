"""The scripts in tests/models record with only their import lines changed, as do the workloads."""

import re
from pathlib import Path

import numpy as np
import pytest

import tapekit as tk
from benchmarks import workloads

SCRIPTS = sorted((Path(__file__).parent.parent / "models").glob("*.py"))


def run(script, taped):
    source, names = script.read_text(), {"__name__": script.stem}
    if taped:
        source = re.sub(r"^(import|from) (numpy|scipy)\b", r"\1 tapekit.\2", source, flags=re.M)
    exec(compile(source, str(script), "exec"), names)
    return names["model"], np.array(names["start"])


def taylor_rates(plain, f, point, v):
    """Of the plain model's remainders, after the first- and the second-order term."""
    value = f(point)
    slope, curvature = np.vdot(f.derivative(), v), np.vdot(f.hessian(v), v)
    assert f.tlm(v) == pytest.approx(slope, rel=1e-9)
    h = 0.5 ** np.arange(4)
    first = np.array([plain(point + size * v) for size in h]) - value - h * slope
    return [np.log2(r[:-1] / r[1:]) for r in (first, first - h**2 * curvature / 2)]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_records_with_other_imports(script):
    plain, start = run(script, taped=False)
    model, _ = run(script, taped=True)
    with tk.push_tape():
        x = tk.array(start)
        J = model(x)
    f = tk.ReducedFunctional(J, tk.Control(x))
    assert J.value == pytest.approx(plain(start), rel=1e-10)
    random = np.random.default_rng(0)
    point = start * random.uniform(0.97, 1.03, start.shape)
    assert f(point) == pytest.approx(plain(point), rel=1e-10)
    assert f(point) != pytest.approx(plain(start), rel=1e-5)
    second, third = taylor_rates(plain, f, point, 0.01 * start * random.random(start.shape))
    assert second == pytest.approx(2, abs=0.1)
    assert third == pytest.approx(3, abs=0.1)


def recorded(model, start):
    with tk.push_tape() as tape:
        x = tk.array(start)
        return tk.ReducedFunctional(model(x, steps=tape.timestepper), tk.Control(x))


def test_wave_equals_the_adjoint_by_hand():
    model, c = workloads.wave(32, 90)
    f, point = recorded(model, c), c + 0.05 * np.sin(np.arange(c.size)).reshape(c.shape)
    value, gradient = workloads.wave_by_hand(point, 90)
    assert f(point) == pytest.approx(value, rel=1e-9)
    assert np.linalg.norm(f.derivative() - gradient) < 1e-9 * np.linalg.norm(gradient)


def test_lorenz96():
    model, x = workloads.lorenz96(100)
    f, point = recorded(model, x), x + 0.3 * np.cos(np.arange(40))
    assert f(point) == pytest.approx(model(point), rel=1e-12)
    second, third = taylor_rates(model, f, point, 0.1 * np.random.default_rng(0).random(40))
    assert second == pytest.approx(2, abs=0.1)
    assert third == pytest.approx(3, abs=0.1)
