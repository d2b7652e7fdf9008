"""`scan`, against differences of the plain Python loop and against that loop on the tape."""

import itertools
import math
import pickle
import queue
import random
import sys
import tracemalloc
from collections import Counter
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import scipy.sparse
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose
from scan_models import ELSEWHERE, MODELS, POINT, TABLE, python_scan, recorded

import tapekit as tk
import tapekit.numpy as np
from tapekit.errors import BranchError, InputError, SolveError, UnsupportedError
from tapekit.ir.scan import Bound
from tapekit.sweeps.scans import Loop

V = numpy.array([0.5, -1, 0.3, 0.8, -0.4])
close = partial(assert_allclose, rtol=1e-8, atol=1e-10)
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def differences(function, point, h=1e-6):
    steps = h * numpy.eye(len(point))
    return numpy.stack([(function(point + d) - function(point - d)) / (2 * h) for d in steps], -1)


@each_model
def test_values_and_jacobians_are_those_of_the_plain_loop(model):
    def plain(m):
        return numpy.asarray(model(python_scan, np.array(m)))

    close(model(tk.scan, np.array(POINT)), plain(POINT))
    f = recorded(model, is_scalar=False)
    for point in POINT, ELSEWHERE:
        if point is ELSEWHERE:
            close(f(point), plain(point))
        J = f.jacobian()
        assert_allclose(J, differences(plain, point), rtol=1e-5, atol=1e-7)
        close(f.jacobian(sparse=True).toarray(), J)
        close(f.tlm(V), J @ V)
        close(f.derivative(adj_input=numpy.ones(len(J))), J.sum(axis=0))


@each_model
@pytest.mark.parametrize("checkpointing", [{}, {"memory": "1 GB"}], ids=["", "snapshots"])
def test_higher_derivatives_are_those_of_the_taped_loop(model, checkpointing, monkeypatch):
    if checkpointing:  # These loops are too short to need snapshots.
        monkeypatch.setattr(Loop, "bound", lambda self, on: on and Bound(2, 2))
    f, loop = recorded(model, **checkpointing), recorded(model, python_scan)
    close(f.derivative(), loop.derivative())
    close(f(ELSEWHERE), loop(ELSEWHERE))
    close(f.tlm(V), loop.tlm(V))
    close(f.hessian(V), loop.hessian(V))
    close(tk.hessian(f)(POINT), tk.hessian(loop)(POINT))
    third = [tk.grad(lambda m, g=g: V @ tk.hessian(g)(m) @ V)(POINT) for g in (f, loop)]
    assert_allclose(*third, rtol=1e-7, atol=1e-9)


@each_model
def test_a_pickle_has_the_same_derivatives(model):
    f = recorded(model)
    f.hessian(V)
    copy = pickle.loads(pickle.dumps(f))
    close(copy(ELSEWHERE), f(ELSEWHERE))
    close(copy.derivative(), f.derivative())
    close(copy.hessian(V), f.hessian(V))


def gradient(function, point=POINT):
    return tk.grad(lambda m: np.sum(function(m)))(point)


# Recorded once


def test_neither_the_calls_nor_the_blocks_grow_with_the_length():
    def count(length):
        calls, tally, n, counts = [], {"n": 0}, 0, SimpleNamespace(steps=0)

        def step(u, _):
            nonlocal n
            n += 1
            counts.steps += 1
            calls.append(u.shape)
            tally["n"] += 1
            return 0.999 * u, None

        f = recorded(lambda scan, m: scan(step, m, length=length)[0], is_scalar=False)
        close(f.jacobian(), 0.999**length * numpy.eye(5))
        return len(calls), tally["n"], len(f.tape.get_blocks())

    assert count(3) == count(1000) == (2, 2, 1)


def test_with_nothing_taped_it_is_the_plain_loop():
    def step(u, i):
        seen.append(int(i))
        return (u + math.sin(i) if i % 2 else u), TABLE[i, 0]

    for recording in nullcontext(), tk.push_tape():
        seen = []
        with recording:
            last, ys = tk.scan(step, 0.0, range(4))
        assert (last, seen) == (math.sin(1) + math.sin(3), [0, 1, 2, 3])
        assert type(ys) is numpy.ndarray and ys.tolist() == TABLE[:4, 0].tolist()


@pytest.mark.parametrize("length", [0, 1])
def test_no_turn_and_one(length):
    def model(m):
        last, ys = tk.scan(lambda u, x: (u * m * x, {"y": u}), m, 2 * np.ones((length, 5)))
        assert ys["y"].shape == (length, 5)
        return last

    close(gradient(model), 4 * POINT if length else 1)


