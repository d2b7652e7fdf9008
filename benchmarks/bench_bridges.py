"""A pointwise network inside a Newton solve, against the same network in taped NumPy."""

import gc
from functools import partial
from itertools import count

import jax.numpy as jnp
import numpy as np
import skfem
import torch
from skfem.helpers import dot, grad

import tapekit as tk
from benchmarks.harness import Row, median_pair, milliseconds, print_rows
from tapekit import fem

WIDTH = 16
_RNG = np.random.default_rng(0)
WEIGHTS = [0.3 * _RNG.normal(size=shape) for shape in [(WIDTH, 1), WIDTH, (1, WIDTH), 1]]


def network(xp, x, w1, b1, w2, b2):
    return xp.tanh(x @ w1.T + b1) @ w2.T + b2


def tangent(t, y, x, w1, b1, w2, b2):
    hidden = np.tanh(x @ w1.T + b1)
    inner = (1 - hidden**2) * (t[0] @ w1.T + x @ t[1].T + t[2])
    return inner @ w2.T + hidden @ t[3].T + t[4]


def adjoint(g, y, x, w1, b1, w2, b2):
    hidden = np.tanh(x @ w1.T + b1)
    inner = (1 - hidden**2) * (g @ w2)
    return inner @ w1, inner.T @ x, inner.sum(0), g.T @ hidden, g.sum(0)


MODULE = torch.nn.Sequential(torch.nn.Linear(1, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 1))
IN_NUMPY = partial(network, np)
LAWS = {
    "PyTorch": lambda x, *weights: tk.torch.call(MODULE, x, weights=weights),
    "JAX": lambda *args: tk.jax.call(partial(network, jnp), *args),
    "a primitive": tk.primitive(IN_NUMPY, jvp=tangent, vjp=adjoint, pointwise=True),
}


def rod(cells):
    def temperature(conductivity):
        def residual(u):
            padded = np.pad(u, 1)
            flux = conductivity((padded[1:] + padded[:-1]) / 2) * np.diff(padded)
            return np.diff(flux) + 8 / cells**2

        return tk.solve_nonlinear(residual, np.zeros(cells - 1))

    return temperature


def plate(refinements):
    V = skfem.Basis(skfem.MeshTri().refined(refinements), skfem.ElementTriP1())
    boundary = V.get_dofs()

    def temperature(conductivity):
        form = skfem.LinearForm(lambda v, w: w.k * dot(grad(w.T), grad(v)) - 10 * v)

        def residual(T):
            at_points = fem.interpolate(V, T)
            r = fem.assemble(form, V, T=T, k=conductivity(at_points))
            r[boundary] = T[boundary]
            return r

        return tk.solve_nonlinear(residual, V.zeros())

    return temperature


def recorded(temperature, law):
    def misfit(*weights):
        def conductivity(T):
            return np.exp(law(T.reshape(-1, 1), *weights)).reshape(T.shape)

        return np.mean((temperature(conductivity) - 0.2) ** 2)

    f = tk.trace(misfit, WEIGHTS)
    f.derivative()
    return f


def replaying(f):
    """Each call is at another point."""
    calls = count()

    def run():
        shift = 0.02 * (1 + next(calls) % 2)
        return f([w + shift for w in WEIGHTS]), *f.derivative()

    return run


def rows():
    gc.freeze()  # The collection before each run would else search the objects of both frameworks.
    for model, temperature in {"2,000 cells": rod(2000), "65² nodes": plate(6)}.items():
        for name, law in LAWS.items():
            recordings = [partial(recorded, temperature, each) for each in (law, IN_NUMPY)]
            replays = [replaying(record()) for record in recordings]
            assert all(map(np.allclose, *(replay() for replay in replays)))
            for work, pair in {"value": replays, "recording": recordings}.items():
                ours, theirs = median_pair(*pair, repeats=7)
                yield Row(
                    f"A network by {name} in a residual, {model}: {work} and gradient",
                    ours / theirs,
                    "× in NumPy",
                    at_most=5,
                    detail=milliseconds(bridged=ours, NumPy=theirs),
                )


if __name__ == "__main__":
    print_rows(rows())
