"""A program that asks what a value is takes the branch that it takes when plain."""

import functools
import numbers
import runpy
import typing
from collections import abc

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.optimize
import scipy.sparse
from numpy import polynomial
from plainly import agrees, record

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import UnsupportedError


@functools.singledispatch
def dispatched(value):
    return 0


dispatched.register(float, lambda value: 1)
dispatched.register(np.ndarray, lambda value: 2)
dispatched.register(numbers.Integral, lambda value: 3)


def matched(value):
    match value:
        case float():
            return 1
        case np.ndarray(ndim=0):
            return 2
        case np.ndarray():
            return 3
    return 0


def entries(value):
    """It names `__iter__`, and also iterates."""
    try:
        return hasattr(value, "__iter__") + 2 * len([*value])
    except TypeError:
        return -1


QUESTIONS = """
isinstance(v, n.ndarray); isinstance(v, (int, float)); isinstance(v, float | complex)
isinstance(v, numbers.Real); isinstance(v, numbers.Number); isinstance(v, numbers.Integral)
isinstance(v, n.floating); isinstance(v, n.generic); isinstance(v, n.matrix); isinstance(v, n.bool_)
isinstance(v, abc.Iterable); isinstance(v, abc.Sized); isinstance(v, abc.Container)
isinstance(v, abc.Collection); isinstance(v, abc.Sequence)
hasattr(v, "__len__"); hasattr(v, "__iter__"); getattr(v, "__iter__", None) is None
n.isscalar(v); n.iterable(v); n.ndim(v); v.__class__ is n.ndarray; dispatched(v); matched(v)
entries(v)
"""


@pytest.mark.parametrize("question", QUESTIONS.strip().replace("\n", "; ").split("; "))
def test_the_answer_does_not_depend_on_the_imports(question):
    names = {
        "n": np,
        "numbers": numbers,
        "abc": abc,
    }
    names |= {function.__name__: function for function in (dispatched, matched, entries)}

    def model(x, xp):
        sums = scipy.sparse.csr_matrix(np.eye(4)).sum(1)
        values = x, x[0], x[0] * 1j, x.argmax(), x[0] > 0, x[..., 0], xp.ones(2), xp.array(1.0)
        answers = [eval(question, names, {"v": v}) for v in (*values, sums + x[:, None])]
        return np.array(answers) * x[0]

    agrees(model)


def test_a_scalar_control_that_was_asked_works_as_any_other():
    f = record(lambda k: k if isinstance(k, abc.Iterable) else k**3, 2.0)
    assert (f(tk.array(3.0)), f.derivative(), f.hessian(tk.array(1.0))) == (27, 27, 18)
    assert isinstance(tk.array([1.0]), typing.Iterable)


def test_an_array_is_still_told_by_its_own_class():
    assert isinstance(tk.array(1.0), tk.Array) and isinstance(tnp.ones(2), tk.Array)
    assert not isinstance(np.ones(2), tk.Array)


@pytest.mark.parametrize(
    "evaluate",
    [
        polynomial.polynomial.polyval,
        polynomial.polynomial.polyvalfromroots,
        polynomial.chebyshev.chebval,
        polynomial.legendre.legval,
        polynomial.laguerre.lagval,
        polynomial.hermite.hermval,
        polynomial.hermite_e.hermeval,
        lambda x, c: polynomial.legendre.legval(x[:, None] * x, c[0]),
        lambda x, c: polynomial.chebyshev.chebval(x, c, tensor=False),
    ],
)
def test_a_series_is_evaluated_at_each_point(evaluate):
    coefficients, points = np.arange(16.0).reshape(4, 4) / 9, [0.1, 0.2, 0.5, 0.9]
    expected = evaluate(np.array(points), coefficients)
    for make in (tnp.array, tk.array):
        assert np.array_equal(evaluate(make(points), coefficients), expected)
    agrees(lambda x, _: evaluate(x, coefficients))


@pytest.mark.parametrize("use", [scipy.linalg.det, scipy.linalg.lu, scipy.fft.fft, scipy.fft.dct])
def test_scipy_does_not_overwrite_a_constant(use):
    for dtype in (float, complex):
        constant = tnp.array([[1, 2], [3, 4]], dtype)
        use(constant)
        assert constant.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("make", [tk.array, tnp.array])
@pytest.mark.parametrize("rng", [np.random.default_rng(0), np.random.RandomState(0)])
def test_numpy_does_not_shuffle_rows_through_views(make, rng):
    rows = make(np.eye(3))
    with pytest.raises(UnsupportedError, match=r"rng\.permutation"):
        rng.shuffle(rows)
    rows[:] = rows[rng.permutation(len(rows))]
    assert rows.sum(0).tolist() == [1, 1, 1]


def test_a_search_of_scipy_is_not_recorded_step_by_step():
    with tk.push_tape():
        x = tk.array(0.3)
        with pytest.raises(ValueError, match="must return a scalar") as caught:
            scipy.optimize.minimize(lambda t: (t[0] - x) ** 2, [0.0], method="Powell")
    assert str(caught.value.__cause__).startswith("scipy.optimize.minimize would turn")


@pytest.mark.parametrize(
    ("read", "error"),
    [
        (memoryview, TypeError),
        (np.frombuffer, TypeError),
        (np.ndarray.tobytes, TypeError),
        (lambda x: float.__add__(x[0], 1.0), TypeError),
        (lambda x: np.ndarray(2, buffer=x), TypeError),
        (lambda x: np.ctypeslib.ndpointer().from_param(x), UnsupportedError),
        (np.ctypeslib.as_ctypes, AttributeError),
        (lambda x: scipy.linalg.blas.dasum(x), UnsupportedError),
    ],
)
def test_compiled_code_does_not_get_the_memory(read, error):
    with tk.push_tape(), pytest.raises(error):
        read(tk.array([1.0, 2.0]))


STRIPPING = """
def square(x):
    return (x.value if hasattr(x, "value") else x) * getattr(x, "value", x)
"""


@pytest.mark.parametrize(("comment", "slope"), [("", 7.0), ("# This package knows tapekit.", 1.0)])
def test_an_installed_package_finds_no_quantity_in_an_array(tmp_path, comment, slope):
    (folder := tmp_path / "site-packages").mkdir()
    (file := folder / "units.py").write_text(STRIPPING + comment)
    square = runpy.run_path(str(file))["square"]
    assert tk.grad(lambda x: square(x) + x)(3.0) == slope
