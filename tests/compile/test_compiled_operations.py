"""What is fused, and how loops are found. The generated source runs as Python here."""

import re

import checker
import numpy as np
import pytest
import scipy.sparse
from cases import filters, products, shapes
from comparing import assert_close, assert_same_sweeps, build, check, executable, functional
from emulation import emulate

import tapekit as tk
import tapekit.scipy.special
from tapekit.backends.native.symbols import can_trace
from tapekit.ops.rules import RULES
from tapekit.scipy import ndimage

X0 = np.sin(1.3 * np.arange(1, 13)).reshape(3, 4)
W = np.cos(np.arange(16.0)).reshape(4, 4)
SPARSE = scipy.sparse.random_array((12, 12), density=0.2, format="csr", rng=0)
UNEVEN = scipy.sparse.csr_array(np.eye(24) + (np.arange(24) == 0))

WIDE = np.cos(np.arange(12.0 * 900)).reshape(12, 900) / 30


def whole(x):
    return (5.3 * x).astype(int)


def deposited(x, np):
    total = np.zeros(12)
    np.add.at(total, whole(x), x * x)
    return x + total.reshape(3, 4)


def squared(x):
    return x.reshape(24, 24) @ x.reshape(24, 24)


def with_empty_parts(x, np):
    y = x * x
    y[:, 4:] += x[:, 4:] - x[:, :0]
    return np.concatenate([y[:0], y + np.sum(x[:0])])


