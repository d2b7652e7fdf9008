"""Eigenvalues of Hermitian matrices, and singular values, with their vectors."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapekit.arrays.functions.linalg import operands
from tapekit.arrays.functions.linalg.operands import adjoint, is_complex, matrices, square
from tapekit.arrays.functions.linalg.solves import inv, spread
from tapekit.arrays.functions.support import in_doubles
from tapekit.arrays.recording import data_of, record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.discrete import Query
from tapekit.ops.eigen import Eigenvalues, Eigenvectors
from tapekit.ops.matrices import column_products
from tapekit.ops.pencils import Dense, Dilation, Pencil

EighResult = namedtuple("EighResult", "eigenvalues eigenvectors")
SVDResult = namedtuple("SVDResult", "U S Vh")


def eigenpairs(pencil: Pencil, stored: list[Any], with_vectors: bool) -> tuple[Any, Any, Any]:
    """The spectrum, and from it the eigenvalues and the vectors, whose signs are not yet fixed."""
    has_complex = any(map(is_complex, stored))
    spectrum = record(Query(pencil.decompose, pencil.name), *stored)
    values = record(Eigenvalues(pencil, has_complex), spectrum, *stored)
    op = Eigenvectors(pencil, has_complex)
    vectors = record(op, spectrum, *stored, values) if with_vectors else None
    return spectrum, values[..., 0, :], vectors


def _signs(vectors: Value, recorded: Value) -> Value:
    return np.where(column_products(recorded, vectors) < 0, -1.0, 1.0)[..., None, :]


def with_recorded_signs(vectors: Any, real_row: int = 0) -> Any:
    """`vectors`, with the signs or phases that are closest to the recorded ones, in every replay.

    Where LAPACK has made the entry in `real_row` real, it stays so, as in a plain run.
    """
    recorded = data_of(vectors)
    if not is_complex(vectors):
        return vectors * record(Query(_signs, "signs"), vectors, recorded)
    entry, rows = recorded[..., [real_row], :], np.arange(recorded.shape[-2])
    is_anchor = (entry.imag == 0) & (abs(entry) > 1e-3 * abs(recorded).max(-2, keepdims=True))
    recorded = np.where(is_anchor, (rows == rows[real_row])[:, None] * entry, recorded)
    overlap = np.sum(recorded * np.conjugate(vectors), -2, keepdims=True)
    overlap = np.where(np.abs(overlap) == 0, 1.0, overlap)
    return vectors * (overlap / np.abs(overlap))


def dense_eigenpairs(
    solver: Callable[..., Any], given: list[Any], lower: bool, with_vectors: bool
) -> Any:
    """What `solver` gives for one triangle of a matrix, or of a matrix and a mass matrix."""
    given = [square(matrix) for matrix in given]
    if len({matrix.shape[-1] for matrix in given}) > 1:
        raise InputError(f"The matrices differ in size: {given[0].shape} and {given[1].shape}.")
    shape = np.broadcast_shapes(*[matrix.shape for matrix in given])
    if 0 in shape:
        values, vectors = operands.of_empty(solver, *given)
    else:
        stored = [spread(operands.hermitian(matrix, lower), shape) for matrix in given]
        pencil = Dense(solver, (shape,) * len(given))
        _, values, vectors = eigenpairs(pencil, stored, with_vectors)
        vectors = with_recorded_signs(vectors, 0 if lower else -1) if with_vectors else None
    return EighResult(values, vectors) if with_vectors else values


def _of_triangle(a: Any, triangle: str, with_vectors: bool) -> Any:
    if triangle.upper() not in ("L", "U"):
        raise InputError("UPLO argument must be 'L' or 'U'")
    solver = partial(np.linalg.eigh, UPLO=triangle)
    return dense_eigenpairs(solver, [a], triangle.upper() == "L", with_vectors)


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    return _of_triangle(a, UPLO, True)


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _of_triangle(a, UPLO, False)


@implements(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    a = operands.hermitian(square(a), True) if hermitian else matrices(a)
    m, n = a.shape[-2:]
    if not a.size:
        return operands.of_empty(
            np.linalg.svd, a, full_matrices=full_matrices, compute_uv=compute_uv
        )
    if compute_uv and full_matrices and m != n:
        raise UnsupportedError(
            "svd cannot be recorded with the extra vectors of a matrix that is not square, which "
            "are arbitrary. Pass full_matrices=False."
        )
    _, values, vectors = eigenpairs(Dilation(a.shape), [a], compute_uv)
    descending = ..., slice(None, min(m, n) - 1, -1)
    if not compute_uv:
        return np.copy(values[descending])
    both = np.sqrt(2) * with_recorded_signs(vectors[descending], m if m >= n else 0)
    return SVDResult(both[..., :m, :], np.copy(values[descending]), adjoint(both[..., m:, :]))


@implements(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    return svd(x, compute_uv=False)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    if p in (None, 2, -2):
        s = np.moveaxis(svdvals(x), -1, 0)
        return s[-1] / s[0] if p == -2 else s[0] / s[-1]
    return np.linalg.norm(square(x), p, (-2, -1)) * np.linalg.norm(inv(x), p, (-2, -1))


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    def rank(a: Value, *given: Value) -> Value:
        bounds = dict(zip(["tol" if rtol is None else "rtol"], given))
        return np.asarray(np.linalg.matrix_rank(a, hermitian=hermitian, **bounds))[()]

    if tol is not None and rtol is not None:
        raise InputError("`tol` and `rtol` can't be both set.")
    given = [in_doubles(x) for x in (A, tol, rtol) if x is not None]
    return record(Query(rank, "matrix_rank"), *given)
