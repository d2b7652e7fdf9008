"""`trace` over dicts, tuples, named tuples and dataclasses."""

import pickle
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import sparse

import tapekit as tk
from tapekit import trees

QUIET = {"disp": False}
Pair = namedtuple("Pair", "rate size")


@dataclass
class Plain:
    rate: float
    size: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Strict:
    rate: float
    size: float

    def __post_init__(self):
        object.__setattr__(self, "size", np.asarray(self.size, float))
        assert float(self.rate) > 0


@dataclass(frozen=True, slots=True)
class Derived:
    rate: float
    size: float
    area: float = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "area", self.size**2)


@dataclass
class Undeclared(Plain):
    def __post_init__(self):
        self.area = self.size**2


@dataclass
class Cached(Plain):
    @cached_property
    def area(self):
        return self.size**2


@dataclass
class Run:
    rate: float
    steps: int = 3
    grid: tuple[int, int] = (2, 2)
    law: object = np.sin
    title: str = "run"
    verbose: bool = False
    note: None = None
    dt: float = field(default=0.5, metadata={"static": True})


def read(tree):
    return (tree["rate"], tree["size"]) if isinstance(tree, dict) else (tree.rate, tree.size)


def model(p):
    return read(p)[0] * (p.area if hasattr(p, "area") else read(p)[1] ** 2)


def test_a_dict_of_parameters():
    f = tk.trace(lambda p: p["rate"] * p["size"] ** 2, {"rate": 2.0, "size": 3.0})
    assert f.derivative() == {"rate": 9, "size": 12}
    assert f({"size": 1, "rate": 5}) == 5
    assert list(f.derivative().items()) == [("rate", 1), ("size", 10)]
    assert isinstance(f, tk.ReducedFunctional) and len(f.controls) == 2
    f.scale = 2
    assert f.derivative() == {"rate": 2, "size": 20}


@pytest.mark.parametrize(
    "kind", [dict, OrderedDict, Pair, Plain, Strict, Derived, Undeclared, Cached]
)
def test_every_sweep_takes_and_gives_the_structure(kind):
    start = kind(rate=2, size=3)
    assert model(start) == 18
    f, point, direction = tk.trace(model, start), kind(rate=4, size=-1), kind(rate=1, size=2)
    assert f(point) == 4
    assert f.tlm(direction) == -15
    results = f.derivative(), f.jacobian(), f.hessian(direction)
    assert [type(result) for result in results] == [kind] * 3
    assert list(map(read, results)) == [(1, -8), (1, -8), (-4, 14)]
    assert f.tlm(f.derivative()) == 65
    assert_allclose(f.hessian_operator() @ np.eye(2), [[0, -2], [-2, 8]])
    assert tk.taylor_test(f, point, direction) == approx(2, abs=0.1)
    assert f.check() == []


def test_nests_of_arrays_and_several_outputs():
    def network(p):
        (first, second), (scale, shift) = p["layers"], p["out"]
        assert (type(p["layers"]), type(p["out"])) == (list, tuple)
        y = second @ first.size
        return [scale * y + shift, first.rate * np.sum(y)]

    w, x = np.arange(4.0).reshape(2, 2), np.array([1, 2], np.float32)
    f = tk.trace(network, {"layers": [Pair(2.0, x), w], "out": (3.0, tk.AdjFloat(1.0))})
    values = f({"out": [2, 0], "layers": (Pair(1, [1, 1]), w.tolist())})
    assert_allclose(np.hstack(values), [2, 10, 6])
    vector, scalar = f.jacobian()
    assert_allclose(vector["layers"][0].size, 2 * w)
    assert_allclose(vector["out"], [[1, 5], [1, 1]])
    assert scalar["layers"][0].rate == 6
    assert_allclose(f.jacobian(sparse=True)[1]["layers"][1].toarray(), np.ones((1, 4)))
    assert "layers[0].size" in f.summary()


def test_it_records_again_with_the_structure():
    f = tk.trace(lambda p: p.area if p.rate > 0 else p.rate * p.size, Derived(1.0, 3.0))
    assert f(Derived(-2.0, 5.0)) == -10
    assert read(f.derivative()) == (5, -2) and f.derivative().area is None


