"""Derivatives where differences cannot give them: at kinks, at zeros, and next to cancellation."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import tapekit as tk
from tapekit.errors import BranchError, InputError


def functional(function, point):
    with tk.push_tape():
        x = tk.array(point)
        control = tk.Control(x)
        return tk.ReducedFunctional(np.sum(function(x)), control)


def derivatives(function, point):
    """The gradient and the Hessian at `point`, recorded elsewhere. All sweeps have to agree."""
    point = np.asarray(point, float)
    f = functional(function, point + np.linspace(0.3, 0.7, point.size).reshape(point.shape))
    f(point)
    gradient, units = f.derivative(), np.eye(point.size).reshape(-1, *point.shape)
    assert_allclose([f.tlm(unit) for unit in units], np.ravel(gradient), rtol=1e-13)
    assert_allclose(f.jacobian(sparse=True).toarray()[0], np.ravel(gradient), rtol=1e-13)
    return gradient, np.array([np.ravel(f.hessian(unit)) for unit in units])


@pytest.mark.parametrize(
    ("function", "point", "gradient"),
    [
        (np.abs, [0], [1]),
        (lambda x: np.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda x: np.sort(x) * [1, 2, 3], [5, 5, 0], [2, 3, 1]),
        (lambda x: np.interp(x, [0, 1, 2], [0, 1, 4]), [-1, 0, 1, 2, 3], [0, 1, 3, 3, 0]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (np.std, [1, 1], [0, 0]),
        (lambda x: np.hypot(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: abs(x[0] + 1j * x[1]), [0, 0], [0, 0]),
        (lambda x: x % 1, [1], [1]),
        (lambda x: np.sign(x) + np.floor(x) + np.round(x + 0.5) + 0 * x, [0], [0]),
        (lambda x: x.astype(np.float32), [0.1], [1]),
    ],
)
def test_the_value_at_a_kink(function, point, gradient):
    assert_array_equal(derivatives(function, point)[0], gradient)


@pytest.mark.parametrize(
    ("function", "point", "gradient", "hessian"),
    [
        (np.prod, [0, 2, 3], [6, 0, 0], [[0, 3, 2], [3, 0, 0], [2, 0, 0]]),
        (np.prod, [0, 0, 3], [0, 0, 0], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
        (np.cumprod, [2, 0, 3], [1, 8, 0], [[0, 4, 0], [4, 0, 2], [0, 2, 0]]),
        (np.var, [0, 0], [0, 0], [[0.5, -0.5], [-0.5, 0.5]]),
        (lambda x: np.std(x) ** 2, [1, 1], [0, 0], [[0.5, -0.5], [-0.5, 0.5]]),
        (lambda x: np.linalg.norm(x) ** 2, [0, 0], [0, 0], 2 * np.eye(2)),
        (lambda x: np.linalg.norm(x) ** 4, [0, 0], [0, 0], np.zeros((2, 2))),
        (lambda x: np.square(np.hypot(x[0], x[1])), [0, 0], [0, 0], 2 * np.eye(2)),
        (lambda x: abs(x[:1] + 1j * x[1:]) ** 2, [0, 0], [0, 0], 2 * np.eye(2)),
        (lambda x: abs(x) ** 2, [0], [0], [[2]]),
        (lambda a: np.where(a > 1, np.sqrt(a), 0), [0, 4], [0, 0.25], np.diag([0, -1 / 32])),
        (lambda a: a ** [0, 1, 2], [0, 0, 0], [0, 1, 0], np.diag([0, 0, 2])),
        (lambda a: np.vander(a, 3), [0], [1], [[2]]),
        (lambda a: np.max(np.sqrt(a)), [0, 4], [0, 0.25], np.diag([0, -1 / 32])),
        (lambda a: np.nansum(np.sqrt(a)), [-1, 4], [0, 0.25], np.diag([0, -1 / 32])),
        (np.cbrt, [-8], [1 / 12], [[1 / 144]]),
        (np.sinc, [0], [0], [[-(np.pi**2) / 3]]),
        (np.sinc, [1e-12], [-(np.pi**2) / 3e12], [[-(np.pi**2) / 3]]),
        (np.i0, [0], [0], [[0.5]]),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_smooth_functions_are_right_at_awkward_points(function, point, gradient, hessian):
    found = derivatives(function, point)
    assert_allclose(found[0], gradient, rtol=1e-13)
    assert_allclose(found[1], hessian, rtol=1e-13)


@pytest.mark.parametrize("x", [1e-5, 0.01, 0.1999, 0.2001, 3.3])
def test_sinc_keeps_its_digits(x):
    expected = np.pi * scipy.special.spherical_jn(0, np.pi * x, derivative=True)
    assert_allclose(derivatives(np.sinc, x)[0], expected, rtol=1e-13)


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda x: np.clip(x, 0, 1), 1),
        (lambda x: np.where(x > 0, 3 * x, 0), 3),
        (np.fabs, 1),
        (scipy.special.erf, 2 / np.sqrt(np.pi) * np.exp(-0.25)),
    ],
)
def test_a_scalar_keeps_its_derivative(function, slope):
    assert_allclose(derivatives(function, 0.5)[0], slope)


def test_a_hessian_through_the_tip_of_a_cone_is_nan_and_not_wrong():
    gradient, hessian = derivatives(lambda x: (np.linalg.norm(x) / 2) ** 2, [0, 0])
    assert_array_equal(gradient, 0)
    assert np.isnan(np.diag(hessian)).all()


def test_the_square_of_a_length_sees_no_later_write():
    def model(x):
        z, w = x + 1j, np.array([3.0, 4.0])
        first, second, third = abs(z), np.hypot(x, w), abs(z)
        z[0], w[0], third[0] = 0, 0, 0
        return first**2 + second**2 + third**2

    f = functional(model, [1.0, 2.0])
    assert_allclose(f([2.0, 3.0]), np.sum(model(np.array([2.0, 3.0]))))
    assert_allclose(f.derivative(), [8, 18])


def test_a_length_as_a_control():
    with tk.push_tape():
        early, late = (np.linalg.norm(tk.array([3.0, 4.0])) for _ in range(2))
        control = tk.Control(early)
        J = early**2 + late**2
    assert tk.ReducedFunctional(J, control).derivative() == 10
    with pytest.raises(InputError, match="Make the control first"):
        tk.ReducedFunctional(J, tk.Control(late))
    with tk.push_tape():
        assert tk.compute_derivative(late**2, tk.Control(late)) == 10


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[np.nonzero(x > 0)],
        lambda x: np.extract(x > 0, x),
        lambda x: np.unique(np.maximum(x, 0)),
        lambda x: np.trim_zeros(np.maximum(x, 0)),
        lambda x: np.repeat(x, 1 + (x > 0)),
        lambda x: np.roll(x, np.argmax(x)),
        lambda x: np.bincount(np.astype(x + 3, int), x),
        lambda x: np.piecewise(x, [x > 0], [np.cumsum]),
    ],
)
def test_a_choice_that_sets_a_shape_is_guarded(function):
    f = functional(function, [-1.0, -2.0, 1.0])
    with pytest.raises(BranchError, match=r"test_kinks\.py:\d+"):
        f([3.0, 2.0, 1.0])


def test_a_bin_that_turns_negative_is_not_wrapped_around():
    f = functional(lambda x: np.bincount(x.astype(int), x, 4), [1.5, 2.5])
    with pytest.raises(InputError, match="negative"):
        f([-1.5, 2.5])


def test_an_option_array_replays_as_it_was():
    def model(x):
        looked_at = np.array([True, False])
        result = x * np.any(x > 0, where=looked_at)
        looked_at[:] = False
        return result

    assert functional(model, [1.0, 2.0])([2.0, 3.0]) == 5


def test_sparse_jacobians_stay_sparse():
    n = 3000
    for function, per_row in [
        (lambda x: np.convolve(x, [1, -2, 1], "same"), 3),
        (lambda x: np.diff(np.pad(x, 1, "wrap"), 2), 3),
        (lambda x: np.einsum("ei,ij->ej", x.reshape(-1, 3), np.ones((3, 3))), 3),
        (lambda x: np.cumsum(x.reshape(-1, 2), 1), 2),
        (lambda x: np.max(x.reshape(-1, 3), 1), 1),
        (lambda x: np.prod(x.reshape(-1, 3), 1), 3),
        (lambda x: np.interp(np.arange(n) + 0.5, np.arange(n), x), 2),
        (lambda x: np.bincount(np.arange(n) // 2, x), 2),
    ]:
        with tk.push_tape():
            x = tk.array(np.sin(np.arange(n)))
            jacobian = tk.compute_jacobian(function(x), tk.Control(x), sparse=True)
        assert np.diff(jacobian.indptr).max() == per_row


@pytest.mark.parametrize(("decimals", "slope"), [(2, 0), (6, 0), (7, 1), (12, 1)])
def test_rounding_that_only_clears_noise_keeps_the_slope(decimals, slope):
    x = np.array([0.0, 1 / 3, -250.123456789012345])
    f = tk.trace(lambda x: np.round(x, decimals), np.ones(3))
    assert np.array_equal(f(x), np.round(x, decimals))
    assert f.derivative().tolist() == [slope] * 3
    assert tk.grad(lambda x: round(x, decimals))(1 / 3) == slope
