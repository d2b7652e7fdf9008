"""What the tests of the integrators share."""

import numpy as np

import tapekit as tk

TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def tight(method):
    """Methods of a low order would take long."""
    return {"rtol": 1e-7, "atol": 1e-9} if method in ("RK23", "Radau") else TIGHT


def functional(function, at, **checkpointing):
    with tk.push_tape() as tape:
        if checkpointing:
            tape.enable_checkpointing(**checkpointing)
        x = tk.array(at)
        return tk.ReducedFunctional(function(x), tk.Control(x))


def direction(at):
    return np.cos(1.0 + np.arange(np.size(at))).reshape(np.shape(at))[()]


def assert_same(f, exact, at, tolerance):
    """The value and all sweeps of two functionals, each beside its largest entry."""
    weights, v = direction(exact(at)), direction(at)
    for sweep in (
        lambda f: f(at),
        lambda f: f.derivative(weights),
        lambda f: f.tlm(v),
        lambda f: f.hessian(v, adj_input=weights),
        lambda f: f.jacobian(),
    ):
        expected = sweep(exact)
        atol = tolerance * max(np.abs(expected).max(), 1e-2)
        np.testing.assert_allclose(sweep(f), expected, 0, atol)


def assert_taylor_rates(f, at):
    """The remainders after the gradient and after the Hessian fall at the rates 2 and 3."""
    v, value = direction(at), f(at)
    slope, bend = np.sum(f.derivative() * v), np.sum(f.hessian(v) * v)
    steps = np.array([0.02, 0.01])
    first = np.array([f(at + h * v) for h in steps]) - value - steps * slope
    remainders = np.array([first, first - steps**2 * bend / 2])
    np.testing.assert_allclose(np.log2(remainders[:, 0] / remainders[:, 1]), [2, 3], 0, 0.15)
