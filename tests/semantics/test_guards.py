"""A replay raises wherever the program would go another way, and `trace` goes that way."""

import contextlib
import math
import sys
import warnings

import numpy
import pyadjoint
import pytest
from matplotlib.transforms import Affine2D
from plainly import record

import tapekit as tk
import tapekit.numpy as np
from tapekit.errors import BranchError, UnsupportedError
from tapekit.scipy import linalg, sparse


def penalised(x):
    J = np.sum((x + 1) ** 2)
    if x[0] < 0:
        J = J + 100 * x[0] ** 2
    return J


def heron(a):
    u = 1.0 * a[0]
    while abs(u * u - a[0]) > 1e-10:
        u = (u + a[0] / u) / 2
    return u


def worst(x):
    result = x[0] ** 2
    for term in (x[1] ** 2, x[0] * x[1]):
        result = term if term > result else result
    return result


ENDINGS = {
    "if without else": (penalised, [1.0, 1.0], [-1.0, 2.0]),
    "while": (heron, [2.0], [1e4]),
    "max": (lambda x: max(x[0] ** 2, x[1]), [2.0, 1.0], [0.5, 1.0]),
    "min": (lambda x: min(np.sum(x), 3.0), [1.0, 1.0], [2.0, 2.0]),
    "sorted": (lambda x: sorted([x[0], x[1], -x[1]])[0], [-3.0, 1.0], [0.0, 1.0]),
    "or": (lambda x: x[0] * x[1] or x[0], [2.0, 1.0], [2.0, 0.0]),
    "a running maximum": (worst, [2.0, 1.0], [1.0, 2.0]),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_branch_that_ends_a_model(name):
    model, start, other = ENDINGS[name]
    with pytest.raises(BranchError, match=r"(?s)test_guards.py:\d+.*make the functional before"):
        record(model, start)(other)
    assert tk.trace(model, numpy.array(start))(other) == pytest.approx(model(numpy.array(other)))


def test_minimize_feels_a_penalty_under_if():
    with pytest.raises(BranchError):
        tk.minimize(record(penalised, [1.0, 1.0]), options={"disp": False})
    best = tk.minimize(tk.trace(penalised, numpy.ones(2)), options={"disp": False})
    assert best == pytest.approx([-1 / 101, -1], abs=1e-5)


def test_pyadjoints_functional_checks_the_last_branch_too():
    with tk.push_tape():
        x = tk.array([1.0, 1.0])
        f = pyadjoint.ReducedFunctional(penalised(x), tk.Control(x))
    with pytest.raises(BranchError):
        f(tk.array([-1.0, 1.0]))


def test_the_ways_out_for_a_test_that_does_not_steer():
    with tk.push_tape():
        x = tk.array(1.0)
        J = x * x
        assert J.value < 2
        by_value = tk.ReducedFunctional(J, tk.Control(x))
        assert J < 2
        late = tk.ReducedFunctional(J, tk.Control(x))
    assert (by_value(3.0), by_value.derivative()) == (9, 6)
    with pytest.raises(BranchError):
        late(3.0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_branch_on_an_input_that_another_has_moved(compiled):
    with tk.push_tape():
        x, p = tk.array(2.0), tk.array(1.0)
        f = tk.ReducedFunctional(x * x if p > 0 else -x, tk.Control(x))
    f = f.compile() if compiled else f
    tk.Control(p).update(3.0)
    assert f(3.0) == 9
    tk.Control(p).update(-1.0)
    for sweep in (lambda: f(2.0), f.derivative):
        with pytest.raises(BranchError):
            sweep()


def test_trace_records_again_where_what_it_closes_over_has_moved():
    p = tk.array([1.0, 2.0])
    f = tk.trace(lambda x: p[1] * x * x if p[0] > 0 else p[1] * x, 2.0)
    tk.Control(p).update([-1.0, 5.0])
    assert (f.derivative(), f(3.0)) == (5, 15)
    assert p.value.tolist() == [1, 2]


def falling_back(attempt, errors):
    def model(x):
        try:
            return attempt(x)
        except errors:
            return 1e3 + np.sum(x)

    return model


def root_under_errstate(x):
    with numpy.errstate(invalid="raise"):
        return np.sqrt(x[0] * x[1] - 1)


def log_under_filter(x):
    with warnings.catch_warnings(action="error"):
        return np.log(x[0] * x[1] - 1)


def square(x):
    return np.array([[x[0], 1], [1, x[1]]])


FAILURES = {
    "cholesky": (lambda x: np.sum(np.linalg.cholesky(square(x))), numpy.linalg.LinAlgError),
    "cho_factor": (lambda x: linalg.cho_factor(square(x))[0][0, 0], numpy.linalg.LinAlgError),
    "solve": (lambda x: np.linalg.solve(square(2 * x), [1, 0])[0], numpy.linalg.LinAlgError),
    "splu": (lambda x: sparse.linalg.splu(sparse.csc_array(square(2 * x))).solve(x)[0], Exception),
    "errstate": (root_under_errstate, FloatingPointError),
    "warning": (log_under_filter, RuntimeWarning),
    "index": (lambda x: x[(4 - x[0]).astype(int)], IndexError),
}


@pytest.mark.parametrize("name", FAILURES)
def test_an_error_that_the_program_caught_is_a_guard(name):
    model, start, other = falling_back(*FAILURES[name]), [0.5, 0.5], numpy.array([4.0, 1.25])
    f = record(model, start)
    assert (f(start), f.derivative().tolist()) == (1001, [1, 1])
    with pytest.raises(BranchError):
        f(other)
    traced = tk.trace(model, numpy.array(start))
    assert traced(other) == pytest.approx(model(other))
    assert traced(start) == 1001, "an error in a replay makes it record again too"


def is_definite(A):
    try:
        np.linalg.cholesky(A)
    except numpy.linalg.LinAlgError:
        return False
    return True


@pytest.mark.parametrize("way", ["plain", "compiled"])
def test_an_operation_inside_a_try_whose_result_is_not_read(way):
    def model(x):
        return x[0] if is_definite(square(x)) else 3 * x[1]

    f = record(model, [2.0, 2.0])
    f = f.compile() if way == "compiled" else f
    assert f([3.0, 2.0]) == 3
    with pytest.raises(tk.TapeError, match="not positive definite"):
        f([0.25, 2.0])
    assert tk.trace(model, numpy.full(2, 2.0))([0.25, 2.0]) == 6


def converting(x):
    try:
        k = float(x[0])
    except TypeError:
        k = 1.0
    return k * x[1]


def suppressing(x):
    J = x[1] ** 2
    with contextlib.suppress(Exception):
        J = J + math.sin(x[0])
    return J


def storing(x):
    plain = numpy.ones(2)
    with contextlib.suppress(ValueError):
        plain[0] = x[0]
    return plain @ x


def in_a_residual(x):
    return tk.solve_nonlinear(lambda u: u - converting(u * x + x), numpy.ones(2))[0]


@pytest.mark.parametrize("model", [converting, suppressing, storing, in_a_residual])
def test_a_refusal_that_the_program_caught(model):
    with pytest.raises(UnsupportedError, match=r"caught a refusal at .*test_guards.py:\d+"):
        record(model, [0.3, 0.2])


def test_refusals_that_steer_nothing():
    with tk.push_tape():
        x = tk.array(3.0)
        J = x * x
        assert not hasattr(x, "tobytes_in_words")
        early = tk.ReducedFunctional(2 * x, tk.Control(x))
        with contextlib.suppress(TypeError):
            float(J)
        with pytest.raises(UnsupportedError, match="Expected a Control"):
            tk.ReducedFunctional(J, x)
    assert (early.derivative(), tk.compute_gradient(J, tk.Control(x))) == (2, 6)


def test_a_refusal_at_the_prompt_is_not_held_against_the_next_command(monkeypatch, capsys):
    import code

    monkeypatch.setattr(sys, "last_value", None, raising=False)
    console = code.InteractiveConsole({"tk": tk, "np": np})
    with tk.push_tape():
        for line in ("x = tk.array(3.0)", "J = float(x) ** 2", "1 / 0", "J = x**2"):
            console.push(line)
        console.push("g = tk.compute_gradient(J, tk.Control(x))")
    assert "would turn a taped value" in capsys.readouterr().err
    assert console.locals["g"] == 6


def test_a_refusal_that_numpy_hides_is_shown():
    with pytest.raises(ValueError, match="plain ndarray") as caught, tk.push_tape():
        numpy.zeros(3)[0] = tk.array(1.0)
    assert isinstance(caught.value, tk.TapeError)


def test_a_refusal_that_compiled_code_drops_is_shown():
    with pytest.raises(TypeError, match=r"tapekit refused.*primitive"), tk.push_tape():
        Affine2D().transform(tk.array([1.0, 2.0]))
