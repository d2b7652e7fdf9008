"""Ctrl-C at any moment, and a fork, leave a functional as it was."""

import gc
import multiprocessing
import os
import sys

import numpy
import pyadjoint
import pytest
from checkpoint_schedules import MultistageCheckpointSchedule

import tapekit as tk
import tapekit.numpy as np

A, B = numpy.array([1.0, 2.0]), numpy.array([0.5, 1.5])


def interrupted(call, moment):
    """Ctrl-C at the call of that number, where Python looks for signals. Gives the error."""

    def count(frame, event, argument):
        nonlocal moment
        # Python drops an error inside a finaliser or a callback of the collector.
        moment -= event == "call" and frame.f_code.co_name[0] != "<" and not sys.exception()
        if not moment:
            raise KeyboardInterrupt

    gc.collect(0)
    try:
        sys.setprofile(count)
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None


def each_moment(call, stride=1):
    moment = 1
    while error := interrupted(call, moment):
        assert gc.isenabled() and numpy.geterr()["invalid"] == "warn"
        assert pyadjoint.get_working_tape() is None and not pyadjoint.annotate_tape()
        yield error  # A prompt holds on to the last one.
        moment += stride
    assert moment > 20


def model(x, y, steps=iter):
    u = x.copy()
    for _ in steps(range(2)):
        u[:] = u * y
    return np.sum(u) if y[0] > 0 else np.sum(-u)


def functional(way):
    if way == "trace":
        return tk.trace(model, [A, A])
    with tk.push_tape() as tape:
        if way == "checkpointed":
            tape.enable_checkpointing(MultistageCheckpointSchedule(2, 1, 0))
        x, y = tk.array(A), tk.array(A)
        f = tk.ReducedFunctional(model(x, y, tape.timestepper), [tk.Control(x), tk.Control(y)])
    return f.compile() if way == "compiled" else f


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["plain", "checkpointed", "compiled", "trace"])
def test_during_any_sweep(way):
    f = functional(way)
    sign = -1 if way == "trace" else 1

    def work():
        f([B, sign * B]), f.derivative(), f.hessian([A, A])

    work()
    f([A, A])
    for _ in each_moment(work, stride={"plain": 1, "trace": 7}.get(way, 3)):
        x, y = (control.tape_value().value for control in f.controls)
        assert x.tolist() == abs(y).tolist(), "the point is the old one or the new one"
        by_x, by_y = f.derivative()
        assert (numpy.sign(y[0]) * numpy.r_[by_x, by_y]).tolist() == [*y**2, *2 * x * y]
        assert f([A, A]) == 9


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("make", [tk.array, tk.AdjFloat])
def test_while_the_first_plan_is_made(make):
    for moment in range(1, 10_000, 3):
        with tk.push_tape():
            x = make(2.0)
            J = x * x * x
        if not interrupted(lambda: tk.compute_gradient(J, tk.Control(x)), moment):  # noqa: B023
            break
        assert gc.isenabled() and not pyadjoint.annotate_tape()
        f = tk.ReducedFunctional(J, tk.Control(x))
        assert (f(3.0), f.derivative()) == (27, 27)
    assert moment > 50


def test_while_its_tape_goes_on_recording():
    with tk.push_tape():
        x = tk.array(A)
        f = tk.ReducedFunctional(x @ x, tk.Control(x))
        for moment in range(1, 10_000):
            if not interrupted(lambda: np.sum(x[::-1] * (B + moment)), moment):  # noqa: B023
                break
            g = tk.ReducedFunctional(x[0] * x[1], tk.Control(x))
            assert (f(B), g.derivative().tolist()) == (2.5, [1.5, 0.5])
    assert moment > 50


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows cannot fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_parent_and_child_leave_each_others_snapshots_alone(compiled):
    with tk.push_tape() as tape:
        tape.enable_checkpointing(MultistageCheckpointSchedule(8, 0, 2))
        u = x = tk.array(A)
        for _ in tape.timestepper(range(8)):
            u = u * x
        f = tk.ReducedFunctional(np.sum(u), tk.Control(x))
    f = f.compile() if compiled else f
    fork = multiprocessing.get_context("fork")

    def in_child(may_start):
        may_start.wait(20)
        sys.exit(f.derivative() != pytest.approx(9 * B**8))

    for is_parent_first in False, True:
        f(B)
        child = fork.Process(target=in_child, args=[may_start := fork.Event()])
        child.start()
        if is_parent_first:
            f.derivative()
        may_start.set()
        child.join()
        assert child.exitcode == 0
        assert f.derivative() == pytest.approx(9 * B**8)
