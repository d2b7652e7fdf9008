"""Eigenvalues and eigenvectors of matrices that need not be Hermitian."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapekit.arrays.functions.linalg import operands
from tapekit.arrays.functions.linalg.operands import is_complex, square
from tapekit.arrays.recording import data_of, guarded, record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ir.types import Value
from tapekit.ops.discrete import Guard, Query
from tapekit.ops.general_eigen import GeneralEigenpairs, anchors_of

EigResult = namedtuple("EigResult", "eigenvalues eigenvectors")

_PAIRS = GeneralEigenpairs()
_REAL = Guard(
    "that all eigenvalues are real, which gave the result its type,",
    "Pass a.astype(complex), or use tapekit.trace, which records again.",
)


def _spectrum(solver: Callable[..., Any], values_alone: Any, *matrices: Value) -> Value:
    values, vectors = solver(*matrices)
    if values_alone is not None and np.isfinite(values).all():
        # Without vectors LAPACK takes other steps, and may end in another order.
        from scipy.optimize import linear_sum_assignment

        alone = values_alone(*matrices)
        if np.isfinite(alone).all():
            order = linear_sum_assignment(abs(alone[:, None] - values))[1]
            values, vectors = values[order], vectors[:, order]
    return np.vstack([values, vectors]).astype(complex)


def _values_of(spectrum: Value) -> Value:
    return spectrum[0]


def _signs(spectrum: Value, anchors: Value) -> Value:
    entries = (spectrum[1:] * anchors).sum(0)
    return np.where((entries.imag == 0) & (entries.real < 0), -1.0, 1.0)


def general_eigenpairs(
    solver: Callable[..., Any], given: list[Any], values_alone: Any = None
) -> tuple[Any, Any]:
    """Complex values and vectors of a matrix or a pencil, or of stacks of them.

    With `values_alone`, the library's function for those, they have its order and no vectors.
    """
    given = [square(matrix) for matrix in given]
    if len({matrix.shape[-1] for matrix in given}) > 1:
        raise InputError(f"The matrices differ in size: {given[0].shape} and {given[1].shape}.")
    if not all(matrix.size for matrix in given):
        values, vectors = operands.of_empty(solver, *given)
        return values.astype(complex), vectors.astype(complex)
    if any(matrix.ndim > 2 for matrix in given):
        members = zip(*np.broadcast_arrays(*given))
        values, vectors = zip(*(general_eigenpairs(solver, [*m], values_alone) for m in members))
        return np.stack(values), None if values_alone else np.stack(vectors)
    spectrum = record(Query(partial(_spectrum, solver, values_alone), "eig"), *given)
    return pairs_of(_PAIRS, spectrum, given, not values_alone)


def pairs_of(
    op: GeneralEigenpairs, spectrum: Any, given: list[Any], with_vectors: bool
) -> tuple[Any, Any]:
    """The values, and unit vectors whose largest entry is real."""
    anchors = record(Query(anchors_of, "anchors"), spectrum)
    pairs = record(op, spectrum, anchors, *given)
    values = np.sum(pairs * anchors, 0)
    if len(given) == 2:
        found = record(Query(_values_of, "eigenvalues"), spectrum)
        values = np.where(np.isfinite(found), values, found)
    if not with_vectors:
        return values, None
    vectors = np.where(anchors == 1, 1.0, pairs)
    signs = record(Query(_signs, "signs"), spectrum, anchors)
    return values, vectors * (signs / np.linalg.norm(vectors, axis=0))


def real_if_found_so(result: Any, values: Any, given: list[Any]) -> Any:
    """The libraries give a real result for real matrices whose eigenvalues are all real."""
    if any(is_complex(square(matrix)) for matrix in given) or data_of(values).imag.any():
        return result
    if values.size:
        guarded(record(Query(_are_real, "isreal"), values), _REAL)
    return np.copy(result.real)


def _are_real(values: Value) -> Value:
    return not values.imag.any()


@implements(np.linalg.eig)
def eig(a: Any) -> Any:
    values, vectors = general_eigenpairs(np.linalg.eig, [a])
    return EigResult(*(real_if_found_so(part, values, [a]) for part in (values, vectors)))


@implements(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    values = general_eigenpairs(np.linalg.eig, [a], np.linalg.eigvals)[0]
    return real_if_found_so(values, values, [a])
