"""Solves with a singular matrix, by pinning one unknown for each dimension of its null space.

A consistent load has many solutions, and an inconsistent one has none. No solve here raises for
either. Under a `Variation` it gives another of its possible answers, and `tape/null_spaces.py`
refuses a result that changes with that.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import qr, svd, svdvals

from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.null_spaces import LEAST_NOISE, MOST_NOISE, VARIATION, Variation
from tapekit.ops.sparse_pattern import Pattern
from tapekit.solvers.direct import SingularError, factorise

_SHIFT = 1e-12
_NULL = 1e-3
"""Three steps of inverse iteration leave more than this of a null vector."""
_WIDTHS, _SPARE = (8, 64, 512), 3
_ROUNDING, _CONSISTENT = 1e-14, 1e-8
_EQUILIBRATIONS = 30


class Pins:
    """Places in a singular matrix. Adding 1 to the entry at each of them makes it regular."""

    def __init__(self, pattern: Pattern, rows: Value, columns: Value) -> None:
        self.rows, self.columns = rows, columns
        self.pattern, positions = Pattern.of_triplets(
            pattern.shape, np.append(pattern.rows, rows), np.append(pattern.columns, columns)
        )
        self._own, self._added = np.split(positions, [pattern.nnz])

    def factorise(self, data: Value, weight: float = 1.0) -> Any:
        whole = np.zeros(self.pattern.nnz, data.dtype)
        whole[self._own] = data
        whole[self._added] += weight
        return factorise(self.pattern, whole)

    @staticmethod
    def of(pattern: Pattern, data: Value) -> Pins | None:
        """Finds pins where the null vectors are largest and most independent. None if it cannot."""
        diagonal, random = np.arange(pattern.shape[0]), np.random.default_rng(0)
        shifted = Pins(pattern, diagonal, diagonal).factorise(data, _SHIFT)
        for width in _WIDTHS:
            start = random.standard_normal((len(diagonal), width)).astype(data.dtype)
            right = _null_space(shifted.solve, start)
            if right.shape[1] <= width - _SPARE:
                break
        left = _null_space(shifted.solve_transposed, start)
        if not 0 < right.shape[1] == left.shape[1] <= width - _SPARE:
            return None
        rows, columns = (qr(v.T, mode="r", pivoting=True)[1][: v.shape[1]] for v in (left, right))
        # On the diagonal, they keep a matrix symmetric.
        is_as_good = svdvals(left[columns])[-1] > 0.1 * svdvals(left[rows])[-1]
        return Pins(pattern, columns if is_as_good else rows, columns)


def _null_space(solve: Any, vectors: Value) -> Value:
    for _ in range(3):
        vectors = _SHIFT * solve(vectors)
    basis, sizes, _ = svd(vectors, full_matrices=False)
    return basis[:, sizes > _NULL]


def pinned(pattern: Pattern, data: Value, pins: Pins | None = None) -> Pinned | None:
    """A generalised inverse. None if `pins` do not suit the matrix, or if none can be found."""
    scales = _equilibrating(pattern, data)
    data = data * scales[0][pattern.rows] * scales[1][pattern.columns]
    try:
        pins = pins or Pins.of(pattern, data)
        found = pins and Pinned(pattern.matrix(data), scales, pins)
    except SingularError:
        return None
    # Under noise, the matrix is meant to be the same, and only its rounding to differ.
    is_noisy = (variation := VARIATION.get()) is not None and variation.noise
    return found if found and (is_noisy or found.is_singular()) else None


def _equilibrating(pattern: Pattern, data: Value) -> Value:
    """Powers of two for rows and for columns, which keep a matrix symmetric (Ruiz)."""
    magnitudes, scales = pattern.matrix(np.abs(data)), np.ones((2, pattern.shape[0]))
    for _ in range(_EQUILIBRATIONS):
        sums = scales * [magnitudes @ scales[1], magnitudes.T @ scales[0]]
        sums[sums == 0] = 1
        scales /= np.sqrt(sums)
        if np.abs(np.log2(sums)).max() < 1:
            break
    return np.ldexp(1.0, np.frexp(scales)[1])


class Pinned:
    """A generalised inverse. Inside, rows and unknowns are scaled to equal size."""

    def __init__(self, matrix: Matrix, scales: Value, pins: Pins) -> None:
        self.pins, lu = pins, pins.factorise(matrix.data)
        self._sides = (
            _Side(matrix, lu.solve, lu.solve_transposed, scales, pins.rows, pins.columns),
            _Side(matrix.T, lu.solve_transposed, lu.solve, scales[::-1], pins.columns, pins.rows),
        )
        self.nbytes = lu.nbytes + matrix.data.nbytes + 4 * scales.nbytes

    def solve(self, b: Value) -> Value:
        return self._sides[0].solve(b)

    def solve_transposed(self, b: Value) -> Value:
        return self._sides[1].solve(b)

    def null(self, transposed: bool) -> Value:
        return self._sides[transposed].unscaled_null

    def is_singular(self) -> bool:
        """Whether the vectors that the pins give are null vectors, up to rounding."""
        side = self._sides[0]
        terms = np.abs(side.left_null) @ (abs(side.matrix) @ np.abs(side.null))
        return bool(abs(side.left_null @ (side.matrix @ side.null)) <= _ROUNDING * terms)

    def inconsistency(self, b: Value, transposed: bool, slack: Value = 0.0) -> float:
        """The share of a load that no solution meets, beyond errors of `slack` in its entries."""
        return self._sides[transposed].inconsistency(b, slack)


class _Side:
    """The solves with a matrix, or those with its transpose."""

    def __init__(
        self, matrix: Matrix, solve: Any, back: Any, scales: Value, rows: Value, columns: Value
    ) -> None:
        self.matrix, self._solve, self._back = matrix, solve, back
        self._scales, self._rows, self._columns = scales, rows, columns

    def _response(self, solve: Any, places: Value) -> Value:
        random, load = np.random.default_rng(0), np.zeros(len(self._scales[0]), self.matrix.dtype)
        load[places] = random.uniform(0.5, 1.5, len(places))
        if load.dtype.kind == "c":
            load[places] *= np.exp(1j * random.uniform(0.5, 1, len(places)))
        x = solve(load)
        return x / np.abs(x).max()

    @cached_property
    def null(self) -> Value:
        """A random null vector, of size one."""
        return self._response(self._solve, self._rows)

    @property
    def unscaled_null(self) -> Value:
        return self._scales[1] * self.null

    @cached_property
    def left_null(self) -> Value:
        return self._response(self._back, self._columns)

    @cached_property
    def _spread(self) -> Value:
        """The response to a load on all equations, of which the pins bear about one."""
        left = self.left_null
        load = np.sign(left).conj() * np.random.default_rng(1).uniform(0.5, 1.5, len(left))
        return self._solve(load / np.abs(left).sum())

    @cached_property
    def _noise(self) -> float:
        """Above the error of `null`, which a shift brings into a solution."""
        error = np.abs(self._solve(self.matrix @ self.null)).max()
        return float(np.clip(3 * error, LEAST_NOISE, MOST_NOISE))

    def solve(self, b: Value) -> Value:
        x = self._solve((self._scales[0] * b.T).T)
        if (variation := VARIATION.get()) is not None:
            for column in x.T if x.ndim == 2 else [x]:
                column += self._change(column, variation)
        return (self._scales[1] * x.T).T

    def _change(self, x: Value, variation: Variation) -> Value:
        if variation.noise:
            random, size = variation.random_for(x), np.abs(x).max() or 1.0
            rough, smooth = random.uniform(-1, 1, len(x)), self._spread / np.abs(self._spread).max()
            return self._noise * size * (rough + random.uniform(0.5, 1.5) * smooth)
        borne = variation.spreads * np.abs(x[self._columns]).sum()
        return variation.shift_of(x) * self.null + borne * self._spread

    def inconsistency(self, b: Value, slack: Value) -> float:
        b, slack = ((self._scales[0] * part.T).T for part in np.broadcast_arrays(b, slack))
        x = self._solve(b.real.astype(self.matrix.dtype))
        if b.dtype.kind == "c":
            x = x + 1j * self._solve(b.imag.astype(self.matrix.dtype))
        weights = np.abs(self.left_null) + 1e-4  # Its zeros have rounding errors too.
        borne, size = np.abs(x[self._columns]).max(axis=0), weights @ np.abs(b)
        rounding = weights @ (_ROUNDING * (abs(self.matrix) @ np.abs(x)) + np.abs(slack))
        is_off = borne > _CONSISTENT * size + rounding
        return float(np.max(is_off * borne / np.where(is_off, size, 1), initial=0))
