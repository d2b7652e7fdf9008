"""What programs do that were written without a tape in mind."""

import math
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pyadjoint
import pytest
from plainly import agrees, record

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import InputError, UnsupportedError

X = np.array([1.0, 2.0, 3.0])
PARTS = [
    lambda x: x[1:],
    lambda x: x[0],
    lambda x: x[1:][:1],
    lambda x: x[[0, 1]],
    lambda x: x.reshape(3, 1),
    lambda x: x.flatten(),
]


@pytest.fixture
def no_tape():
    old = pyadjoint.get_working_tape()
    pyadjoint.tape._working_tape = None
    yield
    pyadjoint.tape._working_tape = old


@pytest.mark.usefixtures("no_tape")
@pytest.mark.parametrize("part", PARTS)
def test_a_part_that_the_model_did_not_read_is_no_control(part):
    with tk.push_tape():
        x = tk.array(X)
        early = tk.Control(part(x))
        J = x @ x
        late = tk.Control(part(x))
    for control in (early, late, tk.Control(part(x))):
        with pytest.raises(InputError, match="Make the whole array the control"):
            tk.ReducedFunctional(J, control)


def test_a_part_that_nothing_reads_has_a_gradient_of_zero():
    with tk.push_tape():
        x = tk.array(X)
        controls = [tk.Control(used := x[:2]), tk.Control(x[2:])]
        J = used @ used
    assert [g.tolist() for g in tk.compute_gradient(J, controls)] == [[2, 4], [0]]


@pytest.mark.parametrize(
    "model",
    [
        lambda x, np: np.transpose([x, x**2]),
        lambda x, np: np.arange(4).dot(x) + np.arange(2) * [x[0], x[1]],
        lambda x, np: np.arange(x[1], 3, x[2] + 0.1),
        lambda x, np: np.vectorize(lambda t: t * x[0] if t > 1 else 0.0)(X),
        lambda x, np: np.arange(0, 3 * x[2], None, complex).imag + x,
        lambda x, np: np.vectorize(lambda t: 3 * t, otypes=[int])(x) * x,
        lambda x, np: x * (np.eye(2).flat == 0) + 2 * x * (x.flat != 0),
        lambda x, np: np.apply_along_axis(np.multiply, 0, [[1.0, 2.0]], x[0]),
        lambda x, np: np.arange(3 * x[2]) * x[0] * Fraction(1, 3),
        lambda x, np: x * np.array(2, np.longdouble) + x[:1] * X.astype(">f8")[:1],
        lambda x, np: np.array(x, complex).real + np.array(x > 0, float),
        lambda x, np: np.piecewise(X, [X < 2], [lambda t: t * x[0], 1]),
        lambda x, np: np.apply_along_axis(lambda row: row * x[0], 0, np.ones((2, 2))),
        lambda x, np: sum(i * value for (i,), value in np.ndenumerate(x)),
        lambda x, np: 2 * x if math.isfinite(x[0]) else x,
        lambda x, np: np.testing.assert_allclose(x, x) or 2 * x,
    ],
)
def test_careless_calls(model):
    agrees(model)


def test_an_object_array_of_taped_values_stays_taped():
    def model(x, np):
        boxes = np.empty(2, object)
        boxes[0], boxes[1] = x[0], x[1] ** 2
        return x[2:] * boxes + np.dot(x[:2], boxes)

    agrees(model)


def test_a_shape_can_be_set():
    def model(x, np):
        u, column = x**2, np.arange(2.0)
        u.shape = 2, 2
        column.resize((2, 1))
        column[0] = x[0]
        return u * column

    agrees(model)