FUSED = {
    "extremes": lambda x, np: x * np.max(x) + np.min(x, 0) * np.max(x, 1, keepdims=True),
    "tied extremes": lambda x, np: x * np.max(np.concatenate([x, x])),
    "sums": lambda x, np: x * np.mean(x, 0) + np.sum(x, 1, keepdims=True) * np.linalg.norm(x),
    "products": lambda x, np: 0.3 * x @ W + x[0] @ x[1] + x @ (x.T @ x) / 9 + W @ x[2],
    "einsum": lambda x, np: np.einsum("ij,ik->ij", x, x) + np.outer(x[:, 0], x[0]),
    "convolve": lambda x, np: x + np.convolve(x.ravel(), x[0, :3], "same").reshape(3, 4),
    "filters": lambda x, np: ndimage.laplace(x) * ndimage.convolve(x, W[:3, :2], mode="wrap") / 9,
    "zero margins": lambda x, np: ndimage.correlate(x, x[:2, :3], mode="constant", cval=0.2) / 3,
    "sparse": lambda x, np: x + (SPARSE @ x.ravel() ** 2).reshape(3, 4),
    "sparse by dense": lambda x, np: x + (SPARSE @ np.stack([x.ravel()] * 4, 1))[:3],
    "uneven rows": lambda x, np: x + (UNEVEN @ np.tile(x.ravel(), 2))[:4],
    "gathers": lambda x, np: x[[2, 0, 0]] * x[:, [1, 1, 3, 0]],
    "pads": lambda x, np: np.pad(x, 1, "wrap")[2:, :-2] * np.pad(x, 2, "reflect")[1:-3, 4:],
    "stacks": lambda x, np: np.stack([x[1] * x[0], x[2], np.ones(4)]) + np.gradient(x, axis=1),
    "masks": lambda x, np: np.where((x > 0) & ~(x > 0.8) | (x < -0.9), x, 0.1) + (x > 0.2) * x,
    "counts": lambda x, np: np.where(x > 0.1, 1, -2) * x + (1 - (x > 0.3)) * x * x,
    "integer zeros": lambda x, np: np.copysign(x, -1 * (x > 0.3)),
    "powers": lambda x, np: x**3 + (2 + x) ** -1.5 + (2 + x) ** (1 / 3) + (2 + x) ** x + 2**x,
    "transposed constant": lambda x, np: x * W[:, :3].T + np.clip(x, -0.4, 0.6),
    "sums of masks": lambda x, np: x * np.sum(x > 0) / 9 + x * np.cumsum(x > 0.2, 1) / 4,
    "integers": lambda x, np: (
        x * (abs(whole(x)) % 3 + whole(x) // 2 - np.maximum(-whole(x), 1)) / 9
    ),
    "integer tests": lambda x, np: np.where(whole(x) * whole(x) > 4, x, x * x) * x.astype(bool),
    "narrow integers": lambda x, np: np.copysign(x, (3.3 * x).astype(np.int8)[::-1]),
    "taped indices": lambda x, np: x.ravel()[whole(x)] * x[whole(x) % 3, whole(x[0] / 2)],
    "taped rows": lambda x, np: (
        x[whole(x[:, 0]) % 3] * x[::-1, whole(x[0] / 2)] + x[whole(x[0, 0]) % 3]
    ),
    "taped indices apart": lambda x, np: (
        np.sum(np.stack([x, x * x, -x], 1)[whole(x) % 3, 1:, None, whole(x[1] / 2)], (2, 3))
        + x[..., whole(x[:2, :1] / 2)][:, 1]
    ),
    "deposits": lambda x, np: deposited(x, np),
    "running sums": lambda x, np: np.cumsum(x, 0) * np.cumsum(x, 1) + np.cumsum(x)[-4:] / 9,
    "matrices": lambda x, np: x + (np.tanh(WIDE[:, :90].T * x.ravel()) @ (x[0, 0] * WIDE))[:3, :4],
    "matrices that are one": lambda x, np: x + squared(x.reshape(12, 1) * WIDE[:, :48])[:3, :4],
    "small stacks": lambda x, np: (
        np.sum((x[:, None, None] @ np.stack([W, W.T])) @ x[:, None, :, None], (1, 2)) * x / 9
    ),
    "empty parts": lambda x, np: with_empty_parts(x, np),
    "branches": lambda x, np: x * x if np.all(x < 5) and not np.any(x > 4) and x[0, 0] < 9 else x,
}


@pytest.mark.parametrize("name", FUSED)
def test_is_fused_whole(emulated, name):
    def model(x, np, steps):
        for _ in range(4):
            x = np.sin(FUSED[name](x, np))
        return np.sum(x * x * W[:3])

    is_tied = name == "tied extremes"  # Its Hessian is the interpreter's.
    assert "not fused" not in check(model, X0, second_order=not is_tied).summary()


def test_large_stacks_and_einsums_in_machine_code():
    def model(x, np, steps):
        a, b = ((y.reshape(12, 1) * WIDE[:, :144]).reshape(3, 24, 24) for y in (x, x * x))
        total = (a @ b.mT + a @ b[:1] + np.einsum("jbi,kjb->bki", a.swapaxes(0, 1), b.T))[:, :9]
        return np.sum(np.sin(9 * total) * np.tensordot(a, b, ([0, 2], [0, 1]))[:9])

    assert "not fused" not in check(model, X0).summary()


NOT_FUSED = {
    "its table is very long": lambda x, np: x * np.searchsorted(np.arange(4e4), x),
    "it converts to a mask": lambda x, np: x * ((x > 0) @ (W > 0.9)),
    "an array is empty": lambda x, np: x + x[:, :0] @ W[:0],
    "kernels lack this function": lambda x, np: np.sinc(x),
    "its margin is wide": lambda x, np: ndimage.gaussian_filter1d(x, 3),
}


@pytest.mark.parametrize("reason", NOT_FUSED)
def test_what_kernels_would_get_wrong_or_do_slowly_is_interpreted(emulated, reason):
    def model(x, np, steps):
        for _ in range(4):
            x = np.sin(NOT_FUSED[reason](x, np))
        return np.sum(x * x * W[:3])

    f = functional(model, X0).compile()
    assert reason in f.summary()
    assert_same_sweeps(f, functional(model, X0), 1.1 * X0)


BEYOND_DOUBLES = {
    "a large conversion": lambda x: (1e17 * x).astype(int) % 1000,
    "a large product": lambda x: ((1e9 * x).astype(int) * 123456789 + 1) % 1000,
    "a large constant": lambda x: (whole(x) + (2**60 + 1)) % 1000,
    "an overflow": lambda x: (100 * x).astype(np.int8) * (100 * x).astype(np.int8),
    "no sign": lambda x: (3 * abs(x)).astype(np.uint8) - np.uint8(1),
    "a divisor of zero": lambda x: 7 % whole(x) + 7 // whole(x),
}


@pytest.mark.parametrize("name", BEYOND_DOUBLES)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_integers_that_doubles_would_get_wrong_are_the_interpreter_s(emulated, name):
    def model(x, np, steps):
        return sum(np.sum(x * x * BEYOND_DOUBLES[name](x)) for _ in range(4))

    f = functional(model, X0).compile()
    assert "not fused" not in f.summary()
    assert_close(f(0.3 * X0), model(0.3 * X0, np, iter))
    assert_close(f.derivative(), 2.4 * X0 * BEYOND_DOUBLES[name](0.3 * X0))


def test_a_taped_index_out_of_range_raises_as_in_numpy(emulated):
    f = functional(lambda x, np, steps: np.sum(x * x.ravel()[whole(x)]), X0).compile()
    assert "not fused" not in f.summary()
    for scale in (3, -3):
        with pytest.raises(IndexError):
            f(scale * abs(X0))


@pytest.mark.parametrize("cases", [filters, products, shapes], ids=lambda cases: cases.__name__)
@pytest.mark.filterwarnings("ignore")
def test_the_checkers_cases_give_the_same_compiled(monkeypatch, cases):
    """A loop form says again what its operation does, and has to follow when that changes."""
    emulate(monkeypatch, as_if_large=True)
    for case in cases.CASES:
        model = checker.Model(case)
        f, reference = model.record()[0].compile(), model.record()[0]
        value = reference(model.point)
        assert_close(f(model.point), value)
        weights = np.cos(np.arange(value.size))
        assert_close(f.derivative(weights), reference.derivative(weights))


def test_every_rule_that_traces_gives_the_interpreter_s_derivatives(emulated):
    smooth = [
        f for f, rule in RULES.items() if can_trace(rule, f.nin) and "d" * f.nin + "->d" in f.types
    ]
    assert len(smooth) > 50

    def model(x, np, steps):
        shifted = {np.arccosh: x + 1}
        return sum(
            np.sum(f(shifted.get(f, x), *[x[::-1] + 0.07] * (f.nin - 1)) * x) for f in smooth
        )

    assert "not fused" not in check(model, np.array([0.2, 0.5, 0.9])).summary()


def runs(f):
    return sorted(int(count) for count in re.findall(r"run (\d+) time", f.summary()))


@pytest.mark.parametrize("marked", [True, False])
def test_inner_loops_and_irregular_steps_roll(emulated, marked):
    def build(n_steps):
        def model(x, np, steps):
            u, outputs = x * x, []
            for step in steps(range(n_steps)):
                p = np.sin(u)
                for _ in range(20):
                    p[1:-1] = 0.5 * (p[2:] + p[:-2]) - 0.01 * u[1:-1]
                u = 0.5 * u if step == 0 else u - 0.1 * p * x
                if step % 4 == 3:
                    outputs.append(np.sum(u**2))
            return sum(outputs) + np.sum(u)

        return model

    f = check(build(12), X0[0], marked=marked)
    assert runs(f)[-1] >= 12 * 18
    assert "not fused" not in f.summary()
    longer = functional(build(24), X0[0], marked=marked).compile()
    assert len(runs(longer)) <= len(runs(f)) + 1


def test_moving_indices_are_data_and_cost_only_their_own_entries(emulated):
    def model(source, np, steps):
        u, history = np.ones(4), np.zeros((200, 4))
        for i in steps(range(200)):
            u = 0.5 * np.roll(u, i) + source[i] * history[i - 1] + source[i]
            history[i] = np.sin(u)
        return np.sum(history**2)

    f = check(model, np.sin(np.arange(800.0)).reshape(200, 4), second_order=False)
    assert runs(f)[-1] >= 198
    assert executable(f).memory.nbytes < 20 * 800 * 8
    routines = build(f).segments[0].routines
    assert max(nest.entries for r in routines for k in r.kernels for nest in k.nests) == 4


def test_shapes_that_change_each_step_are_left_to_the_interpreter(emulated):
    def model(x, np, steps):
        total = 0.0
        for i in steps(range(2, 30)):
            total = total + np.sum(np.sin(x[:i]) * x[:i])
        return total

    x0 = np.linspace(0, 1, 30)
    f = functional(model, x0).compile()
    assert_same_sweeps(f, functional(model, x0), x0 + 1)
    assert "differ from turn to turn" in f.summary()


def test_the_branch_that_where_leaves_out_does_not_spoil_a_kernel(emulated):
    def model(x, np, steps):
        jump = np.diff(x)
        ratio = np.where(abs(jump[1:]) > 1e-9, jump[:-1] / jump[1:], 0.0)
        return np.sum(ratio**2) + np.sum(np.where(x > 1, np.sqrt(x), 0.0))

    x0 = np.array([0.0, 2, 2, 3, 5, 5, 4])
    with np.errstate(all="ignore"):
        f = functional(model, x0).compile()
        assert_same_sweeps(f, functional(model, x0), 1.1 * x0)
    assert executable(f).retries == 0


DISTANCES = {
    "sqrt": lambda d, np: np.sqrt(np.sum(d**2, -1)),
    "norm": lambda d, np: np.linalg.norm(d, axis=-1),
    "power": lambda d, np: np.sum(d * d, -1) ** 0.75,
    "hypot": lambda d, np: np.hypot(d[..., 0], d[..., 1]),
    "periodic": lambda d, np: np.sqrt(np.sum((d - 1.5 * np.rint(d / 1.5)) ** 2, -1)),
    "one axis is shifted": lambda d, np: np.sqrt(d[..., 0] ** 2 + (d[..., 1] + 0.3) ** 2),
}


@pytest.mark.parametrize("name", DISTANCES)
def test_a_particle_s_distance_from_itself_does_not_spoil_a_kernel(emulated, name):
    def model(x, np, steps):
        for _ in range(4):
            x = x + 0.1 * np.sum(np.exp(-DISTANCES[name](x[:, None] - x, np)), 1)[:, None]
        return np.sum(x * x)

    with np.errstate(all="ignore"):
        f = check(model, X0.reshape(6, 2))
    x, v = X0.reshape(6, 2) + 0.01, np.cos(np.arange(12.0)).reshape(6, 2)
    f(x)
    slope = (model(x + 1e-6 * v, np, iter) - model(x - 1e-6 * v, np, iter)) / 2e-6
    assert_close(np.sum(f.derivative() * v), slope, 1e-7)


def test_any_other_needless_nan_is_left_to_the_interpreter(emulated):
    f = functional(lambda x, np, steps: np.sum(np.sqrt(x)[1:] * 2), np.array([1.0, 4.0])).compile()
    f([0.0, 4.0])
    assert_close(f.derivative(), [0, 0.5])
    assert "held a NaN" in f.summary()


def test_users_text_and_numbers_stay_out_of_the_source():
    with tk.push_tape() as tape:
        x = tk.array(X0, name="secret")
        with tape.name_scope("secret"):
            y = np.sum(x * 0.123456 * x)
    sources = executable(tk.ReducedFunctional(y, tk.Control(x)).compile()).kernels._sources
    assert sources
    assert not any("secret" in source or "123456" in source for source in sources)
