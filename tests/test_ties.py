"""Derivatives at ties, where users start: at zero, or at a constant."""

import numpy as np
import pyadjoint
import pytest
from numpy.testing import assert_allclose
from pyadjoint import AdjFloat

import tapekit as tk
from tapekit.scipy import sparse


def recorded(function, point):
    with tk.push_tape():
        x = tk.array(point)
        return tk.ReducedFunctional(np.sum(function(x)), tk.Control(x))


def gradient(function, point):
    """At `point`, recorded elsewhere. All sweeps have to agree."""
    point = np.asarray(point, float)
    f = recorded(function, point + np.linspace(0.3, 0.7, point.size).reshape(point.shape))
    f(point)
    found, units = f.derivative(), np.eye(point.size).reshape(-1, *point.shape)
    assert_allclose([f.tlm(unit) for unit in units], np.ravel(found), atol=1e-15)
    assert_allclose(f.jacobian(sparse=True).toarray()[0], np.ravel(found), atol=1e-15)
    return found


def scattered(x):
    largest = 1 * x[:2]
    np.maximum.at(largest, [0, 0, 1], x[2:])
    return largest


THIRD = 1 / 3


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        *[
            (lambda x, f=f: f(x[0], x[1]), [1, 1], [0.5, 0.5])
            for f in (np.maximum, np.minimum, np.fmax, np.fmin)
        ],
        (lambda x: np.maximum(0, x), [-1, 0, 1], [0, 0.5, 1]),
        (lambda x: np.minimum(x[0], [-1, 0, 1]), [0], [1.5]),
        (lambda x: np.fmax(x, [np.nan, 0]), [0, 0], [1, 0.5]),
        (lambda x: np.clip(x, 0, None), [-1, 0, 1], [0, 0.5, 1]),
        (lambda x: x.clip(max=0), [-1, 0, 1], [1, 0.5, 0]),
        (lambda x: np.clip(x, 0, np.inf), [0], [0.5]),
        (lambda x: np.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda x: np.clip(x[0], x[1], x[2]), [0, 0, 1], [1, 0, 0]),
        *[
            (f, [2, 2, 2], [THIRD] * 3)
            for f in (np.max, np.min, np.nanmax, np.nanmin, np.maximum.reduce, np.fmin.reduce)
        ],
        (np.max, [1, 2, 2], [0, 0.5, 0.5]),
        (lambda x: x.min(0) * [1, 2], [[1, 0], [1, 3]], [[0.5, 2], [0.5, 0]]),
        (lambda x: np.nanmax(x * [1, np.nan, 1]), [1, 1, 1], [0.5, 0, 0.5]),
        (lambda x: np.max(x, initial=0), [0, 0], [THIRD, THIRD]),
        (lambda x: np.max(x, initial=0, where=[True, False]), [0, 0], [0.5, 0]),
        (np.ptp, [1, 1, 2], [-0.5, -0.5, 1]),
        (lambda x: np.linalg.norm(x, np.inf), [-1, 1, 0], [-0.5, 0.5, 0]),
        (lambda x: np.maximum.accumulate(x)[3], [1, 1, 0, 1, 1], [THIRD, THIRD, 0, THIRD, 0]),
        (np.minimum.accumulate, [1, 1, 0, 0], [1.5, 0.5, 1.5, 0.5]),
        (lambda x: np.maximum.reduceat(x, [0, 3]), [1] * 5, [THIRD] * 3 + [0.5] * 2),
        (scattered, [1] * 5, [THIRD, 0.5, THIRD, THIRD, 0.5]),
        (lambda x: sparse.diags_array(x).tocsr().max(), [1, 1], [0.5, 0.5]),
        (lambda x: sparse.diags_array(x).tocsr().maximum(0).sum(), [0, 1], [0.5, 1]),
    ],
)
def test_a_tie_is_split_evenly(function, point, expected):
    assert_allclose(gradient(function, point), expected, atol=1e-15)


