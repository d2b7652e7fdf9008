"""A symmetric positive definite matrix M = L Lᵀ, and the coordinates y = Lᵀ x that whiten it."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from tapekit.clients.vectors import as_scipy
from tapekit.errors import InputError, require_memory
from tapekit.ir.types import Value
from tapekit.tape.flat import Layout

_SMALLEST_BLOCK = 64


def as_matrix(given: Any, layout: Layout, what: str) -> Value:
    """A CSC array over all controls, from a number, a diagonal, a matrix, or one for each."""
    shapes = layout.shapes
    given = list(map(as_scipy, given)) if isinstance(given, list | tuple) else as_scipy(given)
    has_one_each = layout.listed and isinstance(given, list | tuple) and len(given) == len(shapes)
    # The rows of a matrix over scalar controls are as many as the controls, too.
    if has_one_each and (
        len(shapes) == 1 or not all(np.shape(part) == (layout.size,) for part in given)
    ):
        return sparse.block_diag([_block(*pair, what) for pair in zip(given, shapes)], "csc")
    return _block(given, shapes[0] if len(shapes) == 1 else (layout.size,), what)


def _block(given: Any, shape: tuple[int, ...], what: str) -> Value:
    size = int(np.prod(shape))
    matrix = given if sparse.issparse(given) else np.asarray(given)
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"{what} must be a real number, a diagonal, or a dense or sparse matrix.")
    if matrix.shape == (size, size):
        return sparse.csc_array(matrix, dtype=float, copy=True)
    if sparse.issparse(matrix) or matrix.shape not in ((), (size,), shape):
        raise InputError(f"{what} has shape {matrix.shape}, and needs {(size, size)} or {(size,)}.")
    return sparse.diags_array(np.broadcast_to(matrix.ravel(), size).astype(float), format="csc")


class Metric:
    """Each method takes a vector, or a matrix of them as columns."""

    def __init__(self, matrix: Value, what: str) -> None:
        refusal = InputError(f"{what} must be finite, symmetric and positive definite.")
        diagonal = matrix.diagonal()
        if not (np.isfinite(matrix.data).all() and (diagonal > 0).all()):
            raise refusal
        # Single precision leaves this much between the two triangles.
        if abs(matrix - matrix.T).max() > 1e-6 * diagonal.max():
            raise refusal
        self.matrix = matrix = sparse.csc_array((matrix + matrix.T) / 2)
        self._lu = None
        if matrix.nnz == len(diagonal):
            self._root = sparse.diags_array(np.sqrt(diagonal), format="csr")
            self._inverse = sparse.diags_array(1 / diagonal, format="csr")
            return
        try:
            # Without pivoting, LU of such a matrix is its Cholesky factorisation.
            lu = splu(matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        except RuntimeError:
            raise refusal from None
        pivots = lu.U.diagonal()
        floor = len(pivots) * np.finfo(float).eps * diagonal[np.argsort(lu.perm_c)]
        if not (np.array_equal(lu.perm_r, lu.perm_c) and (pivots > floor).all()):
            raise refusal
        self._lu = lu
        self._root = sparse.csr_array(lu.L @ sparse.diags_array(np.sqrt(pivots)))[lu.perm_r]

    @cached_property
    def _transposed(self) -> Value:
        return self._root.T

    def _solve(self, b: Value) -> Value:
        return self._inverse @ b if self._lu is None else self._lu.solve(b)

    def whiten(self, x: Value) -> Value:
        """Lᵀ x."""
        return self._transposed @ x

    def colour(self, y: Value) -> Value:
        """L⁻ᵀ y."""
        return self._solve(self._root @ y)

    def whiten_gradient(self, g: Value) -> Value:
        """L⁻¹ g."""
        return self._transposed @ self._solve(g)

    def inverse_diagonal(self) -> Value:
        """Exact, at the cost of a band: ordered for that, the matrix is block tridiagonal."""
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
