"""Seeded random arguments for the functions that have the most ways to be called."""

import numpy as np
import pytest
from checker import case, check
from numpy.testing import assert_allclose

import tapekit as tk

SEEDS = range(12)


def random_einsum(rng, longest):
    lengths = dict(zip("abcde", rng.integers(1, longest + 1, 5).tolist()))
    terms = ["".join(rng.choice(list(lengths), rng.integers(4))) for _ in range(rng.integers(1, 5))]
    used = sorted(set("".join(terms)))
    output = "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
    return f"{','.join(terms)}->{output}", [tuple(lengths[i] for i in term) for term in terms]


@pytest.mark.parametrize("seed", SEEDS)
def test_einsum_in_all_sweeps(seed):
    subscripts, shapes = random_einsum(np.random.default_rng(seed), 2)
    check(case(lambda *xs: np.einsum(subscripts, *xs), *shapes, name=subscripts))


@pytest.mark.parametrize("seed", SEEDS)
def test_einsum_at_sizes_that_go_to_blas(seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        subscripts, shapes = random_einsum(rng, 8)
        start, point, direction = ([rng.normal(size=s) for s in shapes] for _ in range(3))
        with tk.push_tape():
            xs = list(map(tk.array, start))
            f = tk.ReducedFunctional(np.einsum(subscripts, *xs), list(map(tk.Control, xs)))
        expected = np.einsum(subscripts, *point)
        assert_allclose(f(point), expected, atol=1e-10)
        weights = rng.normal(size=expected.shape)
        for i, gradient in enumerate(f.derivative(weights)):
            change = np.einsum(subscripts, *point[:i], direction[i], *point[i + 1 :])
            assert_allclose(np.sum(gradient * direction[i]), np.sum(weights * change), atol=1e-9)


def random_calls(rng, shape):
    rank = len(shape)
    axis, widths = int(rng.integers(-rank, rank)), rng.integers(0, 7, (rank, 2))
    axes = tuple(rng.permutation(rank)[: rng.integers(rank + 1)].tolist())
    keep, kernel = bool(rng.integers(2)), rng.normal(size=rng.integers(1, 7))
    for mode in ("edge", "wrap", "reflect", "symmetric", "linear_ramp", "mean", "constant"):
        yield lambda a, mode=mode: np.pad(a, widths, mode)
    for mode in ("reflect", "symmetric"):
        yield lambda a, mode=mode: np.pad(a, widths, mode, reflect_type="odd")
    for mode in ("full", "same", "valid"):
        yield lambda a, mode=mode: np.convolve(a.ravel(), kernel, mode)
        yield lambda a, mode=mode: np.correlate(a.ravel(), kernel, mode)
    for reduce in (np.max, np.min, np.prod, np.var, np.nanmax):
        yield lambda a, reduce=reduce: reduce(a, axes, keepdims=keep)
    yield lambda a: np.quantile(a, [0.1, 0.5], axes or None, keepdims=keep)
    yield lambda a: np.cumprod(a, axis)
    yield lambda a: np.maximum.accumulate(a, axis)
    yield lambda a: np.roll(a, widths[:, 0], np.arange(rank))
    yield lambda a: np.tile(a, widths[0] % 3)
    yield lambda a: np.kron(a, kernel[:, None])


@pytest.mark.parametrize("seed", SEEDS)
def test_replays_equal_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 5, rng.integers(1, 4)).tolist())
    start, point = rng.normal(size=(2, *shape))
    for call in random_calls(rng, shape):
        with tk.push_tape():
            x = tk.array(start)
            f = tk.ReducedFunctional(call(x), tk.Control(x))
        assert_allclose(f(point), call(point), rtol=1e-12, atol=1e-12, strict=True)
