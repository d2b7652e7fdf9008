"""The linear solvers of the Radau method: with `shift / h - J`, for a real and a complex shift.

Each solves in place for a vector of several blocks. With `back`, `J` is transposed.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dgesv

from tapekit.errors import SolveError
from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.dense_systems import GENERAL
from tapekit.ops.sparse_pattern import Pattern, split
from tapekit.solvers.factor import Factor

Shifts = tuple[float, float, float]

SMALL = 24
"""The most unknowns for `Inverses`."""
_COSTLY_FILL = 5
"""Factors this many times the size of their matrix cost more than several steps do."""


class Inverses:
    """For few unknowns, where a product is the quickest solve. It also runs as machine code.

    `tangent` is the program of the right-hand side with its tangent by the state.
    """

    varying = ("count",)
    slack, stale_rate, worth_growing = 1e-6, 1e-3, 1.2
    """How far `h` may differ from that of the factors, the rate of convergence that asks for a new
    Jacobian, and the growth of `h` that repays new factors."""

    def __init__(self, tangent: Any, n: int, blocks: int, shifts: Shifts, back: bool) -> None:
        self.tangent, self.n, self.shape, self.shifts = tangent, n, (blocks, n), shifts
        self.back, self.is_native, self.count = back, False, 0
        self.eye, self.wide_eye, self.jacobian = np.eye(n), np.eye(2 * n), np.empty((n, n))
        self.jet, self.slopes = np.empty(2 * n), np.empty(2 * n)
        self.real, self.pair = np.empty((n, n)), np.empty((2 * n, 2 * n))
        """They multiply rows from the right. The second is `[[P, Q], [-Q, P]]` for `P + iQ`."""

    def linearise(self, t: Any, y: Value) -> None:
        n = self.n
        self.jet[:n] = y[:n]
        for j in range(n):
            self.jet[n:] = self.eye[j]
            self.tangent(t, self.jet, self.jet, self.slopes)
            # An infinite slope at one point must not end the iteration.
            self.jacobian[j] = np.where(abs(self.slopes[n:]) < np.inf, self.slopes[n:], 0.0)

    def best_step(self, h: Any) -> Any:
        """One near `h`, and not much longer."""
        return h

    def factorise(self, h: Any) -> Any:
        """It gives the `h` that the factors are for."""
        n, pair, (shift, real, imaginary) = self.n, self.pair, self.shifts
        jacobian = self.jacobian.T if self.back else self.jacobian
        self.real[:] = shift / h * self.eye - jacobian
        pair[:n, :n] = real / h * self.eye - jacobian
        pair[:n, n:] = imaginary / h * self.eye
        pair[n:, :n] = -pair[:n, n:]
        pair[n:, n:] = pair[:n, :n]
        self._invert(self.real, self.eye)
        self._invert(pair, self.wide_eye)
        self.count += 2
        return h

    def _invert(self, matrix: Value, eye: Value) -> None:
        if self.is_native:
            inverse = eye.copy()
            _eliminate(matrix, inverse)
            matrix[:] = inverse
        else:
            _, _, matrix[:], info = dgesv(matrix, eye)
            matrix[:] *= np.nan if info else 1.0

    def divide(self, x: Value) -> None:
        rows = x.reshape(*self.shape)
        found = rows @ self.real
        rows[:] = found

    def divide_pair(self, real: Value, imaginary: Value) -> None:
        n, a, b = self.n, real.reshape(*self.shape), imaginary.reshape(*self.shape)
        found = a @ self.pair[:n] + b @ self.pair[n:]
        a[:], b[:] = found[:, :n], found[:, n:]


def _eliminate(matrix: Value, loads: Value) -> None:
    """Gauss and Jordan's method, with exchanges of rows. The solution replaces `loads`."""
    n = matrix.shape[0]
    for k in range(n):
        best = k
        for i in range(k + 1, n):
            if abs(matrix[i, k]) > abs(matrix[best, k]):
                best = i
        row, load = matrix[best] / matrix[best, k], loads[best] / matrix[best, k]
        matrix[best], loads[best] = matrix[k], loads[k]
        for i in range(n):
            weight = matrix[i, k]
            matrix[i] -= weight * row
            loads[i] -= weight * load
        matrix[k], loads[k] = row, load


class Factors:
    """For any number of unknowns, from the sparse Jacobian.

    Where factors are costly, it makes the method reuse them for longer. An adjoint keeps up to
    `room` bytes of them, since its steps start again at each output time.
    """

    slack, stale_rate, worth_growing = Inverses.slack, Inverses.stale_rate, Inverses.worth_growing

    def __init__(
        self,
        jacobian_at: Callable[[float, Value], Matrix],
        n: int,
        shifts: Shifts,
        back: bool,
        room: int,
    ) -> None:
        self._room, self._kept, self.count = room * back, dict[float, list[Any]](), 0
        self._jacobian_at, self._n, self._back = jacobian_at, n, back
        self._shifts = shifts[0], complex(*shifts[1:])
        self._factors: list[Any] = []
        self._patterns: set[Pattern] = set()  # An ordering lives as long as its pattern.

    def linearise(self, t: float, y: Value) -> None:
        self._jacobian = self._jacobian_at(t, y[: self._n].copy()).copy()
        self._jacobian.data[~np.isfinite(self._jacobian.data)] = 0
        self._kept.clear()

    def best_step(self, h: float) -> float:
        sizes = (abs(size) for size in self._kept)
        return max((size for size in sizes if h / 2 < size < 1.2 * h), default=h)

    def factorise(self, h: float) -> float:
        near = min(self._kept, key=lambda size: abs(size / h - 1), default=0.0)
        if abs(near / h - 1) <= self.slack:
            self._factors = self._kept[near]
            return near
        self._factors, self.count = [], self.count + 2
        with suppress(SolveError):
            self._factors = [self._factor(shift / h) for shift in self._shifts]
        size = sum(factor.nbytes for factor in self._factors)
        if self.slack > Inverses.slack and 0 < size * (len(self._kept) + 1) <= self._room:
            self._kept[h] = self._factors
        return h

    def _factor(self, shift: complex) -> Any:
        jacobian, n = self._jacobian, self._n
        if n <= 100 or jacobian.nnz > 0.2 * n**2:
            return GENERAL.factorise(shift * np.eye(n) - jacobian.toarray())
        pattern, data = split(shift * sparse.eye_array(n, format="csr") - jacobian)
        self._patterns.add(pattern)
        factor = Factor(pattern, data)
        if factor.nbytes > _COSTLY_FILL * data.nbytes:
            self.slack, self.stale_rate, self.worth_growing = 0.25, 0.2, 2.0
        return factor

    def _solved(self, mode: int, x: Value) -> Value:
        if not (self._factors and np.isfinite(x).all()):
            return np.nan * x
        factor, rows = self._factors[mode], x.reshape(-1, self._n)
        if not isinstance(factor, Factor):
            return GENERAL.solve(factor, rows, self._back).ravel()
        solve = factor.solve_transposed if self._back else factor.solve
        return solve(x) if len(rows) == 1 else solve(rows.T).T.ravel()

    def divide(self, x: Value) -> None:
        x[:] = self._solved(0, x)

    def divide_pair(self, real: Value, imaginary: Value) -> None:
        found = self._solved(1, real + 1j * imaginary)
        real[:], imaginary[:] = found.real, found.imag
