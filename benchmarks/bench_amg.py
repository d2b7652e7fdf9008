"""`poisson` with a million unknowns, by multigrid, against PyAMG used directly."""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import pyamg
import scipy.sparse

from benchmarks.harness import Row, best_of, milliseconds
from benchmarks.recording import on_tapekit
from benchmarks.workloads import poisson
from tapekit.scipy import sparse
from tapekit.solvers import AMG

TOLERANCE = 1e-10


def solving_with(module, spsolve):
    return SimpleNamespace(diags_array=module.diags_array, linalg=SimpleNamespace(spsolve=spsolve))


def plain_pyamg(matrix, b):
    matrix = matrix.T  # It is symmetric, and PyAMG wants rows and 32-bit indices.
    matrix.indices, matrix.indptr = scipy.sparse.safely_cast_index_arrays(matrix, np.int32)
    return pyamg.smoothed_aggregation_solver(matrix).solve(b, tol=TOLERANCE, accel="cg")


def measure(n):
    model, start = poisson(n)
    point, values = start + 0.05 * np.cos(np.arange(start.size)), []
    spsolve = partial(sparse.linalg.spsolve, solver=AMG(rtol=TOLERANCE))
    f = on_tapekit(lambda m: model(m, solving_with(sparse, spsolve)), start)
    times = best_of(
        lambda: values.append(model(point, solving_with(scipy.sparse, plain_pyamg))),
        lambda: (values.append(f(point)), f.derivative()),
        repeats=2,
    )
    np.testing.assert_allclose(values, values[0], rtol=1e-7)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return *times, peak * (1 if sys.platform == "darwin" else 1024)


def rows():
    # A process of its own, so that the peak is that of this work alone.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        plain, taped, peak = pool.submit(measure, 1000).result()
    work, detail = "poisson, a million unknowns by AMG", milliseconds(tapekit=taped, PyAMG=plain)
    yield Row(f"{work}: replay and gradient", taped / plain, "× PyAMG", 2.5, detail=detail)
    yield Row(f"{work}: peak memory of the process", peak / 1e9, "GB", 8)