def test_several_arguments():
    f = tk.trace(lambda p, x, q: model(p) + x @ x + sum(q[1]), [Pair(2, 3), [1, 2], (1, [1, 2])])
    named, x, ragged = f.derivative()
    assert named == Pair(9, 12) and x.tolist() == [2, 4] and ragged == (0, [1, 1])


def test_sequences_keep_their_meaning():
    for function in lambda a, b: a * b, lambda *x: x[0] * x[1], lambda rate, b=1: rate * b:
        for controls in [2.0, 3.0], (2.0, 3.0), Pair(2.0, 3.0):
            assert tk.trace(function, controls).derivative() == [3, 2]
    assert tk.trace(lambda x: x @ x, [(1.0, 2.0)]).derivative()[0].tolist() == [2, 4]


def test_a_sequence_that_does_not_fit_the_arguments_is_one():
    assert tk.trace(lambda p: p[0] * p[1], (2.0, 3.0)).derivative() == (3, 2)
    assert tk.trace(lambda p, w=2: w * model(p), Pair(2.0, 3.0)).derivative() == Pair(18, 24)


def test_settings_are_carried_and_fixed():
    def run(p):
        return sum(p.law(p.rate) * p.dt for _ in range(p.steps)) * np.ones(p.grid).sum()

    f = tk.trace(run, Run(0.0))
    assert f.derivative() == Run(6.0)
    assert f(Run(1.0)) == approx(6 * np.sin(1))
    assert f.tlm(Run(1.0, steps=0)) == approx(6 * np.cos(1))
    for name, value in ("steps", 4), ("law", np.cos), ("dt", 1.0), ("note", 1.0), ("grid", (2, 3)):
        with pytest.raises(tk.TapeError, match=f"{name} is a fixed setting"):
            f(replace(Run(1.0), **{name: value}))


def test_masks_and_matrices_are_settings():
    def start(diagonal=1.0):
        return {"A": diagonal * sparse.eye_array(2).tocsr(), "mask": np.arange(2) > 0, "x": [1, 2]}

    f = tk.trace(lambda p: (p["A"] @ np.stack(p["x"]))[p["mask"]].sum(), start())
    assert f(start()) == 2 and f.tlm({"x": [5, 7]}) == 7
    with pytest.raises(tk.TapeError, match="A is a fixed setting"):
        f(start(2.0))
    f = tk.trace(lambda p: p["x"][0] * p["mask"].sum(), changed := start())
    changed["mask"][0] = True
    with pytest.raises(tk.TapeError, match="mask is a fixed setting"):
        f(changed)


def test_an_integer_that_was_meant_as_a_count():
    class Counted(NamedTuple):
        x: float
        n: int

    with pytest.raises(TypeError) as caught:
        tk.trace(lambda p: sum(p["x"] for _ in range(p["n"])), {"x": 1.0, "n": 3})
    assert "became real controls: n." in caught.value.__notes__[0]
    assert tk.trace(lambda p: sum(p.x for _ in range(p.n)), Counted(1.0, 3)).derivative() == (3, 3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1, 2], "must be a dict with the keys 'a', 'b', and is a list"),
        ({"a": 1}, "lacks 'b'"),
        ({"a": 1, "B": 2}, "unknown key 'B'"),
        ({"a": (1, 2, 3), "b": Plain(1, 2)}, "of a must be a tuple of 2, and has 3 items"),
        ({"a": (1, 2), "b": Pair(1, 2)}, "of b must be a Plain, and is a Pair"),
        ({"a": (1, 2), "b": Plain(1, np.ones(2))}, "b.size"),
        ({"a": (1, 2), "b": Plain(1, {"x": 1})}, "b.size"),
        ({"a": (1, "two"), "b": Plain(1, 2)}, r"a\[1\]"),
    ],
)
def test_a_wrong_structure_is_named(given, message):
    f = tk.trace(lambda p: p["a"][1] * model(p["b"]), {"a": (1, 2), "b": Plain(2, 3)})
    for call in f, f.tlm, f.hessian:
        with pytest.raises(tk.TapeError, match=message):
            call(given)
    assert f.derivative()["a"] == (0, 18)


