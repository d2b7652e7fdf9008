"""How each kind of dense matrix is stored, factorised and solved with.

A factor is one array, so that it is a value on the tape like any other: all solves with one matrix
share it, and it is kept, dropped and replayed with the rest. Vectors are the rows of an array.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Value
from tapekit.ops.factorisations import cholesky


@cache
def _lapack(name: str, dtype: Any) -> Any:
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, dtype=np.result_type(dtype, float))


def _checked(info: int) -> None:
    if info:
        raise SolveError(f"Singular matrix: pivot {info} is zero.")


class System(ABC):
    """Its matrix is stored in full, unless a subclass says otherwise."""

    name = "solve"
    is_own_factor = False

    def factorise(self, a: Value) -> Value:
        return a

    @abstractmethod
    def solve(self, factor: Value, rows: Value, transposed: bool) -> Value: ...

    def times(self, a: Value, rows: Value, transposed: bool) -> Value:
        return rows @ (a if transposed else a.mT)

    def outer(self, left: Value, right: Value) -> Value:
        """The sum of the rows' outer products, stored as the matrix is."""
        if left.shape[-2] == 1:
            return np.einsum("...i,...j->...ij", left[..., 0, :], right[..., 0, :])
        return left.mT @ right


class Stacked(System):
    """Many matrices. NumPy factorises them again in less time than a loop would take."""

    is_own_factor = True

    def solve(self, factor: Value, rows: Value, transposed: bool) -> Value:
        try:
            return np.linalg.solve(factor.mT if transposed else factor, rows.mT).mT
        except np.linalg.LinAlgError:
            raise SolveError("Singular matrix") from None


class Single(System):
    """One matrix, for LAPACK."""

    @abstractmethod
    def substitute(self, factor: Value, columns: Value, transposed: bool) -> Value: ...

    def solve(self, factor: Value, rows: Value, transposed: bool) -> Value:
        if rows.dtype.kind == "c" and factor.dtype.kind != "c":
            real, imaginary = self.solve(factor, np.stack([rows.real, rows.imag]), transposed)
            return real + 1j * imaginary
        columns = rows.reshape(-1, rows.shape[-1]).T
        return self.substitute(factor, columns, transposed).T.reshape(rows.shape)


class General(Single):
    """The factor is the transpose of LAPACK's LU, and then a row of pivots."""

    def factorise(self, a: Value) -> Value:
        lu, pivots, info = _lapack("getrf", a.dtype)(a)
        _checked(info)
        return np.ascontiguousarray(np.vstack([lu.T, pivots]))

    def substitute(self, factor: Value, columns: Value, transposed: bool) -> Value:
        pivots = factor[-1].real.astype(np.int32)
        return _lapack("getrs", factor.dtype)(factor[:-1].T, pivots, columns, transposed)[0]


class Triangular(Single):
    name = "solve_triangular"
    is_own_factor = True

    def __init__(self, lower: bool, has_unit_diagonal: bool) -> None:
        self.lower, self.unit = lower, has_unit_diagonal

    def read(self, a: Value) -> Value:
        return np.tril(a, -self.unit) if self.lower else np.triu(a, +self.unit)

    def substitute(self, factor: Value, columns: Value, transposed: bool) -> Value:
        lower = self.lower
        if not factor.flags.f_contiguous:
            factor, lower, transposed = factor.T, not lower, not transposed
        x, info = _lapack("trtrs", factor.dtype)(factor, columns, lower, transposed, self.unit)
        _checked(info)
        return x

    def times(self, a: Value, rows: Value, transposed: bool) -> Value:
        return super().times(self.read(a), rows, transposed)

    def outer(self, left: Value, right: Value) -> Value:
        return self.read(super().outer(left, right))


class Definite(Single):
    """The factor is Cholesky's lower one."""

    name = "cho_solve"
    _lower = Triangular(True, False)

    def factorise(self, a: Value) -> Value:
        return cholesky(a)

    def substitute(self, factor: Value, columns: Value, transposed: bool) -> Value:
        half = self._lower.substitute(factor, columns.conj() if transposed else columns, False)
        x = self._lower.substitute(factor, half.conj(), True)
        return x if transposed else x.conj()


class Banded(Single):
    """Stored as `scipy.linalg.solve_banded` has it. The factor ends with a row of pivots."""

    name = "solve_banded"

    def __init__(self, below: int, above: int, n: int) -> None:
        self.below, self.above = below, above
        self.diagonals = [
            (above + shift, slice(max(shift, 0), n + min(shift, 0)), columns)
            for shift in range(-min(above, n - 1), min(below, n - 1) + 1)
            for columns in [slice(max(-shift, 0), n - max(shift, 0))]
        ]
        """Each one's row in the storage, and its rows and columns in the matrix."""

    def factorise(self, a: Value) -> Value:
        room = np.vstack([np.zeros((self.below, a.shape[1])), a])
        lu, pivots, info = _lapack("gbtrf", a.dtype)(room, self.below, self.above)
        _checked(info)
        # LAPACK takes the height of the storage as it comes, so the pivots can ride below it.
        return np.asfortranarray(np.vstack([lu, pivots]))

    def substitute(self, factor: Value, columns: Value, transposed: bool) -> Value:
        solve, pivots = _lapack("gbtrs", factor.dtype), factor[-1].real.astype(np.int32)
        return solve(factor, self.below, self.above, columns, pivots, transposed)[0]

    def times(self, a: Value, rows: Value, transposed: bool) -> Value:
        shape = np.broadcast_shapes((*a.shape[:-2], 1, 1), rows.shape)
        result = np.zeros(shape, np.result_type(a, rows))
        for band, i, j in self.diagonals:
            into, source = (j, i) if transposed else (i, j)
            result[..., into] += a[..., band, None, j] * rows[..., source]
        return result

    def outer(self, left: Value, right: Value) -> Value:
        batch = max(left.shape[:-2], right.shape[:-2])
        shape = (*batch, self.below + self.above + 1, left.shape[-1])
        result = np.zeros(shape, np.result_type(left, right))
        for band, i, j in self.diagonals:
            if left.shape[-2] == 1:
                np.multiply(left[..., 0, i], right[..., 0, j], out=result[..., band, j])
            else:
                np.einsum(
                    "...kn,...kn->...n", left[..., i], right[..., j], out=result[..., band, j]
                )
        return result


class Tridiagonal(Banded):
    """LAPACK's own routines for three diagonals are several times faster."""

    def factorise(self, a: Value) -> Value:
        *parts, info = _lapack("gttrf", a.dtype)(a[2, :-1], a[1], a[0, 1:])
        _checked(info)
        factor = np.zeros((5, a.shape[1]), parts[0].dtype)
        for row, part in zip(factor, parts):
            row[: len(part)] = part
        return factor

    def substitute(self, factor: Value, columns: Value, transposed: bool) -> Value:
        parts = factor[0, :-1], factor[1], factor[2, :-1], factor[3, :-2]
        pivots = factor[4].real.astype(np.int32)
        return _lapack("gttrs", factor.dtype)(*parts, pivots, columns, "NT"[transposed])[0]


GENERAL, DEFINITE, STACKED = General(), Definite(), Stacked()
triangular = cache(Triangular)


@cache
def banded(below: int, above: int, n: int) -> Banded:
    return (Tridiagonal if below == above == 1 and n > 2 else Banded)(below, above, n)
