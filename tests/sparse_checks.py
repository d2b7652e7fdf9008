"""Runs a model with tapekit's sparse module and with SciPy's, which is the oracle."""

import numpy as np
import scipy.sparse
from numpy.testing import assert_allclose

import tapekit as tk
from tapekit.scipy import sparse

FORMATS = "bsr", "coo", "csc", "csr", "dia", "dok", "lil"
CLASSES = [f"{format}_{family}" for format in FORMATS for family in ("array", "matrix")]
P = np.array([[2.0, 0, -1], [0, 3, 0], [1, 0.5, 4]])
START, POINT = np.array([1.0, 2.0, 3.0]), np.array([0.7, -1.3, 2.1])


def dense(result):
    return getattr(result := result.toarray() if sparse.issparse(result) else result, "A", result)


def functional(model, start=START):
    with tk.push_tape():
        x = tk.array(start)
        return tk.ReducedFunctional(dense(model(sparse, x)), tk.Control(x))


def assert_as_scipy(model, start=START, point=POINT):
    """Value and Jacobian, at another point than the recorded one."""
    f = functional(model, start)

    def plain(x):
        return np.asarray(dense(model(scipy.sparse, x)))

    steps = 1e-6 * np.eye(point.size)
    differences = np.stack([plain(point + e) - plain(point - e) for e in steps], -1) / 2e-6
    assert np.shape(f(point)) == plain(point.copy()).shape
    assert_allclose(f(point), plain(point.copy()), rtol=1e-12, atol=1e-12)
    assert_allclose(f.jacobian(), differences, rtol=1e-6, atol=1e-7)
    return f


def names(f):
    return [block.op.name for block in f.tape.get_blocks(flat=True)]