def test_attributes_that_the_constructor_does_not_give_again_are_refused():
    @dataclass
    class Doubling(Plain):
        def __post_init__(self):
            self.size = self.area = 2 * self.size

    @dataclass
    class Seeded(Plain):
        seed: InitVar[float]

        def __post_init__(self, seed):
            self.area = seed

    for start, message in (Doubling(1, 2), "changes size"), (Seeded(1, 2, 3), "That fails"):
        with pytest.raises(tk.TapeError, match=message):
            tk.trace(model, start)
    f = tk.trace(model, stale := Undeclared(1.0, 2.0))
    stale.size = 3.0
    with pytest.raises(tk.TapeError, match="changes area"):
        f(stale)
    with pytest.raises(tk.TapeError, match="at least one control"):
        tk.trace(model, {"title": "empty"})


def test_controls_and_taped_values_as_leaves():
    rate = tk.Control(tk.array(2.0, name="own"))
    f = tk.trace(model, {"rate": rate, "size": tk.array(3.0)})
    assert f({"rate": 1, "size": 2}) == 4 and rate.tape_value() == 1
    assert "own" in f.summary() and "size" in f.summary()


def bowl(p):
    return (p["a"] - 1) ** 2 + np.sum((p["b"]["x"] - np.array([2, 3])) ** 2)


def bowl_start():
    return {"a": 0.0, "b": {"x": np.zeros(2), "name": "b"}}


@pytest.mark.parametrize(
    ("bounds", "best"),
    [
        (None, [1, 2, 3]),
        ([0, 2.5], [1, 2, 2.5]),
        ([None, {"b": {"x": [1, 5]}, "a": 0.5}], [0.5, 1, 3]),
        (({"b": 2.5}, None), [1, 2.5, 3]),
        ({"b": {"x": (None, [1, 5])}}, [1, 1, 3]),
        ([(2, 3), (0, 1), (None, None)], [2, 1, 3]),
    ],
)
def test_minimize(bounds, best):
    found = tk.minimize(tk.trace(bowl, bowl_start()), bounds=bounds, options=QUIET)
    assert_allclose([found["a"], *found["b"]["x"]], best, rtol=1e-6)
    assert found["b"]["name"] == "b"


def test_minimize_gives_a_whole_dataclass():
    f = tk.trace(lambda p: (p.area - 4) ** 2 + (p.rate - 1) ** 2, Derived(0.0, 1.0))
    best = tk.minimize(f, inner_product=Derived(2.0, 3.0), options=QUIET)
    assert (best.rate, best.size, best.area) == approx((1, 2, 4))


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "trust-constr"])
def test_a_constraint_is_matched_by_name(method):
    g = tk.trace(lambda q: q["a"] + q["b"]["x"][0], {"b": {"x": np.zeros(2)}, "a": 0.0})
    f, constraint = tk.trace(bowl, bowl_start()), {"type": "eq", "fun": g}
    found = tk.minimize(f, method, constraints=constraint, options=QUIET)
    assert_allclose([found["a"], *found["b"]["x"]], [-0.5, 0.5, 3], rtol=1e-5)


def test_wrong_names_in_an_inversion():
    f, other = tk.trace(bowl, bowl_start()), tk.trace(model, Pair(1, np.ones(2)))
    for options, message in [
        ({"bounds": {"c": (0, 1)}}, "unknown key 'c'"),
        ({"bounds": {"a": 1}}, "bound of a must be a pair"),
        ({"inner_product": {"a": 1}}, "lacks b.x"),
        ({"constraints": {"type": "eq", "fun": other}}, "has the parameters rate, size"),
    ]:
        with pytest.raises(tk.TapeError, match=message):
            tk.minimize(f, **options)


def test_laplace():
    posterior = tk.laplace(tk.trace(bowl, bowl_start()), {"b": {"x": [1, 3]}, "a": 2}, rank=3)
    variance, draws = posterior.variance(), posterior.sample(5, rng=0)
    assert_allclose([variance["a"], *variance["b"]["x"]], [1 / 4, 1 / 3, 1 / 5])
    assert (draws["a"].shape, draws["b"]["x"].shape) == ((5,), (5, 2))


def test_a_structure_pickles():
    tree = {"run": Run(1.0), 2: [Derived(2.0, 3.0), Pair(4, 5)], "d": defaultdict(list, x=6)}
    leaves, structure = trees.flatten(tree)
    structure = pickle.loads(pickle.dumps(structure))
    assert leaves == [1, 2, 3, 4, 5, 6] == structure.leaves_of(tree)
    assert structure.paths[:2] == ["run.rate", "[2][0].rate"]
    assert structure.rebuild(leaves) == tree and structure.rebuild(leaves)["d"]["new"] == []
