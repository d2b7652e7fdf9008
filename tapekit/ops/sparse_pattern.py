"""Where a sparse matrix has entries. It is worked out apart from their values, which may be 0."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.sparse_sharing import frozen, shared

Size = tuple[int, int]


class Pattern:
    """Compressed rows, sorted and without repeats. Equal patterns are the same object.

    A matrix is a pattern and its *data*: a vector of `nnz` values in the pattern's order.
    """

    def __init__(self, shape: Size, indptr: Value, indices: Value) -> None:
        self.shape, self.indptr, self.indices = shape, indptr, indices
        self.nnz = len(indices)
        self.notes: dict[Any, Any] = {}
        """What solvers have worked out about the pattern."""

    @staticmethod
    def compressed(shape: Size, indptr: Value, indices: Value) -> Pattern:
        """From the index arrays of a CSR matrix in canonical format."""
        shape = int(shape[0]), int(shape[1])
        kind = index_type(max(*shape, len(indices)))
        starts, columns = (frozen(a.astype(kind, copy=False)) for a in (indptr, indices))
        return shared((shape, starts, columns), lambda: Pattern(shape, starts.array, columns.array))

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern.compressed, (self.shape, self.indptr, self.indices)

    @staticmethod
    def of_triplets(shape: Size, rows: Value, columns: Value) -> tuple[Pattern, Value]:
        """The pattern of entries that may repeat, and the position of each of them in its data."""
        keys = rows.astype(np.int64) * shape[1] + columns
        if (keys[1:] > keys[:-1]).all():
            positions = np.arange(len(keys))
        else:
            order = np.argsort(keys, kind="stable")
            keys = keys[order]
            is_new = np.concatenate(([True], keys[1:] != keys[:-1]))
            positions = np.empty(len(keys), np.intp)
            positions[order] = np.cumsum(is_new) - 1
            first = order[is_new]
            rows, columns = rows[first], columns[first]
        indptr = np.concatenate(([0], np.cumsum(np.bincount(rows, minlength=shape[0]))))
        return Pattern.compressed(shape, indptr, columns), positions

    @cached_property
    def rows(self) -> Value:
        return np.repeat(np.arange(self.shape[0]), np.diff(self.indptr))

    @cached_property
    def columns(self) -> Value:
        """`indices`, in the type that NumPy indexes with."""
        return self.indices.astype(np.intp)

    @cached_property
    def _keys(self) -> Value:
        return np.append(self.rows * self.shape[1] + self.columns, -1)

    def find(self, rows: Value, columns: Value) -> Value:
        """The position of each of these entries in the data, or -1."""
        keys = np.asarray(rows, np.int64) * self.shape[1] + columns
        positions = np.searchsorted(self._keys[:-1], keys)
        return np.where(self._keys[positions] == keys, positions, -1)

    def in_rows(self, rows: Value) -> tuple[Value, Value]:
        """The entries of `rows`: for each, its row's place in `rows`, and its position."""
        starts = self.indptr[rows].astype(np.intp)
        counts = self.indptr[rows + 1] - starts
        owners = np.repeat(np.arange(len(rows)), counts)
        return owners, np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners]

    def in_block(self, rows: Value, columns: Value) -> Value:
        """The positions of the entries that lie in these rows and in these columns."""
        chosen = np.zeros(self.shape[1], bool)
        chosen[columns] = True
        if len(rows) > len(columns):
            found = np.flatnonzero(chosen[self.columns])
            return found[np.isin(self.rows[found], rows)]
        found = self.in_rows(rows)[1]
        return found[chosen[self.columns[found]]]

    @cached_property
    def _templates(self) -> tuple[Matrix, Matrix]:
        hollow = np.broadcast_to(0.0, self.nnz)
        matrix = csr_array((hollow, self.indices, self.indptr), shape=self.shape)
        return matrix, matrix.T

    def matrix(self, data: Value, transposed: bool = False) -> Matrix:
        """A SciPy array that shares `data` and the read-only indices."""
        return with_data(self._templates[transposed], data)


def with_data(template: Matrix, data: Value) -> Matrix:
    # SciPy's constructors check their input, which costs more than a small product.
    matrix = object.__new__(type(template))
    vars(matrix).update(vars(template), data=data)
    return matrix


def index_type(largest: int) -> Any:
    return np.int32 if largest < 2**31 else np.int64


def split(matrix: Matrix) -> tuple[Pattern, Value]:
    """The pattern of a SciPy matrix with its stored zeros, and data that may be the matrix's."""
    matrix = matrix.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    data = matrix.data.astype(complex if matrix.dtype.kind == "c" else float, copy=False)
    return Pattern.compressed(matrix.shape, matrix.indptr, matrix.indices), data
