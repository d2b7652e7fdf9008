"""Derivatives through eigenvectors and singular vectors, where the values almost repeat."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapekit as tk
from tapekit.errors import SolveError
from tapekit.scipy import linalg, sparse
from tapekit.scipy.sparse.linalg import eigsh

WEIGHTS, NOISE, DIRECTION = np.random.default_rng(0).normal(size=(3, 3, 3))
TURN = np.linalg.qr(WEIGHTS).Q


def recorded(function, point):
    with tk.push_tape():
        x = tk.array(point)
        return tk.ReducedFunctional(function(x), tk.Control(x))


def assert_right(function, point, v, step=3e-4):
    units = step * np.eye(point.size).reshape(-1, *point.shape)

    def gradient(x):
        return np.reshape([function(x + e) - function(x - e) for e in units], x.shape) / (2 * step)

    f, action = recorded(function, point), gradient(point + step * v) - gradient(point - step * v)
    assert_allclose(f.derivative(), gradient(point), atol=1e-5)
    assert_allclose(f.hessian(v), action / (2 * step), atol=2e-4)


def polar(a):
    left, _, right = np.linalg.svd(a, full_matrices=False)
    return np.sum(np.sin(WEIGHTS[:, : a.shape[-1]] * np.real(left @ right)))


def projector(vectors):
    return np.sum(np.sin(WEIGHTS * (vectors[:3, :2] @ vectors[:3, :2].T)))


@pytest.mark.parametrize("gap", [1e-9, 1e-7, 1e-5])
class TestFunctionsOfAWholeCluster:
    def test_polar_factors(self, gap):
        a = TURN + gap * NOISE
        assert_right(polar, a, DIRECTION)
        assert_right(polar, a[:, :2], DIRECTION[:, :2])
        assert_right(lambda x: polar(np.stack([x * (1 + 1j), x + NOISE])), a, DIRECTION / 9)

    def test_a_projector_with_a_mass_matrix(self, gap):
        def function(x):
            return projector(linalg.eigh(x[0] + x[0].T, x[1] + x[1].T)[1])

        point = np.stack([TURN * [1, 1 + gap, 4] @ TURN.T, np.eye(3)])
        assert_right(function, point, np.stack([DIRECTION, NOISE]) / 3)

    def test_sparse_modes(self, gap):
        def function(x):
            bands = x[1, 1:], x[0], x[1, 1:]
            return projector(eigsh(sparse.diags_array(bands, offsets=[-1, 0, 1]), 2, sigma=0)[1])

        point = np.array([[1, 1 + gap, 3, 4, 5, 6], [0, gap, 0, 0, 0, 0]])
        assert_right(function, point, np.cos(np.arange(12.0)).reshape(2, 6))


def test_a_projector_on_a_space_that_is_almost_null():
    a = TURN * [0, 1e-13, 1] @ TURN.T
    assert_right(lambda x: projector(np.linalg.eigh(x)[1]), a, DIRECTION / 9)


def test_one_of_two_close_vectors_keeps_its_large_hessian():
    f = recorded(
        lambda t: np.linalg.eigh([[1, 0], [0, 1 + 2**-27]] + t * (1 - np.eye(2)))[1][0, 0] ** 2, 0.0
    )
    assert_allclose(f.hessian(1.0), -2 * 2.0**54)


def test_a_hessian_that_rounding_leaves_no_digits_is_refused():
    def stretch(a):
        _, sizes, right = np.linalg.svd(a)
        return np.sum(WEIGHTS * (right.T * sizes @ right))

    a = TURN + 1e-8 * NOISE
    with pytest.raises(SolveError, match=r"no digits.*singular values.*sqrtm"):
        recorded(stretch, a).hessian(DIRECTION)
    assert_right(lambda x: np.sum(WEIGHTS * linalg.sqrtm(x.T @ x)), a, DIRECTION)