@pytest.mark.parametrize(
    "make",
    [
        lambda np: np.fft.fftfreq(4),
        lambda np: np.hanning(4),
        lambda np: np.cumsum([0.1] * 4),
        lambda np: np.matrix(np.zeros((4, 1))),
    ],
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_more_results_are_buffers(make):
    def model(x, np):
        u = make(np)
        u[1] = x[0] * x[1]
        return np.asarray(u).ravel() * x

    agrees(model)


def test_samples_follow_taped_parameters():
    def model(x, np):
        np.random.seed(1)
        own = np.random.default_rng(2)
        return np.random.normal(x, x[0]) + own.uniform(high=x[2], size=4) + own.normal(x[1])

    agrees(model)


def test_an_adjfloat_times_a_range_is_taped():
    a = tk.AdjFloat(2.0)
    with tk.push_tape():
        J = tnp.sum(tnp.arange(3) * a + a / (tnp.arange(3) + 1) ** 0)
    assert tk.compute_gradient(J, tk.Control(a)) == 6


@pytest.mark.parametrize(
    "turn",
    [lambda u: u.T, lambda u: u[::-1], lambda u: u.ravel().reshape(2, 2), lambda u: u.T[::-1]],
)
def test_chains_of_views_stay_short(turn):
    def model(x, np):
        first = u = x.reshape(2, 2).copy()
        for _ in range(41):
            u = turn(u)
            u[0] += 0.01 * u[1]
        assert getattr(u, "_depth", 0) < 12
        return first * u

    agrees(model)


@pytest.mark.parametrize("turn", [np.transpose, lambda u: u[1:, ::-1], lambda u: u.reshape(-1, 8)])
def test_small_parts_of_a_large_view_are_read_from_its_array(turn):
    def model(x, np):
        view = turn(np.zeros((256, 256)))
        view[0, :4] = x
        for i in range(3):
            row = view[i, :4]
            view[i + 1, :4] = np.sin(row) * view[i, 1]
            row *= x
        return view[:4, :4] + row

    agrees(model)
    with tk.push_tape():
        u = tnp.zeros((256, 256))
        u[:] = tk.array(2.0)
        early, late = turn(u), turn(u)
        control = tk.Control(early)
        J = early[1, 1] ** 2 + late[2, 2]
    assert tk.compute_gradient(J, control).sum() == 4
    with pytest.raises(InputError, match="Make the control first"):
        tk.ReducedFunctional(J, tk.Control(late))


def at_rest(speed):
    def model(p):
        h, u = tnp.ones(12), tnp.zeros(12)
        h[:3] += p[0]
        for _ in range(3):
            u -= 0.3 * (np.roll(h, -1) - h) + p[1] * u * speed(u, 0.5 * u)
            h -= 0.3 * (u - np.roll(u, 1))
        return np.sum(h**3)

    return model


def distances(p):
    x = p[0] * X + p[1] * X**2
    return np.sum(np.exp(-np.sqrt((x - x[:, None]) ** 2 + (2 * x - 2 * x[:, None]) ** 2)))


def dry_ground(p):
    h = np.maximum(p[0] - np.linspace(0, 1, 5), 0)
    return np.sum(np.diff(p[1] * np.sqrt(9.81 * h) + h ** (5 / 3)) ** 2)


@pytest.mark.parametrize(
    "model",
    [at_rest(np.hypot), at_rest(lambda u, v: (u * u + v * v) ** 0.5), distances, dry_ground],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zeros_that_stay_zero_need_no_derivative(model):
    f, v = record(model, [0.4, 0.2]), np.array([1.0, -0.5])
    for point in np.array([[0.6, 0.3], [0.3, 0.5]]):
        before, here, after = (float(model(point + h * v)) for h in (-1e-4, 0, 1e-4))
        f(point)
        slope = float(model(point + 1e-6 * v) - model(point - 1e-6 * v)) / 2e-6
        assert [f.derivative() @ v, f.tlm(v)] == pytest.approx([slope, slope], rel=1e-6)
        assert f.hessian(v) @ v == pytest.approx((after - 2 * here + before) / 1e-8, rel=1e-4)


@pytest.mark.parametrize(
    "model", [lambda x: np.cbrt(x**3), lambda x: np.sqrt(np.maximum(x, 0)) ** 2]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_zero_that_moves_gives_no_false_derivative(model):
    assert np.isnan(record(model, 0.0).derivative())


def test_any_import_line_can_be_changed():
    program = """
from tapekit.numpy import *
from tapekit.numpy.typing import NDArray
from tapekit.numpy.polynomial.legendre import leggauss
from tapekit.scipy.spatial.distance import cdist
from tapekit.scipy.sparse.csgraph import laplacian
import scipy.spatial.distance, tapekit as tk
assert cdist.__wrapped__ is scipy.spatial.distance.cdist
assert vectorize(lambda x: 2 * x)(tk.array([1, 2])).tolist() == [2, 4]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_vectorize_takes_its_type_from_the_first_result():
    def ramp(t):
        return t if t > 0 else 0

    with pytest.raises(UnsupportedError, match=r"truncate.*otypes=\[float\]"):
        tk.grad(lambda x: tnp.vectorize(ramp)(x).sum())([-1.0, 1.5])
    agrees(lambda x, np: np.vectorize(ramp, otypes=[float])(-x))
    agrees(lambda x, np: np.vectorize(lambda t: 1 if t > 0 else 2.5)(x) * x)
