"""Large arrays take steps of their own, which write in place."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapekit as tk
from tapekit.ir.ownership import LARGE

OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / (2 + b * b),
    lambda a, b: -a,
    lambda a, b: np.sin(a) - 3 * b,
    lambda a, b: np.tanh(a[::-1]) + np.mean(b),
]


def functional(seed, x0):
    rng = np.random.default_rng(seed)
    with tk.push_tape():
        values = [tk.array(x0)]
        for _ in range(14):
            a, b = (values[-min(i, len(values))] for i in rng.integers(1, 5, 2))
            values.append(OPERATIONS[rng.integers(len(OPERATIONS))](a, b))
        return tk.ReducedFunctional([values[-1], values[-3]], tk.Control(values[0]))


@pytest.mark.parametrize("seed", range(40))
def test_copies_of_a_small_problem_give_copies_of_its_derivatives(seed):
    x0, x1, v, w = np.random.default_rng(seed).uniform(-1, 1, (4, 3))
    results = []
    for copies in (1, LARGE):
        f = functional(seed, np.tile(x0, copies))
        x, direction, weights = (np.tile(a, copies) for a in (x1, v, w))
        found = [*f(x), *f.tlm(direction), f.derivative([weights, weights])]
        found += [f.hessian(direction), f.hessian(direction), f.derivative([weights, weights])]
        assert_array_equal([x, direction, weights], np.tile([x1, v, w], copies))
        results.append(np.tile(found, LARGE // copies))
    assert_allclose(*results, rtol=1e-9, atol=1e-12)
