"""`quad` against closed forms, at the recorded point and far from it."""

import math
import pickle

import numpy as np
import pytest
import scipy.integrate
from scipy.special import ellipk

import tapekit as tk
from tapekit.errors import BranchError, InputError, SolveError, UnsupportedError
from tapekit.scipy.integrate import quad

INF = np.inf


def functional(model, at):
    with tk.push_tape():
        x = tk.array(at)
        return tk.ReducedFunctional(model(x), tk.Control(x))


def pendulum(top):
    return quad(lambda x: 1 / np.sqrt((1 - x * x) * (1 - (x * np.sin(top / 2)) ** 2)), 0, 1)[0]


def peak(c):
    return quad(lambda x: 1e-2 / (1e-4 + (x - c) ** 2), -1, 2, limit=200)[0]


def of_a_peak(c):
    return np.arctan(100 * (2 - c)) + np.arctan(100 * (1 + c))


def oscillating(k):
    value = quad(lambda x: np.exp(1j * k * x), 0, 1, complex_func=True)[0]
    return value.real + 2 * value.imag


INTEGRALS = {
    "args": (lambda c: quad(lambda x, k: k * k * x, 0, 2, args=c)[0], lambda c: 2 * c * c, 0, 3),
    "upper limit": (lambda b: quad(np.cos, 0, b)[0], np.sin, 0, 30),
    "reversed": (lambda a: quad(np.exp, a, 0.5)[0], lambda a: np.exp(0.5) - np.exp(a), 0, 2),
    "moving peak": (peak, of_a_peak, 0, 1.9),
    "singular limit": (pendulum, lambda top: ellipk(np.sin(top / 2) ** 2), 0.5, 2),
    "logarithm": (lambda c: quad(lambda x: x**c, 0, 1)[0], lambda c: 1 / (1 + c), 0, -0.4),
    "half line": (lambda a: quad(lambda x: np.exp(-x), a, INF)[0], lambda a: np.exp(-a), 0, 2),
    "from below": (lambda b: quad(np.exp, -INF, b)[0], np.exp, 0, 2),
    "to below": (lambda b: quad(np.exp, b, -INF)[0], lambda b: -np.exp(b), 0, 2),
    "whole line": (
        lambda c: quad(lambda x: np.exp(c * x - x * x), -INF, INF)[0],
        lambda c: np.pi**0.5 * np.exp(c * c / 4),
        0,
        3,
    ),
    "overflowing tail": (
        lambda t: quad(lambda x: x**3 / (np.exp(x / t) - 1), 0, INF)[0],
        lambda t: (np.pi * t) ** 4 / 15,
        1,
        4,
    ),
    "fixed branch": (
        lambda c: quad(lambda x: c * c if x < 0.3 else c * x, 0, 1)[0],
        lambda c: 0.3 * c * c + 0.455 * c,
        0,
        2,
    ),
    "removable": (
        lambda c: quad(lambda x: c * c if x == 0 else c * c * x / x, -1, 1)[0],
        lambda c: 2 * c * c,
        1,
        2,
    ),
    "jump in points": (
        lambda c: quad(lambda x: np.where(x < c, x * x, 1), -1, 1, points=[c])[0],
        lambda c: (c**3 + 1) / 3 + 1 - c,
        0,
        0.7,
    ),
    "kink in points": (
        lambda c: quad(lambda x: abs(x - c), 1, -1, points=(5, c))[0],
        lambda c: -1 - c * c,
        0,
        -0.7,
    ),
    "complex": (oscillating, lambda k: (np.sin(k) + 2 - 2 * np.cos(k)) / k, 1, 9),
    "tiny": (
        lambda c: quad(lambda x: 1e-30 * np.exp(c * x), 0, 1)[0] * 1e30,
        lambda c: np.expm1(c) / c,
        1,
        2,
    ),
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("model", "exact", "first", "second"), INTEGRALS.values(), ids=INTEGRALS)
def test_an_integral_has_the_derivatives_of_its_closed_form(model, exact, first, second):
    f, closed = functional(model, first), tk.trace(exact, first)
    for point in (first, second):
        assert f(point) == pytest.approx(closed(point), rel=1e-7, abs=1e-9)
        assert f.derivative() == pytest.approx(closed.derivative(), rel=1e-6, abs=1e-8)
    assert f.hessian(1.0) == pytest.approx(closed.hessian(1.0), rel=1e-5, abs=1e-7)


