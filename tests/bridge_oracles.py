"""Compares a function in a framework with the same one in taped NumPy."""

import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad

import tapekit as tk
from tapekit import fem, trees
from tapekit.errors import InputError

V = skfem.Basis(skfem.MeshTri().refined(3), skfem.ElementTriP1())


def functional(function, *values):
    with tk.push_tape():
        xs = [tk.array(value) for value in values]
        outputs = trees.flatten(function(*xs))[0]
    return tk.ReducedFunctional(outputs, [tk.Control(x) for x in xs])


def sweeps(function, shapes):
    """Every sweep, at another point than the recorded one."""
    rng = np.random.default_rng(0)
    start, point, v = ([rng.uniform(0.2, 1.5, shape) for shape in shapes] for _ in range(3))
    f = functional(function, *start)
    values = f(point)
    weights = [rng.normal(size=np.shape(value)) for value in values]
    results = [values, f.derivative(weights), f.tlm(v), f.hessian(v), f.jacobian()]
    results.append([block.toarray() for row in f.jacobian(sparse=True) for block in row])
    hessian = f.hessian_operator()
    return trees.flatten([results, hessian @ rng.normal(size=(hessian.shape[0], 3))])[0]


def assert_same_sweeps(function, oracle, *shapes, tolerance=1e-11):
    for found, wanted in zip(sweeps(function, shapes), sweeps(oracle, shapes), strict=True):
        assert np.shape(found) == np.shape(wanted)
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


def assert_taylor_rates(f, oracle, start, rng):
    """Beside `start`, `f` agrees with `oracle`, and has the rates 2 and 3."""
    point, v = [w + 0.1 for w in start], [0.3 * rng.normal(size=w.shape) for w in start]
    found, wanted = ([g(point), g.tlm(v), *g.derivative(), *g.hessian(v)] for g in (f, oracle))
    assert all(map(np.allclose, found, wanted))
    curvature = sum(np.sum(h * t) for h, t in zip(f.hessian(v), v))
    assert tk.taylor_test(f, point, v) == pytest.approx(2, abs=0.1)
    assert tk.taylor_test(f, point, v, Hm=curvature) == pytest.approx(3, abs=0.1)


def assert_bad_input_raises(as_function, function, m):
    """`function` is exported, and takes an array like `m`, of three entries, and a number."""
    for message, values in {
        "has 2 controls, and got 1": [m],
        r"has shape \(3,\), and got \(3, 1\)": [m[:, None], 1.0],
        "has a minibatch of": [np.zeros((2, 3)), np.ones(3)],
        "are real numbers": [m + 1j, 1.0],
    }.items():
        with pytest.raises(InputError, match=message):
            function(*values)
    with pytest.raises(tk.TapeError, match="Expected a ReducedFunctional"):
        as_function(np.sin)


def by_hand(x, w1, b1, w2, b2):
    return np.tanh(x @ w1 + b1) @ w2 + b2


def temperature(law):
    form = skfem.LinearForm(lambda v, w: law(w.T) * dot(grad(w.T), grad(v)) - 20 * v)

    def residual(T):
        r = fem.assemble(form, V, T=T)
        r[V.get_dofs()] = T[V.get_dofs()]
        return r

    return tk.solve_nonlinear(residual, V.zeros())