@pytest.mark.parametrize(
    "identity",
    [
        lambda x: np.maximum(x, 0) + np.minimum(x, 0),
        lambda x: np.maximum(0, x) - np.maximum(-x, 0),
        lambda x: np.clip(x, 0, None) + np.clip(x, -np.inf, 0),
        lambda x: np.max(x) + np.min(x),
        lambda x: 2 * np.maximum(x, 0) - abs(x),
        lambda x: np.fabs(-x) + 2 * np.minimum(0.0, x),
        lambda x: (x + abs(x)) / 2 - (abs(-x) - x) / 2,
        lambda x: 2 * np.maximum(x[0], x[1]) - abs(x[1] - x[0]),
        lambda x: 2 * np.minimum(x[0], x[1]) + abs(x[1] - x[0]),
        lambda x: abs(x / np.array([-2.0, -4.0])) * [2, 4] - 2 * np.maximum(-x, 0),
        lambda x: np.sort(x)[0] + np.sort(x)[1],
        lambda x: 2 * np.median(x),
    ],
)
def test_a_smooth_function_of_kinks_has_its_gradient(identity):
    assert_allclose(gradient(identity, [0, 0]), [1, 1])


@pytest.mark.parametrize(
    ("function", "slope", "bend"),
    [
        (lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))), 0.5, 0.25),
        (lambda x: np.log1p(np.exp(-abs(3 * x))) - 3 * np.minimum(0, -x), 1.5, 2.25),
        (lambda x: np.where(x >= 0, 1, np.exp(-abs(x))) / (1 + np.exp(-abs(x))), 0.25, 0),
        (lambda x: np.minimum(abs(x), 1) ** 2 + abs(x) * abs(-x), 0, 4),
        (lambda x: (np.maximum(x, 0) - np.maximum(-x, 0)) ** 2, 0, 2),
    ],
)
def test_stable_forms_of_smooth_functions_at_zero(function, slope, bend):
    f = recorded(function, 0.0)
    assert_allclose([f.derivative(), f.hessian(1.0)], [slope, bend], atol=1e-15)


def test_abs_splits_only_beside_another_kink_on_its_path():
    assert_allclose(gradient(lambda x: np.maximum(x[0], 0) + abs(x[1]), [0, 0]), [0.5, 0])
    assert_allclose(gradient(lambda x: abs(x) + abs(x), [0]), [2])
    assert_allclose(gradient(lambda x: abs(x) if np.max(x) < 9 else x, [0]), [1])


def sigmoid(x):
    return np.where(x >= 0, 1, np.exp(-abs(1 * x))) / (1 + np.exp(-abs(x)))


def softplus(x):
    return np.maximum(x[:], 0) + np.log1p(np.exp(-abs(x[:, None])))[:, 0]


SMOOTH = {
    "copies": (lambda x: np.maximum(x, 0) + np.minimum(x.copy(), 0) + abs(x) ** 3, 1, 0),
    "rolls": (lambda x: np.maximum(np.roll(x, 1), 0) + np.roll(x - abs(x), 1) / 2, 1, 0),
    "tanh": (lambda x: np.maximum(x, 0) - np.arctanh(np.maximum(np.tanh(-x), 0)), 1, 0),
    "softplus": (softplus, 0.5, 0.25),
    "masked softplus": (
        lambda x: np.where(x < 30, np.log1p(np.exp(-abs(x))), 0) + np.maximum(x, 0),
        0.5,
        0.25,
    ),
    "sigmoid": (lambda x: sigmoid(x) + np.maximum(x, -1), 1.25, 0),
    "shifted": (
        lambda x: np.where((y := x + 1) >= 1, 1, -1) * np.tanh(abs(2 * (y - 1))) + abs(y),
        3,
        0,
    ),
    "both": (lambda x: softplus(x) + sigmoid(x) + softplus(x), 1.25, 0.5),
    "copysign": (lambda x: np.copysign(np.tanh(abs(x)), x) + np.maximum(x, -1), 2, 0),
    "halves": (lambda x: np.maximum(x, 0) ** 2 + np.minimum(x, 0) ** 2, 0, 2),
    "reduction": (lambda x: np.stack([x, -x]).max(0) ** 2 + np.stack([x, -x]).min(0) ** 2, 0, 4),
    "cosh": (lambda x: np.cosh(abs(x)) + abs(x) * abs(-x) + np.maximum(x, -1), 1, 3),
    "second order": (lambda x: abs(x * x) + np.maximum(x * x, 0) + np.minimum(np.cos(x), 1), 0, 3),
}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_functions_of_kinks_however_they_are_spelt(name, checkpointed):
    function, slope, bend = SMOOTH[name]
    with tk.push_tape() as tape:
        if checkpointed:
            tape.enable_checkpointing(memory="3 kB")
        x, J = tk.array([0.3, -0.4]), 0
        for _ in tape.timestepper(range(2)):
            J = J + np.sum(function(x)) / 2
        f = tk.ReducedFunctional(J, tk.Control(x))
    v = np.array([1.0, -2])
    away = f.hessian(v)
    f([0, 0])
    assert_allclose([f.derivative(), f.hessian(v) / v], [[slope] * 2, [bend] * 2], atol=1e-15)
    assert_allclose(f.hessian(-v), -bend * v, atol=1e-15)
    f([0.3, -0.4])
    assert_allclose(f.hessian(v), away)


