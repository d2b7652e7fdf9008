"""Threads with a tape each, workers on one tape, and threads that share a point."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pyadjoint
import pytest

import tapekit as tk
import tapekit.numpy as np
from tapekit.scipy import integrate, sparse

X = numpy.array([1.0, 2.0, 3.0])


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def in_threads(work, count=4):
    """All start together, each in a thread of its own."""
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait(10)
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def in_a_thread(work):
    return in_threads(lambda _: work(), 1)[0]


def power(x, exponent):
    u = x
    for _ in range(exponent - 1):
        u = u * x
    return u


@pytest.mark.parametrize("make", [tk.array, tk.AdjFloat], ids=["Array", "AdjFloat"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_tape_each(make, is_shared):
    shared = make(1.0)

    def work(number):
        found = []
        for turn in range(10):
            x, point = shared if is_shared else make(1.0), 1 + (number + turn) / 100
            with tk.push_tape():
                with pyadjoint.stop_annotating():
                    scale = x * 2
                J = scale * power(x, 30)
            f = tk.ReducedFunctional(J, tk.Control(x))
            at_first = f.derivative()
            f(point)
            found.append([float(J), at_first, f.derivative() / point**29, f.hessian(point**-28)])
        return [list(map(float, row)) for row in found]

    assert numpy.array(in_threads(work)) == pytest.approx(numpy.tile([2, 60, 60, 1740], (4, 10, 1)))


def test_a_tape_each_in_pyadjoints_spelling():
    def work(number):
        with pyadjoint.set_working_tape(tk.Tape()):
            pyadjoint.continue_annotation()
            x = tk.AdjFloat(1.0)
            J = power(x, 100 + number)
            pyadjoint.pause_annotation()
            return float(pyadjoint.compute_derivative(J, tk.Control(x)))

    assert in_threads(work) == [100, 101, 102, 103]
    assert pyadjoint.get_working_tape() is None and not pyadjoint.annotate_tape()


def test_functionals_of_one_input_handed_to_a_thread_each():
    x, functionals = tk.array(X), []
    for number in range(4):
        with tk.push_tape():
            functionals.append(tk.ReducedFunctional(np.sum(power(x, number + 2)), tk.Control(x)))

    def work(number):
        f, errors = functionals[number], []
        for point in numpy.random.default_rng(number).uniform(1, 2, (30, 3)):
            f(point)
            errors.append(abs(f.derivative() / ((number + 2) * point ** (number + 1)) - 1).max())
        return max(errors)

    assert max(in_threads(work)) < 1e-13


def by_steps(m, k):
    u = np.zeros(3)
    for _ in range(40):
        u[1:] += k * m[1:] ** 2 / 40
        u[0] = k * m[0] ** 2
    return np.sum(u)


SHOTS = {
    "writes": by_steps,
    "a sparse solve": lambda m, k: np.sum(sparse.linalg.spsolve(sparse.diags_array(1 / m), k * m)),
    "Newton": lambda m, k: np.sum(tk.solve_nonlinear(lambda u: u**3 - (k * m**2) ** 3, X)),
    "an ODE": lambda m, k: np.sum(integrate.odeint(lambda y, t: k * m**2, 0 * X, [0, 1])[-1]),
}


@pytest.mark.parametrize("name", SHOTS)
@pytest.mark.parametrize("recordings", [1, 2])
def test_shots_in_a_pool_record_on_the_tape_of_their_operands(name, recordings):
    def record(_):
        m, gradients = tk.array(X), []
        with ThreadPoolExecutor(4) as pool:
            for _ in range(2):  # The second time, each worker has seen another tape.
                with tk.push_tape() as tape, tape.name_scope("shots"):
                    J = sum(pool.map(lambda k: SHOTS[name](m, k), [1, 2, 3, 4]))
                f = tk.ReducedFunctional(J, tk.Control(m))
                gradients.append([f(2 * X), *f.derivative()])
                assert tape._recorder.place.scope is None
        return gradients

    found = [record(0)] if recordings == 1 else in_threads(record, recordings)
    assert numpy.array(found) == pytest.approx(numpy.tile([560, *40 * X], (recordings, 2, 1)))


def test_workers_that_write_into_one_buffer():
    def work(row):
        for _ in range(50):
            out[row] += x

    with tk.push_tape():
        x, out = tk.array(X), np.zeros((4, 3))
        in_threads(work)
        J = np.sum(out)
    assert (J.value, tk.compute_gradient(J, tk.Control(x)).tolist()) == (1200, [200] * 3)


def test_a_pool_inside_stop_annotating_has_to_say_what_it_means():
    with tk.push_tape():
        x = tk.array(3.0)
        with pytest.raises(tk.TapeError, match="in the worker"), tk.stop_annotating():
            in_a_thread(lambda: 2 * x)
        J = x * in_a_thread(tk.stop_annotating()(lambda: 2 * x))
    assert tk.compute_gradient(J, tk.Control(x)) == 6


def test_pyadjoints_functional_on_tapes_that_share_an_input():
    x = tk.array(1.0)

    def work(number):
        with tk.push_tape():
            f = pyadjoint.ReducedFunctional(power(x, number + 2), tk.Control(x))
        barrier.wait(10)
        return {float(f.derivative()) for _ in range(100)}

    barrier = threading.Barrier(4)
    assert in_threads(work) == [{2}, {3}, {4}, {5}]


def test_workers_on_floats_and_on_the_tape_of_the_process():
    pyadjoint.set_working_tape(tk.Tape())
    pyadjoint.continue_annotation()
    x = tk.AdjFloat(1.0)
    J = sum(in_threads(lambda number: power(x, 100 + number)))
    assert tk.compute_gradient(J, tk.Control(x)) == 406


def test_floats_in_a_worker_of_one_among_two_recordings_are_refused():
    def record():
        with tk.push_tape():
            x = tk.AdjFloat(1.0)
            return x + in_a_thread(lambda: x * x), tk.Control(x)

    with tk.push_tape():
        J, control = in_a_thread(record)
    with pytest.raises(tk.TapeError, match="another tape"):
        tk.ReducedFunctional(J, control)


def test_a_thread_that_has_nothing_to_do_with_a_recording_is_left_alone():
    def own_work():
        y = tk.array(X)
        return float(np.sum(2 * y)), numpy.linalg.eigvals(np.diag(y)).shape

    def record():
        with tk.push_tape() as tape:
            return in_a_thread(own_work), tape.get_blocks()

    assert in_a_thread(record) == ((12, (3,)), [])


def test_a_worker_of_the_main_thread_may_make_its_own_inputs():
    with tk.push_tape():
        m, J = in_a_thread(lambda: (m := tk.array(X), m @ m))
    assert tk.compute_gradient(J, tk.Control(m)).tolist() == [2, 4, 6]


def test_work_that_no_tape_can_claim_is_refused():
    m = in_a_thread(lambda: tk.array(X))
    with tk.push_tape():
        J = in_a_thread(lambda: m @ m) + np.sum(m)
    with pytest.raises(tk.TapeError, match="in a thread that did not record"):
        tk.ReducedFunctional(J, tk.Control(m))


def cube():
    with tk.push_tape():
        x = tk.array(1.0)
        return tk.ReducedFunctional(power(x, 3), tk.Control(x))


@pytest.mark.parametrize("move", [lambda f: f(3.0), lambda f: f.controls[0].update(3.0)])
def test_two_threads_that_move_one_point(move):
    f = cube()
    f(2.0)
    in_a_thread(lambda: move(f))
    for sweep in f.derivative, f.jacobian, lambda: f.tlm(1.0), lambda: f.hessian(1.0):
        with pytest.raises(tk.TapeError, match="Another thread has moved the point"):
            sweep()
    assert (f(2.0), f.derivative()) == (8, 12)


def test_a_move_during_another_threads_call():
    errors = []

    def interfere(_):
        with pytest.raises(tk.TapeError, match="Two threads are using one tape") as caught:
            in_a_thread(lambda: f(3.0))
        errors.append(caught.value)

    f = cube()
    f.eval_cb_pre = interfere
    assert (f(2.0), f.derivative(), len(errors)) == (8, 12, 1)


def test_threads_may_share_a_point_and_take_turns_under_a_lock():
    f, lock = cube(), threading.Lock()
    f(2.0)
    assert in_threads(lambda _: {f.hessian(1.0) for _ in range(50)}) == [{12}] * 4

    def work(number):
        with lock:
            return f(float(number)), f.derivative()

    assert in_threads(work) == [(0, 0), (1, 3), (8, 12), (27, 27)]


def test_a_point_that_one_thread_sets_and_the_next_uses():
    x = tk.array(1.0)
    with tk.push_tape():
        f = tk.ReducedFunctional(x**3, tk.Control(x))
    with tk.push_tape():
        g = tk.ReducedFunctional(x**2, tk.Control(x))
    in_a_thread(lambda: tk.Control(x).update(2.0))
    assert (f.derivative(), g.derivative()) == (12, 4)
    assert in_a_thread(lambda: (f(3.0), g.derivative())) == (27, 6)
    f(4.0)
    assert in_a_thread(g.derivative) == 8
