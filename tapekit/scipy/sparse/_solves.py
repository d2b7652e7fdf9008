"""SciPy's solves. For taped values, the arguments that tune SuperLU have no effect."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from tapekit.arrays.array import Array
from tapekit.arrays.functions.lengths import root
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of, wrap_result
from tapekit.arrays.sparse import algebra, arithmetic, matrix_of, solving
from tapekit.arrays.sparse import matrix as matrices
from tapekit.arrays.sparse.operands import is_sparse, kind_of, part_of, sort_as_solvers_do
from tapekit.arrays.sparse.rearranging import Kind
from tapekit.errors import UnsupportedError
from tapekit.scipy._plain import call_scipy, has_taped, is_recorded, standing_for
from tapekit.scipy.sparse._construct import tril, triu
from tapekit.scipy.sparse._factors import system_of
from tapekit.solvers.protocol import Solver


def spsolve(
    A: Any,
    b: Any,
    permc_spec: Any = None,
    use_umfpack: bool = True,
    *,
    solver: Solver | None = None,
) -> Any:
    """The `x` of `A @ x == b`, for a vector or for columns. `solver` replaces the direct one."""
    if solver is None and not is_recorded(A, b):
        x = call_scipy(linalg.spsolve, (A, b, permc_spec, use_umfpack), {})
        # While recording, a taped value may yet be written into it.
        return wrap_result(x, has_taped((A, b))) if _has_arrays(A, b) else x
    sort_as_solvers_do(A)
    entries, transposed = system_of(A, solver)
    load = algebra.to_dense(part_of(b).entries) if is_sparse(b) else lift(b)
    if is_sparse(b) and b.ndim == 1:
        load = load[0]
    is_vector = load.ndim < 2 or load.shape[1:] == (1,)
    x = solving.solve(
        entries, np.ravel(load) if load.ndim != 1 and is_vector else load, solver, transposed
    )
    if is_sparse(b) and not is_vector:
        kind = Kind("csc", is_sparse(A) and kind_of(A).is_array)
        return matrix_of(part_of(x).entries, kind) if has_taped(x) else kind.plain(data_of(x))
    return x


def _solved(A: Any, b: Any) -> Any:
    entries, transposed = system_of(A, None)
    return solving.solve(entries, lift(b), None, transposed)


def _has_arrays(A: Any, b: Any) -> bool:
    return isinstance(A, matrices.SparseMatrix) or isinstance(b, Array)


@standing_for(linalg.spsolve_triangular)
def spsolve_triangular(
    A: Any,
    b: Any,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Any:
    triangle = tril(A, -int(unit_diagonal)) if lower else triu(A, int(unit_diagonal))
    if unit_diagonal:
        triangle = triangle + sparse.eye_array(*triangle.shape)
    return _solved(triangle, b)


@standing_for(linalg.inv)
def inv(A: Any) -> Any:
    algebra.check_dense_fits(A.shape)
    dense = _solved(A, np.eye(A.shape[0]))
    return matrix_of(part_of(dense).entries, kind_of(A)._replace(format="csc"))


@standing_for(linalg.matrix_power)
def matrix_power(A: Any, power: int) -> Any:
    return arithmetic.matrix_power(matrix_of(*part_of(A)), power)


@standing_for(linalg.norm)
def norm(x: Any, ord: Any = None, axis: int | None = None) -> Any:
    entries = part_of(x).entries
    if axis is None and ord in (None, "fro", "f"):
        return np.linalg.norm(entries.data)
    sizes = abs(matrix_of(entries, Kind("csr", True)))
    if axis is None and ord in (1, -1, np.inf, -np.inf):
        return (np.max if ord > 0 else np.min)(sizes.sum(axis=int(abs(ord) != 1)))
    if axis is not None and ord in (None, 2):
        return root(sizes.power(2).sum(axis))
    if axis is not None and 0 < ord < np.inf:
        return sizes.power(ord).sum(axis) ** (1 / ord)
    raise UnsupportedError(f"The sparse norm of order {ord} cannot be recorded. Use A.toarray().")
