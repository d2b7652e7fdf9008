"""The arithmetic operators, for a sparse operand, plain or taped, and any other operand."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from pyadjoint import annotate_tape
from scipy import sparse

from tapekit.arrays import callers
from tapekit.arrays.array import Array, is_live
from tapekit.arrays.dispatch import call_plain
from tapekit.arrays.lifting import lift
from tapekit.arrays.matrices import MATRICES, as_matrix
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse import algebra
from tapekit.arrays.sparse import matrix as matrices
from tapekit.arrays.sparse.entries import Entries
from tapekit.arrays.sparse.layout import Layout
from tapekit.arrays.sparse.operands import as_stored, is_sparse, kind_of, part_of, snapshot_of
from tapekit.arrays.sparse.rearranging import Kind, result_format
from tapekit.errors import UnsupportedError


def operate(symbol: Callable[..., Any], left: Any, right: Any) -> Any:
    """`symbol(left, right)`. SciPy computes it if it meets nothing but constants."""
    if not any(map(_needs_tapekit, (left, right))):
        return call_plain(symbol, (left, right), {})
    if not annotate_tape() and any(
        callers.is_in(frame, "scipy.sparse.linalg")
        for frame in callers.library_frames(sys._getframe(1))[0]
    ):
        return symbol(
            *(x.value if isinstance(x, matrices.SparseMatrix) else x for x in (left, right))
        )
    own = left if is_sparse(left) else right
    other = right if own is left else left
    if not is_sparse(other):
        if other is None or isinstance(other, str):
            return NotImplemented
        other = lift(other)
        if (
            not other.shape
            and sparse.issparse(left)
            and callers.is_scaling_in_place(sys._getframe())
        ):
            raise UnsupportedError(
                "A plain SciPy matrix cannot be scaled in place by a taped value, because other "
                "names for it would keep the old entries. Write `A = A * x` for `A *= x`."
            )
    if symbol is operator.mul and not kind_of(own).is_array and other.shape:
        symbol = operator.matmul
    if is_sparse(other):
        return _between_matrices(symbol, left, right)
    result = _with_dense(symbol, own, other, own is left)
    is_matrix = any(isinstance(x, MATRICES) for x in (left, right))
    is_matrix |= symbol is not operator.matmul and not kind_of(own).is_array
    return as_matrix(result) if is_matrix and result.ndim == 2 and not is_sparse(result) else result


def _needs_tapekit(value: Any) -> bool:
    if isinstance(value, matrices.SparseMatrix):
        return True
    if sparse.issparse(value):
        return annotate_tape() and isinstance(getattr(value, "data", None), Array)
    return is_live(value)


def _between_matrices(symbol: Callable[..., Any], left: Any, right: Any) -> Any:
    (a, kind), (b, other) = part_of(left), part_of(right)
    ndim = max(kind.ndim, other.ndim)
    if symbol is operator.matmul:
        entries, ndim = algebra.matmul(a, b if other.ndim == 2 else b.transposed()), 2
        if kind.ndim + other.ndim == 2:
            return algebra.picked(entries, np.intp(0), np.intp(0))
        if kind.ndim + other.ndim == 3:
            entries, ndim = entries if kind.ndim == 1 else entries.transposed(), 1
    elif symbol in (operator.add, operator.sub):
        entries = algebra.add(a, b, 1.0 if symbol is operator.add else -1.0)
    elif symbol in (operator.mul, np.multiply):
        entries = algebra.multiply(a, b)
    else:
        raise _unsupported(symbol)
    return computed(_multiply if symbol is np.multiply else symbol, left, right, entries, ndim)


def _multiply(a: Any, b: Any) -> Any:
    return a.multiply(b)


def _sample(operand: Any) -> tuple[Any, tuple[int, ...]]:
    kind = kind_of(operand) if is_sparse(operand) else None
    return kind, tuple([min(n, 2) for n in operand.shape])


def _is_canonical(matrix: Any) -> bool:
    """Whether it is sorted and without repeats, or will be once SciPy has compressed it."""
    if matrix.format not in ("csr", "csc", "bsr"):
        return bool(matrix.format != "dok")
    if isinstance(matrix, matrices.SparseMatrix):
        return bool(matrix._storage.layout.is_canonical)
    return bool(matrix.has_canonical_format)


def computed(symbol: Any, left: Any, right: Any, entries: Entries, ndim: int | None = None) -> Any:
    """The matrix of `entries`, which SciPy would make of two matrices, and without its zeros."""
    format = result_format(symbol, _sample(left), _sample(right))
    kind = Kind(format, kind_of(left).is_array, ndim or left.ndim)
    is_sum = symbol is not operator.matmul and left.shape == right.shape
    if is_sum and format in ("csr", "csc") and _is_canonical(left) and _is_canonical(right):
        return matrices.matrix_of(entries, kind)
    layout = Layout(symbol, snapshot_of(left, entries), snapshot_of(right, entries))
    if format in ("csr", "csc"):
        return matrices.matrix_of(entries, kind, layout.without_zeros(entries.data))
    return matrices.matrix_of(entries, kind, layout.decided_by(entries.data))


def _with_dense(symbol: Callable[..., Any], matrix: Any, dense: Any, is_left: bool) -> Any:
    if symbol is operator.matmul:
        return _times(matrix, dense) if is_left else _times_from_left(dense, matrix)
    if symbol in (operator.mul, np.multiply) or (symbol is operator.truediv and is_left):
        return _scaled(matrix, np.divide if symbol is operator.truediv else np.multiply, dense)
    if symbol not in (operator.add, operator.sub):
        raise _unsupported(symbol)
    entries, kind = part_of(matrix)
    if dense.ndim:
        full = algebra.to_dense(entries)
        full = algebra.in_order(full if kind.ndim == 2 else full[0], kind.dense_order)
        result = symbol(full, dense) if is_left else symbol(dense, full)
        if symbol is operator.sub or kind.format == "dok":
            return result
        # SciPy adds the entries into a copy of the dense operand.
        keeps_fortran = kind.format != "csr" and data_of(dense).flags.fnc
        return algebra.in_order(result, "F" if keeps_fortran else kind.dense_order)
    if isinstance(dense, Array) or dense != 0:
        raise UnsupportedError(
            "A scalar cannot be added to a sparse matrix. Add it to A.toarray(), or add a "
            "multiple of the identity."
        )
    layout = Layout(operator.add, snapshot_of(matrix, entries), 0)
    same = matrices.matrix_of(entries, kind, layout)
    return -same if symbol is operator.sub and not is_left else same


def _scaled(matrix: Any, function: np.ufunc, dense: Any) -> Any:
    is_taped = isinstance(matrix, matrices.SparseMatrix)
    if not dense.ndim and is_taped and matrix.format != "lil":
        return matrix._mapped(lambda data: function(data, dense))
    entries, kind = part_of(matrix)
    entries, snapshot = algebra.with_dense(entries, function, dense), snapshot_of(matrix, entries)
    if not dense.ndim and matrix.format == "lil":  # It stores nothing of a product with zero.
        layout = Layout(operator.mul, snapshot, data_of(dense)).decided_by(entries.data)
        return matrices.matrix_of(entries, kind, layout)
    if not dense.ndim:
        return matrices.matrix_of(entries, kind, snapshot)
    symbol, shape = _multiply if function is np.multiply else operator.truediv, dense.shape
    format = result_format(symbol, _sample(matrix), _sample(dense))
    layout = Layout(lambda a: symbol(a, np.ones(shape)), snapshot)
    return matrices.matrix_of(
        entries, Kind(format, kind.is_array, max(kind.ndim, dense.ndim)), layout
    )


def _unsupported(symbol: Callable[..., Any]) -> UnsupportedError:
    return UnsupportedError(
        f"The operator {symbol.__name__!r} cannot be recorded for these sparse operands. "
        f"Apply it to A.data or to A.toarray()."
    )


def _times(matrix: Any, x: Any) -> Any:
    entries, transposed = as_stored(matrix)
    result = algebra.times_dense(entries, x, transposed)
    return result if matrix.ndim == 2 else result[0]


def _times_from_left(x: Any, matrix: Any) -> Any:
    entries, transposed = as_stored(matrix)
    if matrix.ndim == 1:
        return algebra.times_dense(entries, x.T)[0]
    return algebra.times_dense(entries, x.T, not transposed).T