def test_a_trace_takes_named_parameters_into_a_scan():
    def model(p):
        def step(s, _):
            return {"v": s["v"] - p["k"] * s["x"], "x": s["x"] + s["v"]}, None

        return tk.scan(step, {"x": p["start"], "v": 0}, length=2)[0]["x"]

    f = tk.trace(model, {"k": 0.0, "start": 1.0})
    assert f({"k": 0.5, "start": 3.0}) == 1.5
    assert f.derivative() == {"k": -3.0, "start": 0.5}


def test_floats_of_pyadjoint_and_narrow_types():
    with tk.push_tape():
        a = tk.AdjFloat(2.0)
        start, xs = numpy.float32(1), numpy.ones(3, numpy.int8)
        J = tk.scan(lambda u, x: (u * (a * 2) * x, None), start, xs)[0]
    assert tk.compute_gradient(J, tk.Control(a)) == 96


def test_results_may_be_written_into_and_be_controls():
    with tk.push_tape():
        m = tk.array(POINT)
        u, ys = tk.scan(lambda u, _: (u * u, u), m, length=2)
        control = tk.Control(ys)
        u[0] = 0
        J = np.sum(u) + np.sum(ys**2)
    f = tk.ReducedFunctional(J, [tk.Control(m), control])
    by_m, by_ys = f.derivative()
    close(by_m, [0, *4 * POINT[1:] ** 3])
    close(by_ys, 2 * numpy.array([POINT, POINT**2]))


# Steps that are not the same in every turn


class Clock:
    count = 0

    def tick(self):
        self.count += 1
        return self.count

    def step(self, u, _):
        return (2 * u if self.tick() == 50 else u), None


