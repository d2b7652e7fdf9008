"""A new recording starts where it was recorded, and nothing is remembered from another point."""

import numpy as np
import pyadjoint
import pytest
from own_types import Vector, add_to_tape

import tapekit as tk

X = np.array([1.0, 2.0])


def recorded(model, x):
    with tk.push_tape():
        return tk.ReducedFunctional(model(x), tk.Control(x))


class Cube(pyadjoint.Block):
    def recompute_component(self, inputs, *rest):
        return tk.AdjFloat(inputs[0].values[0] ** 3)

    def evaluate_adj_component(self, inputs, adj_inputs, *rest):
        return Vector(3 * inputs[0].values ** 2 * adj_inputs[0])


KINDS = {
    "Array": (tk.array, lambda x: x * x * x, float),
    "AdjFloat": (tk.AdjFloat, lambda x: x * x * x, float),
    "a foreign type": (
        lambda x: Vector([x]),
        lambda x: add_to_tape(Cube(), [x], [tk.AdjFloat(x.values[0] ** 3)])[0],
        lambda g: float(g.values[0]),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_recording_starts_at_the_values_that_it_read(kind):
    make, model, number = KINDS[kind]
    x = make(1.0)
    old = recorded(model, x)
    old(make(2.0))
    new = recorded(model, x)
    assert number(new.controls[0].tape_value()) == 1
    for _ in range(2):
        assert (number(new.derivative()), number(old.derivative())) == (3, 12)
    new(make(3.0))
    assert (number(old.derivative()), number(new.derivative())) == (27, 27)


def test_after_minimize():
    m = tk.array(X)
    control = tk.Control(m)
    tk.minimize(recorded(lambda m: np.sum((m - 5) ** 2), m), options={"disp": False})
    assert tk.trace(lambda m: m @ m, control).derivative().tolist() == [2, 4]
    with tk.push_tape():
        J = m @ m if m[0] < 3 else -m @ m
        assert np.asarray(pyadjoint.compute_derivative(J, control).value).tolist() == [2, 4]


def test_a_value_from_another_tape_is_the_one_that_it_shows():
    x, y = tk.array(1.0), tk.array(1.0)
    with tk.push_tape():
        u = 2 * x
    tk.Control(u).update(7.0)
    assert recorded(lambda y: u * y, y).derivative() == 2


@pytest.mark.parametrize(
    "move",
    [
        lambda f: f(2 * X),
        lambda f: f.controls[0].update(2 * X),
        lambda f: recorded(np.sum, f.controls[0].control)(2 * X),
    ],
)
def test_weights_are_forgotten_when_the_point_moves(move):
    f = recorded(lambda x: np.sum(x**3), tk.array(X))
    J, control = f.functional, f.controls[0]
    f.derivative(5.0), tk.compute_derivative(J, control, adj_value=7.0)
    assert f.hessian([1, 1]).tolist() == [30, 60]
    assert tk.compute_hessian(J, control, [1, 1]).tolist() == [42, 84]
    move(f)
    assert f.hessian([1, 1]).tolist() == [12, 24]
    assert tk.compute_hessian(J, control, [1, 1]).tolist() == [12, 24]
    assert (f.hessian_operator() @ np.ones(2)).tolist() == [12, 24]


def test_an_operator_at_another_point_leaves_the_weights():
    f = recorded(lambda x: np.sum(x**3), tk.array(X))
    operator = f.hessian_operator()
    f(2 * X), f.derivative(5.0)
    assert (operator @ np.ones(2)).tolist() == [6, 12]
    assert f.hessian([1, 1]).tolist() == [60, 120]
