"""A loop that repeats exactly is transformed once, and has no block until someone asks for one."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapekit as tk
from tapekit.errors import BranchError
from tapekit.tape.blocks import OpBlock

X, V = np.linspace(0.3, 0.9, 5), np.array([1.0, -2.0, 0.5, 0.3, -1.0])


def smooth(u, k):
    return u + 0.01 * (np.roll(u, 1) - u) * np.sin(k * u)


def plain_loop(k, steps=range):
    u = k * k
    for _ in steps(600):
        u = smooth(u, k)
    return np.sum(u**3)


def forced_leapfrog(k, steps=range):
    """A new constant in most turns, a state from two turns back, and a running sum."""
    old, u, total = k * 1, k * k, 0.0
    for n in steps(500):
        old, u = u, 2 * u - old - 0.01 * k * np.tanh(u) + 1e-3 * np.sin(n // 2)
        total = total + u[2] * u[3]
    return total / 500


def nested_in_place(k, steps=range):
    u = k * 1
    for _ in steps(30):
        source = 0.01 * np.cos(u) * k
        for _ in range(25):
            u[1:-1] = 0.9 * u[1:-1] + 0.05 * (u[2:] + u[:-2]) + source[1:-1]
            u[0] = u[1] * 0.99
    return np.sum(u * u)


def with_a_history(k, steps=range):
    """Every state is read after the loop, and a dead end lies in each turn."""
    states = [k * k]
    for _ in steps(400):
        states.append(smooth(states[-1], k))
        np.exp(states[-1])
    return np.sum(np.stack(states[::7]) ** 2)


def two_loops(k, steps=range):
    u = k * 1
    for n in steps(700):
        u = smooth(u, k) if n < 350 else u * (1 - 0.001 * k) + 0.001 * np.maximum(u, 0.5)
    return np.sum(u * k)


def with_receivers(k, steps=range):
    """The write differs from turn to turn."""
    u, traces = k * k, k[0] * np.zeros((80, 2))
    for n in steps(80):
        for _ in range(5):
            u = smooth(u, k)
        traces[n] = u[1:3]
    return np.sum(traces**2)


MODELS = [with_receivers, plain_loop, forced_leapfrog, nested_in_place, with_a_history, two_loops]


def slope(model, x, v, h=1e-5):
    return (model(x + h * v) - model(x - h * v)) / (2 * h)


def recorded(model, memory=None):
    with tk.push_tape() as tape:
        if memory:
            tape.enable_checkpointing(memory=memory)
        control = tk.Control(k := tk.array(X))
        J = model(k, lambda n: tape.timestepper(range(n)))
    return tk.ReducedFunctional(J, control)


@pytest.mark.parametrize("memory", [None, "30 kB"])
@pytest.mark.parametrize("model", MODELS)
def test_all_sweeps_at_another_point(model, memory):
    f, x = recorded(model, memory), 1.1 * X[::-1]
    assert_allclose(f.derivative() @ V, slope(model, X, V), rtol=1e-6)
    assert_allclose(f(x), model(x), rtol=1e-13)
    assert_allclose([f.derivative() @ V, f.tlm(V)], slope(model, x, V), rtol=1e-6)
    action = f.hessian(V)
    assert_allclose(action, slope(lambda y: (f(y), f.derivative())[1], x, V, 1e-6), rtol=1e-5)


def test_a_value_inside_follows_the_point_whether_or_not_it_was_read_before():
    with tk.push_tape():
        control, states = tk.Control(k := tk.array(X)), []
        u = k * 1
        for _ in range(900):
            states.append(u := 0.999 * u + 0.001 * np.roll(u, 1))
        f = tk.ReducedFunctional(np.sum(u), control)
    for factor in (2, 3, 4):
        f(factor * X)
        seen = states[450].block_variable.saved_output
        assert_allclose(seen.value, factor * states[450].value)
        with tk.set_working_tape(f.tape):
            inner = tk.ReducedFunctional(states[200 * factor], control)  # Its output is kept now.
        assert_allclose(inner(factor * X), factor * states[200 * factor].value)


def test_a_guard_that_fails_inside_names_its_line_and_its_step():
    with tk.push_tape() as tape:
        control = tk.Control(k := tk.array(1.0))
        u = k * 1
        for _ in tape.timestepper(range(600)):
            u = u + 0.001 * k * np.cos(0 * u)
            if u > 2:
                u = u / 2
        f = tk.ReducedFunctional(u, control)
    # 1.5 * (1 + 0.001 * n) passes 2 at n = 334.
    with pytest.raises(BranchError, match=r"at step 333 \(.*test_long_loops.py:\d+\)"):
        f(1.5)
    assert_allclose([f(1.2), f.derivative()], [1.92, 1.6])


def count(kind):
    return sum(type(each) is kind for each in gc.get_objects())


def test_blocks_are_made_when_someone_asks_and_are_then_as_any():
    gc.collect()
    before, f = count(OpBlock), recorded(plain_loop)
    f(2 * X), f.derivative(), f.hessian(V)
    assert count(OpBlock) == before
    blocks = f.tape.get_blocks()
    assert [len(step) for step in f.tape.timesteps] == [8, *[7] * 598, 9]
    assert [str(block) for block in blocks[1:3]] == ["roll", "subtract"]
    assert blocks[1].get_outputs()[0] is blocks[2].get_dependencies()[0]
    assert blocks[-1].get_outputs() == [f.functional.block_variable]
    with tk.push_tape(), tk.set_working_tape(f.tape):
        f.functional * 2
    assert len(blocks) == 4204 and blocks is f.tape.get_blocks()


def test_pictures_name_the_functions_of_calls_that_have_been_packed():
    def outer(u, k):
        return smooth(smooth(u, k), k)

    with tk.push_tape() as tape:
        u = k = tk.array(X)
        for _ in range(300):
            u = outer(u, k)
    summary = tape.summary()
    assert "outer" in summary and "smooth" in summary and "300" in summary
