"""SuperLU's factors, in a form that pickles."""

from __future__ import annotations

import numpy as np
from scipy.sparse.linalg import splu

from tapekit.ir.types import Value
from tapekit.ops.base import Matrix


class Triangles:
    """Solves as the `SuperLU` object that has these four attributes."""

    def __init__(self, L: Matrix, U: Matrix, perm_r: Value, perm_c: Value) -> None:
        self.L, self.U, self.perm_r, self.perm_c, self.shape = L, U, perm_r, perm_c, L.shape
        # A triangle is its own factor, and SuperLU substitutes faster than spsolve_triangular.
        self._lower, self._upper = (splu(part, "NATURAL", 0.0) for part in (L, U))

    def solve(self, rhs: Value, trans: str = "N") -> Value:
        steps = [(self.perm_r, self._lower), (self.perm_c, self._upper)]
        (into, first), (out_of, second) = steps if trans == "N" else steps[::-1]
        permuted = np.empty_like(rhs)
        permuted[into] = rhs
        return second.solve(first.solve(permuted, trans), trans)[out_of]

    def __reduce__(self) -> tuple[type, tuple[Value, ...]]:
        return Triangles, (self.L, self.U, self.perm_r, self.perm_c)
