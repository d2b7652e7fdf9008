"""Searches, tables, bins and indices in kernels."""

import numpy as np
import pytest
from comparing import assert_close, assert_same_sweeps, check, executable, functional
from emulation import emulate

import tapekit.scipy.special
from tapekit.backends.native import procedures

X0 = np.sin(1.3 * np.arange(1, 13)).reshape(3, 4)
KNOTS = np.linspace(-1.05, 1.05, 7) ** 3 + 0.01


def whole(x):
    return (2.3 * abs(x)).astype(int)


def assigned(x, index, values):
    y = x.copy()
    y[index] = values
    return y


FUSED = {
    "interp": lambda x, np: np.interp(x, KNOTS, KNOTS**2) + np.interp(x, KNOTS, KNOTS, period=3),
    "interp in a taped table": lambda x, np: np.interp(
        KNOTS, np.cumsum(0.1 + x[0] ** 2) - 0.9, x[1], left=1, right=2
    ),
    "searchsorted": lambda x, np: KNOTS[np.searchsorted(KNOTS, x) - 1] * np.searchsorted([0.1], x),
    "searchsorted of integers": lambda x, np: (
        np.searchsorted([0, 1, 1, 2], whole(x))
        + 2 * np.searchsorted([0, 1, 1, 2], whole(x), "right")
    ),
    "digitize": lambda x, np: np.digitize(x, KNOTS) * np.digitize(whole(x), [2, 1, 0], right=True),
    "bincount": lambda x, np: (
        np.bincount(whole(x).ravel(), x.ravel(), 5) * np.bincount(whole(x[0]) % 5, minlength=5)
    ),
    "histogram": lambda x, np: np.histogram(x, KNOTS, weights=x)[0],
    "argmax": lambda x, np: (
        np.argmax(x, 1)[:, None] + x.argmin(axis=-2, keepdims=True) * x.argmax()
    ),
    "argmax of ties": lambda x, np: np.argmax(whole(x), 1) + np.argmin(x > 0, 1) * np.max(whole(x)),
    "counts": lambda x, np: np.count_nonzero(x > 0.2, 0) + np.count_nonzero(whole(x)),
    "any and all": lambda x, np: (
        1.0 * np.any(x > 0.9, 0) + np.all(x > -0.7, axis=(1,), keepdims=True) + np.any(x, out=None)
    ),
    "round": lambda x, np: np.round(x, 1) + np.around(30 * x, -1) / 9 + np.round(x),
    "isclose": lambda x, np: np.isclose(x, 0.5, atol=0.3) * (1 + np.allclose(x, 2, rtol=0.1)),
    "logsumexp": lambda x, np: tapekit.scipy.special.logsumexp(x, 1),
    "along an axis": lambda x, np: np.take_along_axis(x, np.argmax(x, 1)[:, None], 1),
    "a taped index and an integer": lambda x, np: x[whole(x[0]), 2] * x[-1, whole(x[1])],
    "a taped index and a list": lambda x, np: x[whole(x), [0, -2, 1, 3]],
    "indices apart": lambda x, np: np.stack([x, x * x, -x], 1)[1, ..., None, whole(x[0])],
    "an assignment by a taped index": lambda x, np: assigned(
        x, ([0, 1, 2], whole(x[:, 0])), x[:, 1]
    ),
    "an entry assigned twice": lambda x, np: assigned(x, (whole(x.T), whole(x[:, 0])), x.T**2),
    "a complex entry assigned twice": lambda x, np: (
        assigned(x * (1 + 1j), [0, 2, 0], x * x * 2j).imag
    ),
    "sliding windows": lambda x, np: np.lib.stride_tricks.sliding_window_view(x, 2, 0) * [1, 2],
}


@pytest.mark.parametrize("name", FUSED)
def test_is_fused_whole(monkeypatch, name):
    emulate(monkeypatch, as_if_large=True)
    monkeypatch.setattr(procedures, "_SHARED_SEARCH", 8)

    def model(x, np, steps):
        total = 0.0
        for k in range(4):
            y = FUSED[name](x * (1 - 0.03 * k), np)
            total = total + np.sum(np.sin(y + np.arange(y.size).reshape(y.shape)) * x[0, k] ** 2)
        return total

    assert "not fused" not in check(model, X0).summary()


def test_tables_and_bins_in_machine_code():
    def model(x, np, steps):
        for i in steps(range(4)):
            cells = np.digitize(x[i % 3], KNOTS)
            x = np.interp(x, KNOTS, np.sin(KNOTS)) + np.bincount(cells, x[0], 9)[cells] / 9
            x[i % 3, np.argmax(x, 1)] = x[:, 0]
        return np.sum(x**3)

    assert "not fused" not in check(model, X0).summary()


def test_a_constant_in_a_taped_index_may_differ_from_turn_to_turn(emulated):
    def model(x, np, steps):
        u = x[0]
        for i in steps(range(30)):
            u = np.sin(u + x[i, whole(u)])
        return np.sum(u)

    assert "not fused" not in check(model, np.sin(np.arange(120.0)).reshape(30, 4)).summary()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("count", [1, 2, 3, 8, 13])
def test_a_search_finds_numpy_s_place(emulated, side, count):
    table = np.arange(count) // 2 * 1.0
    keys = np.array([*np.arange(-1, 8, 0.5), np.nan, np.inf, -np.inf])
    f = functional(lambda x, np, steps: 1.0 * np.searchsorted(table, x, side), np.ones(keys.size))
    assert "not fused" not in f.compile().summary()
    assert np.array_equal(f(keys[::-1]), np.searchsorted(table, keys[::-1], side))


def test_a_table_that_is_not_sorted_is_numpy_s_to_search(emulated):
    def model(x, np, steps):
        return np.sum(x[np.searchsorted(x, KNOTS) % 12] * KNOTS)

    f = functional(model, np.sort(X0.ravel())).compile()
    assert "not fused" not in f.summary()
    assert_same_sweeps(f, functional(model, np.sort(X0.ravel())), X0.ravel(), second_order=False)
    assert_close(f(X0.ravel()), model(X0.ravel(), np, iter))
    assert executable(f).retries


@pytest.mark.parametrize(
    ("shift", "message"), [(-3, "no negative entries"), (9, "another path than the recorded")]
)
def test_bins_outside_the_recorded_ones_raise(emulated, shift, message):
    x0 = 2 + X0.ravel()
    f = functional(lambda x, np, steps: np.bincount(x.astype(int), x, 4) ** 2, x0).compile()
    assert "not fused" not in f.summary()
    with pytest.raises(Exception, match=message):
        f(x0 + shift)
