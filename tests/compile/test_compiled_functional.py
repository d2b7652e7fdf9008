"""A compiled functional beside the interpreter, other functionals, foreign blocks and errors."""

import gc
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from checkpoint_schedules import MultistageCheckpointSchedule, NoneCheckpointSchedule
from comparing import assert_close, assert_same_sweeps, check, executable, functional

import tapekit as tk
from tapekit.scipy import sparse

sys.path.insert(0, str(Path(__file__).parent.parent / "tape"))
import own_types

pytestmark = pytest.mark.usefixtures("emulated")

X0 = np.array([0.3, -0.5, 0.8, 0.1, -0.2, 0.6])
SCHEDULES = [None, {"schedule": MultistageCheckpointSchedule(5, 1, 1)}]
LAPLACIAN = sparse.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(6, 6)).tocsc()

cube = tk.primitive(
    lambda x: x**3,
    vjp=lambda g, y, x: 3 * x * x * g,
    jvp=lambda t, y, x: 3 * x * x * t,
    hvp=lambda g, t, y, x: 6 * x * g * t,
)


def through_block(u, kind, block_type=own_types.Layer):
    if not isinstance(u, tk.Array):
        return np.sin(np.sin(u))
    inner, _ = own_types.sine(u, kind, block_type)
    return own_types.sine(inner, "array")[0]


BETWEEN = {
    "solve": lambda u, x: sparse.linalg.spsolve(LAPLACIAN + sparse.diags_array(x * x), u),
    "complex": lambda u, x: np.arctan(np.fft.fft(u) / 9).real,
    "sort": lambda u, x: np.sort(u) + u[np.argsort(x)],
    "primitive": lambda u, x: cube(u),
    "foreign": lambda u, x: through_block(u, "array"),
    "foreign type": lambda u, x: through_block(u, "vector"),
}


def stepping(between):
    def model(x, np, steps):
        u, k, total = x, np.exp(0.1 * x), 0.0
        for _ in steps(range(5)):
            v = np.sin(u) * k + 0.1 * np.roll(u, 1) - 0.2 * u * u + 0.1 * x
            u = 0.5 * between(v, x) * np.cos(v) + 0.2 * u
            total = total + np.sum(u * v) * np.mean(k * u)
        return total

    return model


@pytest.mark.parametrize("checkpointing", SCHEDULES)
@pytest.mark.parametrize("name", BETWEEN)
def test_what_cannot_be_compiled_runs_between_kernels(name, checkpointing):
    f = check(stepping(BETWEEN[name]), X0, checkpointing)
    assert "  fused:" in f.summary()
    assert "  not fused:" in f.summary()


def test_hessian_actions_follow_the_weights_and_the_point():
    model = stepping(BETWEEN["solve"])
    f, reference = functional(model, X0).compile(), functional(model, X0)
    for point, weight in [(None, 1.0), (None, 1.0), (None, 2.0), (X0 / 2, 2.0), (None, 2.0)]:
        if point is not None:
            f(point), reference(point)
        found, expected = (g.hessian(X0, 0.5, adj_input=weight) for g in (f, reference))
        assert_close(found, expected)


def two_controls():
    with tk.push_tape():
        x, p = tk.array(X0), tk.array(0.7)
        u = start = np.sin(x) * p
        for _ in range(20):
            u = u + 0.1 * p * np.roll(u, 1) * np.cos(u)
        first = np.sum(u * u)
    return x, p, start, u, first


def test_functionals_that_share_a_tape_share_its_point():
    def results(compiling):
        x, p, start, u, first = two_controls()
        f = tk.ReducedFunctional([first, u, x], [tk.Control(x), tk.Control(p)], scale=2)
        g = tk.ReducedFunctional(first, tk.Control(p))
        inner = tk.ReducedFunctional(first, [tk.Control(start), tk.Control(x)])
        for each in (f, inner) if compiling else ():
            assert each.compile() is each
        weights = [1.0, X0, X0]
        yield f.derivative(weights)
        yield f([2 * X0, 0.4])
        yield [g.derivative(), tk.Control(u).tape_value().value]
        yield [g(0.9)]
        yield f.derivative(weights)
        yield [inner([X0, 3 * X0]), *inner.derivative()]
        yield f.tlm([X0, 1.0])
        tk.Control(x).update(tk.array(-X0))
        yield f.hessian([X0, 1.0])
        yield [block for row in f.jacobian() for block in row]
        yield [block.toarray() for row in f.jacobian(sparse=True) for block in row]
        yield [g.derivative(), *inner.derivative()]

    for found, expected in zip(results(True), results(False), strict=True):
        for a, b in zip(found, expected, strict=True):
            assert_close(a, b)


