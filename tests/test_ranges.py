"""Partial derivatives at large and tiny arguments, and beside constants of narrow types."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import tapekit as tk
import tapekit.scipy.special
from tapekit.scipy import fft


def recorded(function, point):
    with tk.push_tape():
        x = tk.array(point)
        return tk.ReducedFunctional(np.sum(function(x)), tk.Control(x))


def slopes(f):
    return f.derivative(), f.tlm(1.0), f.jacobian(sparse=True).toarray().item()


@pytest.mark.parametrize(
    ("function", "point", "slope", "bend"),
    [
        (lambda x: np.logaddexp(x, x), 1e16, 1, 0),
        (lambda x: np.logaddexp(x, -1e16), -1e16, 0.5, 0.25),
        (lambda x: np.logaddexp2(1e12 + 1, x), 1e12, 1 / 3, 2 * np.log(2) / 9),
        (lambda x: np.logaddexp(np.logaddexp(x - np.inf, 2 * x - np.inf), 3 * x), 1.0, 3, 0),
        (lambda x: np.arctan2(1e200 * x, 1e200), 1.0, 0.5, None),
        (lambda x: np.arctan2(1e-200, 1e-200 * x), 1.0, -0.5, None),
        (lambda x: np.arctan2(1e100 * x, 1e100), 1.0, 0.5, -0.5),
        (lambda x: np.hypot(3e200 * x, 4e200) / 1e200, 1.0, 1.8, 1.152),
        (lambda x: np.arcsinh(np.exp(x)), 500.0, 1, 0),
        (lambda x: np.log(1 + np.exp(x)), 500.0, 1, 0),
        (lambda x: np.log1p(np.exp(x)), 500.0, 1, 0),
        (lambda x: np.log10(np.exp(x)), -500.0, 1 / np.log(10), 0),
        (lambda x: np.exp(x) / (np.exp(x) + np.exp(400.0)), 400.0, 0.25, 0),
        (lambda x: np.sqrt(1e220 * x) / 1e110, 1.0, 0.5, -0.25),
        (lambda x: ((1e8 * x) ** 30 + 1e240) ** (1 / 30) / 2 ** (1 / 30) / 1e8, 1.0, 0.5, 29 / 4),
        (lambda x: special.betaln(1e16 * x, 2), 1.0, -2, 2),
        (lambda x: 1e12 * special.betaln(x, 1e-12), 1.0, -(np.pi**2) / 6, 2 * special.zeta(3)),
        (lambda x: special.gammainc(1e14 + 1, 1e14 + 1e7 * x), 1.0, 0.24197072, -0.24197072),
        (lambda x: special.gammainc(2, x), 0.0, 0, 1),
        (lambda x: special.kl_div(x, 1e-310), 1.0, 310 * np.log(10), 1),
    ],
)
def test_far_arguments(function, point, slope, bend):
    f = recorded(function, point)
    assert_allclose(slopes(f), slope, rtol=1e-6)
    if bend is not None:
        assert_allclose(f.hessian(1.0), bend, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    "constant",
    [np.uint8(200), np.int16(300), np.int32(70_000), np.int64(2**40), np.float32(0.3), np.True_],
    ids=repr,
)
@pytest.mark.parametrize(
    "function",
    [
        np.arctan2,
        lambda x, c: np.arctan2(c, x),
        lambda x, c: c**x,
        lambda x, c: x / c,
        lambda x, c: x * c * c,
        lambda x, c: special.xlogy(x, c),
        lambda x, c: special.xlog1py(x, c),
        lambda x, c: special.betaln(c, x),
    ],
)
def test_the_type_of_a_constant_does_not_matter(function, constant):
    narrow, wide = (
        recorded(lambda x, c=c: function(x, np.full(1, c)), 0.7)
        for c in (constant, float(constant))
    )
    assert_allclose(slopes(narrow), wide.derivative(), rtol=1e-14)
    assert_allclose(narrow.hessian(1.0), wide.hessian(1.0), rtol=1e-14)


def test_impossible_states_of_a_markov_chain_do_no_harm():
    logsumexp, moves = tapekit.scipy.special.logsumexp, np.where(np.eye(2), 0.0, -np.inf)
    f = recorded(lambda x: logsumexp(logsumexp(x + np.array([0, -np.inf]) + moves, 1)), [1.0, 2.0])
    assert_allclose(f.derivative(), [1, 0])


@pytest.mark.parametrize("library", [np.fft, fft])
def test_an_autocorrelation_by_a_real_spectrum(library):
    point = np.array([1.0, -2.0, 0.5, 3.0, 1.5, -1.0])
    f = recorded(lambda x: library.irfft(abs(library.rfft(x, 12)) ** 2)[1], point)
    neighbours = np.eye(6, k=1) + np.eye(6, k=-1)
    assert_allclose(f.derivative(), neighbours @ point, atol=1e-14)
    assert_allclose(f.hessian(point[::-1]), neighbours @ point[::-1], atol=1e-14)
