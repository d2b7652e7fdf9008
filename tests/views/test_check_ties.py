"""What `check()` says of a comparison at its tie, and of a complex derivative of a real value."""

import numpy as np
import pyadjoint
import pytest

import tapekit as tk
from tapekit.arrays.recording import record
from tapekit.ops.linear import Flat


def recorded(function, point=(0.0, 0.0, 1.0)):
    with tk.push_tape():
        x = tk.array(point)
        return tk.ReducedFunctional(np.sum(function(x)), tk.Control(x))


def upwind(c):
    return (c > 0) * c * 2 + (c < 0) * c * 3


@pytest.mark.parametrize(
    "function",
    [
        upwind,
        lambda x: np.where(x >= 0, x, 0.0),
        lambda x: np.where(x == 0, 1.0, 1 + x),
        lambda x: np.sign(x) * np.log1p(abs(x)),
    ],
)
def test_a_choice_that_changes_the_gradient_is_reported(function):
    f = recorded(function)
    before = f.derivative()
    report = f.check()
    assert {(finding.problem, finding.file) for finding in report} == {
        ("comparison at a tie", __file__)
    }
    assert np.array_equal(f.derivative(), before)
    f([0.5, -0.5, 1.0])
    assert not f.check()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > 0) * x * 2 + (x <= 0) * 2.0 * x + np.maximum(x, 0),
        lambda x: np.where(x[:2] > 0, x[:2] ** 2, 0.0),
        lambda x: np.where(0 * x > 0, x, -x),
        lambda x: np.where(x == 0, 1.0, np.sin(x) / (x + (x == 0))),
        np.maximum.accumulate,
    ],
)
def test_a_choice_that_does_not_is_no_fault(function):
    report = recorded(function).check()
    assert not report
    assert not report.notes


def test_only_the_line_that_matters_is_named():
    def model(x):
        smooth = np.where(x > 0, x**2, 0.0)
        return smooth + np.where(x > 0, x, 0.0)

    (finding,) = recorded(model).check()
    assert finding.line == model.__code__.co_firstlineno + 2


def test_ties_in_a_checkpointed_run():
    with tk.push_tape() as tape:
        tape.enable_checkpointing(memory="3 kB")
        c, u = tk.array(0.0), np.ones(10)
        for _ in tape.timestepper(range(8)):
            u = u - upwind(c) * u**2
        f = tk.ReducedFunctional(np.sum(u), tk.Control(c))
    assert [(finding.problem, finding.count) for finding in f.check()] == [
        ("comparison at a tie", 8)
    ] * 2
    assert f.derivative() == 0


def test_ties_behind_a_control_inside_the_tape_and_an_adjfloat():
    with tk.push_tape():
        a = pyadjoint.AdjFloat(0.0)
        x = 2 * tk.array([0.0, 1.0])
        controls = [tk.Control(a), tk.Control(x)]
        f = tk.ReducedFunctional(np.sum(np.where(x > a, x, a) ** 2 + upwind(x)), controls)
    assert {finding.line for finding in f.check()} == {upwind.__code__.co_firstlineno + 1}


@pytest.mark.parametrize(
    ("rule", "problem"), [("transposed_map", "adjoint"), ("linear_map", "tangent")]
)
def test_a_complex_derivative_of_a_real_value(rule, problem):
    def tilted(self, derivative, *values):
        return (derivative + 1j,) if problem == "adjoint" else derivative[0] + 1j

    members = {
        "name": "same",
        "apply": lambda self, x: +x,
        "linear_map": lambda self, ts, xs: ts[0],
        "transposed_map": lambda self, g, *rest: [g],
    }
    op = type("Planted", (Flat,), {**members, rule: tilted})()
    (finding,) = recorded(lambda x: record(op, x)).check()
    assert (finding.problem, finding.block) == (f"wrong {problem}", "same")
    assert "complex" in finding.detail


def in_a_scan(x):
    return tk.scan(lambda u, _: (np.maximum(u, 0), None), x, length=2)[0] + np.minimum(x, 0)


@pytest.mark.parametrize(
    ("function", "block"),
    [
        (lambda x: np.maximum(abs(x), x) - abs(x), "maximum"),
        (lambda x: np.fmax(np.maximum(x, 0), 0) + np.minimum(x, 0), "fmax"),
        (lambda x: np.max(np.stack([abs(x), x]), 0) - abs(x), "max"),
        (in_a_scan, "result"),
    ],
)
def test_nested_ties_of_a_smooth_function_are_reported(function, block):
    f = recorded(function)
    assert [(finding.problem, finding.block) for finding in f.check()] == [("nested ties", block)]
    f([0.5, -0.5, 1.0])
    assert not f.check()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.maximum(np.maximum(x, 0), 0),
        lambda x: np.maximum(0, np.minimum(x[0], x[1])) + np.minimum(0, np.maximum(x[0], x[1])),
        lambda x: np.maximum(x, 0) + np.minimum(x, 0),
    ],
)
def test_a_true_kink_and_ties_side_by_side_are_no_fault(function):
    assert not recorded(function).check()