def test_derivative_components_and_fresh_results():
    x, p, _, u, first = two_controls()
    controls = [tk.Control(x), tk.Control(p)]
    f = tk.ReducedFunctional(first, controls, derivative_components=[1]).compile()
    f([X0, 0.5])
    assert_close(f.derivative()[1], tk.ReducedFunctional(first, controls).derivative()[1])
    g = tk.ReducedFunctional(u, controls[0]).compile()
    earlier = [g(X0), g.derivative(X0), g.tlm(X0), g.hessian(X0)]
    copies = [np.array(result) for result in earlier]
    g(2 * X0), g.derivative(-X0), g.tlm(-X0), g.hessian(-X0)
    np.testing.assert_array_equal(earlier, copies)


@pytest.mark.parametrize("checkpointing", SCHEDULES)
def test_a_flipped_branch_names_its_line_and_leaves_no_wrong_derivative(checkpointing):
    def model(x, np, steps):
        for _ in steps(range(5)):
            x = 0.9 * np.sin(x) if x[0] > 0 else -x
        return np.sum(x)

    f = functional(model, X0, checkpointing).compile()
    line = model.__code__.co_firstlineno + 2
    for call in (lambda: f(-X0), f.derivative, lambda: f.tlm(X0), lambda: f.hessian(X0)):
        with pytest.raises(tk.TapeError, match=rf"(?s)another path.*functional.py:{line}"):
            call()
    assert_same_sweeps(f, functional(model, X0), 2 * X0)


def test_an_error_between_kernels_names_its_block_and_the_next_call_is_right():
    def picky(x):
        if x[0] > 5:
            raise KeyboardInterrupt if x[0] > 50 else ValueError("too large")
        return x

    same = tk.primitive(picky, vjp=lambda g, y, x: g, jvp=lambda t, y, x: t, hvp=lambda *_: 0 * X0)
    model = stepping(lambda u, x: same(u))
    f = functional(model, X0).compile()
    with pytest.raises(ValueError, match=r"(?s)too large.*picky"):
        f(np.array([0, 0, 0, 0, 0, 70.0]))
    with pytest.raises(ValueError, match="too large"):
        f.derivative()
    with pytest.raises(KeyboardInterrupt):
        f(np.array([0, 0, 0, 0, 0, 700.0]))
    assert_same_sweeps(f, functional(model, X0), 2 * X0)


def test_numpy_raises_where_it_was_asked_to():
    f = functional(lambda x, np, steps: np.sum(np.log(x) * x), np.ones(2)).compile()
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        f([1.0, -1.0])


def test_a_schedule_without_a_pass_back_still_replays():
    model = stepping(lambda u, x: u)
    f = functional(model, X0, {"schedule": NoneCheckpointSchedule()}).compile()
    assert_close(f(2 * X0), model(2 * X0, np, iter))
    with pytest.raises(tk.TapeError, match="no pass back"):
        f.derivative()


def test_checkpointing_bounds_the_buffers():
    def model(x, np, steps):
        for _ in steps(range(300)):
            x = x + 0.1 * np.sin(np.roll(x, 1)) * x
        return np.sum(x)

    x0, field = np.linspace(0, 1, 10_000), 80_000
    schedule = {"schedule": MultistageCheckpointSchedule(300, 6, 0)}
    assert executable(functional(model, x0).compile()).memory.nbytes > 300 * field
    assert executable(functional(model, x0, schedule).compile()).memory.nbytes < 16 * field
    assert (
        executable(functional(model, x0, {"memory": 30 * field}).compile()).memory.nbytes
        < 30 * field
    )


def test_kernels_that_would_exceed_a_budget_give_way_to_the_interpreter():
    def model(x, np, steps):
        for _ in steps(range(30)):
            x = x + 0.1 * np.sin(np.roll(x, 1)) * x
        return np.sum(x)

    x0, outcomes = np.linspace(0, 1, 20), set()
    for budget in range(3000, 7000, 500):
        f = functional(model, x0, {"memory": budget}).compile()
        assert_same_sweeps(f, functional(model, x0), 0.9 * x0, second_order=False)
        outcomes.add(gives_way := "would exceed the memory budget" in f.summary())
        assert gives_way or executable(f).memory.nbytes <= budget
    assert outcomes == {True, False}