def test_a_softplus_in_a_residual():
    f = recorded(lambda x: tk.solve_nonlinear(lambda u: u - softplus(x + 0 * u), np.ones(1)), [0.0])
    assert_allclose([f.derivative(), f.hessian([1.0])], [[0.5], [0.25]])


def test_block_by_block_a_split_abs_has_a_gradient_and_no_hessian():
    with tk.push_tape() as tape:
        x = tk.array([0.0])
        J = np.sum(softplus(x))
    J.block_variable.adj_value = 1.0
    for block in reversed(tape.get_blocks()):
        block.evaluate_adj()
    assert_allclose(x.block_variable.adj_value, 0.5)
    with pytest.raises(tk.TapeError, match="block by block"):
        next(b for b in tape.get_blocks() if str(b) == "absolute").evaluate_hessian()


@pytest.mark.parametrize("choice", [np.maximum, np.minimum])
@pytest.mark.parametrize("tape", [tk.Tape, pyadjoint.Tape])
def test_a_tie_of_two_adjfloats_goes_to_the_first_and_one_with_a_number_is_split(choice, tape):
    with tk.push_tape(), tk.set_working_tape(tape()):
        a, b = AdjFloat(1.0), AdjFloat(1.0)
        outputs = [choice(a, b), choice(2 * b, 2 * a), choice(a, 1), choice(0.0, b - 1)]
        f = tk.ReducedFunctional(outputs, [tk.Control(a), tk.Control(b)])
    assert f.jacobian() == [[1, 0], [0, 2], [0.5, 0], [0, 0.5]]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_upwinding_at_rest_has_the_mean_of_its_one_sided_slopes(checkpointed):
    x = np.arange(20) / 20

    def misfit(c, steps=iter):
        u = np.sin(2 * np.pi * x)
        for _ in steps(range(6)):
            behind, ahead = u - np.roll(u, 1), np.roll(u, -1) - u
            u = u - 0.1 * (np.maximum(c, 0) * behind + np.minimum(0, c) * ahead)
        return np.sum((u - np.sin(2 * np.pi * (x - 0.05))) ** 2)

    with tk.push_tape() as tape:
        if checkpointed:
            tape.enable_checkpointing(memory="3 kB")
        c = tk.array(0.0)
        f = tk.ReducedFunctional(misfit(c, tape.timestepper), tk.Control(c))
    assert_allclose([f.derivative(), f.tlm(1.0)], (misfit(1e-7) - misfit(-1e-7)) / 2e-7, rtol=1e-6)


@pytest.mark.parametrize(
    "softplus",
    [
        lambda x: np.maximum(x - 1, 0) + np.log1p(np.exp(-abs(x - 1))),
        lambda x: np.log1p(np.exp(-abs(1 - x))) + np.maximum(1, x) - 1,
    ],
)
def test_a_softplus_of_adjfloats(softplus):
    with tk.push_tape():
        x = tk.AdjFloat(1.0)
        f = tk.ReducedFunctional(softplus(x), tk.Control(x))
    assert_allclose([f(1.0), f.derivative(), f.hessian(1.0)], [np.log(2), 0.5, 0.25])


@pytest.mark.parametrize(
    ("function", "start", "expected"),
    [
        (lambda x: np.maximum(0, x**2), 0.0, [2, -4]),
        (lambda x: np.maximum(x**2, 0), 0.0, [2, -4]),
        (lambda x: np.maximum(-(x**2), 0), 0.0, [0, 0]),
        (lambda x: np.minimum(1, np.cos(x)), 0.0, [-1, 2]),
        (lambda x: np.fmax(x, x + x**2), 0.0, [2, -4]),
        (lambda x: abs(np.cos(x) - 1) + np.maximum(x, -1), 0.0, [1, -2]),
        (lambda x: np.maximum(0, np.var(x)), 3.0, [1.5, -1.5]),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_hessian_where_the_operands_only_touch(function, start, expected, compiled):
    f = recorded(function, [0.3, 0.7])
    f = f.compile() if compiled else f
    f([start, start])
    assert_allclose(f.hessian([1, -2]), expected, atol=1e-14)
