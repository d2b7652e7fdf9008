"""What the transforms take, give and refuse."""

import copy
import gc
import math
from dataclasses import dataclass
from typing import NamedTuple
from weakref import ref

import numpy
import pyadjoint
import pytest
from numpy.testing import assert_allclose
from tape.own_types import Vector, sine

import tapekit as tk
import tapekit.numpy as np
from tapekit.errors import BranchError, InputError, MissingRuleError, TapeError, UnsupportedError

X = numpy.array([1.0, 2.0, 3.0])


@dataclass
class Spring:
    k: float
    rest: numpy.ndarray
    power: int = 2


class Pair(NamedTuple):
    a: float
    b: float


def quartic(x):
    return np.sum(x**4)


@pytest.mark.parametrize("given", [2, 2.0, numpy.float32(2), numpy.array(2), tk.AdjFloat(2.0)])
def test_any_number_will_do(given):
    assert tk.value_and_grad(lambda x: x**3)(given) == (8, 12)


def test_plain_arguments_give_plain_results_that_share_nothing():
    x = X.astype(int)
    value, gradient = tk.value_and_grad(np.sum)(x)
    gradient += 1
    assert (type(value), type(gradient), gradient.tolist()) == (float, numpy.ndarray, [2, 2, 2])


def test_argnums_and_keywords():
    def model(a, n, b, *, scale=1.0):
        return scale * a**n * b

    assert tk.grad(model, (2, 0))(2.0, 3, 5.0, scale=2.0) == (16, 120)
    assert tk.grad(model, -1)(2.0, 3, 5.0) == 8
    assert tk.hessian(model, (0, 2))(2.0, 3, 5.0) == ((60, 12), (12, 0))


def test_trees():
    def energy(p):
        return p["spring"].k * np.sum(p["spring"].rest ** p["spring"].power) + p["pair"].b

    found = tk.grad(energy)({"spring": Spring(2.0, X), "pair": Pair(1.0, 1.0), "label": "a"})
    assert (found["spring"].k, found["spring"].power, found["pair"]) == (14, 2, Pair(0, 1))
    assert found["spring"].rest.tolist() == [4, 8, 12]
    jacobian = tk.jacobian(lambda p: {"sum": p.a + p.b, "each": p.a * X})(Pair(1.0, 2.0))
    assert jacobian["sum"] == Pair(1, 1)
    assert [part.tolist() for part in jacobian["each"]] == [[1, 2, 3], [0, 0, 0]]


def test_shapes():
    x = numpy.arange(6.0).reshape(2, 3)
    assert_allclose(tk.jacobian(np.transpose)(x), numpy.eye(6).reshape(2, 3, 2, 3).swapaxes(0, 1))
    assert tk.hessian(lambda x: x[0] ** 2)(x).shape == (3, 2, 3, 2, 3)
    assert tk.grad(np.sum)(numpy.zeros(0)).shape == (0,)
    assert tk.grad(lambda x: np.sum(tk.hessian(quartic)(x[:0])))(X).tolist() == [0, 0, 0]


def test_constant_and_identical_results():
    assert tk.value_and_grad(lambda x: 3)(1.0) == (3, 0)
    assert tk.hessian(lambda x: x)(1.0) == 0
    assert tk.grad(tk.grad(tk.grad(lambda x: 2 * x)))(1.0) == 0
    assert tk.jacobian(lambda x: tk.jacobian(lambda y: (y * y,) * 2)(x))(1.0) == (2, 2)


def test_trees_inside_a_recording():
    def model(p):
        (a, b), (_, d) = tk.hessian(lambda q: q[0] ** 3 * np.sum(q[1] ** 3))(p)
        slopes = tk.jacobian(lambda q: [q[0] * q[1], q[0] ** 2])(p)
        return a + np.sum(b) + np.trace(d) + np.sum(slopes[0][0]) + slopes[1][0]

    def by_hand(p):
        s, x = p
        return 6 * s * np.sum(x**3) + np.sum(9 * s**2 * x**2 + 6 * s**3 * x + x) + 2 * s

    found, expected = tk.hessian(model)((2.0, X)), tk.hessian(by_hand)((2.0, X))
    for row, other in zip(found, expected, strict=True):
        for block, own in zip(row, other, strict=True):
            assert_allclose(block, own)
    assert_allclose(tk.grad(model)((2.0, X))[1], tk.grad(by_hand)((2.0, X))[1])


def test_aux():
    def model(x):
        return quartic(x), {"twice": 2 * x, "largest": np.argmax(x), "name": "a"}

    (value, aux), gradient = tk.value_and_grad(model, has_aux=True)(X)
    assert (value, aux["largest"], aux["name"], type(aux["twice"])) == (98, 2, "a", numpy.ndarray)
    assert gradient.tolist() == [4, 32, 108]
    outer = tk.grad(lambda x: np.sum(tk.grad(model, has_aux=True)(x)[1]["twice"] ** 2))
    assert outer(X).tolist() == [8, 16, 24]