def test_rounds_take_no_memory_and_the_buffers_go_with_the_functional():
    f = functional(stepping(BETWEEN["solve"]), X0).compile()

    def rounds():
        for _ in range(10):
            f(X0), f.derivative()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -rounds() + rounds() < 20_000
    finally:
        tracemalloc.stop()
    memory = weakref.ref(executable(f).memory)
    f = None
    assert memory() is None


def test_profile_and_check_still_see_each_block():
    f = functional(stepping(lambda u, x: u), X0).compile()
    f(2 * X0)
    assert "roll" in str(f.profile())
    f(3 * X0)
    assert not f.check()


def test_adjfloat_and_placeholders_stay_with_the_interpreter():
    from pyadjoint.placeholder import Placeholder

    with tk.push_tape():
        a, b = tk.AdjFloat(2.0), tk.AdjFloat(3.0)
        y = np.sum(np.sin(tk.array(X0) * (a * a)) ** 2)
    f = tk.ReducedFunctional(y, tk.Control(a)).compile()
    assert_close(f(3.0), np.sum(np.sin(9 * X0) ** 2))
    assert_close(f.derivative(), np.sum(np.sin(18 * X0) * 6 * X0))
    assert "AdjFloat" in f.summary()
    with tk.push_tape():
        link = Placeholder(b)
        y = a * b
    f = tk.ReducedFunctional(y, tk.Control(a)).compile()
    link.set_value(tk.AdjFloat(5.0))
    assert f(2.0) == 10
    assert "Placeholder" in f.summary()


@pytest.mark.parametrize("checkpointing", SCHEDULES)
def test_a_branch_on_a_leaf_that_is_no_control_is_still_guarded(checkpointing):
    gain = tk.array(0.5)

    def model(x, np, steps):
        for _ in steps(range(5)):
            x = gain * np.sin(x) if gain > 0 else -x
        return np.sum(x)

    f = functional(model, X0, checkpointing).compile()
    f(X0)
    tk.Control(gain).update(tk.array(-0.5))
    for call in (f.derivative, lambda: f(X0)):
        with pytest.raises(tk.TapeError, match="another path"):
            call()


def test_a_nan_of_the_kernels_own_making_is_retried_beside_foreign_blocks():
    def model(x, np, steps):
        x = through_block(x, "array")
        u = np.floor(x * x)  # Zero, without a tangent. The first turn still shares its code.
        for _ in steps(range(6)):
            u = 0.5 * np.sqrt(u) + x * x + 0.1 * np.roll(u, 1)
        return np.sum(u)

    f = functional(model, X0).compile()
    assert_same_sweeps(f, functional(model, X0), 1.1 * X0)
    assert executable(f).retries > 0


def test_a_control_that_is_left_out_needs_no_rule_between_kernels():
    no_rule = tk.primitive(np.cos)
    with tk.push_tape():
        x, p = tk.array(X0), tk.array(X0)
        u, k = x, no_rule(p)
        for _ in range(5):
            u = u + 0.1 * k * u
        y = np.sum(u)
    f = tk.ReducedFunctional(y, [tk.Control(x), tk.Control(p)], derivative_components=[0])
    f.compile()([X0, 2 * X0])
    assert_close(f.derivative()[0], (1 + 0.1 * np.cos(2 * X0)) ** 5)


def test_a_control_in_the_set_up_keeps_the_value_that_it_is_given():
    def model(x, rate, steps):
        u, gain = x, np.exp(x)
        for _ in steps(range(5)):
            u = np.sin(u) + 0.1 * rate * gain
        return np.sum(u * u)

    with tk.push_tape() as tape:
        tape.enable_checkpointing(MultistageCheckpointSchedule(5, 2, 0))
        x = tk.array(X0)
        rate = np.cos(x)
        cost = model(x, rate, lambda steps: tape.timestepper(iter(steps)))
    f = tk.ReducedFunctional(cost, [tk.Control(x), tk.Control(rate)]).compile()
    assert f([X0 / 2, X0]) == pytest.approx(model(X0 / 2, X0, iter))
    ahead, behind = (model(X0 / 2, X0 + step, iter) for step in (1e-6, -1e-6))
    assert np.sum(f.derivative()[1]) == pytest.approx((ahead - behind) / 2e-6)