def test_the_results_are_scipys():
    ours = []
    f = functional(lambda c: ours.extend(quad(lambda x: c * x**0.5, 0, 3, (), 1)) or ours[0], 2.0)
    value, error, report = scipy.integrate.quad(lambda x: 2 * x**0.5, 0, 3, full_output=1)
    assert (f(2.0), ours[2]["neval"]) == (pytest.approx(value, rel=1e-14), report["neval"])
    assert type(ours[1]) is float and ours[1] < 100 * error
    assert pickle.loads(pickle.dumps(f))(4.0) == pytest.approx(2 * value)


def test_a_plain_function_goes_to_scipy_while_recording():
    with tk.push_tape() as tape:
        assert quad(math.sin, 0, 1, weight="cos", wvar=2) == scipy.integrate.quad(
            math.sin, 0, 1, weight="cos", wvar=2
        )
    assert not tape.get_blocks()


def test_integrals_nest():
    f = functional(lambda c: quad(lambda y: quad(lambda x: x * c, 0, y)[0], 0, c)[0], 2.0)
    assert f.derivative() == pytest.approx(16 / 3)


@pytest.mark.parametrize("at", [0.0, 0.3, 0.9])
@pytest.mark.parametrize(
    "step",
    [
        lambda x, c: 1.0 if x < c else 0.0,
        lambda x, c: np.sign(x - c),
        lambda x, c: 9 * x + 0.01 * (x > c),
    ],
)
def test_a_jump_that_moves_is_refused(step, at):
    f = functional(lambda c: quad(lambda x: step(x, c) + c, -1, 1, limit=200)[0], at)
    with pytest.raises(UnsupportedError, match=r"a jump.*points="):
        f.derivative()


def test_a_jump_that_a_limit_moves_against_is_refused():
    def model(b, **options):
        return quad(lambda x: x if x < 1 else 3.0, 0, b, **options)[0]

    with pytest.raises(UnsupportedError, match=r"a jump.*points="):
        functional(model, 2.0).derivative()
    assert functional(lambda b: model(b, points=[1]), 2.0).derivative() == pytest.approx(3)


@pytest.mark.parametrize("at", [0.0, 0.3])
def test_a_kink_that_moves_has_a_gradient_and_refuses_a_hessian(at):
    f = functional(lambda c: quad(lambda x: abs(x - c), -1, 1)[0], at)
    assert f.derivative() == pytest.approx(2 * at, abs=1e-7)
    with pytest.raises(UnsupportedError, match=r"a kink.*points="):
        f.hessian(1.0)


def test_a_branch_on_a_parameter_is_guarded():
    f = functional(lambda c: quad(lambda x: c * x if c > 0 else x, 0, 1)[0], 1.0)
    with pytest.raises(BranchError):
        f(-1.0)
    sliver = functional(lambda c: quad(lambda x: c * x if c != 0 else 0 * x, 0, 1)[0] + c, 0.0)
    with pytest.raises(SolveError, match="sliver"):
        sliver.derivative()


@pytest.mark.parametrize("top", [lambda c: 1, lambda c: 1 + c], ids=["fixed", "moving"])
def test_a_singularity_that_moves_is_refused(top):
    f = functional(lambda c: quad(lambda x: 1 / np.sqrt(1 + c - x), 0, top(c))[0], 0.0)
    with pytest.raises(SolveError, match="does not converge"):
        f.derivative()


@pytest.mark.parametrize(
    ("model", "error", "words"),
    [
        (lambda c: quad(lambda x: c * x, 0, 1, weight="sin", wvar=1), UnsupportedError, "weight"),
        (lambda c: quad(lambda x: c * math.sin(x), 0, 1), UnsupportedError, r"Use np\.sin"),
        (lambda c: quad(lambda x: c * np.ones(2), 0, 1), InputError, "one real number"),
        (lambda c: quad(np.sin, c, INF, points=[2]), InputError, "break points"),
    ],
)
def test_refusals(model, error, words):
    with pytest.raises(error, match=words):
        functional(model, 1.0)
