"""A symmetric positive definite matrix M = L Lᵀ, and the coordinates y = Lᵀ x that whiten it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from tapekit.errors import InputError, SolveError, require_memory
from tapekit.ir.types import Value
from tapekit.ops.sparse_pattern import split
from tapekit.solvers.factor import Factor
from tapekit.sweeps.jacobians.dense import spans

_SMALLEST_BLOCK = 64
_ASYMMETRY = 1e-6
"""Single precision leaves this much between the two triangles."""


class Metric(ABC):
    """Each method takes a vector, or a matrix of them as columns."""

    size: int

    @abstractmethod
    def whiten(self, x: Value) -> Value:
        """Lᵀ x."""

    @abstractmethod
    def colour(self, y: Value) -> Value:
        """L⁻ᵀ y."""

    @abstractmethod
    def whiten_gradient(self, g: Value) -> Value:
        """L⁻¹ g."""

    def inverse_diagonal(self) -> Value:
        """The diagonal of M⁻¹, from all columns of L⁻ᵀ."""
        columns = unit_columns(self.size, self.size)
        return sum((self.colour(units) ** 2).sum(axis=1) for units in columns)


def units_at(mask: Value, longest: int = 1) -> Iterator[tuple[Value, Value]]:
    """The entries of a mask and their columns of the identity matrix, a block at a time.

    The images of a block, with `longest` rows, are small too.
    """
    entries, width = np.flatnonzero(mask), max(1, 2**21 // max(len(mask), longest, 1))
    for first in range(0, len(entries), width):
        some = entries[first : first + width]
        units = np.zeros((len(mask), len(some)))
        units[some, np.arange(len(some))] = 1
        yield some, units


def unit_columns(size: int, longest: int) -> Iterator[Value]:
    """The whole identity matrix, in such blocks."""
    return (units for _, units in units_at(np.ones(size, bool), longest))


def metric_of(matrix: Value, what: str) -> Metric:
    """Of a dense or a sparse matrix."""
    stored = matrix.nnz if sparse.issparse(matrix) else np.count_nonzero(matrix)
    if stored <= max(matrix.shape[0], 0.05 * matrix.shape[0] ** 2):
        return SparseMetric(sparse.csc_array(matrix), what)
    return DenseMetric(matrix.toarray() if sparse.issparse(matrix) else matrix, what)


def _refusal(what: str) -> InputError:
    return InputError(
        f"{what} must be finite, symmetric and positive definite. To one that is only "
        f"semidefinite, such as a stiffness matrix, add a small multiple of the identity."
    )


def _has_clear_pivots(pivots: Value, diagonal: Value) -> bool:
    return bool((pivots > len(pivots) * np.finfo(float).eps * diagonal).all())


class DenseMetric(Metric):
    """It factorises `matrix` in place."""

    def __init__(self, matrix: Value, what: str) -> None:
        self.size, diagonal = len(matrix), matrix.diagonal().copy()
        probe = np.random.default_rng(0).uniform(0.5, 1.0, self.size)
        asymmetry = np.abs(matrix @ probe - probe @ matrix).max()
        if not asymmetry <= _ASYMMETRY * np.sqrt(self.size) * diagonal.max():
            raise _refusal(what)
        in_fortran_order = matrix if matrix.flags.f_contiguous else matrix.T
        try:
            self._root = linalg.cholesky(in_fortran_order, True, True, check_finite=False)
        except linalg.LinAlgError:
            raise _refusal(what) from None
        if not _has_clear_pivots(self._root.diagonal() ** 2, diagonal):
            raise _refusal(what)

    def whiten(self, x: Value) -> Value:
        return self._root.T @ x

    def colour(self, y: Value) -> Value:
        return linalg.solve_triangular(self._root, y, "T", lower=True, check_finite=False)

    def whiten_gradient(self, g: Value) -> Value:
        return linalg.solve_triangular(self._root, g, lower=True, check_finite=False)


class SparseMetric(Metric):
    def __init__(self, matrix: Value, what: str) -> None:
        self.size, diagonal = matrix.shape[0], matrix.diagonal()
        if not (np.isfinite(matrix.data).all() and (diagonal > 0).all()):
            raise _refusal(what)
        if abs(matrix - matrix.T).max() > _ASYMMETRY * diagonal.max():
            raise _refusal(what)
        self.matrix = matrix = sparse.csc_array((matrix + matrix.T) / 2)
        self._lu = None
        if matrix.nnz == len(diagonal):
            self._root = self._transposed = sparse.diags_array(np.sqrt(diagonal), format="csr")
            self._inverse = sparse.diags_array(1 / diagonal, format="csr")
            return
        try:
            # Without pivoting, LU of such a matrix is its Cholesky factorisation.
            lu = splu(matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        except RuntimeError:
            raise _refusal(what) from None
        pivots = lu.U.diagonal()
        is_symmetric = np.array_equal(lu.perm_r, lu.perm_c)
        if not (is_symmetric and _has_clear_pivots(pivots, diagonal[np.argsort(lu.perm_c)])):
            raise _refusal(what)
        self._lu = lu
        self._root = sparse.csr_array(lu.L @ sparse.diags_array(np.sqrt(pivots)))[lu.perm_r]
        self._transposed = self._root.T

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseMetric, (self.matrix, "The matrix")

    def _solve(self, b: Value) -> Value:
        return self._inverse @ b if self._lu is None else self._lu.solve(b)

    def whiten(self, x: Value) -> Value:
        return self._transposed @ x

    def colour(self, y: Value) -> Value:
        return self._solve(self._root @ y)

    def whiten_gradient(self, g: Value) -> Value:
        return self._transposed @ self._solve(g)

    def times_root(self, y: Value) -> Value:
        """L y."""
        return self._root @ y

    def inverse_diagonal(self) -> Value:
        """At the cost of a band: ordered for that, the matrix is block tridiagonal."""
        if self._lu is None:
            return self._inverse.diagonal()
        order = reverse_cuthill_mckee(self.matrix, symmetric_mode=True)
        banded, size = sparse.csr_array(self.matrix[order][:, order]), len(order)
        entries = banded.tocoo()
        width = max(_SMALLEST_BLOCK, int(np.abs(entries.row - entries.col).max()))
        require_memory(
            8 * (size + 3 * min(width, size)) * min(width, size),
            "The exact variance of this prior",
            "Estimate it from samples: sample(n).var(axis=0).",
        )
        blocks = [slice(*ends) for ends in pairwise([*range(0, size, width), size])]
        inverses: list[Value] = []  # Of the Schur complements, from the top.
        for i, block in enumerate(blocks):
            complement = banded[block, block].toarray()
            if i:
                coupling = banded[block, blocks[i - 1]]
                complement -= coupling @ (coupling @ inverses[-1]).T
            inverses.append(linalg.inv(complement))
        diagonal, below = np.empty(size), None
        for i in reversed(range(len(blocks))):
            inverse = inverses.pop()
            if below is not None:
                gain = banded[blocks[i + 1], blocks[i]] @ inverse
                inverse += gain.T @ below @ gain
            diagonal[order[blocks[i]]], below = inverse.diagonal(), inverse
        return diagonal


class BilaplacianMetric(Metric):
    """Aᵀ W⁻¹ A. With W = C Cᵀ, its L is Aᵀ C⁻ᵀ."""

    def __init__(self, operator: Value, mass: Value) -> None:
        self.size, self._operator = operator.shape[0], operator
        self._mass = SparseMetric(mass, "The mass matrix of a bilaplacian")
        try:
            self._factor = Factor(*split(operator), None)
        except SolveError as error:
            raise InputError(
                f"The first matrix of a bilaplacian must be regular. Add a multiple of the mass "
                f"matrix to a stiffness matrix. {error}"
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return BilaplacianMetric, (self._operator, self._mass.matrix)

    def whiten(self, x: Value) -> Value:
        return self._mass.whiten_gradient(self._operator @ x)

    def colour(self, y: Value) -> Value:
        return self._factor.solve(self._mass.times_root(y))

    def whiten_gradient(self, g: Value) -> Value:
        return self._mass.whiten(self._factor.solve_transposed(g))


class BlockMetric(Metric):
    """Metrics along the diagonal."""

    def __init__(self, blocks: Sequence[Metric]) -> None:
        self._blocks, self._spans = blocks, spans([(block.size,) for block in blocks])
        self.size = self._spans[-1].stop

    def _each(self, method: Callable[[Metric, Value], Value], x: Value) -> Value:
        return np.concatenate([method(b, x[span]) for b, span in zip(self._blocks, self._spans)])

    def whiten(self, x: Value) -> Value:
        return self._each(lambda block, part: block.whiten(part), x)

    def colour(self, y: Value) -> Value:
        return self._each(lambda block, part: block.colour(part), y)

    def whiten_gradient(self, g: Value) -> Value:
        return self._each(lambda block, part: block.whiten_gradient(part), g)

    def inverse_diagonal(self) -> Value:
        return np.concatenate([block.inverse_diagonal() for block in self._blocks])


class ScaledMetric(Metric):
    """Another one, with each of its coordinates multiplied by a factor."""

    def __init__(self, metric: Metric, factors: Value) -> None:
        self.size, self._metric, self._factors = metric.size, metric, factors

    def whiten(self, x: Value) -> Value:
        return (self._factors * self._metric.whiten(x).T).T

    def colour(self, y: Value) -> Value:
        return self._metric.colour((y.T / self._factors).T)

    def whiten_gradient(self, g: Value) -> Value:
        return (self._metric.whiten_gradient(g).T / self._factors).T
