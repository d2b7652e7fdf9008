"""Indexing by arrays of integers, whether they pick few entries of an array or most."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tapekit as tk

ROWS = np.array([[2, -1, 0], [2, 1, -3]])
INDICES = {
    "pairs": lambda rows: (rows, ROWS[::-1]),
    "rows": lambda rows: rows,
    "columns of reversed rows": lambda rows: (slice(None, None, -1), rows),
    "transposed": lambda rows: (rows.T, None, 1),
}


@pytest.mark.parametrize("is_taped", [False, True])
@pytest.mark.parametrize("length", [4, 40])
@pytest.mark.parametrize("name", INDICES)
def test_values_and_gradients(name, length, is_taped):
    index = INDICES[name]
    with tk.push_tape():
        x, where = tk.array(np.zeros((length, 4))), tk.array(ROWS + 0.5)
        part = x[index(np.floor(where).astype(int) if is_taped else ROWS)]
    f = tk.ReducedFunctional(part, [tk.Control(x), tk.Control(where)])

    rng, rows = np.random.default_rng(0), -ROWS if is_taped else ROWS
    point, weights = rng.random(x.shape), rng.integers(1, 9, part.shape) + 0.0
    expected = np.zeros(x.shape)
    np.add.at(expected, index(rows), weights)
    assert_array_equal(f([point, rows + 0.5]), point[index(rows)])
    assert_array_equal(f.derivative(adj_input=weights)[0], expected)


@pytest.mark.parametrize("length", [4, 40])
def test_an_index_out_of_range_raises_as_in_numpy(length):
    with tk.push_tape(), pytest.raises(IndexError, match="index 4 is out of bounds for axis 1"):
        tk.array(np.zeros((length, 4)))[ROWS, ROWS + 2]
