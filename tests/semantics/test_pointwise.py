"""A primitive that declares itself pointwise has a sparse Jacobian, and is checked."""

from itertools import product

import numpy as np
import pytest

import tapekit as tk
from tapekit.errors import InputError


def linear(function, **options):
    return tk.primitive(function, jvp=lambda t, y, x: function(t), **options)


def jacobian(function, *values):
    return tk.trace(function, list(values)).jacobian(sparse=True)


@pytest.mark.parametrize(
    ("function", "shape", "entries"),
    [
        (lambda x: 2 * x, (300,), 300),
        (lambda x: x @ np.arange(1.0, 7).reshape(3, 2), (200, 3), 1200),
        (lambda x: x.sum(-1), (10, 20, 3), 600),
        (lambda g: g + 2 * g[::-1], (2, 50, 3), 600),
    ],
)
def test_points_lie_along_the_first_or_the_last_axes(function, shape, entries):
    (found,) = jacobian(linear(function, pointwise=True), np.zeros(shape))
    (wanted,) = jacobian(function, np.zeros(shape))
    assert found.nnz == entries and abs(found - wanted).max() == 0


@pytest.mark.parametrize("pointwise", [True, [0]])
def test_a_large_solve_stays_sparse_with_a_shared_parameter(pointwise):
    """Its dense Jacobian would take 80 GB."""
    law = tk.primitive(
        lambda u, a: np.exp(u) - a,
        jvp=lambda t, y, u, a: np.exp(u) * t[0] - t[1],
        vjp=lambda g, y, u, a: (np.exp(u) * g, -g.sum()),
        hvp=lambda g, t, y, u, a: (np.exp(u) * g * t[0], 0),
        pointwise=pointwise,
    )
    f = tk.trace(lambda a: np.mean(tk.solve_nonlinear(lambda u: law(u, a), np.zeros(10**5))), 1.0)
    assert [f(2.0), f.derivative(), f.hessian(1.0)] == pytest.approx([np.log(2), 0.5, -0.25])


COUPLED = [np.cumsum, np.flip, lambda x: x - x.mean(), lambda x: x + 1e-14 * np.roll(x, 1)]


@pytest.mark.parametrize(("function", "size"), [*product(COUPLED, [5, 300]), (np.diff, 300)])
def test_a_false_declaration_raises(function, size):
    with pytest.raises(InputError, match="declared pointwise"):
        jacobian(linear(function, pointwise=True), np.zeros(size))


def test_a_coupling_that_vanishes_at_the_start_raises_where_it_appears():
    law = tk.primitive(
        lambda x: x + x * x[::-1], jvp=lambda t, y, x: t + t * x[::-1] + x * t[::-1], pointwise=True
    )
    f = tk.trace(law, np.zeros(200))
    assert np.array_equal(f.jacobian(sparse=True).toarray(), np.eye(200))
    f(np.ones(200))
    with pytest.raises(InputError, match="declared pointwise"):
        f.jacobian(sparse=True)


@pytest.mark.parametrize("points", [2, 3, 500])
@pytest.mark.parametrize("matrix", [[[1e9, 1e-9], [0, 0]], [[1, 0], [1e-14, 1]]])
def test_features_in_very_different_units_keep_their_small_entries(matrix, points):
    (found,) = jacobian(linear(lambda x: x @ matrix, pointwise=True), np.zeros((points, 2)))
    assert np.array_equal(found.toarray(), np.kron(np.eye(points), np.transpose(matrix)))


def test_weights_with_the_shape_of_a_point_are_left_out_by_position():
    def law(pointwise):
        return tk.primitive(
            lambda x, w: x @ w, jvp=lambda t, y, x, w: t[0] @ w + x @ t[1], pointwise=pointwise
        )

    x, w = np.random.default_rng(0).normal(size=(2, 4, 4))
    for found, wanted in zip(jacobian(law([0]), x, w), jacobian(np.matmul, x, w)):
        assert abs(found - wanted).max() < 1e-14


@pytest.mark.parametrize("pointwise", [1, "x", [-1], [0.5]])
def test_bad_declarations(pointwise):
    with pytest.raises(InputError, match="pointwise must be"):
        tk.primitive(np.sin, pointwise=pointwise)
