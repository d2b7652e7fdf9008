"""Repeats an iterative solve on what it left, until the residual is small in every scaling.

A plain norm sees only the largest rows. With a penalty row in the load, as the adjoint of a
reaction force has, an iteration would end before it has begun on the others.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.linalg import norm
from scipy.sparse import diags_array, issparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.sparse_pattern import with_data

_ROUNDING = 4 * np.finfo(float).eps
_EVEN = 10.0
"""Rows whose sizes differ by less than this factor need no scaling."""
_PROBES, _EVEN_BY_PROBES = 4, 1e3

Correction = Callable[[Value, float], Value]
"""Solves for a load of size one, to a relative residual. It gives None when it can do no more."""


class Residuals:
    """Measures the residuals of one matrix in three scalings, and takes the worst.

    They are: none, rows of equal size, and the scaling shared between rows and columns.
    """

    def __init__(self, matrix: Matrix) -> None:
        self.matrix, diagonal = matrix, diagonal_sizes(matrix)
        if issparse(matrix):
            self._magnitudes = magnitudes_of(matrix)
        else:  # Any entry of a row may be as large as the row.
            self._magnitudes = LinearOperator(
                matrix.shape, lambda x: diagonal * x.max(), dtype=float
            )
        sums = self._magnitudes @ np.ones(matrix.shape[1])
        sums[sums == 0] = sums.max(initial=0.0) or 1.0
        self.scales = 1 / np.sqrt(np.where(diagonal > _ROUNDING * sums, diagonal, sums))
        """For rows and columns alike, so that the diagonal has size one."""
        uneven = [w for w in (1 / sums, self.scales) if w.size and w.max() > _EVEN * w.min()]
        self._weights, self.is_even = [1.0, *(w / w.max() for w in uneven)], not uneven

    @cached_property
    def balanced(self) -> Matrix:
        scaling = diags_array(self.scales)
        scaling = scaling if issparse(self.matrix) else aslinearoperator(scaling)
        return scaling @ self.matrix @ scaling

    def residual(self, b: Value, x: Value) -> tuple[Value, float]:
        """The residual, with mere rounding errors set to zero, and its relative size."""
        residual, size = b - self.matrix @ x, np.abs(b).max()
        residual[np.abs(residual) <= _ROUNDING * (self._magnitudes @ np.abs(x) + np.abs(b))] = 0
        errors = [norm(w * (residual / size)) / norm(w * (b / size)) for w in self._weights]
        return residual, float(np.max(errors))

    def refined(
        self, b: Value, rtol: float, correct: Correction, x: Value = None
    ) -> tuple[Value, float]:
        """The solution for `b`, from `x` or from zero, and its error. That may be above `rtol`."""
        with np.errstate(all="ignore"):
            if x is None:
                x, residual, error = np.zeros_like(b), b, float(b.any())
            else:
                residual, error = self.residual(b, x)
            while error > rtol:
                size = np.abs(residual).max()  # SciPy's tests for breakdown are absolute.
                correction = correct(residual / size, min(0.5 * rtol / error, 0.1))
                if correction is None:
                    break
                x = x + size * correction
                residual, error = self.residual(b, x)
        return x, error


def diagonal_sizes(matrix: Matrix) -> Value:
    """The magnitudes of the diagonal. For an operator, row sizes estimated from a few products."""
    if issparse(matrix):
        return np.abs(matrix.diagonal())
    probes = np.random.default_rng(0).standard_normal((_PROBES, matrix.shape[1]))
    sizes = np.abs([matrix @ probe for probe in probes]).max(axis=0)
    return (
        sizes if sizes.max() > _EVEN_BY_PROBES * sizes.min() else np.full_like(sizes, sizes.mean())
    )


def magnitudes_of(matrix: Matrix) -> Matrix:
    """`abs` of a compressed matrix, without a copy of its indices."""
    return with_data(matrix, np.abs(matrix.data))


def row_sums(matrix: Matrix) -> Value:
    return magnitudes_of(matrix) @ np.ones(matrix.shape[1])


def is_symmetric(matrix: Matrix) -> bool:
    """Row by row, so that a penalty hides nothing."""
    return bool((row_sums(matrix - matrix.T) <= 1e-13 * row_sums(matrix)).all())
