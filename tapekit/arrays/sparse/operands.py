"""Reads a matrix of any kind as an operand: taped or SciPy's, sparse or dense."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from tapekit.arrays.array import is_live
from tapekit.arrays.dispatch import call_plain
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse.base import MatrixBase
from tapekit.arrays.sparse.entries import Entries, of_scipy
from tapekit.arrays.sparse.layout import Layout, constant
from tapekit.arrays.sparse.rearranging import Kind, Part, moved
from tapekit.errors import InputError


def is_sparse(value: Any) -> bool:
    return isinstance(value, MatrixBase) or sparse.issparse(value)


def part_of(value: Any) -> Part:
    if isinstance(value, MatrixBase):
        return value._part()
    if sparse.issparse(value):
        return Part(of_scipy(value), Kind.of(value))
    dense = lift(value)
    if dense.ndim > 2:
        raise InputError(f"A sparse matrix has two axes, and this array has shape {dense.shape}.")
    dense = dense if dense.ndim == 2 else np.reshape(dense, (1, dense.size))
    if is_live(dense):
        entries = moved("sparse", (), sparse.coo_array, dense).entries
    else:
        entries = of_scipy(call_plain(sparse.csr_array, (dense,), {}))
    return Part(entries, Kind("coo", False))


def snapshot_of(value: Any, entries: Entries) -> Layout:
    """SciPy's operand in the place of `value`, whose entries these are. See `layout`."""
    if isinstance(value, MatrixBase):
        return value._snapshot()
    if sparse.issparse(value):
        return constant(value)
    return Layout(np.asarray, np.array(data_of(lift(value)))).decided_by(entries.data)


def sort_as_solvers_do(matrix: Any) -> None:
    """SciPy's direct solvers sort a compressed matrix in place, which its `.data` shows later."""
    is_compressed = isinstance(matrix, MatrixBase) and matrix.format in ("csr", "csc")
    if is_compressed and not matrix._storage.has_triplets:
        matrix._summed()


def kind_of(matrix: Any) -> Kind:
    return matrix._kind if isinstance(matrix, MatrixBase) else Kind.of(matrix)


def as_stored(matrix: Any) -> tuple[Entries, bool]:
    """Entries, and whether the matrix is their transpose. So `A.T` shares the factor of `A`."""
    if isinstance(matrix, MatrixBase):
        return matrix._storage.entries(), matrix._is_transposed
    if sparse.issparse(matrix) and matrix.format == "csc" and isinstance(matrix.data, np.ndarray):
        return of_scipy(matrix.T), True
    return part_of(matrix).entries, False