def steps_with_memory(m):
    n, t, total, seen, buffer = 0, 0.0, 0 * m, [], numpy.zeros(1)
    twin = seen
    numbers, rng, items = itertools.count(), numpy.random.default_rng(0), iter(range(100))

    def counter(u, _):
        nonlocal n
        n += 1
        return u * n, None

    def late_counter(u, _):
        nonlocal n
        n += 1
        return (2 * u if n == 50 else u), None

    def counter_in_a_test(u, _):
        nonlocal n
        return (2 * u if (n := n + 1) == 50 else u), None

    def counter_as_an_index(u, _):
        nonlocal n
        n += 1
        u[n // 50] += 1
        return u, None

    def with_two_names(u, _):
        seen.append(1)
        return (2 * u if len(twin) > 50 else u), None

    def clock_read_afterwards(u, _):
        nonlocal t
        t += 0.1
        return u, None

    def taped_sum(u, _):
        nonlocal total
        total = total + m
        return u, None

    def growing(u, _):
        seen.append(1)
        return (2 * u if len(seen) > 50 else u), None

    def plain_buffer(u, _):
        buffer[0] += 1
        return (2 * u if buffer[0] > 50 else u), None

    def taped_buffer(u, _):
        total[0] += m[0]
        return u, None

    return {
        "n": [counter, late_counter, counter_in_a_test, counter_as_an_index],
        "t": [clock_read_afterwards],
        "total": [taped_sum, taped_buffer],
        "seen": [growing, with_two_names],
        "buffer": [plain_buffer],
        "count": [Clock().step, partial(Clock.step, Clock())],
        "numbers": [lambda u, _: (u * (1 + next(numbers) // 50), None)],
        "items": [lambda u, _: (u * (1 + next(items) // 50), None)],
        "rng": [
            lambda u, _: (u + rng.normal(), None),
            lambda u, _: (2 * u if rng.random() < 1e-3 else u, None),
        ],
        "rand": [lambda u, _: (2 * u if np.random.rand() < 1e-9 else u, None)],
        "random": [lambda u, _: (2 * u if random.random() < 1e-9 else u, None)],
    }


def test_a_step_that_changes_python_state_is_refused():
    with tk.push_tape():
        for name, steps in steps_with_memory(m := tk.array(POINT)).items():
            for step in steps:
                with pytest.raises(UnsupportedError, match=f"changes `{name}`.*into the carry"):
                    tk.scan(step, m, length=100)


def test_an_object_in_the_carry_is_python_state():
    def step(state, _):
        state.u = state.u * m
        return state, None

    with tk.push_tape(), pytest.raises(UnsupportedError, match="changes `u`"):
        m = tk.array(POINT)
        tk.scan(step, SimpleNamespace(u=2 * m), length=3)


def test_an_error_that_the_step_would_catch_is_not_missed():
    def step(A, _):
        try:
            np.linalg.cholesky(A)
        except np.linalg.LinAlgError:
            return A, None
        return A - np.eye(5), None

    with pytest.raises(np.linalg.LinAlgError, match="turn 2 of a scan"):
        gradient(lambda m: tk.scan(step, np.diag(m + 1), length=4)[0])


HIDDEN = {
    "constant": lambda u, m, n: u * n,
    "index": lambda u, m, n: u + u[n],
    "shift": lambda u, m, n: np.roll(u, n),
    "path": lambda u, m, n: np.sin(u) if n else u,
    "outside": lambda u, m, n: u + m[n],
    "input": lambda u, m, n: u + tk.array(n),
    "matrix": lambda u, m, n: scipy.sparse.eye(5, k=n, format="csr") @ u,
    "residual": lambda u, m, n: tk.solve_nonlinear(lambda v: v - u * n, u),
    "inner scan": lambda u, m, n: tk.scan(lambda v, _: (v * n, None), u, length=2)[0],
    "inner length": lambda u, m, n: tk.scan(lambda v, _: (2 * v, None), u, length=n + 1)[0],
}


@pytest.mark.parametrize("change", HIDDEN.values(), ids=HIDDEN)
def test_a_second_recording_shows_state_that_cannot_be_seen(change):
    """At zero, where the values of the two recordings agree."""
    numbers = queue.SimpleQueue()
    for n in range(4):
        numbers.put(n)
    with tk.push_tape(), pytest.raises(UnsupportedError, match=r"(?s)called again.*test_scan\.py"):
        m = tk.array(numpy.zeros(5))
        tk.scan(lambda u, _: (change(u, m, numbers.get()) + 1, None), m, length=3)


def test_caches_scratch_arrays_and_inputs_in_a_step_are_no_memory():
    def model(m):
        cache, scratch, plain = {}, np.zeros(5), numpy.zeros(5)

        def step(u, _):
            if "square" not in cache:
                cache["square"] = m * m
            plain[:] = 2
            scratch[:] = u * cache["square"]
            new = np.empty(5)
            new[1:], new[0] = scratch[1:], scratch[0]
            return new * plain + tk.array(0.0), None

        return tk.scan(step, np.ones(5), length=3)[0]

    close(gradient(model), 48 * POINT**5)


def test_a_value_that_leaves_the_step_is_refused():
    states = []
    with tk.push_tape():
        tk.scan(lambda u, _: (states.append(u) or 2 * u, None), tk.array(1.0), length=5)
        with pytest.raises(UnsupportedError, match="argument of the step of a scan"):
            states[-1] * 2
    with pytest.raises(UnsupportedError, match="first turn alone"):
        numpy.array(states)


def paused(u):
    with tk.stop_annotating():
        return float(u[0])


@pytest.mark.parametrize("read", [lambda u: u.value, lambda u: (2 * u)[1:].value.max(), paused])
def test_a_value_of_one_turn_is_no_constant(read):
    with pytest.raises(UnsupportedError, match="stop_gradient"):
        gradient(lambda m: tk.scan(lambda u, _: (u * read(u), None), m, length=3)[0])


def test_constants_that_are_meant():
    def model(m):
        def step(u, _):
            print(u, f"{u[0]:.3f}")
            return u * tk.stop_gradient(u) * m.value, None

        return tk.scan(step, m, length=2)[0]

    close(gradient(model), POINT**6)


def test_a_row_of_a_constant_does_not_miss_a_write():
    def step(u, i):
        table = np.zeros((5, 5))
        row = table[i]
        table[:] = 1
        return u + row, None

    with pytest.raises(UnsupportedError, match=r"with tapekit\.array"):
        gradient(lambda m: tk.scan(step, m, range(5))[0])


def test_a_hessian_action_costs_two_solves_for_each_turn():
    def model(scan, m):
        A = np.eye(5) + np.outer(m, m)
        return 2 * np.cos(scan(lambda u, _: (np.linalg.solve(A, np.sin(u)), u), m, length=7)[0] + 1)

    def solves(f):
        f.hessian(V)
        counts = Counter()
        sys.setprofile(lambda frame, event, _: counts.update([(event, frame.f_code.co_name)]))
        f.hessian(2 * V)
        sys.setprofile(None)
        return counts["call", "solve"] + counts["call", "solve_transposed"]

    assert solves(recorded(model)) == solves(recorded(model, python_scan)) > 0


@pytest.mark.parametrize(
    "step",
    [
        lambda u, i: (u if u[0] < 2 else -u, None),
        lambda u, i: (u if i < 3 else -u, None),
        lambda u, i: (u + TABLE[i], None),
        lambda u, i: (u + u[i : i + 1], None),
    ],
)
def test_a_path_that_a_later_turn_leaves_is_refused_with_its_line(step):
    line = rf"test_scan\.py:{step.__code__.co_firstlineno}"
    with pytest.raises(BranchError, match=rf"(?s)np\.where.*turn [13] of a scan.*{line}"):
        gradient(lambda m: tk.scan(lambda u, i: step(2 * u, i), m, range(5))[0], POINT / 2)


def test_a_branch_that_holds_in_every_turn_is_checked_on_replay():
    def model(a):
        return tk.scan(lambda u, _: (u * a if u < 10 else u / a, None), a, length=3)[0]

    f = tk.trace(model, 1.5)
    assert (f(2.0), f.derivative()) == (16, 32)
    with pytest.raises(BranchError, match="turn 2 of a scan"):
        f(3.0)
    close(
        tk.trace(lambda a: tk.scan(lambda u, _: (u * a if a > 0 else u, 0), a, None, 2)[0], 2.0)(
            -3.0
        ),
        -3,
    )


def test_a_count_that_a_branch_steers_is_checked_on_replay():
    def model(scan, m):
        def step(carry, _):
            u, count = carry
            return (u * m[0], count + 1 if u < 1 else count), None

        return m * scan(step, (m[0], 0.0), length=3)[0][1]

    f = recorded(model)
    close(f(ELSEWHERE), numpy.sin(3 * ELSEWHERE).sum())
    with pytest.raises(BranchError, match="turn 0 of a scan"):
        f(2 * ELSEWHERE)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((1, 0.0, None, 3), "must be a function"),
        ((lambda u, x: (u, x), 0.0), "or else length="),
        ((lambda u, x: (u, x), 0.0, 5), "xs has no axis"),
        ((lambda u, x: (u, x), 0.0, None, -1), "integer from 0"),
        ((lambda u, x: (u, x), 0.0, (TABLE, POINT)), r"7 by xs\[0\], 5 by xs\[1\]"),
        ((lambda u, x: u, 0.0, POINT), "return a pair"),
        ((lambda u, x: (u + x, None), 0.0, TABLE), r"carry had the shape \(\)"),
        ((lambda u, x: ((u, u), None), 0.0, POINT), "same structure"),
    ],
)
def test_bad_input(arguments, text):
    step, init, *rest = arguments
    with pytest.raises(InputError, match=text):
        tk.scan(step, init, *rest)
    with tk.push_tape(), pytest.raises(InputError, match=text):
        tk.scan(step, tk.array(init), *rest)


# Ties, and NaN that cannot matter

DELICATE = {
    "untaken": lambda u, m: np.where(u > 0, np.sqrt(u) + m, u * m),
    "dry": lambda u, m: np.sqrt(np.maximum(u, 0) * m**2),
    "distances": lambda u, m: np.sqrt((u[:, None] - u) ** 2).sum(axis=0) * m,
    "halves": lambda u, m: m + np.maximum(u[0] - u[0] + m - POINT, 0) ** 2 + u * u,
    "both sides": lambda u, m: (
        u + np.maximum(m - POINT + 0 * u, 0) ** 2 + np.minimum(m - POINT + 0 * u, 0) ** 2
    ),
    "closed": lambda u, m: u + np.maximum(0, (m - POINT + 0 * u) ** 2),
    "abs": lambda u, m: u + abs(m - POINT + 0 * u) * u,
    "largest": lambda u, m: u + np.max(m - POINT + 0 * u) ** 2,
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("change", DELICATE.values(), ids=DELICATE)
@pytest.mark.parametrize("bound", [None, Bound(2, 1)])
def test_ties_and_masks_are_those_of_the_taped_loop(change, bound, monkeypatch):
    def model(scan, m):
        def step(u, _):
            return scan(lambda u, _: (change(u, m), np.sqrt(0 * u)), u, length=2)[0], None

        return scan(step, np.array([1.0, -1, 0.5, -2, 3]) * m, length=2)[0]

    monkeypatch.setattr(Loop, "bound", lambda self, on: bound)
    f, loop = recorded(model), recorded(model, python_scan)
    assert numpy.isfinite([loop.derivative(), loop.hessian(V)]).all()
    close(f.derivative(), loop.derivative())
    close(f.tlm(V), loop.tlm(V))
    close(f.hessian(V), loop.hessian(V))
    close(tk.hessian(f)(POINT), tk.hessian(loop)(POINT))
    close(f.jacobian(sparse=True).toarray().ravel(), loop.derivative())


# Memory


def diffusion(scan, m):
    nu = 0.1 * np.tile(m, 400)

    def step(u, _):
        return u + nu * np.sin(np.roll(u, 1) - u), None

    return scan(step, numpy.linspace(0, 1, 2000), length=300)[0]


@pytest.mark.parametrize("way", [{"memory": "2 MB"}, {"schedule": Revolve(300, 8)}])
def test_checkpointing_bounds_recording_and_sweeps(way):
    def run(**checkpointing):
        tracemalloc.start()
        f = recorded(diffusion, **checkpointing)
        found = f.derivative(), f(ELSEWHERE), f.hessian(V)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return numpy.hstack(found), peak

    recorded(diffusion, **way)  # It loads modules.
    (expected, all_steps), (found, peak) = run(), run(**way)
    close(found, expected)
    assert peak < 2e6 < all_steps / 8


def test_an_error_between_snapshots_names_its_turn():
    def model(scan, m):
        return scan(lambda u, i: (np.sin(u) if i < 250 else u, None), np.tile(m, 400), range(300))[
            0
        ]

    with pytest.raises(BranchError, match="turn 250 of a scan"):
        recorded(model, memory="2 MB")


def test_checkpointing_after_recording_and_beside_time_steps():
    f = recorded(diffusion)
    expected = f.derivative()
    f.tape.enable_checkpointing(memory="20 MB")
    close(f.derivative(), expected)

    def model(scan, m):
        u = m
        for _ in tk.get_working_tape().timestepper(iter(range(6))):
            u = scan(lambda u, x: (np.sin(u * m + x), None), u, numpy.tile(TABLE, (3, 1)))[0]
        return u

    f, loop = recorded(model, schedule=Revolve(6, 2)), recorded(model, python_scan)
    close(f(ELSEWHERE), loop(ELSEWHERE))
    close(f.hessian(V), loop.hessian(V))


# Views


def test_the_step_is_drawn_with_its_own_names():
    text = recorded(MODELS["named"]).summary()
    for name in "state.u", "x.forcing.load", "u = state.u * np.cos(":
        assert name in text


@pytest.mark.parametrize("name", ["nested", "with_solves", "indexed"])
def test_check_finds_nothing_wrong(name):
    assert recorded(MODELS[name]).check() == []


def test_check_names_the_turn_and_the_line_of_a_nan():
    def inner(u, _):
        return np.sqrt(u) - 0.5, None

    def model(scan, m):
        return scan(lambda u, _: (scan(inner, u, length=2)[0] + 0.1, None), m + 3, length=9)[0]

    with numpy.errstate(invalid="ignore"):
        f = recorded(model)
        for report in f.check(), f.tape.check():
            assert (report[-1].problem, report[-1].block) == ("NaN", "sqrt")
            assert report[-1].line == inner.__code__.co_firstlineno + 1


def test_check_finds_a_wrong_rule_and_notes_a_tie():
    square = tk.primitive(lambda x: x**2, jvp=lambda t, y, x: 3 * x * t)
    f = recorded(lambda scan, m: scan(lambda u, _: (square(u), None), m, length=2)[0])
    assert "wrong tangent" in [finding.problem for finding in f.check()]

    def model(scan, m):
        return scan(lambda u, _: (np.where(u > 0.8, 2 * u - 0.8, u), None), m, length=2)[0]

    assert "comparison in this scan is at a tie" in recorded(model).check().notes[0]


# Slivers


def bisection(a):
    def halve(ends, _):
        middle = sum(ends) / 2
        is_low = middle**2 < a
        return (np.where(is_low, middle, ends[0]), np.where(is_low, ends[1], middle)), None

    return tk.scan(halve, (0.0, 3.0), length=50)[0][0]


@pytest.mark.parametrize(
    "model",
    [
        bisection,
        lambda a: tk.scan(lambda u, _: (u + bisection(u), None), a, length=3)[0],
        lambda a: tk.scan(lambda u, _: (2 * u if u != 0 else 0 * u, None), a - 2, length=3)[0],
    ],
)
def test_a_sliver_is_refused_as_in_a_python_loop(model):
    with pytest.raises(SolveError, match="sliver"):
        tk.grad(model)(2.0)


def test_a_bisection_that_newton_polishes_has_its_derivative():
    def root(a):
        x = bisection(a)
        return x - (x**2 - a) / (2 * x)

    close(tk.grad(root)(2.0), 0.5 / 2**0.5)
