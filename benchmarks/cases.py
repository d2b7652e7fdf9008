"""A model that is written once, and runs on plain NumPy, on tapekit and on JAX."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

from benchmarks import peers


@dataclass
class Case:
    model: Callable
    """Takes a `library` and the point."""
    point: np.ndarray
    peers: dict = field(default_factory=dict)
    """Each builds a function from the point to the derivative."""
    derivative: str = "gradient"
    tolerance: float = 1e-8


def python_loop(step, state, count):
    for i in range(int(count)):
        state = step(state, i)
    return state


def scanned_loop(scan, step, state, count):
    return scan(lambda state, i: (step(state, i), None), state, np.arange(int(count)))[0]


def write(a, index, values):
    a[index] = values
    return a


@cache
def library(name):
    """The names "plain" and "taped" differ in their imports, and "scanned" in its loops. JAX, by a
    name of `peers.jax_scans`, also differs in its writes."""
    if name == "scanned":
        from tapekit import scan

        changes = {"name": name, "scan": scan, "loop": partial(scanned_loop, scan)}
        return SimpleNamespace(**vars(library("taped")) | changes)
    if name == "plain":
        import numpy as xp
        from scipy import integrate, sparse
    elif name == "taped":
        import tapekit.numpy as xp
        from tapekit.scipy import integrate, sparse
    else:
        jax, loop = peers.jax_in_double_precision(), partial(scanned_loop, peers.jax_scans()[name])
        return SimpleNamespace(
            name="jax",
            np=jax.numpy,
            scan=jax.lax.scan,
            loop=loop,
            put=lambda a, i, v: a.at[i].set(v),
        )
    return SimpleNamespace(
        name=name, np=xp, loop=python_loop, put=write, sparse=sparse, integrate=integrate
    )


def jax_peer(model, way="scan", transform="grad"):
    jax, function = peers.jax_in_double_precision(), partial(model, library(way))
    if transform != "grad":
        jitted = jax.jit(getattr(jax, transform)(function))
        return lambda point: np.asarray(jitted(point))
    jitted = jax.jit(jax.value_and_grad(function))
    return lambda point: np.asarray(jitted(point)[1])


def jax_peers(model, ways=("scan", "scan with checkpoint"), transform="grad"):
    return {f"JAX ({way})": partial(jax_peer, model, way, transform) for way in ways}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)
