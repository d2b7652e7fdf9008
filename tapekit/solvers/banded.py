"""LAPACK's LU for a narrow band, as one-dimensional problems have. It pivots, and is far faster."""

from __future__ import annotations

import numpy as np
from scipy.linalg import get_lapack_funcs
from scipy.sparse import coo_array, dia_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from tapekit.ir.types import Value
from tapekit.ops.sparse_pattern import Pattern
from tapekit.solvers.substitution import Substitution

_WIDEST = 24
_WIDEST_REORDERED, _LARGEST_REORDERED = 36, 2000
"""Up to this half-width and size, a band is factorised 3 to 5 times as fast as SuperLU does it."""


class Band:
    """Where a pattern's entries go in LAPACK's storage of `A.T`. So pivots are chosen within rows
    of `A`, whose scales then do not matter."""

    def __init__(self, pattern: Pattern, below: int, above: int) -> None:
        self.below, self.above = below, above
        self.shape = pattern.shape[0], 2 * below + above + 1
        offsets = pattern.columns - pattern.rows
        self.positions = pattern.rows * self.shape[1] + below + above + offsets

    @staticmethod
    def of(pattern: Pattern) -> Band | None:
        offsets = pattern.columns - pattern.rows
        below, above = int(offsets.max(initial=0)), -int(offsets.min(initial=0))
        return Band(pattern, below, above) if pattern.nnz and below + above <= _WIDEST else None


class BandedLU:
    def __init__(self, band: Band, data: Value) -> None:
        factorise, self._substitute = get_lapack_funcs(("gbtrf", "gbtrs"), dtype=data.dtype)
        stored = np.zeros(band.shape, data.dtype)
        stored.reshape(-1)[band.positions] = data
        self._widths = band.below, band.above
        self._lu, self._pivots, info = factorise(stored.T, *self._widths, overwrite_ab=True)
        self.has_zero_pivot = info > 0
        self.nbytes = self._lu.nbytes + self._pivots.nbytes

    def solve(self, b: Value) -> Value:
        return self._substitute(self._lu, *self._widths, b, self._pivots, trans=1)[0]

    def solve_transposed(self, b: Value) -> Value:
        return self._substitute(self._lu, *self._widths, b, self._pivots)[0]

    def as_substitution(self) -> Substitution:
        (below, above), size = self._widths, len(self._pivots)
        width, columns = below + above + 1, np.arange(size)
        U = dia_array((self._lu[:width], np.arange(width)[::-1]), shape=(size, size))
        # LAPACK leaves each column of L where it was made, and later swaps move its rows.
        rows = np.add.outer(np.arange(1, below + 1), columns)
        is_inside, places, stop = rows < size, np.arange(size + below), size
        for j in np.flatnonzero(self._pivots != columns)[::-1]:
            rows[:, j:stop], stop = places[rows[:, j:stop]], j
            places[[j, self._pivots[j]]] = places[[self._pivots[j], j]]
        rows[:, :stop] = places[rows[:, :stop]]
        entries = self._lu[width:][is_inside], (rows[is_inside], np.nonzero(is_inside)[1])
        L = coo_array(entries, shape=(size, size))
        return Substitution.of_transpose(L, U.tocsr(), columns, np.argsort(places[:size]))


class BandOrdering:
    """An ordering of rows and columns alike that makes a band of a small mesh's matrix."""

    def __init__(self, pattern: Pattern, order: Value) -> None:
        self.order, self.places = order, np.argsort(order)
        rows, columns = self.places[pattern.rows], self.places[pattern.columns]
        permuted, positions = Pattern.of_triplets(pattern.shape, rows, columns)
        self.width = int(np.abs(columns - rows).max(initial=0))
        self._band = Band(permuted, self.width, self.width)
        self._band.positions = self._band.positions[positions]

    @staticmethod
    def of(pattern: Pattern) -> BandOrdering | None:
        if pattern.shape[0] > _LARGEST_REORDERED:
            return None
        order = reverse_cuthill_mckee(pattern.matrix(np.ones(pattern.nnz)).copy())
        ordering = BandOrdering(pattern, order.astype(np.intp))
        return ordering if ordering.width <= _WIDEST_REORDERED else None

    def factorise(self, data: Value) -> ReorderedLU:
        return ReorderedLU(BandedLU(self._band, data), self)


class ReorderedLU:
    def __init__(self, lu: BandedLU, ordering: BandOrdering) -> None:
        self._lu, self._ordering, self.nbytes = lu, ordering, lu.nbytes

    def solve(self, b: Value) -> Value:
        ordering = self._ordering
        return self._lu.solve(b.take(ordering.order, 0)).take(ordering.places, 0)

    def solve_transposed(self, b: Value) -> Value:
        ordering = self._ordering
        return self._lu.solve_transposed(b.take(ordering.order, 0)).take(ordering.places, 0)

    def as_substitution(self) -> Substitution:
        return self._lu.as_substitution().reordered(self._ordering.order)
