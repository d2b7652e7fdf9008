import gc
import weakref
from functools import partial

import numpy as np
import pyadjoint
import pytest

import tapekit as tk


def kinked(x):
    return x * x if x > 0 else -x


def test_each_sweep_follows_the_branch():
    recordings = []
    f = tk.trace(lambda x: recordings.append(1) or kinked(x), 2.0)
    assert isinstance(f, tk.ReducedFunctional)
    assert (f(3.0), f.derivative(), f.hessian(1.0), len(recordings)) == (9, 6, 2, 1)
    assert (f(-3.0), f.derivative(), f.tlm(2.0), f.hessian(1.0)) == (3, -1, -2, 0)
    assert (f(-1.0), len(recordings)) == (1, 2)
    assert (f(4.0), f.jacobian(), len(recordings)) == (16, 8, 3)


@pytest.mark.parametrize("make", [tk.array, tk.AdjFloat])
def test_the_given_control_stays_the_control(make):
    control = tk.Control(make(2.0))
    f = tk.trace(kinked, control)
    assert f(-3.0) == 3
    assert f.controls[0] is control and float(control.tape_value()) == -3
    for point, sweep, expected in [(5.0, f.derivative, 10), (-5.0, f.jacobian, -1)]:
        control.update(point)
        assert sweep() == expected


def test_a_branch_after_the_output_was_computed_and_a_constant_output():
    def model(x):
        y = x * x
        if y > 4:
            return y
        return x if y > 1 else 1.0

    f = tk.trace(model, 3.0)
    results = [(f(x), f.derivative()) for x in (1.5, 0.5, 1.25, 4.0)]
    assert results == [(1.5, 1), (1, 0), (1.25, 1), (16, 8)]


def test_lists_options_and_writes_into_the_arguments():
    def model(a, s):
        a[0] *= s
        return [np.sum(a[a > 0]), a[a > 0]]

    seen = []
    f = tk.trace(model, [np.array([1.0, 2.0]), 2.0], scale=10, eval_cb_pre=seen.append)
    total, picked = f([np.array([1.0, -2.0]), 3.0])
    assert (total, picked.tolist(), len(seen)) == (30, [30], 1)
    by_a, by_s = f.derivative([1.0, 0.0])
    assert (by_a.tolist(), by_s) == ([30, 0], 10)


def decay(k):
    """Adaptive steps: their number depends on `k`."""
    t, u = 0.0, 1.0
    while t < 1:
        dt = np.minimum(0.1 / k[0], 1 - t)
        u, t = u + dt * (k[1] - k[0] * u), t + dt + 1e-12
    return (u - 0.4) ** 2 + 0.1 * (k[0] - 3) ** 2


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG"])
def test_minimize_with_adaptive_steps(method):
    recordings = []
    f = tk.trace(lambda k: recordings.append(1) or decay(k), tk.Control(tk.array([1.0, 0.0])))
    with pyadjoint.set_working_tape():  # pyadjoint's Newton-CG needs one.
        best = np.asarray(pyadjoint.minimize(f, method=method, tol=1e-12))
    assert len(recordings) > 1
    assert best[0] == pytest.approx(3, abs=1e-4)
    assert decay(best) < 1e-9


def test_old_tapes_are_freed():
    tapes = []

    def model(x):
        tape = tk.get_working_tape()
        tapes.append([weakref.ref(tape), weakref.ref(tape._recorder.store)])
        return kinked(x)

    f = tk.trace(model, 1.0)
    gc.disable()  # Its arrays may be large, and have to go at once.
    try:
        for point in (-1.0, 1.0, -2.0):
            f(point), f.derivative(), f.hessian(1.0)
        alive = [[reference() is not None for reference in pair] for pair in tapes]
    finally:
        gc.enable()
    assert alive == [[False, False]] * 3 + [[True, True]]


def test_a_model_that_fails_at_one_point_works_at_the_next():
    def model(x):
        if x < 0:
            raise ArithmeticError
        return x * x

    f = tk.trace(model, 1.0)
    for attempt in (lambda: f(-1.0), f.derivative):
        with pytest.raises(ArithmeticError):
            attempt()
    assert (f(3.0), f.derivative()) == (9, 6)
    assert not pyadjoint.annotate_tape()