def test_the_function_may_write_into_its_argument():
    def model(x):
        x *= x
        return np.sum(x)

    with tk.push_tape():
        x = tk.array(X)
        J = tk.grad(model)(x) @ x
    assert tk.compute_gradient(J, tk.Control(x)).tolist() == [4, 8, 12]


def test_a_function_is_never_stale():
    scale = [1.0]
    gradient = tk.grad(lambda x: scale[0] * x**2 if x > 0 else -x)
    with tk.push_tape():
        x = tk.array(1.0)
        first, scale[0] = gradient(x), 5.0
        J = first + gradient(x)
    assert (gradient(-1.0), tk.ReducedFunctional(J, tk.Control(x))(2.0)) == (-1, 24)


@pytest.mark.parametrize("make", [tk.array, tk.AdjFloat])
def test_what_is_closed_over_makes_the_result_taped(make):
    with tk.push_tape():
        k = make(2.0)
        J = tk.grad(lambda x: k * k * x**2 + k * x)(3.0)
        plain = tk.grad(quartic)(X)
        with pytest.raises(UnsupportedError):
            math.sin(J)
    assert type(plain) is numpy.ndarray
    assert J.value == 26


def test_a_derivative_by_what_is_closed_over():
    with tk.push_tape():
        k, a = tk.array([2.0, 1.0]), tk.AdjFloat(3.0)
        J = tk.grad(lambda x: k[0] ** 2 * x**2 + a * a * x + k[:1] @ k[1:] * x)(3.0)
    f = tk.ReducedFunctional(J, [tk.Control(k), tk.Control(a)])
    assert f([[1.0, 5.0], 2.0]) == 15
    assert [numpy.asarray(part).tolist() for part in f.derivative()] == [[17, 1], 4]


def test_a_branch_inside_is_guarded():
    force = tk.grad(lambda x: x**3 if x > 0 else -(x**2))
    with tk.push_tape():
        x = tk.array(1.0)
        J = force(x)
    with pytest.raises(BranchError):
        tk.ReducedFunctional(J, tk.Control(x))(-1.0)
    f = tk.trace(force, 1.0)
    assert (f(-3.0), f.derivative()) == (6, -2)


def test_newton_crosses_a_branch_of_the_energy():
    def energy(u):
        return (u**2 if u > 0 else 2 * u**2) + 4 * u

    assert tk.solve_nonlinear(tk.grad(energy), 1.0) == pytest.approx(-1)


def test_a_sliver_inside_is_refused():
    def model(a):
        return a * 3 if a != 0 else 0 * a

    for transform in tk.grad(model), tk.grad(tk.grad(model)), tk.grad(tk.trace(model, 0.0)):
        with pytest.raises(TapeError, match="brentq"):
            transform(0.0)


def test_a_gradient_from_before_the_recording_is_no_silent_constant():
    x = tk.array(X)
    force = tk.grad(quartic)(x)
    assert numpy.asarray(force).tolist() == [4, 32, 108]
    with tk.push_tape():
        J = force @ x
    with pytest.raises(InputError, match="before recording"):
        tk.ReducedFunctional(J, tk.Control(x))


def test_a_value_that_leaks_from_inside_is_refused():
    leaked = []
    with pytest.raises(UnsupportedError, match="has_aux"), tk.push_tape():
        x = tk.array(X)
        tk.grad(lambda y: leaked.append(2 * y) or quartic(y))(x)
        leaked[0] @ x


def with_a_block(x):
    return np.sum(sine(x * x, "array")[0])


@pytest.mark.parametrize("traced", [False, True])
def test_a_foreign_block_has_two_orders_and_is_named_at_the_third(traced):
    subject = tk.trace(with_a_block, 0 * X) if traced else with_a_block
    assert_allclose(tk.grad(subject)(X), 2 * X * numpy.cos(X**2))
    second = numpy.diag(2 * numpy.cos(X**2) - 4 * X**2 * numpy.sin(X**2))
    assert_allclose(tk.hessian(subject)(X), second)
    assert_allclose(tk.jacobian(tk.grad(subject))(X), second)
    assert_allclose(tk.grad(lambda x: tk.grad(subject)(x) @ X)(X), second @ X)
    outer = tk.trace(lambda x: tk.grad(subject)(x) @ X, 2 * X)
    outer(X)
    assert_allclose(outer.derivative(), second @ X)
    with pytest.raises(MissingRuleError, match="Layer"):
        tk.jacobian(tk.hessian(subject))(X)


def test_a_foreign_value_that_is_closed_over_is_no_silent_constant():
    with tk.push_tape():
        v = Vector(X)
        J = tk.grad(lambda x: x * np.sum(sine(v, "array")[0]))(1.0) + sine(v, "array")[0][0]
    with pytest.raises(InputError, match="not recorded"):
        tk.ReducedFunctional(J, tk.Control(v))


def test_a_primitive_is_named_beyond_its_order():
    rules = {"vjp": lambda g, y, x: 3 * x**2 * g, "jvp": lambda t, y, x: 3 * x**2 * t}
    once = tk.grad(tk.primitive(lambda x: x**3, name="cube", **rules))
    twice = tk.hessian(
        tk.primitive(lambda x: x**3, hvp=lambda g, t, y, x: 6 * x * g * t, name="cube", **rules)
    )
    assert (once(2.0), twice(2.0)) == (12, 12)
    for derivative in once, twice:
        with pytest.raises(MissingRuleError, match="cube"):
            tk.grad(derivative)(2.0)


