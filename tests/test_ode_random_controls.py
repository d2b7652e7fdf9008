"""Seeded controls in time, whose gradients hold to 100 times `rtol` of their largest entry.

The state is `exp` of minus the control's integral, so Gauss's rule between the features gives it.
"""

import os

import numpy as np
import pytest
from ode_checks import functional

from tapekit.scipy.integrate import solve_ivp

METHODS = "RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"
POINTS, WEIGHTS = np.polynomial.legendre.leggauss(30)


def knots(t, heights, times):
    return np.interp(t, times, heights)


def pieces(t, heights, times):
    return heights[np.searchsorted(times[1:], t)]


def branches(t, heights, times):
    for height, time in zip(heights, times):
        if t < time:
            return height
    return 0.0


def windows(t, heights, times):
    return np.sum(np.where(abs(t - times) < 0.02, 10 * heights, 0.0))


def ramps(t, heights, times):
    return np.maximum(t - times, 0) @ heights / 4


def pulses(t, heights, times):
    return np.exp(-(((t - times) / 0.005) ** 2)) @ heights * 30


def waves(t, heights, times):
    return np.sin(7 * np.arange(1, len(heights) + 1) * (t - times)) @ heights


SHAPES = knots, pieces, branches, windows, ramps, pulses, waves


def areas(shape, heights, times, ends):
    edges = np.unique([*np.linspace(0, 3, 4), *ends, *times, *times - 0.02, *times + 0.02])
    half = np.diff(edges)[:, None] / 2
    t, weights = (edges[:-1, None] + half * (1 + POINTS)).ravel(), (half * WEIGHTS).ravel()
    return (t < ends[:, None]) @ (weights * [shape(each, heights, times) for each in t])


@pytest.mark.parametrize("seed", range(int(os.environ.get("ODE_SEEDS", "42"))))
def test_a_random_control(seed):
    random, shape, method = np.random.default_rng(seed), SHAPES[seed % 7], METHODS[seed % 6]
    count, rtol = random.integers(2, 5), 10.0 ** -random.integers(3, 6 if method == "RK23" else 8)
    times = (np.arange(count) + random.uniform(0.15, 0.85, count)) * 3 / count
    heights = random.choice([0, 0.4]) + random.choice([0, 0.3]) * random.normal(size=count)
    ends, weights = np.append(np.sort(random.uniform(0, 3, 2)), 3), random.uniform(1, 2, 3)
    at = np.append(heights, times if random.random() < 0.6 else [])

    def parted(p):
        return p[:count], p[count:] if len(p) > count else times

    def model(p):
        def slope(t, y):
            return -shape(t, *parted(p)) * y

        return solve_ivp(slope, (0, 3), [1.0], method, ends, rtol=rtol, atol=rtol / 1e3).y[0]

    outputs = np.exp(-areas(shape, *parted(at), ends))
    changes = [
        areas(shape, *parted(at + step), ends) - areas(shape, *parted(at - step), ends)
        for step in 1e-5 * np.eye(len(at))
    ]
    expected = -np.array(changes) / 2e-5 @ (weights * outputs)
    f = functional(model, np.append(np.zeros(count), at[count:]))
    assert f(at) == pytest.approx(outputs, rel=100 * rtol)
    bound = 100 * rtol * abs(expected).max()
    assert f.derivative(weights) == pytest.approx(expected, abs=bound)
    assert weights @ f.jacobian() == pytest.approx(expected, abs=bound)
