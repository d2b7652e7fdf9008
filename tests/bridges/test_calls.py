"""What `call` does alike for PyTorch and JAX, against the same functions in taped NumPy."""

import copy
import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import docstrings
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from bridge_oracles import assert_same_sweeps, assert_taylor_rates, by_hand, functional

import tapekit as tk
from tapekit.errors import InputError, MissingRuleError, UnsupportedError
from tapekit.scipy import integrate, sparse


@pytest.fixture(params=["torch", "jax"])
def bridge(request):
    module = getattr(tk, request.param)
    xp = torch if request.param == "torch" else jnp
    return SimpleNamespace(
        name=request.param, xp=xp, **{n: getattr(module, n) for n in module.__all__}
    )


CASES = {
    "elementwise": (lambda xp, x, a: xp.sin(x) * a, [(2, 3), ()]),
    "linear, with an unused input": (lambda xp, x, y: 2 * x, [(3,), (2,)]),
    "identity": (lambda xp, x: (x, x), [(3,)]),
    "a constant result": (lambda xp, x: (x**2, xp.ones_like(x) + 0 * xp.floor(x)), [(3,)]),
    "gather": (lambda xp, x: x[np.array([2, 0, 2])] ** 2, [(3,)]),
    "mixing": (lambda xp, x: x / x.sum(), [(4, 2)]),
    "last axes": (lambda xp, g: g * (g**2).sum(0), [(2, 4, 3)]),
    "where": (lambda xp, x: xp.where(x > 0.8, x**3, -x), [(6,)]),
    "solve": (lambda xp, A, b: xp.linalg.solve(A + 3 * xp.eye(2), b), [(2, 2), (2,)]),
    "nested results": (lambda xp, x, y: {"a": (x * y).sum(), "b": [xp.exp(y), x]}, [(3,), (3,)]),
    "empty": (lambda xp, x: (x[:0], x**3), [(2,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_functions_in_every_sweep(bridge, name):
    law, shapes = CASES[name]

    assert_same_sweeps(
        lambda *xs: bridge.call(lambda *ts: law(bridge.xp, *ts), *xs),
        lambda *xs: law(np, *xs),
        *shapes,
    )


def test_complex_values(bridge):
    def model(inside):
        return lambda x, y: np.imag((1 + 2j) * inside(x + 1j * y, y) ** 2)

    def law(xp):
        return lambda z, y: xp.exp(z) * xp.conj(z) * y

    found = model(lambda z, y: bridge.call(law(bridge.xp), z, y))
    assert_same_sweeps(found, model(law(np)), (3,), (3,), tolerance=1e-9)


@dataclass
class Law:
    scale: float
    power: int


Pair = namedtuple("Pair", "x y")


def test_named_arguments_settings_and_integer_results(bridge):
    def law(pair, options, law, scale):
        assert options["label"] == "x" and options["none"] is None and law.power == 3
        return pair.x**law.power * options["by"] * pair.y * scale * law.scale, pair.x.argmax()

    def model(x, y):
        options = {"by": np.float32(2), "label": "x", "none": None}
        z, largest = bridge.call(law, Pair(x, y), options, Law(y[0], 3), [1, 2.0, 3])
        return z[largest]

    def oracle(x, y):
        return (2 * x**3 * y * [1, 2, 3] * y[0])[np.argmax(x)]

    assert_same_sweeps(model, oracle, (3,), (3,))


def test_double_precision_whatever_the_framework_defaults_to(bridge):
    single = bridge.xp.ones(1)
    f = functional(lambda x: bridge.call(lambda x, c: (x * single + c) ** 2, x, single), [0.0])
    assert f([[1e-9]])[0] - 1 == pytest.approx(2e-9, rel=1e-6)
    assert f.derivative()[0] - 2 == pytest.approx(2e-9, rel=1e-6)


@pytest.mark.parametrize("kind", ["number", "rebound", "overwritten"])
def test_a_closure_is_read_at_each_call(bridge, kind):
    def model(x):
        def law(x):
            return x * (factor if kind == "number" or bridge.xp is jnp else torch.asarray(factor))

        buffer = np.empty(200)
        for step in range(3):
            buffer[:] = step + 2.0
            factor = {"number": step + 2.0, "rebound": buffer.copy(), "overwritten": buffer}[kind]
            x = bridge.call(law, x)
        factor = buffer[:] = 0
        return np.sum(x)

    f = functional(model, np.zeros(200))
    assert f([np.ones(200)]) == [4800] and np.all(f.derivative()[0] == 24)


@pytest.mark.parametrize("value", [2.0, [2.0, 3.0]])
@pytest.mark.parametrize(
    "law", [lambda xp, x, a: x * a, lambda xp, x, a: a * x, lambda xp, x, a: x * xp.asarray(a)]
)
def test_a_taped_value_in_the_closure_is_refused(bridge, value, law):
    with pytest.raises(UnsupportedError, match="as an argument"):
        functional(lambda x, a: bridge.call(lambda x: law(bridge.xp, x, a), x), [1.0, 1.0], value)


def test_an_adjfloat_in_the_closure_is_refused_and_works_as_an_argument(bridge):
    with tk.push_tape():
        x, a = tk.array(3.0), tk.AdjFloat(2.0)
        for law in lambda x: x * a, eval("lambda x: x * a", {"a": a}):
            with pytest.raises(UnsupportedError, match=r"an AdjFloat.*as an argument"):
                bridge.call(law, x)
    with tk.push_tape():
        assert tk.compute_gradient(bridge.call(lambda x, a: x * a, x, a), tk.Control(a)) == 3


def test_a_frameworks_arrays_can_be_named_parameters(bridge):
    def misfit(p):
        return np.sum(bridge.call(lambda p: p["w"] ** 2 * p["k"], p))

    start = {"w": bridge.xp.ones(2), "k": 3.0}
    f = tk.trace(misfit, start)
    assert f(start | {"w": 2 * start["w"]}) == 24 and f.derivative()["w"].tolist() == [12, 12]
    assert tk.grad(misfit)(start)["w"].tolist() == [6, 6]


def test_a_buffer_of_constants_in_the_closure(bridge):
    def model(x):
        grid = tk.numpy.linspace(1, 2, 3)
        return bridge.call(lambda x: x**2 * (grid if bridge.xp is jnp else torch.tensor(grid)), x)

    assert_same_sweeps(model, lambda x: x**2 * [1, 1.5, 2], (3,))


def test_a_third_derivative_raises(bridge):
    second = tk.grad(tk.grad(lambda x: bridge.call(bridge.xp.sin, x)))
    assert second(1.0) == pytest.approx(-np.sin(1))
    with pytest.raises(MissingRuleError, match="order 3"):
        tk.grad(second)(1.0)


@pytest.mark.parametrize(
    ("law", "shape", "entries"),
    [
        (lambda xp, x: xp.tanh(x), (300, 3), 900),
        (lambda xp, x: x / xp.exp(x).sum(1)[:, None], (300, 3), 2700),
        (lambda xp, g: g * (g**2).sum(0), (2, 100, 3), 1200),
        (lambda xp, x: (xp.sin(x), x.prod(1)), (300, 3), 1800),
        (lambda xp, x: x + 1e-14 * xp.roll(x, 1, 1), (300, 2), 1200),
        (lambda xp, x: x + 1e-9 * xp.roll(x, 1, 0), (120,), 120**2),
    ],
)
def test_pointwise_laws_have_sparse_jacobians(bridge, law, shape, entries):
    x = np.random.default_rng(0).normal(size=shape)
    f = functional(lambda x: bridge.call(lambda x: law(bridge.xp, x), x), x)
    blocks = [row[0] for row in f.jacobian(sparse=True)]
    assert sum(block.nnz for block in blocks) == entries
    for block, tangent in zip(blocks, f.tlm([x])):
        np.testing.assert_allclose(block @ x.ravel(), tangent.ravel(), atol=1e-12)


@pytest.mark.parametrize("by_energy", [False, True])
def test_a_large_solve_stays_sparse(bridge, by_energy):
    """Its dense Jacobian would take 80 GB."""

    def law(u, a):
        return bridge.call(lambda u, a: bridge.xp.exp(u) - a * (u if by_energy else 1), u, a)

    def residual(u):
        return tk.grad(lambda u: np.sum(law(u, a)))(u) if by_energy else law(u, a)

    with tk.push_tape():
        a = tk.array(2.0)
        u = tk.solve_nonlinear(residual, np.zeros(100_000))
        assert tk.compute_gradient(np.mean(u), tk.Control(a)) == pytest.approx(0.5)


def network(xp):
    return lambda x, w: xp.tanh(x @ w[0] + w[1]) @ w[2] + w[3]


WEIGHTS = [np.random.default_rng(0).normal(size=shape) for shape in [(1, 4), 4, (4, 1), 1]]


def diffusion(law):
    def misfit(*weights):
        def residual(u):
            padded = np.pad(u, 1)
            k = np.exp(law((padded[1:, None] + padded[:-1, None]) / 2, weights)[:, 0])
            return np.diff(k * np.diff(padded)) + 0.01

        return np.sum((tk.solve_nonlinear(residual, np.zeros(19)) - 0.2) ** 2)

    return tk.trace(misfit, WEIGHTS)


def test_taylor_rates_through_a_newton_solve(bridge):
    f = diffusion(lambda x, w: bridge.call(network(bridge.xp), x, w))
    oracle = diffusion(lambda x, w: by_hand(x, *w))
    assert_taylor_rates(f, oracle, WEIGHTS, np.random.default_rng(1))


@pytest.mark.parametrize("loop", ["checkpointed", "compiled", "scan", "solve_ivp"])
def test_time_loops(bridge, loop):
    def run(law):
        with tk.push_tape() as tape:
            if loop == "checkpointed":
                tape.enable_checkpointing(memory="400 kB")
            w, u = [tk.array(w) for w in WEIGHTS], np.linspace(0, 1, 500)[:, None]
            if loop == "scan":
                u = tk.scan(lambda u, _: (u + 0.1 * law(u, w), None), u, length=12)[0]
            elif loop == "solve_ivp":
                u = integrate.solve_ivp(lambda t, y: t * law(y[:, None], w)[:, 0], (0, 1), [1.0]).y[
                    :, -1
                ]
            else:
                for _ in tape.timestepper(range(12)):
                    u = u + 0.1 * law(u, w)
            f = tk.ReducedFunctional(np.sum(u**2), [tk.Control(each) for each in w])
        f, point = f.compile() if loop == "compiled" else f, [w + 0.1 for w in WEIGHTS]
        return [f(point), *f.derivative(), *f.hessian(point)]

    found = run(lambda u, w: bridge.call(network(bridge.xp), u, w))
    assert all(map(np.allclose, found, run(lambda u, w: by_hand(u, *w))))


def test_threads_record_and_sweep_at_once(bridge):
    def slope(k):
        return tk.grad(lambda x: np.sum(bridge.call(lambda x: k * x**2, x)))(np.ones(3))[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(slope, range(12))) == [2 * k for k in range(12)]


@pytest.mark.parametrize("clone", [pickle.dumps, copy.deepcopy])
def test_a_path_through_a_framework_stays_in_its_process(bridge, clone):
    f = tk.trace(lambda x: bridge.call(bridge.xp.square, x), 2.0)
    with pytest.raises(tk.TapeError, match=r"block 'square.*runs (PyTorch|JAX).*in each worker"):
        clone(f)
    assert (f(3.0), f.derivative()) == (9, 6)


def test_an_exported_functional_inside_a_call_is_refused(bridge):
    inner = bridge.as_function(tk.trace(np.sin, 1.0))
    with pytest.raises(UnsupportedError, match="on the tape"):
        functional(lambda x: bridge.call(inner, x), 1.0)


def test_bad_input(bridge):
    with pytest.raises(InputError, match="needs a function"):
        bridge.call(3, 1.0)
    for result in None, 1.0, (), "text":
        with pytest.raises(InputError, match="has to return dense tensors"):
            bridge.call(lambda x, result=result: result, 1.0)
    with pytest.raises(UnsupportedError, match=r"Pass its \.data"):
        functional(lambda x: bridge.call(lambda A: A, sparse.diags_array(x)), [1.0])


def test_the_docstrings_are_whole_and_their_examples_run(bridge):
    for thing in docstrings.public(f"tapekit.{bridge.name}").values():
        assert docstrings.missing(thing) == []
        assert docstrings.failures(thing) == ""
