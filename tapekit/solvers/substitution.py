"""A direct solver's factors as plain arrays, in which a kernel can substitute."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, tril, triu

from tapekit.ir.types import Value
from tapekit.ops.base import Matrix


class Substitution(NamedTuple):
    """With `z = inverse((1 + lower) @ diag(pivots) @ (1 + upper)) @ b[rows]`, the solution has
    `x[columns] = scales * z`. Both triangles are CSR arrays without their diagonals."""

    rows: Value
    columns: Value
    scales: Value
    pivots: Value
    lower: Matrix
    upper: Matrix

    @staticmethod
    def of_transpose(L: Matrix, U: Matrix, rows: Value, columns: Value) -> Substitution:
        """From `A[rows][:, columns].T == L @ U`, where `L` has ones on its diagonal."""
        pivots = U.diagonal()
        lower, upper = csr_array(tril(U.T, -1)), csr_array(triu(L.T, 1))
        lower.data /= pivots[lower.indices]
        for triangle in lower, upper:
            triangle.eliminate_zeros()
        return Substitution(rows, columns, np.ones(len(rows)), pivots, lower, upper)

    def reordered(self, order: Value) -> Substitution:
        """That of `A`, from this one of `A[order][:, order]`."""
        return self._replace(rows=order[self.rows], columns=order[self.columns])

    def scaled(self, scales: Value) -> Substitution:
        """That of `A`, from this one of `A @ diag(scales)`."""
        return self._replace(scales=self.scales * scales[self.columns])


def substitution_of(prepared: Any) -> Substitution | None:
    """None for a solver that does more than substitute, or whose factors are its own."""
    found: Substitution | None = getattr(prepared, "as_substitution", lambda: None)()
    return found
