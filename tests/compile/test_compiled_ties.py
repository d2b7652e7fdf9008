"""Ties, narrow constants and large arguments in kernels, emulated and as machine code."""

import numpy as np
import pytest
from comparing import assert_close, build, executable, functional

OFFSETS = np.full(3, 200, np.uint8)
THIRDS = np.full((3, 3), 1 / 3)

MODELS = {
    "pairs": (lambda x: np.maximum(x, 0) + 3 * np.minimum(0, x), 2 * np.eye(3)),
    "clips": (lambda x: np.clip(x, 0, 1) + np.clip(x, 0, None), 1.5 * np.eye(3)),
    "extremes": (
        lambda x: x + np.max(x) + np.min(x * np.ones((2, 1)), 1)[0],
        np.eye(3) + 2 * THIRDS,
    ),
    "softplus": (lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(-x))), 0.5 * np.eye(3)),
    "squares": (lambda x: x + np.maximum(x, 0) ** 2 + abs(x[:]) ** 2 + abs(x * x), np.eye(3)),
    "integers": (lambda x: 200 * np.arctan2(x, OFFSETS), np.eye(3)),
    "large terms": (lambda x: np.logaddexp(x + 1e16, 1e16) - 1e16, 0.5 * np.eye(3)),
}


def check_at_zero(step, jacobian):
    """`step(x) - step(0)`, twice over."""

    def model(x, np, steps):
        for _ in steps(range(2)):
            x = step(x) - step(np.zeros(3))
        return x

    f, v = functional(model, np.arange(1.0, 4)).compile(), np.array([1.0, -2, 4])
    f(np.zeros(3))
    assert_close(f.tlm(v), jacobian @ jacobian @ v)
    assert_close(f.derivative(v), v @ jacobian @ jacobian)
    assert not executable(f).retries
    assert_close(f.hessian(v, adj_input=v), functional(model, np.zeros(3)).hessian(v, adj_input=v))
    assert not build(f).layout.reasons


@pytest.mark.parametrize("name", MODELS)
def test_kernels_at_zero(name, emulated):
    check_at_zero(*MODELS[name])


def test_machine_code_at_zero():
    (pairs, of_pairs), (extremes, of_extremes) = MODELS["pairs"], MODELS["extremes"]
    check_at_zero(lambda x: pairs(x) + extremes(x), of_pairs + of_extremes)
