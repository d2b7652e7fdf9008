"""A long Python loop is compiled as a scan, where that is the same program."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tape import test_long_loops as loops

import tapekit as tk
from tapekit.compile import rolling
from tapekit.errors import BranchError
from tapekit.sweeps import periods

X, V = loops.X, loops.V


@pytest.fixture(autouse=True)
def shorter_loops_too(monkeypatch):
    monkeypatch.setattr(rolling, "_FEWEST_NODES", 0)


def pulse_that_ends(k, steps=range):
    """Its late constants are all the same zero, which the step also uses."""
    pulse, u = np.maximum(0, np.sin(np.arange(700) / 50)) * (np.arange(700) < 400), k * 1
    for n in steps(700):
        u = 0.995 * u + 0.01 * pulse[n] * np.sin(k * u + 0.0)
    return np.sum(u * u)


def data_in_each_step(k, steps=range):
    data, u, misfit = np.random.default_rng(0).normal(size=(600, 5)), k * 1, 0.0
    for n in steps(600):
        u = loops.smooth(u, k)
        misfit = misfit + np.sum((u - data[n]) ** 2) / 600
    return misfit


def long_steps_with_a_lag(k, steps=range):
    """One step is a period, and it reads the state of two steps before."""
    old, u = k * 1, k * k
    for _ in steps(20):
        new = u
        for _ in range(30):
            new = loops.smooth(loops.smooth(new, k), u)
        old, u = u, 0.5 * new + 0.5 * old
    return np.sum(u * old)


def shots(k, steps=range):
    total = 0.0
    for shot in range(3):
        u = k * (1 + shot)
        for _ in range(500):
            u = loops.smooth(u, k)
        total = total + np.sum(np.cos(u))
    return total


def complex_state(k, steps=range):
    u = k + 0.5j
    for _ in steps(600):
        u = u * np.exp(0.002j * k * (u * np.conj(u)).real)
    return np.sum(u.real**2)


def reads_one_in_the_middle(k, steps=range):
    u, middle = k * 1, None
    for n in steps(800):
        u = loops.smooth(u, k)
        middle = u if n == 400 else middle
    return np.sum(u * middle)


ROLLED = [
    loops.plain_loop,
    loops.forced_leapfrog,
    loops.nested_in_place,
    pulse_that_ends,
    data_in_each_step,
    long_steps_with_a_lag,
    shots,
    complex_state,
]


def is_rolled(f):
    return bool(f._path.builds.get(f._path).turns)


@pytest.mark.parametrize(
    "model", [*ROLLED, loops.with_a_history, loops.two_loops, reads_one_in_the_middle]
)
def test_all_sweeps_are_those_of_the_interpreter(model):
    f, g, x = loops.recorded(model).compile(), loops.recorded(model), 1.1 * X[::-1]
    assert is_rolled(f) or model not in ROLLED
    assert_allclose([f(x), g(x)], model(x), rtol=1e-11)
    assert_allclose(f.derivative(), g.derivative(), rtol=1e-9)
    assert_allclose(f.tlm(V), loops.slope(model, x, V), rtol=1e-6)
    assert_allclose(f.hessian(V), g.hessian(V), rtol=1e-8)
    assert "ran again" not in f.summary()


def test_the_summary_counts_all_turns():
    summary = loops.recorded(loops.plain_loop).compile().summary()
    assert "Compiled: 4,203 of 4,203 blocks fused" in summary
    parts = re.findall(r"fused: (\d+) blocks? .* run (\d+) time", summary)
    assert sum(int(blocks) * int(runs) for blocks, runs in parts) == 4203


@pytest.mark.parametrize("start", [1.3, 1.5, 1.9])
def test_a_guard_holds_in_each_turn(start):
    def model(k):
        u = k * 1
        for _ in range(600):
            u = u + 0.001 * k * np.cos(0 * u)
            if u > 2:
                u = u / 2
        return u

    with tk.push_tape():
        control = tk.Control(k := tk.array(1.0))
        f = tk.ReducedFunctional(model(k), control).compile()
    assert is_rolled(f)
    with pytest.raises(BranchError):
        f(start)
    assert_allclose([f(1.2), f.derivative()], [1.92, 1.6])


def random_loop(seed):
    """Its step reads states of several ages, old values, and constants that change or repeat."""
    plan = np.random.default_rng(seed)
    picks, count = plan.integers(1000, size=(plan.integers(2, 6), 3)), plan.integers(20, 50)
    table, kept = plan.integers(3, size=count) / 4, plan.integers(count, size=plan.integers(2))
    swaps = plan.integers(count) if seed % 3 == 0 else count

    def model(k, steps=range):
        fixed, seen = np.cos(k), []
        states = [k * 1, k * k, np.full(5, 0.5)]
        for n in steps(count):
            first, second = (k, fixed) if n < swaps else (fixed, k)
            pool = [*states, first, second, table[n] + 0 * X, 0.25 + 0 * X, np.sin(n * X)]
            for kind, a, b in picks:
                u, v = pool[-1 - a % 2] * states[a % 3], pool[b % len(pool)]
                pool.append([np.sin(u + v), 0.5 * (np.roll(u, 1) + v), np.tanh(u * v)][kind % 3])
            states = [0.5 * (pool[-1] + states[0] * k), *states[:2]]
            seen += [states[0]] * (n in kept)
        return np.sum(np.sin(sum(seen, states[0] + states[2])) * k)

    return model


@pytest.mark.parametrize("seed", range(8))
def test_random_loops(seed, monkeypatch):
    monkeypatch.setattr(periods, "_SHORTEST", 8)
    model, x = random_loop(seed), 1.1 * X[::-1]
    f, g = loops.recorded(model).compile(), loops.recorded(model)
    assert_allclose([f(x), g(x)], model(x), rtol=1e-11)
    assert_allclose([f.derivative() @ V, g.derivative() @ V], loops.slope(model, x, V), 1e-6, 1e-8)
    assert_allclose(f.hessian(V), g.hessian(V), 1e-8, 1e-11)