def test_functionals_take_what_their_call_takes():
    f = tk.trace(lambda a, b: a * np.sum(b**2), [1.0, numpy.zeros(3)], scale=2.0)
    value, (by_a, by_b) = tk.value_and_grad(f)([2, [1, 2, 3]])
    assert (value, by_a, by_b.tolist()) == (56, 28, [8, 16, 24])
    assert tk.grad(f, (1, 0))(2.0, X)[1] == 28
    assert tk.hessian(f)([2.0, X])[0][1].tolist() == [4, 8, 12]
    named = tk.trace(lambda p: [p["a"] * p["b"], p["a"]], {"a": 0.0, "b": 0.0})
    assert tk.jacobian(named)({"a": 2.0, "b": 3.0}) == [{"a": 3, "b": 2}, {"a": 1, "b": 0}]


def test_a_functional_of_floats_has_every_order():
    with tk.push_tape():
        x = tk.AdjFloat(1.0)
        f = tk.ReducedFunctional(x**4 + 1 / x + 2**x * x, tk.Control(x))
    log = math.log(2)
    third = 48 - 6 / 16 + 4 * log**2 * (2 * log + 3)
    assert tk.grad(tk.grad(tk.grad(f)))(2.0) == pytest.approx(third)


def test_a_functional_of_a_foreign_type():
    with tk.push_tape():
        v = Vector(X[:1])
        J = sine(v)[0]
    f = tk.ReducedFunctional(J, tk.Control(v))
    value, gradient = tk.value_and_grad(f)(Vector([2.0]))
    assert_allclose([value, *gradient.values], [math.sin(2), math.cos(2)])
    assert_allclose(tk.jacobian(f)(Vector([3.0])), [math.cos(3)])
    assert_allclose(f.derivative().values, [math.cos(1)])
    with pytest.raises(UnsupportedError, match="hessian_operator"):
        tk.hessian(f)(v)


def test_a_functional_of_pyadjoints():
    with tk.push_tape() as tape:
        x = tk.AdjFloat(1.0)
        f = pyadjoint.ReducedFunctional(x**3, tk.Control(x), tape=tape)
    with tk.set_working_tape(tape):
        assert (tk.value_and_grad(f)(tk.AdjFloat(2.0)), f.derivative()) == ((8, 12), 3)


def test_a_recording_goes_with_its_call():
    tapes = []
    gc.disable()
    try:
        tk.hessian(lambda x: tapes.append(ref(tk.get_working_tape())) or quartic(x))(X)
        assert tapes[0]() is None
    finally:
        gc.enable()


def test_a_control_inside_the_graph():
    with tk.push_tape():
        x = tk.array(X)
        u = 2 * x
        J = quartic(u)
    f, whole = (tk.ReducedFunctional(J, tk.Control(control)) for control in (u, x))
    assert tk.grad(f)(X).tolist() == [4, 32, 108]
    assert tk.grad(f.compile())(X).tolist() == [4, 32, 108]
    assert f.derivative().tolist() == (32 * X**3).tolist()
    assert whole.derivative().tolist() == (64 * X**3).tolist()


def test_a_functional_checks_its_guards():
    with tk.push_tape():
        x = tk.array(1.0)
        J = x**2 if x > 0 else -x
    with pytest.raises(BranchError):
        tk.grad(tk.ReducedFunctional(J, tk.Control(x)))(-1.0)


def test_a_transform_can_be_copied():
    assert copy.deepcopy(tk.hessian(tk.grad(quartic)))(2.0) == 48


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: tk.grad(np.sin)(X), InputError, r"shape \(3,\)"),
        (lambda: tk.grad(lambda x: (x, x))(1.0), InputError, "has_aux"),
        (lambda: tk.grad(lambda x: None)(1.0), InputError, "returned None"),
        (lambda: tk.grad(np.sin, has_aux=True)(1.0), InputError, "a pair"),
        (lambda: tk.grad(np.sin, 1)(1.0), InputError, "argnums"),
        (lambda: tk.grad(np.add, (0, 0))(1.0, 1.0), InputError, "twice"),
        (lambda: tk.grad(np.sin, "x"), InputError, "argnums"),
        (lambda: tk.grad(tk.array(1.0)), InputError, "compute_gradient"),
        (lambda: tk.grad(np.sin)("one"), InputError, "nothing to differentiate"),
        (lambda: tk.grad(np.abs)(1j), UnsupportedError, "complex"),
        (lambda: tk.grad(lambda x: 1j * x)(1.0), UnsupportedError, "complex"),
        (lambda: tk.grad(math.sin)(1.0), UnsupportedError, "Python number|math"),
        (lambda: tk.grad(np.sum)(Vector(X)), UnsupportedError, "compute_gradient"),
        (lambda: tk.grad(tk.trace(quartic, X))(1.0), InputError, "shape"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()
