"""The test of accuracy and singularity that the factors of every direct solver have to pass."""

from __future__ import annotations

import numpy as np

from tapekit.ir.types import Value
from tapekit.ops.sparse_pattern import Pattern
from tapekit.solvers.protocol import Prepared

_WEAK_DIAGONAL = 0.02
"""Below this share of its row, a diagonal entry is unlikely to serve as a pivot."""
_BACKWARD_ERROR = 1e-12
_SUSPECT_GROWTH = 1e9
_NO_DIGITS = 0.03


class Trial:
    """Tests factors with one solve, for a load that is scaled as the rows are."""

    def __init__(self, pattern: Pattern, data: Value, probe: Value) -> None:
        self.matrix, self.magnitudes = pattern.matrix(data), pattern.matrix(np.abs(data))
        self.row_sums = self.magnitudes @ probe
        # The sums alone would be in the range of any matrix without negative entries.
        self.load = (self.row_sums * probe[::-1]).astype(data.dtype, copy=False)
        self._last: tuple[Prepared, Value, Value] | None = None
        self._stable: Prepared | None = None

    def has_strong(self, diagonal: Value) -> bool:
        entries, sums = self.magnitudes.data[diagonal], self.row_sums
        return len(entries) == len(sums) and bool((entries >= _WEAK_DIAGONAL * sums).all())

    def _solved(self, lu: Prepared) -> tuple[Value, Value]:
        """The solution, and the size of the terms that cancel in each equation."""
        if self._last is None or self._last[0] is not lu:
            x = lu.solve(self.load)
            self._last = lu, x, self.magnitudes @ np.abs(x)
        return self._last[1:]

    @np.errstate(all="ignore")
    def is_stable(self, lu: Prepared) -> bool:
        if self._stable is not lu:
            x, terms = self._solved(lu)
            residual = np.abs(self.load - self.matrix @ x)
            is_small = residual <= _BACKWARD_ERROR * (terms + self.row_sums)
            self._stable = lu if is_small.all() and np.isfinite(terms).all() else None
        return self._stable is lu

    @np.errstate(all="ignore")
    def is_noise(self, lu: Prepared) -> bool:
        """Whether refinement changes a solution's leading digits. Bad scaling alone does not."""
        if (self._solved(lu)[1] < _SUSPECT_GROWTH * self.row_sums).all():
            return False
        for multiple in (1.0, 0.7, 1.3):
            x = lu.solve(multiple * self.load)
            change = lu.solve(multiple * self.load - self.matrix @ x)
            if not np.abs(change).max() <= _NO_DIGITS * np.abs(x).max() < np.inf:
                return True
        return False
