"""Transforms pickle, and so do the recordings that hold their operations."""

import copy
import pickle

import numpy as np
import pytest
import shots

import tapekit as tk
from tapekit.errors import BranchError
from tapekit.pickling import versions


def power(kind="plain"):
    """`x**4`, as a functional."""
    with tk.push_tape() as tape:
        if kind == "checkpointed":
            tape.enable_checkpointing(memory="1 MB")
        u = x = tk.array([1.0, 1.0])
        u = x = x + 0 if kind == "inner" else x
        for _ in tape.timestepper(range(3)):
            u = u * x
        f = tk.ReducedFunctional(np.sum(u), tk.Control(x))
    return f.compile() if kind == "compiled" else f


def record(model, start):
    with tk.push_tape():
        x = tk.array(start)
        return tk.ReducedFunctional(model(x), tk.Control(x))


X = np.array([2.0, 3.0])


@pytest.mark.parametrize("fun", [power, lambda: shots.quartic], ids=["functional", "function"])
def test_transforms(clone, fun):
    value, gradient = clone(tk.value_and_grad(fun()))(X)
    assert (value, gradient.tolist()) == (97, [32, 108])
    assert clone(tk.grad(fun()))(X).tolist() == [32, 108]
    for transform in tk.hessian(fun()), tk.jacobian(tk.grad(fun())):
        transform(X)
        assert clone(transform)(X).tolist() == [[48, 0], [0, 108]]


def test_a_transform_of_named_parameters(clone):
    f = tk.trace(lambda p: p["a"] * p["b"] ** 2, {"a": 2.0, "b": 3.0})
    assert clone(tk.grad(f))({"a": 1.0, "b": 5.0}) == {"a": 25, "b": 10}


def test_operators_keep_their_point_and_weights(clone):
    f = record(lambda x: x[:1] ** 3 * x[1:], X)
    f.derivative([10.0])
    jacobian, hessian, normal = (
        f.jacobian_operator(),
        f.hessian_operator(),
        f.hessian_operator(True),
    )
    f(np.ones(2))
    assert (clone(jacobian) @ np.ones(2)).tolist() == [44]
    assert (clone(jacobian.T) @ np.ones(1)).tolist() == [36, 8]
    assert (clone(hessian) @ np.ones(2)).tolist() == [480, 120]
    assert (clone(normal) @ np.ones(2)).tolist() == [36 * 44, 8 * 44]


def test_another_version_refuses_a_transform():
    own = versions.version().encode()
    with pytest.raises(tk.TapeError, match="no storage format"):
        pickle.loads(pickle.dumps(tk.grad(shots.quartic)).replace(own, own.upper()))


@pytest.mark.parametrize("kind", ["plain", "inner", "checkpointed", "compiled"])
def test_a_recorded_call_and_a_recorded_gradient_of_a_functional(clone, kind):
    f = power(kind)
    outer = record(lambda x: f(x) + f(2 * x) + np.sum(tk.grad(f)(x)), np.ones(2))
    outer.hessian(X)
    g = clone(outer)
    assert g(X) == pytest.approx(np.sum(17 * X**4 + 4 * X**3))
    assert g.derivative() == pytest.approx(68 * X**3 + 12 * X**2)
    assert g.hessian(np.ones(2)) == pytest.approx(204 * X**2 + 24 * X)
    assert f.derivative().tolist() == [32, 32]


def test_a_recorded_derivative_of_a_lambda_that_closes_over_the_control(clone):
    g = clone(record(lambda a: tk.hessian(lambda y: a * y**4)(a), 1.0))
    assert (g(2.0), g.derivative(), g.hessian(1.0)) == (96, 144, 144)


def test_a_solve_of_a_recorded_gradient(clone):
    def model(a):
        return tk.solve_nonlinear(tk.grad(lambda u: np.sum(u**4 / 4 - a * u)), np.ones(2))

    g = clone(record(model, np.ones(2)))
    assert g(X) == pytest.approx(np.cbrt(X))
    assert g.derivative() == pytest.approx(1 / (3 * np.cbrt(X) ** 2))


def test_a_called_trace_records_again(clone):
    g = clone(record(tk.trace(shots.kinked, 1.0), 1.0))
    assert (g(-2.0), g.derivative(), clone(g)(3.0)) == (8, -12, 9)


def test_a_called_trace_of_a_lambda_holds_on_its_branch():
    outer = record(tk.trace(lambda x: x**2 if x > 0 else -x, 1.0), 1.0)
    g = pickle.loads(pickle.dumps(outer))
    assert (g(3.0), copy.deepcopy(outer)(-3.0)) == (9, 3)
    with pytest.raises(BranchError, match="could not be pickled"):
        g(-3.0)


def test_a_called_trace_that_closes_over_a_taped_value_does_not_record_again(clone):
    with tk.push_tape():
        x, a = tk.array(1.0), tk.array(1.0)
        J = tk.trace(lambda y: a * y if y > 0 else -a * y, 1.0)(x)
    g = clone(tk.ReducedFunctional(J, [tk.Control(x), tk.Control(a)]))
    assert (g([2.0, 3.0]), g.derivative()) == (6, [3, 2])
    with pytest.raises(BranchError, match="Pass that as an argument"):
        g([-2.0, 3.0])


def test_a_trace_of_a_transform_of_a_trace_records_again(clone):
    g = clone(tk.trace(tk.grad(tk.trace(shots.kinked, 1.0)), 1.0))
    assert (g(-2.0), g.derivative()) == (-12, 12)