def test_inside_a_recording_it_adds_nothing():
    with tk.push_tape() as tape:
        inner = 2 * tk.array(1.0)
        blocks = len(tape.get_blocks())
        f = tk.trace(kinked, tk.Control(inner))
        assert (f(-2.0), f.derivative(), len(tape.get_blocks())) == (2, -1, blocks)


def test_bad_input():
    with pytest.raises(tk.TapeError, match="returned None"):
        tk.trace(lambda x: None, 1.0)
    with pytest.raises(tk.TapeError, match="shape"):
        tk.trace(kinked, 1.0)(np.ones(2))
    with pytest.raises(tk.TapeError, match="at least one"):
        tk.trace(kinked, [])


def test_with_checkpoints_and_a_primitive():
    from checkpoint_schedules import Revolve

    sine = tk.primitive(np.sin, vjp=lambda g, y, x: g * np.cos(x))

    def model(x, sin=np.sin, steps=iter):
        u = x
        for _ in steps(range(6)):
            u = x * sin(u) if u[0] > 0 else u + x**2
        return np.sum(u)

    def checkpointed(x):
        tape = tk.get_working_tape()
        tape.enable_checkpointing(Revolve(6, 2))
        return model(x, sine, tape.timestepper)

    f, point = tk.trace(checkpointed, np.array([1.0, 2.0])), np.array([-0.4, 1.0])
    assert f(point) == pytest.approx(model(point))
    slopes = [(model(point + h) - model(point - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    assert f.derivative() == pytest.approx(slopes)


def test_each_recording_of_a_compiled_trace_is_compiled():
    def model(x):
        for _ in tk.get_working_tape().timestepper(range(4)):
            x = 0.5 * x if x[0] > 0 else -3 * x
        return x @ x

    f = tk.trace(model, np.array([1.0, 2.0]))
    assert f.compile() is f
    assert f([-8.0, 0.0]) == 9
    assert f.derivative().tolist() == [-2.25, 0]
    assert "Compiled" in f.summary()


def test_an_operator_records_again_after_an_update():
    f = tk.trace(lambda x: x**2 if x[0] > 0 else 3 * x, np.ones(2))
    f.controls[0].update(-np.ones(2))
    assert (f.jacobian_operator() @ np.eye(2)).tolist() == [[3, 0], [0, 3]]


CHANGED = "now computes something else.*Changed since then: .*`{}`"


def test_a_loop_variable_that_has_moved_on_is_refused():
    shots = [tk.trace(lambda x: kinked(x - level), 5.0) for level in (1.0, 2.0)]  # noqa: B023
    assert shots[0](4.0) == 9 and shots[1](0.0) == 2
    with pytest.raises(tk.TapeError, match=CHANGED.format("level")):
        shots[0](0.0)
    assert shots[0](3.0) == 4
    bound = [tk.trace(partial(lambda a, x: kinked(x - a), level), 5.0) for level in (1.0, 2.0)]
    assert [f(0.0) for f in bound] == [1, 2]


@pytest.mark.parametrize("start", [0.0, 1.0, {"x": 1.0}])
@pytest.mark.parametrize("size", [1, 300_000])
def test_data_that_was_overwritten_is_refused(start, size):
    data, is_named = np.ones(size), isinstance(start, dict)
    f = tk.trace(lambda p: np.sum(data * kinked(1 + (p["x"] if is_named else p)) - data), start)
    data[:] = 5
    with pytest.raises(tk.TapeError, match=CHANGED.format("data")):
        f({"x": -2.0} if is_named else -2.0)


def test_a_change_that_the_function_does_not_feel_is_allowed():
    log, data = [], tk.array(1.0)
    f = tk.trace(lambda x: log.append(1) or data * kinked(x), 2.0)
    for point, factor in (-1.0, 2.0), (3.0, 3.0), (-2.0, 4.0):
        log.append("outside")
        tk.Control(data).update(factor)
        assert f(point) == factor * kinked(point)


def test_one_changed_entry_of_a_large_array_is_refused():
    data = np.ones(300_000)
    f = tk.trace(lambda x: data[1] * kinked(x), 2.0)
    data[1] = 5
    with pytest.raises(tk.TapeError, match=CHANGED.format("data")):
        f(-2.0)
