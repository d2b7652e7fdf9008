"""Large constants reuse the memory of temporaries, and of nothing that can still be read."""

import tracemalloc

import numpy
import pytest

import tapekit as tk
import tapekit.numpy as np

SHAPE = 200, 200


def objects(*items):
    array = numpy.empty(len(items), object)
    for i, item in enumerate(items):
        array[i] = item
    return array


class Keeper:
    def __mul__(self, other):
        self.kept = other
        return other + 1

    __array_ufunc__ = None
    __rmul__ = __mul__


EXPRESSIONS = """
2 * u - v + 0.5 * (u + v) / (1 + u * u)
(u * v) - (u / v), 1 / (u + v), 3 - u * v, u * v - np.sin(u) * np.exp(v - 1)
(t := u * v) + 1, t
[t := u * v, t + 1, t * 2]
(lambda t: (t + 1, t))(u * v)
(lambda items: (sum(items), items[0]))([u * v, v * v])
(u * v if u.ndim else v) + u, (u + v).T + u, (u + v)[::-1] * v, -(u + v) * v
(u * v) + v[0], (u[0] * 2) + v, (u * v) + np.ones((2, 200, 200)), (u * v) * 1j
(u.astype("f4") * 2) + v, (u.astype("f4") * 2) * np.float64(0.1), (u.astype("f4") * 2) * 0.1
(u * v) * keeper, keeper.kept
list(objects(u * v, v * v) * 2 + 1)
list((objects(u, v, u * v)[:, None] * 2 + objects(u, v)).ravel())
(lambda items: [*(items + 1), *items])(objects(u, v) * 2)
(lambda items: [*(items + 1), *items])(objects(u) * 2)
"""


@pytest.mark.parametrize("text", EXPRESSIONS.strip().splitlines())
def test_an_expression_is_numpys(text):
    def results(library):
        u, v = library.array(numpy.random.default_rng(0).uniform(1, 2, (2, *SHAPE)))
        names = {"np": library, "objects": objects, "keeper": Keeper()}
        code = compile(f"[{text}]", "<expression>", "eval")
        return [eval(code, names | {"u": u, "v": v}) for _ in range(2)], u, v

    def flat(nest):
        is_nest = isinstance(nest, list | tuple)
        return [leaf for item in nest for leaf in flat(item)] if is_nest else [numpy.asarray(nest)]

    for found, expected in zip(flat(results(np)), flat(results(numpy)), strict=True):
        assert found.dtype == expected.dtype
        assert numpy.array_equal(found, expected)


def test_a_chain_of_operators_takes_one_array():
    u = np.ones(SHAPE)
    tracemalloc.start()
    try:
        result = 0.5 * (2 * u - u + u) / 4
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.9 * u.nbytes
    assert numpy.all(result == 0.25)


def test_a_temporary_that_a_tape_has_read_keeps_its_values():
    u = np.ones(SHAPE)
    assert tk.grad(lambda x: np.sum((2 * u + 1) * x * x + (3 * u - u) * x))(1.0) == 8 * u.size
